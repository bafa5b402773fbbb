"""What a process prints, held in memory.

A file would lose some of it unseen: to a full disk, to a size limit, or to `> /dev/stdout`, which empties it.
"""

import os
import threading
import time
from collections.abc import Callable

from perfbisect.system.native import native

MAX_OUTPUT = 64 * 1024 * 1024
_PIPE_BYTES = 65536


class Output:
    """Never blocks on the pipe, which a forked child may hold open for ever."""

    def __init__(self, tap: Callable[[bytes], None] | None = None) -> None:
        """The caller closes `writing` once the process has it."""
        self._pipe, self.writing = native.pipe()
        self._lock, self._closing, self._is_open = threading.Lock(), False, True
        self._read, self._told, self._tap = bytearray(), 0, tap
        self.is_whole = threading.Event()  # every writer has closed its end
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def size(self) -> int:
        return len(self._read)

    def tail(self, limit: int) -> bytes:
        self._drain()
        with self._lock:
            return bytes(self._read[-limit:])

    def new_lines(self) -> bytes:
        """The whole lines since the last call."""
        self._drain()
        with self._lock:
            start, self._told = self._told, max(self._told, self._read.rfind(b"\n", self._told) + 1)
            return bytes(self._read[start : self._told])

    def close(self) -> None:
        self._closing = True

    def _follow(self) -> None:
        while not (self._closing or self.is_whole.is_set()):
            native.await_pipe(self._pipe)
            if self._drain() < _PIPE_BYTES // 4:
                time.sleep(0.001)  # waking for each line would take time from the workload
        with self._lock:
            self._is_open = False
            os.close(self._pipe)

    def _drain(self) -> int:
        with self._lock:
            before = self.size
            while self._is_open and self.size <= MAX_OUTPUT:
                if (chunk := native.read_pipe(self._pipe, _PIPE_BYTES)) is None:
                    break
                if not chunk:
                    self.is_whole.set()
                    break
                self._read += chunk
                if self._tap:
                    self._tap(chunk)
            return self.size - before
