from contextlib import closing

import pytest

from perfbisect.git.repository import open_repository
from perfbisect.git.source_code import ties
from perfbisect.git.trees import split_hunks

BLOCK = "    total += weights[row] * inputs[row];\n    total -= offsets[row];\n    outputs[row] = total;\n"
OTHER = BLOCK.replace("total", "sum")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"a.c": BLOCK, "b.c": "\n"}, {"a.c": "\n", "b.c": BLOCK.replace("    ", "\t")}, {"ab", "ba"}),
        ({"a.c": BLOCK, "b.c": BLOCK}, {"a.c": OTHER, "b.c": OTHER}, set()),
        ({"a.h": "\n", "b.c": "f(1);\n"}, {"a.h": "#define TILE 8\n", "b.c": "f(TILE);\n"}, {"ba"}),
        ({"a.h": "\n", "b.c": "\n"}, {"a.h": "#define TILE 8\n", "b.c": "// TILE\n"}, set()),
        (
            {"a.h": "static int table[4];\n", "b.c": "  f(table);\n"},
            {"a.h": "static int lookup[4];\n", "b.c": "  f(lookup);\n"},
            {"ab", "ba"},
        ),
        ({"b.txt": "add(x.c)\n"}, {"a.c": "\n", "b.txt": "add(x.c a.c)\n"}, {"ab", "ba"}),
    ],
    ids=["moved", "the same edit twice", "a new macro", "a comment", "renamed", "a new file"],
)
def test_what_needs_what(repo, tmp_path, before, after, expected):
    commits = repo.commit("Before", before), repo.commit("After", after)
    with closing(open_repository(str(repo.path), tmp_path / "home")) as repository:
        trees = list(map(repository.tree, commits))
        needs = ties(repository, *trees, split_hunks(repository, *trees))
    pairs = {piece.path[0] + other.path[0] for piece in needs for other in needs[piece] if other != piece}
    assert pairs == expected
