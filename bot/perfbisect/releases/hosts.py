"""The places that hold releases: GitHub, a mirror of it, or a folder."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

import requests
from pydantic import BaseModel, ValidationError

from perfbisect.config import PUBLIC_API, api_url, users_token
from perfbisect.errors import BadInput
from perfbisect.system.secrets import without_credentials

TIMEOUT = 30  # seconds of silence
_NO_HEAD = (405, 501)
_GITHUB = re.compile(r"https://(?:www\.)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git|/releases)?/?", re.IGNORECASE)


@dataclass(frozen=True)
class Asset:
    name: str
    places: Sequence[str | Path]  # to try in turn
    sha256: str | None = None
    is_listed: bool = False  # or else its name is a guess
    may_be_hidden: bool = False  # its host may answer 403 for what it lacks, as object stores do


class ReleaseHost(ABC):
    name: str  # as a report may show it
    _is_unreachable = False  # so that stored releases serve without a wait for each

    @abstractmethod
    def assets(self, tag: str, usual_names: Sequence[str], notify: Callable[[str], None]) -> list[Asset]:
        """Those of one release. Where they cannot be listed, those that it may have."""

    @abstractmethod
    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        """Return those that a release may have under these names, at no cost to a rate limit."""

    def revision(self, tag: str, name: str) -> str | None:
        """Return what changes when that file is replaced: empty if nothing does, None if out of reach."""
        for place in (place for asset in self.named(tag, [name]) for place in asset.places):
            if isinstance(place, Path):
                found = place.stat()
                return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
            if self._is_unreachable:
                return None
            try:
                reply = requests.head(place, allow_redirects=True, timeout=TIMEOUT)
            except requests.RequestException:
                self._is_unreachable = True
                return None
            if reply.ok or reply.status_code in _NO_HEAD:
                return _revision_in(reply) if reply.ok else ""
        return None


def _revision_in(reply: requests.Response) -> str:
    mark = reply.headers.get("ETag") or reply.headers.get("Last-Modified")
    return f"{mark} {reply.headers.get('Content-Length')}" if mark else ""


def open_host(source: str) -> ReleaseHost:
    source = source.strip()
    if repository := _GITHUB.fullmatch(source):
        return GitHub(repository[1])
    if re.match(r"https?://[^/]", source):
        return Mirror(source.rstrip("/"))
    folder = Path(url2pathname(urlsplit(source).path) if source.startswith("file:") else source).expanduser()
    if not folder.is_dir():
        raise BadInput(
            f"project.releases is {without_credentials(source)}, which is neither a folder nor an address "
            "that starts with https://."
        )
    return Folder(folder)


def _is_unique(name: str, tag: str) -> bool:
    """Whether all releases' files can lie side by side under such names. A runtime serves them all."""
    return f"-{tag}-" in name or name.startswith("cudart-")


class Folder(ReleaseHost):
    name = "the folder that project.releases names"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def assets(self, tag: str, usual_names: Sequence[str], notify: Callable[[str], None]) -> list[Asset]:
        loose = [path for path in self._folder.iterdir() if _is_unique(path.name, tag)]
        return [
            Asset(path.name, [path], is_listed=True) for path in (*loose, *(self._folder / tag).glob("*"))
        ]

    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        listed = {asset.name: asset for asset in self.assets(tag, names, lambda _: None)}
        return [listed[name] for name in names if name in listed]


class Mirror(ReleaseHost):
    name = "the mirror that project.releases names"

    def __init__(self, url: str) -> None:
        self._url = url

    def assets(self, tag: str, usual_names: Sequence[str], notify: Callable[[str], None]) -> list[Asset]:
        return self.named(tag, usual_names)

    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        folders = f"{self._url}/{quote(tag)}", self._url
        return [
            Asset(
                name,
                [f"{folder}/{name}" for folder in folders[: 1 + _is_unique(name, tag)]],
                may_be_hidden=True,
            )
            for name in names
        ]


class _Listed(BaseModel):
    name: str
    browser_download_url: str
    state: str = "uploaded"
    digest: str | None = None  # of those uploaded from June 2025


class _Release(BaseModel):
    assets: list[_Listed]


class GitHub(ReleaseHost):
    """One request for each release that is fetched. Without a token, the API allows 60 an hour."""

    def __init__(self, repository: str) -> None:
        self.name, self._api = repository, api_url()
        server = "https://github.com" if self._api == PUBLIC_API else re.sub(r"/api/v\d$", "", self._api)
        self._downloads = f"{server}/{repository}/releases/download"
        self._obstacle: str | None = None

    def assets(self, tag: str, usual_names: Sequence[str], notify: Callable[[str], None]) -> list[Asset]:
        if not self._obstacle and (listed := self._listed(tag)) is not None:
            return listed
        # The downloads themselves have no rate limit.
        notify(f"Some releases were fetched by their usual names, with no digest to check. {self._obstacle}")
        return self.named(tag, usual_names)

    def named(self, tag: str, names: Sequence[str]) -> list[Asset]:
        return [Asset(name, [f"{self._downloads}/{quote(tag)}/{name}"]) for name in names]

    def _listed(self, tag: str) -> list[Asset] | None:
        token, host = users_token(), urlsplit(self._api).netloc
        headers = {"Accept": "application/vnd.github+json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        url = f"{self._api}/repos/{self.name}/releases/tags/{quote(tag, safe='')}"
        try:
            reply = requests.get(url, headers=headers, timeout=TIMEOUT)
            if reply.status_code == 404:
                return []
            if reply.ok:
                listed = _Release.model_validate_json(reply.content).assets
                return [_asset(each) for each in listed if each.state == "uploaded"]
        except requests.RequestException as error:
            self._obstacle = f"{host} could not be reached ({type(error).__name__})."
        except ValidationError:
            self._obstacle = f"{host} did not answer as GitHub's API does."
        else:
            self._obstacle = f"{host} answered {reply.status_code}."
            if reply.status_code in (403, 429):
                self._obstacle = f"The rate limit of {host} is spent." + " GITHUB_TOKEN raises it." * (
                    not token
                )
        return None


def _asset(listed: _Listed) -> Asset:
    kind, _, digest = (listed.digest or "").partition(":")
    return Asset(
        listed.name, [listed.browser_download_url], digest.lower() if kind == "sha256" else None, True
    )
