"""What a kind of project must say about itself. One instance serves one target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from perfbisect.config.tables import Config
from perfbisect.history.repository import Repository
from perfbisect.history.versions import Naming
from perfbisect.lab.models import ModelFile
from perfbisect.lab.shell import Shell
from perfbisect.lab.targets import Target
from perfbisect.workloads.reading import Reading


@dataclass(frozen=True)
class Setup:
    """What the user asked to have measured on one target."""

    config: Config
    repository: Repository
    target: Target
    model: ModelFile | None  # None for a custom project, and while planning
    args: tuple[str, ...] = ()  # the target's workload arguments, then the user's
    workload: str | None = None
    prompt_tokens: int | None = None
    gen_tokens: int | None = None
    request: Mapping[str, object] = field(default_factory=dict)
    metric: str | None = None
    full_builds: bool = False
    # Build for `output()` and measure every metric that these builds can: only --explain and
    # the look at who else is affected set these.
    for_output: bool = False
    all_metrics: bool = False


class Incomplete(Exception):
    """A lean build lacks code that this launch needs. It is built again, never skipped."""

    def __init__(self, symbol: str, compiled: frozenset[str], args: Sequence[str]) -> None:
        super().__init__(symbol)
        self.symbol = symbol
        self.compiled = compiled
        self.args_used = tuple(args)


@dataclass(frozen=True)
class Site:
    """Where one build happens."""

    source: Path  # a clean checkout of `tree`, with HEAD at `commit`
    scratch: Path  # empty, beside `source`, and at the same path from build to build
    keep: Path  # empty; put here all that a launch needs. It is moved afterwards
    tree: str
    commit: str
    shell: Shell  # carries ccache's settings
    ccache: str | None  # the program, when there is one
    jobs: int
    lacking: Sequence[Incomplete] = ()  # what earlier builds of this tree turned out to lack
    # Called when the build starts to leave cores idle, so that the next ones may start.
    make_room: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Made:
    """What a project knows of a build that it has just made."""

    # Equal for two builds that are the same program. None: compare the kept files.
    identity: str | None = None
    # Every path of the tree that the build read, by the compiler's own lists. None: not known.
    inputs: frozenset[str] | None = None


@dataclass(frozen=True)
class Build:
    folder: Path  # the kept files
    tree: str
    commit: str  # the commit that it was built at, and reports
    identity: str
    inputs: frozenset[str] | None = None


@dataclass(frozen=True)
class Alternative:
    """Workload arguments that give a moved or new setting another value."""

    setting: str
    was: str | None
    now: str
    args: tuple[str, ...]


@dataclass(frozen=True)
class Upstream:
    """The other project's commits that a finding merged, and an equivalent workload for them."""

    project: "Project"
    good: str
    bad: str
    metric: str


class Project(ABC):
    kind: ClassVar[str]
    naming: ClassVar[Naming]
    home_url: ClassVar[str | None] = None  # cloned when the user names no repository
    left_out: tuple[str, ...] = ()  # gitignore-style patterns that no build needs
    needs_model: ClassVar[bool] = True
    has_upstream: ClassVar[bool] = False
    benchmark_paths: ClassVar[tuple[str, ...]] = ()  # prefixes of the benchmark's own source
    output_tolerance: ClassVar[float] = 0.01  # numbers in `output()` that are this close are the same

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @classmethod
    def is_own(cls, repository: Repository, commit: str) -> bool:
        """Whether the commit holds this project: detects the kind, and filters candidates."""
        return True

    def check_workload(self, commits: Sequence[str]) -> list[str]:
        """Notices about the user's arguments at these commits, or `BadInput`. Needs no compiler or model."""
        return []

    @abstractmethod
    def toolchain(self, shell: Shell) -> Mapping[str, str]:
        """The version of each build tool, or `BadInput` naming the one that is missing."""

    @abstractmethod
    def build_settings(self) -> object:
        """All but the tree and the toolchain that decides what a build is, as JSON values."""

    @abstractmethod
    def build(self, site: Site) -> Made:
        """Raises `Broken` if the tree does not build."""

    @abstractmethod
    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        """One launch, with `args` overriding the user's. Raises `Broken` unless the right thing ran."""

    @abstractmethod
    def describe(self, commit: str) -> str:
        """The launch as a command for people: no secrets, and the model by its file name."""

    def shown_args(self) -> tuple[str, ...]:
        """The workload arguments as a report may show them."""
        return self.setup.args

    def leaves_cores_idle(self) -> bool:
        """Whether a second build beside the first is nearly free on a large machine."""
        return False

    def more_metrics(self) -> bool:
        """Whether `all_metrics` would measure anything more with these builds."""
        return self.needs_model

    def alternatives(self, before: Reading, after: Reading, build: Build) -> list[Alternative]:
        """Ways to run `build` (which gave `after`) with the other values of settings that moved."""
        return []

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        """The cells of --sweep: workload arguments that all these commits understand."""
        return []

    def gives_output(self) -> bool:
        return type(self).output is not Project.output

    def output(self, build: Build, shell: Shell) -> str | None:
        """What a `for_output` build computes from a fixed input. None if the project cannot say."""
        return None

    def upstream(self, parent: str, commits: Sequence[str], metric: str) -> Upstream | None:
        """What `commits`, which follow `parent`, merged from another project."""
        return None
