"""Two commits side by side, or one commit on two targets."""

import shlex

from perfbisect.bisection.bench import Bench
from perfbisect.bisection.events import Listener
from perfbisect.bisection.job import Job, start_job
from perfbisect.bisection.request import Request
from perfbisect.bisection.station import Station
from perfbisect.bisection.verdict import end_failed
from perfbisect.bisection.workshop import open_workshop
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.result import Change, Result, TargetResult
from perfbisect.stats.compare import compare as compare_nodes
from perfbisect.stats.protocol import EndFailed

# A sweep shows where a gap is. One cell can then be measured closely.
_ROUNDS, _ROUNDS_A_CELL = 20, 6


def compare(request: Request, listener: Listener) -> Result:
    with open_workshop(request, listener, ordered=False) as workshop:
        across = workshop.scope.good == workshop.scope.bad
        if across and len(set(request.targets)) < 2:
            raise BadInput(
                "There is nothing to compare: give two different versions, or one and two --target."
            )
        job = start_job(workshop, "compare", [request.sweep, request.targets if across else None])
        first = job.stations[0]
        pairs = [(first if across else station, station) for station in job.stations[across:]]
        grids = [_grid(job, station) for _, station in pairs]
        targets = []
        for done, ((before, after), grid) in enumerate(zip(pairs, grids, strict=True)):
            with workshop.share_of_budget(len(pairs) - done):
                targets.append(_compare_on(job, before, after, grid))
        return job.save(targets)


def _grid(job: Job, station: Station) -> list[tuple[str, ...]]:
    if not job.workshop.request.sweep:
        return [()]
    if not (grid := station.project.sweep(job.workshop.scope.line)):
        raise BadInput(
            "--sweep knows no settings of this workload. Compare with arguments after `--` instead."
        )
    return grid


def _compare_on(job: Job, before: Station, after: Station, grid: list[tuple[str, ...]]) -> TargetResult:
    after.account.step = "compare"
    if before is not after:
        before = Station(job.workshop, before.project, after.account)  # one result holds the work of both
    target = TargetResult(name=after.account.name, verdict="compared")
    for cell in grid:
        try:
            target.metrics += _measure(job, before, after, cell)
        except OutOfBudget as spent:
            target.verdict = "inconclusive"
            target.stopped = f"{spent}. The same command goes on from here."
            break
        except BadInput:
            raise
        except PerfbisectError as error:
            target.error = str(error)
            target.notices += [f"With `{shlex.join(cell)}`: {str(error).splitlines()[0]}"] * bool(cell)
    if target.metrics:
        target.error = None
    elif target.error:
        target.verdict = "error"
    return target


def _measure(job: Job, before: Station, after: Station, cell: tuple[str, ...]) -> list[Change]:
    scope = job.workshop.scope
    bench = Bench(after, cell)
    ends = [bench.node(scope.good, args=cell, station=before), bench.node(scope.bad, args=cell)]
    bench.require(ends)
    min_effect = job.workshop.request.config.search.min_effect
    try:
        shifts = compare_nodes(
            bench, *ends, min_effect=min_effect, max_rounds=_ROUNDS_A_CELL if cell else _ROUNDS
        )
    except EndFailed as failure:
        side = bench.subjects[failure.node]
        role = f"Target {side.station.target.name}" if before is not after else scope.label(side.commit)
        raise end_failed(bench, failure.node, role, job.folder) from failure
    if not shifts:
        raise PerfbisectError("The two sides have no metric in common. Give them the same test sizes.")
    facts = {
        "before_target": before.target.name if before is not after else None,
        "setting": shlex.join(cell) or None,
    }
    return [change.model_copy(update=facts) for change in bench.changes(shifts)]
