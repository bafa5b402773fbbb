"""What is special about a metric that the program counts, and about one that has a leeway."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FLOAT_ERROR = 1e-9  # A step of exactly the leeway is within it.


class Leeway(NamedTuple):
    """How far a build that does equally well may read from this one. Both are in the metric's own unit."""

    amount: float
    reading: float


def leeway_as_cost(first: Leeway, second: Leeway) -> float:
    """Return the change in cost at which two builds would be the larger of their leeways apart."""
    amount = max(first.amount, second.amount)
    if not amount:
        return 0
    return math.log1p(amount / min(first.reading, second.reading)) + _FLOAT_ERROR


def beyond_counts(changes: NDArray[np.float64], is_count: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the part of each change that no counter explains. The first axis is the metric.

    A program that does 200 times the work may well take 200 times as long. Nothing is left of a counter.
    """
    counted = changes[is_count]
    largest_fall = np.fmin.reduce(counted, axis=0, initial=0)
    largest_rise = np.fmax.reduce(counted, axis=0, initial=0)
    return np.asarray(changes - np.clip(changes, largest_fall, largest_rise))
