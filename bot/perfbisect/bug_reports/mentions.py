"""Each place where a report names a version."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from perfbisect.bug_reports.roles import CONTEXT, Role, role_of
from perfbisect.bug_reports.text import Line, ReportText

_HASH = r"(?=[0-9]{0,39}[a-f])(?=[a-f]{0,39}[0-9])[0-9a-f]{7,40}(?![0-9a-z])"
_ANY_HASH = r"[0-9a-f]{7,40}(?![0-9a-z])"
_BUILD = r"(?!202\d\b(?! \())\d{4,5}(?![.,]?\w)"
# Earlier ones win where they overlap. Three digits after a b are a graphics card or a chipset.
_LLAMA_CPP = (
    rf"\b(?P<hash>{_ANY_HASH}) \(b?(?P<build>\d{{1,5}})\)",
    rf"(?<!#)(?<!pr[ -])\bb?(?P<build>\d{{1,5}})(?: \(|, commit )(?P<hash>{_ANY_HASH})\)",
    r"(?<![a-z0-9])b(?P<build>\d{4,5})(?![a-z0-9])",
    rf"\b(?:build|version|release|tag|llama|llama\.cpp)s?[ :=#*-]{{1,4}}(?P<build>{_BUILD})",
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
    rf"(?<![\w=])(?<!blob/)(?<!assets/)(?<!sha256:)(?<!-[0-9a-f]{{4}}-)(?P<hash>{_HASH})",
    r"(?:(?<![\w&/])#|/pull/|\b(?:pr|pull request) ?#?)(?P<pull>\d{3,6})\b",
)
_OF_SOMETHING_ELSE = re.compile(
    r"\b(driver|windows|bios|kernel|msvc|macos|ubuntu|android|nvidia-smi)\b[^,;.]{0,25}$"
)
_OF_A_BRANCH = re.compile(r"\b(pr|pull request|fork|branch)\b", re.IGNORECASE)
_LOG_LINE = re.compile(r" = |\bms\b|t/s\)|namespace\(|ctxlimit|\w_\w+[:=]|speed:|time:")
_MOST_ON_A_LINE = 20


class Mention(NamedTuple):
    names: tuple[str, ...]  # ways to name it, the surest first
    line: int
    field: str
    role: Role
    is_printed: bool  # by the program itself

    @property
    def is_pull_request(self) -> bool:
        return self.names[0].startswith("#")


def mentions_in(report: ReportText, *, of_koboldcpp: bool) -> Iterator[Mention]:
    patterns = [re.compile(each) for each in (*(_KOBOLDCPP if of_koboldcpp else _LLAMA_CPP), *_ANY_PROJECT)]
    # A package may print a hash of its own beside the right number. A branch's number is not the project's.
    trusts_numbers = not _OF_A_BRANCH.search(report.field("version"))
    for number, line in enumerate(report.lines):
        text, named = line.text.lower(), dict[range, tuple[str, ...]]()
        for found in (
            found for pattern in patterns for found in islice(pattern.finditer(text), _MOST_ON_A_LINE)
        ):
            span = range(*found.span())
            is_new = not any(span.start in other or span.stop - 1 in other for other in named)
            if is_new and (names := _names(found, line, follows_one=bool(named))):
                named[span] = names
        is_alone = len({names for names in named.values() if not names[0].startswith("#")}) < 2
        for span, names in named.items():
            role = role_of(text, span, line.field, is_alone=is_alone)
            is_printed = len(names) > 1 or "welcome to" in text
            yield Mention(names if trusts_numbers else names[:1], number, line.field, role, is_printed)


def _names(found: re.Match[str], line: Line, *, follows_one: bool) -> tuple[str, ...]:
    parts = {name: text for name, text in found.groupdict().items() if text}
    before = found.string[max(0, found.start() - CONTEXT) : found.start()]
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
