"""Ask NVIDIA's driver about its GPUs. Any query may be unsupported, above all in a VM or on a MIG slice."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

import pynvml as nvml

from perfbisect.machine.gpus import Activity, Gpu, Slowdown, describe_gpus, tally
from perfbisect.system import processes
from perfbisect.system.shell import Shell

# Idle clocks and the power cap are left out: every GPU shows them in ordinary use.
_SLOWDOWNS: dict[int, Slowdown] = {
    nvml.nvmlClocksEventReasonSwThermalSlowdown: "heat",
    nvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "its power supply",
    nvml.nvmlClocksEventReasonHwSlowdown: "a hardware safeguard",
}
_LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)


class NvidiaGpu(Gpu):
    """A card or a MIG slice that NVML knows."""

    def activity(self) -> Activity:
        running = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses_v3) or []
        # Version 1 counts the driver's own reserve, half a gigabyte on an H100, as used.
        memory = self._ask(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2)
        load = self._ask(nvml.nvmlDeviceGetUtilizationRates)
        return Activity(
            processes=frozenset(process.pid for process in running),
            memory_used=memory.used if memory else None,
            busy_percent=load.gpu if load else None,
            slowdown=self._slowdown(),
            hot_seconds=self._hot_seconds(),
        )

    def memory_used(self, pids: Collection[int] | None = None) -> int | None:
        if pids is not None:
            held = self._memory_by_process()
            # Any pid that exists shows that the driver's pids are ours. Waiting for one of `pids` to be
            # listed would count other programs towards their peak until then.
            if any(processes.exists(pid) for pid in held):
                return sum(held.get(pid, 0) for pid in pids)
        memory = self._ask(nvml.nvmlDeviceGetMemoryInfo, nvml.nvmlMemory_v2)
        if memory is None:
            memory = self._ask(nvml.nvmlDeviceGetMemoryInfo)
        return memory.used if memory else None

    def is_lost(self) -> bool:
        try:
            nvml.nvmlDeviceGetMemoryInfo(_handle(self.uuid))
        except nvml.NVMLError as error:
            return error.value in _LOST
        return False

    def power_limit(self) -> float | None:
        """Return the limit that is in force, in watts."""
        milliwatts = self._ask(nvml.nvmlDeviceGetEnforcedPowerLimit)
        return milliwatts / 1000 if milliwatts else None

    def default_power_limit(self) -> float | None:
        """Return the limit that the card comes with, in watts."""
        milliwatts = self._ask(nvml.nvmlDeviceGetPowerManagementDefaultLimit)
        return milliwatts / 1000 if milliwatts else None

    def links(self) -> str:
        """Describe how the card is connected, as in `PCIe 5.0 x16 and 18 NVLinks`."""
        parts = []
        # This is the highest generation that card and slot share. The current one drops when the card idles.
        generation = self._ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration)
        width = self._ask(nvml.nvmlDeviceGetCurrPcieLinkWidth)
        if generation and width:
            parts.append(f"PCIe {generation}.0 x{width}")
        states = [
            self._ask(nvml.nvmlDeviceGetNvLinkState, link) for link in range(nvml.NVML_NVLINK_MAX_LINKS)
        ]
        nvlinks = states.count(nvml.NVML_FEATURE_ENABLED)
        if nvlinks:
            parts.append(f"{nvlinks} NVLinks")
        return " and ".join(parts)

    def _slowdown(self) -> Slowdown | None:
        reasons = self._ask(nvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        for bit, cause in _SLOWDOWNS.items():
            if reasons & bit:
                return cause
        return None

    def _hot_seconds(self) -> float | None:
        fields = self._ask(nvml.nvmlDeviceGetFieldValues, [nvml.NVML_FI_DEV_PERF_POLICY_THERMAL])
        if not fields or fields[0].nvmlReturn != nvml.NVML_SUCCESS:
            return None
        nanoseconds: int = fields[0].value.ullVal
        return nanoseconds / 1e9

    def _memory_by_process(self) -> dict[int, int]:
        """Return the bytes of each of the driver's pids that it gives a figure for."""
        graphics = self._ask(nvml.nvmlDeviceGetGraphicsRunningProcesses_v3) or []
        compute = self._ask(nvml.nvmlDeviceGetComputeRunningProcesses_v3) or []
        return {process.pid: process.usedGpuMemory for process in graphics + compute if process.usedGpuMemory}

    def _ask(self, function: Callable[..., Any], *args: object) -> Any:
        return _query(function, _handle(self.uuid), *args)


