"""The commits to search: one line of descent from GOOD to BAD, and the sides of its merges."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfbisect.errors import BadInput
from perfbisect.git.repository import Repository

IsOwn = Callable[[str], bool]
Graph = dict[str, list[str]]  # each commit's parents, children first


@dataclass(frozen=True)
class CommitLine:
    commits: list[str]  # GOOD first; each is a parent of the next
    total: int  # all commits in GOOD..BAD, on the line or not
    notices: list[str]


def line_between(repository: Repository, good: str, bad: str, is_own: IsOwn) -> CommitLine:
    if good == bad:
        raise BadInput(f"GOOD and BAD are the same commit, {good[:9]}. Give a version before and one after.")
    graph = _graph(repository, good, bad)
    if not graph:
        raise BadInput(
            f"GOOD ({good[:9]}) is newer than BAD ({bad[:9]}). Give the older version first, "
            "and add --find faster if you are looking for a speed-up."
        )
    if any(good in parents for parents in graph.values()):
        if commits := _descent(graph, good, bad, is_own):
            return CommitLine(commits, len(graph), [])
        raise BadInput(
            f"GOOD ({good[:9]}) leads to BAD ({bad[:9]}) only through another project's commits. "
            "Give two versions of the same project."
        )
    commits = _from_merge_base(repository, good, bad, is_own)
    if not commits:
        fix = (
            "This clone is shallow, which may be why: run `git fetch --unshallow` in it."
            if repository.shallow
            else "Give two versions of the same project."
        )
        raise BadInput(f"GOOD ({good[:9]}) and BAD ({bad[:9]}) have no history in common. {fix}")
    notice = f"GOOD ({good[:9]}) is not an ancestor of BAD, so the search starts at their merge base"
    return CommitLine(commits, len(graph), [f"{notice}, {commits[0][:9]}."])


def sides(repository: Repository, parent: str, merge: str, is_own: IsOwn) -> list[list[str]]:
    """The project's own branches that `merge` joined to `parent`, each from where it forked to its tip."""
    found = []
    for tip in repository.parents(merge):
        if tip != parent and is_own(tip) and (graph := _graph(repository, parent, tip)):
            found.append(_from_merge_base(repository, parent, tip, is_own) or _own_past(graph, tip, is_own))
    return found


def count_candidates(repository: Repository, good: str, bad: str, is_own: IsOwn) -> int:
    """The project's own commits in GOOD..BAD, those on merged branches included."""
    graph = _graph(repository, good, bad)
    own = set(_descent(graph, good, bad, is_own)) or {bad}
    reached = set(own)
    for commit, parents in graph.items():
        if commit in reached and (commit in own or is_own(commit)):
            own.add(commit)
            reached.update(parents)
    return len(own & graph.keys())


def changes_along(repository: Repository, line: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each commit but the first, its status letter by path, against the one before it."""
    changes: dict[str, dict[str, str]] = {commit: {} for commit in line[1:]}
    pairs = "".join(f"{commit} {before}\n" for before, commit in itertools.pairwise(line))
    listing = repository.git("diff-tree", "--stdin", "-r", "-z", "--name-status", stdin=pairs.encode())
    fields = iter(listing.split("\0")[:-1])
    for field in fields:
        if field in changes:
            paths = changes[field]
        else:
            paths[next(fields)] = field
    return changes


def _graph(repository: Repository, good: str, bad: str) -> Graph:
    rows = repository.git("rev-list", "--parents", "--topo-order", bad, f"^{good}", "--").splitlines()
    return {commit: parents for commit, *parents in map(str.split, rows)}


def _descent(graph: Graph, good: str, bad: str, is_own: IsOwn) -> list[str]:
    """From `good` to `bad` by the first usable parent at each merge. Empty if there is no way."""
    way_back = {good: good}
    for commit, parents in reversed(graph.items()):
        usable = (p for p in parents if p in way_back and (len(parents) == 1 or is_own(p)))
        if parent := next(usable, None):
            way_back[commit] = parent
    if bad not in way_back:
        return []
    commits = [bad]
    while commits[-1] != good:
        commits.append(way_back[commits[-1]])
    return commits[::-1]


def _from_merge_base(repository: Repository, other: str, tip: str, is_own: IsOwn) -> list[str]:
    for base in filter(is_own, repository.merge_bases(other, tip)):
        if commits := _descent(_graph(repository, base, tip), base, tip, is_own):
            return commits
    return []


def _own_past(graph: Graph, tip: str, is_own: IsOwn) -> list[str]:
    commits = [tip]
    while parent := next(filter(is_own, graph.get(commits[-1], ())), None):
        commits.append(parent)
    return commits[::-1]
