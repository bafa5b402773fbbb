"""Time to answer on CUDA, from measured compile costs and the real search: python -m benchmarks.cost_model"""

import argparse
import json
import math
import statistics
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import noise
from benchmarks.simulation import SimulatedHistory, SimulatedLab
from perfbisect.search.outcome import Goal
from perfbisect.search.probes import SECONDS_TO_GUESS, Times, choose_cuts, weigh
from perfbisect.search.records import BuildCost, Variant
from perfbisect.search.search import search

Program = frozenset[tuple[int, int]]  # each unit, with the version of its source

DATA = json.loads(Path(__file__).with_name("build_costs.json").read_text())
CORES = 16
# These are for checking out, configuring and linking. They are scaled to the machine of the units' times.
PASS_SECONDS = (10.3, 4.4)  # The two passes of the ends.
BUILD_SECONDS = 3.6  # A later build, the expert's too.
SECONDS_FOR_ONE_MORE = 1.9  # Each further build beside it.
LAUNCH_SECONDS = 1.3
SIDE_BY_SIDE = 3
EXPERT_LAUNCHES = 5
STEP = math.log(1.2)
PROFILE_IS_RIGHT = 0.5  # Otherwise it points at a unit that a random commit changes.
FULL_SECONDS = {index: unit["seconds"] for index, unit in enumerate(DATA["units"])}
PASSES = {index: unit["lean"] for index, unit in enumerate(DATA["units"]) if "lean" in unit}
LEAN_SECONDS = {index: next(filter(None, reversed(passes))) for index, passes in PASSES.items()}


def programs(units: Container[int]) -> list[Program]:
    versions: dict[int, int] = {}
    found = []
    for commit in DATA["commits"]:
        versions |= {int(unit): version for unit, version in commit["changed"].items()}
        found.append(frozenset(item for item in versions.items() if item[0] in units))
    return found


FULL = programs(FULL_SECONDS)
LEAN = programs(LEAN_SECONDS)


def on_all_cores(costs: Sequence[float]) -> float:
    return max(sum(costs) / CORES, max(costs, default=0))


@dataclass
class Compiler:
    """A machine with ccache: each version of a unit is compiled once."""

    unit_seconds: Mapping[int, float]
    seen: set[tuple[int, int]] = field(default_factory=set)
    seconds: float = 0
    latest_seconds: float = 0

    def build(self, *side_by_side: Program) -> None:
        new = frozenset().union(*side_by_side) - self.seen
        self.seen |= new
        fixed = BUILD_SECONDS + SECONDS_FOR_ONE_MORE * (len(side_by_side) - 1)
        self.latest_seconds = fixed + on_all_cores([self.unit_seconds[unit] for unit, _ in new])
        self.seconds += self.latest_seconds

    def build_ends(self, *ends: Program) -> None:
        """Build both in two passes. A launch of each after the first names the kernels that it lacks."""
        self.seen.update(*ends)
        for number, fixed in enumerate(PASS_SECONDS):
            self.latest_seconds = fixed + on_all_cores([PASSES[unit][number] for unit, _ in self.seen])
            self.seconds += self.latest_seconds
        self.seconds += len(ends) * LAUNCH_SECONDS


def expert_seconds(good: int, bad: int, culprit: int) -> float:
    """Both ends, then `git bisect run`. It is granted the right answer, and confirms nothing."""
    compiler = Compiler(FULL_SECONDS)
    tested = [good, bad]
    while bad - good > 1:
        middle = (good + bad) // 2
        tested.append(middle)
        if middle >= culprit:
            bad = middle
        else:
            good = middle
    for commit in tested:
        compiler.build(FULL[commit])
    return compiler.seconds + len(tested) * EXPERT_LAUNCHES * LAUNCH_SECONDS


