"""The comment that started this workflow run."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfbisect.errors import BadInput
from perfbisect.github.actions import variable
from perfbisect.github.api import GitHubClient
from perfbisect.github.command import command_line


@dataclass(frozen=True)
class Trigger:
    repository: str
    issue: int
    comment: int
    asker: str
    body: str
    edited: bool = False  # after it was relayed
    written_at: str | None = None

    def dispatch_inputs(self) -> dict[str, str]:
        """Where to find the comment. Its text is never sent on."""
        return {"issue": str(self.issue), "comment": str(self.comment), "digest": _digest(self.body)}


def read_event() -> dict[str, Any]:
    event: dict[str, Any] = json.loads(Path(variable("GITHUB_EVENT_PATH")).read_bytes())
    return event


def commented(event: dict[str, Any]) -> Trigger | None:
    """The command in an issue_comment event, if a person has just written one."""
    if event.get("action") != "created" or "comment" not in event:
        return None
    return _trigger(event["repository"]["full_name"], event["issue"]["number"], event["comment"])


def relayed(event: dict[str, Any], api: GitHubClient, repository: str) -> Trigger | None:
    """The command that a workflow_dispatch event points at. Nothing but the pointer is believed."""
    inputs = event.get("inputs") or {}
    issue, comment_id = str(inputs.get("issue")), str(inputs.get("comment"))
    if not (issue.isdecimal() and comment_id.isdecimal()):
        raise BadInput("Only the relay starts this workflow. Write a /perfbisect comment instead.")

    def fetch() -> Trigger | None:
        comment = api.send("GET", f"/repos/{repository}/issues/comments/{comment_id}")
        if not comment["issue_url"].endswith(f"/issues/{issue}"):
            raise BadInput(f"Comment {comment_id} is not on issue {issue}.")
        if _digest(comment["body"]) == inputs.get("digest"):
            return _trigger(repository, int(issue), comment)
        return Trigger(repository, int(issue), comment["id"], comment["user"]["login"], "", edited=True)

    return api.call(fetch)


def _trigger(repository: str, issue: int, comment: dict[str, Any]) -> Trigger | None:
    user, body = comment.get("user"), comment.get("body") or ""
    if not user or user.get("type") == "Bot" or command_line(body) is None:
        return None
    return Trigger(
        repository, issue, comment["id"], user["login"], body, written_at=comment.get("created_at")
    )


def _digest(body: str) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
