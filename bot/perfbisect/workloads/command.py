"""A custom project's workload: run its command, and read the metrics that its config names."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from perfbisect.config.workload import MetricTable, WorkloadTable
from perfbisect.errors import Broken
from perfbisect.system.native import native
from perfbisect.system.shell import LOG_TAIL, MAX_OUTPUT, Shell, plain_text
from perfbisect.workloads.rows import find_rows
from perfbisect.workloads.workload import Reading, Value

MAX_ROWS = 5000
# Window titles and links, control characters, byte order marks, and bytes that were not UTF-8.
_STRAY = re.compile(r"\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f\ufeff\ufffd]")


def command_line(table: WorkloadTable, args: Sequence[str]) -> str:
    return f"{(table.command or '').strip()} {native.join_words(args)}".rstrip()


def launch_command(
    table: WorkloadTable, folder: Path, shell: Shell, timeout: float, args: Sequence[str]
) -> Reading:
    """One launch in `folder`. Raises `Broken` unless every metric has a believable value."""
    files = {metric.file: _cleared(folder, metric.file) for metric in table.metrics if metric.file}
    finished = shell.run(command_line(table, args), folder, timeout=timeout).checked("the workload")
    output = _STRAY.sub("", f"{finished.stdout}\n{finished.stderr}")
    written = {name: _STRAY.sub("", _read(name, path, finished.log)) for name, path in files.items()}
    log = finished.log + "".join(f"\n$ cat {name}\n{text[-LOG_TAIL:]}" for name, text in written.items())

    texts = [output, *written.values()]
    if table.must_match and not any(re.search(table.must_match, text, re.MULTILINE) for text in texts):
        raise Broken(f"the output lacks `{table.must_match}` (must_match)", log)
    values: dict[str, Value] = {}
    for metric in table.metrics:
        try:
            if metric.wall_time:
                values[metric.name] = Value(_believable(metric, finished.seconds), metric.unit, metric.better)
            else:
                values |= _values(metric, written[metric.file] if metric.file else output)
        except ValueError as error:
            raise Broken(f"metric `{metric.name}`: {error}", log) from error
    return Reading(values)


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


def _values(metric: MetricTable, text: str) -> dict[str, Value]:
    """One value for each set of labels. Rows with equal labels are repetitions, and give their median."""
    repetitions = defaultdict(list)
    for labels, amount in find_rows(metric, text):
        row = ",".join(f"{key}={label}" for key, label in labels.items())
        _believable(metric, amount, row)
        repetitions[f"{metric.name}:{row}" if row else metric.name].append(amount)
        if len(repetitions) > MAX_ROWS:
            raise ValueError(f"it has more than {MAX_ROWS} rows; label them by their settings only")
    if not repetitions:
        pattern, path = " ".join((metric.pattern or "").splitlines()), ".".join(metric.json_path or ())
        wanted = f"the pattern `{pattern}`" if pattern else f"the JSON path `{path}`"
        raise ValueError(f"{wanted} matches nothing in {f'`{metric.file}`' if metric.file else 'the output'}")
    return {
        name: Value(
            float(statistics.median(rows)), metric.unit, metric.better, min(row.last_digit for row in rows)
        )
        for name, rows in repetitions.items()
    }


def _believable(metric: MetricTable, amount: float, row: str = "") -> float:
    shown = f"{amount:.10g} in row `{row}`" if row else f"{amount:.10g}"
    if not math.isfinite(amount):
        raise ValueError(f"{shown} is not a finite number")
    if amount <= 0:
        raise ValueError(f"{shown} is not a measurement: it is {'negative' if amount else 'zero'}")
    if metric.plausible and not metric.plausible[0] <= amount <= metric.plausible[1]:
        low, high = metric.plausible
        raise ValueError(f"{shown} is outside its plausible range, {low:g} to {high:g}")
    return amount
