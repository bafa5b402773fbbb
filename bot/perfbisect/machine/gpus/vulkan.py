"""Vulkan's devices, as vulkaninfo lists them. NVIDIA's and AMD's own drivers tell more of the same cards."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from perfbisect.machine.gpus import amd, nvidia
from perfbisect.machine.gpus.device import Gpu, describe_gpus
from perfbisect.system.shell import Shell

_AMD = "0x1002"


def list_devices(shell: Shell) -> list[Gpu]:
    """In Vulkan's order, with those that are the CPU."""
    texts = re.split(r"^GPU\d+:$", shell.ask("vulkaninfo", "--summary") or "", flags=re.MULTILINE)[1:]
    cards = {card.uuid: card for card in nvidia.list_gpus(shell)} if texts else {}
    return [_gpu(dict(re.findall(r"(\w+)[ \t]*= (.*\S)", text)), cards) for text in texts]


def taken_by_default(devices: Sequence[Gpu]) -> list[Gpu]:
    """As ggml chooses: every discrete GPU, once if two drivers offer it, or else the first other one."""
    discrete = {gpu.uuid or index: gpu for index, gpu in enumerate(devices) if gpu.kind == "discrete"}
    return list(discrete.values()) or [gpu for gpu in devices if gpu.kind == "integrated"][:1]


def describe(gpus: Sequence[Gpu], shell: Shell) -> dict[str, str]:
    own = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    facts = nvidia.describe(own, shell) if own else amd.describe_cards(gpus)
    facts.pop("cuda driver", None)
    return facts | describe_gpus(gpus) | {"gpu driver": ", ".join(sorted({gpu.driver for gpu in gpus}))}


def _gpu(fields: Mapping[str, str], nvidias: Mapping[str, Gpu]) -> Gpu:
    uuid, kind = fields.get("deviceUUID", ""), fields.get("deviceType", "")
    known = nvidias.get(f"GPU-{uuid}") or (fields.get("vendorID") == _AMD and amd.find_by_vulkan_uuid(uuid))
    gpu = known or Gpu("", "other", uuid=uuid)
    return replace(
        gpu,
        name=fields.get("deviceName", ""),
        arch=None,
        memory=gpu.memory if "DISCRETE" in kind else None,  # any other takes the machine's
        kind="discrete" if "DISCRETE" in kind else "software" if kind.endswith("_CPU") else "integrated",
        driver=f"{fields.get('driverName', '')} {fields.get('driverInfo', '')}".strip(),
    )
