"""Score `watch` on made-up years of nightly passes: python -m benchmarks.nightly"""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.random import Generator

from benchmarks import noise
from benchmarks.simulation import SimulatedHistory, SimulatedLab
from perfbisect.search.nightly import FALSE_BLAME_A_PASS, Judgement, LineLab, judge
from perfbisect.search.outcome import Goal
from perfbisect.search.survey import Survey

NOISES = (0.01, 0.02, 0.03, 0.05)  # Each target has one of these as the noise of a launch.
METRICS = 2
MOVED_METRICS = ((1, 0), (0, 1), (1, 1))
COMMITS_A_NIGHT = 12  # This is the average.
# These are the chances on each night.
SLOWDOWN = 0.1
SPEEDUP = 0.05
BROKEN_TIP = 0.02
START_OF_SLIDE = 0.005
SLIDE_A_COMMIT = 0.0004
SLIDE_NIGHTS = 20


@dataclass
class Year:
    history: SimulatedHistory
    tips: list[int] = field(default_factory=list)  # These are the positions of each night's tip.
    steps: dict[str, float] = field(default_factory=dict)  # These are the commits' changes in cost.
    sliding: set[str] = field(default_factory=set)

    def moves(self, commits: Sequence[str]) -> bool:
        """Return whether any of these commits changes the speed."""
        return any(commit in self.steps or commit in self.sliding for commit in commits)


def make_year(rng: Generator, nights: int, luck: float) -> Year:
    """Make up a history. A third of its steps are of exactly 5%. Layout moves a build by up to `luck`."""
    line = ["c0"]
    level = np.zeros(METRICS)
    year = Year(SimulatedHistory(line, {"c0": level}))
    slide_until = -1
    for night in range(nights):
        commits = [f"c{len(line) + index}" for index in range(1 + rng.poisson(COMMITS_A_NIGHT - 1))]
        if rng.random() < START_OF_SLIDE:
            slide_until = night + SLIDE_NIGHTS
        if night < slide_until:
            year.sliding.update(commits)
        for chance, sign in ((SPEEDUP, -1), (SLOWDOWN, 1)):
            if rng.random() < chance:
                percent = 5 if rng.random() < 1 / 3 else rng.uniform(5, 30)
                year.steps[commits[rng.integers(len(commits))]] = sign * math.log1p(percent / 100)
        for commit in commits:
            moved = np.array(MOVED_METRICS[rng.integers(len(MOVED_METRICS))])
            level = level + moved * year.steps.get(commit, 0)
            if commit in year.sliding:
                level = level + SLIDE_A_COMMIT
            year.history.costs[commit] = level + rng.uniform(-luck, luck, METRICS)
        if rng.random() < BROKEN_TIP:
            year.history.unbuildable.add(commits[-1])
        line += commits
        year.tips.append(len(line) - 1)
    return year


@dataclass
class SimulatedLabs:
    """The `Labs` of one pass. All are on one machine and share its builds, and each has fresh records."""

    machine: SimulatedLab
    history: SimulatedHistory

    def for_topic(self, topic: str, ends: Sequence[str] = ()) -> SimulatedLab:
        return self.machine.anew()

    def for_line(self, line: Sequence[str], goal: Goal) -> LineLab:
        return LineLab(self.machine.anew(), self.history)


def watch_a_year(
    seed: int, nights: int, luck: float, noises: Sequence[float] = NOISES
) -> dict[float, Counter[str]]:
    """Return the score of each target, by its noise. All of them see one history."""
    rng = np.random.default_rng(seed)
    year = make_year(rng, nights, luck)
    goal = Goal(false_blame=FALSE_BLAME_A_PASS / len(noises))
    scores = {}
    for sigma in noises:
        machine = SimulatedLab(year.history, noise.drifting(rng, np.full(METRICS, sigma)), rng, 10**9)
        scores[sigma] = _watch_on(machine, year, goal)
    return scores


def _watch_on(machine: SimulatedLab, year: Year, goal: Goal) -> Counter[str]:
    line = year.history.line
    labs = SimulatedLabs(machine, year.history)
    machine.build(line[:1])
    score: Counter[str] = Counter()
    named: set[str] = set()
    counted: set[str] = set()
    start = 0
    anchor = 0
    for tip in year.tips:
        builds_before = len(machine.built)
        launches_before = machine.launches
        new = Survey(labs.for_topic("ends"), goal).working_part(line[start : tip + 1])
        if len(new) < 2:
            continue
        judgement = judge(labs, line[anchor : start + 1], new, goal)
        score.update(passes=1, open=bool(judgement.open_parts))
        _score_news(score, year, judgement, named)
        for commit in new[1:]:
            if year.steps.get(commit, 0) > 0 and commit not in counted:
                counted.add(commit)
                score.update(steps=1, named=commit in named)

        all_build = year.history.unbuildable.isdisjoint(line[start + 1 : tip + 1])
        if all_build and not year.moves(line[anchor + 1 : tip + 1]):
            builds = len(machine.built) - builds_before
            launches = machine.launches - launches_before
            score.update(quiet=1, builds=builds, one_build=builds == 1, launches=launches)
        # Commits that are left open go into the next pass, as in the product.
        if judgement.confirmed or not judgement.open_parts:
            start = line.index(new[-1])
            anchor = line.index(judgement.anchor)
    return score


def _score_news(score: Counter[str], year: Year, judgement: Judgement, named: set[str]) -> None:
    """Count slides and false issues. Each target's false issue counts, even if two would share one."""
    for examination in judgement.confirmed:
        if examination.goal.find != "slower":
            continue
        for commits in {step.commits for step in examination.outcome.steps}:
            named.update(commits)
            if all(year.steps.get(commit, 0) <= 0 for commit in commits):
                score["false"] += 1
        if not examination.outcome.steps:
            line = examination.line
            gap = year.history.costs[line[-1]] - year.history.costs[line[0]]
            is_real = gap.max() > examination.goal.min_effect and year.moves(line[1:])
            score["slides" if is_real else "false"] += 1


def _print_row(name: str, score: Counter[str]) -> None:
    quiet = score["quiet"]
    cells = [
        name,
        str(score["steps"]),
        f"{score['named'] / max(score['steps'], 1):.1%}",
        str(quiet),
        f"{score['one_build'] / quiet:.1%}",
        f"{score['builds'] / quiet:.3f}",
        f"{score['launches'] / quiet:.0f}",
    ]
    print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100_000, help="tune on seeds below the default")
    parser.add_argument(
        "--luck", type=float, default=0, help="the most that layout moves a build, such as 0.01"
    )
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.years)
    with ProcessPoolExecutor() as pool:
        years = list(pool.map(partial(watch_a_year, nights=365, luck=options.luck), seeds))

    print("| Noise | Steps | Named on the first pass | Quiet nights | With one build | Builds | Launches |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for sigma in NOISES:
        _print_row(f"{sigma:.0%}", sum((year[sigma] for year in years), Counter[str]()))
    yearly = [sum(year.values(), Counter[str]()) for year in years]
    total = sum(yearly, Counter[str]())
    _print_row("All", total)
    most = max(score["false"] for score in yearly)
    print(f"\nFalse issues in {len(years)} years: {total['false']}, and at most {most} in one.")
    print(f"Passes that left commits open: {total['open'] / total['passes']:.1%}.")
    print(f"Slow slides reported: {total['slides']}.")


if __name__ == "__main__":
    main()
