"""What the user asks of test-backend-ops."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfbisect.errors import BadInput
from perfbisect.inputs.pasted_command import PastedCommand
from perfbisect.options import Options, field_name
from perfbisect.projects.names import OPS
from perfbisect.projects.pasted import with_surroundings

_SELECTION = re.compile(r"(\w+)(\([^()]*\))?")
_FOR_MODELS = "--model --layers --prompt-tokens --gen-tokens --prompt-file --concurrency --request --sweep"
_OTHER_MODES = ("test", "grad", "support")
_NO_EFFECT = ("--output", "-j")  # on the times


@dataclass(frozen=True)
class OpsFlags:
    selected: tuple[str, ...] = ()  # -o: operations and whole cases. Empty for all
    pattern: str = ""  # -p
    device: str = ""  # -b

    def words(self) -> list[str]:
        values = {"-o": ",".join(self.selected), "-p": self.pattern, "-b": self.device}
        return [word for flag, value in values.items() if value for word in (flag, value)]


def read_flags(words: Sequence[str]) -> OpsFlags:
    """Not `split_flags`: each of these takes exactly one word, and a mode may stand anywhere."""
    flags, rest = OpsFlags(), iter(words)
    for word in rest:
        if word == "perf":
            continue
        if word in _OTHER_MODES:
            raise BadInput(f"Only `{OPS} perf` times anything. Leave out `{word}`.")
        flag, attached, value = word.partition("=")
        if flag not in ("-o", "-p", "-b", *_NO_EFFECT):
            raise BadInput(
                f"--workload ops does not take {word!r}. After `--` come -o OPERATION, such as MUL_MAT, "
                "-p REGEX for its parameters, and -b DEVICE."
            )
        if not (value := (value if attached else next(rest, "")).strip()) or re.fullmatch("-[opb]", value):
            raise BadInput(f"{flag} needs a value.")
        if flag == "-o":
            flags = replace(flags, selected=tuple(dict.fromkeys([*flags.selected, *_selection(value)])))
        elif flag == "-p":
            flags = replace(flags, pattern=_pattern(value))
        elif flag == "-b":
            flags = replace(flags, device=value)
    return flags


def _selection(text: str) -> list[str]:
    found = _SELECTION.findall(text)
    if not found or _SELECTION.sub("", text).strip(", "):
        raise BadInput(f"-o takes operations, such as ADD,MUL_MAT, or whole cases, and not {text!r}.")
    return [name.upper() + parameters for name, parameters in found]


def _pattern(text: str) -> str:
    """It has to serve both the program and, in commits that lack -p, Python."""
    if foreign := re.search(r"(?<!\\)\(\?[^:=!]", text):
        raise BadInput(f"-p takes a regular expression of C++, which has no `{foreign[0]}`.")
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        raise BadInput(f"-p takes a regular expression, and {text!r} is none: {error}.") from error
    return text


def ops_options(command: PastedCommand, options: Options) -> tuple[Options, list[str]]:
    """Refuses the options that mean nothing here, before a model or a binary is fetched for them."""
    values = {flag: getattr(options, field_name(flag)) for flag in _FOR_MODELS.split()}
    if foreign := [flag for flag, value in values.items() if value is not None and value is not False]:
        raise BadInput(
            f"--workload ops times single operations and runs no model. Leave out {', '.join(foreign)}, "
            "and choose its cases with -o and -p after `--`."
        )
    if options.releases:
        raise BadInput(f"Most published binaries lack {OPS}, so it is always built. Leave out --releases.")
    notices = [f"Left out {flag}, which changes no time." for flag in _NO_EFFECT if flag in command.args]
    options = with_surroundings(options, command, notices)
    return replace(options, args=tuple(read_flags(command.args).words())), notices
