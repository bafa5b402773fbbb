"""Load time and memory: what a launch costs besides its speed."""

from collections.abc import Collection

from perfbisect.errors import BadInput
from perfbisect.machine.targets import Target
from perfbisect.system.processes import ram_used, with_descendants
from perfbisect.workloads.workload import Value, Workload

MEMORY_METRICS = ("peak_ram", "peak_vram")
RESOURCE_METRICS = ("load_time", *MEMORY_METRICS)
_MIB = 1024 * 1024


def wanted_resources(workload: Workload) -> tuple[str, ...]:
    """Only those asked for: watching memory takes processor time from the workload."""
    target, metric = workload.target, workload.options.metric
    if metric == "peak_vram" and target.backend == "cpu":
        raise BadInput(f"Target {target.name} runs on the CPU and uses no VRAM. Use --metric peak_ram.")
    return tuple(name for name in RESOURCE_METRICS if workload.all_metrics or name == metric)


class MemoryWatch:
    """Call it often with a pid. It keeps the most that the process and its descendants held together."""

    def __init__(self, target: Target, metrics: Collection[str]) -> None:
        self._target = target
        self._peaks = {name: 0 for name in MEMORY_METRICS if name in metrics}
        if target.backend == "cpu":
            self._peaks.pop("peak_vram", None)

    def __call__(self, pid: int) -> None:
        pids = with_descendants(pid) if self._peaks else set()
        for name, peak in self._peaks.items():
            now = ram_used(pids) if name == "peak_ram" else self._target.vram_used(pids)
            self._peaks[name] = max(peak, now or 0)

    def values(self) -> dict[str, Value]:
        """Without the metrics that could not be read."""
        return {name: Value(peak / _MIB, "MiB", "lower") for name, peak in self._peaks.items() if peak}
