"""Single launches along a line of commits, to learn which of them can be compared. It judges no speed."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from perfbisect.errors import BadInput
from perfbisect.search.counts import beyond_counts
from perfbisect.search.outcome import Goal
from perfbisect.search.records import Costs, Lab, Variant
from perfbisect.search.safeguards import HUGE_GAP

_LAUNCHES_TO_MISS = 3  # A row that one launch lacks may be there in the next.


class Survey:
    """Builds and launches a commit only when a question needs it, and uses stored launches first."""

    def __init__(self, lab: Lab, goal: Goal) -> None:
        self._lab = lab
        self._goal = goal
        self._launches: dict[Variant, list[Costs]] = {}
        self.refusals: dict[Variant, BadInput] = {}  # These commits ran without the metric asked for.

    def working_part(self, line: Sequence[Variant]) -> Sequence[Variant]:
        """Return the line without the broken commits at either end. It is empty if none was seen to run."""
        broken_at_end = _first_position(line[::-1], self._works)
        if broken_at_end is None:
            return []
        line = line[: len(line) - broken_at_end]
        return line[_first_position(line, self._works) :]

    def pieces(self, line: Sequence[Variant]) -> list[Sequence[Variant]]:
        """Cut a line with working ends before and after each commit that changes what can be compared.

        Each piece begins where the last ended. A row is then judged over all the commits that have it.
        """
        pieces = []
        while len(line) > 1 and self._are_incomparable(line[0], line[-1]):
            first_other = bisect_left(line, True, 1, key=lambda each: self._are_incomparable(line[0], each))
            broken_count = _first_position(line[first_other:], self._works) or 0
            end = first_other + broken_count
            pieces.append(line[:first_other])
            pieces.append(line[first_other - 1 : end + 1])
            line = line[end:]
        pieces.append(line)
        return [piece for piece in pieces if len(piece) > 1]

    def lost_rows(self, before: Variant, after: Variant) -> list[str]:
        """Return the metrics that `before` gives and `after` never does."""
        if self.costs(before).keys() <= self.costs(after).keys():
            return []
        given = self.costs(after, _LAUNCHES_TO_MISS)
        return [metric for metric in self.costs(before) if metric not in given]

    def costs(self, commit: Variant, launches: int = 1) -> Costs:
        """Return a reading of each metric sought, from at least so many launches. A broken one has none."""
        if commit not in self._launches:
            self._lab.build([commit])
            is_built = self._lab.records().programs[commit] is not None
            self._launches[commit] = [self._nth_launch(commit, 0) if is_built else {}]
        known = self._launches[commit]
        while known[0] and len(known) < launches:
            known.append(self._nth_launch(commit, len(known)))
        readings: dict[str, float] = {}
        for costs in known:
            readings.update(costs)
        return readings

    def _nth_launch(self, commit: Variant, number: int) -> Costs:
        records = self._lab.records()
        if len(records.launches_of(commit)) <= number:
            try:
                self._lab.launch([commit], "compare")
            except BadInput as refusal:
                self.refusals[commit] = refusal
                return {}
        launches = records.launches_of(commit)
        if len(launches) <= number:
            return {}
        return {metric: cost for metric, cost in launches[number].items() if self._goal.seeks(metric)}

    def _works(self, commit: Variant) -> bool:
        return bool(self.costs(commit))

    def _are_incomparable(self, before: Variant, after: Variant) -> bool:
        if self.lost_rows(before, after) or self.lost_rows(after, before):
            return True
        if self._goal.allow_huge_gap:
            return False
        records = self._lab.records()
        # A counter that is not sought may still explain a time that is.
        first = {**self._first_launch(before), **self.costs(before)}
        second = {**self._first_launch(after), **self.costs(after)}
        rows = sorted(first.keys() & second.keys())
        changes = np.array([second[row] - first[row] for row in rows])
        is_count = np.array([row in records.counters for row in rows], bool)
        is_huge = np.abs(beyond_counts(changes, is_count)) > HUGE_GAP
        return any(map(self._goal.seeks, compress(rows, is_huge)))

    def _first_launch(self, commit: Variant) -> Costs:
        return next(iter(self._lab.records().launches_of(commit)), {})


def _first_position(line: Sequence[Variant], holds: Callable[[Variant], bool]) -> int | None:
    """Return the position where `holds` begins to be true. It looks nearby first, since a look is a build."""
    last_false = -1
    position = 0
    while not holds(line[position]):
        if position == len(line) - 1:
            return None
        last_false = position
        position = min(max(2 * position, 1), len(line) - 1)
    return bisect_left(line, True, last_false + 1, position, key=holds)
