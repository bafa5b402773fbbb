"""`check` finds or fetches the real base in any checkout, or refuses."""

import json
import shutil

import pytest

from tests.support.repos import Repo


@pytest.fixture
def served(toy):
    """A server whose default branch is `stable`. `topic` halves the speed in the first of its two commits."""
    toy.add("100.00")
    toy.repo.git("branch", "-m", "stable")
    base = toy.add("100.00")
    toy.repo.git("checkout", "-q", "-b", "topic")
    toy.history("50.00", "50.00")
    toy.repo.git("checkout", "-q", "stable")
    toy.repo.commit("Move on", {"notes.txt": "text"})
    toy.repo.git("clone", "-q", "--bare", ".", "../server.git")
    return base


def clone(toy, *options, branch="topic"):
    url = (toy.folder / "server.git").as_uri()
    toy.repo.git("clone", "-q", "--branch", branch, *options, url, "../mine")
    return Repo(toy.folder / "mine")


def fetch_only(toy, ref, name):
    """Fetch one ref into a new repository, as actions/checkout does."""
    mine = Repo(toy.folder / "mine")
    mine.git("remote", "add", "origin", (toy.folder / "server.git").as_uri())
    mine.git("fetch", "-q", "--no-tags", "--depth=1", "origin", f"+{ref}:{name}")
    mine.git("checkout", "-q", "--detach", name)
    return mine


def check(cli, *words):
    ran = cli("check", "--repo", "mine", "--json", *words)
    return ran.status, ran.result["good"] if ran.out else ran.err


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options",
    [
        ["--depth=1"],
        ["--single-branch"],
        ["--depth=1", "--no-single-branch"],
        ["--depth=2", "--origin=github"],
    ],
)
def test_the_base_is_fetched_into_our_own_clone(toy, served, cli, options):
    mine = clone(toy, *options)
    before = contents(mine.path)
    assert check(cli) == (1, served)
    assert contents(mine.path) == before


@pytest.mark.parametrize("base", ["stable", "origin/stable", "HEAD~2"])
def test_a_named_base_is_fetched_too(toy, served, cli, base):
    clone(toy, "--depth=1")
    assert check(cli, "--base", base) == (1, served)


def test_the_next_job_clones_anew_in_the_same_place(toy, served, cli):
    mine = clone(toy, "--depth=1")
    assert check(cli) == (1, served)
    toy.repo.git("checkout", "-q", "topic")
    toy.history("60.00", "70.00")
    toy.repo.git("push", "-q", "../server.git", "topic")
    shutil.rmtree(mine.path)
    clone(toy, "--depth=1")
    assert check(cli) == (1, served)


@pytest.mark.parametrize("variable", [None, "GITHUB_BASE_REF", "CI_MERGE_REQUEST_TARGET_BRANCH_NAME"])
def test_a_trial_merge_is_measured_against_the_branch_that_it_is_for(toy, served, cli, monkeypatch, variable):
    toy.repo.git("checkout", "-q", "-b", "release", served)
    release = toy.repo.commit("Release", {"version.txt": "1"})
    toy.repo.git("checkout", "-q", "--detach")
    toy.repo.merge("topic")
    toy.repo.git("push", "-q", "../server.git", "release", "HEAD:refs/pull/1/merge")
    fetch_only(toy, "refs/pull/1/merge", "refs/remotes/pull/1/merge")
    if variable:
        monkeypatch.setenv(variable, "release")
    assert check(cli) == (1, release)


def test_a_job_for_a_pull_request_that_checked_out_its_base_is_refused(toy, served, cli, monkeypatch):
    clone(toy, "--depth=1", branch="stable")
    monkeypatch.setenv("GITHUB_BASE_REF", "stable")
    status, said = check(cli)
    assert status == 2 and "perfbisect check '#NUMBER'" in said
    monkeypatch.setenv("GITHUB_WORKSPACE", str(toy.folder / "another"))
    assert check(cli)[0] == 0


def test_a_push_to_the_main_branch_is_measured_against_what_it_replaced(toy, served, cli, monkeypatch):
    toy.repo.git("push", "-q", "--force", "../server.git", "topic:stable")
    mine = fetch_only(toy, "refs/heads/stable", "refs/remotes/origin/stable")
    assert cli("check", "--repo", "mine").out.startswith("No change")
    event = toy.folder / "event.json"
    event.write_text(json.dumps({"before": served, "after": mine.git("rev-parse", "HEAD")}))
    monkeypatch.setenv("GITHUB_EVENT_NAME", "push")
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event))
    assert check(cli) == (1, served)


@pytest.mark.parametrize("options", [["--depth=1"], ["--single-branch"], ["--depth=1", "--no-single-branch"]])
def test_without_its_remote_a_partial_history_is_refused(toy, served, cli, options):
    mine = clone(toy, *options)
    shutil.rmtree(toy.folder / "server.git")
    status, said = check(cli)
    assert status == 2 and ("--base" in said or "--unshallow" in said)
    mine.git("remote", "remove", "origin")
    assert check(cli)[0] == 2


def test_a_base_that_only_the_cut_makes_the_newest_is_not_used(toy, served, cli):
    toy.repo.git("checkout", "-q", "-b", "side", "stable")
    newest = toy.repo.git("rev-parse", "HEAD")
    for number in range(4):
        toy.repo.commit(f"Side {number}")
    toy.repo.git("checkout", "-q", "topic")
    toy.repo.merge("side")
    toy.repo.git("push", "-q", "../server.git", "topic")
    clone(toy, "--depth=4", "--no-single-branch")
    assert check(cli) == (1, newest)


