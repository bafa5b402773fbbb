"""No command overwrites or deletes what it was not asked to, and a result file is only data."""

import json
import os
import pty
import subprocess
import sys

import pytest

from perfbisect.system.home import home
from perfbisect.system.ledger import write_own


@pytest.fixture
def result(toy, cli):
    toy.history(100, 50)
    return cli("compare", *toy.ends, "--json", "--out", "out").result


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_field_of_a_result_chooses_a_path_or_changes_a_stored_run(result, cli, tmp_path):
    mine = tmp_path / "mine"
    mine.mkdir()
    for name in ("report.md", "private"):
        (mine / name).write_text("my notes")
    before = contents(mine) | contents(home() / "runs")
    result["targets"][0]["name"] = str(mine)
    for number, run in enumerate((str(mine), "../../mine", "", result["run"])):
        (tmp_path / "theirs.json").write_text(json.dumps(result | {"run": run}), "utf-16")
        assert cli("report", "theirs.json").status == 0
        assert cli("report", "theirs.json", "--out", number).status == 0
        assert len(contents(tmp_path / str(number))) == 4
    assert contents(mine) | contents(home() / "runs") == before


def test_a_folder_is_rendered_again_on_another_machine(result, cli, tmp_path, monkeypatch):
    before = contents(tmp_path / "out")
    (tmp_path / "out/report.html").unlink()
    monkeypatch.setenv("PERFBISECT_HOME", str(tmp_path / "another"))
    assert cli("report", "out/result.json", "--out", "out").status == 0
    assert contents(tmp_path / "out") == before


def test_out_replaces_a_stored_runs_files_and_no_others(result, toy, cli, tmp_path):
    edited = (tmp_path / "out/report.md").read_text() + "my notes"
    (tmp_path / "out/report.md").write_text(edited)
    ran = cli(*toy.ends, "--out", "out")
    assert "report.md.old-1" in ran.err
    assert [path.read_text() for path in (tmp_path / "out").glob("*.old-*")] == [edited]
    assert json.loads((tmp_path / "out/result.json").read_text())["kind"] == "bisect"


def test_a_damaged_result_is_refused_with_the_field(result, cli, tmp_path):
    result["targets"][0]["launches"] = "many"
    (tmp_path / "edited.json").write_text(json.dumps(result))
    ran = cli("report", "edited.json")
    assert ran.status == 2 and "targets.0.launches: " in ran.err


def test_a_huge_result_is_refused_unread(cli, tmp_path):
    with (tmp_path / "result.json").open("wb") as file:
        file.truncate(4 * 10**9)
    ran = cli("report", "result.json")
    assert ran.status == 2 and "too large" in ran.err


def test_a_file_of_countless_empty_items_is_refused(cli, tmp_path):
    (tmp_path / "result.json").write_text(json.dumps({"targets": [{}] * 10**6}))
    assert cli("report", "result.json").status == 2


def test_clean_asks_on_a_terminal_and_can_drop_models_alone(result, cli):
    def clean_all(answer):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        command = [sys.executable, "-m", "perfbisect", "clean", "--all"]
        subprocess.run(command, stdin=theirs, stdout=theirs, timeout=60, check=True)
        return os.read(ours, 4096)

    write_own(home() / "models/random/twin.gguf", b"GGUF")
    assert cli("clean", "--models").status == 0
    assert not (home() / "models").exists() and (home() / "builds").exists()
    assert b"[y/N]" in clean_all(b"\n") and (home() / "runs").exists()
    clean_all(b"y\n")
    assert not list(home().iterdir())


def test_a_damaged_journal_has_a_remedy(result, toy, cli):
    os.truncate(home() / "journal.sqlite", 20000)
    ran = cli(*toy.ends)
    assert ran.status == 3 and "perfbisect clean" in ran.err
    assert cli("clean").status == 0 and (home() / "journal.sqlite.old-1").exists()
    assert cli("report", home() / "runs" / result["run"], "--json").result == result


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_stream_that_cannot_be_written_gives_exit_3(result, stream):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "perfbisect", "report", result["run"]]
    assert subprocess.run(command, **{stream: writer}).returncode == 3


def test_a_terminal_that_is_not_utf_8(result):
    command = [sys.executable, "-m", "perfbisect", "report", result["run"]]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert done.returncode == 0 and "-50.0%" in done.stdout.decode()
