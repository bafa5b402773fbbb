"""The gate of a public repository, whose runners and config are in a private one."""

import re
import time
from contextlib import suppress

from perfbisect.config import read_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.actions import WorkflowRun, variable
from perfbisect.github.admission import admit
from perfbisect.github.answer import answer_key
from perfbisect.github.api import ApiError, GitHubClient
from perfbisect.github.failures import failure_key, replying_on_failure
from perfbisect.github.thread import IssueThread
from perfbisect.github.trigger import Trigger, commented, read_event

WORKFLOW = "perfbisect.yml"
PAUSE = 5.0
ANSWER_SECONDS = 600.0


def relay() -> str:
    """Returns a line for the job's log."""
    trigger, run = commented(read_event()), WorkflowRun.current()
    if not trigger:
        return "This is no new command from a person."
    thread = IssueThread(run.api, trigger.repository, trigger.issue)
    with replying_on_failure(thread, trigger.comment, run, "could not pass this on to its runners"):
        if not admit(thread, trigger):
            return f"{trigger.asker} has no write permission."
        if private := _dispatch(trigger):
            _await_answer(private, thread, trigger)
    return "Passed on."


def _dispatch(trigger: Trigger) -> WorkflowRun | None:
    """The run that was started, if the server names it."""
    runners = variable("PERFBISECT_RUNNERS").strip()
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", runners):
        raise BadInput("PERFBISECT_RUNNERS must be OWNER/REPO.")
    api = GitHubClient(read_token("PERFBISECT_DISPATCH_TOKEN"))
    address = f"/repos/{runners}/actions/workflows/{WORKFLOW}/dispatches"
    try:
        branch = api.call(lambda: api.send("GET", f"/repos/{runners}")["default_branch"])
        event = {"ref": branch, "inputs": trigger.dispatch_inputs(), "return_run_details": True}
        # Safe to repeat, because the gate there drops a command that has its answer.
        number = api.call(lambda: api.send("POST", address, event)).get("workflow_run_id")
    except ApiError as error:
        if not error.refused:
            raise
        raise PerfbisectError(
            f"{error} Check PERFBISECT_RUNNERS, that {WORKFLOW} is on that repository's default branch, "
            "and that PERFBISECT_DISPATCH_TOKEN has not expired and does not await approval."
        ) from error
    return WorkflowRun(api, runners, number) if number else None


def _await_answer(private: WorkflowRun, thread: IssueThread, trigger: Trigger) -> None:
    """The gate there cannot tell of its own failure if it is its token that fails."""
    deadline = time.monotonic() + ANSWER_SECONDS
    trouble = f"has not answered in {ANSWER_SECONDS / 60:.0f} minutes"
    while time.monotonic() < deadline:
        with suppress(ApiError):
            if (gate := private.jobs().get("gate")) and gate.status == "completed":
                trouble = "ended without an answer"
                break
        time.sleep(PAUSE)
    # Under whose name it answers is not known here.
    if not thread.anyone_wrote(answer_key(trigger.comment), failure_key(trigger.comment, private)):
        raise PerfbisectError(
            f"The gate job of run {private.id} in the runners' repository {trouble}. Read its log. "
            "PERFBISECT_ISSUES_TOKEN may have expired, or may await approval."
        )
