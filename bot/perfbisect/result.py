"""result.json: everything a report needs. Fields may be added, never renamed or removed."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from perfbisect.events import Speed
from perfbisect.projects.names import OPS
from perfbisect.sought import SYMPTOMS, Find, SymptomKind

FORMAT = 1
WORKING_TREE = "working tree"  # This is the label of a snapshot.
# The findings of one step may repeat so many entries in all, which is enough for 64 metrics that all move.
MAX_REPEATED = 4096
WIDEST_INTERVAL = 10  # An interval whose ends are further apart than this factor is not worth showing.
Verdict = Literal["culprit", "range", "gradual", "not_reproduced", "inconclusive", "error", "compared"]
Kind = Literal["bisect", "compare", "check", "watch"]
Obstacle = Literal["digits", "variation", "masked", "unreleased"]  # Running again would not help.
DoubtKind = Literal[
    "huge_gap", "failures", "lost_rows", "from_zero", "slow_launches", "digits", "left_out", "output"
]
# A search on a cheaper workload goes on at full size for these reasons.
WentOn = Literal["no_step", "not_shown", "no_gap", "leftover", "failed"]
OpenKind = DoubtKind | Literal["broken", "noise", "history", "no_device"]


class ResultModel(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Commit(ResultModel):
    subject: str
    date: str = ""
    label: str | None = None  # Such as b1442 or v1.56.
    pull_request: int | None = None
    files: int = 0
    added: int = 0
    removed: int = 0
    author: str | None = None

    @field_validator("author")
    @classmethod
    def _only_a_name(cls, text: str | None) -> str | None:
        """Remove addresses and handles, since a report must not notify or expose anyone."""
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
    setting: str | None = None  # These are the workload arguments of one cell of a sweep.
    model: str | None = None  # Only a check sets it.
    is_count: bool | None = None  # The program counted it, so it is no speed.
    is_exact: bool | None = None  # It read the same in every launch of a build, so `interval` has no width.
    leeway: float | None = None  # Builds that do equally well may differ by this much, in `unit`.

    @property
    def is_worse(self) -> bool:
        """Whether it goes in the direction that is worse for its metric."""
        return (self.change < 0) == (self.better == "higher")

    @property
    def relative_leeway(self) -> float:
        """The leeway on the scale of `change`."""
        return self.leeway / self.before if self.leeway and self.before > 0 else 0

    @property
    def has_wide_interval(self) -> bool:
        """Whether its interval is too wide to show, as that of one or two noisy launches is."""
        low, high = self.interval
        return 1 + high > WIDEST_INTERVAL * (1 + low)

    @property
    def could_be_anything(self) -> bool:
        """Whether its interval tells neither its size nor its direction."""
        low, high = self.interval
        return self.has_wide_interval and low <= 0 <= high

    def speed(self) -> Speed:
        """Return its two figures, as a run in progress tells them."""
        return Speed(self.metric, self.unit, self.before, self.after, bool(self.is_count))

    def is_large(self, min_effect: float) -> bool:
        """Return whether it exceeds its leeway by at least this much."""
        return abs(self.change) >= min_effect + self.relative_leeway

    def is_clear(self, min_effect: float) -> bool:
        """Return whether it is large, and its interval rules out a change that means nothing."""
        low, high = self.interval
        return self.is_large(min_effect) and (low > self.relative_leeway or high < -self.relative_leeway)

    def is_excused(self, min_effect: float) -> bool:
        """Return whether its leeway is all that keeps it from being clear."""
        low, high = self.interval
        return abs(self.change) >= min_effect and (low > 0 or high < 0) and not self.is_clear(min_effect)


def magnitude(change: Change) -> float:
    """Return the size of a change on a scale where a halving and a doubling are equal."""
    return abs(math.log(max(1 + change.change, 1e-9)))


def largest_first(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=magnitude, reverse=True)


class Remedy(ResultModel):
    """The culprit measured with another value of a setting whose default moved or is new."""

    setting: str
    was: str | None
    now: str
    args: str  # They are in the project's own spelling.
    recovers: float | None  # This part of the step comes back. It is None if the launch failed.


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


class ProfilerName(StrEnum):
    """The values of `Profile.profiler`. A newer result file may have others."""

    SAMPLING = "sampling"
    CUPTI = "CUPTI"
    VULKAN_LOG = "ggml's timing log"


class Profile(ResultModel):
    """How an explanation's `kernels` were measured and where the other time went, or why there are none."""

    metric: str
    setting: str | None = None
    missing: str | None = None
    profiler: str | None = None
    # The seconds are for so many units of work, or for a whole launch if this is None.
    work: int | None = Field(default=None, ge=1, le=2**53)
    work_unit: str | None = None
    others: Time | None = None  # This time went into kernels that are not listed.
    outside: Time | None = None  # This time went into no kernel.
    notes: list[str] | None = None  # They say what could mislead.


