"""Progress, as the terminal and the live comment both see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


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
    """A model with random weights, in bytes."""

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


@dataclass(frozen=True)
class Found:
    """A commit is confirmed, or a range that ends at it. The search goes on, and may yet withdraw it."""

    target: str
    name: str
    subject: str
    speeds: Sequence[Speed]


@dataclass(frozen=True)
class Withdrawn:
    """What was `Found` under this name does not last, or does not stand out from the other builds."""

    target: str
    name: str


@dataclass(frozen=True)
class Progress:
    target: str
    # find releases, look back, sweep, reproduce, search, confirm, look for more, upstream, explain, compare
    step: str
    doing: str  # "building b1422", "measuring"
    low: str  # the suspected span, as labels or short hashes
    high: str
    commits_left: int
    builds: int
    launches: int
    seconds_left: float | None
    compiler: str = ""  # its own count, such as "34/120", or a download's
    speeds: Sequence[Speed] = ()  # at the two ends


Event = Started | Notice | Writing | Progress | Found | Withdrawn
Listener = Callable[[Event], None]
