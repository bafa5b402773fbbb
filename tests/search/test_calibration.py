"""A slice of the calibration. The bounds allow for how few seeds it has."""

import statistics
from functools import cache

import pytest

from benchmarks.calibration import ROWS, score_plain, score_search, score_symptom_search
from benchmarks.symptoms import SHAPES

SEEDS = range(5)
BY_NAME = {row.name: row for row in ROWS}


@cache
def scores(name):
    return [score_search(BY_NAME[name], seed) for seed in SEEDS]


@pytest.mark.parametrize("name", BY_NAME)
def test_every_shape_is_answered_and_nobody_innocent_named(name):
    assert not any(score.innocent for score in scores(name))
    assert sum(score.right for score in scores(name)) >= len(SEEDS) - 1


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("25% step, 1% noise, 128 commits", 60),
        ("20% step, 1% noise", 120),
        ("5% step, 2% noise", 400),
        ("no change, 3% noise", 120),
    ],
)
def test_the_cost_is_within_its_goal(name, launches):
    assert statistics.median(score.launches for score in scores(name)) <= launches
    assert statistics.median(score.builds for score in scores(name)) <= 10


def test_intervals_cover_the_truth():
    every = [score for name in BY_NAME for score in scores(name)]
    assert statistics.mean(covered for score in every for covered in score.ends_covered) >= 0.93
    assert statistics.mean(covered for score in every for covered in score.steps_covered) >= 0.93


def test_plain_bisection_is_right_on_a_clear_step_and_blames_the_innocent_on_a_faint_one():
    assert all(score_plain(BY_NAME["tenfold step"], seed).right for seed in SEEDS)
    assert any(score_plain(BY_NAME["5% step, 5% noise"], seed).innocent for seed in SEEDS)


@pytest.mark.parametrize("name", SHAPES)
def test_every_symptom_is_answered_and_nobody_innocent_named(name):
    found = [score_symptom_search(name, seed) for seed in range(100)]
    assert sum(score.innocent for score in found) <= 1
    assert sum(score.right for score in found) >= 95


def test_a_certain_failure_takes_about_a_launch_a_probe_and_four_pairs():
    found = [score_symptom_search("certain failure", seed) for seed in range(20)]
    assert statistics.median(score.launches - score.builds for score in found) <= 10
