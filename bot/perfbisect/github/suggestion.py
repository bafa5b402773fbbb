"""A bare /perfbisect: the comment that the issue's own text stands for. Nothing is run."""

from typing import get_args

from perfbisect.bug_reports.reading import OwnWords
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.github.command import Command, parse_command
from perfbisect.github.from_report import read_report
from perfbisect.github.issues import issue_text
from perfbisect.github.planning import make_job_plan, served_targets
from perfbisect.github.thread import IssueThread
from perfbisect.github.trigger import Trigger
from perfbisect.options import Backend
from perfbisect.report.markdown import fence, prose
from perfbisect.system.secrets import hide


def suggestion(thread: IssueThread, trigger: Trigger, config: Config) -> str:
    """Raises `BadInput` if the issue is no report that can be read."""
    reading = read_report(*issue_text(thread.api, thread.repository, thread.number), config, OwnWords())
    backend = reading.options.pop("--backend", None)
    targets = [name for name in served_targets(config) if backend and config.targets[name].backend == backend]
    if backend in get_args(Backend) and not targets:
        reading.notices.append(
            f"No target is known to use the report's backend, {backend}, so all would run."
        )
    elif backend and not targets:
        targets = ["TARGET"]
    if reading.options.pop("--devices", None):
        targets = ["TARGET"]
    comment = Command("run", reading.versions, targets, reading.options, reading.args_to_show).written({})
    if reading.doubts:
        lead = "**perfbisect has started nothing.** This report cannot be read without a guess:"
        ask = "To bisect it, complete this and send it:"
        return "\n\n".join([lead, _bullets(reading.doubts), ask, fence(comment), _bullets(reading.notices)])
    try:
        make_job_plan(parse_command(comment), trigger, config, thread.api)
    except BadInput as error:
        reading.notices.insert(0, f"As it stands, this would be refused. {error}")
    lead = "**perfbisect has started nothing.** To bisect this report, check this and send it:"
    return "\n\n".join([lead, fence(comment), _bullets(reading.notices)])


def _bullets(sentences: list[str]) -> str:
    return "\n".join(f"- {prose(hide(sentence))}" for sentence in sentences)
