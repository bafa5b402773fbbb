"""Every round launched so far, and what it says about any two nodes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import numpy as np

from perfbisect.stats.estimate import Z_REPORTED, Estimate, Mask, Vector, trimmed_mean
from perfbisect.stats.fit import Fit, fit
from perfbisect.stats.protocol import Costs, EndFailed, Goal, Measurer, Node, Purpose, Shift

MISSES = 3  # launches failed in a row before a node that has run is given up, as one may be an accident
TOO_FAST = math.log(3)  # a build this much faster than both ends probably skips its work
TOO_FAST_PAIRED = TOO_FAST / 2  # its own round must show this much of it, as machines speed up too
FLOOR_DIVISOR = 50  # noise counts as at least min_effect over this, so a constant metric can be divided by
LEAST_FLOOR = 1e-9  # the same, for a min_effect of zero
LATEST = 10  # rounds that show how the machine drifts now
BATCH_DIVISOR = 12  # batches grow with the rounds so far, as each look is a chance to be fooled


class Samples:
    """Costs are held as vectors over `metrics`, signed so that the change sought is a rise."""

    def __init__(self, measurer: Measurer, goal: Goal, *, takes_late_metrics: bool = False) -> None:
        """The first round names the metrics. With `takes_late_metrics`, any later one may add to them."""
        self._takes_late_metrics = takes_late_metrics
        self.measurer = measurer
        self.goal = goal
        self.sign = 1 if goal.find == "slower" else -1
        self.metrics: list[str] = []
        self.launches = 0
        self.implausible: list[Node] = []
        self._floor = max(goal.min_effect / FLOOR_DIVISOR, LEAST_FLOOR)
        self._twin: dict[Node, Node] = {}  # each node tried, to the first one that is the same program
        self._broken: set[Node] = set()
        self._misses: Counter[Node] = Counter()
        self._costs: dict[Node, dict[int, Vector]] = defaultdict(dict)  # by round
        self._has: dict[Node, Mask] = {}
        self._asked: dict[Node, Mask] = {}  # the metrics that its launches had to give
        self._needed: Mask | bool = True
        self._rounding: dict[Node, Vector] = {}
        self._rounds = 0
        self._shared: dict[tuple[Node, ...], list[int]] = {}
        self._steadied: dict[tuple[Node, Node], tuple[Estimate, Vector, Estimate]] = {}
        self._estimates: dict[tuple[Node, Node], tuple[int, Estimate]] = {}

    def build(self, nodes: Sequence[Node]) -> bool:
        """Build those not yet tried, and say whether all of them work."""
        if new := [node for node in dict.fromkeys(nodes) if node not in self._twin]:
            for node, built in zip(new, self.measurer.build(new), strict=True):
                known = (other for other in self._twin.values() if self.works(other))
                twins = (other for other in known if built and self.measurer.identical(other, node))
                self._twin[node] = next(twins, node)
                if not built:
                    self._broken.add(node)
        return self.works(*nodes)

    def open(self, before: Node, after: Node, purpose: Purpose) -> None:
        """Build two ends and launch their first round, which names the metrics."""
        self.build([before, after])
        self.require(before, after)
        answers = self.measurer.measure(list(dict.fromkeys([before, after])), purpose)
        self.metrics = sorted({metric for costs in answers.values() for metric in costs})
        self._variance, self._freedom = np.zeros((2, len(self.metrics)))
        self._ends = before, after
        self._twin[after] = after  # ends are launched even if they are one program
        self._note({node: answers.get(node, {}) for node in (before, after)})
        self.require(before, after)

    def require(self, *ends: Node) -> None:
        for end in ends:
            if not self.works(end):
                raise EndFailed(end)

    def measure(self, nodes: Sequence[Node], purpose: Purpose, rounds: int = 1) -> None:
        # A confirmation launches the very commits that it speaks of.
        nodes = list(dict.fromkeys(node if purpose == "confirm" else self._twin[node] for node in nodes))
        for _ in range(rounds):
            if self.works(*nodes):
                answers = self.measurer.measure(nodes, purpose)
                self._note({node: answers.get(node, {}) for node in nodes})

    def measure_apart(self, pair: Sequence[Node], times: int) -> None:
        """Launch each of the two so many times, all in one random order. Their nth launches form a round."""
        launches: dict[Node, list[Costs]] = {node: [] for node in pair}
        for node in self.measurer.shuffled([*pair] * times):
            launches[node].append(self.measurer.measure([node], "confirm").get(node, {}))
        for costs in zip(*launches.values(), strict=True):
            self._note(dict(zip(pair, costs, strict=True)))

    @contextmanager
    def shortened(self, needed: Mask, *, roughly: bool) -> Iterator[None]:
        self._needed = needed
        self.measurer.shorten(list(compress(self.metrics, needed)), roughly=roughly)
        try:
            yield
        finally:
            self._needed = True
            self.measurer.shorten([])

    def _note(self, answers: dict[Node, Costs]) -> None:
        if self._takes_late_metrics:
            self._add_metrics({metric for costs in answers.values() for metric in costs} - set(self.metrics))
        for launched, costs in answers.items():
            node = self._twin[launched]
            if rounding := costs and self.measurer.rounding(launched):
                self._rounding[node] = np.array([rounding.get(metric, 0.0) for metric in self.metrics])
            vector = self.sign * np.array([costs.get(metric, math.nan) for metric in self.metrics], float)
            present = np.isfinite(vector)
            vector[~present] = math.nan
            self._costs[node][self._rounds] = vector
            if present.any():
                self._misses[node] = 0
                self._has[node] = present | self._has.get(node, False)
                self._asked[node] = present | self._needed | self._asked.get(node, False)
            else:
                self._misses[node] += 1
                if node not in self._has or self._misses[node] >= MISSES:
                    self._broken.add(node)
        self._rounds += 1
        self._shared.clear()
        self.launches += len(answers)

    def _add_metrics(self, names: set[str]) -> None:
        """Every earlier launch gets a gap for them."""
        if not names:
            return
        self.metrics += sorted(names)
        more = 0, len(names)
        for by_round in self._costs.values():
            for index, costs in by_round.items():
                by_round[index] = np.pad(costs, more, constant_values=math.nan)
        self._has = {node: np.pad(mask, more) for node, mask in self._has.items()}
        self._asked = {node: np.pad(mask, more, constant_values=True) for node, mask in self._asked.items()}
        self._rounding = {node: np.pad(vector, more) for node, vector in self._rounding.items()}
        self._variance = np.pad(self._variance, more)
        self._freedom = np.pad(self._freedom, more)
        self._estimates.clear()

    def reject_if_too_fast(self, node: Node, beside: Sequence[Node] = ()) -> None:
        cost = self.sign * self.level(node)
        fast = self.sought()
        for end in self._ends:
            fast &= cost < self.sign * self.level(end) - TOO_FAST
        for other in beside:
            fast &= self.sign * self.estimate(other, node).change < -TOO_FAST_PAIRED
        if fast.any():
            self._broken.add(self._twin[node])
            self.implausible.append(node)

    def sought(self) -> Mask:
        return np.array([self.goal.metric in (None, metric) for metric in self.metrics], bool)

    def tried(self, node: Node) -> bool:
        return node in self._twin

    def works(self, *nodes: Node) -> bool:
        return all(self.tried(node) and self._twin[node] not in self._broken for node in nodes)

    def same(self, first: Node, second: Node) -> bool:
        return self._twin[first] == self._twin[second]

    def has(self, *nodes: Node) -> Mask:
        """The metrics that all of these give. A broken node gives none, and one not yet launched all."""
        given = np.full(len(self.metrics), self.works(*nodes))
        for node in filter(self.tried, nodes):
            if (twin := self._twin[node]) in self._has:
                given &= self._has[twin] | ~self._asked[twin]
        return given

    def rounds(self, *nodes: Node) -> list[int]:
        """The rounds that launched all of these."""
        if nodes not in self._shared:
            first, *others = (self._costs[self._twin[node]].keys() for node in nodes)
            self._shared[nodes] = sorted(set(first).intersection(*others))
        return self._shared[nodes]

    def costs(self, node: Node, rounds: Sequence[int]) -> Vector:
        """A row for each round, or one row of gaps if there is none."""
        by_round = self._costs[self._twin[node]]
        return np.array([by_round[index] for index in rounds] or [np.full(len(self.metrics), math.nan)])

    def rounding(self, *nodes: Node) -> Vector:
        """The most that their last printed digits may add to a change between these."""
        none = np.zeros(len(self.metrics))
        return sum((self._rounding.get(self._twin[node], none) for node in nodes), none)

    def launch_noise(self) -> Vector:
        """The standard deviation of one launch, going by the best measured pair."""
        return np.maximum(np.sqrt(self._variance / 2), self._floor)

    def wander(self) -> Vector:
        """The standard deviation of the ends' latest launches, which unlike a pair's includes the drift."""
        latest = (self.costs(end, self.rounds(*self._ends)[-LATEST:]) for end in self._ends)
        return np.asarray(np.sqrt(np.mean([trimmed_mean(costs).variance for costs in latest], axis=0)))

    def level(self, node: Node) -> Vector:
        return trimmed_mean(self.costs(node, self.rounds(node))).change

    def paired(self, before: Node, after: Node) -> Estimate:
        """The change, from the rounds that launched both and nothing else. Also learns the noise."""
        rounds = self.rounds(before, after)
        cached = self._estimates.get((before, after))
        if cached and cached[0] == len(rounds):
            return cached[1]
        found = trimmed_mean(self.costs(after, rounds) - self.costs(before, rounds))
        self._estimates[before, after] = len(rounds), found
        if not self.same(before, after) and (better := found.freedom >= self._freedom).any():
            self._variance = np.where(better, found.variance, self._variance)
            self._freedom = np.where(better, found.freedom, self._freedom)
        return found

    def estimate(self, before: Node, after: Node) -> Estimate:
        found, known = self.paired(before, after), self._steadied.get((before, after))
        if not (known and known[0] is found and known[1] is self._variance):
            known = self._steadied[before, after] = found, self._variance, self.steadied(found)
        return known[2]

    def steadied(self, found: Estimate, pairs_of_noise: float = 1.0) -> Estimate:
        """Lend it the noise of the best measured pair."""
        return found.steadied(self._variance * pairs_of_noise, self._freedom, self._floor)

    def shifts(self, before: Node, after: Node, *, with_rounding: bool = True) -> dict[str, Shift]:
        """Every metric for which there is an interval, as a plain cost again."""
        found = self.paired(before, after)
        level = self.sign * trimmed_mean(self.costs(before, self.rounds(before, after))).change
        margins = found.margin(Z_REPORTED) + self.rounding(before, after) * with_rounding
        rows = np.array([level, self.sign * found.change, margins]).T.tolist()
        return {
            metric: Shift(base, change, change - margin, change + margin)
            for metric, (base, change, margin) in zip(self.metrics, rows, strict=True)
            if math.isfinite(margin)
        }

    def named(self, values: Vector) -> dict[str, float]:
        pairs = zip(self.metrics, values.tolist(), strict=True)
        return {metric: value for metric, value in pairs if math.isfinite(value)}

    def curve(self) -> dict[Node, Costs]:
        """Chain each node to the placed one that it shares most rounds with, which cancels the drift."""
        nodes = [node for node in self._has if self.works(node)]
        placed: dict[Node, Vector] = {}
        links = {node: (0, node) for node in nodes}
        while links:
            node = max(links, key=lambda other: links[other][0])
            shared, anchor = links.pop(node)
            chained = placed[anchor] + self.paired(anchor, node).change if shared else math.nan
            placed[node] = np.where(np.isnan(chained), self.level(node), chained)
            for other in links:
                links[other] = max(links[other], (len(self.rounds(node, other)), node))
        twins = self._twin.items()
        return {node: self.named(self.sign * placed[twin]) for node, twin in twins if twin in placed}

    def twins(self) -> dict[Node, Node]:
        """Each node whose launches are pooled with those of an earlier one, to that one."""
        return {node: twin for node, twin in self._twin.items() if node != twin and self.works(node)}

    def fit(self) -> Fit:
        """Unlike `curve` it learns no noise, so a report cannot change the search's questions."""
        rounds: list[dict[Node, Vector]] = [{} for _ in range(self._rounds)]
        for node in filter(self.works, self._has):
            for index, costs in self._costs[node].items():
                rounds[index][node] = self.sign * costs
        return fit(list(filter(None, rounds)), self.metrics)


def batch(rounds: int) -> int:
    """How many rounds to launch before looking again."""
    return 1 + rounds // BATCH_DIVISOR
