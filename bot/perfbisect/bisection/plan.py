"""What a bisect would build and run, and how long it would take. Builds nothing."""

import math
from contextlib import closing
from statistics import mean

from pydantic import BaseModel

from perfbisect.bisection.request import Request
from perfbisect.bisection.scope import Scope, open_scope
from perfbisect.bisection.setups import checked_projects, recipe
from perfbisect.bisection.station import LAUNCHES_A_PROBE, LAUNCHES_BESIDES
from perfbisect.history.line import count_candidates
from perfbisect.history.trees import check_patch
from perfbisect.lab.home import home
from perfbisect.lab.journal import Journal
from perfbisect.lab.store import Store, home_store
from perfbisect.projects.base import Project
from perfbisect.result import FORMAT


class Forecast(BaseModel):
    builds: int
    launches: int
    seconds: float | None  # None until this machine has built the project once


class TargetPlan(Forecast):
    name: str
    backend: str
    workload: str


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


def make_plan(request: Request) -> Plan:
    scope = open_scope(request)
    with closing(scope.repository), closing(Journal(home())) as journal:
        projects, notices = checked_projects(request, scope)
        for patch in request.patches:
            check_patch(scope.repository, patch)
        store = home_store(request.config.cache.max_size)
        targets = [_plan_target(scope, project, journal, store) for project in projects]
        known = [target.seconds for target in targets if target.seconds is not None]
        return Plan(
            repo=scope.repository.name,
            project=scope.project.kind,
            good=scope.good,
            bad=scope.bad,
            commits=scope.commits,
            candidates=count_candidates(scope.repository, scope.good, scope.bad, scope.is_own),
            forecast=Forecast(
                builds=sum(target.builds for target in targets),
                launches=sum(target.launches for target in targets),
                seconds=sum(known) if len(known) == len(targets) else None,
            ),
            targets=targets,
            notices=scope.resolutions + scope.notices + notices,
        )


def _plan_target(scope: Scope, project: Project, journal: Journal, store: Store) -> TargetPlan:
    earlier = journal.builds_like(recipe(project))
    built = {build.sha for build in earlier if store.files(build.family, build.tree).is_dir()}
    probes = math.ceil(math.log2(len(scope.line) - 1))
    builds = len({scope.good, scope.bad} - built) + max(0, probes - len(built.intersection(scope.line[1:-1])))
    launches = probes * LAUNCHES_A_PROBE + LAUNCHES_BESIDES
    seconds = None
    if earlier:
        # The last run shows what a launch takes here, and how many the noise calls for.
        rounds = journal.rounds_of(journal.last_owner_like(recipe(project)) or "")
        times = [launch.seconds for _, each in rounds for launch in each]
        if any(purpose == "confirm" for purpose, _ in rounds):
            launches = round(math.sqrt(launches * len(times)))
        seconds = round(
            builds * mean(build.seconds for build in earlier[-20:]) + launches * mean(times or [0]), 1
        )
    target = project.setup.target
    return TargetPlan(
        name=target.name,
        backend=target.backend,
        workload=project.describe(scope.bad),
        builds=builds,
        launches=launches,
        seconds=seconds,
    )
