"""Finds the assets of a release on GitHub, on a mirror or in a folder, and downloads them.

Every run imports this module, so the libraries for HTTP are imported only where a request is made.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

import tenacity
from pydantic import BaseModel, ValidationError

from perfbisect.config import PUBLIC_API, api_url, users_token
from perfbisect.digest import digest, file_hash
from perfbisect.errors import BadInput, Broken, MachineFailure
from perfbisect.quantities import format_size
from perfbisect.system.home import downloads
from perfbisect.system.ledger import delete, own_folder, own_folder_like
from perfbisect.system.locks import locked
from perfbisect.system.receipts import DOWNLOAD_FILES
from perfbisect.system.secrets import without_credentials
from perfbisect.system.shell import Budget

if TYPE_CHECKING:
    from requests import Response

BACKOFF = tenacity.wait_exponential(max=8)
_MAX_BYTES = 4 * 1024**3  # This is twice what GitHub allows.
_TIMEOUT = 30  # seconds of silence
_ATTEMPTS = 4
_CHUNK_BYTES = 64 * 1024
_ABSENT = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_HEAD_UNSUPPORTED = (HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_GITHUB = re.compile(r"https://(?:www\.)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git|/releases)?/?", re.IGNORECASE)

Notify = Callable[[str], None]  # It shows the user a text.


@dataclass(frozen=True)
class Asset:
    """One file of a release."""

    name: str
    places: Sequence[str | Path]  # the URLs or files to try in turn
    sha256: str | None = None
    is_listed: bool = False  # If its host did not list it, its name is a guess.
    may_be_hidden: bool = False  # Its host may answer 403 for what it lacks, as object stores do.


class ReleaseHost(ABC):
    """A place that holds a project's releases."""

    name: str  # what a report calls it
    _is_unreachable = False  # Once it is, stored releases serve without a wait for each.

    def assets(self, tag: str, usual_names: Sequence[str], notify: Notify) -> list[Asset]:
        """Return the assets of a release. Where they cannot be listed, return those that it may have."""
        return self.named(tag, usual_names)

    @abstractmethod
    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        """Return the assets that a release may have under these names, at no cost to a rate limit."""

    def revision(self, tag: str, name: str) -> str | None:
        """Return a text that changes when the asset is replaced.

        It is empty if the host gives no such sign, and None if the asset is out of reach.
        """
        for asset in self.named(tag, [name]):
            for place in asset.places:
                revision = self._revision_at(place)
                if revision is not None:
                    return revision
        return None

    def _revision_at(self, place: str | Path) -> str | None:
        import requests

        if isinstance(place, Path):
            status = place.stat()
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if self._is_unreachable:
            return None
        try:
            reply = requests.head(place, allow_redirects=True, timeout=_TIMEOUT)
        except requests.RequestException:
            self._is_unreachable = True
            return None
        if reply.status_code in _HEAD_UNSUPPORTED:
            return ""
        if not reply.ok:
            return None
        validator = _validator(reply)
        return f"{validator} {reply.headers.get('Content-Length')}" if validator else ""


def _validator(reply: "Response") -> str:
    """Return the ETag or the time by which a server tells versions of a file apart, or an empty string."""
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")


def open_host(address: str) -> ReleaseHost:
    """Return the host for a value of `project.releases`. Raise `BadInput` if it names none."""
    from urllib.request import url2pathname

    address = address.strip()
    if repository := _GITHUB.fullmatch(address):
        return _GitHubHost(repository[1])
    if re.match(r"https?://[^/]", address):
        return _MirrorHost(address.rstrip("/"))
    path = url2pathname(urlsplit(address).path) if address.startswith("file:") else address
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise BadInput(
            f"project.releases is {without_credentials(address)}, which is neither a folder nor an address "
            "that starts with https://."
        )
    return _FolderHost(folder)


def _needs_no_folder(name: str, tag: str) -> bool:
    """Return whether a file can lie beside other releases' files: it has its tag, or it serves them all."""
    return f"-{tag}-" in name or name.startswith("cudart-")


class _FolderHost(ReleaseHost):
    name = "the folder that project.releases names"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def assets(self, tag: str, usual_names: Sequence[str], notify: Notify) -> list[Asset]:
        return self._list(tag)

    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        listed = {asset.name: asset for asset in self._list(tag)}
        return [listed[name] for name in names if name in listed]

    def _list(self, tag: str) -> list[Asset]:
        files = [path for path in self._folder.iterdir() if _needs_no_folder(path.name, tag)]
        files += (self._folder / tag).glob("*")
        return [Asset(file.name, [file], is_listed=True) for file in files]


class _MirrorHost(ReleaseHost):
    name = "the mirror that project.releases names"

    def __init__(self, url: str) -> None:
        self._url = url

    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        assets = []
        for name in names:
            urls = [f"{self._url}/{quote(tag)}/{name}"]
            if _needs_no_folder(name, tag):
                urls.append(f"{self._url}/{name}")
            assets.append(Asset(name, urls, may_be_hidden=True))
        return assets


class _ListedAsset(BaseModel):
    """An asset as GitHub's API describes it."""

    name: str
    browser_download_url: str
    state: str = "uploaded"
    digest: str | None = None  # Only those uploaded from June 2025 have one.

    def as_asset(self) -> Asset:
        algorithm, _, value = (self.digest or "").partition(":")
        sha256 = value.lower() if algorithm == "sha256" else None
        return Asset(self.name, [self.browser_download_url], sha256, is_listed=True)


class _ListedRelease(BaseModel):
    assets: list[_ListedAsset]


