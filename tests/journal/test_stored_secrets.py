"""Secrets that an earlier release stored leave its journal and its runs' files, whenever we are killed."""

import json
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from html import escape
from pathlib import Path

import pytest

from perfbisect.system.home import home
from tests.journal.test_migration import KILLED_AT, sql
from tests.release.scene import HERE

KEY = "S3cr3t_<a>"
LOG = f"$ bench --token S3cr3tOnlyInALog\ngot {KEY}, S3cr3tOnlyInALog and S3cr3tOfTheConfig\n"
DIFF = "+export HF_TOKEN=hf_" + "S3cr3t" * 6


@pytest.fixture(params=["66031b0", "6fc568c"])
def result(request):
    """Unpacks a home, adds secrets wherever the first release put them, and gives that run's result."""
    with tarfile.open(HERE / request.param / "home.tar.gz") as archive:
        archive.extractall(home(), filter="data")
    Path("config.toml").write_text('[targets.local]\nenv = {DB_PASSWORD = "S3cr3tOfTheConfig"}')
    result = json.loads((HERE / request.param / "bisect.json").read_text())
    result["command"] += f" -- --api-key '{KEY}'"
    result["targets"][0]["findings"][0]["explanation"]["hunks"][0]["diff"] = DIFF
    folder = home() / "runs" / result["run"]
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "report.html").write_text(f"<p>got {escape(KEY)}</p><pre>{DIFF}</pre>")
    (folder / "report.md").write_text("got S3cr3t\\_&lt;a&gt;\n")
    for file in (*folder.glob("local/logs/*"), *folder.glob("local/*.patch")):
        file.write_text(LOG + DIFF)
    with closing(sqlite3.connect(home() / "journal.sqlite")) as db, db:
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("UPDATE runs SET result = ? WHERE id = ?", [json.dumps(result), result["run"]])
        db.execute("UPDATE builds SET log = ? WHERE failure IS NOT NULL", [LOG])
        db.execute("INSERT INTO trials VALUES ('dropped', ?)", ["S3cr3t in a free page " * 5000])
        db.execute("DELETE FROM trials WHERE experiment = 'dropped'")
    return result


def files_with_secrets():
    return [path for path in home().rglob("*") if path.is_file() and b"S3cr3t" in path.read_bytes()]


def test_they_go_and_the_run_opens_whole(cli, result):
    assert len(files_with_secrets()) >= 6
    with closing(sqlite3.connect(home() / "journal.sqlite")) as idle:  # so that the log is not deleted
        idle.execute("SELECT * FROM runs").fetchall()
        assert cli("runs").status == 0 and files_with_secrets() == []
    shown = cli("report", result["run"], "--json").result
    assert shown["command"].endswith("--api-key '***'")
    assert shown["targets"][0]["launches"] == result["targets"][0]["launches"]
    assert shown["targets"][0]["findings"][0]["explanation"]["hunks"][0]["diff"] == "+export HF_TOKEN=***"
    assert not list(home().rglob("*.old-*")) and sql("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("statement", ["VACUUM", "UPDATE builds SET log", "PRAGMA wal_checkpoint"])
@pytest.mark.parametrize("result", ["66031b0"], indirect=True)
@pytest.mark.slow(keep=1)
def test_the_next_command_finishes_what_a_killed_one_began(cli, result, statement):
    assert subprocess.run([sys.executable, "-c", KILLED_AT, statement]).returncode == -signal.SIGKILL
    assert result["run"] in cli("runs").out and files_with_secrets() == []
