"""The files that a command reads. Only Linux can tell."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import source_from_cache
from pathlib import Path

from perfbisect.system.shell import Shell, temporary_folder

CAN_TRACE = sys.platform == "linux"
_TRACER = Path(__file__).with_name("tracer.py")
_OF_THE_KERNEL = ("/proc/", "/sys/", "/dev/")


@dataclass
class Opened:
    """Plain files, by their real paths."""

    read: set[Path] = field(default_factory=set)  # or run, and never written
    written: set[Path] = field(default_factory=set)


@contextmanager
def tracing(shell: Shell, opened: Opened) -> Iterator[Shell]:
    """Give a shell for one command, which is too slow there to be timed. Fills `opened` afterwards."""
    with temporary_folder() as folder:
        listing = folder / "opened"
        listing.touch()
        tracer = [sys.executable, "-I", "-S", str(_TRACER), str(listing)]
        try:
            yield replace(shell, wrapper=[*tracer, *shell.wrapper])
        finally:
            entries = os.fsdecode(listing.read_bytes()).split("\0")
            opened.written |= {Path(entry[1:]) for entry in entries if entry.startswith("w")}
            read = {
                Path(entry[1:]) for entry in entries if entry and not entry[1:].startswith(_OF_THE_KERNEL)
            }
            opened.read |= set(filter(os.path.isfile, map(_source_of, read - opened.written)))


def _source_of(path: Path) -> Path:
    """Python opens only its compiled copy of a module, once it has one."""
    with suppress(ValueError):
        return Path(source_from_cache(str(path))).resolve()
    return path
