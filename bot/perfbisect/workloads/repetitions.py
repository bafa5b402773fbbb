"""Decide which of a launch's rows are metrics, and which of them repeat one another.

`group_rows` goes by what one launch prints. `RowHistory` adds what only more launches can tell: which words
name a row and which are passing ids, and which rows that look alike are no repetitions.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from perfbisect.workloads.row_context import CENTRES, SPREADS, are_sizes, split_statistic
from perfbisect.workloads.rows import Row
from perfbisect.workloads.units import in_unit_of
from perfbisect.workloads.workload import Value

# These are the rows of one launch, by the name of the config's metric.
RowsByMetric = Mapping[str, Sequence[Row]]

# Benchmarks are also named "parse_error" or "norm_rms". Only the rows beside them tell which is meant.
_NEVER_A_NAME = ("stddev", "stdev", "stderr", "bigo")
_SELDOM_A_NAME = ("cv", "rsd", "iqr", "sd", "σ")

_CLEAR_GAP = math.log(1.1)
_GAP_OVER_WOBBLE = 3  # Rows differ stably if they are this many times further apart than each is from itself.
_LAUNCHES_TO_SPLIT = 3


@dataclass(frozen=True)
class RowGroup:
    """The repetitions of one measurement, whose median is the value of one metric."""

    labels: str  # The config gives these.
    rows: Sequence[Row]
    difference: str = ""  # This tells it from the other groups with these labels.
    distinguishing: frozenset[str] = frozenset()  # These details make up that difference.
    is_mixed: bool = False  # Its rows have turned out to measure different things.

    @property
    def name(self) -> str:
        return _join_labels(self.labels, self.difference)

    @property
    def marks(self) -> frozenset[str]:
        """Return all that the output says of every one of its rows."""
        marks_by_row = []
        for row in self.rows:
            hints = [f"{key}={hint}" for key, hint in row.hints.items()]
            marks_by_row.append({*hints, *row.details})
        return self.distinguishing.union(set.intersection(*marks_by_row))

    def single(self, row: Row, detail: str) -> "RowGroup":
        """Return one of its rows as a group of its own, which `detail` names."""
        return RowGroup(
            self.labels, [row], _join_labels(self.difference, detail), self.distinguishing | {detail}
        )


@dataclass
class GroupedRows:
    groups: list[RowGroup] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)  # These name the rows that are left out.


def group_rows(rows: Sequence[Row]) -> GroupedRows:
    """Group the rows of one metric into repetitions, and leave out those that only sum up others."""
    spread_labels = _labels_of_spreads(rows)
    # A config that selects nothing but spreads means them.
    keeps_spreads = all(_is_spread_row(row, spread_labels) for row in rows)
    grouped = GroupedRows()
    by_labels = defaultdict(list)
    for row in rows:
        labels = ",".join(f"{key}={label}" for key, label in row.labels.items())
        if keeps_spreads or not _is_spread_row(row, spread_labels):
            by_labels[labels].append(row)
        elif row.statistic:
            grouped.summaries.append(_join_labels(labels, f"statistic={row.statistic}"))
        else:
            grouped.summaries.append(labels)
    for labels, alike in by_labels.items():
        told_apart = _tell_apart(labels, alike)
        grouped.groups += told_apart.groups
        grouped.summaries += told_apart.summaries
    return grouped


def _join_labels(*parts: str) -> str:
    return ",".join(part for part in parts if part)


def _labels_of_spreads(rows: Sequence[Row]) -> set[tuple[str, str]]:
    """Return each key and label that names a spread, such as `name` and `BM_sort_stddev`."""
    split_labels = {}
    statistics_by_stem: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        for key, label in row.labels.items():
            stem, statistic = split_statistic(label)
            split_labels[key, label] = (stem, statistic)
            statistics_by_stem[key, stem].add(statistic)

    beside_all = _statistics_beside_all(list(statistics_by_stem.values()))
    spreads = set()
    for (key, label), (stem, statistic) in split_labels.items():
        if _is_spread(stem, statistic, statistics_by_stem[key, stem] - {statistic}, beside_all):
            spreads.add((key, label))
    return spreads


def _statistics_beside_all(statistics: Sequence[set[str]]) -> set[str]:
    """Return the statistics that each of several rows has beside it, which is then the harness's doing."""
    if len(statistics) < 2:
        return set()
    return set.intersection(*statistics)


