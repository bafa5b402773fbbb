"""Files that a launch takes from elsewhere, in place of those in which two builds differ."""

import filecmp
import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from perfbisect.builds.kept import is_code
from perfbisect.builds.source import Build
from perfbisect.builds.store import read_stamp
from perfbisect.git.process import Git
from perfbisect.git.repository import Repository
from perfbisect.journal.journal import Journal

_CLOCK_TICK = 0.01  # seconds; the times of files are no finer


def written_since(files: Collection[Path], builds: Collection[Build], journal: Journal) -> dict[Path, str]:
    """Return the files that changed while the last of `builds` or a later one was made, with its tree."""
    # A build's files are kept as soon as its command has ended.
    last = max((build.folder for build in builds), key=lambda folder: folder.stat().st_mtime)
    of_the_key = last.parent.parent
    seconds = journal.build_seconds(of_the_key.name)
    ends = {}
    for folder in of_the_key.glob(f"*/{last.name}"):
        if (stamp := read_stamp(folder)) and folder.stat().st_mtime >= last.stat().st_mtime:
            ends[stamp.tree] = folder.stat().st_mtime
    changed_at = {file: file.stat().st_ctime for file in files}
    written: dict[Path, str] = {}
    for tree, end in sorted(ends.items(), key=lambda item: item[1], reverse=True):
        start = end - seconds.get(tree, 0) - _CLOCK_TICK
        written |= {file: tree for file, time in changed_at.items() if start <= time <= end}
    return written


class Differences:
    """Between two builds, in their trees or in their kept files. Paths are relative to the checkout.

    A file that the first lacks does not count: only a file that differs can lead to it.
    """

    def __init__(self, repository: Repository, first: Build, second: Build) -> None:
        self._repository = repository
        self._builds = first, second
        changes = repository.changed(first.tree, second.tree)
        self._changed = {Path(path) for path, status in changes.items() if status != "A"}
        self._by_name: dict[str, set[Path]] = defaultdict(set)
        for path in (*self._changed, *(file.relative_to(first.folder) for file in first.folder.rglob("*"))):
            self._by_name[path.name].add(path)
        self._is_checkout = cache(self._holds_the_project)
        self._earlier_blobs = cache(self._list_earlier_blobs)

    def has(self, path: Path) -> bool:
        if not self._changed.isdisjoint((path, *path.parents)):  # a submodule changes as a whole
            return True
        first, second = (build.folder / path for build in self._builds)
        return first.is_file() and not (second.is_file() and filecmp.cmp(first, second, shallow=False))

    def paths(self) -> set[Path]:
        return {path for paths in self._by_name.values() for path in paths if self.has(path)}

    def exists(self, path: Path) -> bool:
        first = self._builds[0]
        return (first.folder / path).exists() or self._repository.exists(first.tree, path.as_posix())

    def in_a_checkout(self, file: Path) -> Path | None:
        """Return the file that differs, if `file` is that one in a working copy of the project."""
        return next(filter(self.has, self._places_in_checkouts(file)), None)

    def is_within(self, place: Path) -> bool:
        """Whether `place` is a file or folder of a working copy, and holds a file that differs."""
        places = self._places_in_checkouts(place)
        return any(self.has(it) or any(it in path.parents for path in self._changed) for it in places)

    def copied_to(self, file: Path) -> Path | None:
        """Return the file that differs, if `file` has its name and one of its two contents."""
        for path in self._namesakes(file):
            if file.stat().st_size and self._is_a_version(file, path):
                return path
        return None

    def released_as(self, file: Path) -> Path | None:
        """Return the file that differs, if `file` has its name and a content that it had earlier."""
        for path in self._changed.intersection(self._by_name.get(file.name, ())):
            if file.stat().st_size and self._blob_of(file) in self._earlier_blobs(path):
                return path
        return None

    def replaced_by(self, file: Path) -> Path | None:
        """Return the kept program or library that differs, if `file` is another of that name."""
        if not is_code(file):
            return None
        return next((path for path in self._namesakes(file) if is_code(self._builds[0].folder / path)), None)

    def _blob_of(self, file: Path) -> str:
        with file.open("rb") as content:
            header = f"blob {file.stat().st_size}\0".encode()
            return hashlib.file_digest(
                content, lambda: hashlib.sha1(header, usedforsecurity=False)
            ).hexdigest()

    def _list_earlier_blobs(self, path: Path) -> set[str]:
        options = "--format=", "--raw", "--no-abbrev", "--no-renames", "--root"
        rows = self._repository.git(
            "log", *options, self._builds[0].commit, "--", f":(literal){path.as_posix()}"
        )
        return {row.split()[3] for row in rows.splitlines() if row.startswith(":")}

    def _namesakes(self, file: Path) -> Collection[Path]:
        return sorted(filter(self.has, self._by_name.get(file.name, ())))

    def _is_a_version(self, file: Path, path: Path) -> bool:
        for build in self._builds:
            kept = build.folder / path
            if kept.is_file() and filecmp.cmp(file, kept, shallow=False):
                return True
            entry = self._repository.entry(build.tree, path.as_posix())
            blob = self._repository.blob(entry.sha) if entry else None
            if blob and len(blob) == file.stat().st_size and blob == file.read_bytes():
                return True
        return False

    def _places_in_checkouts(self, path: Path) -> Iterator[Path]:
        return (path.relative_to(top) for top in (path, *path.parents) if self._is_checkout(top))

    def _holds_the_project(self, folder: Path) -> bool:
        if not os.path.exists(folder / ".git"):  # noqa: PTH110 - pathlib raises where it may not look
            return False
        head = Git(folder, bare=False, as_user=True).ask("rev-parse", "--verify", "--quiet", "HEAD")
        return bool(head and self._repository.find_commit(head))
