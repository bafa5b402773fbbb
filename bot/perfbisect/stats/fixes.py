"""Which earlier slowdowns a confirmed speed-up has fixed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from perfbisect.stats.compare import compare
from perfbisect.stats.lasting import NOTHING
from perfbisect.stats.protocol import Costs, EndFailed, Measurer, Node

_ROUNDS = 60
_STILL_COSTS = 0.5  # of a step: a revert that gains more shows that its lines are as slow as ever


class Slowdown(NamedTuple):
    before: Node
    after: Node
    sizes: Costs


def fixed_by(
    measurer: Measurer, fix: Node, gains: Costs, slowdowns: Sequence[Slowdown], min_effect: float
) -> list[Slowdown]:
    """`slowdowns` come oldest first. One is fixed if its speed is back, and not just won elsewhere."""
    fixed = []
    later: dict[str, float] = defaultdict(float)  # what the newer slowdowns still cost
    for each in reversed(slowdowns):
        left = each.sizes
        if any(gains.get(metric, 0) > NOTHING * size for metric, size in left.items()):
            precision = max(min_effect, min(left.values()) / 3)
            gaps = _gaps(measurer, each.before, fix, precision)
            left = {
                x: min(max(gaps[x] - later[x], 0), size) if x in gaps else size for x, size in left.items()
            }
            if all(
                left[x] < max(NOTHING * size, min(min_effect, size / 2)) for x, size in each.sizes.items()
            ):
                reverted = measurer.without(each.before, each.after, fix)
                is_built = reverted and all(measurer.build([reverted, fix]))
                differs = reverted and is_built and not measurer.identical(reverted, fix)
                costs = _gaps(measurer, reverted, fix, precision) if reverted and differs else {}
                if not any(costs.get(x, 0) > _STILL_COSTS * size for x, size in each.sizes.items()):
                    fixed.append(each)
                    continue
                left = each.sizes
        for metric, size in left.items():
            later[metric] += size
    return fixed[::-1]


def _gaps(measurer: Measurer, before: Node, after: Node, precision: float) -> Mapping[str, float]:
    try:
        shifts = compare(measurer, before, after, min_effect=precision, max_rounds=_ROUNDS)
    except EndFailed:
        return {}
    return {metric: shift.change for metric, shift in shifts.items()}
