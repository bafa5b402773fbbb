"""The operations that differ between systems, for Linux and macOS. `windows` has the same names."""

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

PROGRAM_SUFFIX = ""
LIBRARY_SUFFIX = ".so"
LIBRARY_PATH = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
GIT_SETTINGS: tuple[tuple[str, str], ...] = ()
join_words = shlex.join
split_words = shlex.split


def open_locked(path: Path, *, shared: bool) -> int | None:
    """Return a descriptor that holds a lock on the path until it is closed, or None if another holds it."""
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
    """Return the words that have the system's shell run a command."""
    return ["sh", "-c", command]


def start(
    words: Sequence[str], cwd: Path, env: Mapping[str, str], out: int, err: int
) -> "subprocess.Popen[bytes]":
    """Start a program so that `kill_tree` can end it together with all that it starts."""
    return subprocess.Popen(
        words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
    )


def kill_tree(pid: int) -> None:
    """Kill a process that `start` gave, and all that it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_stray(pid: int) -> bool:
    """Kill a process with its group, unless that group is ours. Tell whether it was killed."""
    group = os.getpgid(pid)
    if group == os.getpgrp():
        return False
    kill_tree(group)
    return True


def descendants(pid: int) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(pid).children(recursive=True)}
    except psutil.Error:
        return set()


def abnormal_end(status: int) -> str | None:
    """Say how a process with this status crashed, or return None if it exited by itself."""
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return None


def without_variables(command: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """Return a command that runs without these variables, for callers that can only add some."""
    if not names:
        return command
    return ["env", *(f"-u{name}" for name in names), *command]


def pipe() -> tuple[int, int]:
    """Return the descriptors of a new pipe's two ends. The first is for `read_pipe`."""
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    return reading, writing


def await_pipe(reading: int) -> None:
    """Wait until there may be something to read, but never for long."""
    with selectors.DefaultSelector() as selector:
        selector.register(reading, selectors.EVENT_READ)
        selector.select(0.5)


def read_pipe(reading: int, most: int) -> bytes | None:
    """Return the bytes that wait, None if there are none yet, or b"" once every writer has closed its end."""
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
    """Return the paths under which a C program that runs in `cwd` can open the file."""
    return [str(path)]
