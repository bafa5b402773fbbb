"""Stops and continues all the processes of a launch, and ends them if perfbisect dies. Linux only."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from perfbisect.system.processes import mark_of

_STOPPING_SECONDS = 2  # A thread stops once it gets a core, unless the kernel is busy on its behalf.
_POLL_SECONDS = 0.0002
_STARTING_SECONDS = 2  # A process shows no environment while it loads a program, so one look is not enough.
# Each line lists process groups. The input ends when perfbisect does, however that happens.
_GUARD_SCRIPT = 'while read line; do groups=$line; done; [ -z "$groups" ] || kill -s KILL -- $groups'


class Guard:
    """A process outside our session that kills what we leave behind, since a stopped process never ends."""

    def __init__(self) -> None:
        self._groups: dict[object, Collection[int]] = {}
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def watch(self, owner: object, groups: Collection[int]) -> None:
        """Replace the process groups of one owner."""
        if self._groups.get(owner) == groups:
            return
        self._groups[owner] = groups
        line = " ".join(f"-{group}" for own in self._groups.values() for group in own)
        assert self._process.stdin
        self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        self._process.communicate()


class Family:
    """A command's process and all that it starts, also those that leave its group or its session."""

    def __init__(self, pid: int, mark: str, earlier_pids: Collection[int], guard: Guard) -> None:
        self._mark = mark
        self._guard = guard
        self._first_seen = dict.fromkeys(earlier_pids, -math.inf)
        self._members = {pid}
        self._sessions = {pid}
        self._stopped_groups: set[int] = set()

    def computing(self) -> dict[int, int]:
        """Return how many threads each process has on a core or waiting for one, without those with none."""
        threads = self._runnable_threads()
        if not threads and self._find_members():
            threads = self._runnable_threads()
        return threads

    def stop(self) -> float:
        """Stop them all, and return when that was by `time.perf_counter`."""
        stopped_at = time.perf_counter()
        while True:
            groups = self._groups() - self._stopped_groups
            if groups:
                self._stopped_groups |= groups
                self._guard.watch(self, set(self._stopped_groups))
                _signal_groups(groups, stop=True)
                stopped_at = time.perf_counter()
            while self._runnable_threads() and time.perf_counter() < stopped_at + _STOPPING_SECONDS:
                time.sleep(_POLL_SECONDS)
            if not (self._find_members() or self._groups() - self._stopped_groups):
                return stopped_at

    def go_on(self) -> None:
        _signal_groups(self._stopped_groups, stop=False)
        self._stopped_groups.clear()

    def release(self) -> None:
        """Leave them to whoever started the command."""
        self.go_on()
        self._guard.watch(self, set())

    def _find_members(self) -> bool:
        """Look among the processes that are new, and return whether any belongs here."""
        pids = set(psutil.pids())
        self._members &= pids
        now = time.monotonic()
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in pids}
        new = {pid for pid in pids - self._members if now - self._first_seen[pid] < _STARTING_SECONDS}
        found = set(filter(self._belongs, new))
        self._members |= found
        return bool(found)

    def _belongs(self, pid: int) -> bool:
        if sys.platform == "linux":
            with suppress(OSError):
                session = os.getsid(pid)
                if session in self._sessions or mark_of(pid) == self._mark:
                    self._sessions.add(session)
                    return True
        return False

    def _groups(self) -> set[int]:
        groups: set[int] = set()
        if sys.platform == "linux":
            for pid in self._members:
                with suppress(OSError):
                    groups.add(os.getpgid(pid))
        return groups

    def _runnable_threads(self) -> dict[int, int]:
        counts = {}
        for pid in self._members:
            with suppress(OSError):
                count = sum(_is_runnable(thread) for thread in Path(f"/proc/{pid}/task").iterdir())
                if count:
                    counts[pid] = count
        return counts


def _is_runnable(thread: Path) -> bool:
    try:
        status = (thread / "stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b") ")[2].startswith(b"R")


def _signal_groups(groups: Iterable[int], *, stop: bool) -> None:
    if sys.platform == "linux":
        for group in groups:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGSTOP if stop else signal.SIGCONT)
