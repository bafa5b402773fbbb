"""What a search has shown so far: lasting steps, dips, and the spans left open."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from perfbisect.stats.estimate import Z_SURE, Mask
from perfbisect.stats.protocol import Node, Step, UndoneStep
from perfbisect.stats.step_search import Bounds, StepSearch

MATCH_ERRORS = 2  # a fall this many standard errors from a rise's size may be that rise undone
MATCH_RATIO = 2  # so may one that is further, unless a later rise fits it this many times better
LEFTOVER_ERRORS = 3  # wider than a match, so that noise leaves no remainder to be reported as a step


@dataclass(frozen=True, order=True)
class Jump:
    """A change in one metric between two positions of the line."""

    low: int
    high: int
    size: float  # positive, for a rise and for a fall
    error: float


def ends_differ(state: StepSearch) -> Mask:
    ends = state.estimate(state.whole)
    return state.followed & (ends.low(Z_SURE) > 0) & (ends.change >= state.min_effect)


def steps_and_dips(state: StepSearch) -> tuple[list[Step], list[UndoneStep]]:
    """Oldest first."""
    samples, line = state.samples, state.line
    # A fall that is not yet pinned to a commit undoes a rise all the same.
    falling = [(span, mask & state.trend(span).falling) for span, mask in state.open.items()]
    all_rises, all_falls = _jumps(state, state.rises.items()), _jumps(state, [*state.falls.items(), *falling])
    gaps, differ = state.estimate(state.whole).change, ends_differ(state)
    unsettled = state.unsettled()
    shifts = {span: samples.shifts(*state.nodes(span)) for span in state.rises}
    steps: list[tuple[int, Step]] = []
    dips = []
    for column, rises in sorted(all_rises.items()):
        metric = samples.metrics[column]
        fixed = _undone(rises, all_falls.get(column, []), state.min_effect)
        searched = not any(state.open[span][column] for span in unsettled)
        if len(fixed) == len(rises) and searched and differ[column]:
            # Nothing else explains the gap, so one of them was only partly undone.
            del fixed[max((rise.size - fall.size, rise) for rise, fall in fixed.items())[1]]
        lasting = [rise for rise in rises if rise not in fixed]
        gap = max(float(gaps[column]), sum(rise.size for rise in lasting))
        for rise in lasting:
            nodes = tuple(line[rise.low + 1 : rise.high + 1])
            step = Step(metric, line[rise.low], nodes, shifts[rise.low, rise.high], rise.size / gap)
            steps.append((rise.high, step))
        for rise, fall in fixed.items():
            dips.append(UndoneStep(metric, line[rise.high], line[fall.high], samples.sign * rise.size))
    return [step for _, step in sorted(steps, key=lambda placed: placed[0])], dips


def _jumps(state: StepSearch, spans: Iterable[tuple[Bounds, Mask]]) -> dict[int, list[Jump]]:
    jumps: dict[int, list[Jump]] = {}
    for span, mask in spans:
        found = state.estimate(span)
        sizes, errors = np.abs(found.change).tolist(), found.error.tolist()
        for column in np.flatnonzero(mask).tolist():
            jumps.setdefault(column, []).append(Jump(*span, sizes[column], errors[column]))
    return jumps


def _undone(rises: Sequence[Jump], falls: Sequence[Jump], min_effect: float) -> dict[Jump, Jump]:
    """Each rise that did not last, with the fall that finished it."""
    standing = {rise: rise.size for rise in rises}
    finished = {}
    for fall in sorted(falls, key=lambda jump: jump.low):
        left = fall.size
        while earlier := [rise for rise in standing if rise.high <= fall.low]:
            # The nearest in size, not in time, as a lasting step may lie inside a dip.
            misfit, rise = min((abs(standing[rise] - left), rise) for rise in earlier)
            error = math.hypot(rise.error, fall.error)
            later = (abs(other.size - left) for other in rises if other.low >= fall.high)
            if misfit > max(min_effect, MATCH_ERRORS * error, MATCH_RATIO * min(later, default=math.inf)):
                break  # a gain that was lost again, which undoes nothing
            slack = max(min_effect, LEFTOVER_ERRORS * error)
            standing[rise], left = standing[rise] - left, left - standing[rise]
            if standing[rise] <= slack:
                del standing[rise]
                finished[rise] = fall
            if left <= slack:
                break
    return finished


def remaining(state: StepSearch) -> list[tuple[Node, Node]]:
    """The spans in which a change was seen but not settled, or failing those, all that are unsettled."""
    spans = state.unsettled()
    rising = [span for span in spans if (state.open[span] & state.trend(span).rising).any()]
    if focus := state.focus:
        rising = [focus, *(span for span in rising if not span[0] <= focus[0] < focus[1] <= span[1])]
    return [state.nodes(span) for span in sorted(rising or spans or [*state.open] or [state.whole])]
