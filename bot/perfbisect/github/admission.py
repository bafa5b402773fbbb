"""Who may give the bot orders."""

from contextlib import suppress
from urllib.parse import quote

from perfbisect.github.api import ApiError
from perfbisect.github.thread import IssueThread
from perfbisect.github.trigger import Trigger


def admit(thread: IssueThread, trigger: Trigger) -> bool:
    """A stranger gets a reaction and no comment, so that nobody can make the bot talk."""
    allowed = _may_command(thread, trigger.asker)
    with suppress(ApiError):
        thread.react(trigger.comment, "eyes" if allowed else "-1")
    return allowed


def _may_command(thread: IssueThread, login: str) -> bool:
    """Maintain counts as write here, and triage as read. Any error refuses."""
    address = f"/repos/{thread.repository}/collaborators/{quote(login, safe='')}/permission"
    try:
        permission = thread.api.call(lambda: thread.api.send("GET", address)["permission"], attempts=3)
    except ApiError as error:
        if error.status == 404:
            return False
        raise ApiError(f"Nothing was started, as the permission cannot be checked: {error}") from error
    return permission in ("admin", "write")
