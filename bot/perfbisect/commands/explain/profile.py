"""Finds which kernels or functions took the time. A profile uses stored builds, and decides no verdict."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

from perfbisect.builds.source import Build
from perfbisect.commands.explain.culprit import Culprit, reason_for
from perfbisect.commands.run import Run
from perfbisect.errors import Broken
from perfbisect.lab.runner import Runner
from perfbisect.profiles.choice import profiler_for
from perfbisect.profiles.moved import Sides, is_enough, sources, where_it_moved, why_not_shown
from perfbisect.profiles.profiler import NoProfiler, Profiler, Recording
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Change, Explanation, Kernel, Profile, holders_of_shared, largest_first
from perfbisect.workloads.workload import RESOURCE_METRICS

_MOST_PAIRS = 5
_MOST_METRICS_OF_A_MODEL = 2  # A prompt and generation run different kernels.
_UNTIMED = (
    "The launch changed by more than the metric did, so this includes work that the metric does not time."
)
_NAMELESS = "A name in brackets stands for code without symbols, such as that of a stripped file."


@dataclass(frozen=True)
class Side:
    runner: Runner
    commit: str


def profile_culprit(run: Run, culprit: Culprit) -> None:
    """Profile the findings that moved most. Each of the others gets the profile of the largest."""
    if _is_other_work(culprit.findings):
        return
    sides = (Side(culprit.runner, culprit.parent), Side(culprit.runner, culprit.sha))
    most = _MOST_METRICS_OF_A_MODEL if culprit.commits.project.needs_model else 1
    profiles = {}
    for change in largest_first(culprit.findings)[:most]:
        explanation = _profile(run, culprit.commits, sides, change, ())
        if explanation:
            profiles[change.metric] = explanation
    if not profiles:
        return
    largest = next(iter(profiles.values()))
    holder_count = len(holders_of_shared(culprit.findings, len(largest.kernels)))
    for place, finding in enumerate(culprit.findings):
        if finding.metric in profiles or place < holder_count:
            finding.explanation = profiles.get(finding.metric, largest).model_copy()


def profile_widest(run: Run, sides: Sequence[Side], changes: Sequence[Change]) -> Explanation | None:
    """Return the profile of a comparison's largest clear change, or None if it has none."""
    clear = [change for change in changes if change.is_clear(run.request.config.search.min_effect)]
    if not clear or _is_other_work(clear):
        return None
    widest = largest_first(clear)[0]
    return _profile(run, run.commits, sides, widest, shlex.split(widest.setting or ""))


def _is_other_work(changes: Sequence[Change]) -> bool:
    """Return whether a counter moved. That says why the times did, and a profile would blame kernels."""
    return any(change.is_count for change in changes)


def _profile(
    run: Run, commits: CommitRange, sides: Sequence[Side], change: Change, args: Sequence[str]
) -> Explanation | None:
    """Return the profile of a change that was measured with `args`, or None if it is not one of speed."""
    if change.metric in RESOURCE_METRICS:
        return None
    try:
        profiler = _profiler_for(sides)
        recorded = _record(run, commits, sides, profiler, change, args)
        return _explain(run, commits, sides, profiler, change, recorded)
    except Exception as error:
        return Explanation(profile=Profile(metric=change.metric, missing=reason_for(error)))


def _profiler_for(sides: Sequence[Side]) -> type[Profiler]:
    before, after = (side.runner.workload.target.backend for side in sides)
    if before != after:
        raise NoProfiler("two backends have no kernels in common")
    return profiler_for(after)


def _record(
    run: Run,
    commits: CommitRange,
    sides: Sequence[Side],
    profiler: type[Profiler],
    change: Change,
    args: Sequence[str],
) -> Sides:
    """Return profiled launches of each side, as many as it takes to show the change."""
    topic = ["profile", change.metric, args, [(side.runner.progress.name, side.commit) for side in sides]]
    lab = run.lab(sides[1].runner, commits, topic)

    def launch(side: Side) -> str:
        """Return a recording or the reason for a failure, which is stored so that it is not tried again."""
        all_args = (*args, *side.runner.workload.alone(side.commit, change.metric))
        try:
            recording = side.runner.profile(run.patches.tree(side.commit), profiler, change.metric, all_args)
        except Broken as failure:
            return json.dumps(failure.reason)
        return json.dumps(asdict(recording))

    recorded: tuple[list[Recording], list[Recording]] = ([], [])
    for _ in range(_MOST_PAIRS):
        for side, recordings in zip(sides, recorded, strict=True):
            number = sum(map(len, recorded)) + 1
            stored = json.loads(lab.remember(f"launch {number}", partial(launch, side)))
            if isinstance(stored, str):
                raise Broken(f"at {commits.label(side.commit)}, {stored}")
            recordings.append(Recording(**stored))
        if is_enough(recorded, change, sampled=profiler.samples):
            break
    return recorded


def _explain(
    run: Run,
    commits: CommitRange,
    sides: Sequence[Side],
    profiler: type[Profiler],
    change: Change,
    recorded: Sides,
) -> Explanation:
    moved = where_it_moved(recorded, change, sampled=profiler.samples)
    if not moved:
        launches = sum(map(len, recorded))
        why = why_not_shown(recorded, change, sampled=profiler.samples)
        raise Broken(f"{launches} profiled launches did not show where the change is. {why}")

    before, after = sides
    _add_sources(run, commits, after, moved.kernels)
    # What has vanished may be gone from the source too.
    _add_sources(run, commits, before, [kernel for kernel in moved.kernels if not kernel.after])

    notes = []
    if moved.exceeds_metric:
        notes.append(_UNTIMED)
    if any(kernel.name.startswith("[") for kernel in moved.kernels):
        notes.append(_NAMELESS)
    first_recording = recorded[0][0]
    profile = Profile(
        metric=change.metric,
        setting=change.setting,
        profiler=profiler.name,
        work=first_recording.work,
        work_unit=first_recording.work_unit,
        others=moved.others,
        outside=moved.outside,
        notes=notes or None,
    )
    return Explanation(profile=profile, kernels=moved.kernels)


def _add_sources(run: Run, commits: CommitRange, side: Side, kernels: Sequence[Kernel]) -> None:
    """Give each kernel that has no source yet its definition at this side's commit."""
    unplaced = [kernel for kernel in kernels if not kernel.source]
    build = side.runner.builder.find(run.patches.tree(side.commit))
    inputs = set(build.inputs) if isinstance(build, Build) else set()
    found = sources(commits.repository, side.commit, [kernel.name for kernel in unplaced], inputs)
    for kernel in unplaced:
        kernel.source = found.get(kernel.name)
