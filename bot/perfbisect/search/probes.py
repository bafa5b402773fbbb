"""Which commits of a span to build next, and how many at once, for the most that is learnt in a second."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from perfbisect.search.records import BuildCost

MOST_AT_ONCE = 3  # More would make a round too long for the machine to keep its state.
LEAST_PART = 0.15  # Of a span's weight. A lighter part is not worth a probe of its own yet.
GUESS_SHARE = 0.7  # Of the weight. The rest is spread evenly, so a wrong guess costs under two more probes.
GUESS_IS_RIGHT = 0.5  # The chance that is assumed when the cost of a guess is weighed.
SECONDS_TO_GUESS = 1.5  # Beside two launches, for the profiler and for git.
SHORT_STRETCH = 16  # So many broken commits are tried in full before they are called a range.
WIDEST_GAP = 1 / 6  # A longer stretch is sampled until a working island over this part of it would show.


class Times(NamedTuple):
    """What the work of a probe takes on this machine."""

    build: BuildCost
    launch_seconds: float

    def seconds_for(self, probes: int) -> float:
        return self.build.seconds + probes * self.launch_seconds

    @property
    def probes_at_once(self) -> int:
        """The number of probes that halves a span most often in a second."""
        counts = range(1, min(self.build.side_by_side, MOST_AT_ONCE) + 1)
        return min(counts, key=lambda count: self.seconds_for(count) / math.log2(count + 1))

    def guess_pays(self, candidates: int) -> bool:
        """Return whether profiling the ends is likely to save more time than it takes."""
        at_once = self.probes_at_once
        blind_turns = math.log(candidates, at_once + 1)
        guided_turns = math.ceil(2 / at_once)  # The culprit and its parent have to be built in any case.
        saved = GUESS_IS_RIGHT * (blind_turns - guided_turns) * self.seconds_for(at_once)
        return saved > 2 * self.launch_seconds + SECONDS_TO_GUESS


def weigh(scores: Sequence[float]) -> list[float]:
    """Return each candidate's chance of holding the step, given how strongly a guess points at each."""
    total = sum(scores)
    if not total:
        return [1 / len(scores)] * len(scores)
    return [(1 - GUESS_SHARE) / len(scores) + GUESS_SHARE * score / total for score in scores]


def evenest_cuts(weights: Sequence[float]) -> list[int]:
    """Return every way to cut the candidates in two, as the number before the cut, most even first."""
    half = sum(weights) / 2
    before = list(accumulate(weights, initial=0.0))
    return sorted(range(1, len(weights)), key=lambda cut: round(abs(before[cut] - half), 12))


def choose_cuts(weights: Sequence[float], count: int) -> list[int]:
    """Return up to `count` cuts, in order. Each halves the heaviest part that the ones before have left."""
    edges = [0, len(weights)]
    for _ in range(count):
        parts = {(low, high): sum(weights[low:high]) for low, high in pairwise(edges) if high - low > 1}
        if max(parts.values(), default=0) < LEAST_PART * sum(weights):
            break
        low, high = max(parts, key=parts.__getitem__)
        edges = sorted([*edges, low + evenest_cuts(weights[low:high])[0]])
    return edges[1:-1]


def around_broken(broken: Sequence[int], end: int) -> int | None:
    """Gallop out of the broken commits between 0 and `end`, find their edges, and then look for an island."""
    first = broken[0]
    last = broken[-1]
    stride = last - first + 1
    if first > 1 and first >= end - last:
        return min(first - min(stride, first // 2), end // 2)
    if end - last > 1:
        return max(last + min(stride, (end - last) // 2), end // 2)
    left, right = max(pairwise([0, *broken]), key=lambda gap: gap[1] - gap[0])
    allowed = 1 if stride <= SHORT_STRETCH else stride * WIDEST_GAP
    return (left + right) // 2 if right - left > allowed else None
