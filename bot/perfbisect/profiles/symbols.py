"""Give names to the addresses of a process, from its memory map and with binutils."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from perfbisect.system.files import head_of
from perfbisect.system.shell import Shell

_NAMES_PER_COMMAND = 100  # A mangled name can have thousands of characters.

_MAPS_ROW = re.compile(r"^(\w+)-(\w+) (\S{4}) (\w+) \S+ \d+ +(\S.*)$", re.MULTILINE)
_NM_ROW = re.compile(r"^(\S+) [tTwWi] (\w+) (\w*) *$", re.MULTILINE)
_STUB_BYTES = 16  # An entry such as `f@plt` has no size of its own, and counts as `f`.
_ELF_MAGIC = b"\x7fELF"
_ELF_TYPE = slice(16, 18)
_TYPE_AT_FIXED_ADDRESS = b"\2\0"


class MappedFile(NamedTuple):
    """The executable part of a file in a process's memory."""

    start: int
    end: int
    path: str
    base: int  # the address of the file's first byte


class _Function(NamedTuple):
    """A function, with its offsets from the first byte of its file."""

    start: int
    end: int
    symbol: str


# Reading them takes longer than a short launch. The keys are paths, with the time of their last change.
_functions_by_file: dict[tuple[str, int], list[_Function]] = {}


def is_compiled(path: Path) -> bool:
    return _elf_header(path).startswith(_ELF_MAGIC)


def mappings_at(maps: str, addresses: Sequence[int]) -> list[MappedFile | None]:
    """Return the file that holds each address, or None for code that was generated."""
    newest_first = _executable_mappings(maps)[::-1]
    return [
        next((each for each in newest_first if each.start <= address < each.end), None)
        for address in addresses
    ]


def sources_at(shell: Shell, mapping: MappedFile, address: int) -> list[tuple[str, str]]:
    """Return the function and the line at an address, then those that it was inlined into.

    There are none in a file without debug information.
    """
    linked = address - mapping.base + _linked_base(mapping)
    listing = shell.ask("addr2line", "--functions", "--inlines", "-e", mapping.path, hex(linked))
    return re.findall(r"^(\S+)\n([^?\n].*:[1-9]\d*)", listing or "", re.MULTILINE)


def demangled(shell: Shell, symbols: Sequence[str]) -> list[str]:
    mangled = sorted({symbol for symbol in symbols if symbol.startswith("_Z")})
    plain: dict[str, str] = {}
    for first in range(0, len(mangled), _NAMES_PER_COMMAND):
        batch = mangled[first : first + _NAMES_PER_COMMAND]
        output = shell.ask("c++filt", *batch) or ""
        plain.update(zip(batch, output.splitlines(), strict=False))
    return [plain.get(symbol, symbol) for symbol in symbols]


def symbol_at(shell: Shell, mapping: MappedFile, address: int) -> str:
    """Return the function at an address, or the file's name in brackets if it was stripped."""
    functions = _functions_of(shell, mapping)
    offset = address - mapping.base
    index = bisect_right(functions, offset, key=lambda function: function.start) - 1
    if index >= 0 and offset < functions[index].end:
        return functions[index].symbol
    without_version = re.sub(r"(?<=\.so)[.\d]+$", "", Path(mapping.path).name)
    return f"[{without_version.strip('[]')}]"


def _functions_of(shell: Shell, mapping: MappedFile) -> list[_Function]:
    try:
        key = mapping.path, Path(mapping.path).stat().st_ctime_ns
    except OSError:
        return []
    if key not in _functions_by_file:
        _functions_by_file[key] = _read_functions(shell, mapping)
    return _functions_by_file[key]


def _read_functions(shell: Shell, mapping: MappedFile) -> list[_Function]:
    """Return a file's functions in order. Of several aliases, the shortest comes last and so is used."""
    base = _linked_base(mapping)
    for table in ([], ["--dynamic"]):  # A stripped file has only the second.
        listing = shell.ask("nm", "-P", "--defined-only", "--synthetic", *table, mapping.path)
        if functions := _functions_in(listing or "", base):
            return functions
    return []


def _linked_base(mapping: MappedFile) -> int:
    """Return the address that a file's own tables give to its first byte."""
    return mapping.base if _elf_header(Path(mapping.path))[_ELF_TYPE] == _TYPE_AT_FIXED_ADDRESS else 0


def _executable_mappings(maps: str) -> list[MappedFile]:
    """Read the text of /proc/PID/maps, of which there may be several copies from different times."""
    bases: dict[str, int] = {}
    mappings: dict[int, MappedFile] = {}
    for start_text, end_text, rights, offset, path in _MAPS_ROW.findall(maps):
        start = int(start_text, 16)
        if int(offset, 16) == 0:
            bases[path] = start
        if "x" in rights:
            mappings[start] = MappedFile(start, int(end_text, 16), path, bases.get(path, 0))
    return list(mappings.values())


def _functions_in(listing: str, base: int) -> list[_Function]:
    """Read the output of `nm -P`. Return no functions if it lists only stubs."""
    rows = _NM_ROW.findall(listing)
    if not any(size for _, _, size in rows):
        return []
    functions = []
    for symbol, address, size in sorted(rows, key=lambda row: (int(row[1], 16), -len(row[0]))):
        if size or symbol.endswith("@plt"):
            start = int(address, 16) - base
            length = int(size, 16) if size else _STUB_BYTES
            functions.append(_Function(start, start + length, symbol.partition("@")[0]))
    return functions


def _elf_header(path: Path) -> bytes:
    """Return a file's first bytes, as far as an ELF file's type, or none if it cannot be read."""
    try:
        return head_of(path, _ELF_TYPE.stop)
    except OSError:
        return b""
