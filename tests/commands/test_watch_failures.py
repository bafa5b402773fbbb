"""A watch names the commit from which its workload fails, once, and then the one that ends that."""

import pytest

from perfbisect.system.home import home
from tests.support.messages import gives

CRASH = "echo 'bench.c:12: Assertion `n > 0` failed.' >&2; exit 134"


def news(ran):
    return [(each["kind"], each["commits"]) for each in ran.result["news"] if each["is_new"]]


@pytest.fixture
def first(toy, cli):
    toy.add("100.00")
    assert cli("watch").status == 0
    return toy.commits[0]


def test_a_failure_is_told_once_and_so_is_its_fix(toy, cli, first):
    slower = toy.add("70.00")
    culprit = toy.add("70.00", launch=CRASH)
    toy.add("70.00", launch=CRASH)
    toy.history(None)
    ran = cli("watch", "--json")
    assert (ran.status, news(ran)) == (4, [("slowdown", [slower]), ("failure", [culprit])])
    assert "--find failure" in ran.result["news"][1]["result"]["command"]
    [folder] = home().glob("runs/watch-*")
    assert gives((folder / "report.md").read_text(), ("**Failure**", culprit[:9], "n > 0", "Not judged"))
    assert "Failure, open" in (folder / "trends.html").read_text()

    toy.add("70.00", launch=CRASH)
    launches = len(toy.noted("launched"))
    ran = cli("watch", "--json")
    assert (ran.status, news(ran)) == (4, [])
    assert len(toy.noted("launched")) - launches <= 3

    fix = toy.add("70.00")
    toy.add("70.00")
    ran = cli("watch")
    assert ran.status == 0 and gives(ran.out, ("Fixed", fix[:9], culprit[:9]))
    assert gives((folder / "trends.html").read_text(), ("Failure, since fixed", "Slowdown, open"))

    again = toy.add("70.00", launch=CRASH)
    assert news(cli("watch", "--json")) == [("failure", [again])]


def test_a_commit_that_does_not_build_is_not_blamed(toy, cli, first):
    toy.history(None, None)
    ran = cli("watch", "--json")
    assert (ran.status, news(ran)) == (4, [])


def test_a_failure_that_goes_away_with_no_commit_is_over(toy, cli, first, tmp_path):
    outage = tmp_path / "outage"
    outage.touch()
    culprit = toy.add("100.00", launch=f"[ ! -e {outage} ] || exit 1")
    assert news(cli("watch", "--json", "--metric", "speed", "--base", first)) == [("failure", [culprit])]
    outage.unlink()
    ran = cli("watch", "--metric", "speed")
    assert ran.status == 0 and gives(" ".join(ran.out.split()), ("Fixed", "No commit fixed it"))


def test_a_failure_that_comes_now_and_then_is_named_once(toy, cli, first, tmp_path):
    count = tmp_path / "count"
    every_third = f"echo >> {count}; [ $(($(wc -l < {count}) % 3)) != 0 ] || {{ {CRASH}; }}"
    toy.add("100.00")
    culprit = toy.add("100.00", launch=every_third)
    toy.add("100.00", launch=every_third)
    assert news(cli("watch", "--json")) == [("failure", [culprit])]
    toy.add("100.00", launch=every_third)
    assert news(cli("watch", "--json")) == []
    toy.add("100.00")
    assert news(cli("watch", "--json")) == [("fix", [culprit])]
