"""GPUs, whoever made them."""

from collections.abc import Collection, Sequence

from perfbisect.machine.gpus import amd, nvidia, others, vulkan
from perfbisect.machine.gpus.device import Activity, Gpu
from perfbisect.options import Backend
from perfbisect.system import processes
from perfbisect.system.shell import Shell


def describe(backend: Backend, gpus: Sequence[Gpu], shell: Shell) -> dict[str, str]:
    match backend:
        case "cuda":
            return nvidia.describe(gpus, shell)
        case "hip":
            return amd.describe(gpus, shell)
        case "vulkan":
            return vulkan.describe(gpus, shell)
        case "sycl":
            return others.describe_sycl(shell)
        case _:
            return others.describe_gaudi(shell)


def activity(gpu: Gpu) -> Activity:
    return nvidia.activity(gpu) if gpu.vendor == "nvidia" else amd.activity(gpu)


def is_lost(gpu: Gpu) -> bool:
    return nvidia.is_lost(gpu) if gpu.vendor == "nvidia" else amd.is_lost(gpu)


def vram_used_on(gpu: Gpu, pids: Collection[int], by_process: bool) -> int | None:
    if gpu.vendor != "nvidia":
        return amd.memory_used(gpu)
    held = nvidia.memory_by_process(gpu) if by_process else {}
    # Not "if ours is listed": the moments before it is would count other programs towards its peak.
    if any(map(processes.exists, held)):
        return sum(held.get(pid, 0) for pid in pids)
    return nvidia.memory_used(gpu)