def test_what_another_working_clone_has_checked_out_is_no_default_branch(toy, served, cli):
    toy.repo.git("branch", "-m", "stable", "main")
    toy.repo.git("checkout", "-q", "topic")
    toy.repo.git("clone", "-q", ".", "../mine")
    assert check(cli) == (1, served)
    toy.repo.git("branch", "-m", "main", "stable")
    for arguments in (["update-ref", "-d", "refs/remotes/origin/main"], ["checkout", "-q", "--detach"]):
        toy.repo.git("-C", "../mine", *arguments)
        assert check(cli)[0] == 2
    toy.repo.git("checkout", "-q", "stable")
    assert check(cli) == (1, served)


def test_a_commit_fetched_onto_a_new_repositorys_branch_is_refused(toy, served, cli):
    mine = Repo(toy.folder / "mine")
    mine.git("fetch", "-q", "--depth=1", (toy.folder / "server.git").as_uri(), "topic")
    mine.git("reset", "-q", "--hard", "FETCH_HEAD")
    assert check(cli)[0] == 2


def test_without_a_remote_only_a_usual_name_is_the_main_branch(toy, served, cli):
    toy.repo.git("checkout", "-q", "topic")
    ran = cli("check")
    assert ran.status == 2 and "--base" in ran.err
    toy.repo.git("branch", "-m", "stable", "develop")
    assert cli("check").status == 1


def test_a_local_or_forked_main_branch_does_not_hide_the_change(toy, served, cli):
    mine = clone(toy)
    mine.git("branch", "stable", "topic")
    assert check(cli) == (1, served)
    mine.git("update-ref", "refs/remotes/upstream/stable", "origin/stable")
    mine.git("update-ref", "refs/remotes/origin/stable", "topic")
    assert check(cli) == (1, served)


def test_unpushed_commits_under_a_branch_are_part_of_its_change(toy, served, cli):
    mine = clone(toy)
    mine.git("branch", "stable", "topic~1")
    assert check(cli) == (1, served)
    mine.git("remote", "add", "project", (toy.folder / "server.git").as_uri())
    mine.git("update-ref", "refs/remotes/project/stable", "stable")
    mine.git("config", "branch.stable.remote", "project")
    assert check(cli) == (0, mine.git("rev-parse", "stable"))


@pytest.fixture
def fork(toy, served):
    """A clone of a fork whose own `stable` has the slow commits."""
    toy.repo.git("push", "-q", "--force", "../server.git", "topic:stable")
    return clone(toy, "--depth=1", branch="stable")


@pytest.mark.parametrize("remote", ["upstream", "project"])
def test_no_change_needs_every_remote_to_agree(toy, fork, cli, remote):
    fork.git("remote", "add", remote, str(toy.repo.path))
    status, said = check(cli)
    assert status == 2 and f"git fetch {remote}" in said
    fork.git("fetch", "-q", remote, f"stable:refs/remotes/{remote}/master", "--refmap=")
    status, said = check(cli)
    assert status == 2 and f"--base {remote}/master" in said
    fork.git("update-ref", f"refs/remotes/{remote}/master", "HEAD")
    assert check(cli)[0] == 0


def test_no_change_needs_an_answer_from_a_remote_that_was_never_fetched(toy, cli):
    toy.history("100.00", "50.00")
    toy.repo.git("remote", "add", "origin", str(toy.folder / "gone.git"))
    ran = cli("check")
    assert ran.status == 2 and "cannot be reached" in ran.err


def test_a_push_never_passes_for_want_of_the_commit_before_it(toy, served, fork, cli, monkeypatch):
    event = toy.folder / "event.json"
    monkeypatch.setenv("GITHUB_EVENT_NAME", "push")
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event))
    monkeypatch.setenv("GITHUB_SHA", fork.git("rev-parse", "HEAD"))
    for text in ("", json.dumps({"before": "1" * 40})):
        event.write_text(text)
        status, said = check(cli)
        assert status == 2 and "--base" in said
    event.write_text(json.dumps({"before": served}))
    (fork.path / "job.log").write_text("An earlier step wrote this.")
    assert check(cli) == (1, served)


def test_a_merge_request_from_a_forks_main_branch(toy, served, fork, cli, monkeypatch):
    monkeypatch.setenv("CI_MERGE_REQUEST_TARGET_BRANCH_NAME", "stable")
    monkeypatch.setenv("CI_MERGE_REQUEST_TARGET_BRANCH_SHA", "")
    monkeypatch.setenv("CI_MERGE_REQUEST_DIFF_BASE_SHA", served)
    assert check(cli) == (1, served)


def test_edits_inside_a_submodule_are_measured(toy, cli):
    library = Repo(toy.folder / "library")
    library.commit("Begin", {"speed": "100.00"})
    toy.repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library.path), "lib")
    toy.repo.git("config", "--file", ".gitmodules", "submodule.lib.ignore", "all")
    toy.add("$(cat out/speed.sh)", build="cp lib/speed speed.sh")
    assert cli("check").out.startswith("No change")
    (toy.repo.path / "lib/speed").write_text("50.00")
    before = contents(toy.repo.path)
    assert cli("check").status == 1
    assert contents(toy.repo.path) == before


def test_a_configured_branch_is_fetched_like_the_default_one(toy, served, cli):
    toy.configure('[watch]\nbranch = "next"\n')
    toy.repo.git("push", "-q", "../server.git", "topic~1:refs/heads/next")
    clone(toy, "--single-branch")
    assert check(cli) == (0, toy.commits[2])
