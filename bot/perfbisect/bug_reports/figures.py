"""Whose figures a report's tables hold. A table is a version's only if that version is printed with it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from perfbisect.bug_reports.ends import Ends
from perfbisect.bug_reports.mentions import Form
from perfbisect.bug_reports.reading import Reading
from perfbisect.bug_reports.tables import Table, speeds_of
from perfbisect.bug_reports.text import ReportText
from perfbisect.bug_reports.versions import Version
from perfbisect.result import Reported

_BUILD_LINE = re.compile(r"\W*build: [0-9a-f]+ \(\d+\)")
_GENERATED = re.compile(
    r"(?<!prompt) eval time += .*?(\d+\.\d+) tokens per second|generate:[^)]*?(\d+\.\d+)t/s"
)
_PROMPTED = re.compile(r"prompt eval time += [^/]*/ +(\d+) tokens.*?(\d+\.\d+) tokens per second")
_BUILD_LINE_WITHIN = 3  # lines
_CAPTION_WITHIN = 25  # lines
_LONGEST_CAPTION = 80


def speeds_by_version(
    report: ReportText, tables: Sequence[Table], versions: Sequence[Version]
) -> dict[Version, dict[str, float]]:
    """A version with two figures for one test has none, since what set them apart is not known."""
    on_line = defaultdict[int, set[Version]](set)
    for version in versions:
        for mention in version.mentions:
            on_line[mention.line].add(version)
    owners = [_by_build_line(report, table, on_line) for table in tables]
    if not any(owners):
        owners = [_by_caption(report, table, tables, on_line) for table in tables]
        # Names that stand below their tables would each be given to the next one.
        if owners[:1] == [None]:
            return {}
    figures = defaultdict[Version, list[tuple[str, float]]](list)
    for table, owner in zip(tables, owners, strict=True):
        if owner:
            figures[owner] += speeds_of(table).items()
    return {version: dict(speeds) for version, speeds in figures.items() if len(dict(speeds)) == len(speeds)}


def logged_speeds(report: ReportText, versions: Sequence[Version]) -> dict[Version, dict[str, float]]:
    """A log's timings are of the version that is printed above them. They tell only which end is slow."""
    printed = {x.line: version for version in versions for x in version.mentions if x.form == Form.PRINTED}
    speeds = defaultdict[Version, defaultdict[str, list[float]]](lambda: defaultdict(list))
    owner = None
    for number, (above, line) in enumerate(pairwise(report.lines), 1):
        if (above.field, above.is_fenced) != (line.field, line.is_fenced):
            owner = None
        owner = printed.get(number, owner)
        text = f" {line.text[:400].lower()}"
        if owner and (found := _PROMPTED.search(text)):
            speeds[owner][f"pp{found[1]}"].append(float(found[2]))
        elif owner and (found := _GENERATED.search(text)):
            speeds[owner]["tg"].append(float(found[1] or found[2]))
    return {version: {test: median(each) for test, each in own.items()} for version, own in speeds.items()}


def read_figures(
    tables: Sequence[Table], measured: dict[Version, dict[str, float]], ends: Ends, reading: Reading
) -> None:
    before = measured.get(ends.good, {}) if ends.good else {}
    after = measured.get(ends.bad, {}) if ends.bad else {}
    for metric in before | after:
        reading.reported.append(Reported(metric=metric, before=before.get(metric), after=after.get(metric)))
    if sum(len(table.rows) for table in tables) > len(before) + len(after):
        reading.notices.append("Not used: figures that are not surely of GOOD or BAD with this model.")


def _by_build_line(report: ReportText, table: Table, on_line: dict[int, set[Version]]) -> Version | None:
    below = report.lines[table.last + 1 : table.last + 1 + _BUILD_LINE_WITHIN]
    for number, line in enumerate(below, table.last + 1):
        if _BUILD_LINE.match(line.text):
            return _only(on_line[number])
    return None


def _by_caption(
    report: ReportText, table: Table, tables: Sequence[Table], on_line: dict[int, set[Version]]
) -> Version | None:
    """Return the version on the nearest line above, if that is short and no sentence stands between."""
    previous = max((other.last for other in tables if other.last < table.first), default=0)
    for number in range(table.first - 1, max(previous, table.first - _CAPTION_WITHIN), -1):
        line = report.lines[number]
        if line.field != report.lines[table.first].field or _BUILD_LINE.match(line.text):
            break
        if on_line[number]:
            return _only(on_line[number]) if len(line.text) <= _LONGEST_CAPTION else None
        if line.is_prose and line.text.strip() and not re.search(r" --?[a-z]|^\w+:|^\W+$", line.text):
            break
    return None


def _only(versions: set[Version]) -> Version | None:
    return next(iter(versions)) if len(versions) == 1 else None
