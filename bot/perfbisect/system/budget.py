"""The time that a command may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from perfbisect.errors import OutOfBudget


class Budget:
    def __init__(self, seconds: float | None = None, reason: str = "The time budget is spent") -> None:
        self._reason = reason
        self._deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        self.ran_out = False  # the whole or a share

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> None:
        if time.monotonic() >= self._deadline:
            self.ran_out = True
            raise OutOfBudget(self._reason)

    @contextmanager
    def share(self, part: float) -> Iterator[None]:
        """Allow only this part of the time left. A part of 0 stops the work of other threads."""
        whole, now = self._deadline, time.monotonic()
        self._deadline = now + (whole - now) * part if part else now
        try:
            yield
        finally:
            self._deadline = whole
