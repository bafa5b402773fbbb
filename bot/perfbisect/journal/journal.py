"""Reading and writing the journal. Safe to share between threads."""

import json
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from perfbisect.digest import digest
from perfbisect.errors import Broken, MachineFailure
from perfbisect.journal.records import BuildOutcome, Launch, Question, StoredRun, Work
from perfbisect.journal.schema import migrate, migrate_copy, storable
from perfbisect.system.home import JOURNAL_FILES, home, open_read_only
from perfbisect.system.secrets import hide, hide_within, without_secrets

LAUNCHES = "rounds JOIN launches ON round = rounds.id"
_ASKED = "experiment = ? AND question = ? AND serial = ?"
_ROWS_OF_A_TARGET_RUN = (
    "answers WHERE experiment IN (SELECT experiment FROM rounds WHERE target_run_id = ?)",
    "trials WHERE experiment IN (SELECT experiment FROM rounds WHERE target_run_id = ?)",
    "launches WHERE round IN (SELECT id FROM rounds WHERE target_run_id = ?)",
    "rounds WHERE target_run_id = ?",
    "builds WHERE target_run_id = ? AND failure IS NOT NULL",
    "work WHERE target_run_id = ?",
    "tallies WHERE target_run_id = ?",
)
sqlite3.register_converter("JSON", json.loads)


