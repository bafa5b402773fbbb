"""A workflow run: its variables, jobs, logs and artifacts."""

import os
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Self, TypeVar

import requests
from pydantic import BaseModel

from perfbisect.config import read_token
from perfbisect.errors import BadInput
from perfbisect.github.api import PAGE, ApiError, GitHubClient

T = TypeVar("T")


def variable(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise BadInput(f"{name} is not set. `perfbisect github` is for the steps of the bot's workflow.")


def append_to(file_variable: str, text: str) -> None:
    with Path(variable(file_variable)).open("a", encoding="utf-8") as file:
        file.write(f"{text}\n")


def web_address(path: str) -> str:
    return f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{path}"


class Job(BaseModel):
    id: int = 0
    name: str
    status: str
    conclusion: str | None = None
    runner_name: str | None = None
    started_at: datetime | None = None
    completed_at: datetime | None = None

    @property
    def minutes(self) -> float:
        start, end = self.started_at, self.completed_at
        return (end - start).total_seconds() / 60 if start and end else 0


class Upload(BaseModel):
    id: int
    name: str
    size_in_bytes: int
    expired: bool
    created_at: datetime | None = None


class WorkflowRun:
    def __init__(self, api: GitHubClient, repository: str, number: int) -> None:
        self.api = api
        self.repository = repository
        self.id = number
        self.url = web_address(f"{repository}/actions/runs/{number}")
        self._actions = f"/repos/{repository}/actions"

    @classmethod
    def current(cls) -> Self:
        """The run that this step is part of."""
        api = GitHubClient(read_token("GITHUB_TOKEN"))
        return cls(api, variable("GITHUB_REPOSITORY"), int(variable("GITHUB_RUN_ID")))

    def api_for(self, repository: str) -> GitHubClient:
        """The workflow's own token reaches no other repository."""
        is_own = repository.lower() == self.repository.lower()
        return self.api if is_own else GitHubClient(read_token("PERFBISECT_ISSUES_TOKEN"))

    def jobs(self) -> dict[str, Job]:
        return {job.name: job for job in self.api.call(lambda: self._list("jobs", Job))}

    def uploads(self) -> dict[str, Upload]:
        listed = self.api.call(lambda: self._list("artifacts", Upload))
        # Where a re-run has left two of one name, the later one counts.
        return {item.name: item for item in sorted(listed, key=lambda item: item.id) if not item.expired}

    def download(self, upload: Upload, most: int) -> bytes:
        return self.api.call(lambda: self._stored(f"artifacts/{upload.id}/zip", most))

    def log(self, job: Job, most: int) -> bytes:
        return self.api.call(lambda: self._stored(f"jobs/{job.id}/logs", most))

    def cancel(self, run: int) -> bool:
        """False if that run is over already. PyGithub's own method hides a refusal."""
        address = f"{self._actions}/runs/{run}/cancel"
        try:
            self.api.call(lambda: self.api.send("POST", address))
        except ApiError as error:
            if error.status in (404, 409):
                return False
            raise
        return True

    def _list(self, what: str, kind: type[T]) -> list[T]:
        found: list[T] = []
        for page in count(1):
            reply = self.api.send("GET", f"{self._actions}/runs/{self.id}/{what}?per_page={PAGE}&page={page}")
            found += [kind(**item) for item in reply[what]]
            if len(found) >= reply["total_count"] or not reply[what]:
                break
        return found

    def _stored(self, path: str, most: int) -> bytes:
        """The start of a file that the API redirects to."""
        headers, _ = self.api.github.requester.requestJsonAndCheck("GET", f"{self._actions}/{path}")
        # The address is signed, and on another host: the token stays here.
        with requests.get(headers["location"], timeout=60, stream=True) as reply:
            reply.raise_for_status()
            content = bytearray()
            for chunk in reply.iter_content(1 << 20):
                content += chunk
                if len(content) >= most:
                    break
        return bytes(content[:most])
