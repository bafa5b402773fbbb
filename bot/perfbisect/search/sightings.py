"""What launches that show a symptom, and launches that do not, say of where it begins.

An *affected* commit shows it in each launch with one unknown chance, and a *clean* one all but never. Half of
the prior belief is that the symptom is certain, and the rest is spread evenly over all other chances.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from perfbisect.search.records import Vector

_CHANCES = np.append(np.linspace(0.01, 0.99, 50), 0.999)
_LOG_PRIOR = np.log(np.append(np.full(50, 0.5 / 50), 0.5))
_STRAY = 1e-4  # A clean commit shows it this often, as when another program has taken the memory.
_TRUST = 4  # A trial weighs the chance that it expects like so many launches of its own.


class Count(NamedTuple):
    """The launches that showed a symptom, and those that ran without it."""

    shown: int = 0
    absent: int = 0

    @property
    def launches(self) -> int:
        return self.shown + self.absent


NO_LAUNCHES = Count()


def total(counts: Iterable[Count]) -> Count:
    counts = list(counts)
    return Count(sum(count.shown for count in counts), sum(count.absent for count in counts))


def usual_chance(affected: Count) -> float:
    """Return the chance that the next launch of an affected commit shows the symptom."""
    return math.exp(_log_evidence(total([affected, Count(shown=1)])) - _log_evidence(affected))


def chance_of_missing(affected: Count, launches: int) -> float:
    """Return the chance that another affected commit runs so many launches without the symptom."""
    return math.exp(_log_evidence(total([affected, Count(absent=launches)])) - _log_evidence(affected))


def believe_cuts(counts: Sequence[Count], widths: Sequence[float], elsewhere: Count) -> Vector:
    """Return the chance of each cut through commits that are clean before it, and affected from it on.

    There is one more cut than commits. `widths` has the prior weight of each, and `elsewhere` the launches
    of other affected commits.
    """
    logs = []
    for cut, width in enumerate(widths):
        clean = total(counts[:cut])
        of_clean = clean.shown * math.log(_STRAY) + clean.absent * math.log1p(-_STRAY)
        of_affected = _log_evidence(total([elsewhere, *counts[cut:]]))
        logs.append(math.log(width) + of_clean + of_affected if width else -math.inf)
    weights = np.exp(np.array(logs) - max(logs))
    return np.asarray(weights / weights.sum())


def log_e_value(clean: Count, affected: Count, expected: float) -> float:
    """Return the evidence, from pairs of fresh launches, that only one side has the symptom.

    It is the likelihood of that claim, over the highest likelihood of any one chance for both sides. If both
    do have the same chance, it ever reaches 1/alpha with a chance of at most alpha. `expected` is the chance
    of the affected side that was stated before the first launch.
    """
    shown = _TRUST * expected
    absent = _TRUST - shown
    claim = _log_beta(shown + affected.shown, absent + affected.absent) - _log_beta(shown, absent)
    claim += clean.shown * math.log(_STRAY) + clean.absent * math.log1p(-_STRAY)
    both = total([clean, affected])
    alike = sum(count * math.log(count / both.launches) for count in both if count)
    return claim - alike


def _log_evidence(affected: Count) -> float:
    likelihood = affected.shown * np.log(_CHANCES) + affected.absent * np.log1p(-_CHANCES)
    return float(np.logaddexp.reduce(_LOG_PRIOR + likelihood))


def _log_beta(first: float, second: float) -> float:
    return math.lgamma(first) + math.lgamma(second) - math.lgamma(first + second)
