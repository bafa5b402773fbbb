"""Decide which of a launch's rows are metrics, and which of them repeat one another."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from perfbisect.workloads.row_words import CENTRES, SPREADS, are_sizes, split_statistic
from perfbisect.workloads.rows import Row

# Benchmarks are also named "parse_error" or "norm_rms". Only the rows beside them tell which is meant.
_NEVER_A_NAME = ("stddev", "stdev", "stderr", "bigo")
_SELDOM_A_NAME = ("cv", "rsd", "iqr", "sd", "σ")


@dataclass(frozen=True)
class Thing:
    """What one metric measures, with its repetitions."""

    labels: str  # that the config gives
    rows: Sequence[Row]
    difference: str = ""  # from the other things with these labels
    telling: frozenset[str] = frozenset()  # the details that make that difference
    is_mixed: bool = False  # its rows measure different things

    @property
    def name(self) -> str:
        return _joined(self.labels, self.difference)

    @property
    def marks(self) -> frozenset[str]:
        """All that the output says of each of its rows."""
        hints = ({f"{key}={hint}" for key, hint in row.hints.items()} for row in self.rows)
        said = (own.union(row.details) for own, row in zip(hints, self.rows, strict=True))
        return self.telling.union(set.intersection(*said))

    def part(self, row: Row, detail: str) -> "Thing":
        return Thing(self.labels, [row], _joined(self.difference, detail), self.telling | {detail})


@dataclass
class SortedRows:
    things: list[Thing] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)  # the names of the rows that are left out


def sort_rows(rows: Sequence[Row]) -> SortedRows:
    spreads = _spread_labels(rows)
    # A config that selects nothing but spreads means them.
    keeps_spreads = all(_row_is_spread(row, spreads) for row in rows)
    found = SortedRows()
    labelled = defaultdict(list)
    for row in rows:
        labels = ",".join(f"{key}={label}" for key, label in row.labels.items())
        if keeps_spreads or not _row_is_spread(row, spreads):
            labelled[labels].append(row)
        else:
            found.summaries.append(_joined(labels, row.statistic and f"statistic={row.statistic}"))
    for labels, alike in labelled.items():
        _tell_apart(labels, alike, found)
    return found


def _joined(*parts: str | None) -> str:
    return ",".join(filter(None, parts))


def _spread_labels(rows: Sequence[Row]) -> set[tuple[str, str]]:
    labels = {label: split_statistic(label[1]) for row in rows for label in row.labels.items()}
    statistics: dict[tuple[str, str], set[str]] = defaultdict(set)
    for (key, _), (stem, statistic) in labels.items():
        statistics[key, stem].add(statistic)
    beside_all = _beside_all(list(statistics.values()))
    return {
        (key, label)
        for (key, label), (stem, statistic) in labels.items()
        if _is_spread(stem, statistic, statistics[key, stem] - {statistic}, beside_all)
    }


def _beside_all(statistics: Sequence[set[str]]) -> set[str]:
    """If each of several rows has an "_error" beside it, that is the harness's doing."""
    return set.intersection(*statistics) if len(statistics) > 1 else set()


def _is_spread(stem: str, statistic: str, others: set[str], beside_all: set[str]) -> bool:
    """`others` are the statistics that rows of the same stem have, with "" for the stem alone."""
    if statistic not in SPREADS:
        return False
    if statistic in _NEVER_A_NAME or others & {*CENTRES, *_NEVER_A_NAME}:
        return True
    if statistic in _SELDOM_A_NAME and not stem:
        return True
    return bool(others) and statistic in {*beside_all, *_SELDOM_A_NAME}


def _row_is_spread(row: Row, spreads: set[tuple[str, str]]) -> bool:
    if row.statistic is not None:
        return row.statistic in SPREADS
    return not spreads.isdisjoint(row.labels.items())


def _tell_apart(labels: str, rows: Sequence[Row], found: SortedRows) -> None:
    """Part rows that have the same labels by what else is said of them, and name the difference."""
    if len(rows) == 1:
        found.things.append(Thing(labels, rows))
        return
    rows = _with_sizes(rows)
    shared = set(rows[0].details).intersection(*(row.details for row in rows))
    described = [_described(row, shared) for row in rows]
    shared = set(described[0][0]).intersection(*(details for details, _ in described))
    things: dict[tuple[str, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row, (own, statistic) in zip(rows, described, strict=True):
        things[tuple(detail for detail in own if detail not in shared)][statistic].append(row)
    beside_all = _beside_all([set(by_statistic) for by_statistic in things.values()])
    kept = {}
    for details, by_statistic in things.items():
        # The repetitions themselves say most. Without them, one centre stands for them.
        best = next((statistic for statistic in ("", *CENTRES) if statistic in by_statistic), None)
        for statistic, repeated in by_statistic.items():
            others = set(by_statistic) - {statistic}
            if statistic == best:
                kept[details] = repeated
            elif _sums_up(repeated, best, by_statistic) or _is_spread(
                " ".join(details), statistic, others, beside_all
            ):
                found.summaries.append(_joined(labels, _named([*details, statistic])))
            else:
                kept[*details, statistic] = repeated
    if len(kept) == 1:
        found.things += [Thing(labels, repeated) for repeated in kept.values()]
        return
    for details, repeated in zip(_shortest(list(kept)), kept.values(), strict=True):
        found.things.append(Thing(labels, repeated, _named(details), frozenset(details)))


def _sums_up(rows: Sequence[Row], best: str | None, by_statistic: Mapping[str, Sequence[Row]]) -> bool:
    """Beside a single row, `pool_max` sums up nothing, and is a benchmark of its own."""
    if best is None:
        return False
    if best or rows[0].statistic or len(by_statistic[best]) > len(rows):
        return True
    return not by_statistic.keys().isdisjoint(("mean", "median", *_NEVER_A_NAME))


def _with_sizes(rows: Sequence[Row]) -> list[Row]:
    """Add to the rows' details those of their whole numbers that are sizes."""
    in_all = [key for key in rows[0].integers if all(key in row.integers for row in rows)]
    sizes = [key for key in in_all if are_sizes({row.integers[key] for row in rows})]
    return [
        replace(row, details=[*row.details, *(f"{key}={row.integers[key]}" for key in sizes)]) for row in rows
    ]


def _shortest(names: Sequence[tuple[str, ...]]) -> Sequence[tuple[str, ...]]:
    """Leave out fields that tell no more rows apart: an index changes when a benchmark is added."""
    keys = dict.fromkeys(detail.partition("=")[0] for name in names for detail in name if "=" in detail)
    for key in reversed(keys):
        shorter = [tuple(detail for detail in name if not detail.startswith(f"{key}=")) for name in names]
        if all(shorter) and len(set(shorter)) == len(names):
            names = shorter
    return names


def _described(row: Row, shared: set[str]) -> tuple[list[str], str]:
    """Return the row's details, with the statistic that one of them names taken out."""
    details = []
    statistic = ""
    for detail in row.details:
        key, equals, name = detail.rpartition("=")
        stem, named = split_statistic(name)
        if named and detail not in shared and row.statistic != "":
            statistic = named
            if stem:
                details.append(key + equals + stem)
        else:
            details.append(detail)
    return list(dict.fromkeys(details)), row.statistic or statistic


def _named(details: Sequence[str]) -> str:
    settings = [detail for detail in details if "=" in detail]
    words = [detail for detail in details if "=" not in detail]
    if words:
        settings.insert(0, f"row={' '.join(words)}")
    return ",".join(settings)
