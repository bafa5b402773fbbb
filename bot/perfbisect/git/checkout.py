"""Puts exactly one tree in a folder, touching only the files that differ from what is there."""

import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from perfbisect.errors import Broken, MachineFailure
from perfbisect.git.clones import make_git_dir
from perfbisect.git.process import GitFailed, as_text
from perfbisect.git.repository import SUBMODULE, Repository
from perfbisect.git.submodules import open_submodule
from perfbisect.system.files import remove
from perfbisect.system.native import native

# What we last wrote to the folder. The build's own git commands get a copy, so they cannot spoil it.
_OUR_INDEX = "perfbisect-index"


def checkout(
    repository: Repository, tree: str, commit: str, folder: Path, left_out: Sequence[str] = ()
) -> None:
    """`left_out` holds gitignore patterns. Raises `Broken` if a file or a submodule cannot be had."""
    folder = folder.absolute()
    try:
        submodules = _update(repository, tree, commit, folder, left_out)
    except GitFailed:  # whatever a killed run or a build left here, an empty folder cures it
        remove(folder)
        try:
            submodules = _update(repository, tree, commit, folder, left_out)
        except GitFailed as failure:
            if repository.clone.settings:  # a partial clone, so the network is the likely cause
                raise MachineFailure(
                    f"Cannot fetch the files of {commit[:9]} that the partial clone lacks: {failure.reason}. "
                    "Check the connection to its remote, or give --repo a full clone."
                ) from None
            raise Broken(f"its files cannot be checked out: {failure.reason}", failure.stderr) from None
    for path, sha in submodules.items():
        submodule = open_submodule(repository, tree, as_text(path), sha)
        checkout(submodule, submodule.tree(sha), sha, folder / os.fsdecode(path))


def _update(
    repository: Repository, tree: str, commit: str, folder: Path, left_out: Sequence[str]
) -> dict[bytes, str]:
    """Returns the commit of each submodule that is wanted."""
    git_dir = folder / ".git"
    for place in (folder, git_dir):
        if place.is_symlink() or place.is_file():
            place.unlink()
        place.mkdir(parents=True, exist_ok=True)
    _sweep(git_dir, b"", {_OUR_INDEX.encode()}, ())
    make_git_dir(git_dir, repository.git_dir, commit)

    def git(index: str, *args: str, stdin: bytes | None = None) -> bytes:
        env = {"GIT_WORK_TREE": str(folder), "GIT_INDEX_FILE": str(git_dir / index)}
        return repository.runner.run(*args, stdin=stdin, env=env)

    git("index", "read-tree", tree)
    patterns = [f"--exclude={pattern}" for pattern in left_out]
    skipped = git("index", "ls-files", "-z", "--cached", "--ignored", *patterns) if patterns else b""
    wanted = tree
    if skipped:
        git("index", "update-index", "-z", "--force-remove", "--stdin", stdin=skipped)
        wanted = git("index", "write-tree", "--missing-ok").decode().strip()
    rows = (row.split(b"\t", 1) for row in git("index", "ls-files", "-z", "--stage").split(b"\0")[:-1])
    entries = {path: about.decode().split() for about, path in rows}
    submodules = {path: sha for path, (mode, sha, _) in entries.items() if mode == SUBMODULE}

    folders = {
        b"/".join(parts[:n]) for parts in (p.split(b"/") for p in entries) for n in range(1, len(parts))
    }
    _sweep(folder, b"", {b".git", *entries}, folders)
    git(_OUR_INDEX, "read-tree", "--reset", "-u", wanted)

    # Builds that stamp themselves "dirty" should not take what was left out for a change.
    shutil.copy2(git_dir / _OUR_INDEX, git_dir / "index")
    if skipped:
        git("index", "read-tree", "--reset", tree)
        git("index", "update-index", "-z", "--skip-worktree", "--stdin", stdin=skipped)
    return submodules


def _sweep(folder: Path, prefix: bytes, kept: Collection[bytes], entered: Collection[bytes]) -> None:
    """Delete all else. `git clean` would spare repositories that a build made in tracked folders."""
    for child in list(folder.iterdir()):
        path = prefix + os.fsencode(child.name)
        if path in entered and child.is_dir() and not native.is_link(child):
            _sweep(child, path + b"/", kept, entered)
        elif path not in kept:
            remove(child)
