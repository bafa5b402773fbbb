"""A plot for a comment. Quoted labels, a set range and bars are what every version of xychart draws."""

from perfbisect.report.axis import ticks_of
from perfbisect.report.curves import thinned
from perfbisect.report.document import Plot, Point
from perfbisect.report.escape import fence, safe_label

MAX_POINTS = 30
_UPRIGHT_LETTERS = 70  # longer labels would overlap side by side


def chart(plot: Plot) -> str:
    """Bars, since a line would draw a step as a slope."""
    shown, ticks = thinned(plot.points, MAX_POINTS), ticks_of(plot)
    bottom, top = ticks[0], ticks[-1]
    labels = list(map(_label, shown))
    values = [bottom if point.value is None else point.value for point in shown]
    spans = [point.interval or (value, value) for point, value in zip(shown, values, strict=True)]
    # Each series is drawn over the one before, which leaves the interval as two bands around the value.
    series = [[high for _, high in spans], values, [low for low, _ in spans]]
    bars = [", ".join(_decimal(min(max(x, bottom), top)) for x in each) for each in series]
    has_bands = len(set(bars)) > 1
    lines = [
        "xychart-beta" + " horizontal" * (len(labels) * max(map(len, labels)) > _UPRIGHT_LETTERS),
        f'  title "{safe_label(plot.metric)} at each probe{", with its interval" * has_bands}"',
        "  x-axis [{}]".format(", ".join(f'"{label}"' for label in labels)),
        f'  y-axis "{safe_label(plot.unit) or "value"}" {_decimal(bottom)} --> {_decimal(top)}',
        *(f"  bar [{each}]" for each in (bars if has_bands else bars[:1])),
    ]
    return fence("\n".join(lines), "mermaid")


def _label(point: Point) -> str:
    note = " broken" if point.value is None else "" if point.step is None else " step"
    return f"{safe_label(point.name) or point.position}{note}"


def _decimal(value: float) -> str:
    """Mermaid reads no exponents."""
    return f"{float(f'{value:.4g}'):.12f}".rstrip("0").rstrip(".")
