"""Vulkan's profiler, which reads the timings that ggml prints after each graph.

That log has no clock, so the graphs that did the timed work are found by counting tokens.
"""

import math
import re
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.profiles.profiler import Launch, Profiler, Rows, Trace
from perfbisect.result import ProfilerName
from perfbisect.system.shell import Shell
from perfbisect.workloads.workload import Reading, Timed

_GRAPH = re.compile(rb"Vulkan Timings:\r?\n((?:.+: \d+ x .*\n)+)")
# Before b5514 a build option turned the log on, and it gave milliseconds.
_TIMING = re.compile(r"^(.+): (\d+) x ([\d.e+-]+) (us|ms)", re.MULTILINE)
_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3}
_LABEL = re.compile(r"(?P<operations>(?:[A-Z][A-Z\d_]+\b ?)*)(?:(?P<type>\w+)(?: |$))?")
# Early logs give no n for a vector. MUL_MAT_ID is left out, as its n counts experts.
_PRODUCT = re.compile(r"\bMUL_MAT(?:_VEC)? (?:\w+ )?m=\d+(?: n=(?P<columns>\d+))?")


class _Timing(NamedTuple):
    label: str
    calls: int
    seconds: float  # the time of all the calls


@dataclass(frozen=True)
class _Graph:
    timings: Sequence[_Timing]
    arrived: float  # when its lines arrived, by `time.monotonic`


class _Batch(NamedTuple):
    """One batch's way through the model. It has several graphs if the model is split between devices."""

    graphs: Sequence[int]  # their indices
    work: int  # tokens, or runs of one operation


@dataclass(frozen=True)
class GraphTrace(Trace):
    """A trace whose starts and ends say only when each graph's lines arrived."""

    graphs: Sequence[_Graph]

    def within(self, timed: Timed, metric: str) -> Rows:
        row_counts = [len(graph.timings) for graph in self.graphs]
        graph_of_row = np.repeat(np.arange(len(self.graphs)), row_counts)
        return np.isin(graph_of_row, _timed_graphs(self.graphs, timed, metric))


class TimingLog(Profiler):
    """Turns ggml's timing log on for a launch, and reads it."""

    name = ProfilerName.VULKAN_LOG

    def trace(self, build: Build, launch: Launch, shell: Shell) -> tuple[Reading, Trace]:
        # The streams stay apart, or a line of one could land inside a graph of the other.
        streams: dict[str, list[tuple[float, bytes]]] = defaultdict(list)

        def note_chunk(stream: str, chunk: bytes) -> None:
            streams[stream].append((time.monotonic(), chunk))

        logging = shell.with_variables(GGML_VK_PERF_LOGGER="1", GGML_VK_PERF_LOGGER_FREQUENCY="1")
        reading = launch(replace(logging, on_chunk=note_chunk))
        return reading, read_log([*streams["stdout"], *streams["stderr"]])


def read_log(chunks: Sequence[tuple[float, bytes]]) -> GraphTrace:
    """Return the trace in a launch's output, of which each chunk comes with the time at which it arrived."""
    graphs = _graphs_in(chunks)
    if not graphs:
        raise Broken("it printed no Vulkan timings, which ggml has from b5514")
    label_indices: dict[str, int] = {}
    rows = []
    for graph in graphs:
        start = graph.arrived - sum(timing.seconds for timing in graph.timings)
        for timing in graph.timings:
            index = label_indices.setdefault(timing.label, len(label_indices))
            rows.append((index, start, graph.arrived, timing.seconds, timing.calls))
    name, starts, ends, seconds, counts = np.array(rows).T
    names = [operation_name(label) for label in label_indices]
    return GraphTrace(names, name.astype(np.intp), starts, ends, seconds, counts, graphs)


def operation_name(label: str) -> str:
    """Return a short name, such as `MUL_MAT<Q4_K>` for `MUL_MAT q4_K m=4096 n=512 k=4096`.

    The name of a fusion comes before that of its main operation.
    """
    found = _LABEL.match(label)
    assert found  # All of the pattern is optional.
    name = found["operations"].strip() or "?"
    if found["type"]:
        name += f"<{found['type'].upper()}>"
    return name


