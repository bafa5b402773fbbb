"""A result as one page that needs nothing else."""

from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from perfbisect.report.changes import figure
from perfbisect.report.compose import compose
from perfbisect.report.curves import axis, fraction
from perfbisect.report.document import Plot, Point
from perfbisect.report.escape import lines, one_line
from perfbisect.report.text import fragments
from perfbisect.result import Result

LEFT, RIGHT, TOP, BOTTOM = 70, 700, 25, 205  # the drawing area in a picture of 720 by 240


@dataclass(frozen=True)
class Drawing:
    """A plot in the picture's coordinates."""

    dots: list[tuple[float, float, Point]]
    skips: list[tuple[float, Point]]
    steps: list[tuple[float, Point]]
    ticks: list[tuple[float, str]]


def render_html(result: Result) -> str:
    area = {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
    return templates().get_template("page.html").render(blocks=compose(result), run=result.run, **area)


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("perfbisect.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in (fragments, lines, one_line, figure, draw)}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment


def draw(plot: Plot) -> Drawing:
    low, high = axis(plot)
    first, last = plot.points[0].position, plot.points[-1].position

    def x(point: Point) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((point.position - first) / (last - first or 1)), 1)

    def y(value: float) -> float:
        return round(BOTTOM - 15 - (BOTTOM - TOP - 25) * fraction(value, low, high), 1)

    return Drawing(
        dots=[(x(point), y(point.value), point) for point in plot.points if point.value is not None],
        skips=[(x(point), point) for point in plot.points if point.value is None],
        steps=[(x(point), point) for point in plot.steps],
        ticks=[(y(value), figure(value)) for value in (low, low / 2 + high / 2, high)],
    )
