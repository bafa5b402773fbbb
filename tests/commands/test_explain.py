import re

import pytest

from tests.support.messages import gives, one_gives

GAP = "".join(f"# line {number}\n" for number in range(10))
# Twelve files with thirty places to change among them.
PLACES = [(f"part{file:02}.sh", place) for file in range(12) for place in range(3 if file < 6 else 2)]


def parts(lines):
    files = dict.fromkeys((file for file, _ in PLACES), "")
    for where in PLACES:
        files[where[0]] += f"{GAP}{lines.get(where, ':')}\n"
    return files


def large_commit(toy, special, speed, build=""):
    """Two commits whose scripts differ only in the parts."""
    toy.add(speed, build=build, launch='for part in out/part*.sh; do . "./$part"; done', files=parts({}))
    changed = {where: f": tidied {where[1]}" for where in PLACES} | special
    toy.commits.append(toy.repo.commit("Tidy up", parts(changed)))


def explanation(ran):
    assert ran.status == 0
    return ran.target["findings"][0]["explanation"]


def test_one_slow_hunk_among_thirty(toy, cli, tmp_path):
    large_commit(toy, {("part04.sh", 1): "cost=2"}, "$((100 / ${cost:-1}))")
    assert cli(*toy.ends).status == 0
    builds = len(toy.noted("built"))

    found = explanation(cli(*toy.ends, "--explain", "--json", "--out", "out"))

    assert len(toy.noted("built")) - builds <= 15
    assert [(hunk["path"], hunk["start"], hunk["lines"]) for hunk in found["hunks"]] == [("part04.sh", 22, 1)]
    assert found["lines"]["status"] == "yes"
    assert gives(found["lines"]["summary"], ("30 hunks", "12 files"))
    toy.repo.git("apply", str(tmp_path / "out" / found["patch"]))
    assert toy.repo.git("diff", "--numstat") == "1\t1\tpart04.sh"
    assert "cost=2" not in (toy.repo.path / "part04.sh").read_text()


@pytest.mark.slow
def test_hunks_that_only_act_together(toy, cli):
    special = {("part01.sh", 2): "one=1", ("part09.sh", 0): "other=1"}
    large_commit(toy, special, "$((100 - 40 * ${one:-0} * ${other:-0}))")
    found = explanation(cli(*toy.ends, "--explain", "--json"))
    assert [(hunk["path"], hunk["start"]) for hunk in found["hunks"]] == [
        ("part01.sh", 33),
        ("part09.sh", 11),
    ]


@pytest.mark.slow
def test_no_patch_is_written_that_would_not_build(toy, cli):
    special = {("part02.sh", 0): "cost=2", ("part07.sh", 1): "borrowed=1"}
    build = "! grep -q borrowed part07.sh || grep -q cost= part02.sh"
    large_commit(toy, special, "$((100 / ${cost:-1}))", build)
    found = explanation(cli(*toy.ends, "--explain", "--json"))
    assert [hunk["path"] for hunk in found["hunks"]] == ["part02.sh"]
    assert "patch" not in found and "does not build" in found["lines"]["summary"]


@pytest.mark.slow
def test_hunks_that_only_build_together(toy, cli):
    special = {("part02.sh", 0): "declared=1", ("part07.sh", 1): "cost=2"}
    build = "! grep -q cost= part07.sh || grep -q declared part02.sh"
    large_commit(toy, special, "$((100 / ${cost:-1}))", build)
    found = explanation(cli(*toy.ends, "--explain", "--json"))
    assert [hunk["path"] for hunk in found["hunks"]] == ["part02.sh", "part07.sh"]


@pytest.fixture
def kernel(toy):
    """Commit a kernel's speed and the sum that it computes."""
    toy.configure(workload='check = ". out/kernel.sh; echo sum $sum"')
    toy.add("$speed", launch=". out/kernel.sh", files={"kernel.sh": "speed=100 sum=1.00001\n"})
    return lambda speed, total: toy.repo.commit("Change it", {"kernel.sh": f"speed={speed} sum={total}\n"})


