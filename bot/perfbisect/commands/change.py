"""What `check` measures: a branch, a pull request or the working tree, and its merge base."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.bases import BaseFinder, LacksHistory
from perfbisect.git.clones import is_url
from perfbisect.git.naming import HASH, Naming
from perfbisect.git.remotes import fetch_pull, pull_number, with_history_of
from perfbisect.git.repository import Repository, open_repository
from perfbisect.git.working_tree import snapshot, uncommitted
from perfbisect.inputs.addresses import split_range
from perfbisect.inputs.lookup import by_ref
from perfbisect.inputs.versions import resolve
from perfbisect.projects.commit_range import KOBOLDCPP_BRANCH, open_repository_for, project_at
from perfbisect.projects.custom import CUSTOM
from perfbisect.projects.kinds import KNOWN
from perfbisect.request import Request
from perfbisect.system.home import home
from perfbisect.system.ledger import LEDGER, owned


@dataclass(frozen=True)
class _Change:
    head: str
    branch: str = ""
    is_checked_out: bool = False
    tips: Sequence[str] = ()  # of the branch that a pull request is for
    notices: Sequence[str] = ()


def in_own_clone(request: Request) -> Request:
    """The user's change is in the clone that they are in, even if their config names the project's URL."""
    if request.options.repo or not is_url(request.config.project.repo or ""):
        return request
    with suppress(BadInput), closing(open_repository(str(Path.cwd()), home())) as here:
        if not request.bad or any(project.is_own(here, here.default_tip) for project in KNOWN):
            return replace(request, options=replace(request.options, repo=str(Path.cwd())))
    return request


def resolve_change(request: Request) -> Request:
    """`bad` is REF and `good` is --base, and either may be empty. Gives both as hashes."""
    if ends := split_range(request.bad.strip()):
        raise BadInput(f"check takes one version. Write `perfbisect check {ends[1]} --base {ends[0]}`.")
    with closing(open_repository_for(request)) as repository:
        try:
            return _with_ends(request, repository)
        except LacksHistory as lack:
            with closing(with_history_of(repository, lack.remote)) as whole:
                return _with_ends(request, whole)


def _with_ends(request: Request, repository: Repository) -> Request:
    name, base = request.bad.strip(), request.good.strip()
    naming = (project_at(request, repository, repository.default_tip) or CUSTOM).naming
    change = _change(request, repository, naming)
    finder = BaseFinder(repository, change.head, change.branch)
    if base:
        fork = finder.against(base, naming)
    else:
        of_job = finder.by_ci() if change.is_checked_out else None
        fork = of_job or finder.by_main_branches(_configured_branches(request.config), change.tips)
    if fork == change.head and name and not request.resumes:
        raise BadInput(
            f"{name} has no commit that {base or 'the main branch'} lacks, so there is nothing to "
            f"check. For its last commit alone, add --base {change.head[:9]}~1."
        )
    return replace(request, good=fork, bad=change.head, notices=(*request.notices, *change.notices))


def _configured_branches(config: Config) -> list[str]:
    """Return those besides the default one that changes are made for. They need not exist."""
    return [name for name in (KOBOLDCPP_BRANCH, config.watch.branch, *config.github.branches) if name]


def _change(request: Request, repository: Repository, naming: Naming) -> _Change:
    name = request.bad.strip()
    branch, edited = uncommitted(repository.clone)
    if not name:
        out = request.options.out
        # Not the whole home, which may be the clone itself or a folder above it.
        ours = {home() / LEDGER, *owned(home())}
        if out:
            ours.add(out.resolve())
        head, notices = snapshot(repository, ours)
        return _Change(head, branch, is_checked_out=True, notices=notices)
    is_local = by_ref(repository, name) or (re.fullmatch(HASH, name) and repository.find_commit(name))
    number = None if is_local else pull_number(name)
    if number and (pull := fetch_pull(repository, name, number)):
        return _Change(
            pull.head, tips=[pull.base], notices=[f"Pull request `#{number}` is at {pull.head[:9]}."]
        )
    try:
        head = resolve(repository, name, naming).sha
    except BadInput as error:
        if number and not name.isdecimal():  # which may be a build or a hash
            raise BadInput(f"No remote of {repository.name} has a pull request #{number}.") from error
        raise
    if name not in ("HEAD", "@", branch):
        return _Change(head, name, is_checked_out=head == repository.clone.head)
    notice = f"{name} is measured as committed. `perfbisect check` alone includes the modified files."
    return _Change(head, branch, is_checked_out=True, notices=[notice] if edited else [])
