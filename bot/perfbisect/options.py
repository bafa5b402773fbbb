"""Every option, declared once for the command line, the bot's comments and the reproducing command."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args

from perfbisect.errors import BadInput
from perfbisect.projects.names import CMAKE_HELP, KIND_ALIASES, WORKLOAD_HELP, Kind
from perfbisect.quantities import parse_duration
from perfbisect.sought import Find

Backend = Literal["cpu", "cuda", "hip", "vulkan", "metal", "sycl"]
WorkloadKind = Literal["bench", "server", "chat", "embeddings", "ops"]
_ALIASES = {"rocm": "hip", "embedding": "embeddings", **KIND_ALIASES}

# An option is used by commands, by the bot's comments, and by the command that reproduces a run.
_BISECTS = {"run", "plan"}
_GUARDS = {"check", "watch"}  # These look only for slowdowns, and only in source.
_MEASURING = _BISECTS | _GUARDS | {"compare"}
# These sets group the options by what they say.
_WHAT_IS_MEASURED = _MEASURING | {"reproduction"}
_WHAT_COMMENTS_CHOOSE = _WHAT_IS_MEASURED | {"comment"}
_WHICH_MACHINE = _WHAT_IS_MEASURED | {"doctor", "model"}
_HOW_MUCH_WORK = _MEASURING | {"demo", "comment"}
_WHERE_RESULTS_GO = _MEASURING | {"demo", "report", "resume"}


@dataclass(frozen=True)
class Syntax:
    """How an option is written, and where it may be used."""

    uses: set[str]
    help: str
    value: str = ""  # This names the value, or lists its choices between bars. A switch has none.
    parse: Callable[[str], object] = str  # It raises ValueError for a bad value.
    repeated: bool = False

    @property
    def choices(self) -> list[str]:
        return self.value.split("|") if "|" in self.value else []


def _option(
    uses: set[str],
    help: str,
    value: str = "",
    parse: Callable[[str], object] = str,
    *,
    repeated: bool = False,
    default: object = None,
) -> Any:
    """Declare a field that the option of the same name sets."""
    if repeated:
        default = ()
    elif not value:
        default = False
    return field(default=default, metadata={"syntax": Syntax(uses, help, value, parse, repeated)})


def _choices(literal: object) -> str:
    return "|".join(get_args(literal))


def _number_between(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    """Return a parser of the ints or floats from `low` to `high`."""
    noun = "whole number" if kind is int else "number"

    def parse(text: str) -> float:
        with suppress(ValueError):
            number = kind(text)
            if low <= number <= high:
                return number
        raise ValueError(f"{text!r} is not a {noun} between {low} and {high}")

    return parse


def _parse_devices(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *\d{1,3}([, ]+\d{1,3})*[, ]*", text):
        raise ValueError(f"{text!r} is not a list of GPU indices, such as 0,1,2")
    return tuple(map(int, re.findall(r"\d+", text)))


def parse_path(text: str) -> Path:
    """Return a path with any leading ~ filled in, or raise `ValueError`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError(f"{text!r} starts with the home of a user who does not exist") from None


_parse_tokens = _number_between(int, 0, 10_000_000)
_parse_layers = _number_between(int, 1, 1024)
_parse_concurrency = _number_between(int, 1, 256)
_parse_port = _number_between(int, 0, 65535)
_parse_chance = _number_between(float, 1e-9, 0.5)


