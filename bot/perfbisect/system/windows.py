"""The operations that differ between systems, for Windows. `posix` says what each of them does."""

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

PROGRAM_SUFFIX = ".exe"
LIBRARY_SUFFIX = ".dll"
LIBRARY_PATH = "PATH"
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
# These are what `git init` would find out. Making a link takes a privilege that few users have.
GIT_SETTINGS = (("core.longpaths", "true"), ("core.symlinks", "false"), ("core.fileMode", "false"))

_CREATE_SUSPENDED = 0x4
_LOCK_AT_ONCE = 0x1
_LOCK_EXCLUSIVELY = 0x2
_LOCK_IS_HELD = 33
_KILL_ON_CLOSE = 0x2000
_PROCESS_IDS = 3
_EXTENDED_LIMITS = 9
_SET_QUOTA_AND_TERMINATE = 0x101
_MOST_MEMBERS = 4096
_SECONDS_TO_END = 2
_NO_ERROR_DIALOGS = 0x8003
_PIPE_BYTES = 1024 * 1024  # It is emptied only every few milliseconds, and a full one stalls the workload.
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
_kernel.CreateJobObjectW.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """This is Windows's JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_processes_and_affinity", ctypes.c_size_t * 4),
        ("priority_and_scheduling", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _Members(ctypes.Structure):
    """This is Windows's JOBOBJECT_BASIC_PROCESS_ID_LIST."""

    _fields_ = (
        ("assigned", wintypes.DWORD),
        ("listed", wintypes.DWORD),
        ("pids", ctypes.c_size_t * _MOST_MEMBERS),
    )


class _Job:
    """A process and all that it starts, which Windows ends when we end, however that happens."""

    def __init__(self, pid: int) -> None:
        self._handle = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = _Limits(flags=_KILL_ON_CLOSE)
        process = _winapi.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        try:
            is_limited = _kernel.SetInformationJobObject(
                self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
            )
            if not is_limited:
                raise ctypes.WinError(ctypes.get_last_error())
            if not _kernel.AssignProcessToJobObject(self._handle, wintypes.HANDLE(process)):
                raise ctypes.WinError(ctypes.get_last_error())
        finally:
            _winapi.CloseHandle(process)

    def members(self) -> set[int]:
        found = _Members()
        _kernel.QueryInformationJobObject(
            self._handle, _PROCESS_IDS, ctypes.byref(found), ctypes.sizeof(found), None
        )
        return set(found.pids[: found.listed])

    def end(self) -> None:
        """Kill the members, and wait for them: a file cannot be deleted while a process has it open."""
        _kernel.TerminateJobObject(self._handle, 1)
        deadline = time.monotonic() + _SECONDS_TO_END
        while self.members() and time.monotonic() < deadline:
            time.sleep(0.005)
        _kernel.CloseHandle(self._handle)


_jobs: dict[int, _Job] = {}  # Each is under the pid of its first process.


def open_locked(path: Path, *, shared: bool) -> int | None:
    # Windows locks no folder, and renames none that holds an open file. A file elsewhere stands for it.
    folder = user_cache_path("perfbisect", appauthor=False) / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / digest(os.path.normcase(path.resolve(strict=True))), os.O_RDWR | os.O_CREAT)
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
    from_the_start = (ctypes.c_void_p * 5)()  # This is an OVERLAPPED structure of zeros.
    flags = _LOCK_AT_ONCE
    if not shared:
        flags |= _LOCK_EXCLUSIVELY
    if _kernel.LockFileEx(handle, flags, 0, 1, 0, from_the_start):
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
    line = " && ".join(part.strip() for part in command.splitlines() if part.strip())
    return [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/s", "/c", _Verbatim(f'"{line}"')]


def join_words(words: Sequence[str]) -> str:
    """Quote the words for the program, and then escape them for cmd."""
    quoted = subprocess.list2cmdline([" ".join(word.splitlines()) for word in words])
    return re.sub(r'[()%!^"<>&|]', r"^\g<0>", quoted)


def split_words(text: str) -> list[str]:
    """Split a command as a POSIX shell does, except that a backslash is part of a path."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    words.escape = ""
    return list(words)


def start(
    words: Sequence[str], cwd: Path, env: Mapping[str, str], out: int, err: int
) -> "subprocess.Popen[bytes]":
    env = {name.upper(): value for name, value in env.items()}
    words = [_find_program(words[0], env.get("PATH", "")), *words[1:]]
    line = " ".join(_quoted(word) for word in words)
    # Children inherit this. A missing DLL would otherwise open a window, and wait for a click.
    _kernel.SetErrorMode(_NO_ERROR_DIALOGS)
    # It begins suspended, so that it starts no child before it is in the job.
    flags = _CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
    child = subprocess.Popen(
        line, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, creationflags=flags
    )
    try:
        _jobs[child.pid] = _Job(child.pid)
        psutil.Process(child.pid).resume()
    except BaseException:
        child.kill()
        raise
    return child


def _quoted(word: str) -> str:
    if isinstance(word, _Verbatim):
        return word
    return subprocess.list2cmdline([word])


def _find_program(name: str, path: str) -> str:
    """Search the child's PATH. Windows itself would search ours, and our working folder first."""
    for folder in path.split(os.pathsep):
        if not folder:
            continue
        for ending in (PROGRAM_SUFFIX, ".bat", ".cmd", ""):
            file = Path(folder.strip('"')) / (name + ending)
            if is_executable(file) and os.path.isfile(file):  # noqa: PTH113
                return str(file)
    return name


def kill_tree(pid: int) -> None:
    job = _jobs.pop(pid, None)
    if job:
        job.end()


def kill_stray(pid: int) -> bool:
    return False  # No process outlives its job.


def descendants(pid: int) -> set[int]:
    if pid not in _jobs:
        return set()
    return _jobs[pid].members() - {pid}


def abnormal_end(status: int) -> str | None:
    if status < _FIRST_CRASH_STATUS:
        return None
    return f"crashed ({_CRASHES.get(status, hex(status))})"


def without_variables(command: Sequence[str], names: Sequence[str]) -> Sequence[str]:
    # There is no `env`, so they go from our own environment.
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
    if not waiting:
        return None
    return os.read(reading, min(waiting, most))


def link_folder(link: Path, folder: Path) -> None:
    # Some file systems have no junctions. A path through the link then leads nowhere, as it should.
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
        path.chmod(stat.S_IWRITE)  # Git's objects are read-only.
    path.unlink(missing_ok=True)


@_while_in_use
def rename(old: Path, new: Path) -> None:
    if new.is_dir():
        raise FileExistsError(new)  # Windows would report this as a lack of permission.
    old.replace(new)


def is_executable(path: Path) -> bool:
    return path.suffix.lower() in (PROGRAM_SUFFIX, ".com", ".bat", ".cmd")


def spellings(path: Path, cwd: Path) -> list[str]:
    # A C program gets its arguments in the local code page but may read them as UTF-8, so only ASCII is safe.
    found = [str(path)]
    with contextlib.suppress(ValueError):  # It is on another drive.
        found.append(os.path.relpath(path, cwd))
    short = ctypes.create_unicode_buffer(32768)
    if _kernel.GetShortPathNameW(str(path.parent), short, len(short)):
        # The name stays, since that of a split model says where the other parts are.
        found.append(str(Path(short.value, path.name)))
    if _kernel.GetShortPathNameW(str(path), short, len(short)):
        found.append(short.value)
    return [spelling for spelling in found if spelling.isascii()]
