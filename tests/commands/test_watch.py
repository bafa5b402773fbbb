"""perfbisect watch, pass by pass, through the command line."""

import json
import re

import pytest

from perfbisect.system.home import home
from tests.support.messages import gives
from tests.support.toy import finish, spawn, wait_for


@pytest.fixture
def night(toy, cli):
    """Adds commits with these speeds and makes a pass. The first pass has been made."""

    def make(*speeds, options=()):
        toy.history(*(speed and f"{speed:.3f}" for speed in speeds))
        toy.journal.write_text("")
        return cli("watch", "--json", *options)

    assert make(100).status == 0
    return make


def news(ran):
    return [(each["kind"], each["commits"][-1]) for each in ran.result["news"] if each["is_new"]]


def page():
    return next(home().glob("runs/watch-*/trends.html")).read_text()


def test_a_quiet_night_says_nothing_and_takes_one_build(toy, cli, night):
    for _ in range(3):
        toy.journal.write_text("")
        toy.history(*["100.00"] * 5)
        ran = cli("watch")
        assert (ran.status, ran.out, ran.err, toy.noted("built")) == (0, "", "", [len(toy.commits) - 1])
    ran = night()
    assert (ran.status, ran.blamed, toy.journal.read_text()) == (0, [], "")
    assert len(json.loads(cli("runs", "--json").out)) == 1
    refused = cli("report", ran.result["run"])
    assert refused.status == 2 and gives(refused.err, (ran.result["run"], "`perfbisect watch`"))


def test_a_slowdown_is_named_once_and_so_is_its_fix(toy, night, tmp_path):
    ran = night(100, 70, 70, options=["--out", "out"])
    culprit = toy.commits[2]
    assert (ran.status, ran.blamed, news(ran)) == (0, [[culprit]], [("slowdown", culprit)])
    assert culprit in (tmp_path / "out" / ran.target["findings"][0]["bisect_log"]).read_text()
    ran = night(70, 70, options=["--out", "out"])
    assert (ran.blamed, news(ran), ran.err) == ([], [], "")
    ran = night(70, 100, 100)
    assert (ran.blamed, news(ran)) == ([], [("fix", culprit)])
    assert ran.result["news"][-1]["result"]["targets"][0]["findings"][0]["commits"] == [toy.commits[-2]]
    assert news(night(150)) == [("speedup", toy.commits[-1])]
    assert "since fixed" in page() and page().count('href="#step-') == 3
    assert not re.search(r"<script|src=|<link", page())


@pytest.mark.slow
def test_speed_that_is_won_elsewhere_fixes_nothing(toy, cli):
    def commit(**costs):
        return toy.repo.commit("Change", {f"{name}.sh": f"{name}={cost}\n" for name, cost in costs.items()})

    toy.add(
        "$((9000000 / (a + b)))", launch=". out/a.sh; . out/b.sh", files={"a.sh": "a=50\n", "b.sh": "b=100\n"}
    )
    cli("watch")
    culprit = commit(a=100)
    cli("watch")
    elsewhere = commit(b=50)
    assert news(cli("watch", "--json")) == [("speedup", elsewhere)]
    commit(a=50)
    assert news(cli("watch", "--json")) == [("fix", culprit)]


def test_a_slowdown_behind_a_larger_speed_up_is_found(toy, night):
    ran = night(100, 200, 200, 160, 160)
    assert news(ran) == [("speedup", toy.commits[2]), ("slowdown", toy.commits[4])]


def test_a_culprit_inside_a_merged_branch_is_named_and_then_fixed(toy, night):
    toy.repo.git("checkout", "-q", "-b", "topic")
    culprit = toy.add("70.000")
    toy.repo.git("checkout", "-q", "main")
    toy.repo.merge("topic")
    assert news(night()) == [("slowdown", culprit)]
    assert news(night(100)) == [("fix", culprit)]


def test_the_anchor_catches_a_slide_and_blames_nobody(night):
    passes = [night(100 - step) for step in range(1, 8)]
    assert [each.target["verdict"] for each in passes].count("gradual") == 1
    assert not any(each.blamed for each in passes) and "Slow slide" in page()


