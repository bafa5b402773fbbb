"""What a kind of project gives to the code that knows no project: its workloads, builds and names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields

from perfbisect.builds.published import PublishedBuild
from perfbisect.builds.source import BuildSource
from perfbisect.errors import BadInput
from perfbisect.git.naming import Naming
from perfbisect.git.repository import Repository
from perfbisect.inputs.pasted_command import PastedCommand, Programs
from perfbisect.models.header import Header
from perfbisect.options import BuildOptions, Options, WorkloadOptions
from perfbisect.projects.names import Kind, built_in_titles, facts_of
from perfbisect.workloads.workload import Settings, Workload


@dataclass(frozen=True)
class Merged:
    """The upstream commits that a finding brought in, and an equivalent benchmark for them."""

    benchmark: Workload
    good: str
    bad: str
    metric: str  # This is the finding's metric, as that benchmark names it.
    left_out: tuple[str, ...]  # That benchmark has no flag for these settings of the user's.


@dataclass(frozen=True)
class ArchitectureChange:
    """A commit that changes only the code of some architectures of models."""

    commit: str
    subject: str
    architectures: tuple[str, ...]


# This takes GOOD, BAD, and what tells whether a path counts.
FindArchitectureChanges = Callable[[Repository, str, str, Callable[[str], bool]], list[ArchitectureChange]]


@dataclass(frozen=True)
class Upstream:
    """The project that another one merges from."""

    project: "Project"
    # This takes a finding's benchmark, parent, commits and metric, and the settings of its last commit.
    merged: Callable[[Workload, str, Sequence[str], str, Settings], Merged | None]


@dataclass(frozen=True)
class Project:
    kind: Kind
    # This chooses the workload that measures speed, and the next one the check of that workload's output.
    benchmark: Callable[[WorkloadOptions], type[Workload]]
    output_check: Callable[[Workload], type[Workload]]
    compiled: Callable[[Workload, BuildOptions], BuildSource]
    published: type[PublishedBuild] | None = None
    needs_model: bool = True
    # This returns what a model needs and a commit surely does not know, or None.
    lacked_by: Callable[[Repository, str, Header], str | None] | None = None
    architecture_changes: FindArchitectureChanges | None = None
    upstream: Upstream | None = None
    naming: Naming = field(default_factory=Naming)
    programs: Programs | None = None
    # This takes a pasted command into the options, as BAD would read it, and also returns notices.
    read_pasted: Callable[[PastedCommand, Options, Repository, str], tuple[Options, list[str]]] | None = None

    @property
    def home_url(self) -> str | None:
        """Return the repository that is cloned when the user names none."""
        return facts_of(self.kind).home_url

    def build_source(self, workload: Workload, options: BuildOptions) -> BuildSource:
        """Return where the workload's builds come from: the compiler, or with --releases the downloads."""
        if not workload.options.releases:
            return self.compiled(workload, options)
        if not self.published:
            raise BadInput(f"--releases is for {built_in_titles('and')}. A custom project is always built.")
        asset = workload.options.asset
        if asset:
            asset = asset.strip()
        return self.published(workload.repository, workload.target, workload.config.project, asset=asset)

    def check_of(self, benchmark: Workload) -> Workload:
        """Return the output check that goes with a benchmark. It has the same model and arguments."""
        return self.output_check(benchmark)(*(getattr(benchmark, each.name) for each in fields(benchmark)))

    def is_own(self, repository: Repository, commit: str) -> bool:
        """Tell whether the commit holds this project. Every commit holds a custom one."""
        markers = facts_of(self.kind).markers
        return not markers or any(repository.exists(commit, path) for path in markers)
