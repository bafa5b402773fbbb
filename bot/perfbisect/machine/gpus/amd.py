"""AMD GPUs: rocminfo and amd-smi for what they are, and the driver's files for what they are doing.

amd-smi is a Python program that starts anew for each question, which is too slow between launches.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from perfbisect.machine.gpus.device import Activity, Gpu, describe_gpus, tally
from perfbisect.system.host import PCI_DRIVERS, read
from perfbisect.system.shell import Shell

DRIVER_FILES = PCI_DRIVERS / "amdgpu"
KFD_FILES = Path("/sys/class/kfd/kfd")  # of the part of the driver that ROCm uses


def _ask_rocm(shell: Shell, program: str, *args: str) -> str:
    """ROCm's packages often leave their programs off the PATH."""
    root = shell.variable("ROCM_PATH") or "/opt/rocm"
    return shell.ask(program, *args) or shell.ask(f"{root}/bin/{program}", *args) or ""


def list_gpus(shell: Shell) -> list[Gpu]:
    """In HIP's order. rocminfo itself obeys ROCR_VISIBLE_DEVICES."""
    agents = re.split(r"^Agent \d+ *$", _ask_rocm(shell, "rocminfo"), flags=re.MULTILINE)[1:]
    return [_gpu(agent) for agent in agents if _field(agent, "Device Type") == "GPU"]


def describe(gpus: Sequence[Gpu], shell: Shell) -> dict[str, str]:
    # The kernel's own amdgpu has no version.
    driver = re.search(r"ROCk module version (\S+)", _ask_rocm(shell, "rocminfo"))
    rocm = re.search(r"ROCm version: (\d\S*)", _ask_rocm(shell, "amd-smi", "version"))
    return {
        **describe_gpus(gpus),
        "gpu driver": driver[1] if driver else "",
        "rocm": rocm[1] if rocm else "",
        **describe_cards(gpus),
    }


def describe_cards(gpus: Sequence[Gpu]) -> dict[str, str]:
    return {
        "gpu links": tally(map(_links, gpus)),
        "gpu power limit": tally(
            f"{limit / 1e6:.0f} W" for gpu in gpus if (limit := _number(gpu, "hwmon/*/power1_cap"))
        ),
    }


def find_by_vulkan_uuid(uuid: str) -> Gpu | None:
    """Mesa makes it of the PCI domain, bus, device and function, as little-endian words."""
    if not re.fullmatch(r"[0-9a-f]{32}", digits := uuid.replace("-", "")):
        return None
    card = Gpu(
        "",
        "amd",
        uuid=uuid,
        bus="{:04x}:{:02x}:{:02x}.{}".format(*struct.unpack("<4I", bytes.fromhex(digits))),
    )
    return None if is_lost(card) else replace(card, memory=_number(card, "mem_info_vram_total"))


def activity(gpu: Gpu) -> Activity:
    # The sensors are the edge, the hottest spot and the memory.
    sensors = [[_number(gpu, f"hwmon/*/temp{n}_{kind}") for kind in ("input", "crit")] for n in (1, 2, 3)]
    hot = any(now and limit and now >= limit for now, limit in sensors)
    return Activity(
        memory_used=memory_used(gpu),
        busy_percent=_number(gpu, "gpu_busy_percent"),
        slowdown="heat" if hot else None,
    )


def memory_used(gpu: Gpu) -> int | None:
    """An APU has no VRAM, or only a little that models do not go into. KFD counts what ROCm takes there."""
    figures = _number(gpu, "mem_info_vram_used"), _used_by_compute(gpu)
    return max((figure for figure in figures if figure is not None), default=None)


def _used_by_compute(gpu: Gpu) -> int | None:
    """Return the bytes that all ROCm processes hold on the card, or None if KFD does not list it.

    rocm-smi asks /dev/kfd instead. Whoever opens that counts as a process on the GPU until it exits.
    """
    nodes = [node for node in KFD_FILES.glob("topology/nodes/*") if _is_part_of(node, gpu)]
    if not nodes:
        return None
    files = [file for node in nodes for file in KFD_FILES.glob(f"proc/*/vram_{read(node / 'gpu_id')}")]
    return sum(int(text) for text in map(read, files) if text.isdecimal())


def _is_part_of(node: Path, gpu: Gpu) -> bool:
    """A partitioned card has several nodes, which differ in the PCI function."""
    properties = dict(re.findall(r"^(\w+) (\d+)$", read(node / "properties"), re.MULTILINE))
    domain = int(properties.get("domain", 0))
    location = int(properties.get("location_id", 0))
    return gpu.bus.startswith(f"{domain:04x}:{location >> 8 & 255:02x}:{location >> 3 & 31:02x}.")


def is_lost(gpu: Gpu) -> bool:
    return bool(gpu.bus) and not (DRIVER_FILES / gpu.bus).exists()


def _gpu(agent: str) -> Gpu:
    arch, uuid = _field(agent, "Name"), _field(agent, "Uuid")
    first_pool = re.match(r"\d+", _field(agent.partition("Pool Info:")[2], "Size"))
    memory = int(first_pool[0]) * 1024 if first_pool else None
    bus = _bus(_field(agent, "BDFID"), uuid)
    return Gpu(_field(agent, "Marketing Name") or arch, "amd", arch, memory, uuid, bus)


def _field(text: str, name: str) -> str:
    match = re.search(rf"^ *{name}:(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


def _bus(location: str, uuid: str) -> str:
    """rocminfo leaves out the PCI domain, and in some VMs the cards differ in nothing else."""
    if not location.isdecimal():
        return ""
    cards = list(DRIVER_FILES.glob(f"*:{int(location) >> 8:02x}:{int(location) >> 3 & 31:02x}.0"))
    if len(cards) > 1:
        cards = [card for card in cards if f"GPU-{read(card / 'unique_id')}" == uuid]
    return cards[0].name if cards else ""


def _file(gpu: Gpu, pattern: str) -> str:
    return next(map(read, (DRIVER_FILES / gpu.bus).glob(pattern)), "") if gpu.bus else ""


def _number(gpu: Gpu, pattern: str) -> int | None:
    text = _file(gpu, pattern)
    return int(text) if text.isdecimal() else None


def _links(gpu: Gpu) -> str:
    speed, width = _file(gpu, "max_link_speed"), _number(gpu, "current_link_width")
    xgmi = " and XGMI" if _file(gpu, "xgmi_hive_info/xgmi_hive_id") else ""
    return f"{speed} x{width}{xgmi}" if speed and width else ""
