"""The model that a workload runs: the user's file, a download, or one that perfbisect writes."""

import hashlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path

from perfbisect.digest import digest, file_hash
from perfbisect.errors import MachineFailure
from perfbisect.events import Listener, Writing
from perfbisect.models.choice import DefaultShape, ModelChoice, Weights
from perfbisect.models.files import header_of
from perfbisect.models.header import Header
from perfbisect.models.hub import HubModel, downloads
from perfbisect.models.room import check_disk
from perfbisect.models.twin import Chunk, twin_chunks
from perfbisect.system.files import remove_abandoned_drafts, replacing
from perfbisect.system.home import home
from perfbisect.system.ledger import replacing_own, write_own
from perfbisect.system.locks import locked

_CHUNKS_AHEAD = 16  # of the hash


@dataclass(frozen=True)
class ModelFile:
    path: Path  # of a split model, the first part
    name: str
    sha256: str  # of a split model, the hash of its parts' hashes
    weights: Weights
    size: int
    architecture: str = ""


def resolve_model(choice: ModelChoice, listener: Listener) -> ModelFile:
    parts = choice.parts
    try:
        if isinstance(choice.maker, HubModel):
            if not choice.is_here:
                check_disk(choice, downloads())
            parts = choice.maker.download()
        elif not choice.is_here:
            _store(choice, listener)
        hashes = [_sha256(part) for part in parts]
    except OSError as error:
        raise MachineFailure(
            f"Cannot prepare the model in {home()}: {error.strerror or error}. "
            "Free some space, or set PERFBISECT_HOME to another folder."
        ) from error
    sha256 = hashes[0] if len(parts) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
    size, header = sum(part.stat().st_size for part in parts), header_of(parts, with_weights=True)
    return ModelFile(parts[0], parts[0].name, sha256, choice.weights, size, header.architecture)


def write_model(choice: ModelChoice, path: Path, listener: Listener) -> None:
    """Write one with random weights to a file that the user has named."""
    remove_abandoned_drafts(path.parent)  # before the free space is judged
    check_disk(choice, path.parent)
    with replacing(path) as draft:
        _write_weights(choice, draft, path.name, listener, lambda _: None)


def _write_weights(
    choice: ModelChoice, draft: Path, name: str, listener: Listener, also: Callable[[Chunk], None]
) -> None:
    """`also` gets each chunk of a twin."""
    if isinstance(choice.maker, DefaultShape):
        from perfbisect.models.default import write_default

        write_default(draft, *astuple(choice.maker))
        return
    assert isinstance(choice.maker, Header)
    with draft.open("wb") as file:
        for chunk in twin_chunks(choice.maker):
            also(chunk)
            file.write(chunk)
            listener(Writing(name, file.tell(), choice.size))


def _store(choice: ModelChoice, listener: Listener) -> None:
    """Hashed on the way, since reading it back would take as long again."""
    path, sha256, hashing = choice.parts[0], hashlib.sha256(), deque[Future[None]]()

    def hash_later(chunk: Chunk) -> None:
        hashing.append(beside.submit(sha256.update, chunk))
        if len(hashing) > _CHUNKS_AHEAD:
            hashing.popleft().result()

    with locked(path.parent):  # another run may be writing the same one
        remove_abandoned_drafts(path.parent)  # before the free space is judged
        if not choice.is_here:
            check_disk(choice, path.parent)
            with ThreadPoolExecutor(1) as beside, replacing_own(path) as draft:
                _write_weights(choice, draft, path.name, listener, hash_later)
            if hashing:
                write_own(_hash_note(path), sha256.hexdigest().encode())


def _sha256(path: Path) -> str:
    """Remembered, since hashing a large model takes minutes."""
    if not (note := _hash_note(path)).is_file():
        write_own(note, file_hash(path).encode())
    return note.read_text()


def _hash_note(path: Path) -> Path:
    stat = path.stat()
    return home() / "models" / "sha256" / digest(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ino)