def _is_spread(stem: str, statistic: str, others: set[str], beside_all: set[str]) -> bool:
    """Return whether a name's last word means a spread, or is only a part of a benchmark's name.

    `others` are the statistics that rows of the same stem have, with "" for the stem alone.
    """
    if statistic not in SPREADS:
        return False
    if statistic in _NEVER_A_NAME or others & {*CENTRES, *_NEVER_A_NAME}:
        return True
    if statistic in _SELDOM_A_NAME and not stem:
        return True
    return bool(others) and statistic in {*beside_all, *_SELDOM_A_NAME}


def _is_spread_row(row: Row, spread_labels: set[tuple[str, str]]) -> bool:
    if row.statistic is not None:
        return row.statistic in SPREADS
    return not spread_labels.isdisjoint(row.labels.items())


def _tell_apart(labels: str, rows: Sequence[Row]) -> GroupedRows:
    """Group rows that have the same labels by what else is said of them, and name the differences."""
    if len(rows) == 1:
        return GroupedRows([RowGroup(labels, rows)])
    by_details = _by_details_and_statistic(_with_sizes(rows))
    beside_all = _statistics_beside_all([set(by_statistic) for by_statistic in by_details.values()])
    kept: dict[tuple[str, ...], list[Row]] = {}
    summaries = []
    for details, by_statistic in by_details.items():
        # The repetitions themselves say most. Without them, one centre stands for them.
        best = next((statistic for statistic in ("", *CENTRES) if statistic in by_statistic), None)
        for statistic, repeated in by_statistic.items():
            others = set(by_statistic) - {statistic}
            is_spread = _is_spread(" ".join(details), statistic, others, beside_all)
            if statistic == best:
                kept[details] = repeated
            elif is_spread or _sums_up(repeated, best, by_statistic):
                summaries.append(_join_labels(labels, _as_labels([*details, statistic])))
            else:
                kept[*details, statistic] = repeated

    if len(kept) == 1:
        [repeated] = kept.values()
        return GroupedRows([RowGroup(labels, repeated)], summaries)
    groups = []
    for details, repeated in zip(_shortest(list(kept)), kept.values(), strict=True):
        groups.append(RowGroup(labels, repeated, _as_labels(details), frozenset(details)))
    return GroupedRows(groups, summaries)


def _with_sizes(rows: Sequence[Row]) -> list[Row]:
    """Add to the rows' details those of their whole numbers that are sizes."""
    in_all_rows = [key for key in rows[0].integers if all(key in row.integers for row in rows)]
    size_keys = [key for key in in_all_rows if are_sizes({row.integers[key] for row in rows})]
    with_sizes = []
    for row in rows:
        sizes = [f"{key}={row.integers[key]}" for key in size_keys]
        with_sizes.append(replace(row, details=[*row.details, *sizes]))
    return with_sizes


def _by_details_and_statistic(rows: Sequence[Row]) -> dict[tuple[str, ...], dict[str, list[Row]]]:
    """Sort rows by the details that not all of them have, and then by the statistic that they are."""
    in_all_rows = _common([row.details for row in rows])
    described = [_split_off_statistic(row, in_all_rows) for row in rows]
    in_all_stems = _common([details for details, _ in described])
    by_details: dict[tuple[str, ...], dict[str, list[Row]]] = {}
    for row, (details, statistic) in zip(rows, described, strict=True):
        own = tuple(detail for detail in details if detail not in in_all_stems)
        by_details.setdefault(own, {}).setdefault(statistic, []).append(row)
    return by_details


def _common(lists: Sequence[Iterable[str]]) -> set[str]:
    return set(lists[0]).intersection(*lists)


def _split_off_statistic(row: Row, in_all_rows: set[str]) -> tuple[list[str], str]:
    """Return a row's details without the statistic that one of them names, and that statistic."""
    is_stated_repetition = row.statistic == ""
    details = []
    statistic = ""
    for detail in row.details:
        key, equals, name = detail.rpartition("=")
        stem, named = split_statistic(name)
        if not named or detail in in_all_rows or is_stated_repetition:
            details.append(detail)
            continue
        statistic = named
        if stem:
            details.append(key + equals + stem)
    return list(dict.fromkeys(details)), row.statistic or statistic


