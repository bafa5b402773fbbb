"""Vulkan's profiler: the timings that ggml prints after each graph."""

import re
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.profiles.profiler import Launch, Profiler, Trace
from perfbisect.profiles.vulkan_graphs import Graph, Timing, timed_graphs
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading, Timed

_GRAPH = re.compile(r"Vulkan Timings:\r?\n((?:.+: \d+ x .*\n)+)")
# Before b5514 a build option turned the log on, and it gave milliseconds.
_ROW = re.compile(r"^(.+): (\d+) x ([\d.e+-]+) (us|ms)", re.MULTILINE)
_SECONDS = {"us": 1e-6, "ms": 1e-3}


@dataclass(frozen=True)
class GraphTrace(Trace):
    """Its times say only when a graph's lines arrived."""

    graphs: Sequence[Graph]

    def within(self, timed: Timed, metric: str) -> NDArray[np.bool_]:
        graph_of_row = np.repeat(np.arange(len(self.graphs)), [len(graph.timings) for graph in self.graphs])
        return np.isin(graph_of_row, timed_graphs(self.graphs, timed, metric))


class TimingLog(Profiler):
    name = "ggml's timing log"

    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        chunks: list[tuple[float, bytes]] = []
        logging = shell.with_variables(GGML_VK_PERF_LOGGER="1", GGML_VK_PERF_LOGGER_FREQUENCY="1")
        reading = launch(replace(logging, on_chunk=lambda chunk: chunks.append((time.monotonic(), chunk))))
        return reading, read_log(chunks)


def read_log(chunks: Sequence[tuple[float, bytes]]) -> GraphTrace:
    """Read a launch's output, of which each chunk comes with the time at which it arrived."""
    ends = list(accumulate(len(chunk) for _, chunk in chunks))
    graphs = []
    # Latin-1 keeps the offsets.
    for found in _GRAPH.finditer(b"".join(chunk for _, chunk in chunks).decode("latin-1")):
        timings = [
            Timing(label, int(calls), int(calls) * float(each) * _SECONDS[unit])
            for label, calls, each, unit in _ROW.findall(found[1])
        ]
        if timings:
            graphs.append(Graph(timings, arrived=chunks[bisect_right(ends, found.start())][0]))
    if not graphs:
        raise Broken("it printed no Vulkan timings, which ggml has from b5514")
    labels: dict[str, int] = {}
    rows = []
    for graph in graphs:
        start = graph.arrived - sum(timing.seconds for timing in graph.timings)
        for label, calls, seconds in graph.timings:
            rows.append((labels.setdefault(label, len(labels)), start, graph.arrived, seconds, calls))
    name, starts, arrivals, durations, counts = np.array(rows).T
    names = list(map(operation_name, labels))
    return GraphTrace(names, name.astype(np.intp), starts, arrivals, durations, counts, graphs)


def operation_name(label: str) -> str:
    """`MUL_MAT q4_K m=4096 n=512 k=4096` is `MUL_MAT<Q4_K>`. A fusion's name comes first."""
    operations = re.match(r"(?:[A-Z][A-Z\d_]+\b ?)*", label)
    assert operations
    kind = re.match(r"(\w+)(?: |$)", label[operations.end() :])
    return (operations[0].strip() or "?") + (f"<{kind[1].upper()}>" if kind else "")
