"""Two commits side by side, or one commit on two targets."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack

from perfbisect.commands.explain.profile import Side, profile_widest
from perfbisect.commands.run import Run
from perfbisect.commands.safeguards import describe_doubts, notices, slow_launches, with_setting
from perfbisect.commands.verdict import end_failed
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.events import Listener
from perfbisect.measure.runner import Runner
from perfbisect.request import Request
from perfbisect.result import Doubt, Releases, Result, TargetResult
from perfbisect.stats.compare import compare_with_safeguards
from perfbisect.stats.protocol import EndFailed, Goal
from perfbisect.stats.slow_launches import LEAST_ROUNDS

# A sweep shows where a gap is. One cell can then be measured closely.
_ROUNDS, _ROUNDS_A_CELL = 20, 6


def compare(request: Request, listener: Listener) -> Result:
    with ExitStack() as held:
        run = Run("compare", request, listener, held)
        options = run.request.options
        across = run.commits.good == run.commits.bad
        if across and len(set(options.target)) < 2:
            raise BadInput("There is nothing to compare: give two versions, or one and two --target.")
        runners = run.start([options.sweep, options.target if across else None])
        pairs = [(runners[0] if across else runner, runner) for runner in runners[across:]]
        grids = [after.workload.sweep(run.commits.line) if options.sweep else [()] for _, after in pairs]
        if not all(grids):
            raise BadInput("--sweep knows no settings of this workload. Give your own after `--` instead.")
        targets = []
        for done, ((before, after), grid) in enumerate(zip(pairs, grids, strict=True)):
            with run.budget.share(1 / (len(pairs) - done)):
                targets.append(_compare_on(run, before, after, grid))
        return run.save(targets)


def _compare_on(run: Run, before: Runner, after: Runner, grid: Sequence[tuple[str, ...]]) -> TargetResult:
    after.progress.step = "compare"
    if before is not after:
        # One result holds the work of both.
        before = run.runner(run.commits.project, before.workload, after.progress)
    target = TargetResult(name=after.progress.name, verdict="compared")
    if after.builder.source.is_published:
        target.releases = Releases(good=run.commits.good, bad=run.commits.bad)
    for cell in grid:
        try:
            _measure(run, before, after, cell, target)
        except OutOfBudget as spent:
            target.verdict = "inconclusive"
            target.stopped = spent.advice
            break
        except BadInput:
            raise
        except PerfbisectError as error:
            target.error = str(error)
            if cell:
                failure = Doubt(kind="failures", summary=str(error).splitlines()[0])
                target.doubts += with_setting([failure], f"`{shlex.join(cell)}`")
    if target.metrics:
        sides = Side(before, run.commits.good), Side(after, run.commits.bad)
        target.error, target.explanation = None, profile_widest(run, sides, target.metrics)
    elif target.error:
        target.verdict = "error"
    return target


def _measure(run: Run, before: Runner, after: Runner, cell: tuple[str, ...], target: TargetResult) -> None:
    """Adds to `target`."""
    commits, measurer = run.commits, run.measurer(after, run.commits, cell)
    ends = measurer.node(commits.good, args=cell, runner=before), measurer.node(commits.bad, args=cell)
    measurer.require(*ends)
    min_effect = after.workload.config.search.min_effect
    goal = Goal(min_effect=min_effect, allow_huge_gap=run.request.options.allow_huge_gap)
    most_rounds, least_rounds = (_ROUNDS_A_CELL, 0) if cell else (_ROUNDS, LEAST_ROUNDS)
    try:
        found = compare_with_safeguards(measurer, *ends, goal, most_rounds, least_rounds)
    except EndFailed as failure:
        runner, commit = (before, commits.good) if failure.node == ends[0] else (after, commits.bad)
        role = commits.label(commit) if before is after else f"Target {runner.workload.target.name}"
        raise end_failed(measurer.seen, failure.node, role, run.folder / after.progress.name) from failure
    if not found.shifts:
        raise PerfbisectError("The two sides have no metric in common. Give them the same test sizes.")
    facts = {
        "before_target": before.workload.target.name if before is not after else None,
        "setting": shlex.join(cell) or None,
    }
    target.metrics += [change.model_copy(update=facts) for change in measurer.seen.changes(found.shifts)]
    labels = [commits.label(commit) for commit in (commits.good, commits.bad)]
    names = labels if before is after else [each.workload.target.name for each in (before, after)]
    target.notices += notices(measurer.seen, ends, names, min_effect)
    doubts = describe_doubts(measurer.seen, ends, names, found.doubts)
    doubts += describe_doubts(measurer.seen, ends[::-1], names[::-1], found.reverse_doubts)
    target.doubts += with_setting(doubts, f"`{shlex.join(cell)}`") if cell else doubts
    if found.spent:
        target.stopped = found.spent.advice
    target.slow_launches = target.slow_launches or slow_launches(measurer.seen, ends)
