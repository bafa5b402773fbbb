"""Receipts for what releases without a ledger wrote. This is a migration, so it knows their layout for good.

A thing is taken only if it has exactly the name that they gave it, and its content or the journal agrees.
"""

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfbisect.digest import digest
from perfbisect.system.files import head_of, leaves
from perfbisect.system.home import JOURNAL_FILES, open_read_only
from perfbisect.system.receipts import (
    CCACHE_FILES,
    DOWNLOAD_FILES,
    EVERYTHING,
    GIT_FILES,
    Receipt,
    changing_file_receipt,
    file_receipt,
    folder_receipt,
    literally,
)

_DIGEST = "[0-9a-f]{20}"
_KEY = f"({_DIGEST}|shared)"
_CLONE = "[A-Za-z0-9.-]+-[0-9a-f]{12}"
_REPORT = r"result\.json|report\.md|report\.html|launches\.csv|trends\.html"
_TARGET_FILE = r"(bisect|[a-z]+(-[0-9a-f]{9})+)(-\d+)+\.log|undo-[0-9a-f]{9}\.patch"
_LONGEST_HEADER = 64 * 1024 * 1024


@dataclass(frozen=True)
class _Journal:
    """What the home's journal tells of the things beside it."""

    is_ours: bool = False
    runs: frozenset[str] = frozenset()
    builds: frozenset[tuple[str, str]] = frozenset()  # Each is a key and a tree.
    text: str = ""  # This has the commands and the results of its runs.


def earlier_receipts(home: Path) -> list[Receipt]:
    """Return receipts for all that is known to be ours in a home without a ledger. Change nothing."""
    journal = _read_journal(home)
    found = [
        *_builds(home, journal),
        *_clones_and_slots(home),
        *_written_models(home),
        *_reports(home, journal),
    ]
    if journal.is_ours:
        found += [changing_file_receipt(home / name) for name in JOURNAL_FILES]
        found += _caches(home, journal)
        found += _notes(home)
        found += _fetched_models(home, journal)
    parents = set[Path]()
    for receipt in found:
        parents.update(folder for folder in receipt.path.parents if home in folder.parents)
    return found + [folder_receipt(folder) for folder in parents]


def _named(folder: Path, *patterns: str) -> list[Path]:
    """Return the paths under a folder whose parts match the patterns in turn."""
    if not patterns:
        return [folder]
    paths = []
    for child in folder.glob("*"):
        if re.fullmatch(patterns[0], child.name):
            paths += _named(child, *patterns[1:])
    return paths


