"""Devices that are only described: ggml numbers SYCL's its own way, and has no Gaudi backend."""

import re

from perfbisect.machine.gpus.device import tally
from perfbisect.system.shell import Shell


def describe_sycl(shell: Shell) -> dict[str, str]:
    # [level_zero:gpu][level_zero:0] PLATFORM, DEVICE VERSION [DRIVER]
    gpus = re.findall(r"level_zero:gpu.*?, (.+) [\d.]+ \[(.+)\]", shell.ask("sycl-ls") or "")
    drivers = {driver for _, driver in gpus}
    return {"gpus": tally(name for name, _ in gpus), "gpu driver": ", ".join(sorted(drivers))}


def describe_gaudi(shell: Shell) -> dict[str, str]:
    table = shell.ask("hl-smi", "--query-aip=name,memory.total,driver_version", "--format=csv,noheader") or ""
    cards = [[cell.strip() for cell in row.split(",")] for row in table.splitlines() if row.count(",") == 2]
    return {
        "gpus": tally(f"Gaudi {name}" for name, _, _ in cards),
        "gpu memory": tally(memory for _, memory, _ in cards),
        "gpu driver": ", ".join(sorted({driver for _, _, driver in cards})),
    }
