"""Finds the names of versions in a line of other text.

Each form of several words is first rewritten as one name. Then the text is read word by word, and a word
counts only if all of it is understood: `b123-mix` is some fork's build, not b123.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto

from perfbisect.errors import BadInput
from perfbisect.git.by_time import LATEST
from perfbisect.git.dates import moment, month
from perfbisect.git.naming import HASH, STEPS, Naming
from perfbisect.git.packages import llama_packages_in
from perfbisect.git.pages import name_in_url
from perfbisect.git.refs import by_ref, is_local_ref, is_pull_ref
from perfbisect.git.repository import Repository

_DECORATION = r"(?:HEAD -> |tag: )?[\w./+-]+"
_REWRITES = (
    # git's own words
    (r"\b(?:HEAD is now at|Previous HEAD position was|HEAD detached at)\b", ""),
    (rf"\b({HASH}) \((?=[^()]*(?:HEAD|tag: |origin/|upstream/)){_DECORATION}(?:, {_DECORATION})*\)", r"\1"),
    (r"(?:[\w.-]+/[\w.-]+|llama\.cpp|\b(?:pr|pull request) ?)#(?=\d)|\b(?:pr|pull request)[ -]?(?=\d)", " #"),
    (rf"[\w.-]+(?:/[\w.-]+)?@(?={HASH}\b)", ""),
    # What the programs print, as they also print it in one word
    (rf"(?:v?\d[\w.-]* \()?\bbuild[ :=]*b?(\d{{1,6}}),? commit:? ({HASH})\b\)?", r" b\1-\2"),
    (rf"(?:\b(?:build|version) ?[:=] ?b|(?<![\w.#/-]))(\d{{1,6}}) \(({HASH})\)", r" b\1-\2"),
    (rf"\b({HASH}) \((\d{{1,6}})\)", r"b\2-\1"),
    (r"\bbuild[ :=#]+(?!20\d\d[-/]\d\d\b)b?(\d{1,6})\b(?!\.\d)", r"b\1"),
    (r"\bversion[ :=]+(?=\d{3,6}\b(?!-)|\d+\.\d)", "version v"),
    # Two versions in one word
    (rf"(?<![\w./-])(b\d{{1,6}})[-/](b\d{{1,5}}|\d{{3,6}}|{LATEST})\b(?!-)", r"\1 - \2"),
    (r"(?<![\w./-])(v?\d+\.[\d.]+)[-/](v?\d+\.[\d.]+)", r"\1 - \2"),
    (r"[-=]+>|[→–—]", " - "),
    (r"\b(pre|post)-", r"\1 "),
    (r"\bmost recent\b", "latest"),
    (r"['’]s\b", ""),
)
_PROJECT = r"llama(?:[.-]?cpp)?|kobold(?:cpp)?|kcpp"
_VARIANT = (
    r"cuda[\d.]*|cu\d+|nocuda|vulkan|rocm|hip|sycl|cpu|metal|git|bin|dirty|source"
    r"|win(?:dows)?|linux|ubuntu|mac(?:os)?|x64|x86_64|amd64|arm64|aarch64"
)
_PROGRAM = rf"(?:{_PROJECT})(?:[-_](?:{_VARIANT}|server|bench|cli))*(?:\.exe|\.py)?"
# What packagers put around a version, from the outside in.
_PACKAGING = (
    r"\.(?:zip|7z|tgz|exe|deb|rpm|(?:pkg\.)?tar(?:\.\w+)?)$",
    rf"[/\\](?:build[/\\])?(?:bin[/\\])?{_PROGRAM}$",
    rf"^(?:.*[/\\])?(?:{_PROJECT})(?:[-_](?:{_VARIANT}))*[-_/@=:]+",
    rf"(?:[-_.](?:{_VARIANT}))+$",
    r"(?:\+dfsg\d*)?(?:-r?\d{1,2}(?:\.fc\d+)?)?\+?$",
    rf"^(?:master-|\S+\.r\d+\.g?)(?={HASH}$)",
)
# These count their own builds and pull requests.
_FORK = re.compile(r"ik[_-]llama\S*|ollama|llamafile|lemonade\S*|croco\S*", re.I)
# These stand between two versions, or between a version and "later".
_JOINING = re.compile(r"[-+/&]|to|vs|versus|or|and|through|thru|until|plus", re.I)
_FILLER = re.compile(
    rf"{_PROGRAM}|{_VARIANT}|a|the|this|my|i|it|is|was|as|of|on|in|at|by|from|since|with|using|around|about"
    r"|up|starting|onwards?|later|newer|earlier|older|above|below|tip|head|branch|tag|commit|hash|sha"
    r"|build|version|release|stable|official|good|bad|first|last|known|works|working|worked|fine|ok"
    r"|broken|fast|slow|still|tested|update|updated|updating|upgrading|welcome|[@#]",
    re.I,
)
_BEFORE = re.compile(r"before|prior|pre|preceding|previous|parent|without|except|not|revert\w*|<", re.I)
_AFTER = re.compile(r"after|post|following|than|>", re.I)
_LONGEST_DATE = 4  # words


class Kind(Enum):
    HASH = auto()
    FIXED = auto()  # a build, a release, a tag or a pull request
    LATEST = auto()
    LOOSE = auto()  # a branch, a date or a number, which often only describes the version beside it


@dataclass(frozen=True)
class Mention:
    name: str  # alone, it names the same
    kind: Kind
    relation: str | None = None  # as in "before b123", which is not b123


def mentions_in(repository: Repository, text: str, naming: Naming) -> list[Mention]:
    words = _words(text)
    found, understood = [], True
    for start, end, name, kind in _scan(repository, words, naming):
        before, after = words[:start], words[end:]
        if not kind:
            understood &= _is_filler(name)
        elif kind != Kind.HASH and before and _owns(repository, before[-1], name, naming):
            understood = False
            found.append((Mention(name, Kind.LOOSE), True))  # enough to cast doubt, and no more
        else:
            joined = any(map(_JOINING.fullmatch, before[-1:] + after[:1]))
            found.append((Mention(name, kind, _relation(before, after)), joined))
    if any(mention.kind in (Kind.HASH, Kind.FIXED) for mention, _ in found):
        found = [(mention, joined) for mention, joined in found if mention.kind != Kind.LOOSE or joined]
    elif not understood:  # "the current driver" names no version
        return []
    return list(dict.fromkeys(mention for mention, _ in found))


def _words(text: str) -> list[str]:
    text = re.sub(r"(?:https?://|(?<![\w./])github\.com/)[^\s<>()\[\]`'\"]+", _page_name, text)
    for package in llama_packages_in(text):
        text = re.sub(
            rf"[^\s(\[]*{re.escape(package.name)}(?![\w-])([/\\]\S*)?", f" {package.version or ''}", text
        )
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text, flags=re.I)
    words = re.findall(r"[<>]=?|[^\s()\[\]<>,;|*`'\"“”‘’]+", text)
    return [bare for word in words if (bare := word.rstrip(".:!?…").lstrip(":=~≈"))]


def _page_name(url: re.Match[str]) -> str:
    try:
        name = name_in_url(url[0])
    except BadInput:  # a link to an issue, say
        return ""
    return "" if name == url[0] else name


def _scan(
    repository: Repository, words: list[str], naming: Naming
) -> Iterator[tuple[int, int, str, Kind | None]]:
    """Each name with the words that it takes up, and each other word."""
    start = 0
    while start < len(words):
        length, name, kind = _phrase(repository, words[start : start + _LONGEST_DATE], naming)
        yield start, start + length, name, kind
        start += length


def _phrase(repository: Repository, words: list[str], naming: Naming) -> tuple[int, str, Kind | None]:
    if re.fullmatch(LATEST, words[0], re.I):
        what = words[1] if len(words) > 1 else ""
        ref = by_ref(repository, what)
        if re.fullmatch("release|stable|master|main", what, re.I) or (ref and ref.how.startswith("branch")):
            return 2, f"{words[0]} {what}", Kind.LATEST
        return 1, words[0], Kind.LATEST
    for length in range(len(words), 0, -1):
        phrase = " ".join(words[:length])
        if month(phrase) or moment(phrase, datetime.now(UTC)):
            return length, phrase, Kind.LOOSE
    named = _name(repository, words[0], naming)
    return (1, *named) if named else (1, words[0], None)


def _name(repository: Repository, word: str, naming: Naming) -> tuple[str, Kind] | None:
    steps = re.fullmatch(rf"(.+?)({STEPS})", word)
    name = steps[1] if steps else word
    kind = _kind(repository, name, naming)
    for pattern in _PACKAGING:
        if not kind:
            name = re.sub(pattern, "", name, count=1, flags=re.I)
            kind = _kind(repository, name, naming)
    if kind and steps:
        return name + steps[2], Kind.FIXED if kind == Kind.LOOSE else kind
    return (name, kind) if kind else None


def _kind(repository: Repository, name: str, naming: Naming) -> Kind | None:
    lower = name.lower()
    if name == "HEAD":
        return Kind.LOOSE
    if _is_filler(name):
        return None
    if ref := by_ref(repository, name):
        return Kind.FIXED if ref.how.startswith("tag") and re.search(r"\d", name) else Kind.LOOSE
    if re.fullmatch(rf"b\d{{1,6}}-{HASH}|\S+-\d+-g{HASH}", lower):
        return Kind.HASH
    if re.fullmatch(HASH, lower):
        # Digits alone may be a size, and letters alone a word.
        mixed = not (lower.isdigit() or lower.isalpha())
        return Kind.HASH if mixed or repository.find_commit(lower) else None
    if re.fullmatch(r"#\d{1,9}|b\d{1,6}|v\d{3,6}|v\d+(\.\w+)+", lower) or by_ref(repository, f"v{name}"):
        return Kind.FIXED
    if is_local_ref(name) or is_pull_ref(name):
        return Kind.FIXED
    if re.fullmatch(r"\d+(\.\d+)+", name):
        ours = name.startswith("0.0.") if naming.build_numbers else name.startswith(f"{naming.major}.")
        return Kind.FIXED if ours else Kind.LOOSE
    # A number may be a build, a short release or a short hash, but 2026 is a year.
    return Kind.LOOSE if re.fullmatch(r"(?!20[23]\d$)(?=.*\d)[0-9a-f]{2,6}", lower) else None


def _owns(repository: Repository, word: str, name: str, naming: Naming) -> bool:
    """Whether the name after this word may be the version of something else, as in "Vulkan 1.3"."""
    if not re.match(r"v?\d+\.", name):
        return bool(_FORK.fullmatch(word))
    if re.fullmatch(_VARIANT, word, re.I):
        return True
    return not (_is_filler(word) or re.fullmatch(LATEST, word, re.I) or _name(repository, word, naming))


def _is_filler(word: str) -> bool:
    return any(words.fullmatch(word) for words in (_FILLER, _JOINING, _BEFORE, _AFTER))


def _relation(before: list[str], after: list[str]) -> str | None:
    for word in reversed(before):
        if _BEFORE.fullmatch(word) or _AFTER.fullmatch(word):
            return word
        if not (_FILLER.fullmatch(word) or word.lower() == "to"):
            break
    return next((word for word in after[:1] if word.lower() in ("reverted", "parent")), None)
