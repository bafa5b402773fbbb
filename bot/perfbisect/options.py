"""Every option, declared once for the command line, the bot's comments and the reproducing command."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from perfbisect.errors import BadInput
from perfbisect.quantities import parse_duration

Backend = Literal["cpu", "cuda", "hip", "vulkan", "metal", "sycl"]
Direction = Literal["slower", "faster"]
OPPOSITE: dict[Direction, Direction] = {"slower": "faster", "faster": "slower"}
Kind = Literal["llama.cpp", "koboldcpp", "custom"]
_OTHER_NAMES = {"rocm": "hip", "llama_cpp": "llama.cpp", "llama-cpp": "llama.cpp", "embedding": "embeddings"}
# Where an option appears: in commands, in the bot's comments, and in the command that reproduces a run.
_BISECT = {"run", "plan"}
_EARLY = {"check", "watch"}  # they look only for slowdowns, and only in source
_MEASURE = _BISECT | _EARLY | {"compare"}
_QUESTION = _MEASURE | {"reproduction"}
_COMMENT = _QUESTION | {"comment"}
_MACHINE = _QUESTION | {"doctor", "model"}
_EFFORT = _MEASURE | {"demo", "comment"}
_EXPLAIN = _BISECT | _EARLY | {"demo", "resume", "comment", "reproduction"}
_OUTPUT = _MEASURE | {"demo", "report", "resume"}


@dataclass(frozen=True)
class Syntax:
    uses: set[str]
    help: str
    value: str = ""  # a name for it, or its choices between bars. Empty for a switch
    parse: Callable[[str], object] = str  # raises ValueError
    repeated: bool = False

    @property
    def choices(self) -> list[str]:
        return self.value.split("|") if "|" in self.value else []


def _option(*args: Any, default: object = None, **more: Any) -> Any:
    syntax = Syntax(*args, **more)
    unset = () if syntax.repeated else default if syntax.value else False
    return field(default=unset, metadata={"syntax": syntax})


def _within(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= kind(text) <= high:
                return kind(text)
        raise ValueError(f"{text!r} is not a {'whole ' * (kind is int)}number between {low} and {high}")

    return parse


def _devices(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *\d{1,3}([, ]+\d{1,3})*[, ]*", text):
        raise ValueError(f"{text!r} is not a list of GPU indices, such as 0,1,2")
    return tuple(map(int, re.findall(r"\d+", text)))


def plain_choice(text: str) -> str:
    """Of a backend, a project or a workload, as people write it."""
    return _OTHER_NAMES.get(plain := text.strip().lower(), plain)


def _path(text: str) -> Path:
    return Path(text).expanduser()


_MODEL_HELP = (
    "a GGUF path, a name under [models], hf:OWNER/REPO:QUANT, generated:SHAPE-QUANT, "
    "or twin:MODEL for random weights in its shape; default: generated"
)
_WORKLOAD_HELP = (
    "ops is test-backend-ops; default: by the program after --, else bench, or server for KoboldCpp"
)
_SWEEP_HELP = "if the ends do not differ, seek a model and settings that do; in compare or check, a grid"
_tokens, _chance = _within(int, 0, 10_000_000), _within(float, 1e-9, 0.5)
_layers, _requests = _within(int, 1, 1024), _within(int, 1, 256)


@dataclass(frozen=True)
class TargetOptions:
    repo: str | None = _option(
        _QUESTION | {"init"},
        "default: project.repo, else the clone you are in; init writes into it",
        "PATH_OR_URL",
    )
    project: Kind | None = _option(_QUESTION | {"init"}, "default: detected", "|".join(get_args(Kind)))
    config: Path | None = _option(_MACHINE, "default: ./config.toml, else your own", "FILE", _path)
    target: tuple[str, ...] = _option(_MACHINE | _COMMENT, "a target of the config", "NAME", repeated=True)
    backend: Backend | None = _option(_MACHINE | {"init"}, "default: detected", "|".join(get_args(Backend)))
    devices: tuple[int, ...] = _option(_MACHINE | {"init"}, "GPU indices", "0,1,2", _devices, default=())
    variables: tuple[tuple[str, str], ...] = ()  # those that lead the command after `--`


@dataclass(frozen=True)
class WorkloadOptions:
    model: str | None = _option(_COMMENT | {"clean"}, _MODEL_HELP, "MODEL")
    layers: int | None = _option(_COMMENT | {"model"}, "cut a twin or a generated model", "N", _layers)
    workload: str | None = _option(_COMMENT, _WORKLOAD_HELP, "bench|server|embeddings|ops")
    prompt_tokens: int | None = _option(_COMMENT, "default: sized for the target", "N", _tokens)
    gen_tokens: int | None = _option(_COMMENT, "default: sized for the target", "N", _tokens)
    prompt_file: Path | None = _option(_QUESTION, "send a server this text", "FILE", _path)
    concurrency: int | None = _option(_COMMENT, "send a server N requests at once", "N", _requests)
    request: str | None = _option(_COMMENT, "extra server request fields, from [requests.NAME]", "NAME")
    metric: str | None = _option(_COMMENT, "only this one: tg128, load_time, peak_ram, peak_vram", "NAME")
    args: tuple[str, ...] = ()  # what follows `--`
    # Here, since one run may launch both kinds of build, each with a workload of its own.
    releases: bool = _option(
        _QUESTION - _EARLY | {"doctor"}, "narrow with published binaries, which needs no compiler"
    )
    asset: str | None = _option(
        _QUESTION - _EARLY, "with --releases: take those with this in their name", "TEXT"
    )


@dataclass(frozen=True)
class BuildOptions:
    patch: tuple[Path, ...] = _option(_QUESTION, "apply wherever it applies", "FILE", _path, repeated=True)
    cmake: tuple[str, ...] = _option(_QUESTION, "a CMake option for llama.cpp", "NAME=VALUE", repeated=True)
    full_builds: bool = _option(_QUESTION, "compile everything, not only the code that runs")


@dataclass(frozen=True)
class Options(BuildOptions, WorkloadOptions, TargetOptions):
    from_: str | None = _option(_BISECT, "take versions, flags and model from a bug report", "FILE_OR_ISSUE")
    base: str | None = _option(
        _EARLY, "check: the branch that the change is for; watch: where to begin", "REF"
    )
    accept: str | None = _option({"watch"}, "give up what could not be judged, up to this commit", "REF")
    find: Direction = _option(_COMMENT - _EARLY, "default: slower", "slower|faster", default="slower")
    budget: float | None = _option(_EFFORT | {"resume"}, "stop cleanly by then", "2h", parse_duration)
    fresh: bool = _option(_EFFORT - {"watch"}, "measure anew instead of resuming")
    false_blame: float | None = _option(_BISECT | _EARLY, "overrides search.false_blame", "P", _chance)
    allow_huge_gap: bool = _option(_QUESTION, "go on when the ends are over 100 times apart")
    explain: bool = _option(
        _EXPLAIN, "also check the output, the lines and, of a culprit, its revert and the tip"
    )
    sweep: bool = _option(_COMMENT - {"watch"}, _SWEEP_HELP)
    issue: str | None = _option(
        _OUTPUT - {"watch"}, "post there, with GITHUB_TOKEN or GH_TOKEN", "OWNER/REPO#N"
    )
    issues: str | None = _option({"watch"}, "open an issue there for each confirmed slowdown", "OWNER/REPO")
    out: Path | None = _option(
        _OUTPUT | {"model"}, "the folder for reports and logs, or model's file", "PATH", _path
    )
    header: bool = _option({"model"}, "write only the header: no weights, and no path")
    json: bool = _option(_OUTPUT | {"doctor", "runs"}, "print the result, and nothing else, on stdout")
    against: Path | None = _option({"doctor"}, "compare with that run's machine", "RESULT_JSON", _path)
    all: bool = _option({"clean"}, "also delete clones, models, journals and reports")
    models: bool = _option({"clean"}, "delete only the models that perfbisect fetched or generated")
    run: str | None = _option({"clean"}, "delete only this run: its launches and reports", "RUN")
    dry_run: bool = _option({"clean"}, "show what takes the space and what would go, and delete nothing")
    yes: bool = _option({"clean"}, "do not ask before --all, even on a terminal")


_FIELDS = {f"--{x.name.rstrip('_').replace('_', '-')}": x for x in fields(Options) if x.metadata}
SYNTAX = {flag: x.metadata["syntax"] for flag, x in _FIELDS.items()}


def field_name(flag: str) -> str:
    return _FIELDS[flag].name


def read_options(flags: Mapping[str, str]) -> Options:
    """From flags that are given once each, with their text."""
    values: dict[str, Any] = {}
    for flag, text in flags.items():
        try:
            values[field_name(flag)] = SYNTAX[flag].parse(text) if SYNTAX[flag].value else True
        except (KeyError, ValueError) as error:
            raise BadInput(f"{flag}: {error if flag in SYNTAX else 'there is no such option'}.") from error
    return Options(**values)
