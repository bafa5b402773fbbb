"""How a project names its versions, and what a name turns out to mean."""

from dataclasses import dataclass
from datetime import datetime

HASH = r"[0-9a-f]{7,40}"
STEPS = r"(?:\^\{(?:commit)?\}|[~^]\d{0,6})+"


@dataclass(frozen=True)
class VersionFile:
    """A line `variable = "1.2"` in `path` tells the version of a release that has no tag."""

    path: str
    variable: str
    branches: tuple[str, ...] = ()  # the project's own, which count before a fork's


@dataclass(frozen=True)
class Naming:
    build_numbers: bool = False  # bN is the commit with N commits in its history, tagged or not
    major: int | None = None  # every release starts with it, so people leave it out: 104 for 1.104
    version_file: VersionFile | None = None


@dataclass(frozen=True)
class Resolved:
    sha: str
    how: str
    notices: tuple[str, ...] = ()
    by: datetime | None = None  # if a date named it: the time by which it is the last commit
