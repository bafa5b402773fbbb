"""What stands around a number in a benchmark's text: its line, its table's header and its section."""

import csv
import re
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile

# A line that is longer is no row of a table, and searching all of it for each match would take too long.
_REACH = 400
_MOST_HEADINGS = 30
_STANDALONE_NUMBER = re.compile(r"(?<![^\s,|;(\[=:])[-+]?\d[\d.,]*(?![^\s,|;)\]])")
_WORD = re.compile(r"[^\W\d_]{2}")
# "== encode ==", "# Benchmark: encode", "[encode]" or "encode:". The group that matches says what kind it is.
_HEADING = re.compile(r"(#+ *[^\W\d][^:\d]*:|#+|[-=*~_+>━─═]{2,})(?=.*\w).*|(\[)[^]]+\]\s*|\w[^:]*(:)\s*")
_ALIGNED_CELL = re.compile(r"\S+(?: \S+)*")


@dataclass(frozen=True)
class Column:
    title: str
    cell: str  # of the number's row


@dataclass(frozen=True)
class Place:
    before: str  # on the number's line
    after: str
    header: str  # of its table, or empty
    section: str  # the line that it is indented under, or empty
    columns: list[Column]
    title: str  # of its own column, or empty
    headings: tuple[str, ...]  # that it stands under, outermost first
    above: str  # the last line before it that has words and is no row


class Layout:
    """Reads a text once, and then says where in it each number stands."""

    def __init__(self, text: str, values: Collection[int]) -> None:
        """`values` are the places where the rows' numbers start."""
        self._text = text
        self._starts: list[int] = []
        self._headers: list[str] = []
        self._sections: list[str] = []
        self._headings: list[tuple[str, ...]] = []
        self._above: list[str] = []
        row_starts = {text.rfind("\n", max(0, value - _REACH), value) + 1 for value in values}
        headings: dict[str, str] = {}
        header = outer = package = above = ""
        for found in re.finditer(r"^.*", text, re.MULTILINE):
            line = found[0][:_REACH]
            is_indented = line.startswith((" ", "\t"))
            self._starts.append(found.start())
            self._headers.append(header)
            self._sections.append(outer if is_indented else package)
            self._headings.append(tuple(headings.values()))
            self._above.append(above)
            if found.start() not in row_starts and _WORD.search(line):
                above = line.strip()
                headings = _under_heading(headings, line)
            if not line.strip():
                header = ""
            elif _is_header(line):
                header = line
            if line.startswith("pkg: "):  # Go's benchmarks of two packages may share a name.
                package = line
            if line and not is_indented:
                outer = line

    def place(self, start: int, end: int) -> Place:
        index = bisect_right(self._starts, start) - 1
        before = self._text[max(self._starts[index], start - _REACH) : start]
        after = self._text[end : end + _REACH].partition("\n")[0]
        header = self._headers[index]
        columns, title = _columns(header, before, self._text[start:end], after)
        section, headings, above = self._sections[index], self._headings[index], self._above[index]
        return Place(before, after, header, section, columns, title, headings, above)


def _under_heading(headings: dict[str, str], line: str) -> dict[str, str]:
    """A heading ends the last one of its kind, and all that came after that."""
    found = _HEADING.fullmatch(line)
    if not found:
        return headings
    kind = found[1] or found[2] or found[3]
    outer = takewhile(lambda heading: heading[0] != kind, headings.items())
    return dict([*outer, (kind, line)][-_MOST_HEADINGS:])


def _is_header(line: str) -> bool:
    has_columns = re.search(r"\S(?:  |\t| ?[,|;]).*\w", line)
    return bool(has_columns and _WORD.search(line) and not _STANDALONE_NUMBER.search(line))


def _columns(header: str, before: str, number: str, after: str) -> tuple[list[Column], str]:
    """Return the row's cells under their titles, and the title above the number."""
    if not header:
        return [], ""
    line = before + number + after
    for delimiter in "|\t,;":
        if delimiter in header:
            titles, cells = (_fields(each, delimiter) for each in (header, line))
            if len(titles) == len(cells):
                own = len(_fields(before + "0", delimiter)) - 1
                return list(map(Column, titles, cells)), titles[own]
    columns, own_title = [], ""
    cells_at = list(re.finditer(r"\S+", line))
    for title in _ALIGNED_CELL.finditer(header):
        below = [cell[0] for cell in cells_at if cell.start() < title.end() and title.start() < cell.end()]
        columns.append(Column(title[0], " ".join(below)))
        if len(before) < title.end() and title.start() < len(before + number):
            own_title = title[0]
    return columns, own_title


def _fields(line: str, delimiter: str) -> list[str]:
    return [field.strip() for field in next(csv.reader([line], delimiter=delimiter))]
