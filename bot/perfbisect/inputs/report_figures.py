"""Gives the speeds in a report's tables and logs to versions. A figure counts only beside its version."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

from perfbisect.inputs.mentions import Form
from perfbisect.inputs.report_reading import ReportReading
from perfbisect.inputs.report_text import ReportText, Vocabulary
from perfbisect.inputs.report_versions import LINES_TO_A_CAPTION, Version
from perfbisect.result import Reported

_BUILD_LINE = re.compile(r"\W*build: [0-9a-f]+ \(\d+\)")
_NO_SENTENCE = re.compile(r" --?[a-z]|^\w+:|^\W+$")
_LINES_TO_A_BUILD_LINE = 3
_LONGEST_CAPTION = 80
_MOST_TABLES = 30
_MOST_ROWS = 200

# For each version, these are its speeds by the name of the metric.
Speeds = dict[Version, dict[str, float]]


@dataclass(frozen=True)
class ReportedRow:
    test: str  # This is as it was printed, such as "pp 512" or "tg128 @ d4096".
    speed: float
    model: str | None = None
    backend: str | None = None
    settings: dict[str, str] = field(default_factory=dict)  # These have the names that a metric gives them.


@dataclass
class ReportedTable:
    first_line: int
    last_line: int
    rows: list[ReportedRow] = field(default_factory=list)

    def speeds(self) -> dict[str, float]:
        """Return the speeds under the names that a run gives them: the test, and the settings that vary."""
        speeds = {}
        for row in self.rows:
            test = re.sub(r"(?<=[pg]) ", "", row.test)
            words = [re.sub(r" ?@ ?", " @ ", test)]
            for setting, value in row.settings.items():
                if any(other.settings.get(setting) != value for other in self.rows):
                    words.append(f"{setting}={value}")
            speeds[" ".join(words)] = row.speed
        return speeds


def within_limits(tables: Sequence[ReportedTable]) -> list[ReportedTable]:
    """Return the first tables with their first rows, and none that is empty."""
    return [replace(table, rows=table.rows[:_MOST_ROWS]) for table in tables[:_MOST_TABLES] if table.rows]


def of_first_model(tables: Sequence[ReportedTable]) -> list[ReportedTable]:
    """Return the tables without the rows of other models, since a run has one model."""
    if not tables:
        return []
    model = tables[0].rows[0].model
    kept = []
    for table in tables:
        if rows := [row for row in table.rows if row.model in (model, None)]:
            kept.append(replace(table, rows=rows))
    return kept


def speeds_in_tables(
    report: ReportText, tables: Sequence[ReportedTable], versions: Sequence[Version]
) -> Speeds:
    """Return the speeds of each version that a build line or a caption gives a table to."""
    on_line = defaultdict[int, set[Version]](set)
    for version in versions:
        for mention in version.mentions:
            on_line[mention.line].add(version)
    owners = [_owner_by_build_line(report, table, on_line) for table in tables]
    if not any(owners):
        owners = [_owner_by_caption(report, table, tables, on_line) for table in tables]
        # Names that stand below their tables would each be given to the next one.
        if owners and not owners[0]:
            return {}

    figures = defaultdict[Version, list[tuple[str, float]]](list)
    for table, owner in zip(tables, owners, strict=True):
        if owner:
            figures[owner] += table.speeds().items()
    # A version with two figures for one test gets none, since what set them apart is not known.
    return {version: dict(pairs) for version, pairs in figures.items() if len(dict(pairs)) == len(pairs)}


def _owner_by_build_line(
    report: ReportText, table: ReportedTable, on_line: Mapping[int, set[Version]]
) -> Version | None:
    start = table.last_line + 1
    for number, line in enumerate(report.lines[start : start + _LINES_TO_A_BUILD_LINE], start):
        if _BUILD_LINE.match(line.text):
            return _only_one(on_line[number])
    return None


def _owner_by_caption(
    report: ReportText,
    table: ReportedTable,
    tables: Sequence[ReportedTable],
    on_line: Mapping[int, set[Version]],
) -> Version | None:
    """Return the version on the nearest line above, if that is short and no sentence stands between."""
    start = table.first_line
    end_of_previous = max((other.last_line for other in tables if other.last_line < start), default=0)
    for number in range(start - 1, max(end_of_previous, start - LINES_TO_A_CAPTION), -1):
        line = report.lines[number]
        if line.field != report.lines[start].field or _BUILD_LINE.match(line.text):
            break
        if on_line[number]:
            return _only_one(on_line[number]) if len(line.text) <= _LONGEST_CAPTION else None
        if line.is_prose and line.text.strip() and not _NO_SENTENCE.search(line.text):
            break
    return None


def _only_one(versions: set[Version]) -> Version | None:
    return next(iter(versions)) if len(versions) == 1 else None


def speeds_in_logs(report: ReportText, versions: Sequence[Version]) -> Speeds:
    """Return the median timings below each version that a log prints. They tell only which end is slow."""
    printed_on_line = {}
    for version in versions:
        for mention in version.mentions:
            if mention.form == Form.PRINTED:
                printed_on_line[mention.line] = version

    timings = defaultdict[Version, defaultdict[str, list[float]]](lambda: defaultdict(list))
    owner = None
    for number, (above, line) in enumerate(pairwise(report.lines), 1):
        if (above.field, above.is_fenced) != (line.field, line.is_fenced):
            owner = None
        owner = printed_on_line.get(number, owner)
        if not owner:
            continue
        if timing := _timing_in(f" {line.text[:400].lower()}", report.vocabulary):
            test, speed = timing
            timings[owner][test].append(speed)

    medians = {}
    for version, by_test in timings.items():
        medians[version] = {test: median(speeds) for test, speeds in by_test.items()}
    return medians


def _timing_in(text: str, vocabulary: Vocabulary) -> tuple[str, float] | None:
    for pattern in vocabulary.prompt_speeds:
        if found := re.search(pattern, text):
            return f"pp{found[1]}", float(found[2])
    for pattern in vocabulary.generation_speeds:
        if found := re.search(pattern, text):
            return "tg", float(found[1])
    return None


def read_figures(
    tables: Sequence[ReportedTable],
    measured: Speeds,
    good: Version | None,
    bad: Version | None,
    reading: ReportReading,
) -> None:
    """Add the speeds of the two ends to the reading, and a notice if the tables hold others."""
    before = measured.get(good, {}) if good else {}
    after = measured.get(bad, {}) if bad else {}
    for metric in before | after:
        reading.reported.append(Reported(metric=metric, before=before.get(metric), after=after.get(metric)))
    if sum(len(table.rows) for table in tables) > len(before) + len(after):
        reading.notices.append("Not used: figures that are not surely of GOOD or BAD with this model.")
