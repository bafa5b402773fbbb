"""A bare /perfbisect: the comment that the issue's own text stands for. Nothing is run."""

from perfbisect.config.tables import Config
from perfbisect.errors import BadInput
from perfbisect.github.command import Command, parse_command
from perfbisect.github.from_report import command_from
from perfbisect.github.issues import issue_text
from perfbisect.github.planning import make_job_plan, served_targets
from perfbisect.github.thread import IssueThread
from perfbisect.github.trigger import Trigger
from perfbisect.options import Options
from perfbisect.report.escape import fence, prose
from perfbisect.system.secrets import hide


def suggestion(thread: IssueThread, trigger: Trigger, config: Config) -> str:
    """Raises `BadInput` if the issue is no report that can be read."""
    made = command_from(*issue_text(thread.api, thread.repository, thread.number), config, Options(), ())
    backend = made.options.pop("--backend", None)
    targets = [name for name in served_targets(config) if backend and config.targets[name].backend == backend]
    if backend and not targets:
        made.notices.append(f"No target is known to use the report's backend, {backend}, so all would run.")
    comment = Command("run", made.versions, targets, made.options, made.args).written({})
    try:
        make_job_plan(parse_command(comment), trigger, config, thread.api)
    except BadInput as error:
        made.notices.insert(0, f"As it stands, this would be refused. {error}")
    notices = "\n".join(f"- {prose(hide(notice))}" for notice in made.notices)
    lead = "**perfbisect has started nothing.** To bisect this report, check this and send it:"
    return "\n\n".join([lead, fence(comment), notices])
