"""A watch's issues: one for each culprit, whoever posts it and however often, and one comment for a fix."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from perfbisect.config import TOKENS, read_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.git.history import first_landing, likeness
from perfbisect.git.repository import Repository
from perfbisect.github.api import ApiError, GitHubClient
from perfbisect.github.issues import parse_repository
from perfbisect.github.thread import IssueThread, marker, own_login
from perfbisect.report.document import literal
from perfbisect.report.markdown import render_line, render_markdown
from perfbisect.report.watch_report import headline, issue_title
from perfbisect.result import News
from perfbisect.system.secrets import hide_within

_MARKER = re.compile(r"<!-- perfbisect (slowdown|slide) ([0-9a-f ]+) like ([0-9a-f ]*) -->")
_TRUSTED = ("OWNER", "MEMBER", "COLLABORATOR")
_DIGITS = 12
_MARGIN = timedelta(days=7)  # for authors' clocks
_MOST_BYTES = 50_000
_ELSEWHERE = " Its page of trends tells which other targets and workloads have it."


@dataclass(frozen=True)
class _Issue:
    number: int
    url: str
    kind: str
    commits: list[str]
    likeness: list[str]


def connect_tracker(text: str) -> "Tracker":
    """A wrong name or token shows tonight, not with the first slowdown. A server that is down can wait."""
    api = GitHubClient(read_token(*TOKENS))
    name = parse_repository(text.strip())
    try:
        repository = api.call(lambda: api.send("GET", f"/repos/{name}"), attempts=1)
    except ApiError as error:
        if error.refused:
            raise BadInput(
                f"Cannot open issues in {name}: {error} Check the name and GITHUB_TOKEN."
            ) from error
        return Tracker(api, name)
    if not repository.get("has_issues", True):
        raise BadInput(f"{name} has its issues turned off. Turn them on, or name another repository.")
    if repository.get("archived"):
        raise BadInput(f"{name} is archived, so no issue can be opened in it. Name another repository.")
    return Tracker(api, repository.get("full_name") or name)  # It may have been renamed.


@dataclass
class Tracker:
    api: GitHubClient
    name: str

    def post(self, news: News, history: Repository, tip: str) -> str:
        """Gives the address. Empty for a fix whose slowdown has no issue."""
        news = hide_within(news)
        try:
            if news.kind == "fix":
                found = self.api.call(lambda: self._find(news, history, tip))
                return self._comment(found, news) if found else ""
            # Each retry looks again, since a request that failed may have worked.
            return self.api.call(lambda: self._find(news, history, tip) or self._open(news, history, tip)).url
        except ApiError as error:
            raise PerfbisectError(
                f"Cannot post to {self.name}: {error} The next pass tries again."
            ) from error

    @cached_property
    def _login(self) -> str | None:
        return own_login(self.api)

    def _open(self, news: News, history: Repository, tip: str) -> _Issue:
        kind, commits, like = _identity(news, history)
        head = marker(f"{kind} {' '.join(commits)} like {' '.join(like)}")
        seen = render_line(["`perfbisect watch` saw it first on ", literal(news.series), ".", _ELSEWHERE])
        body = f"{head}\n{render_markdown(news.result, limit=_MOST_BYTES, chart=True)}\n{seen}"
        made = self.api.send("POST", f"/repos/{self.name}/issues", {"title": issue_title(news), "body": body})
        own = _Issue(made["number"], made["html_url"], kind, commits, like)
        first = self._find(news, history, tip) or own
        if first.number < own.number:  # another machine was a moment faster
            closed = {"state": "closed", "body": f"Duplicate of #{first.number}"}
            self.api.send("PATCH", f"/repos/{self.name}/issues/{own.number}", closed)
        return first

    def _comment(self, issue: _Issue, news: News) -> str:
        thread = IssueThread(self.api, self.name, issue.number)
        if thread.anyone_wrote("fixed"):  # for another target, perhaps with another token
            return issue.url
        return thread.write("fixed", render_line(headline(news))).url

    def _find(self, news: News, history: Repository, tip: str) -> _Issue | None:
        """A commit that was rebased keeps its issue. One that lands again does not."""
        kind, commits, like = _identity(news, history)

        def is_replaced(issue: _Issue) -> bool:
            sha = history.find_commit(issue.commits[-1])
            is_alike = not set(like).isdisjoint(issue.likeness)
            return (
                is_alike and not (sha and history.is_ancestor(sha, tip)) and not _lands_again(history, news)
            )

        listed = (each for each in self._list(_since(history, news.commits[0])) if each.kind == kind)
        same = (each for each in listed if not set(commits).isdisjoint(each.commits) or is_replaced(each))
        return min(same, key=lambda each: each.number, default=None)

    def _list(self, since: datetime) -> list[_Issue]:
        """Closed ones too. A stranger's marker counts for nothing."""
        address = f"/repos/{self.name}/issues"
        found = []
        for issue in self.api.listed(address, state="all", since=f"{since:%Y-%m-%dT%H:%M:%SZ}"):
            if (marked := _MARKER.match(issue.get("body") or "")) and self._is_trusted(issue):
                kind, commits, like = marked.groups()
                found.append(_Issue(issue["number"], issue["html_url"], kind, commits.split(), like.split()))
        return found

    def _is_trusted(self, issue: dict[str, Any]) -> bool:
        login = (issue.get("user") or {}).get("login", "")
        return login.endswith("[bot]") or login == self._login or issue.get("author_association") in _TRUSTED


def _identity(news: News, history: Repository) -> tuple[str, list[str], list[str]]:
    commits = [sha[:_DIGITS] for sha in news.commits]
    if news.kind == "slide":
        return "slide", commits, []
    return "slowdown", commits, [each[:_DIGITS] for each in likeness(history, news.commits[-1])]


def _lands_again(history: Repository, news: News) -> bool:
    commit = news.commits[-1]
    return bool(first_landing(history, history.parents(commit)[0], commit))


def _since(history: Repository, commit: str) -> datetime:
    """Its issue cannot be older than its author's date, which a rebase keeps."""
    written = history.git("log", "-1", "--format=%at", commit, "--") if history.find_commit(commit) else ""
    return min(datetime.fromtimestamp(int(written or 0), UTC), datetime.now(UTC)) - _MARGIN
