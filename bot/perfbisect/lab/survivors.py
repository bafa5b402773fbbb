"""Find and end the processes that perfbisect started, even those that left their group."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterable
from functools import cache

import psutil

# Every child inherits "<owner's pid>:<owner's start>:<serial>", which outlives a killed owner.
MARK = "PERFBISECT_PROCESS"


@cache
def owner() -> str:
    return f"{os.getpid()}:{psutil.Process().create_time():.0f}"


def kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def kill_marked(pids: Iterable[int], doomed: Callable[[str], bool]) -> list[psutil.Process]:
    killed = []
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            mark = process.environ().get(MARK)
            if mark and doomed(mark) and os.getpgid(pid) != os.getpgrp():
                killed.append(process)
                kill_group(os.getpgid(pid))
    return killed


def reap_orphans() -> int:
    """End whatever a killed run left behind, and say how many there were."""
    killed = kill_marked(psutil.pids(), lambda mark: not _owner_lives(mark))
    psutil.wait_procs(killed, timeout=1)
    return len(killed)


def _owner_lives(mark: str) -> bool:
    try:
        pid, started, _ = mark.split(":")
        process = psutil.Process(int(pid))
        return abs(process.create_time() - float(started)) < 3 and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return False
