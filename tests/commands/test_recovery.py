"""Nothing is lost: real processes, really killed."""

import os
import signal
import subprocess

import pytest

from perfbisect.system.home import home
from tests.support.messages import gives
from tests.support.toy import finish, lives, spawn, wait_for

SPEEDS = (100, 100, 100, 100, 100, 70, 70, 70, 70)


def trap_at(toy, version, phase):
    """The first build or launch of one version forks a detached child and hangs. Gives the file of pids."""
    pids = toy.folder / "pids"
    child = "python3 -c 'import os, time; os.setsid(); time.sleep(600)' &"
    tell = f"echo $$ $! > {pids}.new; mv {pids}.new {pids}"
    hang = f"if [ ! -e {pids} ]; then mkdir -p out; {child} {tell}; wait; fi"
    for number, speed in enumerate(SPEEDS):
        toy.add(speed, **{phase: hang} if number == version else {})
    return pids


@pytest.mark.parametrize("phase", ["build", "launch"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow(keep=3)
def test_the_same_command_goes_on_after_a_signal(toy, cli, phase, number):
    pids = trap_at(toy, 5, phase)
    process = spawn(*toy.ends)
    wait_for(pids.exists)
    process.send_signal(number)
    stopped = finish(process)
    if number == signal.SIGKILL:
        assert all(map(lives, pids.read_text().split()))
    else:
        assert stopped.status == 130 and "Traceback" not in stopped.err
        wait_for(lambda: not any(map(lives, pids.read_text().split())))
    before = len(toy.noted("launched"))

    ran = cli(*toy.ends, "--json")

    assert ran.blamed == [[toy.commits[5]]]
    assert not any(map(lives, pids.read_text().split()))
    assert sorted(toy.noted("built")) == sorted(set(toy.noted("built")))
    # At most the round that was cut is launched again, and four builds that check the stored ones.
    assert before > 4 and len(toy.noted("launched")) - ran.target["launches"] <= 2 + 4


def test_a_budget_stops_with_the_range_so_far(toy, cli):
    pids = trap_at(toy, 5, "build")
    stopped = cli(*toy.ends, "--budget", "8s", "--json")
    assert (stopped.status, stopped.target["verdict"]) == (4, "inconclusive")
    assert stopped.target["remaining"] == [{"good": toy.commits[4], "bad": toy.commits[6]}]
    assert not any(map(lives, pids.read_text().split()))
    ran = cli(*toy.ends, "--json")
    assert ran.blamed == [[toy.commits[5]]] and ran.result["run"] == stopped.result["run"]


@pytest.mark.slow
def test_max_launches_ends_a_run_and_the_next_goes_on(toy, cli):
    toy.history(*SPEEDS)
    toy.configure("[search]\nmax_launches = 12\n")
    statuses = [cli(*toy.ends).status for _ in range(5)]
    assert statuses[0] == 4 and statuses[-1] == 0


def test_launches_are_reused_only_on_the_same_terms(toy, cli, tmp_path, monkeypatch):
    toy.history(100, 50)

    def work(*more):
        toy.journal.write_text("")
        assert cli(*toy.ends, *more).status == 0
        return bool(toy.noted("built")), len(toy.noted("launched")) > 2  # more than a fresh pair

    assert work() == (True, True)
    assert work() == (False, False)
    assert work("--fresh") == (False, True)
    assert work("--", "-x") == (False, True)
    compiler = tmp_path / "cc"
    compiler.write_text("#!/bin/sh\necho cc 99\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    assert work() == (True, True)


@pytest.mark.parametrize(
    ("failure", "message"), [("cp bench.sh /dev/full", "disk"), ("kill -9 $$", "memory")]
)
def test_a_failure_of_the_machine_is_not_held_against_a_commit(toy, cli, failure, message):
    if "/dev/full" in failure and not os.access("/dev/full", os.W_OK):
        pytest.skip("no /dev/full")
    mended = toy.folder / "mended"
    toy.add(100)
    toy.add(70, build=f"test -e {mended} || {failure}")
    toy.add(70)
    ran = cli(*toy.ends, "--json")
    assert ran.status == 3 and message in ran.target["error"]
    mended.touch()
    assert cli(*toy.ends, "--json").blamed == [[toy.commits[1]]]


@pytest.mark.parametrize("free_kilobytes", [0, 150, 400, 900, 2000])
@pytest.mark.slow(keep=1)
def test_a_disk_that_really_fills(toy, cli, free_kilobytes):
    home().mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", home()], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a small disk")
    try:
        for speed in SPEEDS:
            toy.add(speed, build="head -c 500000 /dev/zero > large.sh")
        (home() / "ballast").write_bytes(bytes((40 * 1024 - free_kilobytes) * 1024))
        assert cli(*toy.ends).status == 3
        (home() / "ballast").unlink()
        ran = cli(*toy.ends, "--json")
        assert ran.blamed == [[toy.commits[5]]]
        assert not any("skipped" in probe for probe in ran.target["probes"])
    finally:
        subprocess.run(["umount", "-l", home()], check=True)


def test_a_machine_on_which_nothing_runs_any_more(toy, cli):
    lost = toy.folder / "lost"
    once = f"test -e {lost}.once || touch {lost} {lost}.once"
    for number, speed in enumerate(SPEEDS):
        toy.add(speed, launch=f"test ! -e {lost} || exit 1", build=once if number == 5 else "")
    ran = cli(*toy.ends, "--json")
    assert ran.status == 3 and gives(ran.target["error"], ("machine", "fault"))
    lost.unlink()
    assert cli(*toy.ends, "--json").blamed == [[toy.commits[5]]]


@pytest.mark.parametrize(
    ("misdeed", "reason"), [("yes", "printed more"), ("sleep 600 & sleep 600", "time limit")]
)
@pytest.mark.slow(keep=1)
def test_a_workload_that_floods_or_hangs_is_skipped(toy, cli, misdeed, reason):
    toy.configure(workload='timeout = "3s"')
    for number, speed in enumerate((100, 100, 100, 100, 70)):
        toy.add(speed, launch=misdeed if number == 2 else "")
    ran = cli(*toy.ends, "--json")
    assert ran.blamed == [[toy.commits[4]]]
    assert [reason in probe["skipped"] for probe in ran.target["probes"] if "skipped" in probe] == [True]


def test_two_runs_never_work_while_the_other_measures(toy):
    log = toy.folder / "log"
    for speed in SPEEDS:
        steps = {
            what: f"echo {what} >> {log}; sleep 0.01; echo done >> {log}" for what in ("build", "launch")
        }
        toy.add(speed, **steps)
    runs = [spawn(*toy.ends, "--json", "--", name) for name in ("first", "second")]
    assert [finish(run).blamed for run in runs] == [[[toy.commits[5]]]] * 2
    busy, lines = 0, log.read_text().split()
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        assert line != "launch" or (busy, following) == (0, "done")
        busy += -1 if line == "done" else 1


@pytest.mark.slow
def test_the_same_command_twice_at_once_is_one_run(toy):
    toy.history(*SPEEDS)
    runs = [finish(run) for run in [spawn(*toy.ends, "--json") for _ in range(2)]]
    assert [run.blamed for run in runs] == [[[toy.commits[5]]]] * 2
    assert (
        len(toy.noted("launched")) == runs[0].target["launches"] + 4
    )  # a fresh pair of the ends, and one of the step


def test_the_store_keeps_to_its_cap_and_trusts_no_damaged_build(toy, cli):
    toy.configure('[cache]\nmax_size = "250kB"\n')
    for speed in SPEEDS:
        toy.add(speed, build="head -c 100000 /dev/zero > large.sh")
    assert cli(*toy.ends).status == 0
    kept = list(home().glob("builds/*/*/files/out/large.sh"))
    assert len(kept) == 2
    for file in kept:
        file.with_name("bench.sh").write_text("echo speed: 1")
    assert cli(*toy.ends, "--fresh", "--json").blamed == [[toy.commits[5]]]
