"""Put a question to a tool or a system file that may not be there."""

import tempfile
from pathlib import Path

from perfbisect.errors import Broken, MachineFailure
from perfbisect.lab.shell import Shell

_SECONDS = 60  # a wrapper may have to start a container first


def ask(shell: Shell, *command: str) -> str:
    """What the command prints. Empty if it is missing, fails or hangs."""
    try:
        finished = shell.run(command, Path(tempfile.gettempdir()), timeout=_SECONDS)
    except (Broken, MachineFailure):
        return ""
    return "" if finished.status else finished.stdout


def read(path: Path) -> str:
    """A small file of the kernel's. Empty if it is missing, or its driver declines to answer."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
