"""The rows that the journal holds, and the reading and writing of them."""

import json
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from perfbisect.digest import digest
from perfbisect.errors import Broken, FailureKind, MachineFailure
from perfbisect.journal.schema import migrate, migrate_copy, storable
from perfbisect.series import Pass
from perfbisect.system.home import JOURNAL_FILES, home, open_read_only
from perfbisect.system.secrets import hide, hide_within, without_secrets

if TYPE_CHECKING:
    from pandas import DataFrame


LAUNCHES = "rounds JOIN launches ON round = rounds.id"
_EXPERIMENTS_OF_A_TARGET_RUN = "(SELECT experiment FROM rounds WHERE target_run_id = ?)"
_ROWS_OF_A_TARGET_RUN = (
    "remembered WHERE owner = ?",
    f"remembered WHERE owner IN {_EXPERIMENTS_OF_A_TARGET_RUN}",
    f"variants WHERE experiment IN {_EXPERIMENTS_OF_A_TARGET_RUN}",
    f"trials WHERE experiment IN {_EXPERIMENTS_OF_A_TARGET_RUN}",
    "launches WHERE round IN (SELECT id FROM rounds WHERE target_run_id = ?)",
    "rounds WHERE target_run_id = ?",
    "builds WHERE target_run_id = ? AND failure IS NOT NULL",
    "work WHERE target_run_id = ?",
    "tallies WHERE target_run_id = ?",
)
_READING_COLUMNS = ("target", "round", "order", "purpose", "commit", "args", "metric", "value", "unit", "at")

sqlite3.register_converter("JSON", json.loads)


class Experiment(NamedTuple):
    """The rounds that one target of a run launches about one topic."""

    id: str  # A digest of the topic, and of all that could change a launch.
    target_run_id: str
    settings_key: str


@dataclass(frozen=True)
class Launch:
    """One run of a workload on a build. The fields are in the order of the columns."""

    variant: str
    commit: str
    machine: str | None  # A journal of version 1 did not always say.
    args: Sequence[str]
    at: str
    seconds: float = 0
    metrics: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # See `Value.stored`.
    settings: Mapping[str, str] = field(default_factory=dict)
    failure: str | None = None
    log: str = ""
    failure_kind: FailureKind | None = None
    failed_attempts: Sequence[str] = ()  # Why each attempt failed that came before one that worked.
    row_notes: Mapping[str, Any] = field(default_factory=dict)  # See `RowNotes.stored`.
    output: str = ""  # An output check has computed this.


class Conditions(NamedTuple):
    """How a round's launches shared the machine, with each other and with other work."""

    in_turns: bool = False
    own_work: float = 0  # The CPU seconds that the launches took.
    other_work: float = 0  # The CPU seconds that other programs took meanwhile.
    seconds: float = 0  # How long the round took, with any waiting.


@dataclass(frozen=True)
class StoredRound:
    launches: Sequence[Launch]  # They are in the order in which they ran.
    purpose: str
    trial_id: int | None = None
    is_short: bool = False
    id: int = 0  # It rises from round to round, and is 0 until the round is stored.
    conditions: Conditions = field(default_factory=Conditions)


class BuiltVariant(NamedTuple):
    """What came of building one variant of an experiment. It outlasts the build's own files."""

    variant: str
    failure: str | None = None
    log: str = ""
    same_as: str | None = None  # An earlier variant that is provably the same program.
    asset: str = ""  # The name that a published build has.


class BuildOutcome(NamedTuple):
    """One run of the compiler, or one download."""

    target_run_id: str
    settings_key: str
    build_key: str
    tree: str
    commit: str
    seconds: float
    failure: str | None = None
    log: str = ""


class Work(NamedTuple):
    """The size of one launch, for forecasts."""

    command: str  # This is a digest.
    tokens: Mapping[str, int]  # They are summed over all tests and repetitions, for pp and for tg.
    model_bytes: int  # It is 0 where the size is not known.


class StoredRun(NamedTuple):
    id: str
    at: str
    title: str
    target_run_ids: dict[str, str]  # The keys are the targets' names.
    result: str | None
    command: str | None  # It is as it was given, without secrets.
    folder: str | None  # The command was given there.
    good: str | None = None  # These are the commits that the command's versions named then.
    bad: str | None = None


