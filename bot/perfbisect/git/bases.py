"""Where a change left the branch that it is for. A base that would be a guess is refused."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from perfbisect.errors import BadInput
from perfbisect.git import ci
from perfbisect.git.deepen import FETCH_ALL
from perfbisect.git.naming import HASH, Naming
from perfbisect.git.process import GitFailed
from perfbisect.git.remotes import Listing, Remote, list_remote, remotes_of
from perfbisect.git.repository import Repository
from perfbisect.git.working_tree import is_snapshot
from perfbisect.inputs.versions import resolve

# What a main branch is called where no server says it. The second names count only without the first.
_USUAL_NAMES = ("master", "main"), ("trunk", "develop", "development", "dev")
_TRIAL_MERGE = re.compile(r"refs/remotes/(?:[^/]+/)?(?:pull|pr|merge-requests)/\d+/merge")
_NAME_IT = "Name the branch that the change is for with --base."


class LacksHistory(BadInput):
    """Fetching from `remote` may help."""

    def __init__(self, message: str, remote: Remote) -> None:
        super().__init__(message)
        self.remote = remote


def fork_point(repository: Repository, head: str, tips: Sequence[str]) -> str | None:
    """The newest: what the change has merged from any of those branches is not its own doing."""
    bases = [base for tip in tips for base in repository.merge_bases(tip, head)]
    return min(bases, key=lambda base: repository.count(head, after=base), default=None)


@dataclass
class BaseFinder:
    repository: Repository
    head: str  # of the change
    branch: str  # that the change is on, if any

    def against(self, name: str, naming: Naming) -> str:
        """Return the merge base with a version that the user has named."""
        try:
            named = resolve(self.repository, name, naming)
        except BadInput as error:
            if tip := self._on_remote(name):
                return self.fork([tip], name)
            if self._remotes and (self.repository.shallow or re.fullmatch(HASH, name)):
                raise LacksHistory(str(error), self._remotes[0]) from None
            raise
        return self.fork([named.sha], name)

    def by_ci(self) -> str | None:
        """Return the base of the checked-out pull request, if this is a CI job's checkout of one."""
        repository, checked_out = self.repository, self.repository.clone.head
        if not (checked_out and repository.clone.given):
            return None
        if name := ci.base_branch(repository.clone.given):
            if commit := ci.base_commit():
                tips = [self._present(commit)]
            else:
                tips = self._copies(name, with_local=not self._remotes) or [self._fetched(name)]
            fork = self.fork(tips, name)
            if fork == self.head:
                raise BadInput(
                    f"This job is for a pull request to {name}, but the {name} of its own repository has "
                    "every commit of the checkout. Check out the pull request, or name it: "
                    "`perfbisect check '#NUMBER'`. In a fork, give --base."
                )
            return fork
        merges = {sha for ref, sha in repository.refs.items() if _TRIAL_MERGE.fullmatch(ref)}
        if checked_out in merges and len(parents := repository.all_parents(checked_out)) == 2:
            return self.fork([self._present(parents[0])], "the pull request's branch")
        return None

    def by_main_branches(self, configured: Sequence[str], more_tips: Sequence[str] = ()) -> str:
        """Return the newest merge base with the default branch, those `configured`, and `more_tips`."""
        names = self._default_names()
        branches = [self._copies(name) or [self._fetched(name)] for name in names]
        has_all_branches = any(map(self._copies, names))
        for name in configured:
            if copies := self._copies(name):
                branches.append(copies)
            elif not has_all_branches and (tip := self._on_remote(name)):
                branches.append([tip])
        if not (branches or more_tips):
            return self._without_main_branch()
        fork = self.fork([*more_tips, *(tip for copies in branches for tip in copies)], "the main branch")
        if fork == self.head:
            # A fork's main branch may hold commits that the project's own lacks.
            fork = self.fork([*more_tips, *(copies[0] for copies in branches)], "the main branch")
        # Files that a job has written do not make its push any less of a change.
        if fork == self._last_commit and (before := ci.pushed_onto(fork)):
            return self._before_push(before)
        if fork == self.head:
            self._refuse_other_bases(names)
        return fork

    def _before_push(self, before: str) -> str:
        fork = self.fork([self._present(before)], "the branch before this push")
        if fork == self._last_commit != before:
            raise BadInput(
                f"This push only takes commits away. Give --base, or measure what it undoes with "
                f"`perfbisect compare {before[:9]} {fork[:9]}`."
            )
        return fork

    def _refuse_other_bases(self, names: Sequence[str]) -> None:
        """To find no change is a pass. But the first remote may be a fork, and any other one the project."""
        repository = self.repository
        fetched = (f"refs/remotes/{remote.name}/{name}" for remote in self._remotes[:1] for name in names)
        if not any(ref in repository.refs for ref in fetched) and self._unreachable:
            raise BadInput(f"Cannot tell which commits are published. {self._unreachable} {_NAME_IT}")
        for remote in self._remotes[1:]:
            candidates = [*names, remote.head, *chain(*_USUAL_NAMES)]
            copies = (f"{remote.name}/{name}" for name in candidates if name)
            copy = next((each for each in copies if f"refs/remotes/{each}" in repository.refs), None)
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
                    f"{self._remotes[0].name} has every commit of this checkout, but {copy} does not. "
                    f"If the change is for that branch, give --base {copy}."
                )

    def fork(self, tips: Sequence[str], name: str) -> str:
        fork = fork_point(self.repository, self.head, tips)
        if self.repository.shallow and (not fork or self._may_hide_newer(fork, tips)):
            message = (
                f"{self.repository.name} is too shallow to show where the change left {name}. {FETCH_ALL}"
            )
            raise LacksHistory(message, self._remotes[0]) if self._remotes else BadInput(message)
        if not fork:
            raise BadInput(f"The change has no history in common with {name}. {_NAME_IT}")
        return fork

    def _may_hide_newer(self, fork: str, tips: Sequence[str]) -> bool:
        """Whether the history since `fork` is cut off anywhere."""
        if fork == self.head:
            return False
        since = self.repository.git("rev-list", self.head, *tips, f"^{fork}", "--").split()
        return any(map(self.repository.is_cut_off, since))

    def _without_main_branch(self) -> str:
        """Edits in a repository that has only one branch can be for no other."""
        repository, checked_out = self.repository, self.repository.clone.head
        branches = [ref for ref in repository.refs if not ref.startswith("refs/tags/")]
        is_alone = branches == [f"refs/heads/{self.branch}"] and not (self._remotes or repository.shallow)
        if is_alone and checked_out and checked_out != self.head:
            return self.fork([checked_out], self.branch)
        cause = f"{self._unreachable} " if self._unreachable else ""
        raise BadInput(f"Cannot tell which branch of {repository.name} is the main one. {cause}{_NAME_IT}")

    def _default_names(self) -> list[str]:
        repository = self.repository
        is_bare = repository.clone.theirs == repository.clone.given  # as our clone of a URL is
        if is_bare and repository.default_branch:
            return [repository.default_branch]
        remote = next(iter(self._remotes), None)
        if remote and not remote.is_working_clone:
            if remote.head:
                return [remote.head]
            if self._listing and self._listing.head:
                return [self._listing.head]
        for names in _USUAL_NAMES:
            if found := [name for name in names if self._is_known(name)]:
                return found
        return self._checked_out_on_remote()

    def _checked_out_on_remote(self) -> list[str]:
        """A working clone's branch will do if it is the only one there, or does not hold the change."""
        if not (self._listing and self._listing.head):
            return []
        name = self._listing.head
        is_alone = sum(ref.startswith("refs/heads/") for ref in self._listing.refs) == 1
        if is_alone or not self.repository.is_ancestor(self._last_commit, self._fetched(name)):
            return [name]
        return []

    def _is_known(self, name: str) -> bool:
        return bool(self._copies(name) or (self._listing and f"refs/heads/{name}" in self._listing.refs))

    def _copies(self, name: str, *, with_local: bool = True) -> list[str]:
        """Return the tips of a branch that are at hand, the project's own first."""
        refs = self.repository.refs
        first = [remote.name for remote in self._remotes[:1]]
        followed = [remote.name for remote in self._remotes if name in remote.followers]
        places = dict.fromkeys(["upstream", "origin", *first, *followed])
        tips = [tip for place in places if (tip := refs.get(f"refs/remotes/{place}/{name}"))]
        local = refs.get(f"refs/heads/{name}")
        # Commits on a main branch that are not pushed yet are a change too, whichever branch is checked out.
        if tips or not local:
            return tips
        if published := self._on_remote(name):
            return [published]
        # A shallow fetch of any commit may have been put on the branch that `git init` made.
        may_be_the_change = self.repository.shallow and self.repository.is_ancestor(self._last_commit, local)
        return [local] if with_local and not may_be_the_change else []

    def _fetched(self, name: str) -> str:
        if tip := self._on_remote(name):
            return tip
        if name != self.branch and (local := self.repository.refs.get(f"refs/heads/{name}")):
            return local
        cause = f"{self._unreachable} " if self._unreachable else ""
        raise BadInput(f"{self.repository.name} has no branch {name}. {cause}Fetch it, or give --base.")

    def _on_remote(self, name: str) -> str | None:
        if not self._listing:
            return None
        short = name.removeprefix(f"{self._remotes[0].name}/")
        places = name, f"refs/heads/{short}", f"refs/tags/{name}"
        tip = next((self._listing.refs[ref] for ref in places if ref in self._listing.refs), None)
        return tip and self._present(tip)

    def _present(self, sha: str) -> str:
        if self.repository.find_commit(sha):
            return sha
        message = f"{self.repository.name} lacks the base, {sha[:9]}. Fetch it, or give --base."
        raise LacksHistory(message, self._remotes[0]) if self._remotes else BadInput(message)

    @cached_property
    def _last_commit(self) -> str:
        is_uncommitted = is_snapshot(self.repository, self.head)
        return self.repository.parents(self.head)[0] if is_uncommitted else self.head

    @cached_property
    def _remotes(self) -> list[Remote]:
        return remotes_of(self.repository)

    @cached_property
    def _answer(self) -> Listing | GitFailed | None:
        """The first remote is asked once, and only if the clone itself cannot tell."""
        try:
            return list_remote(self.repository, self._remotes[0]) if self._remotes else None
        except GitFailed as failure:
            return failure

    @property
    def _listing(self) -> Listing | None:
        return self._answer if isinstance(self._answer, Listing) else None

    @property
    def _unreachable(self) -> str:
        if isinstance(self._answer, GitFailed):
            return f"Its remote {self._remotes[0].name} cannot be reached: {self._answer.reason.rstrip('.')}."
        return ""
