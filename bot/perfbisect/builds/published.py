"""Turns a project's published binaries into builds: picks the asset that suits a target, and unpacks it."""

import posixpath
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO, ClassVar, Literal, NamedTuple, Self, get_args

from perfbisect.builds.downloads import Asset, ReleaseHost, fetched, open_host
from perfbisect.builds.source import Build, BuildContext, BuildInfo, BuildSource
from perfbisect.errors import Broken
from perfbisect.git.clones import have_same_name
from perfbisect.git.naming import Naming
from perfbisect.git.releases import release_tags
from perfbisect.machine import nvidia
from perfbisect.machine.targets import Target
from perfbisect.options import Backend
from perfbisect.system import host

System = Literal["Linux", "Windows", "macOS"]

_PROCESSORS = {"x86_64": "x64", "amd64": "x64", "aarch64": "arm64"}
_ANY_CUDA = 99
_USUAL_CUDA = 12  # Every era has this toolkit, so a range can keep to it.
_OLDEST_GPU_FOR_CUDA_13 = 75

MAX_UNPACKED_BYTES = 16 * 1024**3
MAX_UNPACKED_FILES = 50_000
_MOST_LINKS_IN_A_ROW = 8
_LONGEST_LINK = 4096
# This also holds Windows's rules: a drive or a stream, a device, or dots and spaces, which it reads as `..`.
_UNSAFE_PATH = re.compile(
    r"^/|:|\0|(^|/)(\.[. ]+|(con|prn|aux|nul|com\d|lpt\d)(\.[^/]*)?)(/|$)", re.IGNORECASE
)
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError, UnicodeError)
_CLASHES = (FileExistsError, IsADirectoryError, NotADirectoryError)


@dataclass(frozen=True)
class Platform:
    """All that decides which asset of a release a target can run. Stored runs go by these fields."""

    system: System
    processor: str  # x64 or arm64
    backend: Backend
    instructions: str = "avx2"  # or avx, or noavx
    gpu_arch: str = ""
    newest_cuda: int = _ANY_CUDA  # the newest major version that the driver and the GPUs can run

    @classmethod
    def of(cls, target: Target) -> Self:
        processor = host.ARCHITECTURE.lower()
        gpu_arch = target.arch or ""
        return cls(
            system=_this_system(),
            processor=_PROCESSORS.get(processor, processor),
            backend=target.backend,
            instructions=next(filter(host.has_instructions, ("avx2", "avx")), "noavx"),
            gpu_arch=gpu_arch,
            newest_cuda=_newest_cuda(gpu_arch) if target.backend == "cuda" else _ANY_CUDA,
        )

    def cuda_rank(self, major: int) -> int | None:
        """Return the rank of a CUDA toolkit, where lower is better, or None if it cannot run here."""
        if major > self.newest_cuda:
            return None
        if major >= _USUAL_CUDA:
            return major - _USUAL_CUDA
        return 100 - major  # The older ones come last, with the newest of them first.

    def __str__(self) -> str:
        return f"{self.system} {self.processor}"


def _this_system() -> System:
    if host.IS_WINDOWS:
        return "Windows"
    if host.IS_MACOS:
        return "macOS"
    return "Linux"


def _newest_cuda(gpu_arch: str) -> int:
    driver_version = nvidia.driver_cuda_version()
    newest = driver_version[0] if driver_version else _ANY_CUDA
    if any(int(gpu) < _OLDEST_GPU_FOR_CUDA_13 for gpu in re.findall(r"\d+", gpu_arch)):
        return min(newest, 12)
    return newest


@dataclass(frozen=True)
class PublishedBuild(BuildSource):
    """A source that downloads the binaries of a project's releases, in place of compiling."""

    is_published = True
    failure = "has no usable release"
    naming: ClassVar[Naming]
    home_url: ClassVar[str]
    asset: str | None = None  # text that the user wants in each asset's name

    @abstractmethod
    def usual_names(self, tag: str) -> list[str]:
        """Return every name that an asset for this system may have, for hosts that give no list."""

    @abstractmethod
    def suitable(self, tag: str, names: Collection[str], platform: Platform) -> list[str]:
        """Return the names of the assets that the platform can run, with the best first."""

    @abstractmethod
    def install(self, name: str, file: Path, context: BuildContext, assets: Mapping[str, Asset]) -> BuildInfo:
        """Put the files of the downloaded asset into `context.keep`. `assets` are all of its release."""

    @cached_property
    def platform(self) -> Platform:
        return Platform.of(self.target)

    @cached_property
    def host(self) -> ReleaseHost:
        return open_host(self._address)

    @property
    def tags(self) -> Mapping[str, str]:
        """Return the tag of each release, by its commit."""
        return release_tags(self.repository, self.naming)

    def settings(self) -> object:
        return ["published", self._address, vars(self.platform), self.asset]

    def toolchain(self) -> Mapping[str, str]:
        return {}

    def check(self, commits: Sequence[str]) -> list[str]:
        return [f"Releases for {self.platform} come from {self.host.name}."]

    def build(self, context: BuildContext) -> BuildInfo:
        tag = self.tags.get(context.commit)
        if not tag or context.tree != self.repository.tree(context.commit):
            raise Broken("none was made of it")
        offered = self.host.assets(tag, self.usual_names(tag), context.watcher.notice)
        assets = {asset.name: asset for asset in offered}
        for name in self.suitable(tag, assets, self.platform):
            with fetched(assets[name], context.shell.budget, context.watcher.count) as file:
                if file:
                    origin = f"{tag} {self.host.revision(tag, name) or ''}"
                    return replace(self.install(name, file, context, assets), asset=name, origin=origin)
        raise Broken(self._why_none_suits(tag, offered))

    def is_outdated(self, build: Build, *, fresh: bool) -> bool:
        """Return whether the release's tag or file has changed since it was stored."""
        tag = self.tags.get(build.commit, "")
        stored_tag, _, stored_revision = build.origin.partition(" ")
        if stored_tag != tag:
            return True
        revision = self.host.revision(tag, build.asset)
        if revision is None:  # The host is out of reach, so the stored build stays in use.
            return False
        if not revision:  # The host does not tell when a file is replaced.
            return fresh
        return revision != stored_revision

    def _why_none_suits(self, tag: str, offered: Sequence[Asset]) -> str:
        reason = f"{tag} has no {self.platform} build "
        if self.asset:
            reason += f"with {self.asset!r} in its name"
        else:
            reason += f"for {self.target.backend}"
            # Names that were only guessed say nothing of what else there is.
            names = [asset.name for asset in offered if asset.is_listed]
            other_backends = [
                backend
                for backend in get_args(Backend)
                if self.suitable(tag, names, replace(self.platform, backend=backend))
            ]
            if other_backends:
                reason += f" (it has one for --backend {' or '.join(other_backends)})"
        if any(asset.may_be_hidden for asset in offered):
            reason += ", or the mirror refuses it"
        return reason

    @property
    def _address(self) -> str:
        """Return where the releases are. Only a fork under another name has releases of its own."""
        if self.table.releases:
            return self.table.releases
        web_url = self.repository.web_url
        if web_url and not have_same_name(web_url, self.home_url):
            return web_url
        return self.home_url


