"""The only test that may name a commit: a bet on fresh pairs, valid whenever it stops."""

import math
from collections.abc import Mapping

import numpy as np

from perfbisect.stats.placing import Lead, has_changed
from perfbisect.stats.protocol import EndFailed, Goal, Measurer, Node, Shift, Trial
from perfbisect.stats.samples import Samples, batch

# Timid bets win on faint steps, bold ones on clear steps. The wealth is their average.
BETS = np.array([0.2, 0.45, 0.75, 0.99])
# Most runs hold one trial, so the first gets most of the allowance.
FIRST_SHARE = 0.6
# The scale, as a part of a pair's noise. Under 1, so that a clear pair scores nearly in full.
SCALE = 0.8
PILOT_ROUNDS = 4
MAX_PAIRS_ALONE = 200
MAX_ROUNDS_TO_CARRY = 15


class SequentialTest:
    """If the true change is at most `min_effect`, the wealth ever reaches 1/alpha with chance <= alpha."""

    def __init__(self, samples: Samples, before: Node, after: Node, metric: int, alpha: float) -> None:
        scale = SCALE * math.sqrt(samples.estimate(before, after).variance[metric])
        self.trial = Trial(before, after, samples.metrics[metric], scale, alpha)
        self._samples = samples
        self._metric = metric
        self._wealth = np.ones(len(BETS))
        samples.measurer.tell(self.trial)

    @property
    def confirmed(self) -> bool:
        return bool(self._wealth.mean() * self.trial.alpha >= 1)

    def run(self, pairs: int) -> None:
        samples, pair = self._samples, (self.trial.before, self.trial.after)
        for _ in range(pairs):
            if self.confirmed or not all(map(samples.works, pair)):
                return
            samples.measure(pair, "confirm")
            fresh = samples.rounds(*pair)[-1:]
            before, after = (samples.costs(node, fresh)[0, self._metric] for node in pair)
            if math.isfinite(change := after - before):
                self._wealth *= 1 + BETS * math.tanh((change - samples.goal.min_effect) / self.trial.scale)


class AlphaBudget:
    """Shares `false_blame` among all the trials of a run. A trial taken up again keeps its wealth."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._tests: dict[tuple[Node, Node, int], SequentialTest] = {}

    def test(self, before: Node, after: Node, metric: int) -> SequentialTest:
        key = before, after, metric
        if key not in self._tests:
            held = len(self._tests)
            share = (1 - FIRST_SHARE) / (held * (held + 1)) if held else FIRST_SHARE  # these sum to 1
            self._tests[key] = SequentialTest(self._samples, *key, share * self._samples.goal.false_blame)
        return self._tests[key]


def confirm_change(
    measurer: Measurer, before: Node, after: Node, metric: str, goal: Goal
) -> Mapping[str, Shift] | None:
    """Every metric's shift, if `metric` moves the way of `goal.find` by more than `goal.min_effect`."""
    samples = Samples(measurer, goal)
    if not samples.build([before, after]) or samples.same(before, after):
        return None
    if (column := _open(samples, before, after, metric)) is None:
        return None
    samples.measure([before, after], "search", PILOT_ROUNDS - 1)
    test = SequentialTest(samples, before, after, column, goal.false_blame)
    while not test.confirmed:
        rounds = len(samples.rounds(before, after))
        too_small = samples.estimate(before, after).high(2.5)[column] < goal.min_effect
        if too_small or rounds >= MAX_PAIRS_ALONE or not (samples.works(before) and samples.works(after)):
            return None
        test.run(batch(rounds))
    return samples.shifts(before, after)


def carries(
    measurer: Measurer, without: Node, candidate: Node, with_all: Node, metric: str, goal: Goal
) -> bool | None:
    """Whether `candidate` seems to show most of the change from `without` to `with_all`. None if it fails."""
    samples = Samples(measurer, goal)
    trio, ends = (without, candidate, with_all), (without, with_all)
    if not samples.build(trio):
        return None
    if samples.same(without, candidate) or samples.same(candidate, with_all):
        return not samples.same(without, candidate)
    if (column := _open(samples, without, with_all, metric)) is None:
        return None
    samples.measure(trio, "search", 2)
    samples.reject_if_too_fast(candidate, beside=ends)
    while all(samples.has(node)[column] for node in trio):
        if len(samples.rounds(*trio)) >= 2 * MAX_ROUNDS_TO_CARRY:
            return False  # the references themselves never settled
        gap = max(float(samples.estimate(*ends).change[column]), goal.min_effect)
        changed = has_changed(samples, trio, Lead(column, gap), MAX_ROUNDS_TO_CARRY)
        if changed is not None:
            return changed
        samples.measure(trio, "search")
    return None


def _open(samples: Samples, before: Node, after: Node, metric: str) -> int | None:
    """The metric's column, if both nodes run and give it."""
    try:
        samples.open(before, after, "search")
    except EndFailed:
        return None
    if metric not in samples.metrics:
        return None
    column = samples.metrics.index(metric)
    return column if samples.has(before)[column] and samples.has(after)[column] else None
