"""Records the user's files as they are now, as a commit in our own clone. Their repository is only read."""

import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.git.clones import Clone
from perfbisect.git.process import Git, GitFailed, Settings, split_at_nuls
from perfbisect.git.repository import SUBMODULE, Repository, open_repository
from perfbisect.git.trees import parse_index
from perfbisect.quantities import first_few

MAX_NEW_FILE = 16 * 1024 * 1024  # A larger one is a model or a build, and no source.
_AUTHOR = "perfbisect <>"
_SUBJECT = "Uncommitted changes"
_MOST_NAMES_SHOWN = 3


@dataclass
class _Untracked:
    """The untracked files that a snapshot includes, and those that it leaves out."""

    included: list[str]
    left_out: list[str]


def snapshot(repository: Repository, ours: Collection[Path] = ()) -> tuple[str, list[str]]:
    """Return a commit of the user's files, which is HEAD if none differs, and notices about it.

    The same files give the same commit, so a run resumes. `ours` are the places that perfbisect itself
    writes to, which are left out.
    """
    sha, untracked = _commit_files(repository, ours)
    notices = []
    if untracked.included:
        notices.append(f"Untracked files that are included: {_list_some(untracked.included)}.")
    return sha, notices


def is_snapshot(repository: Repository, sha: str) -> bool:
    """Return whether `snapshot` made this commit."""
    header, _, message = (repository.blob(sha) or b"").partition(b"\n\n")
    return f"\nauthor {_AUTHOR} ".encode() in header and message.startswith(f"{_SUBJECT}\n".encode())


def left_out_of(repository: Repository, sha: str) -> str:
    """Return a sentence on the files that a snapshot lacks. Its message keeps that for a resumed run."""
    if not is_snapshot(repository, sha):
        return ""
    return (repository.blob(sha) or b"").decode().partition(_SUBJECT)[2].strip()


def uncommitted(clone: Clone) -> tuple[str, int]:
    """Return the branch that the user has checked out, and how many tracked files they have changed."""
    if clone.given:
        users_git = Git(clone.given, bare=False, as_user=True)
        options = ("--porcelain", "--untracked-files=no", "--ignore-submodules=dirty")
        with suppress(GitFailed):  # A bare repository has no files.
            changed = users_git.text("status", *options, env={"GIT_OPTIONAL_LOCKS": "0"})
            return users_git.text("branch", "--show-current"), len(changed.splitlines())
    return "", 0


def _commit_files(repository: Repository, ours: Collection[Path]) -> tuple[str, _Untracked]:
    head = repository.clone.head
    root = _working_folder(repository.clone)
    if not (root and head):
        raise BadInput(
            f"{repository.name} has no working tree here. "
            "Run this in a clone, or name a branch or a pull request."
        )
    users_git = Git(root, bare=False, as_user=True, settings=_settings_for(root))
    with tempfile.TemporaryDirectory() as scratch:
        index = _IndexCopy(repository, users_git, root, Path(scratch, "index"))
        index.add_tracked_files()
        untracked = index.add_untracked_files(ours)
        for path in index.checked_out_submodules():
            with closing(open_repository(str(root / path), repository.home)) as submodule:
                sha, within = _commit_files(submodule, ours)
            index.git("update-index", "--cacheinfo", SUBMODULE, sha, path)
            untracked.included += [f"{path}/{name}" for name in within.included]
            untracked.left_out += [f"{path}/{name}" for name in within.left_out]
        tree = index.git("write-tree", "--missing-ok").decode().strip()
    if tree == repository.tree(head) and not untracked.left_out:
        return head, untracked

    parents = [head]
    # In the middle of a merge, the files hold the other side's commits too.
    if merged := users_git.ask("rev-parse", "--verify", "--quiet", "MERGE_HEAD"):
        parents.append(merged)
    return _write_commit(repository, tree, parents, untracked.left_out), untracked


def _write_commit(repository: Repository, tree: str, parents: Sequence[str], left_out: Sequence[str]) -> str:
    """Store a commit that depends on nothing but the arguments. Stored runs know it by its SHA."""
    signature = f"{_AUTHOR} {int(repository.time(parents[0]).timestamp())} +0000"
    lines = [f"tree {tree}"]
    lines += [f"parent {sha}" for sha in parents]
    lines += [f"author {signature}", f"committer {signature}", "", _SUBJECT]
    if left_out:
        cause = f"untracked and over {MAX_NEW_FILE >> 20} MiB, or a repository of its own"
        lines += ["", f"Not measured, as {cause}: {_list_some(left_out)}."]
    text = "\n".join(lines) + "\n"
    return repository.git("hash-object", "-t", "commit", "-w", "--stdin", stdin=text.encode())


