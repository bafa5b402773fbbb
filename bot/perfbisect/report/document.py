"""The text and the blocks that a report consists of before it has a format.

A result may come from a runner that built someone else's code, so no text in a document is trusted:
each format escapes all of it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

MAX_NAME = 200
MAX_LINE = 1500
MAX_LISTING = 8000

_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")
_IN_BACKTICKS = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Fragment:
    """A piece of text in one style. Whoever gives it a `url` must have checked that."""

    text: str
    code: bool = False
    strong: bool = False
    url: str | None = None


# The parts of a sequence follow each other with nothing between them. In a string, `backticks` mark code.
TextLine = str | Fragment | Sequence["TextLine"]


class Rank(IntEnum):
    """How much a block matters. When a report must be cut, blocks with the highest number go first."""

    ANSWER = 0
    CONCLUSION = 1
    EVIDENCE = 2
    DETAIL = 3


@dataclass(frozen=True)
class Paragraph:
    line: TextLine
    rank: Rank = Rank.CONCLUSION


@dataclass(frozen=True)
class Bullets:
    title: TextLine
    items: Sequence[TextLine]
    rank: Rank = Rank.CONCLUSION


@dataclass(frozen=True)
class Grid:
    title: TextLine
    header: Sequence[TextLine]
    align: str  # This has an "l" or an "r" for each column.
    rows: Sequence[Sequence[TextLine]]
    rank: Rank = Rank.EVIDENCE
    to_paste: bool = False  # A terminal shows such a table as Markdown.


@dataclass(frozen=True)
class Listing:
    title: TextLine
    text: str
    language: str = "text"
    rank: Rank = Rank.EVIDENCE


@dataclass(frozen=True)
class Point:
    """One commit of a plot."""

    position: int
    name: str
    value: float | None  # This is None if the commit was skipped.
    interval: tuple[float, float] | None = None
    step: str | None = None  # This is the size of the confirmed step that ends here.
    note: str = ""  # The tooltip gives this after the name.
    setup: str = ""  # Points of different setups cannot be compared, and are not joined.


@dataclass(frozen=True)
class Marker:
    """Something that happened just before the point at `position`, drawn as an upright line."""

    position: int
    kind: str  # This names its class in the style sheet.
    tooltip: str
    label: str = ""
    url: str = ""


@dataclass(frozen=True)
class Plot:
    """One metric along some commits. The points are in order, and at least one has a value."""

    metric: str
    unit: str
    points: Sequence[Point]
    markers: Sequence[Marker] = ()
    is_first: bool = False  # A format with room for only one plot shows this one.
    rank: Rank = Rank.DETAIL


@dataclass(frozen=True)
class Folded:
    summary: str  # Markdown cannot escape this, so it may hold only our own words and a `safe_label`.
    blocks: Sequence["Block"]
    rank: Rank = Rank.DETAIL


Block = Paragraph | Bullets | Grid | Listing | Plot | Folded


def literal(text: str, url: str | None = None) -> Fragment:
    """Return a fragment that shows a name, a subject or a flag exactly, as code."""
    return Fragment(one_line(text, MAX_NAME), code=True, url=url)


def strong(text: str) -> Fragment:
    """Return our own words in bold."""
    return Fragment(text, strong=True)


def fragments(line: TextLine) -> Iterator[Fragment]:
    """Flatten a line into its fragments."""
    if isinstance(line, Fragment):
        yield line
    elif isinstance(line, str):
        for index, piece in enumerate(_IN_BACKTICKS.split(one_line(line))):
            if piece:
                yield Fragment(piece, code=index % 2 == 1)
    else:
        for part in line:
            yield from fragments(part)


def series(items: Iterable[TextLine], separator: str = ", ", most: int = 12) -> list[TextLine]:
    """Join the first `most` items with a separator, and say how many more there are."""
    items = list(items)
    parts: list[TextLine] = []
    for item in items[:most]:
        if parts:
            parts.append(separator)
        parts.append(item)
    if len(items) > most:
        parts.append(f" and {len(items) - most} more")
    return parts


def capped(items: Sequence[TextLine], most: int = 12) -> list[TextLine]:
    """Return the first `most` items of a list, and one more that counts the rest."""
    kept = list(items[:most])
    if len(items) > most:
        kept.append(f"… and {len(items) - most} more.")
    return kept


def in_brackets(facts: Sequence[TextLine]) -> TextLine:
    """Return the facts as " (one, two)", or nothing if there are none."""
    return [" (", series(facts), ")"] if facts else ""


def group_by_line(named_lines: Iterable[tuple[TextLine, str]]) -> list[tuple[TextLine, list[str]]]:
    """Return each distinct line once, with the names that it was given for."""
    groups: dict[str, tuple[TextLine, list[str]]] = {}
    for line, name in named_lines:
        _, names = groups.setdefault(repr(line), (line, []))
        if name not in names:
            names.append(name)
    return list(groups.values())


def one_line(text: str, limit: int = MAX_LINE) -> str:
    """Remove line breaks, terminal codes and invisible characters, and cut to `limit` characters."""
    without_codes = _TERMINAL_CODE.sub("", text[: limit * 4])
    spaced = re.sub(r"\s+", " ", without_codes)
    return _clipped("".join(filter(str.isprintable, spaced)), limit)


def printable_lines(text: str) -> str:
    """Remove terminal codes and invisible characters from a listing, but keep its line breaks and tabs."""
    without_codes = _TERMINAL_CODE.sub("", text[: MAX_LISTING * 2])
    visible = "".join(char for char in without_codes if char.isprintable() or char in "\n\t")
    return _clipped(visible.strip("\n"), MAX_LISTING)


def safe_label(text: str) -> str:
    """Keep only harmless characters, for a place that cannot quote, such as an axis or an issue's title."""
    return re.sub(r"[^A-Za-z0-9 ._=,/-]+|(?i:(?<=gh)-|(?<=www)\.)|/(?=\d)", " ", text[:80]).strip()


def _clipped(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return text[: limit - 1] + "…"
