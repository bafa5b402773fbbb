"""Locks between runs on one machine. The kernel drops them when a process dies, however it dies."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from perfbisect.system import native
from perfbisect.system.ledger import make_folder, own_folder
from perfbisect.system.receipts import EVERYTHING

Waiting = Callable[[float], None]  # It is called often, with the seconds waited so far, and may raise.


def try_lock(folder: Path, *, shared: bool = False) -> ExitStack | None:
    """Lock an existing folder, until what is returned is closed. Return None if another holds it."""
    descriptor = native.open_locked(folder, shared=shared)
    if descriptor is None:
        return None
    held = ExitStack()
    held.callback(os.close, descriptor)
    return held


def locked(folder: Path, waiting: Waiting = lambda _: None, *, shared: bool = False) -> ExitStack:
    """Make a folder if need be, wait for its lock, and hold that until what is returned is closed."""
    make_folder(folder)
    started = time.monotonic()
    while True:
        lock = try_lock(folder, shared=shared)
        if lock:
            return lock
        waiting(time.monotonic() - started)
        time.sleep(0.02)


@dataclass(frozen=True)
class MachineLock:
    """Any number of runs may compile at once, but one that measures has the machine to itself."""

    waiting: Waiting

    def hold(self, *, measuring: bool) -> ExitStack:
        """Wait for the machine, and hold it until what is returned is closed."""
        # The locks are outside PERFBISECT_HOME, since runs with different homes still share the cores.
        temporary = Path(tempfile.gettempdir())
        # Whoever waits holds the queue, so a stream of builds cannot starve a measurement.
        with locked(temporary / "perfbisect-queue.lock", self.waiting):
            return locked(temporary / "perfbisect-machine.lock", self.waiting, shared=not measuring)


@contextmanager
def free_slot(parent: Path, patterns: Sequence[str] = EVERYTHING) -> Iterator[Path]:
    """Give the first numbered folder of ours that nobody is using. `patterns` say what in it is ours."""
    for number in count():
        slot = parent / str(number)
        if not own_folder(slot, patterns):
            continue
        lock = try_lock(slot)
        if lock:
            with lock:
                yield slot
            return
