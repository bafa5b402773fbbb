"""What is known is shown, kept and forecast while the run goes on."""

import json
import re
import signal
from pathlib import Path

import pytest

from tests.support import ggufs
from tests.support import llama_standin as llama
from tests.support.toy import finish, spawn, wait_for


def test_an_interrupt_reports_the_culprit_and_resume_finds_the_next(toy, cli, tmp_path, monkeypatch):
    stuck = tmp_path / "stuck"
    hang_once = f"test -e {stuck} || {{ touch {stuck}; sleep 60; }}"
    for number, speed in enumerate((100, 100, 100, 50, 50, 50, 50, 40, 40)):
        toy.add(speed, build=hang_once if number in (5, 6, 7) else "")
    first = toy.commits[3]
    second = toy.commits[7]
    process = spawn(toy.commits[0], "main", "--out", "out", "--fresh")
    wait_for(stuck.exists)
    (run,) = cli("runs", "--json").result
    assert cli("report", run["run"], "--json").blamed == [[first]]

    process.send_signal(signal.SIGINT)
    stopped = finish(process)

    assert stopped.status == 130 and stopped.out.startswith(f"Culprit: {first[:9]}")
    assert re.search(rf"{first[:9]}.*Version 3\s+speed 100 → 50 t/s \(-50.0%\)", stopped.err)
    assert f"perfbisect resume {run['run']}" in Path("out/report.md").read_text()
    assert "interrupted" in json.loads(Path("out/result.json").read_text())["targets"][0]["stopped"]

    toy.add(10)  # the branch moves on
    monkeypatch.chdir(tmp_path / "tmp")
    ran = cli("resume", run["run"][:4], "--json")
    assert (ran.status, ran.blamed, ran.result["run"]) == (0, [[first], [second]], run["run"])
    assert json.loads((tmp_path / "out/result.json").read_text()) == ran.result
    assert sorted(toy.noted("built")) == sorted(set(toy.noted("built")))


@pytest.mark.slow
def test_a_finding_is_explained_before_more_is_looked_for(toy, cli):
    toy.configure(workload=f'check = "echo checked 0 >> {toy.journal}"')
    toy.history(100, 50, 50, 50, 50, 50, 50, 40, 40)
    ran = cli(*toy.ends, "--explain", "--json")
    lines = toy.journal.read_text().splitlines()
    assert ran.blamed == [[toy.commits[1]], [toy.commits[7]]]
    assert lines.index("checked 0") < lines.index("built 7") and lines.count("checked 0") == 4
    assert all(finding["explanation"]["same_output"]["status"] == "yes" for finding in ran.target["findings"])


def test_resume_refuses_what_would_be_another_run(toy, cli):
    assert cli("resume").status == cli("resume", "abc").status == 2
    toy.history(100, 50)
    assert cli(*toy.ends).status == cli("resume").status == 0
    toy.configure("[search]\nmin_effect = 0.1\n")
    ran = cli("resume")
    assert ran.status == 2 and "has changed" in ran.err and toy.commits[0] in ran.err
    assert len(cli("runs", "--json").result) == 1


@pytest.mark.slow
def test_progress_fits_80_columns(toy):
    for speed in (100, 100, 100, 100, 100, 70, 70, 70, 70):
        toy.add(speed, build="echo '[3/7] Building'", launch="sleep 0.1", subject="Long " * 40)
    ran = finish(spawn(*toy.ends))
    progress = [line for line in ran.err.splitlines() if line.startswith("  ")]
    assert max(map(len, progress)) <= 80 and re.match(r" +0:\d\d  reproduce, building", progress[0])
    assert any(line.endswith("speed 100 → 70 t/s") for line in progress)
    assert any(" s to go" in line for line in progress)


def test_no_time_is_promised_while_the_ends_seem_alike(toy, cli, monkeypatch):
    monkeypatch.setattr("perfbisect.cli.progress._SECONDS_BETWEEN_LINES", 0)
    toy.history(100, 100, 100)
    measuring = [line for line in cli(*toy.ends).err.splitlines() if "measuring" in line]
    assert any("to go" in line for line in measuring) and "to go" not in measuring[-1]


def test_the_compilers_own_count_is_shown(toy, cli, monkeypatch):
    monkeypatch.setattr("perfbisect.cli.progress._SECONDS_BETWEEN_LINES", 0)
    toy.add(100, build="echo '[3/7] Building'")
    toy.add(50, build="echo cc -c one.c; echo cc -c two.c")
    err = cli(*toy.ends).err
    assert " [3/7]" in err and " [file 2]" in err


@pytest.mark.usefixtures("cxx_and_make")
def test_the_plan_gives_a_time_only_for_a_workload_and_model_that_were_timed(repo, cli, tmp_path):
    good = llama.start(repo, pp=1e5, tg=1e4)
    repo.commit("Slow down", llama.speed(1e5, 7e3))
    given = good, "main", "--repo", repo.path, "--model", llama.model(tmp_path), "--json"
    assert cli(*given).status == 0
    usual, longer = (
        cli("plan", *given, *more).result["forecast"] for more in ((), ("--gen-tokens", "3200000"))
    )
    assert usual["seconds"] > 0 and longer["seconds"] is None
    ggufs.write(tmp_path / "empty.gguf")
    assert cli("plan", *given).result["forecast"]["seconds"] is None
