"""Score `watch` on made-up years of nightly passes: python -m benchmarks.nightly"""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from benchmarks import noise
from benchmarks.simulation import History, SimulatedMeasurer
from perfbisect.stats.protocol import Goal, Node, Outcome
from perfbisect.stats.search import search
from perfbisect.stats.survey import Survey
from perfbisect.stats.watch import FALSE_BLAME_A_PASS, Judged, judge

NOISES = (0.01, 0.02, 0.03, 0.05)  # of one launch, for each target
METRICS = 2
COMMITS_A_NIGHT = 12  # on average, as in llama.cpp
# The chance, each night, of a slowdown, a speed-up, a tip that does not build and the start of a slide.
SLOWDOWN, SPEEDUP, BROKEN_TIP, SLIDE = 0.1, 0.05, 0.02, 0.005
SLIDE_A_COMMIT, SLIDE_NIGHTS = 0.0004, 20


@dataclass
class Year:
    history: History
    tips: list[int]
    steps: dict[Node, float]  # each commit's largest change in cost
    sliding: set[Node]


def make_year(rng: Generator, nights: int, luck: float) -> Year:
    """A third of the slowdowns are of exactly 5%. `luck`: the most that code layout moves a build."""
    line, level = ["c0"], np.zeros(METRICS)
    year, slide_until = Year(History(line, {"c0": level}), [0], {}, set()), -1
    for night in range(nights):
        commits = [f"c{len(line) + index}" for index in range(1 + rng.poisson(COMMITS_A_NIGHT - 1))]
        if rng.random() < SLIDE:
            slide_until = night + SLIDE_NIGHTS
        for chance, sign in ((SPEEDUP, -1), (SLOWDOWN, 1)):
            if rng.random() < chance:
                percent = 5 if rng.random() < 1 / 3 else rng.uniform(5, 30)
                year.steps[commits[rng.integers(len(commits))]] = sign * math.log1p(percent / 100)
        for commit in commits:
            moved = np.array([(1, 0), (0, 1), (1, 1)][rng.integers(3)])
            level = level + moved * year.steps.get(commit, 0) + SLIDE_A_COMMIT * (night < slide_until)
            year.history.costs[commit] = level + rng.uniform(-luck, luck, METRICS)
        year.sliding |= set(commits * (night < slide_until))
        year.history.unbuildable |= set(commits[-1:] * (rng.random() < BROKEN_TIP))
        line += commits
        year.tips.append(len(line) - 1)
    return year


@dataclass
class SimulatedBench:
    shared: SimulatedMeasurer

    def measurer(self, topic: str, ends: Sequence[Node] = ()) -> SimulatedMeasurer:
        return self.shared

    def search(self, line: Sequence[Node], goal: Goal) -> Outcome:
        return search(self.shared, line, goal)


def watch_a_year(seed: int, nights: int, luck: float, noises: Sequence[float] = NOISES) -> Counter[str]:
    """All targets see one history. Each keeps its builds, as the store does."""
    rng = np.random.default_rng(seed)
    year, score = make_year(rng, nights, luck), Counter[str]()
    line, goal = year.history.line, Goal(false_blame=FALSE_BLAME_A_PASS / len(noises))
    for sigma in noises:
        measurer = SimulatedMeasurer(year.history, noise.drifting(rng, np.full(METRICS, sigma)), rng, 10**9)
        measurer.build(line[:1])
        start, anchor, named = 0, 0, set[Node]()
        for tip in year.tips[1:]:
            builds, launches = len(measurer.built), measurer.launches
            measurer.events.clear()
            if len(new := Survey(measurer, goal).working_part(line[start : tip + 1])) < 2:
                continue
            judged = judge(SimulatedBench(measurer), line[anchor : start + 1], new, goal)
            is_held = bool(judged.open_parts) and not judged.searches
            score.update({"passes": 1, "open": bool(judged.open_parts)})
            _score_news(score, year, judged, named)
            landed = [commit for commit in new[1:] if year.steps.get(commit, 0) > 0]
            for commit in (commit for commit in landed if f"{commit} due" not in named):
                named.add(f"{commit} due")
                score.update({f"steps {sigma}": 1, f"named {sigma}": commit in named})
            is_quiet = not any(x in year.steps or x in year.sliding for x in line[anchor + 1 : tip + 1])
            if is_quiet and year.history.unbuildable.isdisjoint(line[start + 1 : tip + 1]):
                built = len(measurer.built) - builds
                work = {
                    "quiet": 1,
                    "builds": built,
                    "one": built == 1,
                    "launches": measurer.launches - launches,
                }
                score.update({f"{name} {sigma}": count for name, count in work.items()})
            if not is_held:
                start, anchor = line.index(new[-1]), line.index(judged.anchor)
    return score


def _score_news(score: Counter[str], year: Year, judged: Judged, named: set[Node]) -> None:
    """Each target's false issue counts, even if two would share one."""
    for each in (each for each in judged.searches if each.goal.find == "slower"):
        for nodes in {step.nodes for step in each.outcome.steps}:
            named.update(nodes)
            score["false"] += all(year.steps.get(node, 0) <= 0 for node in nodes)
        if not each.outcome.steps:
            gap = year.history.costs[each.line[-1]] - year.history.costs[each.line[0]]
            is_real = gap.max() > each.goal.min_effect and any(
                node in year.sliding or node in year.steps for node in each.line[1:]
            )
            score["slides" if is_real else "false"] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--years", type=int, default=10)
    parser.add_argument(
        "--luck", type=float, default=0, help="the most that layout moves a build, such as 0.01"
    )
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        years = list(pool.map(partial(watch_a_year, nights=365, luck=options.luck), range(options.years)))
    total = sum(years, Counter[str]())
    print("| Noise | Steps | Named on the first pass | Quiet nights | With one build | Builds | Launches |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, sigmas in [*((f"{sigma:.0%}", [sigma]) for sigma in NOISES), ("All", list(NOISES))]:
        keys = "steps", "named", "quiet", "one", "builds", "launches"
        steps, named, quiet, one, builds, launches = (sum(total[f"{k} {x}"] for x in sigmas) for k in keys)
        nights = f"{quiet} | {one / quiet:.1%} | {builds / quiet:.3f} | {launches / quiet:.0f}"
        print(f"| {name} | {steps} | {named / steps:.1%} | {nights} |")
    most = max(each["false"] for each in years)
    print(f"\nFalse issues in {len(years)} years: {total['false']}, and at most {most} in one.")
    print(f"Passes that left commits open: {total['open'] / total['passes']:.1%}.")
    print(f"Slow slides reported: {total['slides']}.")


if __name__ == "__main__":
    main()
