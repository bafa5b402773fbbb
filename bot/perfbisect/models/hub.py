"""Models on Hugging Face: which file is meant, its header alone, and the whole of it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from perfbisect.digest import digest
from perfbisect.errors import BadInput
from perfbisect.models.files import header_of, part_names
from perfbisect.models.header import Header, merged, read_header
from perfbisect.models.hub_errors import Unreachable, ask
from perfbisect.models.hub_files import choose_file
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder, owning_what_appears, write_own

if TYPE_CHECKING:
    import requests

_ADDRESS = re.compile(
    r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+)|/?)",
    re.IGNORECASE,
)
_SECONDS_TO_ANSWER = 30


class Described(NamedTuple):
    header: Header
    size: int
    fetched: int = 0  # bytes of headers


@dataclass(frozen=True)
class HubModel:
    repo: str
    file: str  # of a split model, the first part

    @property
    def name(self) -> str:
        return self.file.rpartition("/")[2]

    def describe(self) -> Described:
        return _describe(self.repo, self.file, home())

    def downloaded(self) -> list[Path]:
        """Its parts, if all are here."""
        from huggingface_hub import try_to_load_from_cache

        found = [try_to_load_from_cache(self.repo, name, downloads()) for name in part_names(self.file)]
        paths = [Path(each) for each in found if isinstance(each, str)]
        return paths if len(paths) == len(found) else []

    def download(self) -> list[Path]:
        from huggingface_hub import hf_hub_download

        paths = []
        for name in part_names(self.file):
            # The library would wait for as long as a rate limit asks, so the limit is met here first.
            _size(self.repo, name)
            fetch = partial(hf_hub_download, self.repo, name, cache_dir=downloads())
            with _owning_download(self.repo):
                paths.append(Path(str(ask(self.repo, name, fetch))))
        return paths


def downloads() -> Path:
    return home() / "models" / "hf"


def _owning_download(repo: str) -> AbstractContextManager[None]:
    """The cache may be shared with the user, whose own models then stay theirs."""
    name = "models--" + repo.replace("/", "--")
    own_folder(downloads() / name / "blobs", ["*.incomplete"])  # what a kill would leave

    def is_of_the_download(path: Path) -> bool:
        return name in path.parts or path.name in (".locks", "CACHEDIR.TAG")

    return owning_what_appears(downloads(), is_of_the_download)


def find(location: str) -> HubModel:
    """Asks the hub only where the location leaves the file open."""
    address = _ADDRESS.fullmatch(location)
    if not address or ".." in location.split("/"):
        raise BadInput(
            f"{location!r} does not name a model. Write hf:OWNER/REPO:QUANT or hf:OWNER/REPO/FILE.gguf."
        )
    repo = address["repo"]
    file = address["file"] or choose_file(repo, _listing(repo, home()), address["quant"])
    return HubModel(repo, part_names(file)[0])


@cache
def _describe(repo: str, file: str, kept_in: Path) -> Described:
    """The last answer is kept, so that a run can go on with no network."""
    note = kept_in / "models" / "hub" / digest(repo, file)
    headers, size = [], 0

    def parts() -> Iterator[Header]:
        nonlocal size
        for name in part_names(file):
            size += _size(repo, name)
            header = read_header(f"hf:{repo}/{name}", partial(_extended, repo, name))
            headers.append(header.length)
            yield header

    try:
        header = merged(f"hf:{repo}/{file}", parts())
    except Unreachable:
        if not note.is_file():
            raise
        kept = header_of([note], with_weights=False)
        return Described(kept, kept.file_size)
    if header.is_current:
        write_own(note, b"".join(header.laid_out().encoded()))
    return Described(header, size, sum(headers))


@cache
def _listing(repo: str, kept_in: Path) -> Sequence[str]:
    note = kept_in / "models" / "hub" / digest(repo)
    try:
        files = ask(repo, None, lambda: list(_files(repo)))
    except Unreachable:
        if not note.is_file():
            raise
        return list(json.loads(note.read_bytes()))
    write_own(note, json.dumps(files).encode())
    return files


def _files(repo: str) -> Iterator[str]:
    """The library's own listing tries again for half a minute when there is no network."""
    from huggingface_hub import constants

    url = f"{constants.ENDPOINT}/api/models/{repo}/tree/main?recursive=true"
    while url.startswith(f"{constants.ENDPOINT}/"):  # the token goes nowhere else
        with _get(url) as answer:
            answer.raise_for_status()
            yield from (str(entry["path"]) for entry in answer.json())
            url = answer.links.get("next", {}).get("url", "")


def _size(repo: str, file: str) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    found = ask(repo, file, lambda: get_hf_file_metadata(hf_hub_url(repo, file), timeout=_SECONDS_TO_ANSWER))
    return found.size or 0


def _extended(repo: str, file: str, data: bytes, size: int) -> bytes:
    from huggingface_hub import hf_hub_url

    return ask(repo, file, partial(_first_bytes, hf_hub_url(repo, file), data, size))


def _first_bytes(url: str, data: bytes, size: int) -> bytes:
    with _get(url, {"Range": f"bytes={len(data)}-{size - 1}", "Accept-Encoding": "identity"}) as answer:
        if answer.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return data
        answer.raise_for_status()
        # A server that ignores Range sends the whole file. Closing the answer stops it.
        start = data if answer.status_code == HTTPStatus.PARTIAL_CONTENT else b""
        return start + answer.raw.read(size - len(start))


def _get(url: str, headers: Mapping[str, str] = {}) -> "requests.Response":
    import requests
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("HF_HUB_OFFLINE is set")
    return requests.get(
        url, headers={**build_hf_headers(), **headers}, stream=True, timeout=_SECONDS_TO_ANSWER
    )
