"""Post a run to the issue that --issue names, as one comment that is edited while the run goes on."""

import threading
from contextlib import suppress

from perfbisect.config import TOKENS, read_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.events import Event, Found, Progress, SmallGap, Started, Withdrawn
from perfbisect.github.issues import IssueThread, parse_issue
from perfbisect.github_client import ApiError, GitHubClient
from perfbisect.quantities import format_forecast
from perfbisect.report.advice import small_gap_line, suggestion_line
from perfbisect.report.markdown import cell, code, fence, render_line, render_markdown
from perfbisect.report.phrases import speeds_text
from perfbisect.result import Result
from perfbisect.system.secrets import hide, hide_within

# This makes 120 edits an hour, well under the 500 that GitHub allows.
SECONDS_BETWEEN_EDITS = 30.0


def connect_issue(name: str) -> IssueThread:
    """Return the issue that --issue names, once the server has accepted the name and the token."""
    repository, number = parse_issue(name.strip())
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
    """Write the result into the comment of its run, and return that comment's URL."""
    text = render_markdown(hide_within(result), chart=True)
    try:
        return thread.write(_comment_key(result.run), text).url
    except ApiError as error:
        raise PerfbisectError(
            f"The result was not posted: {error} "
            f"It is kept; send it with: perfbisect report {result.run} --issue '{thread}'"
        ) from error


class LiveComment:
    """A listener that edits its comment from a thread of its own, so that GitHub cannot hold up the run."""

    def __init__(self, thread: IssueThread) -> None:
        self._thread = thread
        self._started: Started | None = None
        self._progress: dict[str, Progress] = {}
        self._found: dict[tuple[str, str], Found] = {}
        self._small_gaps: dict[str, SmallGap] = {}
        self._editor: threading.Thread | None = None
        self._wake_editor = threading.Event()
        self._is_over = False

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                if self._started:
                    # The run has begun anew under another id, which gets a comment of its own.
                    self.abort(f"Its stored launches no longer hold, so run {event.run} measures anew.")
                    self._found.clear()
                    self._small_gaps.clear()
                self._start(event)
            case Progress():
                self._progress[event.target] = event
            case Found():
                self._found[event.target, event.name] = event
                self._small_gaps.pop(event.target, None)
                self._wake_editor.set()
            case SmallGap():
                self._small_gaps[event.target] = event
                self._wake_editor.set()
            case Withdrawn():
                self._found.pop((event.target, event.name), None)
                self._wake_editor.set()

    def finish(self, result: Result) -> str:
        """Replace the progress with the result, and return the comment's URL."""
        self._stop_editing()
        return post_result(self._thread, result)

    def abort(self, message: str) -> None:
        """Say that the run has stopped. This never raises, since the caller has its own error to tell."""
        self._stop_editing()
        if not self._started or self._thread.api.seconds_limited():
            return
        text = f"**perfbisect stopped** on {_range_text(self._started)}.\n\n{fence(hide(message)[:2000])}"
        with suppress(ApiError):
            self._thread.write(_comment_key(self._started.run), text, attempts=2)

    def _start(self, started: Started) -> None:
        # Only a write shows that the token may write, so the first one is made before any build.
        try:
            self._thread.write(_comment_key(started.run), self._text(started), attempts=1)
        except ApiError as error:
            if error.refused:
                raise BadInput(
                    f"Cannot comment on {self._thread}: {error} "
                    "The token needs write access to issues, and the issue must not be locked."
                ) from error
        self._started = started
        self._is_over = False
        self._editor = threading.Thread(target=self._keep_editing, args=(started,), daemon=True)
        self._editor.start()

    def _keep_editing(self, started: Started) -> None:
        shown = None
        while True:
            self._wake_editor.wait(SECONDS_BETWEEN_EDITS)
            self._wake_editor.clear()
            if self._is_over:
                return
            text = self._text(started)
            if text != shown and not self._thread.api.seconds_limited():
                with suppress(ApiError):
                    self._thread.write(_comment_key(started.run), text, attempts=1)
                    shown = text

    def _stop_editing(self) -> None:
        """Wait for the editor to end, since an edit still on its way must not land on top of the result."""
        self._is_over = True
        self._wake_editor.set()
        if self._editor and self._editor.is_alive():
            self._editor.join()

    def _text(self, started: Started) -> str:
        lines = [f"**perfbisect is running** on {_range_text(started)}, {started.commits} commits.", ""]
        confirmed = list(self._found.values())  # The run's own thread may change them meanwhile.
        if confirmed:
            heading = "**Confirmed so far**"
            if any(found.goes_on for found in confirmed):
                heading += ", while it checks that this lasts and looks for more"
            lines.append(f"{heading}:")
            lines += map(_confirmed_item, confirmed)
            lines.append("")
        for gap in list(self._small_gaps.values()):
            lines += _small_gap_lines(gap)
        lines.append("| Target | Step | Range left | Builds | Launches | Time left |")
        lines.append("|---|---|---|--:|--:|--:|")
        for target in started.targets:
            lines.append(_progress_row(target, self._progress.get(target)))
        return "\n".join(lines)


def _comment_key(run: str) -> str:
    return f"run {run}"


def _range_text(started: Started) -> str:
    return f"{code(started.repo)}, {code(started.good[:9])} to {code(started.bad[:9])}"


def _confirmed_item(found: Found) -> str:
    speeds = hide(speeds_text(found.speeds, with_change=True))
    return f"- On {code(found.target)}: {code(found.name)} {code(found.subject)}, {code(speeds)}"


def _small_gap_lines(gap: SmallGap) -> list[str]:
    heading = f"**Small gap** on {code(gap.target)}. {render_line(small_gap_line(gap))}"
    items = [f"- {render_line(suggestion_line(suggestion))}" for suggestion in gap.suggestions]
    return [heading, *items, ""]


def _progress_row(target: str, progress: Progress | None) -> str:
    if not progress:
        return f"| {cell(target)} | waiting | | | | |"
    activity = cell(hide(f"{progress.task}: {progress.doing}"))
    span = f"{cell(progress.low)} to {cell(progress.high)}, {progress.commits_left} commits"
    time_left = ""
    if progress.seconds_left is not None:
        time_left = f"about {format_forecast(progress.seconds_left)}"
    return f"| {cell(target)} | {activity} | {span} | {progress.builds} | {progress.launches} | {time_left} |"
