"""Get models from Hugging Face: which file is meant, its header alone, or the whole of it.

Most runs never ask the hub, so each function imports the libraries that it needs.
"""

import errno
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import cache, partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from perfbisect.digest import digest
from perfbisect.errors import BadInput, MachineFailure, PerfbisectError
from perfbisect.models.file_names import choose_file, part_names
from perfbisect.models.header import Header, header_of, merged, read_header
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder, owning_what_appears, write_own

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError
    from tenacity import RetryCallState

T = TypeVar("T")

_ADDRESS = re.compile(
    r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)|:(?P<quant>[\w.-]+)|/?)",
    re.IGNORECASE,
)
_SECONDS_TO_ANSWER = 30
_MOST_FILES_IN_A_SUMMARY = 1000  # Past this many, a repository's summary may leave some out.
# The hub counts requests in windows of five minutes, so a longer wait is for something else.
_MOST_SECONDS_TO_WAIT = 330
_ATTEMPTS = 6


class Unreachable(MachineFailure):
    """The hub gave no answer, so what is on this machine will have to do."""


class Description(NamedTuple):
    """What is known of a model on the hub without its weights."""

    header: Header
    size: int
    fetched: int = 0  # This many bytes of headers were fetched for it.


@dataclass(frozen=True)
class HubModel:
    """A model on Hugging Face. If it is split, `file` is its first part."""

    repo: str
    file: str

    @property
    def name(self) -> str:
        return self.file.rpartition("/")[2]

    def describe(self) -> Description:
        """Fetch the model's header. The last answer is kept, so that a run can go on with no network."""
        return _describe(self.repo, self.file, _notes_folder())

    def downloaded(self) -> list[Path]:
        """Return its parts if all of them are on this machine, and otherwise none."""
        from huggingface_hub import try_to_load_from_cache

        paths = []
        for name in part_names(self.file):
            path = try_to_load_from_cache(self.repo, name, hub_cache())
            if not isinstance(path, str):
                return []
            paths.append(Path(path))
        return paths

    def download(self) -> list[Path]:
        """Download what is missing of it, and return its parts."""
        from huggingface_hub import hf_hub_download

        paths = []
        for name in part_names(self.file):
            # The download would wait for as long as a rate limit asks, so the limit is met here first.
            _file_size(self.repo, name)
            fetch = partial(hf_hub_download, self.repo, name, cache_dir=hub_cache())
            with _owning_download(self.repo):
                paths.append(Path(str(_ask(self.repo, name, fetch))))
        return paths


def find(location: str) -> HubModel:
    """Return the model that `hf:...` names. The hub is asked only where that leaves the file open."""
    address = _ADDRESS.fullmatch(location)
    if not address or ".." in location.split("/"):
        raise BadInput(
            f"{location!r} does not name a model. Write hf:OWNER/REPO:QUANT or hf:OWNER/REPO/FILE.gguf."
        )
    repo = address["repo"]
    file = address["file"]
    if not file:
        file = choose_file(repo, _listing(repo, _notes_folder()), address["quant"])
    return HubModel(repo, part_names(file)[0])


def hub_cache() -> Path:
    """Return the folder of the downloaded models, which huggingface_hub lays out."""
    return home() / "models" / "hf"


def _notes_folder() -> Path:
    """Return the folder that keeps the hub's last answers."""
    return home() / "models" / "hub"


def _owning_download(repo: str) -> AbstractContextManager[None]:
    """Take only the files of one download. The cache may be shared, and the user's models stay theirs."""
    name = "models--" + repo.replace("/", "--")
    own_folder(hub_cache() / name / "blobs", ["*.incomplete"])  # A kill would leave these.

    def is_of_the_download(path: Path) -> bool:
        return name in path.parts or path.name in (".locks", "CACHEDIR.TAG")

    return owning_what_appears(hub_cache(), is_of_the_download)


@cache
def _listing(repo: str, notes: Path) -> Sequence[str]:
    """Return the paths of a repository's files, or those that it last had if the hub is out of reach."""
    note = notes / digest(repo)
    try:
        files = _ask(repo, None, partial(_list_files, repo))
    except Unreachable:
        if not note.is_file():
            raise
        return list(json.loads(note.read_bytes()))
    write_own(note, json.dumps(files).encode())
    return files


