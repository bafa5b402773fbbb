"""Intel Gaudi accelerators, through hl-smi. No backend runs on them, but a custom project may."""

from perfbisect.lab.ask import ask
from perfbisect.lab.gpus.device import tally
from perfbisect.lab.shell import Shell


def describe(shell: Shell) -> dict[str, str]:
    table = ask(shell, "hl-smi", "--query-aip=name,memory.total,driver_version", "--format=csv,noheader")
    cards = [[cell.strip() for cell in row.split(",")] for row in table.splitlines() if row.count(",") == 2]
    return {
        "gpus": tally(f"Gaudi {name}" for name, _, _ in cards),
        "gpu memory": tally(memory for _, memory, _ in cards),
        "gpu driver": ", ".join(sorted({driver for _, _, driver in cards})),
    }
