"""What a kind of project offers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from perfbisect.builds.published import PublishedBuild
from perfbisect.builds.source import BuildSource
from perfbisect.errors import BadInput
from perfbisect.git.naming import Naming
from perfbisect.git.repository import Repository
from perfbisect.inputs.pasted_command import PastedCommand, Programs
from perfbisect.options import BuildOptions, Options, WorkloadOptions
from perfbisect.projects.names import Kind
from perfbisect.system import host
from perfbisect.workloads.resources import RESOURCE_METRICS
from perfbisect.workloads.workload import Settings, Workload


@dataclass(frozen=True)
class Merged:
    """The upstream commits that a finding brought in, and an equivalent benchmark for them."""

    benchmark: Workload
    good: str
    bad: str
    metric: str  # the finding's metric, as that benchmark names it
    left_out: tuple[str, ...]  # the user's settings that it has no flag for


@dataclass(frozen=True)
class Upstream:
    project: "Project"
    # From a finding's benchmark, parent, commits and metric, and the settings that its last commit ran with.
    merged: Callable[[Workload, str, Sequence[str], str, Settings], Merged | None]


@dataclass(frozen=True)
class Project:
    kind: Kind
    benchmark: Callable[[WorkloadOptions], type[Workload]]
    output_check: Callable[[Workload], type[Workload]]  # for a benchmark
    compiled: Callable[[Workload, BuildOptions], BuildSource]
    published: type[PublishedBuild] | None = None
    tolerance: float = 0.01  # numbers that the output check gives are the same if they are this close
    markers: tuple[str, ...] = ()  # each of its commits has one of these files
    naming: Naming = field(default_factory=Naming)
    programs: Programs | None = None
    home_url: str | None = None  # cloned when the user names no repository
    needs_model: bool = True
    upstream: Upstream | None = None
    # Takes a pasted command into the options, as BAD would read it, with notices.
    read_pasted: Callable[[PastedCommand, Options, Repository, str], tuple[Options, list[str]]] | None = None

    def build_source(self, workload: Workload, options: BuildOptions) -> BuildSource:
        if not workload.options.releases:
            return self.compiled(workload, options)
        if not self.published:
            raise BadInput("--releases is for llama.cpp and KoboldCpp. A custom project is always built.")
        table, asset = workload.config.project, workload.options.asset
        return self.published(workload.repository, workload.target, table, asset=asset and asset.strip())

    def is_own(self, repository: Repository, commit: str) -> bool:
        """Whether the commit holds this project: detects the kind, and filters candidates."""
        return not self.markers or any(repository.exists(commit, path) for path in self.markers)


def is_lean(workload: Workload, options: BuildOptions, backends: Collection[str]) -> bool:
    """By default on those backends, and on HIP if the target asks for it."""
    backend, asked = workload.target.backend, workload.target.table.lean
    chosen = asked is not False if backend in backends else backend == "hip" and bool(asked)
    # Leaving code out may change load time and memory. Placeholders need an ELF linker.
    return chosen and not (
        options.full_builds or workload.options.metric in RESOURCE_METRICS or host.IS_MACOS or host.IS_WINDOWS
    )
