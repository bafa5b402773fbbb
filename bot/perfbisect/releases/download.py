"""Fetch one asset. What an earlier try fetched of it is kept, and not fetched again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import requests
import tenacity

from perfbisect.digest import digest, file_hash
from perfbisect.errors import Broken, MachineFailure
from perfbisect.quantities import format_size
from perfbisect.releases.hosts import TIMEOUT, Asset
from perfbisect.system.budget import Budget
from perfbisect.system.home import downloads
from perfbisect.system.ledger import delete, own_folder, own_folder_like
from perfbisect.system.locks import locked
from perfbisect.system.receipts import DOWNLOAD_FILES

MAX_BYTES = 4 * 1024**3  # twice what GitHub allows
BACKOFF = tenacity.wait_exponential(max=8)
_ATTEMPTS = 4
_CHUNK_BYTES = 64 * 1024
_ABSENT, _FORBIDDEN = (404, 410), 403

Count = Callable[[str], None]


@contextmanager
def fetched(asset: Asset, budget: Budget, count: Count) -> Iterator[Path | None]:
    """The whole file, for the length of the block. None if it is in none of its places."""
    for place in asset.places:
        if isinstance(place, Path):
            yield place
            return
        folder = own_folder_like(downloads() / digest(place, asset.sha256), DOWNLOAD_FILES)
        with locked(folder, lambda _: budget.check()):
            download = _Download(place, folder, budget, count)
            try:
                if download.complete(asset):
                    yield download.file
                    delete(folder)
                    return
            except Broken:
                delete(folder)
                raise
            delete(folder)
    yield None


class _Download:
    def __init__(self, url: str, folder: Path, budget: Budget, count: Count) -> None:
        self._url, self._budget, self._count = url, budget, count
        own_folder(folder, DOWNLOAD_FILES)  # another run may have finished with it meanwhile
        self.file, self._revision = folder / "file", folder / "revision"

    def complete(self, asset: Asset) -> bool:
        """Whether the server has it."""
        for _ in range(2):  # the second time from the start, as the part on disk may be what is wrong
            if not self._persistently(asset):
                return False
            if asset.sha256 in (None, file_hash(self.file)):
                return True
            self.file.unlink()
        raise Broken(f"{asset.name} does not match the SHA-256 that GitHub gives for it")

    def _persistently(self, asset: Asset) -> bool:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(requests.RequestException),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            wait=BACKOFF,
            reraise=True,
        )
        try:
            return retrying(self._fetch_rest, asset)
        except requests.RequestException as error:
            cause = type(error).__name__ if error.response is None else f"status {error.response.status_code}"
            raise MachineFailure(
                f"Cannot download {asset.name} from {urlsplit(self._url).hostname} ({cause}). Check the "
                "connection, or name a mirror in project.releases. The same command goes on from here."
            ) from error

    def _fetch_rest(self, asset: Asset) -> bool:
        self._budget.check()
        done = self.file.stat().st_size if self.file.exists() else 0
        headers: dict[str, str] = {"Accept-Encoding": "identity"}
        if done:
            headers["Range"] = f"bytes={done}-"
            # If the file has been replaced since, the server sends all of the new one.
            if self._revision.exists() and (revision := self._revision.read_text("utf-8")):
                headers["If-Range"] = revision
        with requests.get(self._url, headers=headers, stream=True, timeout=TIMEOUT) as reply:
            if reply.status_code in _ABSENT or (reply.status_code == _FORBIDDEN and asset.may_be_hidden):
                return False
            if reply.status_code == 416 and done:
                self.file.unlink()
                return self._fetch_rest(asset)
            reply.raise_for_status()
            self._revision.write_text(
                reply.headers.get("ETag", reply.headers.get("Last-Modified", "")), "utf-8"
            )
            self._save(reply, done if reply.status_code == 206 else 0, asset.name)
        return True

    def _save(self, reply: requests.Response, done: int, name: str) -> None:
        length = reply.headers.get("Content-Length", "")
        total = done + int(length) if length.isdecimal() else 0
        with self.file.open("ab" if done else "wb") as file:
            for chunk in reply.iter_content(_CHUNK_BYTES):
                done += file.write(chunk)
                if max(done, total) > MAX_BYTES:
                    raise Broken(f"{name} is over {MAX_BYTES >> 30} GiB")
                self._count(f"{done / total:.0%} of {format_size(total)}" if total else format_size(done))
                self._budget.check()
        if done < total:
            raise requests.ConnectionError
