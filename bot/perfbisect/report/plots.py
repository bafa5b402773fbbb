"""Choose what to plot along a range of commits, and the axis that every format draws it on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from perfbisect.report.cheaper import on_cheaper_workload
from perfbisect.report.document import MAX_NAME, Grid, Plot, Point, Rank, TextLine, literal, one_line
from perfbisect.report.phrases import (
    MAX_UNGROUPED,
    CommitNames,
    clear_changes,
    figure,
    group_alike,
    percent,
    size_of,
    sought_changes,
)
from perfbisect.result import WIDEST_INTERVAL, Change, Finding, Probe, Result, TargetResult

_MAX_BARS = 20
_BAR_WIDTH = 24
# A result from elsewhere may hold any number.
_LEAST_VALUE = 1e-12
_MOST_VALUE = 1e15


def changes_worth_showing(result: Result, target: TargetResult) -> list[Change]:
    """Return the metrics that moved, blamed ones first, or all if none did. Of many, each group gives one."""
    moved: dict[str, Change] = {finding.metric: finding for finding in target.findings}
    for change in [*sought_changes(target.metrics, result), *clear_changes(target.metrics, result)]:
        moved.setdefault(change.metric, change)
    changes = list(moved.values()) or target.metrics
    if max(len(changes), len(target.metrics)) <= MAX_UNGROUPED:
        return changes
    return [group[0] for group in group_alike(changes, result)]


def by_position(probes: Iterable[Probe]) -> list[Probe]:
    """Sort probes from GOOD to BAD, followed by those on the side of a merge."""
    return sorted(probes, key=lambda probe: (probe.position is None, probe.position or 0))


def plots_of(result: Result, target: TargetResult) -> list[Plot]:
    """Return a plot for each metric that is worth showing and was measured at two commits or more."""
    cheaper = on_cheaper_workload(target)
    if cheaper and target.cheaper and not target.cheaper.went_on:
        return [replace(plot, metric=f"{plot.metric} (cheaper)") for plot in plots_of(result, cheaper)]
    plots: list[Plot] = []
    for change in changes_worth_showing(result, target):
        points = _points(change, target, CommitNames(result))
        if len(measured_points(points)) > 1:
            metric = one_line(change.metric, MAX_NAME)
            plots.append(Plot(metric, one_line(change.unit, 30), points, is_first=not plots))
    return plots


def measured_points(points: Iterable[Point]) -> list[tuple[Point, float]]:
    """Return the points that were not skipped, each with its value."""
    return [(point, point.value) for point in points if point.value is not None]


def _points(change: Change, target: TargetResult, names: CommitNames) -> list[Point]:
    metric = change.metric
    step_ends = {_step_end(finding) for finding in target.findings if finding.metric == metric}
    points = []
    previous = None
    for probe in by_position(target.probes):
        value = None if probe.skipped else probe.values.get(metric)
        if probe.position is None or (value is None and not probe.skipped):
            continue
        step = None
        if value and previous and probe.commit in step_ends:
            step = size_of(change.model_copy(update={"before": previous, "change": value / previous - 1}))
        name = one_line(names.brief(probe.commit), 24)
        points.append(Point(probe.position, name, value, interval_to_show(probe.intervals.get(metric)), step))
        if value:
            previous = value
    return points


def interval_to_show(interval: tuple[float, float] | None) -> tuple[float, float] | None:
    """Return the interval of a point, unless it is too wide to say anything."""
    if interval and interval[1] <= WIDEST_INTERVAL * interval[0]:
        return interval
    return None


def _step_end(finding: Finding) -> str | None:
    """Return the first commit between GOOD and BAD that shows a finding's step."""
    if finding.releases:
        return finding.releases.bad
    if finding.merges:
        return finding.merges[0]
    return finding.commits[-1] if finding.commits else None


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """Return about `most` points, among them the ends and both sides of each step."""
    stride = math.ceil(len(points) / most)
    kept = {*range(0, len(points), stride), len(points) - 1}
    measured = [index for index, point in enumerate(points) if point.value is not None]
    steps = [(before, after) for before, after in pairwise(measured) if points[after].step is not None]
    for before, after in steps[: most // 4]:
        # If broken commits lie within the step, the first of them is kept too.
        kept |= {before, before + 1, after}
    return [points[index] for index in sorted(kept)]


def axis_ticks(plot: Plot) -> list[float]:
    """Return about four round values that enclose a plot's points."""
    values = [min(max(value, _LEAST_VALUE), _MOST_VALUE) for _, value in measured_points(plot.points)]
    high = max(values)
    # The axis covers at least a tenth of the value, so that noise does not look like a step.
    low = min(*values, high * 0.9)
    height = high - low

    ends = [low, high]
    for point in plot.points:
        ends += point.interval or ()
    # The wide interval of a single launch is cut off, or it would flatten the rest.
    low = max(min(ends), low - height / 2)
    high = min(max(ends), high + height / 2)
    return _round_ticks(max(low - height / 20, 0), high + height / 50)


def _round_ticks(low: float, high: float) -> list[float]:
    rough_spacing = (high - low) / 4
    power = 10.0 ** math.floor(math.log10(rough_spacing))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_spacing)
    return [spacing * index for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]


def height_on_axis(value: float, ticks: Sequence[float]) -> float:
    """Return where a value lies between the first tick (0) and the last (1). It is kept within those."""
    low, *_, high = ticks
    return (min(max(value, low), high) - low) / (high - low)


def bar_table(plot: Plot) -> Grid:
    """Return a plot as a table of bars, which also shows in mail and in a terminal."""
    ticks = axis_ticks(plot)
    working = [point for point, _ in measured_points(plot.points)]
    shown = measured_points(thinned(working, _MAX_BARS))
    _, first_value = shown[0]
    rows: list[list[TextLine]] = []
    for point, value in shown:
        change = percent(value / first_value - 1) if first_value else ""
        length = 1 + round(height_on_axis(value, ticks) * (_BAR_WIDTH - 1))
        rows.append([str(point.position), literal(point.name), figure(value), change, "".ljust(length, "█")])
    scale = f"{figure(ticks[0])} to {figure(ticks[-1])}"
    header = ["Position", "Commit", plot.unit or "Value", "Change", scale]
    return Grid([literal(plot.metric), " along the range:"], header, "rlrrl", rows, Rank.CONCLUSION)
