"""A quick look at two nodes, to tell whether they are worth a search. It names no commit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from perfbisect.stats.estimate import Z_LIKELY, Z_SURE
from perfbisect.stats.protocol import Goal, Measurer, Node, Shift
from perfbisect.stats.samples import Samples

WIDE_GAP = math.log(1.1)  # nobody reports less, so a look ends once the gap is surely under this
LEAST_ROUNDS = 2
ROUNDS_TO_SHOW = 3  # two may agree by luck


@dataclass(frozen=True)
class Look:
    shifts: Mapping[str, Shift]
    # For each metric whose change is beyond min_effect and the noise, the least that it surely is.
    gaps: Mapping[str, float]


def screen(
    measurer: Measurer, before: Node, after: Node, goal: Goal, sought: Callable[[str], bool], max_rounds: int
) -> Look:
    samples = Samples(measurer, goal)
    samples.open(before, after, "compare")
    wanted = np.array([sought(metric) for metric in samples.metrics], bool)
    for rounds in range(LEAST_ROUNDS, max_rounds + 1):
        samples.measure([before, after], "compare")
        samples.require(before, after)
        found = samples.estimate(before, after)
        low, is_large = found.low(Z_LIKELY), wanted & (found.change > goal.min_effect)
        is_shown = rounds >= ROUNDS_TO_SHOW and (is_large & (low > found.change / 2)).any()
        # A wide gap the other way is followed too, so that the report can say that it is there.
        is_open = (found.high(Z_LIKELY) > WIDE_GAP) | ((found.change < -WIDE_GAP) & (found.high(Z_SURE) > 0))
        if is_shown or not (is_large | (wanted & is_open)).any():
            break
    return Look(samples.shifts(before, after), samples.named(np.where(is_large & (low > 0), low, np.nan)))
