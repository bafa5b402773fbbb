import math

import numpy as np
import pytest

from perfbisect.search.fit import Estimate, fit_all
from perfbisect.search.records import Records, Round
from tests.support.simulated import case_with, lab_for, run


def recorded(*rounds):
    """Each round gives each variant a list of costs, in which None marks a gap."""
    records = Records()
    for each in rounds:
        costs = {
            variant: {metric: cost for metric, cost in zip("mn", own, strict=False) if cost is not None}
            for variant, own in each.items()
        }
        records.add_round(Round(costs, "search"))
    return records


def fitted(*rounds):
    return fit_all(recorded(*rounds))


def test_a_stall_does_not_count():
    fit = fitted(*({"a": [0], "b": [gap]} for gap in (0.11, 0.09, 0.1, 0.12, 0.08, 0.1, 0.1, 0.9)))
    assert fit.change("a", "b").change == pytest.approx([0.1], abs=0.005)


@pytest.mark.parametrize("every", [5, 7])
def test_launches_that_are_often_slow_leave_the_usual_level(every):
    fit = fitted(*({"a": [0], "b": [0 if at % every else 1.6]} for at in range(1, 31)))
    assert fit.change("a", "b").change == pytest.approx([0], abs=0.002)


def test_equal_readings_give_a_change_of_exactly_zero():
    records = recorded(*[{"a": [4.6], "b": [4.6]}] * 3)
    shift = fit_all(records).shifts("a", "b", records)["m"]
    assert (shift.before, shift.change) == (4.6, 0)


def test_margins_follow_students_table():
    found = Estimate(np.zeros(4), np.ones(4), np.array([0.0, 3, 10, 60]))
    assert found.margin(1.96) == pytest.approx([math.inf, 3.182, 2.228, 2.000], rel=0.015)


def test_a_metric_that_shorter_launches_left_out_is_chained_by_itself():
    early = {"a": [0, 0], "b": [1, 1]}
    late = {"b": [6, None], "c": [7, None]}
    fit = fitted(*[early] * 3, *[late] * 9, {"a": [5, 5], "c": [7, 7]})
    assert fit.change("a", "c").change == pytest.approx([2, 2], abs=1e-4)


def test_a_drift_is_no_step_and_levels_read_as_in_the_rounds_of_the_ends():
    fit = fitted(*[{"a": [0], "b": [1]}] * 4, *[{"a": [5], "c": [5], "b": [6]}] * 9)
    levels = fit.levels_of(["a", "b", "c"])
    assert [levels[variant]["m"].cost for variant in "abc"] == pytest.approx([0, 1, 0], abs=1e-4)
    assert fit.drift == pytest.approx({"m": 5}, abs=1e-4)


def test_a_launch_alone_is_read_with_the_machines_spread_until_its_build_shares_a_round():
    rounds = [{"a": [state], "b": [state + 1]} for state in (-0.1, 0, 0.1)]
    alone = fitted(*rounds, {"c": [0.9]}).change("a", "c")
    assert alone.change == pytest.approx([0.9], abs=1e-4)
    assert alone.error == pytest.approx([0.1 * math.sqrt(2)], rel=0.01)
    shared = fitted(*rounds, {"c": [0.9]}, {"a": [0.3], "c": [0.3]}).change("a", "c")
    assert shared.change == pytest.approx([0], abs=1e-4)
    assert shared.error == pytest.approx([0], abs=1e-4)


def test_plain_rounds_hardly_count_once_turns_are_taken():
    records = Records()
    for gap in (0.5, -0.2):
        records.add_round(Round({"a": {"m": 0}, "b": {"m": gap}}, "search"))
    for gap in (0.11, 0.09, 0.1, 0.1):
        records.add_round(Round({"a": {"m": 0.3}, "b": {"m": 0.3 + gap}}, "search", in_turns=True))
    estimate = fit_all(records).change("a", "b")
    assert estimate.change == pytest.approx([0.1], abs=0.003)
    assert 0.002 < estimate.error[0] < 0.007
    assert estimate.freedom == [3]


def test_a_steady_machine_has_no_drift_and_the_intervals_cover():
    inside = []
    for seed in range(12):
        lab = lab_for(case_with({37: 0.2}, seed), sigma=0.03)
        outcome = run(lab)
        assert outcome.drift == {}
        for commit, levels in outcome.levels.items():
            inside.append(abs(levels["m0"].cost - lab.history.costs[commit][0]) <= levels["m0"].margin)
    assert np.mean(inside) > 0.9
