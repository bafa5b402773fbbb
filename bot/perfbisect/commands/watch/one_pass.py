"""Makes one pass of one series: judges its new and its open commits, and turns that into news and trends.

A pass is a run of its own, so a kill loses none of its launches.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from statistics import median

from perfbisect.commands.caveats import listed
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds
from perfbisect.commands.verdict import end_failed
from perfbisect.commands.watch.failures import FailureNews
from perfbisect.commands.watch.labs import PassLabs
from perfbisect.commands.watch.news import news_of_speed
from perfbisect.commands.watch.start import some_ancestors
from perfbisect.events import Listener
from perfbisect.git.naming import describe
from perfbisect.lab.lab import JournalLab
from perfbisect.request import Request
from perfbisect.result import Change, News, OpenKind, OpenSpan, TargetResult
from perfbisect.search.nightly import Examination, Judgement, judge
from perfbisect.search.outcome import EndFailed, Goal, Shift
from perfbisect.search.survey import Survey
from perfbisect.series import Pass, SeriesPoint, what_changed

_FIRST_LAUNCHES = 3  # They only set the scale of the trends.
_FAILURE_SHARE = 0.1  # Of `false_blame`. Speed has the rest.


@dataclass
class Covered:
    """What a pass has found out."""

    line: Sequence[str]  # These are the new commits, from the first that works to the last that does.
    reached: str  # The next pass starts here.
    anchor: str
    # Each line that was judged is here with its last commit. The newest come last.
    judgements: list[tuple[str, Judgement]] = field(default_factory=list)
    open_spans: list[OpenSpan] = field(default_factory=list)


class Coverage:
    """Sees that every commit from the pass's start to its tip is judged in every row, or in an open span."""

    def __init__(self, labs: PassLabs, record: Pass, goal: Goal) -> None:
        self._labs = labs
        self._record = record
        self._goal = goal
        self._commits = labs.run.commits
        self._new = self._between(record.start, record.tip)
        self._left_open = [(span, self._line_of(span)) for span in record.open_spans]
        all_commits = list(self._new)
        for _, line in self._left_open:
            all_commits += line
        self.survey_lab = labs.for_topic("ends", all_commits)
        self.survey = Survey(self.survey_lab, goal)
        self._open: list[OpenSpan] = []

    def cover(self, anchor: str) -> Covered:
        """Judge all that can be judged. Raises `PerfbisectError` if no new commit works."""
        line = self._working_part(self._new)
        if not line:
            tip = self._record.tip
            folder = self._labs.run.folder / self._labs.runner.progress.name
            raise self.survey.refusals.get(tip) or end_failed(self.survey_lab.seen, tip, "The tip", folder)
        if line[0] != self._record.start:
            anchor = line[0]
        covered = Covered(line, line[-1], anchor)

        older = []
        for span, line_of_span in self._left_open:
            older += self._reopen(span, line_of_span, line[-1])
        newer = self.survey.pieces(line)
        goal = replace(self._goal, false_blame=self._goal.false_blame / max(len(older) + len(newer), 1))
        for piece in older:
            self._judge(covered, piece[:1], piece, goal, with_anchor=False)
        for piece in newer:
            self._judge_new(covered, piece, goal, is_last=piece is newer[-1])
        covered.open_spans = _without_repeats(self._open)
        return covered

    def newest_built(self) -> str:
        """Return the newest of the new commits that was seen to build. There is one once they are covered."""
        programs = self.survey_lab.records().programs
        return next(commit for commit in reversed(self._new) if programs.get(commit))

    def _between(self, first: str, last: str) -> list[str]:
        return [first] if first == last else self._commits.between(first, last).line

    def _line_of(self, span: OpenSpan) -> list[str]:
        """Return the commits of an open span, or none if the clone does not have that history."""
        repository = self._commits.repository
        if not repository.find_commit(span.good) or not repository.find_commit(span.bad):
            return []
        first = repository.merge_base(span.good, span.bad)
        return self._between(first, span.bad) if first else []

    def _reopen(self, span: OpenSpan, line: Sequence[str], newest: str) -> list[Sequence[str]]:
        """Return the pieces of an earlier span that can be judged now. The rest of it stays open."""
        if line and span.lost_rows:
            given_now = self.survey.costs(newest)
            still_lost = [row for row in span.lost_rows if row not in given_now]
            if len(still_lost) < len(span.lost_rows) and self.survey.costs(span.good):
                if still_lost:
                    self._leave_rows_open(span.good, span.bad, still_lost)
                # Rows that are back are judged over all the commits that lacked them.
                return [self._between(span.good, newest)]
        elif line:
            working = self._working_part(line)
            if working:
                return self.survey.pieces(working)
        self._open.append(span)
        return []

    def _working_part(self, line: Sequence[str]) -> Sequence[str]:
        """Return the line without the broken commits at either end, which are left open."""
        working = self.survey.working_part(line)
        if working and working[0] != line[0]:
            self._leave_open(line[0], working[0], "broken", self._fault(line[0]))
        if working and working[-1] != line[-1]:
            first_broken = line[line.index(working[-1]) + 1]
            self._leave_open(working[-1], line[-1], "broken", self._fault(first_broken))
        return working

    def _judge_new(self, covered: Covered, piece: Sequence[str], goal: Goal, *, is_last: bool) -> None:
        """Judge a piece of the new commits, and move the anchor and the next pass's start to suit."""
        open_before = len(self._open)
        past = self._between(covered.anchor, piece[0])
        judgement = self._judge(covered, past, piece, goal, with_anchor=is_last)
        newly_open = self._open[open_before:]
        if judgement and is_last and newly_open and not judgement.confirmed:
            covered.reached = piece[0]  # The next pass takes these commits together with its own.
            covered.anchor = past[0]
        elif not judgement or any(span.kind == "huge_gap" for span in newly_open):
            covered.anchor = piece[-1]
        else:
            covered.anchor = judgement.anchor

    def _judge(
        self, covered: Covered, past: Sequence[str], piece: Sequence[str], goal: Goal, *, with_anchor: bool
    ) -> Judgement | None:
        """Judge one piece, and leave open what that cannot settle. Return None if nothing was compared."""
        before = piece[0]
        after = piece[-1]
        lost = self.survey.lost_rows(before, after)
        if lost:
            self._leave_rows_open(before, after, lost)
        if len(lost) == len(self.survey.costs(before)):
            return None
        try:
            judgement = judge(self._labs, past, piece, goal, with_anchor=with_anchor)
        except EndFailed as failure:
            summary = f"{self._commits.label(failure.variant)} ran at first, and then failed."
            self._leave_open(before, after, "broken", summary)
            return None
        covered.judgements.append((after, judgement))
        for part in judgement.open_parts:
            for doubt in self._labs.doubts(part.examination):
                is_told_above = doubt.kind == "lost_rows" and set(doubt.metrics) <= set(lost)
                if not is_told_above:
                    self._leave_open(part.before, part.after, doubt.kind, doubt.summary)
            if part.is_noisy:
                self._leave_open(part.before, part.after, "noise", part.examination.outcome.stopped)
        return judgement

    def _leave_open(self, good: str, bad: str, kind: OpenKind, summary: str) -> None:
        self._open.append(OpenSpan(good=good, bad=bad, kind=kind, summary=summary))

    def _leave_rows_open(self, good: str, bad: str, rows: list[str]) -> None:
        label = self._commits.label
        summary = f"{label(bad)} gives no reading of {listed(rows)}, which {label(good)} gave."
        self._open.append(OpenSpan(good=good, bad=bad, kind="lost_rows", summary=summary, lost_rows=rows))

    def _fault(self, commit: str) -> str:
        """Return why a commit cannot be measured, as a sentence."""
        if commit in self.survey.refusals:
            return str(self.survey.refusals[commit])
        return f"{self._commits.label(commit)} {self.survey_lab.seen.why_unusable(commit).rstrip('.')}."


