"""Unpack a stranger's archive. No link is made until every file is written, so none can lead one astray."""

import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from perfbisect.errors import Broken

MAX_BYTES, MAX_FILES = 16 * 1024**3, 50_000
_MOST_LINKS_IN_A_ROW = 8
# Also by Windows's rules: a drive or a stream, a device, or dots and spaces, which it reads as `..`.
_UNSAFE = re.compile(r"^/|:|\0|(^|/)(\.[. ]+|(con|prn|aux|nul|com\d|lpt\d)(\.[^/]*)?)(/|$)", re.IGNORECASE)
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError, UnicodeError)
_CLASHES = (FileExistsError, IsADirectoryError, NotADirectoryError)


class _Member(NamedTuple):
    path: str
    size: int
    open: Callable[[], IO[bytes] | None]
    link: str | None  # where it leads, from the top of the archive


def unpack(archive: Path, name: str, folder: Path, landmark: re.Pattern[str]) -> None:
    """Puts into `folder` the archive's topmost folder that holds a file with such a name."""
    try:
        with _members(archive, name) as listed:
            members = _checked(listed, name)
            marked = [PurePosixPath(path) for path in members if landmark.fullmatch(posixpath.basename(path))]
            if not marked:
                raise Broken(f"{name} holds none of the files that it should")
            top = min(marked, key=lambda path: len(path.parts)).parent
            inside = (path for path in map(PurePosixPath, members) if top in path.parents)
            _write(members, {str(path): folder / path.relative_to(top) for path in inside}, name)
    except (*_DAMAGE, *_CLASHES) as error:
        raise Broken(f"{name} cannot be unpacked ({error})") from error


def _checked(listed: Iterator[_Member], name: str) -> dict[str, _Member]:
    members, size = {}, 0
    for number, member in enumerate(islice(listed, MAX_FILES + 1), 1):
        if _UNSAFE.search(path := member.path.replace("\\", "/")):
            raise Broken(f"{name} would write outside its folder")
        if (size := size + member.size) > MAX_BYTES or number > MAX_FILES:
            raise Broken(f"{name} holds over {MAX_BYTES >> 30} GiB or {MAX_FILES} files")
        members[posixpath.normpath(path)] = member
    return members


def _write(members: Mapping[str, _Member], places: Mapping[str, Path], name: str) -> None:
    links = {path: _final(members, path) for path in places if members[path].link is not None}
    if not all(target in places and target not in links for target in links.values()):
        raise Broken(f"{name} has a link that leads to none of its files")
    for path, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        if path not in links and (content := members[path].open()):
            with content, place.open("wb") as file:
                shutil.copyfileobj(content, file)
            place.chmod(0o755)
    for path, target in links.items():
        places[path].symlink_to(posixpath.relpath(target, posixpath.dirname(path) or "."))


def _final(members: Mapping[str, _Member], path: str) -> str:
    for _ in range(_MOST_LINKS_IN_A_ROW):
        if path in members and (link := members[path].link) is not None:
            path = posixpath.normpath(link)
    return path


@contextmanager
def _members(archive: Path, name: str) -> Iterator[Iterator[_Member]]:
    if name.endswith(".zip"):
        with zipfile.ZipFile(archive) as zipped:
            yield (_zipped(zipped, each) for each in zipped.infolist() if not each.is_dir())
    else:
        with tarfile.open(archive) as tarred:
            yield (_tarred(tarred, each) for each in tarred if each.isfile() or each.issym() or each.islnk())


def _zipped(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> _Member:
    link = None
    if entry.flag_bits & 1:
        raise NotImplementedError("it needs a password")
    if stat.S_ISLNK(entry.external_attr >> 16):
        with archive.open(entry) as target:
            link = posixpath.join(posixpath.dirname(entry.filename), target.read(4096).decode())
    return _Member(entry.filename, entry.file_size, partial(archive.open, entry), link)


def _tarred(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> _Member:
    start = posixpath.dirname(entry.name) if entry.issym() else ""
    link = None if entry.isfile() else posixpath.join(start, entry.linkname)
    return _Member(entry.name, entry.size, partial(archive.extractfile, entry), link)
