"""GPUs as Vulkan and SYCL name them. ggml numbers them its own way, so they are only described."""

import re

from perfbisect.machine.gpus.device import tally
from perfbisect.system.shell import Shell


def describe_vulkan(shell: Shell) -> dict[str, str]:
    devices = re.split(r"^GPU\d+:$", shell.ask("vulkaninfo", "--summary") or "", flags=re.MULTILINE)[1:]
    fields = [dict(re.findall(r"(\w+)[ \t]*= (.*\S)", device)) for device in devices]
    gpus = [device for device in fields if device.get("deviceType") != "PHYSICAL_DEVICE_TYPE_CPU"]
    drivers = {f"{gpu.get('driverName', '')} {gpu.get('driverInfo', '')}".strip() for gpu in gpus}
    return {
        "gpus": tally(gpu.get("deviceName", "") for gpu in gpus),
        "gpu driver": ", ".join(sorted(drivers)),
    }


def describe_sycl(shell: Shell) -> dict[str, str]:
    # [level_zero:gpu][level_zero:0] PLATFORM, DEVICE VERSION [DRIVER]
    gpus = re.findall(r"level_zero:gpu.*?, (.+) [\d.]+ \[(.+)\]", shell.ask("sycl-ls") or "")
    drivers = {driver for _, driver in gpus}
    return {"gpus": tally(name for name, _ in gpus), "gpu driver": ", ".join(sorted(drivers))}
