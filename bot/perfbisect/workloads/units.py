"""Units of time, size and rate, and the way from one to another."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from perfbisect.workloads.workload import Value

_TIME = "time"
_SIZE = "byte"
_SECONDS = {
    name: Fraction(seconds)
    for names, seconds in {
        "ps psec picosecond": "1e-12",
        "ns nsec nano nanosec nanosecond": "1e-9",
        "us usec micro microsec microsecond": "1e-6",
        "ms msec milli millisec millisecond": "1e-3",
        "s sec second": "1",
        "min minute": "60",
        "h hr hour": "3600",
        "day": "86400",
    }.items()
    for name in names.split()
}
_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_SIZE_NAME = re.compile(
    r"(?:(?P<prefix>(?i:kilo|mega|giga|tera|kibi|mebi|gibi|tebi|[kmgtp]i?)))?(?P<name>(?i:bytes?|bits?|b))"
)
_MULTIPLIERS = {
    name: Fraction(factor)
    for names, factor in {
        "k K kilo thousand": 10**3,
        "M mega million": 10**6,
        "G giga billion": 10**9,
        "T tera": 10**12,
        "P peta": 10**15,
        "Ki ki": 2**10,
        "Mi": 2**20,
        "Gi": 2**30,
        "Ti": 2**40,
    }.items()
    for name in names.split()
}
# Google Benchmark prints a slow rate as 500m/s.
_FRACTIONS = {"m": Fraction("1e-3"), "u": Fraction("1e-6"), "n": Fraction("1e-9")}
# Knowing what is counted tells the prefix of "Melem" from the first letter of "Messages".
_COUNTED = {
    name: names.split()[0]
    for names in (
        "token tok tk t",
        "operation op",
        "iteration iter it loop",
        "element elem",
        "request req",
        "query queries",
        "transaction txn tx",
        "message msg",
        "image img",
        "pixel pix px",
        "packet pkt",
        "hash hashes",
        *("flop", "frame", "item", "sample", "cycle", "tick", "cell", "row", "record", "event", "key"),
        *("call", "run", "step", "node", "point", "line", "task"),
    )
    for name in names.split()
}
_ABBREVIATED_RATE = re.compile(r"(?P<prefix>(?:[kKMGT]i?)?)(?P<name>[bB]|(?i:[tqrfip]))(?i:ps)")
_RATE_BY_ITSELF = re.compile(
    r"(?P<top>[kKMGTP]?|(?i:[kmgtp]?(?=flop)))(?:(?i:hz)|(?P<name>(?i:flop|iop)|OP)[sS])"
)


class _Term(NamedTuple):
    """One side of a unit's slash."""

    thing: str  # empty where the unit does not say what is counted, as in "k/s"
    scale: Fraction = Fraction(1)
    is_doubtful: bool = False  # its first letter may or may not be a prefix


class _Unit(NamedTuple):
    top: _Term
    bottom: _Term | None


@dataclass(frozen=True)
class Conversion:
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
    if found := conversion(value.printed_unit, value.unit):
        return found.apply(value)
    if is_unit(value.printed_unit):
        return replace(value, unit=value.printed_unit)
    return value


def in_unit_of(first: Value, value: Value) -> Value:
    """Make `value` comparable with an earlier one of its metric. Raises `ValueError` if it cannot be."""
    words = (first.printed_unit, value.printed_unit)
    if words[0] == words[1] or any(not word or word in _MULTIPLIERS for word in words):
        return value
    refusal = ValueError(f"its unit changes from `{words[0]}` to `{words[1]}`, which cannot be converted")
    if not (_exact_conversion(words[0], words[1]) and _exact_conversion(words[1], words[0])):
        if any(is_unit(word) or conversion(word, first.unit) for word in words):
            raise refusal
        return value  # Neither word is a unit; they only happen to follow the number.
    source, target = _unit_of_amount(value), _unit_of_amount(first)
    if source == target:
        return value
    found = conversion(source, target)
    if not found:
        raise refusal
    if found.inverts:
        raise ValueError(f"{refusal} until the metric's `unit` names the one that `better` speaks of")
    return replace(found.apply(value), unit=first.unit)


@lru_cache(maxsize=1024)
def is_unit(text: str) -> bool:
    """Return whether the text is a time, a size, a rate or a percentage, and so no ordinary word."""
    unit = _readings(text)[0]
    return any(term and term.thing in (_TIME, _SIZE, "%") for term in unit)


