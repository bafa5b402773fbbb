"""Reads history: the line of commits to search, the sides of its merges, and how commits relate by content.

A fork may merge another project's commits, which are never candidates. So the functions that walk history
take `is_own`, which says whether a commit is the project's own. They call it only at merges.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Literal

from perfbisect.digest import digest
from perfbisect.errors import BadInput
from perfbisect.git.process import GitFailed, as_text
from perfbisect.git.repository import CommitGraph, Repository
from perfbisect.git.trees import renamed_files

IsOwn = Callable[[str], bool]
ChangesByCommit = Mapping[str, Mapping[str, str]]  # for each commit, git's status letter by path

_FEW_TOUCHES = 3  # A file that more later commits change says nothing about any one of them.
_COMMITS_TO_LOOK_BACK = 40
_FILES_TO_LOOK_BACK = 20
_REFERENCE = re.compile(r"#\d+|\b[0-9a-f]{7}")


@dataclass(frozen=True)
class CommitLine:
    """One line of descent from GOOD to BAD."""

    commits: list[str]  # GOOD is first, and each is a parent of the next.
    total: int  # the number of commits in GOOD..BAD, on the line or not
    notices: list[str]


def line_between(repository: Repository, good: str, bad: str, is_own: IsOwn) -> CommitLine:
    """Return the line from `good` to `bad`, or from their merge base if they have diverged."""
    if good == bad:
        raise BadInput(f"GOOD and BAD are the same commit, {good[:9]}. Give a version before and one after.")
    graph = repository.graph(good, bad)
    if not graph:
        raise BadInput(
            f"GOOD ({good[:9]}) is newer than BAD ({bad[:9]}). Give the older version first, "
            "and add --find faster if you are looking for a speed-up, or --find fix for the end of a "
            "failure. --find output finds a change either way."
        )
    is_ancestor = any(good in parents for parents in graph.values())
    if is_ancestor:
        if commits := _line_in_graph(graph, good, bad, is_own):
            return CommitLine(commits, len(graph), [])
        raise BadInput(
            f"GOOD ({good[:9]}) leads to BAD ({bad[:9]}) only through another project's commits. "
            "Give two versions of the same project."
        )
    commits = _line_from_merge_base(repository, good, bad, is_own)
    if not commits:
        fix = "Give two versions of the same project."
        if repository.shallow:
            fix = "This clone is shallow, which may be why: run `git fetch --unshallow` in it."
        raise BadInput(f"GOOD ({good[:9]}) and BAD ({bad[:9]}) have no history in common. {fix}")
    notice = (
        f"GOOD ({good[:9]}) is not an ancestor of BAD, "
        f"so the search starts at their merge base, {commits[0][:9]}."
    )
    return CommitLine(commits, len(graph), [notice])


def sides(repository: Repository, parent: str, merge: str, is_own: IsOwn) -> list[list[str]]:
    """Return the project's own branches that `merge` joined to `parent`, each from its fork to its tip."""
    branches = []
    for tip in repository.parents(merge):
        if tip == parent or not is_own(tip):
            continue
        graph = repository.graph(parent, tip)
        if not graph:
            continue
        commits = _line_from_merge_base(repository, parent, tip, is_own)
        if not commits:
            commits = _line_from_oldest(graph, tip, is_own)
        branches.append(commits)
    return branches


def count_candidates(repository: Repository, good: str, bad: str, is_own: IsOwn) -> int:
    """Return the number of the project's own commits in GOOD..BAD, including those on merged branches."""
    graph = repository.graph(good, bad)
    own = {bad, *_line_in_graph(graph, good, bad, is_own)}
    reached = set(own)
    for commit, parents in graph.items():
        if commit in reached and (commit in own or is_own(commit)):
            own.add(commit)
            reached.update(parents)
    return len(own & graph.keys())


def _line_in_graph(graph: CommitGraph, good: str, bad: str, is_own: IsOwn) -> list[str]:
    """Return the line from `good` to `bad` by the first usable parent of each merge, or an empty list."""
    towards_good = {good: good}
    for commit in reversed(list(graph)):
        parents = graph[commit]
        for parent in parents:
            if parent in towards_good and (len(parents) == 1 or is_own(parent)):
                towards_good[commit] = parent
                break
    if bad not in towards_good:
        return []
    commits = [bad]
    while commits[-1] != good:
        commits.append(towards_good[commits[-1]])
    return commits[::-1]


