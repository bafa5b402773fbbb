"""Find one metric's numbers in a launch's text or JSON, each with its unit and the labels of its row."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from perfbisect.config import MetricTable
from perfbisect.workloads.numbers import Printed, read_number
from perfbisect.workloads.row_context import (
    NumberContext,
    TextLayout,
    field_counter,
    field_details,
    field_integers,
    is_statistic,
    label_text,
    split_statistic,
    text_counter,
    text_details,
    text_integers,
    words_of,
)
from perfbisect.workloads.units import conversion, is_unit

_NO_READING = re.compile(r"[-+]?nan(\(\w*\))?|n/?a|null|none|-*", re.IGNORECASE)

_NAME = r"[^\W\d_]+"
_PER = rf"(?:/| / | per ){_NAME}"
_PREFIX = r"(?:[kKMGT]i?|thousand|million|billion) "
_UNIT = rf"%|(?:{_PREFIX})?{_NAME}{_PER}|(?:/|per ){_NAME}|(?:{_PREFIX})?{_NAME}"
_SPACE = r"[^\S\n]*"
_MARGIN = rf"{_SPACE}[(\[]?(?:±|\+/?-|\?)(?:\([\d.]+%\))?{_SPACE}\d[\d.,]*(?:[eE][-+]?\d+)?%?"
# The unit may follow a margin of error, as in JMH, or several figures, as in "1.0/2.0/3.0 ms".
_UNIT_AFTER = re.compile(
    rf"(?:/\d[\d.]*)*(?:{_MARGIN})?[)\]*]*{_SPACE}[(\[]?(?P<unit>{_UNIT})(?![\w/]|-\w|{_SPACE}=|:{_SPACE}\d)"
)
_UNIT_IN_NEXT_CELL = re.compile(rf'"?{_SPACE}[,|;]{_SPACE}"?(?P<unit>{_UNIT})"?{_SPACE}(?:[,|;]|$)')
_BRACKETED = rf"(?:[(\[](?:\w+ in |in )?| in )(?P<unit>{_UNIT})[)\]]?"
_UNIT_BEFORE = re.compile(rf"{_BRACKETED}{_SPACE}[:=]?{_SPACE}$")
_UNIT_IN_KEY = re.compile(r'(?<!per)_(?P<unit>[num]s|sec|seconds)"?\s*[:=]?\s*$')
_UNIT_IN_TITLE = re.compile(rf"{_BRACKETED}$")
_UNIT_OF_TABLE = re.compile(rf"\(\w+ in (?P<unit>{_UNIT})\)")

# numpy prints arrays without commas. Passing them over is faster than trying to decode them.
_ARRAY_WITHOUT_COMMAS = r"[\[ ]++[-+\d.eE]++ ++[^\s,\]]"
_DOCUMENT_START = re.compile(
    rf'^[ \t]*(?!{_ARRAY_WITHOUT_COMMAS})(?=\{{\s*"|\[\s*[\[{{"]|\[[-+\d.eE,\s]+\]$)', re.MULTILINE
)
_DECODER = json.JSONDecoder(parse_int=Printed, parse_float=Printed, parse_constant=Printed)
_FIRST_NUMBER = re.compile(r"\s*(?P<value>[-+]?[\d.][\d.,]*(?: \d{3}[\d.,]*)*|.*)", re.DOTALL)
# A key with one of these words holds an object's main result.
_RESULT_WORDS = {"value", "values", "score", "result", "time", "times", "raw", "data", "samples", "elapsed"}
_ABSENT = object()


@dataclass(frozen=True)
class Row:
    """One number that a benchmark printed, with all that it said of it."""

    labels: Mapping[str, str]  # The config selects these.
    number: Printed
    unit: str  # This is as printed, or empty.
    details: Sequence[str]  # The output also says this of the row.
    integers: Mapping[str, int]  # Only the other rows can tell whether these are sizes.
    statistic: str | None = None  # This is set where the harness states it, and is empty for a repetition.
    counter: str = ""  # This counts it as a repetition.
    above: str = ""  # This is the last line before it that is no row.

    @property
    def hints(self) -> dict[str, str]:
        """Return what could name the row, if it turns out to be no repetition of its neighbours."""
        hints = {key: str(integer) for key, integer in self.integers.items()}
        hints["under"] = self.above[:80]
        return hints


def find_rows(metric: MetricTable, text: str) -> list[Row]:
    """Return a metric's rows. Raise `ValueError` at a value that is no number.

    A labelled row that says it has no value is left out.
    """
    if metric.pattern:
        return list(_text_rows(metric, metric.pattern, text))
    return list(_json_rows(metric, text))


def _has_no_reading(labels: Mapping[str, str], value: object) -> bool:
    return bool(labels and _NO_READING.fullmatch(str(value).strip()))


def _text_rows(metric: MetricTable, pattern: str, text: str) -> Iterator[Row]:
    matches = list(re.finditer(pattern, text, re.MULTILINE))
    unit_is_label = _has_several_kinds_of_unit(matches)
    matches = [match for match in matches if match["value"] is not None]
    layout = TextLayout(text, [match.start("value") for match in matches])
    for match in matches:
        labels = {name: found.strip() for name, found in match.groupdict().items() if found is not None}
        value = labels.pop("value")
        captured_unit = labels.get("unit", "").strip("()[]")
        if not unit_is_label:
            labels.pop("unit", None)
        if _has_no_reading(labels, value):
            continue
        if labels and text.startswith("⁻", match.end("value")):
            continue  # JMH prints what is too small to measure as "≈ 10⁻⁴".

        number = read_number(match, metric.numbers)
        context = layout.context(*number.extent)
        unit = number.unit or _unit_in_text(context, captured_unit, metric.unit)
        if conversion(unit, metric.unit):
            # A group of another name may have caught the unit, which must not name the row when it changes.
            for name, label in list(labels.items()):
                if label == unit and name != "unit" and match.start(name) >= number.extent[1]:
                    del labels[name]
        yield Row(
            labels,
            number,
            unit,
            text_details(context),
            text_integers(context),
            counter=text_counter(context),
            above=context.preceding.last_words,
        )


def _has_several_kinds_of_unit(matches: Sequence[re.Match[str]]) -> bool:
    """Return whether only the unit names a row, as where Go prints "12 ns/op  64 B/op" on one line."""
    captured = {(match.groupdict().get("unit") or "").strip() for match in matches}
    units = sorted(filter(is_unit, captured))
    return any(conversion(unit, units[0]) is None for unit in units)


def _unit_in_text(context: NumberContext, captured: str, wanted: str) -> str:
    """Return a number's unit, from the pattern's group `unit` or from the text around it."""
    found = _unit_nearby(context, wanted)
    if not captured:
        return found
    # The group may have caught only a part of the unit, as `\w+` does of "k/s".
    if is_unit(found) and (captured in found or not is_unit(captured)):
        return found
    return captured


def _unit_nearby(context: NumberContext, wanted: str) -> str:
    """Return the number's unit, or else any word that follows it, which may be a unit that nobody knows."""
    following = _word_after(context.after)
    if is_unit(following) or conversion(following, wanted):
        return following
    for unit in _units_named_elsewhere(context):
        if is_unit(unit) and _is_of_wanted_kind(unit, wanted):
            return unit
    return following


