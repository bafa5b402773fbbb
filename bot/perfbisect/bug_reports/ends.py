"""GOOD and BAD, where the labels, the figures and the order of history agree on them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from perfbisect.bug_reports.baseline import is_the_baseline
from perfbisect.bug_reports.labels import Label, Labels, labels_in
from perfbisect.bug_reports.mentions import Form, Mention
from perfbisect.bug_reports.reading import Reading, listed
from perfbisect.bug_reports.text import ReportText
from perfbisect.bug_reports.versions import NamedVersions, Version, build_number
from perfbisect.projects.commit_range import CommitRange

_A_CHANGE = re.compile(
    r"\b(regress\w*|updat\w+|upgrad\w+|downgrad\w+|used to|previous\w*|older|earlier|recent\w*|since|anymore"
    r"|no longer|before|bec[oa]me|introduc\w+|(latest|new\w*|last) (version|release|build|commit)s?)\b",
    re.I,
)
# With only one version, it compares something else, such as two backends.
_A_COMPARISON = re.compile(r"\b(than|compared|vs|versus)\b(?!.*\b(before|previous|old|earlier))", re.I)
_A_FALL = re.compile(r"\b(slower|slowdown|drop\w*|decreas\w+|degrad\w+|reduced|halved)\b", re.I)
_WENT_BACK = re.compile(
    r"\b(downgrad|revert|roll\w* ?back|(went|going) back|stay\w* (on|with)|pinn?ed)", re.I
)
_THE_LATEST = re.compile(r"\b(latest|newest|master|current)\b", re.I)
# Those who repackage llama.cpp count their own builds from b1000, and have not come further than this.
_REPACKAGED_BUILDS = 2000
_NEAR_FUTURE = 5000  # builds. A number further past the newest is not llama.cpp's
_FEW_WORDS = 8
_NOISE = 0.98
_NOISE_OF_LOGS = 0.9  # their requests differ

Speeds = dict[Version, dict[str, float]]


@dataclass
class Ends:
    good: Version | None = None
    bad: Version | None = None
    doubt: str = ""


def read_ends(
    report: ReportText,
    named: NamedVersions,
    measured: Speeds,
    logged: Speeds,
    newest: CommitRange,
    written: str | None,
    reading: Reading,
) -> Ends:
    """`measured` and `logged` are the speeds in the report's tables and logs, and `written` is its date."""
    evidence = _Evidence(report, named, labels_in(report, named), measured, logged)
    ends = evidence.ends()
    for end in filter(None, (ends.good, ends.bad)):
        if _may_be_repackaged(end, newest, written):
            ends = Ends(doubt=f"{end.name} is so old that it may be another project's number.")
    ran = [x for x in named.unknown if x.form == Form.PRINTED and report.lines[x.line].field == "version"]
    newer = [each.names[-1] for each in named.unknown if _is_newer(each, report, newest)]
    if ran and (newer or not (ends.good and ends.bad and ends.bad.forms & {Form.NAME, Form.PRINTED})):
        reason = f"The report ran {_shown(ran[0])}, which is of a fork or a branch, or newer than this clone."
        ends = Ends(doubt=reason)
    elif newer:
        reason = f"The report names {listed(newer)}, which this clone lacks. Fetch, if it is the project's."
        ends = Ends(ends.good, None, reason)
    elif ends.good and not ends.bad and written and _THE_LATEST.search(report.prose):
        reading.versions = [ends.good.name, written]
        reading.notices.append("The report complains of the latest version, so BAD is the last of its day.")
        return Ends(ends.good)
    if ends.doubt:
        reading.versions = [ends.good.name if ends.good else "GOOD", ends.bad.name if ends.bad else "BAD"]
        found = _described(evidence.candidates, newest, written)
        reading.reasons.append(f"{ends.doubt}{found} Give GOOD and BAD, or only BAD to look back from it.")
    else:
        reading.versions = [end.name for end in (ends.good, ends.bad) if end]
        if not ends.good:
            reading.notices.append("The report names no version that is surely fast, so one is looked for.")
    return ends