def _working_folder(clone: Clone) -> Path | None:
    """Return the top of the user's working tree, or None if the clone has none."""
    if not clone.given:
        return None
    try:
        top = Git(clone.given, bare=False, as_user=True).run("rev-parse", "--show-toplevel")[:-1]
    except GitFailed:
        return None
    return Path(os.fsdecode(top)) if top else None


def _settings_for(root: Path) -> Settings:
    """Return settings that bring back the user's list of files to ignore, which our usual ones hide."""
    listed = Git(root, bare=False, as_user=True).text("config", "--path", "--get-all", "core.excludesFile")
    users_values = listed.split("\n")[:-1]  # The last value is ours.
    if users_values:
        ignore_file = users_values[-1]
    else:
        config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        ignore_file = str(Path(config_home, "git", "ignore"))
    return [("core.excludesFile", ignore_file), ("core.splitIndex", "false"), ("core.safecrlf", "false")]


class _IndexCopy:
    """A copy of the user's index. The objects of the files that are added to it go to our clone."""

    def __init__(self, repository: Repository, users_git: Git, root: Path, copy: Path) -> None:
        original = root / users_git.text("rev-parse", "--git-path", "index")
        if not original.exists():
            raise BadInput(f"{repository.name} has nothing checked out. Name a branch or a pull request.")
        shutil.copy2(original, copy)  # This keeps its time, by which git knows which files to read again.
        self._users_git = users_git
        self._root = root
        self._env = {"GIT_INDEX_FILE": str(copy), "GIT_OBJECT_DIRECTORY": str(repository.git_dir / "objects")}

    def git(self, *args: str, stdin: bytes | None = None) -> bytes:
        return self._users_git.run(*args, stdin=stdin, env=self._env)

    def add_tracked_files(self) -> None:
        if self.git("ls-files", "--unmerged"):
            raise BadInput(
                "The working tree has unresolved conflicts. Resolve them, and `git add` the files."
            )
        self._unhide_files()
        self.git("add", "--update")

    def add_untracked_files(self, ours: Collection[Path]) -> _Untracked:
        untracked = _Untracked([], [])
        listing = self.git("ls-files", "-z", "--others", "--exclude-standard")
        for name in map(os.fsdecode, split_at_nuls(listing)):
            if self._is_among(ours, Path(name)):
                continue
            is_repository = name.endswith("/")
            if not is_repository and (self._root / name).lstat().st_size <= MAX_NEW_FILE:
                untracked.included.append(name)
            elif not name.endswith(".gguf"):  # A model is given and not built, so it is not missed.
                untracked.left_out.append(name)
        names = b"".join(os.fsencode(name) + b"\0" for name in untracked.included)
        self.git("update-index", "-z", "--add", "--stdin", stdin=names)
        return untracked

    def checked_out_submodules(self) -> list[str]:
        """Return their paths, edited or not, since git may be told to overlook their edits."""
        entries = parse_index(self.git("ls-files", "-z", "--stage"))
        paths = [os.fsdecode(path) for path, entry in entries.items() if entry.mode == SUBMODULE]
        return [path for path in paths if (self._root / path / ".git").exists()]

    def _unhide_files(self) -> None:
        """Remove the marks that keep git from looking at a file. What a sparse checkout lacks keeps them."""
        assumed_unchanged = []
        skipped = []
        for row in split_at_nuls(self.git("ls-files", "-z", "-v")):
            tag, name = row.split(b" ", 1)
            if tag.islower():
                assumed_unchanged.append(name)
            if tag.upper() == b"S" and os.path.lexists(self._root / os.fsdecode(name)):
                skipped.append(name)
        for flag, names in (("--no-assume-unchanged", assumed_unchanged), ("--no-skip-worktree", skipped)):
            if names:
                self.git("update-index", flag, "-z", "--stdin", stdin=b"\0".join(names))

    def _is_among(self, places: Collection[Path], name: Path) -> bool:
        """Return whether a file is one of the places or lies in one.

        The clone's own folder does not count. It may be --out, and every new file would be left out.
        """
        return any(self._root / path in places for path in (name, *name.parents[:-1]))


def _list_some(names: Sequence[str]) -> str:
    readable = [os.fsencode(name).decode(errors="replace") for name in names]
    return first_few([f"`{name}`" for name in readable], _MOST_NAMES_SHOWN)
