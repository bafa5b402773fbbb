"""Which pieces of a change probably do not build without which others."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from perfbisect.git.definitions import SOURCE_SUFFIXES, without_comments
from perfbisect.git.hunks import Piece
from perfbisect.git.repository import Repository

# Shorter runs, such as closing braces, are alike by chance.
_MOVED_LINES, _MOVED_LETTERS = 3, 40
_WORD = re.compile(r"[A-Za-z_]\w+")
# A macro, or a function, variable or type that starts at the margin.
_DEFINITION = re.compile(
    r"^(?:[ \t]*#[ \t]*define[ \t]+(\w+)|(?!return\b)[A-Za-z_][\w \t:<>,*&]*[ \t*&](\w+)[ \t]*[(\[=;{])",
    re.MULTILINE,
)

Needs = dict[Piece, set[Piece]]


@dataclass(frozen=True)
class _Lines:
    """Those that a piece adds, or those that it removes."""

    runs: set[tuple[str, ...]]
    words: set[str]
    defined: set[str]
    text: str

    @classmethod
    def of(cls, piece: Piece, sign: str) -> "_Lines":
        lines = [line[1:] for line in piece.diff.split("\n") if line.startswith(sign)]
        bare = list(filter(None, ("".join(line.split()) for line in lines)))
        runs = zip(*(bare[first:] for first in range(_MOVED_LINES)), strict=False)
        text = "\n".join(lines)
        code = without_comments(text) if PurePosixPath(piece.path).suffix[1:] in SOURCE_SUFFIXES else ""
        return cls(
            {run for run in runs if sum(map(str.isalnum, "".join(run))) >= _MOVED_LETTERS},
            set(_WORD.findall(code)),
            {macro or other for macro, other in _DEFINITION.findall(code)},
            text,
        )


def ties(repository: Repository, before: str, after: str, pieces: Sequence[Piece]) -> Needs:
    """Guesses from the text. One that is missing costs a failed build, and a wrong one a larger answer."""
    added, removed = ({piece: _Lines.of(piece, sign) for piece in pieces} for sign in "+-")
    needs: Needs = {piece: set() for piece in pieces}
    for group in [*_moved(added, removed), *_named_files(repository, (before, after), (removed, added))]:
        for one, other in zip(group, [*group[1:], group[0]], strict=True):
            needs[one].add(other)

    @cache
    def words(tree: str, path: str) -> set[str]:
        return set(_WORD.findall(without_comments(repository.read(tree, path) or "")))

    defining = _by_key((name, piece) for piece in pieces for name in added[piece].defined)
    dropping = _by_key((name, piece) for piece in pieces for name in removed[piece].words)
    for piece in pieces:
        for name in added[piece].words & defining.keys() - added[piece].defined:
            if name not in words(before, piece.path):
                needs[piece].update(defining[name])
        for name in removed[piece].defined - added[piece].defined:
            if name in defining:
                needs[piece].update(defining[name])
            else:
                users = (each for each in dropping[name] if name not in words(after, each.path))
                needs[piece].update(each for each in users if name not in removed[each].defined)
    return needs


def _moved(added: dict[Piece, _Lines], removed: dict[Piece, _Lines]) -> Iterator[list[Piece]]:
    """Code that leaves one place and arrives in another. The same edit in many places is no move."""
    arrives, leaves = (
        _by_key((run, piece) for piece in own for run in own[piece].runs - other[piece].runs)
        for own, other in ((added, removed), (removed, added))
    )
    for run in arrives.keys() & leaves.keys():
        if 1 in (len(arrives[run]), len(leaves[run])):
            yield [*leaves[run], *arrives[run]]


def _named_files(
    repository: Repository, trees: tuple[str, str], sides: Sequence[dict[Piece, _Lines]]
) -> Iterator[list[Piece]]:
    """A file that is deleted or new goes with the lines that include or list it."""
    for other_tree, side in zip(trees[::-1], sides, strict=True):
        for piece in side:
            path = PurePosixPath(piece.path)
            if path.suffix[1:] in SOURCE_SUFFIXES and not repository.exists(other_tree, piece.path):
                name = re.compile(rf"(?<![\w.-]){re.escape(path.name)}[\">)\s]")
                yield [piece, *(x for x in side if x != piece and name.search(side[x].text + "\n"))]


def _by_key(pairs: Iterable[tuple[object, Piece]]) -> dict[object, list[Piece]]:
    found = defaultdict(list)
    for key, piece in pairs:
        found[key].append(piece)
    return found
