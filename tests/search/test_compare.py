import numpy as np
import pytest

from benchmarks import noise
from benchmarks.simulation import SimulatedLab
from perfbisect.errors import OutOfBudget
from perfbisect.search.check import check
from perfbisect.search.compare import carries, compare, until_fit_to_show, until_precise
from perfbisect.search.confirm import confirm_change
from perfbisect.search.outcome import EndFailed, Goal
from perfbisect.search.safeguards import ROUNDS_FOR_FAULTS
from tests.support.simulated import case_with, lab_for, trials


def stalling_lab(size, seed):
    case = case_with({1: size}, seed, commits=1)
    return SimulatedLab(case.history, noise.drifting(case.rng, np.array([0.02])), case.rng)


def shifts_of(lab, most_rounds=30):
    return compare(lab, "c0", "c1", Goal(), until_precise(most_rounds)).shifts


def test_compare_intervals_cover_the_truth():
    shifts = [shifts_of(stalling_lab(0.1, seed))["m0"] for seed in range(200)]
    assert sum(shift.low <= 0.1 <= shift.high for shift in shifts) >= 185


def test_compare_stops_when_precise_or_at_its_limit():
    quiet, loud = (lab_for(case_with({1: 0.1}), sigma) for sigma in (0.0, 0.5))
    assert shifts_of(quiet)["m0"].change == pytest.approx(0.1)
    shifts_of(loud, most_rounds=20)
    assert (quiet.launches, loud.launches) == (12, 40)


def shown(lab, launch_seconds):
    lab.launch_seconds = launch_seconds
    return compare(lab, "c0", "c1", Goal(), until_fit_to_show(20, ROUNDS_FOR_FAULTS)).shifts["m0"]


@pytest.mark.parametrize(
    ("size", "launch_seconds", "rounds"), [(0, 0.1, 24), (0, 2, 12), (0, 60, 6), (0.2, 0.1, 6), (0.2, 60, 4)]
)
def test_longer_launches_get_fewer_rounds(size, launch_seconds, rounds):
    lab = lab_for(case_with({1: size}), 0.0)
    assert shown(lab, launch_seconds).change == pytest.approx(size)
    assert lab.launches == 2 * rounds


@pytest.mark.parametrize("size", [0, 0.1])
def test_the_intervals_of_few_long_launches_cover_the_truth(size):
    shifts = [shown(stalling_lab(size, seed), 60) for seed in range(200)]
    assert sum(shift.low <= size <= shift.high for shift in shifts) >= 185


def test_a_check_of_long_launches_passes_after_six_rounds():
    lab = lab_for(case_with({}), 0.002)
    lab.launch_seconds = 60
    assert (check(lab, "c0", "c1", Goal(), 0.04).verdict, lab.launches) == ("not_reproduced", 12)


@pytest.mark.parametrize(("size", "is_near"), [(0.021, True), (0.3, False)])
def test_a_check_that_runs_out_says_whether_min_effect_kept_it_going(size, is_near):
    lab = lab_for(case_with({1: size}), 0.0001, max_launches=14)
    outcome = check(lab, "c0", "c1", Goal(), 0.04)
    assert outcome.stop.spent and ("search.min_effect" in outcome.stopped) is is_near


def test_compare_keeps_what_it_has_when_the_budget_ends():
    assert "m0" in shifts_of(lab_for(case_with({}), max_launches=4))
    with pytest.raises(OutOfBudget):
        shifts_of(lab_for(case_with({}), max_launches=2))


@pytest.mark.parametrize("failure", ["unbuildable", "crashing"])
def test_a_failed_node(failure):
    case = case_with({2: 0.2})
    getattr(case.history, failure).add("c1")
    with pytest.raises(EndFailed, match="c1"):
        shifts_of(lab_for(case))
    assert confirm_change(lab_for(case), "c1", "c2", "m0", Goal()) is None
    assert carries(lab_for(case), "c0", "c1", "c2", "m0", Goal()) is None


def test_confirmation_follows_the_direction_sought():
    lab = lab_for(case_with({1: -0.1}))
    assert confirm_change(lab, "c0", "c1", "m0", Goal(find="faster"))["m0"].high < 0
    assert [trial.alpha for trial in trials(lab)] == [0.01]
    assert confirm_change(lab.anew(), "c0", "c1", "m0", Goal()) is None


def test_a_change_of_exactly_min_effect_is_confirmed_no_more_than_allowed():
    goal = Goal(false_blame=0.1)
    blamed = [confirm_change(stalling_lab(0.02, seed), "c0", "c1", "m0", goal) for seed in range(100)]
    assert sum(shifts is not None for shifts in blamed) <= 13


@pytest.mark.parametrize(("find", "sign"), [("slower", 1), ("faster", -1)])
@pytest.mark.parametrize(("part", "answer"), [(0, False), (0.2, False), (0.8, True), (1, True)])
def test_carries_tells_most_from_little(find, sign, part, answer):
    lab = lab_for(case_with({1: 0.2 * part, 2: 0.2 * (1 - part)}, sign=sign))
    assert carries(lab, "c0", "c1", "c2", "m0", Goal(find=find)) is answer
    assert lab.launches <= 14


def test_identical_builds_are_answered_without_a_launch():
    case = case_with({2: 0.2})
    case.history.programs["c1"] = "c0"
    lab = lab_for(case)
    assert carries(lab, "c0", "c1", "c2", "m0", Goal()) is False
    assert confirm_change(lab, "c0", "c1", "m0", Goal()) is None
    assert lab.launches == 0


def test_a_comparison_that_is_asked_again_launches_nothing():
    lab = lab_for(case_with({1: 0.1}), 0.02)
    first = shifts_of(lab)
    launches = lab.launches
    assert (shifts_of(lab), lab.launches) == (first, launches)


def test_two_builds_of_one_program_can_be_compared_on_request():
    case = case_with({})
    case.history.programs["c1"] = "c0"
    shift = shifts_of(lab_for(case))["m0"]
    assert shift.low < 0 < shift.high
