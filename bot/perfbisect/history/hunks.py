"""A change as pieces that can be applied in any combination."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from perfbisect.history.process import as_text
from perfbisect.history.repository import SUBMODULE, Repository
from perfbisect.history.trees import changes, editing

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
    pieces = []
    for (old_mode, new_mode, old, new), (path,) in changes(repository, before_tree, after_tree):
        contents = [
            None if mode == SUBMODULE else b"" if mode == "000000" else repository.blob(sha)
            for mode, sha in ((old_mode, old), (new_mode, new))
        ]
        if None in contents:
            pieces.append(Piece(as_text(path), 1, 0, f"{old[:9]} became {new[:9]}\n", path))
        elif {old_mode, new_mode} <= {"100644", "100755"} and (
            hunks := list(_hunks(path, repository.runner.run("diff", old, new, "--")))
        ):
            pieces += hunks
        else:
            pieces.append(_whole(path, contents[0] or b"", contents[1] or b"", old_mode, new_mode))
    return pieces


def with_pieces(repository: Repository, before_tree: str, after_tree: str, pieces: Sequence[Piece]) -> str:
    """The before tree with only these pieces applied. A file's new mode comes with any of its hunks."""
    with editing(repository, before_tree) as index:
        for (_, mode, old, new), (path,) in changes(repository, before_tree, after_tree):
            chosen = [piece for piece in pieces if piece.raw_path == path]
            spans = sorted({(piece.before, piece.after) for piece in chosen if piece.before}, reverse=True)
            if spans:
                lines, new_lines = (_lines(repository.blob(sha) or b"") for sha in (old, new))
                for before, after in spans:
                    lines[slice(*before)] = new_lines[slice(*after)]
                index.write(path, mode, b"".join(lines))
            elif chosen:
                index.put(path, mode, new)
        return index.tree()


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
