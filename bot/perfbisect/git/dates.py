"""Dates as people write them. Git's own reader takes any text for some date, so it is not used."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta

_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_DAYS = {"day": 1, "week": 7, "month": 30, "year": 365}
_AGO = re.compile(rf"(\d{{1,4}}|a|{'|'.join(_NUMBERS)}) ?({'|'.join(_DAYS)})s? ago")
_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_MONTH_FORMATS = ("%Y-%m", "%Y/%m", "%B %Y", "%b %Y", "%Y %B", "%Y %b")


def moment(text: str, now: datetime) -> datetime | None:
    """A day means its end in UTC, so that "a week ago" names one commit all day and a run can resume."""
    words = _plain(text)
    words = {"today": "0 days ago", "yesterday": "1 day ago"}.get(words, words)
    words = re.sub(r"^last (\w+)$", r"a \1 ago", words)
    if ago := _AGO.fullmatch(words):
        count = int(ago[1]) if ago[1].isdigit() else 1 if ago[1] == "a" else _NUMBERS.index(ago[1]) + 1
        with suppress(OverflowError):
            return _end_of(now - timedelta(days=count * _DAYS[ago[2]]))
    for form in _FORMATS:
        with suppress(ValueError):
            return _end_of(datetime.strptime(words, form))
    if re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", text):
        with suppress(ValueError):
            exact = datetime.fromisoformat(re.sub(r" (?=[+-]\d)", "", text))
            return exact if exact.tzinfo else exact.replace(tzinfo=UTC)
    return None


def month(text: str) -> tuple[datetime, datetime] | None:
    """The first and the last second of a month."""
    for form in _MONTH_FORMATS:
        with suppress(ValueError, OverflowError):
            first = datetime.strptime(_plain(text), form).replace(tzinfo=UTC)
            return first, (first + timedelta(days=31)).replace(day=1) - timedelta(seconds=1)
    return None


def _plain(text: str) -> str:
    words = " ".join(re.sub(r"[.,]|(?<=\d)(st|nd|rd|th)\b", " ", text.lower()).split())
    return re.sub(r"\bsept\b", "sep", words)


def _end_of(day: datetime) -> datetime:
    return datetime.combine(day.date(), time(23, 59, 59), UTC)
