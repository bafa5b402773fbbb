"""Keeps builds apart, so that a launch reaches its own build, as it was built, and nothing of another.

Builds are made in slots, which are numbered folders. Each build of a slot sees the same paths, which keeps
ccache useful and equal builds equal. A build may bake those paths in: as an rpath, in a script or as a data
folder. So they exist only while a build is made there, or as a link to the build that is being launched.

The files that are kept of a build are copies that lead nowhere else. A workload that may write where it
runs gets a working copy of them.
"""

import mmap
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from perfbisect.digest import digest, file_hash
from perfbisect.system import native
from perfbisect.system.files import remove
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder
from perfbisect.system.locks import Waiting, free_slot, locked, try_lock
from perfbisect.system.receipts import EVERYTHING

CHECKOUT_FOLDER = "source"
SCRATCH_FOLDER = "build"
_IDLE_NAMES = {name: f"idle-{name}" for name in (CHECKOUT_FOLDER, SCRATCH_FOLDER)}

_LIBRARY_SUFFIX = re.compile(r"\.(so(\.\d+)*|dylib|dll)$")
# These find the names of libraries and the absolute paths within a file's bytes.
_LIBRARY_NAME = re.compile(rb"lib[\w.+-]{1,100}")
_ABSOLUTE_PATH = re.compile(rb"/[\w.+-]+(?:/[\w.+-]+)+")


@contextmanager
def building_in(parent: Path, mark: str) -> Iterator[Path]:
    """Yield a free slot within `parent`, with the checkout and scratch folder that its last build left.

    One whose scratch folder holds the file `mark` is preferred.
    """
    with _marked_or_free_slot(parent, mark) as slot:
        _put_away(slot)  # A killed run may have left it in use.
        for name, idle_name in _IDLE_NAMES.items():
            if (slot / idle_name).exists():
                native.rename(slot / idle_name, slot / name)
        try:
            yield slot
        finally:
            _put_away(slot)


@contextmanager
def _marked_or_free_slot(parent: Path, mark: str) -> Iterator[Path]:
    for found in parent.glob(f"*/{_IDLE_NAMES[SCRATCH_FOLDER]}/{mark}"):
        slot = found.parent.parent
        if own_folder(slot, EVERYTHING) and (lock := try_lock(slot)):
            with lock:
                yield slot
            return
    with free_slot(parent) as slot:
        yield slot


@contextmanager
def standing_in(files: Path, slot: Path, waiting: Waiting) -> Iterator[None]:
    """Let the paths of the slot's checkout lead to `files`, within the block."""
    own_folder(slot, EVERYTHING)  # `clean` may have removed it.
    with locked(slot, waiting):
        _put_away(slot)
        native.link_folder(slot / CHECKOUT_FOLDER, files)
        try:
            yield
        finally:
            remove(slot / CHECKOUT_FOLDER)


def _put_away(slot: Path) -> None:
    """Give the checkout and the scratch folder their idle names, and remove all else."""
    for path in list(slot.iterdir()):
        if path.name in _IDLE_NAMES and not native.is_link(path):
            idle = slot / _IDLE_NAMES[path.name]
            remove(idle)
            native.rename(path, idle)
        elif path.name not in _IDLE_NAMES.values():
            remove(path)


def keep_path(source: Path, kept: Path, above: tuple[Path, ...] = ()) -> None:
    """Copy a file or folder to `kept`. `above` holds the folders that are being copied already.

    Links become copies, since what they lead to may change. One that leads nowhere or in a circle is dropped.
    """
    if source.is_file():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.unlink(missing_ok=True)
        shutil.copy2(source, kept)
    elif source.is_dir() and source.resolve() not in above:
        kept.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            if child.name != ".git":
                keep_path(child, kept / child.name, (*above, source.resolve()))


def keep_libraries(checkout: Path, keep: Path) -> None:
    """Keep the checkout's libraries that kept files name, or an installed namesake might be loaded."""
    libraries = [path.relative_to(checkout) for path in checkout.rglob("lib*") if _is_library(path.name)]
    unread = _files_in(keep)
    while unread:
        not_kept = [path for path in libraries if not (keep / path).exists()]
        if not not_kept:
            return
        names = _search(_LIBRARY_NAME, unread)
        unread = []
        for path in not_kept:
            if path.name in names and (checkout / path).is_file():
                keep_path(checkout / path, keep / path)
                unread.append(keep / path)  # It may name further libraries.


