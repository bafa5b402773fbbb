"""One pass of one series, as a run of its own: a kill loses none of its launches."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import median

from perfbisect.commands.run import Run
from perfbisect.commands.watch.bench import RunBench
from perfbisect.commands.watch.news import news_of
from perfbisect.commands.watch.open_spans import Coverage
from perfbisect.commands.watch.start import some_ancestors
from perfbisect.events import Listener
from perfbisect.git.naming import describe
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.measure.observations import Observations
from perfbisect.request import Request
from perfbisect.result import Change, News, TargetResult, Verdict
from perfbisect.scale.figures import Measured, Place
from perfbisect.scale.rescale import rescale
from perfbisect.series import Level, Pass, what_changed
from perfbisect.stats.protocol import Goal, Shift

_FIRST_LAUNCHES = 3  # they only set the scale of the trends


def make_pass(
    begun: Pass, earlier: Sequence[Pass], request: Request, goal: Goal, listener: Listener
) -> tuple[Pass, list[str]]:
    """Return the finished pass, with the result of its run, and what is worth telling besides its news."""
    record = begun.model_copy()
    with ExitStack() as held:
        run = Run("watch", request, listener, held)
        [runner] = run.start([goal.min_effect, goal.false_blame, record.name])
        record.setup, bench = runner.launch_key(run.patches), RunBench(run, runner)
        same_setup = _since_setup(earlier, record.setup)
        found = TargetResult(name=runner.progress.name, verdict="not_reproduced")
        coverage = Coverage(bench, record, goal)
        covered = coverage.cover(record.anchor if same_setup else record.start)
        ends, newest = coverage.measurer, covered.line[-1]
        record.judged = covered.reached
        record.anchor = covered.anchor
        record.ancestors = some_ancestors(run.commits.repository, covered.reached)
        record.open_spans = covered.open_spans
        told = [each for it in earlier if it.result for each in it.result.news or ()]
        searches = [search for _, judged in covered.judged for search in judged.searches]
        news = news_of(bench, searches, record.name, told)
        parts = []
        for line, judged in covered.judged:
            own = found.model_copy(update={"metrics": _changes(ends.seen, judged.shifts)})
            parts.append(Measured(own, judged.reference, line[-1]))
        _rescale(found.name, parts, news, same_setup, goal.min_effect)
        same_program = newest
        if parts and parts[-1].bad == newest:
            changes = parts[-1].target.metrics
            found.metrics = changes if parts[-1].good == covered.line[0] else []
            record.levels = _levels(changes)
            same_program = parts[-1].good  # if there are no changes
        if not record.levels:
            record.levels = _stored_levels(same_setup, same_program) or _first_levels(ends, newest)
        record.measured = newest
        record.commit = describe(run.commits.repository, newest, run.commits.project.naming)
        slower = [each.result.targets[0] for each in news if each.kind in ("slowdown", "slide")]
        found.findings = [finding for each in slower for finding in each.findings]
        found.verdict = _verdict(slower)
        record.result = result = run.save([found], news)
        record.run, (target,) = result.run, result.targets
        record.facts = target.machine | {"model": target.model.name if target.model else ""}
        last = next((each for each in reversed(earlier) if each.setup), None)
        if last and not same_setup:
            change = what_changed(last.facts, record.facts)
            return record, [f"A new series begins, as {change}. No commit is blamed for that."]
        return record, []


def _since_setup(earlier: Sequence[Pass], setup: str) -> list[Pass]:
    """Newest first."""
    found = []
    for each in (each for each in reversed(earlier) if each.setup):
        if each.setup != setup:
            break
        found.append(each)
    return found


def _verdict(slower: Sequence[TargetResult]) -> Verdict:
    verdicts = {each.verdict for each in slower}
    if "culprit" in verdicts or "range" in verdicts:
        return "culprit" if "culprit" in verdicts else "range"
    return "gradual" if slower else "not_reproduced"


def _changes(seen: Observations, shifts: Mapping[str, Shift]) -> list[Change]:
    known = {metric for costs in seen.costs.values() for metric in costs}
    return seen.changes({metric: shift for metric, shift in shifts.items() if metric in known})


def _stored_levels(newest_first: Sequence[Pass], commit: str) -> list[Level]:
    return next((each.levels for each in newest_first if each.measured == commit), [])


def _rescale(
    name: str,
    parts: Sequence[Measured],
    news: Sequence[News],
    newest_first: Sequence[Pass],
    min_effect: float,
) -> None:
    """To the scale of the series, so that its trends and all its news agree."""
    key = Place(name).key
    known = {key(each.measured, x.metric): x.value for each in newest_first for x in each.levels}
    told = [Measured(each.result.targets[0], each.result.good, each.result.bad) for each in news]
    rescale([*told, *parts], min_effect, known)


def _levels(changes: Sequence[Change]) -> list[Level]:
    levels = []
    for each in changes:
        value, low, high = (each.before * (1 + x) for x in (each.change, *each.interval))
        levels.append(
            Level(metric=each.metric, unit=each.unit, better=each.better, value=value, interval=(low, high))
        )
    return levels


def _first_levels(measurer: JournaledMeasurer, commit: str) -> list[Level]:
    for _ in range(_FIRST_LAUNCHES - 1):
        measurer.measure([commit], "compare")
    costs = measurer.seen.costs[commit].items()
    return _levels(measurer.seen.changes({metric: Shift(median(x), 0, 0, 0) for metric, x in costs}))
