"""The journal's launches and builds as tables."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from perfbisect.journal.journal import Journal

if TYPE_CHECKING:
    from pandas import DataFrame

_LAUNCHES = "rounds JOIN launches ON round = rounds.id"


def launches_of(journal: Journal, target_run_id: str) -> "DataFrame":
    return _table(journal, "purpose, seconds", f"{_LAUNCHES} WHERE target_run_id = ?", target_run_id)


def latest_launches(journal: Journal, settings_key: str, machine: str, commits: Sequence[str]) -> "DataFrame":
    """Of the last run on this machine that launched any of `commits`, or else of its last run."""
    where = "WHERE settings_key = ? AND coalesce(machine = ?, 1) ORDER BY round"
    launches = _table(
        journal, "target_run_id, sha, purpose, seconds", f"{_LAUNCHES} {where}", settings_key, machine
    )
    nearby = launches[launches["sha"].isin(commits)]
    last = (launches if nearby.empty else nearby)["target_run_id"].tail(1)
    return launches[launches["target_run_id"].isin(last)]


def finished_builds(journal: Journal, settings_key: str) -> "DataFrame":
    """Oldest first. The time of a lean build includes that of adding kernels to it."""
    where = "WHERE settings_key = ? AND failure IS NULL ORDER BY rowid"
    steps = _table(journal, "target_run_id, build_key, tree, sha, seconds", f"builds {where}", settings_key)
    return steps.groupby(["target_run_id", "build_key", "tree", "sha"], sort=False).sum().reset_index()


def readings(journal: Journal, run_id: str) -> "DataFrame":
    """launches.csv: a row for each metric of each launch of a run."""
    targets = "runs, json_each(target_run_ids) AS targets"
    table = _table(
        journal,
        "key, round, position, purpose, sha, args, metrics, launches.at",
        f"{targets}, {_LAUNCHES} WHERE runs.id = ? AND target_run_id = value ORDER BY targets.id, 2, 3",
        run_id,
    ).rename(columns={"key": "target", "position": "order", "sha": "commit", "launches.at": "at"})
    table["round"] = table.groupby("target")["round"].transform(lambda ids: ids.factorize()[0] + 1)
    table["args"] = table["args"].map(lambda args: " ".join(json.loads(args)))
    table["metrics"] = table["metrics"].map(lambda text: [(name, *x) for name, x in json.loads(text).items()])
    table = table.explode("metrics").dropna(subset="metrics")
    for index, column in enumerate(("metric", "value", "unit")):
        table[column] = [metric[index] for metric in table["metrics"]]
    return table[["target", "round", "order", "purpose", "commit", "args", "metric", "value", "unit", "at"]]


def _table(journal: Journal, columns: str, rows: str, *values: object) -> "DataFrame":
    import pandas  # slow to import, and many commands need no table

    return pandas.DataFrame(
        journal.sql(f"SELECT {columns} FROM {rows}", *values), columns=columns.split(", ")
    )
