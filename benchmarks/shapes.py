"""Made-up histories of every shape, each with its right answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from benchmarks.simulation import FLUKE, SimulatedHistory
from perfbisect.search.outcome import Verdict
from perfbisect.search.records import Rewrite, Variant

COMMITS = 100


@dataclass
class Case:
    """Sizes are given as for a slowdown. `sign` is -1 to mirror the history for `find = "faster"`."""

    rng: Generator
    sign: int = 1
    commits: int = COMMITS
    metrics: int = 1
    verdict: Verdict = "culprit"
    also_right: tuple[Verdict, ...] = ()
    answer: set[tuple[str, tuple[Variant, ...]]] = field(default_factory=set)
    optional: set[tuple[str, tuple[Variant, ...]]] = field(default_factory=set)  # true, but not required
    guilty: set[Variant] = field(default_factory=set)  # naming one is no false blame, though it may be wrong

    def __post_init__(self) -> None:
        line = [f"c{index}" for index in range(self.commits + 1)]
        self.history = SimulatedHistory(line, {node: np.zeros(self.metrics) for node in line})

    def size(self) -> float:
        return math.log(1 + self.rng.uniform(0.05, 0.2))

    def places(self, count: int) -> list[int]:
        return [int(place) + 1 for place in self.rng.choice(self.commits, count, replace=False)]

    def move(self, place: int, size: float, metric: int = 0) -> None:
        for node in self.history.line[place:]:
            self.history.costs[node][metric] += self.sign * size
        if size >= 0.02:
            self.guilty.add(self.history.line[place])

    def step(self, place: int, size: float | None = None, metric: int = 0) -> None:
        self.move(place, size or self.size(), metric)
        self.answer.add((f"m{metric}", (self.history.line[place],)))

    def stretch(self, shortest: int, longest: int) -> range:
        length = int(self.rng.integers(shortest, longest + 1))
        start = int(self.rng.integers(1, self.commits - length))
        return range(start, start + length)

    def nodes(self, places: range) -> list[Variant]:
        return [self.history.line[place] for place in places]

    def step_clear_of(self, stretch: range) -> None:
        clear = [place for place in self.places(self.commits) if not stretch.start <= place <= stretch.stop]
        self.step(clear[0])


def no_change(case: Case) -> None:
    case.verdict = "not_reproduced"


def one_step(case: Case) -> None:
    case.step(*case.places(1))


def tenfold_step(case: Case) -> None:
    case.step(case.places(1)[0], math.log(10))


def two_steps(case: Case) -> None:
    for place in case.places(2):
        case.step(place)


def three_steps(case: Case) -> None:
    for place in case.places(3):
        case.step(place)


def a_step_in_each_metric(case: Case) -> None:
    for metric, place in enumerate(case.places(case.metrics)):
        case.step(place, metric=metric)


def dip_and_step(case: Case) -> None:
    """The lasting step falls before, inside or after a dip that is two to three times as deep."""
    lasting, *dip = case.places(3)
    size = case.size()
    depth = size * case.rng.uniform(2, 3)
    case.step(lasting, size)
    case.move(min(dip), depth)
    case.move(max(dip), -depth)


def dip_alone(case: Case) -> None:
    start, end = sorted(case.places(2))
    case.move(start, math.log(2))
    case.move(end, -math.log(2))
    case.verdict = "not_reproduced"


def gain_and_step(case: Case) -> None:
    """A lasting gain, before or after a step that leaves the ends 5 to 20% apart all the same."""
    step, gain = case.places(2)
    size = case.size()
    case.move(gain, -size)
    case.step(step, size + case.size())


def lost_gain_and_step(case: Case) -> None:
    """The commit that loses the gain is a lasting slowdown too, but the ends cannot show it."""
    lasting, *gain = case.places(3)
    size = case.size()
    height = size * case.rng.uniform(2, 3)
    case.step(lasting, size)
    case.move(min(gain), -height)
    case.move(max(gain), height)
    case.optional.add(("m0", (case.history.line[max(gain)],)))


def slide(case: Case) -> None:
    each = case.size() / case.commits
    for place in range(1, case.commits + 1):
        case.move(place, each)
    case.verdict = "gradual"


def step_among_broken(case: Case) -> None:
    stretch = case.stretch(1, 20)
    case.history.unbuildable.update(case.nodes(stretch))
    case.move(int(case.rng.integers(stretch.start, stretch.stop + 1)), case.size())
    case.answer.add(("m0", tuple(case.nodes(range(stretch.start, stretch.stop + 1)))))
    case.verdict = "range"


def step_on_an_island(case: Case) -> None:
    stretch = case.stretch(6, 14)
    place = int(case.rng.integers(stretch.start + 2, stretch.stop - 1))
    case.history.unbuildable.update(set(case.nodes(stretch)) - set(case.nodes(range(place - 1, place + 1))))
    case.step(place)


def long_broken_stretch(case: Case) -> None:
    stretch = case.stretch(30, 60)
    case.history.unbuildable.update(case.nodes(stretch))
    case.step_clear_of(stretch)


def silent_commits(case: Case) -> None:
    stretch = case.stretch(1, 30)
    case.history.crashing.update(case.nodes(stretch))
    case.step_clear_of(stretch)


def too_fast_commits(case: Case) -> None:
    stretch = case.stretch(1, 30)
    for node in case.nodes(stretch):
        case.history.costs[node] -= math.log(8)
    case.step_clear_of(stretch)


def identical_builds(case: Case) -> None:
    """Half of the commits change nothing that is built."""
    (culprit,) = case.places(1)
    case.step(culprit)
    line = case.history.line
    programs = case.history.programs
    for place in range(1, len(line)):
        if place != culprit and case.rng.random() < 0.5:
            programs[line[place]] = programs.get(line[place - 1], line[place - 1])


def step_in_a_merge(case: Case) -> None:
    (place,) = case.places(1)
    size = case.size()
    history = case.history
    case.move(place, size)
    fork = history.line[max(0, place - 1 - int(case.rng.integers(10)))]
    side = [f"s{index}" for index in range(int(case.rng.integers(1, 20)))]
    culprit = int(case.rng.integers(len(side)))
    for index, node in enumerate(side):
        change = case.sign * size if index >= culprit else 0
        history.costs[node] = history.costs[fork] + change
    history.merged[history.line[place]] = [[fork, *side]]
    case.guilty.add(side[culprit])
    case.answer.add(("m0", (side[culprit],)))


def step_made_by_a_merge(case: Case) -> None:
    """The merge's side does not show the step, or does not build."""
    step_in_a_merge(case)
    ((merge, ((fork, *side),)),) = case.history.merged.items()
    case.history.costs.update(dict.fromkeys(side, case.history.costs[fork]))
    if case.rng.random() < 0.5:
        case.history.unbuildable.update(side)
    case.guilty = {merge}
    case.answer = {("m0", (merge,))}


