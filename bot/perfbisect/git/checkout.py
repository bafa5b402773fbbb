"""Puts exactly one tree and its submodules in a folder, touching only the files that differ."""

import os
import re
import shutil
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from perfbisect.errors import BadInput, Broken, MachineFailure
from perfbisect.git.clones import is_url, make_git_dir
from perfbisect.git.process import GitFailed, as_text, parse_setting
from perfbisect.git.repository import SUBMODULE, Repository, open_repository
from perfbisect.git.trees import parse_index
from perfbisect.system import native
from perfbisect.system.files import remove

# This index records what we last wrote. A build's own git commands get a copy, so they cannot spoil it.
_OUR_INDEX = "perfbisect-index"
_BUILDS_INDEX = "index"
_submodule_lock = threading.Lock()


def checkout(
    repository: Repository, tree: str, commit: str, folder: Path, left_out: Sequence[str] = ()
) -> None:
    """Make the folder a checkout of the tree with `commit` as its HEAD.

    `left_out` holds gitignore patterns of files to leave out. Raise `Broken` if a file or a submodule
    cannot be had.
    """
    folder = folder.absolute()
    try:
        submodules = _update(repository, tree, commit, folder, left_out)
    except GitFailed:  # Whatever a killed run or a build left here, an empty folder cures it.
        remove(folder)
        try:
            submodules = _update(repository, tree, commit, folder, left_out)
        except GitFailed as failure:
            if repository.clone.settings:  # This is a partial clone, so the network is the likely cause.
                raise MachineFailure(
                    f"Cannot fetch the files of {commit[:9]} that the partial clone lacks: {failure.reason}. "
                    "Check the connection to its remote, or give --repo a full clone."
                ) from None
            raise Broken(f"its files cannot be checked out: {failure.reason}", failure.stderr) from None
    for path, sha in submodules.items():
        submodule = _open_submodule(repository, tree, as_text(path), sha)
        checkout(submodule, submodule.tree(sha), sha, folder / os.fsdecode(path))


def _update(
    repository: Repository, tree: str, commit: str, folder: Path, left_out: Sequence[str]
) -> dict[bytes, str]:
    """Write the tree's own files, and return the commit of each submodule that is not left out."""
    git_dir = folder / ".git"
    for place in (folder, git_dir):
        if place.is_symlink() or place.is_file():
            place.unlink()
        place.mkdir(parents=True, exist_ok=True)
    _remove_all_but(git_dir, files={_OUR_INDEX.encode()}, folders=())
    make_git_dir(git_dir, repository.git_dir, commit)

    def git(*args: str, index: str = _BUILDS_INDEX, stdin: bytes | None = None) -> bytes:
        env = {"GIT_WORK_TREE": str(folder), "GIT_INDEX_FILE": str(git_dir / index)}
        return repository.runner.run(*args, stdin=stdin, env=env)

    git("read-tree", tree)
    skipped = b""
    if left_out:
        patterns = [f"--exclude={pattern}" for pattern in left_out]
        skipped = git("ls-files", "-z", "--cached", "--ignored", *patterns)
    wanted_tree = tree
    if skipped:
        git("update-index", "-z", "--force-remove", "--stdin", stdin=skipped)
        wanted_tree = git("write-tree", "--missing-ok").decode().strip()
    entries = parse_index(git("ls-files", "-z", "--stage"))

    _remove_all_but(folder, files={b".git", *entries}, folders=_folders_of(entries))
    git("read-tree", "--reset", "-u", wanted_tree, index=_OUR_INDEX)

    # Builds that stamp themselves "dirty" should not take what was left out for a change.
    shutil.copy2(git_dir / _OUR_INDEX, git_dir / _BUILDS_INDEX)
    if skipped:
        git("read-tree", "--reset", tree)
        git("update-index", "-z", "--skip-worktree", "--stdin", stdin=skipped)
    return {path: entry.sha for path, entry in entries.items() if entry.mode == SUBMODULE}


def _folders_of(paths: Iterable[bytes]) -> set[bytes]:
    """Return every folder that holds one of the paths, at any depth."""
    folders = set()
    for path in paths:
        parts = path.split(b"/")
        for depth in range(1, len(parts)):
            folders.add(b"/".join(parts[:depth]))
    return folders


def _remove_all_but(
    folder: Path, files: Collection[bytes], folders: Collection[bytes], prefix: bytes = b""
) -> None:
    """Delete all else. `git clean` would spare the repositories that a build made in tracked folders."""
    for child in list(folder.iterdir()):
        path = prefix + os.fsencode(child.name)
        if path in folders and child.is_dir() and not native.is_link(child):
            _remove_all_but(child, files, folders, prefix=path + b"/")
        elif path not in files:
            remove(child)


def _open_submodule(repository: Repository, tree: str, path: str, sha: str) -> Repository:
    """Return a repository that holds a submodule's commit, preferring one that the user already has."""
    name, url = _declared_submodule(repository, tree, path)
    problem = "none of its branches has that commit"
    for source in _submodule_sources(repository, name, url, path):
        try:
            with _submodule_lock:
                if source not in repository.submodules:
                    repository.submodules[source] = open_repository(source, repository.home)
            if repository.submodules[source].fetch_commit(sha):
                return repository.submodules[source]
        except BadInput as error:
            problem = str(error)
    raise Broken(f"submodule {path} cannot be checked out at {sha[:9]}", problem)


def _declared_submodule(repository: Repository, tree: str, path: str) -> tuple[str, str]:
    """Return the name and the URL that the tree's .gitmodules gives the submodule at this path."""
    try:
        listing = repository.git("config", "--list", "-z", f"--blob={tree}:.gitmodules")
    except GitFailed as failure:
        raise Broken(f"submodule {path} has no readable .gitmodules", failure.stderr) from None
    values = dict(map(parse_setting, listing.split("\0")))
    for key, value in values.items():
        found = re.fullmatch(r"submodule\.(.+)\.path", key)
        if found and value.rstrip("/") == path:
            name = found[1]
            return name, values.get(f"submodule.{name}.url", "")
    raise Broken(f"submodule {path} is not in .gitmodules")


def _submodule_sources(repository: Repository, name: str, url: str, path: str) -> Iterator[str]:
    """Yield the folders and URLs that may hold a submodule, with the user's own copies first."""
    clone = repository.clone
    if clone.theirs and ".." not in name.split("/"):
        for git_dir in (clone.theirs / f"modules/{name}", clone.theirs.parent / path / ".git"):
            if (git_dir / "HEAD").is_file():
                yield str(git_dir)
    sources = [url]
    if url.startswith(("./", "../")):
        sources = [_join_url(base, url) for base in clone.submodule_bases]
    is_clone_local = not clone.url or clone.url.startswith("file:")
    for source in sources:
        if source.startswith("file:") or Path(source).anchor:
            # A repository from elsewhere has no business naming this machine's folders.
            if is_clone_local:
                yield source
        elif is_url(source):
            yield source


def _join_url(base: str, relative: str) -> str:
    """Resolve a relative URL as git does, which also steps back over the colon of `host:path`."""
    base = base.rstrip("/")
    separator = "/"
    while relative.startswith(("./", "../")):
        dots, _, relative = relative.partition("/")
        parent = re.fullmatch(r"(.*)([/:])[^/:]*", base)
        if dots == ".." and parent:
            base, separator = parent.groups()
    return base + separator + relative
