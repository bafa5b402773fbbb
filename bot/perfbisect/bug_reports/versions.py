"""The commits that a report names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from perfbisect.bug_reports.mentions import Mention
from perfbisect.bug_reports.roles import Role
from perfbisect.errors import BadInput
from perfbisect.history.versions import resolve
from perfbisect.projects.commit_range import CommitRange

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

    def stands_in(self, field: str) -> bool:
        return any(mention.field == field for mention in self.mentions)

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
        age = newest.repository.count(sha)
        shown = name if "." in name else newest.label(sha)
        versions.setdefault(sha, Version(sha, shown, age)).mentions += own
    if lacked:
        notices.append(
            f"The report names {', '.join(lacked[:6])}, which is not in the project's own history."
        )
    return sorted(versions.values(), key=lambda version: version.age), notices


def _is_build(name: str) -> bool:
    return bool(re.fullmatch(r"b\d{4,5}", name))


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
        count = repository.count(newest.bad)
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
