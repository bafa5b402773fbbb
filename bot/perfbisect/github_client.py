"""The connection to GitHub's API, and the only place where requests to it are retried."""

import json
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeVar
from urllib.parse import urlencode, urljoin, urlsplit

import requests
from github import Auth, Github, GithubException, RateLimitExceededException
from requests.utils import parse_header_links
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential_jitter

from perfbisect.config import api_url
from perfbisect.errors import PerfbisectError
from perfbisect.system.secrets import hide

T = TypeVar("T")

ATTEMPTS = 6
BACKOFF = wait_exponential_jitter(max=30, jitter=0.5)
SECONDS_BETWEEN_WRITES = 1.0
_PAGE_SIZE = 100
_LONGEST_WAIT_SECONDS = 15 * 60
_UNNAMED_LIMIT_SECONDS = 60  # GitHub advises this wait for a rate limit that names no time.
_PUBLISHED_FIELDS = ("title", "body")  # People read these fields of an issue or a comment.
_REDIRECTS = (302, 307, 308)  # PyGithub follows only 301, and hands these on as if they were answers.
_MOST_REDIRECTS = 5


class ApiError(PerfbisectError):
    """A request failed for good.

    It was `refused` if the server said no and would do so again. `server_message` has the server's own words.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        *,
        refused: bool = False,
        is_rate_limit: bool = False,
        server_message: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.refused = refused
        self.is_rate_limit = is_rate_limit
        self.server_message = server_message


class GitHubClient:
    """A client of the server that GITHUB_API_URL names.

    `get` and `download` are complete requests. The methods that send anything else are for use inside `call`,
    so that the caller decides what has to be repeated together.
    """

    def __init__(self, token: str | None) -> None:
        self._url = api_url()
        self.host = urlsplit(self._url).netloc
        github = Github(
            base_url=self._url,
            auth=Auth.Token(token) if token else None,
            retry=None,  # PyGithub's own retry repeats a POST, which duplicates comments.
            seconds_between_requests=None,
            seconds_between_writes=SECONDS_BETWEEN_WRITES,
        )
        self._requester = github.requester
        self._limited_until = 0.0

    def seconds_limited(self) -> float:
        """Return the seconds until the last rate limit is over, or 0 if there is none."""
        return max(0.0, self._limited_until - time.monotonic())

    def get(self, path: str, attempts: int = ATTEMPTS) -> dict[str, Any]:
        """Return the JSON object at a path of the API, or raise `ApiError`."""
        return self.call(lambda: self.send("GET", path), attempts)

    def download(self, path: str, most_bytes: int) -> bytes:
        """Return the start of a file that the API redirects to, or raise `ApiError`."""
        return self.call(lambda: self._download(path, most_bytes))

    def call(self, request: Callable[[], T], attempts: int = ATTEMPTS) -> T:
        """Run `request`, which must be safe to repeat, until it works. Raise `ApiError` if it does not."""

        def is_hopeless(state: RetryCallState) -> bool:
            waited = time.monotonic() - state.start_time
            return state.attempt_number >= attempts or waited + self.seconds_limited() > _LONGEST_WAIT_SECONDS

        if self.seconds_limited() > _LONGEST_WAIT_SECONDS:
            raise self._rate_limit_error(None)
        retrying = Retrying(
            retry=retry_if_exception(_is_temporary), stop=is_hopeless, wait=BACKOFF, reraise=True
        )
        try:
            return retrying(lambda: self._attempt(request))
        except GithubException as error:
            raise self._error_for(error) from error
        except requests.RequestException as error:
            raise ApiError(f"Cannot reach {self.host} ({type(error).__name__}).") from error
        except RuntimeError as error:
            # PyGithub refuses a 301 to another host, and Gitea's, which names no host.
            raise ApiError(
                f"{self.host} redirects in a way that cannot be followed. "
                "If the repository was renamed, give its present name. Otherwise check GITHUB_API_URL.",
                refused=True,
            ) from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ApiError(
                f"{self.host} answered, but not as GitHub's API does. "
                "A sign-in page or a proxy may be in the way."
            ) from error

    def send(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Make one request, and return its JSON object. Unlike PyGithub, take no web page for a success."""
        if body is not None:
            body = {name: hide(value) if name in _PUBLISHED_FIELDS else value for name, value in body.items()}
        _, reply = self._request(method, path, body)
        if reply is None:
            return {}
        if not isinstance(reply, dict):
            raise ValueError("The reply is no JSON object.")
        return reply

    def linked_items(self, path: str, **filters: str) -> Iterator[dict[str, Any]]:
        """Yield each item of a listing whose pages link to the next one.

        GitHub refuses page numbers in a long listing, so the cursor in that link is needed.
        Only the query is taken from the link, so that the token goes nowhere else.
        """
        query: str | None = urlencode({**filters, "per_page": _PAGE_SIZE})
        asked = set()
        while query and query not in asked:
            asked.add(query)
            headers, items = self._request("GET", f"{path}?{query}")
            if not isinstance(items, list):
                raise ValueError("The reply is no JSON list.")
            yield from items
            query = _query_of_next_page(headers)

    def counted_items(self, path: str, key: str, page_size: int = _PAGE_SIZE) -> list[dict[str, Any]]:
        """Return all items of a listing whose pages hold them under `key`, beside their total count."""
        items: list[dict[str, Any]] = []
        for page in count(1):
            reply = self.send("GET", f"{path}?per_page={page_size}&page={page}")
            if not reply[key]:
                break
            items += reply[key]
            if len(items) >= reply["total_count"]:
                break
        return items

    def _attempt(self, request: Callable[[], T]) -> T:
        time.sleep(self.seconds_limited())
        try:
            return request()
        except GithubException as error:
            seconds = _rate_limit_seconds(error)
            if seconds is not None:
                self._limited_until = time.monotonic() + seconds
            raise

    def _request(self, method: str, path: str, body: object = None) -> tuple[dict[str, Any], object]:
        """Return the reply's headers and JSON. GitHub redirects each write to a renamed repository."""
        for _ in range(_MOST_REDIRECTS):
            status, headers, text = self._requester.requestJson(method, path, input=body)
            if status >= 400:
                raise self._requester.createException(status, headers, _error_details(text))
            if status not in _REDIRECTS:
                return headers, json.loads(text or "null")
            address = urljoin(self._url + path, headers["location"])
            if not address.lower().startswith(f"{self._url.lower()}/"):
                raise ApiError(
                    f"{self.host} redirects to an address outside its API, where the token is not sent. "
                    "Check GITHUB_API_URL. A sign-in page or a proxy may be in the way.",
                    status,
                    refused=True,
                )
            path = address[len(self._url) :]
        raise ApiError(f"{self.host} redirects in a circle. Check GITHUB_API_URL.", status, refused=True)

    def _download(self, path: str, most_bytes: int) -> bytes:
        headers, _ = self._requester.requestJsonAndCheck("GET", path)
        # The address is signed, and on another host, so it gets no token.
        with requests.get(headers["location"], timeout=60, stream=True) as reply:
            reply.raise_for_status()
            content = bytearray()
            for chunk in reply.iter_content(1 << 20):
                content += chunk
                if len(content) >= most_bytes:
                    break
        return bytes(content[:most_bytes])

    def _error_for(self, error: GithubException) -> ApiError:
        if _rate_limit_seconds(error) is not None:
            return self._rate_limit_error(error.status)
        server_message = ""
        if isinstance(error.data, dict) and error.data.get("message"):
            server_message = str(error.data["message"])[:200]
        message = f"{self.host} answered {error.status}"
        if server_message:
            message += f" ({server_message})"
        refused = not _is_temporary(error)
        return ApiError(f"{message}.", error.status, refused=refused, server_message=server_message)

    def _rate_limit_error(self, status: int | None) -> ApiError:
        message = f"The rate limit of {self.host} is spent for another {self.seconds_limited():.0f} s."
        return ApiError(message, status, is_rate_limit=True)


def _query_of_next_page(headers: dict[str, Any]) -> str | None:
    for link in parse_header_links(headers.get("link", "")):
        if link.get("rel") == "next":
            return urlsplit(link["url"]).query
    return None


def _error_details(text: str) -> dict[str, Any]:
    """Return the JSON object of an error. A proxy's error is a web page, which has none."""
    try:
        details = json.loads(text)
    except ValueError:
        return {}
    return details if isinstance(details, dict) else {}


def _rate_limit_seconds(error: GithubException) -> float | None:
    """Return how long the server asks to be left alone, or None if the error is no rate limit."""
    headers = error.headers or {}
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if error.status not in (403, 429):
        return None
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(0.0, int(headers["x-ratelimit-reset"]) - time.time())
    if error.status == 429 or isinstance(error, RateLimitExceededException):
        return _UNNAMED_LIMIT_SECONDS
    return None


def _is_temporary(error: BaseException) -> bool:
    if isinstance(error, GithubException):
        return error.status >= 500 or _rate_limit_seconds(error) is not None
    return isinstance(error, requests.RequestException)
