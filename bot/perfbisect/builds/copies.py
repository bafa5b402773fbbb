"""Copies of builds for workloads that may write where they run. Each launch finds the files as built."""

import shutil
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from perfbisect.system.files import remove
from perfbisect.system.home import home
from perfbisect.system.locks import free_slot


class WorkingCopies:
    def __init__(self) -> None:
        self._held = ExitStack()
        self._copies: dict[Path, Path] = {}

    def of(self, files: Path) -> Path:
        if files not in self._copies:
            # Paths of one length, since the size of the environment can shift a program's speed.
            self._copies[files] = self._folder / f"{len(self._copies):05}"
        _mirror(files, self._copies[files])
        return self._copies[files]

    def close(self) -> None:
        self._held.close()

    @cached_property
    def _folder(self) -> Path:
        folder = self._held.enter_context(free_slot(home() / "work" / "copies", ["files"])) / "files"
        remove(folder)
        folder.mkdir()
        self._held.callback(remove, folder)
        return folder


def _mirror(original: Path, copy: Path) -> None:
    """Touches only what differs."""
    if original.is_symlink() or not original.is_dir():
        if _state(original) != _state(copy):
            remove(copy)
            shutil.copy2(original, copy, follow_symlinks=False)
        return
    if copy.is_symlink() or not copy.is_dir():
        remove(copy)
        copy.mkdir()
    copy.chmod(0o755)
    names = {path.name for path in original.iterdir()}
    for added in [path for path in copy.iterdir() if path.name not in names]:
        remove(added)
    for name in names:
        _mirror(original / name, copy / name)


def _state(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.lstat()
    except FileNotFoundError:
        return None
    return found.st_mode, found.st_size, found.st_mtime_ns
