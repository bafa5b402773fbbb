"""Notes of where --out is being written, by which `clean` finds the draft of a writer that was killed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from perfbisect.digest import digest
from perfbisect.system.files import abandoned_drafts, remove_abandoned_drafts
from perfbisect.system.home import home
from perfbisect.system.ledger import delete, owned, write_own
from perfbisect.system.locks import try_lock

_NOTES = "writing"


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    note = home() / _NOTES / digest(folder.resolve(), os.getpid())
    with ExitStack() as held:
        with suppress(OSError):  # a home that is full must not keep the user from writing elsewhere
            write_own(note, os.fsencode(folder.resolve()))
            held.callback(delete, note)
            held.enter_context(try_lock(note, shared=True) or ExitStack())
        yield


def places_of_notes() -> list[Path]:
    """Return what `clean` may delete of them. A live writer's note has to stay."""
    left = _notes_left()
    return [home() / _NOTES] if left == owned(home() / _NOTES) else left


def drafts_left() -> list[Path]:
    """Return them with their notes."""
    return [*_notes_left(), *(draft for folder in _noted_folders() for draft in abandoned_drafts(folder))]


def remove_drafts_left() -> None:
    for folder in _noted_folders():
        remove_abandoned_drafts(folder)


def _noted_folders() -> set[Path]:
    return {Path(os.fsdecode(note.read_bytes())) for note in _notes_left() if note.suffix != ".draft"}


def _notes_left() -> list[Path]:
    """Return those whose writers are dead."""
    left = []
    for note in owned(home() / _NOTES):
        with suppress(FileNotFoundError):
            if lock := try_lock(note):
                lock.close()
                left.append(note)
    return left
