"""Judges a branch's new commits, on one target and workload. No stored speed is ever compared.

1. The ends of the new commits are checked, and a slowdown is bisected.
2. A speed-up is bisected too, and the commits around it are checked again, since it may hide a slowdown.
3. If nothing was confirmed, the newest commit is compared with the anchor, which finds a slow slide.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from perfbisect.errors import OutOfBudget
from perfbisect.search.check import check
from perfbisect.search.compare import LEAST_ROUNDS, compare, until_precise
from perfbisect.search.confirm import confirm_change
from perfbisect.search.outcome import Doubt, EndFailed, Goal, Outcome, Shift, Step, StopKind
from perfbisect.search.records import History, Lab, Variant
from perfbisect.search.safeguards import CLOSELY, ROUNDS_FOR_FAULTS
from perfbisect.search.search import search
from perfbisect.sought import Find

# This is for all targets and workloads together, so that a year of passes expects under one false issue.
FALSE_BLAME_A_PASS = 1 / 400
# These shares of `false_blame` go to the new commits, to those around a speed-up, and to each of the
# anchor's test and search.
_SHARE_OF_NEW = 0.6
_SHARE_AROUND_SPEEDUP = 0.2
_SHARE_OF_ANCHOR = 0.1
# These are multiples of min_effect. They are over one, as two builds differ a little by layout alone.
_SLIDE_SUSPECTED = 2.5
_SLIDE_CONFIRMED = 1.5
_ANCHOR_ROUNDS = 12
_BUILD_IN_VAIN = 0.05  # This is the most chance of bisecting between ends that differ by min_effect or less.
_DIRECTIONS: tuple[Find, ...] = ("slower", "faster")


class LineLab(NamedTuple):
    """What the search of one line needs."""

    lab: Lab
    history: History
    on_finding: Callable[[Outcome], None] = lambda _: None


class Labs(Protocol):
    """Hands out the labs of one pass. Each topic, and each search, has records of its own."""

    def for_topic(self, topic: str, ends: Sequence[Variant] = ()) -> Lab:
        """Return a lab in which `ends` have to work: their failures are tried again if the pass resumes."""

    def for_line(self, line: Sequence[Variant], goal: Goal) -> LineLab:
        """Return the lab in which to search this line for this goal."""


@dataclass(frozen=True)
class Examination:
    """A line whose ends were checked, and which was bisected if they differ."""

    line: Sequence[Variant]
    goal: Goal
    outcome: Outcome
    check_topic: str = ""  # The ends were checked in the lab of this topic.
    check_doubts: Sequence[Doubt] = ()

    @property
    def has_huge_gap(self) -> bool:
        return any(doubt.kind == "huge_gap" for doubt in self.check_doubts)


@dataclass(frozen=True)
class OpenPart:
    """Commits that could be neither blamed nor cleared, because of noise or else of doubts."""

    before: Variant
    after: Variant
    examination: Examination
    is_noisy: bool


@dataclass
class Judgement:
    anchor: Variant  # The next pass looks for a slide from here.
    reference: Variant  # `shifts` lead from here to the newest commit.
    shifts: Mapping[str, Shift]  # There are none if the two are one program.
    open_parts: list[OpenPart] = field(default_factory=list)
    confirmed: list[Examination] = field(default_factory=list)  # Each has a step, or is a slide.


def judge(
    labs: Labs, older: Sequence[Variant], new: Sequence[Variant], goal: Goal, *, with_anchor: bool = True
) -> Judgement:
    """Judge the line `new`. `older` leads from the anchor to `new[0]`.

    Raises `OutOfBudget` unless it can finish, and `EndFailed` if an end of a line stops running.
    """
    first = _examine(labs, new, goal, "slower", _SHARE_OF_NEW)
    judgement = Judgement(older[0], new[0], first.outcome.ends, _open_parts(first))
    if first.has_huge_gap:
        return judgement

    examinations = [first]
    for part in _between_steps(first):
        if first.outcome.steps:
            shifts = _look(labs, part[0], part[-1], goal, LEAST_ROUNDS)
        else:
            shifts = first.outcome.ends
        if not _seems_faster(shifts, goal):
            continue
        faster = _examine(labs, part, goal, "faster", _SHARE_OF_NEW)
        examinations.append(faster)
        if faster.outcome.steps:
            for rest in _between_steps(faster):
                share = _SHARE_AROUND_SPEEDUP * (len(rest) - 1) / (len(new) - 1)
                hidden = _examine(labs, rest, goal, "slower", share)
                examinations.append(hidden)
                judgement.open_parts += _open_parts(hidden)

    judgement.confirmed = [each for each in examinations if each.outcome.steps]
    if judgement.confirmed:
        judgement.anchor = new[-1]
    elif judgement.shifts and with_anchor:
        _look_for_slide(labs, [*older, *new[1:]], goal, judgement)
    return judgement


def _examine(labs: Labs, line: Sequence[Variant], goal: Goal, find: Find, share: float) -> Examination:
    """Check the ends first, as one change that names nobody, so that noise costs no build."""
    ends = (line[0], line[-1])
    search_goal = _share_of(goal, find, share)
    check_goal = replace(search_goal, false_blame=_BUILD_IN_VAIN, allow_huge_gap=goal.allow_huge_gap)
    least_rounds = ROUNDS_FOR_FAULTS if find == "slower" else 0  # Only a slowdown can hide in rare launches.
    topic = " ".join([find, *ends])
    checked = check(labs.for_topic(topic, ends), *ends, check_goal, CLOSELY * goal.min_effect, least_rounds)
    _require_finished(checked)

    examination = Examination(line, search_goal, checked, topic, checked.doubts)
    if examination.has_huge_gap:
        return replace(examination, outcome=replace(checked, verdict="inconclusive", steps=()))
    if checked.steps:
        return replace(examination, outcome=_bisect(labs, line, search_goal))
    return examination


def _bisect(labs: Labs, line: Sequence[Variant], goal: Goal) -> Outcome:
    lab, history, on_finding = labs.for_line(line, goal)
    outcome = search(lab, history, line, goal, on_finding)
    _require_finished(outcome)
    return outcome


def _require_finished(outcome: Outcome) -> None:
    """Raise `OutOfBudget` if it was cut short, so that the next pass goes on from its launches."""
    if not outcome.stop:
        return
    if outcome.stop.spent:
        raise outcome.stop.spent
    if outcome.stop.kind is StopKind.END_FAILED:
        raise OutOfBudget(f"{outcome.stop.variant} stopped running, so there may be more steps")


def _look_for_slide(labs: Labs, line: Sequence[Variant], goal: Goal, judgement: Judgement) -> None:
    """Add any gap between the anchor and the newest commit. It is news, as nothing was confirmed since."""
    anchor = line[0]
    tip = line[-1]
    if anchor != judgement.reference:
        shifts = _look(labs, anchor, tip, goal, _ANCHOR_ROUNDS)
        if not shifts:
            judgement.anchor = judgement.reference  # The old anchor no longer builds or runs.
            return
        judgement.reference = anchor
        judgement.shifts = shifts

    for find in _DIRECTIONS:
        search_goal = _share_of(goal, find, _SHARE_OF_ANCHOR)
        metric = _suspected_slide(judgement.shifts, search_goal)
        if not metric:
            continue
        test_goal = replace(search_goal, min_effect=_SLIDE_CONFIRMED * goal.min_effect)
        if not confirm_change(labs.for_topic(f"slide {find}"), anchor, tip, metric, test_goal):
            continue
        outcome = _bisect(labs, line, search_goal)
        if outcome.verdict == "not_reproduced":
            continue
        judgement.anchor = tip
        judgement.open_parts = [part for part in judgement.open_parts if not part.is_noisy]
        if find == "slower" or outcome.steps:
            judgement.confirmed.append(Examination(line, search_goal, outcome))


def _suspected_slide(shifts: Mapping[str, Shift], goal: Goal) -> str | None:
    """Return the metric that has clearly moved most in the direction sought, if it has moved far enough."""
    gaps = {}
    for metric, shift in shifts.items():
        gap = goal.sign * shift.beyond_leeway
        if (
            goal.seeks(metric)
            and not shift.low < 0 < shift.high
            and gap >= _SLIDE_SUSPECTED * goal.min_effect
        ):
            gaps[metric] = gap
    return max(gaps, key=gaps.__getitem__, default=None)


def _seems_faster(shifts: Mapping[str, Shift], goal: Goal) -> bool:
    return any(
        goal.seeks(metric) and shift.beyond_leeway < -goal.min_effect and shift.high < 0
        for metric, shift in shifts.items()
    )


def _look(labs: Labs, before: Variant, after: Variant, goal: Goal, most_rounds: int) -> Mapping[str, Shift]:
    """Return the shift of each metric, or none if a side fails."""
    lab = labs.for_topic(f"look {before} {after}")
    try:
        return compare(
            lab, before, after, Goal(min_effect=goal.min_effect), until_precise(most_rounds)
        ).shifts
    except EndFailed:
        return {}


def _share_of(goal: Goal, find: Find, share: float) -> Goal:
    """Return the goal of one search of the pass. The check of its ends has already looked for a huge gap."""
    return replace(goal, find=find, false_blame=goal.false_blame * share, allow_huge_gap=True)


def _open_parts(examination: Examination) -> list[OpenPart]:
    outcome = examination.outcome
    line = examination.line
    doubts = examination.check_doubts or outcome.doubts
    parts = []
    if doubts:
        for part in _between_steps(examination):
            parts.append(OpenPart(part[0], part[-1], examination, is_noisy=False))
    # Any other doubt is the cause of the noise too. Lost rows say nothing about the rest.
    if outcome.stop and all(doubt.kind == "lost_rows" for doubt in doubts):
        for before, after in outcome.remaining or [(line[0], line[-1])]:
            parts.append(OpenPart(before, after, examination, is_noisy=True))
    return parts


def _between_steps(examination: Examination) -> list[Sequence[Variant]]:
    """Return the parts of its line that hold none of its steps."""
    line = examination.line
    parts = []
    start = 0
    for before, after in sorted({_positions(step, line) for step in examination.outcome.steps}):
        parts.append(line[start : before + 1])
        start = after
    parts.append(line[start:])
    return [part for part in parts if len(part) > 1]


def _positions(step: Step, line: Sequence[Variant]) -> tuple[int, int]:
    """Return the positions before and after a step, where a merge stands for the commits that it brought."""
    if step.merges:
        merge = line.index(step.merges[0])
        return merge - 1, merge
    return line.index(step.before), line.index(step.commits[-1])
