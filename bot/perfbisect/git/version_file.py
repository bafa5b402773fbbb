"""The commits at which the version that a project's source states changed."""

import functools
import re
from contextlib import suppress
from dataclasses import dataclass

from perfbisect.git.naming import VersionFile
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.repository import Repository


@dataclass(frozen=True)
class Span:
    """The commits that state one version."""

    first: str
    last: str
    exact: bool  # the file could be read just before `first`


@functools.lru_cache(maxsize=4)
def stated_versions(repository: Repository, file: VersionFile) -> dict[str, Span]:
    own = [tip for branch in file.branches if (tip := repository.branch_tip(branch))]
    tips = [*own, repository.default_tip, *filter(None, [repository.clone.head])]
    parents = _graph(repository, tips)
    read = _read_versions(repository, file, list(parents), tips)
    in_own = _graph(repository, own).keys() if own else parents.keys()
    stated: dict[str, str | None] = {}
    set_by: dict[str, str] = {}
    firsts: dict[str, str] = {}
    lasts: dict[str, str] = {}
    for commit, before in parents.items():
        # A file that cannot be read most likely left the version alone.
        version = stated[commit] = read.get(commit) or (stated[before[0]] if before else None)
        if not version:
            continue
        first = set_by[commit] = next((set_by[p] for p in before if stated[p] == version), commit)
        # A version that was set, taken back and set again was released after the last time. But what a
        # fork sets again is a copy.
        if first == commit and (commit in in_own or version not in firsts):
            firsts[version] = commit
        if commit in read and (commit in in_own or first not in in_own):
            lasts[first] = commit
    return {
        version: Span(
            first,
            lasts[first],
            all(p in read or not repository.exists(p, file.path) for p in parents[first]),
        )
        for version, first in firsts.items()
    }


def _graph(repository: Repository, tips: list[str]) -> dict[str, list[str]]:
    """Each commit's parents, oldest first."""
    rows = repository.git("rev-list", "--parents", "--date-order", "--reverse", *tips, "--").splitlines()
    return {commit: parents for commit, *parents in map(str.split, rows)}


def _read_versions(
    repository: Repository, file: VersionFile, commits: list[str], tips: list[str]
) -> dict[str, str]:
    """By commit, where the file is there. Empty where it states no version."""
    # Without a partial clone's settings, under which git would fetch the blobs one at a time.
    git = Git(repository.git_dir)
    if repository.clone.settings:
        _fetch_missing(repository, git, file.path, tips)
    names = "".join(f"{commit}:{file.path}\n" for commit in commits)
    blobs = git.text("cat-file", "--batch-check=%(objectname)", "--buffer", stdin=names.encode()).splitlines()
    line = re.compile(rf"\n{file.variable} *= *[\"']([^\"'\n]+)".encode())
    versions = {}
    try:
        for blob in dict.fromkeys(reversed(blobs)):
            if not blob.endswith(" missing"):
                found = line.search(b"\n" + git.get_object_data(blob)[3])
                versions[blob] = found[1].decode(errors="replace").lower() if found else ""
    finally:
        git.clear_cache()
    return {commit: versions[blob] for commit, blob in zip(commits, blobs, strict=True) if blob in versions}


def _fetch_missing(repository: Repository, git: Git, path: str, tips: list[str]) -> None:
    with suppress(GitFailed):  # offline, what is there has to do
        listing = git.text("rev-list", "--objects", "--missing=print", "--full-history", *tips, "--", path)
        if missing := re.findall(r"^\?(\w+)$", listing, re.MULTILINE):
            fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", "origin", "--filter=blob:none")
            quietly = ("--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
            repository.git(*fetch, *quietly, "--stdin", stdin="\n".join(missing).encode())
