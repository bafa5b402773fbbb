"""The [workload] table."""

import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from perfbisect.config.table import Seconds, Table

NumberStyle = Literal["1234.5", "1,234.5", "1.234,5"]


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        hint = "; write a named group as (?P<name>...)" * ("?<" in str(error))
        raise ValueError(f"'{pattern}' is not a regular expression: {error}{hint}") from error
    return pattern


def _inside_folder(file: str) -> str:
    path = PurePosixPath(file)
    if path.is_absolute() or file.startswith("~") or ".." in path.parts or not path.parts:
        raise ValueError(f"{file!r} is not a file in the folder that the command runs in; give a path in it")
    return file


Regex = Annotated[str, AfterValidator(_regex)]
Keys = Annotated[list[str], BeforeValidator(lambda keys: keys.split(".") if isinstance(keys, str) else keys)]


class MetricTable(Table):
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    pattern: Regex | None = None
    json_path: Keys | None = Field(default=None, alias="json")
    labels: list[str] = Field(default_factory=list)
    wall_time: bool = False
    file: Annotated[str, AfterValidator(_inside_folder)] | None = None
    unit: str = ""
    better: Literal["higher", "lower"]
    plausible: tuple[float, float] | None = None
    numbers: NumberStyle | None = None

    @model_validator(mode="before")
    @classmethod
    def _wall_time_is_seconds(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("wall_time"):
            return {"unit": "s", "better": "lower", **data}
        return data

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if [bool(self.pattern), bool(self.json_path), self.wall_time].count(True) != 1:
            raise ValueError(f"metric {self.name!r} needs exactly one of pattern, json and wall_time")
        if self.pattern and "value" not in re.compile(self.pattern).groupindex:
            raise ValueError(f"the pattern of {self.name!r} must mark its number as (?P<value>[0-9.]+)")
        if self.labels and not self.json_path:
            raise ValueError("labels go with json; in a pattern, label rows with groups such as (?P<n>\\d+)")
        if self.wall_time and (self.file or self.unit != "s"):
            raise ValueError(f"{self.name!r} is wall time in seconds; leave out file and unit")
        if self.plausible and not self.plausible[0] < self.plausible[1]:
            raise ValueError(f"plausible of {self.name!r} must be [lowest, highest]")
        return self


class WorkloadTable(Table):
    command: str | None = None
    must_match: Regex | None = None
    metrics: list[MetricTable] = Field(default_factory=list)
    check: str | None = None
    timeout: Seconds = 3600

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, count in Counter(metric.name for metric in self.metrics).items():
            if count > 1:
                raise ValueError(f"{count} metrics are named {name!r}; give each its own name")
        return self
