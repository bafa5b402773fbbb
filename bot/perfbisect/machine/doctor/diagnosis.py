"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "error"]  # error: the target cannot build or run


@dataclass(frozen=True)
class Diagnosis:
    status: Status
    topic: str
    found: str
    fix: str | None = None  # what to do about a warning or an error
