"""Find the unit that a benchmark gives a number: after it, before it, above it, or in a field beside it."""

import re
from collections.abc import Iterator, Mapping, Sequence

from perfbisect.workloads.row_words import is_statistic, words_of
from perfbisect.workloads.tables import Place
from perfbisect.workloads.units import conversion, is_unit

_NAME = r"[^\W\d_]+"
_PER = rf"(?:/| / | per ){_NAME}"
_PREFIX = r"(?:[kKMGT]i?|thousand|million|billion) "
_UNIT = rf"%|(?:{_PREFIX})?{_NAME}{_PER}|(?:/|per ){_NAME}|(?:{_PREFIX})?{_NAME}"
_SPACE = r"[^\S\n]*"
_MARGIN = rf"{_SPACE}[(\[]?(?:±|\+/?-|\?)(?:\([\d.]+%\))?{_SPACE}\d[\d.,]*(?:[eE][-+]?\d+)?%?"
# The unit may follow a margin of error, as in JMH, or several figures, as in "1.0/2.0/3.0 ms".
_AFTER = re.compile(
    rf"(?:/\d[\d.]*)*(?:{_MARGIN})?[)\]*]*{_SPACE}[(\[]?(?P<unit>{_UNIT})(?![\w/]|-\w|{_SPACE}=|:{_SPACE}\d)"
)
_NEXT_CELL = re.compile(rf'"?{_SPACE}[,|;]{_SPACE}"?(?P<unit>{_UNIT})"?{_SPACE}(?:[,|;]|$)')
_BRACKETED = rf"(?:[(\[](?:\w+ in |in )?| in )(?P<unit>{_UNIT})[)\]]?"
_BEFORE = re.compile(rf"{_BRACKETED}{_SPACE}[:=]?{_SPACE}$")
_IN_KEY = re.compile(r'(?<!per)_(?P<unit>[num]s|sec|seconds)"?\s*[:=]?\s*$')
_IN_TITLE = re.compile(rf"{_BRACKETED}$")
_OF_WHOLE_TABLE = re.compile(rf"\(\w+ in (?P<unit>{_UNIT})\)")
_PLAIN_KEYS = {"value", "values", "score", "result", "time", "times", "raw", "data", "samples", "elapsed"}


def unit_in_text(place: Place, wanted: str) -> str:
    """Return the number's unit, or else any word that follows it: that may be a unit which nobody knows."""
    following = word_after(place.after)
    if is_unit(following) or conversion(following, wanted):
        return following
    for unit in _named_elsewhere(place):
        if is_unit(unit) and _fits(unit, wanted):
            return unit
    return following


def word_after(text: str) -> str:
    if not (found := _AFTER.match(text)):
        return ""
    is_minimum = found["unit"] == "min" and re.match(r" +\d.*\bmax", text[found.end() :])
    return "" if is_minimum else found["unit"]


def unit_field(objects: Sequence[tuple[Mapping[str, object], str]], wanted: str) -> tuple[str, str]:
    """Return the key and text of the field that gives a JSON number its unit, or two empty strings.

    `objects` are those that hold the number, outermost first, each with the key that leads to it.
    """
    for fields, key in reversed(objects):
        key_words = set(words_of(key))
        is_plain = bool(key_words & _PLAIN_KEYS) or any(map(is_statistic, key_words))
        units = {name: text for name, text in fields.items() if isinstance(text, str) and names_unit(name)}
        # "real_time" goes with "time_unit" before it goes with "unit".
        for name in sorted(units, key=lambda name: -len(key_words & set(words_of(name)))):
            subject = set(words_of(name)[:-1])
            fits = _fits(units[name], wanted)
            if subject:
                applies = subject <= key_words or (is_plain and fits and is_unit(units[name]))
            else:
                applies = is_plain or fits
            if applies:
                return name, units[name]
    return "", ""


def names_unit(key: str) -> bool:
    return words_of(key)[-1:] in (["unit"], ["units"])


def _named_elsewhere(place: Place) -> Iterator[str]:
    for found in (
        _NEXT_CELL.match(place.after),
        _BEFORE.search(place.before),
        _IN_KEY.search(place.before),
        _IN_TITLE.search(place.title),
        _IN_KEY.search(place.title),
    ):
        if found:
            yield found["unit"]
    for column in place.columns:
        if names_unit(column.title) and set(words_of(column.title)[:-1]) <= set(words_of(place.title)):
            yield column.cell
    # pytest-benchmark chooses one unit for each table, by its fastest row.
    if found := _OF_WHOLE_TABLE.search(place.header):
        yield found["unit"]


def _fits(unit: str, wanted: str) -> bool:
    """A unit that stands apart may belong to another number, so it counts only if it is of the right kind."""
    return not is_unit(wanted) or conversion(unit, wanted) is not None
