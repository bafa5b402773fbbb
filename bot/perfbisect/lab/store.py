"""Finished builds on disk. One appears whole or not at all, and the least recently used go first."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from perfbisect.lab.home import home
from perfbisect.lab.locks import try_lock

_STAMP = "stamp.json"


class Stamp(BaseModel):
    tree: str
    commit: str
    identity: str
    inputs: list[str] | None = None
    sizes: dict[str, int] = {}


class Store:
    """An entry is `<root>/<family>/<tree>`. A family shares its settings and toolchain."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root, self._max_bytes = root, max_bytes
        self._pins: dict[Path, int] = {}

    def files(self, family: str, tree: str) -> Path:
        return self._root / family / tree / "files"

    def stamps(self, family: str) -> Iterator[Stamp]:
        for entry in sorted((self._root / family).glob("[!.]*")):
            if stamp := _read_stamp(entry):
                yield stamp

    def take(self, family: str, tree: str) -> Stamp | None:
        """A whole build, safe from eviction until `release`."""
        entry = self._root / family / tree
        try:
            if entry not in self._pins:
                if (pin := try_lock(entry, shared=True)) is None:
                    return None
                self._pins[entry] = pin
            stamp = _read_stamp(entry)
            if stamp and all(
                (entry / "files" / name).lstat().st_size == size for name, size in stamp.sizes.items()
            ):
                os.utime(entry)
                return stamp
        except FileNotFoundError:
            pass
        self.discard(family, tree)
        return None

    def put(self, family: str, staging: Path, stamp: Stamp) -> None:
        """Move in `staging`, whose `files` folder holds the build."""
        files = staging / "files"
        paths = [path for path in files.rglob("*") if path.is_symlink() or path.is_file()]
        stamp.sizes = {str(path.relative_to(files)): path.lstat().st_size for path in paths}
        (staging / _STAMP).write_text(stamp.model_dump_json())
        entry = self._root / family / stamp.tree
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            staging.rename(entry)
        except OSError:
            # Another run finished the same build first.
            if not entry.exists():
                raise

    def discard(self, family: str, tree: str) -> None:
        entry = self._root / family / tree
        if entry in self._pins:
            os.close(self._pins.pop(entry))
        _remove(entry)

    def release(self) -> None:
        while self._pins:
            os.close(self._pins.popitem()[1])

    def trim(self) -> None:
        """Evict down to the cap, sparing builds that a live run uses."""
        entries = []
        for entry in self._root.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                stamp = _read_stamp(entry)
                entries.append((entry.stat().st_mtime, entry, sum(stamp.sizes.values()) if stamp else 0))
        total = sum(size for _, _, size in entries)
        for _, entry, size in sorted(entries):
            if total <= self._max_bytes:
                return
            with contextlib.suppress(FileNotFoundError):
                if (pin := try_lock(entry)) is not None:
                    _remove(entry)
                    os.close(pin)
                    total -= size


def home_store(max_bytes: int) -> Store:
    return Store(home() / "builds", max_bytes)


def _read_stamp(entry: Path) -> Stamp | None:
    try:
        return Stamp.model_validate_json((entry / _STAMP).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def _remove(entry: Path) -> None:
    """Out of sight first, so that a half-deleted build is never seen."""
    if entry.exists():
        doomed = tempfile.mkdtemp(prefix=".", dir=entry.parent)
        with contextlib.suppress(FileNotFoundError):
            entry.rename(Path(doomed) / "entry")
        shutil.rmtree(doomed, ignore_errors=True)
