"""What a launch notes of its rows besides their values, and the names that rows keep between commits."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

_BETWEEN_FIELDS = "\x1e"
_BETWEEN_MARKS = "\x1f"


@dataclass(frozen=True)
class RowIdentity:
    """What the output says of a row itself. Unlike its name, this does not depend on the rows beside it."""

    stem: str  # This is the metric's name, with the labels that the config gives.
    marks: frozenset[str]  # These are all the details and hints that were printed with it.
    distinguishing: frozenset[str]  # These marks tell it from its neighbours.
    count: int = 1  # It is the median of this many printed rows.
    is_mixed: bool = False  # Those rows clearly differ from each other, in every launch.

    def has_same_marks(self, other: Self) -> bool:
        return self.marks == other.marks

    def fits(self, other: Self) -> bool:
        """Return whether each of the two has all the marks that distinguish the other."""
        return self.distinguishing <= other.marks and other.distinguishing <= self.marks

    def has_other_rows_than(self, other: Self) -> bool:
        """Return whether the two are medians of different mixtures, which cannot be compared."""
        return self.count != other.count and (self.is_mixed or other.is_mixed)

    def stored(self) -> str:
        """Return the text that the journal keeps."""
        marks = _BETWEEN_MARKS.join(sorted(self.marks))
        distinguishing = _BETWEEN_MARKS.join(sorted(self.distinguishing))
        return _BETWEEN_FIELDS.join([self.stem, marks, distinguishing, str(self.count), str(self.is_mixed)])

    @classmethod
    def from_stored(cls, text: str) -> Self:
        """Return the identity that `stored` gave this text for."""
        stem, marks, distinguishing, count, is_mixed = text.rsplit(_BETWEEN_FIELDS, 4)
        return cls(stem, _split_marks(marks), _split_marks(distinguishing), int(count), is_mixed == "True")


def _split_marks(text: str) -> frozenset[str]:
    return frozenset(mark for mark in text.split(_BETWEEN_MARKS) if mark)


@dataclass
class RowNotes:
    """What one launch of a custom workload says of its rows, each by its name."""

    zeros: set[str] = field(default_factory=set)  # Lower is better for these, and they read zero.
    summaries: set[str] = field(default_factory=set)  # These are left out, as they sum up other rows.
    identities: dict[str, RowIdentity] = field(default_factory=dict)

    def stored(self) -> dict[str, object]:
        """Return the notes as JSON for the journal, without the kinds that there are none of."""
        fields = {
            "zeros": sorted(self.zeros),
            "summaries": sorted(self.summaries),
            "identities": {name: identity.stored() for name, identity in self.identities.items()},
        }
        return {kind: notes for kind, notes in fields.items() if notes}

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> Self:
        """Return the notes that `stored` gave these fields for."""
        identities = {
            name: RowIdentity.from_stored(text) for name, text in fields.get("identities", {}).items()
        }
        return cls(set(fields.get("zeros", ())), set(fields.get("summaries", ())), identities)


class KnownRows:
    """Lets a row keep the name that it first had in this run, whatever rows are added beside it."""

    def __init__(self) -> None:
        self._by_stem: dict[str, dict[str, RowIdentity]] = defaultdict(dict)

    def names(self, notes: RowNotes) -> dict[str, str]:
        """Return the known name of each of a launch's rows that has another one now."""
        by_stem: dict[str, dict[str, RowIdentity]] = defaultdict(dict)
        for name, identity in notes.identities.items():
            by_stem[identity.stem][name] = identity
        names: dict[str, str] = {}
        for stem, rows in by_stem.items():
            names |= _name_rows(rows, self._by_stem[stem])
        return {name: known for name, known in names.items() if known != name}


def _name_rows(rows: Mapping[str, RowIdentity], known: dict[str, RowIdentity]) -> dict[str, str]:
    """Return the lasting name of each row of one stem, and add the new rows to `known`."""
    names = _counterparts(rows, known)
    for name, row in rows.items():
        if name not in names:
            # Its own name may belong to another row by now.
            if name in known or name in names.values():
                names[name] = _with_label(name, f"row={' '.join(sorted(row.marks))}")
            else:
                names[name] = name
        first = known.setdefault(names[name], row)
        if row.has_other_rows_than(first):
            names[name] = _with_label(names[name], f"rows={row.count}")
        elif first.fits(row):
            known[names[name]] = replace(
                first,
                distinguishing=first.distinguishing | row.distinguishing,
                is_mixed=first.is_mixed or row.is_mixed,
            )
    return names


def _counterparts(rows: Mapping[str, RowIdentity], known: Mapping[str, RowIdentity]) -> dict[str, str]:
    """Map rows to the known rows that they are, going from the surest evidence to the weakest."""
    names = {name: name for name, row in rows.items() if name in known and known[name].has_same_marks(row)}
    new_rows = {name: row for name, row in rows.items() if name not in names}
    free_rows = {name: row for name, row in known.items() if name not in names}
    names |= _take_unique_pairs(new_rows, free_rows, RowIdentity.has_same_marks)
    names |= _take_unique_pairs(new_rows, free_rows, RowIdentity.fits)
    names |= {name: name for name in new_rows if name in free_rows}
    return names


def _take_unique_pairs(
    new_rows: dict[str, RowIdentity],
    free_rows: dict[str, RowIdentity],
    matches: Callable[[RowIdentity, RowIdentity], bool],
) -> dict[str, str]:
    """Pair the rows that match each other and nothing else, and remove them from both sides."""
    pairs = {}
    for known_name, known_row in list(free_rows.items()):
        candidates = [name for name, row in new_rows.items() if matches(known_row, row)]
        if len(candidates) != 1:
            continue
        [name] = candidates
        rivals = [row for row in free_rows.values() if matches(row, new_rows[name])]
        if len(rivals) == 1:
            pairs[name] = known_name
            del new_rows[name]
            del free_rows[known_name]
    return pairs


def _with_label(name: str, label: str) -> str:
    separator = "," if ":" in name else ":"
    return name + separator + label
