"""A target's GPUs, whoever made them. Each vendor has a module."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from perfbisect.lab.gpus import amd, gaudi, nvidia, portable
from perfbisect.lab.gpus.device import Activity, Gpu
from perfbisect.lab.shell import Shell

if TYPE_CHECKING:
    from perfbisect.lab.targets import Target

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO


def describe(target: "Target", shell: Shell) -> dict[str, str]:
    match target.backend:
        case "cuda":
            return nvidia.describe(target.gpus, shell)
        case "hip":
            return amd.describe(target.gpus, shell)
        case "vulkan":
            return portable.describe_vulkan(shell)
        case "sycl":
            return portable.describe_sycl(shell)
        case _:
            return gaudi.describe(shell)


def activity(gpu: Gpu) -> Activity:
    return nvidia.activity(gpu) if gpu.vendor == "nvidia" else amd.activity(gpu)


def is_lost(gpu: Gpu) -> bool:
    return nvidia.is_lost(gpu) if gpu.vendor == "nvidia" else amd.is_lost(gpu)


def vram_used(target: "Target", pids: Collection[int]) -> int | None:
    """Bytes that these processes hold on the target's GPUs; all that is in use, where that cannot be told."""
    # A wrapper such as docker starts the workload outside our process tree.
    by_process = not target.table.wrapper and _sees_host_pids()
    figures = [_vram_used_on(gpu, pids, by_process) for gpu in target.gpus]
    return None if not figures or None in figures else sum(filter(None, figures))


def _vram_used_on(gpu: Gpu, pids: Collection[int], by_process: bool) -> int | None:
    if gpu.vendor == "amd":
        return amd.memory_used(gpu)
    held = nvidia.memory_by_process(gpu) if by_process else {}
    # Not "if ours is listed": the moments before it is would count other programs towards its peak.
    if any(map(psutil.pid_exists, held)):
        return sum(held.get(pid, 0) for pid in pids)
    return nvidia.memory_used(gpu)


def _sees_host_pids() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _FIRST_PID_NAMESPACE
    except OSError:
        return False
