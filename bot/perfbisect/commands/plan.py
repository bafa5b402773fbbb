"""What a bisect would build and run, and how long it would take. Builds nothing."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel

from perfbisect.builds.keys import settings_key
from perfbisect.builds.published import PublishedBuild
from perfbisect.builds.store import Store
from perfbisect.commands.cheaper.ladder import SHARES
from perfbisect.commands.preflight import Checked, checked_benchmarks, look_back_distances, open_request
from perfbisect.commands.sweep import cell_groups
from perfbisect.git.history import count_candidates
from perfbisect.git.releases import releases_around
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import Journal
from perfbisect.lab.forecast import OTHER_WORKLOAD, launches_left, probes_needed, work_of
from perfbisect.machine.facts import fingerprint, machine_key
from perfbisect.models.choice import ModelChoice
from perfbisect.models.storage import ModelFile
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.result import FORMAT, Reported
from perfbisect.search.records import Stage
from perfbisect.sought import SYMPTOMS
from perfbisect.system.secrets import hide_within
from perfbisect.workloads.workload import Workload

_LAUNCHES_PER_LOOK = 8
_RECENT_BUILDS = 20
_NEAR_THE_MIDDLE = 2.5  # The search takes a stored build that is at most so many commits from there.


class Forecast(BaseModel):
    builds: int
    launches: int
    seconds: float | None  # It is None until this machine has timed a launch of this workload and model.


class ModelPlan(BaseModel):
    """The amounts are bytes. `size` is 0 if the hub did not answer."""

    name: str
    architecture: str | None  # It is None if the hub did not answer.
    generated: bool
    twin: bool
    size: int
    download: int
    write: int


class TargetPlan(Forecast):
    name: str
    backend: str
    workload: str
    model: ModelPlan | None
    sweep_cells: int


class Plan(BaseModel):
    format: int = FORMAT
    repo: str
    project: str
    good: str
    bad: str
    commits: int
    candidates: int
    forecast: Forecast
    targets: list[TargetPlan]
    notices: list[str]
    looks_back: bool  # Then `good` is only the oldest commit that may be tried.
    reported: list[Reported]


def make_plan(request: Request) -> Plan:
    request, commits = open_request(request)
    with closing(commits.repository), closing(Journal()) as journal:
        benchmarks, notices = checked_benchmarks(request, commits)
        if request.looks_back:
            notices.append(
                f"With one version, it looks back for a GOOD as far as {commits.label(commits.good)}, and "
                f"the figures are for going all that way. It can go no further. {commits.limit}"
            )
        if request.options.releases:
            notices.append(
                "The figures count each download as a build, and leave out any source builds after."
            )
        Patches(commits.repository, request.options.patch)  # This refuses a bad one.
        targets = [_plan_target(request, commits, benchmark, journal) for benchmark in benchmarks]
        plan = Plan(
            repo=commits.repository.name,
            project=commits.project.kind,
            good=commits.good,
            bad=commits.bad,
            commits=commits.count,
            candidates=count_candidates(commits.repository, commits.good, commits.bad, commits.is_own),
            forecast=_total(targets),
            targets=targets,
            notices=[*request.bug_report_notices, *commits.resolutions, *commits.notices, *notices],
            looks_back=request.looks_back,
            reported=list(request.reported),
        )
    return hide_within(plan)


def _total(targets: Sequence[TargetPlan]) -> Forecast:
    known = [target.seconds for target in targets if target.seconds is not None]
    return Forecast(
        builds=sum(target.builds for target in targets),
        launches=sum(target.launches for target in targets),
        seconds=sum(known) if len(known) == len(targets) else None,
    )


def _plan_target(request: Request, commits: CommitRange, checked: Checked, journal: Journal) -> TargetPlan:
    benchmark, model = checked
    if model:
        unread = ModelFile(Path(), model.name, "", model.weights, model.size, model.architecture)
        benchmark = replace(benchmark, model=unread)
    source = commits.project.build_source(benchmark, request.options)
    line = commits.line
    if isinstance(source, PublishedBuild):
        inside = releases_around(commits.repository, source.tags, line).inside
        line = list(dict.fromkeys([commits.good, *inside, commits.bad]))

    forecast = _forecast(request, benchmark, line, settings_key(source, journal), journal)

    sweep_cells = 0
    if request.options.sweep:
        _as_given, *groups = cell_groups(benchmark, commits, with_chat=True)
        sweep_cells = sum(map(len, groups))
    return TargetPlan(
        **dict(forecast),
        name=benchmark.target.name,
        backend=benchmark.target.backend,
        workload=benchmark.describe(commits.bad),
        model=_plan_model(model) if model else None,
        sweep_cells=sweep_cells,
    )


class _Earlier(NamedTuple):
    """What the latest run of the very same workload and model has shown on this machine."""

    seconds_per_launch: float | None = None
    launches: int = 0  # This is 0 unless it got as far as a confirmation.
    culprit: int | None = None  # The position in the line of the commit that it tried to confirm.


def _forecast(
    request: Request, benchmark: Workload, line: Sequence[str], key: str, journal: Journal
) -> Forecast:
    """Return what one clear step on this line typically needs."""
    earlier = _earlier_run(journal, key, benchmark, line)
    earlier_builds = journal.finished_builds(key)
    store = Store(request.config.cache.max_size)
    stored = {build.commit for build in earlier_builds if store.has(build.build_key, build.tree)}
    positions = [position for position, commit in enumerate(line) if commit in stored]
    candidates = len(line) - 1

    builds = len({line[0], line[-1]} - stored)
    builds += math.ceil(_probes_to_build(0, candidates, positions, earlier.culprit))
    stage = Stage("reproduce", line[0], line[-1], candidates)
    if request.options.find in SYMPTOMS:
        stage = replace(stage, symptom_chance=1)
    launches = round(launches_left(stage, candidates))
    if earlier.launches:
        launches = round(math.sqrt(launches * earlier.launches))  # It knows the noise here.
    looking = 0
    if request.looks_back:
        looks = len(look_back_distances(candidates))
        builds += looks - 1
        looking = looks * _LAUNCHES_PER_LOOK
    forecast = Forecast(builds=builds, launches=launches + looking, seconds=None)
    if not earlier_builds or earlier.seconds_per_launch is None:
        return forecast

    full_launches: float = launches
    is_long = earlier.seconds_per_launch > request.config.search.long_launch
    if is_long and not request.options.full_launches and benchmark.smaller(line[-1], 1):
        # The search then runs on a cheaper workload, and only its step and its ends at full size.
        pairs_at_full_size = 1 if request.options.first else 2
        full_launches = 2 * pairs_at_full_size + launches * SHARES[0]
    seconds_per_build = fmean(build.seconds for build in earlier_builds[-_RECENT_BUILDS:])
    seconds = builds * seconds_per_build + (full_launches + looking) * earlier.seconds_per_launch
    forecast.seconds = round(seconds, 1)
    return forecast


def _probes_to_build(low: int, high: int, stored: Sequence[int], culprit: int | None) -> float:
    """Return how many probes between two positions have no stored build, on average over the culprits.

    A stored build helps only if the search comes by it, and it is near the middle of the span by then.
    """
    inside = [position for position in stored if low < position < high]
    if not inside:
        return probes_needed(high - low)
    middle = (low + high) / 2
    probe = min(inside, key=lambda position: abs(position - middle))
    builds = 0.0
    if abs(probe - middle) > min(_NEAR_THE_MIDDLE, (high - low) / 4):
        probe = (low + high) // 2
        builds = 1
    share_below = (probe - low) / (high - low) if culprit is None else float(culprit <= probe)
    builds += share_below * _probes_to_build(low, probe, inside, culprit)
    return builds + (1 - share_below) * _probes_to_build(probe, high, inside, culprit)


def _earlier_run(journal: Journal, key: str, benchmark: Workload, line: Sequence[str]) -> _Earlier:
    work = work_of(benchmark, line[-1])
    known_work = journal.work()
    alike = [name for name, earlier in known_work.items() if earlier == work]
    latest = journal.latest_launches(key, machine_key(fingerprint(benchmark.target)), alike, line)
    if latest.empty:
        return _Earlier()
    target_run_id = latest["target_run_id"].iloc[0]
    # The first release did not store its work. Without a model, the build's settings tell enough.
    if target_run_id not in alike and (target_run_id in known_work or benchmark.model):
        return _Earlier()

    is_other = latest["experiment"].isin(list(journal.tallies(target_run_id, OTHER_WORKLOAD)))
    times = [seconds for seconds, args in latest[~is_other][["seconds", "args"]].values if not args]
    confirming = set(latest[latest["purpose"].eq("confirm")]["sha"])
    steps = [place for place in range(1, len(line)) if confirming.issuperset(line[place - 1 : place + 1])]
    return _Earlier(
        seconds_per_launch=fmean(times) if times else None,
        launches=len(latest) if confirming else 0,
        culprit=steps[0] if steps else None,
    )


def _plan_model(model: ModelChoice) -> ModelPlan:
    return ModelPlan(
        name=model.name,
        architecture=model.architecture or None,
        generated=model.weights in ("generated", "default"),
        twin=model.weights == "twin",
        size=model.size,
        download=model.download,
        write=model.size if model.parts and not model.is_here else 0,
    )
