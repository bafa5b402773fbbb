"""AMD GPUs, through rocminfo and amd-smi."""

import re

from perfbisect.lab.ask import ask
from perfbisect.lab.gpus.device import Gpu
from perfbisect.lab.shell import Shell


def list_gpus(shell: Shell) -> list[Gpu]:
    """In HIP's order. rocminfo itself obeys ROCR_VISIBLE_DEVICES."""
    agents = re.split(r"^Agent \d+ *$", ask(shell, "rocminfo"), flags=re.MULTILINE)[1:]
    return [
        Gpu(_field(agent, "Marketing Name"), "amd", _field(agent, "Name"), uuid=_field(agent, "Uuid"))
        for agent in agents
        if _field(agent, "Device Type") == "GPU"
    ]


def _field(text: str, name: str) -> str:
    match = re.search(rf"^ *{name}:(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""
