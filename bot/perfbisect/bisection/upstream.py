"""Follow a finding that merged another project into that project's commits."""

from dataclasses import replace

from perfbisect.bisection.bench import Bench
from perfbisect.bisection.explain.case import Case, cases_of
from perfbisect.bisection.station import Station
from perfbisect.bisection.verdict import search_line
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.history.line import line_between
from perfbisect.result import TargetResult
from perfbisect.stats.protocol import Goal


def follow_upstream(case: Case, goal: Goal) -> list[Case]:
    """Sets `upstream` in the case's findings, or notes why not. Returns the cases found there."""
    try:
        return _follow(case, goal)
    except (PerfbisectError, OutOfBudget) as error:
        case.note(f"The merged commits could not be bisected: {str(error).splitlines()[0]}")
        return []


def _follow(case: Case, goal: Goal) -> list[Case]:
    workshop, account = case.station.workshop, case.station.account
    asked = [case.station.project.upstream(each.parent, each.commits, each.metric) for each in case.findings]
    pairs = [(finding, upstream) for finding, upstream in zip(case.findings, asked, strict=True) if upstream]
    if not pairs:
        return []
    first, repository = pairs[0][1], workshop.scope.repository
    project = first.project
    line = line_between(
        repository, first.good, first.bad, lambda sha: project.is_own(repository, sha)
    ).commits
    project.check_workload([line[0], line[-1]])
    account.step = "upstream"
    station = Station(workshop, project, account)
    goal = replace(goal, metric=first.metric if len(pairs) == 1 else None)
    bench = Bench(station, ["upstream", case.culprit], line)
    found = search_line(bench, line, goal, case.folder, f"upstream-{case.culprit[:9]}")
    for finding, upstream in pairs:
        steps = [step for step in found.findings if step.metric == upstream.metric]
        finding.upstream = max(steps, key=lambda step: step.share, default=None)
        if not steps:
            finding.notes.append(_why_not(found, project.kind, upstream.metric, len(line) - 1))
        for other in (step for step in steps if step is not finding.upstream):
            finding.notes.append(
                f"{project.kind} commit {other.commits[-1][:9]} also moves it, by {other.change:+.1%}."
            )
    chosen = [finding.upstream for finding, _ in pairs if finding.upstream]
    return cases_of(station, chosen, line[-1], goal, case.folder)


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
    return (
        f"{kind} alone does not show the change in {metric} over {merged}, which points at the merge itself."
    )
