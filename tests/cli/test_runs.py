"""What `runs` tells whoever comes back the next day."""

import re
import subprocess
import tarfile
from contextlib import closing

import pytest
from rich.cells import cell_len

from perfbisect.journal.journal import Journal, StoredRun
from perfbisect.system.home import home
from tests.journal.test_migration import sql
from tests.release.scene import HERE
from tests.support import results
from tests.support.messages import gives

AT = "2026-01-02T03:04:05+00:00"
TITLE = "bisect b1000 b1040 in https://github.com/example/llama.cpp"


def store(result, run="0123456789", command="perfbisect b1000 b1040"):
    text = result.model_dump_json() if isinstance(result, results.Result) else result
    with closing(Journal()) as journal:
        journal.begin_run(StoredRun(run, AT, TITLE, {}, text, command, "/somewhere"))


def test_a_run_shows_its_culprit_change_and_command(toy, cli):
    good, bad = toy.history(100, 50)
    run = cli(good, bad, "--json").result["run"]
    (listed,) = cli("runs", "--json").result
    out = cli("runs").out
    assert out.startswith(f"{run}  {listed['at']}  culprit         bisect")
    assert f"  culprit   {bad[:9]} Version 1\n  change    speed 100 → 50 t/s (-50.0%)\n" in out
    assert f"  command   perfbisect {good} \\\n            {bad} --json\n" in out
    (culprit,) = listed["culprits"]
    assert culprit["commits"] == [{"sha": bad, "label": None, "subject": "Version 1"}]
    assert culprit["changes"][0]["change"] == listed["changes"][0]["change"] == pytest.approx(-0.5)


SHOWN = {
    results.culprit: f"culprit b1030 {results.CULPRIT[:9]} Split by layer (#530) change tg128 100 → 80",
    results.explained: "model tiny.gguf (generated)",
    results.through_upstream: f"upstream b77 {results.UPSTREAM[:9]} Rework the kernels (#77)",
    results.in_a_range: f"range one of 3 commits, b1028 {results.sha(28)[:9]} to b1030",
    results.gradual: "change tg128 100 → 79.8 t/s (-20.2%) model",
    results.not_reproduced: "(-0.2%, no clear change)",
    results.inconclusive: f"open between b1020 {results.sha(20)[:9]} and b1030",
    results.failed: "error b1000 does not build: cmake exited with status 1. model",
    results.several_targets: "(-20.0%) on h100 also on a100 error local: b1000",
    results.compared: "change tg128 100 → 79.8 t/s (-20.2%) model",
    results.across_targets: "(-14.0%) on flash against plain",
    results.swept: "change tg128 100 → 70 t/s (-30.0%) with -fa 1 -d 4096",
    results.many_metrics: "and 147 more",
}


@pytest.mark.parametrize("sample", SHOWN)
def test_every_kind_of_result_fits_80_columns(cli, sample):
    store(sample())
    out = cli("runs").out
    verdicts = ", ".join(target.verdict for target in sample().targets)
    first, *others = out.splitlines()
    assert first.startswith(f"0123456789  {AT}  {verdicts}") and all(x.startswith("  ") for x in others)
    assert max(map(len, out.splitlines())) <= 80
    assert SHOWN[sample] in " ".join(out.split()) and TITLE in " ".join(out.split())


def test_a_subject_stays_printable_text(cli):
    result = results.culprit()
    result.commits[results.CULPRIT].subject = "\x1b[2J[red]Fix\r\nabcdef\u202e " + "速" * 500
    store(result)
    lines = cli("runs").out.split("\n")[1:-1]
    assert all(line.isprintable() and line.startswith("  ") and cell_len(line) <= 80 for line in lines)
    assert "[red]Fix abcdef" in lines[1]


def test_a_long_command_can_be_pasted(cli):
    command = "perfbisect a b -- " + " ".join(f"--prompt 'it'\"'\"'s  number {n}'" for n in range(9))
    store(None, command=command)
    out = cli("runs").out
    shown = re.search(r"  command   (.*)\n  folder", out, re.DOTALL)[1]
    words = [subprocess.check_output(["sh", "-c", f"printf '%s|' {each}"]) for each in (command, shown)]
    assert words[0] == words[1] and max(map(len, out.splitlines())) <= 80
    assert "`perfbisect resume 0123456789`" in out


def test_the_secrets_of_an_earlier_release_stay_hidden(cli):
    result = results.failed()
    result.targets[0].workload += " --api-key hunter2hunter"
    result.targets[0].error = "hunter2hunter and swordfish99 were refused"
    store(result, command="perfbisect a b -- --password swordfish99")
    for out in (cli("runs").out, cli("runs", "--json").out):
        assert "*** and *** were refused" in out and "hunter2" not in out and "swordfish" not in out


@pytest.mark.parametrize("damage", ["substr(result, 1, 99)", "'[]'", "CAST(x'ff7b' AS TEXT)"])
def test_a_damaged_result_hides_no_other(cli, damage):
    store(results.culprit(), "aaaaaaaaaa")
    store(results.culprit(), "bbbbbbbbbb")
    sql(f"UPDATE runs SET result = {damage} WHERE id = 'aaaaaaaaaa'")
    assert [run["verdict"] for run in cli("runs", "--json").result] == ["unreadable", "culprit"]
    assert gives(cli("runs").out, ("damaged", "perfbisect resume aaaaaaaaaa"))
    assert "damaged" in cli("report", "aa").err
    assert cli("clean", "--run", "aa").status == 0 and len(cli("runs", "--json").result) == 1


def test_a_damaged_result_does_not_stop_an_upgrade(cli):
    with tarfile.open(HERE / "66031b0/home.tar.gz") as archive:
        archive.extractall(home(), filter="data")
    sql("UPDATE runs SET result = substr(result, 1, 99) WHERE title LIKE 'compare%'")
    listed = {run["verdict"]: run for run in cli("runs", "--json").result}
    assert sorted(listed) == ["culprit", "unfinished", "unreadable"]
    assert listed["culprit"]["culprits"][0]["commits"][0]["label"] == "v4"


def test_last_is_the_latest_run(toy, cli):
    for words in (["report"], ["resume"], ["clean", "--run"]):
        ran = cli(*words, "last")
        assert ran.status == 2 and "no runs yet" in ran.err
    good, middle, bad = toy.history(100, 50, 50)
    first, second = (cli(good, end, "--json").result["run"] for end in (middle, bad))
    assert cli("report", "last", "--json").result["run"] == second
    assert cli("resume", "last", "--json").result["run"] == second
    assert cli("clean", "--run", "last").status == 0
    assert [run["run"] for run in cli("runs", "--json").result] == [first]
