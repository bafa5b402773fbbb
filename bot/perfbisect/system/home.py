"""Where perfbisect keeps things."""

import os
import sqlite3
from functools import cache
from pathlib import Path

from platformdirs import user_config_path, user_data_path

JOURNAL_FILES = ("journal.sqlite", "journal.sqlite-wal", "journal.sqlite-shm")


def home() -> Path:
    """Return the folder that holds all builds, models and runs. It need not exist yet."""
    chosen = os.environ.get("PERFBISECT_HOME")
    if chosen:
        return _resolved(Path(chosen).expanduser().absolute())
    return user_data_path("perfbisect", appauthor=False)


@cache
def _resolved(path: Path) -> Path:
    """Follow the links in a path only once, since a run asks for its home thousands of times."""
    return path.resolve()


def personal_config() -> Path:
    """Return the path of the config that applies when no other is found."""
    return user_config_path("perfbisect", appauthor=False) / "config.toml"


def downloads() -> Path:
    """Return the folder for the releases that are being fetched, or were when their run stopped."""
    return home() / "downloads"


def claim_folder(target_run_id: str) -> Path:
    """Return the folder that a run locks while it works on one of its targets."""
    return home() / "claims" / target_run_id


def run_folder(run_id: str) -> Path:
    """Return the folder of a run's logs, patches and reports."""
    return home() / "runs" / run_id


def open_read_only(path: Path) -> sqlite3.Connection:
    """Open the journal's database in a way that changes none of its files."""
    # With mode=ro alone, SQLite would still make or write the two files beside it.
    has_log = all(path.with_name(name).exists() for name in JOURNAL_FILES)
    option = "readonly_shm=1" if has_log else "immutable=1"
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&{option}", uri=True, timeout=60)
