"""One pass of one series, as a run of its own: a kill loses none of its launches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from statistics import median

from perfbisect.commands.run import Run
from perfbisect.commands.verdict import end_failed
from perfbisect.commands.watch.bench import RunBench
from perfbisect.commands.watch.news import news_of
from perfbisect.errors import PerfbisectError
from perfbisect.events import Listener
from perfbisect.history.versions import describe
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.measure.observations import Observations
from perfbisect.request import Request
from perfbisect.result import Change, News, TargetResult, Verdict
from perfbisect.scale.figures import Measured, Place
from perfbisect.scale.rescale import rescale
from perfbisect.series import Level, Pass, what_changed
from perfbisect.stats.protocol import EndFailed, Goal, Shift
from perfbisect.stats.watch import Judged, judge, working_part

_FIRST_LAUNCHES = 3  # they only set the scale of the trends


def make_pass(
    record: Pass, earlier: Sequence[Pass], request: Request, goal: Goal, listener: Listener
) -> list[str]:
    """Fills in `record`, whose result is that of the run. Gives what is worth telling besides its news."""
    with ExitStack() as held:
        run = Run("watch", request, listener, held)
        [runner] = run.start([goal.min_effect, goal.false_blame, record.name])
        record.setup, bench = runner.launch_key(run.patches), RunBench(run, runner)
        same_setup = _since_setup(earlier, record.setup)
        found = TargetResult(name=runner.progress.name, verdict="not_reproduced")
        asked = _line(run, record.start, record.tip)
        ends = bench.measurer("ends", asked)
        if not (line := working_part(ends, asked)):
            raise end_failed(ends.seen, record.tip, "The tip", run.folder / found.name)
        remarks = list(_about_broken(run, ends.seen, asked, line))
        if not same_setup or line[0] != record.start:
            record.anchor = line[0]
        record.judged, news = line[-1], []
        if len(line) > 1:
            try:
                judged = judge(bench, _line(run, record.anchor, line[0]), line, goal)
            except EndFailed as failure:
                raise PerfbisectError(
                    f"{run.commits.label(failure.node)} ran at first, and then failed."
                ) from failure
            told = [each for it in earlier if it.result for each in it.result.news or ()]
            news = news_of(bench, judged.searches, record.name, told)
            record.anchor = judged.anchor
            remarks += _settle(run, record, earlier, judged, line)
            changes = _changes(ends.seen, judged.shifts)
            night = Measured(found.model_copy(update={"metrics": changes}), judged.reference, line[-1])
            _rescale(night, news, same_setup, goal.min_effect)
            found.metrics = changes if judged.reference == line[0] else []
            record.levels = _levels(changes)
        if not record.levels:
            record.levels = _stored_levels(same_setup, line[0]) or _first_levels(ends, line[-1])
        record.measured = line[-1]
        record.commit = describe(run.commits.repository, line[-1], run.commits.project.naming)
        slower = [each.result.targets[0] for each in news if each.kind in ("slowdown", "slide")]
        found.findings = [finding for each in slower for finding in each.findings]
        found.verdict = _verdict(slower, record.is_held)
        record.result = result = run.save([found], news)
        record.run, (target,) = result.run, result.targets
        record.facts = target.machine | {"model": target.model.name if target.model else ""}
        last = next((each for each in reversed(earlier) if each.setup), None)
        if last and not same_setup:
            remarks.insert(
                0,
                f"A new series begins, as {what_changed(last.facts, record.facts)}. "
                "No commit is blamed for that.",
            )
        return remarks


def _line(run: Run, first: str, last: str) -> list[str]:
    return [first] if first == last else run.commits.between(first, last).line


def _since_setup(earlier: Sequence[Pass], setup: str) -> list[Pass]:
    """Newest first."""
    found = []
    for each in (each for each in reversed(earlier) if each.setup):
        if each.setup != setup:
            break
        found.append(each)
    return found


def _about_broken(run: Run, seen: Observations, asked: Sequence[str], line: Sequence[str]) -> Iterator[str]:
    label = run.commits.label

    def fault(commit: str) -> str:
        failure = seen.failures.get(commit)
        return f"{label(commit)} {failure.reason if failure else 'gives other metrics'}"

    if line[0] != asked[0]:
        yield f"{fault(asked[0])}, so the commits up to {label(line[0])} cannot be judged."
    if line[-1] != asked[-1]:
        yield f"The tip, {fault(asked[-1])}. The commits after {label(line[-1])} wait for one that works."


def _settle(
    run: Run, record: Pass, earlier: Sequence[Pass], judged: Judged, line: Sequence[str]
) -> list[str]:
    """Once only: a step right at min_effect would never settle, and the anchor still watches for it."""
    if not judged.is_open:
        return []
    span = "Noise left it open whether {} is slower than {}".format(
        *map(run.commits.label, (line[-1], line[0]))
    )
    if earlier and earlier[-1].is_held:
        return [f"{span}, for the second time. Only the anchor covers those commits from now on."]
    record.is_held, record.judged = True, line[0]
    return [f"{span}. The next pass with a new commit covers them again."]


def _verdict(slower: Sequence[TargetResult], is_held: bool) -> Verdict:
    verdicts = {each.verdict for each in slower}
    if "culprit" in verdicts or "range" in verdicts:
        return "culprit" if "culprit" in verdicts else "range"
    return "gradual" if slower else "inconclusive" if is_held else "not_reproduced"


def _changes(seen: Observations, shifts: Mapping[str, Shift]) -> list[Change]:
    known = {metric for costs in seen.costs.values() for metric in costs}
    return seen.changes({metric: shift for metric, shift in shifts.items() if metric in known})


def _stored_levels(newest_first: Sequence[Pass], commit: str) -> list[Level]:
    return next((each.levels for each in newest_first if each.measured == commit), [])


def _rescale(night: Measured, news: Sequence[News], newest_first: Sequence[Pass], min_effect: float) -> None:
    """To the scale of the series, so that its trends and all its news agree."""
    key = Place(night.target.name).key
    known = {key(each.measured, x.metric): x.value for each in newest_first for x in each.levels}
    told = [Measured(each.result.targets[0], each.result.good, each.result.bad) for each in news]
    rescale([*told, night], min_effect, known)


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
