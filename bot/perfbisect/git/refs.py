"""From a git ref to a commit: tags and branches, and the refs that only the user's clone or a server has."""

import re
from datetime import UTC, datetime

from perfbisect.errors import BadInput
from perfbisect.git.dates import moment
from perfbisect.git.naming import Resolved
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.repository import Repository

# Not any text: git would read a short name as hex, `:/word` as a search, and `@{word}` as today.
_OTHER = re.compile(r"\w[\w.+-]*(/[\w.+-]+)+|[A-Z_]+_HEAD|stash")
_AT = re.compile(r"((?:\w[\w./+-]*)?)@\{([^{}]+)\}")
_PULL = re.compile(r"(?:refs/)?((?:pull|merge-requests)/\d{1,9}/(?:head|merge))")


def by_ref(repository: Repository, name: str) -> Resolved | None:
    places = ["refs/tags/", "refs/heads/", "refs/remotes/", "refs/remotes/origin/", "refs/remotes/upstream/"]
    wanted = [name, *(place + name for place in places), f"refs/remotes/{name}/HEAD", f"refs/{name}"]
    if repository.clone.url and name.lower().startswith("origin/"):
        wanted.append(f"refs/heads/{name[len('origin/') :]}")
    any_case = {ref.lower(): ref for ref in repository.refs}
    for ref in (*wanted, *(any_case.get(ref.lower(), "") for ref in wanted)):
        if ref in repository.refs and (sha := repository.find_commit(repository.refs[ref])):
            _, kind, short = ref.split("/", 2)
            return Resolved(sha, f"{'tag' if kind == 'tags' else 'branch'} {short}")
    return None


def by_other_ref(repository: Repository, name: str) -> Resolved | None:
    """No ref is copied to our clone, where it would pass for part of the project's history."""
    pull, folder = _PULL.fullmatch(name), repository.clone.given
    if not folder:
        if pull and repository.clone.url:
            return _from_server(repository, repository.clone.url, f"refs/{pull[1]}")
        if is_local_ref(name):
            raise BadInput(f"Only a clone has {name}, and --repo is a URL. Give the clone's folder instead.")
        return None
    if not (_OTHER.fullmatch(name) or _AT.fullmatch(name)):
        return None
    try:
        target = _from_user(Git(folder, bare=False, as_user=True), name)
    except GitFailed as failure:
        raise BadInput(f"git cannot find {name} in {repository.name}: {failure.reason}.") from None
    if target and (sha := repository.find_commit(target)):
        return Resolved(sha, f"{name} of the clone")
    if pull:
        raise BadInput(
            f"{repository.name} has no {name}. Run `git fetch origin {pull[1]}:refs/{pull[1]}` in it, "
            "or give the project's URL as --repo."
        )
    if is_local_ref(name):
        raise BadInput(f"{repository.name} has no {name}. See `git reflog` and `git stash list` there.")
    return None


def is_local_ref(name: str) -> bool:
    return bool(_AT.fullmatch(name) or re.fullmatch(r"[A-Z_]+_HEAD", name))


def is_pull_ref(name: str) -> bool:
    return bool(_PULL.fullmatch(name))


def _from_user(user: Git, name: str) -> str | None:
    at = _AT.fullmatch(name)
    if not at or re.fullmatch(r"-?\d{1,6}|u|upstream|push", at[2], re.I):
        try:
            return user.ask("rev-parse", "--verify", "--quiet", name)
        except GitFailed as failure:
            if failure.stderr:
                raise
            return None  # the reflog is shorter than that
    # For a date before the reflog starts, git would give its oldest entry.
    when = moment(at[2], datetime.now(UTC))
    log = user.text("log", "--walk-reflogs", "--date=unix", "--format=%H %gd", at[1] or "HEAD", "--")
    entries = re.findall(r"^(\w+) .*@\{(\d+)\}$", log, re.MULTILINE)
    return next((sha for sha, seconds in entries if when and int(seconds) <= when.timestamp()), None)


def _from_server(repository: Repository, url: str, ref: str) -> Resolved:
    try:
        listing = Git(repository.git_dir, as_user=True).text("ls-remote", "--", url, ref)
    except GitFailed as failure:
        raise BadInput(f"Cannot ask {repository.name} for {ref}: {failure.reason}.") from None
    found = re.search(rf"^([0-9a-f]{{40}})\t{ref}$", listing, re.MULTILINE)
    if found and (sha := repository.fetch_commit(found[1])):
        return Resolved(sha, f"{ref} of the server")
    raise BadInput(
        f"{repository.name} has no {ref}. Check the number, and that this is the right repository."
    )
