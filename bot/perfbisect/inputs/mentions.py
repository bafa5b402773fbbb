"""Finds the names of versions in other text: in a typed line, a GitHub address or a whole bug report.

A typed line is meant to name a version, so every word of it has to be understood. A report is mostly about
other things, so there only the forms that are rarely anything else count.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto
from itertools import islice
from urllib.parse import unquote

from perfbisect.errors import BadInput
from perfbisect.git.naming import HASH, Naming
from perfbisect.git.repository import Repository
from perfbisect.inputs.lookup import (
    LATEST,
    RefKind,
    any_of,
    by_ref,
    is_local_ref,
    is_pull_ref,
    parse_moment,
    parse_month,
    project_names,
    split_ancestry,
)
from perfbisect.inputs.packages import packages_in
from perfbisect.inputs.report_text import Field, ReportText

# A pasted name may come with any of these around it.
WRAPPING = " \t\r\n`'\"<>“”‘’\u00a0\ufeff\u200b"
_PAGE = re.compile(
    r"(?:https?://[^/\s]+|(?:www\.)?github\.com)/(?P<repository>[^/\s]+/[^/\s]+)/(?P<path>[^?#\s]+)\S*", re.I
)
_PATHS_WITH_A_NAME = (
    r"pull/\d+/(?:commits|changes)/(\w+)",
    r"commit/([^/]+?)(?:\.patch|\.diff)?",
    r"releases/download/([^/]+)/.*",
    r"archive/(?:refs/(?:tags|heads)/)?(.+)\.(?:zip|tar\.gz)",
    r"(?:releases/tag|tree|commits)/(.+)",
)
# In the address of a comparison, an end may be OWNER:NAME or OWNER:REPOSITORY:NAME.
_OWNER_OF_AN_END = re.compile(r"(^|(?<=\.\.))[\w-]+:([\w.-]+:)?")


class Form(Enum):
    """How a version is written, which tells how surely it is meant as one."""

    PRINTED = auto()  # A program printed it, as a build with its hash or in a greeting.
    HASH = auto()
    NAME = auto()  # It is a build, a release or a tag.
    PULL_REQUEST = auto()
    LATEST = auto()
    LOOSE = auto()  # It is a number, a branch or a date, which may well describe something else.
    FOREIGN = auto()  # It is not in the project's numbering.


@dataclass(frozen=True)
class Mention:
    name: str  # On its own, this names the same version.
    form: Form
    is_relative: bool = False  # It stands as in "before b123", which is not b123.


# In a typed line

_DECORATION = r"(?:HEAD -> |tag: )?[\w./+-]+"
_URL = re.compile(r"(?:https?://|(?<![\w./])github\.com/)[^\s<>()\[\]`'\"]+")
_WORD = re.compile(r"[<>]=?|[^\s()\[\]<>,;|*`'\"“”‘’]+")
_VARIANT = (
    r"cuda[\d.]*|cu\d+|nocuda|vulkan|rocm|hip|sycl|cpu|metal|git|bin|dirty|source"
    r"|win(?:dows)?|linux|ubuntu|mac(?:os)?|x64|x86_64|amd64|arm64|aarch64"
)
_FILLER = (
    r"a|the|this|my|i|it|is|was|as|of|on|in|at|by|from|since|with|using|around|about"
    r"|up|starting|onwards?|later|newer|earlier|older|above|below|tip|head|branch|tag|commit|hash|sha"
    r"|build|version|release|stable|official|good|bad|first|last|known|works|working|worked|fine|ok"
    r"|broken|fast|slow|still|tested|update|updated|updating|upgrading|welcome|[@#]"
)
# These stand between two versions, or between a version and "later".
_JOINING = re.compile(r"[-+/&]|to|vs|versus|or|and|through|thru|until|plus", re.I)
# After one of these, a version stands for another one near it.
_RELATION = re.compile(
    r"before|prior|pre|preceding|previous|parent|without|except|not|revert\w*|<|after|post|following|than|>",
    re.I,
)
_MOST_WORDS_IN_A_DATE = 4


def mentions_in_line(repository: Repository, text: str, naming: Naming) -> list[Mention]:
    """Return the versions that a typed line names, each once."""
    return _LineReader(repository, naming).mentions(text)


class _LineReader:
    """Rewrites each form of several words as one name, and then reads the line word by word.

    A word counts only if all of it is understood: `b123-mix` is some fork's build, not b123.
    """

    def __init__(self, repository: Repository, naming: Naming) -> None:
        self._repository = repository
        self._naming = naming
        project = project_names(naming)
        program = rf"{project}(?:[-_](?:{_VARIANT}|server|bench|cli))*(?:\.exe|\.py)?"
        self._filler = re.compile(rf"{program}|{_VARIANT}|{_FILLER}", re.I)
        self._fork = re.compile(any_of(spelling.forks for spelling in naming.spellings), re.I)
        # Packagers put these around a version, from the outside in.
        self._packaging = (
            r"\.(?:zip|7z|tgz|exe|deb|rpm|(?:pkg\.)?tar(?:\.\w+)?)$",
            rf"[/\\](?:build[/\\])?(?:bin[/\\])?{program}$",
            rf"^(?:.*[/\\])?{project}(?:[-_](?:{_VARIANT}))*[-_/@=:]+",
            rf"(?:[-_.](?:{_VARIANT}))+$",
            r"(?:\+dfsg\d*)?(?:-r?\d{1,2}(?:\.fc\d+)?)?\+?$",
            rf"^(?:master-|\S+\.r\d+\.g?)(?={HASH}$)",
        )

    def mentions(self, text: str) -> list[Mention]:
        words = self._words(text)
        found = []
        joined = []  # These stand beside a word such as "to", or cast doubt on the others.
        is_understood = True
        for start, end, mention in self._phrases(words):
            before = words[:start]
            after = words[end:]
            if not mention:
                is_understood = is_understood and self._means_nothing(words[start])
                continue
            if mention.form != Form.HASH and before and self._may_belong_to(before[-1], mention.name):
                is_understood = False
                mention = Mention(mention.name, Form.LOOSE)
                is_joined = True
            else:
                mention = replace(mention, is_relative=self._is_relative(before, after))
                is_joined = any(map(_JOINING.fullmatch, before[-1:] + after[:1]))
            found.append(mention)
            if is_joined or mention.form != Form.LOOSE:
                joined.append(mention)
        if any(mention.form in (Form.HASH, Form.NAME) for mention in found):
            # Beside a sure name, a date or a branch mostly describes it.
            return list(dict.fromkeys(joined))
        if not is_understood:
            return []  # "The current driver" names no version.
        return list(dict.fromkeys(found))

    def _words(self, text: str) -> list[str]:
        text = _URL.sub(_name_of_page, text)
        for package in packages_in(text, self._naming.spellings):
            if package.is_understood:
                with_its_path = rf"[^\s(\[]*{re.escape(package.name)}(?![\w-])([/\\]\S*)?"
                text = re.sub(with_its_path, f" {package.version or ''}", text)
        for pattern, replacement in _rewrites(project_names(self._naming)):
            text = re.sub(pattern, replacement, text, flags=re.I)
        words = [word.rstrip(".:!?…").lstrip(":=~≈") for word in _WORD.findall(text)]
        return [word for word in words if word]

    def _phrases(self, words: list[str]) -> Iterator[tuple[int, int, Mention | None]]:
        """Yield where each name starts and ends. Each other word comes with None."""
        start = 0
        while start < len(words):
            length, mention = self._first_phrase(words[start : start + _MOST_WORDS_IN_A_DATE])
            yield start, start + length, mention
            start += length

    def _first_phrase(self, words: list[str]) -> tuple[int, Mention | None]:
        """Return how many of the words belong together, and the version that they name."""
        if re.fullmatch(LATEST, words[0], re.I):
            what = words[1] if len(words) > 1 else ""
            ref = by_ref(self._repository, what)
            is_a_branch = ref is not None and ref.ref_kind == RefKind.BRANCH
            if is_a_branch or re.fullmatch("release|stable|master|main", what, re.I):
                return 2, Mention(f"{words[0]} {what}", Form.LATEST)
            return 1, Mention(words[0], Form.LATEST)
        for length in range(len(words), 0, -1):
            phrase = " ".join(words[:length])
            if parse_month(phrase) or parse_moment(phrase, datetime.now(UTC)):
                return length, Mention(phrase, Form.LOOSE)
        return 1, self._mention_in_word(words[0])

    def _mention_in_word(self, word: str) -> Mention | None:
        name, ancestry = split_ancestry(word)
        form = self._form_of(name)
        for pattern in self._packaging:
            if form:
                break
            name = re.sub(pattern, "", name, count=1, flags=re.I)
            form = self._form_of(name)
        if not form:
            return None
        if ancestry and form == Form.LOOSE:
            form = Form.NAME
        return Mention(name + ancestry, form)

    def _form_of(self, name: str) -> Form | None:
        lower = name.lower()
        if name == "HEAD":
            return Form.LOOSE
        if self._means_nothing(name):
            return None
        if ref := by_ref(self._repository, name):
            is_a_numbered_tag = ref.ref_kind == RefKind.TAG and re.search(r"\d", name)
            return Form.NAME if is_a_numbered_tag else Form.LOOSE
        if re.fullmatch(rf"b\d{{1,6}}-{HASH}|\S+-\d+-g{HASH}", lower):
            return Form.HASH
        if re.fullmatch(HASH, lower):
            # Digits alone may be a size, and letters alone a word.
            is_mixed = not (lower.isdigit() or lower.isalpha())
            return Form.HASH if is_mixed or self._repository.find_commit(lower) else None
        if re.fullmatch(r"#\d{1,9}|b\d{1,6}|v\d{3,6}|v\d+(\.\w+)+", lower):
            return Form.NAME
        if by_ref(self._repository, f"v{name}") or is_local_ref(name) or is_pull_ref(name):
            return Form.NAME
        if re.fullmatch(r"\d+(\.\d+)+", name):
            own_prefix = "0.0." if self._naming.build_numbers else f"{self._naming.major}."
            return Form.NAME if name.startswith(own_prefix) else Form.LOOSE
        # A number may be a build, a short release or a short hash, but 2026 is a year.
        if re.fullmatch(r"(?!20[23]\d$)(?=.*\d)[0-9a-f]{2,6}", lower):
            return Form.LOOSE
        return None

    def _may_belong_to(self, word: str, name: str) -> bool:
        """Tell whether the name after this word may be the version of something else, as in "Vulkan 1.3"."""
        if not re.match(r"v?\d+\.", name):
            return bool(self._fork.fullmatch(word))
        if re.fullmatch(_VARIANT, word, re.I):
            return True
        is_known = self._means_nothing(word) or re.fullmatch(LATEST, word, re.I)
        return not is_known and not self._mention_in_word(word)

    def _means_nothing(self, word: str) -> bool:
        """Tell whether the word is a known one that names no version."""
        return any(words.fullmatch(word) for words in (self._filler, _JOINING, _RELATION))

    def _is_relative(self, before: list[str], after: list[str]) -> bool:
        for word in reversed(before):
            if _RELATION.fullmatch(word):
                return True
            if not (self._filler.fullmatch(word) or word.lower() == "to"):
                break
        return bool(after) and after[0].lower() in ("reverted", "parent")


def _rewrites(project: str) -> list[tuple[str, str]]:
    """Return the substitutions that turn each form of several words into one word, in their order."""
    ref_names = rf"\((?=[^()]*(?:HEAD|tag: |origin/|upstream/)){_DECORATION}(?:, {_DECORATION})*\)"
    pull_request = r"\b(?:pr|pull request)"
    return [
        # git prints these.
        (r"\b(?:HEAD is now at|Previous HEAD position was|HEAD detached at)\b", ""),
        (rf"\b({HASH}) {ref_names}", r"\1"),
        # GitHub links these.
        (rf"(?:[\w.-]+/[\w.-]+|{project}|{pull_request} ?)#(?=\d)|{pull_request}[ -]?(?=\d)", " #"),
        (rf"[\w.-]+(?:/[\w.-]+)?@(?={HASH}\b)", ""),
        # The programs print these, and they also print them as one word.
        (rf"(?:v?\d[\w.-]* \()?\bbuild[ :=]*b?(\d{{1,6}}),? commit:? ({HASH})\b\)?", r" b\1-\2"),
        (rf"(?:\b(?:build|version) ?[:=] ?b|(?<![\w.#/-]))(\d{{1,6}}) \(({HASH})\)", r" b\1-\2"),
        (rf"\b({HASH}) \((\d{{1,6}})\)", r"b\2-\1"),
        (r"\bbuild[ :=#]+(?!20\d\d[-/]\d\d\b)b?(\d{1,6})\b(?!\.\d)", r"b\1"),
        (r"\bversion[ :=]+(?=\d{3,6}\b(?!-)|\d+\.\d)", "version v"),
        # These hold two versions in one word.
        (rf"(?<![\w./-])(b\d{{1,6}})[-/](b\d{{1,5}}|\d{{3,6}}|{LATEST})\b(?!-)", r"\1 - \2"),
        (r"(?<![\w./-])(v?\d+\.[\d.]+)[-/](v?\d+\.[\d.]+)", r"\1 - \2"),
        (r"[-=]+>|[→–—]", " - "),
        # These are other ways to write a known word.
        (r"\b(pre|post)-", r"\1 "),
        (r"\bmost recent\b", "latest"),
        (r"['’]s\b", ""),
    ]


def _name_of_page(url: re.Match[str]) -> str:
    try:
        return name_in_url(url[0]) or ""
    except BadInput:
        return ""  # It links to an issue, say.


# In a bug report

# Projects build their patterns from these. See `mentions_in_report` for the names of the groups.
WHOLE_HASH = rf"{HASH}(?![0-9a-z])"
BUILD_NUMBER = r"(?!0|202\d\b(?! \())\d{4,5}(?![.,]?\w)"
UNIT = (
    r"(?! - )\W{0,3}(?:[tk]o?k?(?:en)?s? ?/|tps|it/|[mn]?s\b|sec|min|[kmgt]i?b|[bkx]\b|%|bpw|tok"
    r"|[mg]hz|mt/s|v\b|context|ctx|prompt|word|char|xt|ti\b)"
)
_MIXED_HASH = rf"(?=[0-9]{{0,39}}[a-f])(?=[a-f]{{0,39}}[0-9]){WHOLE_HASH}"
_PULL_NUMBER = r"(?P<pull>\d{3,6})\b"
_OF_ANY_PROJECT = (
    rf"(?:/commits?/|/compare/|/tree/|(?<=\w)\.\.\.?)(?P<hash>{WHOLE_HASH})",
    # A part of a UUID, a digest or a file's address is no commit.
    rf"(?<![\w=])(?<!blob/)(?<!assets/)(?<!sha256:)(?<!-[0-9a-f]{{4}}-)(?P<hash>{_MIXED_HASH})"
    r"(?!-[0-9a-f]{4}-)",
    rf"(?:\[[^\]\n]{{0,12}}\]\()?https?://[\w./-]{{1,80}}?/(?P<project>[\w.-]+)/pull/{_PULL_NUMBER}",
    rf"(?:(?<![\w&/])#|\b(?:pr|pull request) ?#?){_PULL_NUMBER}",
)
_OTHER_VERSION = r"(?<![\w./-])(?P<other>v?\d{1,3}\.\d{1,3}\.\d{1,4}|v\d{1,3}\.\d{1,3}|b\d{4,5})(?!\.?\d)"
_BARE_NUMBER = rf"(?<![\w.,:/=#-])v?(?P<bare>{BUILD_NUMBER})(?!{UNIT}| ?(?:to|->|→|-|vs\.?) ?\d+{UNIT})"
_OWNERS_OF_NUMBERS = (
    r"driver|windows|bios|kernel|msvc|macos|ubuntu|android|nvidia-smi|rtx|gtx|rx|radeon|ryzen|epyc|xeon"
    r"|core|ddr\d|port|ada"
)
_ENDS_IN_A_FLAG = re.compile(r"(?<!\S)`?--?[a-z][\w-]* $")
_GRAPHICS_CARD = re.compile(r"[1-5]0[5-9]0|1660|1650")
_SIGN_OF_A_LOG = re.compile(r" = |namespace\(|ctxlimit|\w_\w+[:=]|speed:|time:")
# A failing program prints these, and reporters quote them: places in the source, addresses and codes.
_FIGURE_OF_A_FAILURE = re.compile(
    r"\.(?:c|cc|cpp|cu|cuh|h|hpp|m|py|comp)[:(]\d+\b|\b0x[0-9a-f]+|#\d+ +0x|\b(?:ip|sp|pc) [0-9a-f]{8,}"
    r"|\b(?:segfault at|address|buildid:?) [0-9a-f]+|assert\w*\(.{0,200}?\)(?! ?[-+*/<>=!&|)])"
    r"|\b(?:line|lwp|pid|process|thread|signal|errno|code|status)[ :=#]{1,3}-?\d+\b(?!\.\d)"
)
_MOST_ON_A_LINE = 20
_CHARACTERS_OF_CONTEXT = 100
# A whole hash would be fetched from the server, which has those of every fork too.
_HASH_DIGITS_USED = 20


@dataclass(frozen=True, kw_only=True)
class ReportMention(Mention):
    line: int  # This is an index into the report's lines.
    span: range
    printed_build: str | None = None  # It stands beside the hash that is the name.
    bare_number: str | None = None  # The reporter wrote only this.

    @property
    def is_sure(self) -> bool:
        """Tell whether it is surely meant as a version of the project."""
        return self.form in (Form.PRINTED, Form.HASH, Form.NAME)

    @property
    def shown(self) -> str:
        """Return the version in a form that the reporter would recognise."""
        if self.printed_build:
            return f"{self.name} as {self.printed_build}"
        return self.bare_number or self.name


def mentions_in_report(
    report: ReportText, naming: Naming, own_patterns: Sequence[str]
) -> Iterator[ReportMention]:
    """Yield every word of a report that looks like a version, whether or not it is one of the project's.

    `own_patterns` find the project's versions in lower case, and the earlier one wins where two overlap.
    Their groups are `hash`, `build`, `release`, `short` for a release without its major version, `fork` for
    a fork's suffix, and `named` for a word before a release that says that it is one.
    """
    anywhere = [re.compile(pattern) for pattern in (*own_patterns, *_OF_ANY_PROJECT)]
    in_prose = [*anywhere, re.compile(_OTHER_VERSION)]
    if naming.build_numbers:
        in_prose.append(re.compile(_BARE_NUMBER))
    for number, line in enumerate(report.lines):
        patterns = in_prose if line.is_prose else anywhere
        taken = [range(*found.span()) for found in _FIGURE_OF_A_FAILURE.finditer(line.text.lower())]
        for pattern in patterns:
            for found in islice(pattern.finditer(line.text.lower()), _MOST_ON_A_LINE):
                if any(found.start() < span.stop and span.start < found.end() for span in taken):
                    continue
                if mention := _Match(report, naming, number, found).mention():
                    taken.append(mention.span)
                    yield mention


class _Match:
    """A match of a pattern in a report, whose surrounding words decide whether it is a version."""

    def __init__(self, report: ReportText, naming: Naming, number: int, found: re.Match[str]) -> None:
        self._report = report
        self._naming = naming
        self._number = number
        self._line = report.lines[number]
        self._found = found
        self._groups = {name: text for name, text in found.groupdict().items() if text}
        self._before = found.string[max(0, found.start() - _CHARACTERS_OF_CONTEXT) : found.start()]

    def mention(self) -> ReportMention | None:
        groups = self._groups
        if "other" in groups:
            return self._other_version(groups["other"])
        if "short" in groups:
            return self._short_release(groups["short"])
        if "bare" in groups:
            return self._bare_number(groups["bare"])
        if "pull" in groups:
            return self._pull_request(groups["pull"])
        if "release" in groups:
            return self._release(groups["release"])
        if "hash" in groups:
            return self._hash(groups["hash"][:_HASH_DIGITS_USED], groups.get("build"))
        return self._build(groups["build"])

    def _as(self, name: str, form: Form) -> ReportMention:
        return ReportMention(name, form, line=self._number, span=range(*self._found.span()))

    def _other_version(self, version: str) -> ReportMention | None:
        # Most are of the reporter's system, or number a section.
        if self._line.field == Field.TITLE or version[0] in "vb" or self._report.other_project:
            return self._as(version, Form.FOREIGN)
        return None

    def _short_release(self, number: str) -> ReportMention | None:
        release = f"{self._naming.major}.{number}"
        if "named" in self._groups and self._line.is_prose:
            return self._as(release, Form.NAME)
        if self._line.field == Field.TITLE:
            return replace(self._as(release, Form.LOOSE), bare_number=number)
        return None

    def _bare_number(self, number: str) -> ReportMention | None:
        is_a_size = int(number) % 256 == 0 or int(number) % 1000 == 0
        is_hardware = _GRAPHICS_CARD.fullmatch(number) or self._line.field in (Field.HARDWARE, Field.MODEL)
        if is_a_size or is_hardware or self._is_anothers_number() or _ENDS_IN_A_FLAG.search(self._before):
            return None
        return replace(self._as(f"b{number}", Form.LOOSE), bare_number=number)

    def _pull_request(self, number: str) -> ReportMention | None:
        if self._line.is_printed and self._line.field != Field.FIRST_BAD:
            return None
        if "project" in self._groups:
            own_names = any_of(self._report.vocabulary.project_names)
            is_own = bool(re.fullmatch(own_names, self._groups["project"]))
        else:
            is_own = not self._report.other_project
        return self._as(f"#{number}", Form.PULL_REQUEST if is_own else Form.FOREIGN)

    def _release(self, release: str) -> ReportMention | None:
        may_be_a_figure = _SIGN_OF_A_LOG.search(self._before) or not self._line.is_prose
        if may_be_a_figure and "named" not in self._groups:
            return None
        if "fork" in self._groups:
            return self._as(release + self._groups["fork"], Form.FOREIGN)
        return self._as(release, Form.PRINTED if "welcome to" in self._before else Form.NAME)

    def _hash(self, digits: str, build: str | None) -> ReportMention:
        if not build:
            return self._as(digits, Form.HASH)
        mention = self._as(digits, Form.PRINTED)
        # A build from a shallow clone counts from 1, so a low number means nothing.
        if len(build) <= 3:
            return mention
        return replace(mention, printed_build=f"b{build}")

    def _build(self, number: str) -> ReportMention:
        if self._found[0].startswith(("build", "version", "release")) and self._is_anothers_number():
            return self._as(number, Form.FOREIGN)
        return self._as(f"b{number}", Form.NAME)

    def _is_anothers_number(self) -> bool:
        owners = any_of([_OWNERS_OF_NUMBERS, *self._report.vocabulary.other_owners_of_builds])
        return bool(re.search(rf"\b{owners}\b[^,;.]{{0,25}}$", self._before))


def name_in_url(text: str) -> str | None:
    """Return the version that an address names, or None if the text is no address.

    Raises `BadInput` for the address of a page that names no version.
    """
    page = _PAGE.fullmatch(text.rstrip(".,;:!)"))
    if not page:
        return None
    path = unquote(page["path"]).rstrip("/")
    for pattern in _PATHS_WITH_A_NAME:
        if found := re.fullmatch(pattern, path):
            return found[1]
    if found := re.match(r"pulls?/(\d+)", path):
        return f"#{found[1]}"
    if path.startswith("releases/latest"):
        return "latest release"
    image_tag = re.search(r"[?&]tag=([\w.-]+)", page[0])
    if path.startswith("pkgs/") and image_tag:
        return image_tag[1]
    raise BadInput(
        f"{page['repository']}/{path} is not the page of a commit, a release, a branch or a pull request."
    )


def split_range(text: str) -> tuple[str, str] | None:
    """Return the ends of `A..B`, `A...B` or a comparison's address, or None if the text is no range."""
    text = text.strip(WRAPPING)
    if page := _PAGE.fullmatch(text):
        if not page["path"].startswith("compare/"):
            return None
        compared = unquote(page["path"].removeprefix("compare/")).rstrip("/")
        text = _OWNER_OF_AN_END.sub("", compared)
    ends = [end.strip(WRAPPING) for end in re.split(r"\.{2,3}|…", text)]
    if len(ends) == 2 and all(ends):
        return ends[0], ends[1]
    return None
