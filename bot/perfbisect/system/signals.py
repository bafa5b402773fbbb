"""Every request to end arrives as KeyboardInterrupt."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from perfbisect.system.native import native


@contextmanager
def interruptible() -> Iterator[None]:
    def interrupt(_number: int, _frame: FrameType | None) -> None:
        # A second signal must not cut short the killing of the children.
        for each in handlers:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    handlers = {}
    if threading.current_thread() is threading.main_thread():
        # nohup ignores SIGHUP on purpose.
        ending = native.ENDING_SIGNALS
        wanted = (n for n in ending if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN)
        handlers = {each: signal.signal(each, interrupt) for each in wanted}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
