"""What a search says before it has an answer."""

import math

from perfbisect.search.outcome import Goal
from perfbisect.search.search import search
from tests.support.simulated import case_with, lab_for, run


def launches_at_small_gap(size, sigma, seed):
    lab = lab_for(case_with({7: size}, seed, commits=18), sigma, max_launches=40)
    told = []
    search(lab, lab.history, lab.history.line, Goal(), on_small_gap=lambda _: told.append(lab.launches))
    return told


def test_a_small_gap_is_told_once_within_a_few_rounds():
    for seed in range(5):
        [launches] = launches_at_small_gap(0.03, 0.03, seed)
        assert launches <= 10


def test_a_large_gap_in_much_noise_is_not_called_small():
    assert not any(launches_at_small_gap(math.log(1.5), 0.15, seed) for seed in range(5))


def test_the_larger_of_two_unconfirmed_steps_comes_first():
    outcome = run(lab_for(case_with({3: 0.3, 14: 0.6}, commits=16), max_launches=5))
    assert outcome.verdict == "inconclusive"
    assert ["c14" in step.commits for step in outcome.suspects] == [True, False]
    assert "c3" in outcome.suspects[1].commits


def test_an_answer_leaves_no_suspect():
    assert not run(lab_for(case_with({3: 0.3}, commits=8))).suspects
    assert not run(lab_for(case_with({}, commits=8))).suspects
