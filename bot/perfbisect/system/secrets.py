"""The one place that decides what of a command, a config or the environment may be shown.

A secret is known by the flag, variable or URL that carries it. From then on its value is hidden wherever it
turns up, as in a program's own output. Others give themselves away: see `secret_shapes`. So note the input
first, and hide at each way out: the result, the journal, a run's files, the terminal and GitHub.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from perfbisect.flags import SECRET_FLAGS, Flag, split_flags, words_of
from perfbisect.system.secret_shapes import DOUBTFUL_NAME, SECRET_NAME, Span, evident_secrets, looks_random

T = TypeVar("T")

STARS = "***"
# curl's -u me:X, but not docker's -u 1000:1000 or a URL
_LOGIN_FLAG = re.compile(r"-[uU]|--[\w-]*user")
_LOGIN = re.compile(r"([^:\s]*):(?!\1$|//|\$\(|\d{1,5}(?:/|$))(?P<password>.+)")
_SWITCH = re.compile(r"-?\d{0,6}|true|false|on|off|yes|no|none|null", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_VALUE = r"""(?P<value>'[^'\n]{1,4096}'|"[^"\n]{1,4096}"|[^\s'"&;|]{1,4096})"""
_AFTER_FLAG = re.compile(rf"(?<![\w-])(?P<name>--?\w[\w-]{{0,60}})(?=(?:=|(?:[ \t]|\\\n)+){_VALUE})")
_AFTER_NAME = re.compile(
    rf"""(?<![\w-])(?P<name>\w[\w-]{{0,60}})(?=(?:=|["']?: *)(?:(?i:Bearer|Basic|token) +)?{_VALUE})"""
)
# A shorter value may be there by chance, so it is hidden only as a word of a sentence, or after its flag.
_UNMISTAKABLE, _WORD = 8, 4
_COMMIT = re.compile("[0-9a-f]{40}(-[0-9a-f]{20})?")  # or a node at one. CI sets CACHE_KEY to a commit

_known: frozenset[str] = frozenset()


def forget_secrets() -> None:
    global _known
    _known = frozenset()


@contextmanager
def noting_for_a_while() -> Iterator[None]:
    """What is noted within the block is forgotten after it."""
    global _known
    before = _known
    try:
        yield
    finally:
        _known = before


def note_secrets(given: object, variables: Mapping[str, str] = os.environ) -> None:
    """`given`: a command as text or as words, a table of names and values, or any nest of these."""
    global _known
    found = set[str]()
    for value in _secrets_in(given):
        login = _LOGIN.fullmatch(value)
        if login and len(login["password"]) >= _WORD:
            found.add(value)
            value = login["password"]
        if named := _VARIABLE.fullmatch(value):
            value = variables.get(named[1], "")
        # llama-server takes a list of keys.
        for part in filter(None, {value, *(each for each in value.split(",") if len(each) >= _WORD)}):
            escaped = json.dumps(part)[1:-1], repr(part)[1:-1], part.replace("'", "'\"'\"'")
            found |= {part, unquote(part), quote(part, safe="", errors="replace"), *escaped}
    _known |= found


def hide(text: str) -> str:
    """Any text, such as a log or a message, without the secrets noted so far or those that plainly are."""
    return (
        _hidden(text).encode(errors="backslashreplace").decode()
    )  # a path need not be UTF-8, as a report must


def hide_in_bytes(content: bytes) -> bytes:
    """Return a file's content without secrets. All its other bytes stay as they are."""
    return _hidden(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _hidden(text: str) -> str:
    text = _USERINFO.sub(lambda found: "git@" if found[0] == "git@" else f"{STARS}@", text)
    known = _pattern(_known, len(text.split(maxsplit=1)) > 1)
    spans = [*evident_secrets(text), *_after_flags(text)]
    # The same text may repeat a value without its name.
    for value in {text[start:end] for start, end in spans}:
        if looks_random(value):
            spans += (found.span() for found in re.finditer(re.escape(value), text))
    spans += (found.span() for found in known.finditer(text))
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], STARS]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _after_flags(text: str) -> Iterator[Span]:
    for found in _AFTER_FLAG.finditer(text):
        value = found["value"].strip("'\"")
        # In prose a flag is followed by a word, which is no secret.
        login = _LOGIN.fullmatch(value)
        is_no_word = value in _known or looks_random(login["password"] if login else value)
        if is_no_word and _is_secret(found["name"], value):
            start = text.index(value, found.start("value"))
            yield start, start + len(value)


