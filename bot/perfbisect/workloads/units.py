"""Recognise units of time, size and rate as benchmarks print them, and convert between them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeVar

from perfbisect.workloads.workload import Value

_TIME = "time"
_SIZE = "byte"
_ANYTHING_COUNTED = "?"
_MEASURES = (_TIME, _SIZE, "%")  # No ordinary word is mistaken for these.
_Meaning = TypeVar("_Meaning")


def _by_spelling(meanings: Mapping[str, _Meaning]) -> dict[str, _Meaning]:
    """Expand a table whose keys each list several spellings, parted by spaces."""
    expanded: dict[str, _Meaning] = {}
    for spellings, meaning in meanings.items():
        expanded |= dict.fromkeys(spellings.split(), meaning)
    return expanded


_SECONDS = _by_spelling(
    {
        "ps psec picosecond": Fraction("1e-12"),
        "ns nsec nano nanosec nanosecond": Fraction("1e-9"),
        "us usec micro microsec microsecond": Fraction("1e-6"),
        "ms msec milli millisec millisecond": Fraction("1e-3"),
        "s sec second": Fraction(1),
        "min minute": Fraction(60),
        "h hr hour": Fraction(3600),
        "day": Fraction(86400),
    }
)
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_SIZE_NAME = re.compile(
    r"(?:(?P<prefix>(?i:kilo|mega|giga|tera|kibi|mebi|gibi|tebi|[kmgtp]i?)))?(?P<name>(?i:bytes?|bits?|b))"
)
_MULTIPLIERS = _by_spelling(
    {
        "k K kilo thousand": Fraction(10**3),
        "M mega million": Fraction(10**6),
        "G giga billion": Fraction(10**9),
        "T tera": Fraction(10**12),
        "P peta": Fraction(10**15),
        "Ki ki": Fraction(2**10),
        "Mi": Fraction(2**20),
        "Gi": Fraction(2**30),
        "Ti": Fraction(2**40),
    }
)
# Google Benchmark prints a slow rate as 500m/s.
_FRACTIONS = {"m": Fraction("1e-3"), "u": Fraction("1e-6"), "n": Fraction("1e-9")}
# Knowing what is counted tells the prefix of "Melem" from the first letter of "Messages".
_ABBREVIATIONS = _by_spelling(
    {
        "tok tk t": "token",
        "op": "operation",
        "iter it loop": "iteration",
        "elem": "element",
        "req": "request",
        "queries": "query",
        "txn tx": "transaction",
        "msg": "message",
        "img": "image",
        "pix px": "pixel",
        "pkt": "packet",
        "hashes": "hash",
    }
)
_NEVER_ABBREVIATED = (
    "flop frame item sample cycle tick cell row record event key call run step node point line task"
)
_COUNTED = {*_ABBREVIATIONS.values(), *_NEVER_ABBREVIATED.split()}
_ABBREVIATED_RATE = re.compile(r"(?P<prefix>(?:[kKMGT]i?)?)(?P<name>[bB]|(?i:[tqrfip]))(?i:ps)")
_RATE_BY_ITSELF = re.compile(
    r"(?P<top>[kKMGTP]?|(?i:[kmgtp]?(?=flop)))(?:(?i:hz)|(?P<name>(?i:flop|iop)|OP)[sS])"
)


class _Term(NamedTuple):
    """One side of a unit's slash."""

    thing: str  # This is empty where the unit does not say what is counted, as in "k/s".
    scale: Fraction = Fraction(1)
    is_doubtful: bool = False  # Its first letter may or may not be a prefix.


class _Unit(NamedTuple):
    top: _Term
    bottom: _Term | None


@dataclass(frozen=True)
class Conversion:
    """The way from one unit to another. It inverts a time for each item into a rate, or the reverse."""

    factor: Fraction
    inverts: bool = False

    def apply(self, value: Value) -> Value:
        """Convert a positive amount, together with the worth of its last digit."""
        if self.inverts:
            amount = self.factor.numerator / (value.amount * self.factor.denominator)
            return replace(value, amount=amount, last_digit=amount * value.last_digit / value.amount)
        return replace(value, amount=self._scaled(value.amount), last_digit=self._scaled(value.last_digit))

    def _scaled(self, amount: float) -> float:
        return amount * self.factor.numerator / self.factor.denominator


