"""Search one line of commits, and put the outcome in the terms of result.json."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path

from perfbisect.commands.release_steps import in_commits
from perfbisect.commands.run import Run
from perfbisect.commands.safeguards import describe_doubts, largest_possible, listed, notices, slow_launches
from perfbisect.errors import EndBroken, PerfbisectError
from perfbisect.events import Event, Found, Speed, Withdrawn
from perfbisect.git.bisect_log import Word, write_bisect_log
from perfbisect.git.history import first_landing
from perfbisect.git.naming import describe
from perfbisect.git.repository import Repository
from perfbisect.git.trees import Patches
from perfbisect.measure.observations import Observations
from perfbisect.measure.rounds import log_tail
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Dip, Dismissed, Finding, Probe, Span, TargetResult, carriers, largest_first
from perfbisect.scale.figures import Measured
from perfbisect.scale.rescale import rescale
from perfbisect.stats.fit import Fit
from perfbisect.stats.protocol import EndFailed, Goal, HugeGap, Node, Outcome, Step, by_commit
from perfbisect.stats.search import search
from perfbisect.system.ledger import delete, write_own
from perfbisect.system.secrets import hide, hide_in_bytes

_TOO_FAST = "over 3 times as fast as both ends, so it cannot be doing the work"
_SAME_BUILD = "Both ends build the same files, so they were not measured against each other."
_OLDER_RELEASE = "An older release began this run. --fresh also checks for rounding and slow launches."
_MOST_REWRITES = 5


def search_line(
    run: Run,
    runner: Runner,
    commits: CommitRange,
    goal: Goal,
    topic: object,
    log_name: str,
    on_finding: Callable[[TargetResult], None] = lambda _: None,
) -> TargetResult:
    """Each step gets a bisect log, named `log_name` and a number."""
    return search_with_outcome(run, runner, commits, goal, topic, log_name, on_finding)[1]


def search_with_outcome(
    run: Run,
    runner: Runner,
    commits: CommitRange,
    goal: Goal,
    topic: object,
    log_name: str,
    on_finding: Callable[[TargetResult], None] = lambda _: None,
) -> tuple[Outcome, TargetResult]:
    measurer, folder = run.measurer(runner, commits, topic), run.folder / runner.progress.name
    measurer.require(commits.good, commits.bad)
    seen, goal = measurer.seen, replace(goal, old_rules=measurer.begun_by_first_release())
    shown: set[str] = set()
    # A step is reported when it is found and again at the end, mostly with the same marks.
    log_of = cache(partial(write_bisect_log, commits.repository, commits.good, commits.bad))

    def result_of(outcome: Outcome) -> TargetResult:
        found = _result(run, runner, commits, goal, seen, log_name, log_of, outcome)
        if not runner.builder.source.is_published:
            return found
        return in_commits(found, commits, measurer, runner.workload.target.backend)

    def announce(outcome: Outcome) -> None:
        so_far = result_of(outcome)
        scaled = so_far.model_copy(deep=True)
        rescale([Measured(scaled, commits.good, commits.bad)], goal.min_effect)
        steps = groupby(scaled.findings, key=lambda finding: finding.commits)
        found = [_found(so_far.name, commits, list(step)) for _, step in steps]
        withdrawn = [Withdrawn(so_far.name, name) for name in sorted(shown - {each.name for each in found})]
        shown.clear()
        shown.update(each.name for each in found)
        news: list[Event] = [*withdrawn, *found]
        for event in news:
            run.listener(event)
        on_finding(so_far)

    try:
        outcome = search(measurer, commits.line, goal, announce)
        return outcome, result_of(outcome)
    except EndFailed as failure:
        role = "GOOD" if failure.node == commits.good else "BAD"
        raise end_failed(seen, failure.node, role, folder) from failure
    except HugeGap as gap:
        change = seen.change(gap.metric, gap.shift)
        raise PerfbisectError(
            f"{gap.metric} is {change.before:.4g} {change.unit} at GOOD and {change.after:.4g} at BAD, "
            "over 100 times apart, so one end probably does not do its work. "
            "If that is real, add --allow-huge-gap."
        ) from gap


def _found(target: str, commits: CommitRange, findings: Sequence[Finding]) -> Found:
    """From those of one commit or range."""
    shas, largest = findings[0].commits, largest_first(findings)
    name = " to ".join(dict.fromkeys(map(commits.label, (shas[0], shas[-1]))))
    subject = describe(commits.repository, shas[-1], commits.project.naming).subject
    speeds = [Speed(each.metric, each.unit, each.before, each.after) for each in largest[:3]]
    return Found(target, name, hide(subject) if len(shas) == 1 else "one of these", speeds)


def _result(
    run: Run,
    runner: Runner,
    commits: CommitRange,
    goal: Goal,
    seen: Observations,
    log_name: str,
    log_of: Callable[[Sequence[tuple[str, Word]], Sequence[str]], str],
    outcome: Outcome,
) -> TargetResult:
    folder, ends = run.folder / runner.progress.name, (commits.good, commits.bad)
    if earlier := list(folder.glob(f"{log_name}-[0-9].log")):
        delete(*earlier)  # their steps may have been withdrawn since
    findings: list[Finding] = []
    for number, steps in enumerate(by_commit(outcome.steps), 1):
        marks, answer = _marks(seen, outcome, steps[0]), steps[0].nodes
        if runner.builder.source.is_published:  # leaves git with the commits between two releases
            marks, answer = [(steps[0].before, "good"), (answer[-1], "bad")], ()
        log = write_file(folder, f"{log_name}-{number}.log", log_of(tuple(marks), answer).encode())
        findings += _findings(seen, commits.repository, steps, log)
    fit = outcome.fit()
    return TargetResult(
        name=runner.progress.name,
        verdict=outcome.verdict,
        findings=findings,
        remaining=[Span(good=good, bad=bad) for good, bad in outcome.remaining],
        metrics=seen.changes(outcome.ends),
        largest_possible=largest_possible(seen, outcome, goal.find),
        stopped=outcome.stopped or None,
        obstacle=outcome.obstacle,
        variation=dict(outcome.variation),
        dismissed=[
            Dismissed(
                metric=it.metric,
                commit=it.node,
                change=seen.value(it.metric, it.change) - 1,
                reason=it.reason,
            )
            for it in outcome.dismissed
        ],
        slow_launches=slow_launches(seen, ends, faster=goal.find == "faster"),
        doubts=describe_doubts(seen, ends, ("GOOD", "BAD"), outcome.doubts),
        notices=[
            *notices(seen, ends, ("GOOD", "BAD"), goal.min_effect, fit),
            *[_SAME_BUILD] * (outcome.verdict == "not_reproduced" and not seen.costs),
            *[_OLDER_RELEASE] * goal.old_rules,
        ],
        dips=[
            Dip.model_validate(vars(dip) | {"change": seen.value(dip.metric, dip.change) - 1})
            for dip in outcome.dips
        ],
        probes=_probes(seen, commits.line, outcome, fit, run.patches, folder),
    )


def end_failed(seen: Observations, node: Node, role: str, folder: Path) -> PerfbisectError:
    failure = seen.failures.get(node)
    if not failure:
        own = seen.costs.get(node, {})
        others = {metric for costs in seen.costs.values() for metric in costs} - own.keys()
        return PerfbisectError(
            f"{role} ({node[:9]}) gives none of the metrics that the other end gives. "
            f"It gives {listed(sorted(own)) or 'none'}, and lacks {listed(sorted(others)) or 'none'}. "
            "Have both print the same rows, each with a name."
        )
    fault = f"{role} ({node[:9]}) {failure.reason}"
    return EndBroken(fault, _keep_log(seen, node, folder), log_tail(failure.log))


def write_file(folder: Path, name: str, content: bytes) -> str:
    """Into a target's folder. Returns the path within --out."""
    write_own(folder / name, hide_in_bytes(content))
    return f"{folder.name}/{name}"


