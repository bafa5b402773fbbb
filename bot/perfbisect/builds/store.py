"""Keeps finished builds on disk. One appears whole or not at all, and the least recently used go first."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from perfbisect.builds.isolation import WorkingCopies
from perfbisect.builds.keys import KEY_VERSION
from perfbisect.builds.source import Build
from perfbisect.models.choice import random_models_folder
from perfbisect.models.storage import evictable_models
from perfbisect.system import native
from perfbisect.system.files import leaves, remove_abandoned_drafts, write_whole
from perfbisect.system.home import downloads, home
from perfbisect.system.ledger import delete, is_ours, make_folder, record
from perfbisect.system.locks import try_lock
from perfbisect.system.receipts import folder_receipt, literally

SHARED = "shared"  # It stands in place of a build key, for the libraries that several builds load.
FILES_FOLDER = "files"
_STAMP_FILE = "stamp.json"
# No model pushes builds out of this share of the cap, since for their size builds cost far more.
_SHARE_OF_BUILDS = 0.1


class Stamp(BaseModel):
    """The record beside a build's files. See `BuildInfo` for the fields that come from there."""

    tree: str
    commit: str
    identity: str
    inputs: list[str] = []
    libraries: str | None = None  # the name of an entry under `SHARED`
    asset: str = ""
    origin: str = ""
    slot: str = ""  # the folder that it was built in
    outside: dict[str, str] = {}  # the hash of each file that it wrote elsewhere and needs
    # The store fills in these two.
    sizes: dict[str, int] = {}
    key_version: int | None = None


@dataclass(frozen=True)
class _Pin:
    """A shared lock on an entry, which keeps other runs from evicting it."""

    lock: ExitStack
    files_before: set[Path]  # what the build held before any launch


@dataclass(frozen=True)
class _Cached:
    """A build, a model or a half download, as eviction sees it."""

    size: int
    last_used: float
    remove: Callable[[], bool]  # It returns False if a live run uses the thing.
    can_stay: bool = True
    is_build: bool = False


