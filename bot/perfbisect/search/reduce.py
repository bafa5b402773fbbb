"""Reduces a change to a smallest part that still carries its effect, in few trials, since each is a build."""

import bisect
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from perfbisect.errors import OutOfBudget

T = TypeVar("T", bound=Hashable)
Part = frozenset[int]  # The positions of some items.
GLUE_TRIALS = 15  # This tries every combination of four parts that were kept only to make it build.


@dataclass(frozen=True)
class Reduced(Generic[T]):
    items: list[T]
    complete: bool  # If it is false, the budget ran out, and these are the fewest items so far.


def reduce(
    groups: Sequence[Sequence[T]],
    carries: Callable[[Sequence[T]], bool | None],
    needs: Mapping[T, Collection[T]] = {},
    suspects: int = 0,
) -> Reduced[T]:
    """Return a smallest set of the groups' items that carries the effect, which all of them together do.

    `carries` returns None for a set that does not build. An item is never tried without those that it
    `needs`. The first `suspects` groups are likelier than the rest, and each is likelier than the next.
    """
    items: list[T] = []
    whole_groups: list[Part] = []
    for group in groups:
        if group:
            whole_groups.append(frozenset(range(len(items), len(items) + len(group))))
            items += group

    trials = _Trials(items, carries, needs)
    complete = True
    try:
        if not any(trials.carry(whole_groups[:count]) for count in range(1, suspects + 1)):
            _narrow(whole_groups, trials.carry)
        single_items = [frozenset([position]) for position in sorted(trials.smallest)]
        _narrow(single_items, trials.carry)
    except OutOfBudget:
        complete = False
    return Reduced(trials.items_at(trials.smallest), complete)


def with_needs(items: Iterable[T], needs: Mapping[T, Collection[T]]) -> set[T]:
    """Return the items with all that they need, directly or not."""
    found = set(items)
    unvisited = list(found)
    while unvisited:
        for needed in needs.get(unvisited.pop(), ()):
            if needed not in found:
                found.add(needed)
                unvisited.append(needed)
    return found


class _Trials(Generic[T]):
    """Tries no set twice, and keeps the smallest one that carried the effect."""

    def __init__(
        self,
        items: Sequence[T],
        carries: Callable[[Sequence[T]], bool | None],
        needs: Mapping[T, Collection[T]],
    ) -> None:
        self._items = items
        self._carries = carries
        self._needs = needs
        self._positions = {item: position for position, item in enumerate(items)}
        self.smallest: Part = frozenset(range(len(items)))
        self._answers: dict[Part, bool | None] = {frozenset(): False, self.smallest: True}

    def items_at(self, positions: Iterable[int]) -> list[T]:
        return [self._items[position] for position in sorted(positions)]

    def carry(self, parts: Iterable[Part]) -> bool | None:
        """Return whether these parts carry the effect, with what they need, or None if they do not build."""
        asked = self.items_at(itertools.chain.from_iterable(parts))
        chosen = frozenset(self._positions[item] for item in with_needs(asked, self._needs))
        if chosen in self._answers:
            return self._answers[chosen]
        if any(answer is False and chosen < other for other, answer in self._answers.items()):
            return False  # Less of a harmless set is harmless.
        answer = self._carries(self.items_at(chosen))
        self._answers[chosen] = answer
        if answer and len(chosen) <= len(self.smallest):
            self.smallest = chosen
        return answer


def _narrow(parts: list[Part], carry: Callable[[Iterable[Part]], bool | None]) -> None:
    """Try ever fewer of the parts, which together carry the effect.

    The last part of the shortest prefix that carries it is needed. It is kept, and the search goes on
    among the parts before it.
    """
    active: list[Part] = []  # Without one of these it builds, but has no effect.
    glue: list[Part] = []  # Without one of these it does not build.

    def prefix_carries(length: int) -> bool:
        return bool(carry(active + glue + parts[:length]))

    while parts and not carry(active + glue):
        # The whole of `parts` is known to carry it, so the search may end past its last trial.
        last = bisect.bisect_left(range(1, len(parts)), True, key=prefix_carries)
        needed = parts[last]
        parts = parts[:last]
        if carry(active + glue + parts) is None:
            glue.append(needed)
        else:
            active.append(needed)
            if glue and carry(active):
                return

    # Glue may only be holding other glue together, as the two halves of an unrelated rename do.
    less_glue = itertools.chain.from_iterable(itertools.combinations(glue, size) for size in range(len(glue)))
    for subset in itertools.islice(less_glue, GLUE_TRIALS):
        if carry([*active, *subset]):
            return
