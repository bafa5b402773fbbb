"""result.json: everything a report needs. Fields may be added, never renamed or removed."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

FORMAT = 1
WORKING_TREE = "working tree"  # the label of a snapshot
MAX_REPEATED = 4096  # entries that the findings of one step may repeat in all: 64 metrics that all move
Verdict = Literal["culprit", "range", "gradual", "not_reproduced", "inconclusive", "error", "compared"]
Kind = Literal["bisect", "compare", "check", "watch"]
Obstacle = Literal["digits", "variation", "masked", "unreleased"]  # why running again would not help
DoubtKind = Literal[
    "huge_gap", "failures", "lost_rows", "from_zero", "slow_launches", "digits", "left_out", "output"
]
OpenKind = DoubtKind | Literal["broken", "noise", "history", "no_device"]


class ResultModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Commit(ResultModel):
    subject: str
    date: str = ""
    label: str | None = None  # b1442, v1.56
    pull_request: int | None = None
    files: int = 0
    added: int = 0
    removed: int = 0
    author: str | None = None

    @field_validator("author")
    @classmethod
    def _only_a_name(cls, text: str | None) -> str | None:
        """People put addresses and handles there, and a report must not notify or expose anyone."""
        without_addresses = re.sub(r"[^\s@]+@\S+|<[^>]*>", " ", (text or "")[:200])
        return " ".join(re.sub(r"[@`*<>\[\]]", "", without_addresses).split())[:60] or None


class Change(ResultModel):
    """One metric on two sides. `change` is `after / before - 1`; `interval` is its 95% interval."""

    metric: str
    unit: str
    better: Literal["higher", "lower"]
    before: float
    after: float
    change: float
    interval: tuple[float, float]
    before_target: str | None = None
    setting: str | None = None  # the workload arguments of one cell of a sweep
    model: str | None = None  # in a check

    def is_clear(self, min_effect: float) -> bool:
        low, high = self.interval
        return abs(self.change) >= min_effect and not low <= 0 <= high


def largest_first(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: -abs(math.log1p(change.change)))


class Remedy(ResultModel):
    """The culprit measured with another value of a setting whose default moved or is new."""

    setting: str
    was: str | None
    now: str
    args: str  # in the project's own spelling
    recovers: float | None  # the part of the step that comes back; None if it did not run


class Check(ResultModel):
    """One question of --explain. `summary` is a whole sentence, also when there is no answer."""

    status: Literal["yes", "no", "unknown"]
    summary: str
    commit: str | None = None
    measured: Change | None = None
    recovers: float | None = None


class Hunk(ResultModel):
    path: str
    start: int
    lines: int
    diff: str = ""


class Source(ResultModel):
    commit: str
    path: str
    start: int
    lines: int


class Time(ResultModel):
    """Seconds a launch on each side, and the part of the whole change that their difference is."""

    before: float
    after: float
    share: float


class Kernel(Time):
    """A GPU kernel, a Vulkan operation or a function. Sampling counts no calls."""

    name: str
    calls_before: int | None = None
    calls_after: int | None = None
    source: Source | None = None


class Profile(ResultModel):
    """How an explanation's `kernels` were measured, and the rest of the time. Or why there are none."""

    metric: str
    setting: str | None = None
    missing: str | None = None
    profiler: str | None = None
    work: int | None = Field(default=None, ge=1, le=2**53)  # that the seconds are for. None: a whole launch
    work_unit: str | None = None
    others: Time | None = None  # in kernels that are not listed
    outside: Time | None = None  # in none
    notes: list[str] | None = None  # what could mislead


class Explanation(ResultModel):
    profile: Profile | None = None
    kernels: list[Kernel] = Field(default_factory=list)
    same_output: Check | None = None
    revert: Check | None = None  # yes: reverting the culprit on BAD undoes most of the step
    tip: Check | None = None  # yes: the tip of the branch still has the change
    lines: Check | None = None  # yes: `hunks` were confirmed to carry the step
    hunks: list[Hunk] = Field(default_factory=list)
    unfinished: bool | None = None  # the budget ended the reduction, so `hunks` may be far too many
    patch: str | None = None  # undoes `hunks`; relative to --out

    @property
    def has_lines(self) -> bool:
        """That are worth posting."""
        return bool(self.hunks and self.lines and self.lines.status == "yes" and not self.unfinished)


class ReleaseStep(ResultModel):
    """The step between two published builds that a finding is, or was narrowed from."""

    good: str
    bad: str
    assets: tuple[str, str]
    measured: Change
    could_matter: list[str]  # the commits between them that change a file which this backend may use
    from_source: bool = False  # the finding's own figures are those of compiled builds
    packaging: bool = False  # no commit could matter, or compiled builds do not show the step
    compiled: bool = False  # that is how it was found to be packaging
    in_source: Change | None = None  # what they show instead, unless they are one program
    command: str | None = None  # finishes the search where there is a compiler


