"""Windows's way to do what `posix` does in another. That one has the docstrings that they share."""

import contextlib
import ctypes
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil
import tenacity
from platformdirs import user_cache_path

from perfbisect.digest import digest

assert sys.platform == "win32"

import _winapi
import msvcrt
from ctypes import wintypes

from perfbisect.system.windows_jobs import Job

PROGRAM_SUFFIX, LIBRARY_SUFFIX = ".exe", ".dll"
LIBRARY_PATH = "PATH"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
# What `git init` would find out. Making a link takes a privilege that few users have.
GIT_SETTINGS = (("core.longpaths", "true"), ("core.symlinks", "false"), ("core.fileMode", "false"))

_CREATE_SUSPENDED = 0x4
_LOCK_AT_ONCE, _LOCK_EXCLUSIVELY, _LOCK_IS_HELD = 0x1, 0x2, 33
_NO_ERROR_DIALOGS = 0x8003
_PIPE_BYTES = 1024 * 1024  # it is emptied only every few milliseconds, and a full one stalls the workload
_FIRST_CRASH_STATUS = 0xC0000000
_CRASHES = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC000007B: "it is for another processor",
    0xC0000135: "a DLL is missing, perhaps of the Visual C++ Redistributable",
    0xC0000139: "a DLL lacks a function",
}
# A virus scanner holds each new file open for a moment, and so does a process that has just been ended.
_while_in_use = tenacity.retry(
    retry=tenacity.retry_if_exception_type(PermissionError),
    wait=tenacity.wait_fixed(0.1),
    stop=tenacity.stop_after_delay(5),
    reraise=True,
)
_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_jobs: dict[int, Job] = {}


def open_locked(path: Path, *, shared: bool) -> int | None:
    """Windows locks no folder, and renames none that holds an open file. A file elsewhere stands for it."""
    folder = user_cache_path("perfbisect", appauthor=False) / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / digest(os.path.normcase(path.resolve(strict=True))), os.O_RDWR | os.O_CREAT)
    handle, from_the_start = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), (ctypes.c_void_p * 5)()
    if _kernel.LockFileEx(handle, _LOCK_AT_ONCE | _LOCK_EXCLUSIVELY * (not shared), 0, 1, 0, from_the_start):
        return descriptor
    error = ctypes.get_last_error()
    os.close(descriptor)
    if error != _LOCK_IS_HELD:
        raise ctypes.WinError(error)
    return None


class _Verbatim(str):
    """A word that is quoted already, by cmd's rules and not by those of other programs."""


def shell_words(command: str) -> list[str]:
    # cmd would stop at the first line break.
    line = " && ".join(filter(None, map(str.strip, command.splitlines())))
    return [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/s", "/c", _Verbatim(f'"{line}"')]


def join_words(words: Sequence[str]) -> str:
    """Quoted for the program, and then escaped for cmd."""
    return re.sub(
        r'[()%!^"<>&|]', r"^\g<0>", subprocess.list2cmdline([" ".join(x.splitlines()) for x in words])
    )


def split_words(text: str) -> list[str]:
    """A backslash is part of a path."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    return list(words)


def start(
    words: Sequence[str], cwd: Path, env: Mapping[str, str], out: int, err: int
) -> "subprocess.Popen[bytes]":
    env = {name.upper(): value for name, value in env.items()}
    words = [_program(words[0], env.get("PATH", "")), *words[1:]]
    line = " ".join(x if isinstance(x, _Verbatim) else subprocess.list2cmdline([x]) for x in words)
    # Children inherit this. A missing DLL would otherwise open a window, and wait for a click.
    _kernel.SetErrorMode(_NO_ERROR_DIALOGS)
    # Suspended, so that it starts no child before it is in the job.
    flags = _CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
    child = subprocess.Popen(
        line, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, creationflags=flags
    )
    try:
        _jobs[child.pid] = Job(child.pid)
        psutil.Process(child.pid).resume()
    except BaseException:
        child.kill()
        raise
    return child


def _program(name: str, path: str) -> str:
    """Windows itself would search our PATH and not the child's, and our working folder first."""
    folders = [Path(folder.strip('"')) for folder in path.split(os.pathsep) if folder]
    endings = (PROGRAM_SUFFIX, ".bat", ".cmd", "")
    files = (folder / (name + ending) for folder in folders for ending in endings)
    return str(next((file for file in files if is_executable(file) and os.path.isfile(file)), name))  # noqa: PTH113


def kill_tree(pid: int) -> None:
    if job := _jobs.pop(pid, None):
        job.end()


def kill_stray(pid: int) -> bool:
    """No process outlives its job."""
    return False


def descendants(pid: int) -> set[int]:
    return _jobs[pid].members() - {pid} if pid in _jobs else set()


def abnormal_end(status: int) -> str | None:
    return f"crashed ({_CRASHES.get(status, f'{status:#x}')})" if status >= _FIRST_CRASH_STATUS else None


def without_variables(command: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    """There is no `env`, so they go from our own environment."""
    for name in names:
        os.environ.pop(name, None)
    return command


def pipe() -> tuple[int, int]:
    reading, writing = _winapi.CreatePipe(None, _PIPE_BYTES)
    return msvcrt.open_osfhandle(reading, os.O_RDONLY), msvcrt.open_osfhandle(writing, os.O_WRONLY)


def await_pipe(reading: int) -> None:
    time.sleep(0.01)


def read_pipe(reading: int, most: int) -> bytes | None:
    try:
        waiting = int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(reading))[0])
    except BrokenPipeError:
        return b""
    return os.read(reading, min(waiting, most)) if waiting else None


def link_folder(link: Path, folder: Path) -> None:
    """Some file systems have no junctions. A path through the link then leads nowhere, as it should."""
    with contextlib.suppress(OSError):
        _winapi.CreateJunction(str(folder), str(link))


def is_link(path: Path) -> bool:
    try:
        return path.lstat().st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)
    except OSError:
        return False


@_while_in_use
def delete_file(path: Path) -> None:
    if not is_link(path) and path.exists():
        path.chmod(stat.S_IWRITE)  # git's objects are read-only
    path.unlink(missing_ok=True)


@_while_in_use
def rename(old: Path, new: Path) -> None:
    if new.is_dir():
        raise FileExistsError(new)  # which Windows would report as a lack of permission
    old.replace(new)


def is_executable(path: Path) -> bool:
    return path.suffix.lower() in (PROGRAM_SUFFIX, ".com", ".bat", ".cmd")


def spellings(path: Path, cwd: Path) -> list[str]:
    """A C program gets its arguments in the local code page, and llama.cpp reads them as UTF-8."""
    found = [str(path)]
    with contextlib.suppress(ValueError):  # on another drive
        found.append(os.path.relpath(path, cwd))
    short = ctypes.create_unicode_buffer(32768)
    if _kernel.GetShortPathNameW(str(path.parent), short, len(short)):
        # The name stays, since that of a split model says where the other parts are.
        found += [str(Path(short.value, path.name))]
    if _kernel.GetShortPathNameW(str(path), short, len(short)):
        found.append(short.value)
    return list(filter(str.isascii, found))
