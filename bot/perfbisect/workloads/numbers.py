"""Read the number that a pattern points at: all of it, or not at all.

`[0-9.]+` stops at the comma of 1,333.08 and at the e of 1.2e3, and skips a minus sign. So the
captured text only says where the number is, and the text around it says where the number ends.
"""

import re
from decimal import Decimal

from perfbisect.config import NumberStyle

_LONGEST = 64
_GROUP_MARKS = "'’_\u00a0\u2009\u202f"
_EXPONENT = r"(?:\.?[eE][-+]?\d+)?"
_START = r"(?:(?<![\w-])[-+−])?(?:(?<![\w.])\.)?\d+"
_FIELD = re.compile(rf"{_START}(?:\.\d+|[{_GROUP_MARKS}]\d{{3}}(?!\d))*{_EXPONENT}")
_WITH_COMMAS = re.compile(rf"{_START}(?:[.,]\d+|[{_GROUP_MARKS}]\d{{3}}(?!\d))*{_EXPONENT}")
_POINT = re.compile(rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}})(?:\.\d+)?{_EXPONENT}")
_COMMA = re.compile(rf"[-+]?(?:\d+|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d+)?{_EXPONENT}")
_SPACED = re.compile(r"[1-9]\d{0,2}(?: \d{3})+(?!\d)(?:[.,]\d+)?")
_DURATION = re.compile(
    r"(?<![\w.])(?:(?P<hours>\d+) ?h ?)?(?:(?P<minutes>\d+) ?m(?:in)? ?)?"
    r"(?:(?P<seconds>\d+(?:\.\d+)?) ?s(?:ec)?)?(?<! )\b"
)
_SAY_STYLE = (
    'capture all of it and set the metric\'s `numbers` to "1,234.5" or "1.234,5", '
    'or set that to "1234.5" if these are separate fields'
)


class Printed(float):
    """A number that knows what one in its last printed place is worth."""

    extent = (0, 0)  # It starts and ends here in the text that it was read from.
    unit = ""  # This is set where the units were part of the number, as in "1m23.4s".

    def __init__(self, text: str) -> None:
        digits, _, exponent = text.lower().partition("e")
        _, _, decimals = digits.partition(".")
        self.last_digit = float(f"1e{int(exponent[:9] or 0) - len(decimals)}")


def read_number(match: re.Match[str], style: NumberStyle | None) -> Printed:
    """Return the number at the group `value`. Raise `ValueError` at text that is none, or could be two."""
    duration = _duration(match)
    if duration:
        return duration
    token = _token(match, style)
    if not token:
        raise ValueError(f"`{match['value'].strip()[:_LONGEST]}` is not a number")
    compound = _compound_around(match, token)
    if compound:
        raise ValueError(f"`{compound}` is more than a plain number; have the benchmark print one")
    ambiguous = _ambiguous_text(match, token, style)
    if ambiguous:
        raise ValueError(f"`{ambiguous}` could be read in more than one way; {_SAY_STYLE}")

    decimal_mark = "," if style == "1.234,5" else "."
    number = _readings(token[0]).get(decimal_mark)
    if number is None:
        raise ValueError(f"`{token[0]}` is not a number written as {style}")
    number.extent = token.span()
    return number


def _duration(match: re.Match[str]) -> Printed | None:
    """Read all of "1m23.4s" or "1 h 5 min", whichever part was captured."""
    start = match.start("value")
    for found in _DURATION.finditer(match.string, max(0, start - _LONGEST), start + _LONGEST):
        parts = [part for part in found.groups() if part]
        if len(parts) < 2 or not found.start() <= start < found.end():
            continue
        minutes = 60 * int(found["hours"] or 0) + int(found["minutes"] or 0)
        if found["seconds"]:
            number = Printed(str(60 * minutes + Decimal(found["seconds"])))
            number.unit = "s"
        else:
            number = Printed(str(minutes))
            number.unit = "min"
        number.extent = found.span()
        return number
    return None


