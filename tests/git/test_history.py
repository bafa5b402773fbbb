import pytest

from perfbisect.errors import BadInput
from perfbisect.git.history import changes_along, count_candidates, line_between, overlaps, sides


def anything(commit):
    return True


def branch(repo, name, start, *subjects):
    repo.git("checkout", "-q", "-b", name, start)
    commits = [repo.commit(subject, {subject: subject}) for subject in subjects]
    repo.git("checkout", "-q", "main")
    return commits


def test_a_straight_line_asks_nothing_about_its_commits(repo, opened):
    commits = [repo.commit("0"), repo.commit("1", {"a": "1", "A": "1"}), repo.commit("empty")]
    commits.append(repo.commit("3", {"a": None, "b\nc": "1"}))
    repository = opened(repo)
    line = line_between(repository, commits[0], commits[-1], pytest.fail)
    assert (line.commits, line.total, line.notices) == (commits, 3, [])
    assert count_candidates(repository, commits[0], commits[-1], pytest.fail) == 3
    changes = changes_along(repository, commits)
    assert list(changes) == commits[1:]
    assert (changes[commits[2]], changes[commits[3]]) == ({}, {"a": "D", "b\nc": "A"})


def test_first_parents_unless_good_is_off_their_line(repo, opened):
    root = repo.commit("root")
    side = branch(repo, "side", root, "s1", "s2")
    before = repo.commit("before", {"before": ""})
    merge, after = repo.merge("side"), repo.commit("after")
    repository = opened(repo)
    line = line_between(repository, root, after, anything)
    assert (line.commits, line.total) == ([root, before, merge, after], 5)
    assert sides(repository, before, merge, anything) == [[root, *side]]
    assert sides(repository, merge, after, anything) == []
    off_line = line_between(repository, side[0], after, anything).commits
    assert off_line == [*side, merge, after]
    assert changes_along(repository, off_line)[merge] == {"before": "A"}
    assert sides(repository, side[1], merge, anything) == [[root, before]]


def test_another_projects_commits_are_never_candidates(repo, opened):
    root = repo.commit("upstream")
    upstream = branch(repo, "upstream", root, "u1", "u2", "u3")
    good = repo.commit("fork", {"ours": ""})
    first_sync = repo.merge(upstream[0])
    repo.git("checkout", "-q", "-b", "development")
    development = [repo.commit("d1"), repo.merge("upstream"), repo.commit("d2")]
    repo.git("checkout", "-q", "main")
    fix = repo.commit("fix")
    release = repo.merge("development")
    repository = opened(repo)

    def is_own(commit):
        return repository.exists(commit, "ours")

    line = line_between(repository, good, release, is_own)
    assert (line.commits, line.total) == ([good, first_sync, fix, release], 9)
    assert count_candidates(repository, good, release, is_own) == 6
    assert sides(repository, good, first_sync, is_own) == []
    assert sides(repository, fix, release, is_own) == [[first_sync, *development]]
    with pytest.raises(BadInput, match=upstream[1][:9]):
        line_between(repository, upstream[1], release, is_own)


def test_a_side_with_no_merge_base_starts_at_its_oldest_commit(repo, opened):
    parent = repo.commit("main")
    repo.git("checkout", "-q", "--orphan", "other")
    other = [repo.commit("o1"), repo.commit("o2")]
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--allow-unrelated-histories", "-m", "join", "other")
    assert sides(opened(repo), parent, repo.git("rev-parse", "HEAD"), anything) == [other]


def test_diverged_ends_start_from_their_merge_base(repo, opened):
    base = repo.commit("base")
    (good,) = branch(repo, "release", base, "backport")
    bad = repo.commit("bad")
    line = line_between(opened(repo), good, bad, anything)
    assert line.commits == [base, bad] and base[:9] in line.notices[0]


def test_ends_that_make_no_range(repo, opened, tmp_path):
    first, _, last = (repo.commit(subject) for subject in "abc")
    repo.git("branch", "old", first)
    repo.git("checkout", "-q", "--orphan", "other")
    other = repo.commit("unrelated")
    repository = opened(repo)
    for good, bad, message in (
        (first, first, first[:9]),
        (last, first, "--find faster"),
        (other, last, f"{other[:9]}.*{last[:9]}"),
    ):
        with pytest.raises(BadInput, match=message):
            line_between(repository, good, bad, anything)
    repo.git("clone", "-q", "--depth=1", "--no-single-branch", repo.path.as_uri(), str(tmp_path / "shallow"))
    with pytest.raises(BadInput, match="--unshallow"):
        line_between(opened(tmp_path / "shallow"), first, last, anything)


@pytest.mark.parametrize("path", ["kernel.c", "two\nlines.c"])
def test_a_revert_is_found_by_its_content_after_a_rename(repo, opened, path):
    def code(tile, more=""):
        return "".join(f"line {number}\n" for number in range(20)) + f"tile {tile}\nend\n{more}"

    line = [repo.commit("Start", {path: code(8), "gone": "1\n"})]
    line.append(repo.commit("Slow", {path: code(1), "gone": "2\n"}))
    line.append(repo.commit("Rename", {path: None, "moved.c": code(1)}))
    line += [repo.commit("Append", {"moved.c": code(1, more)}) for more in ("a\n", "b\n")]
    line.append(repo.commit("Delete", {"gone": None}))
    line.append(repo.commit("Tune", {"moved.c": code(8, "b\n")}))
    repository = opened(repo)
    changed = changes_along(repository, line[1:])
    found = overlaps(repository, line, changed, [path, "gone"])
    assert [overlap.kind for overlap in found.values()] == [None, None, None, "rewrites", "restores"]
