"""The figures that a report pastes: llama-bench's tables, and KoboldCpp's benchmark."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean

from perfbisect.bug_reports.text import ReportText
from perfbisect.bug_reports.versions import Version
from perfbisect.result import Reported

# A column of llama-bench's: its flag, and its name in a metric.
_SETTINGS = {
    "ngl": ("-ngl", "n_gpu_layers"),
    "n_cpu_moe": ("-ncmoe", "n_cpu_moe"),
    "n_batch": ("-b", "n_batch"),
    "n_ubatch": ("-ub", "n_ubatch"),
    "threads": ("-t", "n_threads"),
    "type_k": ("-ctk", "type_k"),
    "type_v": ("-ctv", "type_v"),
    "sm": ("-sm", "split_mode"),
    "main_gpu": ("-mg", "main_gpu"),
    "nkvo": ("-nkvo", "no_kv_offload"),
    "fa": ("-fa", "flash_attn"),
    "ts": ("-ts", "tensor_split"),
    "mmap": ("-mmp", "use_mmap"),
}
_STATED = re.compile(rf"(?<![\w-])({'|'.join(_SETTINGS)})=(\w{{1,10}})\b")
_TEST = re.compile(r"(?:pp ?(\d{1,7}))?\+?(?:tg ?(\d{1,7}))?(?: ?@ ?d(\d{1,7}))?")
_SPEED = re.compile(r"\W*(\d{1,7}(?:\.\d{1,6})?)(?![\d,])")
_KOBOLDCPP_SPEED = re.compile(r"(Processing|Generation)Speed: (\d{1,7}\.\d+)")
_SAYS_BEFORE = re.compile(r"\b(before|old(er)?|good|previous|prior|pre)\b", re.I)
_SAYS_AFTER = re.compile(r"\b(after|new(er)?|bad|current|latest|post)\b", re.I)
_MOST_TABLES, _MOST_ROWS = 30, 200
_BUILD_LINE_WITHIN, _CAPTION_WITHIN = 3, 25  # lines

Row = dict[str, str]


@dataclass
class Table:
    first: int  # lines of the report
    last: int
    rows: list[Row] = field(default_factory=list)  # each has a test and its t/s


def tables_in(report: ReportText) -> list[Table]:
    """Of the first model only: a run has one."""
    tables = [*_bench_tables(report), *_koboldcpp_tables(report)][:_MOST_TABLES]
    model = next((row.get("model") for table in tables for row in table.rows), None)
    for table in tables:
        table.rows = [row for row in table.rows if row.get("model") in (model, None)][:_MOST_ROWS]
    return [table for table in tables if table.rows]


def bench_args(tables: Sequence[Table]) -> list[str]:
    """The flags that made the first table."""
    rows = tables[0].rows if tables and tables[0].rows[0]["test"] not in ("pp", "tg") else []
    tests = [found.groups() for row in rows if (found := _TEST.fullmatch(row["test"]))]
    values = {flag: [row[column] for row in rows if column in row] for column, (flag, _) in _SETTINGS.items()}
    values["-p"] = [prompt for prompt, generated, _ in tests if not generated] or ["0"] * bool(tests)
    values["-n"] = [generated for prompt, generated, _ in tests if not prompt] or ["0"] * bool(tests)
    values["-d"] = [depth or "0" for *_, depth in tests] * any(depth for *_, depth in tests)
    pairs = dict.fromkeys(f"{prompt},{generated}" for prompt, generated, _ in tests if prompt and generated)
    words = [word for flag, each in values.items() if each for word in (flag, ",".join(dict.fromkeys(each)))]
    return words + [word for pair in pairs for word in ("-pg", pair)]


def stated_args(report: ReportText) -> list[str]:
    """Of the first line that gives settings by llama-bench's column names, as in `fa=1, ngl=99`."""
    stated = (_STATED.findall(line.text) for line in report.lines if not line.is_fenced)
    pairs = next((each for each in stated if len(each) > 1), [])
    return [word for column, value in pairs for word in (_SETTINGS[column][0], value)]


