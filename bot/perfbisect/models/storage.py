"""Put a chosen model on the disk, and keep track of those that perfbisect may delete again."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from perfbisect.digest import digest, file_hash
from perfbisect.errors import MachineFailure
from perfbisect.events import Listener, Writing
from perfbisect.models.choice import TWIN, ModelChoice, WeightsKind, check_disk_space
from perfbisect.models.file_names import is_first_part, part_names
from perfbisect.models.header import header_of
from perfbisect.models.hub import HubModel, Unreachable, hub_cache
from perfbisect.system.files import remove_abandoned_drafts, replacing
from perfbisect.system.home import home
from perfbisect.system.ledger import delete, is_ours, owned, replacing_own, write_own
from perfbisect.system.locks import locked, try_lock

_CHUNKS_AHEAD = 16  # Writing may get this far ahead of hashing.


@dataclass(frozen=True)
class ModelFile:
    """A model that is ready to be run."""

    path: Path  # If the model is split, this is its first part.
    name: str
    sha256: str  # If the model is split, this is the hash of its parts' hashes.
    weights: WeightsKind
    size: int
    architecture: str = ""


@dataclass(frozen=True)
class StoredModel:
    """A model that perfbisect has downloaded or written in its home."""

    parts: tuple[Path, ...]
    size: int
    last_used: float

    @property
    def names(self) -> list[str]:
        """Return its file's name, and then each --model that has led to it."""
        return [self.parts[0].name, *_sources_of(self.parts[0])]

    def remove(self) -> bool:
        """Delete it unless a run is using it, and tell whether it has gone."""
        with suppress(FileNotFoundError):
            lock = try_lock(self.parts[0])
            if lock is None:
                return False
            with lock:
                contents = [_content_of(part) for part in self.parts]
                delete(*self.parts, *contents)
        return True


def resolve_model(choice: ModelChoice, listener: Listener) -> ModelFile:
    """Download or write what is missing of a model, and return its file."""
    parts = choice.parts
    try:
        if choice.hub_model:
            parts = _download(choice, choice.hub_model)
        elif choice.is_written and not choice.is_here:
            _write_in_home(choice, listener)
        hashes = [_remembered_hash(part) for part in parts]
    except OSError as error:
        raise MachineFailure(
            f"Cannot prepare the model in {home()}: {error.strerror or error}. "
            "Free some space, or set PERFBISECT_HOME to another folder."
        ) from error
    header = header_of(parts, with_weights=True)  # This refuses a file that is not whole.
    return ModelFile(
        path=parts[0],
        name=parts[0].name,
        sha256=hashes[0] if len(parts) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest(),
        weights=choice.weights,
        size=sum(part.stat().st_size for part in parts),
        architecture=header.architecture,
    )


def write_model(choice: ModelChoice, path: Path, listener: Listener) -> None:
    """Write a model with random weights to a file that the user has named."""
    remove_abandoned_drafts(path.parent)  # They go before the free space is judged.
    check_disk_space(choice, path.parent)
    with replacing(path) as draft, draft.open("wb") as file:
        file.writelines(_chunks_with_progress(choice, path.name, listener))


def keep_in_use(path: Path, asked_as: str | None) -> ExitStack:
    """Note a use of a model, and keep it from being deleted until what is returned is closed.

    The user's own files are left alone.
    """
    if not is_ours(path):
        return ExitStack()
    # The time of its last change stays, as that says whether its hash still holds.
    os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    if asked_as:
        _note_source(path, asked_as)
    return try_lock(path, shared=True) or ExitStack()


def stored_models() -> list[StoredModel]:
    """Return the models that perfbisect has downloaded or written in its home."""
    models = []
    for path in owned(home() / "models"):
        if not is_first_part(path.name):
            continue
        with suppress(FileNotFoundError):  # Another run may delete it meanwhile.
            all_parts = [path.with_name(name) for name in part_names(path.name)]
            parts = tuple(part for part in all_parts if part.exists())
            size = sum(part.stat().st_size for part in parts if is_ours(_content_of(part)))
            models.append(StoredModel(parts, size, last_used=path.stat().st_atime))
    return models


