"""A custom project's workload: run its command, and read the metrics that its config names."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from perfbisect.config import MetricTable, WorkloadTable
from perfbisect.errors import Broken
from perfbisect.system import native
from perfbisect.system.shell import LOG_TAIL, MAX_OUTPUT, Shell, plain_text
from perfbisect.workloads.recurring import Recurring, Rows
from perfbisect.workloads.repetitions import sort_rows
from perfbisect.workloads.row_notes import Identity, RowNotes
from perfbisect.workloads.rows import Row, find_rows
from perfbisect.workloads.units import conversion, in_metric_unit, in_unit_of
from perfbisect.workloads.workload import Reading, Value

MAX_ROWS = 5000
# Window titles and links, control characters, byte order marks, and bytes that were not UTF-8.
_STRAY = re.compile(r"\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffd]")


def command_line(table: WorkloadTable, args: Sequence[str]) -> str:
    return f"{(table.command or '').strip()} {native.join_words(args)}".rstrip()


@dataclass(frozen=True)
class _Output:
    rows: Rows
    seconds: float
    log: str


def launch_command(
    table: WorkloadTable,
    folder: Path,
    shell: Shell,
    timeout: float,
    args: Sequence[str],
    recurring: Recurring | None = None,
    build: str = "",
) -> Reading:
    """One launch in `folder`. Raises `Broken` unless every metric has a believable value.

    `recurring` learns from it. Without that, the rows are named by this launch alone.
    """
    output = _run(table, folder, shell, timeout, args)
    is_settled = not recurring or recurring.learn((build, *args), output.rows)
    values: dict[str, Value] = {}
    notes = RowNotes()
    for metric in table.metrics:
        with _reading(metric, output.log):
            if metric.wall_time:
                values[metric.name] = Value(_believable(metric, output.seconds), metric.unit, metric.better)
            else:
                values |= _values(metric, output.rows[metric.name], recurring, notes)
    return Reading(values, notes.as_settings(), is_settled=is_settled)


def _run(table: WorkloadTable, folder: Path, shell: Shell, timeout: float, args: Sequence[str]) -> _Output:
    files = {metric.file: _cleared(folder, metric.file) for metric in table.metrics if metric.file}
    finished = shell.run(command_line(table, args), folder, timeout=timeout).checked("the workload")
    output = _STRAY.sub("", f"{finished.stdout}\n{finished.stderr}")
    written = {name: _STRAY.sub("", _read(name, path, finished.log)) for name, path in files.items()}
    log = finished.log + "".join(f"\n$ cat {name}\n{text[-LOG_TAIL:]}" for name, text in written.items())

    texts = [output, *written.values()]
    if table.must_match and not any(re.search(table.must_match, text, re.MULTILINE) for text in texts):
        raise Broken(f"the output lacks `{table.must_match}` (must_match)", log)
    rows = {}
    for metric in table.metrics:
        if not metric.wall_time:
            with _reading(metric, log):
                rows[metric.name] = _rows(metric, written[metric.file] if metric.file else output)
    return _Output(rows, finished.seconds, log)


@contextmanager
def _reading(metric: MetricTable, log: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Broken(f"metric `{metric.name}`: {error}", log) from error


def _cleared(folder: Path, name: str) -> Path:
    """The folder is reused, so a launch that writes nothing would be given the last one's figures."""
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        raise Broken(f"`{name}` leads out of the build's folder through a link")
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise Broken(f"the old `{name}` cannot be removed: {error.strerror}") from error
    return path


def _read(name: str, path: Path, log: str) -> str:
    if not path.is_file():
        raise Broken(f"the workload did not write `{name}`", log)
    if path.stat().st_size > MAX_OUTPUT:
        raise Broken(f"`{name}` is larger than {MAX_OUTPUT >> 20} MiB", log)
    return plain_text(path.read_bytes())


def _rows(metric: MetricTable, text: str) -> list[Row]:
    rows = find_rows(metric, text)
    if not rows:
        pattern, path = " ".join((metric.pattern or "").splitlines()), ".".join(metric.json_path or ())
        wanted = f"the pattern `{pattern}`" if pattern else f"the JSON path `{path}`"
        raise ValueError(f"{wanted} matches nothing in {f'`{metric.file}`' if metric.file else 'the output'}")
    return rows


def _values(
    metric: MetricTable, rows: Sequence[Row], recurring: Recurring | None, notes: RowNotes
) -> dict[str, Value]:
    """Return one value for each thing measured, and add to `notes`. Repetitions give their median."""
    found = sort_rows(recurring.without_passing_words(rows) if recurring else rows)
    things = found.things
    if recurring:
        things = [part for thing in things for part in recurring.parted(metric.name, thing)]
    if len(things) > MAX_ROWS:
        raise ValueError(f"it has more than {MAX_ROWS} rows; label them by their settings only")
    notes.summaries.update(_name(metric, labels) for labels in found.summaries)
    values = {}
    for thing in things:
        name, stem = _name(metric, thing.name), _name(metric, thing.labels)
        notes.identities[name] = Identity(stem, thing.marks, thing.telling, len(thing.rows), thing.is_mixed)
        # Harnesses print a zero for what did not run, or failed.
        if measured := [_value(metric, row, thing.name) for row in thing.rows if row.number]:
            values[name] = _median(metric, measured)
        elif metric.better == "lower":
            notes.zeros.add(name)
    if not values:
        raise ValueError("0 is not a measurement: every value that was printed is zero")
    return values


def _name(metric: MetricTable, labels: str) -> str:
    return f"{metric.name}:{labels}" if labels else metric.name


def _value(metric: MetricTable, row: Row, labels: str) -> Value:
    _check_positive(row.number, labels)
    printed = Value(
        float(row.number), metric.unit, metric.better, row.number.last_digit, printed_unit=row.unit
    )
    value = in_metric_unit(printed)
    _believable(metric, value.amount, labels)
    return value


def _median(metric: MetricTable, values: Sequence[Value]) -> Value:
    first = values[0]
    converted = sorted((in_unit_of(first, value) for value in values), key=lambda value: value.amount)
    middle = converted[len(converted) // 2]
    last_digit = min(value.last_digit for value in converted if value.printed_unit == middle.printed_unit)
    amount = statistics.median(value.amount for value in converted)
    # The printed unit goes with the amount, unless that was converted to the metric's.
    printed_unit = middle.printed_unit if conversion(first.printed_unit, metric.unit) else first.printed_unit
    return replace(first, amount=amount, last_digit=last_digit, printed_unit=printed_unit)


def _believable(metric: MetricTable, amount: float, labels: str = "") -> float:
    _check_positive(amount, labels)
    if metric.plausible and not metric.plausible[0] <= amount <= metric.plausible[1]:
        low, high = metric.plausible
        raise ValueError(f"{_shown(amount, labels)} is outside its plausible range, {low:g} to {high:g}")
    return amount


def _check_positive(amount: float, labels: str) -> None:
    if not math.isfinite(amount):
        raise ValueError(f"{_shown(amount, labels)} is not a finite number")
    if amount <= 0:
        sign = "negative" if amount else "zero"
        raise ValueError(f"{_shown(amount, labels)} is not a measurement: it is {sign}")


def _shown(amount: float, labels: str) -> str:
    return f"{amount:.10g} in row `{labels}`" if labels else f"{amount:.10g}"
