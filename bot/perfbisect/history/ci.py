"""What a CI service says about the change that its job has checked out."""

import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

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
    after: str


def base_branch(folder: Path) -> str | None:
    """Return the branch that the job's pull request is for, unless `folder` is outside the job's checkout."""
    for variable, workspace in _BASE_VARIABLES.items():
        branch, checkout = os.environ.get(variable), os.environ.get(workspace)
        if branch and (not checkout or folder.is_relative_to(Path(checkout).resolve())):
            return branch.removeprefix("refs/heads/")
    return None


def pushed_onto(head: str) -> str | None:
    """Return the tip that the branch had, if this job runs because `head` was pushed to it."""
    push = _Push(before=os.environ.get("CI_COMMIT_BEFORE_SHA", ""), after=os.environ.get("CI_COMMIT_SHA", ""))
    if os.environ.get("GITHUB_EVENT_NAME") == "push":
        try:
            push = _Push.model_validate_json(Path(os.environ.get("GITHUB_EVENT_PATH", "")).read_bytes())
        except (OSError, ValidationError):
            return None
    # A new branch was at all zeros.
    return push.before if push.after == head and push.before.strip("0") else None
