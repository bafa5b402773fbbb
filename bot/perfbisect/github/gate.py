"""The first job after a comment: decide whether it starts anything, and answer it.

`gate` does that in the repository that has the runners. A public repository has none, so there `relay` checks
the author and passes the comment on to the gate of a private one.
"""

import re
import time
from contextlib import suppress
from typing import get_args
from urllib.parse import quote

from perfbisect.config import Config, find_config, load_config, read_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.github.actions import (
    Answer,
    WorkflowRun,
    answer_key,
    failure_key,
    read_answers,
    replying_on_failure,
    set_output,
    variable,
    write_answer,
)
from perfbisect.github.command import (
    USAGE,
    Command,
    Trigger,
    command_line,
    direct_trigger,
    parse_command,
    read_event,
    relayed_trigger,
)
from perfbisect.github.issues import IssueThread, issue_text
from perfbisect.github.plan import JobPlan, job_matrix, make_job_plan, served_targets
from perfbisect.github.trust import NotAccepted, allowed_tips
from perfbisect.github_client import ApiError, GitHubClient
from perfbisect.inputs.report_reading import OwnWords, ReportReading
from perfbisect.options import Backend
from perfbisect.projects.reports import read_report
from perfbisect.quantities import format_duration, plural
from perfbisect.report.markdown import code, fence, prose
from perfbisect.system.secrets import hide, note_secrets

_NO_COMMAND = "This is no new command from a person."
_REPOSITORY_SETTING = re.compile(rb"""(?m)^[ \t]*(?:github\.)?repository *= *["']([\w.-]+/[\w.-]+)["']""")
_PRIVATE_WORKFLOW = "perfbisect.yml"
_SOUGHT = {"failure": " for a failure", "output": " for a change in the output", "fix": " for a fix"}
_SECONDS_BETWEEN_LOOKS = 5.0
_SECONDS_TO_ANSWER = 600.0


def bot_config() -> Config:
    """Return the config of the repository that the workflow has checked out."""
    return load_config(find_config(None))


def gate() -> str:
    """Answer a comment, and give the workflow a plan if there is work. Return a line for the job's log."""
    event = read_event()
    run = WorkflowRun.current()
    if variable("GITHUB_EVENT_NAME") == "workflow_dispatch":
        repository = _relaying_repository()
        trigger = relayed_trigger(event, run.api_for(repository), repository)
    else:
        trigger = direct_trigger(event)
    if not trigger:
        return _NO_COMMAND
    thread = run.thread(trigger.repository, trigger.issue)
    with replying_on_failure(thread, trigger.comment, run, "failed"):
        if not _admit(thread, trigger):
            return f"{trigger.asker} has no write permission."
        return _answer(thread, trigger, run)


def relay() -> str:
    """Pass a comment on to the repository that has the runners. Return a line for the job's log."""
    trigger = direct_trigger(read_event())
    run = WorkflowRun.current()
    if not trigger:
        return _NO_COMMAND
    thread = IssueThread(run.api, trigger.repository, trigger.issue)
    with replying_on_failure(thread, trigger.comment, run, "could not pass this on to its runners"):
        if not _admit(thread, trigger):
            return f"{trigger.asker} has no write permission."
        if private_run := _start_private_workflow(trigger):
            _await_answer(private_run, thread, trigger)
    return "The command was passed on."


def _admit(thread: IssueThread, trigger: Trigger) -> bool:
    """Tell whether the author may command the bot, and show that by a reaction.

    A stranger gets no comment, so that nobody can make the bot talk.
    """
    is_allowed = _has_write_permission(thread, trigger.asker)
    with suppress(ApiError):
        thread.react(trigger.comment, "eyes" if is_allowed else "-1")
    return is_allowed


def _has_write_permission(thread: IssueThread, login: str) -> bool:
    path = f"/repos/{thread.repository}/collaborators/{quote(login, safe='')}/permission"
    try:
        permission = thread.api.call(lambda: thread.api.send("GET", path)["permission"], attempts=3)
    except ApiError as error:
        if error.status == 404:
            return False
        raise ApiError(f"Nothing was started, as the permission cannot be checked: {error}") from error
    return permission in ("admin", "write")  # This field counts maintain as write, and triage as read.


