"""Finds where a change left the branch that it is for. A base that would be a guess is refused."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ValidationError

from perfbisect.errors import BadInput
from perfbisect.git.process import GitFailed
from perfbisect.git.remotes import FETCH_ALL, Remote, RemoteRefs, list_remote, remotes_of
from perfbisect.git.repository import Repository
from perfbisect.git.working_tree import is_snapshot

# A main branch has one of these names where no server says which it is.
_USUAL_NAMES = ("master", "main")
_RARER_NAMES = ("trunk", "develop", "development", "dev")
_HASH = re.compile(r"[0-9a-f]{7,40}")
_TRIAL_MERGE = re.compile(r"refs/remotes/(?:[^/]+/)?(?:pull|pr|merge-requests)/\d+/merge")
_NAME_THE_BASE = "Name the branch that the change is for with --base."
# Each CI service has a variable for the branch that a pull request is for, and one for its checkout.
_CI_VARIABLES = {
    "GITHUB_BASE_REF": "GITHUB_WORKSPACE",
    "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "CI_PROJECT_DIR",
    "SYSTEM_PULLREQUEST_TARGETBRANCH": "BUILD_SOURCESDIRECTORY",
    "BITBUCKET_PR_DESTINATION_BRANCH": "BITBUCKET_CLONE_DIR",
    "BUILDKITE_PULL_REQUEST_BASE_BRANCH": "BUILDKITE_BUILD_CHECKOUT_PATH",
    "CHANGE_TARGET": "WORKSPACE",
}


class LacksHistory(BadInput):
    """The clone lacks the base, and fetching from `remote` may help."""

    def __init__(self, message: str, remote: Remote) -> None:
        super().__init__(message)
        self.remote = remote


def fork_point(repository: Repository, head: str, tips: Sequence[str]) -> str | None:
    """Return the newest merge base of `head` with any of the tips, or None if there is none.

    It is the newest because what a change has merged from any of those branches is not its own doing.
    """
    bases = []
    for tip in tips:
        bases += repository.merge_bases(tip, head)
    return min(bases, key=lambda base: repository.count(head, after=base), default=None)


@dataclass
class BaseFinder:
    """Finds the base of one change. Its methods raise `BadInput` where the base cannot be told."""

    repository: Repository
    head: str  # the change's last commit, or a snapshot of the working tree
    branch: str  # the branch that the change is on, or empty

    def against_version(self, name: str, find_commit: Callable[[], str]) -> str:
        """Return the merge base with the version that the user called `name`.

        `find_commit` returns that version's commit, or raises `BadInput` if the clone does not know it.
        """
        try:
            commit = find_commit()
        except BadInput as error:
            if tip := self._tip_on_remote(name):
                return self.fork([tip], name)
            if self._remotes and (self.repository.shallow or _HASH.fullmatch(name)):
                raise LacksHistory(str(error), self._remotes[0]) from None
            raise
        return self.fork([commit], name)

    def by_ci(self) -> str | None:
        """Return the base of the checked-out pull request, if this is a CI job's checkout of one."""
        clone = self.repository.clone
        if not (clone.head and clone.given):
            return None
        if name := _ci_base_branch(clone.given):
            return self._fork_from_ci_branch(name)
        trial_merges = {sha for ref, sha in self.repository.refs.items() if _TRIAL_MERGE.fullmatch(ref)}
        if clone.head not in trial_merges:
            return None
        parents = self.repository.all_parents(clone.head)
        if len(parents) != 2:
            return None
        return self.fork([self._require_commit(parents[0])], "the pull request's branch")

    def by_main_branches(self, configured: Sequence[str], more_tips: Sequence[str] = ()) -> str:
        """Return the newest merge base with the default branch, those `configured`, and `more_tips`."""
        default_names = self._default_branch_names()
        branches = self._main_branches(default_names, configured)
        if not (branches or more_tips):
            return self._fork_without_main_branch()
        all_tips = list(more_tips)
        for copies in branches:
            all_tips += copies
        fork = self.fork(all_tips, "the main branch")
        if fork == self.head:
            # A fork's main branch may hold commits that the project's own lacks.
            projects_tips = [copies[0] for copies in branches]
            fork = self.fork([*more_tips, *projects_tips], "the main branch")
        # Files that a job has written do not make its push any less of a change.
        if fork == self._last_commit:
            before = _ci_tip_before_push(fork)
            if before:
                return self._fork_before_push(before)
        if fork == self.head:
            self._refuse_other_bases(default_names)
        return fork

    def fork(self, tips: Sequence[str], name: str) -> str:
        """Return the change's newest merge base with the tips, which messages call `name`."""
        fork = fork_point(self.repository, self.head, tips)
        if self.repository.shallow and (not fork or self._is_cut_off_since(fork, tips)):
            raise self._lack_of_history(
                f"{self.repository.name} is too shallow to show where the change left {name}. {FETCH_ALL}"
            )
        if not fork:
            raise BadInput(f"The change has no history in common with {name}. {_NAME_THE_BASE}")
        return fork

    def _is_cut_off_since(self, fork: str, tips: Sequence[str]) -> bool:
        """Return whether the history since `fork` has a gap, which may hide a newer merge base."""
        if fork == self.head:
            return False
        since = self.repository.git("rev-list", self.head, *tips, f"^{fork}", "--").split()
        return any(map(self.repository.is_cut_off, since))

    def _fork_from_ci_branch(self, name: str) -> str:
        if commit := _ci_base_commit():
            tips = [self._require_commit(commit)]
        else:
            tips = self._copies_of(name, with_local=not self._remotes)
        if not tips:
            tips = [self._require_tip(name)]
        fork = self.fork(tips, name)
        if fork == self.head:
            raise BadInput(
                f"This job is for a pull request to {name}, but the {name} of its own repository has "
                "every commit of the checkout. Check out the pull request, or name it: "
                "`perfbisect check '#NUMBER'`. In a fork, give --base."
            )
        return fork

    def _fork_before_push(self, before: str) -> str:
        fork = self.fork([self._require_commit(before)], "the branch before this push")
        if fork == self._last_commit and fork != before:
            raise BadInput(
                "This push only takes commits away. Give --base, or measure what it undoes with "
                f"`perfbisect compare {before[:9]} {fork[:9]}`."
            )
        return fork

    def _fork_without_main_branch(self) -> str:
        """Return the base of edits in a repository with only one branch, as they can be for no other."""
        repository = self.repository
        checked_out = repository.clone.head
        branches = [ref for ref in repository.refs if not ref.startswith("refs/tags/")]
        is_alone = branches == [f"refs/heads/{self.branch}"] and not (self._remotes or repository.shallow)
        if is_alone and checked_out and checked_out != self.head:
            return self.fork([checked_out], self.branch)
        raise self._refusal(f"Cannot tell which branch of {repository.name} is the main one.", _NAME_THE_BASE)

    def _refuse_other_bases(self, default_names: Sequence[str]) -> None:
        """Raise `BadInput` unless it is sure that the checkout holds no change, since that is a pass.

        The first remote may be a fork, and any other one the project.
        """
        if not self._remotes:
            return
        repository = self.repository
        first, *others = self._remotes
        if not self._fetched_copy(first, default_names) and isinstance(self._remote_answer, GitFailed):
            raise self._refusal("Cannot tell which commits are published.", _NAME_THE_BASE)
        for remote in others:
            copy = self._fetched_copy(remote, [*default_names, remote.head, *_USUAL_NAMES, *_RARER_NAMES])
            if not copy:
                raise BadInput(
                    f"The main branch of the remote {remote.name} is not fetched, and may lack commits of "
                    f"this checkout. Run `git fetch {remote.name}`, or give --base."
                )
            fork = fork_point(repository, self.head, [repository.refs[f"refs/remotes/{copy}"]])
            if fork == self.head and remote.name == "upstream":
                return
            if fork != self.head and (fork or repository.shallow):
                raise BadInput(
                    f"{first.name} has every commit of this checkout, but {copy} does not. "
                    f"If the change is for that branch, give --base {copy}."
                )

    def _fetched_copy(self, remote: Remote, names: Sequence[str | None]) -> str | None:
        """Return the first of the remote's branches that the clone has fetched, as `REMOTE/NAME`."""
        for name in names:
            if name and f"refs/remotes/{remote.name}/{name}" in self.repository.refs:
                return f"{remote.name}/{name}"
        return None

    def _main_branches(self, default_names: Sequence[str], configured: Sequence[str]) -> list[list[str]]:
        """Return the tips of each main branch's copies, with the project's own first."""
        branches = []
        has_all_branches = False
        for name in default_names:
            if copies := self._copies_of(name):
                branches.append(copies)
                has_all_branches = True
            else:
                branches.append([self._require_tip(name)])
        for name in configured:
            if copies := self._copies_of(name):
                branches.append(copies)
            elif not has_all_branches:  # The clone was made of one branch, so the remote may have this one.
                tip = self._tip_on_remote(name)
                if tip:
                    branches.append([tip])
        return branches

    def _default_branch_names(self) -> list[str]:
        """Return the name of the default branch, several names if it may be either, or none."""
        repository = self.repository
        is_bare = repository.clone.theirs == repository.clone.given  # Our clone of a URL has neither.
        if is_bare and repository.default_branch:
            return [repository.default_branch]
        if self._remotes and not self._remotes[0].is_working_clone:
            if noted := self._remotes[0].head:
                return [noted]
            if self._remote_refs and self._remote_refs.head:
                return [self._remote_refs.head]
        for names in (_USUAL_NAMES, _RARER_NAMES):
            if known := [name for name in names if self._has_branch(name)]:
                return known
        return self._branch_checked_out_on_remote()

    def _branch_checked_out_on_remote(self) -> list[str]:
        """Return a working clone's branch if it is the only one there, or does not hold the change."""
        listed = self._remote_refs
        if not (listed and listed.head):
            return []
        branches = [ref for ref in listed.refs if ref.startswith("refs/heads/")]
        if len(branches) == 1:
            return [listed.head]
        if self.repository.is_ancestor(self._last_commit, self._require_tip(listed.head)):
            return []
        return [listed.head]

    def _has_branch(self, name: str) -> bool:
        if self._copies_of(name):
            return True
        return self._remote_refs is not None and f"refs/heads/{name}" in self._remote_refs.refs

    def _copies_of(self, name: str, *, with_local: bool = True) -> list[str]:
        """Return the tips of the copies of a branch that the clone has, with the project's own first."""
        refs = self.repository.refs
        remote_names = ["upstream", "origin"]
        for remote in self._remotes:
            is_wanted = remote is self._remotes[0] or name in remote.followers
            if is_wanted and remote.name not in remote_names:
                remote_names.append(remote.name)
        copies = [f"refs/remotes/{remote}/{name}" for remote in remote_names]
        # Commits on a main branch that are not pushed yet are a change too, so the local copy comes last.
        if tips := [refs[copy] for copy in copies if copy in refs]:
            return tips
        local = refs.get(f"refs/heads/{name}")
        if not local:
            return []
        if published := self._tip_on_remote(name):
            return [published]
        # A shallow fetch of any commit may have been put on the branch that `git init` made.
        may_be_the_change = self.repository.shallow and self.repository.is_ancestor(self._last_commit, local)
        return [local] if with_local and not may_be_the_change else []

    def _require_tip(self, name: str) -> str:
        """Return the tip of a branch of which the clone has no remote's copy."""
        if tip := self._tip_on_remote(name):
            return tip
        local = self.repository.refs.get(f"refs/heads/{name}")
        if local and name != self.branch:
            return local
        raise self._refusal(f"{self.repository.name} has no branch {name}.", "Fetch it, or give --base.")

    def _tip_on_remote(self, name: str) -> str | None:
        """Return the commit of a branch or tag on the first remote, or None if it has no such ref."""
        if not self._remote_refs:
            return None
        branch = name.removeprefix(f"{self._remotes[0].name}/")
        for ref in (name, f"refs/heads/{branch}", f"refs/tags/{name}"):
            if ref in self._remote_refs.refs:
                return self._require_commit(self._remote_refs.refs[ref])
        return None

    def _require_commit(self, sha: str) -> str:
        if self.repository.find_commit(sha):
            return sha
        raise self._lack_of_history(
            f"{self.repository.name} lacks the base, {sha[:9]}. Fetch it, or give --base."
        )

    def _lack_of_history(self, message: str) -> BadInput:
        return LacksHistory(message, self._remotes[0]) if self._remotes else BadInput(message)

    def _refusal(self, problem: str, fix: str) -> BadInput:
        """Return the error for a problem, which also says if the first remote could not be reached."""
        if isinstance(self._remote_answer, GitFailed):
            reason = self._remote_answer.reason.rstrip(".")
            problem += f" Its remote {self._remotes[0].name} cannot be reached: {reason}."
        return BadInput(f"{problem} {fix}")

    @cached_property
    def _last_commit(self) -> str:
        """Return the change's last real commit, which for uncommitted edits is the one under them."""
        if is_snapshot(self.repository, self.head):
            return self.repository.parents(self.head)[0]
        return self.head

    @cached_property
    def _remotes(self) -> list[Remote]:
        return remotes_of(self.repository)

    @cached_property
    def _remote_answer(self) -> RemoteRefs | GitFailed | None:
        """Ask the first remote for its refs. That happens once, and only if the clone cannot tell."""
        if not self._remotes:
            return None
        try:
            return list_remote(self.repository, self._remotes[0])
        except GitFailed as failure:
            return failure

    @property
    def _remote_refs(self) -> RemoteRefs | None:
        return self._remote_answer if isinstance(self._remote_answer, RemoteRefs) else None


