"""What a profiler is, and how its trace becomes time by name."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from perfbisect.builds.source import Build
from perfbisect.errors import Broken, PerfbisectError
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading, Timed

Floats = NDArray[np.float64]
Launch = Callable[[Shell], Reading]
# Where the threads of ggml, of OpenMP and of the C library wait without sleeping.
_SPINNING = re.compile(
    r"ggml_(barrier|graph_compute_(\w*thread|poll\w*|check\w*))|\[lib[gi]?omp5?\.so]|gomp_\w*wait\w*"
    r"|__kmp\w*(wait|barrier|yield)\w*|kmp_flag\S*|_*sched_yield|pthread_spin_lock"
)


class NoProfiler(PerfbisectError):
    """Known without a launch. The message is a clause that says what this machine lacks."""


@dataclass(frozen=True)
class Trace:
    """A row for each run of a kernel, or each sample. Times are those of `time.monotonic`."""

    names: Sequence[str]
    name: NDArray[np.intp]  # an index into `names`
    start: Floats
    end: Floats
    seconds: Floats
    count: Floats

    @classmethod
    def of_spans(cls, names: Sequence[str], name: NDArray[np.intp], start: Floats, end: Floats) -> "Trace":
        """Those that overlap share the time, so that the sum is never more than the clock's.

        A thread that spins gets only the time in which no other works: it is waiting for that one.
        """
        edges, places = np.unique(np.concatenate([start, end]), return_inverse=True)
        first, last = np.split(places, 2)
        spins = np.array([bool(_SPINNING.fullmatch(each)) for each in names], bool)[name]
        seconds, free = np.zeros(len(start)), np.diff(edges)
        for rows in (~spins, spins):
            running = np.cumsum(np.bincount(places, np.concatenate([1.0 * rows, -1.0 * rows])))[:-1]
            elapsed = np.concatenate([[0], np.cumsum(free / np.maximum(running, 1))])
            seconds[rows], free = (elapsed[last] - elapsed[first])[rows], free * (running == 0)
        return cls(names, name, start, end, seconds, np.ones(len(start)))

    def within(self, timed: Timed, metric: str) -> NDArray[np.bool_]:
        """A program says how long its work took and not when, but its last kernel or sample marks the end."""
        end = self.end[self.start <= timed.over_by].max(initial=0) - timed.followed_by
        middle = (self.start + self.end) / 2
        return np.asarray((end - timed.seconds < middle) & (middle <= end))

    def by_name(self, column: Floats, rows: NDArray[np.bool_]) -> dict[str, float]:
        sums: dict[str, float] = {}
        for index, amount in enumerate(np.bincount(self.name[rows], column[rows]).tolist()):
            if amount:
                sums[self.names[index]] = sums.get(self.names[index], 0) + amount
        return sums


@dataclass(frozen=True)
class Recording:
    """The part of one launch that a metric timed, or all of it. The journal keeps it."""

    value: float  # the metric, over that part alone
    total: float
    seconds: Mapping[str, float]
    counts: Mapping[str, float]  # calls or samples
    work: int | None = None
    work_unit: str | None = None


@dataclass(frozen=True)
class Profiler(ABC):
    name: ClassVar[str]
    samples: ClassVar[bool] = False  # otherwise it times and counts each call
    shell: Shell
    folder: Path  # its own, and empty at first

    def prepare(self, build: Build) -> None:  # noqa: B027 - not all need to
        """Raises `NoProfiler`, or `Broken` if this build cannot be profiled."""

    @abstractmethod
    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        """Raises `Broken` if the launch fails or leaves no trace."""

    def record(self, metric: str, build: Build, launch: Launch, shell: Shell) -> Recording:
        took = []

        def clocked(shell: Shell) -> Reading:
            started, reading = time.monotonic(), launch(shell)
            took.append(time.monotonic() - started)
            return reading

        reading, trace = self.trace(build, clocked, shell)
        if not (value := reading.values.get(metric)):
            raise Broken(f"it gave no {metric}")
        rows, total, amount = np.full(len(trace.name), True), took[0], value.amount
        if timed := value.timed:
            rows, total = trace.within(timed, metric), timed.seconds
            amount = timed.work / total if value.better == "higher" else amount  # a median hides a stall
        elif not self.samples:
            total = float(trace.end.max() - trace.start.min())  # starting a GPU takes long, and varies
        seconds, counts = (trace.by_name(column, rows) for column in (trace.seconds, trace.count))
        work = (timed.work, timed.unit) if timed else ()
        return Recording(amount, total, seconds, counts, *work)
