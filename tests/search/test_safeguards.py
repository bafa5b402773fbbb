"""A pass on simulated machines that stall."""

import math

import numpy as np

from benchmarks import noise
from benchmarks.simulation import SimulatedLab
from perfbisect.search.check import check
from perfbisect.search.outcome import Goal
from tests.support.simulated import case_with

SEEDS = range(40)


class SometimesSlow(SimulatedLab):
    """15% of the second commit's launches take five times as long."""

    def read(self, variant, shortcut=None):
        costs = super().read(variant, shortcut)
        if variant == "c1" and self.rng.random() < 0.15:
            return {metric: cost + math.log(5) for metric, cost in costs.items()}
        return costs


def checked(kind, seed):
    case = case_with({}, seed, commits=1)
    lab = kind(case.history, noise.drifting(case.rng, np.array([0.01])), case.rng)
    return check(lab, "c0", "c1", Goal(), 0.04), lab.launches


def test_stalls_on_both_sides_pass_at_little_more_than_the_least_rounds():
    outcomes, launches = zip(*(checked(SimulatedLab, seed) for seed in SEEDS), strict=True)
    assert {outcome.verdict for outcome in outcomes} == {"not_reproduced"}
    assert np.mean(launches) < 60


def test_slow_launches_of_one_side_stand_out_from_those_stalls():
    verdicts = [checked(SometimesSlow, seed)[0].verdict for seed in SEEDS]
    assert verdicts.count("not_reproduced") <= 3
