"""The plain labels that stand beside a report's versions, such as "good" or "first bad".

No sentence is understood here. A clause with a negation, or with words of both kinds, gives no label, and
`ends.py` takes the labels only if they agree with each other and with the order of history.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

from perfbisect.bug_reports.mentions import Form, Mention
from perfbisect.bug_reports.text import ReportText
from perfbisect.bug_reports.versions import NamedVersions, Version


class Label(Enum):
    FAST = auto()
    SLOW = auto()
    BLAMED = auto()  # it is the first slow one
    SINCE = auto()  # "since X" mostly includes X
    UNCLEAR = auto()  # "after X" may or may not, and neither may a clause that gives no label


_FAST = (
    r"no (?:issue|problem|regression|slowdown)s?|unaffected|good|fine|ok|okay|normal(?:ly)?|fast(?:er)?|quick"
    r"|(?:did|does)(?: not|n['’]t) (?:happen|occur|have (?:this|the) (?:issue|problem|slowdown|regression))"
    r"|better|work(?:s|ed|ing)?|baseline|old(?:er)?|previous(?:ly)?|fix(?:e[sd])?|restore[sd]"
    r"|(?:full|expected) speed|before(?= ?[:)(]|\W*$)|(?:roll\w* ?back|revert\w*|downgrad\w*|back) to"
)
_SLOW = r"bad|slow\w*|regress\w*|dropp?\w*|degrad\w*|worse|broken|affected|after(?= ?[:)(]|\W*$)"
_TONE = re.compile(rf"\b(?:(?P<fast>{_FAST})|{_SLOW})\b")
BLAME = re.compile(
    r"\b(first (bad|slow)|culprit|bisect\w*|introduc\w+|caus(e[sd]|ing)|offending|revert\w*(?! to| back)"
    r"|regression point|(start|beg[aiu]n)\w* (from|with|at|in)|onwards?|(and|or) (later|newer))\b"
)
_NEGATION = re.compile(r"\b(not|no|never|without|except|neither|\w+n['’]t|(do|does|did|is|ca)nt|parent)\b")
_HEDGE = re.compile(
    r"\?|\b(maybe|perhaps|probably|possibly|likely|might|may|guess|suspect\w*|think|unknown|unsure|some\w*"
    r"|around|after|before|between|last|prior|until|good|work(s|ed|ing)?|tried|tested|earlier|older|see|related)\b"
)
_FILLER = r"(?:[^\w\ue000-\uf8ff]|\b(?:the|release|build|version|commit|tag|pr|koboldcpp|llama\.cpp|v)s?\b)*"
_PREPOSITIONS = {
    Label.FAST: r"(?:updat|upgrad|mov|switch|went|go)\w* from",
    Label.SINCE: r"since|as of",
    Label.UNCLEAR: r"after|post|before|pre|prior to|until|up to|from|between|(?:newer|older|later) than",
}
# Each version becomes one character of Unicode's private area, so that clauses can be searched for words.
_FIRST_TOKEN = 0xE000
_TOKEN = re.compile(r"[\ue000-\uf8ff]")
_JOINS_TWO = re.compile(
    rf"{_FILLER}(?:\bto\b|\bvs\b|\bversus\b|-+>|=>|→|\.\.){_FILLER}|"
)  # or a link's range
_COMPARES = re.compile(r"\b(?:than|compared (?:to|with)|vs|versus|relative to)\b")
_CLAUSE_END = re.compile(
    r"[.!?;,](?:\s|$)|\b(?:and(?! later| newer)|while|whereas)\b"
    r"|\bbut\b(?=.{0,40}(?:[\ue000-\uf8ff]|\b(?:now|latest|new\w*|current|recent)\b))"
)
_SPEED = re.compile(r"(\d{1,6}(?:\.\d+)?)\W{0,3}(?:t/s|tps|tk/s|tok(?:en)?s? ?(?:/|per )s)")
_SPEED_COLUMN = re.compile(r"(?!.*(\bms\b|time|%|diff|change)).*(t/s|tps|tok\w* ?/ ?s|\b(pp|tg)\d*\b)")
_LONGEST_CAPTION = 60
_CAPTION_WITHIN = 25
_LONGEST_LINE = 1500


@dataclass
class Labels:
    of: defaultdict[Version, set[Label]] = field(default_factory=lambda: defaultdict(set))
    pairs: list[tuple[Version, Version]] = field(default_factory=list)  # set against each other, older first
    speeds: defaultdict[Version, list[float]] = field(default_factory=lambda: defaultdict(list))

    def are_of(self, version: Version) -> bool:
        is_paired = any(version in pair for pair in self.pairs)
        return bool(is_paired or self.of[version] or self.speeds[version])

    def having(self, *labels: Label) -> list[Version]:
        """Return those with any of the labels, oldest first."""
        found = (version for version, own in self.of.items() if own.intersection(labels))
        return sorted(found, key=lambda version: version.age)


def labels_in(report: ReportText, named: NamedVersions) -> Labels:
    labels = Labels()
    by_line = defaultdict[int, list[tuple[Mention, Version | None]]](list)
    for version in named.known:
        for mention in version.mentions:
            by_line[mention.line].append((mention, version))
    for mention in named.unknown:
        if mention.form in (Form.NAME, Form.PRINTED):
            by_line[mention.line].append((mention, None))
    for number, mentions in sorted(by_line.items()):
        line = report.lines[number]
        text, versions = _with_tokens(line.text, mentions)
        if not re.search(r"[a-z]", re.sub(_FILLER, "", text)):
            text = f"{_caption(report, number, set(by_line))} {text}"
        if line.is_prose or len(text) < 2 * _LONGEST_CAPTION:
            _label_line(text[:_LONGEST_LINE], versions, labels)
        if len(mentions) == len(versions) == 1 and (speeds := _speeds_in_row(report, number, text)):
            labels.speeds[next(iter(versions.values()))] = speeds
    _label_first_bad_field(report, named, labels)
    return labels


def _speeds_in_row(report: ReportText, number: int, text: str) -> list[float]:
    """Return the speeds in a row of the reporter's own list or table, which has a row for each version."""
    if re.match(rf"{_FILLER}{_TOKEN.pattern} ?[-:=]", text[:_LONGEST_CAPTION]):
        return [float(speed) for speed in _SPEED.findall(text)]
    top = number
    while top > max(0, number - _CAPTION_WITHIN) and "|" in report.lines[top - 1].text:
        top -= 1
    header = report.lines[top].text.lower().split("|")
    cells = report.lines[number].text.split("|")
    if top == number or len(header) != len(cells) or "test" in map(str.strip, header):
        return []
    figures = (cell for name, cell in zip(header, cells, strict=True) if _SPEED_COLUMN.match(name))
    return [
        float(found[1]) for cell in figures if (found := re.match(r"\W*(\d{1,6}(\.\d+)?)(?![\d,])", cell))
    ]


