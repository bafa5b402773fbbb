"""Takes GOOD and BAD from a report, where its labels, its figures and the order of history agree on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from perfbisect.inputs.lookup import any_of
from perfbisect.inputs.mentions import Form, ReportMention
from perfbisect.inputs.report_figures import Speeds, speeds_in_logs
from perfbisect.inputs.report_reading import ReportReading, listed
from perfbisect.inputs.report_text import Field, ReportText
from perfbisect.inputs.report_versions import (
    BLAME,
    LINES_TO_A_CAPTION,
    Label,
    Labels,
    NamedVersions,
    TrustedHistory,
    Version,
    labels_in,
    oldest_first,
)
from perfbisect.sought import SYMPTOMS, Find

_CHANGE = re.compile(
    r"\b(regress\w*|updat\w+|upgrad\w+|downgrad\w+|used to|previous\w*|older|earlier|recent\w*|since|anymore"
    r"|no longer|before|worked|broke|stopped|bec[oa]me|introduc\w+"
    r"|went from|increased|is new|(latest|new\w*|last) (version|release|build|commit)s?)\b",
    re.I,
)
# With only one version, such a title compares something else, such as two backends.
_OTHER_COMPARISON = re.compile(r"\b(than|compared|vs|versus)\b(?!.*\b(before|previous|old|earlier))", re.I)
_FALL = re.compile(r"\b(slower|slowdown|drop\w*|decreas\w+|degrad\w+|reduced|halved)\b", re.I)
_WENT_BACK = re.compile(
    r"\b(downgrad|revert|roll\w* ?back|(went|going) back|stay\w* (on|with)|pinn?ed)", re.I
)
_THE_LATEST = re.compile(r"\b(latest|newest|master|current)\b", re.I)
# Those who repackage the project count their own builds from b1000, and have not come further than this.
_HIGHEST_REPACKAGED_BUILD = 2000
# A number that is further past the newest build than this is not the project's.
_MOST_BUILDS_AHEAD = 5000
_MOST_WORDS_BESIDE_A_VERSION = 8
# A speed has dropped if it is below this share of the earlier one. The requests in two logs differ.
_DROP_IN_FIGURES = 0.98
_DROP_IN_LOGS = 0.9


@dataclass(frozen=True)
class _Terms:
    """The words for the two ends in a message."""

    good: str
    bad: str
    better: str
    find_for_a_fix: Find


def _terms(find: Find) -> _Terms:
    if find in SYMPTOMS:
        return _Terms("good", "bad", "better", "fix")
    return _Terms("fast", "slow", "faster", "faster")


@dataclass
class Ends:
    good: Version | None = None
    bad: Version | None = None
    doubt: str = ""  # This says why an end would be a guess.


class EndsReader:
    """Reads the ends of one report. `measured` holds the speeds in its tables, and `written` is its date."""

    def __init__(
        self,
        report: ReportText,
        named: NamedVersions,
        measured: Speeds,
        history: TrustedHistory,
        written: str | None,
        find: Find,
    ) -> None:
        self._find = find
        self._report = report
        self._named = named
        self._measured = measured
        self._history = history
        self._written = written
        self._labels = labels_in(report, named, of_symptom=find in SYMPTOMS)

    def read(self, reading: ReportReading) -> Ends:
        """Put the ends into the reading, or placeholders and the reason for them."""
        ends = _Evidence(self._report, self._named, self._labels, self._measured, self._find).ends()
        ends = self._unless_repackaged(ends)
        if in_doubt := self._doubt_from_unknown_versions(ends):
            ends = in_doubt
        elif ends.good and not ends.bad and self._written and self._complains_of_the_latest():
            reading.versions = [ends.good.name, self._written]
            reading.notices.append(
                "The report complains of the latest version, so BAD is the last of its day."
            )
            return Ends(ends.good)

        if ends.doubt:
            reading.versions = [ends.good.name if ends.good else "GOOD", ends.bad.name if ends.bad else "BAD"]
            advice = "Give GOOD and BAD, or only BAD to look back from it."
            reading.reasons.append(" ".join([ends.doubt, *self._dates(), advice]))
            return ends
        reading.versions = [end.name for end in (ends.good, ends.bad) if end]
        if not ends.good and self._find != "fix":
            good = _terms(self._find).good
            reading.notices.append(
                f"The report names no version that is surely {good}, so one is looked for."
            )
        return ends

    def _complains_of_the_latest(self) -> bool:
        return self._find != "fix" and bool(_THE_LATEST.search(self._report.prose))

    def name_unused_versions(self, ends: Ends, reading: ReportReading) -> None:
        # A refusal has named the known ones already.
        if not ends.doubt:
            unused = [version for version in self._candidates() if version not in (ends.good, ends.bad)]
            reading.name_unused("versions", map(_as_written, unused))
        unknown = [mention.shown for mention in self._named.unknown if self._is_worth_naming(mention)]
        reading.name_unused("since they are not in the project's own history", unknown)

    def _is_worth_naming(self, mention: ReportMention) -> bool:
        """Leave out the addresses and digests that logs are full of, and the numbers in sentences."""
        line = self._report.lines[mention.line]
        if mention.form == Form.LOOSE:
            return line.field == Field.TITLE
        return line.is_prose or mention.form == Form.PRINTED

    def _candidates(self) -> list[Version]:
        """Return the known versions, without the bare numbers that nothing marks as versions."""
        return [
            version
            for version in self._named.known
            if version.forms != {Form.LOOSE}
            or self._labels.say_anything_of(version)
            or version.fields(self._report) & {Field.TITLE, Field.VERSION, Field.FIRST_BAD}
        ]

    def _dates(self) -> list[str]:
        """Return sentences with the dates of the versions and the report, to help the user choose."""
        sentences = []
        time_of = self._history.repository.time
        dated = [f"{_as_written(each)} (of {time_of(each.sha):%Y-%m-%d})" for each in self._candidates()]
        if dated:
            sentences.append(f"It names {listed(dated)}.")
        if self._written:
            sentences.append(f"It was written on {self._written}, and a date can be an end.")
        return sentences

    def _unless_repackaged(self, ends: Ends) -> Ends:
        for end in (ends.bad, ends.good):
            if end and self._may_be_repackaged(end):
                return Ends(doubt=f"{end.name} is so old that it may be another project's number.")
        return ends

    def _may_be_repackaged(self, version: Version) -> bool:
        is_by_number = all(re.fullmatch(r"[b#]\d{3,6}", mention.name) for mention in version.mentions)
        if not is_by_number or version.position >= _HIGHEST_REPACKAGED_BUILD:
            return False
        repository = self._history.repository
        present = repository.time(self._history.newest)
        if self._written:
            present = min(present, datetime.fromisoformat(self._written).replace(tzinfo=UTC))
        return present - repository.time(version.sha) > timedelta(days=365)

    def _doubt_from_unknown_versions(self, ends: Ends) -> Ends | None:
        """Going on with only the known versions of a report may answer another question."""
        unknown = self._named.unknown
        newer = [mention.printed_build or mention.name for mention in unknown if self._is_newer(mention)]
        run = [
            mention
            for mention in unknown
            if mention.form == Form.PRINTED and self._report.lines[mention.line].field == Field.VERSION
        ]
        has_sure_ends = ends.good and ends.bad and ends.bad.is_sure
        if run and (newer or not has_sure_ends):
            where = "is of a fork or a branch, or newer than this clone"
            return Ends(doubt=f"The report ran {run[0].shown}, which {where}.")
        if newer:
            advice = "Fetch, if it is the project's."
            return Ends(
                ends.good, None, f"The report names {listed(newer)}, which this clone lacks. {advice}"
            )
        return None

    def _is_newer(self, mention: ReportMention) -> bool:
        """Tell whether an unknown version may be one of the project's that the clone does not have yet."""
        if not mention.is_sure:
            return False
        field = self._report.lines[mention.line].field
        number = _build_number(mention.printed_build or mention.name)
        if not number:
            return "." in mention.name and field == Field.TITLE
        repository = self._history.repository
        builds_ahead = number - repository.count(self._history.newest)
        is_alone_in_the_form = field == Field.VERSION and not mention.printed_build
        return repository.shallow or 0 < builds_ahead < _MOST_BUILDS_AHEAD or is_alone_in_the_form


