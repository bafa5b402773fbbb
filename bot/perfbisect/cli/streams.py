"""stdout and stderr, whatever they lead to."""

import codecs
import io
import os
import sys
from pathlib import Path
from typing import Any, TextIO, cast

from perfbisect.system.secrets import hide

_IN_ASCII = {"→": "->", "−": "-", "–": "-", "…": "...", "±": "+/-", "×": "x"}


class _WithoutSecrets:
    """A stream that hides secrets in whatever is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(hide(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def without_secrets_in(stream: TextIO) -> TextIO:
    return cast(TextIO, _WithoutSecrets(stream))


def prepare_streams() -> None:
    """A character that the terminal's encoding lacks must not cost the result."""
    codecs.register_error("perfbisect", _in_ascii)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="perfbisect")


def flush_streams() -> bool:
    """Whether all was written. What was not is dropped, or Python would exit with a status of its own."""
    is_written = True
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            is_written = False
    return is_written


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_IN_ASCII.get(each, "?") for each in error.object[error.start : error.end]), error.end