def _with_tokens(
    text: str, mentions: Sequence[tuple[Mention, Version | None]]
) -> tuple[str, dict[str, Version]]:
    """Return the line without its links, and the known version that each of its tokens stands for."""
    text = _TOKEN.sub(" ", text.lower())
    keys = list(dict.fromkeys(version or mention.names for mention, version in mentions))
    versions = {}
    for mention, version in sorted(mentions, key=lambda each: -each[0].span.start):
        token = chr(_FIRST_TOKEN + keys.index(version or mention.names))
        text = text[: mention.span.start] + token + text[mention.span.stop :]
        if version:
            versions[token] = version
    return re.sub(r"https?://[^\s\ue000-\uf8ff]*", "", text), versions


def _caption(report: ReportText, number: int, lines_with_versions: set[int]) -> str:
    """Return the few words, such as "Before:", that head a version which has a line to itself."""
    for above in range(number - 1, max(0, number - _CAPTION_WITHIN), -1):
        line = report.lines[above]
        if above in lines_with_versions or line.field != report.lines[number].field:
            break
        if line.is_prose and line.text.strip() and not re.search(r" --?[a-z]", line.text):
            is_caption = len(line.text) <= _LONGEST_CAPTION and re.search(r"^[#*]|:\W*$", line.text)
            return f"{line.text.lower().strip('#*: ')}:" if is_caption else ""
    return ""


