"""What a bisect would build and run, and how long it would take. Builds nothing."""

import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from perfbisect.builds.keys import settings_key
from perfbisect.builds.published import PublishedBuild
from perfbisect.builds.store import Store
from perfbisect.commands.benchmarks import Checked, checked_benchmarks
from perfbisect.commands.cells import stages
from perfbisect.commands.opening import open_request
from perfbisect.commands.reach import strides
from perfbisect.git.history import count_candidates
from perfbisect.git.releases import releases_around
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import Journal
from perfbisect.journal.tables import finished_builds, latest_launches
from perfbisect.machine.facts import fingerprint, machine_key
from perfbisect.measure.forecast import launch_seconds, launches_left
from perfbisect.models.choice import ModelChoice
from perfbisect.models.storage import ModelFile
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.result import FORMAT, Reported
from perfbisect.stats.protocol import Stage
from perfbisect.system.secrets import hide_within

_LAUNCHES_A_LOOK = 8


class Forecast(BaseModel):
    builds: int
    launches: int
    seconds: float | None  # None until this machine has built the project once


class ModelPlan(BaseModel):
    name: str
    generated: bool
    twin: bool
    size: int  # in bytes, like the rest; 0 if the hub did not answer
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
    looks_back: bool  # so `good` is only the oldest commit that may be tried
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
        Patches(commits.repository, request.options.patch)  # refuses a bad one
        targets = [_plan_target(request, commits, benchmark, journal) for benchmark in benchmarks]
        known = [target.seconds for target in targets if target.seconds is not None]
        plan = Plan(
            repo=commits.repository.name,
            project=commits.project.kind,
            good=commits.good,
            bad=commits.bad,
            commits=commits.count,
            candidates=count_candidates(commits.repository, commits.good, commits.bad, commits.is_own),
            forecast=Forecast(
                builds=sum(target.builds for target in targets),
                launches=sum(target.launches for target in targets),
                seconds=sum(known) if len(known) == len(targets) else None,
            ),
            targets=targets,
            notices=[*request.bug_report_notices, *commits.resolutions, *commits.notices, *notices],
            looks_back=request.looks_back,
            reported=list(request.reported),
        )
    return hide_within(plan)


def _plan_target(request: Request, commits: CommitRange, checked: Checked, journal: Journal) -> TargetPlan:
    benchmark, model = checked
    if model:
        benchmark = replace(benchmark, model=ModelFile(Path(), model.name, "", model.weights, model.size))
    target, line = benchmark.target, commits.line
    key = settings_key(source := commits.project.build_source(benchmark, request.options), journal)
    if isinstance(source, PublishedBuild):
        inside = releases_around(commits.repository, source.tags, line).inside
        line = list(dict.fromkeys([commits.good, *inside, commits.bad]))
    earlier, store = finished_builds(journal, key), Store(request.config.cache.max_size)
    places = earlier[["sha", "build_key", "tree"]].values
    built = {sha for sha, build_key, tree in places if store.has(build_key, tree)}
    probes = math.ceil(math.log2(len(line) - 1))
    builds = len({commits.good, commits.bad} - built) + max(0, probes - len(built.intersection(line[1:-1])))
    stage, seconds = Stage("reproduce", commits.good, commits.bad, len(line) - 1), None
    launches = round(launches_left(stage, len(line) - 1))
    if request.looks_back:
        looks = len([*strides(len(line) - 1)])
        builds, launches = builds + looks - 1, launches + looks * _LAUNCHES_A_LOOK
    if not earlier.empty:
        # An earlier run shows what a launch takes here, and how many the noise calls for.
        work, known = benchmark.work(commits.bad), journal.work()
        alike = [name for name in known if known[name].command == work.command]
        latest = latest_launches(journal, key, machine_key(fingerprint(target)), alike, line)
        if latest["purpose"].eq("confirm").any():
            launches = round(math.sqrt(launches * len(latest)))
        times = (
            launch_seconds(work, known.get(name), taken, {metric: found[metric][0] for metric in found})
            for name, taken, args, found in latest[["target_run_id", "seconds", "args", "metrics"]].values
            if not args
        )
        seconds = round(builds * earlier["seconds"].tail(20).mean() + launches * fmean([*times] or [0]), 1)
    names = {"name": target.name, "backend": target.backend, "workload": benchmark.describe(commits.bad)}
    cells = sum(map(len, stages(benchmark, [commits.good, commits.bad])[1:])) if request.options.sweep else 0
    return TargetPlan(
        builds=builds,
        launches=launches,
        seconds=seconds,
        model=_plan_model(model) if model else None,
        sweep_cells=cells,
        **names,
    )


def _plan_model(model: ModelChoice) -> ModelPlan:
    return ModelPlan(
        name=model.name,
        generated=model.weights in ("generated", "default"),
        twin=model.weights == "twin",
        size=model.size,
        download=model.download,
        write=model.size * (bool(model.parts) and not model.is_here),
    )
