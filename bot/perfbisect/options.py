"""Every option, declared once for the command line, the bot's comments and the reproducing command."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from perfbisect.errors import BadInput
from perfbisect.quantities import parse_duration

Backend = Literal["cpu", "cuda", "hip", "vulkan", "metal", "sycl"]
Kind = Literal["llama.cpp", "koboldcpp", "custom"]
_BISECTING = ("run", "plan")
_MEASURING = (*_BISECTING, "compare")
_TARGETING = (*_MEASURING, "doctor")
_RUNNING = (*_MEASURING, "demo")


@dataclass(frozen=True)
class Syntax:
    help: str
    metavar: str | None = None
    parse: Callable[[str], object] = str  # raises ValueError
    choices: tuple[str, ...] = ()
    repeated: bool = False
    commands: tuple[str, ...] = _MEASURING
    in_comments: bool = False  # a /perfbisect comment may give it
    reproduces: bool = True  # it changes the question, so the command in a report has it

    @property
    def is_switch(self) -> bool:
        return not (self.metavar or self.choices)


def _option(help: str, metavar: str | None = None, *, default: object = None, **more: Any) -> Any:
    syntax = Syntax(help, metavar, **more)
    unset = () if syntax.repeated else False if syntax.is_switch else default
    return field(default=unset, metadata={"syntax": syntax})


def _one_of(*choices: str) -> dict[str, Any]:
    return {"choices": choices, "parse": str.lower}


def _within(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= kind(text) <= high:
            raise ValueError(f"{text} is not between {low} and {high}")
        return kind(text)

    return parse


def _devices(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *\d{1,3}([, ]+\d{1,3})*[, ]*", text):
        raise ValueError(f"{text!r} is not a list of GPU indices, such as 0,1,2")
    return tuple(map(int, re.findall(r"\d+", text)))


def _path(text: str) -> Path:
    return Path(text).expanduser()


_TOKENS: dict[str, Any] = {"metavar": "N", "parse": _within(int, 0, 10_000_000), "in_comments": True}
_OUTPUT: dict[str, Any] = {"commands": (*_RUNNING, "report"), "reproduces": False}
_THIS_TIME: dict[str, Any] = {"commands": _RUNNING, "in_comments": True, "reproduces": False}


@dataclass(frozen=True)
class WorkloadOptions:
    model: str | None = _option(
        "a GGUF path, a name under [models] or hf:OWNER/REPO/FILE; default: generated",
        "MODEL",
        in_comments=True,
    )
    workload: str | None = _option(
        "default: bench, or server for KoboldCpp", **_one_of("bench", "server"), in_comments=True
    )
    prompt_tokens: int | None = _option("default: sized for the target", **_TOKENS)
    gen_tokens: int | None = _option("default: sized for the target", **_TOKENS)
    request: str | None = _option(
        "extra server request fields, from [requests.NAME]", "NAME", in_comments=True
    )
    metric: str | None = _option(
        "only this one: tg128, load_time, peak_ram, peak_vram", "NAME", in_comments=True
    )
    args: tuple[str, ...] = ()  # what follows `--`


@dataclass(frozen=True)
class BuildOptions:
    patch: tuple[Path, ...] = _option("apply wherever it applies", "FILE", parse=_path, repeated=True)
    cmake: tuple[str, ...] = _option("a CMake option for llama.cpp", "NAME=VALUE", repeated=True)
    full_builds: bool = _option("compile every GPU kernel, not only those that run")


@dataclass(frozen=True)
class Options(BuildOptions, WorkloadOptions):
    repo: str | None = _option("default: project.repo, else the clone you are in", "PATH_OR_URL")
    project: Kind | None = _option("default: detected", **_one_of(*get_args(Kind)))
    config: Path | None = _option(
        "default: ./config.toml, else your own", "FILE", parse=_path, commands=_TARGETING
    )
    target: tuple[str, ...] = _option(
        "a target of the config", "NAME", repeated=True, commands=_TARGETING, in_comments=True
    )
    backend: Backend | None = _option("default: detected", **_one_of(*get_args(Backend)), commands=_TARGETING)
    devices: tuple[int, ...] = _option(
        "GPU indices", "0,1,2", default=(), parse=_devices, commands=_TARGETING
    )
    find: Literal["slower", "faster"] = _option(
        "default: slower", default="slower", **_one_of("slower", "faster"), in_comments=True
    )
    budget: float | None = _option("stop cleanly by then", "2h", parse=parse_duration, **_THIS_TIME)
    fresh: bool = _option("measure anew instead of resuming", **_THIS_TIME)
    false_blame: float | None = _option(
        "overrides search.false_blame",
        "P",
        parse=_within(float, 1e-9, 0.5),
        commands=_BISECTING,
        reproduces=False,
    )
    allow_huge_gap: bool = _option("go on when the ends are over 100 times apart", commands=_BISECTING)
    explain: bool = _option(
        "also check the output, the revert, the branch tip and the lines",
        commands=(*_BISECTING, "demo"),
        in_comments=True,
    )
    sweep: bool = _option("compare over a grid of workload settings", commands=("compare",))
    issue: str | None = _option("post there, with GITHUB_TOKEN or GH_TOKEN", "OWNER/REPO#N", **_OUTPUT)
    out: Path | None = _option(
        "where result.json, the reports and the logs go", "DIR", parse=_path, **_OUTPUT
    )
    json: bool = _option(
        "print the result, and nothing else, on stdout",
        commands=(*_RUNNING, "report", "doctor", "runs"),
        reproduces=False,
    )
    against: Path | None = _option(
        "list what differs from that run's machine", "RESULT_JSON", parse=_path, commands=("doctor",)
    )
    all: bool = _option("also delete clones, models, journals and reports", commands=("clean",))


SYNTAX: dict[str, Syntax] = {
    f"--{each.name.replace('_', '-')}": each.metadata["syntax"] for each in fields(Options) if each.metadata
}


def field_name(flag: str) -> str:
    return flag[2:].replace("-", "_")


def read_options(flags: Mapping[str, str]) -> Options:
    """From flags that are given once each, with their text."""
    values: dict[str, Any] = {}
    for flag, text in flags.items():
        try:
            values[field_name(flag)] = SYNTAX[flag].is_switch or SYNTAX[flag].parse(text)
        except (KeyError, ValueError) as error:
            raise BadInput(f"{flag}: {error if flag in SYNTAX else 'there is no such option'}.") from error
    return Options(**values)
