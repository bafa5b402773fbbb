"""Load time and memory: what a launch costs besides its speed."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

import psutil

from perfbisect.errors import BadInput
from perfbisect.lab.gpus import vram_used
from perfbisect.lab.targets import Target
from perfbisect.workloads.reading import Value

RESOURCE_METRICS = ("load_time", "peak_ram", "peak_vram")
_MIB = 1024 * 1024


def wanted_resources(target: Target, metric: str | None, all_metrics: bool) -> tuple[str, ...]:
    """Only those asked for: watching memory takes processor time from the workload."""
    if metric == "peak_vram" and target.backend == "cpu":
        raise BadInput(f"Target {target.name} runs on the CPU and uses no VRAM. Use --metric peak_ram.")
    return tuple(name for name in RESOURCE_METRICS if all_metrics or name == metric)


def family(pid: int) -> set[int]:
    """A process and all its descendants."""
    try:
        return {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
    except psutil.Error:
        return {pid}


class MemoryWatch:
    """Call it often with a pid. It keeps the most that the process and its descendants held together."""

    def __init__(self, target: Target, metrics: Collection[str]) -> None:
        self._target = target
        self._peaks = {name: 0 for name in ("peak_ram", "peak_vram") if name in metrics}
        if target.backend == "cpu":
            self._peaks.pop("peak_vram", None)

    def __call__(self, pid: int) -> None:
        pids = family(pid) if self._peaks else set()
        for name, peak in self._peaks.items():
            now = _ram(pids) if name == "peak_ram" else vram_used(self._target, pids)
            self._peaks[name] = max(peak, now or 0)

    def values(self) -> dict[str, Value]:
        """Without the metrics that could not be read."""
        return {name: Value(peak / _MIB, "MiB", "lower") for name, peak in self._peaks.items() if peak}


def _ram(pids: Collection[int]) -> int:
    together = largest = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            together += psutil.Process(pid).memory_info().rss
            # Linux keeps each process's own peak, which catches a spike between two looks.
            mark = re.search(rb"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes())
            largest = max(largest, int(mark[1]) * 1024 if mark else 0)
    return max(together, largest)
