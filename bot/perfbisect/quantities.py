"""Durations and sizes as people write them."""

import re

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_AMOUNT = r"(\d+(?:\.\d+)?) *([a-z]+) *"


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `2h` or `1h30m`. A bare number is refused: its unit would be a guess."""
    lowered = text.strip().lower()
    parts = re.findall(_AMOUNT, lowered) if re.fullmatch(f"(?:{_AMOUNT}){{1,4}}", lowered) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration; write it with a unit, such as 90s, 20m or 1h30m")
    seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    if not 0 < seconds <= 365 * 86400:
        raise ValueError(f"{text!r} must be longer than zero and at most a year")
    return seconds


def parse_size(text: str) -> int:
    """Bytes in `500MB` or `20 GiB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt])(i?)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it with a unit, such as 500MB or 20GB")
    unit: int = (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1)
    return int(float(match[1]) * unit)


def format_size(size: float) -> str:
    power = min(max(len(str(round(size * 1.0005))) - 1, 3) // 3, 4)
    return f"{size / 1000**power:.3g} {' kMGT'[power]}B"


def format_clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def format_forecast(seconds: float) -> str:
    """No more digits than a forecast deserves."""
    return f"{round(seconds / 60)} min" if 100 <= seconds < 3600 else format_duration(seconds)


def format_duration(seconds: float) -> str:
    whole = round(seconds)
    if whole < 100:
        return f"{whole} s"
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    return f"{whole // 3600} h {whole % 3600 // 60} min"