def _token(match: re.Match[str], style: NumberStyle | None) -> re.Match[str] | None:
    """Return the whole number in the text that holds what was captured, or None if there is none."""
    captured = match["value"].strip().rstrip(".,")
    # `\S+` also captures a unit that follows with no space.
    with_unit = re.fullmatch(r"([-+−]?\.?\d.*?)(?:[^\W\d_]|[/%])+", captured)
    if with_unit:
        captured = with_unit[1].rstrip()
    start = match.start("value") + match["value"].index(captured)
    end = start + len(captured)

    def find(shape: re.Pattern[str]) -> re.Match[str] | None:
        tokens = shape.finditer(match.string, max(0, start - _LONGEST), start + _LONGEST * 2)
        return next((token for token in tokens if token.start() <= start < end <= token.end()), None)

    if " " in captured:
        token = find(_SPACED)
    elif style == "1234.5":
        token = find(_FIELD)
    else:
        token = find(_WITH_COMMAS)
    if token and not style and not _readings(token[0]):
        return find(_FIELD)  # What is no number in any style is a row of fields.
    return token


def _readings(token: str) -> dict[str, Printed]:
    """Return what the token is worth, for each decimal mark that it could have been written with."""
    bare = re.sub(f"[ {_GROUP_MARKS}]", "", token).replace("−", "-")
    readings = {}
    if _POINT.fullmatch(bare):
        readings["."] = Printed(bare.replace(",", ""))
    if _COMMA.fullmatch(bare):
        readings[","] = Printed(bare.replace(".", "").replace(",", "."))
    return readings


def _unmatched_sides(match: re.Match[str], token: re.Match[str]) -> tuple[str, str]:
    """Return the text on each side of the token. A side is empty where the pattern accounts for it."""
    before = ""
    if token.start() <= match.start():
        before = token.string[max(0, token.start() - 5) : token.start()]
    after = ""
    if token.end() >= match.end():
        after = token.string[token.end() : token.end() + _LONGEST]
    return before, after


def _compound_around(match: re.Match[str], token: re.Match[str]) -> str | None:
    """Return all of 1:23.45, 1m23.45 or 10⁻⁴ if the pattern sees only a part of it."""
    before, after = _unmatched_sides(match, token)
    text = token[0]
    head = re.search(r"(?<!\w)\d+[:m]$", before)
    if head:
        text = head[0] + text
    tail = re.match(r"[:m]\d[\d:.]*|⁻\w+", after)
    if tail:
        text += tail[0]
    return text if head or tail else None


def _ambiguous_text(match: re.Match[str], token: re.Match[str], style: NumberStyle | None) -> str | None:
    """Return the text that could be read in two ways, unless the metric's style settles that."""
    if style is None and _has_unclear_mark(match, token):
        return token[0]
    if style == "1234.5":
        return None
    return _with_spaced_digits(match, token)


def _has_unclear_mark(match: re.Match[str], token: re.Match[str]) -> bool:
    """Return whether a token is like 12,5 or 1,333, or has a comma that may part fields: `pp512,333.08`."""
    readings = _readings(token[0])
    if "," not in token[0]:
        return "." not in readings
    if "," in readings:
        return True
    text = token.string
    stepped_over = text[max(match.start(), token.start()) : match.start("value")]
    stepped_over += text[match.end("value") : min(match.end(), token.end())]
    previous_character = text[token.start() - 1 : token.start()]
    return "," in stepped_over or bool(re.match(r"[\w,]", previous_character))


def _with_spaced_digits(match: re.Match[str], token: re.Match[str]) -> str | None:
    """Return all of 1 333.08 if the token is a part of it. That may as well be two columns."""
    before, after = _unmatched_sides(match, token)
    candidates = [token[0] + after]
    head = re.search(r"(?<![\w.,])\d+ $", before)
    if head:
        candidates.append(head[0] + token[0])
    for text in candidates:
        spaced = _SPACED.match(text)
        if spaced and spaced.end() > len(token[0]):
            return spaced[0]
    return None
