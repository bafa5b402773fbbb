"""Follow a finding that merged another project into that project's commits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from perfbisect.commands.benchmarks import check
from perfbisect.commands.explain.culprit import Culprit, culprits_of
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import search_line
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.git.history import line_between
from perfbisect.projects.project import Merged, Project, Upstream
from perfbisect.request import Request
from perfbisect.result import Finding, TargetResult
from perfbisect.stats.protocol import Goal


def follow_upstream(run: Run, request: Request, culprit: Culprit, goal: Goal) -> list[Culprit]:
    """Sets `upstream` in the culprit's findings, or notes why not. Returns the culprits found there."""
    upstream = None if culprit.runner.builder.source.is_published else culprit.commits.project.upstream
    try:
        return _follow(run, request, upstream, culprit, goal) if upstream else []
    except (PerfbisectError, OutOfBudget) as error:
        culprit.note(f"The merged commits could not be bisected: {str(error).splitlines()[0]}")
        return []


def _follow(run: Run, request: Request, upstream: Upstream, culprit: Culprit, goal: Goal) -> list[Culprit]:
    measurer = culprit.measurer(run, "settings")
    measurer.measure([culprit.parent, culprit.sha], "compare")
    ran_with = measurer.seen.settings.get(culprit.sha, {})
    # Metrics that one benchmark measures share a search.
    searches: dict[tuple[object, ...], list[tuple[Finding, Merged]]] = {}
    for each in culprit.findings:
        if merged := upstream.merged(
            culprit.runner.workload, each.parent, each.commits, each.metric, ran_with
        ):
            searches.setdefault((merged.good, merged.bad, merged.benchmark.options), []).append(
                (each, merged)
            )
    culprits = []
    for serial, asked in enumerate(searches.values()):
        share = replace(goal, false_blame=goal.false_blame / len(searches))
        culprits += _search(run, request, upstream.project, culprit, asked, share, serial)
    return culprits


def _search(
    run: Run,
    request: Request,
    project: Project,
    culprit: Culprit,
    asked: Sequence[tuple[Finding, Merged]],
    goal: Goal,
    serial: int,
) -> list[Culprit]:
    repository, (_, merged) = culprit.commits.repository, asked[0]
    line = line_between(repository, merged.good, merged.bad, partial(project.is_own, repository)).commits
    commits = replace(culprit.commits, project=project, line=line)
    check(merged.benchmark, request, commits, [commits.good, commits.bad])
    culprit.runner.progress.step = "upstream"
    runner = run.runner(project, merged.benchmark, culprit.runner.progress)
    goal = replace(goal, metric=merged.metric if len(asked) == 1 else None)
    log_name = f"upstream-{culprit.sha[:9]}" + f"-{serial + 1}" * bool(serial)
    found = search_line(run, runner, commits, goal, ["upstream", culprit.sha], log_name)
    for finding, merged in asked:
        steps = [step for step in found.findings if step.metric == merged.metric]
        finding.upstream = max(steps, key=lambda step: step.share, default=None)
        if not steps:
            finding.notes.append(_why_not(found, project.kind, merged.metric, len(line) - 1))
        if merged.left_out:
            names = ", ".join(merged.left_out)
            finding.notes.append(
                f"{project.kind} was measured without {names}: its benchmark has no such flag."
            )
        for other in (step for step in steps if step is not finding.upstream):
            commit = f"{project.kind} commit {other.commits[-1][:9]}"
            finding.notes.append(f"{commit} also moves it, by {other.change:+.1%}.")
    found.findings = [each.upstream for each, _ in asked if each.upstream]
    return culprits_of(runner, commits, found, goal)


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
