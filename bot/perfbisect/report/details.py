"""What backs a verdict up: the probes, the machine, and where the time went."""

from collections.abc import Iterator

from perfbisect.quantities import format_duration
from perfbisect.report import looking_back, machines
from perfbisect.report.changes import figure
from perfbisect.report.curves import in_order, telling
from perfbisect.report.document import Block, Bullets, Folded, Grid
from perfbisect.report.escape import one_line
from perfbisect.report.models import sweep_table
from perfbisect.report.names import Names
from perfbisect.report.text import Line, capped, literal, plural, series
from perfbisect.result import Probe, Result, TargetResult, with_upstream

MAX_PROBES = 150
MAX_COLUMNS = 4


def folded(result: Result, target: TargetResult) -> Iterator[Folded]:
    if target.sweep:
        yield sweep_table(target.sweep, result)
    if target.look_back and target.look_back.tried:
        yield looking_back.table(target.look_back, result)
    if target.probes:
        yield _probed(result, target, "{} probed", "release" if target.releases else "commit")
    if target.releases and (compiled := target.releases.source_probes):
        yield _probed(
            result, target.model_copy(update={"probes": compiled}), "{} built from source", "commit"
        )
    summary = "Machine, model and time" if target.model else "Machine and time"
    yield Folded(summary, [Bullets("", capped(list(_facts(result, target)), 60))])


def _probed(result: Result, target: TargetResult, summary: str, noun: str) -> Folded:
    skips = [_skip(probe, Names(result)) for probe in in_order(target) if probe.skipped]
    blocks: list[Block] = [_probes(result, target)]
    blocks += [Bullets("Skipped:", capped(skips, MAX_PROBES))] if skips else []
    return Folded(
        summary.format(plural(len(target.probes), noun)) + f", {len(skips)} skipped" * bool(skips), blocks
    )


def _facts(result: Result, target: TargetResult) -> Iterator[Line]:
    yield ["Run: ", literal(result.run), " of ", literal(result.repo)]
    work = f"{plural(target.builds, 'build')} and {plural(target.launches, 'launch')}"
    spent = [f"{one_line(what, 40)} {format_duration(seconds)}" for what, seconds in target.seconds.items()]
    yield [f"Work: {work}", ["; ", series(spent)] if spent else ""]
    if target.lean:
        yield "Builds were lean: code that the workload does not run was left out. `--full-builds` keeps it."
    findings = with_upstream(target.findings)
    if logs := dict.fromkeys(finding.bisect_log for finding in findings if finding.bisect_log):
        yield ["For `git bisect replay`: ", series(map(literal, logs), most=4)]
    if target.model:
        yield ["Model: ", literal(target.model.name), ", SHA-256 ", literal(target.model.sha256)]
    yield from machines.facts(target)


def _probes(result: Result, target: TargetResult) -> Grid:
    names = Names(result)
    probes = in_order(target)
    measured = dict.fromkeys(metric for probe in probes for metric in probe.values)
    moved = dict.fromkeys(change.metric for change in telling(result, target) if change.metric in measured)
    columns = list(moved if moved and len(measured) > MAX_COLUMNS else measured)[:MAX_COLUMNS]
    marks = {finding.parent: "before the step" for finding in target.findings}
    marks |= {sha: "after the step" for finding in target.findings for sha in finding.commits[-1:]}
    marks |= {probe.commit: "skipped" for probe in probes if probe.skipped}

    def row(probe: Probe) -> list[Line]:
        notes: list[Line] = [marks[probe.commit]] if probe.commit in marks else []
        if probe.same_build_as:
            notes.append(["pooled with ", names.name(probe.same_build_as)])
        if probe.failed_launches:
            notes.append(f"{plural(probe.failed_launches, 'more launch')} failed")
        if probe.patched:
            notes.append(["patched with ", series(map(literal, probe.patched), most=3)])
        values = [figure(probe.values[name]) if name in probe.values else "" for name in columns]
        position = "side" if probe.position is None else str(probe.position)
        return [position, names.both(probe.commit), *values, str(probe.launches), series(notes)]

    title = f"The first {MAX_PROBES}; result.json has all." if len(probes) > MAX_PROBES else ""
    header: list[Line] = ["Position", "Commit", *map(literal, columns), "Launches", "Note"]
    return Grid(title, header, f"rl{'r' * len(columns)}rl", [row(probe) for probe in probes[:MAX_PROBES]])


def _skip(probe: Probe, names: Names) -> Line:
    log: Line = [" (", literal(probe.log), ")"] if probe.log else ""
    return [names.both(probe.commit), ": ", one_line(probe.skipped or "", 300), log]
