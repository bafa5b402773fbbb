"""NVIDIA GPUs, through NVML."""

from perfbisect.lab.gpus.device import Gpu
from perfbisect.lab.shell import Shell


def list_gpus(shell: Shell) -> list[Gpu]:
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            Gpu(
                pynvml.nvmlDeviceGetName(handle),
                arch="{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
                uuid=pynvml.nvmlDeviceGetUUID(handle),
            )
            for handle in handles
        ]
    except pynvml.NVMLError:
        return []


def find_slice(uuid: str) -> Gpu | None:
    return None
