"""A watch skips no commit when its clone, its branch or its config's folder changes under it."""

import shutil

import pytest

from tests.support.toy import CONFIG


@pytest.mark.parametrize("remote", ["origin", "upstream", "company"])
@pytest.mark.slow(keep=1)
def test_a_clone_that_only_fetches_follows_a_force_push(toy, cli, tmp_path, remote):
    clone = tmp_path / "clone"

    def night():
        toy.repo.git("-C", str(clone), "fetch", "-q", remote)
        return cli("watch", "--json", "--repo", clone)

    toy.history("100.00", "100.00")
    toy.repo.git("clone", "-q", "--origin", remote.replace("upstream", "origin"), ".", str(clone))
    if remote == "upstream":  # `origin` is then a fork that nobody updates.
        toy.repo.git("-C", str(clone), "remote", "add", remote, str(toy.repo.path))
    night()
    toy.repo.git("reset", "-q", "--hard", toy.commits[0])
    culprit = toy.add("50.00")
    ran = night()
    assert ran.blamed == [[culprit]] and f"diverged from `{remote}/main`" in ran.target["notices"][0]
    toy.add("50.00")
    ran = night()
    assert (ran.status, ran.result["bad"], ran.target["notices"]) == (0, toy.commits[-1], [])


def test_a_committed_config_is_the_same_watch_in_every_clone(toy, cli, tmp_path):
    def night(clone):
        toy.repo.git("clone", "-q", ".", str(clone))
        ran = cli("watch", "--json", "--repo", clone, "--config", clone / "bench.toml")
        shutil.rmtree(clone)
        return ran

    toy.add("100.00", files={"bench.toml": CONFIG.format(workload="")})
    first = night(tmp_path / "monday")
    culprit = toy.add("50.00")
    second = night(tmp_path / "tuesday")
    assert (second.result["run"], second.blamed) == (first.result["run"], [[culprit]])


def test_a_renamed_branch_goes_on_from_the_last_judged_commit(toy, cli):
    toy.add("100.00")
    old = cli("watch", "--json").result["run"]
    toy.repo.git("branch", "-m", "trunk")
    culprit = toy.add("50.00")
    ran = cli("watch", "--json")
    assert ran.blamed == [[culprit]] and old in ran.target["notices"][1]


@pytest.mark.slow
def test_each_of_two_moved_configs_goes_on_from_its_own_watch(toy, cli, tmp_path):
    def night(folder):
        folder.mkdir()
        for name in ("a", "b"):
            config = folder / f"{name}.toml"
            config.write_text(CONFIG.format(workload="").replace("bench.sh", f"bench.sh {name}"))
            yield cli("watch", "--json", "--repo", toy.repo.path, "--config", config).blamed

    toy.add("100.00")
    assert list(night(tmp_path / "monday")) == [[], []]
    culprit = toy.add("50.00")
    assert list(night(tmp_path / "tuesday")) == [[[culprit]], [[culprit]]]


def test_a_clone_whose_default_branch_was_pruned_is_not_quiet(toy, cli, tmp_path):
    clone = str(tmp_path / "clone")
    toy.add("100.00")
    toy.repo.git("clone", "-q", ".", clone)
    toy.repo.git("branch", "-m", "trunk")
    toy.repo.git("-C", clone, "-c", "remote.origin.followRemoteHEAD=never", "fetch", "-q", "--prune")
    ran = cli("watch", "--repo", clone)
    assert ran.status == 2 and "set-head" in ran.err
