"""The journal's tables, as the migrations that lead to them. A released migration never changes."""

import json
import shlex
import sqlite3
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from perfbisect.errors import BadInput
from perfbisect.journal.answers import carry_over_answers
from perfbisect.journal.scrub import scrub
from perfbisect.machine.facts import machine_key
from perfbisect.system.home import JOURNAL_FILES
from perfbisect.system.ledger import own_name, shutting_out_earlier_releases
from perfbisect.system.locks import try_lock
from perfbisect.system.secrets import noting_for_a_while, shown_command

_VERSION_1 = """
CREATE TABLE runs (id TEXT PRIMARY KEY, at TEXT, title TEXT, owners TEXT, result TEXT);
CREATE TABLE generations (key TEXT PRIMARY KEY, number INTEGER);
CREATE TABLE builds (
    owner TEXT, recipe TEXT, family TEXT, tree TEXT, sha TEXT, seconds REAL, failure TEXT, log TEXT);
CREATE INDEX builds_by_tree ON builds (family, tree);
CREATE TABLE answers (
    experiment TEXT, question TEXT, serial INTEGER, answer TEXT, PRIMARY KEY (experiment, question, serial));
CREATE TABLE rounds (id INTEGER PRIMARY KEY, owner, recipe, experiment, question, serial, purpose, launches);
CREATE TABLE trials (experiment TEXT, terms TEXT, PRIMARY KEY (experiment, terms));
CREATE TABLE tallies (owner TEXT, kind TEXT, name TEXT, amount REAL, PRIMARY KEY (owner, kind, name))"""

_VERSION_2 = """
ALTER TABLE runs RENAME owners TO target_run_ids;
ALTER TABLE runs ADD command TEXT;
ALTER TABLE runs ADD folder TEXT;
UPDATE runs SET command = command_of(result) WHERE result IS NOT NULL;
ALTER TABLE builds RENAME owner TO target_run_id;
ALTER TABLE builds RENAME recipe TO settings_key;
ALTER TABLE builds RENAME family TO build_key;
ALTER TABLE tallies RENAME owner TO target_run_id;
ALTER TABLE rounds RENAME TO whole_rounds;
CREATE TABLE rounds (
    id INTEGER PRIMARY KEY, target_run_id TEXT, settings_key TEXT, experiment TEXT, question TEXT,
    serial INTEGER, purpose TEXT, UNIQUE (experiment, question, serial));
CREATE INDEX rounds_by_target_run ON rounds (target_run_id);
INSERT INTO rounds SELECT id, owner, recipe, experiment, question, serial, purpose FROM whole_rounds;
CREATE TABLE launches (
    round INTEGER REFERENCES rounds, position INTEGER, node TEXT, sha TEXT, machine TEXT, args JSON, at TEXT,
    seconds REAL, metrics JSON, settings JSON, failure TEXT, log TEXT, PRIMARY KEY (round, position));
CREATE INDEX launches_by_commit ON launches (sha, machine);
INSERT INTO launches SELECT
    whole_rounds.id, key + 1, field(value, 'node'), field(value, 'commit'),
    (SELECT machine_of(result, t.key) FROM runs, json_each(target_run_ids) AS t WHERE t.value = owner),
    field(value, 'args'), field(value, 'at'), field(value, 'seconds'), field(value, 'values'),
    field(value, 'settings'), field(value, 'failure'), field(value, 'log')
    FROM whole_rounds, json_each(launches);
DROP TABLE whole_rounds"""

_VERSION_3 = """
ALTER TABLE runs ADD good TEXT;
ALTER TABLE runs ADD bad TEXT;
UPDATE runs SET good = end_of(result, 'good'), bad = end_of(result, 'bad') WHERE result IS NOT NULL;
CREATE TABLE work (target_run_id TEXT PRIMARY KEY, work JSON)"""

_VERSION_4 = """
CREATE TABLE passes (id INTEGER PRIMARY KEY, watch TEXT, record TEXT)"""

# Version 5 has the tables of version 4, and none of the secrets that earlier releases stored.
_UP_TO_VERSION_4 = (_VERSION_1, _VERSION_2, _VERSION_3, _VERSION_4)

# `carry_over_answers` fills the new tables and columns. Then the answers are dropped.
_VERSION_6 = """
CREATE TABLE new_rounds (
    id INTEGER PRIMARY KEY, target_run_id TEXT, settings_key TEXT, experiment TEXT, purpose TEXT,
    trial INTEGER REFERENCES trials, is_short INTEGER);
INSERT INTO new_rounds SELECT id, target_run_id, settings_key, experiment, purpose, NULL, 0 FROM rounds;
DROP TABLE rounds;
ALTER TABLE new_rounds RENAME TO rounds;
CREATE INDEX rounds_by_target_run ON rounds (target_run_id);
CREATE INDEX rounds_by_experiment ON rounds (experiment);
CREATE TABLE new_trials (id INTEGER PRIMARY KEY, experiment TEXT, terms TEXT);
INSERT INTO new_trials SELECT rowid, experiment, terms FROM trials;
DROP TABLE trials;
ALTER TABLE new_trials RENAME TO trials;
CREATE INDEX trials_by_experiment ON trials (experiment);
ALTER TABLE launches RENAME node TO variant;
ALTER TABLE launches ADD failure_kind TEXT;
ALTER TABLE launches ADD failed_attempts JSON DEFAULT '[]';
ALTER TABLE launches ADD row_notes JSON DEFAULT '{}';
CREATE TABLE variants (
    experiment TEXT, variant TEXT, failure TEXT, log TEXT, same_as TEXT, asset TEXT,
    PRIMARY KEY (experiment, variant));
CREATE TABLE remembered (owner TEXT, name TEXT, value TEXT, PRIMARY KEY (owner, name))"""

