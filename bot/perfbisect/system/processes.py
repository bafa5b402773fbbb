"""The processes that perfbisect started, even those that left their group: find, weigh and end them."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import psutil

from perfbisect.system.native import native

# Every child inherits "<owner's pid>:<owner's start>:<serial>", which outlives a killed owner.
MARK = "PERFBISECT_PROCESS"
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO
exists = psutil.pid_exists


@cache
def owner() -> str:
    return f"{os.getpid()}:{psutil.Process().create_time():.0f}"


def kill_marked(pids: Iterable[int], doomed: Callable[[str], bool]) -> list[psutil.Process]:
    killed = []
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            mark = process.environ().get(MARK)
            if mark and doomed(mark) and native.kill_stray(pid):
                killed.append(process)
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


def with_descendants(pid: int) -> set[int]:
    return {pid, *native.descendants(pid)}


def ram_used(pids: Iterable[int]) -> int:
    together = largest = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            parents, own = psutil.Process(process.ppid()).memory_info(), process.memory_info()
            # A child just forked has its parent's size, and shows its parent's pages as its own.
            if own.vms != parents.vms:
                together += own.rss
            # Linux keeps each process's own peak, which catches a spike between two looks.
            mark = re.search(rb"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes())
            largest = max(largest, int(mark[1]) * 1024 if mark else 0)
    return max(together, largest)


def listening_on(host: str, port: int) -> set[int]:
    """As far as the system tells this user."""
    try:
        sockets = psutil.net_connections("tcp4")
    except (psutil.Error, OSError):
        return set()
    return {s.pid for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr == (host, port) and s.pid}


def sees_host_pids() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _FIRST_PID_NAMESPACE
    except OSError:
        return False
