"""Stand-ins for GPU drivers and their programs, shaped as their makers document them."""

import ctypes
import os
import shlex
from dataclasses import dataclass, field
from functools import cache

import pynvml

from perfbisect.config import TargetTable
from perfbisect.machine import amd, faults, nvidia
from perfbisect.machine.targets import resolve_target

MIB = 2**20
RESERVED = 480 * MIB


def target(**table):
    return resolve_target("local", TargetTable(**table))


@dataclass
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple = (9, 0)
    uuid: str = "GPU-aaaa1111-0000"
    bus: str = "00000000:18:00.0"
    used: int = 0
    processes: dict = field(default_factory=dict)
    graphics: dict = field(default_factory=dict)
    load: int = 0
    reasons: int = pynvml.nvmlClocksEventReasonGpuIdle
    hot_nanoseconds: int = 0
    power_limit: int = 700_000
    error: int = 0  # what every question about it returns
    parent: "Card | None" = None  # makes it a MIG slice


class Nvml:
    """Takes the place of libnvidia-ml, so that the real pynvml runs on top of it."""

    def __init__(self, cards):
        self.cards = cards
        self.unsupported = set()
        self.cuda = 13000

    def __getattr__(self, symbol):
        name = symbol.removeprefix("nvml").removeprefix("Device").removeprefix("Get")
        answer = getattr(Nvml, name)  # a missing one reads as a function that the driver lacks

        def call(*args):
            if name in self.unsupported:
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            args = [getattr(arg, "_obj", arg) for arg in args]
            if args and isinstance(args[0], pynvml.c_nvmlDevice_t):
                args[0] = self.cards[ctypes.cast(args[0], ctypes.c_void_p).value - 1]
                if args[0].error:
                    return args[0].error
            return answer(self, *args) or 0

        return call

    def point(self, handle, card):
        ctypes.c_void_p.from_buffer(handle).value = self.cards.index(card) + 1

    def InitWithFlags(self, flags):
        pass

    def SystemGetDriverVersion(self, out, size):
        out.value = b"580.65.06"

    def SystemGetCudaDriverVersion(self, out):
        out.value = self.cuda

    def Count_v2(self, out):
        out.value = sum(card.parent is None for card in self.cards)

    def HandleByIndex_v2(self, index, out):
        self.point(out, self.cards[index.value])
        return self.cards[index.value].error

    def HandleByUUID(self, uuid, out):
        for card in self.cards:
            if card.uuid == uuid.value.decode():
                return self.point(out, card)
        return pynvml.NVML_ERROR_NOT_FOUND

    def DeviceHandleFromMigDeviceHandle(self, card, out):
        self.point(out, card.parent)

    def Name(self, card, out, size):
        out.value = card.name.encode()

    def UUID(self, card, out, size):
        out.value = card.uuid.encode()

    def PciInfo_v3(self, card, out):
        out.busId = card.bus

    def CudaComputeCapability(self, card, major, minor):
        major.value, minor.value = card.capability

    def MemoryInfo(self, card, out):
        out.total = 81559 * MIB
        out.used = card.used + RESERVED

    def MemoryInfo_v2(self, card, out):
        out.total = 81559 * MIB
        out.reserved = RESERVED
        out.used = card.used

    def ComputeRunningProcesses_v3(self, card, count, out):
        return _list_processes(card.processes, count, out)

    def GraphicsRunningProcesses_v3(self, card, count, out):
        return _list_processes(card.graphics, count, out)

    def UtilizationRates(self, card, out):
        out.gpu = card.load

    def CurrentClocksEventReasons(self, card, out):
        out.value = card.reasons

    def FieldValues(self, card, count, out):
        assert out[0].fieldId == pynvml.NVML_FI_DEV_PERF_POLICY_THERMAL
        out[0].value.ullVal = card.hot_nanoseconds

    def EnforcedPowerLimit(self, card, out):
        out.value = card.power_limit

    def PowerManagementDefaultLimit(self, card, out):
        out.value = 700_000

    def MaxPcieLinkGeneration(self, card, out):
        out.value = 5

    def CurrPcieLinkWidth(self, card, out):
        out.value = 16

    def NvLinkState(self, card, link, out):
        out.value = 1
        return pynvml.NVML_ERROR_INVALID_ARGUMENT if link >= 18 else 0


