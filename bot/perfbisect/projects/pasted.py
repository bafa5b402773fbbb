"""What every project does with a command that was pasted or that a bug report holds.

That is to find its model, to keep those of its variables that are safe, and to pass on from a report only the
flags that a comment could pass.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.flags import ConfiguredFlags, Flag, FlagTable, KnownFlag, PassingFlags
from perfbisect.inputs.pasted_command import PastedCommand, file_name
from perfbisect.machine.facts import holds_a_secret
from perfbisect.models import hub
from perfbisect.models.choice import HUB
from perfbisect.models.families import family_of_model
from perfbisect.models.file_names import is_hybrid
from perfbisect.models.generated import lookalike
from perfbisect.options import Options

# These would load another build's programs or libraries in place of the candidate's.
_FINDS_CODE = re.compile(r"PATH|(DY)?LD_LIBRARY_PATH|GGML_BACKEND_PATH|PYTHONPATH")
_MOST_REPORTED_FLAGS = 200
_MOST_REPORTED_VALUES = 20
_WORDS_OF_A_SENTENCE = 4


def file_here(path: str) -> Path | None:
    """Return the file at a path that may be spelled for Windows, or None if this machine lacks it.

    The path is made absolute, since programs run in their build's folder.
    """
    # Unlike Path's methods, these raise nothing for an unknown user or a name that is too long.
    for spelling in (path, path.replace("\\", "/")):
        expanded = os.path.expanduser(spelling)  # noqa: PTH111
        if os.path.isfile(expanded):  # noqa: PTH113
            return Path(expanded).absolute()
    return None


def with_model(options: Options, named: Sequence[str], notices: list[str]) -> Options:
    """Use the first of a command's models that can be had, unless --model is given, and add notices.

    `named` holds paths and `hf:` names.
    """
    if not named:
        return options
    if options.model:
        notices.append(f"--model is used in place of the command's own model, {_model_name(named[0])}.")
        return options
    usable = {}
    for model in named:
        if location := _locate(model, notices):
            usable[model] = location
    if len(set(named)) > 1:
        notices.append("The command's other models are left out: a run has one.")
    if not usable:
        return _with_stand_in(options, _model_name(named[0]), notices)
    chosen = next(iter(usable))
    notices.append(f"The model is the command's own, {_model_name(chosen)}.")
    return replace(options, model=usable[chosen])


def _model_name(model: str) -> str:
    return model if model.startswith(HUB) else file_name(model)


def _locate(model: str, notices: list[str]) -> str | None:
    """Return the model as --model would name it, or None if it is neither here nor on the hub."""
    if not model.startswith(HUB):
        path = file_here(model)
        return str(path) if path else None
    try:
        hub.find(model)
    except PerfbisectError as error:
        notices.append(str(error))
        return None
    return model


def _with_stand_in(options: Options, name: str, notices: list[str]) -> Options:
    """Use the family that a missing model's name tells, or else the default model, and add a notice."""
    missing = f"The command's model, {name}, is not on this machine"
    advice = "Add `--model FILE`, or `--model twin:hf:OWNER/REPO:QUANT` for its shape"
    alike = lookalike(name)
    if family_of_model(name) or is_hybrid(name):
        notices.append(f"{missing}, so {alike} stands in, a small one of its family. {advice}.")
        return replace(options, model=alike)
    if alike:
        advice += f", or `--model {alike}` for one of its kind"
    notices.append(f"{missing}, so a generated one stands in, and may not show the change. {advice}.")
    return options


def with_environment(options: Options, command: PastedCommand, notices: list[str]) -> Options:
    """Take over a command's usable variables, and add notices of all else that stands around it."""
    kept = {name: value for name, value in command.variables.items() if _is_usable(name, value)}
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
    selectors = [name for name in kept if name.endswith("_VISIBLE_DEVICES")]
    if options.devices and selectors:
        notices.append(f"--devices counts within {selectors[0]}.")
    backend = command.backend
    if backend and backend != options.backend:
        notices.append(
            f"The command runs a {backend} build. Unless the target is one too, add --backend {backend}."
        )
    if command.has_later_flags:
        notices.append("Left out the flags that follow the end of the command, at a pipe or a new line.")
    return replace(options, variables=tuple(kept.items()))


def _is_usable(name: str, value: str) -> bool:
    is_missing_path = re.search(r"[/\\$%]", value) and not os.path.exists(value)  # noqa: PTH110
    return not (_FINDS_CODE.fullmatch(name) or holds_a_secret(name, value) or is_missing_path)


def pass_on(passing: PassingFlags, flags: Sequence[Flag], configured: ConfiguredFlags) -> None:
    """Add to `passing.args` the flags that a comment could pass, and name the others as left out."""
    for flag in flags:
        if words := _allowed_words(flag, passing.table, configured):
            passing.args += words
            continue
        name = re.sub(r"[^\w-]", "", flag.name, flags=re.ASCII)[:40]
        if name:
            passing.left_out.append(name)
        if passing.table.comment_may_pass(name) and flag.values != ["none"]:
            passing.unreadable.append(name)


def before_prose(flags: Sequence[Flag], table: FlagTable[KnownFlag]) -> list[Flag]:
    """Return the flags of a command that may stand in a sentence, up to where the sentence goes on."""
    kept = []
    for flag in flags[:_MOST_REPORTED_FLAGS]:
        kept.append(flag)
        takes_words = flag.name in table and table[flag.name].takes_words
        if sum(word.isalpha() for word in flag.values[1:]) >= _WORDS_OF_A_SENTENCE and not takes_words:
            break
    return kept


def last_number(flags: Sequence[Flag]) -> int:
    """Return the value of the last of these flags that has one, or 0 if that is no plain number."""
    values = [flag.values[0] for flag in flags if flag.values]
    return int(values[-1]) if values and re.fullmatch("[0-9]{1,6}", values[-1]) else 0


def _allowed_words(flag: Flag, table: FlagTable[KnownFlag], configured: ConfiguredFlags) -> list[str]:
    for words in _readings(flag):
        with suppress(BadInput):
            return table.check_comment(words, configured)
    return []


def _readings(flag: Flag) -> Iterator[list[str]]:
    """Yield a flag with all its values first, then without those that may be words of a sentence."""
    values = flag.values[:_MOST_REPORTED_VALUES]
    for name in dict.fromkeys((flag.name, flag.name.replace("_", "-").rstrip(".,`"))):
        for count in range(len(values), -1, -1):
            if count == len(values) or values[count].strip("(.,:").isalpha():
                yield [name, *values[:count]]
                yield [name, *(value.rstrip(".,;:)`") for value in values[:count])]
