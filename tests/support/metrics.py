"""Read a custom metric from text that a benchmark might print."""

from pathlib import Path
from types import SimpleNamespace

from perfbisect.config import WorkloadTable
from perfbisect.workloads.command import launch_command


def read_values(text, **metric):
    """Return the values of a metric named `m`. No process is started, so thousands of texts take no time."""
    finished = SimpleNamespace(stdout=text, stderr="", seconds=1, log=text, checked=lambda _: finished)
    shell = SimpleNamespace(run=lambda *_, **__: finished)
    table = {"command": "bench", "metrics": [{"name": "m", "better": "lower", **metric}]}
    return launch_command(WorkloadTable.model_validate(table), Path(), shell, 20, ()).values
