import codecs
import itertools

import pytest

from perfbisect.errors import BadInput
from perfbisect.git.trees import MAX_PATCH, check_patch, diff, patched, reverted, split_hunks, with_pieces


def text(end="\n", **lines):
    """Forty numbered lines; `l7="x"` replaces the seventh, and None removes it."""
    rows = (lines.get(f"l{n}", f"line {n}") for n in range(1, 41))
    return "".join(row + end for row in rows if row is not None)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_patch_works_however_it_was_saved(repo, opened, tmp_path, end):
    before = repo.commit("one", {"src/a": text(end)})
    after = repo.commit("two", {"src/a": text(end, l7="fixed ")})
    repository = opened(repo)
    clean = diff(repository, before, after)
    windows = clean.replace(b"\n", b"\r\n")
    no_prefix = clean.replace(b" a/src", b" src").replace(b" b/src", b" src")
    for saved in (clean, codecs.BOM_UTF8 + clean, windows, clean.rstrip(b"\n"), windows[:-2], no_prefix):
        (tmp_path / "fix.patch").write_bytes(saved)
        patch = check_patch(repository, tmp_path / "fix.patch")
        assert patched(repository, repository.tree(before), patch) == repository.tree(after)
    assert patched(repository, repository.tree(after), clean) is None


def test_a_series_of_patches_applies_beside_a_missing_file(repo, opened, lose, odd_settings):
    before = repo.commit("one", {"a": text(), "big": "weights"})
    repo.commit("two", {"a": text(l7="x")})
    after = repo.commit("three", {"a": text(l7="y"), "new": "\0binary"})
    series = repo.git("format-patch", "--stdout", before).encode()
    lose("HEAD:big")
    odd_settings()
    repository = opened(repo)
    for patch in (series, diff(repository, before, after)):
        assert patched(repository, repository.tree(before), patch) == repository.tree(after)


def test_what_is_no_patch(repo, opened, tmp_path):
    repo.commit("one")
    repository = opened(repo)
    (tmp_path / "page").write_text("<html>Not found</html>")
    (tmp_path / "empty").touch()
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_PATCH + 1)
    for name, message in (
        ("page", "git diff"),
        ("empty", "git diff"),
        ("huge", "MiB"),
        ("no", "No such file"),
    ):
        with pytest.raises(BadInput, match=message):
            check_patch(repository, tmp_path / name)


def test_a_revert_keeps_later_work_and_follows_a_rename(repo, opened):
    other = text().upper()
    parent = repo.commit("one", {"a": text(), "removed": "r", "old name": other})
    culprit = repo.commit(
        "two", {"a": text(l7="slow"), "removed": None, "added": "x", "old name": other + "slow"}
    )
    later = {"a": text(l7="slow", l9="later"), "old name": None, "new name": "top\n" + other + "slow"}
    onto = repo.commit("three", later)
    wanted = repo.commit(
        "wanted", {"a": text(l9="later"), "removed": "r", "added": None, "new name": "top\n" + other}
    )
    repository = opened(repo)
    assert reverted(repository, onto, parent, culprit) == repository.tree(wanted)
    assert reverted(repository, culprit, parent, culprit) == repository.tree(parent)


@pytest.mark.parametrize(
    "later", [{"a": text(l7="slower")}, {"a": None}, {"added": "edited"}, {"removed/file": "in the way"}]
)
def test_a_revert_that_conflicts(repo, opened, later):
    parent = repo.commit("one", {"a": text(), "removed": "r"})
    culprit = repo.commit("two", {"a": text(l7="slow"), "added": "x", "removed": None})
    onto = repo.commit("three", later)
    assert reverted(opened(repo), onto, parent, culprit) is None


def test_hunks_apply_in_any_combination(repo, opened, odd_settings):
    edits = [("l2", "form\ffeed\rand\nmore"), ("l20", None), ("l40", "last")]
    before = repo.commit("one", {"a b": text()})
    after = repo.commit("two", {"a b": text(**dict(edits))})
    odd_settings()
    repository = opened(repo)
    pieces = split_hunks(repository, before, after)
    assert [(p.path, p.start, p.lines) for p in pieces] == [("a b", 2, 2), ("a b", 21, 0), ("a b", 40, 1)]
    assert pieces[2].diff.startswith("@@") and "-line 40\n+last\n" in pieces[2].diff
    for wanted in itertools.product((False, True), repeat=3):
        tree = with_pieces(repository, before, after, list(itertools.compress(pieces, wanted))[::-1])
        assert repository.read(tree, "a b") == text(**dict(itertools.compress(edits, wanted)))


def test_other_changes_are_one_piece_a_file(repo, opened, lose):
    old = {
        "deleted": text(),
        "binary": "\0a",
        "mode": "m",
        "grows": "",
        "no newline": "a\n",
        "big": "1",
        "x": "x",
    }
    before = repo.commit("one", old)
    (repo.path / "mode").chmod(0o755)
    new = {"deleted": None, "added": "a\nb", "binary": "\0b", "grows": "g\n", "no newline": "a", "big": "2"}
    after = repo.commit("two", new | {"x": None, "x/y": "y"})
    lose("HEAD:big")
    repository = opened(repo)
    pieces = split_hunks(repository, before, after)
    assert sorted(p.path for p in pieces) == sorted(repository.changed(before, after))
    assert (pieces[0].path, pieces[0].lines, pieces[0].diff) == ("added", 2, "@@ -0,0 +1,2 @@\n+a\n+b\n")
    assert with_pieces(repository, before, after, pieces) == repository.tree(after)
    for piece in pieces[:-1]:
        assert list(repository.changed(before, with_pieces(repository, before, after, [piece]))) == [
            piece.path
        ]