def _list_processes(processes, count, out):
    count.value = len(processes)
    if out is None:
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if processes else 0
    for entry, (pid, size) in zip(out, processes.items(), strict=False):
        entry.pid = pid
        entry.usedGpuMemory = -1 if size is None else size
    return 0


class Machine:
    """A machine that has no GPU until a test gives it some."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.monkeypatch = monkeypatch
        (folder / "bin").mkdir(parents=True)
        monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("ROCM_PATH", str(folder))
        for name in list(os.environ):
            if name.endswith(("_VISIBLE_DEVICES", "_DEVICE_SELECTOR")) or name in ("CC", "CXX", "CUDACXX"):
                monkeypatch.delenv(name)
        monkeypatch.setattr(amd, "DRIVER_FILES", folder / "amdgpu")
        monkeypatch.setattr(amd, "KFD_FILES", folder / "kfd")
        monkeypatch.setattr(faults, "SETTLE_SECONDS", 0.1)
        for name in ("rocminfo", "hl-smi", "nvidia-smi", "vulkaninfo"):
            self.script(name, "exit 1")
        self.nvidia().unsupported.add("InitWithFlags")

    def script(self, name, body):
        path = self.folder / "bin" / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)

    def program(self, name, answers):
        """Install a program that knows only these argument lists."""
        cases = "".join(
            f"{shlex.quote(args)}) printf %s {shlex.quote(text)};;\n" for args, text in answers.items()
        )
        self.script(name, f'case "$*" in\n{cases}*) exit 2;;\nesac')

    def nvidia(self, *cards):
        driver = Nvml(list(cards))
        self.monkeypatch.setattr(pynvml, "nvmlLib", driver)
        self.monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        for cached in ("_cards", "_handle"):
            self.monkeypatch.setattr(nvidia, cached, cache(getattr(nvidia, cached).__wrapped__))
        return driver

    def amd(self, *addresses):
        """Install MI300X cards at these PCI addresses, and return each one's folder of driver files."""
        agents = [_agent(1, "AMD EPYC 9654", "CPU-XX", "AMD EPYC 9654", "CPU", 0)]
        for number, address in enumerate(addresses):
            unique = f"{0xC0FFEE00 + number:016x}"
            location = int(address.split(":")[1], 16) << 8
            agents.append(
                _agent(number + 2, "gfx942", f"GPU-{unique}", "AMD Instinct MI300X", "GPU", location)
            )
            files = {
                "unique_id": unique,
                "gpu_busy_percent": 0,
                "mem_info_vram_used": 283 * MIB,
                "max_link_speed": "32.0 GT/s PCIe",
                "current_link_width": 16,
                "xgmi_hive_info/xgmi_hive_id": 77,
                "hwmon/hwmon3/power1_cap": 750_000_000,
                "hwmon/hwmon3/temp2_input": 41000,
                "hwmon/hwmon3/temp2_crit": 100_000,
            }
            write_files(amd.DRIVER_FILES / address, files)
        heading = "\x1b[37mROCk module version 6.10.5 is loaded\x1b[0m\n==========\nHSA Agents\n==========\n"
        self.program("rocminfo", {"": heading + "".join(agents) + "*** Done ***\n"})
        versions = "AMDSMI Tool: 24.7.1 | AMDSMI Library version: 24.7.1.0 | ROCm version: 6.3.1\n"
        self.program("amd-smi", {"version": versions})
        return [amd.DRIVER_FILES / address for address in addresses]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def _agent(number, name, uuid, marketing_name, kind, location):
    fields = {"Name": name, "Uuid": uuid, "Marketing Name": marketing_name, "Device Type": kind}
    fields |= {"Queue Max Size": "131072(0x20000)", "BDFID": location, "Workgroup Max Size": "1024(0x400)"}
    lines = "".join(f"  {label + ':':25}{value!s:35}\n" for label, value in fields.items())
    pools = "  Pool Info:\n    Pool 1\n      Size:                    201310208(0xbffc000) KB\n"
    isa = "  ISA Info:\n    ISA 1\n      Name:                    amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-\n"
    return f"*******\nAgent {number:<18}\n*******\n{lines}{pools}{isa}"