def in_metric_unit(value: Value) -> Value:
    """Convert a value from its printed unit. One that measures something else keeps its own unit."""
    if not value.printed_unit:
        return value
    if value.printed_unit in _MULTIPLIERS:
        # After 900 comes 1.2k, with no unit after either.
        factor = _MULTIPLIERS[value.printed_unit] / _prefix_of(value.unit)
        return Conversion(factor).apply(value)
    found = conversion(value.printed_unit, value.unit)
    if found:
        return found.apply(value)
    if is_unit(value.printed_unit):
        return replace(value, unit=value.printed_unit)
    return value


def in_unit_of(first: Value, value: Value) -> Value:
    """Make `value` comparable with an earlier one of its metric. Raise `ValueError` if it cannot be."""
    old = first.printed_unit
    new = value.printed_unit
    if old == new or any(not word or word in _MULTIPLIERS for word in (old, new)):
        return value
    refusal = f"its unit changes from `{old}` to `{new}`, which cannot be converted"
    if not (_exact_conversion(old, new) and _exact_conversion(new, old)):
        if any(is_unit(word) or conversion(word, first.unit) for word in (old, new)):
            raise ValueError(refusal)
        return value  # Neither word is a unit; they only happen to follow the number.
    source = _unit_of_amount(value)
    target = _unit_of_amount(first)
    if source == target:
        return value
    found = conversion(source, target)
    if not found:
        raise ValueError(refusal)
    if found.inverts:
        raise ValueError(f"{refusal} until the metric's `unit` names the one that `better` speaks of")
    return replace(found.apply(value), unit=first.unit)


@lru_cache(maxsize=1024)
def is_unit(text: str) -> bool:
    """Return whether the text is a time, a size, a rate or a percentage, and so no ordinary word."""
    unit = _meanings(text)[0]
    return any(term and term.thing in _MEASURES for term in unit)


@lru_cache(maxsize=1024)
def conversion(printed: str, wanted: str) -> Conversion | None:
    """Return the way from one unit to another, or None if there is none."""
    if not (printed and wanted):
        return None
    exact = _exact_conversion(printed, wanted)
    if exact:
        return exact
    # A config may say "items/s" where the harness says "elem/s".
    source = _meanings(printed)[0]
    target = _meanings(wanted)[0]
    if not is_unit(wanted) or any(term and term.is_doubtful for term in (*source, *target)):
        return None
    return _between(_without_names(source), target)


@lru_cache(maxsize=1024)
def _exact_conversion(printed: str, wanted: str) -> Conversion | None:
    for source, target in product(_meanings(printed), _meanings(wanted)):
        found = _between(source, target)
        if found:
            return found
    return None


def _unit_of_amount(value: Value) -> str:
    """Return the unit that a value's amount is in, after `in_metric_unit` has converted what it could."""
    return value.unit if conversion(value.printed_unit, value.unit) else value.printed_unit


def _prefix_of(unit: str) -> Fraction:
    top = _meanings(unit)[0].top
    return Fraction(1) if top.thing == _TIME else top.scale


def _without_names(unit: _Unit) -> _Unit:
    """Forget what a unit counts, so that "elem/s" matches "items/s"."""

    def unnamed(term: _Term) -> _Term:
        return term if term.thing in _MEASURES else _Term(_ANYTHING_COUNTED, term.scale)

    return _Unit(unnamed(unit.top), unnamed(unit.bottom) if unit.bottom else None)


def _between(source: _Unit, target: _Unit) -> Conversion | None:
    below_source = source.bottom or _Term("")
    below_target = target.bottom or _Term("")
    if _alike(source.top, target.top) and _alike(below_source, below_target):
        factor = source.top.scale / target.top.scale
        if source.bottom and target.bottom:
            factor *= below_target.scale / below_source.scale
        return Conversion(factor)
    # "s/it" turns into "it/s". A plain time does not, since it need not be that of one item.
    is_timed = _TIME in (source.top.thing, below_source.thing)
    if is_timed and source.bottom and _alike(source.top, below_target) and _alike(below_source, target.top):
        factor = below_source.scale * below_target.scale / (source.top.scale * target.top.scale)
        return Conversion(factor, inverts=True)
    return None