def _build_number(name: str) -> int | None:
    return int(name[1:]) if re.fullmatch(r"b\d{4,5}", name) else None


def _as_written(version: Version) -> str:
    if version.is_sure:
        return version.name
    return f"{version.mentions[0].shown} = {version.name}"


class _Evidence:
    """Weighs what a report says of the versions that the project has."""

    def __init__(
        self, report: ReportText, named: NamedVersions, labels: Labels, measured: Speeds, find: Find
    ) -> None:
        self._find = find
        self._terms = _terms(find)
        self._report = report
        self._labels = labels
        self._measured = measured
        self._logged = {} if find in SYMPTOMS else speeds_in_logs(report, named.known)
        self._versions = [version for version in named.known if self._counts(version, named.known)]
        self._others = [version for version in named.known if version not in self._versions]

    def ends(self) -> Ends:
        if not self._versions:
            return Ends(doubt="The report names no version that is surely one of the project's.")
        for older, newer in self._compared_pairs():
            if self._has_dropped(older, newer) is False:
                return Ends(doubt=f"By the report's figures, {newer.name} is no slower than {older.name}.")
        fast, slow = self._fast_and_slow()
        if not slow and self._find in SYMPTOMS:
            slow = self._presumed_bad(fast)
        if not slow:
            good = fast[0] if fast else None
            return Ends(good, doubt=f"The report does not make clear which version is {self._terms.bad}.")
        if self._find == "fix":
            fixed = [version for version in fast if version.position > slow[-1].position]
            return Ends(slow[-1], fixed[0]) if fixed else Ends(None, slow[-1])
        if conflict := _conflict(fast, slow, self._terms):
            return Ends(doubt=conflict)

        if fast:
            fast_before = [version for version in fast if version.position < slow[0].position]
            return self._checked(self._last_with_a_table(fast_before[::-1]), self._last_with_a_table(slow))
        blamed = self._having(Label.BLAMED)
        bad = blamed[0] if len(blamed) == 1 else slow[-1]
        # The commit right before BAD is where looking back would start anyway.
        for version in self._versions:
            if version.position == bad.position - 1 and version not in slow:
                return self._checked(version, bad)
        return self._checked(None, bad)

    def _fast_and_slow(self) -> tuple[list[Version], list[Version]]:
        """Return the versions that the report calls fast, and those that it calls slow, oldest first."""
        # The form's own two fields outweigh a stray "working".
        certainly_slow = list(filter(self._was_run, self._having(Label.BLAMED)))
        fast = [version for version in self._having(Label.FAST) if version not in certainly_slow]
        slow = self._having(Label.SLOW, Label.BLAMED)
        for older, newer in self._compared_pairs():
            fast.append(older)
            slow.append(newer)
        slow += [version for version in self._versions if self._was_run(version) and version not in fast]
        for version in self._having(Label.SINCE):
            if any(other.position < version.position for other in fast):
                slow.append(version)
        return oldest_first(fast), oldest_first(slow)

    def _presumed_bad(self, fast: list[Version]) -> list[Version]:
        """Return the versions that a symptom is likely to show in. One launch tells whether it does."""
        others = [version for version in self._versions if version not in fast]
        return self._having(Label.SINCE) or (others if len(others) == 1 else [])

    def _last_with_a_table(self, versions: list[Version]) -> Version:
        """Return the last version that has a table, whose figures can then be shown, or else the last."""
        with_a_table = [version for version in versions if version in self._measured]
        return with_a_table[-1] if with_a_table else versions[-1]

    def _checked(self, good: Version | None, bad: Version) -> Ends:
        """Return these ends, unless a version without a label may be the real end."""
        labels = self._labels
        if Label.BLAMED in labels.of[bad]:
            return Ends(good, bad)
        rivals = [version for version in self._versions if version is not bad]
        for version in self._others:
            if version.forms == {Form.LOOSE} and labels.say_anything_of(version):
                rivals.append(version)
        is_good_compared = any(older is good for older, _ in self._compared_pairs())
        is_called_slow = Label.SLOW in labels.of[bad] or is_good_compared
        newer = [version for version in rivals if version.position > bad.position]
        if newer and not (good and is_called_slow):
            return Ends(good, doubt=f"The report may complain of {bad.name} or {newer[-1].name}.")
        if not good:
            return self._checked_alone(bad, rivals)
        older = [version for version in rivals if version.position < good.position]
        is_surely_fast = good in self._measured or labels.speeds[good] or Label.FAST in labels.of[good]
        if older and not is_surely_fast:
            return Ends(None, bad, f"The {self._terms.good} version may be {older[-1].name} or {good.name}.")
        return Ends(good, bad)

    def _checked_alone(self, bad: Version, rivals: list[Version]) -> Ends:
        """Return BAD as the one version, if it is surely slow and an earlier one was surely faster."""
        report = self._report
        terms = self._terms
        slow = self._having(Label.SINCE, Label.SLOW, Label.BLAMED)
        if self._find in SYMPTOMS:
            slow += self._having(Label.UNCLEAR)  # Looking back for a symptom is cheap, and settles these.
        for version in rivals:
            if version not in slow:
                return Ends(
                    None, bad, f"The report does not make clear whether {version.name} is {terms.good}."
                )
        labels = self._labels.of[bad]
        if Label.SLOW not in labels and (Label.UNCLEAR in labels or _WENT_BACK.search(report.prose)):
            return Ends(
                doubt=f"The report does not make clear whether {bad.name} is {terms.good} or {terms.bad}."
            )
        has_changed = self._having(Label.SINCE, Label.UNCLEAR) or _CHANGE.search(report.prose)
        if not has_changed or _OTHER_COMPARISON.search(report.title):
            return Ends(None, bad, f"The report does not say that an earlier version was {terms.better}.")
        return Ends(None, bad)

    def _having(self, *labels: Label) -> list[Version]:
        return [version for version in self._labels.having(*labels) if version in self._versions]

    def _counts(self, version: Version, known: Sequence[Version]) -> bool:
        """Tell whether a version may be an end. Reports cite pull requests and numbers for many reasons."""
        if version.is_sure:
            return True
        fields = version.fields(self._report)
        if Form.LOOSE in version.forms:
            if fields & {Field.VERSION, Field.FIRST_BAD}:
                return True
            # "120 vs 104" may be speeds.
            is_a_build = bool(_build_number(version.mentions[0].name))
            return is_a_build and Field.TITLE in fields and self._labels.is_paired(version)
        is_the_only_lead = not any(other.is_sure for other in known)
        return Label.BLAMED in self._labels.of[version] and (Field.FIRST_BAD in fields or is_the_only_lead)

    def _was_run(self, version: Version) -> bool:
        """Tell whether it is the one version that the form names, or else the one that a log prints."""
        report = self._report
        if report.field(Field.VERSION):
            in_the_form = [each for each in self._versions if Field.VERSION in each.fields(report)]
            return in_the_form[-1:] == [version] and any(map(self._stands_alone, version.mentions))
        printed = [each for each in self._versions if Form.PRINTED in each.forms]
        return printed == [version]

    def _stands_alone(self, mention: ReportMention) -> bool:
        """Tell whether it is plainly the form's version. Some tell their whole story in that field."""
        line = self._report.lines[mention.line]
        if line.field != Field.VERSION:
            return False
        return mention.form == Form.PRINTED or len(line.text.split()) <= _MOST_WORDS_BESIDE_A_VERSION

    def _compared_pairs(self) -> list[tuple[Version, Version]]:
        """Return the pairs that the report sets against each other, in words or by their figures."""
        pairs = [pair for pair in self._labels.pairs if set(pair) <= set(self._versions)]
        for figures in (self._measured, self._labels.speeds):
            timed = [version for version in self._versions if figures.get(version)]
            if len(timed) > 1 and self._has_dropped(timed[0], timed[-1]) is not None:
                pairs.append((timed[0], timed[-1]))
        if pairs:
            return pairs
        logged = [version for version in self._versions if version in self._logged]
        if len(logged) > 1:
            if self._log_has_dropped(logged[0], logged[-1]):
                return [(logged[0], logged[-1])]
        elif len(self._versions) == 2:
            older, newer = self._versions
            if self._are_plainly_ends(older, newer):
                return [(older, newer)]
        return []

    def _are_plainly_ends(self, older: Version, newer: Version) -> bool:
        """Tell whether the only two versions in a report are its ends, since nothing speaks against it."""
        report = self._report
        labels = self._labels.of
        complains = _CHANGE.search(report.prose) or _FALL.search(report.prose)
        if not complains or _OTHER_COMPARISON.search(report.title):
            return False
        if labels[older] - {Label.FAST} or Label.FAST in labels[newer]:
            return False
        is_newer_called_slow = labels[newer] & {Label.SLOW, Label.BLAMED}
        if self._was_run(older) and (report.field(Field.VERSION) or not is_newer_called_slow):
            return False
        return Label.FAST in labels[older] or _is_the_baseline(report, older, newer)

    def _log_has_dropped(self, older: Version, newer: Version) -> bool:
        before = self._logged[older]
        after = self._logged[newer]
        return any(after[test] < before[test] * _DROP_IN_LOGS for test in before if test in after)

    def _has_dropped(self, older: Version, newer: Version) -> bool | None:
        """Tell whether a speed has dropped, or return None if no figures of the two can be compared."""
        before = self._measured.get(older, {})
        after = self._measured.get(newer, {})
        figures = [(before[metric], after[metric]) for metric in before if metric in after]
        in_words = self._labels.speeds
        if not figures and len(in_words[older]) == len(in_words[newer]):
            figures = list(zip(in_words[older], in_words[newer], strict=True))
        if not figures:
            return None
        return any(second < first * _DROP_IN_FIGURES for first, second in figures)


