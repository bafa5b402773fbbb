"""The ledger: what perfbisect has written in its home, which is all that it may delete or replace there.

The home may be any folder, so a name proves nothing. Whatever is written there gets a receipt first, and
`delete` takes only what a receipt describes. A receipt is a file of JSON lines that only grows, so writers
need no lock and a kill can tear only the last line.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from perfbisect.digest import digest
from perfbisect.system.earlier_homes import earlier_receipts
from perfbisect.system.files import abandoned_drafts, remove, replacing, set_aside
from perfbisect.system.home import home
from perfbisect.system.receipts import Receipt, changing_file_receipt, file_receipt, folder_receipt

LEDGER = "perfbisect-ledger"
_BEGUN = "begun"  # This file exists once all that earlier versions of perfbisect wrote has its receipts.
_SHUT = "shut"  # This file exists once those versions refuse the home.


def _begin_ledger() -> None:
    if not _has_begun():
        _adopt_earlier_files()


@contextmanager
def shutting_out_earlier_releases() -> Iterator[None]:
    """Wrap the journal's upgrade. Until that is done, they may have written more since we last looked."""
    if (home() / LEDGER / _SHUT).exists():
        yield
        return
    _adopt_earlier_files()
    yield
    (home() / LEDGER / _SHUT).touch()


def _adopt_earlier_files() -> None:
    (home() / LEDGER).mkdir(parents=True, exist_ok=True)
    for receipt in earlier_receipts(home()):
        _append(receipt)
    (home() / LEDGER / _BEGUN).touch()


def end_ledger() -> None:
    """Delete the ledger itself, when all that it lists has gone."""
    for file in [*_receipt_files(), home() / LEDGER / _BEGUN, home() / LEDGER / _SHUT]:
        file.unlink(missing_ok=True)
    with suppress(OSError):
        (home() / LEDGER).rmdir()


def record(receipt: Receipt) -> None:
    """Say that something is ours. Do so before it appears, or a kill would leave it there for good."""
    _begin_ledger()
    _append(receipt)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents. Those that are new in the home are deleted again once they are empty."""
    for each in (*reversed(folder.parents), folder):
        if home() in each.parents and not os.path.lexists(each):
            record(folder_receipt(each))
    folder.mkdir(parents=True, exist_ok=True)


def own_folder(folder: Path, patterns: Iterable[str]) -> bool:
    """Make a folder in which all that matches the patterns is ours. Return False if it is someone else's."""
    _begin_ledger()
    if os.path.lexists(folder) and not is_ours(folder):
        return False
    record(folder_receipt(folder, patterns))
    make_folder(folder)
    return True


def own_folder_like(folder: Path, patterns: Iterable[str]) -> Path:
    """Return the folder, or the first of FOLDER-1, FOLDER-2 and so on that is not someone else's."""
    candidate = folder
    number = 0
    while not own_folder(candidate, patterns):
        number += 1
        candidate = folder.with_name(f"{folder.name}-{number}")
    return candidate


def own_name(path: Path) -> None:
    """Take a file that may be changed in place."""
    record(changing_file_receipt(path))


@contextmanager
def replacing_own(path: Path) -> Iterator[Path]:
    """Give a path to write, as `replacing` does. Someone else's file of that name is set aside."""
    make_folder(path.parent)
    record(Receipt(path, is_folder=False))  # This makes `delete` look here for a draft.
    with replacing(path) as draft:
        yield draft
        if os.path.lexists(path) and not is_ours(path):
            set_aside(path)
        record(file_receipt(path, draft))


def write_own(path: Path, content: bytes) -> None:
    """Write a file in the home, whole and with a receipt."""
    with replacing_own(path) as draft:
        draft.write_bytes(content)


@contextmanager
def owning_what_appears(folder: Path, is_wanted: Callable[[Path], bool]) -> Iterator[None]:
    """Take the files that a library writes for us in a folder that may be shared."""
    make_folder(folder)
    theirs = {path for path in folder.rglob("*") if is_wanted(path) and not is_ours(path)}
    try:
        yield
    finally:
        for path in folder.rglob("*"):
            if is_wanted(path) and path not in theirs and not is_ours(path):
                with suppress(FileNotFoundError):
                    _own_as_it_is(path)


def _own_as_it_is(path: Path) -> None:
    if path.is_symlink():
        record(file_receipt(path))
    elif path.is_dir():
        record(folder_receipt(path))
    else:
        own_name(path)  # The library may change it, and a download that is damaged must still go.


