"""How far an output has moved from GOOD's, measured by how far BAD's has.

An output is a list of words, some of which are numbers. Only the places in which the ends differ are looked
at, so the tolerance follows from their gap, and a change elsewhere counts for nothing.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import zip_longest
from statistics import fmean, median
from typing import NamedTuple

# A check's last line is one of these if it gives a verdict.
PASSED = "passed"
FAILED = "failed"
CRASHED = "crashed"

_WORD = re.compile(
    r"(?P<decimal>(?<![\w.])[-+]?(?:(?:\d+\.\d+|\d+(?=e[-+]\d))(?:e[-+]?\d+)?|nan|inf(?:inity)?)(?!\w|\.\d))"
    r"|(?P<integer>(?<![\w.])-?\d{1,300}(?!\w|\.\d))"
    r"|\w+(?:\.\w+)*|\S",
    re.IGNORECASE,
)
_VERSION_LABEL = re.compile(r"(?:\b(?:version|build|release|revision)\W{1,3}.|\bv)$", re.IGNORECASE)
_WITH_A_UNIT_OF_TIME = re.compile(r"[\d.]++ ?(?:[nuµm]?s|secs?|seconds|\w++/s(?:ec)?)(?![\w/^=]| ?=)")
_CLEAR_GAP = 0.001  # Decimals that are further apart than this decide, whatever words differ beside them.
_OF_THE_WIDEST = 1 / 4  # A decimal with less of the widest gap may differ by rounding alone.
_BEYOND_NOISE = 4  # A gap counts from this many times the most by which GOOD's own launches differ.
# Single and double precision leave residuals under these.
_NEAR_ZERO = 1e-5
_AS_GOOD_AS_ZERO = 1e-12
_OF_THE_LARGER_END = 0.01  # No difference is measured against less than this part of an end's number.
_LONGEST_LABEL = 12
_LINES_SHOWN = 5
_LONGEST_LINE = 200


class Rounding(NamedTuple):
    """The most by which two outputs differ when both builds are right."""

    numbers: float = 1e-5  # This is a decimal number's relative difference.
    words: float = 0  # This is the share of the other words that differ.


class _Role(Enum):
    RESULT = auto()
    TIME = auto()  # A speed is one too.
    VERSION = auto()


class _Word(NamedTuple):
    text: str
    line: int
    number: float | None
    is_decimal: bool
    role: _Role


class _Difference(NamedTuple):
    """The words of GOOD and of another output in one place. Either may lack one."""

    good: _Word | None
    other: _Word | None
    usual: float = 0  # A number near zero is measured against this, the size of the others in its line.

    @property
    def numbers(self) -> tuple[float, float] | None:
        if not self.good or not self.other or self.good.number is None or self.other.number is None:
            return None
        return self.good.number, self.other.number

    @property
    def words(self) -> list[_Word]:
        return [word for word in (self.good, self.other) if word]

    @property
    def roles(self) -> set[_Role]:
        return {word.role for word in self.words}

    @property
    def is_decimal(self) -> bool:
        return bool(self.numbers) and any(word.is_decimal for word in self.words)

    @property
    def magnitude(self) -> float:
        return max(abs(number) if math.isfinite(number) else math.inf for number in self.numbers or [1])

    def size(self, least_scale: float = 0) -> float:
        """Return a figure between 0 and 1, so that one garbage number is as far off as another."""
        if not self.numbers:
            return 1
        size = _distance(*self.numbers, max(self.usual, least_scale))
        return size if size or self.is_decimal else 1  # These checksums are too long for a float.


# A place is the index of a word in GOOD's output. Words that were put in before it are half a place earlier.
_Place = float
_Differences = Mapping[_Place, _Difference]


@dataclass(frozen=True)
class OutputGap:
    """The places in which BAD's output differs from GOOD's, and by which any other is judged."""

    good: str
    bad: str
    places: _Differences = field(default_factory=dict)
    size: float = 1  # This is on the scale of `Rounding`.
    others: _Differences = field(default_factory=dict)  # The ends clearly differ there too.
    is_unordered: bool = False  # The lines come in any order, and are sorted.

    def share_in(self, output: str) -> float | None:
        """Return the part of the gap that an output has, or None if its verdict is that of neither end."""
        if _verdict(output) not in (_verdict(self.good), _verdict(self.bad)):
            return None
        if _verdict(self.good) != _verdict(self.bad):
            return float(_verdict(output) == _verdict(self.bad))
        own = self._differences_of(output)
        return fmean(_share_of(own.get(place), whole) for place, whole in self.places.items())

    def other_line(self, before: str, after: str) -> str | None:
        """Return a line of BAD's that differs from GOOD's too, in a place where these two outputs agree."""
        sides = self._differences_of(before), self._differences_of(after)
        followed = {whole.other.line for whole in self.places.values() if whole.other}
        for place, whole in self.others.items():
            first, second = (_share_of(side.get(place), whole) for side in sides)
            if whole.other and whole.other.line not in followed and abs(first - second) < _OF_THE_WIDEST:
                return self.bad.splitlines()[whole.other.line][:_LONGEST_LINE]
        return None

    def lines_of(self, output: str) -> str:
        """Return the few lines of an output that correspond to those in which the ends differ most."""
        lines = self._in_order(output).splitlines()
        if _verdict(self.good) != _verdict(self.bad):
            shown = lines[-_LINES_SHOWN:]
        elif len(lines) == len(self.good.splitlines()):
            shown = [lines[number] for number in self._widest_lines]
        else:
            known = set(self.good.splitlines())
            shown = ([line for line in lines if line not in known] or lines)[:_LINES_SHOWN]
        return "\n".join(line[:_LONGEST_LINE] for line in shown)

    def _in_order(self, output: str) -> str:
        return _sorted(output) if self.is_unordered else output

    def _differences_of(self, output: str) -> _Differences:
        return _differences(self.good, self._in_order(output))

    @cached_property
    def _widest_lines(self) -> list[int]:
        words = _words_of(self.good)
        if not words:
            return []
        widest_first = sorted(self.places, key=lambda place: self.places[place].size(), reverse=True)
        numbers = dict.fromkeys(words[max(math.floor(place), 0)].line for place in widest_first)
        return sorted(list(numbers)[:_LINES_SHOWN])


def gap_between(goods: Sequence[str], bad: str, rounding: Rounding) -> OutputGap | None:
    """Return what sets an output apart from all of GOOD's, or None if that is rounding or noise at most."""
    if _verdict(goods[0]) != _verdict(bad):
        return OutputGap(goods[0], bad)
    # Threads print their lines in any order.
    is_unordered = len({_sorted(output) for output in goods}) < len(set(goods))
    if is_unordered:
        goods = [_sorted(output) for output in goods]
        bad = _sorted(bad)
    good = goods[0]
    lasting = _beyond_noise(goods, bad)
    word_count = max(sum(not word.is_decimal for word in _words_of(good)), 1)
    for candidates in _by_importance(lasting, rounding):
        places, size = _deciding(candidates, word_count, rounding)
        if places:
            others = {
                place: each
                for place, each in lasting.items()
                if place not in places and each.size() > max(_CLEAR_GAP, rounding.numbers)
                if each.magnitude >= _NEAR_ZERO and each.roles == {_Role.RESULT}
            }
            return OutputGap(good, bad, places, size, others, is_unordered)
    return None


