"""Answers questions about commits and trees from perfbisect's own clone."""

import functools
import os
import re
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple

from perfbisect.errors import BadInput
from perfbisect.git.clones import (
    Clone,
    borrow_clone,
    clone_url,
    fetch_commit,
    is_url,
    parents_named,
    shallow_boundary,
)
from perfbisect.git.process import Git, GitFailed, as_text

SUBMODULE = "160000"  # the mode of a submodule in a tree
_FOLDER = "40000"
_TREE_ENTRY = re.compile(rb"0*(\d+) ([^\0]+)\0(.{20})", re.DOTALL)
_BATCH_HEADER = re.compile(rb"[0-9a-f]{40} (?P<type>\w+) (?P<size>\d+)\n")

CommitGraph = Mapping[str, Sequence[str]]  # the parents of each commit, with children before their parents


class Entry(NamedTuple):
    """A file, folder or submodule in a tree."""

    mode: str
    sha: str


class _Object(NamedTuple):
    sha: str
    content: bytes


class Repository:
    """One open clone. It is safe to share between threads, and has to be closed."""

    def __init__(self, clone: Clone, home: Path) -> None:
        self.clone = clone
        self.home = home
        self.name = clone.name
        self.key = clone.git_dir.name
        self.web_url = clone.web_url
        self.git_dir = clone.git_dir
        self.default_branch = clone.default_branch
        self.notices = list(clone.notices)
        self.asked_tags: dict[str, str] = {}  # for a commit with several tags, the one that the user named
        self.runner = Git(clone.git_dir, settings=clone.settings)
        self.submodules: dict[str, Repository] = {}  # those opened so far, by their URL or folder
        self._boundary = frozenset(shallow_boundary(clone.git_dir))
        self.shallow = bool(self._boundary)
        self._reading = threading.Lock()
        self._entries = functools.lru_cache(maxsize=1024)(self._read_entries)
        self._graphs = functools.lru_cache(maxsize=4)(self._read_graph)

    def close(self) -> None:
        for submodule in self.submodules.values():
            submodule.close()
        with self._reading:
            self.runner.clear_cache()

    def git(self, *args: str, stdin: bytes | None = None) -> str:
        """Return git's output without its last newline. Raise `GitFailed` if the command fails."""
        return self.runner.text(*args, stdin=stdin)

    @functools.cached_property
    def refs(self) -> dict[str, str]:
        """Return the object that each branch and tag leads to, by the ref's full name."""
        listing = self.git("for-each-ref", "--format=%(refname) %(objectname) %(*objectname)")
        refs = {}
        for row in filter(None, listing.split("\n")):
            name, target, behind_tag = row.split(" ")
            refs[name] = behind_tag or target
        return refs

    def branch_tip(self, name: str) -> str | None:
        """Return the branch's newest commit, which is its remote's if the local one is behind or absent."""
        tip = self.refs.get(f"refs/heads/{name}")
        for remote in ("origin/", "upstream/", ""):
            other = self.refs.get(f"refs/remotes/{remote}{name}")
            if not other or other == tip:
                continue
            if not tip or self.is_ancestor(tip, other):
                tip = other
        return tip

    @functools.cached_property
    def default_tip(self) -> str:
        """Return the commit in whose history dates, pull requests and build numbers are looked for."""
        if self.default_branch:
            tip = self.branch_tip(self.default_branch)
            if tip:
                return tip
        if self.clone.head:
            return self.clone.head
        return next(iter(self.refs.values()))

    def find_commit(self, name: str) -> str | None:
        """Return the SHA of the commit that git knows by this name, or None."""
        found = self._find_object(f"{name}^{{commit}}")
        return found.sha if found else None

    def fetch_commit(self, sha: str) -> str | None:
        """Find a commit by its full SHA. If this is a clone of a URL and lacks it, ask the server."""
        if self.clone.url and not self.find_commit(sha):
            with suppress(GitFailed):
                fetch_commit(self.git_dir, self.clone.url, sha)
        return self.find_commit(sha)

    def time(self, commit: str) -> datetime:
        """Return when the commit was committed."""
        seconds = self.git("log", "-1", "--format=%ct", commit, "--")
        return datetime.fromtimestamp(int(seconds or 0), UTC)

    def parents(self, commit: str) -> list[str]:
        """Return the commit's parents, or none where a shallow clone's history ends."""
        found = self._require_object(f"{commit}^{{commit}}")
        return [] if self.is_cut_off(found.sha) else parents_named(found.content)

    def all_parents(self, sha: str) -> list[str]:
        """Return the parents that the commit names, even if a shallow clone lacks them."""
        return parents_named(self._require_object(sha).content)

    def is_cut_off(self, sha: str) -> bool:
        """Return whether a shallow clone's history ends at this commit."""
        return sha in self._boundary

    def parents_beyond_boundary(self) -> set[str]:
        """Return the parents of the commits at which a shallow clone's history ends."""
        parents = set()
        for sha in self._boundary:
            if self.find_commit(sha):
                parents.update(self.all_parents(sha))
        return parents

    def graph(self, after: str, until: str) -> CommitGraph:
        """Return the commits that lead to the SHA `until` and not to the SHA `after`."""
        return self._graphs(after, until)

    def count(self, until: str, after: str | None = None) -> int:
        """Return how many commits lead to `until` and not to `after`."""
        commits = f"{after}..{until}" if after else until
        return int(self.git("rev-list", "--count", commits, "--"))

    def is_ancestor(self, a: str, b: str) -> bool:
        """Return whether `a` is `b` or one of its ancestors."""
        return self.runner.ask("merge-base", "--is-ancestor", a, b) is not None

    def merge_bases(self, a: str, *others: str) -> list[str]:
        """Return the best common ancestors of `a` and a merge of the others."""
        return (self.runner.ask("merge-base", "--all", a, *others) or "").split()

    def merge_base(self, a: str, b: str) -> str | None:
        bases = self.merge_bases(a, b)
        return bases[0] if bases else None

    def tree(self, commit: str) -> str:
        """Return the SHA of a commit's tree. Given a tree, return that tree."""
        return self._require_object(f"{commit}^{{tree}}").sha

    def entry(self, treeish: str, path: str) -> Entry | None:
        """Return what the commit or tree has at this path, or None."""
        entry = Entry(_FOLDER, self.tree(treeish))
        for name in filter(None, path.split("/")):
            if entry.mode != _FOLDER or name not in self._entries(entry.sha):
                return None
            entry = self._entries(entry.sha)[name]
        return entry

    def exists(self, treeish: str, path: str) -> bool:
        """Return whether the tree has this file or folder, even if the clone lacks its content."""
        return self.entry(treeish, path) is not None

    def blob(self, sha: str) -> bytes | None:
        """Return an object's content, or None if the clone lacks it."""
        found = self._find_object(sha)
        return found.content if found else None

    def read(self, treeish: str, path: str) -> str | None:
        """Return a file's text, or None if it is no file of that tree or the clone lacks its content."""
        entry = self.entry(treeish, path)
        if not entry or entry.mode in (_FOLDER, SUBMODULE):
            return None
        content = self.blob(entry.sha)
        return None if content is None else as_text(content)

    def read_many(self, files: Sequence[tuple[str, str]]) -> Generator[str | None, None, None]:
        """Yield what `read` returns for each commit and path, but without waiting for git each time."""
        # A line of git's input cannot hold every path. An empty line asks for nothing, and gets an answer.
        names = [f"{commit}:{path}\n" if path.isprintable() else "\n" for commit, path in files]
        with self.runner.stream("cat-file", "--batch", "--buffer", stdin="".join(names).encode()) as answers:
            for commit, path in files:
                content = _next_blob(answers)
                yield self.read(commit, path) if content is None else as_text(content)

    def files(self, treeish: str) -> dict[str, str]:
        """Return the blob of each file and the commit of each submodule, by path."""
        files = {}
        folders = [("", self.tree(treeish))]
        while folders:
            prefix, tree = folders.pop(0)
            for name, entry in self._entries(tree).items():
                if entry.mode == _FOLDER:
                    folders.append((f"{prefix}{name}/", entry.sha))
                else:
                    files[prefix + name] = entry.sha
        return files

    def changed(self, a: str, b: str) -> dict[str, str]:
        """Return git's status letter (A, D, M or T) for each path that differs. A rename is D and A."""
        fields = self.git("diff-tree", "-r", "-z", "--name-status", a, b, "--").split("\0")
        return dict(zip(fields[1::2], fields[::2], strict=False))

    def _read_graph(self, after: str, until: str) -> CommitGraph:
        rows = self.git("rev-list", "--parents", "--topo-order", until, f"^{after}", "--").splitlines()
        return {commit: parents for commit, *parents in map(str.split, rows)}

    def _read_entries(self, tree: str) -> dict[str, Entry]:
        rows = _TREE_ENTRY.findall(self._require_object(tree).content)
        return {as_text(name): Entry(mode.decode(), sha.hex()) for mode, name, sha in rows}

    def _require_object(self, name: str) -> _Object:
        if found := self._find_object(name):
            return found
        raise BadInput(f"{self.name} lacks the object {name.partition('^')[0]}. Run `git fetch` in it.")

    def _find_object(self, name: str) -> _Object | None:
        with self._reading:
            try:
                sha, _, _, content = self.runner.get_object_data(name)
            except BaseException as error:
                self.runner.clear_cache()  # The reader may have died, or be half way through an answer.
                if isinstance(error, ValueError):
                    return None
                raise
        return _Object(os.fsdecode(sha), content)


