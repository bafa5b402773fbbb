"""Whether fresh launches of two builds show the gap that their stored launches showed.

Only gaps are compared, so a machine that has become faster or slower as a whole agrees with itself.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from perfbisect.stats.estimate import Estimate, Mask, Vector, trimmed_mean
from perfbisect.stats.trend import NOISE_ERRORS, ROUNDS_MOVED_ENDS

# A gap has not moved unless it has by this part of min_effect, and by this part of its own size.
OF_MIN_EFFECT, OF_THE_GAP = 0.5, 0.1
FALSE_ALARM = 0.003  # at one look, over all metrics. It costs launches, and a missed change a wrong answer
MOST_ROUNDS = 10  # a difference that is still in doubt after these is taken for noise
ROUNDS_TO_SHOW_NOISE = 3  # fewer stored rounds excuse no difference


class Agreement(NamedTuple):
    """Each has an entry for each metric. Where neither holds, more fresh rounds would help."""

    agrees: Mask
    differs: Mask


def agreement(stored: Vector, fresh: Vector, min_effect: float) -> Agreement:
    """Both arrays hold gaps in cost, with a row for each round and a column for each metric."""
    then = trimmed_mean(stored)
    now = trimmed_mean(fresh)
    moved = np.abs(now.change - then.change)
    slack = np.maximum(OF_MIN_EFFECT * min_effect, OF_THE_GAP * np.abs(then.change))
    weight = 1 / np.maximum(then.count, 1) + 1 / np.maximum(now.count, 1)

    known_noise = np.where(then.count >= ROUNDS_TO_SHOW_NOISE, then.variance, 0)
    usual = NOISE_ERRORS * np.sqrt(known_noise * weight)
    # The machine may be noisier now than it was, or calmer, so the larger noise counts.
    difference = Estimate(
        moved, np.maximum(then.variance, now.variance), 1 / weight, then.freedom + now.freedom
    )
    beyond_chance = difference.low(NormalDist().inv_cdf(1 - FALSE_ALARM / stored.shape[1])) > 0

    # A metric that one of them lacks is NaN, which agrees.
    agrees = ~(moved > np.maximum(slack, usual))
    return Agreement(agrees, beyond_chance & ~agrees & (now.count >= ROUNDS_MOVED_ENDS))