@dataclass
class LeanHistory(SimulatedHistory):
    """Picks probes as the lab does. A variant is a commit's index."""

    compiler: Compiler = field(default_factory=lambda: Compiler(LEAN_SECONDS))
    profiled_unit: int = 0  # A profile of the ends points at it.
    chances: dict[Variant, float] = field(default_factory=dict)
    seconds_guessing: float = 0

    def is_same_program(self, first: Variant, second: Variant) -> bool:
        return LEAN[int(first)] == LEAN[int(second)]

    def build_cost(self) -> BuildCost:
        return BuildCost(self.compiler.latest_seconds, SIDE_BY_SIDE)

    def pick(self, span: Sequence[Variant], metric: str | None, launch_seconds: float) -> Sequence[Variant]:
        starts = [at for at in range(1, len(span)) if not self.is_same_program(span[at - 1], span[at])]
        if len(starts) == 1:
            return [span[max(starts[0] - 1, 1)]]
        candidates = [span[start] for start in starts]
        times = Times(self.build_cost(), launch_seconds)
        if not self.chances and times.guess_pays(len(starts)):
            self.seconds_guessing = 2 * LAUNCH_SECONDS + SECONDS_TO_GUESS
            scores = [self.profiled_unit in changed_units(int(commit)) for commit in candidates]
            self.chances = dict(zip(candidates, weigh(scores), strict=True))
        weights = [self.chances.get(commit, 1) for commit in candidates]
        return [span[starts[cut] - 1] for cut in choose_cuts(weights, times.probes_at_once)]


def changed_units(commit: int) -> list[int]:
    return sorted(unit for unit, _ in LEAN[commit] - LEAN[commit - 1])


class Spent(NamedTuple):
    seconds: float
    building: float


class CostedLab(SimulatedLab):
    def __init__(self, history: LeanHistory, rng: np.random.Generator) -> None:
        super().__init__(history, noise.h200(rng, 2), rng)
        self.launch_seconds = LAUNCH_SECONDS
        self._lean = history
        self._stored: set[Program] = set()

    def build(self, variants: Sequence[Variant]) -> None:
        if not self._stored:
            self._stored = {LEAN[int(variant)] for variant in variants}
            self._lean.compiler.build_ends(*self._stored)
        missing = {LEAN[int(variant)] for variant in variants} - self._stored
        if missing:
            self._lean.compiler.build(*missing)
            self._stored |= missing
        super().build(variants)

    @property
    def spent(self) -> Spent:
        building = self._lean.compiler.seconds
        return Spent(building + self._lean.seconds_guessing + self.launches * LAUNCH_SECONDS, building)


def perfbisect_seconds(good: int, bad: int, culprit: int, rng: np.random.Generator) -> tuple[Spent, Spent]:
    """Return the time until the culprit is shown, and in all. One of two metrics takes the step."""
    costs = {str(index): np.array([STEP if index >= culprit else 0, 0.0]) for index in range(good, bad + 1)}
    pointed_at = culprit
    if rng.random() >= PROFILE_IS_RIGHT:
        pointed_at = rng.choice([index for index in range(good + 1, bad + 1) if changed_units(index)])
    history = LeanHistory(list(costs), costs, profiled_unit=int(rng.choice(changed_units(pointed_at))))
    lab = CostedLab(history, rng)
    shown: list[Spent] = []
    search(lab, history, history.line, Goal(), lambda _: shown.append(lab.spent))
    return min(shown, default=lab.spent), lab.spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    cases = parser.parse_args().cases
    print("| Commits | Expert, s | Culprit shown, s | Building, s | Ratio | Whole run, s |")
    print("|--:|--:|--:|--:|--:|--:|")
    for commits in (32, 128, 500):
        rng = np.random.default_rng(commits)
        times: list[tuple[float, ...]] = []
        while len(times) < cases:
            good = int(rng.integers(len(FULL) - commits))
            case = good, good + commits, good + 1 + int(rng.integers(commits))
            if LEAN[case[2]] != LEAN[case[2] - 1]:
                until_shown, in_all = perfbisect_seconds(*case, rng)
                times.append((expert_seconds(*case), *until_shown, in_all.seconds))
        expert, shown, building, whole = map(statistics.mean, zip(*times, strict=True))
        ratio = expert / shown
        print(f"| {commits} | {expert:.0f} | {shown:.0f} | {building:.0f} | {ratio:.2f} | {whole:.0f} |")


if __name__ == "__main__":
    main()
