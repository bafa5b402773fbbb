"""The remotes of the user's clone, and what they have that the clone may lack."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from perfbisect.git.clones import absolute_url, transport_settings
from perfbisect.git.process import Git
from perfbisect.git.repository import Repository


class Remote(NamedTuple):
    name: str
    url: str
    head: str | None  # the branch that its HEAD named, if the clone has noted that
    settings: tuple[tuple[str, str], ...]  # the clone's own for reaching it, such as a CI job's token
    followers: tuple[str, ...]  # the local branches that pull from it

    @property
    def is_working_clone(self) -> bool:
        """Then its HEAD is only what somebody has checked out there, and no default branch."""
        path = Path(unquote(self.url.removeprefix("file://")))
        return path.is_absolute() and (path.name == ".git" or (path / ".git").exists())


class Listing(NamedTuple):
    head: str | None  # the branch that its HEAD names
    refs: dict[str, str]  # the commit of each branch and tag, by its full name


def remotes_of(repository: Repository) -> list[Remote]:
    """Return `origin` first, and `upstream` next."""
    folder, theirs = repository.clone.given, repository.clone.theirs
    if not (folder and theirs):
        return []
    user = Git(folder, bare=False, as_user=True)
    fields = user.text("config", "--list", "--show-scope", "-z").split("\0")
    # git reads the user's global settings by itself, and a header that it is given twice is sent twice.
    own = [
        entry.partition("\n")[::2]
        for scope, entry in zip(fields[::2], fields[1::2], strict=False)
        if scope in ("local", "worktree")
    ]
    settings = transport_settings(own)
    top = theirs.parent if theirs.name == ".git" else theirs
    pulls_from = {
        key.removeprefix("branch.").removesuffix(".remote"): value
        for key, value in own
        if key.startswith("branch.") and key.endswith(".remote")
    }
    remotes = []
    for key, url in own:
        if key.startswith("remote.") and key.endswith(".url"):
            name = key.removeprefix("remote.").removesuffix(".url")
            target = user.ask("symbolic-ref", "--quiet", f"refs/remotes/{name}/HEAD")
            head = (
                target.removeprefix(f"refs/remotes/{name}/") if target in repository.refs and target else None
            )
            followers = tuple(branch for branch, remote in pulls_from.items() if remote == name)
            remotes.append(Remote(name, absolute_url(url, top), head, settings, followers))
    return sorted(remotes, key=lambda remote: (remote.name != "origin", remote.name != "upstream"))


def list_remote(repository: Repository, remote: Remote) -> Listing:
    """Raises `GitFailed` if it cannot be reached."""
    git = Git(repository.git_dir, as_user=True, settings=remote.settings)
    rows = git.text("ls-remote", "--symref", "--", remote.url, "HEAD", "refs/heads/*", "refs/tags/*")
    head = None
    refs = {}
    for row in rows.splitlines():
        target, _, name = row.partition("\t")
        if not target.startswith("ref: "):
            refs[name.removesuffix("^{}")] = target  # a tag's commit follows the tag
        elif name == "HEAD":
            head = target.removeprefix("ref: refs/heads/")
    return Listing(head, refs)
