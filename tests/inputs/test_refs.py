import pytest

from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.git.naming import Naming
from perfbisect.github.trust import check_ends_allowed
from perfbisect.inputs.versions import resolve


def files_of(repo):
    return {path: path.read_bytes() for path in repo.path.rglob("*") if path.is_file()}


def test_refs_that_only_the_clone_has(repo, opened):
    first, second, third = (repo.commit(text, {"a": text}) for text in ("one", "two", "three"))
    repo.git("branch", "old", first)
    repo.git("branch", "--set-upstream-to=old")
    repo.git("update-ref", "refs/pull/9/head", first)
    repo.git("fetch", ".", "old")
    (repo.path / "a").write_text("changed")
    repo.git("stash")
    repo.git("update-ref", "ORIG_HEAD", second)
    stash, before = repo.git("rev-parse", "stash"), files_of(repo)
    wanted = {
        **dict.fromkeys(
            ["refs/pull/9/head", "pull/9/head", "FETCH_HEAD", "@{upstream}", "main@{1}~1"], first
        ),
        **dict.fromkeys(["ORIG_HEAD", "main@{1}"], second),
        **dict.fromkeys(["stash@{0}^", "main@{yesterday}", "heads/main"], third),
        **dict.fromkeys(["stash@{0}", "stash"], stash),
    }
    repository = opened(repo)
    assert {text: resolve(repository, text, Naming()).sha for text in wanted} == wanted
    assert files_of(repo) == before


def test_a_pull_ref_of_a_server_is_fetched_and_stays_untrusted(repo, opened):
    repo.commit("one")
    repo.git("checkout", "-q", "--detach")
    head = repo.commit("theirs (#5)")
    repo.git("update-ref", "refs/pull/9/head", head)
    repo.git("checkout", "-q", "main")
    assert resolve(opened(repo.path.as_uri()), "pull/9/head", Naming()).sha == head
    repository = opened(repo.path.as_uri())
    with pytest.raises(BadInput, match=head[:9]):
        check_ends_allowed(repository, Config(), [head], None)
    for text, message in (("#5", "No commit"), ("pull/8/head", "has no refs/pull/8"), ("stash@{0}", "URL")):
        with pytest.raises(BadInput, match=message):
            resolve(repository, text, Naming())