def _line_from_merge_base(repository: Repository, other: str, tip: str, is_own: IsOwn) -> list[str]:
    for base in filter(is_own, repository.merge_bases(other, tip)):
        if commits := _line_in_graph(repository.graph(base, tip), base, tip, is_own):
            return commits
    return []


def _line_from_oldest(graph: CommitGraph, tip: str, is_own: IsOwn) -> list[str]:
    """Return the line to `tip` from as far back as the project's own commits go."""
    commits = [tip]
    while True:
        parent = next(filter(is_own, graph.get(commits[-1], ())), None)
        if not parent:
            return commits[::-1]
        commits.append(parent)


def changes_along(repository: Repository, line: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return what each commit but the first changed since the one before it, as status letters by path."""
    changes: dict[str, dict[str, str]] = {commit: {} for commit in line[1:]}
    listing = _diffs_along(repository, line, "-z", "--name-status")
    # Each commit's SHA is followed by a status and a path for each of its files.
    fields = iter(listing.split("\0")[:-1])
    for field in fields:
        if field in changes:
            statuses = changes[field]
        else:
            statuses[next(fields)] = field
    return changes


def patches_along(repository: Repository, line: Sequence[str], paths: Collection[str]) -> dict[str, str]:
    """Return the changed lines and hunk headers of each commit but the first that changes these paths."""
    if not paths:
        return {}
    listing = _diffs_along(repository, line, "-p", "-U0", "--", *(f":(literal){path}" for path in paths))
    _, *parts = re.split(r"^([0-9a-f]{40,64})$", listing, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _diffs_along(repository: Repository, line: Sequence[str], *options: str) -> str:
    pairs = "".join(f"{commit} {before}\n" for before, commit in pairwise(line))
    return repository.git("diff-tree", "--stdin", "-r", *options, stdin=pairs.encode())


@dataclass(order=True)
class Overlap:
    """What a later commit did to a change. It sorts by its fields, of which the most telling is first."""

    restored: int = 0  # pairs of lines that the change removed, and the later commit puts back
    mentions_it: bool = False
    removed: int = 0  # pairs of lines that the change added, and the later commit takes out
    touches: bool = False  # The later commit changes a file of the change that few others do.

    @property
    def kind(self) -> Literal["restores", "rewrites", "touches"] | None:
        if self.restored:
            return "restores"
        if self.mentions_it or self.removed:
            return "rewrites"
        if self.touches:
            return "touches"
        return None


def overlaps(
    repository: Repository, line: Sequence[str], changed: ChangesByCommit, paths: Collection[str]
) -> dict[str, Overlap]:
    """Return what each commit in `changed` did to the change to `paths` from `line[0]` to `line[1]`.

    This goes by content, so a revert need not name what it reverts.
    """
    later = _LaterCommits(repository, line, changed)
    versions_by_path = {path: later.versions_of(path) for path in paths}
    files = []
    for path, versions in versions_by_path.items():
        if versions:
            files += [(line[0], path), (line[1], path), *versions]

    found = {commit: Overlap() for commit in changed}
    with closing(repository.read_many(files)) as texts:
        contents = (
            _line_pairs(_significant_lines(repository, commit, path, text))
            for (commit, path), text in zip(files, texts, strict=True)
        )
        for versions in filter(None, versions_by_path.values()):
            before, after = islice(contents, 2)
            still_gone = before - after
            still_new = after - before
            for commit, _ in versions:
                pairs = next(contents)
                found[commit].restored += len(still_gone & pairs)
                found[commit].removed += len(still_new - pairs)
                if len(versions) <= _FEW_TOUCHES:
                    found[commit].touches = True
                still_gone -= pairs
                still_new &= pairs
    return found


class _LaterCommits:
    """Follows files through the later commits of a line."""

    def __init__(self, repository: Repository, line: Sequence[str], changed: ChangesByCommit) -> None:
        self._repository = repository
        self._changed = changed
        self._parents = {commit: parent for parent, commit in pairwise(line)}
        self._commits_by_path: dict[str, list[str]] = defaultdict(list)
        for commit, paths in changed.items():
            for path in paths:
                self._commits_by_path[path].append(commit)

    def versions_of(self, path: str, since: str | None = None) -> list[tuple[str, str]]:
        """Return each commit that changes the file, from `since` on, with the file's path in that commit."""
        commits = self._commits_by_path[path]
        if since:
            commits = commits[commits.index(since) :]
        versions: list[tuple[str, str]] = []
        for commit in commits:
            if new_path := self._renamed_to(commit, path):
                return versions + self.versions_of(new_path, since=commit)
            versions.append((commit, path))
        return versions

    def _renamed_to(self, commit: str, path: str) -> str | None:
        if self._changed[commit][path] != "D":
            return None
        for old, new in renamed_files(self._repository, self._parents[commit], commit).items():
            if as_text(old) == path:
                return as_text(new)
        return None


def mentioning(
    repository: Repository, commits: Collection[str], sha: str, pull_request: int | None
) -> set[str]:
    """Return the commits whose message names the commit `sha` or its pull request."""
    if not commits:
        return set()
    names = {sha[:7], f"#{pull_request}"}
    listed = "".join(f"{commit}\n" for commit in commits).encode()
    log = repository.git("log", "--no-walk=unsorted", "--stdin", "-z", "--format=%H%n%B", stdin=listed)
    found = set()
    for entry in log.split("\0"):
        commit, _, message = entry.partition("\n")
        if not names.isdisjoint(_REFERENCE.findall(message)):
            found.add(commit)
    return found


def first_landing(repository: Repository, parent: str, commit: str) -> str | None:
    """Return an earlier commit that added most of the lines which `commit` adds to one of its files."""
    paths = list(repository.changed(parent, commit))[:_FILES_TO_LOOK_BACK]
    if not paths:
        return None
    added = {path: _added_lines(repository, parent, commit, path) for path in paths}
    limit = f"--max-count={_COMMITS_TO_LOOK_BACK}"
    pathspecs = [f":(literal){path}" for path in paths]
    log = repository.git("log", "--no-merges", "--format=%H %P", limit, parent, "--", *pathspecs)
    for earlier, *earlier_parents in map(str.split, log.splitlines()):
        if not earlier_parents:
            continue
        for path in paths:
            # Comparing the entries needs no process, unlike asking git what each commit changed.
            if repository.entry(earlier_parents[0], path) == repository.entry(earlier, path):
                continue
            same = added[path] & _added_lines(repository, earlier_parents[0], earlier, path)
            if same and 2 * len(same) >= len(added[path]):
                return earlier
    return None


def likeness(repository: Repository, commit: str) -> list[str]:
    """Return a digest of the commit's author, date and subject, and one of its diff.

    A commit that was rebased or amended keeps at least one of them.
    """
    digests = []
    try:
        digests.append(digest(repository.git("log", "-1", "--format=%ae %at %s", commit, "--")))
        patch = repository.runner.run("diff-tree", "--patch", "--unified=0", commit, "--")
    except GitFailed:  # A partial clone may lack the contents.
        return digests
    patch_id = repository.git("patch-id", "--stable", stdin=patch).split()[:1]
    return digests + patch_id


def _added_lines(repository: Repository, parent: str, commit: str, path: str) -> set[str]:
    before = _significant_lines(repository, parent, path, repository.read(parent, path))
    after = _significant_lines(repository, commit, path, repository.read(commit, path))
    return set(after) - set(before)


def _significant_lines(repository: Repository, commit: str, path: str, text: str | None) -> list[str]:
    """Return the lines of a file's text without indentation or blank ones, so that reformatting is no change.

    A submodule, or a file whose content the clone lacks, has no text. Its entry stands for one line.
    """
    if text is None:
        entry = repository.entry(commit, path)
        return [str(entry)] if entry else []
    return [line for line in map(str.strip, text.splitlines()) if line]


def _line_pairs(lines: Sequence[str]) -> set[tuple[str, str]]:
    """Return the pairs of neighbouring lines. Single lines would miss one that is also elsewhere."""
    return set(pairwise(["", *lines, ""]))