def name_unused_versions(report: ReportText, named: NamedVersions, ends: Ends, reading: Reading) -> None:
    # A refusal has named them.
    if not ends.doubt:
        candidates = _candidates(report, named, labels_in(report, named))
        reading.name_unused(
            "versions", (_as_written(x) for x in candidates if x not in (ends.good, ends.bad))
        )
    # Logs are full of addresses and digests, and sentences of numbers.
    unknown = []
    for mention in named.unknown:
        line = report.lines[mention.line]
        is_plain = line.field == "title" if mention.form == Form.BARE_NUMBER else line.is_prose
        if is_plain or mention.form == Form.PRINTED:
            unknown.append(_shown(mention))
    reading.name_unused("since they are not in the project's own history", unknown)


def _candidates(report: ReportText, named: NamedVersions, labels: Labels) -> list[Version]:
    """Leave out the bare numbers that nothing marks as versions."""
    return [
        version
        for version in named.known
        if version.forms != {Form.BARE_NUMBER}
        or labels.are_of(version)
        or any(report.lines[x.line].field in ("title", "version", "first bad") for x in version.mentions)
    ]


class _Evidence:
    def __init__(
        self,
        report: ReportText,
        named: NamedVersions,
        labels: Labels,
        measured: Speeds,
        logged: Speeds,
    ) -> None:
        self._report = report
        self._labels = labels
        self._measured = measured
        self._logged = logged
        self.candidates = _candidates(report, named, labels)
        self._versions = [version for version in named.known if self._counts(version, named.known)]
        self._unsure = [version for version in named.known if version not in self._versions]

    def ends(self) -> Ends:
        if not self._versions:
            return Ends(doubt="The report names no version that is surely one of the project's.")
        # The form's own two fields outweigh a stray "working".
        certainly_slow = list(filter(self._was_run, self._having(Label.BLAMED)))
        fast = [version for version in self._having(Label.FAST) if version not in certainly_slow]
        slow = self._having(Label.SLOW, Label.BLAMED)
        for older, newer in self._compared():
            if self._has_dropped(older, newer) is False:
                return Ends(doubt=f"By the report's figures, {newer.name} is no slower than {older.name}.")
            fast.append(older)
            slow.append(newer)
        slow += [version for version in self._versions if self._was_run(version) and version not in fast]
        slow += [each for each in self._having(Label.SINCE) if any(other.age < each.age for other in fast)]
        fast.sort(key=lambda version: version.age)
        slow.sort(key=lambda version: version.age)
        if not slow:
            good = fast[0] if fast else None
            return Ends(good, doubt="The report does not make clear which version is slow.")
        for version in fast:
            if version in slow:
                return Ends(doubt=f"The report does not make clear whether {version.name} is fast or slow.")
            # A newer fast one has the fix, which is no conflict if an older one is fast too.
            if slow[0].age <= version.age <= slow[-1].age or fast[0].age > slow[-1].age:
                reason = f"The report seems to call {version.name} fast, and {slow[0].name} slow."
                return Ends(doubt=f"{reason} To find a fix, add --find faster.")
        if fast:
            return self._checked(Ends(self._best(fast[::-1], slow[0]), self._best(slow)))
        blamed = self._having(Label.BLAMED)
        bad = blamed[0] if len(blamed) == 1 else slow[-1]
        # The commit right before BAD is where looking back would start anyway.
        parents = [each for each in self._versions if each.age == bad.age - 1 and each not in slow]
        return self._checked(Ends(parents[0] if parents else None, bad))

    def _best(self, versions: list[Version], before: Version | None = None) -> Version:
        """Return the last of them, or the last that has a table, whose figures can then be shown."""
        versions = [version for version in versions if not before or version.age < before.age]
        return ([version for version in versions if version in self._measured] or versions)[-1]

    def _checked(self, ends: Ends) -> Ends:
        """A version without a label may be the real end."""
        assert ends.bad
        if Label.BLAMED in self._labels.of[ends.bad]:
            return ends
        others = [version for version in self._versions if version is not ends.bad]
        others += [x for x in self._unsure if x.forms == {Form.BARE_NUMBER} and self._labels.are_of(x)]
        is_called_slow = Label.SLOW in self._labels.of[ends.bad] or ends.good in dict(self._compared())
        newer = [version for version in others if version.age > ends.bad.age]
        if newer and not (ends.good and is_called_slow):
            return Ends(ends.good, doubt=f"The report may complain of {ends.bad.name} or {newer[-1].name}.")
        if ends.good:
            older = [version for version in others if version.age < ends.good.age]
            is_measured = ends.good in self._measured or self._labels.speeds[ends.good]
            if older and not (is_measured or Label.FAST in self._labels.of[ends.good]):
                return Ends(None, ends.bad, f"The fast version may be {older[-1].name} or {ends.good.name}.")
            return ends
        edges = self._having(Label.SINCE, Label.SLOW, Label.BLAMED)
        if unread := [version for version in others if version not in edges]:
            return Ends(None, ends.bad, f"The report does not make clear whether {unread[0].name} is fast.")
        own = self._labels.of[ends.bad]
        if Label.SLOW not in own and (Label.UNCLEAR in own or _WENT_BACK.search(self._report.prose)):
            return Ends(doubt=f"The report does not make clear whether {ends.bad.name} is fast or slow.")
        has_changed = self._having(Label.SINCE, Label.UNCLEAR) or _A_CHANGE.search(self._report.prose)
        if not has_changed or _A_COMPARISON.search(self._report.title):
            return Ends(None, ends.bad, "The report does not say that an earlier version was faster.")
        return ends

    def _having(self, *labels: Label) -> list[Version]:
        return [version for version in self._labels.having(*labels) if version in self._versions]

    def _counts(self, version: Version, known: Sequence[Version]) -> bool:
        """Reports cite pull requests for many reasons, and a bare number may be anything."""
        if version.forms & {Form.PRINTED, Form.NAME}:
            return True
        fields = self._fields_of(version)
        if Form.BARE_NUMBER in version.forms:
            is_paired = any(version in pair for pair in self._labels.pairs)
            is_a_build = bool(build_number(version.mentions[0].names[0]))  # "120 vs 104" may be speeds
            return bool(fields & {"version", "first bad"}) or (is_paired and "title" in fields and is_a_build)
        is_the_only_lead = not any(other.forms & {Form.PRINTED, Form.NAME} for other in known)
        return Label.BLAMED in self._labels.of[version] and ("first bad" in fields or is_the_only_lead)

    def _fields_of(self, version: Version) -> set[str]:
        return {self._report.lines[mention.line].field for mention in version.mentions}

    def _was_run(self, version: Version) -> bool:
        """Whether it is the one version that the form names, or else the one that a log prints."""
        in_the_form = [each for each in self._versions if "version" in self._fields_of(each)]
        printed = [each for each in self._versions if Form.PRINTED in each.forms]
        if self._report.field("version"):
            return in_the_form[-1:] == [version] and any(map(self._stands_alone, version.mentions))
        return printed == [version]

    def _stands_alone(self, mention: Mention) -> bool:
        """Some tell their whole story in the form's field for the version."""
        line = self._report.lines[mention.line]
        return line.field == "version" and (
            mention.form == Form.PRINTED or len(line.text.split()) <= _FEW_WORDS
        )

    def _compared(self) -> list[tuple[Version, Version]]:
        """Return the pairs that the report sets against each other, in words or by their figures."""
        pairs = [pair for pair in self._labels.pairs if set(pair) <= set(self._versions)]
        for figures in (self._measured, self._labels.speeds):
            timed = [version for version in self._versions if figures.get(version)]
            if len(timed) > 1 and self._has_dropped(timed[0], timed[-1]) is not None:
                pairs.append((timed[0], timed[-1]))
        logged = [version for version in self._versions if version in self._logged]
        if not pairs and len(logged) > 1:
            if self._log_has_dropped(logged[0], logged[-1]):
                pairs.append((logged[0], logged[-1]))
        elif not pairs and len(self._versions) == 2 and self._are_plainly_ends(*self._versions):
            pairs.append((self._versions[0], self._versions[1]))
        return pairs

    def _are_plainly_ends(self, older: Version, newer: Version) -> bool:
        """The only two versions in a report of a regression are its ends, if nothing speaks against it."""
        report = self._report
        complains = _A_CHANGE.search(report.prose) or _A_FALL.search(report.prose)
        if not complains or _A_COMPARISON.search(report.title):
            return False
        if self._labels.of[older] - {Label.FAST} or self._labels.of[newer] & {Label.FAST}:
            return False
        is_called_slow = self._labels.of[newer] & {Label.SLOW, Label.BLAMED}
        if self._was_run(older) and (report.field("version") or not is_called_slow):
            return False
        return Label.FAST in self._labels.of[older] or is_the_baseline(report, older, newer)

    def _log_has_dropped(self, older: Version, newer: Version) -> bool:
        before = self._logged[older]
        after = self._logged[newer]
        return any(after[test] < before[test] * _NOISE_OF_LOGS for test in before if test in after)

    def _has_dropped(self, older: Version, newer: Version) -> bool | None:
        """Return None if the report has no figures that can be compared."""
        before = self._measured.get(older, {})
        after = self._measured.get(newer, {})
        figures = [(before[metric], after[metric]) for metric in before if metric in after]
        if not figures and len(self._labels.speeds[older]) == len(self._labels.speeds[newer]):
            figures = list(zip(self._labels.speeds[older], self._labels.speeds[newer], strict=True))
        return any(second < first * _NOISE for first, second in figures) if figures else None