def _json_in(file: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if the file holds anything else."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _read_journal(home: Path) -> _Journal:
    # It is known by its bytes, so that a damaged one counts too.
    if not any(b"CREATE TABLE generations" in head_of(home / name, 1 << 20) for name in JOURNAL_FILES):
        return _Journal()
    with suppress(sqlite3.Error), closing(open_read_only(home / JOURNAL_FILES[0])) as db:
        runs = db.execute("SELECT * FROM runs").fetchall()
        builds = frozenset((row[2], row[3]) for row in db.execute("SELECT * FROM builds"))
        return _Journal(True, frozenset(row[0] for row in runs), builds, repr(runs))
    return _Journal(True)


def _builds(home: Path, journal: _Journal) -> Iterator[Receipt]:
    for entry in _named(home / "builds", _KEY, r"[0-9a-f]{20,40}(-\d+)?"):
        stamp = _json_in(entry / "stamp.json")
        tree = entry.name.partition("-")[0]
        is_stamped = stamp.get("tree") == tree and "identity" in stamp
        if is_stamped or (entry.parent.name, tree) in journal.builds:
            yield folder_receipt(entry, literally(["stamp.json", *_files_of_build(entry, stamp)]))
    if journal.is_ours:
        for entry in _named(home / "builds", _KEY, r"\.\w{8}", "entry"):  # An eviction was killed.
            yield folder_receipt(entry.parent, ["entry"])
        yield from map(folder_receipt, _named(home / "builds", _KEY))


def _files_of_build(entry: Path, stamp: dict[str, Any]) -> list[str]:
    """Return the files that a build's stamp lists, and those that its launches may have left."""
    names = [path.relative_to(entry).as_posix() for path in leaves(entry / "files")]
    if not stamp.get("slot"):  # The first release let any workload write there.
        return names
    built = {Path("files", name).as_posix() for name in stamp.get("sizes", ())}
    return [name for name in names if name in built or name.endswith(".log") or (entry / name).is_dir()]


def _clones_and_slots(home: Path) -> Iterator[Receipt]:
    clones = set()
    for clone in _named(home / "clones", _CLONE):
        is_repository = (clone / "objects/pack").is_dir() and (clone / "refs").is_dir()
        # Ours are laid out by hand, and lack the config that git always writes.
        if is_repository and not (clone / "config").exists():
            clones.add(clone.name)
            yield folder_receipt(clone, [*GIT_FILES, "in-use", "*.draft"])  # The first release had these too.
    for slot in _named(home / "work", _CLONE, r"\d+"):
        if slot.parent.name in clones or any(slot.glob("*source/.git/perfbisect-index")):
            yield folder_receipt(slot, EVERYTHING)
    for demo in _named(home / "demo", _DIGEST, "demo"):
        if (demo / "objects").is_dir():
            yield folder_receipt(demo, GIT_FILES)


def _written_models(home: Path) -> Iterator[Receipt]:
    default = r"random-llama-\d+x\d+-q4_0-v1\.gguf"
    for model in _named(home / "models", default):
        if re.match(rb"(?s)GGUF.*perfbisect", head_of(model, 4096)):
            yield file_receipt(model)
    for model in _named(home / "models/random", r"(twin|generated)-.*-\d+layers-[0-9a-f]{8}\.gguf"):
        if b"perfbisect.weights" in head_of(model, _LONGEST_HEADER):
            yield file_receipt(model)
    for draft in _named(home / "models", r"draft-\w{8}", default):
        yield file_receipt(draft)


def _reports(home: Path, journal: _Journal) -> Iterator[Receipt]:
    for run in _named(home / "runs", "(watch-)?[0-9a-f]{10}"):
        result = _json_in(run / "result.json")
        if run.name in journal.runs or (result.get("run") == run.name and "targets" in result):
            logs = _named(run, ".*", "logs", r"[0-9a-f][\w+-]{6,11}\.txt")
            yield from _files([*_named(run, _REPORT), *_named(run, ".*", _TARGET_FILE), *logs])
    for shown in _named(home / "shown", _DIGEST):
        if shown.name == digest(head_of(shown / "result.json", -1).decode(errors="replace")):
            yield from _files(_named(shown, _REPORT))


def _caches(home: Path, journal: _Journal) -> Iterator[Receipt]:
    is_the_users = Path(os.environ.get("CCACHE_DIR", "")).resolve() == (home / "ccache").resolve()
    if journal.builds and (home / "ccache").is_dir() and not is_the_users:
        yield folder_receipt(home / "ccache", CCACHE_FILES)
    for folder in _named(home / "downloads", _DIGEST):
        if (folder / "revision").is_file():
            yield folder_receipt(folder, DOWNLOAD_FILES)
    for slot in _named(home / "work", "copies|temporary", r"\d+"):
        yield folder_receipt(slot, ["files"])
    for folder in _named(home / "work/links", _DIGEST):
        yield folder_receipt(folder)
        yield from (file_receipt(link) for link in folder.glob("model*.gguf") if link.is_symlink())
    yield from map(folder_receipt, _named(home / "claims", f"{_DIGEST}|watch-[0-9a-f]{{10}}"))
    # These may hold nothing but a draft, or nothing at all.
    yield from map(folder_receipt, [*_named(home, "downloads"), *_named(home, "models", "random")])


def _notes(home: Path) -> Iterator[Receipt]:
    yield from _files(_named(home / "kernels", _DIGEST))
    yield from _files(_named(home / "models", "asked|hub|sha256", _DIGEST))
    yield from _files([file for file in _named(home / "copied", "[0-9a-f]{64}") if not head_of(file, 1)])


def _fetched_models(home: Path, journal: _Journal) -> Iterator[Receipt]:
    """Take only the models that a run asked for, since the folder may be the user's own cache."""
    cache = home / "models/hf"
    for repo in _named(cache, "models--.*"):
        models = sorted(repo.glob("snapshots/*/**/*.gguf"))
        ours = [model for model in models if _was_asked_for(model, home, journal)]
        for model in ours:
            yield file_receipt(model)
            if model.is_symlink():
                yield changing_file_receipt(repo / "blobs" / model.readlink().name)
        if ours != models or cache.is_symlink():
            continue
        if ours or _has_unfinished_download(repo, journal):
            yield folder_receipt(repo, ["refs", ".no_exist"])
            yield folder_receipt(repo / "blobs", ["*.incomplete"])
            yield from map(folder_receipt, filter(Path.is_dir, repo.glob("snapshots/**")))
            yield folder_receipt(cache / ".locks" / repo.name, ["*.lock"])
            yield from _files([cache / "CACHEDIR.TAG"])


def _was_asked_for(model: Path, home: Path, journal: _Journal) -> bool:
    first = model.with_name(re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-00001\1", model.name))
    if (home / "models/hf").is_symlink():
        # A run may have found it there. The hub is asked for a header only before a download.
        repo, _, _, *name = first.relative_to(home / "models/hf").parts
        return (home / "models/hub" / digest(_repo_name(repo), "/".join(name))).exists()
    notes = [home / "models/asked" / digest(first.relative_to(home))]
    with suppress(OSError):
        status = first.stat()
        identity = first.resolve(), status.st_size, status.st_mtime_ns, status.st_ino
        notes.append(home / "models/sha256" / digest(*identity))
    return first.name in journal.text or any(note.exists() for note in notes)


def _has_unfinished_download(repo: Path, journal: _Journal) -> bool:
    """Tell whether a download has left a part of a file, or only the command that began it."""
    return _repo_name(repo.name) in journal.text or any(repo.glob("blobs/*.incomplete"))


def _repo_name(folder_name: str) -> str:
    return folder_name.removeprefix("models--").replace("--", "/")


def _files(paths: list[Path]) -> Iterator[Receipt]:
    return (file_receipt(path) for path in paths if path.is_file() and not path.is_symlink())