def _list_files(repo: str) -> list[str]:
    from huggingface_hub import list_repo_files, model_info

    # The summary comes first, since the full listing has no timeout, and retries for long with no network.
    summary = model_info(repo, expand=["siblings"], timeout=_SECONDS_TO_ANSWER)
    if summary.siblings is None or len(summary.siblings) >= _MOST_FILES_IN_A_SUMMARY:
        return list_repo_files(repo)
    return [sibling.rfilename for sibling in summary.siblings]


@cache
def _describe(repo: str, file: str, notes: Path) -> Description:
    note = notes / digest(repo, file)
    try:
        description = _fetch_description(repo, file)
    except Unreachable:
        if not note.is_file():
            raise
        kept = header_of([note], with_weights=False)
        return Description(kept, kept.file_size)
    if description.header.is_current:
        write_own(note, b"".join(description.header.laid_out().encoded()))
    return description


def _fetch_description(repo: str, file: str) -> Description:
    file_sizes = []
    header_sizes = []

    # The headers are yielded one by one, so that many large ones are never in memory at once.
    def fetch_headers() -> Iterator[Header]:
        for name in part_names(file):
            file_sizes.append(_file_size(repo, name))
            header = read_header(f"hf:{repo}/{name}", partial(_extend, repo, name))
            header_sizes.append(header.length)
            yield header

    whole = merged(f"hf:{repo}/{file}", fetch_headers())
    return Description(whole, sum(file_sizes), sum(header_sizes))


def _file_size(repo: str, file: str) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    def request() -> int:
        return get_hf_file_metadata(hf_hub_url(repo, file), timeout=_SECONDS_TO_ANSWER).size or 0

    return _ask(repo, file, request)


def _extend(repo: str, file: str, data: bytes, size: int) -> bytes:
    """Return the first `size` bytes of a file, or all that it has. `data` holds those fetched so far."""
    return _ask(repo, file, partial(_request_range, repo, file, data, size))


def _request_range(repo: str, file: str, data: bytes, size: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(repo, file)
    headers = {**build_hf_headers(), "Range": f"bytes={len(data)}-{size - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=_SECONDS_TO_ANSWER) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return data
        hf_raise_for_status(response)
        # A server that ignores Range sends the whole file. Closing the response stops it.
        content = bytearray(data if response.status_code == HTTPStatus.PARTIAL_CONTENT else b"")
        for chunk in response.iter_raw():
            content += chunk
            if len(content) >= size:
                break
    return bytes(content[:size])


def _ask(repo: str, file: str | None, request: Callable[[], T]) -> T:
    """Make a request about one file of a repository, or about its list of files.

    Wait out a rate limit, and turn any other failure into an error that names its true cause.
    """
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_rate_limit),
        wait=_seconds_to_wait,
        stop=_gives_up,
        before_sleep=_announce_wait,
        reraise=True,
    )
    try:
        return retrying(request)
    except Exception as error:  # The library's HTTP client, and so its errors, differ between versions.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # The disk is full, which is not the hub's doing.
        raise _explained(repo, file, error) from error


def _refusal_in(error: BaseException | None) -> "HfHubHTTPError | None":
    """Return the hub's refusal behind an error. The library reports some as a file that its cache lacks."""
    from huggingface_hub.errors import HfHubHTTPError

    while error is not None:
        if isinstance(error, HfHubHTTPError):
            return error
        error = error.__cause__
    return None


def _is_rate_limit(error: BaseException) -> bool:
    refusal = _refusal_in(error)
    return refusal is not None and refusal.response.status_code == HTTPStatus.TOO_MANY_REQUESTS


def _seconds_asked(refusal: "HfHubHTTPError") -> float | None:
    """Return how long the hub asks us to wait, or None if it does not say."""
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    asked: list[float] = []
    limit = parse_ratelimit_headers(refusal.response.headers)
    if limit and limit.remaining == 0:
        asked.append(limit.reset_in_seconds)
    retry_after = refusal.response.headers.get("Retry-After", "").strip()
    retry_date = parsedate_tz(retry_after)
    if retry_after.isdecimal():
        asked.append(float(retry_after))
    elif retry_date:
        asked.append(max(0, mktime_tz(retry_date) - time.time()))
    return max(asked, default=None)


def _seconds_to_wait(state: "RetryCallState") -> float:
    assert state.outcome
    refusal = _refusal_in(state.outcome.exception())
    assert refusal is not None
    asked = _seconds_asked(refusal)
    if asked is None:
        return 2.0 ** (state.attempt_number - 1)
    return asked + 1  # The hub's seconds are rounded.


