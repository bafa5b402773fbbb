"""Counters and leeway, on made-up histories."""

import math
import statistics

import numpy as np
import pytest

from benchmarks.calibration import ROWS
from benchmarks.simulation import SimulatedLab
from perfbisect.search.check import check
from perfbisect.search.compare import look_for_gap
from perfbisect.search.outcome import Goal, HugeGap
from perfbisect.search.records import Rewrite
from perfbisect.search.search import search
from tests.support.simulated import case_with, lab_for, named, run, trials


def counted(tokens, leeway=8, times=None):
    """Return a history whose first metric counts these tokens, and whose second is a time."""
    case = case_with({}, commits=len(tokens) - 1, metrics=2)
    case.history.counters = {0: leeway}
    for commit, count, time in zip(case.history.line, tokens, times or [1] * len(tokens), strict=True):
        case.history.costs[commit] = np.log([count, time])
    return case


def test_the_culprit_is_told_after_about_fourteen_launches_on_a_busy_machine():
    [row] = (row for row in ROWS if row.name == "exact counter")
    first_told = []
    for seed in range(5):
        case, lab, goal = row.prepare(seed)
        told = []
        search(
            lab,
            case.history,
            case.history.line,
            goal,
            lambda _, lab=lab, told=told: told.append(lab.launches),
        )
        first_told.append(told[0])
    assert statistics.median(first_told) <= 15


@pytest.mark.parametrize(("after", "culprits"), [(10, []), (11, ["c2"])])
def test_a_step_has_to_exceed_the_leeway(after, culprits):
    assert named(run(lab_for(counted([2, 2, after, after])))) == culprits


def test_steps_within_the_leeway_may_add_up_but_name_nobody():
    assert run(lab_for(counted([2, 9, 16, 23, 30]))).verdict == "gradual"


def test_a_fall_to_within_the_leeway_undoes_a_step():
    case = counted([2, 2, 2, 66, 66, 66, 66, 9, 9, 66])
    case.history.rewritten["c3"] = [Rewrite("c7", "restores")]
    assert named(run(lab_for(case))) == ["c9"]


def test_a_noisy_metric_within_its_leeway_passes_a_check():
    class NoisyCounter(SimulatedLab):
        def read(self, variant, shortcut=None):
            return {"m0": math.log(self.rng.integers(2, 5) + 3 * (variant == "c1"))}

    lab = lab_for(counted([3, 6]), kind=NoisyCounter)
    outcome = check(lab, "c0", "c1", Goal(), harmless=0.04)
    assert outcome.verdict == "not_reproduced" and lab.launches <= 48


def test_a_counter_that_stops_repeating_loses_its_short_trial():
    class Wavering(SimulatedLab):
        def read(self, variant, shortcut=None):
            costs = dict(super().read(variant, shortcut))
            if trials(self):
                costs["m0"] += self.rng.normal(0, 0.02)
            return costs

    lab = lab_for(counted([20, 20, 66, 66]), kind=Wavering)
    outcome = run(lab)
    assert named(outcome) == ["c2"] and [trial.is_exact for trial in trials(lab)] == [True, False]
    assert not outcome.ends["m0"].is_exact


def test_a_time_that_repeats_is_not_taken_for_a_counter():
    lab = lab_for(case_with({3: 0.5}, commits=8), sigma=0)
    assert named(run(lab)) == ["c3"] and not any(trial.is_exact for trial in trials(lab))


def test_a_counter_excuses_only_a_time_that_moves_with_it():
    dip = counted([4000, 2, 2, 2, 8000], times=[200, 1, 1, 1, 400])
    outcome = run(lab_for(dip))
    assert not outcome.too_fast and set(named(outcome)) == {"c4"}
    with pytest.raises(HugeGap):
        run(lab_for(counted([2, 2, 3], times=[1, 1, 200])))


def test_two_rounds_show_a_gap_in_an_exact_counter():
    lab = lab_for(counted([2, 66]), sigma=0.1)
    assert "m0" in look_for_gap(lab, ("c0", "c1"), Goal(), most_rounds=10).gaps and lab.launches == 4