def _word_after(text: str) -> str:
    """Return the possible unit at the start of the text after a number."""
    found = _UNIT_AFTER.match(text)
    if not found:
        return ""
    if found["unit"] == "min" and re.match(r" +\d.*\bmax", text[found.end() :]):
        return ""  # That is a minimum.
    return found["unit"]


def _units_named_elsewhere(context: NumberContext) -> Iterator[str]:
    """Yield the units that stand apart from a number, the nearest first."""
    for found in (
        _UNIT_IN_NEXT_CELL.match(context.after),
        _UNIT_BEFORE.search(context.before),
        _UNIT_IN_KEY.search(context.before),
        _UNIT_IN_TITLE.search(context.title),
        _UNIT_IN_KEY.search(context.title),
    ):
        if found:
            yield found["unit"]
    for column in context.columns:
        if _names_a_unit(column.title) and _subject_of(column.title) <= set(words_of(context.title)):
            yield column.cell
    # pytest-benchmark chooses one unit for each table, by its fastest row.
    found = _UNIT_OF_TABLE.search(context.preceding.table_header)
    if found:
        yield found["unit"]


def _is_of_wanted_kind(unit: str, wanted: str) -> bool:
    """Return whether a unit that stands apart can be this number's. It may belong to another one."""
    return not is_unit(wanted) or conversion(unit, wanted) is not None


