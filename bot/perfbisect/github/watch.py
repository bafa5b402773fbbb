"""What is posted before the last target ends. Hosted jobs are billed by the minute, waiting included."""

import time
from contextlib import closing, suppress

from perfbisect.config import Config
from perfbisect.github.actions import WorkflowRun
from perfbisect.github.api import ApiError
from perfbisect.github.failures import replying_on_failure
from perfbisect.github.outcomes import RUNNING, Outcomes
from perfbisect.github.plan import JobPlan
from perfbisect.github.reporting import comment_text, notify, verdicts, write_results
from perfbisect.github.thread import IssueThread, marker
from perfbisect.report.markdown import code

FIRST_PAUSE = 2.0
LONGEST_PAUSE = 60.0  # two requests a look, of the token's 1,000 an hour
STALLED_AFTER = 90.0  # GitHub gives an idle runner 60 s to take a job
BLIND_SECONDS = 300.0  # for which GitHub may fail
WATCH_SECONDS = 340 * 60  # a hosted job is ended after 360 minutes
MOST_NAMED = 20
_DONE = "Later jobs will post the rest."


def update(plan: JobPlan, config: Config) -> str:
    """Post the results so far, and tell of targets that get no runner. It waits for no target to end."""
    run = WorkflowRun.current()
    thread = IssueThread(run.api_for(plan.repository), plan.repository, plan.issue)
    with (
        replying_on_failure(thread, plan.comment, run, "could not check on its targets, which go on"),
        closing(Outcomes(plan, config, run)) as outcomes,
    ):
        watcher = _Watcher(thread, outcomes)
        watcher.look()
        started, pause = time.monotonic(), FIRST_PAUSE
        while watcher.has_untold() and time.monotonic() - started < STALLED_AFTER:
            time.sleep(pause)
            pause *= 1.2
            watcher.look()
        watcher.tell_of_waiting()
    return _DONE


def watch(plan: JobPlan, config: Config) -> str:
    """For workflow files that start no job when a target ends: stay for as long as one could be held up."""
    run = WorkflowRun.current()
    thread = IssueThread(run.api_for(plan.repository), plan.repository, plan.issue)
    started = looked = time.monotonic()
    pause = FIRST_PAUSE
    with closing(Outcomes(plan, config, run)) as outcomes:
        watcher = _Watcher(thread, outcomes)
        while time.monotonic() < min(started + WATCH_SECONDS, looked + BLIND_SECONDS):
            with suppress(ApiError):
                watcher.look()
                # The report job follows as soon as the last target ends.
                if list(outcomes.pending.values()) in ([], [RUNNING]):
                    break
                if time.monotonic() - watcher.changed >= STALLED_AFTER:
                    watcher.tell_of_waiting()
                    if not watcher.running:
                        break
                looked = time.monotonic()
            pause = min(pause * 1.2, LONGEST_PAUSE) if watcher.running else FIRST_PAUSE
            time.sleep(pause)
    return _DONE


class _Watcher:
    def __init__(self, thread: IssueThread, outcomes: Outcomes) -> None:
        self._thread = thread
        self._outcomes = outcomes
        self._seen: dict[str, str] = {}
        self._url: str | None = None  # of the comment, once it has a result
        notices = tuple(marker(f"{occasion} {outcomes.plan.comment}") for occasion in ("waiting", "early"))
        self._told = "".join(each.body for each in thread.own_comments() if each.body.startswith(notices))
        self.changed = time.monotonic()

    @property
    def running(self) -> list[str]:
        return [name for name, state in self._seen.items() if state == RUNNING]

    @property
    def _waiting(self) -> list[str]:
        tables = self._outcomes.config.targets
        # Targets that share a runner take turns.
        taken = [set(tables[name].runs_on) for name in self.running]
        return [name for name in self._seen if set(tables[name].runs_on) not in taken]

    def has_untold(self) -> bool:
        """Whether a target lacks a runner and no job has told the asker yet."""
        return any(code(name) not in self._told for name in self._waiting[:MOST_NAMED])

    def look(self) -> None:
        """Each edit is followed by another look, since it may have landed on another job's newer one."""
        outcomes = self._outcomes
        while True:
            outcomes.refresh(final=False)
            if outcomes.pending == self._seen:
                return
            if 0 < len(outcomes.pending) < len(outcomes.plan.targets):
                self._url = write_results(self._thread, outcomes, comment_text(outcomes))
            self._seen, self.changed = outcomes.pending, time.monotonic()

    def tell_of_waiting(self) -> None:
        plan, waiting = self._outcomes.plan, self._waiting
        names = ", ".join(map(code, waiting[:MOST_NAMED])) + " and more" * (len(waiting) > MOST_NAMED)
        line = (
            f"{names} still waiting for a runner: none with the labels of `runs_on` is online and idle. "
            "GitHub keeps a job waiting for 24 hours. `/perfbisect cancel` ends the run and posts what it has"
        )
        if waiting and self._url and not self.running:
            line = f"has results so far ({verdicts(self._outcomes.merged())}), with {line}"
            notify(self._thread, "early", plan, f"{line}. [Result]({self._url})")
        elif self.has_untold():
            notify(self._thread, "waiting", plan, f"has {line}. [Jobs]({self._outcomes.run.url})")
        self._told += names
