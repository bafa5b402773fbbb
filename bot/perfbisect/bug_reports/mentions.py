"""Every word of a report that looks like a version, whether or not it is one of the project's."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from perfbisect.bug_reports.text import Line, ReportText

_HASH = r"(?=[0-9]{0,39}[a-f])(?=[a-f]{0,39}[0-9])[0-9a-f]{7,40}(?![0-9a-z])"
_ANY_HASH = r"[0-9a-f]{7,40}(?![0-9a-z])"
_BUILD = r"(?!0|202\d\b(?! \())\d{4,5}(?![.,]?\w)"
_UNIT = (
    r"(?! - )\W{0,3}(?:[tk]o?k?(?:en)?s? ?/|tps|it/|[mn]?s\b|sec|min|[kmgt]i?b|[bkx]\b|%|bpw|tok"
    r"|[mg]hz|mt/s|v\b|context|ctx|prompt|word|char|xt|ti\b)"
)
_PULL = r"(?P<pull>\d{3,6})\b"
# Earlier patterns win where they overlap. Three digits after a b are a graphics card or a chipset.
_LLAMA_CPP = (
    rf"\b(?P<hash>{_ANY_HASH}) \(b?(?P<build>\d{{1,5}})\)",
    rf"(?<!#)(?<!pr[ -])\bb?(?P<build>\d{{1,5}})(?: \(|,? \(?commit:? )(?P<hash>{_ANY_HASH})\)?",
    rf"(?<![a-z0-9])b(?P<build>\d{{1,5}})-(?P<hash>{_ANY_HASH})",
    r"(?<![a-z0-9])b(?P<build>\d{4,5})(?![a-z0-9])",
    rf"\b(?:build|version|release|tag|llama|llama\.cpp)s?[ :=#*`-]{{1,4}}v?(?P<build>{_BUILD})",
    r"\b0\.0\.(?P<build>\d{4,5})\b",
)
_KOBOLDCPP = (
    r"(?:(?<![\w.])|(?<=cpp))(?P<named>v|(?:version|koboldcpp|kcpp)[ :_-]{0,3}v?)?"
    r"(?P<release>1\.(?:[3-9]\d|1\d\d)(?:\.\d{1,2})?)(?P<fork>[.-]?yr\d)?"
    # With three parts it is no figure, whatever follows.
    rf"(?!\.?\d)(?:(?<=\d\d\.\d)|(?!{_UNIT}| ?(?:to|->|-|vs) ?[\d.]+{_UNIT}))",
    # Since 1.100, many leave out the "1.".
    rf"(?<![\w.,#-])(?P<named>v|(?:version|koboldcpp|kcpp) v?)?(?P<short>1\d\d(?:\.\d)?)(?!\.?\w|{_UNIT})",
)
_ANY_PROJECT = (
    rf"(?:/commits?/|/compare/|/tree/|(?<=\w)\.\.\.?)(?P<hash>{_ANY_HASH})",
    rf"(?<![\w=])(?<!blob/)(?<!assets/)(?<!sha256:)(?<!-[0-9a-f]{{4}}-)(?P<hash>{_HASH})(?!-[0-9a-f]{{4}}-)",
    rf"(?:\[[^\]\n]{{0,12}}\]\()?https?://[\w./-]{{1,80}}?/(?P<project>[\w.-]+)/pull/{_PULL}",
    rf"(?:(?<![\w&/])#|\b(?:pr|pull request) ?#?){_PULL}",
)
_BARE_NUMBER = rf"(?<![\w.,:/=#-])v?(?P<bare>{_BUILD})(?!{_UNIT}| ?(?:to|->|→|-|vs\.?) ?\d+{_UNIT})"
_OTHER_VERSION = r"(?<![\w./-])(?P<other>v?\d{1,3}\.\d{1,3}\.\d{1,4}|v\d{1,3}\.\d{1,3}|b\d{4,5})(?!\.?\d)"
_OWNED_BY_ANOTHER = re.compile(
    r"\b(driver|windows|bios|kernel|msvc|macos|ubuntu|android|nvidia-smi|rtx|gtx|rx|radeon|ryzen|epyc|xeon"
    r"|core|ddr\d|port|ada|ik_llama\S*|ollama|lemonade\S*|studio)\b[^,;.]{0,25}$"
)
_VALUE_OF_A_FLAG = re.compile(r"(?<!\S)`?--?[a-z][\w-]* $")
_GRAPHICS_CARD = re.compile(r"[1-5]0[5-9]0|1660|1650")
_LOG_LINE = re.compile(r" = |namespace\(|ctxlimit|\w_\w+[:=]|speed:|time:")
_MOST_ON_A_LINE = 20
_CONTEXT = 100


class Form(Enum):
    PRINTED = auto()  # a build with its hash, or KoboldCpp's welcome
    NAME = auto()  # a build, a release or a hash
    PULL_REQUEST = auto()
    BARE_NUMBER = auto()  # it may be a build, or any other number
    FOREIGN = auto()  # it is not in the project's numbering


class Mention(NamedTuple):
    names: tuple[str, ...]  # ways to name it, the surest first
    form: Form
    line: int
    span: range


def mentions_in(report: ReportText, *, of_koboldcpp: bool) -> Iterator[Mention]:
    own = _KOBOLDCPP if of_koboldcpp else _LLAMA_CPP
    anywhere = [re.compile(pattern) for pattern in (*own, *_ANY_PROJECT)]
    in_prose = [*anywhere, re.compile(_OTHER_VERSION)]
    if not of_koboldcpp:
        in_prose.append(re.compile(_BARE_NUMBER))
    for number, line in enumerate(report.lines):
        taken: list[range] = []
        for pattern in in_prose if line.is_prose else anywhere:
            for found in islice(pattern.finditer(line.text.lower()), _MOST_ON_A_LINE):
                span = range(*found.span())
                if any(span.start < other.stop and other.start < span.stop for other in taken):
                    continue
                if named := _named(found, line, report):
                    taken.append(span)
                    yield Mention(*named, number, span)


def _named(found: re.Match[str], line: Line, report: ReportText) -> tuple[tuple[str, ...], Form] | None:
    parts = {name: text for name, text in found.groupdict().items() if text}
    before = found.string[max(0, found.start() - _CONTEXT) : found.start()]
    if "other" in parts:
        # Most are of the reporter's system, or number a section.
        may_be_meant = line.field == "title" or parts["other"][0] in "vb" or report.other_project
        return ((parts["other"],), Form.FOREIGN) if may_be_meant else None
    if "short" in parts:
        if "named" in parts and line.is_prose:
            return (f"1.{parts['short']}",), Form.NAME
        return ((f"1.{parts['short']}",), Form.BARE_NUMBER) if line.field == "title" else None
    if "bare" in parts:
        is_build = _may_be_a_build(parts["bare"], before) and line.field not in ("hardware", "model")
        return ((f"b{parts['bare']}",), Form.BARE_NUMBER) if is_build else None
    if "pull" in parts:
        if line.is_printed and line.field != "first bad":
            return None
        is_own = not report.other_project
        if "project" in parts:
            is_own = parts["project"] in ("llama.cpp", "koboldcpp")
        return (f"#{parts['pull']}",), Form.PULL_REQUEST if is_own else Form.FOREIGN
    if "release" in parts:
        if "named" not in parts and (_LOG_LINE.search(before) or not line.is_prose):
            return None
        if "fork" in parts:
            return (parts["release"] + parts["fork"],), Form.FOREIGN
        return (parts["release"],), Form.PRINTED if "welcome to" in before else Form.NAME
    names = []
    if "hash" in parts:
        # A whole hash would be fetched from the server, which has those of every fork too.
        names.append(parts["hash"][:20])
    # A build from a shallow clone counts from 1.
    if len(parts.get("build", "")) > 3:
        names.append(f"b{parts['build']}")
    if "hash" in parts:
        return tuple(names), Form.PRINTED if "build" in parts else Form.NAME
    if found[0].startswith(("build", "version", "release")) and _OWNED_BY_ANOTHER.search(before):
        return (parts["build"],), Form.FOREIGN
    return tuple(names), Form.NAME


def _may_be_a_build(number: str, before: str) -> bool:
    is_a_size = int(number) % 256 == 0 or int(number) % 1000 == 0
    is_owned = _OWNED_BY_ANOTHER.search(before) or _VALUE_OF_A_FLAG.search(before)
    return not (is_a_size or is_owned or _GRAPHICS_CARD.fullmatch(number))
