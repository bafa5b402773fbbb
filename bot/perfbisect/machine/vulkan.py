"""List Vulkan's devices with vulkaninfo. NVIDIA's and AMD's own drivers tell more of the same cards."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from perfbisect.machine import amd, nvidia
from perfbisect.machine.gpus import Gpu, GpuKind, describe_gpus
from perfbisect.system.shell import Shell

_AMD_VENDOR_ID = "0x1002"


def list_devices(shell: Shell) -> list[Gpu]:
    """Return the devices in Vulkan's order, including those that the CPU emulates."""
    summary = shell.ask("vulkaninfo", "--summary") or ""
    sections = re.split(r"^GPU\d+:$", summary, flags=re.MULTILINE)[1:]
    if not sections:
        return []
    nvidia_cards = {card.uuid: card for card in nvidia.list_gpus(shell)}
    devices = []
    for section in sections:
        fields = dict(re.findall(r"(\w+)[ \t]*= (.*\S)", section))
        devices.append(_gpu(fields, nvidia_cards))
    return devices


def taken_by_default(devices: Sequence[Gpu]) -> list[Gpu]:
    """Return what ggml chooses: every discrete GPU, or else the first integrated one."""
    # A card that two drivers offer is taken once.
    discrete = {gpu.uuid or index: gpu for index, gpu in enumerate(devices) if gpu.kind == "discrete"}
    if discrete:
        return list(discrete.values())
    return [gpu for gpu in devices if gpu.kind == "integrated"][:1]


def describe(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Return the facts for the machine record of a Vulkan target."""
    if any(isinstance(gpu, nvidia.NvidiaGpu) for gpu in gpus):
        facts = nvidia.describe(gpus)
        del facts["cuda driver"]
    else:
        facts = amd.describe_cards(gpus)
    facts.update(describe_gpus(gpus))
    facts["gpu driver"] = ", ".join(sorted({gpu.driver for gpu in gpus}))
    return facts


def _gpu(fields: Mapping[str, str], nvidia_cards: Mapping[str, Gpu]) -> Gpu:
    uuid = fields.get("deviceUUID", "")
    card = nvidia_cards.get(f"GPU-{uuid}")
    if card is None and fields.get("vendorID") == _AMD_VENDOR_ID:
        card = amd.find_by_vulkan_uuid(uuid)
    if card is None:
        card = Gpu("", uuid=uuid)
    kind = _kind(fields.get("deviceType", ""))
    return replace(
        card,
        name=fields.get("deviceName", ""),
        arch=None,
        memory=card.memory if kind == "discrete" else None,  # Any other takes the machine's.
        kind=kind,
        driver=f"{fields.get('driverName', '')} {fields.get('driverInfo', '')}".strip(),
    )


def _kind(device_type: str) -> GpuKind:
    if "DISCRETE" in device_type:
        return "discrete"
    if device_type.endswith("_CPU"):
        return "software"
    return "integrated"
