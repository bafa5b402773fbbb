"""The interface through which a project makes builds, and the builds that come of it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, Self

from perfbisect.config import ProjectTable
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.models.header import Header
from perfbisect.system.shell import Shell

MARK = "perfbisect lacks"  # A placeholder prints this, and then the parts that it stands for in <>.
CALL = "call-"  # This starts the name of a part within a file that leads to further parts.
_PARTS_FILE = "lean-parts.json"


@dataclass(frozen=True)
class Parts:
    """What a lean build holds of the parts that could be left out.

    A part is a source file, the optimisation of one, or some kernels of a CUDA file, named `FILE:KERNELS`.
    Each part that is left out has a placeholder, which prints its name when a launch reaches it.
    """

    compiled: frozenset[str] = frozenset()
    edits_files: bool = False  # If not, the files that are compiled are whole, and all optimised.

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the parts of the build in this folder, or None if it is a whole build."""
        if not (folder / _PARTS_FILE).exists():
            return None
        compiled, edits_files = json.loads((folder / _PARTS_FILE).read_text())
        return cls(frozenset(compiled), edits_files)

    def write(self, folder: Path) -> None:
        (folder / _PARTS_FILE).write_text(json.dumps([sorted(self.compiled), self.edits_files]))


def lacked_in(output: str) -> set[str]:
    """Return the parts whose placeholders reported themselves in a launch's output."""
    lacked = set()
    for names in re.findall(rf"{MARK} <([^\n]*)>", output):
        lacked.update(names.split())
    return lacked


def is_kernel(part: str) -> bool:
    """Return whether the part is one or more kernels, which unlike a file or a call need no further part."""
    _, _, within_file = part.partition(":")
    return bool(within_file) and not within_file.startswith(CALL)


class BuildWatcher(Protocol):
    """Shows the user how a build is going."""

    def count(self, how_far: str) -> None: ...

    def notice(self, text: str) -> None: ...


@dataclass(frozen=True)
class BuildContext:
    """All that a `BuildSource` is given to make one build."""

    source: Path  # a clean checkout of `tree`, unless the build is a published one
    scratch: Path  # a folder beside `source`, which has the same path from build to build
    keep: Path  # an empty folder for all that a launch needs, which is moved afterwards
    tree: str
    shell: Shell  # It carries ccache's settings.
    ccache: bool
    jobs: int
    commit: str
    watcher: BuildWatcher
    # `share(name, fill)` stores libraries that several builds need, calling `fill` with a folder unless they
    # are stored already. It returns the value for `BuildInfo.libraries`.
    share: Callable[[str, Callable[[Path], None]], str | None]
    parts: Parts | None = None  # what a lean build is to hold, or None for a whole build
    locks: Path | None = None  # a folder for lock files, which the builds that are made at once all get


@dataclass(frozen=True)
class BuildInfo:
    """What a `BuildSource` knows of a build that it has made."""

    # It is equal for two builds that are the same program. If it is None, the kept files are compared.
    identity: str | None = None
    # These are all the paths of the tree that the build read, by the compiler's own lists, if they are known.
    inputs: frozenset[str] = frozenset()
    libraries: str | None = None  # the libraries that it shares with other builds
    asset: str = ""  # the name that it was published under
    origin: str = ""  # what else tells that file from another of its name


@dataclass(frozen=True)
class Build:
    """A finished build in the store. The fields after `commit` are those of its `BuildInfo`."""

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
    """Makes a project's builds for one target.

    `kind`, `settings`, `settings_tell_lean`, `toolchain` and the two patterns of variables go into the ids
    of stored runs, so their values are a stored format. See `keys.py`.
    """

    kind: ClassVar[str]
    # Its commands are the user's, so its builds may name the checkout, and its launches may write files.
    is_arbitrary: ClassVar[bool] = False
    is_published: ClassVar[bool] = False  # It downloads its builds.
    failure: ClassVar[str] = "does not build"  # what is said of a commit that gives no build
    # These are regular expressions for the names of the project's own environment variables.
    option_variables: ClassVar[str] = ""  # those that its build reads as options
    launch_variables: ClassVar[str] = ""  # those that only a launch reads
    repository: Repository
    target: Target
    table: ProjectTable
    lean: bool = False  # Its builds hold only the parts that they are asked for.
    left_out: tuple[str, ...] = ()  # gitignore patterns of files that no build needs

    @property
    def lacks_kernels(self) -> bool:
        """Return whether its builds leave out GPU kernels."""
        return self.lean and self.target.backend in ("cuda", "hip")

    @property
    def settings_tell_lean(self) -> bool:
        """Return whether `settings` already differs between lean and whole builds."""
        return False

    @property
    def leaves_cores_idle(self) -> bool:
        """Return whether two builds are better made at once than in turn, even on a machine of few cores."""
        return self.waits_for_one_unit

    @property
    def waits_for_one_unit(self) -> bool:
        """Return whether most of a nearby commit's build goes to one unit, and so to one core."""
        return False

    def likely_parts(self, header: Header) -> set[str]:
        """Return the parts of a lean build that a model with this header will probably need."""
        return set()

    def is_outdated(self, build: Build, *, fresh: bool) -> bool:
        """Return whether it would now give another build than this one. With `fresh`, doubt is enough."""
        return False

    @abstractmethod
    def settings(self) -> object:
        """Return all that decides what a build is, apart from its tree and toolchain, as JSON values."""

    @abstractmethod
    def toolchain(self) -> Mapping[str, str]:
        """Return the version of each build tool. Raise `BadInput` if one is missing."""

    @abstractmethod
    def check(self, commits: Sequence[str]) -> list[str]:
        """Return notices, or raise `BadInput` if these commits cannot be built as asked. Run no compiler."""

    @abstractmethod
    def build(self, context: BuildContext) -> BuildInfo:
        """Make a build in `context.keep`. Raise `Broken` if the tree does not build."""
