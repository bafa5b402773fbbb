"""One pass over a branch's new commits, on one target and workload. No stored speed is ever compared."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from perfbisect.errors import OutOfBudget
from perfbisect.stats.check import TOO_CLOSE, check
from perfbisect.stats.compare import MIN_ROUNDS, compare
from perfbisect.stats.confirm import confirm_change
from perfbisect.stats.protocol import Direction, Doubt, EndFailed, Goal, Measurer, Node, Outcome, Shift, Step
from perfbisect.stats.safeguards import CLOSELY
from perfbisect.stats.search import NOISE_ADVICE
from perfbisect.stats.slow_launches import LEAST_ROUNDS
from perfbisect.stats.survey import Line

# For all targets and workloads together, so that a year of nightly passes expects under one false issue.
FALSE_BLAME_A_PASS = 1 / 400
# How `false_blame` is divided: the new commits, those around a speed-up, and the anchor's test and search.
_NEW, _AROUND, _ANCHOR = 0.6, 0.2, 0.1
# In multiples of min_effect. Over one, as two builds differ a little by their code's layout alone.
SLIDE_SUSPECTED, SLIDE_CONFIRMED = 2.5, 1.5
_ANCHOR_ROUNDS = 12
_BUILD_IN_VAIN = 0.05  # the most chance of bisecting between ends that differ by min_effect or less

_SIGNS: dict[Direction, int] = {"slower": 1, "faster": -1}


class Bench(Protocol):
    def measurer(self, topic: str, ends: Line = ()) -> Measurer:
        """`ends` have to work: a failure of theirs is tried again when the pass resumes."""

    def search(self, line: Line, goal: Goal) -> Outcome: ...


@dataclass(frozen=True)
class Search:
    line: Line
    goal: Goal
    outcome: Outcome
    topic: str = ""  # of the measurer that checked the line's ends
    doubts: Sequence[Doubt] = ()  # that this check raised


@dataclass(frozen=True)
class OpenPart:
    """Commits that a search could neither blame nor clear, because of noise or else of its doubts."""

    before: Node
    after: Node
    search: Search
    is_noisy: bool


@dataclass
class Judged:
    anchor: Node
    reference: Node  # `shifts` lead from here to the newest commit
    shifts: Mapping[str, Shift]
    open_parts: list[OpenPart] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)  # that confirmed a step, or a slide


def judge(bench: Bench, older: Line, new: Line, goal: Goal, *, with_anchor: bool = True) -> Judged:
    """`older` leads from the anchor to `new[0]`. Raises `OutOfBudget` unless it can finish."""
    first = _search(bench, new, goal, "slower", _NEW)
    found = Judged(older[0], new[0], first.outcome.ends, _open_parts(first))
    if _is_huge(first.doubts):
        return found
    searches = [first]
    for part in _between_steps(first):
        shifts = first.outcome.ends if part == new else _look(bench, part[0], part[-1], goal, MIN_ROUNDS)
        if any(
            shift.change < -goal.min_effect and shift.high < 0 for shift in _sought(shifts, goal).values()
        ):
            searches.append(faster := _search(bench, part, goal, "faster", _NEW))
            # A speed-up may hide a slowdown from the ends.
            for rest in _between_steps(faster) if faster.outcome.steps else ():
                share = _AROUND * (len(rest) - 1) / (len(new) - 1)
                searches.append(_search(bench, rest, goal, "slower", share))
                found.open_parts += _open_parts(searches[-1])
    found.searches = [each for each in searches if each.outcome.steps]
    if found.searches:
        found.anchor = new[-1]
    elif found.shifts and with_anchor:  # Without shifts, the two are one program.
        _against_anchor(bench, [*older, *new[1:]], goal, found)
    return found


def _open_parts(search: Search) -> list[OpenPart]:
    outcome = search.outcome
    parts = []
    doubts = search.doubts or outcome.doubts
    if doubts:
        lines = [search.line] if _is_huge(search.doubts) else _between_steps(search)
        parts += [OpenPart(line[0], line[-1], search, is_noisy=False) for line in lines]
    # Any other doubt is the cause of the noise too. Lost rows say nothing about the rest.
    if outcome.stopped and all(doubt.kind == "lost_rows" for doubt in doubts):
        spans = outcome.remaining or [(search.line[0], search.line[-1])]
        parts += [OpenPart(before, after, search, is_noisy=True) for before, after in spans]
    return parts


def _is_huge(doubts: Sequence[Doubt]) -> bool:
    return any(doubt.kind == "huge_gap" for doubt in doubts)


def _landing(step: Step, line: Line) -> tuple[int, int]:
    """The positions before and after it on the line, where a merge stands for the commits it brought."""
    if step.merges:
        return line.index(step.merges[0]) - 1, line.index(step.merges[0])
    return line.index(step.before), line.index(step.nodes[-1])


def _against_anchor(bench: Bench, line: Line, goal: Goal, found: Judged) -> None:
    """Nothing has been confirmed since the anchor, so any gap to it is news."""
    anchor, tip = line[0], line[-1]
    if anchor != found.reference:
        if not (shifts := _look(bench, anchor, tip, goal, _ANCHOR_ROUNDS)):
            found.anchor = found.reference  # it no longer builds or runs
            return
        found.reference, found.shifts = anchor, shifts
    gaps = {name: x.change for name, x in _sought(found.shifts, goal).items() if not x.low < 0 < x.high}
    for way, sign in _SIGNS.items():
        metric = max(gaps, key=lambda name: sign * gaps[name], default=None)
        if not metric or sign * gaps[metric] < SLIDE_SUSPECTED * goal.min_effect:
            continue
        terms = _terms(replace(goal, min_effect=SLIDE_CONFIRMED * goal.min_effect), way, _ANCHOR)
        if confirm_change(bench.measurer(f"slide {way}"), anchor, tip, metric, terms):
            terms = _terms(goal, way, _ANCHOR)
            if (outcome := _finished(bench.search(line, terms))).verdict != "not_reproduced":
                found.anchor = tip
                found.open_parts = [part for part in found.open_parts if not part.is_noisy]
                found.searches += [Search(line, terms, outcome)] * bool(way == "slower" or outcome.steps)


def _terms(goal: Goal, way: Direction, share: float) -> Goal:
    return replace(goal, find=way, false_blame=goal.false_blame * share, allow_huge_gap=True)


def _search(bench: Bench, line: Line, goal: Goal, way: Direction, share: float) -> Search:
    """The ends come first, as one change that names nobody, so that noise costs no build."""
    ends = line[0], line[-1]
    terms = _terms(goal, way, share)
    topic = " ".join([way, *ends])
    whole = replace(terms, false_blame=_BUILD_IN_VAIN, allow_huge_gap=goal.allow_huge_gap)
    least_rounds = LEAST_ROUNDS if way == "slower" else 0  # Only a slowdown can hide in rare launches.
    measurer = bench.measurer(topic, ends)
    checked = _finished(check(measurer, *ends, whole, CLOSELY * goal.min_effect, least_rounds))
    if _is_huge(checked.doubts):
        outcome = replace(checked, verdict="inconclusive", steps=())
    elif checked.steps:
        outcome = _finished(bench.search(line, terms))
    else:
        outcome = checked
    return Search(line, terms, outcome, topic, checked.doubts)


def _finished(outcome: Outcome) -> Outcome:
    if outcome.stopped not in ("", NOISE_ADVICE, TOO_CLOSE) and not outcome.obstacle:
        raise OutOfBudget(outcome.stopped.partition(". ")[0])
    return outcome


def _look(bench: Bench, before: Node, after: Node, goal: Goal, rounds: int) -> Mapping[str, Shift]:
    with suppress(EndFailed):
        measurer = bench.measurer(f"look {before} {after}")
        return compare(measurer, before, after, min_effect=goal.min_effect, max_rounds=rounds)
    return {}


def _sought(shifts: Mapping[str, Shift], goal: Goal) -> dict[str, Shift]:
    return {metric: shift for metric, shift in shifts.items() if goal.metric in (None, metric)}


def _between_steps(done: Search) -> list[Line]:
    line, spans = done.line, sorted({_landing(step, done.line) for step in done.outcome.steps})
    starts, ends = [0, *(after for _, after in spans)], [*(before for before, _ in spans), len(line) - 1]
    return [line[start : end + 1] for start, end in zip(starts, ends, strict=True) if start < end]
