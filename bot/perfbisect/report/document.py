"""The blocks of a report before it has a format."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from perfbisect.report.text import Line


class Rank(IntEnum):
    """What is cut last comes first."""

    ANSWER = 0
    CONCLUSION = 1
    EVIDENCE = 2
    DETAIL = 3


@dataclass(frozen=True)
class Paragraph:
    line: Line
    rank: Rank = Rank.CONCLUSION


@dataclass(frozen=True)
class Bullets:
    title: Line
    items: Sequence[Line]
    rank: Rank = Rank.CONCLUSION


@dataclass(frozen=True)
class Grid:
    title: Line
    header: Sequence[Line]
    align: str  # "l" or "r" for each column
    rows: Sequence[Sequence[Line]]
    rank: Rank = Rank.EVIDENCE
    to_paste: bool = False  # a terminal shows it as Markdown


@dataclass(frozen=True)
class Listing:
    title: Line
    text: str
    language: str = "text"
    rank: Rank = Rank.EVIDENCE


@dataclass(frozen=True)
class Point:
    position: int
    name: str
    value: float | None  # None: skipped
    interval: tuple[float, float] | None = None
    step: float | None = None  # the confirmed change that ends here


@dataclass(frozen=True)
class Plot:
    metric: str
    unit: str
    points: Sequence[Point]  # in order of position, at least two with a value
    leading: bool  # the one to show where there is room for one
    rank: Rank = Rank.DETAIL


@dataclass(frozen=True)
class Folded:
    summary: str  # our own words and figures only
    blocks: Sequence["Block"]
    rank: Rank = Rank.DETAIL


Block = Paragraph | Bullets | Grid | Listing | Plot | Folded