def _graphs_in(chunks: Sequence[tuple[float, bytes]]) -> list[_Graph]:
    output = b"".join(chunk for _, chunk in chunks)
    chunk_ends = list(accumulate(len(chunk) for _, chunk in chunks))
    graphs = []
    for found in _GRAPH.finditer(output):
        timings = [
            _Timing(label, int(calls), int(calls) * float(each) * _SECONDS_PER_UNIT[unit])
            for label, calls, each, unit in _TIMING.findall(found[1].decode(errors="replace"))
        ]
        if timings:
            arrived, _ = chunks[bisect_right(chunk_ends, found.start())]
            graphs.append(_Graph(timings, arrived))
    return graphs


def _timed_graphs(graphs: Sequence[_Graph], timed: Timed, metric: str) -> list[int]:
    """Return the indices of the last graphs that add up to the timed tokens, or runs of one operation."""
    batches = _token_batches(graphs) if timed.unit == "token" else _operation_batches(graphs)
    # A server goes on to other requests after the timed one.
    if timed.over_by < math.inf:
        if metric.startswith("pp"):
            batches = _prompt_batches(batches, graphs, timed)
        else:
            batches = _generation_batches(batches, timed)
    chosen: list[int] = []
    work = 0
    for batch in reversed(batches):
        if work >= timed.work:
            break
        chosen += batch.graphs
        work += batch.work
    return chosen


def _prompt_batches(batches: list[_Batch], graphs: Sequence[_Graph], timed: Timed) -> list[_Batch]:
    """Return the batches that are like those of a server's timed prompt."""
    prompts = [batch for batch in batches if batch.work > 1]
    if not prompts:
        prompts = batches
    # Only requests that are sent several at once are followed by prompts of another size.
    in_time = [batch for batch in prompts if graphs[batch.graphs[0]].arrived <= timed.over_by]
    if sum(batch.work for batch in in_time) >= timed.work:
        return in_time
    return prompts


def _generation_batches(batches: list[_Batch], timed: Timed) -> list[_Batch]:
    """Return the batches that are like those of a server's timed generation."""
    generations = []
    for is_one_token, alike in groupby(batches, key=lambda batch: batch.work == 1):
        in_a_row = list(alike)
        if is_one_token and len(in_a_row) >= timed.work:
            generations.append(in_a_row)
    if generations:
        return generations[-1]
    # The tokens came several at a time, so a batch of one token is a draft model's and adds no work.
    return [batch._replace(work=0) if batch.work == 1 else batch for batch in batches]


def _operation_batches(graphs: Sequence[_Graph]) -> list[_Batch]:
    """Return a batch for each graph of a benchmark that runs one operation many times."""
    batches = []
    for index, graph in enumerate(graphs):
        batches.append(_Batch([index], max(timing.calls for timing in graph.timings)))
    return batches


def _token_batches(graphs: Sequence[_Graph]) -> list[_Batch]:
    """Group a model's graphs into batches. With several devices, their numbers of products repeat."""
    tokens: list[int] = []
    products: list[int] = []
    for graph in graphs:
        calls_by_columns = _products_by_columns(graph)
        if calls_by_columns:
            [(columns, calls)] = calls_by_columns.most_common(1)  # Most have a column for each token.
            tokens.append(columns)
            products.append(calls)
        else:  # A graph without products goes on with the batch before it.
            tokens.append(tokens[-1] if tokens else 1)
            products.append(0)

    batches = []
    for _, alike in groupby(range(len(graphs)), key=lambda index: tokens[index] == 1):
        indices = list(alike)
        graphs_per_batch = _period([products[index] for index in indices])
        for start in range(0, len(indices), graphs_per_batch):
            own = indices[start : start + graphs_per_batch]
            batches.append(_Batch(own, max(tokens[index] for index in own)))
    return batches


def _products_by_columns(graph: _Graph) -> Counter[int]:
    """Count a graph's matrix products by their number of columns."""
    calls: Counter[int] = Counter()
    for timing in graph.timings:
        if product := _PRODUCT.search(timing.label):
            calls[int(product["columns"] or 1)] += timing.calls
    return calls


def _period(counts: Sequence[int]) -> int:
    """Return the length of the shortest part that the sequence repeats."""
    for length in range(1, len(counts)):
        if len(counts) % length == 0 and counts[length:] == counts[:-length]:
            return length
    return len(counts)
