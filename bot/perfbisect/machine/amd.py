"""Ask rocminfo and amd-smi what AMD's GPUs are, and the driver's files what they are doing.

amd-smi is a Python program that starts anew for each question, which is too slow between launches.
"""

import re
import struct
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from perfbisect.machine.gpus import Activity, Gpu, describe_gpus, tally
from perfbisect.system.host import PCI_DRIVERS, read
from perfbisect.system.shell import Shell

DRIVER_FILES = PCI_DRIVERS / "amdgpu"
KFD_FILES = Path("/sys/class/kfd/kfd")  # KFD is the part of the driver that ROCm uses.


class AmdGpu(Gpu):
    """A card of the amdgpu driver. Nothing can be asked of one whose PCI address is not known."""

    # The driver's own tables grow with the card: they take 283 MB of an MI300X's 192 GB.
    driver_memory_share = 1 / 400

    def activity(self) -> Activity:
        return Activity(
            memory_used=self.memory_used(),
            busy_percent=self.number_in("gpu_busy_percent"),
            slowdown="heat" if self._is_too_hot() else None,
        )

    def memory_used(self, pids: Collection[int] | None = None) -> int | None:
        # An APU has no VRAM, or only a little that models do not go into. KFD counts what ROCm takes there.
        figures = [self.number_in("mem_info_vram_used"), self._used_by_rocm()]
        return max((figure for figure in figures if figure is not None), default=None)

    def is_lost(self) -> bool:
        return bool(self.bus) and not (DRIVER_FILES / self.bus).exists()

    def links(self) -> str:
        """Describe how the card is connected, as in `32.0 GT/s PCIe x16 and XGMI`."""
        speed = self._text_in("max_link_speed")
        width = self.number_in("current_link_width")
        if not speed or not width:
            return ""
        if self._text_in("xgmi_hive_info/xgmi_hive_id"):
            return f"{speed} x{width} and XGMI"
        return f"{speed} x{width}"

    def number_in(self, pattern: str) -> int | None:
        """Return the number in the first of the card's driver files that matches a glob pattern."""
        text = self._text_in(pattern)
        return int(text) if text.isdecimal() else None

    def _text_in(self, pattern: str) -> str:
        if not self.bus:
            return ""
        file = next((DRIVER_FILES / self.bus).glob(pattern), None)
        return read(file) if file else ""

    def _is_too_hot(self) -> bool:
        for sensor in (1, 2, 3):  # They are at the edge, the hottest spot and the memory.
            temperature = self.number_in(f"hwmon/*/temp{sensor}_input")
            limit = self.number_in(f"hwmon/*/temp{sensor}_crit")
            if temperature and limit and temperature >= limit:
                return True
        return False

    def _used_by_rocm(self) -> int | None:
        """Return the bytes that all ROCm processes hold on the card, or None if KFD does not list it.

        rocm-smi asks /dev/kfd instead. Whoever opens that counts as a process on the GPU until it exits.
        """
        nodes = [node for node in KFD_FILES.glob("topology/nodes/*") if self._has_node(node)]
        if not nodes:
            return None
        used = 0
        for node in nodes:
            for file in KFD_FILES.glob(f"proc/*/vram_{read(node / 'gpu_id')}"):
                text = read(file)
                if text.isdecimal():
                    used += int(text)
        return used

    def _has_node(self, node: Path) -> bool:
        """Tell whether a node of KFD is this card's. A partitioned card has one for each PCI function."""
        properties = dict(re.findall(r"^(\w+) (\d+)$", read(node / "properties"), re.MULTILINE))
        domain = int(properties.get("domain", 0))
        location = int(properties.get("location_id", 0))
        return self.bus.startswith(f"{domain:04x}:{_bus_and_device(location)}.")


def list_gpus(shell: Shell) -> list[Gpu]:
    """Return the cards in HIP's order. rocminfo itself obeys ROCR_VISIBLE_DEVICES."""
    agents = re.split(r"^Agent \d+ *$", _ask_rocm(shell, "rocminfo"), flags=re.MULTILINE)[1:]
    return [_gpu(agent) for agent in agents if _field(agent, "Device Type") == "GPU"]


def find_by_vulkan_uuid(uuid: str) -> Gpu | None:
    """Return the card that has this UUID in Vulkan, or None if the driver has no such card."""
    digits = uuid.replace("-", "")
    if not re.fullmatch(r"[0-9a-f]{32}", digits):
        return None
    # Mesa makes the UUID of the PCI address.
    domain, bus, device, function = struct.unpack("<4I", bytes.fromhex(digits))
    card = AmdGpu("", uuid=uuid, bus=f"{domain:04x}:{bus:02x}:{device:02x}.{function}")
    if card.is_lost():
        return None
    return replace(card, memory=card.number_in("mem_info_vram_total"))


def describe(gpus: Sequence[Gpu], shell: Shell) -> dict[str, str]:
    """Return the facts for the machine record of a HIP target."""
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
    """Return the facts that the driver's files tell without ROCm."""
    cards = [gpu for gpu in gpus if isinstance(gpu, AmdGpu)]
    microwatts = [card.number_in("hwmon/*/power1_cap") for card in cards]
    return {
        "gpu links": tally(card.links() for card in cards),
        "gpu power limit": tally(f"{limit / 1e6:.0f} W" for limit in microwatts if limit),
    }


def _ask_rocm(shell: Shell, program: str, *args: str) -> str:
    """Return what one of ROCm's programs prints. Its packages often leave them off the PATH."""
    printed = shell.ask(program, *args)
    if printed:
        return printed
    root = shell.variable("ROCM_PATH") or "/opt/rocm"
    return shell.ask(f"{root}/bin/{program}", *args) or ""


def _gpu(agent: str) -> Gpu:
    """Read rocminfo's text on one agent."""
    arch = _field(agent, "Name")
    uuid = _field(agent, "Uuid")
    first_pool_kib = re.match(r"\d+", _field(agent.partition("Pool Info:")[2], "Size"))
    return AmdGpu(
        name=_field(agent, "Marketing Name") or arch,
        arch=arch,
        memory=int(first_pool_kib[0]) * 1024 if first_pool_kib else None,
        uuid=uuid,
        bus=_pci_address(_field(agent, "BDFID"), uuid),
    )


def _field(text: str, name: str) -> str:
    match = re.search(rf"^ *{name}:(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


def _pci_address(location: str, uuid: str) -> str:
    """Find the whole address of a card, for which rocminfo leaves out the PCI domain."""
    if not location.isdecimal():
        return ""
    cards = list(DRIVER_FILES.glob(f"*:{_bus_and_device(int(location))}.0"))
    if len(cards) > 1:  # In some VMs the cards differ only in the domain.
        cards = [card for card in cards if f"GPU-{read(card / 'unique_id')}" == uuid]
    return cards[0].name if cards else ""


def _bus_and_device(location: int) -> str:
    return f"{location >> 8 & 255:02x}:{location >> 3 & 31:02x}"
