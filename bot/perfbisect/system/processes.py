"""Find, weigh and end the processes that perfbisect started, and end in order when asked to."""

import os
import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from types import FrameType

import psutil

from perfbisect.system import native

# Every child inherits "<owner's pid>:<owner's start>:<serial>" in this variable. So it can be found even
# after it has left its process group, or its owner has been killed.
MARK = "PERFBISECT_PROCESS"
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO
_serials = count()
_seconds_of_orphans: list[float] = []  # The system counts only what a parent has waited for.


@contextmanager
def interruptible() -> Iterator[None]:
    """Within the block, every signal that asks us to end arrives as KeyboardInterrupt."""
    earlier_handlers = {}

    def interrupt(_number: int, _frame: FrameType | None) -> None:
        # A second signal must not cut short the killing of the children.
        for ending in native.ENDING_SIGNALS:
            if ending in earlier_handlers:
                signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread():
        for ending in native.ENDING_SIGNALS:
            is_under_nohup = ending.name == "SIGHUP" and signal.getsignal(ending) == signal.SIG_IGN
            if not is_under_nohup:
                earlier_handlers[ending] = signal.signal(ending, interrupt)
    try:
        yield
    finally:
        for ending, handler in earlier_handlers.items():
            signal.signal(ending, handler)


def new_mark() -> str:
    """Return a value of `MARK` for one command and all that it starts."""
    return f"{_owner()}:{next(_serials)}"


@cache
def _owner() -> str:
    return f"{os.getpid()}:{psutil.Process().create_time():.0f}"


def mark_of(pid: int) -> str | None:
    """Return the value of `MARK` that a process has, or None if it has none or does not tell."""
    try:
        return psutil.Process(pid).environ().get(MARK)
    except (psutil.Error, OSError):
        return None


def kill_marked(pids: Iterable[int], is_doomed: Callable[[str], bool]) -> list[psutil.Process]:
    """Kill those of the processes whose mark `is_doomed` accepts, and return them."""
    killed = []
    for pid in pids:
        with suppress(psutil.Error, OSError):
            mark = mark_of(pid)
            if not mark or not is_doomed(mark):
                continue
            process = psutil.Process(pid)
            if native.kill_stray(pid):
                killed.append(process)
    return killed


def reap_orphans() -> int:
    """End whatever a killed run left behind, and return how many processes that was."""
    killed = kill_marked(psutil.pids(), _has_lost_its_owner)
    psutil.wait_procs(killed, timeout=1)
    return len(killed)


def _has_lost_its_owner(mark: str) -> bool:
    try:
        pid, started, _ = mark.split(":")
        process = psutil.Process(int(pid))
        is_same_process = abs(process.create_time() - float(started)) < 3  # A pid may be used again.
        return not is_same_process or process.status() == psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, ValueError):
        return True


def exists(pid: int) -> bool:
    return psutil.pid_exists(pid)


def with_descendants(pid: int) -> set[int]:
    """Return the pid, and those of all the processes that it has started."""
    return {pid, *native.descendants(pid)}


def count_orphans_of(pid: int) -> None:
    """Add the descendants of a process that is about to be killed to `seconds_of_children`."""
    for descendant in native.descendants(pid):
        with suppress(psutil.Error, OSError):
            times = psutil.Process(descendant).cpu_times()
            _seconds_of_orphans.append(times.user + times.system)


def seconds_of_children() -> float:
    """Return the CPU time of all the commands that have ended."""
    times = os.times()
    return times.children_user + times.children_system + sum(_seconds_of_orphans)


def ram_used(pids: Iterable[int]) -> int:
    """Return the bytes that the processes hold together, or the peak of one of them if that is more."""
    together = 0
    highest_peak = 0
    for pid in pids:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            parent_memory = psutil.Process(process.ppid()).memory_info()
            memory = process.memory_info()
            # A child just forked has its parent's size, and shows its parent's pages as its own.
            if memory.vms != parent_memory.vms:
                together += memory.rss
            # Linux keeps each process's own peak, which catches a spike between two looks.
            peak = re.search(rb"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_bytes())
            if peak:
                highest_peak = max(highest_peak, int(peak[1]) * 1024)
    return max(together, highest_peak)


def listening_on(host: str, port: int) -> set[int]:
    """Return the pids that listen on an address, as far as the system tells this user."""
    try:
        sockets = psutil.net_connections("tcp4")
    except (psutil.Error, OSError):
        return set()
    pids = set()
    for socket in sockets:
        if socket.status == psutil.CONN_LISTEN and socket.laddr == (host, port) and socket.pid:
            pids.add(socket.pid)
    return pids


def sees_host_pids() -> bool:
    """Tell whether our pids are the kernel's own, which in a container they are not."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino == _FIRST_PID_NAMESPACE
    except OSError:
        return False