class Finding(Change):
    kind: Literal["commit", "range"]
    commits: list[str]
    share: float
    bisect_log: str
    parent: str = ""  # the working commit that it was confirmed against
    merges: list[str] = Field(default_factory=list)  # merges that brought it in, outermost first
    metrics: list[Change] = Field(default_factory=list)  # every metric, parent against culprit
    other_targets: dict[str, list[Change]] = Field(default_factory=dict)
    remedies: list[Remedy] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    first_landing: str | None = None  # an earlier commit that added the same lines
    unmeasured_rewrites: list[str] = Field(default_factory=list)  # later commits that change its lines
    revert_failed: bool = False  # on BAD it conflicts, or does not build or run
    upstream: "Finding | None" = None
    explanation: Explanation | None = None
    releases: ReleaseStep | None = None


def with_upstream(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        yield finding
        yield from with_upstream([finding.upstream] if finding.upstream else [])


def carriers(findings: Sequence[Finding], entries: int) -> Sequence[Finding]:
    """Which findings of one step hold a list that they share. Were it always all, size would be quadratic."""
    return findings if len(findings) * entries <= MAX_REPEATED else findings[:1]


class Span(ResultModel):
    good: str
    bad: str


class OpenSpan(Span):
    """The commits after `good`, up to `bad`, which a watch has not been able to judge."""

    kind: OpenKind
    summary: str  # why not, as a whole sentence
    lost_rows: list[str] = Field(default_factory=list)  # if it is open in these metrics alone


class Dip(ResultModel):
    metric: str
    first_seen: str
    gone_by: str
    change: float


class Dismissed(ResultModel):
    """A confirmed change that is not named: it is within luck, or reverting it on BAD recovers nothing."""

    metric: str
    commit: str
    change: float
    reason: Literal["luck", "revert"]


class SlowLaunches(ResultModel):
    """At each end: how many launches were far slower than its usual one, and how many it had."""

    metric: str
    change: float  # of a slow launch against a usual one
    good: tuple[int, int]
    bad: tuple[int, int]
    beyond_chance: bool


class Doubt(ResultModel):
    """Why two sides cannot be called alike, whatever their usual launches show."""

    kind: DoubtKind
    summary: str  # a whole sentence
    metrics: list[str] = Field(default_factory=list)


class Probe(ResultModel):
    commit: str
    position: int | None  # 0 is GOOD; None is off the line from GOOD to BAD
    values: dict[str, float] = Field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)  # 95%, of `values`
    same_build_as: str | None = None  # the probe whose launches it shares
    launches: int = 0
    failed_launches: int = 0  # besides those, although it ran at other times
    skipped: str | None = None  # why it could not be used
    log: str | None = None  # relative to --out
    patched: list[str] = Field(default_factory=list)  # the --patch files that applied


class Model(ResultModel):
    name: str
    sha256: str
    generated: bool = False
    twin: bool = False  # random weights in another model's shape
    size: int = 0  # bytes


class SweepCell(ResultModel):
    """The two ends under one model and setting."""

    model: str | None = None  # as --model takes it; None for the run's own
    setting: str = ""  # more workload arguments
    metrics: list[Change] = Field(default_factory=list)
    metric: str | None = None  # it showed a gap, and `metrics` are those of fresh launches
    chosen: bool = False  # they showed it too, so it was bisected
    skipped: str | None = None  # why it could not be measured


class Sweep(ResultModel):
    cells: list[SweepCell]
    untried: int = 0
    stopped: str | None = None  # why, if it was neither finished nor had found a gap

    @property
    def chosen(self) -> SweepCell | None:
        return next((cell for cell in self.cells if cell.chosen), None)


class OlderCommit(ResultModel):
    """One of those that a run with one version compared with BAD."""

    commit: str
    distance: int  # from BAD, along first parents
    metrics: list[Change] = Field(default_factory=list)  # none if it builds the same files
    skipped: str | None = None  # why it could not be measured


class LookBack(ResultModel):
    tried: list[OlderCommit] = Field(default_factory=list)
    good: str | None = None  # the one that differed, and was bisected from
    limit: str | None = None  # why no older one can be tried

    @property
    def farthest(self) -> OlderCommit | None:
        """Of those that work, unless one was found."""
        working = (each for each in self.tried if not each.skipped and self.good in (None, each.commit))
        return max(working, key=lambda each: each.distance, default=None)


class Releases(ResultModel):
    """With --releases, a target's `metrics` and `probes` are those of published builds."""

    good: str  # the releases that stood for the ends
    bad: str
    commit_count: int = 0
    source_probes: list[Probe] = Field(default_factory=list)  # compiled, so not comparable with the others


class Reported(ResultModel):
    """A bug report's own figures for one test, in tokens a second."""

    metric: str
    before: float | None = None
    after: float | None = None


class OtherArguments(ResultModel):
    """Launches in which these arguments overrode the workload's own, as shorter ones do."""

    args: str
    launches: int
    confirming: int  # how many of them belong to a confirmation


