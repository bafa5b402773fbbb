"""What the search asks of the world, and what it answers.

Every number is a *cost*: the natural log of a metric, signed so that higher is worse.
The search is deterministic, so replaying a measurer's recorded answers rebuilds its state.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from perfbisect.stats.fit import Fit

Node = str
Bounds = tuple[int, int]  # a span, by the positions of its ends in the line
Costs = Mapping[str, float]
Direction = Literal["slower", "faster"]
Purpose = Literal["reproduce", "search", "confirm", "compare"]
Verdict = Literal["culprit", "range", "gradual", "not_reproduced", "inconclusive"]
Obstacle = Literal["digits", "variation", "masked"]  # why more launches would not settle it
DoubtKind = Literal["huge_gap", "failures", "lost_rows", "from_zero", "slow_launches", "digits"]


@dataclass(frozen=True)
class Goal:
    find: Direction = "slower"
    min_effect: float = 0.02
    false_blame: float = 0.01
    metric: str | None = None
    allow_huge_gap: bool = False
    try_revert: bool = False  # on the bad end, even if builds are dear
    enter_merges: bool = True
    watch_ends: bool = True  # launch ends that seem alike until slow launches would show
    old_rules: bool = False  # asks what the first release asked, so that its runs need no new launches


@dataclass(frozen=True)
class Shift:
    """The change in cost from one node to another, with its 95% interval."""

    before: float
    change: float
    low: float
    high: float


@dataclass(frozen=True)
class Stage:
    """Progress: what the search is doing, and the span that it suspects."""

    purpose: Purpose
    low: Node
    high: Node
    commits_left: int
    metrics: tuple[str, ...] = ()
    for_more: bool = False  # a step is confirmed, and the rest of the line is being checked
    noise: float | None = None  # of a pair, against what the ends' gap has over min_effect


@dataclass(frozen=True)
class Trial:
    """The terms of one confirmation, fixed before its first launch."""

    before: Node
    after: Node
    metric: str
    scale: float
    alpha: float


class Rewrite(NamedTuple):
    """A later commit that puts back the lines from before a step, changes its lines, or only its files."""

    node: Node
    kind: Literal["restores", "rewrites", "touches"]


class Measurer(Protocol):
    """Builds and measures nodes. Any method may raise `OutOfBudget`."""

    def build(self, nodes: Sequence[Node]) -> Sequence[bool]:
        """Build them, side by side where that pays, and say which ones built."""

    def measure(self, nodes: Sequence[Node], purpose: Purpose) -> Mapping[Node, Costs]:
        """Launch each built node once, afresh, in random order. Nodes that cannot run are left out."""

    def shuffled(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """In an order of which any is as likely as any other."""

    def shorten(self, metrics: Sequence[str], *, roughly: bool = False) -> None:
        """Until the next call, launches need give only these metrics. None stands for all."""

    def rounding(self, node: Node) -> Costs:
        """How far each cost of a launched node may be off through its last printed digit."""

    def failed_launches(self, node: Node) -> int:
        """How often it has failed so far, also where another attempt then worked."""

    def zero_rows(self, node: Node) -> Set[str]:
        """The rows where lower is better that have only ever read zero, and so have no cost."""

    def identical(self, first: Node, second: Node) -> bool:
        """Whether two built nodes are the same program."""

    def pick(self, span: Sequence[Node]) -> Node:
        """Choose the inner node of `span` that halves it best for what it costs to build."""

    def sides(self, parent: Node, merge: Node) -> Sequence[Sequence[Node]]:
        """The lines that `merge` joined to `parent`, each from its fork point. None for a plain commit."""

    def rewrites(self, line: Sequence[Node]) -> Sequence[Rewrite]:
        """The later nodes that may undo the step from `line[0]` to `line[1]`, likeliest first."""

    def without(self, before: Node, after: Node, onto: Node, *, partly: bool = False) -> Node | None:
        """A node for `onto` with that step reverted. None on a conflict; `partly` skips such files."""

    def builds_are_cheap(self) -> bool: ...

    def persist(self) -> bool:
        """Asked before giving up on noise. True when the user has asked again, so try for longer."""

    def tell(self, event: Stage | Trial) -> None: ...


@dataclass(frozen=True)
class Step:
    """A confirmed change in one metric."""

    metric: str
    before: Node
    nodes: tuple[Node, ...]  # one commit, or broken commits and the first working one after them
    shifts: Mapping[str, Shift]  # every metric, from `before` to the last of `nodes`
    share: float
    merges: tuple[Node, ...] = ()  # entered on the way to it, outermost first
    unmeasured_rewrites: tuple[Node, ...] = ()
    revert_failed: bool = False


def by_commit(steps: Iterable[Step]) -> list[list[Step]]:
    groups: dict[tuple[Node, ...], list[Step]] = {}
    for step in steps:
        groups.setdefault((step.before, *step.nodes), []).append(step)
    return list(groups.values())


@dataclass(frozen=True)
class UndoneStep:
    """A change that was seen to be undone before the bad end."""

    metric: str
    first_seen: Node
    gone_by: Node
    change: float


@dataclass(frozen=True)
class DismissedStep:
    """A confirmed change that is not named: it is within luck, or reverting it recovers nothing."""

    metric: str
    node: Node
    change: float
    reason: Literal["luck", "revert"]


@dataclass(frozen=True)
class Doubt:
    """A reason why two nodes cannot be called alike, whatever their usual launches show."""

    kind: DoubtKind
    metrics: tuple[str, ...] = ()
    counts: tuple[int, int] = (0, 0)  # of the launches of each node that failed, lacked the row or were slow
    rounds: int = 0
    size: float = 0  # of a slow launch or of the rounding, as a cost


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    ends: Mapping[str, Shift] = field(default_factory=dict)
    steps: Sequence[Step] = ()
    dips: Sequence[UndoneStep] = ()
    dismissed: Sequence[DismissedStep] = ()
    variation: Costs = field(default_factory=dict)  # between builds, as a standard deviation, where shown
    remaining: Sequence[tuple[Node, Node]] = ()
    # The largest step in the direction sought that the data still allows, as a positive cost.
    largest_possible: Costs = field(default_factory=dict)
    curve: Mapping[Node, Costs] = field(default_factory=dict)  # each node's cost as the search saw it
    fit: Callable[[], Fit] = field(default=Fit, compare=False)  # the same for people, worked out on demand
    twins: Mapping[Node, Node] = field(default_factory=dict)  # to the node whose launches each one shares
    implausible: Sequence[Node] = ()  # nodes that ran, but too fast to be believed
    stopped: str = ""  # why the search stopped with spans remaining, and what would help
    obstacle: Obstacle | None = None
    doubts: Sequence[Doubt] = ()


class EndFailed(Exception):
    """An end of the range does not build or run."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.node = node


class HugeGap(Exception):
    """The ends are so far apart that one of them is probably broken."""

    def __init__(self, metric: str, shift: Shift) -> None:
        super().__init__(metric)
        self.metric = metric
        self.shift = shift
