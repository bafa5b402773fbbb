"""Profiles of a real C program. It prints a fixed figure, so that verdicts take few launches."""

import csv
import json
import re
from pathlib import Path

import pytest

from perfbisect.lab.history import GitHistory
from perfbisect.search.records import BuildCost

CONFIG = """[project]
kind = "custom"
repo = "repo"
build = "echo >> {folder}/builds && cc -O1 -o bench *.c -pthread {flags}"
keep = ["bench"]
[workload]
command = "echo >> {folder}/launches && ./bench"
[[workload.metrics]]
name = "time"
pattern = 'time: (?P<value>\\S+)'
unit = "s"
better = "lower"
"""
MAIN = """#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int attend(void), multiply(void);
static void *work(void *cost) { *(int *)cost = attend() + multiply(); return 0; }
int main(void) {
    int cost;
    pthread_t worker;
    pthread_create(&worker, 0, work, &cost);
    pthread_join(worker, 0);
    %s
    printf("time: %%d\\n", cost);
}
"""
# By the thread's own clock, so that a busy machine does not change its samples.
SPIN = """#include <time.h>
#define NOW (clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t), t.tv_sec * 1000 + t.tv_nsec / 1000000)
#define SPIN(ms) struct timespec t; \\
    for (long end = NOW + ms; NOW < end;) for (volatile int i = 0; i < 200000; i++);
"""
GAP = "\n" * 9


def function(name, milliseconds):
    return f"int {name}(void) {{\n    SPIN({milliseconds})\n    return {milliseconds};\n}}\n"


@pytest.fixture
def program(repo, tool, tmp_path):
    """Commits the first version."""
    tool("cc")

    def start(flags="", in_main="", files={}):  # noqa: B006
        Path("config.toml").write_text(CONFIG.format(folder=tmp_path, flags=flags))
        repo.git("remote", "add", "origin", "https://github.com/example/kernels")
        sources = {"main.c": MAIN % in_main, "spin.h": SPIN, "ops.c": ops(5)}
        return repo.commit("Start", sources | files)

    return start


def ops(multiplying):
    return f'#include "spin.h"\n{function("attend", 10)}{GAP}{function("multiply", multiplying)}'


def count(name):
    return len(Path(name).read_text())


def test_a_culprit_comes_with_the_function_that_took_the_time(program, repo, cli):
    good = program()
    culprit = repo.commit("Slow", {"ops.c": ops(120)})

    ran = cli(good, culprit, "--json", "--out", "out")

    explanation = ran.target["findings"][0]["explanation"]
    first = explanation["kernels"][0]
    assert (first["name"], explanation["profile"]["profiler"]) == ("multiply", "sampling")
    assert first["before"] < 0.04 < first["after"] < 0.3
    assert first["source"] == {"commit": culprit, "path": "ops.c", "start": 15, "lines": 4}
    report = Path("out/report.md").read_text()
    assert f"[`multiply`](https://github.com/example/kernels/blob/{culprit}/ops.c#L15-L18)" in report
    assert "Add `--explain`" in report

    with Path("out/launches.csv").open() as rows:
        assert len(list(csv.DictReader(rows))) == ran.target["launches"] < count("launches")
    work = count("launches") + 2, count("builds")  # a fresh pair, and no profile
    assert cli(good, culprit, "--json").target["findings"][0]["explanation"] == explanation
    assert (count("launches"), count("builds")) == work


@pytest.mark.parametrize(("slowed", "most_builds"), [("ops.c", 5), ("spin.h", 10)])
def test_probes_go_first_to_the_commit_that_touches_what_moved(
    program, repo, cli, monkeypatch, slowed, most_builds
):
    """With spin.h the guess is wrong: a harmless commit touches the function, and the cause is elsewhere."""
    monkeypatch.setattr(GitHistory, "build_cost", lambda _: BuildCost(60))
    spin = f"#define COST 5\n{SPIN}"
    good = program(files={"spin.h": spin, "ops.c": ops("COST")})
    for number in range(1, 33):
        files = {"other.c": f"int other = {number};\n"}
        if number == 5:
            files = {"ops.c": ops("COST * 24" if slowed == "ops.c" else "COST + 0")}
        if number == 27 and slowed == "spin.h":
            files = {"spin.h": spin.replace("COST 5", "COST 120")}
        bad = repo.commit(f"Version {number}", files)
        if slowed in files:
            culprit = bad

    assert cli(good, bad, "--json").blamed == [[culprit]]
    assert count("builds") <= most_builds  # The ends and the revert are among them.


