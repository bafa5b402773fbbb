"""The files that are kept of a build: copied out of the checkout, and searched for what else they need."""

import mmap
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from perfbisect.digest import digest, file_hash

_LIBRARY = re.compile(rb"lib[\w.+-]{1,100}")
_PATH = re.compile(rb"/[\w.+-]+(?:/[\w.+-]+)+")
_IS_LIBRARY = re.compile(r"\.(so(\.\d+)*|dylib|dll)$")
_IN_A_SLOT = re.compile(rb"/work/[^/\0\n]+/\d+/(?:source|build)\b")  # under any PERFBISECT_HOME


def keep_path(source: Path, kept: Path, above: tuple[Path, ...] = ()) -> None:
    """Links become copies, since what they lead to may change. One that leads nowhere or in a circle goes."""
    if source.is_file():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.unlink(missing_ok=True)
        shutil.copy2(source, kept)
    elif source.is_dir() and source.resolve() not in above:
        kept.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            if child.name != ".git":
                keep_path(child, kept / child.name, (*above, source.resolve()))


def keep_libraries(checkout: Path, keep: Path) -> None:
    """Those of the checkout that kept files name. Without one, an installed namesake might be loaded."""
    built = [path.relative_to(checkout) for path in checkout.rglob("lib*") if _IS_LIBRARY.search(path.name)]
    unread = _files(keep)
    while unread and (left := [path for path in built if not (keep / path).exists()]):
        names = set(_found(_LIBRARY, unread))
        added = [path for path in left if path.name in names and (checkout / path).is_file()]
        for path in added:
            keep_path(checkout / path, keep / path)
        unread = [keep / path for path in added]


def shadowed_folders(keep: Path, search_path: str) -> set[Path]:
    """Return the build's folders that hold a library with a namesake in a folder of `search_path`."""
    installed = {
        path.name
        for folder in filter(None, search_path.split(os.pathsep))
        for path in Path(folder).glob("lib*")
        if _IS_LIBRARY.search(path.name)
    }
    if not installed:
        return set()
    return {path.parent for path in keep.rglob("lib*") if path.name in installed}


def copy_outward_links(keep: Path) -> None:
    for link in [path for path in keep.rglob("*") if path.is_symlink()]:
        target = Path(os.path.realpath(link))
        if link.readlink().is_absolute() or not target.is_relative_to(keep.resolve()):
            link.unlink()
            keep_path(target, link)


def names_a_slot(keep: Path) -> bool:
    return any(_found(_IN_A_SLOT, _files(keep)))


def written_outside(keep: Path, command: str, slot: Path, since_ns: int) -> list[Path]:
    """Programs and libraries that the build wrote elsewhere, and that its files or the workload name."""
    files = _files(keep)
    named = {*_found(_PATH, files), *map(os.fsdecode, _PATH.findall(os.fsencode(command)))}
    libraries = set(filter(_IS_LIBRARY.search, _found(_LIBRARY, files)))
    written = []
    for path in (Path(name) for name in named if os.access(name, os.R_OK)):
        for file in [path / name for name in libraries] if path.is_dir() else [path]:
            if is_code(file) and file.stat().st_ctime_ns >= since_ns:
                written.append(file)
    return sorted(file for file in written if not file.is_relative_to(slot))


def is_code(file: Path) -> bool:
    """Whether it is a program or a library."""
    return os.access(file, os.R_OK if _IS_LIBRARY.search(file.name) else os.X_OK) and file.is_file()


def content_hash(folder: Path) -> str:
    return digest([(p.relative_to(folder), file_hash(p), os.access(p, os.X_OK)) for p in _files(folder)])


def _files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _found(pattern: re.Pattern[bytes], files: Iterable[Path]) -> Iterator[str]:
    for path in (path for path in files if path.stat().st_size):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            found = {match[0] for match in pattern.finditer(content)}
        yield from map(os.fsdecode, found)
