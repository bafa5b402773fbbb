"""What `check` measures: a branch, a pull request or the working tree, and its merge base."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.history.clones import is_url, uncommitted
from perfbisect.history.naming import HASH, Naming
from perfbisect.history.pages import split_range
from perfbisect.history.pulls import fetch_pull, pull_number
from perfbisect.history.refs import by_ref
from perfbisect.history.repository import Repository, open_repository
from perfbisect.history.versions import resolve
from perfbisect.history.working_tree import snapshot
from perfbisect.projects.commit_range import main_branches, open_repository_for, project_at
from perfbisect.projects.custom import CUSTOM
from perfbisect.projects.kinds import KNOWN
from perfbisect.request import Request
from perfbisect.system.home import home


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
    name, base = request.bad.strip(), request.good.strip()
    if ends := split_range(name):
        raise BadInput(f"check takes one version. Write `perfbisect check {ends[1]} --base {ends[0]}`.")
    with closing(open_repository_for(request)) as repository:
        naming = (project_at(request, repository, repository.default_tip) or CUSTOM).naming
        head, tips, notices = _head(request, repository, naming)
        if base:
            tips = [resolve(repository, base, naming).sha]
        if not (fork := fork_point(repository, head, tips)):
            fix = "Run `git fetch --unshallow`" if repository.shallow else "Name its branch with --base"
            raise BadInput(
                f"{name or 'HEAD'} has no history in common with {base or 'the main branch'}. {fix}."
            )
        if fork == head and name and not request.resumes:
            raise BadInput(
                f"{name} has no commit that {base or 'the main branch'} lacks, so there is nothing to "
                f"check. For its last commit alone, add --base {head[:9]}~1."
            )
    return replace(request, good=fork, bad=head, notices=(*request.notices, *notices))


def fork_point(repository: Repository, head: str, tips: Sequence[str]) -> str | None:
    """The newest: what the change has merged from any of those branches is not its own doing."""
    bases = [base for tip in tips for base in repository.merge_bases(tip, head)]
    return min(bases, key=lambda base: repository.count(head, after=base), default=None)


def _head(request: Request, repository: Repository, naming: Naming) -> tuple[str, list[str], list[str]]:
    """With the tips that it may have forked from, and notices."""
    name, (branch, edited) = request.bad.strip(), uncommitted(repository.clone)
    if not name:
        out = request.options.out
        head, notices = snapshot(repository, [home(), *([out.resolve()] if out else [])])
        return head, _tips(request, repository, branch), notices
    is_local = by_ref(repository, name) or (re.fullmatch(HASH, name) and repository.find_commit(name))
    number = None if is_local else pull_number(name)
    if number and (pull := fetch_pull(repository, name, number)):
        tips = [pull.base, *_tips(request, repository, "")]
        return pull.head, tips, [f"Pull request `#{number}` is at {pull.head[:9]}."]
    is_checked_out = name in ("HEAD", "@", branch)
    notice = f"{name} is measured as committed. `perfbisect check` alone includes the modified files."
    try:
        head = resolve(repository, name, naming).sha
    except BadInput as error:
        if number and not name.isdecimal():  # which may be a build or a hash
            raise BadInput(f"No remote of {repository.name} has a pull request #{number}.") from error
        raise
    tips = _tips(request, repository, branch if is_checked_out else name)
    return head, tips, [notice] * bool(is_checked_out and edited)


def _tips(request: Request, repository: Repository, own: str) -> list[str]:
    """Commits on a main branch that are not pushed yet are a change too."""
    tips: list[str] = []
    for name in main_branches(repository, request.config):
        remote = [repository.refs.get(f"refs/remotes/{each}/{name}") for each in ("upstream", "origin")]
        local = [repository.refs.get(f"refs/heads/{name}")] * (name != own or not any(remote))
        tips += filter(None, [*remote, *local])
    return tips or [repository.default_tip]
