"""Journal 1, as a release wrote it, becomes the current version."""

import json
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from perfbisect.journal import schema
from perfbisect.journal.schema import VERSION
from perfbisect.system.home import home
from perfbisect.system.locks import locked
from tests.release.scene import HERE
from tests.support.toy import finish, spawn

# Runs `perfbisect runs`, and is killed as the journal reaches a statement that starts with argv[1].
KILLED_AT = """
import os, sqlite3, sys
from perfbisect.cli.main import main

def connect(*args, real=sqlite3.connect, **options):
    db = real(*args, **options)
    db.execute("PRAGMA cache_size = 1")  # so that half the work has reached the file
    db.set_trace_callback(lambda sql: sql.strip().startswith(sys.argv[1]) and os.kill(os.getpid(), 9))
    return db

sqlite3.connect = connect
main(["runs"])
"""


def sql(statement, *values):
    with closing(sqlite3.connect(home() / "journal.sqlite")) as db, db:
        return db.execute(statement, values).fetchall()


@pytest.fixture
def old_launches():
    with tarfile.open(HERE / "66031b0/home.tar.gz") as archive:
        archive.extractall(home(), filter="data")
    return [
        launch for (text,) in sql("SELECT launches FROM rounds ORDER BY id") for launch in json.loads(text)
    ]


def launches():
    columns = ("node", "commit", "args", "at", "seconds", "values", "settings", "failure", "log")
    rows = sql(
        "SELECT variant, sha, args, at, seconds, metrics, settings, failure, log FROM launches ORDER BY rowid"
    )
    named = [dict(zip(columns, row, strict=True)) for row in rows]
    return [row | {name: json.loads(row[name]) for name in ("args", "values", "settings")} for row in named]


def test_every_launch_becomes_a_row(cli, old_launches):
    assert cli("runs").status == 0
    assert len(old_launches) > 50 and launches() == old_launches
    assert sql("PRAGMA user_version") == [(VERSION,)]


def test_a_finished_run_gives_its_machine_and_command(cli, old_launches):
    runs = {run["verdict"]: run for run in cli("runs", "--json").result}
    assert runs["culprit"]["command"].endswith("--explain") and runs["unfinished"]["command"] is None
    known = dict(sql("SELECT machine IS NOT NULL, count(*) FROM launches GROUP BY machine"))
    assert known[True] == cli("report", runs["culprit"]["run"], "--json").target["launches"]


def test_a_log_that_is_not_utf_8_is_kept(cli, old_launches):
    sql("UPDATE rounds SET launches = replace(launches, ?, ?)", '"log": ""', r'"log": "caf\udce9"')
    assert cli("runs").status == 0
    assert {launch["log"] for launch in launches()} == {r"caf\udce9"}


@pytest.mark.parametrize("statement", ["ALTER TABLE rounds", "DROP TABLE", "PRAGMA user_version =", "COMMIT"])
@pytest.mark.slow(keep=1)
def test_a_kill_leaves_version_1_whole(cli, old_launches, statement):
    before = sql("SELECT * FROM rounds")
    assert subprocess.run([sys.executable, "-c", KILLED_AT, statement]).returncode == -signal.SIGKILL
    assert (sql("PRAGMA user_version"), sql("SELECT * FROM rounds")) == ([(1,)], before)
    assert cli("runs").status == 0 and launches() == old_launches


def test_several_commands_at_once_migrate_it_once(old_launches):
    assert [finish(run).status for run in [spawn("runs") for _ in range(3)]] == [0] * 3
    assert launches() == old_launches


def test_it_is_left_alone_while_a_run_of_an_older_release_goes_on(cli, old_launches, monkeypatch):
    monkeypatch.setattr(schema, "_WAIT_SECONDS", 0.1)
    with locked(home(), shared=True):
        ran = cli("runs")
    assert ran.status == 2 and "journal.sqlite" in ran.err
    assert sql("PRAGMA user_version") == [(1,)]


def test_a_key_in_an_old_result_stays_out_of_the_list_of_runs(cli, old_launches):
    sql("UPDATE runs SET result = replace(result, ' --explain', ' -- --api-key hunter2')")
    listed = cli("runs", "--json").out
    assert "--api-key '***'" in listed and "hunter2" not in listed


def test_a_newer_journal_is_refused_by_name_and_left_alone(toy, cli):
    toy.history(100, 50)
    home().mkdir()
    sql(f"PRAGMA user_version = {VERSION + 1}")
    before = (home() / "journal.sqlite").read_bytes()
    for words in (["runs"], toy.ends, ["plan", *toy.ends]):
        ran = cli(*words)
        assert (
            ran.status == 2
            and str(home() / "journal.sqlite") in ran.err
            and f"version {VERSION + 1}" in ran.err
        )
    assert (home() / "journal.sqlite").read_bytes() == before and not toy.noted("built")


def test_a_damaged_journal_is_named(cli):
    home().mkdir()
    (home() / "journal.sqlite").write_text("This is no database. " * 50)
    ran = cli("runs")
    assert ran.status == 3 and "journal.sqlite: file is not a database" in ran.err


def test_a_launch_that_cannot_be_read_leaves_version_1_whole(cli, old_launches):
    sql("UPDATE rounds SET launches = replace(launches, ?, ?)", '"values":', '"vaules":')
    before = sql("SELECT * FROM rounds")
    ran = cli("runs")
    assert ran.status == 3 and "journal.sqlite" in ran.err
    assert (sql("PRAGMA user_version"), sql("SELECT * FROM rounds")) == ([(1,)], before)
