"""Linux's and macOS's way to do what `windows` does in another."""

import contextlib
import os
import selectors
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

assert sys.platform != "win32"

import fcntl

PROGRAM_SUFFIX, LIBRARY_SUFFIX = "", ".so"
LIBRARY_PATH = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GIT_SETTINGS: tuple[tuple[str, str], ...] = ()
join_words, split_words = shlex.join, shlex.split


def open_locked(path: Path, *, shared: bool) -> int | None:
    """A descriptor that holds the lock until it is closed. None if another holds it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError | PermissionError):
            return None
        raise
    return descriptor


def shell_words(command: str) -> list[str]:
    return ["sh", "-c", command]


def start(
    words: Sequence[str], cwd: Path, env: Mapping[str, str], out: int, err: int
) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
    )


def kill_tree(pid: int) -> None:
    """Of a process that `start` gave."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_stray(pid: int) -> bool:
    """With its group, unless that is ours."""
    if is_stray := (group := os.getpgid(pid)) != os.getpgrp():
        kill_tree(group)
    return is_stray


def descendants(pid: int) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(pid).children(recursive=True)}
    except psutil.Error:
        return set()


def abnormal_end(status: int) -> str | None:
    return f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else None


def without_variables(command: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """For callers that can add variables to a command's environment, but not remove them."""
    return ["env", *(f"-u{name}" for name in names), *command] if names else command


def pipe() -> tuple[int, int]:
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    return reading, writing


def await_pipe(reading: int) -> None:
    """Returns when there may be something to read, and otherwise soon."""
    with selectors.DefaultSelector() as selector:
        selector.register(reading, selectors.EVENT_READ)
        selector.select(0.5)


def read_pipe(reading: int, most: int) -> bytes | None:
    """None if nothing is waiting, and empty once every writer has closed its end."""
    try:
        return os.read(reading, most)
    except BlockingIOError:
        return None


def link_folder(link: Path, folder: Path) -> None:
    link.symlink_to(folder)


def is_link(path: Path) -> bool:
    return path.is_symlink()


def delete_file(path: Path) -> None:
    path.unlink(missing_ok=True)


def rename(old: Path, new: Path) -> None:
    old.replace(new)


def is_executable(path: Path) -> bool:
    return os.access(path, os.X_OK)


def spellings(path: Path, cwd: Path) -> list[str]:
    """Those under which a C program that runs in `cwd` can open the file."""
    return [str(path)]
