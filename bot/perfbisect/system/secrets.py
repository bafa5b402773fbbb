"""Decide what of a command, a config or the environment may be shown.

A secret is known by the flag, variable or URL that carries it. From then on its value is hidden wherever it
turns up, as in a program's own output. So note the input first, and hide at each way out: the result, the
journal, a run's files, the terminal and GitHub.

Secrets that nobody has told us of give themselves away by their shape, or by the name that a line assigns
them to. That text may be source code, in which `token = sample(ctx)` and `key = "general.name"` must stay.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from perfbisect.flags import Flag, split_flags, words_of
from perfbisect.projects.names import SECRET_FLAGS

T = TypeVar("T")
_Place = tuple[int, int]  # It is the start and the end of a secret in a text.

STARS = "***"
_SHORTEST = 4
# A shorter value may be there by chance, so it is hidden only as a word of a sentence, or after its flag.
_UNMISTAKABLE_LENGTH = 8
# CI may set a variable such as CACHE_KEY to a commit. The suffix names a changed tree at that commit.
_COMMIT = re.compile("[0-9a-f]{40}(-[0-9a-f]{20})?")
_PATH_STARTS = ("/", "~/", "./")

# These match curl's -u me:X, but not docker's -u 1000:1000 or a URL.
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

# The first names mean a secret. The second also mean harmless things: --sort-key name, --eos-token 2.
_SECRET_NAME = re.compile(
    r"((api|auth|access|admin|horde|hf|private|secret|license).?(key|token)s?|pass(wo?r?d?|phrase)|secret"
    r"|credentials?|authorization|hordec\w*|hordeke?|^-hft|^--token)$",
    re.IGNORECASE,
)
_DOUBTFUL_NAME = re.compile(r"(^|[-_.])(key|token|auth|pass|pat|bearer|cookie|sig|signature)$", re.IGNORECASE)
_FIELD_OF_A_KEY = re.compile(
    r"key|token|jwt|.*(auth|bearer|cookies?|headers|(authorization|bearer|refresh|session).?token)",
    re.IGNORECASE,
)

# These are the tokens whose issuers give them a known form.
_ISSUED = re.compile(
    r"""
      (?:hf_|gh[pousr]_|npm_)[A-Za-z0-9]{30,}\w* | github_pat_\w{30,}
    | \b(?: gl(?:pat|rt|dt|ptt)-[\w.-]{20,} | pypi-Ag[\w-]{30,} | dckr_pat_[\w-]{20,}
          | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{30,} | ya29\.[\w.-]{30,}
          | sk-(?=[\w-]{0,200}[A-Za-z0-9]{20})[\w-]{20,} | [rs]k_(?:live|test)_[A-Za-z0-9]{16,}
          | (?:gsk_|xai-|r8_|pplx-)[A-Za-z0-9]{30,} | nvapi-[\w-]{30,} | xox[abeprs]-[\w-]{20,}
          | eyJ[\w-]{8,2000}\.eyJ[\w-]{8,8000}\.[\w-]{8,} )
    | (?<=hooks\.slack\.com/services/)[\w/]{20,} | (?<=discord\.com/api/webhooks/)[\w/-]{20,}
    | (?<=[Bb]earer\ )(?=[\w.~+/-]{0,200}\d)[\w.~+/-]{12,}=*
    """,
    re.VERBOSE,
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY( BLOCK)?-----(?P<body>.{0,16000}?)(?=-----(END|BEGIN)|\Z)", re.DOTALL)
_BASE64 = re.compile(r"(?<!\\)[A-Za-z0-9/][A-Za-z0-9+/]{15,}=*|[A-Za-z0-9/]+=+(?=\s)")
# A hunk may begin in the middle of a key, whose lines have one of two lengths.
_LINE_OF_A_KEY = re.compile(
    r"^[-+ ](?=\S*[a-z])(?=\S*[A-Z])(?=\S*\d)(?P<body>[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]{70})$", re.MULTILINE
)
_ASSIGNMENT = re.compile(
    r"""
    (?<![\w.-])
    (?P<name>[\w.-]{0,60}?(?i:keys?|tokens?|pass(?:wo?r?d|phrase)?|pwd|secret|credentials?|auth|authorization|pat))
    (?=
        \\?["']?\]?(?:\[\d*\])?                          # "name": x, env["name"] = x, char name[] = x
        (?: (?:[ \t]*:[ \t]*[\w&]{1,20}[ \t]*(?==))?     # name: str = x
            [ \t]*(?P<sign>[:?+]?=>?(?!=)|:(?!:))[ \t]*
          | ,[ \t]* | [ \t]*[({] | [ \t]+ )              # setenv("name", x), string name(x), #define name x
        (?:(?i:Bearer|Basic|token)[ ]+)?
        (?: [bru]?(?P<quote>["'])(?P<quoted>[^\n]{1,4096}?)(?P=quote) | (?P<bare>[^\s'"`&;|,]{1,4096}) )
        (?P<line_end>[ \t\r]*(?:\#|$))?
    )
    """,
    re.VERBOSE | re.MULTILINE,
)
# A user and a password may stand side by side: auth=("me", "x"), HTTPBasicAuth("me", "x"), login(user, "x").
_LOGIN_CALL = re.compile(
    r"""(?i:auth|login|credentials?)[ \t=:]{0,3}[(\[{][^,()\n]{1,200},[ \t]*"""
    r"""[bru]?(?P<quote>["'])(?P<password>(?:(?!(?P=quote)).){4,200})(?P=quote)[ \t]*[)\]}]"""
)
_PLACEHOLDER = re.compile(r"(\\?\*){3}.*|\$[\w{(].*|[{<%].*[}>%s]|(?i:true|false|none|null|nullptr|string)")
_EXPRESSION = re.compile(r"[*!]?[A-Za-z_]\w*((\.|->|::)[A-Za-z_]\w*)+\)*|[A-Za-z]*_[A-Za-z_]*\)*|.*[(\[{`].*")
_LINE_START = re.compile(r"[-+ \t]*((export|ENV|ARG) +)?")
_UNBROKEN = re.compile(r"[A-Za-z0-9+/]{20}|[0-9a-f-]{36}")  # release-windows-2022 is broken up.

_known: frozenset[str] = frozenset()


def note_secrets(given: object, variables: Mapping[str, str] = os.environ) -> None:
    """Remember the secrets in a command as text or as words, in a table, or in any nest of these.

    Where a secret is given as `$NAME`, its value is looked up in `variables`.
    """
    global _known
    found = set[str]()
    for secret in _secrets_in(given):
        login = _LOGIN.fullmatch(secret)
        if login and len(login["password"]) >= _SHORTEST:
            found.add(secret)
            secret = login["password"]
        variable = _VARIABLE.fullmatch(secret)
        if variable:
            secret = variables.get(variable[1], "")
        if secret:
            found |= _spellings(secret)
        for key in secret.split(","):  # A server may take a list of keys.
            if len(key) >= _SHORTEST:
                found |= _spellings(key)
    _known |= found


def forget_secrets() -> None:
    global _known
    _known = frozenset()


@contextmanager
def noting_for_a_while() -> Iterator[None]:
    """Forget after the block the secrets that are noted within it."""
    global _known
    before = _known
    try:
        yield
    finally:
        _known = before


def hide(text: str) -> str:
    """Return a text without the secrets noted so far, and without those that plainly are secrets."""
    # A path need not be UTF-8, as a report must.
    return _hidden(text).encode(errors="backslashreplace").decode()


def hide_in_bytes(content: bytes) -> bytes:
    """Return a file's content without secrets. All its other bytes stay as they are."""
    return _hidden(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def hide_within(data: T) -> T:
    """Return a copy of a result, or of any nest of lists and tables, with `hide` applied to each text."""
    copy: T = _map_texts(data, cache(hide))
    return copy


def without_secrets(words: Iterable[str]) -> list[str]:
    """Note the secrets in a command's words, and return the words as they may be shown."""
    words = list(words)
    note_secrets(words)
    shown = []
    for flag in split_flags(words):
        if flag.values and _is_secret(flag.name, flag.values[0]):
            values = [STARS for _ in flag.values]
        else:
            values = [hide(value) for value in flag.values]
        # A pasted command may be one word, and then passes for a name.
        shown.append(Flag(hide(flag.name), values, flag.attached))
    return list(words_of(shown))


def shown_command(words: Iterable[str]) -> str:
    """Return a command as one line for a shell, without its secrets."""
    return shlex.join(without_secrets(words))


def without_credentials(text: str) -> str:
    """Return a text with the user and the password left out of each URL."""
    return _USERINFO.sub("", text)


def names_a_key(name: str) -> bool:
    """Tell whether a field of a request is named like a key, or like the headers that hold one."""
    return bool(_SECRET_NAME.search(name) or _FIELD_OF_A_KEY.fullmatch(name))


def _is_secret(name: str, value: str) -> bool:
    """Tell whether the value of a flag or a variable is a secret."""
    if _SECRET_NAME.search(name):
        return True
    if _LOGIN_FLAG.fullmatch(name) and _LOGIN.fullmatch(value):
        return True
    if not _DOUBTFUL_NAME.search(name):
        return False
    is_word = name.islower() and not name.endswith("token") and re.fullmatch(r"[a-z_]{1,20}", value)
    return not (is_word or value.startswith(_PATH_STARTS) or _SWITCH.fullmatch(value))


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
        yield from _secrets_in_words([word for word in given if isinstance(word, str)])
        for item in given:
            yield from _secrets_in(item)


def _secrets_in_words(words: list[str]) -> Iterator[str]:
    for flag in split_flags(words):
        for position, value in enumerate(flag.values):
            # What follows the first value may be an operand.
            belongs_to_flag = position == 0 or _looks_random(value)
            if belongs_to_flag and _is_secret(flag.name, value):
                yield value


def _secrets_in_text(text: str) -> Iterator[str]:
    for userinfo in _USERINFO.findall(text):
        user, _, password = userinfo.removesuffix("@").partition(":")
        yield password
        if _looks_random(user):
            yield user
    for found in (*_AFTER_FLAG.finditer(text), *_AFTER_NAME.finditer(text)):
        name = found["name"]
        value = found["value"].strip("'\"")
        is_next_flag = value.startswith("-") and name not in SECRET_FLAGS
        if _is_secret(name, value) and not is_next_flag and value != STARS:
            yield value


def _spellings(secret: str) -> set[str]:
    """Return a secret as it is, and as a URL, JSON, Python and a shell would quote it."""
    return {
        secret,
        unquote(secret),
        quote(secret, safe="", errors="replace"),
        json.dumps(secret)[1:-1],
        repr(secret)[1:-1],
        secret.replace("'", "'\"'\"'"),
    }


def _map_texts(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return data if _COMMIT.fullmatch(data) else change(data)
    if hasattr(data, "model_copy"):  # It is pydantic's, which is too slow to import for --help.
        fields = {name: _map_texts(value, change) for name, value in vars(data).items()}
        if fields == vars(data):
            return data
        return data.model_copy(update=fields)
    if isinstance(data, Mapping):
        table: dict[Any, Any] = {}
        for name, value in data.items():
            shown_name = _map_texts(name, change)
            while shown_name in table:  # Two rows that differ only in a secret stay two.
                shown_name += "*"
            table[shown_name] = _map_texts(value, change)
        return table
    if type(data) in (list, tuple):
        return type(data)(_map_texts(item, change) for item in data)
    return data


def _hidden(text: str) -> str:
    text = _USERINFO.sub(lambda found: "git@" if found[0] == "git@" else f"{STARS}@", text)
    parts = []
    done = 0
    for start, end in sorted(_places_of_secrets(text)):
        if start >= done:  # Otherwise it overlaps the last one, and shares its stars.
            parts += [text[done:start], STARS]
        done = max(done, end)
    parts.append(text[done:])
    return "".join(parts)


def _places_of_secrets(text: str) -> list[_Place]:
    """Return where a text holds secrets. The places may overlap."""
    places = [*_evident_secrets(text), *_secrets_after_flags(text)]
    # The same text may repeat a value without its name.
    for value in {text[start:end] for start, end in places}:
        if _looks_random(value):
            places += [found.span() for found in re.finditer(re.escape(value), text)]
    is_sentence = len(text.split(maxsplit=1)) > 1
    places += [found.span() for found in _pattern_of(_known, is_sentence).finditer(text)]
    return places


@lru_cache(maxsize=8)
def _pattern_of(secrets: frozenset[str], in_sentence: bool) -> re.Pattern[str]:
    """Return a pattern that finds any of the noted secrets."""
    # Outside a sentence a short one may be a name or a verdict, unless it is the value of NAME=VALUE.
    before_short = r"(?<!\w)" if in_sentence else "(?<==)"
    choices = []
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _UNMISTAKABLE_LENGTH:
            choices.append(re.escape(secret))
        elif len(secret) >= _SHORTEST and secret.lower() not in ("true", "false", "none", "null"):
            choices.append(before_short + re.escape(secret) + r"(?!\w)")
    if not choices:
        return re.compile("(?!)")  # This matches nothing.
    return re.compile("|".join(choices))


def _secrets_after_flags(text: str) -> Iterator[_Place]:
    for found in _AFTER_FLAG.finditer(text):
        value = found["value"].strip("'\"")
        login = _LOGIN.fullmatch(value)
        # In prose a flag is followed by a word, which is no secret.
        is_no_word = value in _known or _looks_random(login["password"] if login else value)
        if is_no_word and _is_secret(found["name"], value):
            start = text.index(value, found.start("value"))
            yield start, start + len(value)


def _evident_secrets(text: str) -> Iterator[_Place]:
    """Yield the places of the secrets that their shape or their name gives away."""
    for found in _ISSUED.finditer(text):
        yield found.span()
    for found in _LINE_OF_A_KEY.finditer(text):
        yield found.span("body")
    for key in _PRIVATE_KEY.finditer(text):
        for found in _BASE64.finditer(text, *key.span("body")):
            yield found.span()
    for found in _LOGIN_CALL.finditer(text):
        yield found.span("password")
    for found in _ASSIGNMENT.finditer(text):
        if _assigns_a_secret(found):
            yield found.span("quoted" if found["quote"] else "bare")


def _assigns_a_secret(assignment: re.Match[str]) -> bool:
    name = assignment["name"]
    value = assignment["quoted"] or assignment["bare"]
    if len(value) < _SHORTEST or _PLACEHOLDER.fullmatch(value) or value.startswith(_PATH_STARTS):
        return False
    if value.startswith((", ", " , ")):  # The quote ended a text, as in label("Password: ", field).
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)  # botToken becomes bot_Token.
    is_random = bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{8,}", value))
    if _SECRET_NAME.search(name) or re.search(r"(?i)[-_.]pwd$|^[A-Z_]+_PASS$", words):
        return _is_literal(assignment, is_random)

    is_assigned = assignment["sign"] or (assignment["quote"] and words != "token")
    if not is_assigned or not _DOUBTFUL_NAME.search(words):
        return False
    is_key = name.lower().endswith("key")  # As often as not, that is the key of a cache or a table.
    if is_random:
        return name.isupper() or not is_key or bool(_UNBROKEN.search(value))
    is_long_word = bool(re.fullmatch(r"[A-Za-z-]{12,}", value))
    return name.isupper() and not is_key and is_long_word and _is_literal(assignment, is_random)


def _is_literal(assignment: re.Match[str], is_random: bool) -> bool:
    """Tell a value from the name of a variable, and from the next word of a sentence."""
    name = assignment["name"]
    sign = assignment["sign"]
    if assignment["quote"]:
        return bool(sign) or is_random or name.isupper() or name.startswith("-")
    if name.isupper() and sign == "=" and assignment.start("bare") == assignment.end("name") + 1:
        return True  # It is written as in a shell, where no value needs quotes.
    value = assignment["bare"]
    if _EXPRESSION.fullmatch(value) or _SECRET_NAME.search(value.rstrip(")")):
        return False
    if not sign:
        return is_random and name.isupper()
    return is_random or _fills_its_line(assignment)


def _fills_its_line(assignment: re.Match[str]) -> bool:
    if assignment["line_end"] is None:
        return False
    text = assignment.string
    start = assignment.start()
    line_start = text.rfind("\n", max(0, start - 200), start) + 1
    return bool(_LINE_START.fullmatch(text, line_start, start))
