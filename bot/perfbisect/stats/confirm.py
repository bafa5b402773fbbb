"""The only test that may name a commit: a bet on fresh pairs, valid whenever it stops."""

import math
from collections.abc import Mapping

import numpy as np

from perfbisect.stats.placing import Lead, has_changed
from perfbisect.stats.protocol import EndFailed, Goal, Lab, Node, Shift, Trial
from perfbisect.stats.record import Record, batch

# Timid bets win on faint steps, bold ones on clear steps. The wealth is their average.
BETS = np.array([0.2, 0.45, 0.75, 0.99])
# Most runs hold one trial, so the first gets most of the allowance.
FIRST_SHARE = 0.6
# The scale, as a part of a pair's noise. Under 1, so that a clear pair scores nearly in full.
SCALE = 0.8
PILOT_ROUNDS = 4
MAX_PAIRS_ALONE = 200
MAX_ROUNDS_TO_CARRY = 15


class Wager:
    """If the true change is at most `min_effect`, the wealth ever reaches 1/alpha with chance <= alpha."""

    def __init__(self, record: Record, before: Node, after: Node, metric: int, alpha: float) -> None:
        scale = SCALE * math.sqrt(record.estimate(before, after).variance[metric])
        self.trial = Trial(before, after, record.metrics[metric], scale, alpha)
        self._record = record
        self._metric = metric
        self._wealth = np.ones(len(BETS))
        record.lab.tell(self.trial)

    @property
    def won(self) -> bool:
        return bool(self._wealth.mean() * self.trial.alpha >= 1)

    def play(self, pairs: int) -> None:
        record, pair = self._record, (self.trial.before, self.trial.after)
        for _ in range(pairs):
            if self.won or not all(map(record.works, pair)):
                return
            record.measure(pair, "confirm")
            fresh = record.rounds(*pair)[-1:]
            before, after = (record.costs(node, fresh)[0, self._metric] for node in pair)
            if math.isfinite(change := after - before):
                self._wealth *= 1 + BETS * math.tanh((change - record.goal.min_effect) / self.trial.scale)


class Court:
    """Shares `false_blame` among all the trials of a run. A trial taken up again keeps its wealth."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._wagers: dict[tuple[Node, Node, int], Wager] = {}

    def wager(self, before: Node, after: Node, metric: int) -> Wager:
        key = before, after, metric
        if key not in self._wagers:
            held = len(self._wagers)
            share = (1 - FIRST_SHARE) / (held * (held + 1)) if held else FIRST_SHARE  # these sum to 1
            self._wagers[key] = Wager(self._record, *key, share * self._record.goal.false_blame)
        return self._wagers[key]


def confirm_change(
    lab: Lab, before: Node, after: Node, metric: str, goal: Goal
) -> Mapping[str, Shift] | None:
    """Every metric's shift, if `metric` moves the way of `goal.find` by more than `goal.min_effect`."""
    record = Record(lab, goal)
    if not record.build([before, after]) or record.same(before, after):
        return None
    if (column := _open(record, before, after, metric)) is None:
        return None
    record.measure([before, after], "search", PILOT_ROUNDS - 1)
    wager = Wager(record, before, after, column, goal.false_blame)
    while not wager.won:
        rounds = len(record.rounds(before, after))
        too_small = record.estimate(before, after).high(2.5)[column] < goal.min_effect
        if too_small or rounds >= MAX_PAIRS_ALONE or not (record.works(before) and record.works(after)):
            return None
        wager.play(batch(rounds))
    return record.shifts(before, after)


def carries(lab: Lab, without: Node, candidate: Node, with_all: Node, metric: str, goal: Goal) -> bool | None:
    """Whether `candidate` seems to show most of the change from `without` to `with_all`. None if it fails."""
    record = Record(lab, goal)
    trio, ends = (without, candidate, with_all), (without, with_all)
    if not record.build(trio):
        return None
    if record.same(without, candidate) or record.same(candidate, with_all):
        return not record.same(without, candidate)
    if (column := _open(record, without, with_all, metric)) is None:
        return None
    record.measure(trio, "search", 2)
    record.reject_if_too_fast(candidate, beside=ends)
    while all(record.has(node)[column] for node in trio):
        if len(record.rounds(*trio)) >= 2 * MAX_ROUNDS_TO_CARRY:
            return False  # the references themselves never settled
        gap = max(float(record.estimate(*ends).change[column]), goal.min_effect)
        changed = has_changed(record, trio, Lead(column, gap), MAX_ROUNDS_TO_CARRY)
        if changed is not None:
            return changed
        record.measure(trio, "search")
    return None


def _open(record: Record, before: Node, after: Node, metric: str) -> int | None:
    """The metric's column, if both nodes run and give it."""
    try:
        record.open(before, after, "search")
    except EndFailed:
        return None
    if metric not in record.metrics:
        return None
    column = record.metrics.index(metric)
    return column if record.has(before)[column] and record.has(after)[column] else None