def _fixed(case: Case, start: int, fix: int, lasting: int) -> tuple[Variant, Variant]:
    """A slowdown that is fixed, and a lasting one of the same size. To name the first is to be wrong."""
    size = case.size()
    line = case.history.line
    case.move(start, size)
    case.move(fix, -size)
    case.guilty.clear()
    case.step(lasting, size)
    return line[start], line[fix]


def _rewritten(case: Case, commit: Variant, *known: Rewrite) -> None:
    """Git shows up to two harmless rewrites of its lines beside those that are `known`."""
    later = case.history.line[case.history.line.index(commit) + 1 :]
    harmless = [
        Rewrite(str(node), "rewrites") for node in case.rng.permutation(later)[: case.rng.integers(3)]
    ]
    case.history.rewritten[commit] = [*known, *harmless]


def fixed_then_another(case: Case) -> None:
    """The fix is a revert or, as often, a rewrite."""
    commit, fix = _fixed(case, *sorted(case.places(3)))
    _rewritten(case, commit, Rewrite(fix, "restores" if case.rng.random() < 0.5 else "rewrites"))


def another_then_fixed(case: Case) -> None:
    start, lasting, fix = sorted(case.places(3))
    commit, revert = _fixed(case, start, fix, lasting)
    _rewritten(case, commit, Rewrite(revert, "restores"))