def hide_within(data: T) -> T:
    """A copy of a result, or of any nest of lists and tables, with `hide` applied to each text."""
    hidden = lru_cache(maxsize=None)(hide)

    def walk(each: Any) -> Any:
        if isinstance(each, str):
            return each if _COMMIT.fullmatch(each) else hidden(each)
        if hasattr(each, "model_copy"):  # pydantic's, which is too slow to import for --help
            fields = {name: walk(value) for name, value in vars(each).items()}
            return each if fields.items() <= vars(each).items() else each.model_copy(update=fields)
        if isinstance(each, Mapping):
            table: dict[Any, Any] = {}
            for name, value in each.items():
                shown = walk(name)
                while shown in table:  # two rows that differ only in a secret stay two
                    shown += "*"
                table[shown] = walk(value)
            return table
        return type(each)(map(walk, each)) if type(each) in (list, tuple) else each

    copy: T = walk(data)
    return copy


def without_secrets(words: Iterable[str]) -> list[str]:
    """A command's words as they may be shown."""
    words = list(words)
    note_secrets(words)
    shown = []
    for name, values, attached in split_flags(words):
        is_secret = values and _is_secret(name, values[0])
        values = [STARS if is_secret else hide(value) for value in values]
        shown.append(Flag(hide(name), values, attached))  # a pasted command may be one word
    return list(words_of(shown))


def shown_command(words: Iterable[str]) -> str:
    return shlex.join(without_secrets(words))


def without_credentials(text: str) -> str:
    return _USERINFO.sub("", text)


def _is_secret(name: str, value: str) -> bool:
    if SECRET_NAME.search(name) or (_LOGIN_FLAG.fullmatch(name) and _LOGIN.fullmatch(value)):
        return True
    is_word = name.islower() and not name.endswith("token") and re.fullmatch(r"[a-z_]{1,20}", value)
    is_path = value.startswith(("/", "~/", "./"))
    return bool(DOUBTFUL_NAME.search(name)) and not (is_word or is_path or _SWITCH.fullmatch(value))


def _secrets_in(given: object) -> Iterator[str]:
    if isinstance(given, str):
        yield from _secrets_in_text(given)
    elif isinstance(given, Mapping):
        for name, value in given.items():
            if isinstance(value, str) and _is_secret(str(name), value):
                yield value
            yield from _secrets_in(value)
    elif isinstance(given, list | tuple):
        for name, values, _ in split_flags(word for word in given if isinstance(word, str)):
            # What follows the first value may be an operand.
            meant = (*values[:1], *filter(looks_random, values[1:]))
            yield from (value for value in meant if _is_secret(name, value))
        for each in given:
            yield from _secrets_in(each)


def _secrets_in_text(text: str) -> Iterator[str]:
    for userinfo in _USERINFO.findall(text):
        user, _, password = userinfo[:-1].partition(":")
        yield from (password, user if looks_random(user) else "")
    for found in (*_AFTER_FLAG.finditer(text), *_AFTER_NAME.finditer(text)):
        name, value = found["name"], found["value"].strip("'\"")
        is_next_flag = value.startswith("-") and name not in SECRET_FLAGS
        if _is_secret(name, value) and not is_next_flag and value != STARS:
            yield value


@lru_cache(maxsize=8)
def _pattern(known: frozenset[str], in_sentence: bool) -> re.Pattern[str]:
    choices = []
    for value in sorted(known, key=len, reverse=True):
        if len(value) >= _UNMISTAKABLE:
            choices.append(re.escape(value))
        elif len(value) >= _WORD and value.lower() not in ("true", "false", "none", "null"):
            # Outside a sentence it may be a name or a verdict, unless it is the value of NAME=VALUE.
            choices.append(("(?<!\\w)" if in_sentence else "(?<==)") + re.escape(value) + r"(?!\w)")
    return re.compile("|".join(choices) or "(?!)")