def _next_blob(answers: IO[bytes]) -> bytes | None:
    """Read one answer of `git cat-file --batch`. Return None unless it is a whole blob."""
    header = _BATCH_HEADER.fullmatch(answers.readline())
    if not header:
        return None
    size = int(header["size"])
    content = answers.read(size)
    is_whole = answers.read(1) == b"\n"
    return content if is_whole and header["type"] == b"blob" else None


def open_repository(source: str, home: Path) -> Repository:
    """Open our clone of `source`, which is a URL or any folder of the user's clone."""
    source = source.strip()
    if source.lower().startswith("github.com/") and not Path(source).exists():
        source = f"https://{source}"
    if is_url(source):
        return Repository(clone_url(source, home / "clones"), home)
    if "://" in source:
        raise BadInput(
            "--repo takes a folder, or a URL that starts with https://, ssh://, git:// or file://."
        )
    return Repository(borrow_clone(Path(source).expanduser().resolve(), home / "clones"), home)


@dataclass(frozen=True)
class ChangedFile:
    """One file of a change, with the number of lines that were added to it and removed from it."""

    paths: frozenset[str]  # A rename has two.
    added: int = 0
    removed: int = 0


def changed_files(repository: Repository, before: str | None, after: str) -> list[ChangedFile]:
    """Return a change's files as GitHub counts them, where a rename is one.

    `before` is None for a first commit.
    """
    commits = [before, after] if before else [after]
    diff = ["diff-tree", "-r", "-z", "--root", "--no-commit-id", *commits]
    try:
        fields = iter(repository.git(*diff, "-M", "--numstat", "--").split("\0"))
    except GitFailed:  # A partial clone may lack the contents, but it has the names.
        names = repository.git(*diff, "--name-only", "--").split("\0")
        return [ChangedFile(frozenset([name])) for name in names if name]
    files = []
    for row in filter(None, fields):
        added, removed, path = row.split("\t", 2)
        # A rename has no path in its row. Its two paths are the next fields.
        paths = frozenset([path] if path else [next(fields), next(fields)])
        if added == "-":  # A binary file has no lines.
            files.append(ChangedFile(paths))
        else:
            files.append(ChangedFile(paths, int(added), int(removed)))
    return files
