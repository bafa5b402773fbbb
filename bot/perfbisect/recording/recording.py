"""The file that `perfbisect record` writes, and the line that it prints for each request.

A request is written as it arrives, and taken out again if the server rejects it. So the file has the order of
arrival, and is whole whenever we are killed.
"""

import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from perfbisect.errors import BadInput
from perfbisect.inputs.replay_file import LIMITS, MAX_BYTES, MAX_REQUESTS, as_line
from perfbisect.inputs.replay_request import RecordedRequest
from perfbisect.system.files import replacing

_ONLY_THE_USER = 0o600


@dataclass(eq=False)
class Entry:
    """A request that has arrived, as its line of the file."""

    text: bytes = field(repr=False)


class Recording:
    """A new replay file. Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._entries: list[Entry] = []
        self._arrivals = 0
        self._has_stopped = False
        self._is_closed = False
        self.could_not_write = False

    def __enter__(self) -> Self:
        if os.path.lexists(self._path):
            raise BadInput(f"{self._path} exists already, and is never overwritten. Give --out a new file.")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(_ONLY_THE_USER, exist_ok=False)
        except OSError as error:
            raise BadInput(f"Cannot write {self._path}: {error.strerror}.") from error
        return self

    def __exit__(self, *_failure: object) -> None:
        with self._lock:
            self._has_stopped = True
            self._is_closed = True
            with suppress(OSError):
                if not self._path.stat().st_size:
                    self._path.unlink()

    @property
    def count(self) -> int:
        return len(self._entries)

    def add(self, request: RecordedRequest) -> Entry:
        """Write a request down, if the reader would still take the file."""
        with self._lock:
            self._arrivals += 1
            entry = Entry(as_line(replace(request, line=self._arrivals)))
            size = sum(len(each.text) for each in self._entries)
            if self._has_stopped or self.count == MAX_REQUESTS or size + len(entry.text) > MAX_BYTES:
                return entry
            try:
                with open(self._path, "ab", opener=_open_privately) as file:
                    file.write(entry.text)
            except OSError as error:
                with suppress(OSError):
                    os.truncate(self._path, size)
                self._give_up(error)
            else:
                self._entries.append(entry)
            return entry

    def keep(self, entry: Entry) -> bool:
        """Note that the server has not rejected a request, and tell whether it is in the file."""
        with self._lock:
            if entry in self._entries:
                return True
            # A later request might still fit, but the conversation would have a gap.
            if not self._has_stopped:
                self._stop(f"A replay file may hold {LIMITS}.")
            return False

    def take_out(self, entry: Entry) -> None:
        """Remove a request from the file."""
        with self._lock:
            if self._is_closed or entry not in self._entries:
                return
            others = [each for each in self._entries if each is not entry]
            try:
                with replacing(self._path) as draft:
                    draft.chmod(_ONLY_THE_USER)
                    draft.write_bytes(b"".join(each.text for each in others))
            except OSError as error:
                self._give_up(error)
            else:
                self._entries = others

    def tell(self, line: str) -> None:
        """Print a line for the user."""
        with self._lock:
            self._print(line)

    def _give_up(self, error: OSError) -> None:
        self.could_not_write = True
        self._stop(f"Cannot write {self._path}: {error.strerror}.")

    def _stop(self, reason: str) -> None:
        self._has_stopped = True
        self._print(f"The recording has stopped. {reason} Requests are still passed on.")

    def _print(self, line: str) -> None:
        if not self._is_closed:
            with suppress(OSError):  # The client is served even if nobody reads this any more.
                print(line, file=sys.stderr, flush=True)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, _ONLY_THE_USER)
