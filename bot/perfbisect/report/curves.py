"""A metric across the range of commits."""

from collections.abc import Sequence
from itertools import pairwise

from perfbisect.report import changes
from perfbisect.report.answer import sought
from perfbisect.report.axis import fraction, ticks_of
from perfbisect.report.document import Grid, Plot, Point, Rank
from perfbisect.report.escape import one_line
from perfbisect.report.names import Names
from perfbisect.report.text import MAX_NAME, Line, literal
from perfbisect.result import Change, Probe, Result, TargetResult

MAX_BARS = 20
BAR_WIDTH = 24


def telling(result: Result, target: TargetResult) -> list[Change]:
    """The metrics that moved, blamed ones first, or all if none did. Of many, one for each group."""
    chosen: dict[str, Change] = {finding.metric: finding for finding in target.findings}
    for change in [*sought(target.metrics, result), *(c for c in target.metrics if changes.moved(c, result))]:
        chosen.setdefault(change.metric, change)
    moving = [*chosen.values()] or target.metrics
    if max(len(moving), len(target.metrics)) <= changes.MAX_ROWS:
        return moving
    return [group[0] for group in changes.together(moving, result)]


def in_order(target: TargetResult) -> list[Probe]:
    return sorted(target.probes, key=lambda probe: (probe.position is None, probe.position or 0))


def plots(result: Result, target: TargetResult) -> list[Plot]:
    names = Names(result)
    drawn: list[Plot] = []
    for change in telling(result, target):
        # A commit on the side of a merge is on the line where its merge is.
        stepped = {
            sha
            for finding in target.findings
            if finding.metric == change.metric
            for sha in (
                [finding.releases.bad] if finding.releases else finding.merges[:1] or finding.commits[-1:]
            )
        }
        points: list[Point] = []
        before: float | None = None
        for probe in in_order(target):
            value = None if probe.skipped else probe.values.get(change.metric)
            if probe.position is not None and (probe.skipped or value is not None):
                step = value / before - 1 if value and before and probe.commit in stepped else None
                name = one_line(names.brief(probe.commit), 24)
                points.append(Point(probe.position, name, value, probe.intervals.get(change.metric), step))
                before = value or before
        if sum(point.value is not None for point in points) > 1:
            metric, unit = one_line(change.metric, MAX_NAME), one_line(change.unit, 30)
            drawn.append(Plot(metric, unit, points, leading=not drawn))
    return drawn


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """About `most`, among them the ends and both sides of each step, with a broken commit within it."""
    measured = [index for index, point in enumerate(points) if point.value is not None]
    steps = [range(a, b + 1) for a, b in pairwise(measured) if points[b].step is not None][: most // 4]
    kept = {*range(0, len(points), -(-len(points) // most)), len(points) - 1}
    return [points[index] for index in sorted(kept.union(*([*step[:2], step[-1]] for step in steps)))]


def bars(plot: Plot) -> Grid:
    """A plot as a table, which also shows in mail and in a terminal."""
    working = [point for point in plot.points if point.value is not None]
    measured = [(point, point.value or 0) for point in thinned(working, MAX_BARS)]
    first = measured[0][1]
    low, *_, high = ticks_of(plot)
    rows: list[list[Line]] = [
        [
            str(point.position),
            literal(point.name),
            changes.figure(value),
            changes.percent(value / first - 1) if first else "",
            "█" * (1 + round(fraction(value, low, high) * (BAR_WIDTH - 1))),
        ]
        for point, value in measured
    ]
    scale = f"{changes.figure(low)} to {changes.figure(high)}"
    header: list[Line] = ["Position", "Commit", plot.unit or "Value", "Change", scale]
    return Grid([literal(plot.metric), " along the range:"], header, "rlrrl", rows, Rank.CONCLUSION)
