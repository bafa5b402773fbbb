"""A program for Linux: `tracer.py LIST COMMAND...` runs the command and lists the files that it opens.

Each entry of LIST is `r` or `w`, a path and a NUL. ptrace(2) sees every program, however it is linked.
"""

import ctypes
import os
import signal
import stat
import sys
from contextlib import suppress
from typing import BinaryIO

assert sys.platform == "linux"

_TRACEME = 0
_DETACH = 17
_SYSCALL = 24
_SETOPTIONS = 0x4200
_GET_SYSCALL_INFO = 0x420E
_OPTIONS = 0x1F  # These mark the stops at system calls, and follow fork, vfork, clone and exec.
_AT_SYSCALL = signal.SIGTRAP | 0x80
_AT_EXIT_OF_SYSCALL = 2
_EVENT_EXEC = 4
_ALL_THREADS = 0x40000000  # __WALL
# Each stop takes time, and a program opens its code early. After these it runs on untraced.
_MOST_STOPS = 500_000


class _SyscallInfo(ctypes.Structure):
    _fields_ = (
        ("op", ctypes.c_uint8),
        ("arch", ctypes.c_uint32),
        ("instruction_pointer", ctypes.c_uint64),
        ("stack_pointer", ctypes.c_uint64),
        ("returned", ctypes.c_int64),
    )


class _Tracer:
    def __init__(self, listing: BinaryIO) -> None:
        self._listing = listing
        self._listed: set[bytes] = set()
        self._ptrace = ctypes.CDLL(None).ptrace
        self._ptrace.argtypes = [ctypes.c_long] * 4

    def run(self, command: list[str]) -> int:
        """Return the command's exit status."""
        child = os.fork()
        if not child:
            self._ptrace(_TRACEME, 0, 0, 0)
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
            os.execvp(command[0], command)
        stops = 0
        while True:
            pid, status = os.waitpid(-1, _ALL_THREADS)
            if not os.WIFSTOPPED(status):
                if pid == child:
                    return os.waitstatus_to_exitcode(status)
                continue
            if not stops:
                self._ptrace(_SETOPTIONS, pid, 0, _OPTIONS)
            stops += 1
            stopped_by = os.WSTOPSIG(status)
            with suppress(OSError):
                if stopped_by == _AT_SYSCALL:
                    self._note_result(pid)
                elif status >> 16 == _EVENT_EXEC or stops == 1:
                    self._note(b"r", b"/proc/%d/exe" % pid)
            # Tracing itself makes these three. Any other signal is the program's own.
            passed_on = 0 if stopped_by in (_AT_SYSCALL, signal.SIGTRAP, signal.SIGSTOP) else stopped_by
            self._ptrace(_SYSCALL if stops < _MOST_STOPS else _DETACH, pid, 0, passed_on)

    def _note_result(self, pid: int) -> None:
        """List the file that a system call has opened, if any."""
        # Each processor numbers the calls in its own way, so every result is tried as a descriptor.
        info = _SyscallInfo()
        self._ptrace(_GET_SYSCALL_INFO, pid, ctypes.sizeof(info), ctypes.addressof(info))
        if info.op == _AT_EXIT_OF_SYSCALL and info.returned >= 0:
            link = b"/proc/%d/fd/%d" % (pid, info.returned)
            self._note(b"w" if os.lstat(link).st_mode & stat.S_IWUSR else b"r", link)

    def _note(self, mode: bytes, link: bytes) -> None:
        entry = mode + os.readlink(link) + b"\0"  # noqa: PTH115 - the path is bytes
        if entry not in self._listed:
            self._listed.add(entry)
            self._listing.write(entry)


if __name__ == "__main__":
    with open(sys.argv[1], "wb", buffering=0) as file:  # noqa: PTH123 - pathlib takes time to import
        sys.exit(_Tracer(file).run(sys.argv[2:]))
