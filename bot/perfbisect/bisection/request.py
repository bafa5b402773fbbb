"""What the user asked for, whether on the command line or in a comment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from perfbisect.config.tables import Backend, Config, Kind


@dataclass(frozen=True)
class Request:
    good: str
    bad: str
    config: Config
    repo: str | None = None
    project: Kind | None = None
    targets: tuple[str, ...] = ()
    backend: Backend | None = None
    devices: tuple[int, ...] = ()
    model: str | None = None
    workload: str | None = None
    prompt_tokens: int | None = None
    gen_tokens: int | None = None
    request: str | None = None
    metric: str | None = None
    find: Literal["slower", "faster"] = "slower"
    patches: tuple[Path, ...] = ()
    cmake: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    budget: float | None = None
    false_blame: float | None = None
    fresh: bool = False
    explain: bool = False
    sweep: bool = False
    full_builds: bool = False
    allow_huge_gap: bool = False
    config_name: str | None = None  # for the command that reproduces the run
    command: str | None = None  # that command, where it is not the one that these fields spell
