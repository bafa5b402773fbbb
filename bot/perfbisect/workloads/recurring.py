"""What only a second launch can tell: which words name a row, and which rows are no repetitions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from perfbisect.workloads.repetitions import Thing, sort_rows
from perfbisect.workloads.rows import Row
from perfbisect.workloads.units import in_unit_of
from perfbisect.workloads.workload import Value

Rows = Mapping[str, Sequence[Row]]  # of one launch, by the config's metric
Key = tuple[str, str, int]  # a metric, the labels of some rows, and their number

_CLEAR_GAP = math.log(1.1)
_STEADIER = 3  # rows differ stably if they are this many times further apart than each is from itself
_LAUNCHES_TO_PART = 3


@dataclass
class _Build:
    """What the launches of one build have shown."""

    words: set[str] = field(default_factory=set)
    launches: list[Rows] = field(default_factory=list)  # its first ones
    was_repeated: bool = False  # its last launch had words that were never seen twice
    prints_ids: bool = False  # so had the next
    is_parted: bool = False  # it is known which of its rows are mixed


@dataclass
class Recurring:
    """What the launches of one workload have shown so far."""

    _words: set[str] = field(default_factory=set)  # that two launches of one build have printed
    _mixed: dict[Key, str] = field(default_factory=dict)  # to the hint that names each row, or to ""
    _builds: dict[object, _Build] = field(default_factory=dict)

    def learn(self, identity: object, rows: Rows) -> bool:
        """Return whether these rows can be named now. Otherwise that takes another launch."""
        build = self._builds.setdefault(identity, _Build())
        words = _words(rows)
        self._words |= build.words & words
        build.words |= words
        has_new_words = not _telling_words(rows) <= self._words
        build.prints_ids |= has_new_words and build.was_repeated
        build.was_repeated = has_new_words and not build.prints_ids
        if not build.is_parted:
            build.launches.append(rows)
            build.is_parted = not build.was_repeated and self._find_mixed(build.launches)
        if build.is_parted:
            build.launches.clear()
        return build.is_parted and not build.was_repeated

    def _find_mixed(self, launches: Sequence[Rows]) -> bool:
        """Return whether these launches are enough to tell."""
        seen = [dict(self._things(rows)) for rows in launches]
        unknown = seen[0].keys() - self._mixed.keys()
        suspects = [key for key in unknown if _differ_stably([things.get(key) for things in seen])]
        if suspects and len(launches) < _LAUNCHES_TO_PART:
            return False
        self._mixed |= {key: _naming_hint([things[key] for things in seen]) for key in suspects}
        return True

    def without_passing_words(self, rows: Sequence[Row]) -> list[Row]:
        """A word that tells rows apart in one launch only, such as a request's id, names nothing."""
        passing = _telling_words({"": rows}) - self._words
        return [replace(row, details=[word for word in row.details if word not in passing]) for row in rows]

    def parted(self, metric: str, thing: Thing) -> list[Thing]:
        """Return the thing alone, unless its rows are known to measure different things."""
        count = len(thing.rows)
        hint = self._mixed.get((metric, thing.name, count))
        if hint is None:
            return [thing]
        if hint and _names_each(hint, thing):
            return [thing.part(row, f"{hint}={row.hints[hint]}") for row in thing.rows]
        # A place means nothing among another number of rows, so that number is part of the name.
        places = [thing.part(row, f"place={place}/{count}") for place, row in enumerate(thing.rows, 1)]
        return [replace(thing, is_mixed=True), *places]

    def _things(self, rows: Rows) -> Iterator[tuple[Key, Thing]]:
        for metric, own in rows.items():
            for thing in sort_rows(self.without_passing_words(own)).things:
                yield (metric, thing.name, len(thing.rows)), thing


def _words(rows: Rows) -> set[str]:
    return {word for own in rows.values() for row in own for word in row.details}


def _telling_words(rows: Rows) -> set[str]:
    """Return the details that some rows have, and others with the same labels lack."""
    alike: dict[object, list[set[str]]] = {}
    for metric, own in rows.items():
        for row in own:
            alike.setdefault((metric, *row.labels.items()), []).append(set(row.details))
    return {word for each in alike.values() for word in set.union(*each) - set.intersection(*each)}


def _levels(thing: Thing) -> list[float]:
    """Return the log of each row's number. It is empty unless all of them can be compared."""
    if not all(0 < row.number < math.inf for row in thing.rows):
        return []
    values = [Value(float(row.number), "", "lower", printed_unit=row.unit) for row in thing.rows]
    try:
        return [math.log(in_unit_of(values[0], value).amount) for value in values]
    except ValueError:
        return []


def _are_counted(thing: Thing) -> bool:
    counters = {row.counter for row in thing.rows}
    return "" not in counters and len(counters) == len(thing.rows)


def _differ_stably(launches: Sequence[Thing | None]) -> bool:
    """Whether the lowest and the highest row of the first launch are as far apart in the others."""
    first = launches[0]
    if not first or len(first.rows) == 1 or _are_counted(first):
        return False
    levels = [_levels(thing) if thing else [] for thing in launches]
    if not all(levels):
        return False
    places: list[tuple[float, ...]] = list(zip(*levels, strict=True))
    # The first of several repetitions is often cold.
    if len(places) > 2 and not _names_each("under", first):
        del places[0]
    low, high = min(places), max(places)
    wobble = max(max(place) - min(place) for place in (low, high))
    return min(high) - max(low) > max(_CLEAR_GAP, _STEADIER * wobble)


def _naming_hint(launches: Sequence[Thing]) -> str:
    for hint in launches[0].rows[0].hints:
        names = {tuple(row.hints.get(hint) for row in thing.rows) for thing in launches}
        if len(names) == 1 and _names_each(hint, launches[0]):
            return hint
    return ""


def _names_each(hint: str, thing: Thing) -> bool:
    names = {row.hints.get(hint, "") for row in thing.rows}
    return "" not in names and len(names) == len(thing.rows)
