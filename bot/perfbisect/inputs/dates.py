"""Reads dates as people write them. Git's own reader takes any text for some date, so it is not used."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta

_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_COUNTS = {"a": 1} | {word: count for count, word in enumerate(_NUMBERS, 1)}
_DAYS = {"day": 1, "week": 7, "month": 30, "year": 365}
_AGO = re.compile(rf"(\d{{1,4}}|{'|'.join(_COUNTS)}) ?({'|'.join(_DAYS)})s? ago")
_NAMED_DAYS = {"today": "0 days ago", "yesterday": "1 day ago"}
_DAY_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%B %Y", "%b %Y", "%Y %B", "%Y %b")


def parse_moment(text: str, now: datetime) -> datetime | None:
    """Return the time that a date stands for, or None if the text is no date.

    A day means its end in UTC, so that "a week ago" names one commit all day and a run can resume.
    """
    words = _normalised(text)
    words = _NAMED_DAYS.get(words, words)
    words = re.sub(r"^last (\w+)$", r"a \1 ago", words)
    if ago := _AGO.fullmatch(words):
        count = _COUNTS[ago[1]] if ago[1] in _COUNTS else int(ago[1])
        with suppress(OverflowError):
            return _end_of(now - timedelta(days=count * _DAYS[ago[2]]))
    for day_format in _DAY_FORMATS:
        with suppress(ValueError):
            return _end_of(datetime.strptime(words, day_format))
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", text):
        with suppress(ValueError):
            exact = datetime.fromisoformat(re.sub(r" (?=[+-]\d)", "", text))
            return exact if exact.tzinfo else exact.replace(tzinfo=UTC)
    return None


def parse_month(text: str) -> tuple[datetime, datetime] | None:
    """Return the first and the last second of a month, or None if the text is no month."""
    for month_format in _MONTH_FORMATS:
        with suppress(ValueError, OverflowError):
            first = datetime.strptime(_normalised(text), month_format).replace(tzinfo=UTC)
            next_month = (first + timedelta(days=31)).replace(day=1)
            return first, next_month - timedelta(seconds=1)
    return None


def _normalised(text: str) -> str:
    """Return the text in lower case, without punctuation and without the endings of ordinal numbers."""
    words = " ".join(re.sub(r"[.,]|(?<=\d)(st|nd|rd|th)\b", " ", text.lower()).split())
    return re.sub(r"\bsept\b", "sep", words)


def _end_of(day: datetime) -> datetime:
    return datetime.combine(day.date(), time(23, 59, 59), UTC)
