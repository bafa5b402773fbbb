"""Edits the manifest that CMake wrote for a lean build, so that Ninja is done sooner.

The longest units start first. A unit that another build is compiling waits for that build, and then comes
from ccache. Both rest on guesses, and a wrong one costs only time: ccache alone decides what is the same.
"""

import os
import re
import shlex
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from perfbisect.builds.source import BuildContext
from perfbisect.digest import digest, file_hash
from perfbisect.projects.llama_cpp.build_edits import UNOPTIMISED_FLAGS

_MANIFEST = "build.ninja"
_RULES = "CMakeFiles/rules.ninja"
_COMPILER_RULE = re.compile(r"^rule \w+_COMPILER__.*\n(?:  .*\n)*?  command = (?!\$BEFORE)", re.MULTILINE)
_UNIT = re.compile(r"^build \S+\.o: \w+_COMPILER__\S+ ((?:\$.|\S)+).*\n(?:  .*\n)*", re.MULTILINE)
_FLAGS = re.compile(r"^  FLAGS = .*", re.MULTILINE)
_INCLUDE_FOLDER = re.compile(r' -I(?:"([^"]+)"|(\S+))')
_INCLUDE = re.compile(rb'^ *# *include *["<]([^">\n]+)', re.MULTILINE)
# No program reports ggml's stamp, and it would have ggml.c compiled anew for each commit.
_GGML_STAMP = re.compile(r'(?<=-DGGML_COMMIT=\\")[\w-]+')

# Nothing writes to the checkout while it is compiled, so ccache need not distrust the files that are new.
_CCACHE_SETTINGS = "CCACHE_SLOPPINESS=include_file_ctime,include_file_mtime"
_CUDA_HEADERS_BYTES = 100_000  # Any CUDA file takes as long as this much C++, for its headers.


@dataclass(frozen=True)
class _Unit:
    source: Path
    statement: str  # all that the manifest says of it

    @property
    def size(self) -> int:
        """Return a number that grows with the time that it takes."""
        size = self.source.stat().st_size if self.source.is_file() else 0
        if self.source.suffix == ".c":
            return size // 2
        return size + _CUDA_HEADERS_BYTES if size and self.source.suffix == ".cu" else size


def arrange_units(context: BuildContext, unoptimised: Set[str]) -> None:
    """Edit the manifest in the scratch folder. With GCC, the `unoptimised` files are compiled as such."""
    manifest = context.scratch / _MANIFEST
    text = _GGML_STAMP.sub("lean", _read(manifest))
    units = [
        _Unit(context.scratch / re.sub(r"\$(.)", r"\1", found[1]), found[0]) for found in _UNIT.finditer(text)
    ]
    quick_sources = {context.source / path for path in unoptimised} if _is_gcc(context.scratch) else set()
    can_wait = context.ccache and context.shell.ask("flock", "--version") is not None
    sources = _Sources()
    statements = []
    for unit in sorted(units, key=lambda unit: unit.size, reverse=True):
        statement = unit.statement
        if unit.source in quick_sources:
            statement = _FLAGS.sub(rf"\g<0> {UNOPTIMISED_FLAGS}", statement)
        words = [_CCACHE_SETTINGS]
        if can_wait and context.locks and unit.size:
            key = digest(statement.replace(str(context.source), ""), sources.hashes(unit))
            words += ["flock", shlex.quote(str(context.locks / key)).replace("$", "$$")]
        statements.append(f"{statement}  BEFORE = {' '.join(words)}\n")
    _write(manifest, "\n".join([_UNIT.sub("", text), *statements]))
    rules = context.scratch / _RULES
    _write(rules, _COMPILER_RULE.sub(r"\g<0>$BEFORE ", _read(rules)))


class _Sources:
    """Finds the files that units include, without a preprocessor and so regardless of any `#if`."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}
        self._included: dict[tuple[str, tuple[str, ...]], list[str]] = {}

    def hashes(self, unit: _Unit) -> list[str]:
        """Return the hashes of the unit's source and headers."""
        folders = tuple(quoted or plain for quoted, plain in _INCLUDE_FOLDER.findall(unit.statement))
        found = set()
        unread = [str(unit.source)]
        while unread:
            path = unread.pop()
            if path not in found:
                found.add(path)
                unread += self._included_by(path, folders)
        for path in found - self._hashes.keys():
            self._hashes[path] = file_hash(Path(path))
        return sorted(self._hashes[path] for path in found)

    def _included_by(self, path: str, folders: tuple[str, ...]) -> list[str]:
        if (path, folders) not in self._included:
            file = Path(path)
            headers = []
            for name in map(os.fsdecode, _INCLUDE.findall(file.read_bytes())):
                places = (os.path.normpath(f"{folder}/{name}") for folder in (file.parent, *folders))
                if header := next(filter(os.path.isfile, places), None):
                    headers.append(header)
            self._included[path, folders] = headers
        return self._included[path, folders]


def _is_gcc(scratch: Path) -> bool:
    facts = scratch.glob("CMakeFiles/[0-9]*/CMakeCXXCompiler.cmake")
    return any('set(CMAKE_CXX_COMPILER_ID "GNU")' in _read(path) for path in facts)


def _read(path: Path) -> str:
    return os.fsdecode(path.read_bytes())


def _write(path: Path, text: str) -> None:
    path.write_bytes(os.fsencode(text))
