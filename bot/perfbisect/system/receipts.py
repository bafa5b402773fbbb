"""What the ledger knows of one path: which contents of it perfbisect wrote."""

import glob
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from perfbisect.system import native
from perfbisect.system.files import head_of

# These glob patterns say what is ours in a folder that another program fills for us.
EVERYTHING = ("*",)
GIT_FILES = (
    *("HEAD", "FETCH_HEAD", "config", "description", "packed-refs", "packed-refs.new", "shallow", "*.lock"),
    *("objects", "refs", "branches", "hooks", "info", "logs"),
)
CCACHE_FILES = ("[0-9a-f]", "tmp", "lock", "CACHEDIR.TAG", "stats")
DOWNLOAD_FILES = ("file", "revision")

ANY_CONTENT = "any"  # This is the mark of a file that is changed in place.
_HASHED_BYTES = 1024 * 1024


@dataclass
class Receipt:
    """The record that perfbisect wrote a file, or made a folder and a part of what is in it."""

    path: Path
    is_folder: bool
    patterns: set[str] = field(default_factory=set)  # In a folder, what matches these is ours.
    marks: set[str] = field(default_factory=set)  # A file has marks for each version that we wrote.

    def holds(self) -> bool:
        """Tell whether what is at the path now is what we put there."""
        if self.is_folder:
            return self.path.is_dir() and not native.is_link(self.path)
        try:
            if ANY_CONTENT in self.marks:
                return self.path.is_file() and not self.path.is_symlink()
            # Reading a model would count as a use of it, so its time is tried first.
            return _time_mark(self.path) in self.marks or _content_mark(self.path) in self.marks
        except OSError:
            return False

    def contents(self) -> list[Path]:
        """Return the paths that are ours with all that they hold."""
        if not self.holds():
            return []
        if not self.is_folder:
            return [self.path]
        paths = set[Path]()
        for pattern in self.patterns:
            # Path.glob passes over a link that leads nowhere.
            names = glob.glob(pattern, root_dir=self.path, include_hidden=True)  # noqa: PTH207
            paths.update(self.path / name for name in names)
        return sorted(path for path in paths if not self._is_behind_a_link(path))

    def _is_behind_a_link(self, path: Path) -> bool:
        between = path.relative_to(self.path).parents
        return any(native.is_link(self.path / folder) for folder in between)


def file_receipt(path: Path, written: Path | None = None) -> Receipt:
    """Describe the file at `path`, or the one at `written` that is about to take its place."""
    file = written or path
    return Receipt(path, is_folder=False, marks={_time_mark(file), _content_mark(file)})


def changing_file_receipt(path: Path) -> Receipt:
    """Describe a file that is ours whatever it holds, since it is changed in place."""
    return Receipt(path, is_folder=False, marks={ANY_CONTENT})


def folder_receipt(path: Path, patterns: Iterable[str] = ()) -> Receipt:
    """Describe a folder in which all that matches the patterns is ours."""
    return Receipt(path, is_folder=True, patterns=set(patterns))


def literally(names: Iterable[str]) -> list[str]:
    """Return patterns that match just these paths."""
    return [glob.escape(name) for name in names]


def _time_mark(path: Path) -> str:
    status = path.lstat()
    return f"{status.st_size} bytes, file {status.st_ino} at {status.st_mtime_ns}"


def _content_mark(path: Path) -> str:
    """Return a mark that, unlike the time's, still holds when the home has been copied."""
    start = os.fsencode(path.readlink()) if path.is_symlink() else head_of(path, _HASHED_BYTES)
    return f"{path.lstat().st_size} bytes of {hashlib.sha256(start).hexdigest()[:20]}"