def _alike(source: _Term, target: _Term) -> bool:
    things = (source.thing, target.thing)
    if source.thing == target.thing:
        return True
    if _TIME in things or "%" in things:
        return False
    return "" in things or (source.thing == _ANYTHING_COUNTED and target.thing != _SIZE)


def _meanings(text: str) -> list[_Unit]:
    """Return what the text could mean, the likeliest first."""
    text = re.sub("[µμ]", "u", text.strip(" ()[]"))
    top, *rest = re.split(r" ?/ ?|(?:^|[ _])per[ _]", text, maxsplit=1)
    if rest:
        tops = [_Term("", _FRACTIONS[top])] if top in _FRACTIONS else _terms(top)
        return [_Unit(*terms) for terms in product(tops, _terms(rest[0]))]
    second = _Term(_TIME)
    rate = _ABBREVIATED_RATE.fullmatch(text)
    if rate:
        # The b of "kbps" is a bit, and the T of "TPS" is no prefix.
        name = {"b": "bit", "B": "B"}.get(rate["name"], "")
        return [_Unit(term, second) for term in _terms(rate["prefix"] + name)]
    rate = _RATE_BY_ITSELF.fullmatch(text)
    if rate:
        prefix = _MULTIPLIERS.get(rate["top"].upper(), Fraction(1))
        thing = "flop" if "flop" in text.lower() else ""
        return [_Unit(_Term(thing, prefix), second)]
    return [_Unit(term, None) for term in _terms(text)]


def _terms(text: str) -> list[_Term]:
    """Return what one side of a slash could mean, the likeliest first."""
    if text in ("", "1"):
        return [_Term("")]
    if text == "T":  # "T/s" counts tokens.
        return [_Term("token")]
    if text in _MULTIPLIERS:
        return [_Term("", _MULTIPLIERS[text])]
    prefix, _, rest = text.partition(" ")
    if prefix in _MULTIPLIERS:
        return [term._replace(scale=term.scale * _MULTIPLIERS[prefix]) for term in _terms(rest)]
    for read in (_time, _size, _counted):
        term = read(text)
        if term:
            return [term]
    splits = [
        (text.removeprefix(name), factor)
        for name, factor in _MULTIPLIERS.items()
        if text.startswith(name) and text != name
    ]
    for rest, factor in splits:
        term = _counted(rest)
        if term:
            return [term._replace(scale=factor)]
    whole = _Term(_singular(text), is_doubtful=bool(splits))
    return [whole, *(_Term(_singular(rest), factor) for rest, factor in splits)]


def _singular(name: str) -> str:
    return name.lower().removesuffix("s") or name


def _time(text: str) -> _Term | None:
    name = "min" if text == "m" else text.lower()
    if name not in _SECONDS and len(name) > 2:
        name = _singular(name)
    # Capitals of one letter are more often a column's value than a time.
    if name in _SECONDS and text not in ("H", "S"):
        return _Term(_TIME, _SECONDS[name])
    return None


def _size(text: str) -> _Term | None:
    size = _SIZE_NAME.fullmatch(text)
    if not size:
        return None
    prefix = (size["prefix"] or "").lower()
    base = 1024 if prefix.endswith("i") else 1000
    scale = Fraction(base ** _POWERS[prefix[0]] if prefix else 1)
    # "Mb" is bits, but who writes "mb" or "kb" means bytes.
    is_bits = size["name"].lower().startswith("bit") or (size["name"] == "b" and not text.islower())
    return _Term(_SIZE, scale / 8 if is_bits else scale)


def _counted(text: str) -> _Term | None:
    for name in (text.lower(), _singular(text)):
        thing = _ABBREVIATIONS.get(name, name)
        if thing in _COUNTED:
            return _Term(thing)
    return None
