"""What llama.cpp's and KoboldCpp's pasted commands have in common: a model, variables and wrappers."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from perfbisect.errors import PerfbisectError
from perfbisect.git.packages import named_backend
from perfbisect.inputs.pasted_command import PastedCommand
from perfbisect.machine.facts import holds_a_secret
from perfbisect.models import hub
from perfbisect.models.choice import HUB
from perfbisect.models.lookalike import lookalike
from perfbisect.options import Options

# They would load another build's programs or libraries in place of the candidate's.
_FINDS_CODE = re.compile(r"PATH|(DY)?LD_LIBRARY_PATH|GGML_BACKEND_PATH|PYTHONPATH")


def file_here(path: str) -> Path | None:
    """Absolute, since programs run in their build's folder. A path may be spelled for Windows."""
    spellings = (os.path.expanduser(each) for each in (path, path.replace("\\", "/")))  # noqa: PTH111
    return next((Path(each).absolute() for each in spellings if os.path.isfile(each)), None)  # noqa: PTH113


def file_name(path: str) -> str:
    """Without its folders, which often hold a person's name."""
    return PureWindowsPath(path).name or path


def with_model(options: Options, named: Sequence[str], notices: list[str]) -> Options:
    """`named`: the command's models, as paths or `hf:` names. --model wins over them."""
    if not named:
        return options
    if options.model:
        notices.append(f"--model is used in place of the command's own model, {_shown(named[0])}.")
        return options
    usable = {each: found for each in named if (found := _located(each, notices))}
    name = _shown(chosen := next(iter(usable), named[0]))
    notices += ["The command's other models are left out: a run has one."] * (len(set(named)) > 1)
    if not usable:
        stand_in = f", or `--model {alike}` for one of its kind" if (alike := lookalike(name)) else ""
        notices.append(
            f"The command's model, {name}, is not on this machine, so a generated one stands in, and may not "
            "show the change. Add `--model FILE`, or `--model twin:hf:OWNER/REPO:QUANT` for its shape"
            f"{stand_in}."
        )
        return options
    notices.append(f"The model is the command's own, {name}.")
    return replace(options, model=str(usable[chosen]))


def with_surroundings(options: Options, command: PastedCommand, notices: list[str]) -> Options:
    kept = dict(_usable(command.variables.items()))
    if kept:
        notices.append(f"The command's variables are set for builds and launches: {', '.join(kept)}.")
    if others := [name for name in command.variables if name not in kept]:
        notices.append(
            f"Left out {', '.join(others)}: a variable may not hold a secret, a missing path, or a place "
            "to load code from. A target's `env` can."
        )
    if command.wrappers:
        notices.append(
            f"Left out {', '.join(command.wrappers)}. A target's `wrapper` can run such a program."
        )
    if options.devices and (selector := next((x for x in kept if x.endswith("_VISIBLE_DEVICES")), None)):
        notices.append(f"--devices counts within {selector}.")
    if (backend := named_backend(command.package)) and backend != options.backend:
        notices.append(
            f"The command runs a {backend} build. Unless the target is one too, add --backend {backend}."
        )
    if command.has_later_flags:
        notices.append("Left out the flags that follow the end of the command, at a pipe or a new line.")
    return replace(options, variables=tuple(kept.items()))


def _shown(model: str) -> str:
    return model if model.startswith(HUB) else file_name(model)


def _located(model: str, notices: list[str]) -> Path | str | None:
    if not model.startswith(HUB):
        return file_here(model)
    try:
        hub.find(model)
    except PerfbisectError as error:
        notices.append(str(error))
        return None
    return model


def _usable(variables: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for name, value in variables:
        is_missing = re.search(r"[/\\$%]", value) and not os.path.exists(value)  # noqa: PTH110
        if not (_FINDS_CODE.fullmatch(name) or holds_a_secret(name, value) or is_missing):
            yield name, value
