"""Questions about commits and trees, answered from perfbisect's own clone."""

import functools
import os
import re
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from perfbisect.errors import BadInput
from perfbisect.git.clones import Clone, borrow, clone_url, fetch_commit, is_url, parents_named
from perfbisect.git.process import Git, GitFailed, as_text

SUBMODULE = "160000"
_FOLDER = "40000"
_TREE_ENTRY = re.compile(rb"0*(\d+) ([^\0]+)\0(.{20})", re.DOTALL)


class Entry(NamedTuple):
    mode: str
    sha: str


def open_repository(source: str, home: Path) -> "Repository":
    """`source` is a URL, or any folder of a clone."""
    source = source.strip()
    if source.lower().startswith("github.com/") and not Path(source).exists():
        source = f"https://{source}"
    if is_url(source):
        return Repository(clone_url(source, home / "clones"), home)
    if "://" in source:
        raise BadInput(
            "--repo takes a folder, or a URL that starts with https://, ssh://, git:// or file://."
        )
    return Repository(borrow(Path(source).expanduser().resolve(), home / "clones"), home)


class Repository:
    """Safe to share between threads."""

    def __init__(self, clone: Clone, home: Path) -> None:
        self.clone = clone
        self.home = home
        self.name = clone.name
        self.key = clone.git_dir.name
        self.web_url = clone.web_url
        self.git_dir = clone.git_dir
        self.default_branch = clone.default_branch
        self.notices = list(clone.notices)
        self.asked_tags: dict[str, str] = {}  # by commit: of its several tags, the one that the user named
        self.runner = Git(clone.git_dir, settings=clone.settings)
        self.submodules: dict[str, Repository] = {}  # opened so far, by source
        boundary = clone.git_dir / "shallow"
        self._cut_off = frozenset(boundary.read_text().split() if boundary.exists() else ())
        self.shallow = bool(self._cut_off)
        self._reading = threading.Lock()
        self._entries = functools.lru_cache(maxsize=1024)(self._read_entries)

    def git(self, *args: str, stdin: bytes | None = None) -> str:
        """Git's output without its last newline. Raises `GitFailed`, a `PerfbisectError`."""
        return self.runner.text(*args, stdin=stdin)

    @functools.cached_property
    def refs(self) -> dict[str, str]:
        """Each branch and tag by its full name, with what it leads to."""
        listing = self.git("for-each-ref", "--format=%(refname) %(objectname) %(*objectname)")
        return {
            fields[0]: fields[-1] for fields in (row.strip().split(" ") for row in listing.split("\n") if row)
        }

    def find_commit(self, name: str) -> str | None:
        found = self._object(f"{name}^{{commit}}")
        return found[0] if found else None

    def fetch_commit(self, sha: str) -> str | None:
        """Like `find_commit` for a full SHA, but also asks the server, if this is a clone of a URL."""
        if self.clone.url and not self.find_commit(sha):
            with suppress(GitFailed):
                fetch_commit(self.git_dir, self.clone.url, sha)
        return self.find_commit(sha)

    def tree(self, commit: str) -> str:
        return self._needed(f"{commit}^{{tree}}")[0]

    def parents(self, commit: str) -> list[str]:
        sha = self._needed(f"{commit}^{{commit}}")[0]
        return [] if self.is_cut_off(sha) else self.all_parents(sha)

    def all_parents(self, sha: str) -> list[str]:
        """Return those that the commit names, even if a shallow clone lacks them."""
        return parents_named(self._needed(sha)[1])

    def is_cut_off(self, sha: str) -> bool:
        """Whether a shallow clone's history ends at this commit."""
        return sha in self._cut_off

    def beyond_cut(self) -> set[str]:
        """Return the parents of the commits at which a shallow clone's history ends."""
        return {parent for sha in self._cut_off if self.find_commit(sha) for parent in self.all_parents(sha)}

    def time(self, commit: str) -> datetime:
        """When it was committed."""
        return datetime.fromtimestamp(int(self.git("log", "-1", "--format=%ct", commit, "--") or 0), UTC)

    def entry(self, treeish: str, path: str) -> Entry | None:
        found: Entry | None = Entry(_FOLDER, self.tree(treeish))
        for name in filter(None, path.split("/")):
            found = self._entries(found.sha).get(name) if found and found.mode == _FOLDER else None
        return found

    def exists(self, treeish: str, path: str) -> bool:
        """Whether the tree has this file or folder, even if the clone lacks its content."""
        return self.entry(treeish, path) is not None

    def blob(self, sha: str) -> bytes | None:
        found = self._object(sha)
        return found[1] if found else None

    def read(self, treeish: str, path: str) -> str | None:
        found = self.entry(treeish, path)
        content = self.blob(found.sha) if found and found.mode not in (_FOLDER, SUBMODULE) else None
        return None if content is None else as_text(content)

    def files(self, treeish: str) -> dict[str, str]:
        """Each file's blob, and each submodule's commit."""
        files, folders = {}, [("", self.tree(treeish))]
        for prefix, tree in folders:
            for name, entry in self._entries(tree).items():
                if entry.mode == _FOLDER:
                    folders.append((f"{prefix}{name}/", entry.sha))
                else:
                    files[prefix + name] = entry.sha
        return files

    def changed(self, a: str, b: str) -> dict[str, str]:
        """A, D, M or T for each path that differs. A rename is a D and an A."""
        fields = self.git("diff-tree", "-r", "-z", "--name-status", a, b, "--").split("\0")
        return dict(zip(fields[1::2], fields[::2], strict=False))

    def is_ancestor(self, a: str, b: str) -> bool:
        return self.runner.ask("merge-base", "--is-ancestor", a, b) is not None

    def count(self, until: str, after: str | None = None) -> int:
        """Of the commits that lead to `until`, and not to `after`."""
        return int(self.git("rev-list", "--count", until, *([f"^{after}"] if after else []), "--"))

    def merge_bases(self, a: str, b: str) -> list[str]:
        return (self.runner.ask("merge-base", "--all", a, b) or "").split()

    def merge_base(self, a: str, b: str) -> str | None:
        return next(iter(self.merge_bases(a, b)), None)

    def branch_tip(self, name: str) -> str | None:
        """The branch's newest commit: its remote's, when the local branch is behind or absent."""
        tip = self.refs.get(f"refs/heads/{name}")
        for remote in ("origin/", "upstream/", ""):
            other = self.refs.get(f"refs/remotes/{remote}{name}")
            if other and other != tip and (not tip or self.is_ancestor(tip, other)):
                tip = other
        return tip

    @functools.cached_property
    def default_tip(self) -> str:
        """Where dates, pull requests and build numbers are looked for."""
        tip = self.branch_tip(self.default_branch) if self.default_branch else None
        return tip or self.clone.head or next(iter(self.refs.values()))

    def close(self) -> None:
        for submodule in self.submodules.values():
            submodule.close()
        with self._reading:
            self.runner.clear_cache()

    def _read_entries(self, tree: str) -> dict[str, Entry]:
        rows = _TREE_ENTRY.findall(self._needed(tree)[1])
        return {as_text(name): Entry(mode.decode(), sha.hex()) for mode, name, sha in rows}

    def _needed(self, name: str) -> tuple[str, bytes]:
        if found := self._object(name):
            return found
        raise BadInput(f"{self.name} lacks the object {name.partition('^')[0]}. Run `git fetch` in it.")

    def _object(self, name: str) -> tuple[str, bytes] | None:
        with self._reading:
            try:
                sha, _, _, content = self.runner.get_object_data(name)
            except BaseException as error:
                self.runner.clear_cache()  # the reader may have died, or be half way through an answer
                if isinstance(error, ValueError):
                    return None
                raise
        return os.fsdecode(sha), content