def _conflict(fast: list[Version], slow: list[Version], terms: _Terms) -> str | None:
    """Return how the labels contradict each other or the order of history, if they do."""
    for version in fast:
        if version in slow:
            return f"The report does not make clear whether {version.name} is {terms.good} or {terms.bad}."
        # A newer fast one has the fix, which is no conflict if an older one is fast too.
        is_among_the_slow = slow[0].position <= version.position <= slow[-1].position
        if is_among_the_slow or fast[0].position > slow[-1].position:
            return (
                f"The report seems to call {version.name} {terms.good}, and {slow[0].name} {terms.bad}. "
                f"To find a fix, add --find {terms.find_for_a_fix}."
            )
    return None


_NEUTRAL_WORDS = (
    r"i|have|had|a|the|my|of|with|on|for|using|here|is|are|was|results?|logs?|output|benchmarks?"
    r"|builds?|version|release|commit|tag"
)
_PAST_AND_PRESENT = re.compile(r"\b(had|got|gave|was|were|used to|ran|did)\b.*\b(now|today)\b")
_CONTRAST = re.compile(r"\b(but|while|whereas|now)\b")
_SLOW_TOO = re.compile(
    r"\b(too|also|as well|still|both|either|already|even|persist|affect|tried|tested|confirm|reproduc|first"
    r"|crash|fail|broke|problem|issue|bug|slow|same (thing|result|speed|behavio))"
)
_SENTENCE_END = re.compile(r"[.!?]\s")


