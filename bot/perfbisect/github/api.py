"""The connection to GitHub, and the only place where requests are retried."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import urlencode, urljoin, urlsplit

from github import Auth, Github, GithubException, RateLimitExceededException
from requests import RequestException
from requests.utils import parse_header_links
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential_jitter

from perfbisect.config import api_url
from perfbisect.errors import PerfbisectError
from perfbisect.system.secrets import hide

T = TypeVar("T")
_PUBLISHED = ("title", "body")  # the fields of an issue or a comment that people read
ATTEMPTS = 6
PAGE = 100
LONGEST_WAIT = 15 * 60
UNNAMED_LIMIT_WAIT = 60  # GitHub's advice for a rate limit that names no time
BACKOFF = wait_exponential_jitter(max=30, jitter=0.5)
SECONDS_BETWEEN_WRITES = 1.0
_REDIRECTS = (302, 307, 308)  # PyGithub follows only 301, and hands these on as if they were answers
_MOST_REDIRECTS = 5


class ApiError(PerfbisectError):
    """A request failed for good. `refused`: the server said no, and would again."""

    def __init__(self, message: str, status: int | None = None, *, refused: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.refused = refused


class GitHubClient:
    def __init__(self, token: str | None) -> None:
        self.host = urlsplit(api_url()).netloc
        # PyGithub's own retry repeats a POST, which duplicates comments.
        self.github = Github(
            base_url=api_url(),
            auth=Auth.Token(token) if token else None,
            retry=None,
            seconds_between_requests=None,
            seconds_between_writes=SECONDS_BETWEEN_WRITES,
        )
        self._quiet_until = 0.0

    def quiet_for(self) -> float:
        """Seconds until the last rate limit is over."""
        return max(0.0, self._quiet_until - time.monotonic())

    def send(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """One request, for use inside `call`. Unlike PyGithub, it takes no web page for a success."""
        if isinstance(body, dict):
            body = {name: hide(value) if name in _PUBLISHED else value for name, value in body.items()}
        _, reply = self._request(method, path, body)
        if reply is not None and not isinstance(reply, dict):
            raise ValueError("The reply is no JSON object.")
        return reply or {}

    def listed(self, path: str, **filters: str) -> Iterator[dict[str, Any]]:
        """Yield each item of a listing, for use inside `call`.

        GitHub refuses page numbers in a long listing, so the cursor in its link to the next page is needed.
        Only the query is taken from that link, so that the token goes nowhere else.
        """
        query: str | None = urlencode({**filters, "per_page": PAGE})
        asked = set()
        while query and query not in asked:
            asked.add(query)
            headers, items = self._request("GET", f"{path}?{query}")
            if not isinstance(items, list):
                raise ValueError("The reply is no JSON list.")
            yield from items
            links = parse_header_links(headers.get("link", ""))
            query = next((urlsplit(link["url"]).query for link in links if link.get("rel") == "next"), None)

    def call(self, request: Callable[[], T], attempts: int = ATTEMPTS) -> T:
        """Run `request`, which must be safe to repeat."""

        def attempt() -> T:
            time.sleep(self.quiet_for())
            try:
                return request()
            except GithubException as error:
                if (wait := _limit_wait(error)) is not None:
                    self._quiet_until = time.monotonic() + wait
                raise

        def hopeless(state: RetryCallState) -> bool:
            waited = time.monotonic() - state.start_time
            return state.attempt_number >= attempts or waited + self.quiet_for() > LONGEST_WAIT

        if self.quiet_for() > LONGEST_WAIT:
            raise ApiError(self._limit_message())
        retrying = Retrying(retry=retry_if_exception(_may_pass), stop=hopeless, wait=BACKOFF, reraise=True)
        try:
            return retrying(attempt)
        except GithubException as error:
            if _limit_wait(error) is not None:
                raise ApiError(self._limit_message(), error.status) from error
            said = error.data.get("message") if isinstance(error.data, dict) else None
            message = f"{self.host} answered {error.status}" + (f" ({str(said)[:200]})" if said else "")
            raise ApiError(f"{message}.", error.status, refused=not _may_pass(error)) from error
        except RequestException as error:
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

    def _request(self, method: str, path: str, body: object = None) -> tuple[dict[str, Any], object]:
        """Return the reply's headers and JSON. GitHub redirects each write to a renamed repository."""
        requester = self.github.requester
        for _ in range(_MOST_REDIRECTS):
            status, headers, text = requester.requestJson(method, path, input=body)
            if status >= 400:
                raise requester.createException(status, headers, _error_details(text))
            if status not in _REDIRECTS:
                return headers, json.loads(text or "null")
            address = urljoin(api_url() + path, headers["location"])
            if not address.lower().startswith(f"{api_url().lower()}/"):
                raise ApiError(
                    f"{self.host} redirects to an address outside its API, where the token is not sent. "
                    "Check GITHUB_API_URL. A sign-in page or a proxy may be in the way.",
                    status,
                    refused=True,
                )
            path = address[len(api_url()) :]
        raise ApiError(f"{self.host} redirects in a circle. Check GITHUB_API_URL.", status, refused=True)

    def _limit_message(self) -> str:
        return f"The rate limit of {self.host} is spent for another {self.quiet_for():.0f} s."


def _error_details(text: str) -> dict[str, Any]:
    """A proxy's error is a web page, which has no details."""
    try:
        details = json.loads(text)
    except ValueError:
        return {}
    return details if isinstance(details, dict) else {}


def _limit_wait(error: GithubException) -> float | None:
    """How long the server asks to be left alone. None if this is no rate limit."""
    headers = error.headers or {}
    if headers.get("retry-after", "").isdecimal():
        return float(headers["retry-after"])
    if error.status not in (403, 429):
        return None
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdecimal():
        return max(0.0, int(headers["x-ratelimit-reset"]) - time.time())
    limited = error.status == 429 or isinstance(error, RateLimitExceededException)
    return UNNAMED_LIMIT_WAIT if limited else None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, GithubException):
        return error.status >= 500 or _limit_wait(error) is not None
    return isinstance(error, RequestException)
