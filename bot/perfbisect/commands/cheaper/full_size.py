"""Asks the user's own workload whether it has a step, and whether the steps explain its gap.

Its launches are dear, so one pair has to do where it can. One pair says nothing of its own noise, and is
judged by that of the cheaper launches.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, variance
from typing import NamedTuple

import numpy as np

from perfbisect.lab.lab import JournalLab
from perfbisect.result import WentOn
from perfbisect.search.assessment import WORTH_OF_FINDING
from perfbisect.search.fit import Z_LIKELY, Z_REPORTED, Estimate
from perfbisect.search.outcome import Goal, Shift
from perfbisect.search.records import Purpose, Records, Variant

Pair = tuple[Variant, Variant]

_MOST_PAIRS_OF_A_STEP = 8  # A step that is unclear after these is left to the search at full size.
_MOST_PAIRS_OF_THE_ENDS = 3
_PAIRS_TO_STAND_ALONE = 3  # So many know their own noise, which may be far less than that of tiny launches.
_MOST_BORROWED_FREEDOM = 12  # However often it was launched, the cheaper workload is another one.
_LEAST_NOISE = 0.25  # Of min_effect, for a pair.


class _Noise(NamedTuple):
    """That of the change within one pair."""

    variance: float
    freedom: int


@dataclass(frozen=True)
class _Measured:
    """One metric of two builds."""

    start: float  # The first one's cost.
    changes: Sequence[float]  # Each pair gives one, signed so that the change sought is a rise.
    borrowed: _Noise
    least_variance: float
    leeway: float
    is_exact: bool

    @property
    def whole_change(self) -> float:
        return fmean(self.changes)

    @property
    def change(self) -> float:
        """The part of the change that is beyond the leeway."""
        return math.copysign(max(abs(self.whole_change) - self.leeway, 0), self.whole_change)

    def margin(self, z: float) -> float:
        """Return Student's margin. It is infinite while nothing is known of the noise."""
        if self.is_exact:
            return 0
        own = _Noise(variance(self.changes) if len(self.changes) > 1 else 0, len(self.changes) - 1)
        noises = [_pooled([own, self.borrowed])]
        if len(self.changes) >= _PAIRS_TO_STAND_ALONE:
            noises.append(own)
        errors = np.sqrt([max(noise.variance, self.least_variance) / len(self.changes) for noise in noises])
        freedoms = np.array([noise.freedom for noise in noises], float)
        return float(Estimate(np.zeros(len(noises)), errors, freedoms).margin(z).min())


class _Leftover(NamedTuple):
    """The part of the ends' gap in one metric that no step explains."""

    size: float
    margin: float
    worth_finding: float


