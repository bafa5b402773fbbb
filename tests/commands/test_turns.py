"""Launches that take turns: real programs are stopped and continued, on a machine that is said to be busy."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from perfbisect.lab import turns
from perfbisect.lab.turn_choice import TurnChoice
from perfbisect.system import host
from tests.support import llama_standin
from tests.support.kobold_standin import kobold_files, script
from tests.support.toy import lives, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has turns")

CONFIG = """[project]
kind = "custom"
repo = "repo"
build = "sh build.sh"
keep = ["out"]
[workload]
command = '{command}'
{allowed}
[[workload.metrics]]
name = "time"
{metric}
"""
PRINTED = "pattern = 'took (?P<value>\\S+)'\nunit = 'ms'\nbetter = 'lower'"

# It computes for 60 ms, which it times by the C library's clock and by the kernel's.
BENCH = r"""
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static double library(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static double kernel(void) {
    struct timespec now;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static volatile int continued;
static void count(int signal) { continued++; }

int main(void) {
    signal(SIGCONT, count);
    double start = library(), real_start = kernel(), cpu_start = clock();
    while (clock() - cpu_start < 60 * 1000) {}
    double took = library() - start, really_took = kernel() - real_start;

    int version = 0;
    FILE *file = fopen(CHECKOUT "/out/version", "r");
    if (!file || fscanf(file, "%d", &version) != 1) version = -1;
    long heap = (long)malloc(100000) % 4096;
    FILE *log = fopen(LOG, "a");
    fprintf(log, "%d %d %d %f %ld\n", VERSION, version, continued, really_took - took, heap);
    printf("took %.3f\n", FIGURE);
}
"""
# A figure that is exact whatever the load, and still follows a clock that runs fast.
STEADY = "({0} * (took > 8 * really_took ? 16.0 : 1.0))"


class Project:
    def __init__(self, repo):
        self.repo = repo
        self.log = repo.path.parent / "log"
        self.commits = []
        self.configure()

    def configure(self, command="out/bench", *, allowed="take_turns = true", metric=PRINTED, more=""):
        text = CONFIG.format(command=command, allowed=allowed, metric=metric)
        (self.repo.path.parent / "config.toml").write_text(text + more)

    def add(self, figure, flags=""):
        version = len(self.commits)
        header = f'#define VERSION {version}\n#define LOG "{self.log}"\n#define FIGURE {figure}\n'
        build = (
            f'mkdir out; echo {version} > out/version; cc {flags} -DCHECKOUT="\\"$PWD\\"" b.c -o out/bench'
        )
        self.commits.append(
            self.repo.commit(f"Version {version}", {"b.c": header + BENCH, "build.sh": build})
        )

    def launches(self):
        """Return each one's version, the version at its checkout's path, stops, time left out and heap."""
        return [list(map(float, line.split())) for line in self.log.read_text().splitlines()]


@pytest.fixture
def project(repo, tool, monkeypatch):
    tool("cc")
    monkeypatch.setattr(TurnChoice, "turns_pay", lambda _: True)
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0.015)
    return Project(repo)


def rounds_in_turns():
    with closing(sqlite3.connect(Path(os.environ["PERFBISECT_HOME"], "journal.sqlite"))) as journal:
        query = "SELECT sum(json_extract(value, '$.in_turns')) FROM remembered WHERE name LIKE 'round %'"
        return journal.execute(query).fetchone()[0]


@pytest.mark.parametrize("command", ["out/bench", "setsid -w out/bench; true"])
def test_each_launch_has_its_own_clock_and_its_own_files(project, cli, command):
    project.configure(command)
    project.add(STEADY.format(100))
    project.add(STEADY.format(200))
    ran = cli("compare", *project.commits, "--json")
    assert ran.target["metrics"][0]["change"] == pytest.approx(1)
    assert rounds_in_turns() >= 3 and ran.target["notices"]

    launches = project.launches()
    assert all(version == at_its_path for version, at_its_path, *_ in launches)
    stopped = [left_out for _, _, stops, left_out, _ in launches if stops > 1]
    assert stopped and all(left_out > 0 for left_out in stopped)
    assert len({heap for *_, heap in launches}) > 2


def test_a_bisect_takes_turns_on_a_portable_python_too(project, cli, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    for figure in (100, 100, 100, 150, 150):
        project.add(STEADY.format(figure))
    ran = cli(project.commits[0], project.commits[-1], "--json")
    assert ran.blamed == [[project.commits[3]]] and rounds_in_turns()


def test_a_sleep_does_not_pass_while_a_launch_is_stopped(project, cli):
    project.configure("out/bench; sleep 0.2", metric="wall_time = true", more="[search]\nmax_launches = 6\n")
    project.add("1.0")
    project.add("2.0")
    cli("compare", *project.commits, "--out", "results")
    rows = [line.split(",") for line in next(Path("results").rglob("launches.csv")).read_text().splitlines()]
    assert rounds_in_turns() == 2 and all(float(row[7]) > 0.25 for row in rows[1:])


def test_servers_take_turns(project, repo, cli, tmp_path, cxx_and_make, monkeypatch):
    monkeypatch.setattr(turns, "_LEAST_WORK_SECONDS", 0)
    (tmp_path / "config.toml").write_text("[search]\nmax_launches = 6\n")
    good = repo.commit("Start", kobold_files() | {"koboldcpp.py": script("")})
    slower = ("PROMPT_SECONDS = 0.0005", "PROMPT_SECONDS = 0.001")
    bad = repo.commit("Read prompts slowly", {"koboldcpp.py": script("", slower)})
    ran = cli("compare", good, bad, "--repo", repo.path, "--model", llama_standin.model(tmp_path), "--json")
    assert rounds_in_turns() and len(ran.target["metrics"]) == 2 and not ran.target["doubts"]


def test_a_launch_that_hangs_in_turns_is_ended_and_counted(project, cli):
    # One launch of the fourth round hangs.
    is_chosen = f"[ $(cat {project.log} | wc -l) = 6 ] && mkdir $TMPDIR/hung"
    command = f"if {is_chosen}; then while :; do :; done; fi; out/bench"
    allowed = "take_turns = true\ntimeout = '3s'"
    project.configure(
        command, allowed=allowed, metric="wall_time = true", more="[search]\nmax_launches = 10\n"
    )
    project.add("1.0")
    project.add("2.0")
    ran = cli("compare", *project.commits, "--json")
    assert "failures" in [doubt["kind"] for doubt in ran.target["doubts"]]


LONG = "out/bench; out/bench; out/bench"  # It lasts for several turns, however late we wake.
UNFIT = {
    "not allowed": {"settings": {"allowed": ""}},
    "wrapper": {"settings": {"more": "[targets.local]\nwrapper = ['env']\n"}},
    "fails beside another": {"settings": {"command": f'flock -n $TMPDIR/lock -c "{LONG}"'}},
    "static": {"flags": "-static", "settings": {"command": LONG}},
    "clock of the kernel": {"figure": "really_took"},
    "memory": {},
}


@pytest.mark.parametrize("case", UNFIT)
def test_where_turns_cannot_work_rounds_are_plain(project, cli, monkeypatch, case):
    terms = UNFIT[case]
    if "flags" in terms and not Path(subprocess.getoutput("cc -print-file-name=libc.a")).is_absolute():
        pytest.skip("there is no static C library")
    if case == "memory":
        monkeypatch.setattr(host, "available_memory", lambda: 0)
    settings = {"more": "", **terms.get("settings", {})}
    settings["more"] += "[search]\nmax_launches = 8\n"
    project.configure(**settings)
    project.add(STEADY.format(100))
    project.add(terms.get("figure", STEADY.format(200)), terms.get("flags", ""))
    ran = cli("compare", *project.commits, "--json")
    assert ran.target["metrics"] and not ran.target["doubts"] and not rounds_in_turns()


def stopped_below(pid):
    try:
        children = psutil.Process(pid).children(recursive=True)
        return [child.pid for child in children if child.status() == psutil.STATUS_STOPPED]
    except psutil.NoSuchProcess:
        return []


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_stopped_process_outlives_the_run(project, ending):
    # The launches of the second round take turns. They never end, and one child leaves the session.
    forever = 'setsid sh -c "while :; do :; done" & while :; do :; done'
    project.configure(
        f"[ $(cat {project.log} | wc -l) -lt 2 ] || {{ {forever}; }}; out/bench",
        allowed="take_turns = true\ntimeout = '10m'",
        metric="wall_time = true",
    )
    project.add("1.0")
    project.add("2.0")
    busy = "from perfbisect.lab.turn_choice import TurnChoice; TurnChoice.turns_pay = lambda _: True"
    program = f"{busy}; import runpy; runpy.run_module('perfbisect', run_name='__main__')"
    command = [sys.executable, "-c", program, "compare", *project.commits]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        stopped = set()
        try:
            wait_for(lambda: stopped.update(stopped_below(process.pid)) or len(stopped) >= 4)
        finally:
            os.killpg(process.pid, ending)
    wait_for(lambda: not any(map(lives, stopped)))
