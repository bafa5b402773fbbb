"""What is run on a build, and what one launch yields: its speeds, its load time and its memory."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self

from perfbisect.builds.source import Build
from perfbisect.config import Config
from perfbisect.errors import BadInput
from perfbisect.flags import FlagTable, KnownFlag
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.models.choice import ModelChoice
from perfbisect.models.placement import Placement, placement_in
from perfbisect.models.storage import ModelFile
from perfbisect.options import WorkloadOptions
from perfbisect.search.outputs import Rounding
from perfbisect.system.files import read_input_text
from perfbisect.system.processes import ram_used, with_descendants
from perfbisect.system.secrets import without_secrets
from perfbisect.system.shell import Shell
from perfbisect.workloads.row_notes import RowNotes
from perfbisect.workloads.timing import Timing

Settings = Mapping[str, str]

MEMORY_METRICS = ("peak_ram", "peak_vram")
RESOURCE_METRICS = ("load_time", *MEMORY_METRICS)
_MIB = 1024 * 1024
_MAX_PROMPT_FILE = 4 * _MIB
_NOT_PART_OF_A_LAUNCH = {"check", "timeout", "take_turns"}  # These are keys of the config's [workload].
# Fewer tokens of a prompt ("pp"), a generation ("tg") or a depth ("d") would run other kernels.
_FEWEST_TOKENS_ON_CPU = {"pp": 32, "tg": 8, "d": 128}
_FEWEST_TOKENS_ON_GPU = {"pp": 512, "tg": 16, "d": 1024}


@dataclass(frozen=True)
class Timed:
    """The last stretch of a launch that went into a value, so that a profile can leave out the rest."""

    seconds: float
    work: int
    unit: str = "token"
    # If the launch went on to other work, the stretch had ended by this reading of `time.monotonic`.
    over_by: float = math.inf
    # This many seconds of other work came between the stretch and `over_by`.
    followed_by: float = 0


@dataclass(frozen=True)
class Value:
    """One metric of one launch."""

    amount: float
    unit: str
    better: Literal["higher", "lower"]
    # This is what one in the last printed place is worth, or 0 where that is too little to matter.
    last_digit: float = 0
    timed: Timed | None = field(default=None, compare=False)
    # A custom workload printed this unit with the number, before the amount was converted.
    printed_unit: str = ""
    # The program counted it. No clock is in it, so it may well be the same in every launch.
    is_count: bool = False
    # Builds that do equally well may differ by this amount in every launch, as when their replies differ.
    leeway: float = 0

    def stored(self) -> Sequence[object]:
        """Return the fields that the journal keeps."""
        fields = (self.amount, self.unit, self.better, self.last_digit)
        seldom_set = (self.printed_unit, self.is_count, self.leeway)
        return (*fields, *seldom_set) if any(seldom_set) else fields

    @classmethod
    def from_stored(cls, fields: Sequence[Any]) -> Self:
        """Return the value that `stored` gave these fields for."""
        names = ("amount", "unit", "better", "last_digit", "printed_unit", "is_count", "leeway")
        return cls(**dict(zip(names, fields, strict=False)))


@dataclass(frozen=True)
class Reading:
    """All that one launch yields."""

    values: Mapping[str, Value] = field(default_factory=dict)
    # The program says that it ran with these settings. A moved default shows here.
    settings: Settings = field(default_factory=dict)
    # An output check has computed this.
    output: str = ""
    # This is false if it takes another launch to know what the values are called.
    is_settled: bool = True
    row_notes: RowNotes = field(default_factory=RowNotes)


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
    # They choose the kernels that multiply the weights, so each quantisation may behave differently.
    concerns_weights: bool = False


class Smaller(NamedTuple):
    """A workload that does less of another's work."""

    workload: "Workload"
    # Each word of the other's metrics that has changed, such as "pp2048", leads to what it has become.
    words: Mapping[str, str]

    def name_of(self, metric: str) -> str:
        """Return what one of the other's metrics is called here."""
        return re.sub(r"\w+", lambda word: self.words.get(word[0], word[0]), metric)


