"""A change may slow only some launches, which a trimmed mean is made to ignore."""

import math
from dataclasses import dataclass

import numpy as np

from perfbisect.stats.estimate import Mask, Vector
from perfbisect.stats.protocol import Node
from perfbisect.stats.samples import Samples

LEAST_SLOWDOWN = math.log(1.1)
DEVIATIONS = 5  # from the build's own median: noise alone does not reach this
NORMAL_MAD = 0.6745  # the median deviation of normal noise, in standard deviations
LEAST_ROUNDS = 24  # one launch in seven is slow: this many show one 98 times in 100
MOST_ROUNDS = 60  # and this many tell it from the machine's own stalls
CHANCE = 0.05


@dataclass(frozen=True)
class SlowCounts:
    """Slow launches of the end that should be the faster, and of the other."""

    faster_end: int
    slower_end: int
    metric: int  # that is slow most often at the slower end
    slowdown: float  # its median there, as a cost
    added_time: float  # the part by which slow launches raise a mean time more at the slower end

    def chance(self) -> float:
        return sign_test(self.faster_end, self.slower_end)

    def beyond_chance(self) -> bool:
        return self.chance() < CHANCE


def sign_test(fewer: int, more: int) -> float:
    """The chance of a split at least so uneven, were each event as likely on one side as on the other."""
    total = fewer + more
    return float(sum(math.comb(total, count) for count in range(fewer + 1)) / 2**total)


def count_slow(
    faster_end: Vector, slower_end: Vector, rounding: Vector, least: float = LEAST_SLOWDOWN
) -> SlowCounts:
    """Each end has plain costs, with a row for each launch and a column for each metric."""
    excess = [costs - np.nanmedian(costs, axis=0) for costs in (faster_end, slower_end)]
    noise = np.nanmedian(np.abs(np.concatenate(excess)), axis=0) / NORMAL_MAD
    few, many = (each > np.maximum(least, DEVIATIONS * noise) + rounding for each in excess)
    metric = int(many.sum(axis=0).argmax())
    slowdown = float(np.median(excess[1][many[:, metric], metric])) if many.any() else 0.0
    lost = [np.expm1(each).sum(axis=0, where=slow) for each, slow in zip(excess, (few, many), strict=True)]
    added_time = float((lost[1] - lost[0]).max()) / len(slower_end)
    return SlowCounts(int(few.any(axis=1).sum()), int(many.any(axis=1).sum()), metric, slowdown, added_time)


def watch_ends(samples: Samples, good: Node, bad: Node, metrics: Mask) -> None:
    """Before the ends are called alike, launch them often enough for slow launches to show."""
    ends = (good, bad)[:: samples.sign]
    while samples.works(*ends) and len(rounds := samples.rounds(*ends)) < MOST_ROUNDS:
        if len(rounds) >= LEAST_ROUNDS:
            faster, slower = (samples.sign * samples.costs(end, rounds)[:, metrics] for end in ends)
            counts = count_slow(faster, slower, samples.rounding(*ends)[metrics])
            if counts.slower_end <= counts.faster_end or counts.beyond_chance():
                return
        samples.measure(ends, "reproduce")
