"""A line of a report before it has a format. No text in it is trusted: each format escapes all of it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from perfbisect.report.escape import one_line, spans

MAX_NAME = 200


@dataclass(frozen=True)
class Fragment:
    """Text in one style. `url` comes from `Names`, which checks it."""

    text: str
    code: bool = False
    strong: bool = False
    url: str | None = None


# A plain string is a sentence, in which `backticks` mark code.
Line = str | Fragment | Sequence["Line"]


def literal(text: str, url: str | None = None) -> Fragment:
    """A name, a subject or a flag, shown exactly."""
    return Fragment(one_line(text, MAX_NAME), code=True, url=url)


def strong(text: str) -> Fragment:
    return Fragment(text, strong=True)


def fragments(line: Line) -> Iterator[Fragment]:
    if isinstance(line, str):
        yield from (Fragment(text, code=quoted) for text, quoted in spans(line))
    elif isinstance(line, Fragment):
        yield line
    else:
        for part in line:
            yield from fragments(part)


def series(items: Iterable[Line], separator: str = ", ", most: int = 12) -> list[Line]:
    """The items with a separator between them, and a count of those past `most`."""
    every = list(items)
    parts = [part for item in every[:most] for part in (separator, item)][1:]
    return [*parts, f" and {len(every) - most} more"] if len(every) > most else parts


def capped(items: Sequence[Line], most: int = 12) -> list[Line]:
    return [*items[:most], f"… and {len(items) - most} more."] if len(items) > most else list(items)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
