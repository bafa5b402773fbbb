"""The answers that journals up to version 5 replayed become the typed rows of version 6."""

import json
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from perfbisect.errors import FailureKind
from perfbisect.journal import schema
from perfbisect.journal.journal import BuiltVariant, Experiment, Journal
from perfbisect.search.records import Trial
from perfbisect.system.home import home
from tests.journal.test_migration import KILLED_AT, sql
from tests.release.scene import HERE

EXPERIMENT = Experiment("experiment", "target run", "settings")
TABLES = ("runs", "rounds", "launches", "trials", "variants", "remembered", "builds", "passes")


class OldJournal:
    """Writes one experiment into a journal of version 5."""

    def __init__(self):
        home().mkdir()
        with closing(sqlite3.connect(home() / "journal.sqlite")) as db, db:
            schema._reach_version_4(db, 0)
            db.execute("PRAGMA user_version = 5")
        self.rounds = 0

    def answer(self, question, value, serial=1):
        sql("INSERT INTO answers VALUES (?, ?, ?, ?)", EXPERIMENT.id, question, serial, json.dumps(value))

    def trial(self, before, after, metric="speed"):
        terms = {"before": before, "after": after, "metric": metric, "scale": 0.01, "alpha": 0.006}
        sql("INSERT INTO trials VALUES (?, ?)", EXPERIMENT.id, json.dumps(terms))

    def round(self, purpose, *variants, args=(), settings=None, failure=None):
        self.rounds += 1
        owners = EXPERIMENT.target_run_id, EXPERIMENT.settings_key, EXPERIMENT.id
        sql("INSERT INTO rounds VALUES (?, ?, ?, ?, '', ?, ?)", self.rounds, *owners, self.rounds, purpose)
        for position, variant in enumerate(variants, 1):
            sql(
                "INSERT INTO launches VALUES (?, ?, ?, 'sha', 'machine', ?, 'at', 1, '{}', ?, ?, '')",
                *(self.rounds, position, variant, json.dumps(args), json.dumps(settings or {}), failure),
            )


@pytest.fixture
def old():
    return OldJournal()


def upgraded(read):
    with closing(Journal()) as journal:
        return read(journal, EXPERIMENT)


def trials_of_rounds():
    return [stored.trial_id for stored in upgraded(Journal.rounds)]


def abandoned_trials():
    return [Trial(**terms).is_abandoned for terms in upgraded(Journal.trials).values()]


def test_builds_keep_their_failures_their_equals_and_their_assets(old):
    old.answer("build a b", [None, None])
    old.answer("identical a b", False)
    old.answer("build c", [["the build exited with status 1", "no such header"]])
    old.answer("build d", [None])
    old.answer("identical d a", True)
    old.answer("asset b", "b.zip")
    assert upgraded(Journal.variants) == [
        BuiltVariant("a"),
        BuiltVariant("b", asset="b.zip"),
        BuiltVariant("c", failure="the build exited with status 1", log="no such header"),
        BuiltVariant("d", same_as="a"),
    ]


def test_choices_and_outputs_stay_and_the_old_searchs_own_answers_go(old):
    old.answer("choice", "the cell")
    old.answer("cheap", False)
    old.answer("launch", "first")
    old.answer("launch", "second", serial=2)
    old.answer("is output 0123", True)
    old.answer("pick a b 9", "c")
    Journal().close()
    assert {name: json.loads(value) for name, value in sql("SELECT name, value FROM remembered")} == {
        "choice": "the cell",
        "builds are cheap": False,
        "launch 1": "first",
        "launch 2": "second",
        "is output 0123": True,
    }


