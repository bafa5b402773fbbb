"""--out: a folder of the user's, in which nothing that exists only there is overwritten."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from perfbisect.cli.drafts import writing_in
from perfbisect.digest import file_hash
from perfbisect.errors import BadInput
from perfbisect.system.files import head_of, set_aside, write_whole
from perfbisect.system.home import home
from perfbisect.system.ledger import write_own

_HEAD_BYTES = 1024 * 1024
_RUN = re.compile(rb'\A\{\s*"format": ?\d+,\s*"run": ?"([^"]*)"')


def check_out(out: Path | None) -> None:
    if out:
        nearest = next(each for each in (out.absolute(), *out.absolute().parents) if each.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise BadInput(f"--out {out}: {nearest} is not a folder that can be written to.")


def run_in(out: Path) -> str | None:
    """The run whose result the folder holds."""
    found = _RUN.match(head_of(out / "result.json", _HEAD_BYTES))
    return found[1].decode(errors="replace") if found else None


def fill(out: Path, files: Iterable[tuple[str, bytes]], replaceable_runs: Collection[str]) -> list[str]:
    """Gives a notice for each file that was in the way, and was renamed."""
    is_replaceable, notices = run_in(out) in replaceable_runs, []
    for name, content in files:
        path = out / name
        folders = (out / folder for folder in Path(name).parents[:-1])
        in_the_way = [each for each in folders if os.path.lexists(each) and not each.is_dir()]
        if os.path.lexists(path) and not _may_replace(path, content, is_replaceable):
            in_the_way.append(path)
        notices += [f"{each} was in the way, and is now {set_aside(each).name}." for each in in_the_way]
        with writing_in(path.parent):
            write_whole(path, content)
        write_own(_note_of_copy(path), b"")
    return notices


def _may_replace(path: Path, content: bytes, is_of_a_stored_run: bool) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    if path.stat().st_size <= len(content) and path.read_bytes() in (content, b""):
        return True
    return is_of_a_stored_run and _note_of_copy(path).exists()


def _note_of_copy(path: Path) -> Path:
    """It exists if this home wrote what the file holds, so that nobody has edited it since."""
    return home() / "copied" / file_hash(path)
