"""Render a result, or the trends of a watch, as one page that needs no other file. Both draw one chart."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from perfbisect.report.compose import compose
from perfbisect.report.document import (
    Fragment,
    Grid,
    Marker,
    Paragraph,
    Plot,
    Point,
    Rank,
    TextLine,
    fragments,
    literal,
    one_line,
    printable_lines,
)
from perfbisect.report.phrases import CommitNames, figure, size_of
from perfbisect.report.plots import axis_ticks, height_on_axis, interval_to_show
from perfbisect.report.watch_report import NEWS_TITLES, changes_in_news, trouble_blocks, what_happened
from perfbisect.result import News, Result
from perfbisect.series import Pass, by_series, what_changed

_MAX_TREND_CHARTS = 24  # This holds for each series.

# These sizes are in pixels.
_LETTER_WIDTH = 6.6
_ROOM_FOR_A_NAME = 18
_ROOM_FOR_A_MARKER_LABEL = 62


def render_html(result: Result) -> str:
    """Return the page of a result."""
    return _template("page.html").render(blocks=compose(result), run=result.run)


def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("perfbisect.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "as_chart": Chart,
        "figure": figure,
        "fragments": fragments,
        "kind": lambda block: type(block).__name__,
        "one_line": one_line,
        "printable_lines": printable_lines,
    }
    return environment.get_template(name)


@dataclass
class _Dot:
    """A point in the picture's coordinates."""

    point: Point
    x: float
    y: float
    whisker: tuple[float, float] | None  # These are the top and the bottom of its interval.
    shows_name: bool = True


@dataclass(frozen=True)
class _Stair:
    """The way from one measured point to the next, which is level and then straight up or down."""

    start: _Dot
    end: _Dot

    @property
    def is_known(self) -> bool:
        """Return whether no unmeasured commit lies between the two."""
        return self.end.point.position - self.start.point.position == 1


@dataclass(frozen=True)
class _PlacedMarker:
    marker: Marker
    x: float
    label_row: int | None  # This is None if there is no room for its label.


class Chart:
    """A plot in the coordinates that chart.html draws it in.

    The points are evenly spaced. By position, the neighbours that a bisection ends with would fall on one
    spot, and commits' dates need not even be in order.
    """

    left = 70
    right = 930
    top = 36
    bottom = 220

    def __init__(self, plot: Plot) -> None:
        self._plot = plot
        self._ticks = axis_ticks(plot)
        self._spacing = (self.right - self.left) / len(plot.points)
        self.is_crowded = self._spacing < _ROOM_FOR_A_NAME
        self.dots = [self._dot(index, point) for index, point in enumerate(plot.points)]
        self.measured = [dot for dot in self.dots if dot.point.value is not None]
        self.skipped = [dot for dot in self.dots if dot.point.value is None]
        self.height = round(self.bottom + 35 + _LETTER_WIDTH * max(len(point.name) for point in plot.points))
        if self.is_crowded:
            self._hide_overlapping_names()

    def ticks(self) -> list[tuple[float, float]]:
        """Return the height and the value of each line of the grid."""
        return [(self._y(tick), tick) for tick in self._ticks]

    def stretches(self) -> Iterator[list[_Stair]]:
        """Yield the stairs of each run of points that can be compared with each other."""
        for _, dots in groupby(self.measured, key=lambda dot: dot.point.setup):
            yield [_Stair(start, end) for start, end in pairwise(dots)]

    def gaps(self) -> list[tuple[float, int]]:
        """Return where commits between two points were not tried, and how many."""
        gaps = []
        for start, end in pairwise(self.dots):
            count = end.point.position - start.point.position - 1
            if count > 0:
                gaps.append((round((start.x + end.x) / 2, 1), count))
        return gaps

    def has_room_for_values(self) -> bool:
        """Return whether each dot's value fits between it and the next."""
        longest = max(len(figure(dot.point.value or 0)) for dot in self.measured)
        return _LETTER_WIDTH * longest + 8 < self._spacing

    def markers(self) -> Iterator[_PlacedMarker]:
        """Yield the markers. Their labels take two rows, and one that fits in neither is left out."""
        last_label_at = [-math.inf, -math.inf]
        for marker in sorted(self._plot.markers, key=lambda marker: marker.position):
            points_before = [point for point in self._plot.points if point.position < marker.position]
            x = round(self.left + self._spacing * len(points_before), 1)
            free_rows = [
                row for row, last in enumerate(last_label_at) if x - last >= _ROOM_FOR_A_MARKER_LABEL
            ]
            if marker.label and free_rows:
                last_label_at[free_rows[0]] = x
                yield _PlacedMarker(marker, x, free_rows[0])
            else:
                yield _PlacedMarker(marker, x, None)

    def _dot(self, index: int, point: Point) -> _Dot:
        x = round(self.left + self._spacing * (index + 0.5), 1)
        y = self.bottom - 10 if point.value is None else self._y(point.value)
        if not point.interval:
            return _Dot(point, x, y, None)
        low, high = point.interval
        return _Dot(point, x, y, (self._y(high), self._y(low)))

    def _y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * height_on_axis(value, self._ticks), 1)

    def _hide_overlapping_names(self) -> None:
        """Keep the name of each step, and as many others as have room."""
        named = [dot.x for dot in self.dots if dot.point.step is not None]
        for dot in reversed(self.dots):
            if dot.point.step is None:
                dot.shows_name = all(abs(dot.x - x) >= 2 * _ROOM_FOR_A_NAME for x in named)
                if dot.shows_name:
                    named.append(dot.x)


@dataclass
class _SeriesSection:
    name: str
    plots: list[tuple[Plot, str]]  # Each comes with its caption.
    metrics_left_out: int