def _relaying_repository() -> str:
    try:
        repository = bot_config().github.repository
    except BadInput:
        # Even a broken config may say where to tell of it.
        path = find_config(None)
        setting = _REPOSITORY_SETTING.search(path.read_bytes()) if path else None
        if not setting:
            raise
        return setting[1].decode()
    if not repository:
        raise BadInput("Set github.repository in config.toml to the repository whose comments are relayed.")
    return repository


def _answer(thread: IssueThread, trigger: Trigger, run: WorkflowRun) -> str:
    answers = read_answers(thread)
    if any(answer.command_id == trigger.comment and answer.run_id != run.id for answer in answers):
        return "Another workflow run has taken this command."
    note_secrets(command_line(trigger.body))
    plan = None
    try:
        text, plan = _obey(thread, trigger, run, answers)
    except NotAccepted as question:
        text = str(question)
    except PerfbisectError as error:
        text = f"**perfbisect did nothing.** {prose(hide(str(error)))}"
        if isinstance(error, BadInput):
            text += f"\n\n{fence(USAGE)}"
    comment = write_answer(thread, Answer(trigger.comment, plan is not None, run.repository, run.id), text)
    if plan:
        config = bot_config()
        share = config.search.false_blame / len(plan.targets)
        set_output("plan", plan.encode())
        set_output("matrix", job_matrix(plan.targets, config, plan.budget, false_blame=share))
    return f"The answer is at {comment.url}"


def _obey(
    thread: IssueThread, trigger: Trigger, run: WorkflowRun, answers: list[Answer]
) -> tuple[str, JobPlan | None]:
    """Return the text of the answer, with a plan if the command needs the runners."""
    if trigger.was_edited:
        raise PerfbisectError("The comment was edited after it was relayed. Write it as a new comment.")
    command = parse_command(trigger.body)
    if command.verb == "cancel":
        earlier = [answer for answer in answers if answer.command_id < trigger.comment]
        return _cancel(run, earlier), None
    config = bot_config()
    if command.verb == "help":
        return _help_text(config), None
    if command.verb == "suggest":
        return _suggest(thread, trigger, config), None
    plan = make_job_plan(command, trigger, config, thread.api)
    return _started_text(plan, run), plan


def _cancel(run: WorkflowRun, answers: list[Answer]) -> str:
    cancelled = 0
    for answer in answers:
        if answer.is_working and answer.repository == run.repository and run.cancel(answer.run_id):
            cancelled += 1
    if not cancelled:
        return "perfbisect has nothing running here."
    return f"perfbisect is cancelling {plural(cancelled, 'run')}. The same command again goes on from there."


def _help_text(config: Config) -> str:
    lead = "perfbisect finds the commit from which a workload is slower, fails or computes something else."
    lines = [lead, "", fence(USAGE), ""]
    choices = {
        "Targets": served_targets(config),
        "Models": config.models,
        "Requests": config.requests,
        "Replay files": config.replays,
    }
    for title, names in choices.items():
        if names:
            lines.append(f"- {title}: {', '.join(map(code, names))}")
    lines.append("")
    lines.append(
        f"Without `--target`, every target runs. Each gets {format_duration(config.github.budget)}, "
        "and the same comment again resumes."
    )
    return "\n".join(lines)


def _started_text(plan: JobPlan, run: WorkflowRun) -> str:
    good, bad = map(code, plan.labels)
    sought = _SOUGHT.get(plan.find, "")
    if plan.verb == "compare":
        work = f"comparing {good} with {bad}"
    elif plan.verb == "check":
        work = f"checking {bad} against its merge base, {good}"
    elif plan.looks_back:
        work = f"looking back from {bad} for a commit to bisect from{sought}, at most as far as {good}"
    else:
        size = f"{plan.commit_count} commits, about {plan.halvings} steps for one culprit"
        work = f"bisecting {good} to {bad}{sought}: {size}"
    paragraphs = [
        f"**perfbisect has started** {work}. [Live log]({run.url})",
        f"Targets: {', '.join(map(code, plan.targets))}, at most {format_duration(plan.budget)} each. "
        "To stop, comment `/perfbisect cancel`.",
        prose(hide(" ".join([*plan.resolutions, *plan.notices]))),
        fence(plan.command()),
    ]
    return "\n\n".join(paragraphs)


