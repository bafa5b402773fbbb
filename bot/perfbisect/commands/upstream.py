"""Follows a finding that merged another project into that project's commits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from perfbisect.commands.cheaper.search import search_line
from perfbisect.commands.explain.culprit import Culprit, culprits_of
from perfbisect.commands.preflight import check_benchmark
from perfbisect.commands.run import Run
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.events import Task
from perfbisect.git.history import line_between
from perfbisect.projects.project import Merged, Project, Upstream
from perfbisect.result import Finding, TargetResult
from perfbisect.search.outcome import Goal


class _Trail(NamedTuple):
    """A finding, with the upstream commits that it brought in."""

    finding: Finding
    merged: Merged


def follow_upstream(run: Run, culprit: Culprit, goal: Goal) -> list[Culprit]:
    """Set `upstream` in the culprit's findings, or note why not, and return the culprits found there."""
    upstream = culprit.commits.project.upstream
    if not upstream or culprit.runner.builder.source.is_published:
        return []
    culprits = []
    try:
        searches = _trails_by_search(run, upstream, culprit)
        for number, trails in enumerate(searches, 1):
            share = replace(goal, false_blame=goal.false_blame / len(searches))
            culprits += _search(run, upstream.project, culprit, trails, share, number)
    except PerfbisectError as error:
        reason = error.in_brief
    except OutOfBudget as spent:
        reason = str(spent)
    else:
        return culprits
    culprit.note(f"The merged commits could not be bisected: {reason}")
    return []


def _trails_by_search(run: Run, upstream: Upstream, culprit: Culprit) -> list[list[_Trail]]:
    """Group the findings that merged something. Those whose metrics one benchmark gives share a search."""
    # A launch that fails tells no settings.
    settings = {} if culprit.lead.symptom else culprit.settings(run)[1]
    searches: dict[tuple[object, ...], list[_Trail]] = {}
    for finding in culprit.findings:
        workload = culprit.runner.workload
        merged = upstream.merged(workload, finding.parent, finding.commits, finding.metric, settings)
        if merged:
            key = (merged.good, merged.bad, merged.benchmark.options)
            searches.setdefault(key, []).append(_Trail(finding, merged))
    return list(searches.values())


def _search(
    run: Run, project: Project, culprit: Culprit, trails: Sequence[_Trail], goal: Goal, number: int
) -> list[Culprit]:
    repository = culprit.commits.repository
    merged = trails[0].merged
    line = line_between(repository, merged.good, merged.bad, partial(project.is_own, repository)).commits
    commits = replace(culprit.commits, project=project, line=line)
    check_benchmark(merged.benchmark, run.request, commits, [commits.good, commits.bad])

    culprit.runner.progress.begin(Task.UPSTREAM)
    workload = project.check_of(merged.benchmark) if goal.find == "output" else merged.benchmark
    runner = run.runner(project, workload, culprit.runner.progress)
    goal = replace(culprit.goal_within(goal), metric=merged.metric if len(trails) == 1 else None)
    log_name = f"upstream-{culprit.sha[:9]}"
    if number > 1:
        log_name += f"-{number}"
    found = search_line(run, runner, commits, goal, ["upstream", culprit.sha], log_name)
    for trail in trails:
        _add_to_finding(trail, found, project.kind, len(line) - 1)
    found.findings = [trail.finding.upstream for trail in trails if trail.finding.upstream]
    return culprits_of(runner, commits, found, goal)


def _add_to_finding(trail: _Trail, found: TargetResult, kind: str, commit_count: int) -> None:
    finding, merged = trail
    steps = [step for step in found.findings if step.metric == merged.metric]
    finding.upstream = max(steps, key=lambda step: step.share, default=None)
    if not steps:
        finding.notes.append(_why_no_step(found, kind, merged.metric, commit_count))
    if merged.left_out:
        names = ", ".join(merged.left_out)
        finding.notes.append(f"{kind} was measured without {names}: its benchmark has no such flag.")
    for step in steps:
        if step is not finding.upstream:
            finding.notes.append(
                f"{kind} commit {step.commits[-1][:9]} also moves it, by {step.change:+.1%}."
            )


def _why_no_step(found: TargetResult, kind: str, metric: str, commit_count: int) -> str:
    merged = f"the {commit_count} merged {kind} commits"
    if found.verdict == "gradual":
        return f"Over {merged}, {metric} moves gradually, with no single step."
    if found.remaining:
        span = found.remaining[0]
        return (
            f"The search of {merged} for {metric} stopped between {span.good[:9]} and {span.bad[:9]}. "
            "The same command goes on from there."
        )
    if found.instead:
        return (
            f"{kind} alone does not show it over {merged}. {found.instead} That points at the merge itself, "
            f"or at work that {kind}'s benchmark does not do."
        )
    return f"{kind} alone shows no change in {metric} over {merged}. That points at the merge itself."
