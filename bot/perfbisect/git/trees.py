"""New trees from old ones: patched, or with a commit undone. Needs no work tree."""

import codecs
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from perfbisect.errors import BadInput
from perfbisect.git.process import GitFailed
from perfbisect.git.repository import Repository

MAX_PATCH = 20 * 1024 * 1024
_NO_OBJECT = "0" * 40
PLAIN_FILES = {"100644", "100755"}


@dataclass(frozen=True)
class Index:
    """A tree being edited. Edits wait for the next git command, so that thousands cost one process."""

    repository: Repository
    folder: Path
    _edits: list[bytes] = field(default_factory=list)

    def git(self, *args: str, stdin: bytes | None = None) -> bytes:
        run = partial(self.repository.runner.run, env={"GIT_INDEX_FILE": str(self.folder / "index")})
        if self._edits:
            run("update-index", "-z", "--index-info", stdin=b"".join(self._edits))
            self._edits.clear()
        return run(*args, stdin=stdin)

    def put(self, path: bytes, mode: str, sha: str) -> None:
        """Mode 000000 removes the path."""
        self._edits.append(f"{mode} {sha}\t".encode() + path + b"\0")

    def write(self, path: bytes, mode: str, content: bytes) -> None:
        self.put(path, mode, self.repository.git("hash-object", "-w", "--stdin", stdin=content))

    def tree(self) -> str:
        return self.git("write-tree", "--missing-ok").decode().strip()


@contextmanager
def editing(repository: Repository, tree: str) -> Iterator[Index]:
    with tempfile.TemporaryDirectory() as folder:
        index = Index(repository, Path(folder))
        index.git("read-tree", tree)
        yield index


def check_patch(repository: Repository, path: Path) -> bytes:
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            patch = file.read(MAX_PATCH + 1)
    except OSError as error:
        raise BadInput(f"Cannot read the patch {path}: {error.strerror}.") from None
    if len(patch) > MAX_PATCH:
        raise BadInput(f"The patch {path} is over {MAX_PATCH >> 20} MiB. Leave generated files out of it.")
    try:
        repository.git("apply", "--numstat", stdin=_spellings(patch)[0])
    except GitFailed as failure:
        raise BadInput(
            f"{path} is not a patch ({failure.reason}). Make one with `git diff --no-color --output=FILE`, "
            "or save the page of a pull request with .diff added to its address."
        ) from None
    return patch


def patched(repository: Repository, tree: str, patch: bytes) -> str | None:
    """None if the patch does not apply."""
    with editing(repository, tree) as index:
        # Without a/ and b/, as diff.noprefix makes them, there is no folder to strip.
        strip = "-p0" if re.search(rb"^diff --git (\S+) \1\r?$", patch, re.MULTILINE) else "-p1"
        for spelling in _spellings(patch):
            try:
                index.git("apply", "--cached", "--whitespace=nowarn", strip, stdin=spelling)
            except GitFailed:
                continue
            return index.tree()
    return None


def reverted(
    repository: Repository, onto: str, parent: str, culprit: str, partly: bool = False
) -> str | None:
    """The tree of `onto` with the step from `parent` to `culprit` undone. None on a conflict.

    `partly` leaves the files that conflict as they are.
    """
    moved = {paths[0]: paths[1] for _, paths in changes(repository, culprit, onto, "-M", "--diff-filter=R")}
    with editing(repository, onto) as index:
        rows = (row.split(b"\t", 1) for row in index.git("ls-files", "-z", "--stage").split(b"\0")[:-1])
        present = {path: about.decode().split()[:2] for about, path in rows}
        expected = set(present)
        for (base_mode, old_mode, base, old), (path,) in changes(repository, culprit, parent):
            path = moved.get(path, path)
            mode, sha = present.get(path, ("000000", _NO_OBJECT))
            is_plain = {mode, base_mode, old_mode} <= PLAIN_FILES
            if (mode, sha) in ((base_mode, base), (old_mode, old)):
                index.put(path, old_mode, old)
            elif is_plain and (content := _merged(index, sha, base, old)) is not None:
                index.write(path, old_mode if mode == base_mode else mode, content)
            elif partly:
                continue
            else:
                return None
            (expected.discard if old == _NO_OBJECT else expected.add)(path)
        # A file that comes back where a folder now is, or the reverse, pushes the other out.
        return index.tree() if set(index.git("ls-files", "-z").split(b"\0")[:-1]) == expected else None


def diff(repository: Repository, a: str, b: str) -> bytes:
    """A patch from `a` to `b`, for `git apply`."""
    return repository.runner.run("diff-tree", "-r", "--patch", "--binary", a, b, "--")


def changes(repository: Repository, a: str, b: str, *options: str) -> Iterator[tuple[list[str], list[bytes]]]:
    """For each changed file: its two modes and two objects, and its path (two, for a rename)."""
    try:
        listing = repository.runner.run("diff-tree", "-r", "-z", "--raw", *options, a, b, "--")
    except GitFailed:
        if "-M" not in options:
            raise
        return  # finding renames reads contents, which a partial clone may lack
    fields = iter(listing.split(b"\0")[:-1])
    for row in fields:
        *sides, status = row[1:].decode().split()
        yield sides, [next(fields) for _ in range(2 if status.startswith("R") else 1)]


def _merged(index: Index, ours: str, base: str, theirs: str) -> bytes | None:
    for sha in (ours, base, theirs):
        if (content := index.repository.blob(sha)) is None:
            return None
        (index.folder / sha).write_bytes(content)
    try:
        files = (os.fspath(index.folder / sha) for sha in (ours, base, theirs))
        return index.repository.runner.run("merge-file", "--stdout", *files)
    except GitFailed:  # a conflict, or a binary file
        return None


def _spellings(patch: bytes) -> list[bytes]:
    """The patch as it may have been before an editor saved it, likeliest first."""
    patch = patch.removeprefix(codecs.BOM_UTF8)
    if not patch.endswith(b"\n"):
        patch += b"\r\n" if patch.count(b"\r\n") == patch.count(b"\n") else b"\n"
    if not re.search(rb"^(diff|\+\+\+) .*\r$", patch, re.MULTILINE):
        return [patch]  # any CR in it belongs to the files
    # Saved with CRLF throughout, which hides whether the files themselves have it.
    plain = patch.replace(b"\r\n", b"\n")
    return [plain, re.sub(rb"^(?!\+\+\+ |--- )([ +-].*)\n(?!\\)", rb"\1\r\n", plain, flags=re.MULTILINE)]
