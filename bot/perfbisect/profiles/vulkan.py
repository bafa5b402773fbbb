"""Vulkan's profiler: the timings that ggml prints after each graph."""

import re
import time
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

import numpy as np

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.profiles.profiler import Launch, Profiler, Trace
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading

_GRAPH = re.compile(r"Vulkan Timings:\r?\n((?:.+: \d+ x .*\n)+)")
# Before b5514 a build option turned the log on, and it gave milliseconds.
_ROW = re.compile(r"^(.+): (\d+) x ([\d.e+-]+) (us|ms)", re.MULTILINE)
_SECONDS = {"us": 1e-6, "ms": 1e-3}


class TimingLog(Profiler):
    name = "ggml's timing log"

    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        chunks: list[tuple[float, bytes]] = []
        logging = shell.with_variables(GGML_VK_PERF_LOGGER="1", GGML_VK_PERF_LOGGER_FREQUENCY="1")
        reading = launch(replace(logging, tap=lambda chunk: chunks.append((time.monotonic(), chunk))))
        ends = list(accumulate(len(chunk) for _, chunk in chunks))
        names: dict[str, int] = {}
        rows = []
        # The log has no clock, so a graph is dated by when it arrived. Latin-1 keeps the offsets.
        for graph in _GRAPH.finditer(b"".join(chunk for _, chunk in chunks).decode("latin-1")):
            timings = [
                (names.setdefault(label, len(names)), int(calls) * float(each) * _SECONDS[unit], int(calls))
                for label, calls, each, unit in _ROW.findall(graph[1])
            ]
            end = chunks[bisect_right(ends, graph.start())][0]
            start = end - sum(seconds for _, seconds, _ in timings)
            rows += [(name, start, end, seconds, calls) for name, seconds, calls in timings]
        if not rows:
            raise Broken("it printed no Vulkan timings, which ggml has from b5514")
        name, *columns = np.array(rows).T
        return reading, Trace(list(map(operation_name, names)), name.astype(np.intp), *columns)


def operation_name(label: str) -> str:
    """`MUL_MAT q4_K m=4096 n=512 k=4096` is `MUL_MAT<Q4_K>`. A fusion's name comes first."""
    operations = re.match(r"(?:[A-Z][A-Z\d_]+\b ?)*", label)
    assert operations
    kind = re.match(r"(\w+)(?: |$)", label[operations.end() :])
    return (operations[0].strip() or "?") + (f"<{kind[1].upper()}>" if kind else "")
