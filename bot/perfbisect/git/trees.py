"""Makes new trees from old ones: patched, with a commit undone, or with some pieces of a change.

None of it needs a work tree. Paths are bytes, as git has them.
"""

import codecs
import io
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from perfbisect.errors import BadInput
from perfbisect.git.process import GitFailed, as_text, split_at_nuls
from perfbisect.git.repository import SUBMODULE, Entry, Repository
from perfbisect.system.files import read_input

MAX_PATCH = 20 * 1024 * 1024
_ABSENT = Entry("000000", "0" * 40)  # git's entry for a path that a tree lacks
_PLAIN_MODES = {"100644", "100755"}
_HUNK_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_HEADER_WITH_CRLF = re.compile(rb"^(diff|\+\+\+) .*\r$", re.MULTILINE)
_HEADER_WITHOUT_PREFIX = re.compile(rb"^diff --git (\S+) \1$", re.MULTILINE)


class _FileChange(NamedTuple):
    path: bytes
    old: Entry
    new: Entry

    @property
    def is_plain(self) -> bool:
        """Return whether both trees have a plain file there, and no link or submodule."""
        return {self.old.mode, self.new.mode} <= _PLAIN_MODES


class _TreeEditor:
    """A tree that is being edited. Edits wait for the next git command, so thousands cost one process."""

    def __init__(self, repository: Repository, folder: Path) -> None:
        self._repository = repository
        self._folder = folder
        self._edits: list[bytes] = []

    def git(self, *args: str, stdin: bytes | None = None) -> bytes:
        """Run a git command with the edited tree as its index."""
        env = {"GIT_INDEX_FILE": str(self._folder / "index")}
        if self._edits:
            edits = b"".join(self._edits)
            self._repository.runner.run("update-index", "-z", "--index-info", stdin=edits, env=env)
            self._edits.clear()
        return self._repository.runner.run(*args, stdin=stdin, env=env)

    def put(self, path: bytes, entry: Entry) -> None:
        """Give the path this entry. `_ABSENT` removes the path."""
        self._edits.append(f"{entry.mode} {entry.sha}\t".encode() + path + b"\0")

    def write(self, path: bytes, mode: str, content: bytes) -> None:
        sha = self._repository.git("hash-object", "-w", "--stdin", stdin=content)
        self.put(path, Entry(mode, sha))

    def entries(self) -> dict[bytes, Entry]:
        return parse_index(self.git("ls-files", "-z", "--stage"))

    def merge(self, ours: str, base: str, theirs: str) -> bytes | None:
        """Return the merge of three blobs, or None if they conflict, are binary or are not in the clone."""
        files = []
        for sha in (ours, base, theirs):
            content = self._repository.blob(sha)
            if content is None:
                return None
            (self._folder / sha).write_bytes(content)
            files.append(str(self._folder / sha))
        try:
            return self._repository.runner.run("merge-file", "--stdout", *files)
        except GitFailed:
            return None

    def tree(self) -> str:
        """Store the tree as it is now, and return its SHA."""
        return self.git("write-tree", "--missing-ok").decode().strip()


@contextmanager
def _editing(repository: Repository, tree: str) -> Iterator[_TreeEditor]:
    with tempfile.TemporaryDirectory() as folder:
        editor = _TreeEditor(repository, Path(folder))
        editor.git("read-tree", tree)
        yield editor


def parse_index(listing: bytes) -> dict[bytes, Entry]:
    """Return the entry of each path in the output of `git ls-files -z --stage`."""
    entries = {}
    for row in split_at_nuls(listing):
        about, path = row.split(b"\t", 1)
        mode, sha, _stage = about.decode().split()
        entries[path] = Entry(mode, sha)
    return entries


def diff(repository: Repository, a: str, b: str) -> bytes:
    """Return a patch from `a` to `b`, for `git apply`."""
    return repository.runner.run("diff-tree", "-r", "--patch", "--binary", a, b, "--")


def renamed_files(repository: Repository, a: str, b: str) -> dict[bytes, bytes]:
    """Return the path in `b` of each file that was renamed, by its path in `a`."""
    options = ("-r", "-z", "--name-status", "-M", "--diff-filter=R")
    try:
        fields = split_at_nuls(repository.runner.run("diff-tree", *options, a, b, "--"))
    except GitFailed:  # Finding renames reads contents, which a partial clone may lack.
        return {}
    return dict(zip(fields[1::3], fields[2::3], strict=True))


def _file_changes(repository: Repository, a: str, b: str) -> list[_FileChange]:
    fields = split_at_nuls(repository.runner.run("diff-tree", "-r", "-z", "--raw", a, b, "--"))
    changes = []
    for row, path in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old_sha, new_sha, _status = row.decode().removeprefix(":").split()
        changes.append(_FileChange(path, Entry(old_mode, old_sha), Entry(new_mode, new_sha)))
    return changes


