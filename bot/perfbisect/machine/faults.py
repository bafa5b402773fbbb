"""Tell a failure of the machine from a failure of the commit."""

import errno
import re
import shutil
import tempfile
from pathlib import Path

from perfbisect.errors import Broken, MachineFailure
from perfbisect.system.home import home

_LEAST_FREE_BYTES = 16 * 1024 * 1024
_PROBE_BYTES = 64 * 1024
_DISK = re.compile(r"No space left on device|Disk quota exceeded|File size limit exceeded", re.IGNORECASE)
# A workload may run out of memory because of its commit. A compiler that does is on too small a machine.
_MEMORY = re.compile(
    r"Cannot allocate memory|virtual memory exhausted|out of memory allocating|"
    r"Killed signal terminated|unable to execute command: Killed|died due to signal 9|"
    r"signal \(Killed|status 137$|Error 137$|(^|[:\]\d] +)Killed$",
    re.MULTILINE,
)
# Where a log repeats the project's words, and not the system's.
_QUOTATION = re.compile(
    r"""\A\$\ .*                                      # the command
    | ^\ *\d+\ \|.*                                   # a numbered line of source
    | ^.*\n[ \t~|]*\^[ \t~^]*$                        # a line of source above a caret
    | ^\ +File\ ".*",\ line\ \d+.*\n\ {4}.*           # one in Python's traceback
    | ^\S.*(:\d+:|\(\d+\):)\ (error|warning|note)\b.* # a complaint about a line, which may hold its text
    | \#\ *error\b.* | "[^"\n]*"                      # a directive, a string
    """,
    re.MULTILINE | re.VERBOSE,
)


def check_room() -> None:
    """After work that seemed to succeed: few programs notice that what they wrote was cut short."""
    for folder in _folders():
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(_PROBE_BYTES))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _full(folder) from error
            raise


def check_disk(failure: Broken) -> None:
    check_room()
    for folder in _folders():
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            raise _full(folder)
    if match := _complaint(_DISK, failure):
        raise MachineFailure(f"A disk is full ({match[0]}). Free some space and run this again.")


def check_build_failure(failure: Broken) -> None:
    check_disk(failure)
    if match := _complaint(_MEMORY, failure):
        raise MachineFailure(
            f"A build was killed or ran out of memory ({match[0]}). "
            "Free some memory, or lower CMAKE_BUILD_PARALLEL_LEVEL, and run this again."
        )
    if _garbles_home(failure.log):
        raise MachineFailure(
            f"The compiler cannot open files in {home()}, whose name has letters outside ASCII. "
            "Set PERFBISECT_HOME to a folder without them, or use a newer compiler."
        )


def _garbles_home(log: str) -> bool:
    """An old Windows program gets its arguments in the local code page, with marks for what that lacks."""
    pieces = re.split(r"[^\x00-\x7f]+", home().as_posix())
    garbled = "[?\ufffd]+".join(map(re.escape, pieces)) + ".*: (No such file|Invalid argument)"
    return len(pieces) > 1 and bool(re.search(garbled, log.replace("\\", "/")))


def _complaint(pattern: re.Pattern[str], failure: Broken) -> re.Match[str] | None:
    return pattern.search(f"{failure.reason}\n{_QUOTATION.sub('', failure.log)}")


def _folders() -> tuple[Path, Path]:
    return home(), Path(tempfile.gettempdir())


def _full(folder: Path) -> MachineFailure:
    return MachineFailure(f"The disk that holds {folder} is full. Free some space and run this again.")
