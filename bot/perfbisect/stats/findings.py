"""What a chase has shown so far: lasting steps, dips, and the spans left open."""

import numpy as np

from perfbisect.stats.chase import Chase, Span
from perfbisect.stats.dips import Jump, undone
from perfbisect.stats.estimate import Mask
from perfbisect.stats.protocol import Dip, Node, Step


def ends_differ(chase: Chase) -> Mask:
    ends = chase.estimate(chase.whole)
    return chase.followed & (ends.low(2.5) > 0) & (ends.change >= chase.record.goal.min_effect)


def steps_and_dips(chase: Chase) -> tuple[list[Step], list[Dip]]:
    """Oldest first."""
    record, line = chase.record, chase.line
    # A fall that is not yet pinned to a commit undoes a rise all the same.
    seen = [
        *chase.falls.items(),
        *((at, mask & chase.reading(at).falling) for at, mask in chase.open.items()),
    ]
    all_rises, all_falls = _jumps(chase, list(chase.rises.items())), _jumps(chase, seen)
    gaps, differ = chase.estimate(chase.whole).change, ends_differ(chase)
    unsettled = chase.unsettled()
    shifts = {span: record.shifts(*chase.nodes(span)) for span in chase.rises}
    steps: list[tuple[int, Step]] = []
    dips = []
    for column, rises in sorted(all_rises.items()):
        metric = record.metrics[column]
        fixed = undone(rises, all_falls.get(column, []), record.goal.min_effect)
        searched = not any(chase.open[span][column] for span in unsettled)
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
            dips.append(Dip(metric, line[rise.high], line[fall.high], record.sign * rise.size))
    return [step for _, step in sorted(steps, key=lambda placed: placed[0])], dips


def _jumps(chase: Chase, spans: list[tuple[Span, Mask]]) -> dict[int, list[Jump]]:
    jumps: dict[int, list[Jump]] = {}
    for span, mask in spans:
        found = chase.estimate(span)
        sizes, errors = np.abs(found.change).tolist(), found.error.tolist()
        for column in np.flatnonzero(mask).tolist():
            jumps.setdefault(column, []).append(Jump(*span, sizes[column], errors[column]))
    return jumps


def remaining(chase: Chase) -> list[tuple[Node, Node]]:
    """The spans in which a change was seen but not settled, or failing those, all that are unsettled."""
    focus = chase.focus
    spans = chase.unsettled()
    rising = [span for span in spans if (chase.open[span] & chase.reading(span).rising).any()]
    if focus:
        rising = [focus, *(span for span in rising if not span[0] <= focus[0] < focus[1] <= span[1])]
    return [chase.nodes(span) for span in sorted(rising or spans or [*chase.open] or [chase.whole])]
