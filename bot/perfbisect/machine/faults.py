"""Tell trouble of the machine from that of a commit: a full disk, no memory, a lost or disturbed GPU."""

import errno
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from perfbisect.errors import Broken, MachineFailure
from perfbisect.machine.gpus import Activity, Gpu
from perfbisect.machine.targets import Target
from perfbisect.search.failures import read_failure
from perfbisect.search.log_text import without_command
from perfbisect.system.home import home

# A launch that has just ended stays in the driver's load figure for up to a second.
SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_BUSY_PERCENT = 10  # Drawing a desktop takes less.
_OCCUPIED_BYTES = 200 * 2**20  # A program takes more just by opening the GPU.
_HOT_SHARE = 0.01  # A slowdown for less of the round is lost in the noise.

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
# No kernel can bring these about, as it can an illegal access or Vulkan's lost device.
_GPU_FAULT = re.compile(
    r"CUDA-capable device\(s\) is/are busy or unavailable|CUDA-capable devices are busy or unavailable"
    r"|GPU has fallen off|GPU is lost|GPU requires reset|uncorrectable (ECC|NVLink) error|ECC_?UNCORRECTABLE"
    r"|Driver/library version mismatch|unsupported display driver",
    re.IGNORECASE,
)
_NO_GPU = re.compile(r"no (CUDA|ROCm)-capable device( is detected)?")
# Here a log repeats the project's words, and not the system's.
_QUOTATION = re.compile(
    r"""^\ *\d+\ \|.*                                 # a numbered line of source
    | ^.*\n[ \t~|]*\^[ \t~^]*$                        # a line of source above a caret
    | ^\ +File\ ".*",\ line\ \d+.*\n\ {4}.*           # one in Python's traceback
    | ^\S.*(:\d+:|\(\d+\):)\ (error|warning|note)\b.* # a complaint about a line, which may hold its text
    | \#\ *error\b.* | "[^"\n]*"                      # a directive, a string
    """,
    re.MULTILINE | re.VERBOSE,
)


def check_room() -> None:
    """Raise `MachineFailure` if a disk that we write to is full.

    Call this after work that seemed to succeed: few programs notice that what they wrote was cut short.
    """
    for folder in _written_folders():
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(bytes(_PROBE_BYTES))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _disk_full(folder) from error
            raise


def check_disk(failure: Broken) -> None:
    """Raise `MachineFailure` if a full disk may have caused this failure."""
    check_room()
    for folder in _written_folders():
        if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
            raise _disk_full(folder)
    complaint = _find_complaint(_DISK, failure)
    if complaint:
        raise MachineFailure(f"A disk is full ({complaint}). Free some space and run this again.")


def check_build_failure(failure: Broken) -> None:
    """Raise `MachineFailure` if the machine, and not the commit, made a build fail."""
    check_disk(failure)
    complaint = _find_complaint(_MEMORY, failure)
    if complaint:
        raise MachineFailure(
            f"A build was killed or ran out of memory ({complaint}). "
            "Free some memory, or lower CMAKE_BUILD_PARALLEL_LEVEL, and run this again."
        )
    if _garbles_home(failure.log):
        raise MachineFailure(
            f"The compiler cannot open files in {home()}, whose name has letters outside ASCII. "
            "Set PERFBISECT_HOME to a folder without them, or use a newer compiler."
        )


def check_launch_failure(failure: Broken, target: Target) -> None:
    """Raise `MachineFailure` if the machine, and not the commit, made a launch fail."""
    check_disk(failure)
    check_health(target)
    if target.backend in ("cuda", "hip"):
        complaint = _find_complaint(_GPU_FAULT, failure) or _find_complaint(_NO_GPU, failure)
    else:
        # A program that merely looks for a GPU says such things too, and goes on without one.
        summary = read_failure(failure).summary
        match = _GPU_FAULT.search(summary) or _NO_GPU.search(summary)
        complaint = match[0] if match and "failed to initialize" not in summary else None
    if complaint:
        raise MachineFailure(
            f"The GPU cannot be used ({complaint}). Free it, reset it or restart the machine; "
            "the same command then goes on from here."
        )


def check_health(target: Target) -> None:
    """Raise `MachineFailure` if a GPU is dead. Call this when a launch fails, so that no commit is blamed."""
    for gpu in target.gpus:
        if gpu.is_lost():
            raise MachineFailure(
                f"The driver has lost the {gpu.name}. Reset it or restart the machine; "
                "the same command then goes on from here."
            )


