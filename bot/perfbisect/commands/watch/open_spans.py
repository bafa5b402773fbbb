"""Judges a pass's new commits and those that earlier passes left open, and keeps account of the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from perfbisect.commands.safeguards import listed
from perfbisect.commands.verdict import end_failed
from perfbisect.commands.watch.bench import RunBench
from perfbisect.result import OpenKind, OpenSpan
from perfbisect.series import Pass
from perfbisect.stats.protocol import EndFailed, Goal
from perfbisect.stats.survey import Line, Survey
from perfbisect.stats.watch import Judged, judge


@dataclass
class Covered:
    """What a pass has found out."""

    line: Line  # the new commits from the first that works to the last that does
    reached: str  # where the next pass starts
    anchor: str
    judged: list[tuple[Line, Judged]] = field(default_factory=list)  # the newest commits come last
    open_spans: list[OpenSpan] = field(default_factory=list)


class Coverage:
    """Every commit from the pass's start to its tip ends up judged in every row, or in an open span."""

    def __init__(self, bench: RunBench, record: Pass, goal: Goal) -> None:
        self._bench = bench
        self._record = record
        self._goal = goal
        self._label = bench.run.commits.label
        self._new = self._between(record.start, record.tip)
        self._again = [(span, self._line_of(span)) for span in record.open_spans]
        commits = [*self._new, *(commit for _, line in self._again for commit in line)]
        self.measurer = bench.measurer("ends", commits)
        self._survey = Survey(self.measurer, goal)
        self._open: list[OpenSpan] = []

    def cover(self, anchor: str) -> Covered:
        line = self._working_part(self._new)
        if not line:
            tip, run = self._record.tip, self._bench.run
            folder = run.folder / self._bench.runner.progress.name
            raise self._survey.refusals.get(tip) or end_failed(self.measurer.seen, tip, "The tip", folder)
        covered = Covered(line, line[-1], anchor if line[0] == self._record.start else line[0])
        older = [piece for span, own in self._again for piece in self._reopen(span, own, line[-1])]
        newer = self._survey.pieces(line)
        goal = replace(self._goal, false_blame=self._goal.false_blame / max(len(older) + len(newer), 1))
        for piece in older:
            self._judge(covered, piece[:1], piece, goal, with_anchor=False)
        for piece in newer:
            known = len(self._open)
            past = self._between(covered.anchor, piece[0])
            judged = self._judge(covered, past, piece, goal, with_anchor=piece is newer[-1])
            if judged and not judged.searches and len(self._open) > known and piece is newer[-1]:
                covered.reached = piece[0]  # The next pass takes these commits together with its own.
                covered.anchor = past[0]
            elif not judged or any(span.kind == "huge_gap" for span in self._open[known:]):
                covered.anchor = piece[-1]
            else:
                covered.anchor = judged.anchor
        covered.open_spans = _without_repeats(self._open)
        return covered

    def _between(self, first: str, last: str) -> list[str]:
        return [first] if first == last else self._bench.run.commits.between(first, last).line

    def _line_of(self, span: OpenSpan) -> Line:
        """It is empty if the clone does not have that history."""
        repository = self._bench.run.commits.repository
        is_known = repository.find_commit(span.good) and repository.find_commit(span.bad)
        first = repository.merge_base(span.good, span.bad) if is_known else None
        return self._between(first, span.bad) if first else []

    def _reopen(self, span: OpenSpan, line: Line, newest: str) -> list[Line]:
        """Return the pieces of an earlier span that can be judged now. The rest of it stays open."""
        if line and not span.lost_rows:
            if working := self._working_part(line):
                return self._survey.pieces(working)
        elif line and self._survey.costs(newest).keys() & span.lost_rows and self._survey.costs(span.good):
            return [self._bridge(span, newest)]
        self._open.append(span)
        return []

    def _bridge(self, span: OpenSpan, newest: str) -> Line:
        """Rows that are back are judged over all the commits that lacked them."""
        if missing := [row for row in span.lost_rows if row not in self._survey.costs(newest)]:
            self._open.append(self._lost(span.good, span.bad, missing))
        return self._between(span.good, newest)

    def _working_part(self, line: Line) -> Line:
        working = self._survey.working_part(line)
        if working and working[0] != line[0]:
            self._leave(line[0], working[0], "broken", self._fault(line[0]))
        if working and working[-1] != line[-1]:
            first_broken = line[line.index(working[-1]) + 1]
            self._leave(working[-1], line[-1], "broken", self._fault(first_broken))
        return working

    def _judge(
        self, covered: Covered, past: Line, piece: Line, goal: Goal, *, with_anchor: bool
    ) -> Judged | None:
        """Return None if its ends could not be compared at all."""
        before, after = piece[0], piece[-1]
        lost = self._survey.lost_rows(before, after)
        if lost:
            self._open.append(self._lost(before, after, lost))
        if len(lost) == len(self._survey.costs(before)):
            return None
        try:
            judged = judge(self._bench, past, piece, goal, with_anchor=with_anchor)
        except EndFailed as failure:
            self._leave(
                before, after, "broken", f"{self._label(failure.node)} ran at first, and then failed."
            )
            return None
        covered.judged.append((piece, judged))
        for part in judged.open_parts:
            doubts = self._bench.doubts(part.search)
            for doubt in doubts:
                if doubt.kind != "lost_rows" or not set(doubt.metrics) <= set(lost):
                    self._leave(part.before, part.after, doubt.kind, doubt.summary)
            if part.is_noisy:
                self._leave(part.before, part.after, "noise", part.search.outcome.stopped)
        return judged

    def _leave(self, good: str, bad: str, kind: OpenKind, summary: str) -> None:
        self._open.append(OpenSpan(good=good, bad=bad, kind=kind, summary=summary))

    def _lost(self, good: str, bad: str, rows: Sequence[str]) -> OpenSpan:
        summary = f"{self._label(bad)} gives no reading of {listed(rows)}, which {self._label(good)} gave."
        return OpenSpan(good=good, bad=bad, kind="lost_rows", summary=summary, lost_rows=list(rows))

    def _fault(self, commit: str) -> str:
        if failure := self.measurer.seen.failures.get(commit):
            return f"{self._label(commit)} {failure.reason.rstrip('.')}."
        return str(self._survey.refusals.get(commit) or f"{self._label(commit)} gives no metric.")


def _without_repeats(spans: Sequence[OpenSpan]) -> list[OpenSpan]:
    """A row is lost once, however many of the lines that were judged lead across that commit."""
    kept: list[OpenSpan] = []
    for span in spans:
        told = {row for each in kept if each.good == span.good for row in each.lost_rows}
        is_told = span.lost_rows and told.issuperset(span.lost_rows)
        if not is_told and span not in kept:
            kept.append(span)
    return kept
