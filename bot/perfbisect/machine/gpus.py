"""One GPU, whoever made it. `nvidia` and `amd` add what their drivers can tell of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

GpuKind = Literal["discrete", "integrated", "software"]
Slowdown = Literal["heat", "its power supply", "a hardware safeguard"]


@dataclass(frozen=True)
class Activity:
    """What a GPU is doing now. None stands for what the driver does not tell."""

    processes: frozenset[int] = frozenset()  # These are the driver's pids, which in a container are not ours.
    memory_used: int | None = None
    busy_percent: int | None = None  # This covers up to the last second.
    slowdown: Slowdown | None = None  # This is what holds its clocks down.
    hot_seconds: float | None = None  # This is a running total of the time that heat has slowed it.


@dataclass(frozen=True)
class Gpu:
    """A GPU whose driver cannot be asked anything, unless a subclass knows how."""

    name: str
    arch: str | None = None  # It is spelled as 90 or gfx942.
    memory: int | None = None  # This is in bytes.
    uuid: str = ""  # It identifies one card, so it stays out of results.
    bus: str = ""  # This is its PCI address.
    kind: GpuKind = "discrete"  # Only Vulkan tells this.
    driver: str = ""  # Only Vulkan tells this too.

    # The memory that the driver reports as used includes this share of the card for the driver itself.
    driver_memory_share: ClassVar[float] = 0

    def activity(self) -> Activity:
        return Activity()

    def memory_used(self, pids: Collection[int] | None = None) -> int | None:
        """Return the bytes that these processes hold, or all that are in use if that cannot be told."""
        return None

    def is_lost(self) -> bool:
        """Tell whether the driver has lost the card, so that nothing can run on it."""
        return False


def tally(items: Iterable[str]) -> str:
    """Count equal items, as in `3 × Tesla P40, Tesla T4`. Empty ones are left out."""
    counts = Counter(item for item in items if item)
    return ", ".join(item if count == 1 else f"{count} × {item}" for item, count in counts.items())


def describe_gpus(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the facts for a machine record that GPUs of every maker have."""
    return {
        "gpus": tally(gpu.name for gpu in gpus),
        "gpu architecture": ", ".join(sorted({gpu.arch for gpu in gpus if gpu.arch})),
        "gpu memory": tally(f"{gpu.memory / 2**30:.0f} GiB" for gpu in gpus if gpu.memory),
    }
