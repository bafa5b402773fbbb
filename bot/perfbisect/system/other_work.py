"""Measures the work of other programs on our cores, and sits out its bursts."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from perfbisect.system import host, processes

_LONGEST_BURST_SECONDS = 3  # Work that lasts longer is not waited for.
_MOST_SECONDS_SAVED_UP = 6
_POLL_SECONDS = 0.003


class WorkMeter:
    """Counts CPU seconds from the moment that it is made."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._busy = _busy_seconds()
        self._children = processes.seconds_of_children()
        self._own = time.process_time()

    def read(self) -> tuple[float, float, float]:
        """Return the CPU seconds of our children, those of other programs, and the time that has passed."""
        children = processes.seconds_of_children() - self._children
        others = _busy_seconds() - self._busy - children - (time.process_time() - self._own)
        return children, max(others, 0), time.perf_counter() - self._started


def _busy_seconds() -> float:
    """Return the time for which our cores have worked, or were taken away by a hypervisor."""
    total = 0.0
    if sys.platform == "linux":
        ours = os.sched_getaffinity(0)
        for core, times in enumerate(psutil.cpu_times(percpu=True)):
            if core in ours:
                total += times.user + times.nice + times.system + times.steal
    return total


class Bursts:
    """Waits for short bursts of other work to end. In the long run it takes at most half of the time."""

    def __init__(self) -> None:
        self._busy_since: float | None = None
        self._was_crowded = False
        self._seconds_saved_up: float = _MOST_SECONDS_SAVED_UP
        self._last_wait_ended = time.monotonic()

    def has_begun(self, threads: int) -> bool:
        """Tell whether a running launch of so many threads has met a burst that is worth a wait."""
        was_crowded = self._was_crowded
        self._was_crowded = self._busy_since is None and _is_crowded(threads, running=threads)
        return was_crowded and self._was_crowded  # One look may catch a thread of our own.

    def sit_out(self, threads: int, check: Callable[[], None]) -> None:
        """Wait until there are cores for so many threads. Nothing of ours may run. `check` may raise."""
        self._was_crowded = False
        started = time.monotonic()
        saved_up = min(self._seconds_saved_up + started - self._last_wait_ended, _MOST_SECONDS_SAVED_UP)
        while _is_crowded(threads, running=0):
            if self._busy_since is None:
                self._busy_since = time.monotonic()
            if time.monotonic() >= min(self._busy_since + _LONGEST_BURST_SECONDS, started + saved_up):
                break
            check()
            time.sleep(_POLL_SECONDS)
        else:
            self._busy_since = None
        self._last_wait_ended = time.monotonic()
        self._seconds_saved_up = saved_up - (self._last_wait_ended - started)


def _is_crowded(threads: int, *, running: int) -> bool:
    """Tell whether other work leaves too few cores for these threads, of which so many are running."""
    # The fourth field, such as 3/120, starts with the threads that are runnable right now. We are one.
    fields = host.read(Path("/proc/loadavg")).split()
    if len(fields) < 4:
        return False
    others = int(fields[3].partition("/")[0]) - 1 - running
    return others > 0 and others + threads > (os.cpu_count() or 1)
