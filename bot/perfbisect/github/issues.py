"""An issue or pull request: how people name it, its text, and our own comments on it."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from github import GithubException
from pydantic.dataclasses import dataclass

from perfbisect.config import api_url, users_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github_client import ATTEMPTS, ApiError, GitHubClient

_REPOSITORY = r"(?P<repository>[\w-][\w.-]*/(?!\.+[/#])[\w.-]+)"
_ISSUE_NAME = re.compile(rf"{_REPOSITORY}#(?P<number>[1-9]\d{{0,9}})", re.ASCII)
_ISSUE_URL = re.compile(
    rf"(?:https?://)?(?P<host>[^/\s]+)(?:/[\w.-]+)*?/{_REPOSITORY}"
    r"/(?:issues|pulls?)/(?P<number>[1-9]\d{0,9})(?:[/?#]\S*)?",
    re.ASCII,
)
_REPOSITORY_URL = re.compile(
    rf"(?:\w+://)?(?:[^/@\s]+@)?(?P<host>[\w.-]+(?::\d+(?=/))?)[:/]{_REPOSITORY}(?:/issues)?/?", re.ASCII
)
_LONGEST_URL = 500


def names_an_issue(text: str) -> bool:
    """Tell whether the text is OWNER/REPO#NUMBER or the URL of an issue."""
    return _match_issue(text) is not None


def parse_issue(text: str) -> tuple[str, int]:
    """Return the repository and the number of an issue, which must be on the token's server."""
    match = _match_issue(text)
    if not match:
        raise BadInput(f"--issue {text[:100]!r} is neither OWNER/REPO#NUMBER nor the URL of an issue.")
    if host := match.groupdict().get("host"):
        _check_host("issue", host)
    return match["repository"], int(match["number"])


def parse_repository(text: str) -> str:
    """Return OWNER/REPO from a repository's name or URL, which must be on the token's server."""
    name = text.rstrip("/")
    if re.fullmatch(_REPOSITORY, name, re.ASCII) and not name.endswith("/.."):
        return name.removesuffix(".git")
    match = _REPOSITORY_URL.fullmatch(text[:_LONGEST_URL])
    if not match:
        raise BadInput(f"--issues {text[:100]!r} is neither OWNER/REPO nor the URL of a repository.")
    _check_host("repository", match["host"])
    return match["repository"].removesuffix(".git")


def repository_at(url: str) -> str | None:
    """Return OWNER/REPO if the address is that of a repository on the token's server, or else None."""
    match = _REPOSITORY_URL.fullmatch(url[:_LONGEST_URL])
    if match and _is_the_server(match["host"]):
        return match["repository"].removesuffix(".git")
    return None


def _match_issue(text: str) -> re.Match[str] | None:
    return _ISSUE_NAME.fullmatch(text) or _ISSUE_URL.fullmatch(text[:_LONGEST_URL])


def _api_host() -> str:
    return urlsplit(api_url()).netloc.lower()


def _is_the_server(host: str) -> bool:
    return host.lower().removeprefix("www.") in (_api_host(), _api_host().removeprefix("api."))


def _check_host(what: str, host: str) -> None:
    if not _is_the_server(host):
        raise BadInput(
            f"That {what} is on {host}, but the token is for {_api_host()}. "
            "Set GITHUB_API_URL to that server's API (/api/v3 on GitHub Enterprise, /api/v1 on Gitea), "
            "and use a token of its own."
        )


def read_issue(name: str) -> tuple[str, str | None]:
    """Return what `issue_text` does, for an issue that the user has named. A public one needs no token."""
    repository, number = parse_issue(name)
    api = GitHubClient(users_token())
    try:
        return issue_text(api, repository, number)
    except ApiError as error:
        problem = f"Cannot read {repository}#{number}: {error}"
        other_way = "or save its text to a file and give that."
        if error.refused:
            raise BadInput(f"{problem} Check the name and GITHUB_TOKEN, {other_way}") from error
        raise PerfbisectError(f"{problem} Try later, {other_way}") from error


def issue_text(api: GitHubClient, repository: str, number: int) -> tuple[str, str | None]:
    """Return an issue's title and description as one text, and the day on which it was written.

    The comments are left out, since they tell of other people's versions.
    """
    issue = api.get(f"/repos/{repository}/issues/{number}", attempts=3)
    title = issue.get("title") or ""
    description = issue.get("body") or ""
    day = re.match(r"\d{4}-\d\d-\d\d", str(issue.get("created_at")))
    return f"# {title}\n\n{description}", day[0] if day else None


