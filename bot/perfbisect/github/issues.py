"""An issue as people name it, and its text."""

import re
from urllib.parse import urlsplit

from perfbisect.config.environment import api_url, users_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.api import ApiError, GitHubClient

_REPOSITORY = r"(?P<repository>[\w-][\w.-]*/(?!\.+[/#])[\w.-]+)"
_SHORT = re.compile(rf"{_REPOSITORY}#(?P<number>[1-9]\d{{0,9}})", re.ASCII)
_URL = re.compile(
    rf"(?:https?://)?(?P<host>[^/\s]+)(?:/[\w.-]+)*?/{_REPOSITORY}"
    r"/(?:issues|pulls?)/(?P<number>[1-9]\d{0,9})(?:[/?#]\S*)?",
    re.ASCII,
)


def names_an_issue(text: str) -> bool:
    return bool(_SHORT.fullmatch(text) or _URL.fullmatch(text[:500]))


def parse_issue(text: str) -> tuple[str, int]:
    match = _SHORT.fullmatch(text) or _URL.fullmatch(text[:500])
    if not match:
        raise BadInput(f"--issue {text[:100]!r} is neither OWNER/REPO#NUMBER nor the URL of an issue.")
    if host := match.groupdict().get("host"):
        server = urlsplit(api_url()).netloc.lower()
        if host.lower().removeprefix("www.") not in (server, server.removeprefix("api.")):
            raise BadInput(
                f"That issue is on {host}, but the token is for {server}. Set GITHUB_API_URL to that "
                "server's API (/api/v3 on GitHub Enterprise, /api/v1 on Gitea), and use a token of its own."
            )
    return match["repository"], int(match["number"])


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
