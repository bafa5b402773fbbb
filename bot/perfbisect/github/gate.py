"""The gate job: decides whether a comment starts anything, and answers it."""

import json
import re
from contextlib import suppress

from perfbisect.config.load import find_config, load_config
from perfbisect.config.tables import Config
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.actions import WorkflowRun, append_to, variable
from perfbisect.github.answer import Answer, read_answers, write_answer
from perfbisect.github.api import ApiError, GitHubClient, read_token
from perfbisect.github.command import USAGE, parse_command
from perfbisect.github.plan import JobPlan
from perfbisect.github.planning import make_job_plan, matrix, served_targets
from perfbisect.github.thread import IssueThread
from perfbisect.github.trigger import Trigger, commented, may_command, read_event, relayed
from perfbisect.quantities import format_duration
from perfbisect.report.escape import code, fence, prose

WORKFLOW = "perfbisect.yml"


def gate() -> str:
    """Returns a line for the job's log."""
    event, run = read_event(), WorkflowRun()
    trigger = (
        _relayed(event, run) if variable("GITHUB_EVENT_NAME") == "workflow_dispatch" else commented(event)
    )
    if not trigger:
        return "This is no new command from a person."
    thread = _admit(run.api_for(trigger.repository), trigger)
    if not thread:
        return f"{trigger.asker} has no write permission."
    answers = read_answers(thread)
    if any(answer.command == trigger.comment and answer.run != run.id for answer in answers):
        return "Another workflow run has taken this command."
    plan = None
    try:
        command = parse_command(trigger.body)
        if command.verb == "cancel":
            text = _cancel(run, [answer for answer in answers if answer.command < trigger.comment])
        elif command.verb == "help":
            text = _help(bot_config())
        else:
            config = bot_config()
            plan = make_job_plan(command, trigger, config, thread.api)
            text = _started(plan, run)
    except PerfbisectError as error:
        text = f"**perfbisect did nothing.** {prose(str(error))}"
        if isinstance(error, BadInput):
            text += f"\n\n{fence(USAGE)}"
    comment = write_answer(thread, Answer(trigger.comment, bool(plan), run.repository, run.id), text)
    if plan:
        append_to("GITHUB_OUTPUT", f"plan={plan.encode()}\nmatrix={json.dumps(matrix(plan, config))}")
    return f"Answered: {comment.url}"


def relay() -> str:
    """The gate of a public repository, whose runners and config are in a private one."""
    trigger, run = commented(read_event()), WorkflowRun()
    if not trigger:
        return "This is no new command from a person."
    thread = _admit(run.api, trigger)
    if not thread:
        return f"{trigger.asker} has no write permission."
    try:
        runners = variable("PERFBISECT_RUNNERS").strip()
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", runners):
            raise BadInput("PERFBISECT_RUNNERS must be OWNER/REPO.")
        api = GitHubClient(read_token("PERFBISECT_DISPATCH_TOKEN"))
        private = api.github.get_repo(runners)
        branch = api.call(lambda: private.default_branch)
        # Safe to repeat, because the gate there drops a command that has its answer.
        inputs = trigger.dispatch_inputs()
        api.call(lambda: private.get_workflow(WORKFLOW).create_dispatch(branch, inputs, throw=True))
    except PerfbisectError as error:
        text = f"**perfbisect could not pass this on to its runners.** {prose(str(error))} [Log]({run.url})"
        thread.write(f"relay {trigger.comment}", text)
        raise
    return "Passed on."


def bot_config() -> Config:
    return load_config(find_config(None))


def _relayed(event: dict[str, object], run: WorkflowRun) -> Trigger | None:
    repository = bot_config().github.repository
    if not repository:
        raise BadInput("Set github.repository in config.toml to the repository whose comments are relayed.")
    return relayed(event, run.api_for(repository), repository)


def _admit(api: GitHubClient, trigger: Trigger) -> IssueThread | None:
    """A stranger gets a reaction and no comment, so that nobody can make the bot talk."""
    allowed = may_command(api, trigger)
    thread = IssueThread(api, trigger.repository, trigger.issue)
    with suppress(ApiError):
        thread.react(trigger.comment, "eyes" if allowed else "-1")
    return thread if allowed else None


def _cancel(run: WorkflowRun, answers: list[Answer]) -> str:
    working = [answer.run for answer in answers if answer.working and answer.repository == run.repository]
    cancelled = sum(run.cancel(other) for other in working)
    if not cancelled:
        return "perfbisect has nothing running here."
    runs = "1 run" if cancelled == 1 else f"{cancelled} runs"
    return f"perfbisect is cancelling {runs}. The same command again goes on from there."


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
    else:
        what = f"bisecting {good} to {bad}: {plan.commits} commits, about {plan.steps} steps for one culprit"
    return "\n\n".join(
        [
            f"**perfbisect has started** {what}. [Live log]({run.url})",
            f"Targets: {', '.join(map(code, plan.targets))}, at most {format_duration(plan.budget)} each. "
            "To stop, comment `/perfbisect cancel`.",
            prose(" ".join([*plan.resolutions, *plan.notices])),
            fence(plan.command()),
        ]
    )
