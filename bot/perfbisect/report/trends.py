"""A watch's series as one page that needs nothing else."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from perfbisect.report import changes
from perfbisect.report.axis import round_ticks
from perfbisect.report.document import Grid, Paragraph, Rank
from perfbisect.report.html import templates
from perfbisect.report.names import Names
from perfbisect.report.text import Fragment, Line, literal
from perfbisect.report.watched import KINDS, measured, troubles, what_happened
from perfbisect.result import News, Result
from perfbisect.series import Level, Pass, by_series, what_changed

LEFT, RIGHT, TOP, BOTTOM = 60, 940, 34, 190  # the drawing area in a picture of 960 by 230
MOST_METRICS = 24
_DATES = 6
_LABEL_WIDTH = 62
_MOST_DOTS = 60  # more would hide the line


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    low: float
    high: float
    title: str


@dataclass(frozen=True)
class Mark:
    x: float
    kind: str
    title: str
    label: str = ""
    row: int = 0
    url: str = ""


@dataclass(frozen=True)
class Chart:
    metric: str
    caption: str
    stretches: list[list[Dot]]  # one for each series
    marks: list[Mark]
    ticks: list[tuple[float, str]]
    dates: list[tuple[float, str]]
    shows_dots: bool


def render_trends(result: Result, passes: Sequence[Pass], is_on_branch: Callable[[str], bool]) -> str:
    told = [news for each in passes if each.result for news in each.result.news or ()]
    sections = []
    for name, own in by_series(each for each in passes if each.levels).items():
        own = _without_repeats(own)
        stepped = (change.metric for news in told if news.series == name for change in measured(news))
        metrics = [*dict.fromkeys([*(level.metric for each in reversed(own) for level in each.levels)])]
        shown = set([*dict.fromkeys([*stepped, *metrics])][:MOST_METRICS])
        charts = [_chart(own, metric, told) for metric in metrics if metric in shown]
        sections.append((name, charts, len(metrics) - len(charts)))
    area = {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}
    last = max((each.at for each in passes), default="")[:16].replace("T", " ")
    page = templates().get_template("trends.html")
    steps = _steps(told, is_on_branch)
    paragraphs = (each for each in troubles(result) if isinstance(each, Paragraph))
    warnings = [*result.notices, *(each.line for each in paragraphs if each.rank == Rank.ANSWER)]
    return page.render(result=result, last=last, warnings=warnings, sections=sections, steps=steps, **area)


def _without_repeats(passes: Sequence[Pass]) -> list[Pass]:
    """A pass that only tried open commits again, and found nothing, adds no point."""
    kept = [passes[0]]
    for before, each in pairwise(passes):
        has_news = each.result and each.result.news
        if has_news or (each.measured, each.setup) != (before.measured, before.setup):
            kept.append(each)
    return kept


def _chart(passes: Sequence[Pass], metric: str, told: Sequence[News]) -> Chart:
    """The passes are evenly spaced, since commits' dates need not even be in order."""
    levels = [next((level for level in each.levels if level.metric == metric), None) for each in passes]
    present = [(at, passes[at], level) for at, level in enumerate(levels) if level]
    values = [level.value for _, _, level in present]
    # At least a fifth of the value high, so that noise does not look like a step.
    ticks = round_ticks(min(*values, max(values) * 0.85), max(*values, min(values) * 1.05))

    def x(at: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (at + 0.5) / len(passes), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(max((value - ticks[0]) / (ticks[-1] - ticks[0]), 0), 1), 1)

    def dot(at: int, each: Pass, level: Level) -> Dot:
        title = f"{_name(each)}, {_date(each)}: {changes.figure(level.value)} {level.unit}"
        return Dot(x(at), y(level.value), y(level.interval[0]), y(level.interval[1]), title)

    stretches = [[dot(*it) for it in group] for _, group in groupby(present, key=lambda it: it[1].setup)]
    marks = [
        Mark(
            x(at - 0.5), "series", f"A new series: {what_changed(before.facts, after.facts)}".replace("`", "")
        )
        for at, (before, after) in enumerate(pairwise(passes), 1)
        if before.setup != after.setup
    ]
    marks += _marks([(x(at - 0.5), each) for at, each in enumerate(passes)], metric, told)
    latest = present[-1][2]
    caption = f"now {changes.figure(latest.value)} {latest.unit}".strip() + f"; {latest.better} is better"
    dated = range(0, len(passes), math.ceil(len(passes) / _DATES))
    dates = [(x(at), _date(passes[at])) for at in dated]
    scale = [(y(tick), changes.figure(tick)) for tick in ticks]
    return Chart(metric, caption, stretches, marks, scale, dates, len(passes) <= _MOST_DOTS)


def _marks(places: Sequence[tuple[float, Pass]], metric: str, told: Sequence[News]) -> Iterator[Mark]:
    """Labels take two rows. One that fits in neither is left to its mark's tooltip and link."""
    taken = [-math.inf, -math.inf]
    for x, each in places:
        for news in (each.result and each.result.news) or ():
            if not (change := next((it for it in measured(news) if it.metric == metric), None)):
                continue
            findings, names = news.result.targets[0].findings, Names(news.result)
            name = names.brief(findings[0].commits[-1]) if findings else "slide"
            row = next((row for row, end in enumerate(taken) if x - end >= _LABEL_WIDTH), None)
            if row is not None:
                taken[row] = x
            title = f"{KINDS[news.kind]}: {name}, {changes.percent(change.change)}"
            number = next(number for number, it in enumerate(told, 1) if it is news)
            yield Mark(
                max(x, LEFT), news.kind, title, name[:12] * (row is not None), row or 0, f"#step-{number}"
            )


def _steps(told: Sequence[News], is_on_branch: Callable[[str], bool]) -> Grid:
    """Newest first."""
    fixed = {(news.series, *news.commits) for news in told if news.kind == "fix"}

    def state(news: News) -> str:
        if news.kind != "slowdown":
            return ""
        if (news.series, *news.commits) in fixed:
            return ", since fixed"
        return ", open" if is_on_branch(news.commits[-1]) else ", no longer on the branch"

    def row(news: News) -> list[Line]:
        is_link = re.fullmatch(r"https?://\S+", news.issue or "")
        issue: Line = Fragment("issue", url=news.issue) if is_link else ""
        findings = news.result.targets[0].findings
        subject = Names(news.result).commit(findings[0].commits[-1]).subject if findings else ""
        what: Line = [what_happened(news), [" ", literal(subject)] if subject else ""]
        return [news.at[:10], literal(news.series), KINDS[news.kind] + state(news), what, issue]

    return Grid("", ["Seen", "On", "Kind", "What", ""], "lllll", [row(news) for news in reversed(told)])


def _name(record: Pass) -> str:
    return (record.commit and record.commit.label) or (record.measured or "")[:9]


def _date(record: Pass) -> str:
    return record.commit.date if record.commit else ""
