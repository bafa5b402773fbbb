"""Where a build comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from perfbisect.builds.parts import Parts
from perfbisect.config import ProjectTable
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.system.shell import Shell


class BuildWatcher(Protocol):
    def count(self, how_far: str) -> None: ...

    def notice(self, text: str) -> None: ...


@dataclass(frozen=True)
class BuildContext:
    source: Path  # a clean checkout of `tree`, unless the build is a published one
    scratch: Path  # beside `source`, and at the same path from build to build
    keep: Path  # empty; put here all that a launch needs. It is moved afterwards
    tree: str
    shell: Shell  # carries ccache's settings
    ccache: bool
    jobs: int
    commit: str
    watcher: BuildWatcher
    # From a name and a way to fill its folder, if it is not stored yet: libraries for `BuildInfo`.
    share: Callable[[str, Callable[[Path], None]], str | None]
    parts: Parts | None = None  # what a lean build is to hold. None: all


@dataclass(frozen=True)
class BuildInfo:
    # Equal for two builds that are the same program. None: compare the kept files.
    identity: str | None = None
    # Every path of the tree that the build read, by the compiler's own lists. Empty: not known.
    inputs: frozenset[str] = frozenset()
    libraries: str | None = None  # that it needs, and shares with other builds
    asset: str = ""  # the name that it was published under
    origin: str = ""  # what else tells that file from another of its name


@dataclass(frozen=True)
class Build:
    folder: Path  # the kept files
    tree: str
    commit: str  # the commit that it was built at, and reports
    identity: str = ""
    inputs: Sequence[str] = ()
    libraries: Path | None = None
    asset: str = ""
    origin: str = ""


@dataclass(frozen=True)
class BuildSource(ABC):
    """Makes a project's builds for one target."""

    kind: ClassVar[str]
    # Its commands are the user's, so its builds may name the checkout, and its launches may write files.
    is_arbitrary: ClassVar[bool] = False
    is_published: ClassVar[bool] = False  # it downloads them
    failure: ClassVar[str] = "does not build"
    repository: Repository
    target: Target
    table: ProjectTable
    lean: bool = False  # its builds hold only the parts that they are asked for
    left_out: tuple[str, ...] = ()  # gitignore patterns of files that no build needs

    @property
    def lacks_kernels(self) -> bool:
        return self.lean and self.target.backend in ("cuda", "hip")

    @property
    def settings_tell_lean(self) -> bool:
        """Stored runs go by `settings`, so it cannot gain this where an earlier release's lacked it."""
        return False

    def likely_parts(self, architecture: str) -> set[str]:
        """What a model of this GGUF architecture will probably need of a lean build."""
        return set()

    def is_outdated(self, build: Build, *, fresh: bool) -> bool:
        """Whether a stored build is no longer the one that it would give. With `fresh`, or may not be."""
        return False

    @abstractmethod
    def settings(self) -> object:
        """All but the tree and the toolchain that decides what a build is, as JSON values."""

    @abstractmethod
    def toolchain(self) -> Mapping[str, str]:
        """The version of each build tool, or `BadInput` naming the one that is missing."""

    @abstractmethod
    def check(self, commits: Sequence[str]) -> list[str]:
        """Notices, or `BadInput` if these commits cannot be built as asked. Needs no compiler."""

    @abstractmethod
    def build(self, context: BuildContext) -> BuildInfo:
        """Raises `Broken` if the tree does not build."""
