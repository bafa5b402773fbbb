"""What forbids calling two builds alike, although a usual launch of the second is no slower.

The fit is made to ignore the odd launch, and it speaks only of rows that both sides print. Every command that
compares two builds asks here for what it leaves out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from perfbisect.search.counts import beyond_counts
from perfbisect.search.fit import NORMAL_MAD, Estimate, Fit, fit_together
from perfbisect.search.outcome import Doubt, Goal, Shift, SlowLaunches
from perfbisect.search.records import Mask, Records, Variant, Vector

HUGE_GAP = math.log(100)  # With the ends further apart, one of them is probably broken.
WIDE_GAP = math.log(1.1)  # Hardly anybody reports less.
# Times min_effect. Where no slowdown shows, ruling out this much takes a quarter of the launches.
CLOSELY = 2

ROUNDS_FOR_FAULTS = 24  # If one launch in seven is slow, this many show one 98 times in 100.
FEWEST_ROUNDS_FOR_FAULTS = 6  # These show it 60 times in 100, and a fault of one launch in four 82 times.
# More than the fewest are launched only as far as they fit in these seconds.
SECONDS_FOR_FAULT_ROUNDS = {12: 60, ROUNDS_FOR_FAULTS: 15}
MOST_ROUNDS = 60  # This many tell such a fault from the machine's own.
SURE = 0.01  # A chance that ends the launching. It is strict, as it is asked after every round.
WORTH_FOLLOWING = 0.2  # Under this chance, faults at both sides get more rounds.

LEAST_SLOWDOWN = math.log(1.1)
SLOW_DEVIATIONS = 5  # From the build's own median. Noise alone does not reach this.
FAR_SLOWER = math.log(2)  # Such launches are also counted alone, since few stalls are among them.
LEAST_SURPLUS = 2  # Of slow launches, to be worth telling. One is a stall.
# Every machine stalls now and then, so slow launches need more evidence: to stop early, and at the end.
SURE_WHEN_SLOW = 0.002
LIKELY_WHEN_SLOW = 0.02
BEYOND_CHANCE = 0.05  # For a remark, which forbids nothing.
MOST_ROUNDS_WHEN_SLOW = 2 * MOST_ROUNDS


@dataclass(frozen=True)
class Pair:
    """The rounds so far that launched both of two variants."""

    records: Records
    before: Variant
    after: Variant
    goal: Goal
    seeks: Callable[[str], bool]

    def reversed(self) -> "Pair":
        return Pair(self.records, self.after, self.before, self.goal, self.seeks)

    @cached_property
    def rounds(self) -> int:
        return self.records.count(self.before, self.after)

    @cached_property
    def seconds(self) -> float:
        """How long these rounds have taken."""
        sides = {self.before, self.after}
        return sum(each.seconds for each in self.records.rounds if sides <= each.costs.keys())

    @cached_property
    def fit(self) -> Fit:
        return fit_together(self.records, (self.before, self.after))

    @cached_property
    def estimate(self) -> Estimate:
        """The change beyond the leeway, signed so that the one sought is a rise."""
        return self.fit.change(self.before, self.after, self.goal.sign).beyond(self.leeway)

    @cached_property
    def leeway(self) -> Vector:
        return self.records.leeway_of(self.before, self.after)

    @cached_property
    def has_exact_gap(self) -> bool:
        """Whether a counter that repeats exactly shows the change that is sought."""
        return bool((self.sought & self.fit.is_exact & (self.estimate.change > self.goal.min_effect)).any())

    @cached_property
    def rounding(self) -> Vector:
        return self.records.rounding_of(self.before, self.after)

    @cached_property
    def sought(self) -> Mask:
        return np.array([self.seeks(metric) for metric in self.records.metrics], bool)

    @cached_property
    def compared(self) -> Mask:
        """The metrics that are sought, and that both sides give."""
        return self.sought & np.isfinite(self.costs).any(axis=1).all(axis=0)

    @cached_property
    def costs(self) -> Vector:
        """The plain costs by side, round and metric."""
        return self.records.table_of((self.before, self.after)).T

    def shifts(self) -> dict[str, Shift]:
        return self.fit.shifts(self.before, self.after, self.records)

    def names(self, metrics: Mask) -> tuple[str, ...]:
        return tuple(compress(self.records.metrics, metrics))


class _Symptom(NamedTuple):
    """Something that the second side has more of than the first."""

    doubt: Doubt
    is_sure: bool  # So uneven a split is beyond chance.
    stands: bool  # It is a doubt if no more is launched.
    most_rounds: int


class _SlowCounts(NamedTuple):
    counts: tuple[int, int]
    rounds: int  # So many were looked at.
    metric: str  # The one that is slow most often at the second side.
    size: float  # Its median there, as a cost.
    added_time: float  # The part by which slow launches raise a mean time more at the second side.
    chance: float


def doubts(pair: Pair) -> list[Doubt]:
    """Return all that the launches so far hold against a pass, the gravest first."""
    standing = [symptom.doubt for symptom in _symptoms(pair) if symptom.stands]
    found = [huge_gap(pair), _from_zero(pair), *standing, _few_digits(pair)]
    return [doubt for doubt in found if doubt]


def needs_more_rounds(pair: Pair, least_rounds: int) -> bool:
    """Return whether more launches may yet raise or remove a doubt. Rare faults need `least_rounds`."""
    symptoms = _symptoms(pair)
    if huge_gap(pair) or any(symptom.is_sure for symptom in symptoms):
        return False
    wanted = [affordable_rounds(pair, least_rounds), *(symptom.most_rounds for symptom in symptoms)]
    return pair.rounds < max(wanted)


def affordable_rounds(pair: Pair, wanted: int) -> int:
    """Return how many rounds to spend on rare faults: as many as are wanted, unless rounds take long."""
    seconds = [each.seconds for each in pair.records.rounds if len(each.costs) > 1]
    usual = float(np.median(seconds)) if seconds else 0
    if not usual:
        return wanted
    fitting = [min(rounds, int(allowed / usual)) for rounds, allowed in SECONDS_FOR_FAULT_ROUNDS.items()]
    return min(wanted, max(FEWEST_ROUNDS_FOR_FAULTS, *fitting))


def huge_gap(pair: Pair) -> Doubt | None:
    if pair.goal.allow_huge_gap:
        return None
    unexplained = beyond_counts(pair.estimate.change, pair.records.is_count())
    apart = pair.sought & (pair.fit.freedom > 0) & (np.abs(unexplained) > HUGE_GAP)
    return Doubt("huge_gap", pair.names(apart)) if apart.any() else None


def slow_launches(pair: Pair) -> SlowLaunches | None:
    """Return the counts if the side that should be the slower one had more slow launches than the other."""
    sign = pair.goal.sign
    slow = _count_slow(pair if sign > 0 else pair.reversed(), LEAST_SLOWDOWN)
    if not slow or slow.counts[1] < slow.counts[0] + LEAST_SURPLUS:
        return None
    first, second = slow.counts[::sign]
    return SlowLaunches(slow.metric, slow.size, (first, second), slow.rounds, slow.chance < BEYOND_CHANCE)


def sign_test(fewer: int, more: int) -> float:
    """Return the chance of a split at least so uneven, were each event as likely on either side."""
    total = fewer + more
    return float(sum(math.comb(total, count) for count in range(fewer + 1)) / 2**total)


def _from_zero(pair: Pair) -> Doubt | None:
    """No ratio measures a rise from zero. A row that only flickers above it is left alone."""
    if pair.goal.find != "slower":
        return None
    zeros = pair.records.zero_rows.get(pair.before, ())
    is_usually_read = np.isfinite(pair.costs[1]).mean(axis=0) > 1 / 2
    risen = tuple(name for name in pair.names(pair.sought & is_usually_read) if name in zeros)
    return Doubt("from_zero", risen) if risen else None


def _few_digits(pair: Pair) -> Doubt | None:
    """Rounding counts where it could hide what a pass rules out."""
    min_effect = pair.goal.min_effect
    change = pair.estimate.change
    could_be_harmless = change - pair.rounding < min_effect
    could_be_harmful = change + pair.rounding >= CLOSELY * min_effect
    hidden = pair.sought & (pair.rounding > min_effect) & could_be_harmless & could_be_harmful
    if not hidden.any():
        return None
    return Doubt("digits", pair.names(hidden), size=float(pair.rounding[hidden].max()))


def _symptoms(pair: Pair) -> list[_Symptom]:
    found = [_failures(pair), _lost_rows(pair), _slow_symptom(pair)]
    return [symptom for symptom in found if symptom]


def _failures(pair: Pair) -> _Symptom | None:
    first = pair.records.failed_launches[pair.before]
    second = pair.records.failed_launches[pair.after]
    chance = sign_test(first, second)
    is_one_sided = second > 0 and first == 0
    if not is_one_sided and chance >= WORTH_FOLLOWING:
        return None
    is_sure = chance < SURE
    return _Symptom(Doubt("failures", counts=(first, second)), is_sure, is_one_sided or is_sure, MOST_ROUNDS)


def _lost_rows(pair: Pair) -> _Symptom | None:
    has_reading = np.isfinite(pair.costs)
    both_ran = has_reading.any(axis=2).all(axis=0)
    first_has, second_has = has_reading[:, both_ran]
    lost = (first_has & ~second_has).sum(axis=0).tolist()
    gained = (second_has & ~first_has).sum(axis=0).tolist()
    uneven = [row for row in np.flatnonzero(pair.sought) if lost[row] > gained[row]]
    # With many rows that come and go, one of them is uneven by chance.
    chances = {row: sign_test(gained[row], lost[row]) * len(uneven) for row in uneven}
    standing = [row for row in uneven if first_has[:, row].all() or chances[row] < SURE]
    rows = standing or [row for row in uneven if chances[row] < WORTH_FOLLOWING]
    if not rows:
        return None
    rows.sort(key=chances.__getitem__)
    counts = int((~first_has[:, rows[0]]).sum()), int((~second_has[:, rows[0]]).sum())
    names = tuple(pair.records.metrics[row] for row in rows)
    doubt = Doubt("lost_rows", names, counts, int(both_ran.sum()))
    return _Symptom(doubt, chances[rows[0]] < SURE, bool(standing), MOST_ROUNDS)


def _slow_symptom(pair: Pair) -> _Symptom | None:
    counted = [_count_slow(pair, least) for least in (LEAST_SLOWDOWN, FAR_SLOWER)]
    slow = min(filter(None, counted), key=lambda each: each.chance, default=None)
    if not slow:
        return None
    # The machine's own stalls may hide a surplus in the count, but not one that costs this much.
    least_cost = pair.goal.min_effect if slow.counts[1] > slow.counts[0] else WIDE_GAP
    if slow.added_time <= least_cost:
        return None
    doubt = Doubt("slow_launches", (slow.metric,), slow.counts, slow.rounds, slow.size)
    return _Symptom(
        doubt, slow.chance < SURE_WHEN_SLOW, slow.chance < LIKELY_WHEN_SLOW, MOST_ROUNDS_WHEN_SLOW
    )


def _count_slow(pair: Pair, least: float) -> _SlowCounts | None:
    """Count each side's launches that are slower than its usual one by `least` and far beyond the noise."""
    if not pair.compared.any():
        return None
    costs = pair.costs[:, :, pair.compared]
    in_turns = pair.records.in_turns((pair.before, pair.after))
    if 2 * in_turns.sum() > len(in_turns):
        # The plain rounds are from a busy machine, so their slow launches say nothing of a build.
        costs = costs[:, in_turns]
        in_turns = in_turns[in_turns]
    excess = costs - _median(costs, axis=1)
    # Launches that take turns meet the same machine, so what slowed both is not counted.
    excess[:, in_turns] -= np.fmax(excess[:, in_turns].min(axis=0), 0)
    noise = _median(np.abs(np.concatenate(excess)), axis=0) / NORMAL_MAD
    harmless = (pair.rounding + pair.leeway)[pair.compared]
    is_slow = excess > np.maximum(least, SLOW_DEVIATIONS * noise) + harmless
    first, second = is_slow.any(axis=2).sum(axis=1).tolist()
    metric = int(is_slow[1].sum(axis=0).argmax())
    size = float(np.median(excess[1, is_slow[1, :, metric], metric])) if second else 0.0
    lost_time = np.expm1(excess).sum(axis=1, where=is_slow)
    added_time = float((lost_time[1] - lost_time[0]).max()) / len(in_turns)
    name = pair.names(pair.compared)[metric]
    return _SlowCounts((first, second), len(in_turns), name, size, added_time, sign_test(first, second))


def _median(values: Vector, axis: int) -> Vector:
    """Return the median without gaps, keeping the axis. numpy's own is many times slower on small tables."""
    ordered = np.sort(values, axis=axis)  # NaN sorts last.
    count = np.isfinite(ordered).sum(axis=axis, keepdims=True)
    lower = np.take_along_axis(ordered, (count - 1) // 2, axis)
    upper = np.take_along_axis(ordered, count // 2, axis)
    return np.asarray((lower + upper) / 2)
