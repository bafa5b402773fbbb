"""The belief against the sum over every set of spans, which only a short line can afford."""

import itertools

import numpy as np
import pytest

from perfbisect.search.belief import USUAL_STEP, believe

ODDS = 0.1


def exact_chances(levels, covariance):
    changes = np.diff(levels)
    noise = np.diff(np.diff(covariance, axis=0), axis=1)
    usual_step = max(abs(changes.sum()), USUAL_STEP)
    sets = np.array(list(itertools.product([0, 1], repeat=len(changes))))
    weights = []
    for has_step in sets:
        spread = noise + np.diag(has_step * usual_step**2)
        density = np.exp(-changes @ np.linalg.solve(spread, changes) / 2) / np.sqrt(np.linalg.det(spread))
        weights.append(density * ODDS ** has_step.sum())
    return np.average(sets, axis=0, weights=weights)


@pytest.mark.parametrize(
    "truth",
    [[0, 0, 0, 0, 0, 0], [0, 0, 0, 0.1, 0.1, 0.1], [0, 0, 0.05, 0.1, 0.1, 0.1], [0, 0.3, 0.3, 0.4, 0.1, 0.1]],
)
def test_the_chances_are_near_the_exact_ones(truth):
    rng = np.random.default_rng(0)
    for _ in range(10):
        errors = rng.uniform(0.005, 0.02, len(truth))
        levels = rng.normal(truth, errors)
        covariance = np.diag(errors**2)
        belief = believe(levels[None], covariance[None], np.full((1, len(truth) - 1), ODDS))
        assert belief.chance[0] == pytest.approx(exact_chances(levels, covariance), abs=0.06)
