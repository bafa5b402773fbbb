"""Which graphs of ggml's timing log did the timed work. The log has no clock, so the work is counted."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from perfbisect.workloads.workload import Timed

# Early logs give no n for a vector. MUL_MAT_ID is left out, as its n counts experts.
_PRODUCT = re.compile(r"\bMUL_MAT(?:_VEC)? (?:\w+ )?m=\d+(?: n=(?P<columns>\d+))?")


class Timing(NamedTuple):
    label: str
    calls: int
    seconds: float  # of all the calls


@dataclass(frozen=True)
class Graph:
    timings: Sequence[Timing]
    arrived: float  # by `time.monotonic`


class _Pass(NamedTuple):
    """One batch through the model. It has several graphs if the model is split between devices."""

    graphs: Sequence[int]
    work: int


def timed_graphs(graphs: Sequence[Graph], timed: Timed, metric: str) -> list[int]:
    """Return the indices of the last graphs that add up to the timed tokens, or runs of one operation."""
    if timed.unit == "token":
        passes = list(_passes(graphs))
    else:
        runs = [max(timing.calls for timing in graph.timings) for graph in graphs]
        passes = [_Pass([index], calls) for index, calls in enumerate(runs)]
    if timed.over_by < math.inf:
        passes = _of_request(passes, graphs, timed, is_prompt=metric.startswith("pp"))
    chosen: list[int] = []
    work = 0
    for each in reversed(passes):
        if work >= timed.work:
            break
        chosen += each.graphs
        work += each.work
    return chosen


def _of_request(
    passes: Sequence[_Pass], graphs: Sequence[Graph], timed: Timed, *, is_prompt: bool
) -> list[_Pass]:
    """A server goes on to other requests. Keep the passes that are like those of the timed one."""
    if not is_prompt:
        runs = [list(run) for is_step, run in groupby(passes, key=lambda each: each.work == 1) if is_step]
        if long_enough := [run for run in runs if len(run) >= timed.work]:
            return long_enough[-1]
        # The tokens came several at a time, so a pass of one token is a draft's.
        return [each._replace(work=0) if each.work == 1 else each for each in passes]
    batches = [each for each in passes if each.work > 1] or list(passes)
    # Only requests that are sent several at once are followed by prompts of another size.
    earlier = [each for each in batches if graphs[each.graphs[0]].arrived <= timed.over_by]
    return earlier if sum(each.work for each in earlier) >= timed.work else batches


def _passes(graphs: Sequence[Graph]) -> Iterator[_Pass]:
    tokens: list[int] = []
    products: list[int] = []
    for graph in graphs:
        columns: Counter[int] = Counter()
        for timing in graph.timings:
            if product := _PRODUCT.search(timing.label):
                columns[int(product["columns"] or 1)] += timing.calls
        # Most products have a column for each token. A graph with none goes on with the batch before it.
        [(batch, calls)] = columns.most_common(1) or [(tokens[-1] if tokens else 1, 0)]
        tokens.append(batch)
        products.append(calls)
    for _, alike in groupby(range(len(graphs)), key=lambda index: tokens[index] == 1):
        indices = list(alike)
        length = _period([products[index] for index in indices])
        for start in range(0, len(indices), length):
            own = indices[start : start + length]
            yield _Pass(own, max(tokens[index] for index in own))


def _period(counts: Sequence[int]) -> int:
    """Return the length of the shortest part that the sequence repeats."""
    lengths = (length for length in range(1, len(counts) + 1) if len(counts) % length == 0)
    return next(length for length in lengths if counts[length:] == counts[:-length])