def _is_the_baseline(report: ReportText, older: Version, newer: Version) -> bool:
    """Tell whether the older of two versions, which has no label, is there as the one to compare with.

    There are endless ways to say that it is slow too, so each sentence about it must be of a harmless kind.
    """
    names = [mention.printed_build or mention.name for mention in older.mentions]
    is_only_a_hash = all(re.fullmatch(r"[0-9a-f]{7,}", name) for name in names)
    if is_only_a_hash and BLAME.search(report.prose.lower()):
        return False
    return all(_is_harmless(report, mention, newer) for mention in older.mentions)


def _is_harmless(report: ReportText, mention: ReportMention, newer: Version) -> bool:
    line = report.lines[mention.line]
    if line.field == Field.FIRST_BAD:
        return False
    if not line.is_prose:
        return not _hints_at_slow(f"{_sentence_above(report, mention.line)} ")
    before = line.text[: mention.span.start].lower()
    after = line.text[mention.span.stop :].lower()
    sentence = f"{_SENTENCE_END.split(before)[-1]} {_SENTENCE_END.split(after)[0]}"
    neutral_word = any_of([_NEUTRAL_WORDS, *report.vocabulary.project_names])
    if re.fullmatch(rf"(?:\W|\b{neutral_word}\b)*", sentence):
        return not _hints_at_slow(f"{_sentence_above(report, mention.line)} {after}")
    if re.search(r"\bcompared (to|with)\W*(\w+ )?$", before) and re.search(r"slower|drop", sentence):
        return True
    if _hints_at_slow(sentence):
        return False
    for other in newer.mentions:
        first, second = sorted((mention.span, other.span), key=lambda span: span.start)
        if other.line == mention.line and _CONTRAST.search(line.text[first.stop : second.start].lower()):
            return True
    return bool(_PAST_AND_PRESENT.search(f"{sentence} {after}"))


def _sentence_above(report: ReportText, number: int) -> str:
    """Return the sentence that leads to a log or a bare name, and so speaks of it."""
    field = report.lines[number].field
    for line in reversed(report.lines[max(0, number - LINES_TO_A_CAPTION) : number]):
        if line.is_prose and line.field == field and line.text.strip():
            return _SENTENCE_END.split(line.text.lower())[-1]
    return ""


def _hints_at_slow(text: str) -> bool:
    return bool(_SLOW_TOO.search(text) or BLAME.search(text))
