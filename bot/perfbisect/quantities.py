"""Read and write durations, sizes and counts as people do."""

import re
from collections.abc import Sequence

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT = r"(\d+(?:\.\d+)?) *([a-z]+) *"


def parse_duration(text: str) -> float:
    """Return the seconds in `90s`, `2h` or `1h30m`. A bare number is refused: its unit would be a guess."""
    lowered = text.strip().lower()
    parts = []
    if re.fullmatch(f"(?:{_AMOUNT}){{1,4}}", lowered):
        parts = re.findall(_AMOUNT, lowered)
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write it with a unit, such as 90s, 20m or 1h30m")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 < seconds <= 365 * 86400:
        raise ValueError(f"{text!r} must be longer than zero and at most a year")
    return seconds


def parse_size(text: str) -> int:
    """Return the bytes in `500MB` or `20 GiB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it with a unit, such as 500MB or 20GB")
    amount, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    unit: int = base ** ("kmgt".index(prefix) + 1)
    return int(float(amount) * unit)


def format_size(size: float) -> str:
    """Write a number of bytes with three digits, in a unit from kB to TB."""
    for unit in ("kB", "MB", "GB"):
        size /= 1000
        if size < 999.5:  # From here on, three digits would round to 1000.
            return f"{size:.3g} {unit}"
    return f"{size / 1000:.3g} TB"


def format_clock(seconds: float) -> str:
    """Write a duration as `4:05` or `1:04:05`."""
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}:{minutes:02}:{rest:02}"
    return f"{minutes}:{rest:02}"


def format_forecast(seconds: float) -> str:
    """Write a duration with no more digits than a forecast deserves."""
    if 100 <= seconds < 3600:
        return f"{round(seconds / 60)} min"
    return format_duration(seconds)


def format_duration(seconds: float) -> str:
    """Write a duration as `45 s`, `4 min 5 s` or `1 h 4 min`."""
    whole = round(seconds)
    if whole < 100:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    return f"{whole // 3600} h {whole % 3600 // 60} min"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 build" or "2 launches"."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith("ch") else "s"
    return f"{count} {noun}{ending}"


def first_few(names: Sequence[str], most: int) -> str:
    """Write the first `most` names and count the rest, as in `a, b and 3 more`."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text