def test_a_broken_tip_skips_no_commit(toy, night):
    ran = night(70, None)
    assert (ran.status, ran.blamed) == (4, [[toy.commits[1]]])
    assert "does not build" in ran.target["open_spans"][0]["summary"]
    assert night().status == 4
    assert night(None).blamed == []
    assert night(50, 50).blamed == [toy.commits[2:5]]


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.slow(keep=1)
def test_a_force_push_skips_no_commit(toy, night, is_pruned):
    night(100, 100)
    toy.repo.git("reset", "-q", "--hard", toy.commits[1])
    if is_pruned:
        toy.repo.git("reflog", "expire", "--expire=now", "--all")
        toy.repo.git("gc", "-q", "--prune=now")
    ran = night(70, 70, 70)
    assert ran.blamed == [[toy.commits[3]]] and "rewritten" in ran.target["notices"][0]
    toy.repo.git("reset", "-q", "--hard", toy.commits[1])
    assert night().status == 0 and "no longer" in page()


def test_a_change_of_machine_starts_a_series_and_blames_no_commit(toy, cli):
    toy.configure('[targets.gpu]\nenv = { FACTOR = "10" }')
    toy.add("$((FACTOR * 1000))")
    cli("watch")
    toy.configure('[targets.gpu]\nenv = { FACTOR = "5" }')
    toy.add("$((FACTOR * 1000))")
    ran = cli("watch", "--json")
    assert ran.blamed == [] and "new series" in ran.target["notices"][0]
    assert page().count('class="stretch"') == 2
    toy.configure('[targets.gpu]\nenv = { FACTOR = "20" }')
    culprit = toy.add("$((FACTOR * 700))")
    assert cli("watch", "--json").blamed == [[culprit]]


def test_a_killed_pass_is_finished_by_the_next(toy, night, tmp_path):
    toy.add("100.00")
    culprit = toy.add("70.00", launch=f"[ -e {tmp_path}/hung ] || {{ touch {tmp_path}/hung; sleep 60; }}")
    toy.history("70.00", "70.00")
    process = spawn("watch")
    wait_for((tmp_path / "hung").exists)
    process.kill()
    finish(process)
    ran = night(70, 40)
    assert ran.blamed == [[culprit], [toy.commits[-1]]] and 4 not in toy.noted("built")


def test_a_budget_that_runs_out_loses_nothing(toy, night):
    assert night(100, 70, options=["--budget", "0.001s"]).status == 4
    assert night().blamed == [[toy.commits[2]]]


def test_a_pass_that_stops_early_counts_its_work(toy, night):
    toy.configure("[search]\nmax_launches = 8\n")
    ran = night(100, 70)
    assert (ran.status, ran.target["builds"], ran.target["launches"]) == (4, len(toy.noted("built")), 8)


@pytest.mark.slow
def test_each_target_and_workload_has_a_series(toy, cli):
    targets = '[targets.one]\nenv = { HIT = "1" }\n[targets.two]\nenv = { HIT = "0" }\n'
    toy.configure(
        f'{targets}[targets.away]\nbackend = "cuda"\n'
        '[watch.workloads.small]\nargs = "0"\n[watch.workloads.big]\nargs = "1"'
    )
    first = toy.add("10000")
    culprit = toy.add("$((10000 - 3000 * HIT * $1))")
    ran = cli("watch", "main", "--base", first, "--json")
    found = {each["name"]: [x["commits"] for x in each["findings"]] for each in ran.result["targets"]}
    assert found == {"one/small": [], "one/big": [[culprit]], "two/small": [], "two/big": []}


def test_bad_input_and_a_server_out_of_reach(toy, cli, tmp_path):
    toy.add("100.00")
    for words, cause in (
        (["nightly"], "It has: main"),
        (["--issues", "o/r"], "no token"),
        (["--metric", "x"], "no metric"),
    ):
        ran = cli("watch", *words)
        assert ran.status == 2 and cause in ran.err + ran.out
    url = toy.repo.path.as_uri()
    assert cli("watch", "--repo", url).status == 0
    toy.repo.path.rename(tmp_path / "moved")
    ran = cli("watch", "--repo", url)
    assert ran.status == 3 and "Cannot reach" in ran.out
