"""Noise alone seldom makes fresh launches differ from stored ones, and a changed gap seldom agrees."""

import numpy as np
import pytest

from perfbisect.stats.agreement import MOST_ROUNDS, agreement


def differs(random, stored_rounds, noise, moved, metrics):
    stored = random.normal(0, noise, (stored_rounds, metrics))
    fresh = random.normal(0, noise, (MOST_ROUNDS, metrics))
    fresh[:, 0] += moved
    in_doubt = np.ones(metrics, bool)
    for rounds in range(1, MOST_ROUNDS + 1):
        found = agreement(stored, fresh[:rounds], 0.02)
        in_doubt &= ~found.agrees
        if (in_doubt & found.differs).any():
            return True
    return False


@pytest.mark.parametrize(("stored_rounds", "metrics"), [(1, 1), (3, 2), (6, 2), (30, 2), (6, 100)])
@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_noise_throws_little_away_and_hides_no_clear_change(stored_rounds, noise, metrics):
    random = np.random.default_rng(1)
    assert sum(differs(random, stored_rounds, noise, 0, metrics) for _ in range(100)) <= 6
    assert sum(differs(random, stored_rounds, noise, 10 * noise, metrics) for _ in range(100)) >= 97
