"""The models that perfbisect has fetched or written, which it may delete again."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from perfbisect.digest import digest
from perfbisect.models.files import part_names
from perfbisect.models.hub import downloads
from perfbisect.system.home import home
from perfbisect.system.ledger import delete, is_ours, owned, write_own
from perfbisect.system.locks import try_lock


@dataclass(frozen=True)
class StoredModel:
    parts: tuple[Path, ...]
    size: int
    last_used: float

    @property
    def names(self) -> list[str]:
        """Its file's, and each --model that has led to it."""
        return [self.parts[0].name, *_asked(self.parts[0])]

    def remove(self) -> bool:
        """Unless a run is using it."""
        with suppress(FileNotFoundError):
            if (lock := try_lock(self.parts[0])) is None:
                return False
            with lock:
                delete(*self.parts, *map(_content_of, self.parts))
        return True


def written() -> Path:
    """Holds twins and generated shapes."""
    return home() / "models" / "random"


def stored_models() -> list[StoredModel]:
    found = []
    for path in _first_parts():
        with suppress(FileNotFoundError):
            parts = [part for name in part_names(path.name) if (part := path.with_name(name)).exists()]
            size = sum(part.stat().st_size for part in parts if is_ours(_content_of(part)))
            found.append(StoredModel(tuple(parts), size, path.stat().st_atime))
    return found


def evictable() -> tuple[list[StoredModel], int]:
    """Also the size of the rest: a download that was the last to be used, and may have taken hours."""
    models = sorted(stored_models(), key=lambda model: model.last_used)
    spared = models.pop().size if models and models[-1].parts[0].is_relative_to(downloads()) else 0
    return models, spared


def use(path: Path, asked_as: str | None) -> ExitStack:
    """Keep it from being deleted, until what is returned is closed. Leaves the user's own files alone."""
    if not is_ours(path):
        return ExitStack()
    # The time of its last change stays, as that says whether its hash still holds.
    os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    if asked_as and (names := _asked(path)) != (more := [*dict.fromkeys([*names, *_spellings(asked_as)])]):
        write_own(_note(path), os.fsencode("\n".join(more)))
    return try_lock(path, shared=True) or ExitStack()


def twin_of(source: str) -> str:
    """The one spelling of a file's twin that holds in any folder, and after the file has gone."""
    return f"twin:{os.path.realpath(Path(source).expanduser())}"


def _spellings(asked_as: str) -> list[str]:
    prefix, _, source = asked_as.partition(":")
    is_of_a_file = prefix == "twin" and Path(source.strip()).expanduser().is_file()
    return [asked_as, twin_of(source.strip())] if is_of_a_file else [asked_as]


def _first_parts() -> Iterator[Path]:
    for path in owned(home() / "models"):
        if path.suffix == ".gguf" and path.name == part_names(path.name)[0]:
            yield path


def _content_of(part: Path) -> Path:
    """A download is a link to its content."""
    return Path(os.path.normpath(part.parent / part.readlink())) if part.is_symlink() else part


def _asked(path: Path) -> list[str]:
    return os.fsdecode(_note(path).read_bytes()).split("\n") if _note(path).is_file() else []


def _note(path: Path) -> Path:
    return home() / "models" / "asked" / digest(path.relative_to(home()))
