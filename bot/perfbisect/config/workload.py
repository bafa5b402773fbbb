"""The [workload] table."""

from typing import Literal

from pydantic import Field

from perfbisect.config.table import Seconds, Table


class MetricTable(Table):
    name: str
    pattern: str | None = None
    unit: str = ""
    better: Literal["higher", "lower"]
    file: str | None = None


class WorkloadTable(Table):
    command: str | None = None
    must_match: str | None = None
    metrics: list[MetricTable] = Field(default_factory=list)
    check: str | None = None
    timeout: Seconds = 3600