def test_the_only_trial_of_a_pair_gets_its_block_and_its_rounds(old):
    old.round("search", "a", "b")
    old.trial("a", "b")
    old.answer("order a b a b", ["b", "a", "a", "b"])
    for variant in "baab":
        old.round("confirm", variant)
    old.round("confirm", "b", "a")
    old.trial("b", "c")
    old.answer("order b c b c", ["b", "c", "c", "b"])
    old.round("confirm", "b")

    assert trials_of_rounds() == [None, 1, 1, 1, 1, 1, 2]
    assert [terms["block"] for terms in upgraded(Journal.trials).values()] == [list("baab"), list("bccb")]
    assert abandoned_trials() == [False, False]


def test_rounds_that_may_be_older_than_a_trial_count_for_none(old):
    old.trial("a", "b")
    old.round("confirm", "a", "b")
    old.trial("a", "b", metric="time")
    old.round("confirm", "a", "b")
    assert trials_of_rounds() == [None, None]
    assert abandoned_trials() == [True, True]


def test_a_block_that_lacks_a_launch_counts_for_no_trial(old):
    old.trial("a", "b")
    old.answer("order a b a b", ["b", "a", "a", "b"])
    for variant in "bab":
        old.round("confirm", variant)
    old.round("confirm", "a", "b")
    assert trials_of_rounds() == [None] * 4
    assert "block" not in upgraded(Journal.trials)[1]
    assert abandoned_trials() == [True]


def test_only_arguments_beyond_a_variants_own_make_a_round_short(old):
    old.round("search", "a", "b", args=["-r", "1"])
    old.round("compare", "a-cell", args=["-t", "4"])
    old.round("search", "a-cell", args=["-t", "4", "-r", "1"])
    assert [stored.is_short for stored in upgraded(Journal.rounds)] == [True, False, True]


def test_launches_get_their_failed_attempts_their_kind_of_failure_and_their_row_notes(old):
    old.round("search", "a", settings={"threads": "4", "zero row idle": "", "identity of row x": "marks"})
    old.round("search", "a")
    old.answer("retried", [["a", "it crashed"], ["a", "it crashed again"]], serial=2)
    old.round("search", "b", failure="it passed its time limit of 15 s")
    old.round("search", "c", failure="it crashed")

    noted, retried, hung, crashed = (stored.launches[0] for stored in upgraded(Journal.rounds))

    assert noted.settings == {"threads": "4"}
    assert noted.row_notes == {"zeros": ["idle"], "identities": {"x": "marks"}}
    assert (noted.failed_attempts, retried.failed_attempts) == ([], ["it crashed", "it crashed again"])
    assert retried.failure_kind is None
    assert (hung.failure_kind, crashed.failure_kind) == (FailureKind.TIME_LIMIT, FailureKind.FAILED)


def unpack(release):
    for file in home().glob("journal.sqlite*"):
        file.unlink()
    with tarfile.open(HERE / release / "home.tar.gz") as archive:
        archive.extractall(home(), filter="data")


def contents():
    return {table: sql(f"SELECT * FROM {table}") for table in TABLES}


@pytest.mark.parametrize("release", ["66031b0", "6fc568c"])
def test_every_confirming_round_of_a_release_finds_its_trial(release):
    unpack(release)
    Journal().close()
    assert sql("SELECT DISTINCT purpose = 'confirm', trial IS NOT NULL FROM rounds ORDER BY 1") == [
        (0, 0),
        (1, 1),
    ]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE rounds SET trial",
        "DROP TABLE answers",
        "DROP TABLE rounds",
        "INSERT INTO variants",
        "PRAGMA user_version = 7",
    ],
)
@pytest.mark.parametrize("release", ["6fc568c", "66031b0"])
@pytest.mark.slow(keep=2)
def test_a_kill_leaves_version_5_whole_and_the_next_command_finishes(release, statement):
    unpack(release)
    Journal().close()
    undisturbed = contents()
    unpack(release)

    assert subprocess.run([sys.executable, "-c", KILLED_AT, statement]).returncode == -signal.SIGKILL

    assert sql("PRAGMA user_version") == [(5,)] and sql("SELECT * FROM answers")
    Journal().close()
    assert contents() == undisturbed and sql("PRAGMA integrity_check") == [("ok",)]
