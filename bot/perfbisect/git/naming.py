"""How a project names its versions, and what a commit is called: its build number, tag or pull request."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from perfbisect.git.repository import Repository, changed_files
from perfbisect.git.working_tree import is_snapshot
from perfbisect.options import Backend
from perfbisect.result import WORKING_TREE, Commit

HASH = r"[0-9a-f]{7,40}"
# So many squashed pull requests in a row are the project's own work, whichever branch holds them.
_STREAK_OF_UPSTREAM = 5


@dataclass(frozen=True)
class VersionFile:
    """A line `variable = "1.2"` in `path` tells the version of a release that has no tag."""

    path: str
    variable: str
    branches: tuple[str, ...] = ()  # These are the project's own, and count before a fork's.


@dataclass(frozen=True)
class Package:
    """What the name of an archive, a container image or an executable says."""

    name: str  # This is the name as it stands in the text.
    backend: Backend | None
    cuda: int | None  # This is the toolkit's major version.
    version: str | None = None  # This is a build or a hash, if the name holds one.
    # If this is false, a version that is not understood here may still be part of the name.
    is_understood: bool = True


@dataclass(frozen=True)
class Spelling:
    """How one project's name and packages look in text. The strings are regular expressions."""

    project_name: str
    packages_in: Callable[[str], list[Package]]
    forks: str  # These programs count their own builds and pull requests.
    unversioned_files: str = ""  # Every release has a file of such a name.


@dataclass(frozen=True)
class Naming:
    """How a project names its versions."""

    build_numbers: bool = False  # bN is the commit with N commits in its history, tagged or not.
    major: int | None = None  # Every release starts with this, so people leave it out: 104 for 1.104.
    version_file: VersionFile | None = None
    printed_version: str = "version that it prints when it starts"  # A user is asked to give this.
    spellings: tuple[Spelling, ...] = ()  # These are recognised around a version.


def describe(repository: Repository, sha: str, naming: Naming, parent: str | None = None) -> Commit:
    """Return a commit's facts for a result. Its size is counted against `parent`, or its first parent."""
    changes = {"label": label(repository, sha, naming)}
    if is_snapshot(repository, sha):
        changes["author"] = None
    return _describe_without_label(repository, sha, parent).model_copy(update=changes)


# A run describes its commits each time that it saves its result.
@functools.lru_cache(maxsize=1024)
def _describe_without_label(repository: Repository, sha: str, parent: str | None) -> Commit:
    log = repository.git("log", "-1", "--format=%ct%x00%aN%x00%s", sha, "--")
    seconds, author, subject = log.split("\0", 2)
    if not parent:
        parent = next(iter(repository.parents(sha)), None)
    files = changed_files(repository, parent, sha)
    return Commit(
        subject=subject,
        author=author,
        date=datetime.fromtimestamp(int(seconds or 0), UTC).date().isoformat(),
        pull_request=pull_request_of(subject),
        files=len(files),
        added=sum(file.added for file in files),
        removed=sum(file.removed for file in files),
    )


def label(repository: Repository, sha: str, naming: Naming) -> str | None:
    """Return the commit's build number, or else one of its tags, or None if it has neither."""
    if is_snapshot(repository, sha):
        return WORKING_TREE
    if sha in repository.asked_tags:
        return repository.asked_tags[sha]
    tags = tags_of(repository, sha)
    if naming.build_numbers:
        build_tags = [tag for tag in tags if re.fullmatch(r"b\d+", tag)]
        if build_tags:
            return min(build_tags)
        if counted := _counted_label(repository, sha):
            return counted
    return min(tags, key=lambda tag: (not re.match(r"v?\d", tag), len(tag), tag), default=None)


def _counted_label(repository: Repository, sha: str) -> str | None:
    """Return the commit's build number by counting, unless a tag gives that number to another commit."""
    if repository.shallow:
        return None
    for number, commit in build_numbers(repository).items():
        if commit == sha and f"refs/tags/b{number}" not in repository.refs:
            return f"b{number}"
    return None


def tags_of(repository: Repository, sha: str) -> list[str]:
    return [
        ref.removeprefix("refs/tags/")
        for ref, commit in repository.refs.items()
        if commit == sha and ref.startswith("refs/tags/")
    ]


def pull_request_of(subject: str) -> int | None:
    """Return the number of the pull request that a commit with this subject merged, if it says so."""
    found = re.search(r"^Merge pull request #(\d{1,9})\b|\(#(\d{1,9})\)\s*$", subject)
    return int(found[1] or found[2]) if found else None


@functools.lru_cache(maxsize=4)
def build_numbers(repository: Repository) -> dict[int, str]:
    """Return each build's commit. A build's number is how many commits lead to it, itself included.

    Branches and forks have commits with the same counts. The project's own is the one with the fewest
    merges behind it, else one that leads to squashed pull requests, a numbered tag or the default branch.
    """
    listing = repository.git("log", "--all", "--topo-order", "--reverse", "--format=%H %P%x00%s", "--")
    first_parent: dict[str, str] = {}
    ancestors: dict[str, int] = {}  # Each value has one bit for each commit that leads to its key.
    squashed_in_a_row: dict[str, int] = {}
    merges = 0
    for index, row in enumerate(listing.split("\n")):
        hashes, _, subject = row.partition("\0")
        commit, *parents = hashes.split()
        first_parent[commit] = parents[0] if parents else ""
        ancestors[commit] = 1 << index
        for parent in parents:
            ancestors[commit] |= ancestors[parent]
        if len(parents) > 1:
            merges |= 1 << index
        if len(parents) == 1 and pull_request_of(subject):
            squashed_in_a_row[commit] = squashed_in_a_row[parents[0]] + 1
        else:
            squashed_in_a_row[commit] = 0

    build_tags = (sha for ref, sha in repository.refs.items() if re.fullmatch(r"refs/tags/b\d+", ref))
    streak_ends = (commit for commit, count in squashed_in_a_row.items() if count >= _STREAK_OF_UPSTREAM)
    tagged = _first_parent_history(build_tags, first_parent)
    on_default_branch = _first_parent_history([repository.default_tip], first_parent)
    upstream = _first_parent_history(streak_ends, first_parent)

    def preference(commit: str) -> tuple[int, bool, bool, bool, int, str]:
        return (
            -(ancestors[commit] & merges).bit_count(),
            commit in upstream,
            commit in tagged,
            commit in on_default_branch,
            squashed_in_a_row[commit],
            commit,
        )

    best_last = sorted(tagged | on_default_branch | upstream, key=preference)
    return {ancestors[commit].bit_count(): commit for commit in best_last}


def _first_parent_history(tips: Iterable[str], first_parent: Mapping[str, str]) -> set[str]:
    history = set()
    for commit in tips:
        while commit in first_parent and commit not in history:
            history.add(commit)
            commit = first_parent[commit]
    return history
