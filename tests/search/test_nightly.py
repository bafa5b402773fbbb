"""One pass of a watch, on a simulated machine."""

import math

import numpy as np
import pytest

from benchmarks import noise
from benchmarks.simulation import SimulatedHistory, SimulatedLab
from perfbisect.errors import OutOfBudget
from perfbisect.search.fixes import Slowdown, fixed_by
from perfbisect.search.nightly import LineLab, judge
from perfbisect.search.outcome import Goal
from perfbisect.search.survey import Survey


class StoredLabs:
    """Keeps the records of each topic, as the journal does."""

    def __init__(self, times, max_launches=5000):
        self.line = [f"c{number}" for number in range(len(times))]
        costs = {commit: np.log([time]) for commit, time in zip(self.line, times, strict=True)}
        self.history = SimulatedHistory(self.line, costs)
        rng = np.random.default_rng(1)
        self.machine = SimulatedLab(self.history, noise.drifting(rng, np.array([0.005])), rng, max_launches)
        self.labs = {}

    def for_topic(self, topic, ends=()):
        return self.labs.setdefault(topic, self.machine.anew())

    def for_line(self, line, goal):
        return LineLab(self.for_topic((line[0], line[-1], goal)), self.history)

    def judge_from(self, start):
        return judge(self, self.line[: start + 1], self.line[start:], Goal())


def steps(judgement):
    return [(each.goal.find, step.commits) for each in judgement.confirmed for step in each.outcome.steps]


def test_a_quiet_night_builds_only_the_ends_and_keeps_the_anchor():
    labs = StoredLabs([100] * 10)
    judgement = labs.judge_from(4)
    assert (judgement.confirmed, judgement.open_parts, judgement.anchor) == ([], [], "c0")
    assert sorted(labs.machine.built) == ["c0", "c4", "c9"]


def test_a_slowdown_behind_a_speed_up_is_named_and_a_repeated_pass_launches_nothing():
    labs = StoredLabs([100, 100, 50, 50, 50, 60, 60])
    judgement = labs.judge_from(0)
    assert (steps(judgement), judgement.anchor) == ([("faster", ("c2",)), ("slower", ("c5",))], "c6")
    launches = labs.machine.launches
    assert steps(labs.judge_from(0)) == steps(judgement)
    assert labs.machine.launches == launches


def test_a_slide_since_the_anchor_blames_no_commit():
    labs = StoredLabs([100 * 1.004**number for number in range(25)])
    judgement = labs.judge_from(23)
    assert [each.outcome.verdict for each in judgement.confirmed] == ["gradual"]
    assert judgement.anchor == "c24"


@pytest.mark.parametrize("max_launches", [2, 10, 20])
def test_a_pass_that_is_cut_short_judges_nothing(max_launches):
    with pytest.raises(OutOfBudget):
        StoredLabs([100] * 20 + [130] * 20, max_launches).judge_from(0)


def test_a_survey_drops_broken_ends_and_uses_its_stored_launches():
    labs = StoredLabs([100] * 8)
    labs.history.crashing.add("c0")
    labs.history.unbuildable.update(["c6", "c7"])
    lab = labs.for_topic("ends")
    assert Survey(lab, Goal()).working_part(labs.line) == labs.line[1:6]
    launches = lab.launches
    assert Survey(lab, Goal()).working_part(labs.line) == labs.line[1:6]
    assert lab.launches == launches


@pytest.mark.parametrize("is_same_code", [True, False])
def test_speed_that_is_back_is_a_fix_unless_a_revert_still_helps(is_same_code):
    labs = StoredLabs([100, 130, 100])
    if is_same_code:
        labs.history.fixed_at["c1"] = "c2"
    sizes = {"m0": math.log(1.3)}
    slowdown = Slowdown("c0", "c1", sizes)
    fixed = fixed_by(labs.for_topic("fix"), labs.history, "c2", sizes, [slowdown], 0.02)
    assert (slowdown in fixed) == is_same_code