class Journal:
    def __init__(self, *, copy: bool = False) -> None:
        """`copy`: work on one in memory, so that no file is made, upgraded or changed."""
        self._path = home() / JOURNAL_FILES[0]
        self._lock = threading.RLock()
        options: dict[str, Any] = {"timeout": 60, "isolation_level": None, "check_same_thread": False}
        if not copy:
            home().mkdir(parents=True, exist_ok=True)
        with self._using():
            where = ":memory:" if copy else self._path
            self._db = sqlite3.connect(where, detect_types=sqlite3.PARSE_DECLTYPES, **options)
            if copy and self._path.is_file():
                with closing(open_read_only(self._path)) as stored:
                    stored.backup(self._db)
            (migrate_copy if copy else migrate)(self._db, self._path)
        # A sync for every round would disturb the next one, and cost more than the round.
        self.sql("PRAGMA journal_mode = WAL")
        self.sql("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._db.close()

    def sql(self, statement: str, *values: object) -> list[Any]:
        with self._using():
            return list(self._db.execute(statement, [storable(value) for value in values]))

    def generation(self, key: str, *, advance: bool) -> int:
        """How many times these measurements were begun afresh, or were dropped."""
        number = int(self.sql("SELECT coalesce(max(number), 0) FROM generations WHERE key = ?", key)[0][0])
        while self.tallies(digest(key, number), "dropped"):  # the digest is a target_run_id
            number += 1
        if not advance:
            return number
        later = "(key) DO UPDATE SET number = max(number + 1, excluded.number)"
        self._insert("generations", key, number + 1, otherwise=later)
        return self.generation(key, advance=False)

    def begin_run(self, run: StoredRun) -> None:
        news = ", ".join(f"{name} = excluded.{name}" for name in ("at", "command", "folder", "good", "bad"))
        run = run._replace(title=hide(run.title))
        self._insert("runs", *run, otherwise=f"(id) DO UPDATE SET {news}")

    def note_work(self, target_run_id: str, work: Work) -> None:
        self._insert("work", target_run_id, work._asdict())

    def work(self) -> dict[str, Work]:
        return {target_run_id: Work(**fields) for target_run_id, fields in self.sql("SELECT * FROM work")}

    def finish_run(self, run_id: str, result: str) -> None:
        self.sql("UPDATE runs SET result = ? WHERE id = ?", result, run_id)

    def runs(self) -> list[StoredRun]:
        # As bytes, or one result that is no longer UTF-8 would fail the whole query.
        columns = "id, at, title, target_run_ids, CAST(result AS BLOB), command, folder, good, bad"
        rows = self.sql(f"SELECT {columns} FROM runs ORDER BY at, rowid")
        return [
            StoredRun(run, at, title, json.loads(ids), result and result.decode(errors="replace"), *rest)
            for run, at, title, ids, result, *rest in rows
        ]

    def drop_run(self, run_id: str, target_run_ids: Iterable[str]) -> None:
        """With all that was measured under those ids. The times of finished builds stay, for forecasts."""
        with self._using(), self._db:
            self.sql("BEGIN IMMEDIATE")
            self.sql("DELETE FROM runs WHERE id = ?", run_id)
            self.sql("DELETE FROM answers WHERE experiment = ?", run_id)
            self.sql("DELETE FROM passes WHERE watch = ?", run_id)
            for target_run_id in target_run_ids:
                for rows in _ROWS_OF_A_TARGET_RUN:
                    self.sql(f"DELETE FROM {rows}", target_run_id)
                # The answers of an experiment with no round cannot be traced, so the id is never used again.
                self.tally(target_run_id, "dropped", "", 1)
        with suppress(MachineFailure):  # it only gives the space back, and needs some to do so
            self.sql("VACUUM")

    def add_build(self, outcome: BuildOutcome) -> None:
        self._insert("builds", *outcome._replace(failure=hide_within(outcome.failure), log=hide(outcome.log)))

    def last_failure(self, build_key: str, setup_digest: str, tree: str) -> Broken | None:
        """Unless the tree has built since."""
        where = "build_key IN (?, ?) AND tree = ? ORDER BY rowid"
        rows = self.sql(f"SELECT failure, log FROM builds WHERE {where}", build_key, setup_digest, tree)
        return Broken(*rows[-1]) if rows and rows[-1][0] else None

    def build_seconds(self, build_key: str) -> dict[str, float]:
        """Return how long the latest build of each tree took."""
        return dict(
            self.sql("SELECT tree, seconds FROM builds WHERE build_key = ? ORDER BY rowid", build_key)
        )

    def build_count(self, target_run_id: str) -> int:
        distinct = "SELECT DISTINCT build_key, tree FROM builds WHERE target_run_id = ?"
        return len(self.sql(distinct, target_run_id))

    def launch_count(self, target_run_id: str) -> int:
        query = f"SELECT count(*) FROM {LAUNCHES} WHERE target_run_id = ?"
        return int(self.sql(query, target_run_id)[0][0])

    def launches_by_args(self, target_run_id: str, settings_keys: Collection[str]) -> list[Any]:
        """Return each list of further arguments, with counts of all its launches and the confirming ones."""
        where = "target_run_id = ? AND settings_key IN (SELECT value FROM json_each(?)) AND args != '[]'"
        query = f"SELECT args, count(*), sum(purpose = 'confirm') FROM {LAUNCHES} WHERE {where}"
        return self.sql(f"{query} GROUP BY args ORDER BY 3 DESC, 2 DESC", target_run_id, list(settings_keys))

    def launch_times(self, target_run_id: str) -> tuple[str, str] | None:
        """Of the first and the last."""
        query = f"SELECT min(at), max(at) FROM {LAUNCHES} WHERE target_run_id = ?"
        [(first, last)] = self.sql(query, target_run_id)
        return (first, last) if first else None

    def rename_key(self, old: str, new: str) -> None:
        self.sql("UPDATE builds SET build_key = ? WHERE build_key = ? AND failure IS NULL", new, old)
        for table in ("builds", "rounds"):
            self.sql(f"UPDATE {table} SET settings_key = ? WHERE settings_key = ?", new, old)

    def answer(self, question: Question) -> Any:
        rows = self.sql(f"SELECT answer FROM answers WHERE {_ASKED}", *question)
        return json.loads(rows[0][0]) if rows else None

    def add_answer(self, question: Question, answer: object) -> None:
        self._insert("answers", *question, json.dumps(hide_within(answer)))

    def round(self, question: Question) -> list[Launch]:
        query = f"SELECT launches.* FROM {LAUNCHES} WHERE {_ASKED} ORDER BY position"
        return [Launch(*fields) for _round, _position, *fields in self.sql(query, *question)]

    def last_round(self, target_run_id: str) -> int:
        """Return the id of its latest round, or 0 if it has none."""
        query = "SELECT coalesce(max(id), 0) FROM rounds WHERE target_run_id = ?"
        return int(self.sql(query, target_run_id)[0][0])

    def rounds(self, experiment: str, last_round: int) -> list[list[Launch]]:
        """Return the experiment's rounds up to that id, oldest first."""
        where = "experiment = ? AND rounds.id <= ? ORDER BY rounds.id, position"
        rounds: dict[int, list[Launch]] = {}
        for row in self.sql(f"SELECT launches.* FROM {LAUNCHES} WHERE {where}", experiment, last_round):
            round_id, _position, *fields = row
            rounds.setdefault(round_id, []).append(Launch(*fields))
        return list(rounds.values())

    def add_round(self, keys: Sequence[str], asked: Question, purpose: str, launches: list[Launch]) -> None:
        """`keys`: the target run's id and the settings key. Half a round is never kept."""
        with self._using(), self._db:
            self.sql("BEGIN IMMEDIATE")
            self._insert("rounds", None, *keys, *asked, purpose)
            [(round_id,)] = self.sql(f"SELECT id FROM rounds WHERE {_ASKED}", *asked)
            for position, launch in enumerate(launches, 1):
                fields = vars(launch) | {"args": without_secrets(launch.args)}
                fields |= hide_within({name: fields[name] for name in ("settings", "failure", "log")})
                self._insert("launches", round_id, position, *fields.values())

    def copy_rounds(self, source: str, purpose: str, keys: Sequence[str], experiment: str) -> None:
        """Give `experiment` the first rounds that `source` has for a purpose, up to one that differs."""
        query = "SELECT question, serial FROM rounds WHERE experiment = ? AND purpose = ? ORDER BY id"
        kinds = set()
        for text, serial in self.sql(query, source, purpose):
            launches = self.round(Question(source, text, serial))
            kinds |= {(text, tuple(launch.args)) for launch in launches}
            if len(kinds) > 1:
                break
            self.add_round(keys, Question(experiment, text, serial), purpose, launches)

    def add_trial(self, experiment: str, terms: dict[str, object]) -> None:
        self._insert("trials", experiment, terms)

    def trials(self, experiment: str) -> list[dict[str, Any]]:
        rows = self.sql("SELECT terms FROM trials WHERE experiment = ? ORDER BY rowid", experiment)
        return [json.loads(terms) for (terms,) in rows]

    def mark(self, target_run_id: str, kind: str, *, is_open: bool) -> None:
        """Note that a kind of work has begun, or that it has ended."""
        if is_open != self.is_marked(target_run_id, kind):
            anew = "(target_run_id, kind, name) DO UPDATE SET amount = excluded.amount"
            self._insert("tallies", target_run_id, kind, "open", int(is_open), otherwise=anew)

    def is_marked(self, target_run_id: str, kind: str) -> bool:
        return self.tallies(target_run_id, kind).get("open", 0) > 0

    def tally(self, target_run_id: str, kind: str, name: str, amount: float) -> None:
        more = "(target_run_id, kind, name) DO UPDATE SET amount = amount + excluded.amount"
        self._insert("tallies", target_run_id, kind, name, amount, otherwise=more)

    def tallies(self, target_run_id: str, kind: str) -> dict[str, float]:
        where = "target_run_id = ? AND kind = ?"
        return dict(self.sql(f"SELECT name, amount FROM tallies WHERE {where}", target_run_id, kind))

    def _insert(self, table: str, *values: object, otherwise: str = "DO NOTHING") -> None:
        marks = ", ".join("?" * len(values))
        self.sql(f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT {otherwise}", *values)

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            fix = (
                " `perfbisect clean` sets it aside, so that a new one starts. Finished runs stay in "
                f"{home() / 'runs'}, and `perfbisect report FOLDER` shows each."
            ) * _means_damage(error)
            raise MachineFailure(f"Cannot use the journal {self._path}: {error}.{fix}") from error


def is_damaged(*, read_only: bool) -> bool:
    if not (path := home() / JOURNAL_FILES[0]).is_file():
        return False
    try:
        with closing(open_read_only(path) if read_only else sqlite3.connect(path)) as db:
            return bool(db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",))
    except sqlite3.DatabaseError as error:
        return _means_damage(error)


def _means_damage(error: sqlite3.DatabaseError) -> bool:
    """Its subclasses stand for a full disk, a lock or a bug."""
    return type(error) is sqlite3.DatabaseError
