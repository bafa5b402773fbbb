"""What is run on a build, and what one launch yields."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from perfbisect.builds.source import Build
from perfbisect.config import Config
from perfbisect.digest import digest
from perfbisect.git.repository import Repository
from perfbisect.journal.records import Work
from perfbisect.machine.targets import Target
from perfbisect.models.choice import ModelChoice
from perfbisect.models.storage import ModelFile
from perfbisect.options import WorkloadOptions
from perfbisect.system import native
from perfbisect.system.secrets import without_secrets
from perfbisect.system.shell import Shell
from perfbisect.workloads.model_path import model_argument
from perfbisect.workloads.prompts import read_prompt

Settings = Mapping[str, str]


@dataclass(frozen=True)
class Timed:
    """The last stretch of a launch that went into a value, so that a profile can leave out the rest."""

    seconds: float
    work: int
    unit: str = "token"
    over_by: float = math.inf  # by `time.monotonic`, where the launch went on to other work
    followed_by: float = 0  # seconds of other work before then


@dataclass(frozen=True)
class Value:
    amount: float
    unit: str
    better: Literal["higher", "lower"]
    last_digit: float = 0  # what one in the last printed place is worth; 0 where that is too little to matter
    timed: Timed | None = field(default=None, compare=False)
    printed_unit: str = ""  # what a custom workload printed with the number, before it was converted

    def stored(self) -> Sequence[object]:
        """Return the fields that the journal keeps."""
        fields = (self.amount, self.unit, self.better, self.last_digit)
        return (*fields, self.printed_unit) if self.printed_unit else fields

    @classmethod
    def from_stored(cls, fields: Sequence[Any]) -> Self:
        names = ("amount", "unit", "better", "last_digit", "printed_unit")
        return cls(**dict(zip(names, fields, strict=False)))


@dataclass(frozen=True)
class Reading:
    values: Mapping[str, Value] = field(default_factory=dict)
    # The settings that the program says it ran with. A moved default shows here.
    # A custom workload gives its `RowNotes`.
    settings: Settings = field(default_factory=dict)
    output: str = ""  # what an output check computed
    is_settled: bool = True  # otherwise it takes another launch to name the values


@dataclass(frozen=True)
class Alternative:
    """Workload arguments that give a moved or new setting another value."""

    setting: str
    was: str | None
    now: str
    args: tuple[str, ...]


@dataclass(frozen=True)
class Variation:
    """Workload arguments under which a gap may show that the usual ones hide."""

    args: tuple[str, ...]
    concerns_weights: bool = False  # chooses the kernels that multiply them, so each quantisation differs


@dataclass(frozen=True)
class Workload(ABC):
    """A benchmark or an output check. Only `launch` is required."""

    repository: Repository
    target: Target
    config: Config
    options: WorkloadOptions  # its `args` start with the target's
    model: ModelFile | None = None  # None if it needs none
    all_metrics: bool = False  # also load time and memory
    source_folders: ClassVar[tuple[str, ...]] = ()  # where the tree has the benchmark itself
    needs_model: ClassVar[bool] = True  # if its project does

    @property
    def revision(self) -> int:
        """Raised when readings change meaning, so that older launches are not reused."""
        return 0

    @cached_property
    def prompt_text(self) -> str:
        """Of --prompt-file, or empty."""
        return read_prompt(self.options.prompt_file) if self.options.prompt_file else ""

    @property
    def room(self) -> int:
        """The most tokens that the user's flags leave to one request. 0 if they set no limit."""
        return 0

    @property
    def request_fields(self) -> Mapping[str, object]:
        return self.config.requests.get(self.options.request or "", {})

    @property
    def model_name(self) -> str:
        return self.model.name if self.model else "MODEL"

    @property
    def speculates(self) -> bool:
        """Whether its arguments ask for speculative decoding."""
        return False

    @abstractmethod
    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        """One launch, with `args` overriding the user's. Raises `Broken` unless the right thing ran."""

    def command_on(self, build: Build, program: str) -> list[str]:
        """Runs one of llama.cpp's programs on the model, from the build's folder."""
        return [str(build.folder / (program + native.PROGRAM_SUFFIX)), "-m", self.model_for(build)]

    def model_for(self, build: Build) -> str:
        assert self.model
        return model_argument(self.model.path, build.folder)

    def check(self, commits: Sequence[str]) -> list[str]:
        """Notices about the user's arguments at these commits, or `BadInput`. Needs no compiler or model."""
        return []

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        """Without the arguments that cannot work with this model, and notices of what it cannot show."""
        return self, []

    def describe(self, commit: str) -> str:
        """The launch as a command for people: no secrets, and the model by its file name."""
        return ""

    def tokens(self, commit: str) -> dict[str, int]:
        """How many one launch processes as prompts (pp) and generates (tg), if that is known."""
        return {}

    def work(self, commit: str) -> Work:
        command = digest(self.config.workload.command, without_secrets(self.options.args), self.options.model)
        return Work(command, self.tokens(commit), self.model.size if self.model else 0)

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        """Arguments that give the `needed` metrics much sooner than a launch of `seconds` gave `usual`."""
        return ()

    def alone(self, commit: str, metric: str) -> tuple[str, ...]:
        """Arguments that make a launch end with this metric's work, where it would not."""
        return ()

    def known_names(self, metrics: Collection[str], settings: Mapping[str, str] = {}) -> Mapping[str, str]:
        """For those of one launch's metrics that earlier launches gave under another name, that name."""
        return {}

    def agreement(self, output: str) -> str | None:
        """Of an output check that gives a verdict and no numbers: what to say if two commits share it."""
        return None

    def expanded_args(self) -> tuple[str, ...]:
        """The workload arguments, with the content of any settings file that they name."""
        return self.options.args

    def shown_args(self) -> tuple[str, ...]:
        """The workload arguments as a report may show them."""
        return tuple(without_secrets(self.expanded_args()))

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        """Ways to run `tree`, which has the settings `after`, with the other values of those that moved."""
        return []

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        """The cells of compare's --sweep: workload arguments that all these commits understand."""
        return []

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        """The same for a bisect's, the likeliest first. They leave the user's own settings alone."""
        return []


def at_which(changes: Mapping[str, Sequence[str]]) -> list[str]:
    """From what is changed at each commit, notices that name the commit unless they hold for all."""
    notices = []
    for change in dict.fromkeys(change for listed in changes.values() for change in listed):
        commits = [commit[:9] for commit, listed in changes.items() if change in listed]
        notices.append(
            f"At {commits[0]} and commits like it, " * (len(commits) < len(changes)) + f"{change}."
        )
    return notices