def fixed_elsewhere_then_another(case: Case) -> None:
    """The fix is in other files, so only a revert on the bad end shows it."""
    commit, fix = _fixed(case, *sorted(case.places(3)))
    case.history.fixed_at[commit] = fix


def revert_and_reland(case: Case) -> None:
    start, fix, again = sorted(case.places(3))
    commit, revert = _fixed(case, start, fix, again)
    _rewritten(case, commit, Rewrite(revert, "restores"))
    _rewritten(case, case.history.line[again])


def slide_read_to_two_digits(case: Case) -> None:
    slide(case)
    case.history.digits = 2
    case.also_right = ("inconclusive", "not_reproduced")
    start = case.rng.uniform(0, math.log(10))
    for costs in case.history.costs.values():
        costs += start


Shape = Callable[[Case], None]


def layout_luck(most: float, *, step: bool) -> Shape:
    """Each build is off by up to `most`. The step is 15 to 30%."""

    def shape(case: Case) -> None:
        if step:
            case.step(case.places(1)[0], math.log(1 + case.rng.uniform(0.15, 0.3)))
        else:
            case.verdict = "not_reproduced"
            case.also_right = ("gradual", "inconclusive")
        for costs in case.history.costs.values():
            costs += math.log(1 + case.rng.uniform(-most, most))

    return shape


# A conversation gives two counters of tokens and four times. The first counter explains the first time.
CHAT_METRICS = 6
_LEEWAY = 8


def _count_tokens(case: Case, place: int | None, *, wobbles: bool) -> None:
    """The first counter goes from 2 to 66 at `place`. Any build may add up to the leeway to each counter."""
    history = case.history
    history.counters = dict.fromkeys((0, 1), _LEEWAY)
    for position, node in enumerate(history.line):
        tokens = np.array([2, 2]) + wobbles * case.rng.integers(_LEEWAY + 1, size=2)
        if place and (position >= place) == (case.sign > 0):
            tokens[0] += 64
        history.costs[node][:2] = np.log(tokens)
    if place:
        case.answer.add(("m0", (history.line[place],)))
        case.step(place, math.log(2.2), metric=2)


def exact_counter(case: Case) -> None:
    _count_tokens(case, *case.places(1), wobbles=False)


def counter_that_wobbles(case: Case) -> None:
    _count_tokens(case, *case.places(1), wobbles=True)


def counter_that_only_wobbles(case: Case) -> None:
    _count_tokens(case, None, wobbles=True)
    case.verdict = "not_reproduced"


def counter_and_another_step(case: Case) -> None:
    """Another commit makes another time 50% worse."""
    counted, timed = case.places(2)
    _count_tokens(case, counted, wobbles=False)
    case.step(timed, math.log(1.5), metric=3)


def counter_that_seems_exact(case: Case) -> None:
    """Only 60% of the launches on its slower side show the step. That fools the short trial most."""
    [place] = case.places(1)
    line = case.history.line
    case.history.counters = {0: 0}
    case.history.flukes = dict.fromkeys(line[place:] if case.sign > 0 else line[:place], 0.4)
    case.step(place, FLUKE)


SHAPES: list[Shape] = [
    no_change,
    one_step,
    tenfold_step,
    two_steps,
    three_steps,
    a_step_in_each_metric,
    dip_and_step,
    dip_alone,
    gain_and_step,
    lost_gain_and_step,
    slide,
    step_among_broken,
    step_on_an_island,
    long_broken_stretch,
    silent_commits,
    too_fast_commits,
    identical_builds,
    step_in_a_merge,
    step_made_by_a_merge,
    fixed_then_another,
    another_then_fixed,
    fixed_elsewhere_then_another,
    revert_and_reland,
    slide_read_to_two_digits,
]