def _names_a_unit(key: str) -> bool:
    return words_of(key)[-1:] in (["unit"], ["units"])


def _subject_of(unit_key: str) -> set[str]:
    """Return the words that say what a key such as "time_unit" is the unit of."""
    return set(words_of(unit_key)[:-1])


class _Holder(NamedTuple):
    """A JSON object on the way to a number, and the key that leads on from it."""

    fields: Mapping[str, object]
    key: str


class _Leaf(NamedTuple):
    """A JSON value at the end of a metric's path."""

    node: object
    labels: Mapping[str, str]
    holders: Sequence[_Holder]  # The outermost comes first.


def _json_rows(metric: MetricTable, text: str) -> Iterator[Row]:
    leaves: list[_Leaf] = []
    for document in _json_documents(text):
        leaves += _follow_path(metric, metric.json_path or (), _Leaf(document, {}, ()))
    for label in metric.labels:
        if leaves and not any(label in leaf.labels for leaf in leaves):
            raise ValueError(f"no row has the label `{label}`{_offered_labels(leaves[0])}")
    for leaf in leaves:
        if not _has_no_reading(leaf.labels, leaf.node):
            yield _json_row(metric, leaf)


def _json_documents(text: str) -> Iterator[object]:
    """Yield each JSON value that starts a line. Benchmarks print banners around theirs, or one a line."""
    position = 0
    while start := _DOCUMENT_START.search(text, position):
        document, position = _decode(text, start.end())
        if document is not _ABSENT:
            yield document


def _decode(text: str, start: int) -> tuple[object, int]:
    """Return the value at `start`, or `_ABSENT` if there is none, and where to go on.

    The decoder gets ever more whole lines, as each of its errors costs a pass over all the text before it.
    """
    end = start
    while True:
        previous_end = end
        line_break = text.find("\n", 2 * end - start)
        end = len(text) if line_break < 0 else line_break + 1
        try:
            document, length = _DECODER.raw_decode(text[start:end])
        except json.JSONDecodeError as error:
            needs_more_lines = start + error.pos >= end and end < len(text)
            if not needs_more_lines:
                return _ABSENT, max(start + 1, text.rfind("\n", start, start + error.pos))
        except RecursionError:
            return _ABSENT, max(start + 1, previous_end)
        else:
            return document, start + length


def _follow_path(metric: MetricTable, path: Sequence[str], here: _Leaf) -> Iterator[_Leaf]:
    """Yield the values that the rest of a path leads to, and collect the labels on the way."""
    if not path:
        yield here
        return
    wanted, *rest = path
    node = here.node
    children = {key: child for key, child in _children(node).items() if wanted in ("*", key)}
    if not isinstance(node, dict):
        for child in children.values():
            yield from _follow_path(metric, rest, here._replace(node=child))
        return

    labels = dict(here.labels)
    for label in metric.labels:
        field = _field_at(node, label)
        if field is not _ABSENT:
            labels[label] = label_text(field)
    for key, child in children.items():
        child_labels = labels
        if wanted == "*":
            if isinstance(child, str) and _names_a_unit(key):
                continue
            # Where the path takes every key, the key names the row.
            key_label = f"key{len(labels)}" if labels else "key"
            child_labels = {**labels, key_label: key}
        yield from _follow_path(metric, rest, _Leaf(child, child_labels, [*here.holders, _Holder(node, key)]))


