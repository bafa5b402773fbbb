"""Follow a finding that merged another project into that project's commits."""

from dataclasses import replace
from functools import partial

from perfbisect.commands.benchmarks import check
from perfbisect.commands.explain.culprit import Culprit, culprits_of
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import search_line
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.history.line import line_between
from perfbisect.projects.project import Upstream
from perfbisect.request import Request
from perfbisect.result import TargetResult
from perfbisect.stats.protocol import Goal


def follow_upstream(run: Run, request: Request, culprit: Culprit, goal: Goal) -> list[Culprit]:
    """Sets `upstream` in the culprit's findings, or notes why not. Returns the culprits found there."""
    upstream = culprit.commits.project.upstream
    try:
        return _follow(run, request, upstream, culprit, goal) if upstream else []
    except (PerfbisectError, OutOfBudget) as error:
        culprit.note(f"The merged commits could not be bisected: {str(error).splitlines()[0]}")
        return []


def _follow(run: Run, request: Request, upstream: Upstream, culprit: Culprit, goal: Goal) -> list[Culprit]:
    project, repository = upstream.project, culprit.commits.repository
    benchmark = culprit.runner.workload
    asked = [(f, upstream.merged(benchmark, f.parent, f.commits, f.metric)) for f in culprit.findings]
    findings = [finding for finding, merged in asked if merged]
    if not (merged := next((merged for _, merged in asked if merged), None)):
        return []
    line = line_between(repository, merged.good, merged.bad, partial(project.is_own, repository)).commits
    commits = replace(culprit.commits, project=project, line=line)
    check(merged.benchmark, request, commits)
    culprit.runner.progress.step = "upstream"
    runner = run.runner(project, merged.benchmark, culprit.runner.progress)
    goal = replace(goal, metric=findings[0].metric if len(findings) == 1 else None)
    found = search_line(run, runner, commits, goal, ["upstream", culprit.sha], f"upstream-{culprit.sha[:9]}")
    for finding in findings:
        steps = [step for step in found.findings if step.metric == finding.metric]
        finding.upstream = max(steps, key=lambda step: step.share, default=None)
        if not steps:
            finding.notes.append(_why_not(found, project.kind, finding.metric, len(line) - 1))
        for other in (step for step in steps if step is not finding.upstream):
            commit = f"{project.kind} commit {other.commits[-1][:9]}"
            finding.notes.append(f"{commit} also moves it, by {other.change:+.1%}.")
    return culprits_of(runner, commits, [each.upstream for each in findings if each.upstream], goal)


def _why_not(found: TargetResult, kind: str, metric: str, commits: int) -> str:
    merged = f"the {commits} merged {kind} commits"
    if found.verdict == "gradual":
        return f"Over {merged}, {metric} moves gradually, with no single step."
    if found.remaining:
        span = found.remaining[0]
        return (
            f"The search of {merged} for {metric} stopped between {span.good[:9]} and {span.bad[:9]}. "
            "The same command goes on from there."
        )
    return f"{kind} alone shows no change in {metric} over {merged}. That points at the merge itself."
