"""Lean builds: leave out the GPU kernels that the workload never calls.

The library is linked with those functions undefined and bound lazily. What does run is compiled exactly
as in a full build, and calling a function that was left out stops the program with a symbol error.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from perfbisect.errors import Broken
from perfbisect.lab.shell import Shell
from perfbisect.projects.base import Build, Incomplete
from perfbisect.projects.llama_cpp.kernels import CUDA_FOLDER, Kernels
from perfbisect.projects.llama_cpp.ninja import NinjaBuild

Exercise = Callable[[Build, Shell, Sequence[str]], object]

_MANIFEST = "lean-kernels.txt"
# A tree that still lacks something after this many more tries is built whole.
_MOST_REBUILDS = 3
_LINKER_FLAGS = {
    "CMAKE_EXE_LINKER_FLAGS": "-Wl,--allow-shlib-undefined -Wl,-z,lazy",
    "CMAKE_SHARED_LINKER_FLAGS": "-Wl,-z,lazy",
}


def raise_if_incomplete(failure: Broken, build: Build, args: Sequence[str]) -> None:
    missing = re.search(r"undefined symbol: (\w+)", failure.log)
    manifest = build.folder / _MANIFEST
    if missing and manifest.exists():
        raise Incomplete(missing[1], frozenset(manifest.read_text().split()), args) from failure


class LeanBuild:
    def __init__(self, ninja: NinjaBuild, options: Mapping[str, str], memory: Path) -> None:
        """`memory` lists the files that this workload needed in earlier builds."""
        self._ninja, self._site, self._memory = ninja, ninja.site, memory
        self._options = {
            **options,
            **{name: f"{options.get(name, '')} {flags}".strip() for name, flags in _LINKER_FLAGS.items()},
        }
        self._kernels = Kernels.of(self._site.source)
        self._folder = self._site.source / CUDA_FOLDER
        self._texts = {name: (self._folder / name).read_bytes() for name in self._kernels.cases}

    def run(self, exercise: Exercise) -> bool:
        """Build, finding the kernels that `exercise` calls. False: the tree has to be built whole."""
        lacking = self._site.lacking
        named = [self._kernels.files_for(self._demangled([each.symbol])[0]) for each in lacking]
        if not self._texts or not all(named) or len(lacking) > _MOST_REBUILDS:
            return False
        known = self._memory.exists()
        needed = set(self._memory.read_text().split() if known else ()).union(*named)
        wanted = needed.union(*(each.compiled for each in lacking))
        try:
            self._compile(wanted)
        except Broken as failure:
            self._include(set(self._texts))
            if re.search(r"undefined (reference|symbol)|hidden symbol", failure.log):
                return False
            raise
        if lacking or not known:
            finished = False
            while not finished:
                called, finished = self._called(exercise, lacking[-1].args_used if lacking else ())
                needed |= called
                self._memory.parent.mkdir(parents=True, exist_ok=True)
                self._memory.write_text("\n".join(sorted(needed)))
                self._site.make_room()
                if needed <= wanted:
                    break
                wanted |= needed
                self._compile(wanted)
        (self._site.keep / _MANIFEST).write_text("\n".join(sorted(wanted)))
        return True

    def _compile(self, wanted: set[str]) -> None:
        self._include(wanted)
        self._ninja.configure(self._options)
        self._ninja.compile()
        self._ninja.keep()

    def _include(self, wanted: set[str]) -> None:
        lists = "".join(path.read_text(errors="replace") for path in self._site.source.glob("ggml/**/*.txt"))
        for name, text in self._texts.items():
            path = self._folder / name
            if name not in wanted and path.name not in lists:
                path.unlink(missing_ok=True)
            # CMake wants the files that it names; an empty one costs little.
            elif (content := text if name in wanted else b"") != (path.exists() and path.read_bytes()):
                path.write_bytes(content)

    def _called(self, exercise: Exercise, args: Sequence[str]) -> tuple[set[str], bool]:
        """One unmeasured launch, with a logging no-op for each missing function, and whether it finished."""
        site = self._site
        libraries = [str(path) for path in site.keep.glob("libggml*.so*") if not path.is_symlink()]
        listing = self._ninja.run("nm", "-D", "--undefined-only", *libraries) if libraries else ""
        symbols = sorted(set(re.findall(r" U (_Z\w+)$", listing, re.MULTILINE)))
        files = dict(zip(symbols, map(self._kernels.files_for, self._demangled(symbols)), strict=True))
        log, source, library = (site.scratch / f"stand-ins.{suffix}" for suffix in ("log", "c", "preload"))
        log.write_text("")
        source.write_text(_stand_ins([symbol for symbol in symbols if files[symbol]], log))
        self._ninja.run("cc", "-shared", "-fPIC", "-o", str(library), str(source))
        # By name, not path: LD_PRELOAD cannot hold a space.
        loader = 'LD_LIBRARY_PATH="$0${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
        preload = ("sh", "-c", f'{loader} LD_PRELOAD={library.name} exec "$@"', str(site.scratch))
        shell = replace(site.shell, wrapper=(*site.shell.wrapper, *preload))
        finished = False
        # No-ops compute garbage, so this may crash. What it logged until then still counts.
        with contextlib.suppress(Broken):
            exercise(Build(site.keep, site.tree, site.commit, ""), shell, args)
            finished = True
        return {name for symbol in log.read_text().split() for name in files.get(symbol, ())}, finished

    def _demangled(self, symbols: Sequence[str]) -> list[str]:
        return self._ninja.run("c++filt", *symbols).splitlines() if symbols else []


def _stand_ins(symbols: Sequence[str], log: Path) -> str:
    note = (
        "#include <stdio.h>\nstatic void note(const char *name) {\n"
        f'    FILE *log = fopen({json.dumps(str(log), ensure_ascii=False)}, "a");\n'
        '    if (log) { fprintf(log, "%s\\n", name); fclose(log); }\n}\n'
    )
    return note + "".join(
        f'void {symbol}(void) {{ static int seen; if (!seen) note("{symbol}"); seen = 1; }}\n'
        for symbol in symbols
    )