def _sums_up(rows: Sequence[Row], best: str | None, by_statistic: Mapping[str, Sequence[Row]]) -> bool:
    """Return whether rows are a statistic of the `best` ones. Beside a single row, `pool_max` is not."""
    if best is None:
        return False
    if best in CENTRES or rows[0].statistic or len(by_statistic[best]) > len(rows):
        return True
    return any(statistic in by_statistic for statistic in ("mean", "median", *_NEVER_A_NAME))


def _shortest(names: Sequence[tuple[str, ...]]) -> Sequence[tuple[str, ...]]:
    """Leave out the fields that tell no more rows apart, since an index changes when a benchmark is added."""
    keys = []
    for name in names:
        keys += [detail.partition("=")[0] for detail in name if "=" in detail]
    for key in reversed(dict.fromkeys(keys)):
        shorter = [tuple(detail for detail in name if not detail.startswith(f"{key}=")) for name in names]
        if all(shorter) and len(set(shorter)) == len(names):
            names = shorter
    return names


def _as_labels(details: Sequence[str]) -> str:
    """Return details as a part of a name. The bare words among them make one label, `row`."""
    labels = [detail for detail in details if "=" in detail]
    words = [detail for detail in details if "=" not in detail]
    if words:
        labels.insert(0, f"row={' '.join(words)}")
    return ",".join(labels)


class _GroupKey(NamedTuple):
    metric: str
    name: str
    row_count: int


@dataclass
class _BuildHistory:
    """What the launches of one build have shown."""

    details: set[str] = field(default_factory=set)
    first_launches: list[RowsByMetric] = field(default_factory=list)
    has_unconfirmed_details: bool = False  # Its last launch had details that were never seen twice.
    prints_ids: bool = False  # Two launches in a row had such details, so waiting for more is no use.
    knows_mixed_groups: bool = False


@dataclass
class RowHistory:
    """What the launches of one workload have shown of its rows so far."""

    # Two launches of one build have printed each of these details.
    _recurring_details: set[str] = field(default_factory=set)
    # The rows of these groups measure different things. Each has the hint that names its rows, or "".
    _mixed_groups: dict[_GroupKey, str] = field(default_factory=dict)
    _builds: dict[object, _BuildHistory] = field(default_factory=dict)

    def learn(self, build_key: object, rows: RowsByMetric) -> bool:
        """Note a launch, and return whether its rows can be named now. Otherwise that takes another one."""
        build = self._builds.setdefault(build_key, _BuildHistory())
        details: set[str] = set()
        distinguishing: set[str] = set()
        for own_rows in rows.values():
            details.update(*(row.details for row in own_rows))
            distinguishing |= _distinguishing_details(own_rows)
        self._recurring_details |= build.details & details
        build.details |= details

        has_new_details = not distinguishing <= self._recurring_details
        if has_new_details and build.has_unconfirmed_details:
            build.prints_ids = True
        build.has_unconfirmed_details = has_new_details and not build.prints_ids

        if not build.knows_mixed_groups:
            build.first_launches.append(rows)
            if not build.has_unconfirmed_details and self._find_mixed_groups(build.first_launches):
                build.knows_mixed_groups = True
                build.first_launches.clear()
        return build.knows_mixed_groups and not build.has_unconfirmed_details

    def group(self, metric: str, rows: Sequence[Row]) -> GroupedRows:
        """Group a metric's rows as `group_rows` does, but with all that has been learned."""
        grouped = group_rows(self._without_passing_details(rows))
        groups = []
        for group in grouped.groups:
            groups += self._split_if_mixed(metric, group)
        return GroupedRows(groups, grouped.summaries)

    def _find_mixed_groups(self, launches: Sequence[RowsByMetric]) -> bool:
        """Note the groups whose rows differ stably, and return whether these launches are enough to tell."""
        groups_by_launch = [self._groups_by_key(rows) for rows in launches]
        suspects = []
        for key in groups_by_launch[0]:
            if key in self._mixed_groups or not all(key in groups for groups in groups_by_launch):
                continue
            if _differ_stably([groups[key] for groups in groups_by_launch]):
                suspects.append(key)
        if suspects and len(launches) < _LAUNCHES_TO_SPLIT:
            return False
        for key in suspects:
            self._mixed_groups[key] = _naming_hint([groups[key] for groups in groups_by_launch])
        return True

    def _groups_by_key(self, rows: RowsByMetric) -> dict[_GroupKey, RowGroup]:
        groups = {}
        for metric, own_rows in rows.items():
            for group in group_rows(self._without_passing_details(own_rows)).groups:
                groups[_GroupKey(metric, group.name, len(group.rows))] = group
        return groups

    def _without_passing_details(self, rows: Sequence[Row]) -> list[Row]:
        """Drop the details that tell rows apart in one launch only, such as a request's id."""
        passing = _distinguishing_details(rows) - self._recurring_details
        return [replace(row, details=[each for each in row.details if each not in passing]) for row in rows]

    def _split_if_mixed(self, metric: str, group: RowGroup) -> list[RowGroup]:
        """Return the group alone, unless its rows are known to measure different things."""
        count = len(group.rows)
        hint = self._mixed_groups.get(_GroupKey(metric, group.name, count))
        if hint is None:
            return [group]
        if hint and _names_each_row(hint, group):
            return [group.single(row, f"{hint}={row.hints[hint]}") for row in group.rows]
        # A place means nothing among another number of rows, so that number is part of the name.
        places = [group.single(row, f"place={place}/{count}") for place, row in enumerate(group.rows, 1)]
        return [replace(group, is_mixed=True), *places]


