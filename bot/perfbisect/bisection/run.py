"""One bisect: search on each target, follow merges upstream, then explain."""

from dataclasses import replace

from perfbisect.bisection.bench import Bench
from perfbisect.bisection.events import Listener
from perfbisect.bisection.explain.case import cases_of
from perfbisect.bisection.explain.steps import always, on_request
from perfbisect.bisection.job import Job, start_job
from perfbisect.bisection.request import Request
from perfbisect.bisection.station import Station
from perfbisect.bisection.upstream import follow_upstream
from perfbisect.bisection.verdict import search_line
from perfbisect.bisection.workshop import open_workshop
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.result import Result, TargetResult
from perfbisect.stats.protocol import Goal

# How `false_blame` is divided, when there is an upstream search to pay for too.
_UPSTREAM_SHARE = 0.4


def bisect(request: Request, listener: Listener) -> Result:
    with open_workshop(request, listener, ordered=True) as workshop:
        scope, search = workshop.scope, request.config.search
        allowance = (request.false_blame or search.false_blame) / max(len(set(request.targets)), 1)
        upstream_allowance = allowance * _UPSTREAM_SHARE * scope.project.has_upstream
        goal = Goal(
            request.find,
            search.min_effect,
            allowance - upstream_allowance,
            request.metric,
            request.allow_huge_gap,
        )
        job = start_job(workshop, "bisect", [goal.find, goal.min_effect, goal.false_blame])
        targets, cases = [], []
        for done, station in enumerate(job.stations):
            with workshop.share_of_budget(len(job.stations) - done):
                targets.append(_search(job, station, goal))
                result = job.save(targets)
                own = cases_of(station, targets[-1].findings, scope.bad, goal, job.folder)
                cases += own
                for case in own if upstream_allowance else ():
                    cases += follow_upstream(case, replace(goal, false_blame=upstream_allowance / len(own)))
        if not cases:
            return result
        try:
            for case in cases:
                always(case, job.stations)
            # Upstream first: its few lines say more than those of the merge that brought it in.
            for case in reversed(cases) if request.explain else ():
                on_request(case)
        finally:
            result = job.save(targets)
        return result


def _search(job: Job, station: Station, goal: Goal) -> TargetResult:
    line = job.workshop.scope.line
    try:
        return search_line(Bench(station, "search", line), line, goal, job.folder, "bisect")
    except BadInput:
        raise
    except PerfbisectError as error:
        return TargetResult(name=station.account.name, verdict="error", error=str(error))
