"""Locks between runs on one machine. The kernel drops them when a process dies, however it dies."""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path


def try_lock(folder: Path, *, shared: bool = False) -> int | None:
    """Lock an existing folder. Closing the descriptor unlocks it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def locked(folder: Path, waiting: Callable[[], None], *, shared: bool = False) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    while (descriptor := try_lock(folder, shared=shared)) is None:
        waiting()
        time.sleep(0.02)
    try:
        yield
    finally:
        os.close(descriptor)


@contextmanager
def machine(waiting: Callable[[], None], *, measuring: bool) -> Iterator[None]:
    """Any number of runs may compile at once, but one that measures has the machine to itself."""
    # Outside PERFBISECT_HOME: runs with different homes still share the cores.
    temporary = Path(tempfile.gettempdir())
    with ExitStack() as held:
        # Whoever waits holds the queue, so a stream of builds cannot starve a measurement.
        with locked(temporary / "perfbisect-queue.lock", waiting):
            held.enter_context(locked(temporary / "perfbisect-machine.lock", waiting, shared=not measuring))
        yield


@contextmanager
def free_slot(parent: Path) -> Iterator[Path]:
    """The first numbered folder that no other build is using."""
    for number in count():
        slot = parent / str(number)
        slot.mkdir(parents=True, exist_ok=True)
        if (descriptor := try_lock(slot)) is not None:
            try:
                yield slot
            finally:
                os.close(descriptor)
            return
