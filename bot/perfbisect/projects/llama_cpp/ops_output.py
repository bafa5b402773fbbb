"""Read what test-backend-ops prints, in any era."""

import re
from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import NamedTuple, Self

from perfbisect.workloads.numbers import Printed
from perfbisect.workloads.workload import Timed, Value

# `Backend 1/2 (CUDA0)` before b3868, and `Backend 1/2: CUDA0` since.
_DEVICE = re.compile(r"^Backend \d+/\d+(?: \(|: )(\S.*?)\)? *$", re.MULTILINE)
_CASE = re.compile(r"(?:^|  )([A-Z][A-Z\d_]*\(.*?\)): ", re.MULTILINE)
_TIME = re.compile(r"(?P<runs>\d+) runs - +(?P<time>\d+(?:\.\d+)?) us/run")


class Row(NamedTuple):
    case: str
    outcome: str  # all up to the next case: a backend may print lines of its own before the figures


class Listing(NamedTuple):
    devices: list[str]  # all that the build has, in its order
    description: str  # of the chosen one
    rows: list[Row]

    @classmethod
    def of(cls, stdout: str, device: str) -> Self:
        _, *parts = _DEVICE.split(stdout)
        own = dict(zip(parts[::2], parts[1::2], strict=True)).get(device, "") if parts else stdout
        head, *rows = _CASE.split(re.split(r"(?m)^ *\d+/\d+ tests passed", own)[0])
        description = "".join(re.findall(r"Device description: (.*)", head))
        return cls(parts[::2], description, list(map(Row, rows[::2], rows[1::2])))


def times(rows: list[Row]) -> dict[str, Value]:
    """A case that is listed twice gives its median. One that only makes a view takes no time, and is none."""
    repetitions = defaultdict(list)
    for case, outcome in rows:
        if (found := _TIME.search(outcome)) and (time := Printed(found["time"])):
            runs = int(found["runs"])
            timed = Timed(runs * time / 1e6, runs, "run")
            repetitions[case].append(Value(float(time), "us/run", "lower", time.last_digit, timed))
    return {
        case: replace(each[-1], amount=median(x.amount for x in each)) for case, each in repetitions.items()
    }
