"""What a command tells the terminal and the live comment while it works."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Task(StrEnum):
    """What the work on a target is for. The values are shown to the user."""

    SEARCH = "search"
    UPSTREAM = "upstream"
    RECHECK = "check the stored launches"
    FIND_RELEASES = "find releases"
    LOOK_BACK = "look back"
    SWEEP = "sweep"
    FIND_CHEAPER = "find a cheaper workload"
    WHOLE_BUILDS = "confirm on full builds"
    FULL_SIZE = "check at full size"
    EXPLAIN = "explain"
    COMPARE = "compare"
    CHECK = "check"


@dataclass(frozen=True)
class Started:
    """The ends are resolved and the input is checked. Nothing is built yet."""

    run: str
    repo: str
    good: str
    bad: str
    commits: int
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Writing:
    """A model with random weights is being written. The amounts are bytes."""

    name: str
    done: int
    total: int


@dataclass(frozen=True)
class Speed:
    """One metric at two commits."""

    metric: str
    unit: str
    before: float
    after: float
    is_count: bool = False


@dataclass(frozen=True)
class Found:
    """A commit is confirmed, or a range that ends at it. A search that goes on may yet withdraw it."""

    target: str
    name: str
    subject: str
    speeds: Sequence[Speed]
    goes_on: bool = True


@dataclass(frozen=True)
class Withdrawn:
    """What was `Found` under this name does not last, or does not stand out from the other builds."""

    target: str
    name: str


@dataclass(frozen=True)
class Suggestion:
    """A sentence in three parts. In our own words, backticks mark code. `quoted` may be any text."""

    start: str
    quoted: str = ""
    end: str = ""


@dataclass(frozen=True)
class SmallGap:
    """So far the ends differ by little in the way that is sought. The search goes on."""

    target: str
    find: str
    speeds: Sequence[Speed]
    suggestions: Sequence[Suggestion]


@dataclass(frozen=True)
class Progress:
    """Where the work on one target stands."""

    target: str
    task: str  # Such as "confirm" or "look back 16".
    doing: str  # Such as "building v1.2" or "measuring".
    low: str  # The suspected span runs from `low` to `high`, which are labels or short hashes.
    high: str
    commits_left: int
    builds: int
    launches: int
    seconds_left: float | None
    compiler: str = ""  # The compiler's own count, such as "34/120", or that of a download.
    speeds: Sequence[Speed] = ()  # Those of the two ends.
    is_narrowing: bool = True  # If it is not, the span is not worth showing.
    is_downloading: bool = False


Event = Started | Notice | Writing | Progress | Found | Withdrawn | SmallGap
Listener = Callable[[Event], None]
