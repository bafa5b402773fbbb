"""What a bisect would build and run, and how long it would take. Builds nothing."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from perfbisect.builds.keys import settings_key
from perfbisect.builds.published import PublishedBuild
from perfbisect.builds.store import Store
from perfbisect.commands.preflight import Checked, checked_benchmarks, look_back_distances, open_request
from perfbisect.commands.sweep import cell_groups
from perfbisect.git.history import count_candidates
from perfbisect.git.releases import releases_around
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import BuildOutcome, Journal, Work
from perfbisect.lab.progress import launches_left, work_of
from perfbisect.machine.facts import fingerprint, machine_key
from perfbisect.models.choice import ModelChoice
from perfbisect.models.storage import ModelFile
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.result import FORMAT, Reported
from perfbisect.search.records import Stage
from perfbisect.system.secrets import hide_within
from perfbisect.workloads.workload import Workload

_LAUNCHES_PER_LOOK = 8
_RECENT_BUILDS = 20
_TOKEN_TEST = re.compile(r"(pp|tg)\d+( |$)")


class Forecast(BaseModel):
    builds: int
    launches: int
    seconds: float | None  # It is None until this machine has built the project once.


class ModelPlan(BaseModel):
    """The amounts are bytes. `size` is 0 if the hub did not answer."""

    name: str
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
        benchmark = replace(benchmark, model=ModelFile(Path(), model.name, "", model.weights, model.size))
    source = commits.project.build_source(benchmark, request.options)
    line = commits.line
    if isinstance(source, PublishedBuild):
        inside = releases_around(commits.repository, source.tags, line).inside
        line = list(dict.fromkeys([commits.good, *inside, commits.bad]))

    key = settings_key(source, journal)
    earlier_builds = journal.finished_builds(key)
    forecast = _count_work(request, line, earlier_builds)
    if earlier_builds:
        forecast.launches, seconds_per_launch = _learn_from_launches(
            journal, key, benchmark, line, forecast.launches
        )
        seconds_per_build = fmean(build.seconds for build in earlier_builds[-_RECENT_BUILDS:])
        forecast.seconds = round(
            forecast.builds * seconds_per_build + forecast.launches * seconds_per_launch, 1
        )

    sweep_cells = 0
    if request.options.sweep:
        _as_given, *groups = cell_groups(benchmark, [commits.good, commits.bad])
        sweep_cells = sum(map(len, groups))
    return TargetPlan(
        **dict(forecast),
        name=benchmark.target.name,
        backend=benchmark.target.backend,
        workload=benchmark.describe(commits.bad),
        model=_plan_model(model) if model else None,
        sweep_cells=sweep_cells,
    )


def _count_work(request: Request, line: Sequence[str], earlier_builds: Sequence[BuildOutcome]) -> Forecast:
    """Return the builds and launches that one clear step on this line typically needs."""
    store = Store(request.config.cache.max_size)
    stored = {build.commit for build in earlier_builds if store.has(build.build_key, build.tree)}
    candidates = len(line) - 1
    probes = math.ceil(math.log2(candidates))
    builds = len({line[0], line[-1]} - stored) + max(0, probes - len(stored.intersection(line[1:-1])))
    launches = round(launches_left(Stage("reproduce", line[0], line[-1], candidates), candidates))
    if request.looks_back:
        looks = len(look_back_distances(candidates))
        builds += looks - 1
        launches += looks * _LAUNCHES_PER_LOOK
    return Forecast(builds=builds, launches=launches, seconds=None)


def _learn_from_launches(
    journal: Journal, key: str, benchmark: Workload, line: Sequence[str], typical_launches: int
) -> tuple[int, float]:
    """Return how many launches the noise here calls for, and what one takes, going by an earlier run."""
    work = work_of(benchmark, line[-1])
    earlier_work = journal.work()
    alike = [name for name, earlier in earlier_work.items() if earlier.command == work.command]
    latest = journal.latest_launches(key, machine_key(fingerprint(benchmark.target)), alike, line)
    launches = typical_launches
    if latest["purpose"].eq("confirm").any():
        launches = round(math.sqrt(typical_launches * len(latest)))
    times = []
    for name, seconds, args, metrics in latest[["target_run_id", "seconds", "args", "metrics"]].values:
        if not args:
            values = {metric: fields[0] for metric, fields in metrics.items()}
            times.append(launch_seconds(work, earlier_work.get(name), seconds, values))
    return launches, fmean(times) if times else 0


def launch_seconds(work: Work, earlier: Work | None, seconds: float, values: Mapping[str, float]) -> float:
    """Return how long a launch of `work` takes, if one of `earlier` took `seconds` and gave `values`."""
    speeds = {}
    for metric, value in values.items():
        test = _TOKEN_TEST.match(metric)
        if test:
            speeds[test[1]] = value
    if not (earlier and speeds):
        return seconds

    def seconds_testing(tokens: Mapping[str, int]) -> float:
        return sum(count / speeds.get(phase, max(speeds.values())) for phase, count in tokens.items())

    # A warm-up may be shorter than it seems, so the tests cannot have taken longer than the launch.
    earlier_testing = seconds_testing(earlier.tokens)
    share = seconds / earlier_testing if earlier_testing > seconds else 1
    estimate = seconds + share * (seconds_testing(work.tokens) - earlier_testing)
    if work.model_bytes and earlier.model_bytes:
        estimate *= work.model_bytes / earlier.model_bytes
    return estimate


def _plan_model(model: ModelChoice) -> ModelPlan:
    return ModelPlan(
        name=model.name,
        generated=model.weights in ("generated", "default"),
        twin=model.weights == "twin",
        size=model.size,
        download=model.download,
        write=model.size if model.parts and not model.is_here else 0,
    )
