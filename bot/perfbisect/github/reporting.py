"""The watch and report jobs, which put the targets' results into the gate's comment."""

import time
from contextlib import closing, suppress

from perfbisect.config.tables import Config
from perfbisect.github.actions import WorkflowRun, append_to
from perfbisect.github.answer import Answer, write_answer
from perfbisect.github.api import ApiError
from perfbisect.github.outcomes import RUNNING, WAITING, Outcomes
from perfbisect.github.plan import JobPlan
from perfbisect.github.thread import IssueThread
from perfbisect.report.answer import STATES
from perfbisect.report.escape import code
from perfbisect.report.markdown import render_markdown
from perfbisect.result import Result

FIRST_PAUSE = 2.0
LONGEST_PAUSE = 60.0  # two requests a look, of the token's 1,000 an hour
STALLED_AFTER = 300.0  # more than a runner needs to go from one job to the next
WATCH_SECONDS = 340 * 60  # a hosted job is ended after 360 minutes


def watch(plan: JobPlan, config: Config) -> str:
    """Post results as they come, for as long as one could be held up by another target."""
    run = WorkflowRun()
    thread = IssueThread(run.api_for(plan.repository), plan.repository, plan.issue)
    started = changed = time.monotonic()
    pause, shown, url = FIRST_PAUSE, None, None
    with closing(Outcomes(plan, config, run)) as outcomes:
        while time.monotonic() - started < WATCH_SECONDS:
            with suppress(ApiError):
                outcomes.refresh(final=False)
                states = list(outcomes.pending.values())
                if not states:
                    break
                if len(states) < len(plan.targets) and outcomes.pending != shown:
                    url = _write(thread, outcomes, _text(outcomes))
                    shown, changed = outcomes.pending, time.monotonic()
                stalled = RUNNING not in states and time.monotonic() - changed >= STALLED_AFTER
                if url and stalled:
                    waiting = f"{', '.join(map(code, outcomes.pending))} still {WAITING}"
                    line = f"has results so far ({_verdicts(outcomes.merged())}), with {waiting}"
                    _notify(thread, f"early {plan.comment}", plan, line, url)
                    changed = float("inf")
                # The report job follows as soon as the last target ends.
                if url and len(states) == 1 and (states == [RUNNING] or stalled):
                    break
            time.sleep(pause)
            pause = min(pause * 1.2, LONGEST_PAUSE)
    return "The report job will post the rest."


def report(plan: JobPlan, config: Config) -> str:
    run = WorkflowRun()
    thread = IssueThread(run.api_for(plan.repository), plan.repository, plan.issue)
    with closing(Outcomes(plan, config, run)) as outcomes:
        outcomes.refresh(final=True)
        text = _text(outcomes)
        # First, so that the result can be read even if GitHub refuses the comment.
        append_to("GITHUB_STEP_SUMMARY", text)
        url = _write(thread, outcomes, text)
        _notify(thread, f"reply {plan.comment}", plan, f"has finished ({_verdicts(outcomes.merged())})", url)
    return f"Posted: {url}"


def _text(outcomes: Outcomes) -> str:
    body = render_markdown(outcomes.merged(), chart=True, pending=outcomes.pending)
    return f"{body}\n[Logs, report.html and the launches]({outcomes.run.url})"


def _write(thread: IssueThread, outcomes: Outcomes, text: str) -> str:
    answer = Answer(outcomes.plan.comment, bool(outcomes.pending), outcomes.run.repository, outcomes.run.id)
    return write_answer(thread, answer, text).url


def _notify(thread: IssueThread, key: str, plan: JobPlan, line: str, url: str) -> None:
    """An edit notifies nobody."""
    thread.write(key, f"@{plan.asker} perfbisect {line}. [Result]({url})")


def _verdicts(result: Result) -> str:
    return "; ".join(f"{code(target.name)}: {STATES[target.verdict]}" for target in result.targets)
