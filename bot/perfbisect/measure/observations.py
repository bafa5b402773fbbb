"""What the launches of one experiment showed, and the way between their units and the search's costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from perfbisect.errors import Broken
from perfbisect.journal.records import Launch
from perfbisect.result import Change
from perfbisect.stats.protocol import Costs, Node, Shift


@dataclass
class Observations:
    launches: dict[Node, int] = field(default_factory=dict)  # of each node, in the order first built
    failures: dict[Node, Broken] = field(default_factory=dict)
    settings: dict[Node, Mapping[str, str]] = field(default_factory=dict)
    _units: dict[str, tuple[str, Literal["higher", "lower"]]] = field(default_factory=dict)

    def add(self, launch: Launch) -> Costs:
        if launch.failure:
            self.failures[launch.node] = Broken(f"does not run: {launch.failure}", launch.log)
            return {}
        self.launches[launch.node] = self.launches.get(launch.node, 0) + 1
        self.settings[launch.node] = launch.settings
        costs = {}
        for metric, (amount, unit, better) in launch.metrics.items():
            self._units[metric] = unit, better
            costs[metric] = -math.log(amount) if better == "higher" else math.log(amount)
        return costs

    def value(self, metric: str, cost: float) -> float:
        return math.exp(-cost if self._units[metric][1] == "higher" else cost)

    def change(self, metric: str, shift: Shift) -> Change:
        # An interval of two launches can be wider than a float.
        low, high = sorted(self.value(metric, max(-50, min(50, end))) - 1 for end in (shift.low, shift.high))
        unit, better = self._units[metric]
        return Change(
            metric=metric,
            unit=unit,
            better=better,
            before=self.value(metric, shift.before),
            after=self.value(metric, shift.before + shift.change),
            change=self.value(metric, shift.change) - 1,
            interval=(low, high),
        )

    def changes(self, shifts: Mapping[str, Shift]) -> list[Change]:
        return [self.change(metric, shift) for metric, shift in shifts.items()]
