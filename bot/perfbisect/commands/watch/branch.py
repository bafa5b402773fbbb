"""Which commit is the tip of a watched branch, where a clone and its remotes disagree."""

from dataclasses import dataclass

from perfbisect.errors import BadInput
from perfbisect.git.process import Git
from perfbisect.git.repository import Repository


@dataclass(frozen=True)
class Branch:
    name: str
    tip: str
    remote: str = ""  # whose branch is followed, if the clone's own has diverged from it
    left_behind: str = ""  # the tip of the clone's own, in that case

    @property
    def divergence(self) -> str:
        return (
            f"The clone's `{self.name}`, at {self.left_behind[:9]}, has diverged from "
            f"`{self.remote}/{self.name}`, so the watch follows the remote's."
        )


def find_branch(repository: Repository, asked: str | None) -> Branch:
    name = (asked or repository.default_branch or "").strip().removeprefix("refs/heads/")
    if not asked and _is_gone_from_origin(repository, name):
        raise BadInput(
            f"origin no longer has its default branch {name!r}. Run `git remote set-head origin --auto` "
            "in the clone, or name the branch to watch."
        )
    for each in (name, name.removeprefix("origin/")):
        if tip := repository.branch_tip(each):
            return _with_its_remote(repository, each, tip)
    known = sorted(
        ref.removeprefix("refs/heads/") for ref in repository.refs if ref.startswith("refs/heads/")
    )
    some = f" It has: {', '.join(known[:10])}." if known else ""
    raise BadInput(f"{repository.name} has no branch {name!r}. Name the branch to watch.{some}")


def _is_gone_from_origin(repository: Repository, name: str) -> bool:
    """After a rename, `git fetch --prune` leaves origin's HEAD at the old name."""
    ref = f"refs/remotes/origin/{name}"
    if not repository.clone.given or ref in repository.refs:
        return False
    user = Git(repository.clone.given, bare=False, as_user=True)
    return user.ask("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD") == ref


def _with_its_remote(repository: Repository, name: str, tip: str) -> Branch:
    """`git fetch` never moves the clone's own branch, so after a force push that one is a dead end."""
    if not repository.clone.given:
        return Branch(name, tip)
    user = Git(repository.clone.given, bare=False, as_user=True)
    tracked = user.ask("config", "--get", f"branch.{name}.remote")
    tips = {
        remote: theirs
        for remote in (tracked, "origin", "upstream")
        if remote and (theirs := repository.refs.get(f"refs/remotes/{remote}/{name}"))
    }
    branch = Branch(name, tip)
    for position, (remote, theirs) in enumerate(tips.items()):
        if repository.is_ancestor(theirs, branch.tip):
            continue
        if repository.is_ancestor(branch.tip, theirs):
            branch = Branch(name, theirs, branch.remote, branch.left_behind)
        elif position == 0 or _once_had(user, f"refs/remotes/{remote}/{name}", branch.tip):
            branch = Branch(name, theirs, remote, tip)
    return branch


def _once_had(user: Git, ref: str, commit: str) -> bool:
    """This tells a force push from a fork that has commits of its own, by the log of the remote's branch."""
    return user.ask("merge-base", "--fork-point", ref, commit) == commit
