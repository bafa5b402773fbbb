"""A plot in a picture's coordinates.

The probes are evenly spaced. By position, the neighbours that a bisection ends with would fall on one spot.
"""

from dataclasses import dataclass
from itertools import pairwise

from perfbisect.report.axis import fraction, ticks_of
from perfbisect.report.changes import figure, percent
from perfbisect.report.document import Plot, Point

LEFT, TOP, BOTTOM = 70, 30, 220
_WIDTH, _LEAST_SLOT = 860, 18  # with more probes than fit, the picture grows and scrolls
_LETTER = 6.6  # its width, about


@dataclass(frozen=True)
class Mark:
    point: Point
    x: float
    y: float
    interval: tuple[float, float] | None
    step: str  # its size, if a confirmed one ends here


@dataclass(frozen=True)
class Stair:
    """From one measured probe to the next: level, then straight up or down."""

    start: Mark
    end: Mark
    is_known: bool  # no commit lies between them


@dataclass(frozen=True)
class Drawing:
    right: float
    height: float
    slot: float
    marks: list[Mark]
    stairs: list[Stair]
    gaps: list[tuple[float, int]]  # how many commits between two probes were not tried
    ticks: list[tuple[float, str]]
    shows_values: bool


def draw(plot: Plot) -> Drawing:
    ticks, slot = ticks_of(plot), max(_WIDTH / len(plot.points), _LEAST_SLOT)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * fraction(value, ticks[0], ticks[-1]), 1)

    marks = [
        Mark(
            point,
            round(LEFT + slot * (index + 0.5), 1),
            BOTTOM - 10 if point.value is None else y(point.value),
            point.interval and (y(point.interval[1]), y(point.interval[0])),
            "" if point.step is None else percent(point.step),
        )
        for index, point in enumerate(plot.points)
    ]
    measured = [mark for mark in marks if mark.point.value is not None]
    gaps = (((a.x + b.x) / 2, b.point.position - a.point.position - 1) for a, b in pairwise(marks))
    return Drawing(
        right=round(LEFT + slot * len(marks), 1),
        height=round(BOTTOM + 35 + _LETTER * max(len(point.name) for point in plot.points)),
        slot=round(slot, 1),
        marks=marks,
        stairs=[Stair(a, b, b.point.position - a.point.position == 1) for a, b in pairwise(measured)],
        gaps=[(round(x, 1), count) for x, count in gaps if count > 0],
        ticks=[(y(tick), figure(tick)) for tick in ticks],
        shows_values=all(_LETTER * len(figure(mark.point.value or 0)) + 8 < slot for mark in measured),
    )
