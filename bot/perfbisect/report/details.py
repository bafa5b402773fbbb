"""What backs a verdict up: the probes, the machine, and where the time went."""

from collections.abc import Iterator

from perfbisect.quantities import format_duration
from perfbisect.report import changes
from perfbisect.report.answer import sought
from perfbisect.report.document import (
    Block,
    Bullets,
    Folded,
    Grid,
    Line,
    Plot,
    Point,
    Rank,
    capped,
    literal,
    plural,
    series,
)
from perfbisect.report.escape import one_line, safe_label
from perfbisect.report.names import Names
from perfbisect.result import Change, Probe, Result, TargetResult

MAX_PROBES = 150
MAX_COLUMNS = 4
BAR_WIDTH = 24


def plots(result: Result, target: TargetResult) -> list[Plot]:
    """Each metric that moved, across the range. Of many that moved together, one stands for all."""
    names = Names(result)
    on_line = {probe.commit: probe for probe in _in_order(target) if probe.position is not None}
    drawn: list[Plot] = []
    for change in _telling(result, target):
        points = {
            sha: Point(
                probe.position or 0,
                one_line(names.brief(sha), 24),
                None if probe.skipped else probe.values[change.metric],
            )
            for sha, probe in on_line.items()
            if probe.skipped or change.metric in probe.values
        }
        # A commit on the side of a merge is on the line where its merge is.
        blamed = (
            (finding.merges or finding.commits)[:1] if finding.kind == "commit" else []
            for finding in target.findings
            if finding.metric == change.metric
        )
        culprits = [points[sha] for shas in blamed for sha in shas if sha in points]
        if sum(point.value is not None for point in points.values()) > 1:
            drawn.append(
                Plot(one_line(change.metric, 80), change.unit, [*points.values()], culprits, not drawn)
            )
    return drawn


def curve(plot: Plot) -> Grid:
    """A plot as a table of bars, which also shows in mail and in a terminal."""
    measured = [(point, point.value) for point in plot.points if point.value is not None]
    stride = -(-len(measured) // 20)
    measured = [*measured[:-1:stride], measured[-1]]
    first = measured[0][1]
    low, high = min(value for _, value in measured), max(value for _, value in measured)
    rows: list[list[Line]] = [
        [
            literal(point.name),
            str(point.position),
            changes.figure(value),
            changes.percent(value / first - 1) if first else "",
            "█" * (1 + round(fraction(value, low, high) * (BAR_WIDTH - 1))),
        ]
        for point, value in measured
    ]
    value_header = [literal(plot.metric), f" {one_line(plot.unit, 30)}"]
    header = ["Commit", "Position", value_header, "Change", "Lowest to highest"]
    return Grid("The curve:", header, "lrrrl", rows, Rank.CONCLUSION)


def fraction(value: float, low: float, high: float) -> float:
    """Where `value` lies from `low` to `high`. Halved first, so that no difference overflows."""
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span if span else 0.5


def folded(result: Result, target: TargetResult, several: bool) -> Iterator[Folded]:
    names = Names(result)
    whose = f" ({safe_label(target.name)})" if several else ""
    skips = [probe for probe in _in_order(target) if probe.skipped]
    if target.probes:
        blocks: list[Block] = [_probes(result, target)]
        if skips:
            blocks.append(Bullets("Skipped:", capped([_skip(probe, names) for probe in skips], MAX_PROBES)))
        summary = f"{plural(len(target.probes), 'commit')} probed" + f", {len(skips)} skipped" * bool(skips)
        yield Folded(summary + whose, blocks)

    facts: list[Line] = [["Backend: ", literal(target.backend)]] if target.backend else []
    if target.model:
        facts.append(["Model: ", literal(target.model.name), ", SHA-256 ", literal(target.model.sha256)])
    facts += [[f"{one_line(key, 60)}: ", literal(value)] for key, value in target.machine.items()]
    work = f"{plural(target.builds, 'build')} and {plural(target.launches, 'launch')}"
    spent = [f"{one_line(what, 40)} {format_duration(seconds)}" for what, seconds in target.seconds.items()]
    facts.append([f"Work: {work}", ["; ", series(spent)] if spent else ""])
    findings = [part for finding in target.findings for part in (finding, finding.upstream) if part]
    if logs := dict.fromkeys(finding.bisect_log for finding in findings if finding.bisect_log):
        facts.append(["For `git bisect replay`: ", series(map(literal, logs), most=4)])
    facts.append(["Run: ", literal(result.run), " of ", literal(result.repo)])
    summary = "Machine, model and time" if target.model else "Machine and time"
    yield Folded(summary + whose, [Bullets("", capped(facts, 60))])


def _telling(result: Result, target: TargetResult) -> list[Change]:
    """The metrics that the verdict is about, or all of them if none moved."""
    blamed: dict[str, Change] = {finding.metric: finding for finding in target.findings}
    others = [*sought(target.metrics, result), *(c for c in target.metrics if changes.moved(c, result))]
    chosen = blamed | {change.metric: change for change in others if change.metric not in blamed}
    return [group[0] for group in changes.together([*chosen.values()] or target.metrics, result)]


def _in_order(target: TargetResult) -> list[Probe]:
    return sorted(target.probes, key=lambda probe: (probe.position is None, probe.position or 0))


def _probes(result: Result, target: TargetResult) -> Grid:
    names = Names(result)
    probes = _in_order(target)
    measured = dict.fromkeys(metric for probe in probes for metric in probe.values)
    telling = [change.metric for change in _telling(result, target) if change.metric in measured]
    columns = list(dict.fromkeys([*telling, *(measured if len(measured) <= MAX_COLUMNS else ())]))
    columns = (columns or list(measured))[:MAX_COLUMNS]
    marks = {result.good: "first end", result.bad: "last end"}
    marks |= {finding.parent: "before the step" for finding in target.findings}
    marks |= {sha: "after the step" for finding in target.findings for sha in finding.commits[-1:]}

    def row(probe: Probe) -> list[Line]:
        notes: list[Line] = (
            ["skipped"] if probe.skipped else [marks[probe.commit]] if probe.commit in marks else []
        )
        if probe.patched:
            notes.append(["patched with ", series(map(literal, probe.patched), most=3)])
        values = [changes.figure(probe.values[name]) if name in probe.values else "" for name in columns]
        position = "side" if probe.position is None else str(probe.position)
        return [position, names.both(probe.commit), *values, str(probe.launches), series(notes)]

    title = f"The first {MAX_PROBES}; result.json has all." if len(probes) > MAX_PROBES else ""
    header = ["Position", "Commit", *map(literal, columns), "Launches", "Note"]
    return Grid(title, header, f"rl{'r' * len(columns)}rl", [row(probe) for probe in probes[:MAX_PROBES]])


def _skip(probe: Probe, names: Names) -> Line:
    log = [" (", literal(probe.log), ")"] if probe.log else ""
    return [names.both(probe.commit), ": ", one_line(probe.skipped or "", 300), log]
