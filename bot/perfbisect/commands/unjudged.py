"""What the launches of two ends showed that no verdict takes into account."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from perfbisect.measure.observations import Observations
from perfbisect.result import SlowLaunches
from perfbisect.scale.drift import drift_notice
from perfbisect.stats.estimate import Vector
from perfbisect.stats.fit import Fit, fit
from perfbisect.stats.protocol import Node
from perfbisect.stats.slow_launches import count_slow

_MOST_NAMED = 3
_LEAST_SLOW = 2  # one is a stall


def notices(
    seen: Observations,
    ends: Sequence[Node],
    names: Sequence[str],
    min_effect: float,
    whole: Fit | None = None,
) -> list[str]:
    """`whole` is given where more was launched than the ends."""
    drift = {metric: math.expm1(cost) for metric, cost in (whole or _fit(seen, ends)).drift.items()}
    return [
        *_one_sided(seen, ends, names),
        *_few_digits(seen, ends, min_effect),
        *drift_notice(drift, min_effect),
    ]


def slow_launches(seen: Observations, ends: Sequence[Node], *, faster: bool = False) -> SlowLaunches | None:
    """If the second end had more than the first, or with `faster`, fewer."""
    if not (metrics := _shared(seen, ends)):
        return None
    order = -1 if faster else 1
    tables, rounding = [_table(seen, end, metrics) for end in ends], _rounding(seen, ends)
    launches = min(map(len, tables))
    faster_end, slower_end = (table[:launches] for table in tables[::order])
    counts = count_slow(faster_end, slower_end, np.array([rounding[metric] for metric in metrics]))
    if counts.slower_end < counts.faster_end + _LEAST_SLOW:
        return None
    metric, (good, bad) = metrics[counts.metric], (counts.faster_end, counts.slower_end)[::order]
    return SlowLaunches(
        metric=metric,
        change=seen.value(metric, counts.slowdown) - 1,
        good=(good, launches),
        bad=(bad, launches),
        beyond_chance=counts.beyond_chance(),
    )


def _fit(seen: Observations, ends: Sequence[Node]) -> Fit:
    if not (metrics := _shared(seen, ends)):
        return Fit()
    rows = zip(*(_table(seen, end, metrics) for end in ends), strict=False)
    return fit([dict(zip(ends, row, strict=True)) for row in rows], metrics)


def _one_sided(seen: Observations, ends: Sequence[Node], names: Sequence[str]) -> Iterator[str]:
    if shared := set(_shared(seen, ends)):
        for end, name in zip(ends, names, strict=True):
            if own := [metric for metric in seen.costs[end] if metric not in shared]:
                yield f"Not compared, as only {name} has a reading: {_listed(own)}."


def _few_digits(seen: Observations, ends: Sequence[Node], min_effect: float) -> Iterator[str]:
    coarse = {metric: most for metric, most in _rounding(seen, ends).items() if most > min_effect}
    if coarse:
        yield (
            f"The benchmark prints too few digits of {_listed([*coarse])}: "
            f"rounding alone can make or hide a change of {max(coarse.values()):.1%}. Have it print more."
        )


def _shared(seen: Observations, ends: Sequence[Node]) -> list[str]:
    first, second = (seen.costs.get(end, {}) for end in ends)
    return [metric for metric in first if metric in second]


def _rounding(seen: Observations, ends: Sequence[Node]) -> dict[str, float]:
    first, second = map(seen.rounding, ends)
    return {metric: first[metric] + second[metric] for metric in _shared(seen, ends)}


def _table(seen: Observations, node: Node, metrics: Sequence[str]) -> Vector:
    columns = [seen.costs[node][metric] for metric in metrics]
    table = np.full((max(map(len, columns)), len(columns)), np.nan)
    for index, column in enumerate(columns):
        table[: len(column), index] = column
    return table


def _listed(metrics: Sequence[str]) -> str:
    named = ", ".join("`{}`".format(metric[:80].replace("`", "'")) for metric in metrics[:_MOST_NAMED])
    return named + f" and {len(metrics) - _MOST_NAMED} more" * (len(metrics) > _MOST_NAMED)
