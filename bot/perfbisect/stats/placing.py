"""Whether a probe behaves like the node before it or the node after it. Fallible, and cheap."""

from collections.abc import Sequence
from dataclasses import dataclass

from perfbisect.stats.estimate import TRIM, Vector, trimmed_mean
from perfbisect.stats.protocol import Node
from perfbisect.stats.samples import Samples, batch

# Log odds at which a probe is placed. A wrong turn costs builds, so this is about 1 in 150.
LOG_ODDS = 5.0
# With an error this small against the gap, a probe that is still undecided lies between the levels.
RESOLUTION = 1 / 7
# Once the gap is surely under this part of what was expected, the step is elsewhere or there are several.
SHRUNK = 0.7


@dataclass(frozen=True)
class Lead:
    """The change being followed: its metric's column, and its size, negative for a recovery."""

    metric: int
    gap: float

    def lost(self, samples: Samples, low: Node, high: Node) -> bool:
        found = samples.estimate(low, high)
        most = found.change[self.metric] / self.gap + found.margin(2.0)[self.metric] / abs(self.gap)
        return bool(found.count[self.metric] >= 3 and most < SHRUNK)


def has_changed(samples: Samples, trio: Sequence[Node], lead: Lead, max_rounds: int) -> bool | None:
    """Whether most of the gap lies before the middle node. None if a node fails or the gap is lost."""
    low, probe, high = trio
    if samples.same(low, probe) or samples.same(probe, high):
        return samples.same(probe, high)
    if not samples.rounds(*trio):
        samples.measure(trio, "search")
        samples.reject_if_too_fast(probe, beside=(low, high))
    while all(samples.has(node)[lead.metric] for node in trio) and not lead.lost(samples, low, high):
        rounds = samples.rounds(*trio)
        before, middle, after = (samples.costs(node, rounds) for node in trio)
        leans = middle - (before + after) / 2  # half the gap above zero if it has changed, and below if not
        offset, error = _offset(samples, leans, lead)
        if len(rounds) >= max_rounds or (len(rounds) > 1 and _decisive(offset, error, lead)):
            return offset * lead.gap > 0
        if len(rounds) < TRIM:
            # One round will do if it looks just like a single step, which a stalled one seldom does.
            offset, error = _offset(samples, leans[-1:], lead)
            gap = (after - before)[-1, lead.metric]
            misfit = max(abs(abs(offset) - abs(lead.gap) / 2), abs(gap - lead.gap))
            if _decisive(offset, error, lead) and misfit < min(3 * error, abs(lead.gap) / 3):
                return offset * lead.gap > 0
        samples.measure(trio, "search", batch(len(rounds)))
    return None


def _offset(samples: Samples, leans: Vector, lead: Lead) -> tuple[float, float]:
    lean = samples.steadied(trimmed_mean(leans), pairs_of_noise=0.75)
    return float(lean.change[lead.metric]), float(lean.margin(1.0)[lead.metric])


def _decisive(offset: float, error: float, lead: Lead) -> bool:
    return abs(offset * lead.gap) >= LOG_ODDS * error**2 or error <= RESOLUTION * abs(lead.gap)