def evictable_models() -> tuple[list[StoredModel], int]:
    """Return the models that may go to make room, the least recently used first, and the size of the rest.

    A download is spared if it was the last to be used, since it may have taken hours.
    """
    models = sorted(stored_models(), key=lambda model: model.last_used)
    if models and models[-1].parts[0].is_relative_to(hub_cache()):
        return models[:-1], models[-1].size
    return models, 0


def twin_source(file: str) -> str:
    """Return the one --model for a file's twin that holds in any folder, and after the file has gone."""
    return TWIN + os.path.realpath(Path(file).expanduser())


def _download(choice: ModelChoice, model: HubModel) -> list[Path]:
    """Return the parts of the hub's current model, or of our copy if the hub is out of reach."""
    if not choice.is_here:
        check_disk_space(choice, hub_cache())
    try:
        return model.download()
    except Unreachable:
        if not choice.is_here:
            raise
        return choice.parts


def _chunks_with_progress(choice: ModelChoice, name: str, listener: Listener) -> Iterator[bytes | memoryview]:
    from perfbisect.models.weights import file_chunks  # It needs numpy, which takes long to import.

    assert choice.header
    size = choice.header.written_size
    done = 0
    for chunk in file_chunks(choice.header):
        yield chunk
        done += len(chunk)
        listener(Writing(name, done, size))


def _write_in_home(choice: ModelChoice, listener: Listener) -> None:
    path = choice.parts[0]
    with locked(path.parent):  # Another run may be writing the same one.
        remove_abandoned_drafts(path.parent)  # They go before the free space is judged.
        if choice.is_here:
            return
        check_disk_space(choice, path.parent)
        with replacing_own(path) as draft:
            sha256 = _write_and_hash(_chunks_with_progress(choice, path.name, listener), draft)
        write_own(_hash_note(path), sha256.encode())


def _write_and_hash(chunks: Iterator[bytes | memoryview], path: Path) -> str:
    """Write a file and return its SHA-256. Reading it back for that would take as long again."""
    sha256 = hashlib.sha256()
    pending = deque[Future[None]]()
    with ThreadPoolExecutor(1) as hasher, path.open("wb") as file:
        for chunk in chunks:
            pending.append(hasher.submit(sha256.update, chunk))
            if len(pending) > _CHUNKS_AHEAD:
                pending.popleft().result()
            file.write(chunk)
    return sha256.hexdigest()


def _remembered_hash(path: Path) -> str:
    """Return a file's SHA-256. It is kept until the file changes, since a large model takes minutes."""
    note = _hash_note(path)
    if not note.is_file():
        write_own(note, file_hash(path).encode())
    return note.read_text()


def _hash_note(path: Path) -> Path:
    stat = path.stat()
    return home() / "models" / "sha256" / digest(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ino)


def _content_of(part: Path) -> Path:
    """Return the file that holds a part's bytes. A download is a link to it."""
    if part.is_symlink():
        return Path(os.path.normpath(part.parent / part.readlink()))
    return part


def _note_source(path: Path, asked_as: str) -> None:
    """Remember a --model that has led to this file, so that `clean --model` finds the file by it."""
    spellings = [asked_as]
    original = asked_as.removeprefix(TWIN).strip()
    if asked_as.startswith(TWIN) and Path(original).expanduser().is_file():
        spellings.append(twin_source(original))
    known = _sources_of(path)
    sources = list(dict.fromkeys([*known, *spellings]))
    if sources != known:
        write_own(_sources_note(path), os.fsencode("\n".join(sources)))


def _sources_of(path: Path) -> list[str]:
    note = _sources_note(path)
    if not note.is_file():
        return []
    return os.fsdecode(note.read_bytes()).split("\n")


def _sources_note(path: Path) -> Path:
    return home() / "models" / "asked" / digest(path.relative_to(home()))