@pytest.mark.slow
def test_a_comparison_shows_a_function_that_appeared_and_one_that_vanished(program, repo, cli):
    renamed = '#include "spin.h"\n__attribute__((noinline)) static {}int multiply(void) {{ return {}(); }}\n'
    attend = function("attend", 10)
    good = program("-no-pie", files={"ops.c": renamed.format(function("tiled", 60), "tiled") + attend})
    bad = repo.commit("Simplify", {"ops.c": renamed.format(function("naive", 200), "naive") + attend})

    ran = cli("compare", good, bad, "--json", "--out", "out")

    kernels = {each["name"]: each for each in ran.target["explanation"]["kernels"]}
    assert kernels["naive"]["before"] == kernels["tiled"]["after"] == 0
    assert (kernels["naive"]["source"]["commit"], kernels["tiled"]["source"]["commit"]) == (bad, good)
    assert re.search("Appeared.*`naive`.*Vanished.*`tiled`", Path("out/report.md").read_text())


@pytest.mark.slow
def test_a_check_shows_time_that_is_spent_waiting(program, repo, cli):
    program()
    (repo.path / "main.c").write_text(MAIN % "usleep(150000); cost += 150;")

    ran = cli("check", "--json")

    assert ran.status == 1
    outside = ran.target["findings"][0]["explanation"]["profile"]["outside"]
    assert outside["share"] > 0.7 and outside["after"] > 0.1


@pytest.mark.slow
def test_a_working_trees_function_is_named_without_a_link(program, repo, cli):
    program()
    (repo.path / "ops.c").write_text(ops(120))
    assert cli("check", "--out", "out").status == 1
    report = Path("out/report.md").read_text()
    assert "| `multiply` |" in report and "/blob/" not in report


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("flags", "in_main", "why"),
    [
        ("", 'if (getenv("LD_PRELOAD")) abort();', "under the profiler"),
        ("-static", "", "static"),
    ],
)
def test_a_profile_that_fails_says_why_and_keeps_the_verdict(program, repo, cli, flags, in_main, why):
    good = program(flags, in_main)
    culprit = repo.commit("Slow", {"ops.c": ops(20)})

    ran = cli(good, culprit, "--json")

    assert (ran.status, ran.blamed) == (0, [[culprit]])
    assert why in ran.target["findings"][0]["explanation"]["profile"]["missing"]
    assert not any(probe["failed_launches"] for probe in ran.target["probes"])
    launches = count("launches")
    assert why in cli(good, culprit).out and count("launches") == launches + 2  # a fresh pair


def test_scripts_are_not_launched_for_a_profile(toy, cli):
    toy.history(100, 50)
    ran = cli(*toy.ends, "--out", "out")
    assert "No profile: " in ran.out and "no compiled program" in ran.out
    result = json.loads(Path("out/result.json").read_text())
    assert len(toy.noted("launched")) == result["targets"][0]["launches"]


def test_a_backend_without_a_profiler_says_so(toy, cli):
    toy.history(100, 50)
    ran = cli(*toy.ends, "--backend", "sycl", "--json")
    assert "sycl" in ran.target["findings"][0]["explanation"]["profile"]["missing"]


@pytest.mark.slow
def test_the_reduction_starts_at_the_profiled_function_and_keeps_moved_code_together(program, repo, cli):
    helper = "int rows_of(int size) {\n    int padded_size = size + 7;\n    return padded_size / 8 * 8;\n}\n"

    def others(version):
        places = [(file, place) for file in range(8) for place in range(3)]
        files = {f"other{file}.c": "" for file, _ in places}
        for file, place in places:
            files[f"other{file}.c"] += f"{GAP}int value{file}_{place} = {version};\n"
        return files

    good = program(files=others(0) | {"helper.c": helper})
    slow = ops(5).replace(function("multiply", 5), helper + function("multiply", "rows_of(80)"))
    culprit = repo.commit("Move it", others(1) | {"helper.c": None, "ops.c": slow})
    assert cli(good, culprit).status == 0
    builds = count("builds")

    found = cli(good, culprit, "--explain", "--json").target["findings"][0]["explanation"]

    assert [hunk["path"] for hunk in found["hunks"]] == ["ops.c", "helper.c"]
    assert found["lines"]["status"] == "yes" and found["kernels"][0]["name"] == "multiply"
    assert count("builds") - builds == 2  # These hunks alone, and the rest that the undo patch leaves.
