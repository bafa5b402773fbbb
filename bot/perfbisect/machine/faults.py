"""Tell a failure of the machine from a failure of the commit."""

import re
import shutil
import tempfile

from perfbisect.errors import Broken, MachineFailure
from perfbisect.system.home import home

_LEAST_FREE_BYTES = 16 * 1024 * 1024
_DISK = re.compile(r"No space left on device|Disk quota exceeded|File size limit exceeded")
# A workload may run out of memory because of its commit. A compiler that does is on too small a machine.
_MEMORY = re.compile(
    r"Cannot allocate memory|virtual memory exhausted|out of memory allocating|"
    r"Killed signal terminated|unable to execute command: Killed|died due to signal 9|"
    r"signal \(Killed|status 137$|Error 137$|\bKilled$",
    re.MULTILINE,
)


def check_disk(failure: Broken) -> None:
    for folder in (home(), tempfile.gettempdir()):
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            raise MachineFailure(f"The disk that holds {folder} is full. Free some space and run this again.")
    if match := _DISK.search(f"{failure.reason}\n{failure.log}"):
        raise MachineFailure(f"A disk is full ({match[0]}). Free some space and run this again.")


def check_build_failure(failure: Broken) -> None:
    check_disk(failure)
    if match := _MEMORY.search(f"{failure.reason}\n{failure.log}"):
        raise MachineFailure(
            f"A build was killed or ran out of memory ({match[0]}). "
            "Free some memory, or lower CMAKE_BUILD_PARALLEL_LEVEL, and run this again."
        )
