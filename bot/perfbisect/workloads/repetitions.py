"""Decide which of a launch's rows are metrics, and which of them repeat one another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from perfbisect.workloads.row_words import CENTRES, SPREADS, are_sizes, split_statistic
from perfbisect.workloads.rows import Row

# Benchmarks are also named "parse_error" or "sort/std". Only the rows beside them tell which is meant.
_NEVER_A_NAME = ("stddev", "stdev", "stderr", "bigo")
_OFTEN_A_NAME = ("error", "err", "dev", "margin", "ci")


def repetitions(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Return the rows of each metric, under its labels as text."""
    labelled = defaultdict(list)
    for row in _without_spreads(rows):
        labelled[",".join(f"{key}={label}" for key, label in row.labels.items())].append(row)
    return {
        ",".join(filter(None, [labels, difference])): repeated
        for labels, alike in labelled.items()
        for difference, repeated in _told_apart(alike)
    }


def _without_spreads(rows: Sequence[Row]) -> Sequence[Row]:
    """Leave out the rows whose labels name a spread. A config that selects nothing else means them."""
    labels = {label for row in rows for label in row.labels.items()}
    statistics = defaultdict(set)
    for key, label in labels:
        stem, statistic = split_statistic(label)
        statistics[key, stem].add(statistic)
    # If every row has an "_error" beside it, that is the harness's doing.
    beside_all = set.intersection(*statistics.values()) if statistics else set()
    spreads = set()
    for key, label in labels:
        stem, statistic = split_statistic(label)
        others = statistics[key, stem] - {statistic}
        if _is_spread(stem, statistic, others) or (others and statistic in beside_all & SPREADS):
            spreads.add((key, label))
    return [row for row in rows if not _row_is_spread(row, spreads)] or rows


def _is_spread(stem: str, statistic: str, others: set[str]) -> bool:
    """`others` are the statistics that rows of the same stem have, with "" for the stem alone."""
    if statistic not in SPREADS:
        return False
    if statistic in _NEVER_A_NAME:
        return True
    if statistic in _OFTEN_A_NAME and stem:
        return bool(others & {*CENTRES, *_NEVER_A_NAME})
    if statistic in ("std", "var", "dev") and not stem:
        return bool(others)
    return bool(others) or not stem


def _row_is_spread(row: Row, spreads: set[tuple[str, str]]) -> bool:
    if row.statistic is not None:
        return row.statistic in SPREADS
    return not spreads.isdisjoint(row.labels.items())


def _told_apart(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Part rows that have the same labels by what else is said of them, and name the difference."""
    if len(rows) == 1:
        yield "", list(rows)
        return
    rows = _with_sizes(rows)
    shared = set(rows[0].details).intersection(*(row.details for row in rows))
    described = [_described(row, shared) for row in rows]
    shared = set(described[0][0]).intersection(*(details for details, _ in described))
    things: dict[tuple[str, ...], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row, (own, statistic) in zip(rows, described, strict=True):
        things[tuple(detail for detail in own if detail not in shared)][statistic].append(row)
    kept = {}
    for details, by_statistic in things.items():
        # The repetitions themselves say most. Without them, one centre stands for them.
        best = next((statistic for statistic in ("", *CENTRES) if statistic in by_statistic), None)
        for statistic, repeated in by_statistic.items():
            if statistic == best:
                kept[details] = repeated
            elif best is None and not _is_spread(
                " ".join(details), statistic, set(by_statistic) - {statistic}
            ):
                kept[*details, statistic] = repeated
    if len(kept) == 1:
        [repeated] = kept.values()
        yield "", repeated
    else:
        yield from zip(map(_named, _shortest(list(kept))), kept.values(), strict=True)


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