class FullSize:
    """The launches of the user's own workload. They are rounds of its search, should that have to go on."""

    def __init__(self, lab: JournalLab, cheaper: Records, name_of: Callable[[str], str], goal: Goal) -> None:
        """`name_of` gives what one of the user's metrics is called in the `cheaper` records."""
        self._lab = lab
        self._records = lab.records()
        self._cheaper = cheaper
        self._name_of = name_of
        self._goal = goal

    def shifts(self, pair: Pair) -> dict[str, Shift]:
        """Return the figures to report, for every metric that has an interval."""
        shifts = {}
        for metric, measured in self._measured(pair).items():
            change = self._goal.sign * measured.whole_change
            margin = measured.margin(Z_REPORTED)
            if math.isfinite(margin):
                shifts[metric] = Shift(
                    measured.start,
                    change,
                    change - margin,
                    change + margin,
                    measured.leeway,
                    measured.is_exact,
                )
        return shifts

    def metrics_that_step(self, pair: Pair, expected: Mapping[str, float]) -> list[str] | None:
        """Launch the pair until it is clear whether it has a step that the cheaper workload `expected`.

        Return every metric that surely steps if so, and otherwise none. Return None if it does not run.
        """
        least = self._goal.min_effect
        while self._launch_at_least(pair, 1):
            sought = self._sought(pair)
            z = NormalDist().inv_cdf(1 - self._goal.false_blame / (2 * max(len(sought), 1)))
            stepping = [metric for metric, each in sought.items() if each.change - each.margin(z) > least]
            if any(self._name_of(metric) in expected for metric in stepping):
                return stepping

            pairs = self._records.count(*pair)
            may_yet_step = False
            for metric, measured in sought.items():
                size = expected.get(self._name_of(metric))
                if size is not None:
                    may_be_noise = pairs == 1 and measured.change + measured.margin(Z_LIKELY) > abs(size)
                    may_yet_step |= measured.change > least or may_be_noise
            if not may_yet_step or pairs >= _MOST_PAIRS_OF_A_STEP:
                return []
            self._lab.launch(pair, "confirm")
        return None

    def why_unexplained(self, ends: Pair, steps: Mapping[Pair, Sequence[str]]) -> WentOn | None:
        """Launch the ends, and return why these steps do not explain their gap, or None if they do."""
        stepping = {metric for metrics in steps.values() for metric in metrics}
        for pairs in range(1, _MOST_PAIRS_OF_THE_ENDS + 1):
            if not self._launch_at_least(ends, pairs, "reproduce"):
                return "failed"
            gaps = [each.change for metric, each in self._sought(ends).items() if metric in stepping]
            leftovers = self._leftovers(ends, list(steps)).values()
            reason: WentOn | None = None
            if max(gaps, default=0) < self._goal.min_effect:
                reason = "no_gap"
            elif any(each.size > max(each.worth_finding, each.margin) for each in leftovers):
                reason = "leftover"
            # One pair may have stalled, and a search that goes on needs a second one anyway.
            if reason and pairs > 1:
                return reason
            # Another pair is too dear for what may be noise, and is small beside the largest step.
            worth_finding = max((each.worth_finding for each in leftovers), default=0)
            if not reason and all(each.size <= worth_finding for each in leftovers):
                break
        return None

    def largest_possible(self, ends: Pair, steps: Sequence[Pair]) -> dict[str, float]:
        """Return the cost of the largest further step that the launches still allow, by metric."""
        bounds = {metric: each.size + each.margin for metric, each in self._leftovers(ends, steps).items()}
        return {metric: max(bound, 0) for metric, bound in bounds.items() if math.isfinite(bound)}

    def _leftovers(self, ends: Pair, steps: Sequence[Pair]) -> dict[str, _Leftover]:
        least = self._goal.min_effect
        if list(steps) == [ends]:
            return {metric: _Leftover(0, 0, least) for metric in self._sought(ends)}
        of_steps = [self._measured(pair) for pair in steps]
        leftovers = {}
        for metric, gap in self._sought(ends).items():
            parts = [measured[metric] for measured in of_steps if metric in measured]
            sizes = [part.change for part in parts]
            leftovers[metric] = _Leftover(
                size=gap.change - sum(sizes),
                margin=math.hypot(*(each.margin(Z_REPORTED) for each in (gap, *parts))),
                worth_finding=max(least, WORTH_OF_FINDING * max(sizes, default=0)),
            )
        return leftovers

    def _launch_at_least(self, pair: Pair, rounds: int, purpose: Purpose = "confirm") -> bool:
        """Make sure that the pair has so many rounds, and return whether both still run."""

        def runs() -> bool:
            return all(self._records.works(each) for each in pair if self._records.was_tried(each))

        while runs() and self._records.count(*pair) < rounds:
            self._lab.launch(pair, purpose)
        return runs()

    def _sought(self, pair: Pair) -> dict[str, _Measured]:
        return {metric: each for metric, each in self._measured(pair).items() if self._goal.seeks(metric)}

    def _measured(self, pair: Pair) -> dict[str, _Measured]:
        if not self._records.count(*pair):
            return {}
        least_variance = (_LEAST_NOISE * self._goal.min_effect) ** 2
        found = {}
        leeways = self._records.leeway_of(*pair).tolist()
        is_exact = self._records.is_exact().tolist()
        for row, rounds in enumerate(self._records.table_of(pair)):
            metric = self._records.metrics[row]
            befores, afters = rounds[np.isfinite(rounds).all(axis=1)].T
            if len(befores):
                changes = (self._goal.sign * (afters - befores)).tolist()
                borrowed = self._cheaper_noise(self._name_of(metric))
                found[metric] = _Measured(
                    float(befores.mean()), changes, borrowed, least_variance, leeways[row], is_exact[row]
                )
        return found

    def _cheaper_noise(self, metric: str) -> _Noise:
        """Return how far two cheaper launches of one build lie apart, with all their stalls and drift."""
        costs: dict[Variant, list[float]] = defaultdict(list)
        for each in self._cheaper.rounds:
            if each.in_turns:
                continue  # These are spared the noise that two long launches in a row will meet.
            for variant, own in each.costs.items():
                if metric in own:
                    costs[self._cheaper.program(variant)].append(own[metric])
        pooled = _pooled([_Noise(2 * variance(own), len(own) - 1) for own in costs.values() if len(own) > 1])
        return _Noise(pooled.variance, min(pooled.freedom, _MOST_BORROWED_FREEDOM))


def _pooled(noises: Sequence[_Noise]) -> _Noise:
    freedom = sum(noise.freedom for noise in noises)
    return _Noise(sum(noise.variance * noise.freedom for noise in noises) / max(freedom, 1), freedom)
