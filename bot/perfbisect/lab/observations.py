"""What the launches of one experiment showed, and the way between their units and the search's costs."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import nlargest
from statistics import median

from perfbisect.errors import BadInput, Broken, FailureKind
from perfbisect.events import Speed
from perfbisect.journal.journal import Launch
from perfbisect.result import Change
from perfbisect.search.counts import Leeway
from perfbisect.search.failures import read_failure
from perfbisect.search.outcome import Shift
from perfbisect.search.records import Costs, Ending, Variant
from perfbisect.workloads.row_notes import RowNotes
from perfbisect.workloads.units import in_unit_of
from perfbisect.workloads.workload import Value

_SPEEDS_SHOWN = 2  # So many fit a line of progress.
_COUNT_DIGITS = 10  # The way through a logarithm is not to make 66 tokens 65.99999999999.
_LARGEST_COST = 50  # An interval of two launches can be wider than a float.


def cost_of(value: Value) -> float:
    """Return the logarithm of a reading, signed so that higher is worse."""
    logarithm = math.log(value.amount)
    return -logarithm if value.better == "higher" else logarithm


def ending_of(launch: Launch) -> Ending:
    if not launch.failure:
        return launch.output
    return read_failure(Broken(launch.failure, launch.log, launch.failure_kind or FailureKind.FAILED))


@dataclass
class _Digits:
    """How finely a metric is printed in one unit. One reading cannot say: 10 may stand for 10.000."""

    finest_place: float = math.inf
    most_significant: int = 0
    latest_amount: float = 1

    def note(self, value: Value) -> None:
        self.latest_amount = value.amount
        self.finest_place = min(self.finest_place, value.last_digit)
        if value.last_digit:
            significant = _magnitude(value.amount) - _magnitude(value.last_digit) + 1
            self.most_significant = max(self.most_significant, significant)

    def last_place(self, amount: float) -> float:
        """Return what its last place is worth, whether the format fixes decimals or significant digits."""
        if not self.finest_place:
            return 0
        return max(self.finest_place, 10.0 ** (_magnitude(amount) + 1 - self.most_significant))


def _magnitude(amount: float) -> int:
    return math.floor(math.log10(amount) + 1e-9)


class Observations:
    def __init__(self) -> None:
        # How many launches of each variant worked. The variants are in the order in which they were built.
        self.launches: dict[Variant, int] = {}
        # Why a variant did not build, or why its latest launch failed.
        self.failures: dict[Variant, Broken] = {}
        # The cause of each failed attempt, also where the next one worked.
        self.failed_launches: dict[Variant, list[str]] = defaultdict(list)
        # The log of a variant's first launch to fail in each way.
        self.logs: dict[tuple[Variant, Ending], str] = {}
        self.settings: dict[Variant, Mapping[str, str]] = {}
        # How long each variant's slowest launch took.
        self.seconds: dict[Variant, float] = {}
        # The cost of each launch, by variant and metric.
        self.costs: dict[Variant, dict[str, array[float]]] = {}
        # The rows that were left out as spreads or summaries of others.
        self.summaries: set[str] = set()
        # The metrics that the program counts.
        self.counters: set[str] = set()
        # The largest leeway that each variant's launches gave, in the metrics where any variant has one.
        self._leeways: dict[str, dict[Variant, float]] = {}
        self._zero_rows: dict[Variant, set[str]] = defaultdict(set)
        self._latest: dict[str, Value] = {}  # It gives each metric's unit and direction.
        self._first_with_unit: dict[str, Value] = {}
        self._digits: dict[str, dict[str, _Digits]] = {}  # The keys are the metric and the printed unit.

    @property
    def commits(self) -> list[Variant]:
        """The variants that are plain commits."""
        return [variant for variant in self.launches if variant.isalnum()]

    def add(self, launch: Launch) -> Costs:
        """Take in a launch, and return its costs. One that failed has none."""
        variant = launch.variant
        self.failed_launches[variant] += launch.failed_attempts
        if launch.failure:
            kind = launch.failure_kind or FailureKind.FAILED
            self.failures[variant] = Broken(f"does not run: {launch.failure}", launch.log, kind)
            self.failed_launches[variant].append(launch.failure)
            return {}

        self.failures.pop(variant, None)
        self.launches[variant] = self.launches.get(variant, 0) + 1
        self.settings[variant] = launch.settings
        self.seconds[variant] = max(launch.seconds, self.seconds.get(variant, 0))
        notes = RowNotes.from_stored(launch.row_notes)
        self._zero_rows[variant] |= notes.zeros
        self.summaries |= notes.summaries

        earlier = self.costs.setdefault(variant, {})
        costs = {}
        for metric, fields in launch.metrics.items():
            value = self._in_first_unit(metric, Value.from_stored(fields))
            self._latest[metric] = value
            self._digits.setdefault(metric, {}).setdefault(value.printed_unit, _Digits()).note(value)
            if value.is_count:
                self.counters.add(metric)
            if value.leeway:
                leeways = self._leeways.setdefault(metric, {})
                leeways[variant] = max(value.leeway, leeways.get(variant, 0))
            costs[metric] = cost_of(value)
            earlier.setdefault(metric, array("d")).append(costs[metric])
        return costs

    def why_unusable(self, variant: Variant) -> str:
        """Return why a variant raised `EndFailed`, as the predicate of a sentence about it."""
        failure = self.failures.get(variant)
        return failure.reason if failure else "gives no metric"

    def rows_always_zero(self, variant: Variant) -> set[str]:
        """Return the rows where lower is better that have only ever read zero, and so have no cost."""
        return self._zero_rows[variant] - self.costs.get(variant, {}).keys()

    def rounding(self, variant: Variant) -> Costs:
        """Return how far each of its costs may be off through the last printed digit."""
        return {
            metric: self._rounding_of(metric, self.value(metric, costs[-1]))
            for metric, costs in self.costs.get(variant, {}).items()
        }

    def leeway(self, variant: Variant) -> dict[str, Leeway]:
        """Return its leeway in each metric in which any variant has one."""
        return {
            metric: Leeway(amounts.get(variant, 0), self.usual(variant, metric))
            for metric, amounts in self._leeways.items()
            if metric in self.costs[variant]
        }

    def value(self, metric: str, cost: float) -> float:
        """Return the reading that has this cost. Of a change in cost, it is the ratio of the readings."""
        value = math.exp(-cost if self._latest[metric].better == "higher" else cost)
        return float(f"{value:.{_COUNT_DIGITS}g}") if metric in self.counters else value

    def level(self, metric: str, cost: float) -> float:
        """Return a build's fitted reading. A counter's stays within what was counted, as it has a floor."""
        if metric in self.counters:
            counted = [each for costs in self.costs.values() for each in costs.get(metric, ())]
            cost = min(max(cost, min(counted)), max(counted))
        return self.value(metric, cost)

    def cost(self, metric: str, value: float) -> float:
        """Return the cost that this reading has."""
        return -math.log(value) if self._latest[metric].better == "higher" else math.log(value)

    def relative_change(self, metric: str, cost: float) -> float:
        """Return a change in cost as `after / before - 1`."""
        return self.value(metric, max(-_LARGEST_COST, min(_LARGEST_COST, cost))) - 1

    def interval(self, metric: str, cost: float, margin: float) -> tuple[float, float]:
        """Return the readings within this margin of a cost, allowing for the rounding."""
        value = self.value(metric, cost)
        factor = math.exp(min(margin, _LARGEST_COST)) + self._rounding_of(metric, value)
        return value / factor, value * factor

    def usual(self, variant: Variant, metric: str) -> float:
        """Return the variant's median reading."""
        return self.value(metric, median(self.costs[variant][metric]))

    def change(self, metric: str, shift: Shift) -> Change:
        """Return a shift in the metric's own unit."""
        low, high = sorted(self.relative_change(metric, cost) for cost in (shift.low, shift.high))
        before = self.level(metric, shift.before)
        after = self.level(metric, shift.before + shift.change)
        change = after / before if metric in self.counters else self.value(metric, shift.change)
        leeway = min(before, after) * math.expm1(shift.leeway)
        return Change(
            metric=metric,
            unit=self._latest[metric].unit,
            better=self._latest[metric].better,
            before=before,
            after=after,
            change=change - 1,
            interval=(low, high),
            is_count=metric in self.counters or None,
            is_exact=shift.is_exact or None,
            leeway=float(f"{leeway:.6g}") or None,
        )

    def changes(self, shifts: Mapping[str, Shift]) -> list[Change]:
        return [self.change(metric, shift) for metric, shift in shifts.items()]

    def speeds(self, before: Variant, after: Variant) -> list[Speed]:
        """Return the usual readings of the metrics that differed most in the latest launches."""
        first = self.costs.get(before, {})
        second = self.costs.get(after, {})
        gaps = {metric: abs(first[metric][-1] - second[metric][-1]) for metric in first if metric in second}
        widest = nlargest(_SPEEDS_SHOWN, gaps, key=gaps.__getitem__)
        return [self.speed(metric, before, after) for metric in sorted(widest)]

    def speed(self, metric: str, before: Variant, after: Variant) -> Speed:
        """Return the usual readings of two variants in one metric."""
        return Speed(
            metric,
            self._latest[metric].unit,
            self.usual(before, metric),
            self.usual(after, metric),
            is_count=metric in self.counters,
        )

    def _in_first_unit(self, metric: str, value: Value) -> Value:
        if not value.printed_unit:
            return value
        try:
            return in_unit_of(self._first_with_unit.setdefault(metric, value), value)
        except ValueError as error:
            raise BadInput(
                f"The launches of metric `{metric}` cannot be compared: {error}. "
                "Have the benchmark print one kind of unit, or choose versions that do."
            ) from error

    def _rounding_of(self, metric: str, amount: float) -> float:
        """Return half of this amount's last printed place, as a part of the amount."""
        if metric in self.counters:
            return 0
        # A harness chooses its unit by size, so the amount was printed like the one nearest to it.
        units = self._digits[metric].values()
        nearest = min(units, key=lambda digits: abs(math.log(digits.latest_amount / amount)))
        return nearest.last_place(amount) / (2 * amount)