class Patches:
    """The user's --patch files, each of which is applied to every tree that it fits."""

    def __init__(self, repository: Repository, paths: Sequence[Path]) -> None:
        self._repository = repository
        self._paths = paths
        self.texts = [check_patch(repository, path) for path in paths]
        self._applied: dict[str, tuple[str, list[str]]] = {}

    def tree(self, treeish: str) -> str:
        """Return the tree to build for a commit or tree."""
        tree, _ = self.apply(treeish)
        return tree

    def apply(self, treeish: str) -> tuple[str, list[str]]:
        """Return the tree to build for a commit or tree, and the names of the patches that fit it."""
        if treeish not in self._applied:
            tree = self._repository.tree(treeish)
            names = []
            for path, text in zip(self._paths, self.texts, strict=True):
                if new_tree := patched(self._repository, tree, text):
                    tree = new_tree
                    names.append(path.name)
            self._applied[treeish] = (tree, names)
        return self._applied[treeish]


def check_patch(repository: Repository, path: Path) -> bytes:
    """Return the content of a patch file. Raise `BadInput` if it cannot be read or is no patch."""
    path = Path(path).expanduser()
    patch = read_input(path, "patch", MAX_PATCH)
    try:
        repository.git("apply", "--numstat", stdin=_as_git_wrote_it(patch))
    except GitFailed as failure:
        raise BadInput(
            f"{path} is not a patch ({failure.reason}). Make one with `git diff --no-color --output=FILE`, "
            "or save the page of a pull request with .diff added to its address."
        ) from None
    return patch


def patched(repository: Repository, tree: str, patch: bytes) -> str | None:
    """Return the tree with the patch applied, or None if it does not apply."""
    patch = _as_git_wrote_it(patch)
    # With diff.noprefix, git writes paths without a/ and b/, so there is no folder to strip.
    strip = "-p0" if _HEADER_WITHOUT_PREFIX.search(patch) else "-p1"
    with _editing(repository, tree) as editor:
        try:
            editor.git("apply", "--cached", "--whitespace=nowarn", strip, stdin=patch)
        except GitFailed:
            return None
        return editor.tree()


def _as_git_wrote_it(patch: bytes) -> bytes:
    """Undo what an editor does to a patch. Git writes no byte order mark, and ends headers in LF alone."""
    patch = patch.removeprefix(codecs.BOM_UTF8)
    if _HEADER_WITH_CRLF.search(patch):
        patch = patch.replace(b"\r\n", b"\n")
    return patch.removesuffix(b"\n") + b"\n"


def reverted(
    repository: Repository, onto: str, parent: str, culprit: str, partly: bool = False
) -> str | None:
    """Return the tree of `onto` with the change from `parent` to `culprit` undone, or None on a conflict.

    With `partly`, the files that conflict stay as they are.
    """
    new_paths = renamed_files(repository, culprit, onto)
    with _editing(repository, onto) as editor:
        entries = editor.entries()
        expected_paths = set(entries)
        for undoing in _file_changes(repository, culprit, parent):
            path = new_paths.get(undoing.path, undoing.path)
            if not _apply_change(editor, path, entries.get(path, _ABSENT), undoing):
                if partly:
                    continue
                return None
            if undoing.new == _ABSENT:
                expected_paths.discard(path)
            else:
                expected_paths.add(path)
        # A file that comes back where a folder now is, or the reverse, pushes the other out.
        if editor.entries().keys() != expected_paths:
            return None
        return editor.tree()


def _apply_change(editor: _TreeEditor, path: bytes, current: Entry, change: _FileChange) -> bool:
    """Apply a change to a file that may have changed since, and return whether that worked."""
    if current in (change.old, change.new):
        editor.put(path, change.new)
        return True
    if not change.is_plain or current.mode not in _PLAIN_MODES:
        return False
    content = editor.merge(current.sha, change.old.sha, change.new.sha)
    if content is None:
        return False
    mode = change.new.mode if current.mode == change.old.mode else current.mode
    editor.write(path, mode, content)
    return True


@dataclass(frozen=True)
class Piece:
    """A hunk, or all of a file that was added, was deleted, is binary or only changed its mode."""

    path: str
    start: int  # the first changed line in the tree after the change; 1 for a whole file
    lines: int  # the number of lines from there to the last changed one; 0 if lines were only removed
    diff: str
    raw_path: bytes = field(default=b"", repr=False)
    # These are the lines that a hunk covers in each tree, as the bounds of a slice.
    before: tuple[int, int] | None = None
    after: tuple[int, int] = (0, 0)


def split_hunks(repository: Repository, before_tree: str, after_tree: str) -> list[Piece]:
    """Return the change between two trees as pieces that `with_pieces` can apply in any combination."""
    changes = _file_changes(repository, before_tree, after_tree)
    contents = {}
    for change in changes:
        old = _content(repository, change.old)
        new = _content(repository, change.new)
        if old is not None and new is not None:
            contents[change] = (old, new)
    patches = _file_patches(repository, [change for change in contents if change.is_plain])

    pieces = []
    for change in changes:
        if change not in contents:
            summary = f"{change.old.sha[:9]} became {change.new.sha[:9]}\n"
            pieces.append(_file_piece(change.path, summary))
        elif hunks := _hunks(change.path, patches.get(change, b"")):
            pieces += hunks
        else:
            pieces.append(_whole_file(change, *contents[change]))
    return pieces


