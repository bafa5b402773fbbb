"""Find the kernels that a workload calls, and remember them for later builds."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from perfbisect.builds.lean import KernelList
from perfbisect.builds.source import Build, BuildSource
from perfbisect.digest import digest
from perfbisect.errors import Broken
from perfbisect.machine.toolchain import TOOLS
from perfbisect.system.files import write_whole
from perfbisect.system.home import home
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Workload


class NeededKernels:
    def __init__(self, workload: Workload, source: BuildSource, shell: Shell) -> None:
        self._workload, self._shell = workload, shell
        asked, model = workload.options, workload.model
        use = [model and model.sha256, asked.args, asked.prompt_tokens, asked.gen_tokens]
        self._file = home() / "kernels" / digest(source.settings(), use)

    @property
    def known(self) -> bool:
        return self._file.exists()

    def files(self) -> frozenset[str]:
        return frozenset(self._file.read_text().split() if self.known else ())

    def trace(self, build: Build, kernels: KernelList, args: Sequence[str] = (), *called: str) -> bool:
        """One unmeasured launch, with a logging no-op for each missing function. Says if it finished."""
        with tempfile.TemporaryDirectory(dir=build.folder) as folder:
            log, code, library = (Path(folder) / f"no-ops.{suffix}" for suffix in ("log", "c", "preload"))
            log.write_text("".join(f"{symbol}\n" for symbol in called))
            code.write_text(_no_ops(kernels.missing, log))
            TOOLS["cc"].ask(self._shell, "-shared", "-fPIC", "-o", str(library), str(code))
            # No-ops compute garbage, so this may crash. What it logged until then still counts.
            finished, timeout = False, self._workload.config.workload.timeout
            with contextlib.suppress(Broken):
                self._workload.launch(build, self._shell.preloading(library), timeout, args)
                finished = True
            needed = self.files().union(*(kernels.missing[symbol] for symbol in log.read_text().split()))
        write_whole(self._file, "\n".join(sorted(needed)).encode())
        return finished


def _no_ops(symbols: Iterable[str], log: Path) -> str:
    note = (
        "#include <stdio.h>\nstatic void note(const char *name) {\n"
        f'    FILE *log = fopen({json.dumps(str(log), ensure_ascii=False)}, "a");\n'
        '    if (log) { fprintf(log, "%s\\n", name); fclose(log); }\n}\n'
    )
    return note + "".join(
        f'void {symbol}(void) {{ static int seen; if (!seen) note("{symbol}"); seen = 1; }}\n'
        for symbol in symbols
    )
