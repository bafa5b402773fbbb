"""Read files within a limit, write them whole or not at all, and delete them whatever they hold."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from perfbisect.errors import BadInput
from perfbisect.system import native

_DRAFT = re.compile(r"\.[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}\.draft")  # with a random UUID


class TooLarge(Exception):
    """A file or a stream holds more bytes than its reader allows."""


def read_limited(source: Path | IO[bytes], limit: int) -> bytes:
    """Return all of a file or a buffered stream. Raise `TooLarge` if it holds more than `limit` bytes.

    The bytes are counted as they are read, since a pipe or a device does not know its size.
    """
    if isinstance(source, Path):
        with source.open("rb") as file:
            return read_limited(file, limit)
    content = source.read(limit + 1)
    if len(content) > limit:
        raise TooLarge
    return content


def read_input(path: Path, what: str, limit: int) -> bytes:
    """Return a file that the user has named. Raise `BadInput` if it is too large or cannot be read.

    `what` names its kind in the message, such as "config" or "prompt file".
    """
    try:
        return read_limited(path, limit)
    except TooLarge:
        raise BadInput(f"{path} is over {limit / 2**20:g} MiB, which is too large for a {what}.") from None
    except OSError as error:
        raise BadInput(f"Cannot read the {what} {path}: {error.strerror}.") from error


def read_input_text(path: Path, what: str, limit: int) -> str:
    """Return a UTF-8 file as `read_input` does, without a byte order mark and with plain line ends."""
    try:
        text = read_input(path, what, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
    return re.sub(r"\r\n?", "\n", text)


def head_of(path: Path, size: int) -> bytes:
    """Return the first bytes of a file, or none if no file can be read there."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size)
    return b""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a draft to write, which then takes the file's place.

    A reader sees the old file or the new one, whenever we are killed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(path.parent)
    with ExitStack() as held:
        draft = _locked_draft(path.parent, held)
        try:
            yield draft
            native.rename(draft, path)
        finally:
            draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that nobody ever sees only a part of it."""
    with replacing(path) as draft:
        draft.write_bytes(content)


def _locked_draft(folder: Path, held: ExitStack) -> Path:
    """Make an empty draft. Until `held` is closed, a lock shows others that its writer lives."""
    while True:
        draft = folder / f".{uuid.uuid4().hex}.draft"
        draft.touch()
        try:
            lock = native.open_locked(draft, shared=True)
        except OSError:
            pass  # It has gone, or this file system has no locks, and then nobody takes a draft.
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
        except OSError:  # Its writer has finished, or it is another user's.
            continue
        if lock is not None:
            try:
                yield draft
            finally:
                os.close(lock)


def remove_abandoned_drafts(folder: Path) -> None:
    for draft in abandoned_drafts(folder):
        with suppress(OSError):  # In a shared folder it may be another user's.
            draft.unlink()


def set_aside(path: Path) -> Path:
    """Rename a file or a folder to the first free NAME.old-N, and return its new path."""
    number = 1
    while True:
        new_path = path.with_name(f"{path.name}.old-{number}")
        if not os.path.lexists(new_path):
            return path.rename(new_path)
        number += 1


def remove(path: Path) -> None:
    """Delete all that is there. Outside a folder that is wholly ours, use `ledger.delete` instead."""
    if native.is_link(path) or not path.is_dir():
        native.delete_file(path)
        return
    path.chmod(0o700)  # Some package managers leave read-only folders.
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
