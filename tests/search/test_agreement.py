"""Noise alone seldom makes fresh launches differ from stored ones, and a changed gap seldom agrees."""

import numpy as np
import pytest

from perfbisect.search.compare import MOST_ROUNDS_TO_AGREE, agreement
from perfbisect.search.records import Round


def rounds_with(gaps):
    names = [f"m{column}" for column in range(gaps.shape[1])]
    flat = dict.fromkeys(names, 0.0)
    return [Round({"a": flat, "b": dict(zip(names, row, strict=True))}, "search") for row in gaps]


def differs(random, stored_rounds, noise, moved, metrics):
    stored = random.normal(0, noise, (stored_rounds, metrics))
    fresh = random.normal(0, noise, (MOST_ROUNDS_TO_AGREE, metrics))
    fresh[:, 0] += moved
    in_doubt = {f"m{column}" for column in range(metrics)}
    for rounds in range(1, MOST_ROUNDS_TO_AGREE + 1):
        found = agreement(rounds_with(stored), rounds_with(fresh[:rounds]), ("a", "b"), 0.02)
        if in_doubt & set(found.differing):
            return True
        in_doubt &= set(found.in_doubt)
        if not in_doubt:
            break
    return False


@pytest.mark.parametrize(("stored_rounds", "metrics"), [(1, 1), (3, 2), (6, 2), (30, 2), (6, 100)])
@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_noise_throws_little_away_and_hides_no_clear_change(stored_rounds, noise, metrics):
    random = np.random.default_rng(1)
    assert sum(differs(random, stored_rounds, noise, 0, metrics) for _ in range(100)) <= 6
    assert sum(differs(random, stored_rounds, noise, 10 * noise, metrics) for _ in range(100)) >= 97