def test_a_revert_that_helps_and_a_tip_that_is_still_slow(toy, cli, kernel):
    kernel(50, 1.00002)
    bad = toy.repo.commit("Document", {"README": "text"})
    found = explanation(cli(toy.commits[0], bad, "--explain", "--json"))
    assert [found[check]["status"] for check in ("same_output", "revert", "tip")] == ["yes"] * 3
    assert found["revert"]["recovers"] == pytest.approx(1)


def test_progress_counts_no_launch_twice(toy, cli, monkeypatch):
    monkeypatch.setattr("perfbisect.cli.progress._SECONDS_BETWEEN_LINES", 0)
    large_commit(toy, {("part04.sh", 1): "cost=2"}, "$((100 / ${cost:-1} / ${more:-1}))")
    bad = toy.repo.commit("Slow down again", {"part99.sh": "more=2\n"})
    ran = cli(toy.commits[0], bad, "--explain")
    counts = [int(count) for count in re.findall(r"builds, (\d+) launches", ran.err)]
    assert 0 < max(counts) <= len(toy.noted("launched"))


def test_a_revert_never_undoes_more_than_all(toy, cli):
    files = {"cost.sh": "cost=0\n", "calls.sh": "calls=10\n"}
    toy.add("$((10000 / (10 + cost * calls)))", launch=". out/cost.sh; . out/calls.sh", files=files)
    toy.repo.commit("Add a cost", {"cost.sh": "cost=1\n"})
    bad = toy.repo.commit("Pay it more often", {"calls.sh": "calls=12\n"})
    found = explanation(cli(toy.commits[0], bad, "--first", "--explain", "--json"))
    assert found["revert"]["recovers"] > 1.01
    assert "undoes all of" in found["revert"]["summary"]


def test_wrong_output_a_conflicting_revert_and_a_fixed_tip(toy, cli, kernel):
    kernel(50, 2.5)
    bad = kernel(50, 2.6)
    tip = kernel(100, 2.6)
    found = explanation(cli(toy.commits[0], bad, "--explain", "--json"))
    assert [found[check]["status"] for check in ("same_output", "revert", "tip")] == ["no", "unknown", "no"]
    assert found["tip"]["commit"] == tip
    assert one_gives(cli(toy.commits[0], bad, "--explain").out.splitlines(), ("reverting", "output"))


def test_an_explanation_that_fails_keeps_the_verdict(toy, cli, kernel):
    toy.configure(workload='check = "no-such-program"')
    culprit = kernel(50, 1)
    toy.repo.commit("Break the build", {"build.sh": "exit 1"})
    ran = cli(toy.commits[0], culprit, "--explain", "--json")
    assert ran.blamed == [[culprit]]
    found = explanation(ran)
    assert found["same_output"]["status"] == found["tip"]["status"] == "unknown"
    assert "does not build" in found["tip"]["summary"]


@pytest.mark.slow
def test_the_patch_leaves_what_the_other_hunks_need_to_build(toy, cli, tmp_path):
    build = "! grep -q TILE fast.c slow.c || grep -q TILE tile.h"
    files = {"tile.h": "\n", "fast.c": "  f(8);\n", "slow.c": "  g(8);\n"}
    toy.add("$((100 - 50 * $(grep -c TILE out/slow.sh)))", build=f"{build}; cp slow.c slow.sh", files=files)
    changed = {"tile.h": "#define TILE 4\n", "fast.c": "  f(TILE);\n", "slow.c": "  g(TILE);\n"}
    toy.commits.append(toy.repo.commit("Name the tile", changed))

    found = explanation(cli(*toy.ends, "--explain", "--json", "--out", "out"))

    assert [hunk["path"] for hunk in found["hunks"]] == ["slow.c", "tile.h"]
    toy.repo.git("apply", str(tmp_path / "out" / found["patch"]))
    assert toy.repo.git("diff", "--name-only") == "slow.c"


@pytest.mark.slow
def test_an_unfinished_reduction_gets_one_line_and_goes_on(toy, cli):
    large_commit(toy, {("part04.sh", 1): "cost=2"}, "$((100 / ${cost:-1}))")
    assert cli(*toy.ends).status == 0
    toy.configure("[search]\nmax_launches = 40\n")

    stopped = cli(*toy.ends, "--explain").out

    assert "same command" in stopped and "tidied" not in stopped and "git apply" not in stopped
    toy.configure()
    assert "+cost=2" in cli(*toy.ends, "--explain").out