def is_ours(path: Path) -> bool:
    """Tell whether a receipt describes what is at this very path. Change nothing."""
    if _has_begun():
        receipt = _read(_file_of(path))
        return receipt is not None and receipt.holds()
    return any(receipt.holds() for receipt in _receipts([path]) if receipt.path == path)


def owned(*places: Path) -> list[Path]:
    """Return what `delete` would take at or under these paths, apart from empty folders. Change nothing."""
    receipts = _receipts(places)
    found = set[Path]()
    for receipt in receipts:
        found.update(receipt.contents())
    for folder in _folders_of(receipts):
        found.update(abandoned_drafts(folder))
    return sorted(path for path in found if found.isdisjoint(path.parents))


def delete(*places: Path) -> None:
    """Delete what is ours at or under these paths, and nothing else."""
    if not home().is_dir():
        return
    _begin_ledger()
    receipts = _receipts(places)
    for folder in _folders_of(receipts):
        for draft in abandoned_drafts(folder):
            remove(draft)
    for receipt in sorted(receipts, key=lambda each: each.path, reverse=True):  # Children go first.
        _delete(receipt)


def _delete(receipt: Receipt) -> None:
    contents = receipt.contents()
    for path in contents:
        remove(path)
    if not (receipt.is_folder and receipt.holds()):
        _file_of(receipt.path).unlink(missing_ok=True)
        return
    emptied = set[Path]()
    for path in contents:
        emptied.update(folder for folder in path.parents if receipt.path in folder.parents)
    for folder in sorted(emptied, reverse=True):
        with suppress(OSError):  # Someone else's files keep it.
            folder.rmdir()
    with suppress(OSError):
        if not any(receipt.path.iterdir()):
            # The receipt goes first, since another run may make the folder anew as soon as it has gone.
            _file_of(receipt.path).unlink(missing_ok=True)
            receipt.path.rmdir()


def _folders_of(receipts: Iterable[Receipt]) -> set[Path]:
    """Return the folders in which drafts of these may be."""
    return {receipt.path if receipt.is_folder else receipt.path.parent for receipt in receipts}


def _receipts(places: Sequence[Path]) -> list[Receipt]:
    """Return the receipts of the paths at or under these places."""
    receipts: Iterable[Receipt | None]
    if not _has_begun():
        receipts = earlier_receipts(home())
    elif all(place.is_file() for place in places):  # This spares reading the whole ledger.
        receipts = (_read(_file_of(place)) for place in places)
    else:
        receipts = map(_read, _receipt_files())
    starts = tuple(f"{place}{os.sep}" for place in places)
    return [each for each in receipts if each and f"{each.path}{os.sep}".startswith(starts)]


def _has_begun() -> bool:
    return (home() / LEDGER / _BEGUN).exists()


def _receipt_files() -> Iterator[Path]:
    return (home() / LEDGER).glob("*.receipt")


def _file_of(path: Path) -> Path:
    return home() / LEDGER / f"{digest(_relative(path))}.receipt"


def _relative(path: Path) -> str:
    """Return the path as a receipt has it: relative, so that it still holds when the home has moved."""
    return Path(os.path.relpath(path, home())).as_posix()


def _append(receipt: Receipt) -> None:
    file = _file_of(receipt.path)
    known = _read(file)
    if known and _says_nothing_new(receipt, known):
        return
    line = [_relative(receipt.path), receipt.is_folder, sorted(receipt.patterns), sorted(receipt.marks)]
    with file.open("ab", buffering=0) as lines:
        lines.write(b"\n" + json.dumps(line).encode())


def _says_nothing_new(receipt: Receipt, known: Receipt) -> bool:
    is_same_kind = receipt.is_folder == known.is_folder
    return is_same_kind and receipt.patterns <= known.patterns and receipt.marks <= known.marks


def _read(file: Path) -> Receipt | None:
    """Return what the lines of a receipt's file add up to, or None if there is no such file."""
    try:
        lines = file.read_bytes().split(b"\n")[1:]
    except FileNotFoundError:
        return None
    receipt = None
    for line in lines:
        with suppress(ValueError, TypeError):  # A kill has torn the line.
            name, is_folder, patterns, marks = json.loads(line)
            if receipt is None or receipt.is_folder != is_folder:
                receipt = Receipt(home() / name, is_folder)
            receipt.patterns.update(patterns)
            receipt.marks.update(marks)
    return receipt
