"""CUDA's profiler: cupti.c, which changes nothing in how kernels and graphs are launched."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.machine.toolchain import TOOLS
from perfbisect.profiles.injected import LIBRARY, compile_library, demangled, take_trace
from perfbisect.profiles.names import short_name
from perfbisect.profiles.profiler import Launch, NoProfiler, Profiler, Trace
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading

_FLUSH_SECONDS = 0.5  # several of cupti.c's periods, before a server is killed


class Cupti(Profiler):
    name = "CUPTI"

    def prepare(self, build: Build) -> None:
        nvcc = shutil.which(TOOLS["cuda"].command(self.shell), path=self.shell.variable("PATH"))
        named = (self.shell.variable(name) for name in ("CUDA_HOME", "CUDA_PATH"))
        roots = [*([Path(nvcc).resolve().parents[1]] if nvcc else []), *map(Path, filter(None, named))]
        for root in [*roots, Path("/usr/local/cuda")]:
            for kit in (root, root / "extras" / "CUPTI"):
                if (kit / "include" / "cupti.h").exists():
                    flags = [f"-I{kit}/include", f"-I{root}/include"]
                    for folder in (f"{kit}/lib64", f"{kit}/lib"):
                        flags += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
                    return compile_library(self.shell, self.folder, "cupti.c", *flags, "-lcupti")
        raise NoProfiler("CUPTI, which comes with the CUDA toolkit, was not found")

    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        injecting = shell.with_variables(CUDA_INJECTION64_PATH=str(self.folder / LIBRARY))
        reading = launch(replace(injecting, linger=_FLUSH_SECONDS))
        trace, keys = take_trace(self.folder, self._names)
        if not len(trace.name):
            error = re.search(r"CUPTI_ERROR_\w+", keys)
            raise Broken(f"CUPTI gave {error[0]}" if error else "no kernel was seen")
        return reading, trace

    def _names(self, text: str, keys: list[int]) -> list[str]:
        symbols = dict(re.findall(r"^(\d+) (.+)$", text, re.MULTILINE))
        return list(map(short_name, demangled(self.shell, [symbols.get(str(key), "?") for key in keys])))
