"""What forbids calling two builds alike, although a usual launch of the second is no slower.

A trimmed mean is made to ignore the odd launch, and it speaks only of rows that both sides print. Every
command that compares two builds asks here for what it leaves out.
"""

import math
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from perfbisect.stats.estimate import Mask, Vector
from perfbisect.stats.protocol import Doubt, Node
from perfbisect.stats.samples import Samples
from perfbisect.stats.screen import WIDE_GAP
from perfbisect.stats.slow_launches import LEAST_SLOWDOWN, MOST_ROUNDS, SlowCounts, count_slow, sign_test

HUGE_GAP = math.log(100)  # with the ends further apart, one of them is probably broken
CLOSELY = 2  # times min_effect. Where no slowdown shows, ruling out this much takes a quarter of the launches
SURE = 0.01  # a chance that ends the launching. Strict, as it is asked after every round
WORTH_FOLLOWING = 0.2  # the chance under which faults at both sides get more rounds
# Every machine stalls now and then, so slow launches need more evidence: to stop early, and at the end.
SURE_WHEN_SLOW = 0.002
LIKELY_WHEN_SLOW = 0.02
FAR_SLOWER = math.log(2)  # such launches are also counted alone, since few stalls are among them
MOST_ROUNDS_WHEN_SLOW = 2 * MOST_ROUNDS  # a pass needs more than a bisect's remark does


class _Sign(NamedTuple):
    """Something that the second side has more of than the first."""

    doubt: Doubt
    is_sure: bool  # so uneven a split is beyond chance
    stands: bool  # if no more is launched
    most_rounds: int


def doubts(samples: Samples, before: Node, after: Node, sought: Mask) -> list[Doubt]:
    """Return all that the launches so far hold against a pass, the gravest first. It launches nothing."""
    found = [
        huge_gap(samples, before, after, sought),
        _from_zero(samples, before, after, sought),
        *(sign.doubt for sign in _signs(samples, before, after, sought) if sign.stands),
        _few_digits(samples, before, after, sought),
    ]
    return [doubt for doubt in found if doubt]


def needs_more_rounds(samples: Samples, before: Node, after: Node, sought: Mask, least_rounds: int) -> bool:
    """Whether more launches may yet raise a doubt or remove one. Rare faults need `least_rounds` to show."""
    signs = list(_signs(samples, before, after, sought))
    if huge_gap(samples, before, after, sought) or any(sign.is_sure for sign in signs):
        return False
    return len(samples.rounds(before, after)) < max([least_rounds, *(sign.most_rounds for sign in signs)])


def huge_gap(samples: Samples, before: Node, after: Node, sought: Mask) -> Doubt | None:
    if samples.goal.allow_huge_gap:
        return None
    shifts = samples.shifts(before, after)
    names = compress(samples.metrics, sought)
    apart = tuple(name for name in names if name in shifts and abs(shifts[name].change) > HUGE_GAP)
    return Doubt("huge_gap", apart) if apart else None


def _from_zero(samples: Samples, before: Node, after: Node, sought: Mask) -> Doubt | None:
    """No ratio measures a rise from zero. A row that only flickers above it is left alone."""
    if samples.goal.find != "slower":
        return None
    zeros = samples.measurer.zero_rows(before)
    is_usually_read = np.isfinite(samples.costs(after, samples.rounds(before, after))).mean(axis=0) > 1 / 2
    risen = tuple(name for name in compress(samples.metrics, sought & is_usually_read) if name in zeros)
    return Doubt("from_zero", risen) if risen else None


def _signs(samples: Samples, before: Node, after: Node, sought: Mask) -> Iterator[_Sign]:
    rounds = samples.rounds(before, after)
    first, second = (samples.sign * samples.costs(node, rounds) for node in (before, after))
    yield from _failures(samples, before, after)
    yield from _lost_rows(samples, first, second, sought)
    if (shared := sought & samples.has(before, after)).any():
        yield from _slow_launches(samples, first, second, shared, samples.rounding(before, after))


def _failures(samples: Samples, before: Node, after: Node) -> Iterator[_Sign]:
    counts = samples.measurer.failed_launches(before), samples.measurer.failed_launches(after)
    chance = sign_test(*counts)
    is_one_sided = counts[1] > 0 and counts[0] == 0
    if is_one_sided or chance < WORTH_FOLLOWING:
        is_sure = chance < SURE
        yield _Sign(Doubt("failures", counts=counts), is_sure, is_one_sided or is_sure, MOST_ROUNDS)


def _lost_rows(samples: Samples, first: Vector, second: Vector, sought: Mask) -> Iterator[_Sign]:
    both_ran = np.isfinite(first).any(axis=1) & np.isfinite(second).any(axis=1)
    first_has, second_has = np.isfinite(first[both_ran]), np.isfinite(second[both_ran])
    lost = (first_has & ~second_has).sum(axis=0)
    gained = (second_has & ~first_has).sum(axis=0)
    uneven = np.flatnonzero(sought & (lost > gained))
    # With many rows that come and go, one of them is uneven by chance.
    chances = {row: sign_test(int(gained[row]), int(lost[row])) * len(uneven) for row in uneven}
    standing = [row for row in uneven if first_has[:, row].all() or chances[row] < SURE]
    if rows := standing or [row for row in uneven if chances[row] < WORTH_FOLLOWING]:
        rows.sort(key=chances.__getitem__)
        counts = int((~first_has[:, rows[0]]).sum()), int((~second_has[:, rows[0]]).sum())
        doubt = Doubt("lost_rows", tuple(samples.metrics[row] for row in rows), counts, int(both_ran.sum()))
        yield _Sign(doubt, chances[rows[0]] < SURE, bool(standing), MOST_ROUNDS)


def _slow_launches(
    samples: Samples, first: Vector, second: Vector, shared: Mask, rounding: Vector
) -> Iterator[_Sign]:
    shared = shared & np.isfinite(first).any(axis=0) & np.isfinite(second).any(axis=0)
    if not shared.any():
        return
    tables = first[:, shared], second[:, shared], rounding[shared]
    slow = min((count_slow(*tables, least) for least in (LEAST_SLOWDOWN, FAR_SLOWER)), key=SlowCounts.chance)
    # The machine's own stalls may hide a surplus in the count, but not one that costs this much.
    least_cost = samples.goal.min_effect if slow.slower_end > slow.faster_end else WIDE_GAP
    if slow.added_time > least_cost:
        metric = list(compress(samples.metrics, shared))[slow.metric]
        counts = slow.faster_end, slow.slower_end
        chance = slow.chance()
        doubt = Doubt("slow_launches", (metric,), counts, len(first), slow.slowdown)
        yield _Sign(doubt, chance < SURE_WHEN_SLOW, chance < LIKELY_WHEN_SLOW, MOST_ROUNDS_WHEN_SLOW)


def _few_digits(samples: Samples, before: Node, after: Node, sought: Mask) -> Doubt | None:
    """Rounding counts where it could hide what a pass rules out."""
    min_effect, rounding = samples.goal.min_effect, samples.rounding(before, after)
    change = samples.paired(before, after).change
    is_open = (change - rounding < min_effect) & (change + rounding >= CLOSELY * min_effect)
    hidden = sought & (rounding > min_effect) & is_open
    if not hidden.any():
        return None
    return Doubt("digits", tuple(compress(samples.metrics, hidden)), size=float(rounding[hidden].max()))