def _beyond_noise(goods: Sequence[str], bad: str) -> _Differences:
    noise: dict[_Place, float] = {}
    for other in goods[1:]:
        for place, difference in _differences(goods[0], other).items():
            # A few launches cannot tell how far a time may stray.
            size = math.inf if _Role.TIME in difference.roles else difference.size()
            noise[place] = max(size, noise.get(place, 0))
    return {
        place: difference
        for place, difference in _differences(goods[0], bad).items()
        if difference.size() > _BEYOND_NOISE * noise.get(place, 0)
    }


def _by_importance(differences: _Differences, rounding: Rounding) -> list[_Differences]:
    """Return the results, and then the times and the numbers near zero, which count if no result differs."""
    results = {}
    lesser = {}
    for place, difference in differences.items():
        means_nothing = _Role.VERSION in difference.roles or difference.magnitude < _AS_GOOD_AS_ZERO
        if means_nothing and rounding.numbers:
            continue
        if difference.roles == {_Role.RESULT} and difference.magnitude >= _NEAR_ZERO:
            results[place] = difference
        else:
            lesser[place] = difference
    return [results, lesser]


def _deciding(differences: _Differences, word_count: int, rounding: Rounding) -> tuple[_Differences, float]:
    """Return the words or else the decimals that differ by more than rounding, and by how much."""
    decimals = {place: each for place, each in differences.items() if each.is_decimal}
    words = {place: each for place, each in differences.items() if not each.is_decimal}
    widest = max((each.size() for each in decimals.values()), default=0)
    if len(words) > rounding.words * word_count and widest <= max(_CLEAR_GAP, rounding.numbers):
        return words, min(len(words) / word_count, 1)
    if widest > rounding.numbers:
        wide = {place: each for place, each in decimals.items() if each.size() >= _OF_THE_WIDEST * widest}
        return wide, widest
    return {}, 0


