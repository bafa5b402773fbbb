"""Finished builds on disk. One appears whole or not at all, and the least recently used go first."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from perfbisect.builds.source import Build
from perfbisect.system.home import home
from perfbisect.system.locks import try_lock

_STAMP = "stamp.json"


class Stamp(BaseModel):
    tree: str
    commit: str
    identity: str
    inputs: list[str] = []
    sizes: dict[str, int] = {}


class Store:
    """An entry is `builds/<build_key>/<tree>` in the home."""

    def __init__(self, max_bytes: int) -> None:
        self._root, self._max_bytes = home() / "builds", max_bytes
        self._pins: dict[Path, contextlib.ExitStack] = {}

    def files(self, build_key: str, tree: str) -> Path:
        return self._root / build_key / tree / "files"

    def stamps(self, build_key: str) -> Iterator[Stamp]:
        for entry in sorted((self._root / build_key).glob("[!.]*")):
            if stamp := _read_stamp(entry):
                yield stamp

    def take(self, build_key: str, tree: str) -> Build | None:
        """A whole build, safe from eviction until `close`."""
        entry = self._root / build_key / tree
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
                return Build(entry / "files", tree, stamp.commit, stamp.identity, stamp.inputs)
        except FileNotFoundError:
            pass
        self.discard(build_key, tree)
        return None

    def put(self, build_key: str, staging: Path, stamp: Stamp) -> None:
        """Move in `staging`, whose `files` folder holds the build."""
        files = staging / "files"
        paths = [path for path in files.rglob("*") if path.is_symlink() or path.is_file()]
        stamp.sizes = {str(path.relative_to(files)): path.lstat().st_size for path in paths}
        (staging / _STAMP).write_text(stamp.model_dump_json())
        entry = self._root / build_key / stamp.tree
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            staging.rename(entry)
        except OSError:
            # Another run finished the same build first.
            if not entry.exists():
                raise

    def rename_key(self, old: str, new: str) -> None:
        for entry in (self._root / old).glob("[!.]*"):
            (self._root / new).mkdir(exist_ok=True)
            with contextlib.suppress(OSError):  # the new key has that build already
                entry.rename(self._root / new / entry.name)

    def discard(self, build_key: str, tree: str) -> None:
        entry = self._root / build_key / tree
        if entry in self._pins:
            self._pins.pop(entry).close()
        _remove(entry)

    def close(self) -> None:
        while self._pins:
            self._pins.popitem()[1].close()
        self.trim()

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
                    pin.close()
                    total -= size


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
