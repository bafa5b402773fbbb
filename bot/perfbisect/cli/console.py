"""Write to stdout and stderr safely, whatever they lead to, and end any failure with one message there."""

import io
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO, cast

from perfbisect.errors import PerfbisectError
from perfbisect.system.secrets import hide

WIDTH = 80


def prepare_streams() -> None:
    """Make both streams exist and write UTF-8, so that no character of a result can fail to print."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # The caller has closed it.
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8", errors="replace"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")


def flush_streams() -> bool:
    """Flush both streams, and tell whether all was written.

    What was not is dropped, or Python would try again as it exits, and end with a status of its own.
    """
    is_written = True
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            is_written = False
    return is_written


class _WithoutSecrets:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(hide(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def without_secrets(stream: TextIO) -> TextIO:
    """Return a stream that hides the secrets in all that is written to it."""
    return cast(TextIO, _WithoutSecrets(stream))


def printable(text: str) -> str:
    """Return the text with a space for each character that could steer a terminal. Line breaks stay."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def failure_message(error: BaseException) -> str:
    """Return what the user is told of an error, without any secret."""
    if isinstance(error, KeyboardInterrupt):
        message = "Interrupted. The work done is kept, and `perfbisect resume` or the same command goes on."
    elif isinstance(error, PerfbisectError):
        message = str(error)
    elif isinstance(error, OSError):
        where = f" ({error.filename})" if error.filename else ""
        message = f"{error.strerror or error}{where}. The work done is kept; fix that and run this again."
    else:
        trace = "".join(traceback.format_exception(error))
        message = f"This is a bug in perfbisect. The work done is kept.\n{trace}"
    return hide(message)


def report_failure(error: BaseException) -> int:
    """Print the message for an error, and return the exit code that goes with it."""
    with suppress(OSError):  # stderr itself may be what failed.
        print(f"perfbisect: {printable(failure_message(error))}", file=sys.stderr)
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, PerfbisectError):
        return error.exit_code
    return 3  # Python's own status for a bug, 1, would read as "no single commit is to blame".
