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

    span = (0, 0)  # where it stands in the text that it was read from
    unit = ""  # where reading it took its units in, as with "1m23.4s"

    def __init__(self, text: str) -> None:
        digits, _, exponent = text.lower().partition("e")
        self.last_digit = float(f"1e{int(exponent[:9] or 0) - len(digits.partition('.')[2])}")


def read_number(match: re.Match[str], style: NumberStyle | None) -> Printed:
    """The number at the group `value`. A `ValueError` names text that is no number, or could be two."""
    if duration := _duration(match):
        return duration
    token = _token(match, style)
    if not token:
        raise ValueError(f"`{match['value'].strip()[:_LONGEST]}` is not a number")
    if whole := _with_scale(match, token):
        raise ValueError(f"`{whole}` is more than a plain number; have the benchmark print one")
    readings = _readings(token[0])
    doubt = None if style else _with_unclear_mark(match, token, readings)
    if style != "1234.5" and (doubt := doubt or _with_spaced_digits(match, token)):
        raise ValueError(f"`{doubt}` could be read in more than one way; {_SAY_STYLE}")
    decimal_mark = style[-2] if style else "."
    if decimal_mark not in readings:
        raise ValueError(f"`{token[0]}` is not a number written as {style}")
    number = readings[decimal_mark]
    number.span = token.span()
    return number


def _duration(match: re.Match[str]) -> Printed | None:
    """Read all of "1m23.4s" or "1 h 5 min", whichever part was captured."""
    start = match.start("value")
    for found in _DURATION.finditer(match.string, max(0, start - _LONGEST), start + _LONGEST):
        if found.start() <= start < found.end() and sum(map(bool, found.groups())) > 1:
            minutes = 60 * int(found["hours"] or 0) + int(found["minutes"] or 0)
            number = Printed(str(60 * minutes + Decimal(found["seconds"]) if found["seconds"] else minutes))
            number.span = found.span()
            number.unit = "s" if found["seconds"] else "min"
            return number
    return None


def _token(match: re.Match[str], style: NumberStyle | None) -> re.Match[str] | None:
    """The number in the text that holds what was captured."""
    core = match["value"].strip().rstrip(".,")
    # `\S+` also captures a unit that follows with no space.
    if with_unit := re.fullmatch(r"([-+−]?\.?\d.*?)(?:[^\W\d_]|[/%])+", core):
        core = with_unit[1].rstrip()
    start = match.start("value") + match["value"].index(core)
    end = start + len(core)

    def find(shape: re.Pattern[str]) -> re.Match[str] | None:
        tokens = shape.finditer(match.string, max(0, start - _LONGEST), start + _LONGEST * 2)
        return next((token for token in tokens if token.start() <= start < end <= token.end()), None)

    token = find(_SPACED if " " in core else _FIELD if style == "1234.5" else _WITH_COMMAS)
    # What is no number in any style is a row of fields.
    return find(_FIELD) if token and not style and not _readings(token[0]) else token


def _readings(token: str) -> dict[str, Printed]:
    """What the token is worth, by the decimal mark that it could have been written with."""
    bare = re.sub(f"[ {_GROUP_MARKS}]", "", token).replace("−", "-")
    readings = {}
    if _POINT.fullmatch(bare):
        readings["."] = Printed(bare.replace(",", ""))
    if _COMMA.fullmatch(bare):
        readings[","] = Printed(bare.replace(".", "").replace(",", "."))
    return readings


def _around(match: re.Match[str], token: re.Match[str]) -> tuple[str, str]:
    """The text on each side of the token, unless the pattern goes on there and so accounts for it."""
    before = token.string[max(0, token.start() - 5) : token.start()]
    after = token.string[token.end() : token.end() + _LONGEST]
    return before * (token.start() <= match.start()), after * (token.end() >= match.end())


def _with_scale(match: re.Match[str], token: re.Match[str]) -> str | None:
    """1:23.45, 1m23.45 and 10⁻⁴, of which the pattern sees only a part."""
    before, after = _around(match, token)
    head = re.search(r"(?<!\w)\d+[:m]$", before)
    tail = re.match(r"[:m]\d[\d:.]*|⁻\w+", after)
    return f"{head[0] if head else ''}{token[0]}{tail[0] if tail else ''}" if head or tail else None


def _with_unclear_mark(
    match: re.Match[str], token: re.Match[str], readings: dict[str, Printed]
) -> str | None:
    """12,5 and 1,333; and a comma that may part two fields, as in `pp512,333.08`."""
    if "," not in token[0]:
        return None if "." in readings else token[0]
    text = token.string
    stepped_over = text[max(match.start(), token.start()) : match.start("value")]
    stepped_over += text[match.end("value") : min(match.end(), token.end())]
    in_a_row = "," in stepped_over or re.match(r"[\w,]", text[token.start() - 1 : token.start()])
    return token[0] if "," in readings or in_a_row else None


def _with_spaced_digits(match: re.Match[str], token: re.Match[str]) -> str | None:
    """1 333.08, which may as well be two columns."""
    before, after = _around(match, token)
    head = re.search(r"(?<![\w.,])\d+ $", before)
    for text in (token[0] + after, head[0] + token[0] if head else ""):
        if (spaced := _SPACED.match(text)) and spaced.end() > len(token[0]):
            return spaced[0]
    return None
