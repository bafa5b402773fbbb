"""The journal: every build outcome, launch and decision input, so that a run can be replayed.

An *experiment* is a digest of all that could change its measurements. Its *owner* is one target of one run.
"""

import json
import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from perfbisect.errors import BadInput, MachineFailure

VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, at TEXT, title TEXT, owners TEXT, result TEXT);
CREATE TABLE IF NOT EXISTS generations (key TEXT PRIMARY KEY, number INTEGER);
CREATE TABLE IF NOT EXISTS builds (
    owner TEXT, recipe TEXT, family TEXT, tree TEXT, sha TEXT, seconds REAL, failure TEXT, log TEXT);
CREATE INDEX IF NOT EXISTS builds_by_tree ON builds (family, tree);
CREATE TABLE IF NOT EXISTS answers (
    experiment TEXT, question TEXT, serial INTEGER, answer TEXT, PRIMARY KEY (experiment, question, serial));
CREATE TABLE IF NOT EXISTS rounds (
    id INTEGER PRIMARY KEY, owner TEXT, recipe TEXT, experiment TEXT, question TEXT, serial INTEGER,
    purpose TEXT, launches TEXT, UNIQUE (experiment, question, serial));
CREATE INDEX IF NOT EXISTS rounds_by_owner ON rounds (owner);
CREATE TABLE IF NOT EXISTS trials (experiment TEXT, terms TEXT, PRIMARY KEY (experiment, terms));
CREATE TABLE IF NOT EXISTS tallies (
    owner TEXT, kind TEXT, name TEXT, amount REAL, PRIMARY KEY (owner, kind, name));
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Launch:
    node: str
    commit: str
    args: Sequence[str]
    at: str
    seconds: float
    values: dict[str, tuple[float, str, str]]  # metric: amount, unit, better
    settings: dict[str, str]
    failure: str | None = None
    log: str = ""


@dataclass(frozen=True)
class BuildOutcome:
    owner: str
    recipe: str  # the repository and build settings; unlike a family, known without a compiler
    family: str
    tree: str
    sha: str
    seconds: float
    failure: str | None = None
    log: str = ""


@dataclass(frozen=True)
class StoredRun:
    id: str
    at: str
    title: str
    owners: dict[str, str]  # by target name
    result: str | None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Journal:
    def __init__(self, home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self._path = home / "journal.sqlite"
        self._lock = threading.Lock()
        self._db = sqlite3.connect(self._path, timeout=60, isolation_level=None, check_same_thread=False)
        [(version,)] = self._sql("PRAGMA user_version")
        if version > VERSION:
            raise BadInput(
                f"{self._path} was written by a newer perfbisect. Upgrade, or set PERFBISECT_HOME."
            )
        if version < VERSION:
            self._db.executescript(_SCHEMA)
        # A sync for every round would disturb the next one, and cost more than the round.
        self._sql("PRAGMA journal_mode = WAL")
        self._sql("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._db.close()

    def _sql(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise MachineFailure(f"Cannot use the journal {self._path}: {error}.") from error

    def generation(self, key: str, *, advance: bool) -> int:
        """How many times these measurements were begun afresh."""
        if advance:
            self._sql(
                "INSERT INTO generations VALUES (?, 1) ON CONFLICT (key) DO UPDATE SET number = number + 1",
                key,
            )
        return int(self._sql("SELECT coalesce(max(number), 0) FROM generations WHERE key = ?", key)[0][0])

    def begin_run(self, run: str, title: str, owners: dict[str, str]) -> None:
        self._sql(
            "INSERT INTO runs VALUES (?, ?, ?, ?, NULL) ON CONFLICT (id) DO UPDATE SET at = excluded.at",
            *(run, now(), title, json.dumps(owners)),
        )

    def finish_run(self, run: str, result: str) -> None:
        self._sql("UPDATE runs SET result = ? WHERE id = ?", result, run)

    def runs(self) -> list[StoredRun]:
        rows = self._sql("SELECT id, at, title, owners, result FROM runs ORDER BY at, rowid")
        return [
            StoredRun(run, at, title, json.loads(owners), result) for run, at, title, owners, result in rows
        ]

    def add_build(self, outcome: BuildOutcome) -> None:
        self._sql("INSERT INTO builds VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *astuple(outcome))

    def last_build(self, family: str, tree: str) -> BuildOutcome | None:
        rows = self._sql("SELECT * FROM builds WHERE family = ? AND tree = ? ORDER BY rowid", family, tree)
        return BuildOutcome(*rows[-1]) if rows else None

    def builds_of(self, owner: str) -> int:
        return len(self._sql("SELECT DISTINCT family, tree FROM builds WHERE owner = ?", owner))

    def builds_like(self, recipe: str) -> list[BuildOutcome]:
        rows = self._sql("SELECT * FROM builds WHERE recipe = ? AND failure IS NULL ORDER BY rowid", recipe)
        return [BuildOutcome(*row) for row in rows]

    def answer(self, experiment: str, question: str, serial: int) -> Any:
        rows = self._sql(
            "SELECT answer FROM answers WHERE experiment = ? AND question = ? AND serial = ?",
            *(experiment, question, serial),
        )
        return json.loads(rows[0][0]) if rows else None

    def add_answer(self, experiment: str, question: str, serial: int, answer: object) -> None:
        self._sql(
            "INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)",
            experiment,
            question,
            serial,
            json.dumps(answer),
        )

    def round(self, experiment: str, question: str, serial: int) -> list[Launch] | None:
        rows = self._sql(
            "SELECT launches FROM rounds WHERE experiment = ? AND question = ? AND serial = ?",
            *(experiment, question, serial),
        )
        return _launches(rows[0][0]) if rows else None

    def add_round(
        self, owner: str, recipe: str, place: tuple[str, str, int], purpose: str, launches: Sequence[Launch]
    ) -> None:
        """One row holds a whole round in launch order, so half a round is never kept."""
        text = json.dumps([asdict(launch) for launch in launches])
        self._sql(
            "INSERT INTO rounds VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", owner, recipe, *place, purpose, text
        )

    def rounds_of(self, owner: str) -> list[tuple[str, list[Launch]]]:
        rows = self._sql("SELECT purpose, launches FROM rounds WHERE owner = ? ORDER BY id", owner)
        return [(purpose, _launches(text)) for purpose, text in rows]

    def last_owner_like(self, recipe: str) -> str | None:
        rows = self._sql("SELECT owner FROM rounds WHERE recipe = ? ORDER BY id DESC LIMIT 1", recipe)
        return str(rows[0][0]) if rows else None

    def add_trial(self, experiment: str, terms: dict[str, object]) -> None:
        self._sql("INSERT OR IGNORE INTO trials VALUES (?, ?)", experiment, json.dumps(terms))

    def tally(self, owner: str, kind: str, name: str, amount: float) -> None:
        self._sql(
            "INSERT INTO tallies VALUES (?, ?, ?, ?) "
            "ON CONFLICT (owner, kind, name) DO UPDATE SET amount = amount + excluded.amount",
            *(owner, kind, name, amount),
        )

    def tallies(self, owner: str, kind: str) -> dict[str, float]:
        return dict(self._sql("SELECT name, amount FROM tallies WHERE owner = ? AND kind = ?", owner, kind))


def _launches(text: str) -> list[Launch]:
    return [Launch(**fields) for fields in json.loads(text)]
