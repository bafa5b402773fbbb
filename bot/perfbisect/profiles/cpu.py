"""The CPU's profiler: sampler.c, with each address put down to a function."""

import os
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.profiles.injected import LIBRARY, compile_library, demangled, take_trace
from perfbisect.profiles.names import short_name
from perfbisect.profiles.profiler import Launch, Profiler, Trace
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading

_MAPPING = re.compile(r"^(\w+)-(\w+) (\S{4}) (\w+) \S+ \d+ +(\S.*)$", re.MULTILINE)
_FUNCTION = re.compile(r"^(\S+) [tTwWi] (\w+) (\w*) *$", re.MULTILINE)
_STUB_BYTES = 16  # of an entry such as `f@plt`, which has no size, and counts as `f`
_ELF, _AT_FIXED_ADDRESS = b"\x7fELF", b"\2\0"


class _Code(NamedTuple):
    start: int
    end: int
    path: str
    base: int  # where the file's first byte is


@dataclass(frozen=True)
class Sampler(Profiler):
    name = "sampling"
    samples = True
    _functions: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)  # by file

    def prepare(self, build: Build) -> None:
        if not any(_header(path).startswith(_ELF) for path in build.folder.rglob("*") if path.is_file()):
            raise Broken("the build holds no compiled program to sample")
        compile_library(self.shell, self.folder, "sampler.c", "-ldl", "-lrt")

    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        # By its bare name, as this variable cannot hold a space.
        preloaded = " ".join(filter(None, (LIBRARY, shell.variable("LD_PRELOAD"))))
        reading = launch(shell.loading_from(self.folder).with_variables(LD_PRELOAD=preloaded))
        trace, maps = take_trace(self.folder, self._names)
        if f" {build.folder.resolve()}{os.sep}" not in maps:
            raise Broken(
                "no program of the build was seen, as happens if it is static or does not get LD_PRELOAD"
            )
        return reading, trace

    def _names(self, maps: str, addresses: list[int]) -> list[str]:
        bases: dict[str, int] = {}
        code: dict[int, _Code] = {}
        for start, end, rights, offset, path in _MAPPING.findall(maps):
            if not int(offset, 16):
                bases[path] = int(start, 16)
            if "x" in rights:
                code[int(start, 16)] = _Code(int(start, 16), int(end, 16), path, bases.get(path, 0))
        symbols = []
        for address in addresses:
            found = next((each for each in reversed(code.values()) if each.start <= address < each.end), None)
            symbols.append(self._symbol(found, address) if found else "[generated code]")
        return list(map(short_name, demangled(self.shell, symbols)))

    def _symbol(self, code: _Code, address: int) -> str:
        """Where a file was stripped of the function's name, the file stands for it."""
        if code.path not in self._functions:
            self._functions[code.path] = self._read_functions(code)
        functions = self._functions[code.path]
        place = bisect_right(functions, address - code.base, key=lambda function: function[0])
        if place and address - code.base < functions[place - 1][1]:
            return functions[place - 1][2]
        return "[" + re.sub(r"(?<=\.so)[.\d]+$", "", Path(code.path).name).strip("[]") + "]"

    def _read_functions(self, code: _Code) -> list[tuple[int, int, str]]:
        """Each one's start and end, from the file's first byte. Of aliases, the shortest comes last."""
        header = _header(Path(code.path))
        shift = code.base if header[16:18] == _AT_FIXED_ADDRESS else 0
        for table in ([], ["--dynamic"]) if header else ():
            listing = self.shell.ask("nm", "-P", "--defined-only", "--synthetic", *table, code.path) or ""
            rows = sorted(_FUNCTION.findall(listing), key=lambda row: (int(row[1], 16), -len(row[0])))
            if any(size for *_, size in rows):
                spans = (
                    (int(start, 16) - shift, int(size, 16) if size else _STUB_BYTES, name)
                    for name, start, size in rows
                    if size or name.endswith("@plt")
                )
                return [(start, start + size, name.partition("@")[0]) for start, size, name in spans]
        return []


def _header(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(18)
    except OSError:
        return b""
