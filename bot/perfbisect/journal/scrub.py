"""The migration to version 5: it takes the secrets out of the journal and out of its runs' files."""

import json
import re
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from html import escape, unescape
from itertools import product
from pathlib import Path

from perfbisect.config import find_config, load_config
from perfbisect.errors import BadInput
from perfbisect.system.home import home
from perfbisect.system.ledger import owned, write_own
from perfbisect.system.secrets import hide, hide_in_bytes, hide_within, note_secrets, noting_for_a_while

# These are all but those by which runs, launches and builds are found.
_COLUMNS_OF_TEXT = {
    "runs": ("title", "result", "command"),
    "launches": ("args", "metrics", "settings", "failure", "log"),
    "builds": ("failure", "log"),
    "answers": ("answer",),
    "passes": ("record",),
}


def scrub(db: sqlite3.Connection) -> None:
    """Hide the secrets in a journal of version 4, and in the files of its runs."""
    with noting_for_a_while():
        _note_stored_secrets(db)
        # The files go first: after a kill, the journal still tells the next try what to look for.
        for path in owned(home() / "runs", home() / "shown"):
            _scrub_file(path)
        for table, columns in _COLUMNS_OF_TEXT.items():
            for column in columns:
                for row, text in _texts(db, table, column):
                    hidden = _hidden(text)
                    if hidden != text:
                        db.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (hidden, row))


def _texts(db: sqlite3.Connection, table: str, column: str) -> Iterator[tuple[int, str]]:
    # They are read as bytes, or one value that is no longer UTF-8 would fail the whole query.
    rows = db.execute(f"SELECT rowid, CAST({column} AS BLOB) FROM {table} WHERE {column} != ''").fetchall()
    return ((row, content.decode(errors="replace")) for row, content in rows)


def _note_stored_secrets(db: sqlite3.Connection) -> None:
    """A program may have echoed a secret without its flag, so those of every command are noted first."""
    results = [text for _, text in _texts(db, "runs", "result")]
    for path in owned(home() / "runs", home() / "shown"):
        if path.name == "result.json":
            results.append(path.read_text("utf-8", errors="replace"))
    commands = {text for _, text in _texts(db, "runs", "command")}
    for text in results:
        with suppress(ValueError, LookupError, TypeError):  # The result may be damaged.
            result = json.loads(text)
            commands.add(result["command"])
            commands.update(target["workload"] for target in result["targets"])
    for table in ("launches", "builds"):
        for _, log in _texts(db, table, "log"):
            commands.update(line for line in log.splitlines() if line.startswith("$ "))
    for command in commands:
        note_secrets(command)
        with suppress(ValueError):  # A quote may be left open.
            note_secrets(shlex.split(command))
    for arguments in {text for _, text in _texts(db, "launches", "args")}:
        with suppress(ValueError):
            note_secrets(json.loads(arguments))
    _note_configured_secrets(db, commands)


def _note_configured_secrets(db: sqlite3.Connection, commands: set[str]) -> None:
    """Load each config that a run may have used, which notes the secrets in its targets' `env`."""
    folders = {Path(), *(Path(folder) for _, folder in _texts(db, "runs", "folder"))}
    names = {"config.toml"}
    for command in commands:
        with suppress(ValueError, IndexError):
            words = shlex.split(command)
            names.add(words[words.index("--config") + 1])
    paths = [folder / name for folder, name in product(folders, names)]
    for path in [None, *paths]:
        with suppress(BadInput, OSError):
            file = find_config(path)
            if file and file.is_file():
                load_config(file)


def _hidden(text: str) -> str:
    """Return the text without secrets. JSON stays JSON, and stays as it is unless it holds a secret."""
    try:
        data = json.loads(text)
    except ValueError:
        return hide(text)
    hidden = hide_within(data)
    return text if hidden == data else json.dumps(hidden)


def _scrub_file(path: Path) -> None:
    content = path.read_bytes()
    text = content.decode(errors="replace")
    if path.suffix == ".json":
        hidden = _hidden(text).encode()
    elif path.suffix == ".html":
        hidden = hide(re.sub(r"(?<=>)[^<>]+", _hidden_in_html, text)).encode()
    elif path.suffix == ".md":
        hidden = "\n".join(map(_hidden_in_markdown, hide(text).split("\n"))).encode()
    else:
        hidden = hide_in_bytes(content)
    if hidden != content:
        write_own(path, hidden)


def _hidden_in_html(found: re.Match[str]) -> str:
    plain = unescape(found[0])
    hidden = hide(plain)
    return found[0] if hidden == plain else escape(hidden)


def _hidden_in_markdown(line: str) -> str:
    """Backslashes may disguise a secret. Such a line becomes code, so that it stays text without them."""
    plain = re.sub(r"\\([^\w\s]|_)", r"\1", unescape(line))
    hidden = hide(plain)
    return line if hidden == plain else f"\n    {hidden}\n"
