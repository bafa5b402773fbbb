"""Judges a pass's new commits and those that earlier passes left open, and keeps account of the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from perfbisect.commands.caveats import describe_doubts, listed
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import LineSearch, end_failed
from perfbisect.events import Task
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.runner import Runner
from perfbisect.result import Doubt, OpenKind, OpenSpan, TargetResult
from perfbisect.search.nightly import Examination, Judgement, LineLab, judge
from perfbisect.search.outcome import EndFailed, Goal, Outcome
from perfbisect.search.survey import Survey
from perfbisect.series import Pass


class PassLabs:
    """The `Labs` of one pass, on real builds. It also puts what they showed in the terms of result.json."""

    def __init__(self, run: Run, runner: Runner) -> None:
        self.run = run
        self.runner = runner
        self._labs: dict[str, JournalLab] = {}
        self._searches: dict[tuple[str, str, Goal], LineSearch] = {}

    def for_topic(self, topic: str, ends: Sequence[str] = ()) -> JournalLab:
        self.runner.progress.begin(Task.COMPARE)
        self._labs[topic] = self.run.lab(self.runner, self.run.commits, topic, ends)
        return self._labs[topic]

    def for_line(self, line: Sequence[str], goal: Goal) -> LineLab:
        self.runner.progress.begin(Task.SEARCH)
        name = f"{goal.find}-{line[0][:9]}-{line[-1][:9]}"
        commits = self.run.commits.along(list(line))
        line_search = LineSearch(self.run, self.runner, commits, goal, [name, goal.false_blame], name)
        self._searches[line[0], line[-1], goal] = line_search

        def on_finding(so_far: Outcome) -> None:
            line_search.announce(so_far)

        return LineLab(line_search.lab, line_search.lab.history, on_finding)

    def result(self, bisected: Examination, scale: Mapping[str, float] | None = None) -> TargetResult:
        """Return the result of a line's search. `scale` has the speeds that its first commit is to read."""
        line_search = self._searches[bisected.line[0], bisected.line[-1], bisected.goal]
        return line_search.result(bisected.outcome, scale)

    def doubts(self, examination: Examination) -> list[Doubt]:
        """Say in words what the check of a line's ends, or else its search, holds against them."""
        if examination.check_doubts:
            ends = (examination.line[0], examination.line[-1])
            names = [self.run.commits.label(end) for end in ends]
            seen = self._labs[examination.check_topic].seen
            return describe_doubts(seen, ends, names, examination.check_doubts)
        if examination.outcome.doubts:
            return self.result(examination).doubts
        return []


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