def own_login(api: GitHubClient) -> str | None:
    """Return the token's account, or None for a workflow's or an App's token, which may not ask for it."""
    try:
        return api.call(lambda: str(api.send("GET", "/user")["login"]), attempts=3)
    except ApiError as error:
        # Gitea refuses a person's token too if it lacks the scope, and says so.
        if error.refused and error.status in (403, 404) and "scope" not in error.server_message:
            return None
        raise


def marker(key: str) -> str:
    """Return the hidden line that starts our comment or issue with this key."""
    return f"<!-- perfbisect {key} -->"


@dataclass(frozen=True)
class Comment:
    id: int
    url: str
    body: str


class IssueThread:
    """The comments of one issue. Each of ours starts with a marker, so that no retry can make a second."""

    def __init__(self, api: GitHubClient, repository: str, number: int) -> None:
        self.api = api
        self.repository = repository
        self.number = number
        self._login = own_login(api)
        self._known: dict[str, Comment] = {}

    def __str__(self) -> str:
        return f"{self.repository}#{self.number}"

    def locate(self, attempts: int) -> None:
        """Check that the issue exists, and take the place that it has now: it may have been transferred."""

        def fetch() -> tuple[int, str]:
            issue = self.api.send("GET", f"{self._issues_path}/{self.number}")
            return issue["number"], issue.get("url") or ""

        number, url = self.api.call(fetch, attempts)
        if place := re.search(rf"/repos/([\w.-]+/[\w.-]+)/issues/{number}$", url):
            self.repository = place[1]
            self.number = number

    def own_comments(self) -> list[Comment]:
        """Return the comments of the token's own account, oldest first."""
        return self.api.call(self._list_own)

    def anyone_wrote(self, *keys: str) -> bool:
        """Tell whether a comment of any account has one of these keys."""
        markers = tuple(map(marker, keys))
        bodies = self.api.call(lambda: [comment.get("body") or "" for comment in self._comments()])
        return any(body.startswith(markers) for body in bodies)

    def write(self, key: str, text: str, attempts: int = ATTEMPTS) -> Comment:
        """Make the comment with this key say `text`, whether it exists, is new or was deleted."""
        return self.api.call(lambda: self._write(key, f"{marker(key)}\n{text}"), attempts)

    def react(self, comment_id: int, reaction: str) -> None:
        """Put a reaction, such as "eyes", on a comment."""
        path = f"{self._issues_path}/comments/{comment_id}/reactions"
        self.api.call(lambda: self.api.send("POST", path, {"content": reaction}), attempts=2)

    @property
    def _issues_path(self) -> str:
        return f"/repos/{self.repository}/issues"

    def _write(self, key: str, body: str) -> Comment:
        known = self._known.get(key) or self._find(key)
        if known is None:
            return self._create(key, body)
        try:
            # The path is made from the id, because Gitea's comments carry no address of their own.
            edited = self.api.send("PATCH", f"{self._issues_path}/comments/{known.id}", {"body": body})
            return Comment(edited["id"], known.url, body)
        except GithubException as error:
            if error.status != 404:
                raise
        # The comment was deleted, and another job may have replaced it already.
        del self._known[key]
        replacement = self._find(key)
        if replacement and replacement.id != known.id:
            return self._write(key, body)
        return self._create(key, body)

    def _create(self, key: str, body: str) -> Comment:
        made = self.api.send("POST", f"{self._issues_path}/{self.number}/comments", {"body": body})
        self._known[key] = Comment(made["id"], made["html_url"], body)
        return self._known[key]

    def _find(self, key: str) -> Comment | None:
        for comment in self._list_own():
            if comment.body.startswith(marker(key)):
                self._known[key] = comment
                return comment
        return None

    def _comments(self) -> Iterator[dict[str, Any]]:
        return self.api.linked_items(f"{self._issues_path}/{self.number}/comments")

    def _list_own(self) -> list[Comment]:
        own = []
        for comment in self._comments():
            if comment.get("user") and comment.get("body") and self._is_own(comment["user"]["login"]):
                own.append(Comment(comment["id"], comment["html_url"], comment["body"]))
        return own

    def _is_own(self, login: str) -> bool:
        if self._login:
            return login == self._login
        return login.endswith("[bot]")  # No person's name can hold brackets.