def _without_repeats(spans: Sequence[OpenSpan]) -> list[OpenSpan]:
    """Return each span once. A row is lost once, however many judged lines lead across that commit."""
    kept: list[OpenSpan] = []
    lost_after: dict[str, set[str]] = {}
    for span in spans:
        told = lost_after.setdefault(span.good, set())
        if span in kept or (span.lost_rows and told.issuperset(span.lost_rows)):
            continue
        kept.append(span)
        told.update(span.lost_rows)
    return kept


def make_pass(
    begun: Pass,
    earlier: Sequence[Pass],
    request: Request,
    goal: Goal,
    listener: Listener,
    unfinished: TargetResult,
) -> tuple[Pass, list[str]]:
    """Return the finished pass, with the result of its run, and what is worth telling besides its news.

    `unfinished` is given the counts of its work, for the case that it stops early.
    """
    record = begun.model_copy()
    with ExitStack() as held:
        run = Run("watch", request, listener, held)
        repository = run.commits.repository
        [runner] = run.start([goal.min_effect, goal.false_blame, record.name])
        run.count_work_at_end(runner, unfinished)
        record.setup = runner.launch_key(run.patches)
        same_setup = _with_same_setup(earlier, record.setup)
        labs = PassLabs(run, runner)
        coverage = Coverage(labs, record, replace(goal, false_blame=goal.false_blame * (1 - _FAILURE_SHARE)))
        covered = coverage.cover(record.anchor if same_setup else record.start)
        record.judged = covered.reached
        record.anchor = covered.anchor
        record.ancestors = some_ancestors(repository, covered.reached)
        record.open_spans = covered.open_spans

        bisects, newest_changes = _on_scale_of_series(labs, coverage.survey_lab, covered, same_setup)
        told = [news for each in earlier for news in each.news]
        news = news_of_speed(labs, bisects, record.name, told)
        failures = FailureNews(labs, begun, goal.false_blame * _FAILURE_SHARE)
        news += failures.find(told, covered.line, coverage.newest_built())
        found = _target_result(runner.progress.name, news)
        newest = covered.line[-1]
        reference = _reference_of_newest(covered)
        if reference == covered.line[0]:
            found.metrics = newest_changes
        record.measured = newest
        record.commit = describe(repository, newest, run.commits.project.naming)
        if newest_changes:
            record.levels = _levels(newest_changes)
        else:  # The newest commit builds the same program as its reference.
            record.levels = _stored_levels(same_setup, reference) or _first_levels(
                coverage.survey_lab, newest
            )

        record.result = run.save([found], news)
        record.run = record.result.run
        [target] = record.result.targets
        record.facts = target.machine | {"model": target.model.name if target.model else ""}

    measured_before = [each for each in earlier if each.setup]
    if measured_before and not same_setup:
        change = what_changed(measured_before[-1].facts, record.facts)
        return record, [f"A new series begins, as {change}. No commit is blamed for that."]
    return record, []


