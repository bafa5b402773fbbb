"""What a search has shown so far: lasting steps, dips, and the spans left open."""

import numpy as np

from perfbisect.stats.dips import Jump, undone
from perfbisect.stats.estimate import Mask
from perfbisect.stats.protocol import Node, Step, UndoneStep
from perfbisect.stats.step_search import Bounds, StepSearch


def ends_differ(state: StepSearch) -> Mask:
    ends = state.estimate(state.whole)
    return state.followed & (ends.low(2.5) > 0) & (ends.change >= state.samples.goal.min_effect)


def steps_and_dips(state: StepSearch) -> tuple[list[Step], list[UndoneStep]]:
    """Oldest first."""
    samples, line = state.samples, state.line
    # A fall that is not yet pinned to a commit undoes a rise all the same.
    seen = [
        *state.falls.items(),
        *((at, mask & state.trend(at).falling) for at, mask in state.open.items()),
    ]
    all_rises, all_falls = _jumps(state, list(state.rises.items())), _jumps(state, seen)
    gaps, differ = state.estimate(state.whole).change, ends_differ(state)
    unsettled = state.unsettled()
    shifts = {span: samples.shifts(*state.nodes(span)) for span in state.rises}
    steps: list[tuple[int, Step]] = []
    dips = []
    for column, rises in sorted(all_rises.items()):
        metric = samples.metrics[column]
        fixed = undone(rises, all_falls.get(column, []), samples.goal.min_effect)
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


def _jumps(state: StepSearch, spans: list[tuple[Bounds, Mask]]) -> dict[int, list[Jump]]:
    jumps: dict[int, list[Jump]] = {}
    for span, mask in spans:
        found = state.estimate(span)
        sizes, errors = np.abs(found.change).tolist(), found.error.tolist()
        for column in np.flatnonzero(mask).tolist():
            jumps.setdefault(column, []).append(Jump(*span, sizes[column], errors[column]))
    return jumps


def remaining(state: StepSearch) -> list[tuple[Node, Node]]:
    """The spans in which a change was seen but not settled, or failing those, all that are unsettled."""
    focus = state.focus
    spans = state.unsettled()
    rising = [span for span in spans if (state.open[span] & state.trend(span).rising).any()]
    if focus:
        rising = [focus, *(span for span in rising if not span[0] <= focus[0] < focus[1] <= span[1])]
    return [state.nodes(span) for span in sorted(rising or spans or [*state.open] or [state.whole])]