@dataclass(frozen=True)
class Workload(ABC):
    """A benchmark or an output check. A subclass needs only `launch`; every other method has a default."""

    repository: Repository
    target: Target
    config: Config
    options: WorkloadOptions  # Its `args` start with the target's.
    model: ModelFile | None = None  # This is None if the workload needs no model.
    all_metrics: bool = False  # Load time and memory are measured too.

    # The project's tree has the benchmark itself in these folders.
    source_folders: ClassVar[tuple[str, ...]] = ()
    # This is false for a workload that runs no model although its project does.
    needs_model: ClassVar[bool] = True
    # This is what is known of its program's flags.
    flag_table: ClassVar[FlagTable[KnownFlag]] = FlagTable("the workload")

    # Checking and launching

    def check(self, commits: Sequence[str]) -> list[str]:
        """Return notices about the user's arguments at these commits, or raise `BadInput`.

        This needs neither a compiler nor the model.
        """
        return []

    def suited_to(self, model: ModelChoice) -> tuple[Self, list[str]]:
        """Return the workload without the arguments that cannot work with a model, and notices on that."""
        return self, []

    @abstractmethod
    def launch(self, build: Build, shell: Shell, timeout: float, args: Sequence[str] = ()) -> Reading:
        """Launch once, with `args` overriding the user's. Raise `Broken` unless the right thing ran."""

    @property
    def timing(self) -> Timing | None:
        """Return how its figures are timed, or None if two of its launches may not exist at once."""
        return None

    def known_names(self, metrics: Collection[str], notes: RowNotes) -> Mapping[str, str]:
        """Map each of a launch's metrics that earlier launches gave under another name to that name."""
        return {}

    @property
    def rounding(self) -> Rounding:
        """Return by how much harmless rounding may change this check's output."""
        return Rounding()

    @property
    def allowed_rounding(self) -> Rounding:
        """Return by how much two outputs may differ and be alike: the check's own figure, or --rounding."""
        asked = self.options.rounding
        return self.rounding if asked is None else Rounding(asked, min(asked, self.rounding.words))

    def agreement(self, output: str) -> str | None:
        """Return what to say if two commits share this output, for a check that gives only a verdict."""
        return None

    # What a launch is given

    def identity(self, patch_texts: Sequence[bytes]) -> list[object]:
        """Return all that a launch with these patches depends on, besides the build and the machine.

        Stored runs are found by a digest of it, so a part is added only where its option is used.
        """
        asked = self.options
        parts: list[object] = [
            self.target.env,
            self.config.workload.model_dump(exclude=_NOT_PART_OF_A_LAUNCH, exclude_defaults=True),
            self.model.sha256 if self.model else None,
            [asked.args, self.expanded_args(), asked.workload, asked.prompt_tokens, asked.gen_tokens],
            [self.request_fields, asked.metric, self.all_metrics],
            patch_texts,
        ]
        if asked.concurrency:
            parts.append({"concurrency": asked.concurrency})
        if asked.prompt_file:
            parts.append({"prompt": self.prompt_text})
        if self.replayed:
            parts.append({"replay": self.replayed})
        if self.revision:
            parts.append({"revision": self.revision})
        return parts

    @property
    def revision(self) -> int:
        """Return a number that is raised when readings change meaning, so older launches are not reused."""
        return 0

    @cached_property
    def prompt_text(self) -> str:
        """Return the text of --prompt-file, which is empty if that option was not given."""
        path = self.options.prompt_file
        if not path:
            return ""
        text = read_input_text(path, "prompt file", _MAX_PROMPT_FILE)
        if not text.strip():
            raise BadInput(f"The prompt file {path.name} is empty.")
        return text

    @property
    def replayed(self) -> str:
        """Return a digest of the requests of --replay, which is empty if that option was not given."""
        return ""

    @property
    def request_fields(self) -> Mapping[str, object]:
        """Return the fields that --request adds to each request to a server."""
        return self.config.requests.get(self.options.request or "", {})

    @property
    def speculates(self) -> bool:
        """Return whether the arguments ask for speculative decoding."""
        return False

    @property
    def placement(self) -> Placement:
        """Return which weights the arguments put on the GPUs."""
        if self.target.backend == "cpu":
            return Placement(gpu_layers=(0,))
        return placement_in(self.expanded_args(), self.flag_table)

    def expanded_args(self) -> tuple[str, ...]:
        """Return the workload arguments, with the content of any settings file that they name."""
        return self.options.args

    def tokens(self, commit: str) -> dict[str, int]:
        """Return how many tokens one launch reads ("pp") and generates ("tg"), if that is known."""
        return {}

    # What a report shows

    @property
    def model_name(self) -> str:
        """Return the model's file name, or a placeholder while there is no model."""
        return self.model.name if self.model else "MODEL"

    def shown_args(self) -> tuple[str, ...]:
        """Return the workload arguments without any secret."""
        return tuple(without_secrets(self.expanded_args()))

    def describe(self, commit: str) -> str:
        """Return the launch as a command for people, without secrets and with the model's file name."""
        return ""

    # Other arguments to launch with

    def shorter(
        self,
        commit: str,
        usual: Mapping[str, float],
        seconds: float,
        needed: Collection[str],
        *,
        roughly: bool,
    ) -> tuple[str, ...]:
        """Return arguments that give the `needed` metrics much sooner, or none if there are no such.

        A full launch has taken `seconds`, and has given the values in `usual`.
        """
        return ()

    def smaller(self, commit: str, divisor: int) -> Smaller | None:
        """Return the workload with one repetition and its tokens divided, or None if it has no such form."""
        return None

    def fewer_tokens(self, phase: str, tokens: int, divisor: int) -> int:
        """Return the divided tokens of a phase, or the fewest that still do its kind of work."""
        fewest = _FEWEST_TOKENS_ON_CPU if self.target.backend == "cpu" else _FEWEST_TOKENS_ON_GPU
        return min(tokens, max(tokens // divisor, fewest[phase]))

    def made_smaller(self, options: WorkloadOptions, words: Mapping[str, str]) -> Smaller:
        """Return the workload with these options, and with --metric under its new name."""
        metric = Smaller(self, words).name_of(options.metric) if options.metric else None
        return Smaller(replace(self, options=replace(options, metric=metric)), words)

    def alone(self, commit: str, metric: str) -> tuple[str, ...]:
        """Return arguments that make a launch end with this metric's work, where it otherwise would not."""
        return ()

    def alternatives(self, before: Settings, after: Settings, tree: str) -> list[Alternative]:
        """Return ways to run `tree`, whose settings are `after`, with other values of those that moved."""
        return []

    def sweep(self, commits: Sequence[str]) -> list[tuple[str, ...]]:
        """Return the arguments of each cell of a comparison's --sweep. All these commits understand them."""
        return []

    def variations(self, commits: Sequence[str]) -> list[Variation]:
        """Return the cells of a bisect's --sweep, the likeliest first. They keep the user's own settings."""
        return []


def converses(options: WorkloadOptions) -> bool:
    """Return whether the options ask for a conversation: perfbisect's own, or the user's."""
    return options.workload == "chat" or options.replay is not None


def notices_by_commit(changes: Mapping[str, Sequence[str]]) -> list[str]:
    """Turn what was changed at each commit into notices, which name a commit unless they hold for all."""
    commits_by_change: dict[str, list[str]] = {}
    for commit, own_changes in changes.items():
        for change in dict.fromkeys(own_changes):
            commits_by_change.setdefault(change, []).append(commit)
    notices = []
    for change, commits in commits_by_change.items():
        if len(commits) < len(changes):
            notices.append(f"At {commits[0][:9]} and commits like it, {change}.")
        else:
            notices.append(f"{change}.")
    return notices


def wanted_resources(workload: Workload) -> tuple[str, ...]:
    """Return the resource metrics that were asked for. Watching others would take time from the workload."""
    target = workload.target
    metric = workload.options.metric
    if metric == "peak_vram" and target.backend == "cpu":
        raise BadInput(f"Target {target.name} runs on the CPU and uses no VRAM. Use --metric peak_ram.")
    return tuple(name for name in RESOURCE_METRICS if workload.all_metrics or name == metric)


class MemoryWatch:
    """Keeps the most memory that a process and its descendants held together. Call it often with the pid."""

    def __init__(self, target: Target, metrics: Collection[str]) -> None:
        self._target = target
        self._peaks = {name: 0 for name in MEMORY_METRICS if name in metrics}
        if target.backend == "cpu":
            self._peaks.pop("peak_vram", None)

    def __call__(self, pid: int) -> None:
        if not self._peaks:
            return
        pids = with_descendants(pid)
        for name, peak in self._peaks.items():
            used = ram_used(pids) if name == "peak_ram" else self._target.vram_used(pids)
            self._peaks[name] = max(peak, used or 0)

    def values(self) -> dict[str, Value]:
        """Return the peaks, without those that could not be read."""
        return {name: Value(peak / _MIB, "MiB", "lower") for name, peak in self._peaks.items() if peak}