class _GitHubHost(ReleaseHost):
    """It asks the API once for each release that is fetched. Without a token, the API allows 60 an hour."""

    def __init__(self, repository: str) -> None:
        self.name = repository
        self._api = api_url()
        server = "https://github.com" if self._api == PUBLIC_API else re.sub(r"/api/v\d$", "", self._api)
        self._downloads = f"{server}/{repository}/releases/download"
        self._obstacle: str | None = None  # a sentence on why the API is no longer asked

    def assets(self, tag: str, usual_names: Sequence[str], notify: Notify) -> list[Asset]:
        if not self._obstacle:
            listed = self._list(tag)
            if listed is not None:
                return listed
        # The downloads themselves have no rate limit.
        notify(f"Some releases were fetched by their usual names, with no digest to check. {self._obstacle}")
        return self.named(tag, usual_names)

    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        return [Asset(name, [f"{self._downloads}/{quote(tag)}/{name}"]) for name in names]

    def _list(self, tag: str) -> list[Asset] | None:
        """Return the release's assets as the API lists them. If it does not, note why and return None."""
        from perfbisect.github_client import ApiError, GitHubClient

        token = users_token()
        client = GitHubClient(token)
        try:
            reply = client.get(f"/repos/{self.name}/releases/tags/{quote(tag, safe='')}", attempts=1)
            listed = _ListedRelease.model_validate(reply).assets
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return []
            self._obstacle = str(error)
            if error.is_rate_limit and not token:
                self._obstacle += " GITHUB_TOKEN raises it."
            return None
        except ValidationError:
            self._obstacle = f"{client.host} did not answer as GitHub's API does."
            return None
        return [asset.as_asset() for asset in listed if asset.state == "uploaded"]


@contextmanager
def fetched(asset: Asset, budget: Budget, show_progress: Notify) -> Iterator[Path | None]:
    """Yield the asset's whole file, which lasts as long as the block, or None if none of its places has it.

    Unless the file turns out to be `Broken`, what was fetched of it stays after an error, for the next try.
    """
    for place in asset.places:
        if isinstance(place, Path):
            yield place
            return
        folder = own_folder_like(downloads() / digest(place, asset.sha256), DOWNLOAD_FILES)
        with locked(folder, lambda _: budget.check()):
            own_folder(folder, DOWNLOAD_FILES)  # Another run may have finished with it meanwhile.
            download = _Download(asset, place, folder, budget, show_progress)
            try:
                is_there = download.complete()
                if is_there:
                    yield download.file
            except Broken:
                delete(folder)
                raise
            delete(folder)
        if is_there:
            return
    yield None


class _Download:
    """The download of one URL into a folder."""

    def __init__(self, asset: Asset, url: str, folder: Path, budget: Budget, show_progress: Notify) -> None:
        self._asset = asset
        self._url = url
        self._budget = budget
        self._show_progress = show_progress
        self.file = folder / "file"
        self._validator_file = folder / "revision"

    def complete(self) -> bool:
        """Fetch what is missing of the file, and check it. Return whether the server has it."""
        for _ in range(2):  # The second time is from the start, as the part on disk may be what is wrong.
            if not self._fetch_with_retries():
                return False
            if self._asset.sha256 is None or self._asset.sha256 == file_hash(self.file):
                return True
            self.file.unlink()
        raise Broken(f"{self._asset.name} does not match the SHA-256 that GitHub gives for it")

    def _fetch_with_retries(self) -> bool:
        """Return what `_fetch_rest` does, trying again after an error of the network."""
        import requests

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(requests.RequestException),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=BACKOFF,
            reraise=True,
        )
        try:
            return retrying(self._fetch_rest)
        except requests.RequestException as error:
            cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
            raise MachineFailure(
                f"Cannot download {self._asset.name} from {urlsplit(self._url).hostname} ({cause}). Check "
                "the connection, or name a mirror in project.releases. The same command goes on from here."
            ) from error

    def _fetch_rest(self) -> bool:
        """Make one request for the rest of the file, and return whether the server has it."""
        import requests

        self._budget.check()
        done = self.file.stat().st_size if self.file.exists() else 0
        with requests.get(self._url, headers=self._headers(done), stream=True, timeout=_TIMEOUT) as reply:
            status = reply.status_code
            if status in _ABSENT or (status == HTTPStatus.FORBIDDEN and self._asset.may_be_hidden):
                return False
            if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and done:
                self.file.unlink()
                return self._fetch_rest()
            reply.raise_for_status()
            self._validator_file.write_text(_validator(reply), "utf-8")
            is_whole = self._save(reply, done if status == HTTPStatus.PARTIAL_CONTENT else 0)
        if not is_whole:
            raise requests.ConnectionError
        return True

    def _headers(self, done: int) -> dict[str, str]:
        headers = {"Accept-Encoding": "identity"}
        if done:
            headers["Range"] = f"bytes={done}-"
            validator = self._validator_file.read_text("utf-8") if self._validator_file.exists() else ""
            if validator:
                # If the file has been replaced since, the server then sends all of the new one.
                headers["If-Range"] = validator
        return headers

    def _save(self, reply: "Response", done: int) -> bool:
        """Write the reply's body after the file's first `done` bytes, and return whether all of it came."""
        length = reply.headers.get("Content-Length", "")
        total = done + int(length) if length.isdecimal() else 0
        with self.file.open("ab" if done else "wb") as file:
            for chunk in reply.iter_content(_CHUNK_BYTES):
                done += file.write(chunk)
                if max(done, total) > _MAX_BYTES:
                    raise Broken(f"{self._asset.name} is over {_MAX_BYTES >> 30} GiB")
                if total:
                    self._show_progress(f"{done / total:.0%} of {format_size(total)}")
                else:
                    self._show_progress(format_size(done))
                self._budget.check()
        return done >= total
