"""Files that appear whole or not at all, and folders that go whatever they hold."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from perfbisect.system.native import native

_DRAFT = re.compile(r"\.[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}\.draft")  # with a random UUID


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write. A reader sees the old file or the new one, whenever we are killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(path.parent)
    with ExitStack() as held:
        draft = _locked_draft(path.parent, held)
        try:
            yield draft
            native.rename(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def _locked_draft(folder: Path, held: ExitStack) -> Path:
    """Make an empty draft. Until `held` is closed, a lock shows others that its writer lives."""
    while True:
        draft = folder / f".{uuid.uuid4().hex}.draft"
        draft.touch()
        try:
            lock = native.open_locked(draft, shared=True)
        except OSError:  # it has gone, or this file system has no locks, and then nobody takes a draft
            pass
        else:
            if lock is None:
                draft.unlink(missing_ok=True)
            else:
                held.callback(os.close, lock)
        # Before it was locked, another writer may have taken it for an abandoned one.
        if draft.exists():
            return draft


def abandoned_drafts(folder: Path) -> Iterator[Path]:
    """Yield the drafts whose writers were killed. Each is locked until the next is asked for."""
    for draft in folder.glob(".*.draft"):
        if not _DRAFT.fullmatch(draft.name) or native.is_link(draft) or not draft.is_file():
            continue
        try:
            lock = native.open_locked(draft, shared=False)
        except OSError:  # its writer has finished, or it is another user's
            continue
        if lock is not None:
            try:
                yield draft
            finally:
                os.close(lock)


def remove_abandoned_drafts(folder: Path) -> None:
    for draft in abandoned_drafts(folder):
        with suppress(OSError):  # in a shared folder it may be another user's
            draft.unlink()


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def set_aside(path: Path) -> Path:
    """Rename it to the first free NAME.old-N."""
    names = (path.with_name(f"{path.name}.old-{number}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def remove(path: Path) -> None:
    """Delete all that is there. Outside a folder that is wholly ours, use `ledger.delete` instead."""
    if native.is_link(path) or not path.is_dir():
        native.delete_file(path)
        return
    path.chmod(0o700)  # some package managers leave read-only folders
    for child in list(path.iterdir()):
        remove(child)
    path.rmdir()


def leaves(path: Path) -> Iterator[Path]:
    """Yield the files, links and empty folders at or under a path."""
    children = [] if native.is_link(path) else list(path.glob("*"))
    if not children and os.path.lexists(path):
        yield path
    for child in children:
        yield from leaves(child)


def head_of(path: Path, size: int) -> bytes:
    """Return the first bytes of a file, or none if no file can be read there."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""
