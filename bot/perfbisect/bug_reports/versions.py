"""The commits that a report names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from perfbisect.bug_reports.mentions import Form, Mention
from perfbisect.errors import BadInput
from perfbisect.inputs.versions import resolve
from perfbisect.projects.commit_range import CommitRange

_MOST_LOOKED_UP = 60


@dataclass(eq=False)
class Version:
    sha: str
    name: str
    age: int  # higher is newer
    mentions: list[Mention] = field(default_factory=list)

    @cached_property
    def forms(self) -> set[Form]:
        return {mention.form for mention in self.mentions}


@dataclass
class NamedVersions:
    known: list[Version]  # oldest first
    unknown: list[Mention]


def look_up(mentions: Sequence[Mention], newest: CommitRange, tips: Sequence[str]) -> NamedVersions:
    """Only commits that lead to `tips` count, since any fork's code could be named.

    A build's number does not stand in for its unknown hash: a fork or a branch counts other commits.
    """
    versions: dict[str, Version] = {}
    commits: dict[str, str | None] = {}
    unknown = []
    for mention in sorted(mentions, key=lambda each: each.form == Form.BARE_NUMBER):
        name = mention.names[0]
        if mention.form != Form.FOREIGN and name not in commits and len(commits) < _MOST_LOOKED_UP:
            commits[name] = _commit(name, newest, tips)
        sha = commits.get(name)
        if not sha or mention.form == Form.FOREIGN:
            unknown.append(mention)
            continue
        if sha not in versions:
            shown = name if "." in name else newest.label(sha)
            versions[sha] = Version(sha, shown, newest.repository.count(sha))
        versions[sha].mentions.append(mention)
    return NamedVersions(sorted(versions.values(), key=lambda version: version.age), unknown)


def build_number(name: str) -> int | None:
    return int(name[1:]) if re.fullmatch(r"b\d{4,5}", name) else None


def _commit(name: str, newest: CommitRange, tips: Sequence[str]) -> str | None:
    repository = newest.repository
    try:
        sha = resolve(repository, name, newest.project.naming).sha
    except BadInput:
        return None
    is_merged = any(repository.is_ancestor(sha, tip) for tip in tips)
    return sha if (is_merged or repository.git("tag", "--points-at", sha)) and newest.is_own(sha) else None