@dataclass(frozen=True)
class TargetOptions:
    """The options that choose the project, and the machine that measures it."""

    repo: str | None = _option(
        _WHAT_IS_MEASURED | {"init"},
        "default: project.repo, else the clone you are in; init writes into it",
        "PATH_OR_URL",
    )
    project: Kind | None = _option(_WHAT_IS_MEASURED | {"init"}, "default: detected", _choices(Kind))
    config: Path | None = _option(_WHICH_MACHINE, "default: ./config.toml, else your own", "FILE", parse_path)
    target: tuple[str, ...] = _option(
        _WHICH_MACHINE | {"comment"}, "a target of the config", "NAME", repeated=True
    )
    backend: Backend | None = _option(_WHICH_MACHINE | {"init"}, "default: detected", _choices(Backend))
    devices: tuple[int, ...] = _option(
        _WHICH_MACHINE | {"init"}, "GPU indices", "0,1,2", _parse_devices, default=()
    )
    # These environment variables lead the command after `--`.
    variables: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class WorkloadOptions:
    """The options that choose what a launch runs."""

    model: str | None = _option(
        _WHAT_COMMENTS_CHOOSE | {"clean"},
        "a GGUF path, a name under [models], hf:OWNER/REPO:QUANT, generated:FAMILY[-QUANT], "
        "or twin:MODEL for random weights in its shape; default: generated",
        "MODEL",
    )
    layers: int | None = _option(
        _WHAT_COMMENTS_CHOOSE | {"model"}, "cut a twin or a generated model", "N", _parse_layers
    )
    workload: str | None = _option(_WHAT_COMMENTS_CHOOSE, WORKLOAD_HELP, _choices(WorkloadKind))
    prompt_tokens: int | None = _option(
        _WHAT_COMMENTS_CHOOSE, "default: sized for the target", "N", _parse_tokens
    )
    gen_tokens: int | None = _option(
        _WHAT_COMMENTS_CHOOSE, "default: sized for the target", "N", _parse_tokens
    )
    prompt_file: Path | None = _option(_WHAT_IS_MEASURED, "send a server this text", "FILE", parse_path)
    replay: Path | None = _option(
        _WHAT_COMMENTS_CHOOSE,
        "send a server these requests: JSON Lines, curl commands, or a name under [replays]",
        "FILE",
        parse_path,
    )
    concurrency: int | None = _option(
        _WHAT_COMMENTS_CHOOSE, "send a server N requests at once", "N", _parse_concurrency
    )
    request: str | None = _option(
        _WHAT_COMMENTS_CHOOSE, "extra server request fields, from [requests.NAME]", "NAME"
    )
    metric: str | None = _option(
        _WHAT_COMMENTS_CHOOSE, "only this one: tg128, load_time, peak_ram, peak_vram", "NAME"
    )
    rounding: float | None = _option(
        _WHAT_COMMENTS_CHOOSE - {"compare", "watch"},
        "outputs that differ by this part or less are alike; default: measured for each check",
        "0.01",
        _number_between(float, 0, 0.9),
    )
    # These words follow `--`.
    args: tuple[str, ...] = ()
    # The next two belong here, since a run may launch both releases and builds, each with its own workload.
    releases: bool = _option(
        (_WHAT_IS_MEASURED - _GUARDS) | {"doctor"}, "narrow with published binaries, which needs no compiler"
    )
    asset: str | None = _option(
        _WHAT_IS_MEASURED - _GUARDS, "with --releases: take those with this in their name", "TEXT"
    )


@dataclass(frozen=True)
class BuildOptions:
    """The options that change how a commit is compiled."""

    patch: tuple[Path, ...] = _option(
        _WHAT_IS_MEASURED, "apply wherever it applies", "FILE", parse_path, repeated=True
    )
    cmake: tuple[str, ...] = _option(_WHAT_IS_MEASURED, CMAKE_HELP, "NAME=VALUE", repeated=True)
    full_builds: bool = _option(_WHAT_IS_MEASURED, "compile everything, not only the code that runs")


