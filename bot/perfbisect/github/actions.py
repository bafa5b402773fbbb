"""The workflow run that this step is part of: its variables, jobs and artifacts."""

import os
from dataclasses import dataclass
from pathlib import Path

import requests
from github.Artifact import Artifact
from github.PaginatedList import PaginatedList
from github.WorkflowJob import WorkflowJob

from perfbisect.errors import BadInput
from perfbisect.github.api import ApiError, GitHubClient, read_token


def variable(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise BadInput(f"{name} is not set. `perfbisect github` is for the steps of the bot's workflow.")


def append_to(file_variable: str, text: str) -> None:
    with Path(variable(file_variable)).open("a", encoding="utf-8") as file:
        file.write(f"{text}\n")


def web_address(path: str) -> str:
    return f"{os.environ.get('GITHUB_SERVER_URL', 'https://github.com')}/{path}"


@dataclass(frozen=True)
class Job:
    status: str
    conclusion: str | None
    had_runner: bool
    minutes: float


@dataclass(frozen=True)
class Upload:
    id: int
    size: int


class WorkflowRun:
    def __init__(self) -> None:
        self.api = GitHubClient(read_token("GITHUB_TOKEN"))
        self.repository = variable("GITHUB_REPOSITORY")
        self.id = int(variable("GITHUB_RUN_ID"))
        self.url = web_address(f"{self.repository}/actions/runs/{self.id}")
        self._requester = self.api.github.requester
        self._actions = f"/repos/{self.repository}/actions"

    def api_for(self, repository: str) -> GitHubClient:
        """The workflow's own token reaches no other repository."""
        is_own = repository == self.repository
        return self.api if is_own else GitHubClient(read_token("PERFBISECT_ISSUES_TOKEN"))

    def jobs(self) -> dict[str, Job]:
        def fetch() -> dict[str, Job]:
            address = f"{self._actions}/runs/{self.id}/jobs"
            jobs = PaginatedList(WorkflowJob, self._requester, address, None, list_item="jobs")
            return {job.name: _job(job) for job in jobs}

        return self.api.call(fetch)

    def uploads(self) -> dict[str, Upload]:
        def fetch() -> dict[str, Upload]:
            address = f"{self._actions}/runs/{self.id}/artifacts"
            listed = PaginatedList(Artifact, self._requester, address, None, list_item="artifacts")
            # Where a re-run has left two of one name, the later one counts.
            oldest_first = sorted((item for item in listed if not item.expired), key=lambda item: item.id)
            return {item.name: Upload(item.id, item.size_in_bytes) for item in oldest_first}

        return self.api.call(fetch)

    def download(self, upload: Upload) -> bytes:
        def fetch() -> bytes:
            address = f"{self._actions}/artifacts/{upload.id}/zip"
            headers, _ = self._requester.requestJsonAndCheck("GET", address)
            # The address is signed, and on another host: the token stays here.
            reply = requests.get(headers["location"], timeout=60)
            reply.raise_for_status()
            return reply.content

        return self.api.call(fetch)

    def cancel(self, run: int) -> bool:
        """False if that run is over already. PyGithub's own method hides a refusal."""
        address = f"{self._actions}/runs/{run}/cancel"
        try:
            self.api.call(lambda: self._requester.requestJsonAndCheck("POST", address))
        except ApiError as error:
            if error.status in (404, 409):
                return False
            raise
        return True


def _job(job: WorkflowJob) -> Job:
    seconds = (job.completed_at - job.started_at).total_seconds() if job.completed_at else 0
    return Job(job.status, job.conclusion, bool(job.runner_name), seconds / 60)
