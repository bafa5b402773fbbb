"""From a commit to what people call it."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from perfbisect.history.naming import Naming
from perfbisect.history.numbering import build_numbers, pull_request_of
from perfbisect.history.process import GitFailed
from perfbisect.history.repository import Repository
from perfbisect.history.working_tree import is_snapshot
from perfbisect.result import Commit


def label(repository: Repository, sha: str, naming: Naming) -> str | None:
    """The commit's build number, or else a tag of it."""
    if is_snapshot(repository, sha):
        return "working tree"
    tags = [ref[10:] for ref, to in repository.refs.items() if to == sha and ref.startswith("refs/tags/")]
    if naming.build_numbers:
        if numbered := [tag for tag in tags if re.fullmatch(r"b\d+", tag)]:
            return min(numbered)
        builds = {} if repository.shallow else build_numbers(repository)
        number = next((number for number, commit in builds.items() if commit == sha), None)
        if number and f"refs/tags/b{number}" not in repository.refs:
            return f"b{number}"
    return min(tags, key=lambda tag: (not re.match(r"v?\d", tag), len(tag), tag), default=None)


def describe(repository: Repository, sha: str, naming: Naming) -> Commit:
    return _unlabelled(repository, sha).model_copy(update={"label": label(repository, sha, naming)})


@lru_cache(maxsize=1024)  # a run describes its commits each time that it saves its result
def _unlabelled(repository: Repository, sha: str) -> Commit:
    seconds, _, subject = repository.git("log", "-1", "--format=%ct %s", sha, "--").partition(" ")
    ends = [*repository.parents(sha)[:1], sha]
    try:
        rows = repository.git("diff-tree", "-r", "--root", "--no-commit-id", "-M", "--numstat", *ends, "--")
        counts = [row.split("\t")[:2] for row in rows.split("\n") if row]
    except GitFailed:  # a partial clone may lack the contents, but it has the names
        rows = repository.git("diff-tree", "-r", "--root", "--no-commit-id", "--name-only", *ends, "--")
        counts = [["-", "-"] for row in rows.split("\n") if row]
    return Commit(
        subject=subject,
        date=datetime.fromtimestamp(int(seconds or 0), UTC).date().isoformat(),
        pull_request=pull_request_of(subject),
        files=len(counts),
        added=sum(int(added) for added, _ in counts if added != "-"),
        removed=sum(int(removed) for _, removed in counts if removed != "-"),
    )
