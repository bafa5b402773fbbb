"""Rewrite a result's figures so that a commit has one speed, and each change is that of its two figures.

Only changes between launches of one round can be trusted, since a machine drifts. So the figures are chained
from GOOD's by those changes, the best established first.
"""

import math
from collections.abc import Mapping, Sequence

from perfbisect.result import Change, Result, TargetResult
from perfbisect.scale.drift import drift_notice, tells_of_drift
from perfbisect.scale.figures import Key, Link, Measured, Trust, links_of, probes_of
from perfbisect.scale.levels import Levels
from perfbisect.scale.profiles import moving_along

_DRIFT_INTERVALS = 3  # a figure that moves by more than so many widths of its interval was not just noisy


def on_one_scale(result: Result) -> Result:
    if result.kind == "watch":
        return result  # each pass has put its news on the scale of its series
    result = result.model_copy(update={"targets": [each.model_copy(deep=True) for each in result.targets]})
    seen = ((target, result.seen_from(target)) for target in result.targets)
    rescale([Measured(target, own.good, own.bad) for target, own in seen], result.min_effect)
    return result


def rescale(parts: Sequence[Measured], min_effect: float, known: Mapping[Key, float] = {}) -> None:
    """In place. `known` has the speeds that earlier reports gave."""
    links = [list(links_of(part)) for part in parts]
    ordered = sorted((link for own in links for link in own), key=lambda link: link.trust)
    levels = Levels()
    for link in ordered:
        if link.trust <= Trust.SAME_BUILD:
            levels.tie(link.before, link.after, link.ratio)
    for key, value in known.items():
        levels.fix(key, value)
    for link in ordered:
        levels.tie(link.before, link.after, link.ratio)
    # What is still free reads as it was measured, at the ends if it is tied to them.
    for link in sorted(ordered, key=lambda link: link.trust != Trust.ENDS):
        if link.change:
            levels.fix(link.before, link.change.before)
    for part, own in zip(parts, links, strict=True):
        if not any(map(tells_of_drift, part.target.notices)):
            part.target.notices = [*part.target.notices, *drift_notice(_drift(own, levels), min_effect)]
        with moving_along(part.target.findings):
            for link in own:
                if link.change:
                    _move_change(link.change, link, levels)
        _move_probes(part.target, levels)


def _drift(links: Sequence[Link], levels: Levels) -> dict[str, float]:
    """Between one measurement and another, such as those of two nights."""
    drift: dict[str, float] = {}
    for link in links:
        if (change := link.change) and change.before > 0 and change.change > -1:
            factor = levels.value(link.before, change.before) / change.before
            size, width = max(factor, 1 / factor) - 1, change.interval[1] - change.interval[0]
            if size > _DRIFT_INTERVALS * width / (1 + change.change):
                drift[change.metric] = max(size, drift.get(change.metric, 0))
    return drift


def _move_change(change: Change, link: Link, levels: Levels) -> None:
    before, after = levels.value(link.before, change.before), levels.value(link.after, change.after)
    if (before, after) == (change.before, change.after) or before <= 0:
        return
    change.before, change.after = before, after
    if link.trust != Trust.CONFIRMED and not math.isclose(after / before, link.ratio, rel_tol=1e-9):
        change.change = after / before - 1
        change.interval = min(change.interval[0], change.change), max(change.interval[1], change.change)


def _move_probes(target: TargetResult, levels: Levels) -> None:
    for place, probe in ((place, probe) for place, probes in probes_of(target) for probe in probes):
        for metric, value in probe.values.items():
            probe.values[metric] = level = levels.value(place.key(probe.commit, metric), value)
            if level != value and (interval := probe.intervals.get(metric)):
                probe.intervals[metric] = interval[0] / value * level, interval[1] / value * level
