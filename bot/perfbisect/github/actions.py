"""A run of the bot's workflow: its variables, jobs and artifacts, and the comments in which it answers."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from perfbisect.config import read_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.issues import Comment, IssueThread
from perfbisect.github_client import ApiError, GitHubClient
from perfbisect.report.markdown import prose
from perfbisect.system.secrets import hide

Item = TypeVar("Item", bound=BaseModel)

_ANSWER_HEAD = re.compile(r"<!-- perfbisect answer (\d+) -->\r?\n<!-- (working|done) in (\S+) (\d+) -->")


def variable(name: str) -> str:
    """Return an environment variable that the workflow sets, or raise `BadInput`."""
    if value := os.environ.get(name):
        return value
    raise BadInput(f"{name} is not set. `perfbisect github` is for the steps of the bot's workflow.")


def set_output(name: str, value: str) -> None:
    """Hand a value of one line to the workflow's later steps and jobs."""
    _append(variable("GITHUB_OUTPUT"), f"{name}={value}")


def add_to_summary(markdown: str) -> None:
    """Show text on the page of the workflow run."""
    _append(variable("GITHUB_STEP_SUMMARY"), markdown)


def _append(path: str, text: str) -> None:
    with Path(path).open("a", encoding="utf-8") as file:
        file.write(f"{text}\n")


def web_address(path: str) -> str:
    """Return the URL of a page, such as OWNER/REPO, on the server that runs the workflow."""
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
        """Return how long the job took, or 0 if it has not ended."""
        if not (self.started_at and self.completed_at):
            return 0
        return (self.completed_at - self.started_at).total_seconds() / 60


class Upload(BaseModel):
    """An artifact that a job has uploaded."""

    id: int
    name: str
    size_in_bytes: int
    expired: bool
    created_at: datetime | None = None


class WorkflowRun:
    """One run of a workflow, as GitHub's API shows it."""

    def __init__(self, api: GitHubClient, repository: str, run_id: int) -> None:
        self.api = api
        self.repository = repository
        self.id = run_id
        self.url = web_address(f"{repository}/actions/runs/{run_id}")
        self._actions_path = f"/repos/{repository}/actions"

    @classmethod
    def current(cls) -> Self:
        """Return the run that this process is part of."""
        api = GitHubClient(read_token("GITHUB_TOKEN"))
        return cls(api, variable("GITHUB_REPOSITORY"), int(variable("GITHUB_RUN_ID")))

    def api_for(self, repository: str) -> GitHubClient:
        """Return a client for a repository. The workflow's own token reaches none but its own."""
        if repository.lower() == self.repository.lower():
            return self.api
        return GitHubClient(read_token("PERFBISECT_ISSUES_TOKEN"))

    def thread(self, repository: str, issue: int) -> IssueThread:
        """Return an issue, with the token that may comment on it."""
        return IssueThread(self.api_for(repository), repository, issue)

    def jobs(self) -> dict[str, Job]:
        """Return the run's jobs by name."""
        return {job.name: job for job in self._list("jobs", Job)}

    def uploads(self) -> dict[str, Upload]:
        """Return the run's artifacts by name. Where a re-run has left two of one name, the later counts."""
        uploads = sorted(self._list("artifacts", Upload), key=lambda upload: upload.id)
        return {upload.name: upload for upload in uploads if not upload.expired}

    def download(self, upload: Upload, most_bytes: int) -> bytes:
        """Return an artifact as a zip archive."""
        return self.api.download(f"{self._actions_path}/artifacts/{upload.id}/zip", most_bytes)

    def log(self, job: Job, most_bytes: int) -> bytes:
        """Return what a job has printed."""
        return self.api.download(f"{self._actions_path}/jobs/{job.id}/logs", most_bytes)

    def cancel(self, run_id: int) -> bool:
        """Cancel another run of this repository. Return False if it is over already."""
        try:
            # PyGithub's own method hides a refusal.
            self.api.call(lambda: self.api.send("POST", f"{self._actions_path}/runs/{run_id}/cancel"))
        except ApiError as error:
            if error.status in (404, 409):
                return False
            raise
        return True

    def _list(self, key: str, form: type[Item]) -> list[Item]:
        path = f"{self._actions_path}/runs/{self.id}/{key}"
        return self.api.call(lambda: [form(**item) for item in self.api.counted_items(path, key)])


@dataclass(frozen=True)
class Answer:
    """The state of the bot's one comment for a command, which that comment carries in a hidden line."""

    command_id: int  # This is the id of the comment that it answers.
    is_working: bool
    repository: str  # The workflow runs here.
    run_id: int


def answer_key(command_id: int) -> str:
    return f"answer {command_id}"


def failure_key(command_id: int, run: WorkflowRun) -> str:
    return f"failure {command_id} of {run.id}"


def write_answer(thread: IssueThread, answer: Answer, text: str) -> Comment:
    """Create or edit the comment that answers a command."""
    state = "working" if answer.is_working else "done"
    hidden_line = f"<!-- {state} in {answer.repository} {answer.run_id} -->"
    return thread.write(answer_key(answer.command_id), f"{hidden_line}\n{text}")


def read_answers(thread: IssueThread) -> list[Answer]:
    """Return the state of each answer that the bot has given on an issue."""
    answers = []
    for comment in thread.own_comments():
        if head := _ANSWER_HEAD.match(comment.body):
            command_id, state, repository, run_id = head.groups()
            answers.append(Answer(int(command_id), state == "working", repository, int(run_id)))
    return answers


@contextmanager
def replying_on_failure(thread: IssueThread, command_id: int, run: WorkflowRun, what: str) -> Iterator[None]:
    """Tell of any failure on the issue, since nobody reads the log of a run that they did not start.

    `what` completes a sentence that starts with "perfbisect".
    """
    try:
        yield
    except Exception as error:
        # Only our own messages are written for the public.
        cause = str(error) if isinstance(error, PerfbisectError) else f"It met a {type(error).__name__}."
        with suppress(ApiError):
            text = f"**perfbisect {what}.** {prose(hide(cause))} [Log]({run.url})"
            thread.write(failure_key(command_id, run), text)
            set_output("replied", "true")  # Without this, the workflow posts a reply of its own.
        raise
