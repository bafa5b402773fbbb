"""One GPU, whoever made it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: Literal["nvidia", "amd", "gaudi"] = "nvidia"
    arch: str | None = None  # 90, gfx942
    memory: int | None = None  # bytes
    uuid: str = ""  # identifies one card, so it stays out of results
    bus: str = ""  # PCI address
