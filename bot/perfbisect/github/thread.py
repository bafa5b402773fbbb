"""An issue or pull request, and our own comments on it."""

import re
from collections.abc import Iterator
from typing import Any

from github import GithubException
from pydantic.dataclasses import dataclass

from perfbisect.github.api import ATTEMPTS, ApiError, GitHubClient


@dataclass(frozen=True)
class Comment:
    id: int
    url: str
    body: str


def marker(key: str) -> str:
    return f"<!-- perfbisect {key} -->"


class IssueThread:
    """Each of our comments starts with a marker that holds its key, so no retry can make a second."""

    def __init__(self, api: GitHubClient, repository: str, number: int) -> None:
        self.api = api
        self.repository = repository
        self.number = number
        self._login = own_login(api)
        self._known: dict[str, Comment] = {}

    def __str__(self) -> str:
        return f"{self.repository}#{self.number}"

    @property
    def _address(self) -> str:
        return f"/repos/{self.repository}/issues"

    def locate(self, attempts: int) -> None:
        """Check that the issue exists, and take the place that it has now: it may have been transferred."""

        def fetch() -> tuple[int, str]:
            issue = self.api.send("GET", f"{self._address}/{self.number}")
            return issue["number"], issue.get("url") or ""

        number, url = self.api.call(fetch, attempts)
        if place := re.search(rf"/repos/([\w.-]+/[\w.-]+)/issues/{number}$", url):
            self.repository = place[1]
            self.number = number

    def own_comments(self) -> list[Comment]:
        return self.api.call(self._list_own)

    def anyone_wrote(self, *keys: str) -> bool:
        markers = tuple(map(marker, keys))
        bodies = self.api.call(lambda: [comment.get("body") or "" for comment in self._comments()])
        return any(body.startswith(markers) for body in bodies)

    def write(self, key: str, text: str, attempts: int = ATTEMPTS) -> Comment:
        """Make the comment with this key say `text`, whether it exists, is new or was deleted."""
        return self.api.call(lambda: self._write(key, f"{marker(key)}\n{text}"), attempts)

    def react(self, comment_id: int, reaction: str) -> None:
        address = f"{self._address}/comments/{comment_id}/reactions"
        self.api.call(lambda: self.api.send("POST", address, {"content": reaction}), attempts=2)

    def _write(self, key: str, body: str) -> Comment:
        if known := self._known.get(key) or self._find(key):
            try:
                # By id, because Gitea's comments carry no address of their own.
                edited = self.api.send("PATCH", f"{self._address}/comments/{known.id}", {"body": body})
                return Comment(edited["id"], known.url, body)
            except GithubException as error:
                if error.status != 404:
                    raise
                del self._known[key]
                # Another job may have replaced the deleted comment already.
                if (other := self._find(key)) and other.id != known.id:
                    return self._write(key, body)
        made = self.api.send("POST", f"{self._address}/{self.number}/comments", {"body": body})
        self._known[key] = Comment(made["id"], made["html_url"], body)
        return self._known[key]

    def _find(self, key: str) -> Comment | None:
        for comment in self._list_own():
            if comment.body.startswith(marker(key)):
                self._known[key] = comment
                return comment
        return None

    def _comments(self) -> Iterator[dict[str, Any]]:
        return self.api.listed(f"{self._address}/{self.number}/comments")

    def _list_own(self) -> list[Comment]:
        return [
            Comment(comment["id"], comment["html_url"], comment["body"])
            for comment in self._comments()
            if comment.get("user") and comment.get("body") and self._is_own(comment["user"]["login"])
        ]

    def _is_own(self, login: str) -> bool:
        # No person's name can hold brackets.
        return login == self._login if self._login else login.endswith("[bot]")


def own_login(api: GitHubClient) -> str | None:
    """None for the token of a workflow or an App, which may not ask who it is."""
    try:
        return api.call(lambda: str(api.send("GET", "/user")["login"]), attempts=3)
    except ApiError as error:
        # Gitea refuses a person's token too, if it lacks the scope; its message says which.
        if error.refused and error.status in (403, 404) and "scope" not in str(error):
            return None
        raise
