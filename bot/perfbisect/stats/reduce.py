"""Reduces a change to a smallest part that still carries its effect, in few trials: each is a build."""

import bisect
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from perfbisect.errors import OutOfBudget

T = TypeVar("T", bound=Hashable)
Part = frozenset[int]  # positions of items
GLUE_TRIALS = 15  # enough to try every combination of four parts that were kept only to make it build


@dataclass(frozen=True)
class Reduced(Generic[T]):
    items: list[T]
    complete: bool  # False: the budget ran out, and these are the fewest so far


def reduce(
    groups: Sequence[Sequence[T]],
    carries: Callable[[Sequence[T]], bool | None],
    needs: Mapping[T, Collection[T]] = {},
    suspects: int = 0,
) -> Reduced[T]:
    """All the items together are known to carry the effect. `carries` gives None for "does not build".

    An item is never tried without those that it `needs`. The first `suspects` groups are likelier than
    the rest, and each is likelier than the next.
    """
    items = [item for group in groups for item in group]
    places = {item: position for position, item in enumerate(items)}
    positions = itertools.count()
    files = [frozenset(itertools.islice(positions, len(group))) for group in groups if group]
    smallest = frozenset(range(len(items)))
    known: dict[Part, bool | None] = {frozenset(): False, smallest: True}

    def trial(parts: Iterable[Part]) -> bool | None:
        nonlocal smallest
        chosen = frozenset(places[x] for x in with_needs((items[at] for part in parts for at in part), needs))
        if chosen not in known:
            if any(outcome is False and chosen < other for other, outcome in known.items()):
                return False  # less of a harmless set is harmless
            known[chosen] = carries([items[position] for position in sorted(chosen)])
            if known[chosen]:
                smallest = min(chosen, smallest, key=len)
        return known[chosen]

    complete = True
    try:
        if not any(trial(files[:count]) for count in range(1, suspects + 1)):
            _narrow(files, trial)
        _narrow([frozenset([position]) for position in sorted(smallest)], trial)
    except OutOfBudget:
        complete = False
    return Reduced([items[position] for position in sorted(smallest)], complete)


def with_needs(items: Iterable[T], needs: Mapping[T, Collection[T]]) -> set[T]:
    found = new = set(items)
    while new := {needed for item in new for needed in needs.get(item, ())} - found:
        found = found | new
    return found


def _narrow(parts: list[Part], trial: Callable[[Iterable[Part]], bool | None]) -> None:
    """The last part of the shortest carrying prefix is needed: keep it, and search what is before it."""
    active: list[Part] = []  # without one of these it builds, but has no effect
    glue: list[Part] = []  # without one of these it does not build
    while parts and not trial(active + glue):
        # The whole of `parts` is known to carry, so the search may end past its last trial.
        last = bisect.bisect_left(
            range(1, len(parts)), True, key=lambda length: bool(trial(active + glue + parts[:length]))
        )
        parts, needed = parts[:last], parts[last]
        if trial(active + glue + parts) is None:
            glue.append(needed)
        else:
            active.append(needed)
            if glue and trial(active):
                return
    # Glue may only be holding other glue together, as two halves of an unrelated rename do.
    fewer = (subset for size in range(len(glue)) for subset in itertools.combinations(glue, size))
    for subset in itertools.islice(fewer, GLUE_TRIALS):
        if trial([*active, *subset]):
            return
