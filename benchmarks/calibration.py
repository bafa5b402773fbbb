"""Score the search, and plain bisection beside it, on made-up histories: python -m benchmarks.calibration"""

import argparse
import math
import statistics
import zlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from benchmarks import noise, shapes, symptoms
from benchmarks.shapes import Case, Shape
from benchmarks.simulation import SimulatedLab
from perfbisect.search.outcome import EndFailed, Goal, Outcome, Shift
from perfbisect.search.outputs import Rounding
from perfbisect.search.records import Variant
from perfbisect.search.search import search
from perfbisect.search.symptom_search import search_for_symptom

_FLOAT_ERROR = 1e-9  # The interval of an exact counter has no width.

Machine = Callable[[Generator, int], noise.Noise]


def machine_with(sigma: float) -> Machine:
    return lambda rng, metrics: noise.drifting(rng, np.full(metrics, sigma))


def any_machine(rng: Generator, metrics: int) -> noise.Noise:
    return noise.drifting(rng, rng.uniform(0.01, 0.05, metrics))


def busy_machine(rng: Generator, metrics: int) -> noise.Noise:
    return noise.drifting(rng, rng.uniform(0.05, 0.1, metrics))


def step_of(percent: float) -> Shape:
    return lambda case: case.step(case.places(1)[0], math.log(1 + percent / 100))


@dataclass(frozen=True)
class Row:
    name: str
    shape: Shape
    machine: Machine = any_machine
    commits: int = shapes.COMMITS
    metrics: int = 1

    def prepare(self, seed: int) -> tuple[Case, SimulatedLab, Goal]:
        """Odd seeds mirror the history and look for a speed-up."""
        rng = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        metrics = 2 if self.shape is shapes.a_step_in_each_metric else self.metrics
        case = Case(rng, sign=-1 if seed % 2 else 1, commits=self.commits, metrics=metrics)
        self.shape(case)
        lab = SimulatedLab(case.history, self.machine(rng, metrics), rng)
        return case, lab, Goal(find="faster" if seed % 2 else "slower")


ROWS = [
    *(
        Row(
            shape.__name__.replace("_", " "),
            shape,
            machine_with(0.01) if shape in (shapes.slide, shapes.slide_read_to_two_digits) else any_machine,
        )
        for shape in shapes.SHAPES
    ),
    *(
        Row(f"{shape.__name__.replace('_', ' ')}, {name}", shape, machine)
        for name, machine in (("H200 noise", noise.h200), ("two modes", noise.two_modes))
        for shape in (shapes.no_change, shapes.one_step, shapes.two_steps, shapes.dip_and_step)
    ),
    *(
        Row(f"builds off by {most}%, {name}", shapes.layout_luck(most / 100, step=step))
        for name, step in (("one step", True), ("no step", False))
        for most in (2, 4)
    ),
    Row("25% step, 1% noise, 128 commits", step_of(25), machine_with(0.01), commits=128),
    Row("20% step, 1% noise", step_of(20), machine_with(0.01)),
    Row("5% step, 2% noise", step_of(5), machine_with(0.02)),
    Row("5% step, 5% noise", step_of(5), machine_with(0.05)),
    Row("no change, 3% noise", shapes.no_change, machine_with(0.03)),
    *(
        Row(shape.__name__.replace("_", " "), shape, busy_machine, commits=18, metrics=shapes.CHAT_METRICS)
        for shape in (shapes.exact_counter, shapes.counter_that_wobbles, shapes.counter_and_another_step)
    ),
    Row("counter that only wobbles", shapes.counter_that_only_wobbles, commits=18, metrics=2),
    Row("counter that seems exact", shapes.counter_that_seems_exact, commits=18),
]


@dataclass(frozen=True)
class Score:
    right: bool
    innocent: bool
    builds: int
    launches: int
    ends_covered: Sequence[bool] = ()
    steps_covered: Sequence[bool] = ()


def score_search(row: Row, seed: int) -> Score:
    case, lab, goal = row.prepare(seed)
    return judge(case, lab, search(lab, case.history, case.history.line, goal))


def judge(case: Case, lab: SimulatedLab, outcome: Outcome) -> Score:
    """Right is the verdict with every finding and no other. A range that holds nobody guilty blames too."""
    costs = case.history.costs
    line = case.history.line

    def covers(shift: Shift, metric: str, before: Variant, after: Variant) -> bool:
        truth = (costs[after] - costs[before])[int(metric[1:])]
        return bool(shift.low - _FLOAT_ERROR <= truth <= shift.high + _FLOAT_ERROR)

    steps = outcome.steps
    found = {(step.metric, step.commits) for step in steps}
    return Score(
        right=outcome.verdict in (case.verdict, *case.also_right) and found - case.optional == case.answer,
        innocent=any(case.guilty.isdisjoint(step.commits) for step in steps),
        builds=len(lab.built),
        launches=lab.launches,
        ends_covered=[covers(shift, metric, line[0], line[-1]) for metric, shift in outcome.ends.items()],
        steps_covered=[covers(s.shifts[s.metric], s.metric, s.before, s.commits[-1]) for s in steps],
    )


