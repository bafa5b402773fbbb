"""Find one metric's numbers in a launch's text, each with its unit and the labels of its row."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from perfbisect.config import MetricTable
from perfbisect.workloads.json_text import documents
from perfbisect.workloads.numbers import Printed, read_number
from perfbisect.workloads.row_words import (
    field_counter,
    field_details,
    field_integers,
    label_text,
    split_statistic,
    text_counter,
    text_details,
    text_integers,
)
from perfbisect.workloads.tables import Layout
from perfbisect.workloads.unit_sources import names_unit, unit_field, unit_in_text, word_after
from perfbisect.workloads.units import conversion, is_unit

# The JSON objects that hold a number, outermost first, each with the key that leads to it.
Holders = Sequence[tuple[Mapping[str, object], str]]

_NO_READING = re.compile(r"[-+]?nan(\(\w*\))?|n/?a|null|none|-*", re.IGNORECASE)
_FIRST_NUMBER = re.compile(r"\s*(?P<value>[-+]?[\d.][\d.,]*(?: \d{3}[\d.,]*)*|.*)", re.DOTALL)
_ABSENT = object()


@dataclass(frozen=True)
class Row:
    labels: Mapping[str, str]
    number: Printed
    unit: str  # as printed, or empty
    details: Sequence[str]  # what else the output says of this row
    integers: Mapping[str, int]  # beside it, of which only the other rows tell whether they are sizes
    statistic: str | None = None  # where the harness states it; empty for a repetition
    counter: str = ""  # what counts it as a repetition
    above: str = ""  # the last line before it that is no row

    @property
    def hints(self) -> dict[str, str]:
        """What could name it, if it turns out to be no repetition of its neighbours."""
        return {**{key: str(integer) for key, integer in self.integers.items()}, "under": self.above[:80]}


def find_rows(metric: MetricTable, text: str) -> list[Row]:
    """Raises `ValueError` at a value that is no number. A labelled row that says it has none is left out."""
    if metric.pattern:
        return list(_text_rows(metric, metric.pattern, text))
    found = [each for document in documents(text) for each in _walk(metric, document, metric.json_path or ())]
    for label in metric.labels:
        if found and not any(label in labels for labels, _, _ in found):
            raise ValueError(f"no row has the label `{label}`{_offered(found[0][1])}")
    return [
        _json_row(metric, labels, holders, node)
        for labels, holders, node in found
        if not _unread(labels, node)
    ]


def _text_rows(metric: MetricTable, pattern: str, text: str) -> Iterator[Row]:
    matches = list(re.finditer(pattern, text, re.MULTILINE))
    layout = Layout(text, [match.start("value") for match in matches if match["value"] is not None])
    unit_is_label = _has_several_kinds_of_unit(matches)
    for match in matches:
        labels = {name: found.strip() for name, found in match.groupdict().items() if found is not None}
        value = labels.pop("value", None)
        stated_unit = labels.get("unit", "").strip("()[]")
        if not unit_is_label:
            labels.pop("unit", None)
        if value is None or _unread(labels, value):
            continue
        # JMH prints what is too small to measure as "≈ 10⁻⁴".
        if labels and text.startswith("⁻", match.end("value")):
            continue
        number = read_number(match, metric.numbers)
        place = layout.place(*number.span)
        unit = number.unit or unit_in_text(place, metric.unit)
        # The group may have caught only a part of the unit, as `\w+` does of "k/s".
        if stated_unit and not (is_unit(unit) and (stated_unit in unit or not is_unit(stated_unit))):
            unit = number.unit or stated_unit
        for name, label in list(labels.items()):
            is_the_unit = label == unit and match.start(name) >= number.span[1] and name != "unit"
            if is_the_unit and conversion(unit, metric.unit):
                del labels[name]
        details, integers = text_details(place), text_integers(place)
        yield Row(labels, number, unit, details, integers, counter=text_counter(place), above=place.above)


def _has_several_kinds_of_unit(matches: Sequence[re.Match[str]]) -> bool:
    """Go prints "12 ns/op  64 B/op" on one line, and there the unit is all that names a row."""
    units = {unit.strip() for match in matches if (unit := match.groupdict().get("unit"))}
    sure = sorted(filter(is_unit, units))
    return any(conversion(unit, sure[0]) is None for unit in sure)


def _walk(
    metric: MetricTable,
    node: object,
    keys: Sequence[str],
    labels: Mapping[str, str] = {},
    holders: Holders = (),
) -> Iterator[tuple[Mapping[str, str], Holders, object]]:
    if not keys:
        yield labels, holders, node
        return
    own = {label: _field(node, label) for label in metric.labels if isinstance(node, dict)}
    labels = {**labels, **{label: label_text(field) for label, field in own.items() if field is not _ABSENT}}
    for key, child in _children(node).items():
        if keys[0] not in ("*", key):
            continue
        if isinstance(node, dict):
            by_key = {f"key{len(labels) or ''}": key} if keys[0] == "*" else {}
            if not (by_key and isinstance(child, str) and names_unit(key)):
                yield from _walk(metric, child, keys[1:], {**labels, **by_key}, [*holders, (node, key)])
        else:
            yield from _walk(metric, child, keys[1:], labels, holders)


def _children(node: object) -> Mapping[str, object]:
    if isinstance(node, list):
        return {str(index): child for index, child in enumerate(node)}
    return node if isinstance(node, dict) else {}


def _field(node: object, path: str) -> object:
    """Follow a path such as `params.size`. A key may itself have dots."""
    children = _children(node)
    if path in children:
        return children[path]
    for dot in re.finditer(r"\.", path):
        if path[: dot.start()] in children:
            return _field(children[path[: dot.start()]], path[dot.end() :])
    return _ABSENT


def _offered(holders: Holders) -> str:
    names = []
    for fields, way_on in reversed(holders):
        for key, field in fields.items():
            if key != way_on and not isinstance(field, list):
                names += [f"{key}.{inner}" for inner in field] if isinstance(field, dict) else [key]
    return f"; the first has: {', '.join(name[:64] for name in names[:20])}" if names else ""


def _json_row(metric: MetricTable, labels: Mapping[str, str], holders: Holders, node: object) -> Row:
    unit_key, unit = unit_field(holders, metric.unit)
    if isinstance(node, Printed):
        number = node
    elif isinstance(node, str) and (match := _FIRST_NUMBER.match(node)):
        number = read_number(match, metric.numbers)
        unit = number.unit or word_after(node[number.span[1] :]) or unit
    else:
        raise ValueError(f"`{json.dumps(node)[:64]}` is not a number")
    if conversion(unit, metric.unit):
        labels = {key: label for key, label in labels.items() if key.rpartition(".")[2] != unit_key}
    details: list[str] = []
    integers: dict[str, int] = {}
    statistic = None
    counter = ""
    for fields, way_on in holders:
        others = {key: field for key, field in fields.items() if key != way_on and not names_unit(key)}
        if "run_type" in others:
            statistic = _google_statistic(others)
            for key in ("run_type", "aggregate_name", "run_name"):
                others.pop(key, None)
        details += field_details(others)
        integers |= field_integers(others)
        counter += field_counter(others)
    return Row(labels, number, unit, details, integers, statistic, counter)


def _google_statistic(fields: Mapping[str, object]) -> str | None:
    """Google Benchmark says which rows are aggregates, so a benchmark may be named anything."""
    if fields["run_type"] == "iteration":
        return ""
    if fields["run_type"] != "aggregate":
        return None
    name = str(fields.get("aggregate_name", fields.get("name", "")))
    # A statistic of the user's own that has no known name may be a spread.
    return split_statistic(name)[1] or "spread"


def _unread(labels: Mapping[str, str], value: object) -> bool:
    return bool(labels and _NO_READING.fullmatch(str(value).strip()))
