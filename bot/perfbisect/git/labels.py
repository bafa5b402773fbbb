"""From a commit to what people call it."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from perfbisect.git.file_counts import changed_files
from perfbisect.git.naming import Naming
from perfbisect.git.numbering import build_numbers, pull_request_of
from perfbisect.git.repository import Repository
from perfbisect.git.working_tree import is_snapshot
from perfbisect.result import WORKING_TREE, Commit


def label(repository: Repository, sha: str, naming: Naming) -> str | None:
    """The commit's build number, or else a tag of it."""
    if is_snapshot(repository, sha):
        return WORKING_TREE
    if sha in repository.asked_tags:
        return repository.asked_tags[sha]
    tags = tags_of(repository, sha)
    if naming.build_numbers:
        if numbered := [tag for tag in tags if re.fullmatch(r"b\d+", tag)]:
            return min(numbered)
        builds = {} if repository.shallow else build_numbers(repository)
        number = next((number for number, commit in builds.items() if commit == sha), None)
        if number and f"refs/tags/b{number}" not in repository.refs:
            return f"b{number}"
    return min(tags, key=lambda tag: (not re.match(r"v?\d", tag), len(tag), tag), default=None)


def tags_of(repository: Repository, sha: str) -> list[str]:
    refs = (ref for ref, commit in repository.refs.items() if commit == sha)
    return [ref.removeprefix("refs/tags/") for ref in refs if ref.startswith("refs/tags/")]


def describe(repository: Repository, sha: str, naming: Naming, parent: str | None = None) -> Commit:
    """Its size is counted against `parent`, or else its first one."""
    facts = {"label": label(repository, sha, naming)} | (
        {"author": None} if is_snapshot(repository, sha) else {}
    )
    return _unlabelled(repository, sha, parent).model_copy(update=facts)


@lru_cache(maxsize=1024)  # a run describes its commits each time that it saves its result
def _unlabelled(repository: Repository, sha: str, parent: str | None) -> Commit:
    seconds, author, subject = repository.git("log", "-1", "--format=%ct%x00%aN%x00%s", sha, "--").split(
        "\0", 2
    )
    files = changed_files(repository, parent or next(iter(repository.parents(sha)), None), sha)
    return Commit(
        subject=subject,
        author=author,
        date=datetime.fromtimestamp(int(seconds or 0), UTC).date().isoformat(),
        pull_request=pull_request_of(subject),
        files=len(files),
        added=sum(each.added for each in files),
        removed=sum(each.removed for each in files),
    )
