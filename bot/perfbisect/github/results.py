"""The jobs that merge the targets' results into the bot's answer, while they run and once all have ended."""

import time
from contextlib import closing
from enum import StrEnum

from perfbisect.config import Config
from perfbisect.errors import PerfbisectError
from perfbisect.git.repository import Repository
from perfbisect.github.actions import (
    Answer,
    Job,
    Upload,
    WorkflowRun,
    add_to_summary,
    replying_on_failure,
    write_answer,
)
from perfbisect.github.issues import IssueThread, marker
from perfbisect.github.plan import JobPlan, timeout_minutes
from perfbisect.github.trust import open_history
from perfbisect.github.uploads import UploadRefused, check_result, describe_culprits, read_upload
from perfbisect.projects.names import UPSTREAM
from perfbisect.report.answer import VERDICT_WORDS
from perfbisect.report.check_report import check_state
from perfbisect.report.markdown import code, render_markdown
from perfbisect.result import Result, TargetResult
from perfbisect.system.secrets import hide_within

_FIRST_PAUSE_SECONDS = 2.0
_SECONDS_TO_GET_A_RUNNER = 90.0  # GitHub gives an idle runner 60 s to take a job.
_MOST_NAMED = 20
_NO_RUNNER = "It never got a runner. Check that one with its `runs_on` labels is online."
_NO_RESULT = "Its job failed and left no result. See the log."


class _Pending(StrEnum):
    """Why a target has no result yet. The answer shows these values."""

    RUNNING = "running"
    WAITING = "waiting for a runner"


def post_final_result(plan: JobPlan, config: Config) -> str:
    """Put all targets' results into the answer, and tell the asker. Return a line for the job's log."""
    run = WorkflowRun.current()
    thread = run.thread(plan.repository, plan.issue)
    with (
        replying_on_failure(thread, plan.comment, run, "could not post its result; re-run the report job"),
        closing(_Outcomes(plan, config, run)) as outcomes,
    ):
        outcomes.refresh(is_final=True)
        text = outcomes.answer_text()
        add_to_summary(text)  # This comes first, so that the result can be read even if the comment fails.
        url = _edit_answer(thread, outcomes, text)
        _notify(thread, plan, "reply", f"has finished ({outcomes.verdicts()}). [Result]({url})")
    return f"The result is at {url}"


def post_results_so_far(plan: JobPlan, config: Config) -> str:
    """Post the targets that have ended, and tell of those that get no runner. Return a line for the log.

    This waits for no target to end, since hosted jobs are billed by the minute.
    """
    run = WorkflowRun.current()
    thread = run.thread(plan.repository, plan.issue)
    with (
        replying_on_failure(thread, plan.comment, run, "could not check on its targets, which go on"),
        closing(_Outcomes(plan, config, run)) as outcomes,
    ):
        interim = _InterimAnswer(thread, outcomes)
        interim.update()
        deadline = time.monotonic() + _SECONDS_TO_GET_A_RUNNER
        pause = _FIRST_PAUSE_SECONDS
        while interim.has_untold_stall() and time.monotonic() < deadline:
            time.sleep(pause)
            pause *= 1.2
            interim.update()
        interim.tell_of_stalled_targets()
    return "Later jobs will post the rest."


def failed_target(name: str, reason: str) -> TargetResult:
    """Return the result of a target that has none of its own."""
    return TargetResult(name=name, verdict="error", error=reason)


