"""The report job, which puts the targets' results into the gate's comment."""

from contextlib import closing

from perfbisect.config import Config
from perfbisect.github.actions import WorkflowRun, append_to
from perfbisect.github.answer import Answer, write_answer
from perfbisect.github.failures import replying_on_failure
from perfbisect.github.outcomes import Outcomes
from perfbisect.github.plan import JobPlan
from perfbisect.github.thread import IssueThread
from perfbisect.report import check_report
from perfbisect.report.answer import VERDICT_WORDS
from perfbisect.report.markdown import code, render_markdown
from perfbisect.result import Result, TargetResult


def report(plan: JobPlan, config: Config) -> str:
    run = WorkflowRun.current()
    thread = IssueThread(run.api_for(plan.repository), plan.repository, plan.issue)
    with (
        replying_on_failure(thread, plan.comment, run, "could not post its result; re-run the report job"),
        closing(Outcomes(plan, config, run)) as outcomes,
    ):
        outcomes.refresh(final=True)
        text = comment_text(outcomes)
        # First, so that the result can be read even if GitHub refuses the comment.
        append_to("GITHUB_STEP_SUMMARY", text)
        url = write_results(thread, outcomes, text)
        notify(thread, "reply", plan, f"has finished ({verdicts(outcomes.merged())}). [Result]({url})")
    return f"Posted: {url}"


def comment_text(outcomes: Outcomes) -> str:
    body = render_markdown(outcomes.merged(), chart=True, pending=outcomes.pending)
    return f"{body}\n[Logs, report.html and the launches]({outcomes.run.url})"


def write_results(thread: IssueThread, outcomes: Outcomes, text: str) -> str:
    """Returns the comment's URL."""
    answer = Answer(outcomes.plan.comment, bool(outcomes.pending), outcomes.run.repository, outcomes.run.id)
    return write_answer(thread, answer, text).url


def notify(thread: IssueThread, occasion: str, plan: JobPlan, line: str) -> None:
    """A comment of its own for each occasion, because an edit notifies nobody."""
    thread.write(f"{occasion} {plan.comment}", f"@{plan.asker} perfbisect {line}")


def verdicts(result: Result) -> str:
    return "; ".join(f"{code(target.name)}: {_state(result, target)}" for target in result.targets)


def _state(result: Result, target: TargetResult) -> str:
    if result.kind == "check":
        return check_report.state(target)
    return VERDICT_WORDS[target.verdict]
