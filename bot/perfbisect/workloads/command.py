"""Run a custom project's command, and read the metrics that its config names."""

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
from perfbisect.system.files import TooLarge, read_limited
from perfbisect.system.shell import LOG_TAIL, MAX_OUTPUT, Shell, plain_text
from perfbisect.workloads.repetitions import GroupedRows, RowHistory, RowsByMetric, group_rows
from perfbisect.workloads.row_notes import RowIdentity, RowNotes
from perfbisect.workloads.rows import Row, find_rows
from perfbisect.workloads.units import conversion, in_metric_unit, in_unit_of
from perfbisect.workloads.workload import Reading, Value

MAX_ROWS = 5000
# These are window titles and links, control characters, byte order marks, and bytes that were not UTF-8.
_STRAY = re.compile(r"\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffd]")


@dataclass(frozen=True)
class _Output:
    rows: RowsByMetric
    seconds: float
    log: str


def command_line(table: WorkloadTable, args: Sequence[str]) -> str:
    """Return the config's command with the arguments appended, quoted for the shell."""
    command = (table.command or "").strip()
    return f"{command} {native.join_words(args)}".rstrip()


def launch_command(
    table: WorkloadTable,
    folder: Path,
    shell: Shell,
    timeout: float,
    args: Sequence[str],
    history: RowHistory | None = None,
    build: str = "",
) -> Reading:
    """Launch the command once in `folder`. Raise `Broken` unless every metric has a believable value.

    `history` learns from the launch, which is one of `build`. Without it, this launch alone names the rows.
    """
    output = _run(table, folder, shell, timeout, args)
    is_settled = True
    if history:
        is_settled = history.learn((build, *args), output.rows)

    values: dict[str, Value] = {}
    notes = RowNotes()
    for metric in table.metrics:
        with _blaming(metric, output.log):
            if metric.wall_time:
                _check_believable(metric, output.seconds)
                values[metric.name] = Value(output.seconds, metric.unit, metric.better)
            else:
                rows = output.rows[metric.name]
                grouped = history.group(metric.name, rows) if history else group_rows(rows)
                values |= _values(metric, grouped, notes)
    return Reading(values, is_settled=is_settled, row_notes=notes)


def _run(table: WorkloadTable, folder: Path, shell: Shell, timeout: float, args: Sequence[str]) -> _Output:
    file_names = dict.fromkeys(metric.file for metric in table.metrics if metric.file)
    for name in file_names:
        _remove_old_file(folder, name)
    finished = shell.run(command_line(table, args), folder, timeout=timeout).checked("the workload")

    printed = _STRAY.sub("", f"{finished.stdout}\n{finished.stderr}")
    written = {name: _read_file(folder, name, finished.log) for name in file_names}
    log = finished.log
    for name, text in written.items():
        log += f"\n$ cat {name}\n{text[-LOG_TAIL:]}"

    texts = [printed, *written.values()]
    if table.must_match and not any(re.search(table.must_match, text, re.MULTILINE) for text in texts):
        raise Broken(f"the output lacks `{table.must_match}` (must_match)", log)
    rows = {}
    for metric in table.metrics:
        if not metric.wall_time:
            with _blaming(metric, log):
                rows[metric.name] = _required_rows(metric, written[metric.file] if metric.file else printed)
    return _Output(rows, finished.seconds, log)


@contextmanager
def _blaming(metric: MetricTable, log: str) -> Iterator[None]:
    """Turn a `ValueError` from reading a metric into a failed launch that names the metric."""
    try:
        yield
    except ValueError as error:
        raise Broken(f"metric `{metric.name}`: {error}", log) from error


def _remove_old_file(folder: Path, name: str) -> None:
    """Remove a metric's file, or a launch that writes nothing would be given the last one's figures."""
    path = folder / name
    if not path.parent.resolve().is_relative_to(folder.resolve()):
        raise Broken(f"`{name}` leads out of the build's folder through a link")
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise Broken(f"the old `{name}` cannot be removed: {error.strerror}") from error


def _read_file(folder: Path, name: str, log: str) -> str:
    path = folder / name
    if not path.is_file():
        raise Broken(f"the workload did not write `{name}`", log)
    try:
        content = read_limited(path, MAX_OUTPUT)
    except TooLarge as error:
        raise Broken(f"`{name}` is larger than {MAX_OUTPUT >> 20} MiB", log) from error
    return _STRAY.sub("", plain_text(content))


def _required_rows(metric: MetricTable, text: str) -> list[Row]:
    rows = find_rows(metric, text)
    if rows:
        return rows
    if metric.pattern:
        wanted = f"the pattern `{' '.join(metric.pattern.splitlines())}`"
    else:
        wanted = f"the JSON path `{'.'.join(metric.json_path or ())}`"
    source = f"`{metric.file}`" if metric.file else "the output"
    raise ValueError(f"{wanted} matches nothing in {source}")


def _values(metric: MetricTable, grouped: GroupedRows, notes: RowNotes) -> dict[str, Value]:
    """Return the median of each group of repetitions by its full name, and add to `notes`."""
    if len(grouped.groups) > MAX_ROWS:
        raise ValueError(f"it has more than {MAX_ROWS} rows; label them by their settings only")
    notes.summaries.update(_full_name(metric, labels) for labels in grouped.summaries)
    values = {}
    for group in grouped.groups:
        name = _full_name(metric, group.name)
        stem = _full_name(metric, group.labels)
        notes.identities[name] = RowIdentity(
            stem, group.marks, group.distinguishing, len(group.rows), group.is_mixed
        )
        # Harnesses print a zero for what did not run, or failed.
        measured = [_value(metric, row, group.name) for row in group.rows if row.number]
        if measured:
            values[name] = _median(metric, measured)
        elif metric.better == "lower":
            notes.zeros.add(name)
    if not values:
        raise ValueError("0 is not a measurement: every value that was printed is zero")
    return values


def _full_name(metric: MetricTable, labels: str) -> str:
    return f"{metric.name}:{labels}" if labels else metric.name


def _value(metric: MetricTable, row: Row, labels: str) -> Value:
    _check_positive(row.number, labels)
    number = row.number
    printed = Value(float(number), metric.unit, metric.better, number.last_digit, printed_unit=row.unit)
    value = in_metric_unit(printed)
    _check_believable(metric, value.amount, labels)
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


def _check_believable(metric: MetricTable, amount: float, labels: str = "") -> None:
    _check_positive(amount, labels)
    if metric.plausible:
        low, high = metric.plausible
        if not low <= amount <= high:
            raise ValueError(f"{_shown(amount, labels)} is outside its plausible range, {low:g} to {high:g}")


def _check_positive(amount: float, labels: str) -> None:
    if not math.isfinite(amount):
        raise ValueError(f"{_shown(amount, labels)} is not a finite number")
    if amount <= 0:
        sign = "negative" if amount else "zero"
        raise ValueError(f"{_shown(amount, labels)} is not a measurement: it is {sign}")


def _shown(amount: float, labels: str) -> str:
    return f"{amount:.10g} in row `{labels}`" if labels else f"{amount:.10g}"
