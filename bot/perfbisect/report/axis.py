"""A value axis with round ticks."""

import math

from perfbisect.report.document import Plot

_LEAST, _MOST = 1e-12, 1e15  # a result from elsewhere may hold any number


def round_ticks(low: float, high: float) -> list[float]:
    """About four, from at most `low` to at least `high`."""
    rough = (high - low) / 4
    size = 10.0 ** math.floor(math.log10(rough))
    step = next(size * factor for factor in (1, 2, 5, 10) if size * factor >= rough)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def ticks_of(plot: Plot) -> list[float]:
    """At least a tenth of the value high, so that noise does not look like a step."""
    values = [min(max(point.value, _LEAST), _MOST) for point in plot.points if point.value is not None]
    low, high = min(*values, max(values) * 0.9), max(values)
    ends = [end for point in plot.points for end in point.interval or ()]
    # The interval of a single launch is cut off rather than let it flatten the rest.
    reach = high - low
    low, high = max(min([low, *ends]), low - reach / 2), min(max([high, *ends]), high + reach / 2)
    return round_ticks(max(low - reach / 20, 0), high + reach / 50)


def fraction(value: float, low: float, high: float) -> float:
    """Where `value` lies from `low` to `high`, and at most there."""
    return (min(max(value, low), high) - low) / (high - low)
