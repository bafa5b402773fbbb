"""The figures that a report pastes: llama-bench's tables, and KoboldCpp's benchmark."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from perfbisect.bug_reports.text import ReportText

# A column of llama-bench's: its flag, and its name in a metric.
COLUMNS = {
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
    "dev": ("-dev", "devices"),
    "lm": ("-lm", "load_mode"),
    "embd": ("-embd", "embeddings"),
    "noh": ("--no-host", "no_host"),
    "fitt": ("-fitt", "fit_target"),
    "fitc": ("-fitc", "fit_min_ctx"),
    "poll": ("--poll", "poll"),
    "ot": ("-ot", "tensor_buft_overrides"),
    "nopo": ("-nopo", "no_op_offload"),
}
_TEST = re.compile(r"(?:pp ?(\d{1,7}))?\+?(?:tg ?(\d{1,7}))?(?: ?@ ?d(\d{1,7}))?")
_SPEED = re.compile(r"\W*(\d{1,7}(?:\.\d{1,6})?)(?![\d,])")
_KOBOLDCPP_SPEED = re.compile(r"(Processing|Generation)Speed: (\d{1,7}\.\d+)")
_PLAIN = re.compile(r"[\w ./@+,?-]{1,60}")
_MOST_TABLES = 30
_MOST_ROWS = 200

Row = dict[str, str]


@dataclass
class Table:
    first: int  # lines of the report
    last: int
    rows: list[Row] = field(default_factory=list)  # each has a test and its t/s


def tables_in(report: ReportText) -> list[Table]:
    tables = [*_bench_tables(report), *_koboldcpp_tables(report)][:_MOST_TABLES]
    for table in tables:
        del table.rows[_MOST_ROWS:]
    return [table for table in tables if table.rows]


def of_first_model(tables: Sequence[Table]) -> list[Table]:
    """A run has one model."""
    model = next((row.get("model") for table in tables for row in table.rows), None)
    kept = (replace(x, rows=[row for row in x.rows if row.get("model") in (model, None)]) for x in tables)
    return [table for table in kept if table.rows]


def alike_tables(tables: Sequence[Table]) -> list[list[Table]]:
    """Group those with the same columns. A setting has a column only if it is not the default."""
    groups = defaultdict[frozenset[str], list[Table]](list)
    for table in tables:
        groups[frozenset(table.rows[0].keys() & COLUMNS.keys())].append(table)
    return list(groups.values())


def bench_args(tables: Sequence[Table]) -> list[str]:
    """Return the flags that make every row of llama-bench's tables."""
    rows = [row for table in tables for row in table.rows if row["test"] not in ("pp", "tg")]
    tests = [found.groups() for row in rows if (found := _TEST.fullmatch(row["test"]))]
    values = {flag: [row[column] for row in rows if column in row] for column, (flag, _) in COLUMNS.items()}
    values["-p"] = [prompt for prompt, generated, _ in tests if not generated] or ["0"] * bool(tests)
    values["-n"] = [generated for prompt, generated, _ in tests if not prompt] or ["0"] * bool(tests)
    values["-d"] = [depth or "0" for *_, depth in tests] * any(depth for *_, depth in tests)
    pairs = dict.fromkeys(f"{prompt},{generated}" for prompt, generated, _ in tests if prompt and generated)
    words = [word for flag, each in values.items() if each for word in (flag, ",".join(dict.fromkeys(each)))]
    return words + [word for pair in pairs for word in ("-pg", pair)]


def speeds_of(table: Table) -> dict[str, float]:
    """Return its speeds under the names that this run gives them."""
    varied = [column for column in COLUMNS if len({row.get(column) for row in table.rows}) > 1]

    def name(row: Row) -> str:
        test = re.sub(r" ?@ ?", " @ ", re.sub(r"(?<=[pg]) ", "", row["test"]))
        return " ".join([test, *(f"{COLUMNS[x][1]}={row[x]}" for x in varied if x in row)])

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
            cells = [cell.replace(" mostly ", " ") for cell in cells]  # as older builds name a model
            # A setting that cannot be shown safely is still known to be there.
            row = {x: y if _PLAIN.fullmatch(y) else "?" for x, y in zip(header, cells, strict=False) if y}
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
