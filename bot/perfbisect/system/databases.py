"""The files of the journal's database, and a way to read it that changes none of them."""

import sqlite3
from pathlib import Path

JOURNAL_FILES = ("journal.sqlite", "journal.sqlite-wal", "journal.sqlite-shm")


def open_read_only(path: Path) -> sqlite3.Connection:
    """With mode=ro alone, SQLite would still make or write the two files beside it."""
    has_log = all(path.with_name(name).exists() for name in JOURNAL_FILES)
    how = "readonly_shm=1" if has_log else "immutable=1"
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&{how}", uri=True, timeout=60)
