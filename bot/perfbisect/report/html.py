"""A result as one page that needs nothing else."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from perfbisect.report.changes import figure
from perfbisect.report.compose import compose
from perfbisect.report.drawing import BOTTOM, LEFT, TOP, draw
from perfbisect.report.escape import lines, one_line
from perfbisect.report.text import fragments
from perfbisect.result import Result


def render_html(result: Result) -> str:
    area = {"left": LEFT, "top": TOP, "bottom": BOTTOM}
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
