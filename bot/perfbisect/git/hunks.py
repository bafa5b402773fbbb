"""A change as pieces that can be applied in any combination."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from perfbisect.git.process import as_text
from perfbisect.git.repository import SUBMODULE, Repository
from perfbisect.git.trees import PLAIN_FILES, changes, editing

_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")


@dataclass(frozen=True)
class Piece:
    """A hunk, or all of a file that was added, deleted, is binary or only changed its mode."""

    path: str
    start: int  # the first changed line in the after tree; 1 for a whole file
    lines: int  # from there to the last changed one; 0 where lines were only removed
    diff: str
    raw_path: bytes = field(default=b"", repr=False)
    # For a hunk: the lines that it spans in each tree, as slice bounds.
    before: tuple[int, int] | None = None
    after: tuple[int, int] = (0, 0)


def split_hunks(repository: Repository, before_tree: str, after_tree: str) -> list[Piece]:
    pieces, changed = [], list(changes(repository, before_tree, after_tree))
    texts = {(old, new) for (*modes, old, new), _ in changed if set(modes) <= PLAIN_FILES and old != new}
    patches = _patches(repository, [blobs for blobs in texts if None not in map(repository.blob, blobs)])
    for (old_mode, new_mode, old, new), (path,) in changed:
        contents = [
            None if mode == SUBMODULE else b"" if mode == "000000" else repository.blob(sha)
            for mode, sha in ((old_mode, old), (new_mode, new))
        ]
        if None in contents:
            pieces.append(Piece(as_text(path), 1, 0, f"{old[:9]} became {new[:9]}\n", path))
        elif {old_mode, new_mode} <= PLAIN_FILES and (
            hunks := list(_hunks(path, patches.get((old, new), b"")))
        ):
            pieces += hunks
        else:
            pieces.append(_whole(path, contents[0] or b"", contents[1] or b"", old_mode, new_mode))
    return pieces


def with_pieces(repository: Repository, before_tree: str, after_tree: str, pieces: Iterable[Piece]) -> str:
    """The before tree with only these pieces applied. A file's new mode comes with any of its hunks."""
    by_path = defaultdict(list)
    for piece in pieces:
        by_path[piece.raw_path].append(piece)
    with editing(repository, before_tree) as index:
        for (_, mode, old, new), (path,) in changes(repository, before_tree, after_tree):
            chosen = by_path[path]
            spans = sorted({(piece.before, piece.after) for piece in chosen if piece.before}, reverse=True)
            if spans:
                lines, new_lines = (_lines(repository.blob(sha) or b"") for sha in (old, new))
                for before, after in spans:
                    lines[slice(*before)] = new_lines[slice(*after)]
                if lines == new_lines:
                    index.put(path, mode, new)
                else:
                    index.write(path, mode, b"".join(lines))
            elif chosen:
                index.put(path, mode, new)
        return index.tree()


def _patches(repository: Repository, pairs: Sequence[tuple[str, str]]) -> dict[tuple[str, str], bytes]:
    """The diff of each pair of blobs, from one process: that of two trees which hold them under numbers."""

    def tree(side: int) -> str:
        entries = "".join(f"100644 blob {pair[side]}\t{number}\n" for number, pair in enumerate(pairs))
        return repository.git("mktree", stdin=entries.encode())

    patch = repository.runner.run("diff-tree", "--patch", tree(0), tree(1), "--")
    _, *parts = re.split(rb"^diff --git a/(\d+) .*\n", patch, flags=re.MULTILINE)
    return {pairs[int(number)]: text for number, text in zip(parts[::2], parts[1::2], strict=True)}


def _hunks(path: bytes, patch: bytes) -> Iterator[Piece]:
    for hunk in re.split(rb"^(?=@@ -)", patch, flags=re.MULTILINE):
        if header := _HEADER.match(hunk):
            before, after = _span(header[1], header[2]), _span(header[3], header[4])
            marks = b"".join(line[:1] for line in _lines(hunk)[1:]).replace(b"\\", b"")
            leading = len(marks) - len(marks.lstrip(b" "))
            lines = len(marks.strip(b" ").replace(b"-", b""))
            start = max(1, min(after[0] + leading + 1, after[1]))
            yield Piece(as_text(path), start, lines, as_text(hunk), path, before, after)


def _span(first: bytes, length: bytes | None) -> tuple[int, int]:
    count = int(length or 1)
    start = int(first) - 1 if count else int(first)  # an empty span is given by the line before it
    return start, start + count


def _whole(path: bytes, old: bytes, new: bytes, old_mode: str, new_mode: str) -> Piece:
    if old == new:
        return Piece(as_text(path), 1, 0, f"old mode {old_mode}\nnew mode {new_mode}\n", path)
    if b"\0" in old + new:
        return Piece(as_text(path), 1, 0, "Binary files differ\n", path)
    removed, added = _lines(old), _lines(new)
    header = f"@@ -{int(bool(removed))},{len(removed)} +{int(bool(added))},{len(added)} @@\n"
    body = [
        sign + line.removesuffix(b"\n") + b"\n"
        for sign, ls in ((b"-", removed), (b"+", added))
        for line in ls
    ]
    return Piece(as_text(path), 1, len(added), header + as_text(b"".join(body)), path)


def _lines(content: bytes) -> list[bytes]:
    return io.BytesIO(content).readlines()  # unlike splitlines, and like git, it splits only at \n
