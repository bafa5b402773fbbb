"""Finds what `check` measures: a branch, a pull request or the working tree, and its merge base."""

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
from perfbisect.projects.commit_range import open_repository_for, project_at
from perfbisect.projects.kinds import KINDS, KNOWN
from perfbisect.projects.names import DEVELOPMENT_BRANCHES
from perfbisect.request import Request
from perfbisect.system.home import home
from perfbisect.system.ledger import LEDGER, owned


@dataclass(frozen=True)
class _Change:
    head: str
    branch: str = ""
    is_checked_out: bool = False
    base_tips: Sequence[str] = ()  # A pull request names the tip of the branch that it is for.
    notices: Sequence[str] = ()


def in_own_clone(request: Request) -> Request:
    """Return the request for the clone that the user is in, even if their config names the project's URL."""
    if request.options.repo or not is_url(request.config.project.repo or ""):
        return request
    with suppress(BadInput), closing(open_repository(str(Path.cwd()), home())) as here:
        if not request.bad or any(project.is_own(here, here.default_tip) for project in KNOWN):
            return replace(request, options=replace(request.options, repo=str(Path.cwd())))
    return request


def resolve_change(request: Request) -> Request:
    """Return the request with hashes for `bad`, which was REF, and `good`, which was --base or empty."""
    ends = split_range(request.bad.strip())
    if ends:
        raise BadInput(f"check takes one version. Write `perfbisect check {ends[1]} --base {ends[0]}`.")
    with closing(open_repository_for(request)) as repository:
        try:
            return _with_ends(request, repository)
        except LacksHistory as lack:
            with closing(with_history_of(repository, lack.remote)) as whole:
                return _with_ends(request, whole)


def _with_ends(request: Request, repository: Repository) -> Request:
    name = request.bad.strip()
    base_name = request.good.strip()
    naming = (project_at(request, repository, repository.default_tip) or KINDS["custom"]).naming
    change = (
        _named_change(repository, name, naming) if name else _working_tree(repository, request.options.out)
    )

    finder = BaseFinder(repository, change.head, change.branch)
    base = None
    if base_name:
        base = finder.against_version(base_name, lambda: resolve(repository, base_name, naming).sha)
    elif change.is_checked_out:
        base = finder.by_ci()
    if not base:
        base = finder.by_main_branches(_configured_branches(request.config), change.base_tips)
    if base == change.head and name and not request.resumes:
        raise BadInput(
            f"{name} has no commit that {base_name or 'the main branch'} lacks, so there is nothing to "
            f"check. For its last commit alone, add --base {change.head[:9]}~1."
        )
    return replace(request, good=base, bad=change.head, notices=(*request.notices, *change.notices))


def _configured_branches(config: Config) -> list[str]:
    """Return the branches besides the default one that changes are made for. They need not exist."""
    return [name for name in (*DEVELOPMENT_BRANCHES, config.watch.branch, *config.github.branches) if name]


def _working_tree(repository: Repository, out: Path | None) -> _Change:
    branch, _ = uncommitted(repository.clone)
    # The home may be the clone itself or a folder above it, so only what perfbisect wrote is left out.
    our_files = {home() / LEDGER, *owned(home())}
    if out:
        our_files.add(out.resolve())
    head, notices = snapshot(repository, our_files)
    return _Change(head, branch, is_checked_out=True, notices=notices)


def _named_change(repository: Repository, name: str, naming: Naming) -> _Change:
    number = None if _is_in_clone(repository, name) else pull_number(name)
    pull = fetch_pull(repository, name, number) if number else None
    if pull:
        notice = f"Pull request `#{number}` is at {pull.head[:9]}."
        return _Change(pull.head, base_tips=[pull.base], notices=[notice])
    try:
        head = resolve(repository, name, naming).sha
    except BadInput as error:
        if number and not name.isdecimal():  # A bare number may also be a build or a hash.
            raise BadInput(f"No remote of {repository.name} has a pull request #{number}.") from error
        raise

    branch, edited_count = uncommitted(repository.clone)
    if name not in ("HEAD", "@", branch):
        return _Change(head, name, is_checked_out=head == repository.clone.head)
    notices = []
    if edited_count:
        notices.append(
            f"{name} is measured as committed. `perfbisect check` alone includes the modified files."
        )
    return _Change(head, branch, is_checked_out=True, notices=notices)


def _is_in_clone(repository: Repository, name: str) -> bool:
    if by_ref(repository, name):
        return True
    return bool(re.fullmatch(HASH, name) and repository.find_commit(name))
