"""The entry point: parse, dispatch, and turn every failure into one message and an exit code."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from perfbisect.cli.arguments import parse
from perfbisect.errors import PerfbisectError

INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(argv: list[str] | None = None) -> int:
    try:
        with _interruptible():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return _fail(
            "Interrupted. The work done is kept, and the same command goes on from here.", INTERRUPTED
        )
    except PerfbisectError as error:
        return _fail(str(error), error.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 3
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        return _fail(
            f"{error.strerror or error}{where}. The work done is kept; fix that and run this again.", 3
        )
    except Exception:
        # Python's own status, 1, would read as "no single commit is to blame".
        return _fail(f"This is a bug in perfbisect. The work done is kept.\n{traceback.format_exc()}", 3)


def _dispatch(argv: list[str]) -> int:
    # Imported late, so that --help is instant.
    if argv[:1] == ["github"]:
        from perfbisect.cli import github_steps

        return github_steps.main(argv[1:])
    options = parse(argv)
    from perfbisect.cli.commands import COMMANDS

    return COMMANDS[options.command](options)


def _fail(message: str, code: int) -> int:
    printable = "".join(each if each.isprintable() or each == "\n" else " " for each in message)
    print(f"perfbisect: {printable}", file=sys.stderr)
    return code


@contextmanager
def _interruptible() -> Iterator[None]:
    def interrupt(_number: int, _frame: FrameType | None) -> None:
        # A second signal must not cut short the killing of the children.
        for each in handlers:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    handlers = {}
    if threading.current_thread() is threading.main_thread():
        # nohup ignores SIGHUP on purpose.
        wanted = (
            each for each in _SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN
        )
        handlers = {each: signal.signal(each, interrupt) for each in wanted}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
