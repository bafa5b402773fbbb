"""Which kernels or functions took the time? Profiles of two stored builds, never part of a verdict."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

from perfbisect.builds.source import Build
from perfbisect.commands.explain.culprit import Culprit, reason_for
from perfbisect.commands.run import Run
from perfbisect.errors import Broken
from perfbisect.measure.runner import Runner
from perfbisect.profiles.injected import Cupti, Sampler
from perfbisect.profiles.moved import Sides, is_enough, sources, where_it_moved, why_not_shown
from perfbisect.profiles.profiler import NoProfiler, Profiler, Recording
from perfbisect.profiles.vulkan import TimingLog
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Change, Explanation, Profile, carriers, largest_first
from perfbisect.workloads.workload import RESOURCE_METRICS

_PROFILERS: dict[str, type[Profiler]] = {"cpu": Sampler, "cuda": Cupti, "vulkan": TimingLog}
_MOST_PAIRS = 5
_MOST_METRICS = 2  # a prompt and generation run different kernels
_UNTIMED = (
    "The launch changed by more than the metric did, so this includes work that the metric does not time."
)
_NAMELESS = "A name in brackets stands for code without symbols, such as that of a stripped file."


@dataclass(frozen=True)
class Side:
    runner: Runner
    commit: str


def profile_culprit(run: Run, culprit: Culprit) -> None:
    """A finding that gets no profile of its own has that of the metric which moved most."""
    sides = Side(culprit.runner, culprit.parent), Side(culprit.runner, culprit.sha)
    most = _MOST_METRICS if culprit.commits.project.needs_model else 1
    own = {
        finding.metric: explained
        for finding in largest_first(culprit.findings)[:most]
        if (explained := profile(run, culprit.commits, sides, finding))
    }
    for lead in list(own.values())[:1]:
        holders = carriers(culprit.findings, len(lead.kernels))
        for finding in culprit.findings:
            if finding.metric in own or any(finding is holder for holder in holders):
                finding.explanation = own.get(finding.metric, lead).model_copy()


def profile_widest(run: Run, sides: Sequence[Side], changes: Sequence[Change]) -> Explanation | None:
    """Of a comparison, if anything is clearly different."""
    clear = [each for each in changes if each.is_clear(run.request.config.search.min_effect)]
    for change in largest_first(clear)[:1]:
        return profile(run, run.commits, sides, change, shlex.split(change.setting or ""))
    return None


def profile(
    run: Run, commits: CommitRange, sides: Sequence[Side], change: Change, args: Sequence[str] = ()
) -> Explanation | None:
    """None for a metric that is not a speed. `args` are those that `change` was measured with."""
    if change.metric in RESOURCE_METRICS:
        return None
    try:
        return _measure(run, commits, sides, change, args)
    except Exception as error:
        return Explanation(profile=Profile(metric=change.metric, missing=reason_for(error)))


def _measure(
    run: Run, commits: CommitRange, sides: Sequence[Side], change: Change, args: Sequence[str]
) -> Explanation:
    backends = {side.runner.workload.target.backend for side in sides}
    if len(backends) > 1:
        raise NoProfiler("two backends have no kernels in common")
    if not (profiler := _PROFILERS.get(backend := backends.pop())):
        raise NoProfiler(f"there is no profiler for the {backend} backend")
    recorded = _record(run, commits, sides, profiler, change, args)
    if not (moved := where_it_moved(recorded, change, sampled=profiler.samples)):
        launches = sum(map(len, recorded))
        why = why_not_shown(recorded, change, sampled=profiler.samples)
        raise Broken(f"{launches} profiled launches did not show where the change is. {why}")
    # What has vanished may be gone from the source too.
    for side, rows in zip(
        sides[::-1], (moved.kernels, [x for x in moved.kernels if not x.after]), strict=True
    ):
        build = side.runner.builder.find(run.patches.tree(side.commit))
        inputs = set(build.inputs if isinstance(build, Build) else ())
        found = sources(commits.repository, side.commit, [x.name for x in rows if not x.source], inputs)
        for row in rows:
            row.source = row.source or found.get(row.name)
    has_nameless = any(row.name.startswith("[") for row in moved.kernels)
    facts = Profile(
        metric=change.metric,
        setting=change.setting,
        profiler=profiler.name,
        work=recorded[0][0].work,
        work_unit=recorded[0][0].work_unit,
        others=moved.others,
        outside=moved.outside,
        notes=[*[_UNTIMED] * moved.exceeds_metric, *[_NAMELESS] * has_nameless] or None,
    )
    return Explanation(profile=facts, kernels=moved.kernels)


def _record(
    run: Run,
    commits: CommitRange,
    sides: Sequence[Side],
    profiler: type[Profiler],
    change: Change,
    args: Sequence[str],
) -> Sides:
    topic = ["profile", change.metric, args, [(x.runner.progress.name, x.commit) for x in sides]]
    journal = run.measurer(sides[1].runner, commits, topic)

    def launch(side: Side) -> str:
        """A failure is kept too, or it would be tried again each time that the run is shown."""
        alone = (*args, *side.runner.workload.alone(side.commit, change.metric))
        try:
            tree = run.patches.tree(side.commit)
            return json.dumps(asdict(side.runner.profile(tree, profiler, change.metric, alone)))
        except Broken as failure:
            return json.dumps(failure.reason)

    recorded: tuple[list[Recording], list[Recording]] = [], []
    for _ in range(_MOST_PAIRS):
        for side, launches in zip(sides, recorded, strict=True):
            if isinstance(kept := json.loads(journal.remembered("launch", partial(launch, side))), str):
                raise Broken(f"at {commits.label(side.commit)}, {kept}")
            launches.append(Recording(**kept))
        if is_enough(recorded, change, sampled=profiler.samples):
            break
    return recorded
