"""A pass on simulated machines that stall."""

import math

import numpy as np

from benchmarks import noise
from benchmarks.simulation import SimulatedLab
from perfbisect.search.check import check
from perfbisect.search.outcome import Goal
from perfbisect.search.records import Records, Round
from perfbisect.search.safeguards import ROUNDS_FOR_FAULTS, Pair, needs_more_rounds
from tests.support.simulated import case_with, lab_for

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


def test_an_early_run_of_bad_luck_does_not_make_a_harmless_check_long():
    class Unlucky(SimulatedLab):
        def read(self, variant, shortcut=None):
            costs = super().read(variant, shortcut)
            if variant == "c1" and self.launches <= 12:
                return {metric: cost + 0.035 for metric, cost in costs.items()}
            return costs

    labs = [lab_for(case_with({}, seed, commits=1), 0.025, Unlucky) for seed in SEEDS]
    assert {check(lab, "c0", "c1", Goal(), 0.04).verdict for lab in labs} == {"not_reproduced"}
    assert np.mean([lab.launches for lab in labs]) < 62


def test_stalls_on_both_sides_pass_at_little_more_than_the_least_rounds():
    outcomes, launches = zip(*(checked(SimulatedLab, seed) for seed in SEEDS), strict=True)
    assert {outcome.verdict for outcome in outcomes} == {"not_reproduced"}
    assert np.mean(launches) < 60


def test_slow_launches_of_one_side_stand_out_from_those_stalls():
    verdicts = [checked(SometimesSlow, seed)[0].verdict for seed in SEEDS]
    assert verdicts.count("not_reproduced") <= 3


def in_turns(slowed):
    """Return a pair with a plain round that a burst hit, and 11 in turns. `slowed` has the slow sides."""
    rng = np.random.default_rng(0)
    records = Records()
    for number in range(12):
        slow = "b" if number == 0 else slowed(number)
        costs = {side: {"time": rng.normal(0, 0.005) + (side in slow)} for side in "ab"}
        records.add_round(Round(costs, "compare", in_turns=number > 0, seconds=3))
    return Pair(records, "a", "b", Goal(), lambda _: True)


def test_costly_rounds_in_turns_end_at_twelve_although_bursts_slow_both_sides():
    pair = in_turns(lambda number: "ab" if number % 4 == 0 else "")
    assert not needs_more_rounds(pair, ROUNDS_FOR_FAULTS)


def test_a_launch_that_is_slow_alone_in_turns_is_followed_up():
    pair = in_turns(lambda number: "b" if number == 5 else "")
    assert needs_more_rounds(pair, ROUNDS_FOR_FAULTS)