def render_trends(result: Result, passes: Sequence[Pass], is_on_branch: Callable[[str], bool]) -> str:
    """Return the page of a watch: a chart for each metric of each series, and all the news so far."""
    all_news = [news for each in passes for news in _news_of(each)]
    sections = []
    for name, own_passes in by_series(each for each in passes if each.levels).items():
        sections.append(_series_section(name, _without_repeats(own_passes), all_news))

    warnings: list[TextLine] = list(result.notices)
    for block in trouble_blocks(result):
        if isinstance(block, Paragraph) and block.rank == Rank.ANSWER:
            warnings.append(block.line)
    last_pass = max((each.at for each in passes), default="")
    return _template("trends.html").render(
        result=result,
        last_pass=last_pass[:16].replace("T", " "),
        warnings=warnings,
        sections=sections,
        news=_news_table(all_news, is_on_branch),
    )


def _news_of(watch_pass: Pass) -> list[News]:
    if watch_pass.result and watch_pass.result.news:
        return watch_pass.result.news
    return []


def _without_repeats(passes: Sequence[Pass]) -> list[Pass]:
    """Leave out the passes that only tried open commits again, and found nothing."""
    kept = [passes[0]]
    for earlier, later in pairwise(passes):
        if _news_of(later) or later.measured != earlier.measured or later.setup != earlier.setup:
            kept.append(later)
    return kept


def _series_section(name: str, passes: Sequence[Pass], all_news: Sequence[News]) -> _SeriesSection:
    metrics: dict[str, None] = {}
    for each in reversed(passes):
        metrics |= dict.fromkeys(level.metric for level in each.levels)
    in_the_news = []
    for news in all_news:
        if news.series == name and not news.result.seeks_symptom:
            in_the_news += [change.metric for change in changes_in_news(news)]
    drawn = list(dict.fromkeys([*in_the_news, *metrics]))[:_MAX_TREND_CHARTS]
    plots = [_trend_plot(metric, passes, all_news) for metric in metrics if metric in drawn]
    return _SeriesSection(name, plots, len(metrics) - len(plots))


def _trend_plot(metric: str, passes: Sequence[Pass], all_news: Sequence[News]) -> tuple[Plot, str]:
    """Return the plot of one metric over the passes that measured it, and its caption."""
    points: list[Point] = []
    markers = []
    levels = []
    for index, each in enumerate(passes):
        if index > 0 and each.setup != passes[index - 1].setup:
            cause = what_changed(passes[index - 1].facts, each.facts).replace("`", "")
            markers.append(Marker(len(points), "series", f"A new series: {cause}"))
        for news in _news_of(each):
            markers += _news_markers(news, metric, len(points), all_news)
        level = next((level for level in each.levels if level.metric == metric), None)
        if level:
            levels.append(level)
            date, commit = _date_and_commit(each)
            points.append(
                Point(
                    len(points),
                    date,
                    level.value,
                    interval_to_show(level.interval),
                    note=commit,
                    setup=each.setup,
                )
            )

    latest = levels[-1]
    amount = f"{figure(latest.value)} {latest.unit}".strip()
    plot = Plot(one_line(metric, 100), one_line(latest.unit, 30), points, markers)
    return plot, f"now {amount}; {latest.better} is better"


def _date_and_commit(watch_pass: Pass) -> tuple[str, str]:
    """Return the date and the name of the commit that a pass measured."""
    short_hash = (watch_pass.measured or "")[:9]
    if not watch_pass.commit:
        return "", short_hash
    return one_line(watch_pass.commit.date, 24), one_line(watch_pass.commit.label or short_hash, 60)


def _news_markers(news: News, metric: str, position: int, all_news: Sequence[News]) -> list[Marker]:
    """Return a marker that links to the news in the table, or none if it is about other metrics."""
    findings = news.result.targets[0].findings
    name = CommitNames(news.result).brief(findings[0].commits[-1]) if findings else news.kind
    tooltip = f"{NEWS_TITLES[news.kind]}: {name}"
    if not news.result.seeks_symptom:  # A failure is one of every metric.
        changes = [change for change in changes_in_news(news) if change.metric == metric]
        if not changes:
            return []
        tooltip += f", {size_of(changes[0])}"
    number = next(number for number, other in enumerate(all_news, 1) if other is news)
    return [Marker(position, news.kind, tooltip, name[:12], f"#step-{number}")]


def _news_table(all_news: Sequence[News], is_on_branch: Callable[[str], bool]) -> Grid:
    """Return a row for each piece of news, the newest first."""
    fixed = set()
    rows: list[list[TextLine]] = []
    for news in reversed(all_news):
        kind = NEWS_TITLES[news.kind]
        subject = (news.series, news.result.seeks_symptom, *news.commits)
        if news.kind == "fix":
            fixed.add(subject)
        elif news.kind in ("slowdown", "failure"):
            if subject in fixed:
                kind += ", since fixed"
            elif is_on_branch(news.commits[-1]):
                kind += ", open"
            else:
                kind += ", no longer on the branch"
        issue: TextLine = ""
        if news.issue and re.fullmatch(r"https?://\S+", news.issue):
            issue = Fragment("issue", url=news.issue)
        rows.append([news.at[:10], literal(news.series), kind, _with_subject(news), issue])
    return Grid("", ["Seen", "On", "Kind", "What", ""], "lllll", rows)


def _with_subject(news: News) -> TextLine:
    line = [what_happened(news)]
    findings = news.result.targets[0].findings
    if findings:
        subject = CommitNames(news.result).commit(findings[0].commits[-1]).subject
        if subject:
            line += [" ", literal(subject)]
    return line
