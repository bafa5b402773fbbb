import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfbisect.errors import OutOfBudget
from perfbisect.search.reduce import reduce

EVEN = [3, 2] * 6


def files(sizes):
    numbers = itertools.count()
    return [list(itertools.islice(numbers, size)) for size in sizes]


class Change:
    """Slow when it has all of `slow`; builds when it has all or none of each set in `together`."""

    def __init__(self, slow, together=(), budget=None):
        self.slow, self.together, self.budget, self.calls = set(slow), together, budget, []

    def outcome(self, items):
        if any(0 < len(set(items) & set(group)) < len(group) for group in self.together):
            return None
        return self.slow <= set(items)

    def __call__(self, items):
        if len(self.calls) == self.budget:
            raise OutOfBudget("spent")
        assert items and list(items) == sorted(items) and list(items) not in self.calls
        self.calls.append(list(items))
        return self.outcome(items)


@pytest.mark.parametrize("sizes", [EVEN, [19] + [1] * 11, [1] * 11 + [19], [1] * 5 + [19] + [1] * 6])
def test_one_hunk_among_30_takes_at_most_12_builds(sizes):
    for hunk in range(30):
        change = Change([hunk])
        reduced = reduce(files(sizes), change)
        assert (reduced.items, reduced.complete) == ([hunk], True)
        assert len(change.calls) <= 12


def test_any_pair_that_acts_together_stays_together():
    for pair in itertools.combinations(range(30), 2):
        change = Change(pair)
        assert reduce(files(EVEN), change).items == list(pair)
        assert len(change.calls) <= 16


def test_a_hunk_keeps_what_it_needs_to_compile():
    for slow, needed in itertools.permutations(range(30), 2):
        change = Change([slow], together=[(slow, needed)])
        assert reduce(files(EVEN), change).items == sorted([slow, needed])
        assert len(change.calls) <= 20


def test_an_unrelated_pair_that_compiles_together_is_left_out():
    for slow, pair in itertools.product((0, 7, 16, 29), itertools.combinations(range(1, 29, 2), 2)):
        if slow not in pair:
            change = Change([slow], together=[pair])
            assert reduce(files(EVEN), change).items == [slow]
            assert len(change.calls) <= 20


def test_out_of_budget_gives_the_smallest_set_so_far():
    sizes = []
    for budget in range(5):
        reduced = reduce(files(EVEN), Change([11], budget=budget))
        assert 11 in reduced.items and not reduced.complete
        sizes.append(len(reduced.items))
    assert sizes[0] == 30 and sizes[-1] < 30 and sizes == sorted(sizes, reverse=True)


def test_one_hunk_or_none_needs_no_build():
    assert reduce([[], [0]], Change([0], budget=0)).complete
    assert reduce([], Change([], budget=0)).items == []


def test_either_of_two_causes_is_enough():
    assert reduce(files(EVEN), lambda items: 4 in items or 20 in items).items in ([4], [20])


@settings(deadline=None, derandomize=True, database=None)
@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=8))
def test_what_is_returned_builds_and_carries(data, sizes):
    some = st.sets(st.integers(0, sum(sizes) - 1), min_size=1, max_size=3)
    change = Change(data.draw(some), data.draw(st.lists(some, max_size=3)))
    assert change.outcome(reduce(files(sizes), change).items) is True
