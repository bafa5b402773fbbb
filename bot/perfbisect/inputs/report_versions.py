"""Finds the commits that a report names, and the plain labels beside them, such as "good" or "first bad".

No sentence is understood here. A clause with a negation, or with words of both kinds, gives no label, and
the labels are used only if they agree with each other and with the order of history.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice, pairwise

from perfbisect.errors import BadInput
from perfbisect.git.naming import Naming, label
from perfbisect.git.repository import Repository
from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.mentions import Form, ReportMention, mentions_in_report
from perfbisect.inputs.report_text import Field, ReportText
from perfbisect.inputs.symptom_words import in_plain_tones
from perfbisect.inputs.versions import resolve

_MOST_MENTIONS = 1000
_MOST_LOOKED_UP = 60


@dataclass(frozen=True)
class TrustedHistory:
    """The commits that a stranger's report may name. Any fork's code could be named otherwise."""

    repository: Repository
    naming: Naming
    newest: str  # This is the tip of the default branch.
    tips: Sequence[str]  # A commit counts if it leads to one of these, or has a tag.
    holds_project: Callable[[str], bool]

    def commit_named(self, name: str) -> str | None:
        try:
            sha = resolve(self.repository, name, self.naming).sha
        except BadInput:
            return None
        is_merged = any(self.repository.is_ancestor(sha, tip) for tip in self.tips)
        if not is_merged and not self.repository.git("tag", "--points-at", sha):
            return None
        return sha if self.holds_project(sha) else None


@dataclass(eq=False)
class Version:
    """A commit that a report names, with all of its mentions."""

    sha: str
    name: str
    position: int  # So many commits lead to it, so a higher one is newer.
    mentions: list[ReportMention] = field(default_factory=list)

    @property
    def forms(self) -> set[Form]:
        return {mention.form for mention in self.mentions}

    @property
    def is_sure(self) -> bool:
        """Tell whether one of its mentions is surely meant as a version."""
        return any(mention.is_sure for mention in self.mentions)

    def fields(self, report: ReportText) -> set[Field]:
        return {report.lines[mention.line].field for mention in self.mentions}


@dataclass
class NamedVersions:
    known: list[Version]  # The oldest comes first.
    unknown: list[ReportMention]

    def at(self, sha: str) -> Version | None:
        return next((version for version in self.known if version.sha == sha), None)


def oldest_first(versions: Sequence[Version]) -> list[Version]:
    return sorted(versions, key=lambda version: version.position)


def versions_in(report: ReportText, history: TrustedHistory, patterns: Sequence[str]) -> NamedVersions:
    """Return the versions that the report names. `patterns` are as for `mentions_in_report`.

    A build's number does not stand in for its unknown hash, since a fork or a branch counts other commits.
    """
    mentions = islice(mentions_in_report(report, history.naming, patterns), _MOST_MENTIONS)
    versions: dict[str, Version] = {}
    commits: dict[str, str | None] = {}
    unknown = []
    for mention in sorted(mentions, key=lambda mention: mention.form == Form.LOOSE):
        if mention.form == Form.FOREIGN:
            unknown.append(mention)
            continue
        if mention.name not in commits and len(commits) < _MOST_LOOKED_UP:
            commits[mention.name] = history.commit_named(mention.name)
        sha = commits.get(mention.name)
        if not sha:
            unknown.append(mention)
            continue
        if sha not in versions:
            versions[sha] = Version(sha, _name_to_show(mention, sha, history), history.repository.count(sha))
        versions[sha].mentions.append(mention)
    return NamedVersions(oldest_first(list(versions.values())), unknown)


def _name_to_show(mention: ReportMention, sha: str, history: TrustedHistory) -> str:
    is_a_release = "." in mention.name
    if is_a_release:
        return mention.name
    return label(history.repository, sha, history.naming) or sha[:9]


class Label(Enum):
    """Where a symptom is sought, a version that has it counts as slow, and one without it as fast."""

    FAST = auto()
    SLOW = auto()
    BLAMED = auto()  # It is the first slow one.
    SINCE = auto()  # "Since X" mostly includes X.
    UNCLEAR = auto()  # "After X" may or may not include X, and a clause may give no label.


@dataclass
class Labels:
    of: defaultdict[Version, set[Label]] = field(default_factory=lambda: defaultdict(set))
    # The report sets these against each other. The older one comes first.
    pairs: list[tuple[Version, Version]] = field(default_factory=list)
    speeds: defaultdict[Version, list[float]] = field(default_factory=lambda: defaultdict(list))

    def is_paired(self, version: Version) -> bool:
        return any(version in pair for pair in self.pairs)

    def say_anything_of(self, version: Version) -> bool:
        return bool(self.is_paired(version) or self.of[version] or self.speeds[version])

    def having(self, *labels: Label) -> list[Version]:
        """Return the versions with any of the labels, oldest first."""
        return oldest_first([version for version, own in self.of.items() if own.intersection(labels)])


BLAME = re.compile(
    r"\b(first (bad|slow)|culprit|bisect\w*|introduc\w+|caus(e[sd]|ing)|offending|revert\w*(?! to| back)"
    r"|regression point|(start|beg[aiu]n)\w* (from|with|at|in)|onwards?|(and|or) (later|newer))\b"
)
LINES_TO_A_CAPTION = 25
_FAST = (
    r"no (?:issue|problem|regression|slowdown)s?|unaffected|good|fine|ok|okay|normal(?:ly)?|fast(?:er)?|quick"
    r"|(?:did|does)(?: not|n['’]t) (?:happen|occur|have (?:this|the) (?:issue|problem|slowdown|regression))"
    r"|better|work(?:s|ed|ing)?|baseline|old(?:er)?|previous(?:ly)?|fix(?:e[sd])?|restore[sd]"
    r"|(?:full|expected) speed|before(?= ?[:)(]|\W*$)|(?:roll\w* ?back|revert\w*|downgrad\w*|back) to"
)
_SLOW = r"bad|slow\w*|regress\w*|dropp?\w*|degrad\w*|worse|broken|affected|after(?= ?[:)(]|\W*$)"
_TONE = re.compile(rf"\b(?:(?P<fast>{_FAST})|{_SLOW})\b")
_OPPOSITE_TONE: dict[Label | None, Label] = {Label.FAST: Label.SLOW, Label.SLOW: Label.FAST}
_NEGATION = re.compile(r"\b(not|no|never|without|except|neither|\w+n['’]t|(do|does|did|is|ca)nt|parent)\b")
_HEDGE = re.compile(
    r"\?|\b(maybe|perhaps|probably|possibly|likely|might|may|guess|suspect\w*|think|unknown|unsure|some\w*"
    r"|around|after|before|between|last|prior|until|good|work(s|ed|ing)?|tried|tested|earlier|older|see"
    r"|related)\b"
)
_PREPOSITIONS = {
    Label.FAST: r"(?:updat|upgrad|mov|switch|went|go)\w* from",
    Label.SINCE: r"since|as of",
    Label.UNCLEAR: r"after|post|before|pre|prior to|until|up to|from|between|(?:newer|older|later) than",
}
# Each version becomes one character of Unicode's private area, so that clauses can be searched for words.
_FIRST_TOKEN = 0xE000
_TOKEN = re.compile(r"[\ue000-\uf8ff]")
_JOINS_TWO = r"(?:\bto\b|\bvs\b|\bversus\b|-+>|=>|→|\.\.)"
_COMPARES = re.compile(r"\b(?:than|compared (?:to|with)|vs|versus|relative to)\b")
_ALL_BUILDS = re.compile(r"\b(all|every) (build|version|release)")
_CLAUSE_END = re.compile(
    r"[.!?;,](?:\s|$)|\b(?:and(?! later| newer)|while|whereas)\b"
    r"|\bbut\b(?=.{0,40}(?:[\ue000-\uf8ff]|\b(?:now|latest|new\w*|current|recent)\b))"
)
_SPEED = re.compile(r"(\d{1,6}(?:\.\d+)?)\W{0,3}(?:t/s|tps|tk/s|tok(?:en)?s? ?(?:/|per )s)")
_SPEED_COLUMN = re.compile(r"(?!.*(\bms\b|time|%|diff|change)).*(t/s|tps|tok\w* ?/ ?s|\b(pp|tg)\d*\b)")
_FIGURE = re.compile(r"\W*(\d{1,6}(\.\d+)?)(?![\d,])")
_LONGEST_CAPTION = 60
_LONGEST_LINE = 1500

# A line's mentions, each with its version unless the project lacks it.
_LineMentions = list[tuple[ReportMention, Version | None]]


def labels_in(report: ReportText, named: NamedVersions, *, of_symptom: bool) -> Labels:
    """Return what the report says of each of its versions: of their speed, or else of a symptom."""
    labels = _Labeller(report, named, in_plain_tones if of_symptom else str).read()
    if of_symptom:
        labels.speeds.clear()
    return labels


class _Labeller:
    """In the methods here, `versions` gives the known version that each token of a line stands for."""

    def __init__(self, report: ReportText, named: NamedVersions, reword: Callable[[str], str]) -> None:
        self._reword = reword
        self._report = report
        self._named = named
        self._labels = Labels()
        project = any_of(report.vocabulary.project_names)
        self._filler = (
            rf"(?:[^\w\ue000-\uf8ff]|\b(?:the|release|build|version|commit|tag|pr|{project}|v)s?\b)*"
        )
        self._by_line: dict[int, _LineMentions] = defaultdict(list)
        for version in named.known:
            for mention in version.mentions:
                self._by_line[mention.line].append((mention, version))
        for mention in named.unknown:
            if mention.is_sure:
                self._by_line[mention.line].append((mention, None))

    def read(self) -> Labels:
        for number, mentions in sorted(self._by_line.items()):
            self._read_line(number, mentions)
        self._read_first_bad_field()
        return self._labels

    def _read_line(self, number: int, mentions: _LineMentions) -> None:
        line = self._report.lines[number]
        text, versions = _with_tokens(line.text, mentions)
        has_words = re.search(r"[a-z]", re.sub(self._filler, "", text))
        if not has_words:
            text = f"{self._caption_above(number)} {text}"
        text = self._reword(text[:_LONGEST_LINE])
        if line.is_prose or len(text) < 2 * _LONGEST_CAPTION:
            unpaired = self._read_pairs(text, versions)
            for clause in _CLAUSE_END.split(text):
                self._read_comparison(clause, unpaired)
        if len(mentions) == 1 and len(versions) == 1:
            (version,) = versions.values()
            if speeds := self._speeds_in_row(number, text):
                self._labels.speeds[version] = speeds

    def _caption_above(self, number: int) -> str:
        """Return the few words, such as "Before:", that head a version which has a line to itself."""
        lines = self._report.lines
        for above in range(number - 1, max(0, number - LINES_TO_A_CAPTION), -1):
            line = lines[above]
            if above in self._by_line or line.field != lines[number].field:
                break
            if line.is_prose and line.text.strip() and not re.search(r" --?[a-z]", line.text):
                is_caption = len(line.text) <= _LONGEST_CAPTION and re.search(r"^[#*]|:\W*$", line.text)
                return f"{line.text.lower().strip('#*: ')}:" if is_caption else ""
        return ""

    def _read_pairs(self, text: str, versions: dict[str, Version]) -> dict[str, Version]:
        """Note the versions that the line sets against each other. Return those that are left to label."""
        for first, second in pairwise(_TOKEN.finditer(text)):
            before = text[: first.start()]
            between = text[first.end() : second.start()]
            are_two_known = first[0] != second[0] and first[0] in versions and second[0] in versions
            # "All builds from A to B" are alike.
            if not are_two_known or _ALL_BUILDS.search(before):
                continue
            is_a_range = self._is_range(before, between)
            if is_a_range or _COMPARES.search(between):
                older, newer = oldest_first([versions[first[0]], versions[second[0]]])
                self._labels.pairs.append((older, newer))
                if is_a_range:
                    # "Slower from A to B" says nothing of either alone.
                    versions = {token: each for token, each in versions.items() if each not in (older, newer)}
        return versions

    def _is_range(self, before: str, between: str) -> bool:
        # Nothing stands between the two ends of a link's range.
        if not between or re.fullmatch(f"{self._filler}{_JOINS_TWO}{self._filler}", between):
            return True
        return "and" in between and bool(re.search(rf"between{self._filler}$", before))

    def _read_comparison(self, clause: str, versions: dict[str, Version]) -> None:
        """Label a clause's subject, and give the opposite label to what it is compared with."""
        parts = _COMPARES.split(clause, maxsplit=1)
        if len(parts) == 1:
            self._read_clause(clause, versions)
            return
        subject, compared = parts
        token = _TOKEN.search(compared)
        if token and not subject.strip():
            # In "compared to A it is slower", the subject comes last.
            subject = compared[token.end() :]
            compared = compared[: token.end()]
        tone = self._read_clause(subject, versions)
        self._read_clause(compared, versions, _OPPOSITE_TONE.get(tone))

    def _read_clause(
        self, clause: str, versions: dict[str, Version], implied: Label | None = None
    ) -> Label | None:
        """Label the clause's versions, and return its tone."""
        all_tones = (Label.FAST if found["fast"] else Label.SLOW for found in _TONE.finditer(clause))
        tones = list(dict.fromkeys(all_tones))
        tone = tones[0] if tones else implied
        is_negated = _NEGATION.search(_TONE.sub("", clause))
        if is_negated or len(tones) > 1:
            tone = Label.UNCLEAR
        elif BLAME.search(clause) and tone != Label.FAST:
            tone = Label.SINCE if _HEDGE.search(clause) else Label.BLAMED

        tokens = list(dict.fromkeys(_TOKEN.findall(clause)))
        speeds = [float(speed) for speed in _SPEED.findall(clause)]
        for index, token in enumerate(tokens):
            if token not in versions:
                continue
            own_label: Label | None
            if len(tokens) == 2 and len(tones) == 2 and not is_negated:
                own_label = tones[index]  # This reads "bad: A good: B".
            else:
                own_label = self._label_by_preposition(clause.partition(token)[0], tone)
            if own_label:
                self._labels.of[versions[token]].add(own_label)
            if len(tokens) == 1 and speeds:
                self._labels.speeds[versions[token]] = speeds
        return tone

    def _label_by_preposition(self, before: str, tone: Label | None) -> Label | None:
        """Return the label that the words right before a version give it, or else the clause's tone."""
        if tone == Label.BLAMED and not re.search(rf"\b(after|before|between){self._filler}$", before):
            return tone
        for own_label, words in _PREPOSITIONS.items():
            if re.search(rf"\b(?:{words})(?! ?[:(]){self._filler}$", before[-_LONGEST_CAPTION:]):
                return own_label
        return tone

    def _speeds_in_row(self, number: int, text: str) -> list[float]:
        """Return the speeds in a row of the reporter's own list or table, with a row for each version."""
        if re.match(rf"{self._filler}{_TOKEN.pattern} ?[-:=]", text[:_LONGEST_CAPTION]):
            return [float(speed) for speed in _SPEED.findall(text)]
        lines = self._report.lines
        top = number
        while top > max(0, number - LINES_TO_A_CAPTION) and "|" in lines[top - 1].text:
            top -= 1
        headings = lines[top].text.lower().split("|")
        cells = lines[number].text.split("|")
        if top == number or len(headings) != len(cells) or "test" in map(str.strip, headings):
            return []
        speeds = []
        for heading, cell in zip(headings, cells, strict=True):
            figure = _FIGURE.match(cell)
            if figure and _SPEED_COLUMN.match(heading):
                speeds.append(float(figure[1]))
        return speeds

    def _read_first_bad_field(self) -> None:
        """Blame the version in the form's field for it, unless the field hedges or names several."""
        report = self._report
        inside = [version for version in self._named.known if Field.FIRST_BAD in version.fields(report)]
        text = re.sub(r"https?://\S+", "", report.field(Field.FIRST_BAD).lower())
        if len(inside) == 1 and not _HEDGE.search(text) and not _NEGATION.search(text):
            self._labels.of[inside[0]].add(Label.BLAMED)


def _with_tokens(text: str, mentions: _LineMentions) -> tuple[str, dict[str, Version]]:
    """Return the line with a token for each version and without links, and each token's known version."""
    text = _TOKEN.sub(" ", text.lower())
    identities = list(dict.fromkeys(version or mention.shown for mention, version in mentions))
    versions = {}
    for mention, version in sorted(mentions, key=lambda pair: -pair[0].span.start):
        token = chr(_FIRST_TOKEN + identities.index(version or mention.shown))
        text = text[: mention.span.start] + token + text[mention.span.stop :]
        if version:
            versions[token] = version
    return re.sub(r"https?://[^\s\ue000-\uf8ff]*", "", text), versions