def _distinguishing_details(rows: Sequence[Row]) -> set[str]:
    """Return the details that some rows have, and others with the same labels lack."""
    by_labels: dict[object, list[set[str]]] = defaultdict(list)
    for row in rows:
        by_labels[tuple(row.labels.items())].append(set(row.details))
    distinguishing: set[str] = set()
    for details in by_labels.values():
        distinguishing |= set.union(*details) - set.intersection(*details)
    return distinguishing


def _differ_stably(launches: Sequence[RowGroup]) -> bool:
    """Return whether a group's lowest and highest row in its first launch are as far apart in the others."""
    first = launches[0]
    if len(first.rows) == 1 or _are_counted(first):
        return False
    logs_by_launch = [_logarithms(group) for group in launches]
    if not all(logs_by_launch):
        return False
    logs_by_row: list[tuple[float, ...]] = list(zip(*logs_by_launch, strict=True))
    # The first of several repetitions is often cold.
    if len(logs_by_row) > 2 and not _names_each_row("under", first):
        del logs_by_row[0]
    low = min(logs_by_row)
    high = max(logs_by_row)
    wobble = max(max(low) - min(low), max(high) - min(high))
    return min(high) - max(low) > max(_CLEAR_GAP, _GAP_OVER_WOBBLE * wobble)


def _logarithms(group: RowGroup) -> list[float]:
    """Return the logarithm of each row's number, or nothing unless all of them can be compared."""
    if not all(0 < row.number < math.inf for row in group.rows):
        return []
    values = [Value(float(row.number), "", "lower", printed_unit=row.unit) for row in group.rows]
    try:
        return [math.log(in_unit_of(values[0], value).amount) for value in values]
    except ValueError:
        return []


def _are_counted(group: RowGroup) -> bool:
    return _are_all_different([row.counter for row in group.rows])


def _names_each_row(hint: str, group: RowGroup) -> bool:
    return _are_all_different([row.hints.get(hint, "") for row in group.rows])


def _are_all_different(texts: Sequence[str]) -> bool:
    """Return whether no text is empty, and no two are equal."""
    return all(texts) and len(set(texts)) == len(texts)


def _naming_hint(launches: Sequence[RowGroup]) -> str:
    """Return the hint that gives each row of a group the same name in every launch, or "" if none does."""
    first = launches[0]
    for hint in first.rows[0].hints:
        namings = {tuple(row.hints.get(hint) for row in group.rows) for group in launches}
        if len(namings) == 1 and _names_each_row(hint, first):
            return hint
    return ""