def _children(node: object) -> Mapping[str, object]:
    if isinstance(node, list):
        return {str(index): child for index, child in enumerate(node)}
    if isinstance(node, dict):
        return node
    return {}


def _field_at(node: object, path: str) -> object:
    """Follow a path such as `params.size`, or return `_ABSENT`. A key may itself have dots."""
    children = _children(node)
    if path in children:
        return children[path]
    for dot in re.finditer(r"\.", path):
        key = path[: dot.start()]
        if key in children:
            return _field_at(children[key], path[dot.end() :])
    return _ABSENT


def _offered_labels(leaf: _Leaf) -> str:
    """Return the end of a message, which lists the labels that a row does have."""
    names = []
    for holder in reversed(leaf.holders):
        for key, field in holder.fields.items():
            if key == holder.key or isinstance(field, list):
                continue
            if isinstance(field, dict):
                names += [f"{key}.{inner}" for inner in field]
            else:
                names.append(key)
    if not names:
        return ""
    return f"; the first has: {', '.join(name[:64] for name in names[:20])}"


def _json_row(metric: MetricTable, leaf: _Leaf) -> Row:
    number, unit = _json_number(metric, leaf.node)
    unit_key, unit_beside = _unit_field(leaf.holders, metric.unit)
    unit = unit or unit_beside
    labels = leaf.labels
    if conversion(unit, metric.unit):
        labels = {key: label for key, label in labels.items() if key.rpartition(".")[2] != unit_key}

    details: list[str] = []
    integers: dict[str, int] = {}
    statistic = None
    counter = ""
    for holder in leaf.holders:
        others = {
            key: field for key, field in holder.fields.items() if key != holder.key and not _names_a_unit(key)
        }
        if "run_type" in others:
            statistic = _google_statistic(others)
            for key in ("run_type", "aggregate_name", "run_name"):
                others.pop(key, None)
        details += field_details(others)
        integers |= field_integers(others)
        counter += field_counter(others)
    return Row(labels, number, unit, details, integers, statistic, counter)


def _json_number(metric: MetricTable, node: object) -> tuple[Printed, str]:
    """Return a JSON value as a number, with the unit that a string such as "250 us" gives it."""
    if isinstance(node, Printed):
        return node, ""
    if isinstance(node, str):
        match = _FIRST_NUMBER.match(node)
        if match:
            number = read_number(match, metric.numbers)
            return number, number.unit or _word_after(node[number.extent[1] :])
    raise ValueError(f"`{json.dumps(node)[:64]}` is not a number")


def _unit_field(holders: Sequence[_Holder], wanted: str) -> tuple[str, str]:
    """Return the key and text of the field that gives a JSON number its unit, or two empty strings."""
    for holder in reversed(holders):
        key_words = set(words_of(holder.key))
        is_result = bool(key_words & _RESULT_WORDS) or any(map(is_statistic, key_words))
        units = {
            key: text for key, text in holder.fields.items() if isinstance(text, str) and _names_a_unit(key)
        }
        # "real_time" goes with "time_unit" before it goes with "unit".
        for key in sorted(units, key=lambda key: -len(key_words & set(words_of(key)))):
            subject = _subject_of(key)
            fits = _is_of_wanted_kind(units[key], wanted)
            if subject:
                applies = subject <= key_words or (is_result and fits and is_unit(units[key]))
            else:
                applies = is_result or fits
            if applies:
                return key, units[key]
    return "", ""


def _google_statistic(fields: Mapping[str, object]) -> str | None:
    """Return the statistic that Google Benchmark states for a row, whose name may then be anything."""
    if fields["run_type"] == "iteration":
        return ""
    if fields["run_type"] != "aggregate":
        return None
    _, statistic = split_statistic(str(fields.get("aggregate_name", fields.get("name", ""))))
    # A statistic of the user's own that has no known name may be a spread.
    return statistic or "spread"