def _findings(seen: Observations, repository: Repository, steps: Sequence[Step], log: str) -> list[Finding]:
    """Of one commit or range."""
    first, changes = steps[0], seen.changes(steps[0].shifts)
    landing = first_landing(repository, first.before, first.nodes[-1])
    findings = [_finding(seen, step, log, landing) for step in steps]
    for finding in carriers(findings, len(changes)):
        finding.metrics = list(changes)
    return findings


def _finding(seen: Observations, step: Step, bisect_log: str, landing: str | None) -> Finding:
    return Finding(
        **dict(seen.change(step.metric, step.shifts[step.metric])),
        kind="commit" if len(step.nodes) == 1 else "range",
        commits=list(step.nodes),
        share=step.share,
        bisect_log=bisect_log,
        parent=step.before,
        merges=list(step.merges),
        first_landing=landing,
        unmeasured_rewrites=list(step.unmeasured_rewrites[:_MOST_REWRITES]),
        revert_failed=step.revert_failed,
    )


def _marks(seen: Observations, outcome: Outcome, step: Step) -> list[tuple[str, Word]]:
    """Each probe, by which side of this step it measured on."""
    shift = step.shifts[step.metric]
    middle = outcome.curve.get(step.before, {}).get(step.metric, shift.before) + shift.change / 2
    marks: list[tuple[str, Word]] = []
    for node in seen.commits:
        if node in seen.failures or node in outcome.implausible:
            marks.append((node, "skip"))
        elif (cost := outcome.curve.get(node, {}).get(step.metric)) is not None:
            marks.append((node, "bad" if (cost - middle) * shift.change > 0 else "good"))
    return marks


def _probes(
    seen: Observations, line: Sequence[str], outcome: Outcome, fit: Fit, patches: Patches, folder: Path
) -> list[Probe]:
    positions = {commit: position for position, commit in enumerate(line)}
    probes = []
    for node in seen.commits:
        failure = seen.failures.get(node)
        skipped = failure.reason if failure else _TOO_FAST if node in outcome.implausible else None
        twin = outcome.twins.get(node, node)
        costs = {} if skipped else fit.levels.get(twin, {})
        margins = fit.margins[twin] if costs else {}
        probes.append(
            Probe(
                commit=node,
                position=positions.get(node),
                values={metric: seen.value(metric, cost) for metric, cost in costs.items()},
                intervals={name: seen.interval(name, costs[name], x) for name, x in margins.items()},
                same_build_as=twin if costs and twin != node and twin in seen.commits else None,
                launches=seen.launches[node],
                skipped=skipped,
                log=_keep_log(seen, node, folder),
                patched=patches.apply(node)[1],
            )
        )
    return probes


def _keep_log(seen: Observations, node: Node, folder: Path) -> str | None:
    failure = seen.failures.get(node)
    if not (failure and failure.log):
        return None
    return write_file(folder, f"logs/{node[:12]}.txt", failure.log.encode())
