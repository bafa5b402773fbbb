"""Read the number that a pattern points at: all of it, or not at all.

`[0-9.]+` stops at the comma of 1,333.08 and at the e of 1.2e3, and skips a minus sign. So the
captured text only says where the number is, and the text around it says where the number ends.
"""

import re

from perfbisect.config.workload import NumberStyle

_LONGEST = 64
_GROUP_MARKS = "'’_\u00a0\u2009\u202f"
_EXPONENT = r"(?:\.?[eE][-+]?\d+)?"
_START = r"(?:(?<![\w-])[-+−])?(?:(?<![\w.])\.)?\d+"
_FIELD = re.compile(rf"{_START}(?:\.\d+|[{_GROUP_MARKS}]\d{{3}}(?!\d))*{_EXPONENT}")
_WITH_COMMAS = re.compile(rf"{_START}(?:[.,]\d+|[{_GROUP_MARKS}]\d{{3}}(?!\d))*{_EXPONENT}")
_POINT = re.compile(rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:,\d{{2,3}})*,\d{{3}})(?:\.\d+)?{_EXPONENT}")
_COMMA = re.compile(rf"[-+]?(?:\d+|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d+)?{_EXPONENT}")
_SAY_STYLE = 'set the metric\'s `numbers` to "1,234.5", "1.234,5", or "1234.5" if these are separate fields'


def read_number(match: re.Match[str], style: NumberStyle | None) -> float:
    """The number at the group `value`. A `ValueError` names text that is no number, or could be two."""
    captured = match["value"]
    core = captured.strip().rstrip(".,")
    start = match.start("value") + captured.index(core)
    text, end = match.string, start + len(core)
    token = _token_at(_FIELD if style == "1234.5" else _WITH_COMMAS, text, start, end)
    if token and style is None and not _readings(token[0]):
        token = _token_at(_FIELD, text, start, end)  # no number in any style, so a row of fields
    if not token:
        raise ValueError(f"`{captured.strip()[:_LONGEST]}` is not a number")

    readings = _readings(token[0])
    if style:
        mark = style[-2]
        if mark not in readings:
            raise ValueError(f"`{token[0]}` is not a number written as {style}")
        return readings[mark]
    if doubt := _doubt(match, token, readings):
        raise ValueError(f"`{doubt}` could be read in more than one way; {_SAY_STYLE}")
    if token.end() >= match.end() and re.match(r"[kKMGT]\b(?!/)", text[token.end() : token.end() + 2]):
        raise ValueError(f"`{token[0]}{text[token.end()]}` has a multiplier; put it in the pattern")
    return readings["."]


def _token_at(shape: re.Pattern[str], text: str, start: int, end: int) -> re.Match[str] | None:
    tokens = shape.finditer(text, max(0, start - _LONGEST), start + _LONGEST * 2)
    return next((token for token in tokens if token.start() <= start < end <= token.end()), None)


def _readings(token: str) -> dict[str, float]:
    """What the token is worth, by the decimal mark that it could have been written with."""
    bare = re.sub(f"[{_GROUP_MARKS}]", "", token).replace("−", "-")
    readings = {}
    if _POINT.fullmatch(bare) and not re.search(r"\.\d+\.", bare):
        readings["."] = float(bare.replace(",", ""))
    if _COMMA.fullmatch(bare):
        readings[","] = float(bare.replace(".", "").replace(",", "."))
    return readings


def _doubt(match: re.Match[str], token: re.Match[str], readings: dict[str, float]) -> str | None:
    """The text that has a second reading, if there is any."""
    before = token.string[max(0, token.start() - 5) : token.start()]
    after = token.string[token.end() : token.end() + _LONGEST]
    if "." not in readings:
        return token[0]
    if "," in token[0]:
        left = token.string[max(match.start(), token.start()) : match.start("value")]
        right = token.string[match.end("value") : min(match.end(), token.end())]
        # A comma that the pattern steps over, or one in a row such as `pp512,333.08`, may part two fields.
        in_a_row = "," in left + right or re.search(r"[\w,]$", before)
        return token[0] if "," in readings or in_a_row else None
    # 1 333.08, unless the pattern accounts for the other half.
    rest = re.match(r"( \d{3})+(?!\d)([.,]\d+)?", after)
    if rest and token.end() >= match.end() and re.fullmatch(r"[1-9]\d{0,2}", token[0]):
        return token[0] + rest[0]
    head = re.search(r"(?<![\w.,])[1-9]\d{0,2} $", before)
    if head and token.start() <= match.start() and re.match(r"\d{3}(?!\d)", token[0]):
        return head[0] + token[0]
    return None
