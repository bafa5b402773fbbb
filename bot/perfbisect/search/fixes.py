"""Decides which earlier slowdowns a confirmed speed-up has fixed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from perfbisect.search.compare import compare, until_precise
from perfbisect.search.outcome import EndFailed, Goal
from perfbisect.search.records import Costs, History, Lab, Variant
from perfbisect.search.reverts import NOTHING

_MOST_ROUNDS = 60
_STILL_COSTS = 0.5  # A revert that gains more than this part of a step shows that its lines are still slow.


class Slowdown(NamedTuple):
    before: Variant
    after: Variant
    sizes: Costs


def fixed_by(
    lab: Lab, history: History, fix: Variant, gains: Costs, slowdowns: Sequence[Slowdown], min_effect: float
) -> list[Slowdown]:
    """Return the slowdowns whose speed is back at `fix`, and was not just won elsewhere.

    They are given and returned oldest first. `gains` is what `fix` has won in each metric.
    """
    fixed = []
    newer_costs: dict[str, float] = defaultdict(float)  # The newer slowdowns still cost this much.
    for slowdown in reversed(slowdowns):
        left = slowdown.sizes
        if any(gains.get(metric, 0) > NOTHING * size for metric, size in slowdown.sizes.items()):
            precision = max(min_effect, min(slowdown.sizes.values()) / 3)
            gaps = _gaps(lab, slowdown.before, fix, precision)
            unrecovered = _unrecovered(slowdown, gaps, newer_costs)
            if not _is_negligible(unrecovered, slowdown, min_effect):
                left = unrecovered
            elif not _revert_still_helps(lab, history, slowdown, fix, precision):
                fixed.append(slowdown)
                left = {}
        for metric, size in left.items():
            newer_costs[metric] += size
    return fixed[::-1]


def _unrecovered(slowdown: Slowdown, gaps: Costs, newer_costs: Costs) -> Costs:
    """Return how much of the slowdown is left, given the gaps from its parent to the fix."""
    left = dict(slowdown.sizes)
    for metric in left.keys() & gaps.keys():
        own_gap = max(gaps[metric] - newer_costs.get(metric, 0), 0)
        left[metric] = min(own_gap, left[metric])
    return left


def _is_negligible(left: Costs, slowdown: Slowdown, min_effect: float) -> bool:
    return all(
        left[metric] < max(NOTHING * size, min(min_effect, size / 2))
        for metric, size in slowdown.sizes.items()
    )


def _revert_still_helps(
    lab: Lab, history: History, slowdown: Slowdown, fix: Variant, precision: float
) -> bool:
    reverted = history.revert(slowdown.before, slowdown.after, fix)
    if not reverted:
        return False
    lab.build([reverted, fix])
    records = lab.records()
    if not records.works(reverted, fix) or records.is_same(reverted, fix):
        return False
    gaps = _gaps(lab, reverted, fix, precision)
    return any(gaps.get(metric, 0) > _STILL_COSTS * size for metric, size in slowdown.sizes.items())


def _gaps(lab: Lab, before: Variant, after: Variant, precision: float) -> Costs:
    """Return the change in each metric, or none if a side fails."""
    try:
        comparison = compare(lab, before, after, Goal(min_effect=precision), until_precise(_MOST_ROUNDS))
    except EndFailed:
        return {}
    return {metric: shift.beyond_leeway for metric, shift in comparison.shifts.items()}
