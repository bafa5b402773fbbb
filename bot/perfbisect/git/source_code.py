"""Reads C and its relatives by their look: where a function is defined, and which hunks need which."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from typing import Self

from perfbisect.git.repository import Repository
from perfbisect.git.trees import Piece
from perfbisect.result import Source

_C_SUFFIXES = ("c", "cc", "cpp", "cxx", "h", "hh", "hpp", "inc", "inl")
_SOURCE_SUFFIXES = (*_C_SUFFIXES, "cu", "cuh", "hip", "m", "mm", "rs")
_COMMENT_OR_STRING = re.compile(r"//.*|/\*(?s:.*?)\*/|\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'")
_BRACKETS = re.compile(r"[(){};]")
_BEFORE_BODY = re.compile(r"[\w\s:<>&*,#\[\]-]*")  # such as const, noexcept, a return type or #endif
_MOST_FILES = 200
_WORD = re.compile(r"[A-Za-z_]\w+")
# This matches a macro, or a function, variable or type that starts at the margin.
_DEFINITION = re.compile(
    r"^(?:[ \t]*#[ \t]*define[ \t]+(\w+)|(?!return\b)[A-Za-z_][\w \t:<>,*&]*[ \t*&](\w+)[ \t]*[(\[=;{])",
    re.MULTILINE,
)
# Code counts as moved from this size on. Shorter passages, such as closing braces, are alike by chance.
_MOVED_LINES = 3
_MOVED_LETTERS = 40

Needs = dict[Piece, set[Piece]]


def definitions(repository: Repository, commit: str, names: Collection[str]) -> dict[str, list[Source]]:
    """Return where the commit defines each function, by its unqualified name.

    A name has several definitions if it has overloads, or versions for other processors.
    """
    found: dict[str, list[Source]] = {name: [] for name in names}
    for path in _files_with_words(repository, commit, names)[:_MOST_FILES]:
        code = _without_comments(repository.read(commit, path) or "")
        for name in names:
            for start, lines in _bodies(code, name):
                found[name].append(Source(commit=commit, path=path, start=start, lines=lines))
    return found


def files_named(repository: Repository, commit: str, name: str) -> list[Source]:
    """Return the whole of each file that has this name, in any folder."""
    found = []
    for path in repository.files(commit):
        if PurePosixPath(path).name == name:
            text = repository.read(commit, path) or ""
            found.append(Source(commit=commit, path=path, start=1, lines=text.count("\n")))
    return found


def _files_with_words(repository: Repository, commit: str, words: Collection[str]) -> list[str]:
    if not words:
        return []
    patterns = []
    for word in words:
        patterns += ["-e", word]
    pathspecs = [f"*.{suffix}" for suffix in _SOURCE_SUFFIXES]
    listing = repository.runner.ask("grep", "-lzwF", *patterns, commit, "--", *pathspecs) or ""
    return [row.partition(":")[2] for row in listing.split("\0") if row]


def _is_source_file(path: str) -> bool:
    return PurePosixPath(path).suffix[1:] in _SOURCE_SUFFIXES


def _without_comments(text: str) -> str:
    """Return the text without comments and strings. Its lines keep their numbers."""
    return _COMMENT_OR_STRING.sub(lambda match: " " + "\n" * match[0].count("\n"), text)


def _bodies(code: str, name: str) -> Iterator[tuple[int, int]]:
    """Yield the first line and the number of lines of each `name(...) {...}`."""
    for match in re.finditer(rf"\b{re.escape(name)}(?:<[^(){{}};]*>)?\s*\(", code):
        parameters_end = _end_of_brackets(code, match.end(), "(", ")")
        brace = _BRACKETS.search(code, parameters_end)
        if not brace or brace[0] != "{" or not _BEFORE_BODY.fullmatch(code, parameters_end, brace.start()):
            continue
        line_start = code.rfind("\n", 0, match.start()) + 1
        end = _end_of_brackets(code, brace.end(), "{", "}")
        # The arms of an #if can leave braces unpaired, but a function at the margin also ends there.
        if not code[line_start].isspace():
            at_margin = code.find("\n}", brace.end())
            if at_margin >= 0:
                end = min(end, at_margin + len("\n}"))
        yield code.count("\n", 0, line_start) + 1, code.count("\n", line_start, end) + 1


def _end_of_brackets(code: str, start: int, left: str, right: str) -> int:
    """Return the offset after the `right` bracket that closes the one which is open at `start`."""
    depth = 1
    for bracket in _BRACKETS.finditer(code, start):
        if bracket[0] == left:
            depth += 1
        elif bracket[0] == right:
            depth -= 1
        if depth == 0:
            return bracket.end()
    return len(code)


@dataclass(frozen=True)
class _Code:
    """The lines that a piece adds, or those that it removes."""

    text: str
    passages: set[tuple[str, ...]]  # each few lines in a row, without white space
    words: set[str]
    defined: set[str]

    @classmethod
    def of(cls, piece: Piece, sign: str) -> Self:
        lines = [line[1:] for line in piece.diff.split("\n") if line.startswith(sign)]
        text = "\n".join(lines)
        code = _without_comments(text) if _is_source_file(piece.path) else ""
        defined = {macro or other for macro, other in _DEFINITION.findall(code)}
        return cls(text, _passages(lines), set(_WORD.findall(code)), defined)


_CodeByPiece = Mapping[Piece, _Code]


def ties(repository: Repository, before: str, after: str, pieces: Sequence[Piece]) -> Needs:
    """Return the pieces that each piece of a change probably does not build without.

    These are guesses from the text. A missing one costs a failed build, and a wrong one a larger answer.
    """
    added = {piece: _Code.of(piece, "+") for piece in pieces}
    removed = {piece: _Code.of(piece, "-") for piece in pieces}
    needs = _needs_by_name(repository, before, after, added, removed)
    groups = [
        *_moves(added, removed),
        *_files_with_mentions(repository, removed, absent_from=after),
        *_files_with_mentions(repository, added, absent_from=before),
    ]
    for group in groups:
        # In a ring, each piece needs all the others through the next one.
        for piece, next_piece in zip(group, [*group[1:], group[0]], strict=True):
            needs[piece].add(next_piece)
    return needs


def _needs_by_name(
    repository: Repository, before: str, after: str, added: _CodeByPiece, removed: _CodeByPiece
) -> Needs:
    """Return the needs that follow from which pieces define, use and remove each name."""

    @cache
    def words_in(tree: str, path: str) -> set[str]:
        return set(_WORD.findall(_without_comments(repository.read(tree, path) or "")))

    defining = defaultdict(list)
    no_longer_using = defaultdict(list)
    for piece in added:
        for name in added[piece].defined:
            defining[name].append(piece)
        for name in removed[piece].words - removed[piece].defined:
            no_longer_using[name].append(piece)

    needs: Needs = {piece: set() for piece in added}
    for piece in added:
        # The first use of a name in a file needs its definition.
        for name in added[piece].words - added[piece].defined:
            if name in defining and name not in words_in(before, piece.path):
                needs[piece].update(defining[name])
        # Removing a definition needs its replacement, or else the removal of its last uses.
        for name in removed[piece].defined - added[piece].defined:
            if name in defining:
                needs[piece].update(defining[name])
                continue
            for user in no_longer_using[name]:
                if name not in words_in(after, user.path):
                    needs[piece].add(user)
    return needs


def _passages(lines: Sequence[str]) -> set[tuple[str, ...]]:
    bare_lines = ["".join(line.split()) for line in lines if line.strip()]
    passages = set()
    for start in range(len(bare_lines) - _MOVED_LINES + 1):
        passage = tuple(bare_lines[start : start + _MOVED_LINES])
        if sum(map(str.isalnum, "".join(passage))) >= _MOVED_LETTERS:
            passages.add(passage)
    return passages


def _moves(added: _CodeByPiece, removed: _CodeByPiece) -> Iterator[list[Piece]]:
    """Yield each group of pieces in which code leaves one place and arrives in another."""
    arriving = defaultdict(list)
    leaving = defaultdict(list)
    for piece in added:
        for passage in added[piece].passages - removed[piece].passages:
            arriving[passage].append(piece)
        for passage in removed[piece].passages - added[piece].passages:
            leaving[passage].append(piece)
    for passage in arriving.keys() & leaving.keys():
        # The same edit in many places is no move.
        if len(arriving[passage]) == 1 or len(leaving[passage]) == 1:
            yield [*leaving[passage], *arriving[passage]]


def _files_with_mentions(
    repository: Repository, code: _CodeByPiece, absent_from: str
) -> Iterator[list[Piece]]:
    """Yield each source file that the tree `absent_from` lacks, with the pieces that include or list it."""
    for piece in code:
        if not _is_source_file(piece.path) or repository.exists(absent_from, piece.path):
            continue
        mention = re.compile(rf"(?<![\w.-]){re.escape(PurePosixPath(piece.path).name)}[\">)\s]")
        others = [other for other in code if other != piece and mention.search(code[other].text + "\n")]
        yield [piece, *others]
