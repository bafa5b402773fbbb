"""Search one line of commits, and put the outcome in the terms of result.json."""

from collections.abc import Sequence
from pathlib import Path

from perfbisect.bisection.bench import Bench
from perfbisect.bisection.rounds import log_tail
from perfbisect.errors import PerfbisectError
from perfbisect.history.bisect_log import Word, write_bisect_log
from perfbisect.result import Dip, Finding, Probe, Span, TargetResult
from perfbisect.stats.protocol import EndFailed, Goal, HugeGap, Node, Outcome, Step
from perfbisect.stats.search import search

_TOO_FAST = "over 3 times as fast as both ends, so it cannot be doing the work"


def search_line(bench: Bench, line: Sequence[str], goal: Goal, out: Path, prefix: str) -> TargetResult:
    """Bisect logs go to `out`, named `prefix` and a number."""
    try:
        outcome = search(bench, line, goal)
    except EndFailed as failure:
        raise end_failed(bench, failure.node, "GOOD" if failure.node == line[0] else "BAD", out) from failure
    except HugeGap as gap:
        change = bench.change(gap.metric, gap.shift)
        raise PerfbisectError(
            f"{gap.metric} is {change.before:.4g} {change.unit} at GOOD and {change.after:.4g} at BAD, "
            "over 100 times apart, so one end probably does not do its work. "
            "If that is real, add --allow-huge-gap."
        ) from gap
    logs: dict[tuple[Node, ...], str] = {}
    for step in outcome.steps:
        if step.nodes not in logs:
            logs[step.nodes] = f"{bench.station.account.name}/{prefix}-{len(logs) + 1}.log"
            text = write_bisect_log(
                bench.station.workshop.scope.repository,
                line[0],
                line[-1],
                _marks(bench, outcome, step),
                step.nodes,
            )
            write_file(out, logs[step.nodes], text.encode())
    way = 1 if goal.find == "slower" else -1
    return TargetResult(
        name=bench.station.account.name,
        verdict=outcome.verdict,
        findings=[_finding(bench, step, logs[step.nodes]) for step in outcome.steps],
        remaining=[Span(good=good, bad=bad) for good, bad in outcome.remaining],
        metrics=bench.changes(outcome.ends),
        largest_possible={
            metric: bench.value(metric, way * min(cost, 50)) - 1
            for metric, cost in outcome.largest_possible.items()
        },
        stopped=outcome.stopped or None,
        dips=[
            Dip(
                metric=dip.metric,
                first_seen=dip.first_seen,
                gone_by=dip.gone_by,
                change=bench.value(dip.metric, dip.change) - 1,
            )
            for dip in outcome.dips
        ],
        probes=_probes(bench, line, outcome, out),
    )


def end_failed(bench: Bench, node: Node, role: str, out: Path) -> PerfbisectError:
    failure, commit = bench.failures.get(node), bench.subjects[node].commit
    if not failure:
        return PerfbisectError(f"{role} ({commit[:9]}) gives none of the metrics that the other end gives.")
    log = _keep_log(bench, node, out)
    return PerfbisectError(
        f"{role} ({commit[:9]}) {failure.reason}. Fix that, or choose another version. "
        + (f"The log, {log}, ends:\n{log_tail(failure.log)}" if log else "")
    )


def write_file(out: Path, name: str, content: bytes) -> str:
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    (out / name).write_bytes(content)
    return name


def _finding(bench: Bench, step: Step, bisect_log: str) -> Finding:
    return Finding(
        **dict(bench.change(step.metric, step.shifts[step.metric])),
        kind="commit" if len(step.nodes) == 1 else "range",
        commits=list(step.nodes),
        share=step.share,
        bisect_log=bisect_log,
        parent=step.before,
        merges=list(step.merges),
        metrics=bench.changes(step.shifts),
    )


def _marks(bench: Bench, outcome: Outcome, step: Step) -> list[tuple[str, Word]]:
    """Each probe, by which side of this step it measured on."""
    shift = step.shifts[step.metric]
    middle = outcome.curve.get(step.before, {}).get(step.metric, shift.before) + shift.change / 2
    marks: list[tuple[str, Word]] = []
    for node in bench.subjects:
        if node in bench.failures or node in outcome.implausible:
            marks.append((node, "skip"))
        elif (cost := outcome.curve.get(node, {}).get(step.metric)) is not None:
            marks.append((node, "bad" if (cost - middle) * shift.change > 0 else "good"))
    return marks


def _probes(bench: Bench, line: Sequence[str], outcome: Outcome, out: Path) -> list[Probe]:
    positions = {commit: position for position, commit in enumerate(line)}
    probes = []
    for node in bench.subjects:
        failure = bench.failures.get(node)
        skipped = failure.reason if failure else _TOO_FAST if node in outcome.implausible else None
        costs = {} if skipped else outcome.curve.get(node, {})
        probes.append(
            Probe(
                commit=node,
                position=positions.get(node),
                values={metric: bench.value(metric, cost) for metric, cost in costs.items()},
                launches=bench.launches[node],
                skipped=skipped,
                log=_keep_log(bench, node, out),
                patched=bench.station.workshop.patch(node)[1],
            )
        )
    return probes


def _keep_log(bench: Bench, node: Node, out: Path) -> str | None:
    failure = bench.failures.get(node)
    if not (failure and failure.log):
        return None
    name = f"{bench.station.account.name}/logs/{bench.subjects[node].commit[:12]}.txt"
    return write_file(out, name, failure.log.encode())
