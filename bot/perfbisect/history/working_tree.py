"""The user's files as they are now, as a commit in our own clone. Their repository is only read."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.history.process import Git, GitFailed
from perfbisect.history.repository import Repository

MAX_NEW_FILE = 16 * 1024 * 1024  # a larger one is a model or a build, not source
_AUTHOR = "perfbisect <>"
_SUBJECT = "Uncommitted changes"


def snapshot(repository: Repository, left_out: Collection[Path] = ()) -> tuple[str, list[str]]:
    """The same files give the same commit, so a run resumes. HEAD if none differs. Also gives notices."""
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
    tree, notices = _write_tree(user, root, repository, left_out)
    # In the middle of a merge, the files hold the other side's commits too.
    parents = [head, *filter(None, [user.ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD")])]
    if tree == repository.tree(head):
        return head, notices
    when = f"{_AUTHOR} {int(repository.time(head).timestamp())} +0000"
    lines = [f"tree {tree}", *(f"parent {sha}" for sha in parents), f"author {when}", f"committer {when}"]
    text = "\n".join([*lines, "", _SUBJECT, ""])
    return repository.git("hash-object", "-t", "commit", "-w", "--stdin", stdin=text.encode()), notices


def is_snapshot(repository: Repository, sha: str) -> bool:
    content = repository.blob(sha) or b""
    return f"\nauthor {_AUTHOR} ".encode() in content and content.endswith(f"\n{_SUBJECT}\n".encode())


def _settings(root: Path) -> list[tuple[str, str]]:
    """Our own settings hide the user's list of files to ignore. The last value is ours."""
    listed = Git(root, bare=False, as_user=True).text("config", "--path", "--get-all", "core.excludesFile")
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
    ignored = [str(usual), *listed.split("\n")][-2]
    return [("core.excludesFile", ignored), ("core.splitIndex", "false"), ("core.safecrlf", "false")]


def _write_tree(
    user: Git, root: Path, repository: Repository, left_out: Collection[Path]
) -> tuple[str, list[str]]:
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
        new = [name for name in untracked if not any(map((root / name).is_relative_to, left_out))]
        # A name that ends in a slash is another repository.
        skipped = [x for x in new if x.endswith("/") or (root / x).lstat().st_size > MAX_NEW_FILE]
        added = [name for name in new if name not in skipped]
        git("update-index", "-z", "--add", "--stdin", stdin=b"".join(os.fsencode(x) + b"\0" for x in added))
        edited = git("diff-files", "-z", "--name-only", "--ignore-submodules=untracked").split(b"\0")[:-1]
        tree = git("write-tree", "--missing-ok").decode().strip()
    lists = {
        "Untracked files that are included": added,
        f"Left out, as untracked and over {MAX_NEW_FILE >> 20} MiB or a repository of its own": skipped,
        "Submodules that are built as committed, without their edits": list(map(os.fsdecode, edited)),
    }
    return tree, [f"{what}: {_some(names)}." for what, names in lists.items() if names]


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
