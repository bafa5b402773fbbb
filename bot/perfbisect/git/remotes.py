"""Gets what a clone lacks from its remotes, such as history or a pull request, or says how to get it.

The user's clone is never written to. Missing history goes into a whole clone of the remote, which ours then
borrows from as it does from the user's. So nothing that was fetched depends on the user's objects, which
the next CI job's checkout replaces.
"""

import difflib
import re
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from perfbisect.errors import BadInput
from perfbisect.git.clones import (
    absolute_url,
    add_lender,
    clone_url,
    fetch_commit,
    top_folder,
    transport_settings,
)
from perfbisect.git.process import Git, GitFailed, Settings, parse_setting
from perfbisect.git.repository import Repository, open_repository
from perfbisect.system.secrets import without_credentials

FETCH_ALL = (
    "Run `git fetch --unshallow origin '+refs/heads/*:refs/remotes/origin/*'` in it, "
    "or give actions/checkout `fetch-depth: 0`."
)
_PULL_NAME = re.compile(r"(?:#|pr[ #-]*|(?:refs/|\S+/)?pulls?/)?(\d{1,9})(?:/\S*|[?#]\S*)?", re.IGNORECASE)
_PULL_PAGE = re.compile(r"(?:https?://)?([^/\s]+\.[^/\s]+/[^/\s]+/[^/\s]+)/pulls?/")
_AGE_OF_AN_OLD_CLONE = timedelta(days=14)


class Remote(NamedTuple):
    """A remote of the user's clone."""

    name: str
    url: str
    head: str | None  # the branch that its HEAD named, if the clone has noted that
    settings: Settings  # the clone's own settings for reaching it, such as a CI job's token
    followers: tuple[str, ...]  # the local branches that pull from it

    @property
    def is_working_clone(self) -> bool:
        """Return whether it has a working tree, in which case its HEAD names no default branch."""
        path = Path(unquote(self.url.removeprefix("file://")))
        return path.is_absolute() and (path.name == ".git" or (path / ".git").exists())


class RemoteRefs(NamedTuple):
    """The refs that a remote has now."""

    head: str | None  # the branch that its HEAD names
    refs: dict[str, str]  # the commit of each branch and tag, by its full name


class Pull(NamedTuple):
    """An open pull request."""

    head: str
    base: str  # the tip of the branch that it is for, which the user's clone may not have yet


def remotes_of(repository: Repository) -> list[Remote]:
    """Return the remotes of the user's clone, with `origin` first and `upstream` next."""
    clone = repository.clone
    if not (clone.given and clone.theirs):
        return []
    users_git = Git(clone.given, bare=False, as_user=True)
    config = _local_config(users_git)
    remotes = []
    for name, url in _values_by_name(config, "remote", "url"):
        head = None
        head_ref = users_git.ask("symbolic-ref", "--quiet", f"refs/remotes/{name}/HEAD")
        if head_ref and head_ref in repository.refs:
            head = head_ref.removeprefix(f"refs/remotes/{name}/")
        pulls_from = dict(_values_by_name(config, "branch", "remote"))
        followers = tuple(branch for branch, remote in pulls_from.items() if remote == name)
        address = absolute_url(url, top_folder(clone.theirs))
        remotes.append(Remote(name, address, head, transport_settings(config), followers))
    return sorted(remotes, key=lambda remote: (remote.name != "origin", remote.name != "upstream"))


def _local_config(users_git: Git) -> Settings:
    """Return the clone's own settings. Git reads the global ones itself, and would send a header twice."""
    fields = users_git.text("config", "--list", "--show-scope", "-z").split("\0")
    entries = zip(fields[::2], fields[1::2], strict=False)
    return [parse_setting(entry) for scope, entry in entries if scope in ("local", "worktree")]


def _values_by_name(config: Settings, section: str, variable: str) -> list[tuple[str, str]]:
    """Return NAME and the value of each setting `section.NAME.variable`."""
    values = []
    for key, value in config:
        if found := re.fullmatch(rf"{section}\.(.+)\.{variable}", key):
            values.append((found[1], value))
    return values


def list_remote(repository: Repository, remote: Remote) -> RemoteRefs:
    """Ask a remote for its branches and tags. Raise `GitFailed` if it cannot be reached."""
    git = Git(repository.git_dir, as_user=True, settings=remote.settings)
    rows = git.text("ls-remote", "--symref", "--", remote.url, "HEAD", "refs/heads/*", "refs/tags/*")
    head = None
    refs = {}
    for row in rows.splitlines():
        target, _, name = row.partition("\t")
        if not target.startswith("ref: "):
            refs[name.removesuffix("^{}")] = target  # A tag's commit follows the tag, and replaces it.
        elif name == "HEAD":
            head = target.removeprefix("ref: refs/heads/")
    return RemoteRefs(head, refs)


def with_whole_history(repository: Repository) -> Repository:
    """Return the repository itself, or if it is shallow, close it and open it with its whole history."""
    if not repository.shallow:
        return repository
    remotes = remotes_of(repository)
    if not remotes:
        raise BadInput(f"{repository.name} is shallow, and has no remote to fetch the rest from. {FETCH_ALL}")
    return with_history_of(repository, remotes[0])