def now() -> str:
    """Return the time in the form in which the journal stores it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


class Journal:
    """The open database, upgraded if it was older. It is safe to share between threads."""

    def __init__(self, *, copy: bool = False) -> None:
        """Open it. With `copy`, work on a copy in memory, so that no file is made, upgraded or changed."""
        self._path = home() / JOURNAL_FILES[0]
        self._lock = threading.RLock()
        if not copy:
            home().mkdir(parents=True, exist_ok=True)
        with self._using():
            self._db = sqlite3.connect(
                ":memory:" if copy else self._path,
                detect_types=sqlite3.PARSE_DECLTYPES,
                timeout=60,
                isolation_level=None,
                check_same_thread=False,
            )
            if copy:
                self._fill_copy()
            else:
                migrate(self._db, self._path)
        # A sync for every round would disturb the next one, and cost more than the round.
        self.sql("PRAGMA journal_mode = WAL")
        self.sql("PRAGMA synchronous = NORMAL")

    def close(self) -> None:
        self._db.close()

    def sql(self, statement: str, *values: object) -> list[Any]:
        """Run one statement, and return its rows."""
        with self._using():
            return list(self._db.execute(statement, [storable(value) for value in values]))

    # Runs

    def begin_run(self, run: StoredRun) -> None:
        """Store a run. One that is there already keeps its result."""
        news = ", ".join(f"{name} = excluded.{name}" for name in ("at", "command", "folder", "good", "bad"))
        self._insert("runs", *run._replace(title=hide(run.title)), otherwise=f"(id) DO UPDATE SET {news}")

    def finish_run(self, run_id: str, result: str) -> None:
        self.sql("UPDATE runs SET result = ? WHERE id = ?", result, run_id)

    def runs(self) -> list[StoredRun]:
        """Return every run, oldest first."""
        # The result is read as bytes, or one that is no longer UTF-8 would fail the whole query.
        columns = "id, at, title, target_run_ids, CAST(result AS BLOB), command, folder, good, bad"
        runs = []
        for run_id, at, title, ids, raw, *rest in self.sql(f"SELECT {columns} FROM runs ORDER BY at, rowid"):
            result = raw.decode(errors="replace") if raw else None
            runs.append(StoredRun(run_id, at, title, json.loads(ids), result, *rest))
        return runs

    def drop_run(self, run_id: str, target_run_ids: Iterable[str]) -> None:
        """Delete a run, with all that was measured under those ids. Builds' times stay, for forecasts."""
        with self._transaction():
            self.sql("DELETE FROM runs WHERE id = ?", run_id)
            self.sql("DELETE FROM remembered WHERE owner = ?", run_id)
            self.sql("DELETE FROM passes WHERE watch = ?", run_id)
            for target_run_id in target_run_ids:
                for rows in _ROWS_OF_A_TARGET_RUN:
                    self.sql(f"DELETE FROM {rows}", target_run_id)
                # The rows of an experiment with no round cannot be traced, so the id is never used again.
                self.tally(target_run_id, "dropped", "", 1)
        # This only gives the space back, and it needs some to do so.
        with suppress(MachineFailure):
            self.sql("VACUUM")

    def generation(self, key: str, *, advance: bool) -> int:
        """Return how often these measurements were begun anew or dropped. `advance` adds one more time."""
        [(stored,)] = self.sql("SELECT coalesce(max(number), 0) FROM generations WHERE key = ?", key)
        number = int(stored)
        while self.tallies(digest(key, number), "dropped"):  # The digest is a target run's id.
            number += 1
        if not advance:
            return number
        later = "(key) DO UPDATE SET number = max(number + 1, excluded.number)"
        self._insert("generations", key, number + 1, otherwise=later)
        return self.generation(key, advance=False)

    def note_work(self, target_run_id: str, work: Work) -> None:
        self._insert("work", target_run_id, work._asdict())

    def work(self) -> dict[str, Work]:
        """Return the size of a launch in each target run."""
        return {target_run_id: Work(**fields) for target_run_id, fields in self.sql("SELECT * FROM work")}

    # Builds

    def add_build(self, outcome: BuildOutcome) -> None:
        self._insert("builds", *outcome._replace(failure=hide_within(outcome.failure), log=hide(outcome.log)))

    def last_failure(self, build_key: str, failure_key: str, tree: str) -> Broken | None:
        """Return why the tree last failed to build, or None if it never has or has built since."""
        query = "SELECT failure, log FROM builds WHERE build_key IN (?, ?) AND tree = ? ORDER BY rowid"
        rows = self.sql(query, build_key, failure_key, tree)
        if not rows:
            return None
        failure, log = rows[-1]
        return Broken(failure, log) if failure else None

    def build_seconds(self, build_key: str) -> dict[str, float]:
        """Return how long the latest build of each tree took."""
        query = "SELECT tree, seconds FROM builds WHERE build_key = ? ORDER BY rowid"
        return dict(self.sql(query, build_key))

    def finished_builds(self, settings_key: str) -> list[BuildOutcome]:
        """Return those that worked, oldest first. A lean build's time includes that of adding code to it."""
        names = "target_run_id, settings_key, build_key, tree, sha"
        rows = self.sql(
            f"SELECT {names}, sum(seconds) FROM builds WHERE settings_key = ? AND failure IS NULL "
            f"GROUP BY {names} ORDER BY min(rowid)",
            settings_key,
        )
        return [BuildOutcome(*row) for row in rows]

    def build_count(self, target_run_id: str) -> int:
        query = "SELECT DISTINCT build_key, tree FROM builds WHERE target_run_id = ?"
        return len(self.sql(query, target_run_id))

    def rename_key(self, old: str, new: str) -> None:
        """Migrate a settings key of version 1, which can only be worked out once its clone is at hand."""
        for table in ("builds", "rounds"):
            self.sql(f"UPDATE {table} SET settings_key = ? WHERE settings_key = ?", new, old)

    # Experiments

    def add_variant(self, experiment: Experiment, built: BuiltVariant) -> None:
        hidden = built._replace(failure=hide_within(built.failure), log=hide(built.log))
        self._insert("variants", experiment.id, *hidden)

    def variants(self, experiment: Experiment) -> list[BuiltVariant]:
        """Return what came of building each of its variants, oldest first."""
        rows = self.sql("SELECT * FROM variants WHERE experiment = ? ORDER BY rowid", experiment.id)
        return [BuiltVariant(*fields) for _experiment, *fields in rows]

    def add_trial(self, experiment: Experiment, terms: Mapping[str, object]) -> int:
        """Store the terms of a confirmation, and return its id."""
        with self._transaction():
            return self._insert("trials", None, experiment.id, dict(terms))

    def trials(self, experiment: Experiment) -> dict[int, dict[str, Any]]:
        """Return the terms of each of its confirmations by id, oldest first."""
        rows = self.sql("SELECT id, terms FROM trials WHERE experiment = ? ORDER BY id", experiment.id)
        return {trial_id: json.loads(terms) for trial_id, terms in rows}

    def add_round(self, experiment: Experiment, new: StoredRound) -> None:
        """Store a round with its launches. Half a round is never kept."""
        owners = experiment.target_run_id, experiment.settings_key, experiment.id
        with self._transaction():
            round_id = self._insert("rounds", None, *owners, new.purpose, new.trial_id, new.is_short)
            for position, launch in enumerate(new.launches, 1):
                self._insert("launches", round_id, position, *_launch_fields(launch))
            self._insert("remembered", experiment.id, f"round {round_id}", new.conditions._asdict())

    def rounds(self, experiment: Experiment) -> list[StoredRound]:
        """Return its rounds, oldest first."""
        launches: dict[int, list[Launch]] = {}
        query = f"SELECT launches.* FROM {LAUNCHES} WHERE experiment = ? ORDER BY round, position"
        for round_id, _position, *fields in self.sql(query, experiment.id):
            launches.setdefault(round_id, []).append(_launch_from(fields))
        query = "SELECT id, purpose, trial, is_short FROM rounds WHERE experiment = ? ORDER BY id"
        rounds = []
        for round_id, purpose, trial_id, is_short in self.sql(query, experiment.id):
            own = launches.get(round_id, [])
            conditions = Conditions(**self.recall(experiment.id, f"round {round_id}") or {})
            rounds.append(StoredRound(own, purpose, trial_id, bool(is_short), round_id, conditions))
        return rounds

    def last_round(self, target_run_id: str) -> int:
        """Return the id of its latest round, or 0 if it has none."""
        query = "SELECT coalesce(max(id), 0) FROM rounds WHERE target_run_id = ?"
        [(round_id,)] = self.sql(query, target_run_id)
        return int(round_id)

    def launch_count(self, target_run_id: str) -> int:
        [(count,)] = self.sql(f"SELECT count(*) FROM {LAUNCHES} WHERE target_run_id = ?", target_run_id)
        return int(count)

    def launches_by_args(self, target_run_id: str, settings_keys: Collection[str]) -> list[Any]:
        """Return each list of further arguments, with counts of all its launches and the confirming ones."""
        return self.sql(
            f"SELECT args, count(*), sum(purpose = 'confirm') FROM {LAUNCHES} "
            "WHERE target_run_id = ? AND settings_key IN (SELECT value FROM json_each(?)) AND args != '[]' "
            "GROUP BY args ORDER BY 3 DESC, 2 DESC",
            target_run_id,
            list(settings_keys),
        )

    def latest_launches(
        self, settings_key: str, machine: str, alike: Sequence[str], commits: Sequence[str]
    ) -> "DataFrame":
        """Return the launches that worked in this machine's latest target run.

        One of the target runs `alike` is preferred, and then one that launched any of `commits`.
        """
        from pandas import DataFrame  # It is slow to import, and only a plan comes here.

        columns = ["target_run_id", "experiment", "sha", "purpose", "seconds", "args", "metrics"]
        rows = self.sql(
            f"SELECT {', '.join(columns)} FROM {LAUNCHES} "
            "WHERE settings_key = ? AND coalesce(machine = ?, 1) AND failure IS NULL ORDER BY round",
            settings_key,
            machine,
        )
        launches = DataFrame(rows, columns=columns)
        best = launches
        for column, values in (("target_run_id", alike), ("sha", commits)):
            closer = best[best[column].isin(values)]
            if not closer.empty:
                best = closer
        latest = best["target_run_id"].tail(1)
        return launches[launches["target_run_id"].isin(latest)]

    def launch_times(self, target_run_id: str) -> tuple[str, str] | None:
        """Return the times of its first and its last launch, or None if it has none."""
        query = f"SELECT min(at), max(at) FROM {LAUNCHES} WHERE target_run_id = ?"
        [(first, last)] = self.sql(query, target_run_id)
        return (first, last) if first else None

    # Single values

    def remember(self, owner: str, name: str, value: object) -> None:
        """Store a choice that must not flip, or a costly output. The first value under a name stays."""
        self._insert("remembered", owner, name, json.dumps(hide_within(value)))

    def recall(self, owner: str, name: str) -> Any:
        """Return the value that was remembered, or None."""
        rows = self.sql("SELECT value FROM remembered WHERE owner = ? AND name = ?", owner, name)
        return json.loads(rows[0][0]) if rows else None

    def mark(self, target_run_id: str, kind: str, *, is_open: bool) -> None:
        """Note that a kind of work has begun, or that it has ended."""
        if is_open != self.is_marked(target_run_id, kind):
            anew = "(target_run_id, kind, name) DO UPDATE SET amount = excluded.amount"
            self._insert("tallies", target_run_id, kind, "open", int(is_open), otherwise=anew)

    def is_marked(self, target_run_id: str, kind: str) -> bool:
        return self.tallies(target_run_id, kind).get("open", 0) > 0

    def tally(self, target_run_id: str, kind: str, name: str, amount: float) -> None:
        """Add to a sum, such as the seconds spent building."""
        more = "(target_run_id, kind, name) DO UPDATE SET amount = amount + excluded.amount"
        self._insert("tallies", target_run_id, kind, name, amount, otherwise=more)

    def tallies(self, target_run_id: str, kind: str) -> dict[str, float]:
        query = "SELECT name, amount FROM tallies WHERE target_run_id = ? AND kind = ?"
        return dict(self.sql(query, target_run_id, kind))

    def _fill_copy(self) -> None:
        if self._path.is_file():
            with closing(open_read_only(self._path)) as stored:
                stored.backup(self._db)
        migrate_copy(self._db, self._path)

    def _insert(self, table: str, *values: object, otherwise: str = "DO NOTHING") -> int:
        """Add a row, and return its id."""
        marks = ", ".join("?" * len(values))
        statement = f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT {otherwise}"
        with self._using():
            cursor = self._db.execute(statement, [storable(value) for value in values])
        return cursor.lastrowid or 0

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._using(), self._db:
            self.sql("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.DatabaseError as error:
            fix = None
            if _means_damage(error):
                fix = (
                    "`perfbisect clean` sets it aside, so that a new one starts. Finished runs stay in "
                    f"{home() / 'runs'}, and `perfbisect report FOLDER` shows each."
                )
            raise MachineFailure(f"Cannot use the journal {self._path}: {error}.", fix) from error


@dataclass(frozen=True)
class Passes:
    """The passes of one watch."""

    journal: Journal
    watch: str

    def read(self) -> list[Pass]:
        """Return them, oldest first."""
        rows = self.journal.sql("SELECT id, record FROM passes WHERE watch = ? ORDER BY id", self.watch)
        try:
            return [Pass.model_validate_json(text).model_copy(update={"number": row}) for row, text in rows]
        except ValueError as error:
            raise MachineFailure(
                f"The journal's record of this watch is damaged. `perfbisect clean --run {self.watch}` "
                "forgets it, and --base then says where to start again."
            ) from error

    def of_other_watches(self) -> Iterator[tuple[str, list[Pass]]]:
        """Yield the name and the passes of each other watch."""
        for (name,) in self.journal.sql("SELECT DISTINCT watch FROM passes WHERE watch != ?", self.watch):
            with suppress(MachineFailure):  # A damaged record stops only its own watch.
                yield name, Passes(self.journal, name).read()

    def write(self, record: Pass) -> None:
        """Store a pass, or replace it. A new one is given its number."""
        text = hide_within(record).model_dump_json()
        self.journal.sql(
            "INSERT OR REPLACE INTO passes VALUES (?, ?, ?)", record.number or None, self.watch, text
        )
        if not record.number:
            [(record.number,)] = self.journal.sql("SELECT last_insert_rowid()")


def readings(journal: Journal, run_id: str, *, with_endings: bool = False) -> list[tuple[object, ...]]:
    """Return the table of launches.csv: a header, and a row for each metric of each launch of a run.

    `with_endings` adds a row for each launch that says whether it failed.
    """
    launches = journal.sql(
        "SELECT key, round, position, purpose, sha, args, metrics, launches.at, failure "
        f"FROM runs, json_each(target_run_ids) AS targets, {LAUNCHES} "
        "WHERE target_run_id = targets.value AND runs.id = ? ORDER BY targets.id, round, position",
        run_id,
    )
    table: list[tuple[object, ...]] = [_READING_COLUMNS]
    numbers_by_target: dict[str, dict[int, int]] = {}
    for target, round_id, position, purpose, commit, args, metrics, at, failure in launches:
        numbers = numbers_by_target.setdefault(target, {})
        number = numbers.setdefault(round_id, len(numbers) + 1)
        if with_endings:
            metrics["failed"] = (int(bool(failure)), "")
        for metric, (value, unit, *_) in metrics.items():
            table.append((target, number, position, purpose, commit, " ".join(args), metric, value, unit, at))
    return table


def is_damaged(*, read_only: bool) -> bool:
    """Return whether the journal's file fails SQLite's own check."""
    path = home() / JOURNAL_FILES[0]
    if not path.is_file():
        return False
    try:
        with closing(open_read_only(path) if read_only else sqlite3.connect(path)) as db:
            return bool(db.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",))
    except sqlite3.DatabaseError as error:
        return _means_damage(error)


def _means_damage(error: sqlite3.DatabaseError) -> bool:
    # Its subclasses stand for a full disk, a lock or a bug.
    return type(error) is sqlite3.DatabaseError


def _launch_fields(launch: Launch) -> Iterable[object]:
    """Return the values of a launch's columns, without secrets."""
    fields = vars(launch) | {"args": without_secrets(launch.args)}
    for name in ("settings", "failure", "log", "failed_attempts", "row_notes", "output"):
        if fields[name]:
            fields[name] = hide_within(fields[name])
    return fields.values()


def _launch_from(fields: list[Any]) -> Launch:
    launch = Launch(*fields)
    if launch.failure_kind:
        return replace(launch, failure_kind=FailureKind(launch.failure_kind))
    return launch