def _garbles_home(log: str) -> bool:
    """Tell whether a program looked for our home under a garbled name.

    An old Windows program gets its arguments in the local code page, with marks for what that lacks.
    """
    pieces = re.split(r"[^\x00-\x7f]+", home().as_posix())
    if len(pieces) == 1:
        return False
    garbled = "[?\ufffd]+".join(re.escape(piece) for piece in pieces)
    return bool(re.search(f"{garbled}.*: (No such file|Invalid argument)", log.replace("\\", "/")))


def _find_complaint(pattern: re.Pattern[str], failure: Broken) -> str | None:
    """Return the system's words in a failure that match a pattern. Quoted source does not count."""
    printed = _QUOTATION.sub("", without_command(failure.log))
    match = pattern.search(f"{failure.reason}\n{printed}")
    return match[0] if match else None


def _written_folders() -> tuple[Path, Path]:
    return home(), Path(tempfile.gettempdir())


def _disk_full(folder: Path) -> MachineFailure:
    return MachineFailure(f"The disk that holds {folder} is full. Free some space and run this again.")


@dataclass
class Disturbance:
    """What spoiled a round. `reason` stays None if nothing did."""

    reason: str | None = None


@contextmanager
def noting_disturbance(target: Target) -> Iterator[Disturbance]:
    """Wrap a round. Afterwards, what is given says whether another process or a slow GPU spoiled it.

    The GPUs are looked at only before and after the round. No launch of ours runs then, so whatever
    uses them is foreign, and no pid has to be recognised: in a container, it could not be.
    """
    before, trouble = settled_activity(target.gpus)
    disturbance = Disturbance()
    started = time.perf_counter()
    yield disturbance
    seconds = time.perf_counter() - started
    if not trouble:
        after, trouble = settled_activity(target.gpus, before)
        if not trouble:
            trouble = _heat_between(target.gpus, before, after, seconds)
    disturbance.reason = trouble


def settled_activity(
    gpus: Sequence[Gpu], before: Sequence[Activity] = ()
) -> tuple[list[Activity], str | None]:
    """Return what the GPUs are doing, and any trouble that outlasts the traces of our own last launch."""
    deadline = time.perf_counter() + SETTLE_SECONDS
    while True:
        now = [gpu.activity() for gpu in gpus]
        trouble = _first_trouble(gpus, before or now, now)
        # Heat is believed at once. The other slowdowns also flicker when the clocks change.
        is_hot = any(activity.slowdown == "heat" for activity in now)
        if not trouble or is_hot or time.perf_counter() > deadline:
            return now, trouble
        time.sleep(_POLL_SECONDS)


def is_occupied(gpu: Gpu, activity: Activity) -> bool:
    """Tell whether any process has the GPU open."""
    if activity.processes:
        return True
    # A container hides other processes, but not the memory that they hold.
    held_by_driver = gpu.memory * gpu.driver_memory_share if gpu.memory else 0
    return (activity.memory_used or 0) > max(_OCCUPIED_BYTES, held_by_driver)


def _first_trouble(gpus: Sequence[Gpu], before: Sequence[Activity], now: Sequence[Activity]) -> str | None:
    for gpu, earlier, current in zip(gpus, before, now, strict=True):
        if current.slowdown:
            return f"the {gpu.name} was slowed by {current.slowdown}"
        if _is_used_by_another(gpu, earlier, current):
            return f"another process was using the {gpu.name}"
    return None


def _is_used_by_another(gpu: Gpu, before: Activity, now: Activity) -> bool:
    has_newcomer = bool(now.processes - before.processes)
    if has_newcomer and (now.memory_used or 0) > (before.memory_used or 0):
        return True
    if now.busy_percent is None:
        return bool(now.processes)
    # A process that only sits there, like a server with no requests, costs no time.
    return now.busy_percent >= _BUSY_PERCENT and is_occupied(gpu, now)


def _heat_between(
    gpus: Sequence[Gpu], before: Sequence[Activity], after: Sequence[Activity], seconds: float
) -> str | None:
    """Say which GPU heat has slowed. It cools at once after a launch, so only the driver's counter tells."""
    for gpu, first, last in zip(gpus, before, after, strict=True):
        if first.hot_seconds is None or last.hot_seconds is None:
            continue
        if last.hot_seconds - first.hot_seconds > _HOT_SHARE * seconds:
            return f"the {gpu.name} was slowed by heat"
    return None
