"""Gives each build one speed in a result, however many comparisons it takes part in.

A machine drifts, so only the change between launches of one round can be trusted. A comparison is therefore
told from the speed that is already known of one of its sides.
"""

import math
from collections.abc import Iterable, Mapping

from perfbisect.result import Change, TargetResult


class KnownSpeeds:
    """The speeds that have been given to the builds of one target and workload. The first one stands."""

    def __init__(self) -> None:
        self._speeds: dict[str, dict[str, float]] = {}

    def of(self, build: str) -> Mapping[str, float]:
        """Return the speed of a build in each metric in which it is known."""
        return dict(self._speeds.get(build, {}))

    def add(self, build: str, metric: str, speed: float) -> None:
        self._speeds.setdefault(build, {}).setdefault(metric, speed)

    def add_search(self, found: TargetResult) -> None:
        """Take the speed of each commit that a search has measured."""
        for probe in found.probes:
            for metric, speed in probe.values.items():
                self.add(probe.commit, metric, speed)

    def on_scale(self, before: str, after: str, changes: Iterable[Change]) -> list[Change]:
        """Return the changes between two builds with the known speeds, and keep those that are new."""
        scaled = []
        for change in changes:
            known_before = self._speeds.get(before, {}).get(change.metric)
            known_after = self._speeds.get(after, {}).get(change.metric)
            moved = _with_speeds(change, known_before, known_after)
            self.add(before, moved.metric, moved.before)
            self.add(after, moved.metric, moved.after)
            scaled.append(moved)
        return scaled


def speeds_in(found: TargetResult) -> KnownSpeeds:
    """Return the speeds that a search's result gives."""
    speeds = KnownSpeeds()
    speeds.add_search(found)
    return speeds


def _with_speeds(change: Change, before: float | None, after: float | None) -> Change:
    """Return the change with the speeds that are given. If both are, its interval widens to hold theirs."""
    ratio = 1 + change.change
    if before and after:
        update: dict[str, object] = {"before": before, "after": after}
        if not math.isclose(after / before, ratio, rel_tol=1e-9):
            size = after / before - 1
            low, high = change.interval
            update |= {"change": size, "interval": (min(low, size), max(high, size))}
        return change.model_copy(update=update)
    if before:
        return change.model_copy(update={"before": before, "after": before * ratio})
    if after and ratio:
        return change.model_copy(update={"before": after / ratio, "after": after})
    return change
