"""Files that appear whole or not at all, and folders that go whatever they hold."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from perfbisect.system.native import native


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write. A reader sees the old file or the new one, whenever we are killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        native.rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those that killed processes left. No other process may be writing there."""
    for draft in folder.glob(".*.draft"):
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def set_aside(path: Path) -> Path:
    """Renames it to the first free NAME.old-N."""
    names = (path.with_name(f"{path.name}.old-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def remove(path: Path) -> None:
    if native.is_link(path) or not path.is_dir():
        native.delete_file(path)
        return
    path.chmod(0o700)  # some package managers leave read-only folders
    for child in list(path.iterdir()):
        remove(child)
    path.rmdir()