def copy_outward_links(keep: Path) -> None:
    """Replace each link that is absolute, or that leads out of the folder, by a copy."""
    links = [path for path in keep.rglob("*") if path.is_symlink()]
    for link in links:
        target = Path(os.path.realpath(link))
        if link.readlink().is_absolute() or not target.is_relative_to(keep.resolve()):
            link.unlink()
            keep_path(target, link)


def shadowed_folders(keep: Path, search_path: str) -> set[Path]:
    """Return the build's folders that hold a library with a namesake in a folder of `search_path`."""
    installed: set[str] = set()
    for folder in filter(None, search_path.split(os.pathsep)):
        installed.update(path.name for path in Path(folder).glob("lib*") if _is_library(path.name))
    if not installed:
        return set()
    return {path.parent for path in keep.rglob("lib*") if path.name in installed}


def written_outside(keep: Path, command: str, slot: Path, since_ns: int) -> list[Path]:
    """Return the programs and libraries that a build wrote outside its slot, and that it needs.

    It needs those that its kept files or the workload's `command` name.
    """
    files = _files_in(keep)
    named = _search(_ABSOLUTE_PATH, files)
    named.update(map(os.fsdecode, _ABSOLUTE_PATH.findall(os.fsencode(command))))
    libraries = [name for name in _search(_LIBRARY_NAME, files) if _is_library(name)]
    candidates = []
    for path in map(Path, named):
        if not os.access(path, os.R_OK):
            continue
        if path.is_dir():  # It may be an rpath.
            candidates += [path / name for name in libraries]
        else:
            candidates.append(path)
    return sorted(
        file
        for file in candidates
        if is_code(file) and file.stat().st_ctime_ns >= since_ns and not file.is_relative_to(slot)
    )


def is_code(file: Path) -> bool:
    """Return whether the file is a program or a library."""
    needed_access = os.R_OK if _is_library(file.name) else os.X_OK
    return os.access(file, needed_access) and file.is_file()


def content_hash(folder: Path) -> str:
    """Return a digest of the names and contents of a folder's files, and of which are executable."""
    files = _files_in(folder)
    return digest([(file.relative_to(folder), file_hash(file), os.access(file, os.X_OK)) for file in files])


def _is_library(name: str) -> bool:
    return bool(_LIBRARY_SUFFIX.search(name))


def _files_in(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _search(pattern: re.Pattern[bytes], files: Iterable[Path]) -> set[str]:
    """Return every match of the pattern in the files."""
    found: set[bytes] = set()
    for path in files:
        if path.stat().st_size == 0:  # An empty file cannot be mapped.
            continue
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            found.update(pattern.findall(content))
    return set(map(os.fsdecode, found))


class WorkingCopies:
    """Copies of builds, for workloads that may write where they run. `close` removes them."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self._copies: dict[Path, Path] = {}

    def of(self, files: Path) -> Path:
        """Return a copy of a build's files, from which all that an earlier launch changed is gone."""
        if files not in self._copies:
            # All paths have one length, since the size of the environment can shift a program's speed.
            self._copies[files] = self._folder / f"{len(self._copies):05}"
        _mirror(files, self._copies[files])
        return self._copies[files]

    def close(self) -> None:
        self._held.close()

    @cached_property
    def _folder(self) -> Path:
        slot = self._held.enter_context(free_slot(home() / "work" / "copies", ["files"]))
        folder = slot / "files"
        remove(folder)
        folder.mkdir()
        self._held.callback(remove, folder)
        return folder


def _mirror(original: Path, copy: Path) -> None:
    """Make the copy the same as the original, touching only what differs."""
    if original.is_symlink() or not original.is_dir():
        if _mode_size_and_time(original) != _mode_size_and_time(copy):
            remove(copy)
            shutil.copy2(original, copy, follow_symlinks=False)
        return
    if copy.is_symlink() or not copy.is_dir():
        remove(copy)
        copy.mkdir()
    copy.chmod(0o755)
    names = {path.name for path in original.iterdir()}
    for path in list(copy.iterdir()):
        if path.name not in names:
            remove(path)
    for name in names:
        _mirror(original / name, copy / name)


def _mode_size_and_time(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_mode, status.st_size, status.st_mtime_ns
