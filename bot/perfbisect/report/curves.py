"""A metric across the range of commits."""

from perfbisect.report import changes
from perfbisect.report.answer import sought
from perfbisect.report.document import Grid, Plot, Point, Rank
from perfbisect.report.escape import one_line
from perfbisect.report.names import Names
from perfbisect.report.text import Line, literal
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
        points = {
            probe.commit: Point(
                probe.position,
                one_line(names.brief(probe.commit), 24),
                None if probe.skipped else probe.values[change.metric],
            )
            for probe in in_order(target)
            if probe.position is not None and (probe.skipped or change.metric in probe.values)
        }
        # A commit on the side of a merge is on the line where its merge is.
        after_steps = (
            sha
            for finding in target.findings
            if finding.metric == change.metric
            for sha in (
                [finding.releases.bad] if finding.releases else finding.merges[:1] or finding.commits[-1:]
            )
        )
        marked = [points[sha] for sha in dict.fromkeys(after_steps) if sha in points]
        if sum(point.value is not None for point in points.values()) > 1:
            metric, unit = one_line(change.metric, 80), one_line(change.unit, 30)
            drawn.append(Plot(metric, unit, [*points.values()], marked[:10], leading=not drawn))
    return drawn


def thinned(plot: Plot, most: int) -> list[tuple[Point, float]]:
    """About `most` measured points, among them the ends and both sides of each step."""
    measured = [(point, point.value) for point in plot.points if point.value is not None]
    steps = [index for index, (point, _) in enumerate(measured) if point in plot.steps]
    kept = {*range(0, len(measured), -(-len(measured) // most)), len(measured) - 1}
    kept |= {*steps, *(max(index - 1, 0) for index in steps)}
    return [measured[index] for index in sorted(kept)]


def axis(plot: Plot) -> tuple[float, float]:
    """At least a tenth of the value high, so that noise does not look like a step."""
    values = [point.value for point in plot.points if point.value is not None]
    return min(*values, max(values) * 0.9), max(values)


def fraction(value: float, low: float, high: float) -> float:
    """Where `value` lies from `low` to `high`. Halved first, so that no difference overflows."""
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span if span else 0.5


def bars(plot: Plot) -> Grid:
    """A plot as a table, which also shows in mail and in a terminal."""
    measured = thinned(plot, MAX_BARS)
    first = measured[0][1]
    low, high = axis(plot)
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
