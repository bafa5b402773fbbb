"""What a search or a comparison is asked, and what it answers. Sizes are costs, as in `records`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from perfbisect.errors import OutOfBudget
from perfbisect.search.failures import Failure
from perfbisect.search.records import Costs, Variant
from perfbisect.sought import Find

Verdict = Literal["culprit", "range", "gradual", "not_reproduced", "inconclusive"]
Obstacle = Literal["digits", "variation", "masked"]  # More launches would not remove it.
DoubtKind = Literal["huge_gap", "failures", "lost_rows", "from_zero", "slow_launches", "digits"]


@dataclass(frozen=True)
class Goal:
    find: Find = "slower"
    min_effect: float = 0.02
    false_blame: float = 0.01
    metric: str | None = None
    allow_huge_gap: bool = False
    try_revert: bool = False  # Revert each culprit on the bad end, even if builds are dear.
    first: bool = False  # Stop once a commit is named.
    failure: Failure | None = None  # An earlier search has followed this one, so no other will do.

    @property
    def sign(self) -> int:
        """The factor that makes the change sought a rise."""
        return 1 if self.find == "slower" else -1

    def seeks(self, metric: str) -> bool:
        return self.metric in (None, metric)


@dataclass(frozen=True)
class Shift:
    """The change in cost from one variant to another, with its 95% interval."""

    before: float
    change: float
    low: float
    high: float
    leeway: float = 0  # A change up to this size means nothing.
    is_exact: bool = False  # It is that of a counter which repeats exactly.

    @property
    def beyond_leeway(self) -> float:
        """The part of the change that means something."""
        return math.copysign(max(abs(self.change) - self.leeway, 0), self.change)


@dataclass(frozen=True)
class Step:
    """A confirmed change in one metric."""

    metric: str
    before: Variant
    commits: tuple[Variant, ...]  # One commit, or broken commits and the first working one after them.
    shifts: Mapping[str, Shift]  # Every metric, from `before` to the last of `commits`.
    share: float
    merges: tuple[Variant, ...] = ()  # Those that were entered on the way to it, outermost first.
    unmeasured_rewrites: tuple[Variant, ...] = ()
    revert_failed: bool = False


def by_commit(steps: Iterable[Step]) -> list[list[Step]]:
    """Group the steps that the same commits made."""
    groups: dict[tuple[Variant, ...], list[Step]] = {}
    for step in steps:
        groups.setdefault((step.before, *step.commits), []).append(step)
    return list(groups.values())


@dataclass(frozen=True)
class SuspectedStep:
    """A change in one metric that one of these commits may have made. It is not confirmed."""

    metric: str
    before: Variant
    commits: tuple[Variant, ...]
    shift: Shift


@dataclass(frozen=True)
class UndoneStep:
    """A change that was seen to be undone before the bad end."""

    metric: str
    first_seen: Variant
    gone_by: Variant
    change: float


@dataclass(frozen=True)
class DismissedStep:
    """A confirmed change that is not named: it is within luck, or reverting it recovers nothing."""

    metric: str
    commit: Variant
    change: float
    reason: Literal["luck", "revert"]


@dataclass(frozen=True)
class Doubt:
    """A reason why two variants cannot be called alike, whatever their usual launches show."""

    kind: DoubtKind
    metrics: tuple[str, ...] = ()
    counts: tuple[int, int] = (0, 0)  # The launches of each that failed, lacked the row or were slow.
    rounds: int = 0
    size: float = 0  # The cost of a slow launch, or of the rounding.


@dataclass(frozen=True)
class SlowLaunches:
    """How many launches of each of two variants were far slower than its usual one."""

    metric: str
    size: float  # The cost of a slow launch over a usual one.
    counts: tuple[int, int]
    rounds: int
    beyond_chance: bool


class StopKind(Enum):
    BUDGET = auto()
    NOISE = auto()
    TOO_CLOSE = auto()  # The change is too near min_effect to confirm it or to rule it out.
    END_FAILED = auto()
    OBSTACLE = auto()
    UNFINISHED = auto()  # The search is still going on.
    FIRST = auto()  # A commit is named, and only one was asked for.


@dataclass(frozen=True)
class Stop:
    """Why spans remain."""

    kind: StopKind
    advice: str  # The reason and what would help, in whole sentences.
    spent: OutOfBudget | None = None
    variant: Variant | None = None  # The end that failed.

    @staticmethod
    def out_of_budget(spent: OutOfBudget) -> "Stop":
        return Stop(StopKind.BUDGET, spent.advice, spent)


@dataclass(frozen=True)
class Level:
    """A variant's cost in one metric, on the scale that all variants of its experiment share."""

    cost: float
    margin: float  # At 95%, against the other variants. It is infinite while the noise is unknown.


@dataclass(frozen=True)
class Outcome:
    """Every figure in it comes from one fit, so `ends`, each step's `shifts` and `levels` agree exactly."""

    verdict: Verdict
    ends: Mapping[str, Shift] = field(default_factory=dict)
    steps: Sequence[Step] = ()
    dips: Sequence[UndoneStep] = ()
    dismissed: Sequence[DismissedStep] = ()
    variation: Costs = field(default_factory=dict)  # Between builds, as a standard deviation, where shown.
    remaining: Sequence[tuple[Variant, Variant]] = ()
    suspects: Sequence[SuspectedStep] = ()  # Within what remains, the likeliest first.
    # The largest step in the direction sought that the data still allows, as a positive cost.
    largest_possible: Costs = field(default_factory=dict)
    levels: Mapping[Variant, Mapping[str, Level]] = field(default_factory=dict)  # Of each that works.
    drift: Costs = field(default_factory=dict)  # From the machine's best state to its worst, if beyond noise.
    too_fast: Sequence[Variant] = ()  # These ran, but too fast to be believed.
    stop: Stop | None = None
    obstacle: Obstacle | None = None
    doubts: Sequence[Doubt] = ()
    slow_launches: SlowLaunches | None = None  # If the end that should be the slower one had more of them.

    @property
    def stopped(self) -> str:
        """The reason that spans remain and what would help, or an empty text."""
        return self.stop.advice if self.stop else ""


@dataclass(frozen=True)
class Comparison:
    """Two variants side by side. It names no commit."""

    shifts: Mapping[str, Shift]
    # For each metric sought whose change is beyond min_effect and the noise, the least that it surely is.
    gaps: Costs = field(default_factory=dict)
    drift: Costs = field(default_factory=dict)
    doubts: Sequence[Doubt] = ()  # About the second variant.
    reverse_doubts: Sequence[Doubt] = ()  # About the first, with the counts the other way round.
    slow_launches: SlowLaunches | None = None
    spent: OutOfBudget | None = None  # It is set if the budget ended the comparison early.


class EndFailed(Exception):
    """An end of the range does not build or run."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.variant = variant


class HugeGap(Exception):
    """The ends are so far apart that one of them is probably broken."""

    def __init__(self, metric: str, shift: Shift) -> None:
        super().__init__(metric)
        self.metric = metric
        self.shift = shift
