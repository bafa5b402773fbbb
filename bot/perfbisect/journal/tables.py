"""The journal's launches as a pandas table. pandas is slow to import, so a bisect never comes here."""

from collections.abc import Sequence

from pandas import DataFrame

from perfbisect.journal.journal import LAUNCHES, Journal

_COLUMNS = ["target_run_id", "sha", "purpose", "seconds", "args", "metrics"]


def latest_launches(
    journal: Journal, settings_key: str, machine: str, alike: Sequence[str], commits: Sequence[str]
) -> DataFrame:
    """Return the launches that worked in this machine's latest target run.

    One of the target runs `alike` is preferred, and then one that launched any of `commits`.
    """
    rows = journal.sql(
        f"SELECT {', '.join(_COLUMNS)} FROM {LAUNCHES} "
        "WHERE settings_key = ? AND coalesce(machine = ?, 1) AND failure IS NULL ORDER BY round",
        settings_key,
        machine,
    )
    launches = DataFrame(rows, columns=_COLUMNS)
    best = launches
    for column, values in (("target_run_id", alike), ("sha", commits)):
        closer = best[best[column].isin(values)]
        if not closer.empty:
            best = closer
    latest = best["target_run_id"].tail(1)
    return launches[launches["target_run_id"].isin(latest)]