def _target_result(name: str, news: Sequence[News]) -> TargetResult:
    """Return the verdict of a pass, which its slowdowns and slides decide."""
    slower = [each.result.targets[0] for each in news if each.kind in ("slowdown", "slide")]
    found = TargetResult(name=name, verdict="not_reproduced")
    verdicts = {each.verdict for each in slower}
    if "culprit" in verdicts:
        found.verdict = "culprit"
    elif "range" in verdicts:
        found.verdict = "range"
    elif slower:
        found.verdict = "gradual"
    for each in slower:
        found.findings += each.findings
    return found


# The scale of the trends


def _with_same_setup(earlier: Sequence[Pass], setup: str) -> list[Pass]:
    """Return the passes since the set-up last changed, newest first."""
    passes = []
    for each in reversed(earlier):
        if each.setup == setup:
            passes.append(each)
        elif each.setup:
            break
    return passes


def _on_scale_of_series(
    labs: PassLabs, survey_lab: JournalLab, covered: Covered, same_setup: Sequence[Pass]
) -> tuple[list[tuple[Examination, TargetResult]], list[Change]]:
    """Return the result of each confirmed search, and the changes that lead to the newest commit.

    They go on from the speeds that earlier passes gave, so that the trends and all the news agree.
    """
    speeds = KnownSpeeds()
    for each in same_setup:
        for level in each.levels:
            speeds.add(each.measured or "", level.metric, level.value)

    bisects = []
    newest_changes: list[Change] = []
    surveyed_metrics = set(survey_lab.records().metrics)
    for last_commit, judgement in covered.judgements:
        for examination in judgement.confirmed:
            found = labs.result(examination, speeds.of(examination.line[0]))
            speeds.add_search(found)
            bisects.append((examination, found))
        shifts = {metric: shift for metric, shift in judgement.shifts.items() if metric in surveyed_metrics}
        changes = speeds.on_scale(judgement.reference, last_commit, survey_lab.seen.changes(shifts))
        newest_changes = changes if last_commit == covered.line[-1] else []
    return bisects, newest_changes


def _reference_of_newest(covered: Covered) -> str:
    """Return the commit that the newest one was last compared with, or else itself."""
    newest = covered.line[-1]
    if covered.judgements:
        last_commit, judgement = covered.judgements[-1]
        if last_commit == newest:
            return judgement.reference
    return newest


def _levels(changes: Sequence[Change]) -> list[SeriesPoint]:
    """Return the level of the second side of each change."""
    levels = []
    for change in changes:
        low, high = (change.before * (1 + bound) for bound in change.interval)
        levels.append(
            SeriesPoint(
                metric=change.metric,
                unit=change.unit,
                better=change.better,
                value=change.after,
                interval=(low, high),
            )
        )
    return levels


def _stored_levels(newest_first: Sequence[Pass], commit: str) -> list[SeriesPoint]:
    return next((each.levels for each in newest_first if each.measured == commit), [])


def _first_levels(lab: JournalLab, commit: str) -> list[SeriesPoint]:
    """Return the usual speeds of a commit that has been compared with no other."""
    records = lab.records()
    for _ in range(len(records.launches_of(commit)), _FIRST_LAUNCHES):
        lab.launch([commit], "compare")
    readings: dict[str, list[float]] = {}
    for costs in records.launches_of(commit):
        for metric, cost in costs.items():
            readings.setdefault(metric, []).append(cost)
    unchanged = {metric: Shift(median(costs), 0, 0, 0) for metric, costs in readings.items()}
    return _levels(lab.seen.changes(unchanged))