def _share_of(own: _Difference | None, whole: _Difference) -> float:
    """Return the part of the ends' difference in one place that another output has there."""
    if not own:
        return 0
    # From 1e-16 to 4e-16 is no step on the way to 0.37, although it is most of the larger number.
    least_scale = _OF_THE_LARGER_END * min(whole.magnitude, 1)
    return min(own.size(least_scale) / whole.size(least_scale), 1)


def _sorted(output: str) -> str:
    """Return the lines in order, with any verdict still at the end."""
    lines = output.splitlines()
    count = len(lines) - bool(_verdict(output))
    return "\n".join([*sorted(lines[:count]), *lines[count:]])


def _verdict(output: str) -> str | None:
    last_line = output.rpartition("\n")[2]
    return last_line if last_line in (PASSED, FAILED, CRASHED) else None


@lru_cache(maxsize=256)
def _words_of(output: str) -> list[_Word]:
    words = []
    for number, line in enumerate(output.splitlines()):
        for match in _WORD.finditer(line):
            amount = float(match[0]) if match.lastgroup else None
            words.append(_Word(match[0], number, amount, match.lastgroup == "decimal", _role_of(match, line)))
    return words


def _role_of(word: re.Match[str], line: str) -> _Role:
    if not word[0].removeprefix("v")[:1].isdigit():
        return _Role.RESULT
    if _VERSION_LABEL.search(line[max(word.start() - _LONGEST_LABEL, 0) : word.start() + 1]):
        return _Role.VERSION
    return _Role.TIME if _WITH_A_UNIT_OF_TIME.match(line, word.start()) else _Role.RESULT


@lru_cache(maxsize=256)
def _differences(good: str, other: str) -> _Differences:
    """Return each place in which the other output differs from GOOD's."""
    words = _words_of(good)
    usual = _usual_sizes(words)
    found = {}
    for place, own, others in _aligned(words, _words_of(other)):
        if own and others and own.text == others.text:
            continue
        difference = _Difference(own, others, usual.get(own.line, 0) if own else 0)
        if difference.size():
            found[place] = difference
    return found


def _aligned(
    good: Sequence[_Word], other: Sequence[_Word]
) -> Iterator[tuple[_Place, _Word | None, _Word | None]]:
    """Yield the words that correspond, at each place. A new label must not move the numbers after it."""
    shapes = [["0" if word.number is not None else word.text for word in each] for each in (good, other)]
    if shapes[0] == shapes[1]:
        yield from zip(range(len(good)), good, other, strict=True)
        return
    for _, start, end, other_start, other_end in SequenceMatcher(None, shapes[0], shapes[1]).get_opcodes():
        pairs = zip_longest(good[start:end], other[other_start:other_end])
        for index, (own, others) in enumerate(pairs, start):
            yield index if own else end - 0.5, own, others


def _usual_sizes(words: Sequence[_Word]) -> dict[int, float]:
    """Return the size of a usual decimal in each line, against which one near zero is measured."""
    by_line: dict[int, list[float]] = {}
    for word in words:
        if word.is_decimal and word.number is not None and math.isfinite(word.number):
            by_line.setdefault(word.line, []).append(abs(word.number))
    return {line: median(sizes) for line, sizes in by_line.items() if len(sizes) > 2}


def _distance(one: float, other: float, least_scale: float) -> float:
    if one == other or (math.isnan(one) and math.isnan(other)):
        return 0
    if not (math.isfinite(one) and math.isfinite(other)):
        return 1
    return min(abs(one - other) / max(abs(one), abs(other), least_scale), 1)
