"""What other commits did to the lines that one commit changed. Goes by content, so a revert needs no name."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from perfbisect.git.process import as_text
from perfbisect.git.repository import Repository
from perfbisect.git.trees import changes

FEW_TOUCHES = 3  # a file that more later commits change says nothing about any one of them
LOOK_BACK, FILES_TO_LOOK_BACK = 40, 20  # earlier commits, and files, searched for a first landing
_REFERENCE = re.compile(r"#\d+|\b[0-9a-f]{7}")


@dataclass(order=True)
class Overlap:
    """What one later commit did to the change, most telling first."""

    restored: int = 0  # pieces that the change removed, and this puts back
    mentions_it: bool = False
    removed: int = 0  # pieces that the change added, and this takes out
    touches: bool = False  # a file of the change that few others touch

    @property
    def kind(self) -> Literal["restores", "rewrites", "touches"] | None:
        if self.restored:
            return "restores"
        return "rewrites" if self.mentions_it or self.removed else "touches" if self.touches else None


def overlaps(
    repository: Repository,
    line: Sequence[str],
    changed: Mapping[str, Mapping[str, str]],
    paths: Collection[str],
) -> dict[str, Overlap]:
    """For the change to `paths` from `line[0]` to `line[1]`. `changed` has the later commits to look at."""
    found = {commit: Overlap() for commit in changed}
    touching: dict[str, list[str]] = {}
    for commit, own in changed.items():
        for path in own:
            touching.setdefault(path, []).append(commit)
    parents = {commit: parent for parent, commit in pairwise(line)}
    for path in (path for path in paths if path in touching):
        before, after = (_pieces(repository, commit, path) for commit in line[:2])
        gone, new = before - after, after - before
        versions = list(_versions(repository, path, touching, changed, parents))
        for commit, name in versions:
            pieces, overlap = _pieces(repository, commit, name), found[commit]
            overlap.restored += len(gone & pieces)
            overlap.removed += len(new - pieces)
            overlap.touches |= len(versions) <= FEW_TOUCHES
            gone, new = gone - pieces, new & pieces
    return found


def mentioning(
    repository: Repository, commits: Collection[str], sha: str, pull_request: int | None
) -> set[str]:
    """Those whose message names that commit or its pull request."""
    names, listed = {sha[:7], f"#{pull_request}"}, "".join(f"{commit}\n" for commit in commits).encode()
    log = (
        repository.git("log", "--no-walk", "--stdin", "-z", "--format=%H%n%B", stdin=listed) if listed else ""
    )
    messages = (entry.partition("\n") for entry in log.split("\0"))
    return {commit for commit, _, text in messages if not names.isdisjoint(_REFERENCE.findall(text))}


def first_landing(repository: Repository, parent: str, commit: str) -> str | None:
    """An earlier commit that added most of the lines which `commit` adds to one of its files."""
    paths = list(repository.changed(parent, commit))[:FILES_TO_LOOK_BACK]
    added = {path: _added(repository, parent, commit, path) for path in paths}
    limits = f"--max-count={LOOK_BACK}", parent, "--", *(f":(literal){path}" for path in paths)
    rows = repository.git("log", "--no-merges", "--format=%H %P", *limits).splitlines() if paths else []
    for earlier, *before in map(str.split, rows):
        for path in added.keys() & repository.changed(before[0], earlier) if before else ():
            if (same := added[path] & _added(repository, before[0], earlier, path)) and (
                2 * len(same) >= len(added[path])
            ):
                return earlier
    return None


def _versions(
    repository: Repository,
    path: str,
    touching: Mapping[str, Sequence[str]],
    changed: Mapping[str, Mapping[str, str]],
    parents: Mapping[str, str],
) -> Iterator[tuple[str, str]]:
    """Each commit that changes the file, and its name there."""
    for commit in touching[path]:
        if changed[commit][path] == "D":
            renames = changes(repository, parents[commit], commit, "-M", "--diff-filter=R")
            if name := next((as_text(new) for _, (old, new) in renames if as_text(old) == path), None):
                later = touching[name][touching[name].index(commit) :]
                yield from _versions(repository, name, {**touching, name: later}, changed, parents)
                return
        yield commit, path


def _lines(repository: Repository, commit: str, path: str) -> list[str]:
    """Without indentation and blank lines, so that reformatting rewrites nothing."""
    entry = repository.entry(commit, path)
    text = repository.read(commit, path) if entry else ""
    lines = [str(entry)] if text is None else text.splitlines()  # a submodule, or a file that the clone lacks
    return [line for line in map(str.strip, lines) if line]


def _pieces(repository: Repository, commit: str, path: str) -> set[tuple[str, str]]:
    """Pairs of neighbouring lines. Single lines would miss one that the file also has elsewhere."""
    return set(pairwise(["", *_lines(repository, commit, path), ""]))


def _added(repository: Repository, parent: str, commit: str, path: str) -> set[str]:
    return set(_lines(repository, commit, path)) - set(_lines(repository, parent, path))
