"""Words what the launches of two ends showed besides their usual speed: doubts, notices and bounds.

`ends` are the two variants, and `names` are what they are called inside a sentence.
"""

import math
from collections import Counter
from collections.abc import Sequence

from perfbisect.lab.observations import Observations
from perfbisect.quantities import first_few
from perfbisect.result import Doubt, SlowLaunches
from perfbisect.search import outcome
from perfbisect.search.records import Costs, Variant
from perfbisect.sought import Find

_MOST_NAMED = 3
_MOST_READINGS = 8
_LEAST_DRIFT = 0.01


def describe_doubts(
    seen: Observations, ends: Sequence[Variant], names: Sequence[str], doubts: Sequence[outcome.Doubt]
) -> list[Doubt]:
    return [
        Doubt(kind=doubt.kind, summary=_summary(seen, ends, names, doubt), metrics=list(doubt.metrics))
        for doubt in doubts
    ]


def with_setting(doubts: Sequence[Doubt], setting: str) -> list[Doubt]:
    """Return the doubts, each saying which cell of a sweep it is about."""
    return [doubt.model_copy(update={"summary": f"With {setting}: {doubt.summary}"}) for doubt in doubts]


def largest_possible(seen: Observations, found: outcome.Outcome, find: Find = "slower") -> dict[str, float]:
    """Return the largest change of each metric that the launches still allow, signed like a change."""
    sign = 1 if find == "slower" else -1
    bounds = {}
    for metric, cost in found.largest_possible.items():
        shift = found.ends.get(metric)
        if shift and found.verdict == "not_reproduced":
            # Where the ends are called alike, the bound must not lie inside their own interval.
            cost = max(cost, sign * shift.low - shift.leeway, sign * shift.high - shift.leeway)
        bounds[metric] = seen.relative_change(metric, sign * cost)
    return bounds


def slow_launches(seen: Observations, found: outcome.SlowLaunches | None) -> SlowLaunches | None:
    if not found:
        return None
    return SlowLaunches(
        metric=found.metric,
        change=seen.relative_change(found.metric, found.size),
        good=(found.counts[0], found.rounds),
        bad=(found.counts[1], found.rounds),
        beyond_chance=found.beyond_chance,
    )


def notices(
    seen: Observations, ends: Sequence[Variant], names: Sequence[str], min_effect: float, drift: Costs
) -> list[str]:
    """Return all that a reader of the figures should know about how they came about."""
    return [
        *_one_sided_rows(seen, ends, names),
        *_summary_rows(seen),
        *_few_digits(seen, ends, min_effect),
        *_moved_settings(seen, ends, names),
        *drift_notice({name: size for name, size in drift.items() if name not in seen.counters}, min_effect),
    ]


def drift_notice(drift: Costs, min_effect: float) -> list[str]:
    """Return a notice if the machine's own speed moved by enough to matter. `drift` is in costs."""
    if not drift:
        return []
    metric = max(drift, key=drift.__getitem__)
    size = math.expm1(drift[metric])
    if size <= max(min_effect, _LEAST_DRIFT):
        return []
    name = metric[:200].replace("`", "'")
    return [
        f"The machine drifted by {size:.0%} in `{name}` while this was measured. Builds were compared side "
        "by side, and all figures are on one scale, so a single launch may read higher or lower."
    ]


def single_pair_notice(seen: Observations, ends: Sequence[Variant], names: Sequence[str]) -> list[str]:
    """Return a notice with the readings of a comparison that stopped after one launch of each side."""
    if any(seen.launches.get(end) != 1 for end in ends):
        return []
    first, second = (seen.costs[end] for end in ends)
    gaps = {metric: abs(second[metric][0] - first[metric][0]) for metric in _shared_metrics(seen, ends)}
    readings = []
    for metric in sorted(gaps, key=gaps.__getitem__, reverse=True):
        speed = seen.speed(metric, *ends)
        readings.append(f"{listed([metric])} {speed.before:.5g} → {speed.after:.5g} {speed.unit}".rstrip())
    if not readings:
        return []
    return [
        f"From {names[0]} to {names[1]}, with one launch each, which cannot tell a change from noise: "
        f"{first_few(readings, _MOST_READINGS)}."
    ]


def listed(metrics: Sequence[str]) -> str:
    """Return the first few names as code, and how many more there are."""
    names = [metric[:80].replace("`", "'") for metric in metrics]
    return first_few([f"`{name}`" for name in names], _MOST_NAMED)


def _summary(seen: Observations, ends: Sequence[Variant], names: Sequence[str], doubt: outcome.Doubt) -> str:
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
            change = seen.relative_change(doubt.metrics[0], doubt.size)
            return f"{counts} were slow ({rows} {change:+.1%}), and {other_counts}."
        case "digits":
            return (
                f"The benchmark prints too few digits of {rows}: "
                f"rounding alone can hide a change of {doubt.size:.1%}."
            )


def _one_sided_rows(seen: Observations, ends: Sequence[Variant], names: Sequence[str]) -> list[str]:
    shared = set(_shared_metrics(seen, ends))
    if not shared:
        return []
    found = []
    for end, name in zip(ends, names, strict=True):
        own = [metric for metric in seen.costs[end] if metric not in shared]
        if own:
            found.append(f"Not compared, as only {name} has a reading: {listed(own)}.")
    return found


def _summary_rows(seen: Observations) -> list[str]:
    if not seen.summaries:
        return []
    return [f"Not compared, as spreads or summaries of other rows: {listed(sorted(seen.summaries))}."]


def _few_digits(seen: Observations, ends: Sequence[Variant], min_effect: float) -> list[str]:
    first, second = map(seen.rounding, ends)
    rounding = {metric: first[metric] + second[metric] for metric in _shared_metrics(seen, ends)}
    coarse = [metric for metric, size in rounding.items() if size > min_effect]
    if not coarse:
        return []
    return [
        f"The benchmark prints too few digits of {listed(coarse)}: "
        f"rounding alone can make or hide a change of {max(rounding.values()):.1%}. Have it print more."
    ]


def _moved_settings(seen: Observations, ends: Sequence[Variant], names: Sequence[str]) -> list[str]:
    before, after = (seen.settings.get(end, {}) for end in ends)
    moved = [name for name in before if name in after and before[name] != after[name]]
    if not moved:
        return []
    was = listed([f"{name}={before[name]}" for name in moved])
    now = listed([f"{name}={after[name]}" for name in moved])
    return [f"The two sides ran with different settings: {was} at {names[0]}, {now} at {names[1]}."]


def _shared_metrics(seen: Observations, ends: Sequence[Variant]) -> list[str]:
    first, second = (seen.costs.get(end, {}) for end in ends)
    return [metric for metric in first if metric in second]
