"""Each place where a report names a version, and what the words around it say of that version."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

from perfbisect.bug_reports.text import Line, ReportText

Role = Literal["good", "first bad", "suspect", "fixed", ""]

_HASH = r"(?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{7,40}(?![0-9a-z])"
_ANY_HASH = r"[0-9a-f]{7,40}(?![0-9a-z])"
_BUILD = r"(?!202\d\b(?! \())\d{4,5}(?![.,]?\w)"
# Earlier ones win where they overlap. Three digits after a b are a graphics card or a chipset.
_LLAMA_CPP = (
    rf"\b(?P<hash>{_ANY_HASH}) \(b?(?P<build>\d{{1,5}})\)",
    rf"\bb?(?P<build>\d{{1,5}})(?: \(|, commit )(?P<hash>{_ANY_HASH})\)",
    r"(?<![a-z0-9])b(?P<build>\d{4,5})(?![a-z0-9])",
    rf"\b(?:build|version|release|tag)s?[ :=#*]{{1,4}}(?P<build>{_BUILD})",
    rf"(?:(?<=\d\d\d\d or )|(?<=\d\d\d\d and )|(?<=\d\d\d\d to )|(?<=\d\d\d\d vs ))(?P<another>{_BUILD})",
    rf"^[\s`*v]*(?P<alone>{_BUILD})[\s`*]*$",
    r"\b0\.0\.(?P<build>\d{4,5})\b",
)
_UNIT = r" ?(?:[tk]o?k?(?:en)?s?/|tps|it/|[mn]?s\b|sec|min|[kmgt]i?b|b\b|x\b|%|bpw|tok|[mg]hz|v\b)"
_KOBOLDCPP = (
    r"(?:(?<![\w.])|(?<=cpp))(?P<named>v|(?:version|koboldcpp|kcpp)[ :_-]{0,3}v?)?"
    rf"(?P<release>1\.(?:[3-9]\d|1\d\d)(?:\.\d{{1,2}})?)(?!\.?\d|{_UNIT}| ?(?:to|->|-|vs) ?[\d.]+{_UNIT})",
)
_ANY_PROJECT = (
    rf"(?:/commits?/|/compare/|/tree/|(?<=\w)\.\.\.?)(?P<hash>{_ANY_HASH})",
    rf"(?<![\w=])(?<!blob/)(?<!assets/)(?<!sha256:)(?P<hash>{_HASH})",
    r"(?:(?<![\w&/])#|/pull/|\b(?:pr|pull request) ?#?)(?P<pull>\d{3,6})\b",
)
_OF_SOMETHING_ELSE = re.compile(
    r"\b(driver|windows|bios|kernel|msvc|macos|ubuntu|android|nvidia-smi)\b[^,;.]{0,25}$"
)
_LOG_LINE = re.compile(r" = |\bms\b|t/s\)|namespace\(|ctxlimit|\w_\w+[:=]|speed:|time:")
_FILLER = r"(?:\W|https?://[\w./-]+/(?![\w./-]*/)|\b(?:the|release|build|version|commit|tag|pr|is|was|at|koboldcpp|llama\.cpp)\b){0,20}$"
_BEFORE: dict[Role, str] = {
    "fixed": r"(fixed|resolved|solved) (in|by|with|as of)",
    "good": r"\b(good|last working|(fine|well|normal|fast) (on|in|with|under)|until|between|old(er)?|previous"
    r"|prior(?! to)|baseline|before ?[:(]|(revert|downgrad)\w* to|back to|(updat|upgrad|mov|go)\w* from)",
    "first bad": r"\b(introduced (in|by|with)|caused by|bisect\w*.{0,40} to|first (bad|slow)|culprit)",
    "suspect": r"\b(since|(start|beginn?|began)\w* (from|with|at|in)|as of|after|post|before|prior to|bad)",
}
_AFTER: dict[Role, str] = {
    "good": r"\W*((is|was|still|seems?|runs?|ran) )*(good|fine|ok|okay|normal|fast(er)?|works?|worked"
    r"|(to )?not? (have|affected|issue|problem)|and (earlier|older|before))\b(?!.{0,12}\b(but|slow))",
    "first bad": r"\W*(onwards?|(and|or) (later|newer|above|up)|is the first bad|(-|to) latest)|\+(?!\w)",
}
# Of a version that has a line to itself.
_ON_ITS_LINE: dict[Role, str] = {
    "first bad": r"git bisect|\bbisected\b",
    "suspect": r"regress|slow|drop|degrad|decreas|worse|introduc|\bcaus|revert|offending|\bbr(oke|eak)",
}
_CONTEXT = 100


class Mention(NamedTuple):
    names: tuple[str, ...]  # ways to name it, the surest first
    line: int
    field: str
    role: Role

    @property
    def is_pull_request(self) -> bool:
        return self.names[0].startswith("#")


def mentions_in(report: ReportText, *, of_koboldcpp: bool) -> Iterator[Mention]:
    patterns = [re.compile(each) for each in (*(_KOBOLDCPP if of_koboldcpp else _LLAMA_CPP), *_ANY_PROJECT)]
    for number, line in enumerate(report.lines):
        text, named = line.text.lower(), dict[range, tuple[str, ...]]()
        for found in (found for pattern in patterns for found in pattern.finditer(text)):
            span = range(*found.span())
            is_new = not any(span.start in other or span.stop - 1 in other for other in named)
            if is_new and (names := _names(found, line, follows_one=bool(named))):
                named[span] = names
        is_alone = len({names for names in named.values() if not names[0].startswith("#")}) < 2
        for span, names in named.items():
            yield Mention(names, number, line.field, _role(text, line.field, span, is_alone=is_alone))


def _names(found: re.Match[str], line: Line, *, follows_one: bool) -> tuple[str, ...]:
    parts = {name: text for name, text in found.groupdict().items() if text}
    before = found.string[max(0, found.start() - _CONTEXT) : found.start()]
    if "release" in parts:
        is_a_figure = "named" not in parts and (_LOG_LINE.search(found.string) or line.is_fenced)
        return () if is_a_figure else (parts["release"],)
    if "pull" in parts:
        return (f"#{parts['pull']}",)
    if ("alone" in parts and line.field not in ("version", "first bad")) or (
        "another" in parts and not follows_one
    ):
        return ()
    if found[0].startswith(("build", "version", "release")) and _OF_SOMETHING_ELSE.search(before):
        return ()
    build = parts.get("build") or parts.get("another") or parts.get("alone") or ""
    # A whole hash would be fetched from the server, which has those of every fork too.
    # A build from a shallow clone counts from 1.
    return tuple(filter(None, (parts.get("hash", "")[:20], f"b{build}" * (len(build) > 3))))


def _role(line: str, field: str, span: range, *, is_alone: bool) -> Role:
    before, after = line[max(0, span.start - _CONTEXT) : span.start], line[span.stop : span.stop + _CONTEXT]
    roles: Iterator[Role] = chain(
        (role for role, words in _AFTER.items() if re.match(words, after)),
        (role for role, words in _BEFORE.items() if re.search(f"({words}){_FILLER}", before)),
        ["first bad"] * bool(field == "first bad" and is_alone and re.match(_FILLER, before)),
        (role for role, words in _ON_ITS_LINE.items() if is_alone and re.search(words, line)),
    )
    return next(roles, "")