class _Outcomes:
    """What has become of each target of a plan: a checked result, a failure, or nothing yet."""

    def __init__(self, plan: JobPlan, config: Config, run: WorkflowRun) -> None:
        self.plan = plan
        self.config = config
        self.run = run
        self.pending: dict[str, _Pending] = {}
        self._results: dict[str, Result] = {}
        self._failures: dict[str, str] = {}
        self._opened_history: Repository | None = None

    def close(self) -> None:
        if self._opened_history:
            self._opened_history.close()

    def refresh(self, *, is_final: bool) -> None:
        """Ask GitHub about the targets that were pending. In the end, none counts as pending any more."""
        # The jobs are listed first, so that each that has ended has its upload in the later list.
        jobs = self.run.jobs()
        uploads = self.run.uploads()
        self.pending = {}
        for name in self.plan.targets:
            if name in self._results or name in self._failures:
                continue
            job = jobs.get(f"bisect {name}")
            status = job.status if job else None
            if is_final or status == "completed":
                self._settle(name, job, uploads.get(f"perfbisect-{name}"))
            elif status == "in_progress":
                self.pending[name] = _Pending.RUNNING
            else:
                self.pending[name] = _Pending.WAITING

    def answer_text(self) -> str:
        """Return the Markdown of the bot's answer."""
        report = render_markdown(self._merged(), chart=True, pending=self.pending)
        return f"{report}\n[Logs, report.html and the launches]({self.run.url})"

    def verdicts(self) -> str:
        """Return each settled target with its verdict, in one line of Markdown."""
        result = self._merged()
        parts = []
        for target in result.targets:
            state = check_state(target) if result.kind == "check" else VERDICT_WORDS[target.verdict]
            parts.append(f"{code(target.name)}: {state}")
        return "; ".join(parts)

    def _merged(self) -> Result:
        """Return one result. All but the targets' own parts comes from the plan, the config and our clone."""
        targets = []
        for name in self.plan.targets:
            if name in self._results:
                targets.append(self._results[name].targets[0])
            elif name in self._failures:
                targets.append(failed_target(name, self._failures[name]))
        merged = self.plan.result(targets)
        merged.min_effect = self.config.search.min_effect
        merged.upstream_web_url = UPSTREAM.home_url
        merged.notices = list(self.plan.notices)
        for result in self._results.values():
            merged.notices += result.notices
            merged.commits |= result.commits
        # Our own descriptions come last, so that no upload can replace them.
        for result in self._results.values():
            merged.commits |= describe_culprits(result, self._history())
            merged.web_url = self._history().web_url
        return hide_within(merged.with_farthest_good())

    def _history(self) -> Repository:
        if self._opened_history is None:
            self._opened_history = open_history(self.config, self.plan.repository, self.plan.pull_head)
        return self._opened_history

    def _settle(self, name: str, job: Job | None, upload: Upload | None) -> None:
        """Record the result of a target whose job is over, or why it has none."""
        never_ran = job is not None and not job.runner_name and job.conclusion != "success"
        if never_ran or (job is None and upload is None):
            self._failures[name] = _NO_RUNNER
            return
        interruption = self._interruption(job)
        if upload is None:
            self._failures[name] = interruption or _NO_RESULT
            return
        try:
            result, notices = read_upload(self.run, job, upload)
            check_result(result, self.plan, name, self._history())
        except UploadRefused as refusal:
            self._failures[name] = interruption or f"Its upload was refused: {refusal}."
            return
        except PerfbisectError as error:
            self._failures[name] = f"Its upload could not be read; re-run the report job. {error}"
            return
        if interruption:
            notices.insert(0, interruption)
        [target] = result.targets
        target.notices = notices + target.notices
        if target.next_command:
            target.next_command = self.plan.next_comment(target.next_command, name)
        self._results[name] = result

    def _interruption(self, job: Job | None) -> str | None:
        """Return a notice if the job was cancelled or timed out."""
        if not job or job.conclusion not in ("cancelled", "timed_out"):
            return None
        # A job that passes its time limit may be listed as cancelled.
        timed_out = job.conclusion == "timed_out" or job.minutes >= timeout_minutes(self.plan.budget)
        ending = "timed out" if timed_out else "was cancelled"
        return f"It {ending}. The same comment again goes on from there."


class _InterimAnswer:
    """The bot's answer while some targets are pending. One that gets no runner is called stalled."""

    def __init__(self, thread: IssueThread, outcomes: _Outcomes) -> None:
        self._thread = thread
        self._outcomes = outcomes
        self._pending: dict[str, _Pending] = {}
        self._url: str | None = None  # The answer's URL is known once it has a result.
        # These are the notifications that earlier jobs have sent.
        markers = tuple(marker(f"{occasion} {outcomes.plan.comment}") for occasion in ("waiting", "early"))
        self._told = "".join(each.body for each in thread.own_comments() if each.body.startswith(markers))

    def update(self) -> None:
        """Post any new results. Each edit may have replaced a newer one, so another look follows it."""
        outcomes = self._outcomes
        while True:
            outcomes.refresh(is_final=False)
            if outcomes.pending == self._pending:
                return
            if 0 < len(outcomes.pending) < len(outcomes.plan.targets):
                self._url = _edit_answer(self._thread, outcomes, outcomes.answer_text())
            self._pending = outcomes.pending

    def has_untold_stall(self) -> bool:
        """Tell whether a target lacks a runner and no job has told the asker yet."""
        return any(code(name) not in self._told for name in self._stalled()[:_MOST_NAMED])

    def tell_of_stalled_targets(self) -> None:
        """Notify the asker of targets that are newly stalled, or that alone hold up the results."""
        stalled = self._stalled()
        if not stalled:
            return
        names = ", ".join(map(code, stalled[:_MOST_NAMED]))
        if len(stalled) > _MOST_NAMED:
            names += " and more"
        stall = (
            f"{names} still waiting for a runner: none with the labels of `runs_on` is online and idle. "
            "GitHub keeps a job waiting for 24 hours. "
            "`/perfbisect cancel` ends the run and posts what it has."
        )
        outcomes = self._outcomes
        if self._url and not self._running():
            text = f"has results so far ({outcomes.verdicts()}), with {stall} [Result]({self._url})"
            _notify(self._thread, outcomes.plan, "early", text)
        elif self.has_untold_stall():
            _notify(self._thread, outcomes.plan, "waiting", f"has {stall} [Jobs]({outcomes.run.url})")

    def _running(self) -> list[str]:
        return [name for name, state in self._pending.items() if state is _Pending.RUNNING]

    def _stalled(self) -> list[str]:
        tables = self._outcomes.config.targets
        # Targets that share a runner take turns.
        busy_labels = [set(tables[name].runs_on) for name in self._running()]
        return [name for name in self._pending if set(tables[name].runs_on) not in busy_labels]


def _edit_answer(thread: IssueThread, outcomes: _Outcomes, text: str) -> str:
    """Replace the text of the bot's answer, and return its URL."""
    run = outcomes.run
    answer = Answer(outcomes.plan.comment, bool(outcomes.pending), run.repository, run.id)
    return write_answer(thread, answer, text).url


def _notify(thread: IssueThread, plan: JobPlan, occasion: str, text: str) -> None:
    """Mention the asker in a comment of its own for each occasion, because an edit notifies nobody."""
    thread.write(f"{occasion} {plan.comment}", f"@{plan.asker} perfbisect {text}")
