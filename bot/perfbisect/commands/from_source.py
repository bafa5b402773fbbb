"""--releases: go on from source, inside the range that two releases leave.

The compiled builds are a search of their own, so none is ever compared with a published one.
"""

import math
from dataclasses import replace

from perfbisect.commands.benchmarks import check
from perfbisect.commands.explain.culprit import Culprit, culprits_of, step_of
from perfbisect.commands.release_steps import verdict_of
from perfbisect.commands.reproduction import command_line
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import search_line
from perfbisect.errors import BadInput, EndBroken, OutOfBudget, PerfbisectError
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Finding, Span, TargetResult
from perfbisect.stats.protocol import Goal

_SHOWN = 0.5  # of a step: source builds that surely differ by less do not show it


def go_on_from_source(run: Run, found: TargetResult, steps: list[Culprit], goal: Goal) -> list[Culprit]:
    """Replaces the findings that it can narrow. Returns the culprits that then stand."""
    culprits = []
    for step in steps:
        commits = run.commits.between(step.parent, step.sha)
        workload = step.runner.workload
        workload = replace(workload, options=replace(workload.options, releases=False, asset=None))
        options = replace(run.request.options, releases=False, asset=None)
        request = replace(run.request, options=options, looks_back=False)
        for finding in step.findings:
            assert finding.releases
            finding.releases.command = command_line("bisect", request, commits, workload)
        try:
            check(workload, request, commits, [commits.good, commits.bad])
            runner = run.runner(commits.project, workload, step.runner.progress)
            share = replace(goal, false_blame=goal.false_blame / len(steps))
            culprits += _narrow(run, found, step, runner, commits, share)
        except OutOfBudget as spent:
            found.stopped = spent.advice
            culprits.append(step)
        except PerfbisectError as error:
            step.note(_why_not_built(error))
            culprits.append(step)
    found.findings = [finding for culprit in culprits for finding in culprit.findings]
    found.verdict = verdict_of(found.findings) or found.verdict
    return culprits


def _why_not_built(error: PerfbisectError) -> str:
    line = error.in_brief if isinstance(error, EndBroken) else str(error).splitlines()[0]
    if isinstance(error, BadInput):  # its advice would be --releases
        return f"Nothing was built from source: {line.partition('. ')[0].rstrip('.')}."
    return f"The source builds failed: {line}"


def _narrow(
    run: Run, found: TargetResult, step: Culprit, runner: Runner, commits: CommitRange, goal: Goal
) -> list[Culprit]:
    runner.progress.step, runner.progress.speeds = None, ()
    goal = replace(goal, metric=step.lead.metric) if len(step.findings) == 1 else goal
    topic = ["source", commits.good, commits.bad]
    built = search_line(run, runner, commits, goal, topic, f"source-{commits.bad[:9]}")
    assert found.releases
    found.releases.source_probes += built.probes
    found.stopped = found.stopped or (built.stopped if not built.obstacle else None)
    narrowed, left = list[Finding](), list[Finding]()
    for finding in step.findings:
        assert finding.releases
        inner = [each for each in built.findings if each.metric == finding.metric]
        is_packaging = _is_packaging(finding, built)
        part = sum(map(step_of, inner)) / step_of(finding) if is_packaging else 1
        for each in inner:
            each.share *= finding.share * part
            each.releases = finding.releases.model_copy(
                update={"from_source": True, "packaging": False, "command": None}
            )
        narrowed += inner
        if is_packaging:
            finding.kind, finding.share = "range", finding.share - sum(each.share for each in inner)
            finding.releases.packaging, finding.releases.command = True, None
            finding.releases.in_source = next((x for x in built.metrics if x.metric == finding.metric), None)
            finding.releases.compiled = True
            left.append(finding)
        elif not inner:
            finding.releases.command = None  # this machine has a compiler
            finding.notes.append(_why_open(built, commits))
            left.append(finding)
    built.findings = narrowed
    return [*culprits_of(runner, commits, built, goal), *[replace(step, findings=left)] * bool(left)]


def _is_packaging(finding: Finding, built: TargetResult) -> bool:
    if built.verdict == "not_reproduced" and not built.metrics:
        return True  # both ends compile to the same program
    ends = next((change for change in built.metrics if change.metric == finding.metric), None)
    step = math.log1p(finding.change)
    is_settled = built.verdict != "inconclusive"
    return bool(is_settled and ends and all(math.log1p(end) / step < _SHOWN for end in ends.interval))


def _why_open(built: TargetResult, commits: CommitRange) -> str:
    if built.verdict == "gradual":
        return "Source builds of these commits change gradually, with no single step."
    span = next(iter(built.remaining), Span(good=commits.good, bad=commits.bad))
    ends = " and ".join(map(commits.label, (span.good, span.bad)))
    return f"Source builds have not settled it, between {ends}."
