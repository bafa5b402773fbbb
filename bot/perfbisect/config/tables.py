"""The tables of config.toml."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, model_validator

from perfbisect.config.github import GithubTable
from perfbisect.config.table import Bytes, Name, Seconds, Table, Words
from perfbisect.config.watch import WatchTable
from perfbisect.config.workload import WorkloadTable
from perfbisect.options import Backend, Kind, plain_choice

_AS_WRITTEN = BeforeValidator(lambda value: plain_choice(value) if isinstance(value, str) else value)


class ProjectTable(Table):
    kind: Annotated[Kind, _AS_WRITTEN] | None = None
    repo: str | None = None
    releases: str | None = None
    build: str | None = None
    keep: list[str] = Field(default_factory=list)
    cmake: Words = Field(default_factory=list)
    make: Words = Field(default_factory=list)
    build_timeout: Seconds = 3 * 3600


class SearchTable(Table):
    min_effect: float = Field(0.02, gt=0, lt=1)
    false_blame: float = Field(0.01, gt=0, le=0.5)
    max_launches: int = Field(5000, gt=0)


class CacheTable(Table):
    max_size: Bytes = 20 * 1000**3
    remote_storage: str | None = None


class TargetTable(Table):
    backend: Annotated[Backend, _AS_WRITTEN] | None = None
    devices: list[NonNegativeInt] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    args: Words = Field(default_factory=list)
    runs_on: list[str] = Field(default_factory=list)
    wrapper: Words = Field(default_factory=list)
    arch: str | None = None
    cmake: Words = Field(default_factory=list)
    make: Words = Field(default_factory=list)
    lean: bool | None = None


class Config(Table):
    project: ProjectTable = Field(default_factory=ProjectTable)
    workload: WorkloadTable = Field(default_factory=WorkloadTable)
    search: SearchTable = Field(default_factory=lambda: SearchTable.model_validate({}))
    cache: CacheTable = Field(default_factory=CacheTable)
    models: dict[Name, str] = Field(default_factory=dict)
    requests: dict[Name, dict[str, JsonValue]] = Field(default_factory=dict)
    targets: dict[Name, TargetTable] = Field(default_factory=dict)
    github: GithubTable = Field(default_factory=GithubTable)
    watch: WatchTable = Field(default_factory=WatchTable)

    @model_validator(mode="after")
    def _check_custom_project(self) -> Self:
        custom_only = {
            "project.build": self.project.build,
            "project.keep": self.project.keep,
            "workload.command": self.workload.command,
            "[[workload.metrics]]": self.workload.metrics,
        }
        given = [key for key, value in custom_only.items() if value]
        missing = [key for key in custom_only if key not in given]
        if given and self.project.kind not in (None, "custom"):
            raise ValueError(f'{given[0]} is only for project.kind = "custom"')
        if missing and (given or self.project.kind == "custom"):
            raise ValueError(f"a custom project also needs {' and '.join(missing)}")
        return self
