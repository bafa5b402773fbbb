"""--releases with a compiler. The stand-in's published builds run at other speeds than its compiled ones."""

import re
import sys

import pytest

from tests.support import llama_standin as llama
from tests.support.published import Published

pytestmark = [
    pytest.mark.usefixtures("cxx_and_make"),
    pytest.mark.skipif(sys.platform != "linux", reason="the stand-in's source builds only there"),
]


def test_source_builds_name_the_commit_and_meet_no_published_one(history, run, cli, monkeypatch):
    history.publish(1, 10, speed=700)
    history.publish(14, 20, speed=350)
    monkeypatch.setenv("CC", "no-such-compiler")
    first = run("b1", "b20")
    monkeypatch.delenv("CC")
    ran = run("b1", "b20")

    assert (first.status, ran.status, ran.blamed) == (1, 0, [history.shas(12)])
    assert ran.result["run"] == first.result["run"] and ran.target["probes"] == first.target["probes"]
    (finding,) = ran.target["findings"]
    published = finding["releases"]["measured"]
    assert [round(x[side]) for x in (finding, published) for side in ("before", "after")] == [
        100,
        50,
        700,
        350,
    ]
    assert finding["share"] == pytest.approx(1) and "command" not in finding["releases"]
    assert {each["commit"] for each in ran.target["releases"]["source_probes"]} <= {
        *history.shas(*range(10, 15))
    }
    assert {"b10", "b14"} <= set(re.findall(r"\w+", cli("report", "last").out))


@pytest.mark.parametrize("last_good", [10, 13], ids=["a range", "one commit"])
@pytest.mark.parametrize("changes_code", [False, True])
@pytest.mark.slow(keep=1)
def test_a_step_that_source_builds_lack_is_packaging(repo, server, run, cli, last_good, changes_code):
    history = Published(repo, server, culprit=None)
    if changes_code:
        repo.git("reset", "-q", "--hard", "b13")
        for number in range(14, 21):
            history.commits[number] = repo.commit("Tidy", llama.speed(1000, f"100 + 0 * {number}"))
            repo.git("tag", "-f", f"b{number}")
    history.publish(1, last_good, speed=100)
    history.publish(14, 20, speed=60)
    ran = run("b1", "b20")
    (finding,) = ran.target["findings"]
    assert (ran.status, finding["kind"], finding["releases"]["packaging"]) == (1, "range", True)
    assert cli("report", "last").out.split()[0] == "Packaging:"


@pytest.mark.slow
def test_a_commit_that_makes_a_small_part_leaves_the_rest_to_packaging(history, run):
    history.publish(1, 10, speed=1000)
    history.publish(14, 20, speed=100)
    commit, rest = run("b1", "b20").target["findings"]
    assert (commit["commits"], round(commit["share"], 1)) == (history.shas(12), 0.3)
    assert (rest["releases"]["packaging"], round(rest["share"], 1)) == (True, 0.7)


@pytest.mark.slow
def test_source_that_does_not_build_leaves_the_range(history, run, monkeypatch):
    history.publish(1, 10, 14, 20)
    monkeypatch.setenv("CFLAGS", "--no-such-option")
    (finding,) = run("b1", "b20").target["findings"]
    assert finding["commits"] == history.shas(11, 12, 13, 14) and not finding["releases"]["packaging"]
    assert "logs/" in finding["notes"][0]