def _may_be_repackaged(version: Version, newest: CommitRange, written: str | None) -> bool:
    is_by_number = all(re.fullmatch(r"[b#]\d{3,6}", mention.names[0]) for mention in version.mentions)
    if not is_by_number or version.age >= _REPACKAGED_BUILDS:
        return False
    repository = newest.repository
    days = [repository.time(newest.bad)]
    if written:
        days.append(datetime.fromisoformat(written).replace(tzinfo=UTC))
    return min(days) - repository.time(version.sha) > timedelta(days=365)


def _is_newer(mention: Mention, report: ReportText, newest: CommitRange) -> bool:
    """Going on with only the older versions of a report would answer another question."""
    if mention.form not in (Form.NAME, Form.PRINTED):
        return False
    if number := build_number(mention.names[-1]):
        beyond = number - newest.repository.count(newest.bad)
        is_in_the_form = report.lines[mention.line].field == "version" and len(mention.names) == 1
        return newest.repository.shallow or 0 < beyond < _NEAR_FUTURE or is_in_the_form
    return "." in mention.names[0] and report.lines[mention.line].field == "title"


def _described(versions: Sequence[Version], newest: CommitRange, written: str | None) -> str:
    dated = (f"{_as_written(x)} (of {newest.repository.time(x.sha):%Y-%m-%d})" for x in versions)
    text = f" It names {listed(dated)}." if versions else ""
    if written:
        text += f" It was written on {written}, and a date can be an end."
    return text


def _as_written(version: Version) -> str:
    if version.forms & {Form.PRINTED, Form.NAME}:
        return version.name
    return f"{_shown(version.mentions[0])} = {version.name}"


def _shown(mention: Mention) -> str:
    if mention.form == Form.BARE_NUMBER:
        return mention.names[0].removeprefix("b").removeprefix("1.")
    return " as ".join(mention.names)
