"""What a profiler is, and how its trace of a launch becomes time by kernel or function."""

import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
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
Rows = NDArray[np.bool_]  # It selects rows of a trace.
Launch = Callable[[Shell], Reading]
# In these functions, the threads of ggml, of OpenMP and of the C library wait without sleeping.
_SPINNING = re.compile(
    r"ggml_(barrier|graph_compute_(\w*thread|poll\w*|check\w*))|\[lib[gi]?omp5?\.so]|gomp_\w*wait\w*"
    r"|__kmp\w*(wait|barrier|yield)\w*|kmp_flag\S*|_*sched_yield|pthread_spin_lock"
)


class NoProfiler(PerfbisectError):
    """This machine cannot profile the build. The message is a clause that says what it lacks."""


def only_waits(name: str) -> bool:
    """Return whether a thread spins in this function, so that its time says nothing of its own code."""
    return bool(_SPINNING.fullmatch(name))


def without_parameters(name: str) -> str:
    """Return the name of a kernel or function without its template parameters."""
    return name.partition("<")[0]


@dataclass(frozen=True)
class Trace:
    """A table with a row for each run of a kernel, or for each sample. Times are by `time.monotonic`."""

    names: Sequence[str]
    name: NDArray[np.intp]  # an index into `names`
    start: Floats
    end: Floats
    seconds: Floats  # the time that is put down to the row
    count: Floats  # the calls or samples that the row stands for

    @staticmethod
    def of_intervals(names: Sequence[str], name: NDArray[np.intp], start: Floats, end: Floats) -> "Trace":
        """Return a trace in which rows that overlap share the time, so that they never exceed the clock.

        A thread that spins gets only the time in which no other works, since it is waiting for that one.
        """
        # The starts and ends cut the time into slices, in each of which the same rows run.
        edges, edge_indices = np.unique(np.concatenate([start, end]), return_inverse=True)
        first_edge, last_edge = np.split(edge_indices, 2)
        unclaimed = np.diff(edges)
        is_spinning = np.array([only_waits(each) for each in names], bool)[name]
        seconds = np.zeros(len(start))
        for rows in (~is_spinning, is_spinning):
            weights = rows.astype(float)
            change_at_edge = np.bincount(edge_indices, np.concatenate([weights, -weights]))
            running = np.cumsum(change_at_edge)[:-1]
            share_until_edge = np.concatenate([[0], np.cumsum(unclaimed / np.maximum(running, 1))])
            seconds[rows] = (share_until_edge[last_edge] - share_until_edge[first_edge])[rows]
            unclaimed = np.where(running == 0, unclaimed, 0)
        return Trace(names, name, start, end, seconds, np.ones(len(start)))

    def within(self, timed: Timed, metric: str) -> Rows:
        """Return the rows of the timed work.

        A program says how long that work took and not when, but its last kernel or sample marks the end.
        """
        end = self.end[self.start <= timed.over_by].max(initial=0) - timed.followed_by
        middle = (self.start + self.end) / 2
        return np.asarray((end - timed.seconds < middle) & (middle <= end))

    def by_name(self, column: Floats, rows: Rows) -> dict[str, float]:
        """Return the sum of a column over these rows, for each name that has any."""
        sums: dict[str, float] = defaultdict(float)
        for index, amount in enumerate(np.bincount(self.name[rows], column[rows]).tolist()):
            if amount:
                sums[self.names[index]] += amount
        return dict(sums)


@dataclass(frozen=True)
class Recording:
    """The profile of the part of a launch that a metric timed, or of all of it. The journal stores it."""

    value: float  # the metric, over that part alone
    total: float  # the seconds that the part took
    seconds: Mapping[str, float]
    counts: Mapping[str, float]  # calls or samples
    work: int | None = None  # how many tokens or runs were timed, or None for a whole launch
    work_unit: str | None = None


@dataclass(frozen=True)
class Profiler(ABC):
    """Profiles launches on one backend."""

    name: ClassVar[str]
    samples: ClassVar[bool] = False  # If it does not sample, it times and counts each call.
    shell: Shell
    folder: Path  # a folder of its own, which is empty at first

    def prepare(self, build: Build) -> None:  # noqa: B027 - not every profiler needs to
        """Get ready. Raise `NoProfiler` if the machine lacks something, or `Broken` if the build does."""

    @abstractmethod
    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        """Run `launch` once under the profiler. Raise `Broken` if it fails or leaves no trace."""

    def record(self, metric: str, build: Build, launch: Launch, shell: Shell) -> Recording:
        """Run `launch` once under the profiler, and return where the metric's time went."""
        durations = []

        def launch_with_clock(shell: Shell) -> Reading:
            started = time.monotonic()
            reading = launch(shell)
            durations.append(time.monotonic() - started)
            return reading

        reading, trace = self.trace(build, launch_with_clock, shell)
        value = reading.values.get(metric)
        if not value:
            raise Broken(f"it gave no {metric}")

        timed = value.timed
        rows = trace.within(timed, metric) if timed else np.full(len(trace.name), True)
        seconds = trace.by_name(trace.seconds, rows)
        counts = trace.by_name(trace.count, rows)
        if timed:
            # The speed is taken over all the timed work, because the program's own median hides a stall.
            amount = timed.work / timed.seconds if value.better == "higher" else value.amount
            return Recording(amount, timed.seconds, seconds, counts, timed.work, timed.unit)
        if self.samples:
            return Recording(value.amount, durations[0], seconds, counts)
        # Starting a GPU takes long and varies, so only the time from the first kernel to the last counts.
        return Recording(value.amount, float(trace.end.max() - trace.start.min()), seconds, counts)
