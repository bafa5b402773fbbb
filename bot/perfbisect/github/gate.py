"""The gate job: decides whether a comment starts anything, and answers it."""

import json
import re

from perfbisect.config import Config, find_config, load_config
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.actions import WorkflowRun, append_to, variable
from perfbisect.github.admission import admit
from perfbisect.github.answer import Answer, read_answers, write_answer
from perfbisect.github.command import USAGE, command_line, parse_command
from perfbisect.github.failures import replying_on_failure
from perfbisect.github.plan import JobPlan
from perfbisect.github.planning import make_job_plan, matrix, served_targets
from perfbisect.github.pull_requests import NotAccepted
from perfbisect.github.suggestion import suggestion
from perfbisect.github.thread import IssueThread
from perfbisect.github.trigger import Trigger, commented, read_event, relayed
from perfbisect.quantities import format_duration
from perfbisect.report.markdown import code, fence, prose
from perfbisect.system.secrets import hide, note_secrets

_REPOSITORY_LINE = re.compile(rb"""(?m)^[ \t]*(?:github\.)?repository *= *["']([\w.-]+/[\w.-]+)["']""")


def gate() -> str:
    """Returns a line for the job's log."""
    event, run = read_event(), WorkflowRun.current()
    if variable("GITHUB_EVENT_NAME") == "workflow_dispatch":
        repository = _relaying_repository()
        trigger = relayed(event, run.api_for(repository), repository)
    else:
        trigger = commented(event)
    if not trigger:
        return "This is no new command from a person."
    thread = IssueThread(run.api_for(trigger.repository), trigger.repository, trigger.issue)
    with replying_on_failure(thread, trigger.comment, run, "failed"):
        if not admit(thread, trigger):
            return f"{trigger.asker} has no write permission."
        return _answer(thread, trigger, run)


def bot_config() -> Config:
    return load_config(find_config(None))


def _relaying_repository() -> str:
    try:
        repository = bot_config().github.repository
    except BadInput:
        # Even a broken config may say where to tell of it.
        path = find_config(None)
        if not (line := path and _REPOSITORY_LINE.search(path.read_bytes())):
            raise
        return line[1].decode()
    if not repository:
        raise BadInput("Set github.repository in config.toml to the repository whose comments are relayed.")
    return repository


def _answer(thread: IssueThread, trigger: Trigger, run: WorkflowRun) -> str:
    answers = read_answers(thread)
    if any(answer.command == trigger.comment and answer.run != run.id for answer in answers):
        return "Another workflow run has taken this command."
    plan = None
    note_secrets(command_line(trigger.body))
    try:
        if trigger.edited:
            raise PerfbisectError("The comment was edited after it was relayed. Write it as a new comment.")
        command = parse_command(trigger.body)
        if command.verb == "cancel":
            text = _cancel(run, [answer for answer in answers if answer.command < trigger.comment])
        elif command.verb == "help":
            text = _help(bot_config())
        elif command.verb == "suggest":
            text = _suggest(thread, trigger, bot_config())
        else:
            config = bot_config()
            plan = make_job_plan(command, trigger, config, thread.api)
            text = _started(plan, run)
    except NotAccepted as question:
        text = str(question)
    except PerfbisectError as error:
        text = f"**perfbisect did nothing.** {prose(hide(str(error)))}"
        if isinstance(error, BadInput):
            text += f"\n\n{fence(USAGE)}"
    comment = write_answer(thread, Answer(trigger.comment, bool(plan), run.repository, run.id), text)
    if plan:
        append_to("GITHUB_OUTPUT", f"plan={plan.encode()}\nmatrix={json.dumps(matrix(plan, config))}")
    return f"Answered: {comment.url}"


def _cancel(run: WorkflowRun, answers: list[Answer]) -> str:
    working = [answer.run for answer in answers if answer.working and answer.repository == run.repository]
    cancelled = sum(run.cancel(other) for other in working)
    if not cancelled:
        return "perfbisect has nothing running here."
    runs = "1 run" if cancelled == 1 else f"{cancelled} runs"
    return f"perfbisect is cancelling {runs}. The same command again goes on from there."


def _suggest(thread: IssueThread, trigger: Trigger, config: Config) -> str:
    try:
        return suggestion(thread, trigger, config)
    except BadInput as error:
        return f"No command can be made from this issue. {prose(hide(str(error)))}\n\n{_help(config)}"


def _help(config: Config) -> str:
    named = {"Targets": served_targets(config), "Models": config.models, "Requests": config.requests}
    lines = [f"- {what}: {', '.join(map(code, names))}" for what, names in named.items() if names]
    budget = f"Each gets {format_duration(config.github.budget)}"
    return "\n".join(
        [
            "perfbisect finds the commit that changed the speed between two versions.",
            "",
            fence(USAGE),
            "",
            *lines,
            "",
            f"Without `--target`, every target runs. {budget}, and the same comment again resumes.",
        ]
    )


def _started(plan: JobPlan, run: WorkflowRun) -> str:
    good, bad = map(code, plan.labels)
    if plan.verb == "compare":
        what = f"comparing {good} with {bad}"
    elif plan.verb == "check":
        what = f"checking {bad} against its merge base, {good}"
    elif plan.looks_back:
        what = f"looking back from {bad} for a commit to bisect from, at most as far as {good}"
    else:
        what = f"bisecting {good} to {bad}: {plan.commits} commits, about {plan.steps} steps for one culprit"
    return "\n\n".join(
        [
            f"**perfbisect has started** {what}. [Live log]({run.url})",
            f"Targets: {', '.join(map(code, plan.targets))}, at most {format_duration(plan.budget)} each. "
            "To stop, comment `/perfbisect cancel`.",
            prose(hide(" ".join([*plan.resolutions, *plan.notices]))),
            fence(plan.command()),
        ]
    )
