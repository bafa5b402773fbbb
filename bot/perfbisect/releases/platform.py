"""What decides which asset of a release a target can run."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from perfbisect.machine.gpus import nvidia
from perfbisect.machine.targets import Target
from perfbisect.options import Backend
from perfbisect.system import host

_PROCESSORS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}
_USUAL_CUDA = 12  # the one toolkit that every era has, so that a range keeps to it
_OLDEST_FOR_CUDA_13 = 75


@dataclass(frozen=True)
class Platform:
    system: Literal["Linux", "Windows", "macOS"]
    processor: str  # x64 or arm64
    backend: Backend
    instructions: str = "avx2"  # or avx, or noavx
    gpu_arch: str = ""
    newest_cuda: int = 99  # the major version that the driver and the GPUs can run

    @classmethod
    def of(cls, target: Target) -> Self:
        processor, arch = host.ARCHITECTURE.lower(), target.arch or ""
        newest = [99]
        if target.backend == "cuda":
            newest += (nvidia.driver_cuda_version() or ())[:1]
            newest += [12 for each in re.findall(r"\d+", arch) if int(each) < _OLDEST_FOR_CUDA_13]
        return cls(
            "Windows" if host.IS_WINDOWS else "macOS" if host.IS_MACOS else "Linux",
            _PROCESSORS.get(processor, processor),
            target.backend,
            next(filter(host.has_instructions, ("avx2", "avx")), "noavx"),
            arch,
            min(newest),
        )

    def cuda_rank(self, major: int) -> int | None:
        """Lower is better. None if it cannot run here."""
        if major > self.newest_cuda:
            return None
        return major - _USUAL_CUDA if major >= _USUAL_CUDA else 100 - major

    def __str__(self) -> str:
        return f"{self.system} {self.processor}"
