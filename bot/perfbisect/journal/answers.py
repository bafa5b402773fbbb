"""The migration to version 6: it turns the answers that earlier versions replayed into typed rows.

Up to version 5, a run went on by being asked the same questions again. Each answer was stored under its
question's text, and under a serial number that counted how often the same text had been asked.
"""

import json
import sqlite3
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

# The first words of the questions that only the old search asked, or that now have rows of their own.
_NOT_REMEMBERED = {"asset", "build", "identical", "order", "pick", "precautions", "retried", "rewrites"}
# These prefixes marked the notes on a launch's rows among its settings.
_ZERO = "zero row "
_SUMMARY = "summary row "
_IDENTITY = "identity of row "


class _Answer(NamedTuple):
    question: str
    serial: int
    value: Any

    @property
    def verb(self) -> str:
        return self.question.partition(" ")[0]

    @property
    def variants(self) -> list[str]:
        return self.question.split()[1:]


class _Round(NamedTuple):
    id: int
    purpose: str
    args: dict[str, list[str]]  # Those of each variant that it launched.


def carry_over_answers(db: sqlite3.Connection) -> None:
    """Fill the tables and columns of version 6 with all that still means the same."""
    answers = _answers_by_owner(db)
    rounds = _rounds_by_experiment(db)
    for owner, own in answers.items():
        _add_variants(db, owner, own)
        _add_remembered(db, owner, own)
    for experiment, own_rounds in rounds.items():
        _mark_short_rounds(db, own_rounds)
        _add_failed_attempts(db, answers.get(experiment, []), own_rounds)
        _link_trials(db, experiment, answers.get(experiment, []), own_rounds)
    _move_row_notes(db)
    # The text is all that these launches kept of how they failed.
    db.execute(
        "UPDATE launches SET failure_kind = "
        "CASE WHEN failure LIKE '%time limit%' THEN 'time_limit' ELSE 'failed' END WHERE failure IS NOT NULL"
    )


def _answers_by_owner(db: sqlite3.Connection) -> dict[str, list[_Answer]]:
    answers = defaultdict(list)
    query = "SELECT experiment, question, serial, CAST(answer AS BLOB) FROM answers ORDER BY rowid"
    for owner, question, serial, raw in db.execute(query):
        with suppress(ValueError, TypeError):  # A damaged answer is worked out again.
            answers[owner].append(_Answer(question, serial, json.loads(raw)))
    return answers


def _rounds_by_experiment(db: sqlite3.Connection) -> dict[str, list[_Round]]:
    rounds: dict[str, list[_Round]] = defaultdict(list)
    query = (
        "SELECT experiment, round, purpose, variant, args FROM rounds JOIN launches ON round = rounds.id "
        "ORDER BY round, position"
    )
    for experiment, round_id, purpose, variant, args in db.execute(query):
        own = rounds[experiment]
        if not own or own[-1].id != round_id:
            own.append(_Round(round_id, purpose, {}))
        own[-1].args[variant] = args
    return rounds


def _add_variants(db: sqlite3.Connection, experiment: str, answers: list[_Answer]) -> None:
    failures: dict[str, list[str] | None] = {}  # Each is a reason and a log, in the order of building.
    same_as: dict[str, str] = {}
    assets: dict[str, str] = {}
    for answer in answers:
        if answer.verb == "build":
            failures.update(zip(answer.variants, answer.value, strict=False))
        elif answer.verb == "asset":
            assets[answer.variants[0]] = answer.value
        elif answer.verb == "identical" and answer.value:
            pair = [variant for variant in failures if variant in answer.variants]
            if len(pair) == 2:
                same_as.setdefault(pair[1], pair[0])
    for variant, failure in failures.items():
        reason, log = failure or (None, "")
        texts = [_as_text(reason) if reason else None, _as_text(log)]
        row = experiment, variant, *texts, same_as.get(variant), assets.get(variant, "")
        db.execute("INSERT INTO variants VALUES (?, ?, ?, ?, ?, ?)", row)


def _as_text(text: str) -> str:
    # JSON could hold a path that is not UTF-8, and SQLite's text cannot.
    return text.encode(errors="backslashreplace").decode()


def _add_remembered(db: sqlite3.Connection, owner: str, answers: list[_Answer]) -> None:
    for answer in answers:
        if answer.verb in _NOT_REMEMBERED:
            continue
        name = answer.question
        if name == "launch":  # These are the launches under a profiler.
            name = f"launch {answer.serial}"
        elif name == "cheap":
            name = "builds are cheap"
        db.execute(
            "INSERT OR IGNORE INTO remembered VALUES (?, ?, ?)", (owner, name, json.dumps(answer.value))
        )