class _Member(NamedTuple):
    """A file or a link in an archive."""

    path: str
    size: int
    open: Callable[[], IO[bytes] | None]
    link: str | None  # where a link leads, from the top of the archive


def unpack(archive: Path, name: str, folder: Path, landmark: re.Pattern[str]) -> None:
    """Put into `folder` the archive's topmost folder that holds a file whose name matches `landmark`.

    `name` is the archive's published name. It may come from a stranger, so `Broken` is raised if it is
    damaged, is too large, or would write anywhere else.
    """
    list_members = _zip_members if name.endswith(".zip") else _tar_members
    try:
        with list_members(archive) as listed:
            members = _checked_members(listed, name)
            top = _topmost_folder_with(landmark, members, name)
            places = {}
            for path in map(PurePosixPath, members):
                if top in path.parents:
                    places[str(path)] = folder / path.relative_to(top)
            _write_members(members, places, name)
    except (*_DAMAGE, *_CLASHES) as error:
        raise Broken(f"{name} cannot be unpacked ({error})") from error


def _checked_members(listed: Iterator[_Member], name: str) -> dict[str, _Member]:
    """Return the members by their normal paths. Raise `Broken` at one that is unsafe or one too many."""
    members = {}
    size = 0
    for number, member in enumerate(listed, 1):
        path = member.path.replace("\\", "/")
        if _UNSAFE_PATH.search(path):
            raise Broken(f"{name} would write outside its folder")
        size += member.size
        if size > MAX_UNPACKED_BYTES or number > MAX_UNPACKED_FILES:
            raise Broken(f"{name} holds over {MAX_UNPACKED_BYTES >> 30} GiB or {MAX_UNPACKED_FILES} files")
        members[posixpath.normpath(path)] = member
    return members


def _topmost_folder_with(landmark: re.Pattern[str], paths: Collection[str], name: str) -> PurePosixPath:
    found = [path for path in map(PurePosixPath, paths) if landmark.fullmatch(path.name)]
    if not found:
        raise Broken(f"{name} holds none of the files that it should")
    return min(found, key=lambda path: len(path.parts)).parent


def _write_members(members: Mapping[str, _Member], places: Mapping[str, Path], name: str) -> None:
    """Write each member to its place. The links come last, so that none can lead a file astray."""
    links = {path: _follow_links(members, path) for path in places if members[path].link is not None}
    if not all(target in places and target not in links for target in links.values()):
        raise Broken(f"{name} has a link that leads to none of its files")
    for path, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        content = None if path in links else members[path].open()
        if content:
            with content, place.open("wb") as file:
                shutil.copyfileobj(content, file)
            place.chmod(0o755)
    for path, target in links.items():
        places[path].symlink_to(posixpath.relpath(target, posixpath.dirname(path) or "."))


def _follow_links(members: Mapping[str, _Member], path: str) -> str:
    for _ in range(_MOST_LINKS_IN_A_ROW):
        member = members.get(path)
        if member is None or member.link is None:
            break
        path = posixpath.normpath(member.link)
    return path


@contextmanager
def _zip_members(path: Path) -> Iterator[Iterator[_Member]]:
    with zipfile.ZipFile(path) as archive:
        yield (_zip_member(archive, entry) for entry in archive.infolist() if not entry.is_dir())


def _zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> _Member:
    is_encrypted = entry.flag_bits & 1
    if is_encrypted:
        raise NotImplementedError("it needs a password")
    link = None
    if stat.S_ISLNK(entry.external_attr >> 16):
        with archive.open(entry) as target:
            link = posixpath.join(posixpath.dirname(entry.filename), target.read(_LONGEST_LINK).decode())
    return _Member(entry.filename, entry.file_size, partial(archive.open, entry), link)


@contextmanager
def _tar_members(path: Path) -> Iterator[Iterator[_Member]]:
    with tarfile.open(path) as archive:
        entries = (entry for entry in archive if entry.isfile() or entry.issym() or entry.islnk())
        yield (_tar_member(archive, entry) for entry in entries)


def _tar_member(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> _Member:
    link = None
    if entry.issym():
        link = posixpath.join(posixpath.dirname(entry.name), entry.linkname)
    elif entry.islnk():
        link = entry.linkname
    return _Member(entry.name, entry.size, partial(archive.extractfile, entry), link)
