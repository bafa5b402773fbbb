"""What the launches of one experiment showed, and the way between their units and the search's costs."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from heapq import nlargest
from statistics import median
from typing import Literal

from perfbisect.errors import BadInput, Broken
from perfbisect.events import Speed
from perfbisect.journal.records import Launch
from perfbisect.result import Change
from perfbisect.stats.protocol import Costs, Node, Shift
from perfbisect.workloads.row_notes import names_of_summaries, names_of_zeros, without_notes
from perfbisect.workloads.units import in_unit_of
from perfbisect.workloads.workload import Value

_SPEEDS = 2  # as many as fit a line of progress


@dataclass
class Digits:
    """How finely a metric is printed in one unit. One reading cannot say: 10 may stand for 10.000."""

    finest: float = math.inf  # worth of the last place
    most: int = 0  # significant digits
    latest: float = 1  # amount

    def note(self, value: Value) -> None:
        self.latest = value.amount
        self.finest = min(self.finest, value.last_digit)
        if value.last_digit:
            self.most = max(self.most, _place(value.amount) - _place(value.last_digit) + 1)

    def last(self, amount: float) -> float:
        """The worth of its last place, whether the format fixes decimals or significant digits."""
        return self.finest and max(self.finest, 10.0 ** (_place(amount) + 1 - self.most))


def _place(amount: float) -> int:
    return math.floor(math.log10(amount) + 1e-9)


@dataclass
class Observations:
    launches: dict[Node, int] = field(default_factory=dict)  # of each node, in the order first built
    failures: dict[Node, Broken] = field(default_factory=dict)
    # The cause of each failed attempt, also where the next one worked.
    failed_launches: dict[Node, list[str]] = field(default_factory=lambda: defaultdict(list))
    settings: dict[Node, Mapping[str, str]] = field(default_factory=dict)
    seconds: dict[Node, float] = field(default_factory=dict)  # of its slowest launch
    costs: dict[Node, dict[str, "array[float]"]] = field(default_factory=dict)  # of each launch, by metric
    zeros: dict[Node, set[str]] = field(default_factory=dict)  # rows that read zero, where lower is better
    summaries: set[str] = field(default_factory=set)  # rows that were left out
    _units: dict[str, tuple[str, Literal["higher", "lower"]]] = field(default_factory=dict)
    _digits: dict[str, dict[str, Digits]] = field(default_factory=dict)  # by metric and printed unit
    _first_with_unit: dict[str, Value] = field(default_factory=dict)

    @property
    def commits(self) -> list[Node]:
        """The nodes that are plain commits."""
        return [node for node in self.launches if node.isalnum()]

    def add(self, launch: Launch) -> Costs:
        if launch.failure:
            self.failures[launch.node] = Broken(f"does not run: {launch.failure}", launch.log)
            self.failed_launches[launch.node].append(launch.failure)
            return {}
        self.launches[launch.node] = self.launches.get(launch.node, 0) + 1
        self.settings[launch.node] = without_notes(launch.settings)
        self.zeros.setdefault(launch.node, set()).update(names_of_zeros(launch.settings))
        self.summaries |= names_of_summaries(launch.settings)
        self.seconds[launch.node] = max(launch.seconds, self.seconds.get(launch.node, 0))
        self.failures.pop(launch.node, None)
        costs, earlier = {}, self.costs.setdefault(launch.node, {})
        for metric, fields in launch.metrics.items():
            value = self._comparable(metric, Value.from_stored(fields))
            self._units[metric] = value.unit, value.better
            self._digits.setdefault(metric, {}).setdefault(value.printed_unit, Digits()).note(value)
            costs[metric] = -math.log(value.amount) if value.better == "higher" else math.log(value.amount)
            earlier.setdefault(metric, array("d")).append(costs[metric])
        return costs

    def _comparable(self, metric: str, value: Value) -> Value:
        if not value.printed_unit:
            return value
        try:
            return in_unit_of(self._first_with_unit.setdefault(metric, value), value)
        except ValueError as error:
            raise BadInput(
                f"The launches of metric `{metric}` cannot be compared: {error}. "
                "Have the benchmark print one kind of unit, or choose versions that do."
            ) from error

    def _last_digit(self, metric: str, amount: float) -> float:
        """A harness chooses its unit by size, so this amount was printed like the one nearest to it."""
        nearest = min(self._digits[metric].values(), key=lambda each: abs(math.log(each.latest / amount)))
        return nearest.last(amount)

    def rounding(self, node: Node) -> Costs:
        latest = (
            (metric, self.value(metric, costs[-1])) for metric, costs in self.costs.get(node, {}).items()
        )
        return {metric: self._last_digit(metric, amount) / (2 * amount) for metric, amount in latest}

    def value(self, metric: str, cost: float) -> float:
        return math.exp(-cost if self._units[metric][1] == "higher" else cost)

    def interval(self, metric: str, cost: float, margin: float) -> tuple[float, float]:
        value = self.value(metric, cost)
        factor = math.exp(min(margin, 50)) + self._last_digit(metric, value) / (2 * value)
        return value / factor, value * factor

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

    def usual(self, node: Node, metric: str) -> float:
        return self.value(metric, median(self.costs[node][metric]))

    def speeds(self, before: Node, after: Node) -> list[Speed]:
        """Of the metrics that differed most in the latest launches."""
        first, second = (self.costs.get(node, {}) for node in (before, after))
        gaps = {name: abs(first[name][-1] - second[name][-1]) for name in first if name in second}
        names = sorted(nlargest(_SPEEDS, gaps, key=gaps.__getitem__))
        return [
            Speed(name, self._units[name][0], self.usual(before, name), self.usual(after, name))
            for name in names
        ]

    def changes(self, shifts: Mapping[str, Shift]) -> list[Change]:
        return [self.change(metric, shift) for metric, shift in shifts.items()]