class Store:
    """The builds of one home, as one run sees them. It has to be closed.

    An entry is the folder `builds/<build_key>/<tree>`, with a number added if that name is taken. One
    without a valid stamp is retired: no run takes it, and it goes when the last run that has it ends.
    """

    def __init__(self, max_bytes: int) -> None:
        self._root = home() / "builds"
        self._max_bytes = max_bytes
        self._pins: dict[Path, _Pin] = {}
        self.copies = WorkingCopies()

    def has(self, build_key: str, tree: str) -> bool:
        return any(self._entries(build_key, tree))

    def stamps(self, build_key: str) -> list[Stamp]:
        return [stamp for _, stamp in self._entries(build_key)]

    def take(self, build_key: str, tree: str) -> Build | None:
        """Return a whole build of the tree, which stays as it is until `close`, or None."""
        for entry, stamp in self._entries(build_key, tree):
            with suppress(FileNotFoundError):
                if not self._pin(entry):
                    continue
                if build := self._build_if_whole(entry, stamp):
                    os.utime(entry)
                    return build
            self.retire(entry / FILES_FOLDER)
        return None

    def put(self, build_key: str, staging: Path, stamp: Stamp) -> None:
        """Move the folder `staging`, whose `FILES_FOLDER` holds a build, into the store."""
        files = staging / FILES_FOLDER
        paths = [path for path in files.rglob("*") if path.is_symlink() or path.is_file()]
        stamp.sizes = {str(path.relative_to(files)): path.lstat().st_size for path in paths}
        stamp.key_version = KEY_VERSION
        write_whole(staging / _STAMP_FILE, json.dumps(vars(stamp)).encode())
        for number in count():
            name = f"{stamp.tree}-{number}" if number else stamp.tree
            entry = self._root / build_key / name
            if _move_in(staging, entry):
                return
            if is_ours(entry) and read_stamp(entry / FILES_FOLDER):
                return  # Another run finished the same build first.

    def retire(self, files: Path) -> None:
        """Keep any run from taking the build with these files again. The runs that have it can go on."""
        (files.parent / _STAMP_FILE).unlink(missing_ok=True)

    def close(self) -> None:
        """Let go of every build that was taken, and trim the store."""
        self.copies.close()
        while self._pins:
            entry, pin = self._pins.popitem()
            left_by_launches = set((entry / FILES_FOLDER).glob("*")) - pin.files_before
            if left_by_launches:
                _record_as_ours(entry, (path.relative_to(entry) for path in left_by_launches))
            pin.lock.close()
        self.trim()

    def trim(self) -> None:
        """Evict builds, models and half downloads down to the cap, sparing what a live run uses."""
        for folder in (random_models_folder(), random_models_folder().parent):
            remove_abandoned_drafts(folder)
        cap = self._max_bytes
        models, spared_bytes = evictable_models()
        items = [
            _Cached(each.size, each.last_used, each.remove, can_stay=each.size <= cap) for each in models
        ]
        items += self._cached_builds()
        items += _cached_downloads()

        total_bytes = spared_bytes + sum(item.size for item in items)
        build_bytes = sum(item.size for item in items if item.is_build)
        for item in sorted(items, key=lambda item: (item.can_stay, item.last_used)):
            is_in_share = item.is_build and build_bytes <= cap * _SHARE_OF_BUILDS
            if item.can_stay and (total_bytes <= cap or is_in_share):
                continue
            if item.remove():
                total_bytes -= item.size
                if item.is_build:
                    build_bytes -= item.size

    def _entries(self, build_key: str, tree: str = "") -> Iterator[tuple[Path, Stamp]]:
        """Yield the entries under a key that are not retired, for one tree or for all."""
        pattern = f"{tree}*" if tree else "[!.]*"
        for entry in sorted((self._root / build_key).glob(pattern)):
            if is_ours(entry):
                stamp = read_stamp(entry / FILES_FOLDER)
                if stamp:
                    yield entry, stamp

    def _pin(self, entry: Path) -> bool:
        """Pin the entry, and return whether that worked. It does not while another run evicts it."""
        if entry not in self._pins:
            lock = try_lock(entry, shared=True)
            if lock is None:
                return False
            self._pins[entry] = _Pin(lock, set((entry / FILES_FOLDER).glob("*")))
        return True

    def _build_if_whole(self, entry: Path, stamp: Stamp) -> Build | None:
        """Return the entry's build, or None if a file has changed its size or its libraries are gone."""
        files = entry / FILES_FOLDER
        if any((files / name).lstat().st_size != size for name, size in stamp.sizes.items()):
            return None
        libraries = None
        if stamp.libraries:
            shared = self.take(SHARED, stamp.libraries)
            if not shared:
                return None
            libraries = shared.folder
        return Build(
            folder=files,
            tree=stamp.tree,
            commit=stamp.commit,
            identity=stamp.identity,
            inputs=stamp.inputs,
            libraries=libraries,
            asset=stamp.asset,
            origin=stamp.origin,
        )

    def _cached_builds(self) -> list[_Cached]:
        items = []
        for entry in filter(is_ours, self._root.glob("*/*")):
            with suppress(FileNotFoundError):
                stamp = read_stamp(entry / FILES_FOLDER)
                size = sum(stamp.sizes.values()) if stamp else 0
                remove = partial(_evict, entry)
                items.append(
                    _Cached(size, entry.stat().st_mtime, remove, can_stay=bool(stamp), is_build=True)
                )
        return items


def read_stamp(files: Path) -> Stamp | None:
    """Return the stamp beside a build's files. Return None if it has none, or one of another key version."""
    try:
        # Unlike pydantic's own parser, `json` carries file names that are not UTF-8.
        stamp = Stamp.model_validate(json.loads((files.parent / _STAMP_FILE).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None
    return stamp if stamp.key_version == KEY_VERSION else None


def _cached_downloads() -> list[_Cached]:
    items = []
    for folder in filter(is_ours, downloads().glob("*")):
        with suppress(FileNotFoundError):
            size = sum(file.stat().st_size for file in folder.iterdir())
            items.append(_Cached(size, folder.stat().st_mtime, partial(_evict, folder)))
    return items


def _move_in(staging: Path, entry: Path) -> bool:
    """Make the staged folder that entry. Return False if the entry's name is taken."""
    if os.path.lexists(entry):
        return False
    make_folder(entry.parent)
    _record_as_ours(entry, (path.relative_to(staging) for path in leaves(staging)))
    try:
        native.rename(staging, entry)
    except OSError:
        if not entry.exists():
            raise
        return False
    return True


def _record_as_ours(entry: Path, names: Iterable[Path]) -> None:
    record(folder_receipt(entry, literally(name.as_posix() for name in names)))


def _evict(entry: Path) -> bool:
    """Delete an entry or a download. Return False if a live run has it."""
    with suppress(FileNotFoundError):
        lock = try_lock(entry)
        if lock is None:
            return False
        with lock, suppress(OSError):
            # The stamp goes first, so that a half-deleted build is never taken.
            (entry / _STAMP_FILE).unlink(missing_ok=True)
            delete(entry)
    return True
