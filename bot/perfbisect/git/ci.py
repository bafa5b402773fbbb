"""What a CI service says about the change that its job has checked out."""

import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from perfbisect.errors import BadInput

# Each service's variable for the branch that a pull request is for, and the one for its checkout's folder.
_BASE_VARIABLES = {
    "GITHUB_BASE_REF": "GITHUB_WORKSPACE",
    "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "CI_PROJECT_DIR",
    "SYSTEM_PULLREQUEST_TARGETBRANCH": "BUILD_SOURCESDIRECTORY",
    "BITBUCKET_PR_DESTINATION_BRANCH": "BITBUCKET_CLONE_DIR",
    "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "BUILDKITE_BUILD_CHECKOUT_PATH",
    "CHANGE_TARGET": "WORKSPACE",
}


class _Push(BaseModel):
    before: str
    after: str = ""


def base_branch(folder: Path) -> str | None:
    """Return the branch that the job's pull request is for, unless `folder` is outside the job's checkout."""
    for variable, workspace in _BASE_VARIABLES.items():
        branch, checkout = os.environ.get(variable), os.environ.get(workspace)
        if branch and (not checkout or folder.is_relative_to(Path(checkout).resolve())):
            return branch.removeprefix("refs/heads/")
    return None


def base_commit() -> str | None:
    """Return the commit that GitLab builds a merge request on. In a fork, no branch need lead to it."""
    # The first is set only for a trial merge, whose parent is newer than the second.
    merged_into = os.environ.get("CI_MERGE_REQUEST_TARGET_BRANCH_SHA")
    return merged_into or os.environ.get("CI_MERGE_REQUEST_DIFF_BASE_SHA")


def pushed_onto(head: str) -> str | None:
    """Return the tip that the branch had, if this job runs because `head` was pushed to it."""
    push = _Push(before=os.environ.get("CI_COMMIT_BEFORE_SHA", ""), after=os.environ.get("CI_COMMIT_SHA", ""))
    is_pushed = push.after == head
    if os.environ.get("GITHUB_EVENT_NAME") == "push":
        is_pushed = os.environ.get("GITHUB_SHA") == head
        try:
            push = _Push.model_validate_json(Path(os.environ.get("GITHUB_EVENT_PATH", "")).read_bytes())
        except (OSError, ValidationError):
            if not is_pushed:
                return None
            raise BadInput(
                "This job is for a push, but the file of GITHUB_EVENT_PATH does not tell which commit "
                "the branch had before. Name that commit with --base."
            ) from None
        is_pushed = is_pushed or push.after == head
    # A new branch was at all zeros.
    return push.before if is_pushed and push.before.strip("0") else None
