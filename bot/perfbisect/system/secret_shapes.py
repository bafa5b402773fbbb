"""Secrets that nobody has told us of: known by their shape, or by the name that a line assigns them to.

The text may be source code, in which `token = sample(ctx)` and `key = "general.name"` must stay readable.
"""

import re
from collections.abc import Iterator

Span = tuple[int, int]

# Names that mean a secret, and names that also mean harmless things: --sort-key name, --eos-token 2.
SECRET_NAME = re.compile(
    r"((api|auth|access|admin|horde|hf|private|secret|license).?(key|token)s?|pass(wo?r?d?|phrase)|secret"
    r"|credentials?|authorization|hordec\w*|hordeke?|^-hft|^--token)$",
    re.IGNORECASE,
)
DOUBTFUL_NAME = re.compile(r"(^|[-_.])(key|token|auth|pass|pat|bearer|cookie|sig|signature)$", re.IGNORECASE)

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
# A user and a password side by side: auth=("me", "x"), HTTPBasicAuth("me", "x"), login(user, "x").
_LOGIN = re.compile(
    r"""(?i:auth|login|credentials?)[ \t=:]{0,3}[(\[{][^,()\n]{1,200},[ \t]*"""
    r"""[bru]?(?P<quote>["'])(?P<password>(?:(?!(?P=quote)).){4,200})(?P=quote)[ \t]*[)\]}]"""
)
_PLACEHOLDER = re.compile(r"(\\?\*){3}.*|\$[\w{(].*|[{<%].*[}>%s]|(?i:true|false|none|null|nullptr|string)")
_EXPRESSION = re.compile(r"[*!]?[A-Za-z_]\w*((\.|->|::)[A-Za-z_]\w*)+\)*|[A-Za-z]*_[A-Za-z_]*\)*|.*[(\[{`].*")
_LINE_START = re.compile(r"[-+ \t]*((export|ENV|ARG) +)?")
_UNBROKEN = re.compile(r"[A-Za-z0-9+/]{20}|[0-9a-f-]{36}")  # unlike release-windows-2022
_SHORTEST = 4


def evident_secrets(text: str) -> Iterator[Span]:
    """Yield where the text holds one. The spans may overlap."""
    yield from (found.span() for found in _ISSUED.finditer(text))
    yield from (found.span("body") for found in _LINE_OF_A_KEY.finditer(text))
    for key in _PRIVATE_KEY.finditer(text):
        yield from (line.span() for line in _BASE64.finditer(text, *key.span("body")))
    yield from (found.span("password") for found in _LOGIN.finditer(text))
    for found in _ASSIGNMENT.finditer(text):
        if _assigns_a_secret(found):
            yield found.span("quoted" if found["quote"] else "bare")


def looks_random(value: str) -> bool:
    return bool(re.fullmatch(r"(?=.*\d)[\w+=-]{8,}", value))


def _assigns_a_secret(found: re.Match[str]) -> bool:
    name, value = found["name"], found["quoted"] or found["bare"]
    if len(value) < _SHORTEST or _PLACEHOLDER.fullmatch(value) or value.startswith(("/", "~/", "./")):
        return False
    if value.startswith((", ", " , ")):  # the quote ended a text, as in label("Password: ", field)
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)  # botToken is bot_Token
    is_random = bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{8,}", value))
    if SECRET_NAME.search(name) or re.search(r"(?i)[-_.]pwd$|^[A-Z_]+_PASS$", words):
        return _is_literal(found, is_random)
    if not DOUBTFUL_NAME.search(words) or not (found["sign"] or (found["quote"] and words != "token")):
        return False
    is_key = name.lower().endswith("key")  # of a cache, a table or a cipher's row as often as not
    if is_random:
        return name.isupper() or not is_key or bool(_UNBROKEN.search(value))
    is_long_word = bool(re.fullmatch(r"[A-Za-z-]{12,}", value))
    return name.isupper() and not is_key and is_long_word and _is_literal(found, is_random)


def _is_literal(found: re.Match[str], is_random: bool) -> bool:
    """Tell a value from the name of a variable, and from the next word of a sentence."""
    name, value = found["name"], found["quoted"] or found["bare"]
    if found["quote"]:
        return bool(found["sign"]) or is_random or name.isupper() or name.startswith("-")
    if name.isupper() and found["sign"] == "=" and found.start("bare") == found.end("name") + 1:
        return True  # as in a shell, where no value needs quotes
    if _EXPRESSION.fullmatch(value) or SECRET_NAME.search(value.rstrip(")")):
        return False
    if not found["sign"]:
        return is_random and name.isupper()
    line_start = found.string.rfind("\n", max(0, found.start() - 200), found.start()) + 1
    is_whole_line = found["line_end"] is not None and _LINE_START.fullmatch(
        found.string, line_start, found.start()
    )
    return is_random or bool(is_whole_line)