class Explanation(ResultModel):
    profile: Profile | None = None
    kernels: list[Kernel] = Field(default_factory=list)
    same_output: Check | None = None
    revert: Check | None = None  # Yes means that reverting the culprit on BAD undoes most of the step.
    tip: Check | None = None  # Yes means that the tip of the branch still has the change.
    lines: Check | None = None  # Yes means that `hunks` were confirmed to carry the step.
    hunks: list[Hunk] = Field(default_factory=list)
    unfinished: bool | None = None  # The budget ended the reduction, so `hunks` may be far too many.
    patch: str | None = None  # This file undoes `hunks`. Its path is relative to --out.

    @property
    def has_lines(self) -> bool:
        """Return whether it has responsible lines that are worth posting."""
        return bool(self.hunks and self.lines and self.lines.status == "yes" and not self.unfinished)


class ReleaseStep(ResultModel):
    """The step between two published builds that a finding is, or was narrowed from."""

    good: str
    bad: str
    assets: tuple[str, str]
    measured: Change
    could_matter: list[str]  # These commits between them change a file that this backend may use.
    from_source: bool = False  # The finding's own figures are those of compiled builds.
    packaging: bool = False  # No commit could matter, or compiled builds do not show the step.
    compiled: bool = False  # It was compiled builds that showed it to be packaging.
    in_source: Change | None = None  # They show this instead, unless they are one program.
    command: str | None = None  # It finishes the search where there is a compiler.


class CheaperStep(Change):
    """A finding's step on the cheaper workload that it was confirmed and explained on."""

    workload: str
    metrics: list[Change] = Field(default_factory=list)  # Every metric of that workload.
    full_size_pairs: int = 0  # The finding's own figures come from so many launches of each side.


class Sightings(ResultModel):
    """How many launches of one commit showed a symptom, of those that could be judged."""

    shown: int
    launches: int


class Symptom(ResultModel):
    """A failure or a changed output, on two sides. The later side has it, except where a fix was sought."""

    kind: SymptomKind
    summary: str  # This is one line in the program's words, such as its assertion.
    signature: str | None = None  # Failures of one kind that share it are the same.
    before: Sightings
    after: Sightings
    lines: str = ""  # The program printed these as it failed.
    backtrace: str | None = None
    log: str | None = None  # The path is relative to --out.
    # These are the lines in which the outputs differ most, before and after.
    outputs: tuple[str, str] | None = None
    on_full_builds: bool | None = None  # The search had lean builds, and these launches had full ones.


class Finding(Change):
    """The change that one commit or range made to one metric.

    With a `symptom`, `before` and `after` are the shares of launches that show it, and `change` is their
    difference.
    """

    kind: Literal["commit", "range"]
    commits: list[str]
    share: float
    bisect_log: str
    parent: str = ""  # It was confirmed against this working commit.
    merges: list[str] = Field(default_factory=list)  # These brought it in, outermost first.
    metrics: list[Change] = Field(default_factory=list)  # Every metric, from parent to culprit.
    other_targets: dict[str, list[Change]] = Field(default_factory=dict)
    remedies: list[Remedy] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)
    first_landing: str | None = None  # This earlier commit added the same lines.
    unmeasured_rewrites: list[str] = Field(default_factory=list)  # These later commits change its lines.
    revert_failed: bool = False  # On BAD, its revert conflicts, or does not build or run.
    upstream: "Finding | None" = None
    explanation: Explanation | None = None
    releases: ReleaseStep | None = None
    cheaper: CheaperStep | None = None
    symptom: Symptom | None = None