def _suggest(thread: IssueThread, trigger: Trigger, config: Config) -> str:
    """Return the answer to a bare /perfbisect: the command that the issue's own text stands for."""
    try:
        text, written_on = issue_text(thread.api, thread.repository, thread.number)
        reading = read_report(text, written_on, config, OwnWords(), allowed_tips)
    except BadInput as error:
        return f"No command can be made from this issue. {prose(hide(str(error)))}\n\n{_help_text(config)}"
    targets = _take_targets(reading, config)
    comment = Command("run", reading.versions, targets, reading.options, reading.args_to_show).as_comment()
    if reading.doubts:
        paragraphs = [
            "**perfbisect has started nothing.** This report cannot be read without a guess:",
            _bullets(reading.doubts),
            "To bisect it, complete this and send it:",
        ]
    else:
        paragraphs = ["**perfbisect has started nothing.** To bisect this report, check this and send it:"]
        try:
            make_job_plan(parse_command(comment), trigger, config, thread.api)
        except BadInput as error:
            reading.notices.insert(0, f"As it stands, this would be refused. {error}")
    return "\n\n".join([*paragraphs, fence(comment), _bullets(reading.notices)])


def _take_targets(reading: ReportReading, config: Config) -> list[str]:
    """Take the backend and the devices out of a reading, since a comment names targets in their place."""
    backend = reading.options.pop("--backend", None)
    devices = reading.options.pop("--devices", None)
    targets = []
    if backend in get_args(Backend):
        targets = [name for name in served_targets(config) if config.targets[name].backend == backend]
        if not targets:
            reading.notices.append(
                f"No target is known to use the report's backend, {backend}, so all would run."
            )
    elif backend:
        targets = ["TARGET"]  # The report leaves the backend open, so the maintainer has to fill this in.
    if devices:
        return ["TARGET"]
    return targets


def _bullets(sentences: list[str]) -> str:
    return "\n".join(f"- {prose(hide(sentence))}" for sentence in sentences)


def _start_private_workflow(trigger: Trigger) -> WorkflowRun | None:
    """Start the workflow in the runners' repository, and return that run if the server names it."""
    repository = variable("PERFBISECT_RUNNERS").strip()
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise BadInput("PERFBISECT_RUNNERS must be OWNER/REPO.")
    api = GitHubClient(read_token("PERFBISECT_DISPATCH_TOKEN"))
    path = f"/repos/{repository}/actions/workflows/{_PRIVATE_WORKFLOW}/dispatches"
    try:
        branch = api.call(lambda: api.send("GET", f"/repos/{repository}")["default_branch"])
        event = {"ref": branch, "inputs": trigger.dispatch_inputs(), "return_run_details": True}
        # This is safe to repeat, because the gate there drops a command that has its answer.
        run_id = api.call(lambda: api.send("POST", path, event)).get("workflow_run_id")
    except ApiError as error:
        if not error.refused:
            raise
        raise PerfbisectError(
            f"{error} Check PERFBISECT_RUNNERS, that {_PRIVATE_WORKFLOW} is on that repository's default "
            "branch, and that PERFBISECT_DISPATCH_TOKEN has not expired and does not await approval."
        ) from error
    return WorkflowRun(api, repository, run_id) if run_id else None


def _await_answer(private_run: WorkflowRun, thread: IssueThread, trigger: Trigger) -> None:
    """Raise unless the private gate answers. It cannot tell of a failure itself if its token is the cause."""
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    trouble = f"has not answered in {_SECONDS_TO_ANSWER / 60:.0f} minutes"
    while time.monotonic() < deadline:
        with suppress(ApiError):
            job = private_run.jobs().get("gate")
            if job and job.status == "completed":
                trouble = "ended without an answer"
                break
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    # The account under which it answers is not known here.
    if not thread.anyone_wrote(answer_key(trigger.comment), failure_key(trigger.comment, private_run)):
        raise PerfbisectError(
            f"The gate job of run {private_run.id} in the runners' repository {trouble}. Read its log. "
            "PERFBISECT_ISSUES_TOKEN may have expired, or may await approval."
        )
