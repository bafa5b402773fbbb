"""A machine that drifts, through the command line: a commit still has one speed."""

import re
from collections import defaultdict

import pytest

from perfbisect.system.home import home


def drifting(toy, speed, after):
    """The machine loses a third of its speed from the launch with that number on."""
    return f"$(( {speed} * ($(grep -c launched {toy.journal}) > {after} ? 2 : 3) ))"


def speeds(result):
    """Return every figure that each commit is given, and check that each change is that of its figures."""
    found = defaultdict(list)
    (target,) = result["targets"]

    def add(before, after, changes):
        for each in changes:
            assert each["after"] / each["before"] - 1 == pytest.approx(each["change"], abs=1e-9)
            found[before].append(each["before"])
            found[after or id(each)].append(each["after"])

    add(result["good"], result["bad"], target["metrics"])
    for older in target.get("look_back", {}).get("tried", ()):
        add(older["commit"], result["bad"], older["metrics"])
    for finding in target["findings"]:
        add(finding["parent"], finding["commits"][-1], [finding, *finding["metrics"]])
        if "tip" in (explained := finding.get("explanation", {})):
            add(finding["parent"], explained["tip"]["commit"], [explained["tip"]["measured"]])
            add(result["bad"], None, [explained["revert"]["measured"]])
    for probe in target["probes"]:
        found[probe["commit"]] += probe["values"].values()
    return found


def one_speed(*results):
    merged = defaultdict(list)
    for commit, values in (item for result in results for item in speeds(result).items()):
        merged[commit] += values
    assert [values for values in merged.values() if values != pytest.approx(values[:1] * len(values))] == []
    return {commit: values[0] for commit, values in merged.items() if values}


def kernels(toy, after, *levels):
    for level in levels:
        files = {"level.sh": f"{level}\n", f"version{len(toy.commits)}.sh": ""}
        if toy.commits:
            toy.commits.append(toy.repo.commit("Change", files))
        else:
            toy.add(drifting(toy, "$(cat out/level.sh)", after), files=files)


def test_a_drift_after_the_ends_is_no_gain_and_is_told(toy, cli, tmp_path):
    kernels(toy, 12, 100, 100, 100, 80, 80, 80)
    ran = cli(*toy.ends, "--explain", "--json", "--out", "out")
    assert ran.blamed == [[toy.commits[3]]]
    assert "tip" in ran.target["findings"][0]["explanation"]
    seen = one_speed(ran.result)
    assert [seen[toy.commits[at]] for at in (0, 2, 3, 5)] == pytest.approx([300, 300, 240, 240], rel=0.03)
    text = (tmp_path / "out/report.md").read_text()
    assert re.search(r"drifted by (4|5)\d% in `speed`", text)
    assert text.count("drifted") == 1 and "pooled" not in text


def test_looking_back_is_on_the_scale_of_the_search(toy, cli):
    kernels(toy, 12, 100, 100, 100, 80)
    ran = cli(toy.commits[-1], "--json")
    one_speed(ran.result)
    assert ran.blamed == [[toy.commits[3]]]
    assert sum("drifted" in notice for notice in ran.target["notices"]) == 1


def test_builds_of_one_program_are_said_to_be_pooled(toy, cli):
    toy.history(100)
    same = toy.repo.commit("Only a comment", {"notes.txt": "a"})
    toy.history(80)
    probes = {probe["commit"]: probe for probe in cli(*toy.ends, "--json").target["probes"]}
    assert probes[same]["same_build_as"] == toy.commits[0]
    assert probes[same]["values"] == probes[toy.commits[0]]["values"]
    text = cli("report", "last").out
    assert f"{toy.commits[0][:9]} = {same[:9]}" in text
    assert "drifted" not in text


def test_a_comparison_tells_of_drift(toy, cli):
    kernels(toy, 6, 100, 80)
    assert "drifted by 50%" in cli("compare", *toy.ends).out


def test_a_watch_tells_its_news_on_the_scale_of_its_trends(toy, cli):
    kernels(toy, 3, 100)
    cli("watch")
    kernels(toy, 3, 80, 80, 130)
    news = cli("watch", "--json").result["news"]
    seen = one_speed(*(each["result"] for each in news))
    assert [seen[toy.commits[at]] for at in (0, 1, 3)] == pytest.approx([300, 240, 390])
    assert "now 390 t/s" in next(home().glob("runs/watch-*/trends.html")).read_text()
    assert "drifted" in news[0]["result"]["targets"][0]["notices"][0]