def _gives_up(state: "RetryCallState") -> bool:
    if state.attempt_number >= _ATTEMPTS:
        return True
    return state.idle_for + _seconds_to_wait(state) > _MOST_SECONDS_TO_WAIT


def _announce_wait(state: "RetryCallState") -> None:
    logging.getLogger(__name__).warning(
        "Hugging Face limits the rate of requests. Waiting %.0f s.", _seconds_to_wait(state)
    )


def _explained(repo: str, file: str | None, error: Exception) -> PerfbisectError:
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

    if isinstance(error, HFValidationError):
        return BadInput(f"Hugging Face has no repository {repo}. Check the name.")
    refusal = _refusal_in(error)
    if refusal is not None:
        explanation = _lack_of_access(repo, refusal) or _lack_of_content(repo, file, refusal)
        if explanation:
            return explanation
    cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
    first_line = str(cause).strip().partition("\n")[0]
    return Unreachable(
        f"Cannot get {repo} from Hugging Face ({first_line}). "
        "Check the network and run this again, or give a downloaded file's path."
    )


def _lack_of_access(repo: str, refusal: "HfHubHTTPError") -> PerfbisectError | None:
    """Explain a refusal that is due to the rate limit, a gate or the token."""
    from huggingface_hub.errors import GatedRepoError

    status = refusal.response.status_code
    token = _token_in_use()
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        seconds = _seconds_asked(refusal)
        when = f"in {seconds:.0f} s" if seconds else "later"
        advice = "" if token else ", or set HF_TOKEN for a higher limit"
        return Unreachable(f"Hugging Face's rate limit is reached (429). Run this again {when}{advice}.")
    if isinstance(refusal, GatedRepoError):
        return BadInput(f"{repo} is gated. {_way_through_gate(status, token)}")
    if status == HTTPStatus.UNAUTHORIZED and token:
        return BadInput(
            f"Hugging Face rejects {token} (401): it is wrong or has expired. Replace or remove it."
        )
    if status == HTTPStatus.UNAUTHORIZED:
        # It answers alike for a private and a missing repository, so as not to tell which ones exist.
        return BadInput(
            f"Hugging Face wants a token for {repo} (401), and none is set. "
            "If the repository is private, set HF_TOKEN; otherwise check its name."
        )
    if status == HTTPStatus.FORBIDDEN:
        advice = f"Check what {token} may read" if token else "No token is set; it may need HF_TOKEN"
        headers = refusal.response.headers
        reason = headers.get("X-Error-Message", "")[:200].rstrip(".") or headers.get("X-Error-Code")
        if reason:
            return BadInput(f"Hugging Face forbids access to {repo} (403: {reason}). {advice}.")
        return Unreachable(f"Access to {repo} is forbidden (403), by Hugging Face or a proxy. {advice}.")
    return None


def _lack_of_content(repo: str, file: str | None, refusal: "HfHubHTTPError") -> BadInput | None:
    """Explain a refusal that is due to a missing file, branch or repository."""
    from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError

    if file and isinstance(refusal, EntryNotFoundError):
        return BadInput(f"{repo} has no file {file}. Check the name in its file list.")
    if isinstance(refusal, RevisionNotFoundError):
        return BadInput(f"{repo} has no branch main. Download the model, and give its path.")
    has_no_listing = not file and refusal.response.status_code == HTTPStatus.NOT_FOUND
    if has_no_listing or isinstance(refusal, RepositoryNotFoundError):
        token = _token_in_use()
        advice = f"{token} must be allowed to read it" if token else "set HF_TOKEN"
        return BadInput(
            f"Hugging Face has no repository {repo}. Check the name; for a private one, {advice}."
        )
    return None


def _way_through_gate(status: int, token: str | None) -> str:
    if not token:
        return "Accept its terms on Hugging Face, and set HF_TOKEN."
    if status == HTTPStatus.UNAUTHORIZED:
        return f"Hugging Face rejects {token} (401): it is wrong or has expired. Replace it."
    return (
        f"The account of {token} has no access yet. Accept the terms on Hugging Face, or wait for approval."
    )


def _token_in_use() -> str | None:
    """Return a phrase for the token that is sent, or None if none is sent."""
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if "authorization" not in build_hf_headers():
        return None
    return "the token in HF_TOKEN" if os.environ.get("HF_TOKEN") else "your saved token"
