"""Write into the user's own folder, which --out names, without losing anything that exists only there.

Each writer leaves a note in the home while it works, by which `clean` finds the draft of one that was killed.
"""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from perfbisect.digest import digest, file_hash
from perfbisect.errors import BadInput
from perfbisect.system.files import (
    abandoned_drafts,
    head_of,
    remove_abandoned_drafts,
    set_aside,
    write_whole,
)
from perfbisect.system.home import home
from perfbisect.system.ledger import delete, owned, write_own
from perfbisect.system.locks import try_lock

_HEAD_BYTES = 1024 * 1024
_START_OF_RESULT = re.compile(rb'\A\{\s*"format": ?\d+,\s*"run": ?"([^"]*)"')


def check_out_folder(out: Path | None) -> None:
    """Raise `BadInput` if --out names a place where no folder can be written."""
    if out is None:
        return
    nearest = out.absolute()
    while not nearest.exists() and nearest != nearest.parent:
        nearest = nearest.parent
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise BadInput(f"--out {out}: {nearest} is not a folder that can be written to.")


def run_held_in(out: Path) -> str | None:
    """Return the id of the run whose result is in the folder, or None if it holds none."""
    start = _START_OF_RESULT.match(head_of(out / "result.json", _HEAD_BYTES))
    return start[1].decode(errors="replace") if start else None


def copy_into(out: Path, files: Iterable[tuple[str, bytes]], replaceable_runs: Collection[str]) -> None:
    """Write files into the folder by their relative names.

    The unedited files of a replaceable run are overwritten. Anything else in the way is renamed.
    """
    holds_replaceable_run = run_held_in(out) in replaceable_runs
    for name, content in files:
        path = out / name
        for subfolder in Path(name).parents[:-1]:
            if os.path.lexists(out / subfolder) and not (out / subfolder).is_dir():
                _move_out_of_the_way(out / subfolder)
        if os.path.lexists(path) and not _may_replace(path, content, holds_replaceable_run):
            _move_out_of_the_way(path)
        with writing_in(path.parent):
            write_whole(path, content)
        write_own(_note_of_copy(path), b"")


def _move_out_of_the_way(path: Path) -> None:
    moved = set_aside(path)
    print(f"{path} was in the way, and is now {moved.name}.", file=sys.stderr)


def _may_replace(path: Path, content: bytes, is_of_replaceable_run: bool) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.stat().st_size <= len(content) and path.read_bytes() in (content, b""):
        return True
    return is_of_replaceable_run and _note_of_copy(path).exists()


def _note_of_copy(path: Path) -> Path:
    """Return a path that exists if perfbisect wrote what the file holds, and nobody has edited it."""
    return home() / "copied" / file_hash(path)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Keep a note of the folder for as long as this process writes there."""
    note = _writers_folder() / digest(folder.resolve(), os.getpid())
    with ExitStack() as held:
        with suppress(OSError):  # A home that is full must not keep the user from writing elsewhere.
            write_own(note, os.fsencode(folder.resolve()))
            held.callback(delete, note)
            if lock := try_lock(note, shared=True):
                held.enter_context(lock)
        yield


def leftover_notes() -> list[Path]:
    """Return what `clean` may delete of the writers' notes. That of a live writer has to stay."""
    notes = _notes_of_dead_writers()
    if notes == owned(_writers_folder()):
        return [_writers_folder()]
    return notes


def leftover_drafts() -> list[Path]:
    """Return the drafts that killed writers have left, together with their notes."""
    paths = _notes_of_dead_writers()
    for folder in _folders_of_dead_writers():
        paths += abandoned_drafts(folder)
    return paths


def remove_leftover_drafts() -> None:
    for folder in _folders_of_dead_writers():
        remove_abandoned_drafts(folder)


def _writers_folder() -> Path:
    return home() / "writing"


def _folders_of_dead_writers() -> set[Path]:
    whole_notes = [note for note in _notes_of_dead_writers() if note.suffix != ".draft"]
    return {Path(os.fsdecode(note.read_bytes())) for note in whole_notes}


def _notes_of_dead_writers() -> list[Path]:
    notes = []
    for note in owned(_writers_folder()):
        with suppress(FileNotFoundError):
            if lock := try_lock(note):
                lock.close()
                notes.append(note)
    return notes
