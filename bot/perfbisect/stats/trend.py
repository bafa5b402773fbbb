"""What a span's own rounds say of each metric: it rises, falls, is flat, or needs more rounds."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from perfbisect.stats.estimate import Estimate, Mask, Vector

# The chance, at one look and over all metrics, of spending builds on a change that is not there.
FALSE_START = 0.0004
# Rounds for a span that shows nothing, for one with a hint, and for a trial. `Measurer.persist` multiplies all.
PATIENCE = 120
PATIENCE_WITH_HINT = 240
PATIENCE_ON_TRIAL = 500
# Until there is a finding, a change somewhat under min_effect is followed, as the truth may be over it.
NEARLY = 0.75


@dataclass(frozen=True)
class Trend:
    found: Estimate
    rounds: int
    rising: Mask
    falling: Mask
    hinted: Mask  # short of either, but more than noise usually gives
    flat: Mask


def z_to_start(metrics: int) -> float:
    return NormalDist().inv_cdf(1 - FALSE_START / max(metrics, 1))


def read(found: Estimate, rounds: int, min_effect: float, worth: Vector, z: float, *, whole: bool) -> Trend:
    """Flat means under `min_effect`, or else lost in the noise and under what is `worth` more launches.

    Between the ends of the `whole` line only a rise matters. Inside it a fall may be the end of a dip.
    """
    size = found.change if whole else np.abs(found.change)
    flat = size + found.margin(2.4) < min_effect
    flat |= (size + found.margin(2.7) < worth) & (size < np.maximum(1.5 * found.error, NEARLY * min_effect))
    flat &= found.count >= (6 if whole else 2)
    large = ~flat & (size >= np.where(worth > 0, 1, NEARLY) * min_effect)
    moved = large & (size > found.margin(z)) & (found.count >= (4 if whole else 3))
    hinted = large & (size > found.margin(z - 1.4))
    return Trend(found, rounds, moved & (found.change > 0), moved & (found.change < 0), hinted, flat)