def _mark_short_rounds(db: sqlite3.Connection, rounds: list[_Round]) -> None:
    """Mark those whose launches had arguments beyond their variant's."""
    own_args: dict[str, list[str]] = {}
    for each in rounds:
        for variant, args in each.args.items():
            # A plain commit has no arguments. Another variant's are the fewest that it was launched with.
            if variant.isalnum():
                own_args[variant] = []
            else:
                own_args[variant] = min(own_args.get(variant, args), args, key=len)
    for each in rounds:
        if any(len(args) > len(own_args[variant]) for variant, args in each.args.items()):
            db.execute("UPDATE rounds SET is_short = 1 WHERE id = ?", (each.id,))


def _add_failed_attempts(db: sqlite3.Connection, answers: list[_Answer], rounds: list[_Round]) -> None:
    attempts: dict[tuple[int, str], list[str]] = defaultdict(list)
    for answer in answers:
        if answer.verb != "retried":
            continue
        # This was asked after every round, so its serial counts the rounds, including any not stored.
        for variant, reason in answer.value:
            launched = [each.id for each in rounds[: answer.serial] if variant in each.args]
            if launched:
                attempts[launched[-1], variant].append(reason)
    for (round_id, variant), reasons in attempts.items():
        update = "UPDATE launches SET failed_attempts = ? WHERE round = ? AND variant = ?"
        db.execute(update, (json.dumps(reasons), round_id, variant))


def _link_trials(
    db: sqlite3.Connection, experiment: str, answers: list[_Answer], rounds: list[_Round]
) -> None:
    """Give each confirming round its trial, where there can be no doubt which one that is.

    A trial was stored before its first round. So if a pair has only one, all of its rounds came after it.
    Any other trial is abandoned: beginning it again without its rounds would spend its alpha twice.
    """
    trials = defaultdict(list)
    for trial_id, text in db.execute(
        "SELECT id, terms FROM trials WHERE experiment = ?", (experiment,)
    ).fetchall():
        terms = json.loads(text)
        trials[frozenset((terms["before"], terms["after"]))].append((trial_id, terms))

    confirming = [each for each in rounds if each.purpose == "confirm"]
    blocks = _blocks(answers, confirming)
    for pair, own_trials in trials.items():
        own_blocks = [block for block in blocks if set(block.order) == pair]
        linked = [each.id for each in confirming if each.args.keys() == pair]
        is_ambiguous = len(own_trials) > 1 or len(own_blocks) > 1
        if is_ambiguous or not all(block.precedes(linked) for block in own_blocks):
            for trial_id, terms in own_trials:
                _set_terms(db, trial_id, terms | {"is_abandoned": True})
            continue
        [(trial_id, terms)] = own_trials
        if own_blocks:
            [block] = own_blocks
            linked += block.round_ids
            _set_terms(db, trial_id, terms | {"block": block.order})
        db.executemany("UPDATE rounds SET trial = ? WHERE id = ?", [(trial_id, each) for each in linked])


def _set_terms(db: sqlite3.Connection, trial_id: int, terms: dict[str, Any]) -> None:
    db.execute("UPDATE trials SET terms = ? WHERE id = ?", (json.dumps(terms), trial_id))


class _Block(NamedTuple):
    """The first launches of a trial, each of which was a round by itself."""

    order: list[str]
    round_ids: list[int]
    is_in_order: bool  # Its rounds are those of `order`, as far as they go.

    def precedes(self, later_round_ids: list[int]) -> bool:
        """Return whether it is intact, and was over before any of those rounds."""
        if not (self.is_in_order and later_round_ids):
            return self.is_in_order
        return len(self.round_ids) == len(self.order) and max(self.round_ids) < min(later_round_ids)


def _blocks(answers: list[_Answer], confirming: list[_Round]) -> list[_Block]:
    """Deal the rounds of one launch out to the stored orders, which followed one another."""
    singles = [each for each in confirming if len(each.args) == 1]
    blocks = []
    is_in_order = True
    for answer in answers:
        if answer.verb != "order":
            continue
        own = singles[: len(answer.value)]
        del singles[: len(answer.value)]
        if any(variant not in each.args for variant, each in zip(answer.value, own, strict=False)):
            is_in_order = False  # Nor can the later blocks be told apart.
        blocks.append(_Block(answer.value, [each.id for each in own], is_in_order))
    return blocks


def _move_row_notes(db: sqlite3.Connection) -> None:
    for row, settings in db.execute(
        "SELECT rowid, settings FROM launches WHERE settings LIKE '% row %'"
    ).fetchall():
        plain = {}
        notes: dict[str, Any] = {}
        for key, text in settings.items():
            if key.startswith(_ZERO):
                notes.setdefault("zeros", []).append(key.removeprefix(_ZERO))
            elif key.startswith(_SUMMARY):
                notes.setdefault("summaries", []).append(key.removeprefix(_SUMMARY))
            elif key.startswith(_IDENTITY):
                notes.setdefault("identities", {})[key.removeprefix(_IDENTITY)] = text
            else:
                plain[key] = text
        update = "UPDATE launches SET settings = ?, row_notes = ? WHERE rowid = ?"
        db.execute(update, (json.dumps(plain), json.dumps(notes), row))
