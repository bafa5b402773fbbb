"""A launch's share of the machine, as the code that starts and times its processes sees it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Setting = Callable[[], AbstractContextManager[object]]


class Turn:
    """That of a launch which has the machine to itself. `system.turns` has one that shares it."""

    def clock(self) -> float:
        """Return seconds on a clock that stands still while the launch is stopped."""
        return time.perf_counter()

    def check(self) -> None:
        """Raise an exception if the launch is no longer wanted."""

    def meet(self) -> None:
        """Wait until the other launches have come as far, so that all do their next work side by side."""

    @contextmanager
    def running(self, pid: int, mark: str) -> Iterator[None]:
        """Within the block, the launch consists of this process and all that it starts."""
        yield

    @contextmanager
    def keeping(self, setting: Setting) -> Iterator[None]:
        """Within the block, be inside `setting` whenever the launch runs. Other launches may need another."""
        with setting():
            yield