@dataclass(frozen=True)
class Options(BuildOptions, WorkloadOptions, TargetOptions):
    """The values of all options. One that was not given has its default."""

    from_: str | None = _option(_BISECTS, "take versions, flags and model from a bug report", "FILE_OR_ISSUE")
    base: str | None = _option(
        _GUARDS, "check: the branch that the change is for; watch: where to begin", "REF"
    )
    accept: str | None = _option({"watch"}, "give up what could not be judged, up to this commit", "REF")
    find: Find = _option(
        _WHAT_COMMENTS_CHOOSE - _GUARDS,
        "the commit from which it is slower (default) or faster, fails as BAD does, computes something else, "
        "or no longer fails",
        _choices(Find),
        default="slower",
    )
    budget: float | None = _option(_HOW_MUCH_WORK | {"resume"}, "stop cleanly by then", "2h", parse_duration)
    fresh: bool = _option(_HOW_MUCH_WORK - {"watch"}, "measure anew instead of resuming")
    false_blame: float | None = _option(
        _BISECTS | _GUARDS, "overrides search.false_blame", "P", _parse_chance
    )
    allow_huge_gap: bool = _option(_WHAT_IS_MEASURED, "go on when the ends are over 100 times apart")
    explain: bool = _option(
        _BISECTS | _GUARDS | {"demo", "resume", "comment", "reproduction"},
        "also check the output, the lines and, of a culprit, its revert and the tip",
    )
    first: bool = _option(
        _BISECTS | {"comment", "reproduction"}, "stop at the first confirmed commit, and look for no more"
    )
    full_launches: bool = _option(
        _BISECTS | {"comment", "reproduction"}, "search on the workload as given, however long a launch takes"
    )
    sweep: bool = _option(
        _WHAT_COMMENTS_CHOOSE - {"watch"},
        "if the ends do not differ, seek a model and settings that do; in compare or check, a grid",
    )
    issue: str | None = _option(
        _WHERE_RESULTS_GO - {"watch"}, "post there, with GITHUB_TOKEN or GH_TOKEN", "OWNER/REPO#N"
    )
    issues: str | None = _option({"watch"}, "open an issue there for each confirmed slowdown", "OWNER/REPO")
    out: Path | None = _option(
        _WHERE_RESULTS_GO | {"model", "record"},
        "the folder for reports and logs, or the file of model or record",
        "PATH",
        parse_path,
    )
    port: int | None = _option(
        {"record"}, "listen there; default: 8484, or else a free one", "N", _parse_port
    )
    header: bool = _option({"model"}, "write only the header: no weights, and no path")
    json: bool = _option(
        _WHERE_RESULTS_GO | {"doctor", "runs"}, "print the result, and nothing else, on stdout"
    )
    against: Path | None = _option({"doctor"}, "compare with that run's machine", "RESULT_JSON", parse_path)
    all: bool = _option({"clean"}, "also delete clones, models, journals and reports")
    models: bool = _option({"clean"}, "delete only the models that perfbisect fetched or generated")
    run: str | None = _option({"clean"}, "delete only this run: its launches and reports", "RUN")
    dry_run: bool = _option({"clean"}, "show what takes the space and what would go, and delete nothing")
    yes: bool = _option({"clean"}, "do not ask before --all, even on a terminal")


_FIELDS = {f"--{each.name.rstrip('_').replace('_', '-')}": each for each in fields(Options) if each.metadata}
SYNTAX: dict[str, Syntax] = {flag: each.metadata["syntax"] for flag, each in _FIELDS.items()}


def field_name(flag: str) -> str:
    """Return the name of the field of `Options` that a flag such as --dry-run sets."""
    return _FIELDS[flag].name


def plain_choice(text: str) -> str:
    """Return the usual name of a backend, a project or a workload, however the user wrote it."""
    name = text.strip().lower()
    return _ALIASES.get(name, name)


def read_options(flags: Mapping[str, str]) -> Options:
    """Return the options that these flags set. Each comes with the text of its value, if it takes one."""
    values: dict[str, Any] = {}
    for flag, text in flags.items():
        if flag not in SYNTAX:
            raise BadInput(f"There is no option {flag}.")
        syntax = SYNTAX[flag]
        try:
            values[field_name(flag)] = syntax.parse(text) if syntax.value else True
        except ValueError as error:
            raise BadInput(f"{flag}: {error}.") from error
    return Options(**values)
