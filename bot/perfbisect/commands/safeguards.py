"""What the launches of two ends showed besides their usual speed, in the terms of result.json."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from perfbisect.measure.observations import Observations
from perfbisect.result import Doubt, SlowLaunches
from perfbisect.scale.drift import drift_notice
from perfbisect.stats import protocol
from perfbisect.stats.estimate import Vector
from perfbisect.stats.fit import Fit, fit
from perfbisect.stats.protocol import Direction, Node, Outcome
from perfbisect.stats.slow_launches import count_slow

_MOST_NAMED = 3
_LEAST_SLOW = 2  # one is a stall
_MOST_COST = 50  # an interval of two launches can be wider than a float


def describe_doubts(
    seen: Observations, ends: Sequence[Node], names: Sequence[str], doubts: Sequence[protocol.Doubt]
) -> list[Doubt]:
    """`names` are what the two ends are called inside a sentence."""
    return [
        Doubt(kind=doubt.kind, summary=_summary(seen, ends, names, doubt), metrics=list(doubt.metrics))
        for doubt in doubts
    ]


def with_setting(doubts: Sequence[Doubt], setting: str) -> list[Doubt]:
    """Say which cell of a sweep they are about."""
    return [doubt.model_copy(update={"summary": f"With {setting}: {doubt.summary}"}) for doubt in doubts]


def largest_possible(seen: Observations, outcome: Outcome, find: Direction = "slower") -> dict[str, float]:
    """Signed like a change. Where the ends are called alike, it is never inside their own interval."""
    way = 1 if find == "slower" else -1
    bounds = {}
    for metric, cost in outcome.largest_possible.items():
        if outcome.verdict == "not_reproduced" and (shift := outcome.ends.get(metric)):
            cost = max(cost, way * shift.low, way * shift.high)
        bounds[metric] = seen.value(metric, way * min(cost, _MOST_COST)) - 1
    return bounds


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
        *_summaries(seen),
        *_few_digits(seen, ends, min_effect),
        *_moved_settings(seen, ends, names),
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


def _summary(seen: Observations, ends: Sequence[Node], names: Sequence[str], doubt: protocol.Doubt) -> str:
    first, second = names
    rows = listed(doubt.metrics)
    counts = f"{doubt.counts[1]} of {doubt.rounds} launches of {second}"
    other_counts = f"{doubt.counts[0] or 'none'} of {first}"
    match doubt.kind:
        case "huge_gap":
            return f"The two sides are over 100 times apart in {rows}, so one probably does not do its work."
        case "failures":
            attempts = seen.launches[ends[1]] + doubt.counts[1]
            [(reason, _)] = Counter(seen.failed_launches[ends[1]]).most_common(1)
            return (
                f"{doubt.counts[1]} of {attempts} launches of {second} failed, and {other_counts}. "
                f"Most often, {reason.rstrip('.')}."
            )
        case "lost_rows":
            return f"{counts} gave no reading of {rows}, against {other_counts}."
        case "from_zero":
            reading = seen.usual(ends[1], doubt.metrics[0])
            return f"{rows} rose from zero at {first}, to {reading:.4g} at {second}."
        case "slow_launches":
            change = seen.value(doubt.metrics[0], doubt.size) - 1
            return f"{counts} were slow ({rows} {change:+.1%}), and {other_counts}."
        case "digits":
            return (
                f"The benchmark prints too few digits of {rows}: "
                f"rounding alone can hide a change of {doubt.size:.1%}."
            )


def _moved_settings(seen: Observations, ends: Sequence[Node], names: Sequence[str]) -> Iterator[str]:
    before, after = (seen.settings.get(end, {}) for end in ends)
    moved = [name for name in before if name in after and before[name] != after[name]]
    if moved:
        was, now = (listed([f"{name}={each[name]}" for name in moved]) for each in (before, after))
        yield f"The two sides ran with different settings: {was} at {names[0]}, {now} at {names[1]}."


def _fit(seen: Observations, ends: Sequence[Node]) -> Fit:
    if not (metrics := _shared(seen, ends)):
        return Fit()
    rows = zip(*(_table(seen, end, metrics) for end in ends), strict=False)
    return fit([dict(zip(ends, row, strict=True)) for row in rows], metrics)


def _one_sided(seen: Observations, ends: Sequence[Node], names: Sequence[str]) -> Iterator[str]:
    if shared := set(_shared(seen, ends)):
        for end, name in zip(ends, names, strict=True):
            if own := [metric for metric in seen.costs[end] if metric not in shared]:
                yield f"Not compared, as only {name} has a reading: {listed(own)}."


def _summaries(seen: Observations) -> Iterator[str]:
    if seen.summaries:
        yield f"Not compared, as spreads or summaries of other rows: {listed(sorted(seen.summaries))}."


def _few_digits(seen: Observations, ends: Sequence[Node], min_effect: float) -> Iterator[str]:
    coarse = {metric: most for metric, most in _rounding(seen, ends).items() if most > min_effect}
    if coarse:
        yield (
            f"The benchmark prints too few digits of {listed([*coarse])}: "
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


def listed(metrics: Sequence[str]) -> str:
    named = ", ".join("`{}`".format(metric[:80].replace("`", "'")) for metric in metrics[:_MOST_NAMED])
    return named + f" and {len(metrics) - _MOST_NAMED} more" * (len(metrics) > _MOST_NAMED)
