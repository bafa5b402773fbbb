"""--issue: one comment for a run, edited as the run goes on."""

import threading
from contextlib import suppress

from perfbisect.config import TOKENS, read_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.events import Event, Found, Progress, Started, Withdrawn
from perfbisect.github.api import ApiError, GitHubClient
from perfbisect.github.issues import parse_issue
from perfbisect.github.thread import IssueThread
from perfbisect.quantities import format_forecast
from perfbisect.report.markdown import cell, code, fence, render_markdown
from perfbisect.report.phrases import speeds_text
from perfbisect.result import Result
from perfbisect.system.secrets import hide, hide_within

# 120 edits an hour, well under GitHub's 500.
SECONDS_BETWEEN_EDITS = 30.0


def connect_issue(text: str) -> IssueThread:
    """Check --issue and the token against the server."""
    repository, number = parse_issue(text.strip())
    api = GitHubClient(read_token(*TOKENS))
    try:
        thread = IssueThread(api, repository, number)
        thread.locate(attempts=3)
    except ApiError as error:
        if error.status in (404, 410):
            raise BadInput(
                f"{api.host} has no issue {repository}#{number} that this token can see. "
                "Check --issue, GITHUB_API_URL and the token's access to the repository."
            ) from error
        if error.refused and error.status in (401, 403):
            raise BadInput(f"The token was refused: {error} Set GITHUB_TOKEN to a valid one.") from error
        if error.refused:
            raise BadInput(f"Cannot read {repository}#{number}: {error}") from error
        raise PerfbisectError(f"{error} Check GITHUB_API_URL, try later, or leave out --issue.") from error
    return thread


def post_result(thread: IssueThread, result: Result) -> str:
    """Returns the comment's URL."""
    try:
        return thread.write(_key(result.run), render_markdown(hide_within(result), chart=True)).url
    except ApiError as error:
        raise PerfbisectError(
            f"The result was not posted: {error} "
            f"It is kept; send it with: perfbisect report {result.run} --issue '{thread}'"
        ) from error


class LiveComment:
    """A listener that edits from a thread of its own, so that GitHub cannot hold up the run."""

    def __init__(self, thread: IssueThread) -> None:
        self._thread = thread
        self._started: Started | None = None
        self._progress: dict[str, Progress] = {}
        self._found: dict[tuple[str, str], Found] = {}
        self._wake, self._is_over = threading.Event(), False
        self._editor = threading.Thread(target=self._keep_editing, daemon=True)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._progress[event.target] = event
        elif isinstance(event, Found):
            self._found[event.target, event.name] = event
            self._wake.set()
        elif isinstance(event, Withdrawn):
            self._found.pop((event.target, event.name), None)
            self._wake.set()
        elif isinstance(event, Started) and not self._started:
            self._start(event)
        elif isinstance(event, Started):
            self._replace(event)

    def finish(self, result: Result) -> str:
        self._stop_editing()
        return post_result(self._thread, result)

    def abort(self, message: str) -> None:
        """Say that the run has stopped. Never raises: the caller has its own error to tell."""
        self._stop_editing()
        if self._started and not self._thread.api.quiet_for():
            text = f"**perfbisect stopped** on {_subject(self._started)}.\n\n{fence(hide(message)[:2000])}"
            with suppress(ApiError):
                self._thread.write(_key(self._started.run), text, attempts=2)

    def _start(self, started: Started) -> None:
        # Only a write shows that the token may write, so the first one is made before any build.
        try:
            self._thread.write(_key(started.run), self._text(started), attempts=1)
        except ApiError as error:
            if error.refused:
                raise BadInput(
                    f"Cannot comment on {self._thread}: {error} "
                    "The token needs write access to issues, and the issue must not be locked."
                ) from error
        self._started = started
        self._editor.start()

    def _replace(self, started: Started) -> None:
        """The run has begun anew under another id, which has a comment of its own."""
        self.abort(f"Its stored launches no longer hold, so run {started.run} measures anew.")
        self._found.clear()
        self._is_over = False
        self._editor = threading.Thread(target=self._keep_editing, daemon=True)
        self._start(started)

    def _keep_editing(self) -> None:
        assert self._started
        shown = None
        while True:
            self._wake.wait(SECONDS_BETWEEN_EDITS)
            self._wake.clear()
            if self._is_over:
                return
            text = self._text(self._started)
            if text != shown and not self._thread.api.quiet_for():
                with suppress(ApiError):
                    self._thread.write(_key(self._started.run), text, attempts=1)
                    shown = text

    def _stop_editing(self) -> None:
        # An edit still on its way must not land on top of the result.
        self._is_over = True
        self._wake.set()
        if self._editor.is_alive():
            self._editor.join()

    def _findings(self) -> list[str]:
        lines = [
            f"- On {code(each.target)}: {code(each.name)} {code(each.subject)}, "
            + code(hide(speeds_text(each.speeds, with_change=True)))
            for each in list(self._found.values())
        ]
        return [
            "**Confirmed so far**, while it checks that this lasts and looks for more:",
            *lines,
            "",
        ] * bool(lines)

    def _text(self, started: Started) -> str:
        rows = [_row(name, self._progress.get(name)) for name in started.targets]
        head = [
            f"**perfbisect is running** on {_subject(started)}, {started.commits} commits.",
            "",
            *self._findings(),
            "| Target | Step | Range left | Builds | Launches | Time left |",
            "|---|---|---|--:|--:|--:|",
        ]
        return "\n".join(head + rows)


def _key(run: str) -> str:
    return f"run {run}"


def _subject(started: Started) -> str:
    return f"{code(started.repo)}, {code(started.good[:9])} to {code(started.bad[:9])}"


def _row(name: str, now: Progress | None) -> str:
    if not now:
        return f"| {cell(name)} | waiting | | | | |"
    left = "" if now.seconds_left is None else f"about {format_forecast(now.seconds_left)}"
    span = f"{cell(now.low)} to {cell(now.high)}, {now.commits_left} commits"
    cells = [cell(name), cell(hide(f"{now.step}: {now.doing}")), span, now.builds, now.launches, left]
    return f"| {' | '.join(map(str, cells))} |"