def version_of(table: Table, versions: Sequence[Version], tables: Sequence[Table]) -> Version | None:
    """By the build line below it, or else by the nearest name above it that is not another table's."""
    at = {mention.line: version for version in versions for mention in version.mentions}
    builds = {x.line for version in versions for x in version.mentions if x.is_printed}
    earlier = max(
        (other.last + _BUILD_LINE_WITHIN for other in tables if other.last < table.first), default=-1
    )
    below = (line for line in range(table.last + 1, table.last + 1 + _BUILD_LINE_WITHIN) if line in builds)
    above = range(table.first - 1, max(earlier - _BUILD_LINE_WITHIN, table.first - _CAPTION_WITHIN), -1)
    captions = (line for line in above if line in at and not (line in builds and line <= earlier))
    line = next(below, next(captions, None))
    is_one = line is not None and sum(any(x.line == line for x in each.mentions) for each in versions) == 1
    return at[line] if line is not None and is_one else None


def figures(report: ReportText, tables: Sequence[Table], versions: Sequence[Version]) -> list[Reported]:
    speeds = [_speeds(table) for table in tables]
    if len(tables) < 2:
        is_before = any(_is_before(report, table) for table in tables)
        side = "before" if is_before else "after"
        return [Reported.model_validate({"metric": x, side: y}) for each in speeds for x, y in each.items()]
    ages = [version.age if (version := version_of(table, versions, tables)) else None for table in tables]
    if None in ages or len(set(ages)) < 2:
        ages = [-round(1e6 * _level(each, speeds)) for each in speeds]  # the report is of a slowdown
    oldest, *_, newest = (speeds[at] for at in sorted(range(len(tables)), key=lambda at: ages[at] or 0))
    return [Reported(metric=x, before=oldest.get(x), after=newest.get(x)) for x in {**oldest, **newest}]


def _level(table: dict[str, float], tables: Sequence[dict[str, float]]) -> float:
    def usual(metric: str) -> float:
        return fmean(math.log(each[metric]) for each in tables if metric in each)

    return fmean(math.log(speed) - usual(metric) for metric, speed in table.items())


def _is_before(report: ReportText, table: Table) -> bool:
    for line in reversed(report.lines[max(0, table.first - _CAPTION_WITHIN) : table.first]):
        if _SAYS_BEFORE.search(line.text) or _SAYS_AFTER.search(line.text):
            return not _SAYS_AFTER.search(line.text)
    return False


def _speeds(table: Table) -> dict[str, float]:
    """Under the names that this run gives them."""
    varied = [column for column in _SETTINGS if len({row.get(column) for row in table.rows}) > 1]

    def name(row: Row) -> str:
        test = re.sub(r" ?@ ?", " @ ", re.sub(r"(?<=[pg]) ", "", row["test"]))
        return " ".join([test, *(f"{_SETTINGS[x][1]}={row[x]}" for x in varied if x in row)])

    return {name(row): float(row["t/s"]) for row in table.rows}


def _bench_tables(report: ReportText) -> Iterator[Table]:
    for has_cells, group in groupby(enumerate(report.lines), key=lambda each: each[1].text.count("|") > 1):
        lines = list(group) if has_cells else []
        header: list[str] = []
        columns: dict[int, Table] = {}  # compare-llama-bench.py gives each commit a column
        for number, line in lines:
            cells = [cell.strip(" *`") for cell in line.text.strip().strip("|").split("|")]
            if "test" in map(str.lower, cells):
                yield from (table for table in columns.values() if table.rows)
                header = [cell.lower() for cell in cells]
                columns = {at: Table(number, lines[-1][0]) for at, x in enumerate(header) if "t/s" in x}
            row = {x: y for x, y in zip(header, cells, strict=False) if re.fullmatch(r"[\w ./@+,-]{1,60}", y)}
            for at, table in columns.items() if len(cells) == len(header) and row.get("test") else ():
                speed = _SPEED.match(cells[at])
                if (
                    speed
                    and float(speed[1])
                    and re.match("pp|tg", row["test"])
                    and _TEST.fullmatch(row["test"])
                ):
                    table.rows.append(row | {"t/s": speed[1]})
        yield from (table for table in columns.values() if table.rows)


def _koboldcpp_tables(report: ReportText) -> Iterator[Table]:
    found = ((at, x) for at, line in enumerate(report.lines) for x in _KOBOLDCPP_SPEED.finditer(line.text))
    table = None
    for at, speed in found:
        is_first = speed[1] == "Processing"
        if is_first or not table:
            yield (table := Table(at, at))
        table.last = at
        table.rows += [{"test": "pp" if is_first else "tg", "t/s": speed[2]}] * bool(float(speed[2]))
