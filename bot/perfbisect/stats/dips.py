"""Which rises of a metric were undone by its later falls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Jump:
    """A change between two positions of the line."""

    low: int
    high: int
    size: float  # positive, for a rise and for a fall
    error: float


def undone(rises: Sequence[Jump], falls: Sequence[Jump], min_effect: float) -> dict[Jump, Jump]:
    """Each rise that did not last, with the fall that finished it.

    A fall is set against the earlier rise nearest in size, not in time: a lasting step may lie inside a dip.
    """
    standing = {rise: rise.size for rise in rises}
    finished = {}
    for fall in sorted(falls, key=lambda jump: jump.low):
        left = fall.size
        while earlier := [rise for rise in standing if rise.high <= fall.low]:
            misfit, rise = min((abs(standing[rise] - left), rise) for rise in earlier)
            error = math.hypot(rise.error, fall.error)
            later = (abs(other.size - left) for other in rises if other.low >= fall.high)
            if misfit > max(min_effect, 2 * error, 2 * min(later, default=math.inf)):
                break  # a gain that was lost again, which undoes nothing
            slack = max(min_effect, 3 * error)
            standing[rise], left = standing[rise] - left, left - standing[rise]
            if standing[rise] <= slack:
                del standing[rise]
                finished[rise] = fall
            if left <= slack:
                break
    return finished
