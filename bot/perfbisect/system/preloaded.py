"""Our side of preloaded.c. Its files are in memory, so they vanish with perfbisect. Linux only."""

import ctypes
import mmap
import os
import struct
import time
from pathlib import Path

from perfbisect.system.shell import Shell

SOURCE = Path(__file__).with_suffix(".c")
_MFD_CLOEXEC = 1
_CLOCK_NAME = "perfbisect-clock"
_CLOCK_FIELDS = struct.Struct("qqq")  # These are the members of `shared`.


def memory_file(name: str, content: bytes) -> int:
    """Return the descriptor of a new file in memory."""
    # Portable builds of Python, such as conda-forge's, have no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.write(descriptor, content)
    return descriptor


def _path_for_children(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class Library:
    """The compiled library."""

    def __init__(self, content: bytes) -> None:
        self._path = _path_for_children(memory_file("perfbisect-library", content))

    def loaded_into(self, shell: Shell, heap_offset: int) -> Shell:
        """Return a shell whose programs allocate so many bytes before their own code runs."""
        return shell.preloading(self._path).with_variables(PERFBISECT_HEAP_OFFSET=f"{heap_offset:04}")


class SharedClock:
    """The clock of the programs that have the library. It runs `pace` times as fast as the real one."""

    def __init__(self, pace: int = 1) -> None:
        self._descriptor = memory_file(_CLOCK_NAME, _CLOCK_FIELDS.pack(0, pace - 1, time.monotonic_ns()))
        self._page = mmap.mmap(self._descriptor, _CLOCK_FIELDS.size)

    def given_to(self, shell: Shell) -> Shell:
        return shell.with_variables(PERFBISECT_CLOCK=_path_for_children(self._descriptor))

    def leave_out(self, seconds: float) -> None:
        """Set all the time for which its programs have been stopped. Call this before they go on."""
        struct.pack_into("q", self._page, 0, round(seconds * 1e9))

    def close(self) -> None:
        self._page.close()
        os.close(self._descriptor)


def has_shared_clock(pid: int) -> bool:
    """Tell whether a process has one. A static program has not, nor one that lost the variables."""
    try:
        return _CLOCK_NAME.encode() in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False