def with_upstream(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Yield each finding, followed by the one that it led to upstream."""
    for finding in findings:
        yield finding
        if finding.upstream:
            yield from with_upstream([finding.upstream])


def holders_of_shared(findings: Sequence[Finding], entries: int) -> Sequence[Finding]:
    """Return the findings of one step that are to hold a list which they share.

    If that were always all of them, the file's size would be quadratic in the metrics.
    """
    return findings if len(findings) * entries <= MAX_REPEATED else findings[:1]


class Span(ResultModel):
    good: str
    bad: str


class Suspect(Change):
    """A step that is not confirmed. It would lie after `good`, up to `bad`."""

    good: str
    bad: str
    commit_count: int
    commits: list[str]  # A few of them, oldest first. Those that could matter are preferred.
    on_cheaper_workload: bool | None = None  # Its figures are not those of the user's own.


def unnamed(spans: Iterable[Span], findings: Iterable[Finding]) -> list[Span]:
    """Return the spans less those of the findings, which are not open even if another metric is unsettled."""
    named = {(finding.parent, finding.commits[-1]) for finding in findings if finding.commits}
    return [span for span in spans if (span.good, span.bad) not in named]


class OpenSpan(Span):
    """The commits after `good`, up to `bad`, which a watch has not been able to judge."""

    kind: OpenKind
    summary: str  # This whole sentence says why not.
    lost_rows: list[str] = Field(default_factory=list)  # If there are any, it is open in these metrics alone.


class Dip(ResultModel):
    """A change that was undone before BAD."""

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
    change: float  # That of a slow launch against a usual one.
    good: tuple[int, int]
    bad: tuple[int, int]
    beyond_chance: bool


class Doubt(ResultModel):
    """Why two sides cannot be called alike, whatever their usual launches show."""

    kind: DoubtKind
    summary: str  # This is a whole sentence.
    metrics: list[str] = Field(default_factory=list)


class Probe(ResultModel):
    """A commit that the search tried."""

    commit: str
    position: int | None  # GOOD is at 0. A commit off the line from GOOD to BAD has none.
    values: dict[str, float] = Field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = Field(default_factory=dict)  # Those of `values`, at 95%.
    same_build_as: str | None = None  # It shares this probe's launches.
    launches: int = 0
    failed_launches: int = 0  # So many more failed, although it ran at other times.
    shown: int | None = None  # So many of its `launches` showed the symptom, if one was sought.
    skipped: str | None = None  # This says why it could not be used.
    log: str | None = None  # The path is relative to --out.
    patched: list[str] = Field(default_factory=list)  # These --patch files applied.


class Model(ResultModel):
    name: str
    sha256: str
    generated: bool = False
    twin: bool = False  # It has random weights in another model's shape.
    size: int = 0  # In bytes.
    architecture: str | None = None


class SweepCell(ResultModel):
    """The two ends under one model and setting."""

    model: str | None = None  # It is as --model takes it, or None for the run's own.
    setting: str = ""  # These are further workload arguments.
    workload: str | None = None  # It is as --workload takes it, or None for the run's own.
    metrics: list[Change] = Field(default_factory=list)
    metric: str | None = None  # This one showed a gap, and `metrics` are those of fresh launches.
    chosen: bool = False  # The fresh launches showed it too, so the cell was bisected.
    skipped: str | None = None  # This says why it could not be measured.


class Sweep(ResultModel):
    cells: list[SweepCell]
    untried: int = 0
    stopped: str | None = None  # This says why, if it had neither finished nor found a gap.

    @property
    def chosen(self) -> SweepCell | None:
        return next((cell for cell in self.cells if cell.chosen), None)


class CheaperTry(ResultModel):
    """The two ends under one cheaper workload."""

    workload: str
    metrics: list[Change] = Field(default_factory=list)
    skipped: str | None = None  # This says why it could not be measured.


class Cheaper(ResultModel):
    """What was tried because a launch is long. No figure in it is of the user's own workload."""

    tried: list[CheaperTry]
    workload: str | None = None  # This one showed a gap, and was searched.
    model: Model | None = None  # It ran this twin.
    metrics: list[Change] = Field(default_factory=list)  # Every metric, from GOOD to BAD.
    probes: list[Probe] = Field(default_factory=list)
    went_on: WentOn | None = None


class OlderCommit(ResultModel):
    """A commit that a run with one version compared with BAD."""

    commit: str
    distance: int  # It is counted from BAD, along first parents.
    metrics: list[Change] = Field(default_factory=list)  # There are none if it builds the same files.
    sightings: Sightings | None = None  # It is set if a symptom was sought.
    skipped: str | None = None  # This says why it could not be measured.


class LookBack(ResultModel):
    tried: list[OlderCommit] = Field(default_factory=list)
    good: str | None = None  # This one differed, and the bisect started from it.
    limit: str | None = None  # This says why no older one can be tried.

    @property
    def farthest(self) -> OlderCommit | None:
        """The GOOD that was found, or else the oldest commit that works."""
        working = (each for each in self.tried if not each.skipped and self.good in (None, each.commit))
        return max(working, key=lambda each: each.distance, default=None)


class Releases(ResultModel):
    """With --releases, a target's `metrics` and `probes` are those of published builds."""

    good: str  # These two releases stood for the ends.
    bad: str
    commit_count: int = 0
    # These were compiled, so they cannot be compared with the others.
    source_probes: list[Probe] = Field(default_factory=list)


class Reported(ResultModel):
    """A bug report's own figures for one test, in tokens a second."""

    metric: str
    before: float | None = None
    after: float | None = None


class OtherArguments(ResultModel):
    """Launches in which these arguments overrode the workload's own, as shorter ones do."""

    args: str
    launches: int
    confirming: int  # So many of them belong to a confirmation.


class TargetResult(ResultModel):
    name: str
    verdict: Verdict
    findings: list[Finding] = Field(default_factory=list)
    remaining: list[Span] = Field(default_factory=list)
    suspects: list[Suspect] | None = None  # The likeliest comes first.
    open_spans: list[OpenSpan] | None = None  # Only a watch sets it.
    builds: int = 0
    launches: int = 0
    error: str | None = None
    metrics: list[Change] = Field(default_factory=list)  # Every metric, from GOOD to BAD.
    symptom: Symptom | None = None  # This is the one that was followed, at GOOD and at BAD.
    # Where a symptom was sought and not found, these whole sentences say what the ends did instead.
    instead: str | None = None
    next_command: str | None = None  # It asks the question that this result has shown to be the right one.
    largest_possible: dict[str, float] = Field(default_factory=dict)  # By metric, signed like `change`.
    stopped: str | None = None  # This says why spans remain, and what would help.
    stopped_at_first: bool | None = None  # With --first, no further step was sought.
    obstacle: Obstacle | None = None
    variation: dict[str, float] = Field(default_factory=dict)  # Between builds, by metric, where shown.
    dismissed: list[Dismissed] = Field(default_factory=list)
    slow_launches: SlowLaunches | None = None
    doubts: list[Doubt] = Field(default_factory=list)
    dips: list[Dip] = Field(default_factory=list)
    probes: list[Probe] = Field(default_factory=list)
    notices: list[str] = Field(default_factory=list)
    backend: str = ""
    lean: bool = False  # The builds left out the code that the workload does not run.
    workload: str = ""  # This is the benchmark's command line, for people to run by hand.
    other_arguments: list[OtherArguments] = Field(default_factory=list)
    model: Model | None = None
    sweep: Sweep | None = None
    cheaper: Cheaper | None = None
    look_back: LookBack | None = None
    releases: Releases | None = None
    same_output: Check | None = None  # Only a check that found no slowdown sets it.
    explanation: Explanation | None = None  # The profile of a comparison, or of a check that is faster.
    machine: dict[str, str] = Field(default_factory=dict)
    before_machine: dict[str, str] | None = None  # This is the machine of `before_target`.
    seconds: dict[str, float] = Field(default_factory=dict)  # Where the time went, by activity.

    @property
    def output_differs(self) -> bool:
        """Return whether a check that found no slowdown found another output."""
        return bool(self.same_output and self.same_output.status == "no")

    @property
    def before_target(self) -> str | None:
        """The target that this one was compared with, if any."""
        return next((change.before_target for change in self.metrics if change.before_target), None)


class News(ResultModel):
    """One thing that a watch has confirmed."""

    kind: Literal["slowdown", "slide", "speedup", "failure", "fix"]
    series: str
    at: str
    commits: list[str]  # For a fix, they are those of the slowdown or failure that it fixes.
    result: "Result"  # It is a bisect's, with this step alone.
    is_new: bool = True  # No earlier pass has told it.
    issue: str | None = None  # It was posted there. It is empty for a fix whose culprit has no issue.


class Result(ResultModel):
    format: int = FORMAT
    run: str
    repo: str
    find: Find = "slower"
    good: str
    bad: str
    targets: list[TargetResult]
    kind: Kind = "bisect"
    project: str = "custom"
    web_url: str | None = None  # Such as https://github.com/OWNER/REPO.
    upstream_web_url: str | None = None  # This is the same for `upstream` findings.
    command: str = ""  # It reproduces this run.
    min_effect: float = 0.02
    commit_count: int = 0
    commits: dict[str, Commit] = Field(default_factory=dict)  # It has every commit named anywhere above.
    notices: list[str] = Field(default_factory=list)
    reported: list[Reported] | None = None
    branch: str | None = None  # Only a watch sets it.
    news: list[News] | None = None

    @property
    def seeks_symptom(self) -> bool:
        """Return whether it is about a failure or an output, and so has no speeds."""
        return self.find in SYMPTOMS

    @property
    def runs_a_model(self) -> bool:
        """Return whether --model, --sweep and --releases may be advised. Otherwise they are refused."""
        if self.project == "custom":
            return False
        return not any(target.workload.startswith(OPS) for target in self.targets)

    def brief(self, sha: str) -> str:
        """Return the build number or tag of a commit, or else its short hash."""
        commit = self.commits.get(sha)
        return commit.label if commit and commit.label else sha[:9]

    def with_farthest_good(self) -> "Result":
        """Return the result with the oldest commit that any target looked back to as its GOOD."""
        ends = [target.look_back.farthest for target in self.targets if target.look_back]
        return self._with_good(max(filter(None, ends), key=lambda end: end.distance, default=None))

    def seen_from(self, target: TargetResult) -> "Result":
        """Return the result with this target's ends, as each may find a GOOD and releases of its own."""
        own = self
        if target.releases:
            own = self.model_copy(update=target.releases.model_dump(include={"good", "bad", "commit_count"}))
        if target.look_back:
            own = own._with_good(target.look_back.farthest)
        return own

    def exit_code(self) -> int:
        verdicts = {target.verdict for target in self.targets}
        if "error" in verdicts:
            return 3
        if self.kind == "watch":
            return 4 if any(target.stopped or target.open_spans for target in self.targets) else 0
        if self.kind == "check":
            if "culprit" in verdicts or any(target.output_differs for target in self.targets):
                return 1
            return 4 if "inconclusive" in verdicts else 0
        if "culprit" in verdicts or verdicts == {"compared"} or self._names_upstream_commit():
            return 0
        return 4 if "inconclusive" in verdicts else 1

    def _with_good(self, end: OlderCommit | None) -> "Result":
        if not end:
            return self
        return self.model_copy(update={"good": end.commit, "commit_count": end.distance})

    def _names_upstream_commit(self) -> bool:
        for target in self.targets:
            if any(finding.upstream and finding.upstream.kind == "commit" for finding in target.findings):
                return True
        return False
