"""Another program's arguments, as flags with their values."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# Whatever follows one of these is its value, even if it starts with a hyphen.
SECRET_FLAGS = ("--api-key", "--hf-token", "-hft", "--password", "--adminpassword", "--hordekey")


class Flag(NamedTuple):
    name: str  # empty for words that follow no flag
    values: list[str]
    attached: bool = False  # written as NAME=VALUE


def is_flag(word: str) -> bool:
    return bool(re.match(r"--?\w", word)) and not re.fullmatch(r"-\d[\d.,e+-]*", word)


def split_flags(words: Iterable[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        is_secret = flags and flags[-1].name in SECRET_FLAGS and not flags[-1].values
        if is_flag(word) and not is_secret:
            name, *values = word.split("=", 1)
            flags.append(Flag(name, values, bool(values)))
        elif flags:
            flags[-1].values.append(word)
        else:
            flags.append(Flag("", [word]))
    return flags


def words_of(flags: Iterable[Flag]) -> tuple[str, ...]:
    words: list[str] = []
    for name, values, attached in flags:
        words += [f"{name}={values[0]}", *values[1:]] if attached else [name, *values] if name else values
    return tuple(words)
