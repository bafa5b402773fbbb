"""Whole runs, from the command line to the result, on real repositories."""

import csv
import json

import pytest


def test_a_step_is_named_and_git_agrees(toy, cli, tmp_path):
    commits = toy.history(*[100] * 11, *[80] * 6)
    state = toy.repo.git("for-each-ref"), toy.repo.git("status", "--porcelain")

    ran = cli(*toy.ends, "--json", "--out", "out")

    assert (ran.status, ran.target["verdict"], ran.blamed) == (0, "culprit", [[commits[11]]])
    (finding,) = ran.target["findings"]
    assert [finding[key] for key in ("before", "after", "change", "share")] == pytest.approx(
        [100, 80, -0.2, 1]
    )
    assert ran.target["builds"] == len(toy.noted("built")) <= 6
    assert ran.target["launches"] == len(toy.noted("launched"))
    out = tmp_path / "out"
    assert json.loads((out / "result.json").read_text()) == ran.result
    assert all(commits[11][:9] in (out / name).read_text() for name in ("report.md", "report.html"))
    with (out / "launches.csv").open() as file:
        assert len(list(csv.DictReader(file))) == ran.target["launches"]
    assert state == (toy.repo.git("for-each-ref"), toy.repo.git("status", "--porcelain"))
    replay = toy.repo.git("bisect", "replay", str(out / finding["bisect_log"]))
    assert f"{commits[11]} is the first" in replay


def test_two_steps_share_the_gap(toy, cli):
    commits = toy.history(100, 100, 50, 50, 50, 25, 25)
    ran = cli(*toy.ends, "--json")
    assert ran.blamed == [[commits[2]], [commits[5]]]
    assert [finding["share"] for finding in ran.target["findings"]] == pytest.approx([0.5, 0.5])


def test_a_speed_up_is_found_only_when_sought(toy, cli):
    commits = toy.history(100, 100, 130, 130)
    slower = cli(*toy.ends)
    assert slower.status == 1 and "--find faster" in slower.out
    assert cli(*toy.ends, "--find", "faster", "--json").blamed == [[commits[2]]]


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [((100, 100, 50, 50, 100), "not_reproduced"), (range(10000, 9200, -100), "gradual")],
)
def test_nobody_is_named(toy, cli, speeds, verdict):
    toy.history(*speeds)
    ran = cli(*toy.ends, "--json")
    assert (ran.status, ran.target["verdict"], ran.blamed) == (1, verdict, [])
    assert ran.target["largest_possible"]["speed"] > -0.02


@pytest.mark.parametrize("broken", [None, 0, "nan", "", 5000])
@pytest.mark.slow(keep=2)
def test_a_step_among_broken_commits_is_a_range(toy, cli, broken, tmp_path):
    commits = toy.history(100, 100, broken, broken, 70, 70)
    ran = cli(*toy.ends, "--json", "--out", "out")
    assert (ran.status, ran.target["verdict"], ran.blamed) == (1, "range", [commits[2:5]])
    skipped = [probe for probe in ran.target["probes"] if "skipped" in probe]
    assert {probe["commit"] for probe in skipped} == set(commits[2:4])
    if broken is None:
        assert "no such header" in (tmp_path / "out" / skipped[0]["log"]).read_text()


def test_a_patch_opens_a_range(toy, cli, tmp_path):
    for speed, flag in [(100, "yes"), (100, "no"), (70, "no"), (70, "yes")]:
        toy.add(speed, build="grep yes works", files={"works": f"{flag}\n"})
    (tmp_path / "fix.patch").write_text(toy.repo.git("diff", "HEAD~", "HEAD", "--", "works") + "\n")
    ran = cli(*toy.ends, "--patch", "fix.patch", "--json")
    assert ran.blamed == [[toy.commits[2]]]
    assert {probe["commit"] for probe in ran.target["probes"] if probe["patched"]} == set(toy.commits[1:3])


def test_the_search_enters_the_guilty_merge(toy, cli):
    toy.history(100)
    toy.repo.git("checkout", "-qb", "side")
    side = toy.history(100, 60, 60)[1:]
    toy.repo.git("checkout", "-q", "main")
    toy.repo.commit("Elsewhere", {"README": "text"})
    merge = toy.repo.merge("side")
    ran = cli(toy.commits[0], "main", "--json")
    assert ran.blamed == [[side[1]]]
    assert ran.target["findings"][0]["merges"] == [merge]


def test_a_huge_gap_needs_insisting(toy, cli):
    commits = toy.history(5000, 5000, 10)
    stopped = cli(*toy.ends, "--json")
    assert stopped.status == 3 and "--allow-huge-gap" in stopped.target["error"]
    assert cli(*toy.ends, "--json", "--allow-huge-gap").blamed == [[commits[2]]]


def test_a_failing_end_shows_its_output_and_is_tried_again(toy, cli, tmp_path):
    toy.add(100, launch=f"test -e {tmp_path}/fixed || {{ pwd; echo no licence; exit; }}")
    toy.add(50)
    ran = cli(*toy.ends, "--json")
    assert ran.status == 3
    assert "GOOD" in ran.target["error"] and "no licence" in ran.target["error"]
    assert str(tmp_path / "home") not in ran.target["error"]
    (tmp_path / "fixed").touch()
    assert cli(*toy.ends).status == 0


def test_targets_share_builds_and_report_on_each_other(toy, cli):
    toy.configure('[targets.small]\nargs = ["1"]\n[targets.large]\nargs = ["2"]\n')
    commits = toy.history(100, 100, "$((100 / $1))", "$((100 / $1))")
    ran = cli(*toy.ends, "--target", "small", "--target", "large", "--json")
    small, large = ran.result["targets"]
    assert (ran.status, small["verdict"], large["verdict"]) == (0, "not_reproduced", "culprit")
    assert large["findings"][0]["commits"] == [commits[2]]
    assert large["findings"][0]["other_targets"]["small"][0]["change"] == pytest.approx(0)
    assert sorted(toy.noted("built")) == [0, 1, 2, 3]


def test_tokens_do_not_reach_builds_or_workloads(toy, cli, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", "secret")
    monkeypatch.setenv("GH_TOKEN", "secret")
    for speed in (100, 50):
        toy.add(speed, build='test -z "$GITHUB_TOKEN$GH_TOKEN"', launch='test -z "$GITHUB_TOKEN" || exit 1')
    assert cli(*toy.ends).status == 0


@pytest.mark.slow
def test_an_obvious_step_among_128_commits_takes_at_most_25_launches(toy, cli):
    noise = f"$(grep -c launched {toy.journal}) * 7 % 5 - 2"
    toy.history(*[f"$((1000 + 3 * ({noise})))"] * 77)
    toy.history(*[f"$((800 + 3 * ({noise})))"] * 52)
    ran = cli(*toy.ends, "--json")
    assert ran.blamed == [[toy.commits[77]]]
    assert ran.target["launches"] <= 25