@lru_cache(maxsize=1024)
def conversion(printed: str, wanted: str) -> Conversion | None:
    """Return the way from one unit to another. A config may say "items/s" where the harness says "elem/s"."""
    if not (printed and wanted):
        return None
    if found := _exact_conversion(printed, wanted):
        return found
    source, target = _readings(printed)[0], _readings(wanted)[0]
    if not is_unit(wanted) or any(term and term.is_doubtful for term in (*source, *target)):
        return None
    return _between(_without_names(source), target)


@lru_cache(maxsize=1024)
def _exact_conversion(printed: str, wanted: str) -> Conversion | None:
    for source, target in product(_readings(printed), _readings(wanted)):
        if found := _between(source, target):
            return found
    return None


def _unit_of_amount(value: Value) -> str:
    return value.unit if conversion(value.printed_unit, value.unit) else value.printed_unit


def _prefix_of(unit: str) -> Fraction:
    top = _readings(unit)[0].top
    return Fraction(1) if top.thing == _TIME else top.scale


def _without_names(unit: _Unit) -> _Unit:
    def blank(term: _Term) -> _Term:
        return term if term.thing in (_TIME, _SIZE, "%") else _Term("?", term.scale)

    return _Unit(blank(unit.top), unit.bottom and blank(unit.bottom))


def _between(source: _Unit, target: _Unit) -> Conversion | None:
    below_source, below_target = source.bottom or _Term(""), target.bottom or _Term("")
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
    return "" in things or (source.thing == "?" and target.thing != _SIZE)


def _readings(text: str) -> list[_Unit]:
    """Return what the text could mean, the likeliest first."""
    text = re.sub("[µμ]", "u", text.strip(" ()[]"))
    top, *rest = re.split(r" ?/ ?|(?:^|[ _])per[ _]", text, maxsplit=1)
    if rest:
        tops = [_Term("", _FRACTIONS[top])] if top in _FRACTIONS else _terms(top)
        return [_Unit(*terms) for terms in product(tops, _terms(rest[0]))]
    second = _Term(_TIME)
    if rate := _ABBREVIATED_RATE.fullmatch(text):
        # The b of "kbps" is a bit, and the T of "TPS" is no prefix.
        name = {"b": "bit", "B": "B"}.get(rate["name"], "")
        return [_Unit(term, second) for term in _terms(rate["prefix"] + name)]
    if rate := _RATE_BY_ITSELF.fullmatch(text):
        prefix = _MULTIPLIERS.get(rate["top"].upper(), Fraction(1))
        return [_Unit(_Term("flop" if "flop" in text.lower() else "", prefix), second)]
    return [_Unit(term, None) for term in _terms(text)]


def _terms(text: str) -> list[_Term]:
    if text in ("", "1"):
        return [_Term("")]
    if text == "T":  # KoboldCpp's "T/s" counts tokens.
        return [_Term("token")]
    if text in _MULTIPLIERS:
        return [_Term("", _MULTIPLIERS[text])]
    prefix, _, rest = text.partition(" ")
    if prefix in _MULTIPLIERS:
        return [term._replace(scale=term.scale * _MULTIPLIERS[prefix]) for term in _terms(rest)]
    if term := _time(text) or _size(text) or _counted(text):
        return [term]
    splits = [
        (text.removeprefix(name), factor)
        for name, factor in _MULTIPLIERS.items()
        if text.startswith(name) and text != name
    ]
    for rest, factor in splits:
        if term := _counted(rest):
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
    if not (size := _SIZE_NAME.fullmatch(text)):
        return None
    prefix = (size["prefix"] or "").lower()
    base = 1024 if prefix.endswith("i") else 1000
    scale = Fraction(base ** _POWERS[prefix[0]] if prefix else 1)
    # "Mb" is bits, but who writes "mb" or "kb" means bytes.
    is_bits = size["name"].lower().startswith("bit") or (size["name"] == "b" and not text.islower())
    return _Term(_SIZE, scale / 8 if is_bits else scale)


def _counted(text: str) -> _Term | None:
    thing = _COUNTED.get(text.lower()) or _COUNTED.get(_singular(text))
    return _Term(thing) if thing else None
