"""Time to answer on CUDA, from measured compile costs and the real search: python -m benchmarks.cost_model"""

import argparse
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import noise
from benchmarks.simulation import History, SimulatedMeasurer
from perfbisect.stats.protocol import Goal, Node
from perfbisect.stats.search import search

Program = frozenset[tuple[int, int]]  # each unit, with the version of its source

DATA = json.loads(Path(__file__).with_name("build_costs.json").read_text())
CORES = 16
OVERHEAD_SECONDS = 12  # to configure and link
LAUNCH_SECONDS = 1.6
EXPERT_LAUNCHES = 5
STEP = math.log(1.2)


def programs(left_out: Iterable[int] = ()) -> list[Program]:
    versions: dict[int, int] = {}
    unwanted, found = set(left_out), []
    for commit in DATA["commits"]:
        versions |= {int(unit): version for unit, version in commit["changed"].items()}
        found.append(frozenset(item for item in versions.items() if item[0] not in unwanted))
    return found


def units(*roles: str) -> list[int]:
    return [index for index, unit in enumerate(DATA["units"]) if unit.get("lean") in roles]


FULL, LEAN, FIRST_PASS = programs(), programs(units("unused")), programs(units("unused", "called"))


@dataclass
class Compiler:
    """A machine with ccache: each version of a unit is compiled once."""

    seen: set[tuple[int, int]] = field(default_factory=set)
    seconds: float = 0

    def build(self, *side_by_side: Program) -> None:
        new = frozenset().union(*side_by_side) - self.seen
        self.seen |= new
        costs = [DATA["units"][unit]["seconds"] for unit, _ in new]
        self.seconds += OVERHEAD_SECONDS + max(sum(costs) / CORES, max(costs, default=0))


def expert_seconds(good: int, bad: int, culprit: int) -> float:
    """Both ends, then `git bisect run`. It is granted the right answer, and confirms nothing."""
    compiler, tested = Compiler(), [good, bad]
    while bad - good > 1:
        tested.append(middle := (good + bad) // 2)
        good, bad = (good, middle) if middle >= culprit else (middle, bad)
    for commit in tested:
        compiler.build(FULL[commit])
    return compiler.seconds + len(tested) * EXPERT_LAUNCHES * LAUNCH_SECONDS


@dataclass
class CostedMeasurer(SimulatedMeasurer):
    """Builds as `measure.measurer` does. A node is a commit's index."""

    compiler: Compiler = field(default_factory=Compiler)
    stored: set[Program] = field(default_factory=set)

    def build(self, nodes: Sequence[Node]) -> Sequence[bool]:
        wanted, line = list(nodes), self.history.line
        if not self.stored:
            self.compiler.build(FIRST_PASS[int(line[0])])
            wanted.append(line[len(line) // 2])
        if missing := {LEAN[int(node)] for node in wanted} - self.stored:
            self.compiler.build(*missing)
            self.stored |= missing
        return super().build(nodes)

    def identical(self, first: Node, second: Node) -> bool:
        return LEAN[int(first)] == LEAN[int(second)]

    def pick(self, span: Sequence[Node]) -> Node:
        starts = [index for index in range(1, len(span)) if not self.identical(span[index - 1], span[index])]
        if len(starts) == 1:
            return span[max(starts[0] - 1, 1)]
        return span[starts[len(starts) // 2] - 1]


def perfbisect_seconds(good: int, bad: int, culprit: int, rng: np.random.Generator) -> float:
    """One of two metrics takes the step, under the noise of an H200."""
    costs = {str(index): np.array([STEP * (index >= culprit), 0]) for index in range(good, bad + 1)}
    measurer = CostedMeasurer(History(list(costs), costs), noise.h200(rng, 2), rng)
    search(measurer, measurer.history.line, Goal())
    return measurer.compiler.seconds + measurer.launches * LAUNCH_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    cases = parser.parse_args().cases
    print("| Commits | Expert, s | perfbisect, s | Ratio |\n|--:|--:|--:|--:|")
    for commits in (32, 128, 500):
        rng = np.random.default_rng(commits)
        times: list[tuple[float, float]] = []
        while len(times) < cases:
            good = int(rng.integers(len(FULL) - commits))
            case = good, good + commits, good + 1 + int(rng.integers(commits))
            if LEAN[case[2]] != LEAN[case[2] - 1]:
                times.append((expert_seconds(*case), perfbisect_seconds(*case, rng)))
        expert, ours = map(statistics.mean, zip(*times, strict=True))
        print(f"| {commits} | {expert:.0f} | {ours:.0f} | {expert / ours:.2f} |")


if __name__ == "__main__":
    main()
