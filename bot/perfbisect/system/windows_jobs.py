"""A job object: a process and all that it starts, which Windows ends when we do, however we end."""

import ctypes
import sys
import time

assert sys.platform == "win32"

import _winapi
from ctypes import wintypes

_KILL_ON_CLOSE = 0x2000
_PROCESS_IDS, _EXTENDED_LIMITS = 3, 9  # classes of information
_SET_QUOTA_AND_TERMINATE = 0x101
_MOST_MEMBERS = 4096
_SECONDS_TO_END = 2

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION"""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set_processes_and_affinity", ctypes.c_size_t * 4),
        ("priority_and_scheduling", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _Members(ctypes.Structure):
    """JOBOBJECT_BASIC_PROCESS_ID_LIST"""

    _fields_ = (
        ("assigned", wintypes.DWORD),
        ("listed", wintypes.DWORD),
        ("pids", ctypes.c_size_t * _MOST_MEMBERS),
    )


class Job:
    def __init__(self, pid: int) -> None:
        self._handle = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = _Limits(flags=_KILL_ON_CLOSE)
        process = _winapi.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        try:
            is_limited = _kernel.SetInformationJobObject(
                self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
            )
            if not (is_limited and _kernel.AssignProcessToJobObject(self._handle, wintypes.HANDLE(process))):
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
        """Waits, since a file cannot be deleted while a process has it open."""
        _kernel.TerminateJobObject(self._handle, 1)
        deadline = time.monotonic() + _SECONDS_TO_END
        while self.members() and time.monotonic() < deadline:
            time.sleep(0.005)
        _kernel.CloseHandle(self._handle)
