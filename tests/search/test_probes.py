import math

import pytest

from perfbisect.search.probes import Times, choose_cuts, weigh
from perfbisect.search.records import BuildCost


def turns_to_find(culprit, weights, at_once):
    """Return how many times probes are built until one candidate is left."""
    low, high, turns = 0, len(weights), 0
    while high - low > 1:
        edges = [low, *(low + cut for cut in choose_cuts(weights[low:high], at_once)), high]
        low = max(edge for edge in edges if edge <= culprit)
        high = min(edge for edge in edges if edge > culprit)
        turns += 1
    return turns


@pytest.mark.parametrize(("at_once", "turns"), [(1, 6), (3, 3)])
def test_without_a_guess_the_span_is_divided_evenly(at_once, turns):
    assert {turns_to_find(culprit, weigh([0] * 64), at_once) for culprit in range(64)} == {turns}


@pytest.mark.parametrize("guess", [0, 17, 63])
def test_a_right_guess_takes_two_probes_and_a_wrong_one_two_more(guess):
    weights = weigh([place == guess for place in range(64)])
    assert turns_to_find(guess, weights, 1) <= 2
    assert turns_to_find(guess, weights, 3) == 1
    assert max(turns_to_find(culprit, weights, 1) for culprit in range(64)) <= math.log2(64) + 2


def test_probes_are_built_together_only_where_that_saves_time():
    assert Times(BuildCost(20, side_by_side=4), launch_seconds=1).probes_at_once == 3
    assert Times(BuildCost(20, side_by_side=1), launch_seconds=1).probes_at_once == 1
    assert Times(BuildCost(20, side_by_side=4), launch_seconds=120).probes_at_once == 1


def test_the_ends_are_profiled_only_where_that_saves_time():
    assert Times(BuildCost(30), launch_seconds=2).guess_pays(40)
    assert not Times(BuildCost(30), launch_seconds=2).guess_pays(4)
    assert not Times(BuildCost(30), launch_seconds=120).guess_pays(20)
    assert not Times(BuildCost(0), launch_seconds=0.01).guess_pays(1000)