def with_pieces(repository: Repository, before_tree: str, after_tree: str, pieces: Iterable[Piece]) -> str:
    """Return `before_tree` with only these pieces applied. A file's new mode comes with any of its hunks."""
    pieces_by_path = defaultdict(list)
    for piece in pieces:
        pieces_by_path[piece.raw_path].append(piece)
    with _editing(repository, before_tree) as editor:
        for change in _file_changes(repository, before_tree, after_tree):
            chosen = pieces_by_path[change.path]
            hunks = {(piece.before, piece.after) for piece in chosen if piece.before}
            if hunks:
                lines = _split_lines(repository.blob(change.old.sha) or b"")
                new_lines = _split_lines(repository.blob(change.new.sha) or b"")
                for before, after in sorted(hunks, reverse=True):  # The last goes first, to keep the bounds.
                    lines[slice(*before)] = new_lines[slice(*after)]
                if lines == new_lines:
                    editor.put(change.path, change.new)
                else:
                    editor.write(change.path, change.new.mode, b"".join(lines))
            elif chosen:
                editor.put(change.path, change.new)
        return editor.tree()


def _content(repository: Repository, entry: Entry) -> bytes | None:
    """Return a file's content, or None for a submodule and for a file that the clone lacks."""
    if entry.mode == SUBMODULE:
        return None
    if entry == _ABSENT:
        return b""
    return repository.blob(entry.sha)


def _file_patches(repository: Repository, changes: Sequence[_FileChange]) -> dict[_FileChange, bytes]:
    """Return the diff of each change. One process makes all, from two trees whose files are numbered."""
    old_tree = _numbered_tree(repository, [change.old.sha for change in changes])
    new_tree = _numbered_tree(repository, [change.new.sha for change in changes])
    patch = repository.runner.run("diff-tree", "--patch", old_tree, new_tree, "--")
    _, *parts = re.split(rb"^diff --git a/(\d+) .*\n", patch, flags=re.MULTILINE)
    return {changes[int(number)]: text for number, text in zip(parts[::2], parts[1::2], strict=True)}


def _numbered_tree(repository: Repository, blobs: Sequence[str]) -> str:
    entries = "".join(f"100644 blob {sha}\t{number}\n" for number, sha in enumerate(blobs))
    return repository.git("mktree", stdin=entries.encode())


def _hunks(path: bytes, patch: bytes) -> list[Piece]:
    pieces = []
    for hunk in re.split(rb"^(?=@@ -)", patch, flags=re.MULTILINE):
        header = _HUNK_HEADER.match(hunk)
        if not header:
            continue
        before = _slice_bounds(header[1], header[2])
        after = _slice_bounds(header[3], header[4])
        # Each line has a sign: a space, + or -. A backslash begins a remark on a missing newline.
        signs = b"".join(line[:1] for line in _split_lines(hunk)[1:]).replace(b"\\", b"")
        leading_context = len(signs) - len(signs.lstrip(b" "))
        start = max(1, min(after[0] + leading_context + 1, after[1]))
        line_count = len(signs.strip(b" ").replace(b"-", b""))
        pieces.append(Piece(as_text(path), start, line_count, as_text(hunk), path, before, after))
    return pieces


def _slice_bounds(first_line: bytes, length: bytes | None) -> tuple[int, int]:
    """Return the bounds of a slice of lines, from one side of a hunk's header."""
    count = int(length or 1)
    start = int(first_line) - 1 if count else int(first_line)  # No lines are given by the line before them.
    return start, start + count


def _whole_file(change: _FileChange, old: bytes, new: bytes) -> Piece:
    if old == new:
        return _file_piece(change.path, f"old mode {change.old.mode}\nnew mode {change.new.mode}\n")
    if b"\0" in old or b"\0" in new:
        return _file_piece(change.path, "Binary files differ\n")
    removed = _split_lines(old)
    added = _split_lines(new)
    old_start = 1 if removed else 0
    new_start = 1 if added else 0
    rows = [f"@@ -{old_start},{len(removed)} +{new_start},{len(added)} @@".encode()]
    rows += [b"-" + line.removesuffix(b"\n") for line in removed]
    rows += [b"+" + line.removesuffix(b"\n") for line in added]
    return _file_piece(change.path, as_text(b"\n".join(rows)) + "\n", len(added))


def _file_piece(path: bytes, text: str, line_count: int = 0) -> Piece:
    return Piece(as_text(path), 1, line_count, text, path)


def _split_lines(content: bytes) -> list[bytes]:
    """Split only at LF, as git does and `splitlines` does not."""
    return io.BytesIO(content).readlines()