_VERSION_7 = """
ALTER TABLE launches ADD output TEXT DEFAULT ''"""

VERSION = 7
_WAIT_SECONDS = 5  # Another command may be doing the same upgrade.


def migrate(db: sqlite3.Connection, path: Path) -> None:
    """Upgrade the journal once nothing else uses the home: an older perfbisect would fail on new tables."""
    with shutting_out_earlier_releases():
        deadline = time.monotonic() + _WAIT_SECONDS
        while _version(db, path) < VERSION:
            alone = try_lock(path.parent)
            if alone:
                with alone:
                    _upgrade_file(db, path)
            elif time.monotonic() > deadline:
                raise BadInput(
                    f"{path} must be upgraded, but another perfbisect is running. Wait for it to end."
                )
            else:
                time.sleep(0.05)


def migrate_copy(db: sqlite3.Connection, path: Path) -> None:
    """Upgrade a copy of the journal at `path`, which nobody else has."""
    version = _version(db, path)
    if version < VERSION:
        _upgrade_tables(db, version)


def storable(value: Any) -> Any:
    """Return the value as SQLite takes it. Lists and tables become JSON."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value)
    if isinstance(value, str):
        # A path in a log or a command need not be UTF-8, as SQLite's text must.
        return value.encode(errors="backslashreplace").decode()
    return value


def _upgrade_file(db: sqlite3.Connection, path: Path) -> None:
    """A kill leaves an older version whole, from which the next command goes on."""
    version = _version(db, path)
    if version == VERSION:  # Another command has done it meanwhile.
        return
    for name in JOURNAL_FILES:
        own_name(path.with_name(name))
    if 0 < version < 5:
        _upgrade_to_version_5(db, version, path)
        version = 5
    _upgrade_tables(db, version)


def _upgrade_to_version_5(db: sqlite3.Connection, version: int, path: Path) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        _reach_version_4(db, version)
        db.execute("PRAGMA user_version = 4")
        scrub(db)
    # Free pages and the write-ahead log still hold the old text.
    db.execute("VACUUM")
    is_blocked, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_blocked:
        raise BadInput(f"{path} must be upgraded, but another program is reading it. Close that first.")
    db.execute("PRAGMA user_version = 5")


def _upgrade_tables(db: sqlite3.Connection, version: int) -> None:
    """Bring the tables to the current version in one transaction."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        if version < 6:
            _reach_version_4(db, version)
            _run_script(db, _VERSION_6)
            carry_over_answers(db)
            db.execute("DROP TABLE answers")
        _run_script(db, _VERSION_7)
        db.execute(f"PRAGMA user_version = {VERSION}")


def _reach_version_4(db: sqlite3.Connection, version: int) -> None:
    db.create_function("field", 2, _field)  # It is strict, since the launches' old table is dropped.
    db.create_function("end_of", 2, _or_null(_field))
    db.create_function("machine_of", 2, lru_cache(_or_null(_machine_of)))  # Each launch asks for it.
    db.create_function("command_of", 1, _or_null(_command_of))
    for script in _UP_TO_VERSION_4[version:]:
        _run_script(db, script)


def _run_script(db: sqlite3.Connection, script: str) -> None:
    # `executescript` would commit the open transaction.
    for statement in script.split(";"):
        db.execute(statement)


def _version(db: sqlite3.Connection, path: Path) -> int:
    """Return the journal's version. Raise `BadInput` if this perfbisect cannot use the file."""
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise BadInput(
            f"The journal {path} has version {version}, from a newer perfbisect; this one reads up to "
            f"version {VERSION}. Upgrade perfbisect, or set PERFBISECT_HOME to another folder."
        )
    tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
    if tables and not {"runs", "generations", "tallies"} <= tables:
        raise BadInput(
            f"{path} is another program's database. Move it, or set PERFBISECT_HOME to another folder."
        )
    return version


def _or_null(read: Callable[..., Any]) -> Callable[..., Any]:
    """One damaged result must not keep the other runs from being upgraded."""

    def tolerant(*values: object) -> Any:
        try:
            return read(*values)
        except (ValueError, LookupError, TypeError, AttributeError):
            return None

    return tolerant


def _field(table: str, name: str) -> Any:
    return storable(json.loads(table)[name])


def _command_of(result: str) -> str:
    with noting_for_a_while():
        return shown_command(shlex.split(json.loads(result)["command"]))


def _machine_of(result: str | None, target_name: str) -> str | None:
    """Return a target's machine, which version 1 has only in a result."""
    stored = json.loads(result or "{}")
    if stored.get("good") == stored.get("bad"):
        return None  # A comparison of targets names the machine of only one side.
    for target in stored["targets"]:
        if target["name"] == target_name:
            return machine_key(target["machine"])
    return None
