"""Intel Gaudi accelerators, through hl-smi. No backend runs on them, but a custom project may."""

from perfbisect.machine.gpus.device import tally
from perfbisect.system.shell import Shell


def describe(shell: Shell) -> dict[str, str]:
    table = shell.ask("hl-smi", "--query-aip=name,memory.total,driver_version", "--format=csv,noheader") or ""
    cards = [[cell.strip() for cell in row.split(",")] for row in table.splitlines() if row.count(",") == 2]
    return {
        "gpus": tally(f"Gaudi {name}" for name, _, _ in cards),
        "gpu memory": tally(memory for _, memory, _ in cards),
        "gpu driver": ", ".join(sorted({driver for _, _, driver in cards})),
    }
