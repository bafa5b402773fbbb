"""What a launch notes of its rows besides their values, and the names that rows keep between commits."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

# The journal keeps the notes among a launch's settings, under these prefixes.
_ZERO = "zero row "
_SUMMARY = "summary row "
_IDENTITY = "identity of row "


@dataclass(frozen=True)
class Identity:
    """A row's name depends on the rows beside it. This is what the output says of the row itself."""

    stem: str  # the metric, with the labels that the config gives
    marks: frozenset[str]
    telling: frozenset[str]  # the marks that tell it from its neighbours
    count: int = 1  # of the printed rows that it is the median of
    is_mixed: bool = False  # those rows clearly differ from each other, in every launch

    def fits(self, other: Self) -> bool:
        return self.telling <= other.marks and other.telling <= self.marks

    def has_other_rows_than(self, other: Self) -> bool:
        return self.count != other.count and (self.is_mixed or other.is_mixed)

    def stored(self) -> str:
        fields = [self.stem, *map(_joined, (self.marks, self.telling)), str(self.count), str(self.is_mixed)]
        return "\x1e".join(fields)

    @classmethod
    def from_stored(cls, text: str) -> Self:
        stem, marks, telling, count, is_mixed = text.rsplit("\x1e", 4)
        return cls(stem, _parted(marks), _parted(telling), int(count), is_mixed == "True")


@dataclass
class RowNotes:
    zeros: set[str] = field(default_factory=set)  # lower is better, and they read zero
    summaries: set[str] = field(default_factory=set)  # left out, as spreads or summaries of other rows
    identities: dict[str, Identity] = field(default_factory=dict)

    def as_settings(self) -> dict[str, str]:
        return {
            **{_ZERO + name: "" for name in sorted(self.zeros)},
            **{_SUMMARY + name: "" for name in sorted(self.summaries)},
            **{_IDENTITY + name: identity.stored() for name, identity in self.identities.items()},
        }


def names_of_zeros(settings: Mapping[str, str]) -> set[str]:
    return set(_under(_ZERO, settings))


def names_of_summaries(settings: Mapping[str, str]) -> set[str]:
    return set(_under(_SUMMARY, settings))


def without_notes(settings: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in settings.items() if not key.startswith((_ZERO, _SUMMARY, _IDENTITY))}


def with_renamed_zeros(settings: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    keys = {_ZERO + old: _ZERO + new for old, new in names.items()}
    return {keys.get(key, key): text for key, text in settings.items()}


class KnownRows:
    """A row keeps the name that it first had in this run, whatever rows are added beside it."""

    def __init__(self) -> None:
        self._known: dict[str, dict[str, Identity]] = defaultdict(dict)  # by stem and name

    def names(self, settings: Mapping[str, str]) -> dict[str, str]:
        """Return the known name of each of a launch's rows that has another one now."""
        by_stem: dict[str, dict[str, Identity]] = defaultdict(dict)
        for name, text in _under(_IDENTITY, settings).items():
            identity = Identity.from_stored(text)
            by_stem[identity.stem][name] = identity
        names: dict[str, str] = {}
        for stem, rows in by_stem.items():
            names |= _named(rows, self._known[stem])
        return {name: known for name, known in names.items() if known != name}


def _named(rows: Mapping[str, Identity], known: dict[str, Identity]) -> dict[str, str]:
    """Name the rows of one stem, and add them to `known`."""
    names = _counterparts(rows, known)
    for name, row in rows.items():
        if name not in names:
            # Its own name may belong to another row by now.
            is_free = name not in names.values() and name not in known
            names[name] = name if is_free else _with_label(name, f"row={' '.join(sorted(row.marks))}")
        first = known.setdefault(names[name], row)
        if row.has_other_rows_than(first):
            names[name] = _with_label(names[name], f"rows={row.count}")
        elif first.fits(row):
            telling = first.telling | row.telling
            known[names[name]] = replace(first, telling=telling, is_mixed=first.is_mixed or row.is_mixed)
    return names


def _counterparts(rows: Mapping[str, Identity], known: Mapping[str, Identity]) -> dict[str, str]:
    """Pair rows of the same name and marks first, then those that alone fit, and then those of one name."""
    names = {name: name for name, row in rows.items() if name in known and known[name].marks == row.marks}
    free = {name: row for name, row in known.items() if name not in names}
    for pairs in (lambda one, other: one.marks == other.marks, Identity.fits):
        left = {name: row for name, row in rows.items() if name not in names}
        for known_name, first in list(free.items()):
            fitting = [name for name, row in left.items() if pairs(first, row)]
            if len(fitting) == 1 and sum(pairs(each, left[fitting[0]]) for each in free.values()) == 1:
                names[fitting[0]] = known_name
                del left[fitting[0]], free[known_name]
    return names | {name: name for name in rows if name not in names and name in free}


def _with_label(name: str, label: str) -> str:
    return f"{name},{label}" if ":" in name else f"{name}:{label}"


def _under(prefix: str, settings: Mapping[str, str]) -> dict[str, str]:
    return {key.removeprefix(prefix): text for key, text in settings.items() if key.startswith(prefix)}


def _joined(marks: frozenset[str]) -> str:
    return "\x1f".join(sorted(marks))


def _parted(text: str) -> frozenset[str]:
    return frozenset(filter(None, text.split("\x1f")))
