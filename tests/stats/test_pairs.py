import math

import numpy as np
import pytest

from benchmarks import noise
from benchmarks.simulation import SimulatedMeasurer
from perfbisect.errors import OutOfBudget
from perfbisect.stats.compare import compare
from perfbisect.stats.confirm import carries, confirm_change
from perfbisect.stats.estimate import Estimate, trimmed_mean
from perfbisect.stats.protocol import EndFailed, Goal
from tests.support.simulated import case_with, measurer_for, trials


def stalling_measurer(size, seed):
    case = case_with({1: size}, seed, commits=1)
    return SimulatedMeasurer(case.history, noise.drifting(case.rng, np.array([0.02])), case.rng)


def test_trimmed_mean_drops_a_stall_and_skips_gaps():
    samples = np.array([[1, 2, 3, 4, 5, 900], [1, math.nan, 3, math.nan, math.nan, 2], [math.nan] * 6]).T
    found = trimmed_mean(samples)
    assert found.change == pytest.approx([3.5, 2, math.nan], nan_ok=True)
    assert found.error[1] == pytest.approx(1 / math.sqrt(3))


def test_margins_follow_students_table():
    found = Estimate(np.zeros(4), np.ones(4), np.ones(4), np.array([0.0, 3, 10, 60]))
    assert found.margin(1.96) == pytest.approx([math.inf, 3.182, 2.228, 2.000], rel=0.015)


def test_compare_intervals_cover_the_truth():
    shifts = [compare(stalling_measurer(0.1, seed), "c0", "c1", min_effect=0.02)["m0"] for seed in range(200)]
    assert sum(shift.low <= 0.1 <= shift.high for shift in shifts) >= 185


def test_compare_stops_when_precise_or_at_its_limit():
    quiet, loud = (measurer_for(case_with({1: 0.1}), sigma) for sigma in (0.0, 0.5))
    assert compare(quiet, "c0", "c1", min_effect=0.02)["m0"].change == pytest.approx(0.1)
    compare(loud, "c0", "c1", min_effect=0.02, max_rounds=20)
    assert (quiet.launches, loud.launches) == (12, 40)


def test_compare_keeps_what_it_has_when_the_budget_ends():
    assert "m0" in compare(measurer_for(case_with({}), max_launches=4), "c0", "c1", min_effect=0.02)
    with pytest.raises(OutOfBudget):
        compare(measurer_for(case_with({}), max_launches=2), "c0", "c1", min_effect=0.02)


@pytest.mark.parametrize("failure", ["unbuildable", "crashing"])
def test_a_failed_node(failure):
    case = case_with({2: 0.2})
    getattr(case.history, failure).add("c1")
    with pytest.raises(EndFailed, match="c1"):
        compare(measurer_for(case), "c0", "c1", min_effect=0.02)
    assert confirm_change(measurer_for(case), "c1", "c2", "m0", Goal()) is None
    assert carries(measurer_for(case), "c0", "c1", "c2", "m0", Goal()) is None


def test_confirmation_follows_the_direction_sought():
    measurer = measurer_for(case_with({1: -0.1}))
    assert confirm_change(measurer, "c0", "c1", "m0", Goal(find="faster"))["m0"].high < 0
    assert [trial.alpha for trial in trials(measurer)] == [0.01]
    assert confirm_change(measurer, "c0", "c1", "m0", Goal()) is None


def test_a_change_of_exactly_min_effect_is_confirmed_no_more_than_allowed():
    goal = Goal(false_blame=0.1)
    blamed = [confirm_change(stalling_measurer(0.02, seed), "c0", "c1", "m0", goal) for seed in range(100)]
    assert sum(shifts is not None for shifts in blamed) <= 13


@pytest.mark.parametrize(("find", "sign"), [("slower", 1), ("faster", -1)])
@pytest.mark.parametrize(("part", "answer"), [(0, False), (0.2, False), (0.8, True), (1, True)])
def test_carries_tells_most_from_little(find, sign, part, answer):
    measurer = measurer_for(case_with({1: 0.2 * part, 2: 0.2 * (1 - part)}, sign=sign))
    assert carries(measurer, "c0", "c1", "c2", "m0", Goal(find=find)) is answer
    assert measurer.launches <= 14


def test_identical_builds_are_answered_without_a_launch():
    case = case_with({2: 0.2})
    case.history.programs["c1"] = "c0"
    measurer = measurer_for(case)
    assert carries(measurer, "c0", "c1", "c2", "m0", Goal()) is False
    assert confirm_change(measurer, "c0", "c1", "m0", Goal()) is None
    assert measurer.launches == 0
