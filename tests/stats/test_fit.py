import math

import numpy as np
import pytest

from perfbisect.stats.fit import fit
from tests.support.simulated import case_with, measurer_for, run


def rounds(*given):
    return [{node: np.array(costs, float) for node, costs in each.items()} for each in given]


def test_a_metric_that_shorter_launches_left_out_is_chained_by_itself():
    early, late = {"a": [0, 0], "b": [1, 1]}, {"b": [6, math.nan], "c": [7, math.nan]}
    found = fit(rounds(*[early] * 3, *[late] * 9, {"a": [5, 5], "c": [7, 7]}), ["m", "n"]).levels
    assert [found["c"][metric] - found["a"][metric] for metric in "mn"] == pytest.approx([2, 2])


def test_nodes_that_share_no_round_take_up_the_machines_state():
    given = [{"a": [0], "b": [1]}] * 3 + [{"a": [5], "b": [6]}] * 3 + [{"c": [5], "d": [6]}] * 3
    found = fit(rounds(*given), ["m"])
    assert found.levels["c"] == pytest.approx(found.levels["a"])
    assert found.drift == pytest.approx({"m": 5})


def test_a_steady_machine_has_no_drift_and_the_intervals_cover():
    inside = []
    for seed in range(12):
        measurer = measurer_for(case_with({37: 0.2}, seed), sigma=0.03)
        found = run(measurer).fit()
        assert found.drift == {}
        errors = {
            node: costs["m0"] - measurer.history.costs[node][0]
            for node, costs in found.levels.items()
            if node in measurer.history.line
        }
        inside += [
            abs(x - np.mean([*errors.values()])) <= found.margins[node]["m0"] for node, x in errors.items()
        ]
    assert np.mean(inside) > 0.9