def with_history_of(repository: Repository, remote: Remote) -> Repository:
    """Close the repository, and open it again with every commit of the remote's branches and tags."""
    try:
        clone = clone_url(remote.url, repository.home / "clones", remote.settings)
    except BadInput as error:
        fix = FETCH_ALL if repository.shallow else f"Fetch the branch from {remote.name} yourself."
        raise BadInput(
            f"{repository.name} lacks history that {remote.name} could not be asked for. {fix} {error}"
        ) from None
    with closing(Repository(clone, repository.home)) as whole:
        # The trial merge of a pull request is on no branch, and the head that it merges need not be.
        for sha in repository.parents_beyond_boundary():
            if not whole.find_commit(sha):
                with suppress(GitFailed):
                    fetch_commit(clone.git_dir, remote.url, sha, remote.settings)
    add_lender(repository.git_dir, clone.git_dir)
    repository.close()
    return open_repository(str(repository.clone.given), repository.home)


def pull_number(name: str) -> int | None:
    """Return the number in a name such as `#12`, `pr 12` or a pull request's address, or None."""
    found = _PULL_NAME.fullmatch(name.strip())
    return int(found[1]) if found else None


def fetch_pull(repository: Repository, name: str, number: int) -> Pull | None:
    """Fetch the pull request that the user called `name` into our clone. Return None if no remote has it."""
    urls = _urls_for_pull(repository, name)
    remotes = remotes_of(repository)
    settings = remotes[0].settings if remotes else ()
    for url in urls:
        try:
            pull = _fetch_pull_from(repository, url, settings, number)
        except GitFailed as failure:
            where = without_credentials(url)
            raise BadInput(f"Cannot fetch pull request #{number} from {where}: {failure.reason}.") from None
        if pull:
            return pull
    return None


def _urls_for_pull(repository: Repository, name: str) -> list[str]:
    """Return the remotes to ask. A fork's pull requests are upstream's, so that remote comes first."""
    urls = list(reversed(repository.clone.submodule_bases))
    if page := _PULL_PAGE.match(name.strip()):
        urls = [url for url in urls if _owner_and_name(url) == _owner_and_name(page[1])]
        if not urls:
            raise BadInput(f"{page[1]} is no remote of {repository.name}. Give its address as --repo.")
    elif repository.web_url:
        urls = [url for url in urls if _owner_and_name(url) == _owner_and_name(repository.web_url)]
    return urls


def _owner_and_name(url: str) -> list[str]:
    return re.split("[/:]", url.lower().rstrip("/").removesuffix(".git"))[-2:]


def _fetch_pull_from(repository: Repository, url: str, settings: Settings, number: int) -> Pull | None:
    head_ref = f"refs/pull/{number}/head"
    merge_ref = f"refs/pull/{number}/merge"
    git = Git(repository.git_dir, as_user=True, settings=settings)
    rows = git.text("ls-remote", "--", url, "HEAD", head_ref, merge_ref).splitlines()
    refs = {ref: sha for sha, ref in map(str.split, rows)}
    if head_ref not in refs:
        return None
    for sha in refs.values():
        if not repository.find_commit(sha):
            fetch_commit(repository.git_dir, url, sha, settings)
    # GitHub's trial merge is the only ref that tells which branch the pull request is for.
    merged = repository.parents(refs[merge_ref]) if merge_ref in refs else []
    base = merged[0] if merged else refs.get("HEAD", repository.default_tip)
    return Pull(refs[head_ref], base)


def fetch_advice(repository: Repository) -> str:
    """Return a sentence on how to get a version that the clone lacks."""
    if repository.clone.url:
        return repository.notices[0] if repository.notices else "Check that this is the right repository."
    if repository.shallow:
        return "This clone is shallow: run `git fetch --unshallow --tags` in it."
    return "If it is new, run `git fetch --tags` in the clone."


def unknown_version(repository: Repository, name: str) -> str:
    """Return the message for a name that is no version of the repository, with any similar names."""
    known = {ref.split("/", 2)[2] for ref in repository.refs if ref.count("/") > 1}
    similar = difflib.get_close_matches(name, known, n=3, cutoff=0.7)
    hint = f" Did you mean {' or '.join(similar)}?" if similar else ""
    return (
        f"{name!r} is not a tag, branch, commit, pull request (#123) or date (2024-01-20) "
        f"of {repository.name}.{hint} {fetch_advice(repository)}"
    )


def old_clone_advice(repository: Repository, tip: str) -> str | None:
    """Return advice for a clone that seems to have fallen behind its remote, or None."""
    if repository.clone.url:  # A clone of a URL has just been fetched.
        return None
    newest = max(repository.time(tip), repository.time(repository.default_tip))
    age = datetime.now(UTC) - newest
    if age < _AGE_OF_AN_OLD_CLONE:
        return None
    how_old = f"{age.days} days" if age.days < 60 else f"{age.days // 30} months"
    return (
        f"This clone's history ends on {newest:%Y-%m-%d}, so it is {how_old} old. "
        "Run `git pull` in it, or give the project's URL as --repo."
    )