def list_gpus(shell: Shell) -> list[Gpu]:
    """Return the cards that the shell's commands can use, in PCI order."""
    gpus = [_gpu(uuid, handle, card=handle) for uuid, handle in _cards().items()]
    gpus.sort(key=lambda gpu: gpu.bus)
    if gpus and shell.wrapper:
        # A container may be given only some of the cards, and numbers those from zero.
        seen_inside = shell.ask("nvidia-smi", "-L")
        if seen_inside:
            return [gpu for gpu in gpus if gpu.uuid in seen_inside]
    return gpus


def find_slice(uuid: str) -> Gpu | None:
    """Return the MIG slice with this UUID, or None if there is none."""
    handle = _handle(uuid)
    if not handle:
        return None
    card = _query(nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle)
    return _gpu(uuid, handle, card) if card else None


def describe(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the facts for the machine record of a CUDA target."""
    cards = [gpu for gpu in gpus if isinstance(gpu, NvidiaGpu)]
    limits = [card.power_limit() for card in cards]
    cuda = driver_cuda_version()
    return {
        **describe_gpus(cards),
        "gpu driver": _query(nvml.nvmlSystemGetDriverVersion) or "",
        "cuda driver": f"{cuda[0]}.{cuda[1]}" if cuda else "",
        "gpu links": tally(card.links() for card in cards),
        "gpu power limit": tally(f"{limit:.0f} W" for limit in limits if limit),
    }


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver runs, as its major and minor number."""
    if not _cards():
        return None
    version = _query(nvml.nvmlSystemGetCudaDriverVersion)
    if not version:
        return None
    return version // 1000, version % 1000 // 10


def _query(function: Callable[..., Any], *args: object) -> Any:
    """Call NVML, and return None if it has no answer."""
    try:
        return function(*args)
    except nvml.NVMLError:
        return None


@cache
def _cards() -> dict[str, Any]:
    """Return each card's handle under its UUID. NVML stays open: starting it can take a second a card."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return {}
    cards = {}
    for index in range(_query(nvml.nvmlDeviceGetCount) or 0):
        # The count includes cards that this user may not open, which CUDA does not see either.
        handle = _query(nvml.nvmlDeviceGetHandleByIndex, index)
        if handle:
            uuid = _query(nvml.nvmlDeviceGetUUID, handle) or f"card {index}"
            cards[uuid] = handle
    return cards


@cache
def _handle(uuid: str) -> Any:
    if uuid in _cards():
        return _cards()[uuid]
    return _query(nvml.nvmlDeviceGetHandleByUUID, uuid)


def _gpu(uuid: str, handle: Any, card: Any) -> Gpu:
    """Describe a device. A MIG slice has its own name and memory, but only its `card` knows the rest."""
    capability = _query(nvml.nvmlDeviceGetCudaComputeCapability, card)
    memory = _query(nvml.nvmlDeviceGetMemoryInfo, handle)
    pci = _query(nvml.nvmlDeviceGetPciInfo, card)
    return NvidiaGpu(
        name=_query(nvml.nvmlDeviceGetName, handle) or "NVIDIA",
        arch=f"{capability[0]}{capability[1]}" if capability else None,
        memory=memory.total if memory else None,
        uuid=uuid,
        bus=pci.busId if pci else "",
    )
