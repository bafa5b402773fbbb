"""What has to be known of a workload before its launches can take turns."""

from dataclasses import dataclass
from enum import Enum, auto


class Clock(Enum):
    """The clock that a workload's figures come from."""

    OURS = auto()  # perfbisect does the timing.
    C_LIBRARY = auto()  # Any clock that the program goes by is the C library's.
    UNKNOWN = auto()  # The program times itself somehow.


@dataclass(frozen=True)
class Timing:
    clock: Clock
    # The program prints this after each of its tests. A launch that is a test ahead waits for the others.
    end_of_test: bytes | None = None
