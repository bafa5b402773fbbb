"""The one place that decides what of a command, a config or the environment may be shown.

A secret is known by the flag, variable or URL that carries it. From then on its value is hidden wherever it
turns up, as in a program's own output. So note the input first, and hide at each way out.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from perfbisect.flags import SECRET_FLAGS, Flag, split_flags, words_of

T = TypeVar("T")

STARS = "***"
_ALWAYS = re.compile(
    r"((api|auth|access|admin|horde|hf|private|secret|license).?(key|token)s?|pass(wo?r?d?|phrase)|secret"
    r"|credentials?|authorization|hordec\w*|hordeke?|^-hft|^--token)$",
    re.IGNORECASE,
)
# These also name harmless things: --sort-key name, --eos-token 2.
_MAYBE = re.compile(r"(^|[-_.])(key|token|auth|pass|pat|bearer|cookie|sig|signature)$", re.IGNORECASE)
# curl's -u me:X, but not docker's -u 1000:1000 or a URL
_LOGIN_FLAG = re.compile(r"-[uU]|--[\w-]*user")
_LOGIN = re.compile(r"([^:\s]*):(?!\1$|//|\$\(|\d{1,5}(?:/|$))(?P<password>.+)")
_SWITCH = re.compile(r"-?\d{0,6}|true|false|on|off|yes|no|none|null", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_ISSUED = re.compile(r"\b(hf_|gh[pousr]_|github_pat_)\w{30,}")
_VALUE = r"""(?P<value>'[^'\n]{1,4096}'|"[^"\n]{1,4096}"|[^\s'"&;|]{1,4096})"""
_AFTER_FLAG = re.compile(rf"(?<![\w-])(?P<name>--?\w[\w-]{{0,60}})(?=(?:=|(?:[ \t]|\\\n)+){_VALUE})")
_AFTER_NAME = re.compile(
    rf"""(?<![\w-])(?P<name>\w[\w-]{{0,60}})(?=(?:=|["']?: *)(?:(?i:Bearer|Basic|token) +)?{_VALUE})"""
)
# A shorter value may be there by chance, so it is hidden only as a word of a sentence, or after its flag.
_UNMISTAKABLE, _WORD = 8, 4
_FROM_GIT = ("commits", "diff")  # public already, so stars there would give the secret away
_COMMIT = re.compile("[0-9a-f]{40}")  # CI sets variables such as CACHE_KEY to one

_known: frozenset[str] = frozenset()


def forget_secrets() -> None:
    global _known
    _known = frozenset()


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
    text = _ISSUED.sub(
        STARS, _USERINFO.sub(lambda found: "git@" if found[0] == "git@" else f"{STARS}@", text)
    )
    parts, done = [], 0
    for found in _AFTER_FLAG.finditer(text):
        value, (start, end) = found["value"].strip("'\""), found.span("value")
        # In prose a flag is followed by a word, which is no secret.
        if start >= done and (value in _known or _looks_random(value)) and _is_secret(found["name"], value):
            parts += [text[done:start], found["value"].replace(value, STARS)]
            done = end
    text = "".join([*parts, text[done:]])
    text = _pattern(_known, len(text.split(maxsplit=1)) > 1).sub(STARS, text)
    return text.encode(errors="backslashreplace").decode()  # a path need not be UTF-8, as a report must


def hide_within(data: T) -> T:
    """A copy of a result, or of any nest of lists and tables, with `hide` applied to each text."""
    hidden = lru_cache(maxsize=None)(hide)

    def walk(each: Any) -> Any:
        if isinstance(each, str):
            return each if _COMMIT.fullmatch(each) else hidden(each)
        if hasattr(each, "model_copy"):  # pydantic's, which is too slow to import for --help
            fields = {name: walk(value) for name, value in vars(each).items() if name not in _FROM_GIT}
            return each if fields.items() <= vars(each).items() else each.model_copy(update=fields)
        if isinstance(each, Mapping):
            return {walk(name): walk(value) for name, value in each.items()}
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
    if _ALWAYS.search(name) or (_LOGIN_FLAG.fullmatch(name) and _LOGIN.fullmatch(value)):
        return True
    is_word = name.islower() and not name.endswith("token") and re.fullmatch(r"[a-z_]{1,20}", value)
    is_path = value.startswith(("/", "~/", "./"))
    return bool(_MAYBE.search(name)) and not (is_word or is_path or _SWITCH.fullmatch(value))


def _looks_random(value: str) -> bool:
    return bool(re.fullmatch(r"(?=.*\d)[\w+=-]{8,}", value))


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
            meant = (*values[:1], *filter(_looks_random, values[1:]))
            yield from (value for value in meant if _is_secret(name, value))
        for each in given:
            yield from _secrets_in(each)


def _secrets_in_text(text: str) -> Iterator[str]:
    for userinfo in _USERINFO.findall(text):
        user, _, password = userinfo[:-1].partition(":")
        yield from (password, user if _looks_random(user) else "")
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
