"""How far an output has moved from GOOD's, measured by how far BAD's has.

An output is a list of words, some of which are numbers. Only the places in which the ends differ are looked
at, so the tolerance follows from their gap, and a change elsewhere counts for nothing.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from itertools import zip_longest
from statistics import median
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
_CLEAR_GAP = 0.001  # Decimals that are further apart than this decide, whatever words differ beside them.
_OF_THE_WIDEST = 1 / 4  # A decimal with less of the widest gap may differ by rounding alone.
_BEYOND_NOISE = 4  # A gap counts from this many times the most by which GOOD's own launches differ.
_LINES_SHOWN = 5
_LONGEST_LINE = 200


class Rounding(NamedTuple):
    """The most by which two outputs differ when both builds are right."""

    numbers: float = 1e-5  # This is a decimal number's relative difference.
    words: float = 0  # This is the share of the other words that differ.


class _Word(NamedTuple):
    text: str
    line: int
    number: float | None
    is_decimal: bool


class _Difference(NamedTuple):
    size: float  # It is between 0 and 1, so that one garbage figure is as far off as another.
    is_decimal: bool


# A place is the index of a word in GOOD's output. Words that were put in before it are half a place earlier.
_Place = float


@dataclass(frozen=True)
class OutputGap:
    """The places in which BAD's output differs from GOOD's, with the size of each difference."""

    good: str
    bad: str
    sizes: Mapping[_Place, float]
    size: float = 1  # This is on the scale of `Rounding`.

    def share_in(self, output: str) -> float | None:
        """Return the part of the gap that an output has, or None if its verdict is that of neither end."""
        if _verdict(output) not in (_verdict(self.good), _verdict(self.bad)):
            return None
        if _verdict(self.good) != _verdict(self.bad):
            return float(_verdict(output) == _verdict(self.bad))
        own = _differences(self.good, output)
        shares = [min(own[place].size / size, 1) for place, size in self.sizes.items() if place in own]
        return sum(shares) / len(self.sizes)

    def lines_of(self, output: str) -> str:
        """Return the few lines of an output that correspond to those in which the ends differ most."""
        lines = output.splitlines()
        if _verdict(self.good) != _verdict(self.bad):
            shown = lines[-_LINES_SHOWN:]
        elif len(lines) == len(self.good.splitlines()):
            shown = [lines[number] for number in self._widest_lines]
        else:
            known = set(self.good.splitlines())
            shown = ([line for line in lines if line not in known] or lines)[:_LINES_SHOWN]
        return "\n".join(line[:_LONGEST_LINE] for line in shown)

    @cached_property
    def _widest_lines(self) -> list[int]:
        words = _words_of(self.good)
        if not words:
            return []
        widest_first = sorted(self.sizes, key=self.sizes.__getitem__, reverse=True)
        numbers = dict.fromkeys(words[max(math.floor(place), 0)].line for place in widest_first)
        return sorted(list(numbers)[:_LINES_SHOWN])


def gap_between(goods: Sequence[str], bad: str, rounding: Rounding) -> OutputGap | None:
    """Return what sets an output apart from all of GOOD's, or None if that is rounding or noise at most."""
    good = goods[0]
    if _verdict(good) != _verdict(bad):
        return OutputGap(good, bad, {})
    noise: dict[_Place, float] = {}
    for other in goods[1:]:
        for place, difference in _differences(good, other).items():
            noise[place] = max(difference.size, noise.get(place, 0))

    decimals: dict[_Place, float] = {}
    words: dict[_Place, float] = {}
    for place, difference in _differences(good, bad).items():
        if difference.size > _BEYOND_NOISE * noise.get(place, 0):
            (decimals if difference.is_decimal else words)[place] = difference.size

    widest = max(decimals.values(), default=0)
    word_count = sum(not word.is_decimal for word in _words_of(good))
    if len(words) > rounding.words * word_count and widest <= max(_CLEAR_GAP, rounding.numbers):
        return OutputGap(good, bad, words, min(len(words) / max(word_count, 1), 1))
    if widest > rounding.numbers:
        wide = {place: size for place, size in decimals.items() if size >= _OF_THE_WIDEST * widest}
        return OutputGap(good, bad, wide, widest)
    return None


def _verdict(output: str) -> str | None:
    last_line = output.rpartition("\n")[2]
    return last_line if last_line in (PASSED, FAILED, CRASHED) else None


@lru_cache(maxsize=256)
def _words_of(output: str) -> list[_Word]:
    words = []
    for number, line in enumerate(output.splitlines()):
        for match in _WORD.finditer(line):
            amount = float(match[0]) if match.lastgroup else None
            words.append(_Word(match[0], number, amount, match.lastgroup == "decimal"))
    return words


@lru_cache(maxsize=256)
def _differences(good: str, other: str) -> dict[_Place, _Difference]:
    """Return each place in which the other output differs from GOOD's."""
    words = _words_of(good)
    usual = _usual_sizes(words)
    found = {}
    for place, own, others in _aligned(words, _words_of(other)):
        if not own or not others or own.number is None or others.number is None:
            if not own or not others or own.text != others.text:
                found[place] = _Difference(1, is_decimal=False)
            continue
        size = _distance(own.number, others.number, usual.get(own.line, 0))
        is_decimal = own.is_decimal or others.is_decimal
        if not is_decimal and not size and own.text != others.text:
            size = 1  # These checksums are too long for a float.
        if size:
            found[place] = _Difference(size, is_decimal)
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
