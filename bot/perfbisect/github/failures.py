"""A step that fails says so on the issue, since nobody reads the log of a run that they did not start."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from perfbisect.errors import PerfbisectError
from perfbisect.github.actions import WorkflowRun, append_to
from perfbisect.github.api import ApiError
from perfbisect.github.thread import IssueThread
from perfbisect.report.markdown import prose
from perfbisect.system.secrets import hide


def failure_key(command: int, run: WorkflowRun) -> str:
    return f"failure {command} of {run.id}"


@contextmanager
def replying_on_failure(thread: IssueThread, command: int, run: WorkflowRun, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only our own messages are written for the public.
        cause = str(error) if isinstance(error, PerfbisectError) else f"It met a {type(error).__name__}."
        with suppress(ApiError):
            text = f"**perfbisect {what}.** {prose(hide(cause))} [Log]({run.url})"
            thread.write(failure_key(command, run), text)
            # Without this, the workflow posts a reply of its own.
            append_to("GITHUB_OUTPUT", "replied=true")
        raise