class TargetResult(ResultModel):
    name: str
    verdict: Verdict
    findings: list[Finding] = Field(default_factory=list)
    remaining: list[Span] = Field(default_factory=list)
    open_spans: list[OpenSpan] | None = None  # of a watch
    builds: int = 0
    launches: int = 0
    error: str | None = None
    metrics: list[Change] = Field(default_factory=list)  # GOOD against BAD
    largest_possible: dict[str, float] = Field(default_factory=dict)  # by metric, signed like `change`
    stopped: str | None = None  # why spans remain, and what would help
    obstacle: Obstacle | None = None
    variation: dict[str, float] = Field(default_factory=dict)  # between builds, where shown; by metric
    dismissed: list[Dismissed] = Field(default_factory=list)
    slow_launches: SlowLaunches | None = None
    doubts: list[Doubt] = Field(default_factory=list)
    dips: list[Dip] = Field(default_factory=list)
    probes: list[Probe] = Field(default_factory=list)
    notices: list[str] = Field(default_factory=list)
    backend: str = ""
    lean: bool = False  # builds left out the code that the workload does not run
    workload: str = ""  # the benchmark's command line, for people to run by hand
    other_arguments: list[OtherArguments] = Field(default_factory=list)
    model: Model | None = None
    sweep: Sweep | None = None
    look_back: LookBack | None = None
    releases: Releases | None = None
    same_output: Check | None = None  # in a check that found no slowdown
    explanation: Explanation | None = None  # the profile of a comparison, or of a check that is faster
    machine: dict[str, str] = Field(default_factory=dict)
    before_machine: dict[str, str] | None = None  # that of `before_target`
    seconds: dict[str, float] = Field(default_factory=dict)  # where the time went, by activity

    @property
    def output_differs(self) -> bool:
        """In a check that found no slowdown."""
        return bool(self.same_output and self.same_output.status == "no")

    @property
    def before_target(self) -> str | None:
        """The one that it was compared with, if any."""
        return next((change.before_target for change in self.metrics if change.before_target), None)


class News(ResultModel):
    """One thing that a watch has confirmed."""

    kind: Literal["slowdown", "slide", "speedup", "fix"]
    series: str
    at: str
    commits: list[str]  # for a fix, those of the slowdown that it fixes
    result: "Result"  # a bisect's, with this step alone
    is_new: bool = True  # an earlier pass has not told it
    issue: str | None = None  # where it was posted. Empty for a fix whose slowdown has no issue


class Result(ResultModel):
    format: int = FORMAT
    run: str
    repo: str
    find: Literal["slower", "faster"] = "slower"
    good: str
    bad: str
    targets: list[TargetResult]
    kind: Kind = "bisect"
    project: str = "custom"
    web_url: str | None = None  # https://github.com/OWNER/REPO
    upstream_web_url: str | None = None  # the same for `upstream` findings
    command: str = ""  # reproduces this run
    min_effect: float = 0.02
    commit_count: int = 0
    commits: dict[str, Commit] = Field(default_factory=dict)  # every commit named anywhere above
    notices: list[str] = Field(default_factory=list)
    reported: list[Reported] | None = None
    branch: str | None = None  # of a watch
    news: list[News] | None = None

    @property
    def runs_a_model(self) -> bool:
        """Otherwise --model, --sweep and --releases are refused, and must not be advised."""
        return self.project != "custom" and not any(
            t.workload.startswith("test-backend-ops") for t in self.targets
        )

    def with_farthest_good(self) -> "Result":
        """With one version, GOOD is the oldest commit that a target got to."""
        ends = (target.look_back.farthest for target in self.targets if target.look_back)
        end = max(filter(None, ends), key=lambda each: each.distance, default=None)
        return self.with_good(end)

    def seen_from(self, target: TargetResult) -> "Result":
        """Each target finds a GOOD of its own, and releases of its own to stand for the ends."""
        own = self
        if ends := target.releases:
            own = self.model_copy(update=ends.model_dump(include={"good", "bad", "commit_count"}))
        return own.with_good(target.look_back.farthest) if target.look_back else own

    def with_good(self, end: OlderCommit | None) -> "Result":
        return self.model_copy(update={"good": end.commit, "commit_count": end.distance}) if end else self

    def exit_code(self) -> int:
        verdicts = {target.verdict for target in self.targets}
        upstream = any(
            finding.upstream and finding.upstream.kind == "commit"
            for target in self.targets
            for finding in target.findings
        )
        if "error" in verdicts:
            return 3
        if self.kind == "check":
            if "culprit" in verdicts or any(target.output_differs for target in self.targets):
                return 1
            return 4 if "inconclusive" in verdicts else 0
        if self.kind == "watch":
            return 4 if any(target.stopped or target.open_spans for target in self.targets) else 0
        if upstream or "culprit" in verdicts or verdicts == {"compared"}:
            return 0
        return 4 if "inconclusive" in verdicts else 1
