"""The request, as one checked project for each target."""

from collections.abc import Sequence

from perfbisect.bisection.request import Request
from perfbisect.bisection.scope import Scope
from perfbisect.config.tables import Config, TargetTable
from perfbisect.errors import BadInput
from perfbisect.lab.home import digest
from perfbisect.lab.models import check_model
from perfbisect.lab.targets import Target, resolve_target
from perfbisect.projects.base import Project, Setup


def resolve_targets(config: Config, names: Sequence[str], overrides: dict[str, object]) -> list[Target]:
    """`overrides` holds the target keys that were given on the command line."""
    tables = {"local": TargetTable(), **config.targets}
    given = {key: value for key, value in overrides.items() if value}
    targets = []
    for name in dict.fromkeys(names or ["local"]):
        if name not in tables:
            raise BadInput(f"There is no target {name!r}. The targets are: {', '.join(tables)}.")
        targets.append(resolve_target(name, tables[name].model_copy(update=given)))
    return targets


def checked_projects(request: Request, scope: Scope) -> tuple[list[Project], list[str]]:
    """The projects, which have no model yet, and notices about the user's arguments."""
    config = request.config
    if request.request is not None and request.request not in config.requests:
        known = ", ".join(config.requests) or "none"
        raise BadInput(f"The config has no [requests.{request.request}]. It has: {known}.")
    if scope.project.needs_model:
        check_model(request.model, config.models)
    elif request.model or request.cmake:
        raise BadInput(
            "--model and --cmake are for llama.cpp and KoboldCpp. Use the commands in config.toml."
        )
    table = config.project.model_copy(update={"cmake": [*config.project.cmake, *request.cmake]})
    overrides: dict[str, object] = {"backend": request.backend, "devices": list(request.devices)}
    projects = [
        scope.project(
            Setup(
                config=config.model_copy(update={"project": table}),
                repository=scope.repository,
                target=target,
                model=None,
                args=(*target.table.args, *request.args),
                workload=request.workload,
                prompt_tokens=request.prompt_tokens,
                gen_tokens=request.gen_tokens,
                request=config.requests.get(request.request or "", {}),
                metric=request.metric,
                full_builds=request.full_builds,
            )
        )
        for target in resolve_targets(config, request.targets, overrides)
    ]
    notices = [notice for project in projects for notice in project.check_workload([scope.good, scope.bad])]
    return projects, list(dict.fromkeys(notices))


def recipe(project: Project) -> str:
    """Names the builds that cost about the same, without asking any compiler."""
    return digest(project.setup.repository.key, project.kind, project.build_settings())