class _Push(BaseModel):
    before: str
    after: str = ""


def _ci_base_branch(folder: Path) -> str | None:
    """Return the branch that the job's pull request is for, unless `folder` is outside the job's checkout."""
    for branch_variable, checkout_variable in _CI_VARIABLES.items():
        branch = os.environ.get(branch_variable)
        checkout = os.environ.get(checkout_variable)
        if branch and (not checkout or folder.is_relative_to(Path(checkout).resolve())):
            return branch.removeprefix("refs/heads/")
    return None


def _ci_base_commit() -> str | None:
    """Return the commit that GitLab builds a merge request on. In a fork, no branch need lead to it."""
    # This one is set only for a trial merge, whose parent is newer than the base of the diff.
    if merged_into := os.environ.get("CI_MERGE_REQUEST_TARGET_BRANCH_SHA"):
        return merged_into
    return os.environ.get("CI_MERGE_REQUEST_DIFF_BASE_SHA")


def _ci_tip_before_push(head: str) -> str | None:
    """Return the tip that the branch had, if this job runs because `head` was pushed to it."""
    before = None
    if os.environ.get("GITHUB_EVENT_NAME") == "push":
        before = _github_tip_before_push(head)
    elif os.environ.get("CI_COMMIT_SHA") == head:
        before = os.environ.get("CI_COMMIT_BEFORE_SHA")
    if not before or not before.strip("0"):  # A new branch was at all zeros.
        return None
    return before


def _github_tip_before_push(head: str) -> str | None:
    is_jobs_commit = os.environ.get("GITHUB_SHA") == head
    try:
        push = _Push.model_validate_json(Path(os.environ.get("GITHUB_EVENT_PATH", "")).read_bytes())
    except (OSError, ValidationError):
        if not is_jobs_commit:
            return None
        raise BadInput(
            "This job is for a push, but the file of GITHUB_EVENT_PATH does not tell which commit "
            "the branch had before. Name that commit with --base."
        ) from None
    return push.before if is_jobs_commit or push.after == head else None
