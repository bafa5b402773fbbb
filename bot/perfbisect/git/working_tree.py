"""The user's files as they are now, as a commit in our own clone. Their repository is only read."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from perfbisect.errors import BadInput
from perfbisect.git.process import Git, GitFailed
from perfbisect.git.repository import SUBMODULE, Repository, open_repository

MAX_NEW_FILE = 16 * 1024 * 1024  # a larger one is a model or a build, not source
_AUTHOR = "perfbisect <>"
_SUBJECT = "Uncommitted changes"


class _Files(NamedTuple):
    tree: str
    added: list[str]
    left_out: list[str]


def snapshot(repository: Repository, ours: Collection[Path] = ()) -> tuple[str, list[str]]:
    """The same files give the same commit, so a run resumes. HEAD if none differs. Also gives notices.

    `ours` are the places that perfbisect itself writes to.
    """
    sha, files = _commit(repository, ours)
    return sha, [f"Untracked files that are included: {_some(files.added)}."] if files.added else []


def is_snapshot(repository: Repository, sha: str) -> bool:
    header, _, message = (repository.blob(sha) or b"").partition(b"\n\n")
    return f"\nauthor {_AUTHOR} ".encode() in header and message.startswith(f"{_SUBJECT}\n".encode())


def left_out_of(repository: Repository, sha: str) -> str:
    """Return a sentence on the files that a snapshot lacks. Its message keeps that for a resumed run."""
    if not is_snapshot(repository, sha):
        return ""
    return (repository.blob(sha) or b"").decode().partition(_SUBJECT)[2].strip()


def _commit(repository: Repository, ours: Collection[Path]) -> tuple[str, _Files]:
    head, folder = repository.clone.head, repository.clone.given
    try:
        top = folder and Git(folder, bare=False, as_user=True).run("rev-parse", "--show-toplevel")[:-1]
    except GitFailed:
        top = None
    if not (top and head):
        raise BadInput(
            f"{repository.name} has no working tree here. "
            "Run this in a clone, or name a branch or a pull request."
        )
    root = Path(os.fsdecode(top))
    user = Git(root, bare=False, as_user=True, settings=_settings(root))
    files = _write_tree(user, root, repository, ours)
    # In the middle of a merge, the files hold the other side's commits too.
    parents = [head, *filter(None, [user.ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD")])]
    if files.tree == repository.tree(head) and not files.left_out:
        return head, files
    when = f"{_AUTHOR} {int(repository.time(head).timestamp())} +0000"
    lines = [
        f"tree {files.tree}",
        *(f"parent {sha}" for sha in parents),
        f"author {when}",
        f"committer {when}",
    ]
    text = "\n".join([*lines, "", _SUBJECT, ""])
    if files.left_out:
        cause = f"untracked and over {MAX_NEW_FILE >> 20} MiB, or a repository of its own"
        text += f"\nNot measured, as {cause}: {_some(files.left_out)}.\n"
    return repository.git("hash-object", "-t", "commit", "-w", "--stdin", stdin=text.encode()), files


def _settings(root: Path) -> list[tuple[str, str]]:
    """Our own settings hide the user's list of files to ignore. The last value is ours."""
    listed = Git(root, bare=False, as_user=True).text("config", "--path", "--get-all", "core.excludesFile")
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
    ignored = [str(usual), *listed.split("\n")][-2]
    return [("core.excludesFile", ignored), ("core.splitIndex", "false"), ("core.safecrlf", "false")]


def _write_tree(user: Git, root: Path, repository: Repository, ours: Collection[Path]) -> _Files:
    with tempfile.TemporaryDirectory() as scratch:
        index, theirs = Path(scratch, "index"), root / user.text("rev-parse", "--git-path", "index")
        if not theirs.exists():
            raise BadInput(f"{repository.name} has nothing checked out. Name a branch or a pull request.")
        shutil.copy2(theirs, index)  # with its time, by which git knows which files to read again
        places = {"GIT_INDEX_FILE": str(index), "GIT_OBJECT_DIRECTORY": str(repository.git_dir / "objects")}
        git = partial(user.run, env=places)
        if git("ls-files", "--unmerged"):
            raise BadInput(
                "The working tree has unresolved conflicts. Resolve them, and `git add` the files."
            )
        _unhide(git, root)
        git("add", "--update")
        untracked = map(
            os.fsdecode, git("ls-files", "-z", "--others", "--exclude-standard").split(b"\0")[:-1]
        )
        new = [name for name in untracked if not _is_among(ours, root, Path(name))]
        # A name that ends in a slash is another repository.
        skipped = [x for x in new if x.endswith("/") or (root / x).lstat().st_size > MAX_NEW_FILE]
        added = [name for name in new if name not in skipped]
        git("update-index", "-z", "--add", "--stdin", stdin=b"".join(os.fsencode(x) + b"\0" for x in added))
        left_out = [name for name in skipped if not name.endswith(".gguf")]  # a model is given, not built
        for path in _submodules(git, root):
            with closing(open_repository(str(root / path), repository.home)) as submodule:
                sha, inner = _commit(submodule, ours)
            git("update-index", "--cacheinfo", SUBMODULE, sha, path)
            added += [f"{path}/{name}" for name in inner.added]
            left_out += [f"{path}/{name}" for name in inner.left_out]
        return _Files(git("write-tree", "--missing-ok").decode().strip(), added, left_out)


def _is_among(ours: Collection[Path], root: Path, name: Path) -> bool:
    """The clone itself does not count, though it may be --out: that would leave out every new file."""
    return any(root / each in ours for each in (name, *name.parents[:-1]))


def _submodules(git: Callable[..., bytes], root: Path) -> list[str]:
    """Those that are checked out. git may be told to overlook their edits, so it is not asked for them."""
    rows = git("ls-files", "-z", "--stage").split(b"\0")
    paths = [os.fsdecode(row.partition(b"\t")[2]) for row in rows if row.startswith(SUBMODULE.encode())]
    return [path for path in paths if (root / path / ".git").exists()]


def _unhide(git: Callable[..., bytes], root: Path) -> None:
    """Git does not look at files with these marks. Those that a sparse checkout lacks keep theirs."""
    rows = [(row[:1], row[2:]) for row in git("ls-files", "-z", "-v").split(b"\0")[:-1]]
    assumed = [name for tag, name in rows if tag.islower()]
    skipped = [name for tag, name in rows if tag in b"Ss" and os.path.lexists(root / os.fsdecode(name))]
    for flag, names in (("--no-assume-unchanged", assumed), ("--no-skip-worktree", skipped)):
        if names:
            git("update-index", flag, "-z", "--stdin", stdin=b"\0".join(names))


def _some(names: list[str]) -> str:
    shown = ", ".join(f"`{os.fsencode(name).decode(errors='replace')}`" for name in names[:3])
    return shown + f" and {len(names) - 3} more" * (len(names) > 3)
