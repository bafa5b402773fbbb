"""The steps that are left once the files are written. With a token, only those that are not done yet."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import distribution
from itertools import count
from typing import Any
from urllib.parse import quote

from perfbisect.config import Config
from perfbisect.github.api import ApiError, GitHubClient
from perfbisect.github.issues import repository_at
from perfbisect.system.secrets import without_credentials

_PAGE = 30  # the most variables that GitHub lists at once


@dataclass(frozen=True)
class Step:
    """`state` is what GitHub says of it."""

    todo: str
    is_done: bool = False
    state: str = ""


@dataclass(frozen=True)
class Server:
    api: GitHubClient
    repository: str

    def get(self, path: str, repository: str | None = None) -> dict[str, Any] | None:
        """None if it is not there."""
        address = f"/repos/{repository or self.repository}{path}"
        try:
            return self.api.call(lambda: self.api.send("GET", address), attempts=2)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def listed(self, path: str, key: str) -> list[dict[str, Any]]:
        """Raises `ApiError` if the token may not read it, which GitHub may tell by a 404."""
        found: list[dict[str, Any]] = []
        for page in count(1):
            if (reply := self.get(f"{path}?per_page={_PAGE}&page={page}")) is None:
                raise ApiError(f"{self.api.host} answered 404.", 404, refused=True)
            found += reply.get(key) or []
            if not reply.get(key) or len(found) >= reply.get("total_count", 0):
                break
        return found


def steps(
    config: Config, files: list[str], server: Server | None, *, holds_perfbisect: bool
) -> Iterator[Step]:
    yield _pushed(files, server)
    if not holds_perfbisect:
        yield _variable(
            "PERFBISECT_SOURCE",
            f"Say where jobs install perfbisect from:\n"
            f"  gh variable set PERFBISECT_SOURCE --body '{_source()}'",
            server,
        )
    yield from _runners(config, server)
    if server:
        yield from _branches(config, server)
    yield _variable(
        "PERFBISECT_WATCH",
        "To watch the branch every night:\n  gh variable set PERFBISECT_WATCH --body true",
        server,
    )


def _source() -> str:
    """Where this copy came from, if pip has noted a git URL."""
    origin = json.loads(distribution("perfbisect").read_text("direct_url.json") or "{}")
    if (commit := origin.get("vcs_info", {}).get("commit_id")) and re.fullmatch(
        r"https://[^\s']+", origin["url"]
    ):
        return f"git+{without_credentials(origin['url'])}@{commit}"
    return "git+https://github.com/OWNER/perfbisect@COMMIT"


def _unread(todo: str, error: ApiError) -> Step:
    return Step(
        todo, state=f"Not checked: {error}" + " The token may lack the right to read that." * error.refused
    )


def _pushed(files: list[str], server: Server | None) -> Step:
    todo = "Commit these files, and push them to the default branch."
    try:
        missing = [name for name in files if not (server and server.get(f"/contents/{quote(name)}"))]
    except ApiError as error:
        return _unread(todo, error)
    state = (
        f"The default branch lacks {', '.join(missing)}."
        if missing
        else "The files are on the default branch."
    )
    return Step(todo, not missing, state if server else "")


def _variable(name: str, todo: str, server: Server | None) -> Step:
    if not server:
        return Step(todo)
    try:
        found = server.listed("/actions/variables", "variables")
    except ApiError as error:
        return _unread(todo, error)
    with suppress(ApiError):  # a person's repository has none
        found += server.listed("/actions/organization-variables", "variables")
    value = next((each.get("value") for each in found if each.get("name", "").upper() == name), None)
    if value and name == "PERFBISECT_WATCH" and value.lower() != "true":
        return Step(todo, state=f"{name} is not `true`.")
    return Step(todo, bool(value), f"{name} is {'set' if value else 'not set'}.")


def _runners(config: Config, server: Server | None) -> Iterator[Step]:
    failure, runners = None, []
    try:
        runners = server.listed("/actions/runners", "runners") if server else []
    except ApiError as error:
        failure = error
    for name, labels in ((name, table.runs_on) for name, table in config.targets.items() if table.runs_on):
        todo = f"Add a runner for {name}, under Settings > Actions > Runners, "
        todo += f"with the labels {', '.join(labels)}."
        wanted = {label.lower() for label in labels}
        fitting = [
            each for each in runners if wanted <= {x["name"].lower() for x in each.get("labels") or ()}
        ]
        if failure or not server:
            yield _unread(todo, failure) if failure else Step(todo)
        elif not fitting:
            yield Step(
                todo, state="None of the repository's own has them all. An organisation's are not listed."
            )
        else:
            is_online = any(each.get("status") != "offline" for each in fitting)
            state = f"A runner has the labels of {name}{', but it is offline' * (not is_online)}."
            yield Step(f"Start the runner for {name}.", is_online, state)


def _branches(config: Config, server: Server) -> Iterator[Step]:
    source = config.project.repo
    repository = repository_at(source) if source else server.repository
    for branch in dict.fromkeys(filter(None, [*config.github.branches, config.watch.branch])):
        todo = f"Correct the branch {branch} in config.toml, or push it."
        if not repository:
            yield Step(
                f"Make sure that project.repo has the branch {branch}.", state="It is on another server."
            )
            continue
        try:
            exists = bool(server.get(f"/branches/{quote(branch, safe='')}", repository))
            yield Step(todo, exists, f"{repository} has {'the' if exists else 'no'} branch {branch}.")
        except ApiError as error:
            yield _unread(todo, error)
