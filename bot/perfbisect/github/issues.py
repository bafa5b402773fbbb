"""An issue as people name it, and its text."""

import re
from urllib.parse import urlsplit

from perfbisect.config import api_url, users_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.api import ApiError, GitHubClient

_REPOSITORY = r"(?P<repository>[\w-][\w.-]*/(?!\.+[/#])[\w.-]+)"
_SHORT = re.compile(rf"{_REPOSITORY}#(?P<number>[1-9]\d{{0,9}})", re.ASCII)
_URL = re.compile(
    rf"(?:https?://)?(?P<host>[^/\s]+)(?:/[\w.-]+)*?/{_REPOSITORY}"
    r"/(?:issues|pulls?)/(?P<number>[1-9]\d{0,9})(?:[/?#]\S*)?",
    re.ASCII,
)
_REMOTE = re.compile(
    rf"(?:\w+://)?(?:[^/@\s]+@)?(?P<host>[\w.-]+(?::\d+(?=/))?)[:/]{_REPOSITORY}(?:/issues)?/?", re.ASCII
)


def names_an_issue(text: str) -> bool:
    return bool(_SHORT.fullmatch(text) or _URL.fullmatch(text[:500]))


def parse_issue(text: str) -> tuple[str, int]:
    match = _SHORT.fullmatch(text) or _URL.fullmatch(text[:500])
    if not match:
        raise BadInput(f"--issue {text[:100]!r} is neither OWNER/REPO#NUMBER nor the URL of an issue.")
    if host := match.groupdict().get("host"):
        _check_host("issue", host)
    return match["repository"], int(match["number"])


def parse_repository(text: str) -> str:
    if re.fullmatch(_REPOSITORY, name := text.rstrip("/"), re.ASCII) and not name.endswith("/.."):
        return name.removesuffix(".git")
    if not (match := _REMOTE.fullmatch(text[:500])):
        raise BadInput(f"--issues {text[:100]!r} is neither OWNER/REPO nor the URL of a repository.")
    _check_host("repository", match["host"])
    return match["repository"].removesuffix(".git")


def repository_at(url: str) -> str | None:
    """OWNER/REPO, if the address is on the token's server."""
    match = _REMOTE.fullmatch(url[:500])
    return match["repository"].removesuffix(".git") if match and _is_the_server(match["host"]) else None


def _is_the_server(host: str) -> bool:
    server = urlsplit(api_url()).netloc.lower()
    return host.lower().removeprefix("www.") in (server, server.removeprefix("api."))


def _check_host(what: str, host: str) -> None:
    if not _is_the_server(host):
        raise BadInput(
            f"That {what} is on {host}, but the token is for {urlsplit(api_url()).netloc.lower()}. "
            "Set GITHUB_API_URL to that server's API (/api/v3 on GitHub Enterprise, /api/v1 on Gitea), "
            "and use a token of its own."
        )


def read_issue(text: str) -> tuple[str, str | None]:
    """A public one needs no token."""
    repository, number = parse_issue(text)
    api = GitHubClient(users_token())
    try:
        return issue_text(api, repository, number)
    except ApiError as error:
        fix = "or save its text to a file and give that."
        if error.refused:
            raise BadInput(
                f"Cannot read {repository}#{number}: {error} Check the name and GITHUB_TOKEN, {fix}"
            ) from error
        raise PerfbisectError(f"Cannot read {repository}#{number}: {error} Try later, {fix}") from error


def issue_text(api: GitHubClient, repository: str, number: int) -> tuple[str, str | None]:
    """Its title and description, and the day that it was written. Comments are other people's versions."""
    issue = api.call(lambda: api.send("GET", f"/repos/{repository}/issues/{number}"), attempts=3)
    day = re.match(r"\d{4}-\d\d-\d\d", str(issue.get("created_at")))
    return f"# {issue.get('title') or ''}\n\n{issue.get('body') or ''}", day[0] if day else None
