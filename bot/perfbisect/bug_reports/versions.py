"""GOOD and BAD, chosen from the versions that a report names.

A range that is too wide costs a build or two, and one that is too narrow misses the culprit. So the ends
are the oldest and the newest version, unless the report says otherwise of those.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from perfbisect.bug_reports.mentions import Mention
from perfbisect.bug_reports.roles import Role
from perfbisect.errors import BadInput
from perfbisect.history.versions import resolve
from perfbisect.projects.commit_range import CommitRange

_THE_LATEST = re.compile(r"\b(latest|newest|master|current)\b", re.IGNORECASE)
_MOST_NAMES = 60
_NEAR_FUTURE = 5000  # builds. A number further past the newest is not llama.cpp's


@dataclass
class Version:
    sha: str
    name: str
    age: int  # higher is newer
    mentions: list[Mention] = field(default_factory=list)

    def said(self, role: Role) -> bool:
        return any(mention.role == role for mention in self.mentions)

    def stands_in(self, *fields: str) -> bool:
        return any(mention.field in fields for mention in self.mentions)

    @property
    def is_the_subject(self) -> bool:
        """It stands where a report names the version that it complains of."""
        return any(
            x.field in ("title", "version", "first bad") and x.role != "unclear" for x in self.mentions
        )

    @property
    def is_called_slow(self) -> bool:
        """By the reporter who ran it, which a pull request or a first bad commit need not have been."""
        own = (x for x in self.mentions if not x.is_pull_request and x.role != "unclear")
        return any(x.field in ("title", "version") or x.role == "suspect" for x in own)


def known_versions(
    mentions: Sequence[Mention], newest: CommitRange, tips: Sequence[str]
) -> tuple[list[Version], list[str]]:
    """Oldest first, and notices. Only commits that lead to `tips` count: any fork's code could be named."""
    versions: dict[str, Version] = {}
    lacked, notices = [], []
    for names in islice(dict.fromkeys(mention.names for mention in mentions), _MOST_NAMES):
        own = [mention for mention in mentions if mention.names == names]
        name, sha = next(((x, sha) for x in names if (sha := _commit(x, newest, tips))), (names[-1], None))
        if not sha:
            _check_not_newer(own[0], newest)
            is_meant = _is_build(name) or "." in name or any(x.field in ("version", "first bad") for x in own)
            lacked += [name] * is_meant
            continue
        if name != names[0]:
            notices.append(
                f"{names[0]} is not in the project's own history, so {name} is taken by its number."
            )
        age = int(newest.repository.git("rev-list", "--count", sha, "--"))
        shown = name if "." in name else newest.label(sha)
        versions.setdefault(sha, Version(sha, shown, age)).mentions += own
    if lacked:
        notices.append(
            f"The report names {', '.join(lacked[:6])}, which is not in the project's own history."
        )
    return sorted(versions.values(), key=lambda version: version.age), notices


def ends_among(versions: Sequence[Version], title: str) -> tuple[Version | None, Version | None]:
    """No GOOD means that it has to be looked for, and no BAD that it is the newest."""
    named = [each for each in versions if not each.said("fixed") and _counts(each, versions)]
    if not named:
        return None, None
    good = [each for each in named if each.said("good") and not each.said("first bad")]
    if good == named[-1:] and (slow := next((each for each in named[:-1] if each.said("suspect")), None)):
        raise BadInput(
            f"The report seems to say that {slow.name} is slow and the newer {good[0].name} fast. Before "
            f"--from, give `{slow.name}` to find what slowed it, or both with --find faster to find the fix."
        )
    if len(named) > 1 and named[-1].is_the_subject:
        good = [each for each in good if each is not named[-1]]
    oldest = [*good, *named][0]
    later = [each for each in named if each.age > oldest.age]
    not_good = [each for each in later if each not in good]
    # A newer one that is only mentioned may be the one with the fix.
    in_the_field = [each for each in named if each.stands_in("first bad")]
    if any(each.is_called_slow for each in not_good):
        not_good = [x for x in not_good if x.is_called_slow or x.said("first bad") or x in in_the_field]
    bad = not_good[-1] if not_good else None
    if good:
        return oldest, bad
    if len(named) == 1 and not _is_surely_slow(oldest):
        if not _THE_LATEST.search(title):
            raise BadInput(
                f"The report names only {oldest.name}, and does not make clear whether it is fast or slow. "
                f"Give `{oldest.name}` before --from if it is slow, or `{oldest.name} latest` if not."
            )
        return oldest, None
    if not bad or (oldest.said("first bad") and in_the_field in ([], [oldest])):
        return None, oldest
    if any(each.said("first bad") or each in in_the_field for each in later):
        return oldest, bad
    # Looking back from the newest is right whether the oldest is the last fast one or the first slow one.
    is_in_doubt = oldest.said("suspect") or oldest.said("unclear") or oldest in in_the_field
    return None if is_in_doubt else oldest, bad


def _is_surely_slow(version: Version) -> bool:
    said_so = any(each.is_printed or each.role in ("suspect", "first bad") for each in version.mentions)
    return said_so or version.is_the_subject or all(each.is_pull_request for each in version.mentions)


def _is_build(name: str) -> bool:
    return bool(re.fullmatch(r"b\d{4,5}", name))


def _counts(version: Version, versions: Sequence[Version]) -> bool:
    """Reports cite pull requests for many reasons."""
    if not all(mention.is_pull_request for mention in version.mentions):
        return True
    surer = [each for each in versions if not all(mention.is_pull_request for mention in each.mentions)]
    if version.stands_in("first bad"):
        return not any(each.stands_in("first bad") for each in surer)
    return not surer and any(x.role in ("first bad", "suspect", "unclear") for x in version.mentions)


def _commit(name: str, newest: CommitRange, tips: Sequence[str]) -> str | None:
    repository = newest.repository
    try:
        sha = resolve(repository, name, newest.project.naming).sha
    except BadInput:
        return None
    is_merged = any(repository.is_ancestor(sha, tip) for tip in tips)
    return sha if (is_merged or repository.git("tag", "--points-at", sha)) and newest.is_own(sha) else None


def _check_not_newer(mention: Mention, newest: CommitRange) -> None:
    """Going on with only the older versions of a report would answer another question."""
    name, repository = mention.names[-1], newest.repository
    if _is_build(name):
        count = int(repository.git("rev-list", "--count", newest.bad, "--"))
        is_newer = (
            repository.shallow or 0 < int(name[1:]) - count < _NEAR_FUTURE or mention.field == "version"
        )
    else:
        is_newer = "." in name and mention.field == "title"
    if is_newer:
        try:
            resolve(repository, name, newest.project.naming)
        except BadInput as error:
            raise BadInput(
                f"The report names {name}. {error} Or name the versions: perfbisect GOOD BAD --from ..."
            ) from error
