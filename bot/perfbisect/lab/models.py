"""The model that a workload runs: a file, a download, or one that perfbisect generates."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from perfbisect.config.tables import Backend
from perfbisect.errors import BadInput, MachineFailure
from perfbisect.lab.gguf_header import check_gguf
from perfbisect.lab.home import digest, home

# Width, layers and feed-forward width. A smaller model on a GPU would time little but kernel launches.
_CPU_SHAPE = (1024, 8, 2816)
_GPU_SHAPE = (2048, 16, 8192)
_RECIPE = 1  # raise it when the generator's output changes
_HUB = re.compile(r"hf:([\w.-]+/[\w.-]+)/(.+\.gguf)", re.IGNORECASE)
_HUB_PAGE = re.compile(r"https?://[^/]+/([^/]+/[^/]+)/(?:blob|resolve)/main/([^?]+)")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class ModelFile:
    path: Path  # of a split model, the first part
    name: str
    sha256: str  # of a split model, the hash of its parts' hashes
    generated: bool
    size: int


def check_model(source: str | None, named: Mapping[str, str]) -> None:
    """Refuse a model that cannot be right, without creating or downloading anything."""
    if source is None:
        return
    location = named.get(source, source)
    if location.startswith("hf:"):
        _hub_address(location)
    else:
        _local_parts(location, named)


def resolve_model(source: str | None, named: Mapping[str, str], backend: Backend) -> ModelFile:
    try:
        if source is None:
            location = _generated(*(_CPU_SHAPE if backend == "cpu" else _GPU_SHAPE))
        elif (location := named.get(source, source)).startswith("hf:"):
            location = _downloaded(location)
        parts = _local_parts(location, named)
        hashes = [_sha256(part) for part in parts]
    except OSError as error:
        raise MachineFailure(
            f"Cannot prepare the model in {home()}: {error.strerror or error}. "
            "Free some space, or set PERFBISECT_HOME to another folder."
        ) from error
    sha256 = hashes[0] if len(parts) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
    size = sum(part.stat().st_size for part in parts)
    return ModelFile(parts[0], parts[0].name, sha256, source is None, size)


def _part_names(name: str) -> list[str]:
    split = _SPLIT.fullmatch(name)
    numbers = range(1, int(split[2]) + 1) if split else ()
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in numbers if split] or [name]


def _local_parts(location: str, named: Mapping[str, str]) -> list[Path]:
    if "://" in location:
        page = _HUB_PAGE.match(location)
        spelling = f"hf:{page[1]}/{page[2]}" if page else "hf:OWNER/REPO/FILE.gguf"
        raise BadInput(f"A model cannot be a URL. Download it, or if it is on Hugging Face write {spelling}.")
    try:
        # Links stay as they are: llama.cpp finds a model's other parts by the first one's name.
        path = Path(location).expanduser().absolute()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise BadInput(f"Cannot read the model {location}: {error}. Check its path.") from error
    if is_folder:
        raise BadInput(f"The model {location} is a folder. Name a .gguf file.")
    if not is_file:
        names = f"a name under [models] ({', '.join(named)})" if named else "a name under [models]"
        raise BadInput(
            f"There is no model {location!r}. Give a .gguf file, {names} or hf:OWNER/REPO/FILE.gguf, "
            "or leave --model out for a generated one."
        )
    parts = [path.with_name(name) for name in _part_names(path.name)]
    for part in parts:
        if not part.is_file():
            raise BadInput(f"The split model lacks its part {part.name}. Put all parts in {part.parent}.")
        check_gguf(part)
    return parts


def _hub_address(location: str) -> tuple[str, str]:
    match = _HUB.fullmatch(location)
    if not match or ".." in location.split("/"):
        raise BadInput(f"{location!r} does not name a model. Write hf:OWNER/REPO/FILE.gguf.")
    return match[1], re.sub(r"^(blob|resolve)/main/", "", match[2])


def _downloaded(location: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    repo, file = _hub_address(location)
    try:
        paths = [
            hf_hub_download(repo, name, cache_dir=home() / "models" / "hf") for name in _part_names(file)
        ]
    except errors.GatedRepoError as error:
        raise BadInput(f"{repo} is gated. Accept its terms on Hugging Face, and set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f"Hugging Face has no repository {repo}. Check the name; for a private one, set HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise MachineFailure(
            f"Cannot reach Hugging Face for {location}. Check the network, or give a downloaded file's path."
        ) from error
    except errors.EntryNotFoundError as error:
        raise BadInput(f"{repo} has no file {file}. Check the name in the repository's file list.") from error
    except Exception as error:  # its HTTP library, and so its errors, differ between versions
        raise MachineFailure(
            f"The download of {location} failed ({error}). Run the command again."
        ) from error
    return str(paths[0])


def _generated(width: int, layers: int, feed_forward: int) -> str:
    path = home() / "models" / f"random-llama-{width}x{layers}-q4_0-v{_RECIPE}.gguf"
    if not path.is_file():
        from perfbisect.lab.generator import write_model

        _write_atomically(path, lambda draft: write_model(draft, width, layers, feed_forward))
    return str(path)


def _sha256(path: Path) -> str:
    """Remembered, since hashing a large model takes minutes."""
    stat = path.stat()
    note = home() / "models" / "sha256" / digest(path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ino)
    if not note.is_file():
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        _write_atomically(note, lambda draft: draft.write_text(sha256))
    return note.read_text()


def _write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="draft-") as folder:
        draft = Path(folder) / path.name
        write(draft)
        draft.replace(path)