def _label_line(text: str, versions: dict[str, Version], labels: Labels) -> None:
    for first, second in pairwise(_TOKEN.finditer(text)):
        between = text[first.end() : second.start()]
        stand_together = _JOINS_TWO.fullmatch(between) or (
            re.search(rf"between{_FILLER}$", text[: first.start()]) and "and" in between
        )
        are_two = first[0] != second[0] and {first[0], second[0]} <= versions.keys()
        # "All builds from A to B" are alike.
        are_two = are_two and not re.search(r"\b(all|every) (build|version|release)", text[: first.start()])
        if are_two and (stand_together or _COMPARES.search(between)):
            older, newer = sorted((versions[first[0]], versions[second[0]]), key=lambda each: each.age)
            labels.pairs.append((older, newer))
            if stand_together:
                # "Slower from A to B" says nothing of either alone.
                versions = {token: x for token, x in versions.items() if x not in (older, newer)}
    for clause in _CLAUSE_END.split(text):
        subject, *compared = _COMPARES.split(clause, maxsplit=1)
        if compared and not subject.strip() and (other_end := _TOKEN.search(compared[0])):
            # In "compared to A it is slower", the subject comes last.
            subject = compared[0][other_end.end() :]
            compared = [compared[0][: other_end.end()]]
        tone = _label_clause(subject, versions, labels)
        for other in compared:
            opposite = {Label.FAST: Label.SLOW, Label.SLOW: Label.FAST}.get(tone) if tone else None
            _label_clause(other, versions, labels, opposite)


def _label_clause(
    clause: str, versions: dict[str, Version], labels: Labels, implied: Label | None = None
) -> Label | None:
    """Label the clause's versions, and return its tone."""
    tones = [Label.FAST if found["fast"] else Label.SLOW for found in _TONE.finditer(clause)]
    tones = list(dict.fromkeys(tones))
    tone = tones[0] if tones else implied
    is_negated = _NEGATION.search(_TONE.sub("", clause))
    if is_negated or len(tones) > 1:
        tone = Label.UNCLEAR
    elif BLAME.search(clause) and tone != Label.FAST:
        tone = Label.SINCE if _HEDGE.search(clause) else Label.BLAMED
    tokens = list(dict.fromkeys(_TOKEN.findall(clause)))
    for position, token in enumerate(tokens):
        if token not in versions:
            continue
        label = _by_preposition(clause.partition(token)[0], tone) or tone
        if len(tokens) == len(tones) == 2 and not is_negated:
            label = tones[position]
        if label:
            labels.of[versions[token]].add(label)
        if len(tokens) == 1 and (speeds := _SPEED.findall(clause)):
            labels.speeds[versions[token]] = [float(speed) for speed in speeds]
    return tone


def _by_preposition(before: str, tone: Label | None) -> Label | None:
    if tone == Label.BLAMED and not re.search(rf"\b(after|before|between){_FILLER}$", before):
        return None
    for label, words in _PREPOSITIONS.items():
        if re.search(rf"\b(?:{words})(?! ?[:(]){_FILLER}$", before[-_LONGEST_CAPTION:]):
            return label
    return None


def _label_first_bad_field(report: ReportText, named: NamedVersions, labels: Labels) -> None:
    """The form's field blames its version, unless it hedges or names more."""
    inside = [
        version
        for version in named.known
        if any(report.lines[mention.line].field == "first bad" for mention in version.mentions)
    ]
    text = re.sub(r"https?://\S+", "", report.field("first bad").lower())
    if len(inside) == 1 and not (_HEDGE.search(text) or _NEGATION.search(text)):
        labels.of[inside[0]].add(Label.BLAMED)