def score_plain(row: Row, seed: int) -> Score:
    """`git bisect run` on the first metric's median of five, against the midpoint of the ends' medians.

    It gives up when the ends are under `min_effect` apart, and skips to the nearest commit that runs.
    """
    case, lab, goal = row.prepare(seed)
    line = case.history.line

    def median(place: int) -> float | None:
        node = line[place]
        lab.build([node])
        if node in case.history.unbuildable or node in case.history.crashing:
            return None
        for _ in range(5):
            lab.launch([node], "search")
        return statistics.median(case.sign * costs["m0"] for costs in lab.records().launches_of(node))

    low = 0
    high = len(line) - 1
    good = median(low) or 0.0
    bad = median(high) or 0.0
    if bad - good < goal.min_effect:
        return Score(case.verdict == "not_reproduced", False, len(lab.built), lab.launches)
    untried = set(range(low + 1, high))
    while inside := [(abs(2 * place - low - high), place) for place in untried if low < place < high]:
        probe = min(inside)[1]
        untried.remove(probe)
        cost = median(probe)
        if cost is None:
            continue
        if cost > (good + bad) / 2:
            high = probe
        else:
            low = probe
    named = tuple(line[low + 1 : high + 1])
    return Score({("m0", named)} == case.answer, case.guilty.isdisjoint(named), len(lab.built), lab.launches)


def score_symptom_search(name: str, seed: int) -> Score:
    case, lab, goal = symptoms.prepare(name, seed)
    try:
        step = search_for_symptom(lab, case.history, case.history.line, goal, Rounding()).step
    except EndFailed:
        step = None
    return _judge_symptom(case, lab, step.commits if step else ())


def score_plain_symptom(name: str, seed: int) -> Score:
    """`git bisect run` with one launch a commit, which takes any failure or any other output for BAD's.

    It is told that the ends differ, as its user has seen that.
    """
    case, lab, goal = symptoms.prepare(name, seed)
    line = [commit for commit in case.history.line if commit not in case.history.unbuildable]
    good = case.ending(line[0]) if goal.find == "output" else ""

    def is_like_the_last(commit: Variant) -> bool:
        lab.build([commit])
        lab.launch([commit], "search")
        return (lab.records().endings[commit][-1] != good) != (goal.find == "fix")

    place = bisect_left(line, True, 1, len(line) - 1, key=is_like_the_last)
    whole = case.history.line
    named = whole[whole.index(line[place - 1]) + 1 : whole.index(line[place]) + 1]
    return _judge_symptom(case, lab, tuple(named))


def _judge_symptom(case: symptoms.SymptomCase, lab: SimulatedLab, named: tuple[Variant, ...]) -> Score:
    culprit = None if case.culprit is None else case.history.line[case.culprit]
    return Score(named == case.answer(), bool(named) and culprit not in named, len(lab.built), lab.launches)


def _scores(name: str, seed: int) -> tuple[Score, Score]:
    if name in symptoms.SHAPES:
        return score_symptom_search(name, seed), score_plain_symptom(name, seed)
    [row] = (row for row in ROWS if row.name == name)
    return score_search(row, seed), score_plain(row, seed)


def _percent(flags: Sequence[bool]) -> str:
    return f"{100 * sum(flags) / len(flags):.1f}%" if flags else "-"


def _table_row(name: str, ours: Sequence[Score], plain: Sequence[Score]) -> str:
    cells = [
        name,
        _percent([score.right for score in ours]),
        _percent([score.innocent for score in ours]),
        f"{statistics.median(score.builds for score in ours):.0f}",
        f"{statistics.median(score.launches for score in ours):.0f}",
        _percent([covered for score in ours for covered in score.ends_covered]),
        _percent([covered for score in ours for covered in score.steps_covered]),
        _percent([score.right for score in plain]),
        _percent([score.innocent for score in plain]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=100_000, help="lower ones were used for tuning")
    parser.add_argument("--only", default="", help="run the rows whose name holds this")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print("| History | Right | Innocent | Builds | Launches | Ends covered | Steps covered ", end="")
    print("| Plain: right | Plain: innocent |\n|---" + "|--:" * 8 + "|")
    names = [*(row.name for row in ROWS), *symptoms.SHAPES]
    all_ours: list[Score] = []
    all_plain: list[Score] = []
    with ProcessPoolExecutor() as pool:
        for name in (name for name in names if options.only in name):
            ours, plain = zip(*pool.map(partial(_scores, name), seeds, chunksize=5), strict=True)
            print(_table_row(name, ours, plain), flush=True)
            all_ours += ours
            all_plain += plain
    print(_table_row("**all**", all_ours, all_plain))
    launches = statistics.mean(score.launches for score in all_ours)
    builds = statistics.mean(score.builds for score in all_ours)
    print(f"\nA run takes {launches:.0f} launches and {builds:.1f} builds on average.")


if __name__ == "__main__":
    main()
