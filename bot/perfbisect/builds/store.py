"""Finished builds on disk. One appears whole or not at all, and the least recently used go first."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from perfbisect.builds.copies import WorkingCopies
from perfbisect.builds.source import Build
from perfbisect.models.stored import evictable, written
from perfbisect.system.files import leaves, remove_abandoned_drafts, write_whole
from perfbisect.system.home import downloads, home
from perfbisect.system.ledger import delete, is_ours, make_folder, owned, record
from perfbisect.system.locks import try_lock
from perfbisect.system.native import native
from perfbisect.system.receipts import folder_receipt, literally

SHARED = "shared"  # in place of a build key, for libraries that several builds load
_STAMP = "stamp.json"
_SHARE_OF_BUILDS = 0.1  # of the cap, that no model pushes out: for their size, builds cost far more


class Stamp(BaseModel):
    tree: str
    commit: str
    identity: str
    inputs: list[str] = []
    sizes: dict[str, int] = {}
    slot: str | None = None  # where it was built; the first release did not say
    outside: dict[str, str] = {}  # the hash of each file that it wrote elsewhere and needs
    libraries: str | None = None  # an entry under `SHARED`
    asset: str = ""
    origin: str = ""


class _Item(NamedTuple):
    can_stay: bool
    last_used: float
    size: int
    is_build: bool
    remove: Callable[[], bool]


class Store:
    """An entry is `builds/<build_key>/<tree>` in the home, with a number added if that name is taken.

    One without a stamp is retired: no run takes it, and it goes when the last run that has it ends.
    """

    def __init__(self, max_bytes: int) -> None:
        self._root, self._max_bytes = home() / "builds", max_bytes
        self._pins: dict[Path, contextlib.ExitStack] = {}
        self._found: dict[Path, set[Path]] = {}  # what each pinned build held before any launch
        self.copies = WorkingCopies()

    def has(self, build_key: str, tree: str) -> bool:
        return any(self._entries(build_key, tree))

    def stamps(self, build_key: str) -> Iterator[Stamp]:
        return (stamp for _, stamp in self._entries(build_key))

    def take(self, build_key: str, tree: str) -> Build | None:
        """A whole build, which stays as it is until `close`."""
        for entry, stamp in self._entries(build_key, tree):
            files = entry / "files"
            with contextlib.suppress(FileNotFoundError):
                if entry not in self._pins:
                    if (pin := try_lock(entry, shared=True)) is None:
                        continue
                    self._pins[entry] = pin
                    self._found[entry] = set(files.glob("*"))
                shared = self.take(SHARED, stamp.libraries) if stamp.libraries else None
                is_whole = all((files / name).lstat().st_size == size for name, size in stamp.sizes.items())
                if is_whole and (shared or not stamp.libraries):
                    os.utime(entry)
                    libraries = shared.folder if shared else None
                    return Build(
                        files,
                        tree,
                        stamp.commit,
                        stamp.identity,
                        stamp.inputs,
                        libraries,
                        stamp.asset,
                        stamp.origin,
                    )
            self.retire(files)
        return None

    def put(self, build_key: str, staging: Path, stamp: Stamp) -> None:
        """Move in `staging`, whose `files` folder holds the build."""
        files = staging / "files"
        paths = [path for path in files.rglob("*") if path.is_symlink() or path.is_file()]
        stamp.sizes = {str(path.relative_to(files)): path.lstat().st_size for path in paths}
        write_stamp(files, stamp)
        for number in count():
            entry = self._root / build_key / (f"{stamp.tree}-{number}" if number else stamp.tree)
            if _move_in(staging, list(leaves(staging)), entry):
                return
            if is_ours(entry) and read_stamp(entry / "files"):  # another run finished the same build first
                return

    def rename_key(self, old: str, new: str) -> None:
        for entry, _ in self._entries(old):
            with contextlib.suppress(OSError):  # another run has moved it
                _move_in(entry, owned(entry), self._root / new / entry.name)

    def retire(self, files: Path) -> None:
        (files.parent / _STAMP).unlink(missing_ok=True)

    def close(self) -> None:
        self.copies.close()
        while self._pins:
            entry, pin = self._pins.popitem()
            if left_by_launches := set(entry.glob("files/*")) - self._found.pop(entry):
                _own(entry, (path.relative_to(entry) for path in left_by_launches))
            pin.close()
        self.trim()

    def trim(self) -> None:
        """Evict builds, models and half downloads down to the cap, sparing what a live run uses."""
        for folder in (written(), written().parent):
            remove_abandoned_drafts(folder)
        cap, (models, spared) = self._max_bytes, evictable()
        items = [_Item(each.size <= cap, each.last_used, each.size, False, each.remove) for each in models]
        for entry in filter(is_ours, self._root.glob("*/*")):
            with contextlib.suppress(FileNotFoundError):
                stamp = read_stamp(entry / "files")
                size = sum(stamp.sizes.values()) if stamp else 0
                items.append(_Item(bool(stamp), entry.stat().st_mtime, size, True, partial(_evict, entry)))
        for folder in filter(is_ours, downloads().glob("*")):
            with contextlib.suppress(FileNotFoundError):
                size = sum(part.stat().st_size for part in folder.iterdir())
                items.append(_Item(True, folder.stat().st_mtime, size, False, partial(_evict, folder)))
        total = spared + sum(each.size for each in items)
        builds = sum(each.size for each in items if each.is_build)
        for item in sorted(items, key=lambda each: (each.can_stay, each.last_used)):
            is_spared = total <= cap or (item.is_build and builds <= cap * _SHARE_OF_BUILDS)
            if not (item.can_stay and is_spared) and item.remove():
                total, builds = total - item.size, builds - item.size * item.is_build

    def _entries(self, build_key: str, tree: str = "[!.]") -> Iterator[tuple[Path, Stamp]]:
        for entry in sorted((self._root / build_key).glob(f"{tree}*")):
            if is_ours(entry) and (stamp := read_stamp(entry / "files")):
                yield entry, stamp


def read_stamp(files: Path) -> Stamp | None:
    try:
        # Through `json`, which unlike pydantic's carries file names that are not UTF-8.
        return Stamp.model_validate(json.loads((files.parent / _STAMP).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def write_stamp(files: Path, stamp: Stamp) -> None:
    write_whole(files.parent / _STAMP, json.dumps(vars(stamp)).encode())


def _move_in(folder: Path, ours: Iterable[Path], entry: Path) -> bool:
    """Make the folder that entry, unless the name is taken. `ours` are the paths that we put in it."""
    if os.path.lexists(entry):
        return False
    make_folder(entry.parent)
    _own(entry, (path.relative_to(folder) for path in ours))
    try:
        native.rename(folder, entry)
    except OSError:
        if not entry.exists():
            raise
        return False
    return True


def _own(entry: Path, names: Iterable[Path]) -> None:
    record(folder_receipt(entry, literally(name.as_posix() for name in names)))


def _evict(entry: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if (pin := try_lock(entry)) is None:
            return False
        with pin, contextlib.suppress(OSError):
            (entry / _STAMP).unlink(missing_ok=True)  # first, so that a half-deleted build is never taken
            delete(entry)
    return True
