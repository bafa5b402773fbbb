"""One GPU, whoever made it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: Literal["nvidia", "amd", "other"] = "nvidia"  # whose driver can be asked about it
    arch: str | None = None  # 90, gfx942
    memory: int | None = None  # bytes
    uuid: str = ""  # identifies one card, so it stays out of results
    bus: str = ""  # PCI address
    kind: Literal["discrete", "integrated", "software"] = "discrete"  # only Vulkan tells
    driver: str = ""  # Vulkan's


@dataclass(frozen=True)
class Activity:
    """What a GPU is doing now. None stands for what the driver does not tell."""

    processes: frozenset[int] = frozenset()  # the driver's pids, which in a container may not be ours
    memory_used: int | None = None
    busy_percent: int | None = None  # over up to the last second
    slowdown: str | None = None  # what holds its clocks down, if heat or a fault does
    hot_seconds: float | None = None  # a running total of the time that heat has slowed it


def tally(items: Iterable[str]) -> str:
    """`3 × Tesla P40, Tesla T4`, without the empty ones."""
    counts = Counter(filter(None, items))
    return ", ".join(item if count == 1 else f"{count} × {item}" for item, count in counts.items())


def describe_gpus(gpus: Iterable[Gpu]) -> dict[str, str]:
    listed = list(gpus)
    return {
        "gpus": tally(gpu.name for gpu in listed),
        "gpu architecture": ", ".join(sorted({gpu.arch for gpu in listed if gpu.arch})),
        "gpu memory": tally(f"{gpu.memory / 2**30:.0f} GiB" for gpu in listed if gpu.memory),
    }
