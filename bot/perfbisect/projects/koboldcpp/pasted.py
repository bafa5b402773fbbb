"""A command of KoboldCpp or the settings that it printed, pasted or in a bug report, as options."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from perfbisect.errors import BadInput, Broken
from perfbisect.flags import ConfiguredFlags, Flag, PassingFlags, split_flags, words_of
from perfbisect.git.repository import Repository
from perfbisect.inputs.pasted_command import PastedCommand, Programs, file_name
from perfbisect.options import Options
from perfbisect.projects.koboldcpp.flag_table import KOBOLDCPP_FLAGS, BackendFlag, SettingFlag, ValuedFlag
from perfbisect.projects.koboldcpp.script import script_at
from perfbisect.projects.koboldcpp.user_settings import read_settings
from perfbisect.projects.names import KOBOLDCPP_PROGRAM, SETTINGS_FILES
from perfbisect.projects.pasted import (
    before_prose,
    file_here,
    last_number,
    pass_on,
    with_environment,
    with_model,
)
from perfbisect.workloads.workload import converses

_BENCHMARK_TOKENS = 100  # --benchmark generates this many, after a prompt that fills the rest of the context
# It prints `Threads=8` in the benchmark's line, `threads=8` in argparse's Namespace, `'threads': 8` in JSON.
_PRINTED_SETTING = re.compile(
    r"""(?<![\w-])(\w+)(?:=|["']?: (?=\S)(?!\w+=))(\[[^\]]{0,999}\]|'[^']*'|"[^"]*"|[^\s,)}]*)"""
)
# The benchmark has names of its own for some flags.
_FLAGS_BY_PRINTED_NAME = {
    "cublas_args": "--usecublas",
    "cuda_args": "--usecublas",
    "kvcache": "--quantkv",
    "layers": "--gpulayers",
    "maxctx": "--contextsize",
    "model_param": "--model",
}
_PRINTED_FOR_UNSET = ("", "none", "null", "false")

_PROGRAM = re.compile(r"koboldcpp(?:[\w-]|\.\d){0,60}(?:\.py|\.exe|\.sh)?$", re.I)


def _program_named(word: str) -> str:
    return KOBOLDCPP_PROGRAM if _PROGRAM.search(word) else ""


PROGRAMS = Programs(named=_program_named, settings_files=SETTINGS_FILES)


def pasted_options(
    command: PastedCommand, options: Options, repository: Repository, bad: str
) -> tuple[Options, list[str]]:
    """Return the options that run a pasted command, with a notice of all that is not passed on as it was."""
    if command.program not in ("", KOBOLDCPP_PROGRAM):
        raise BadInput(
            f"That is a command of {command.program}, and this is KoboldCpp. Add --project llama.cpp."
        )
    notices: list[str] = []
    flags, models = without_models(_with_printed_settings(split_flags(command.args), notices))
    if command.program:
        flags = _without_missing_files(flags, notices)
    options = replace(options, args=words_of(flags))
    given = read_settings(options.args)
    options = with_model(options, models or given.models, notices)
    options = with_environment(options, command, notices)
    if "--benchmark" in given.dropped_flags and options.prompt_tokens is None and not converses(options):
        context = given.settings.get("contextsize") or _default_context(repository, bad)
        options = _with_benchmark_sizes(options, context)
        notices.append("As with --benchmark, the prompt fills the context but for the generated tokens.")
    return options, notices


def passing_koboldcpp_flags(flags: Sequence[Flag], configured: ConfiguredFlags) -> PassingFlags:
    """Return what a run takes from one command in a bug report."""
    passing = PassingFlags(table=KOBOLDCPP_FLAGS)
    flags = [_in_oldest_spelling(flag) for flag in before_prose(flags, KOBOLDCPP_FLAGS)]
    context = last_number([flag for flag in flags if flag.name == "--contextsize"])
    if any(flag.name == "--benchmark" for flag in flags) and context > _BENCHMARK_TOKENS:
        passing.options["--prompt-tokens"] = str(context - _BENCHMARK_TOKENS)
        passing.options["--gen-tokens"] = str(_BENCHMARK_TOKENS)
    pass_on(passing, [flag for flag in flags if flag.name != "--benchmark"], configured)
    return passing


def without_models(flags: list[Flag]) -> tuple[list[Flag], list[str]]:
    """Return the flags without the models, and the models. One may also stand alone among the flags."""
    kept = []
    models = []
    for flag in flags:
        if KOBOLDCPP_FLAGS.name_of(flag.name) == "--model":
            if flag.values:
                models.append(" ".join(flag.values))
            continue
        later_values = flag.values[1:] if _takes_a_path(flag) else flag.values
        alone = [word for word in later_values if word.lower().endswith(".gguf")]
        models += alone
        rest = [word for word in flag.values if word not in alone]
        if flag.name or rest:
            kept.append(flag._replace(values=rest, attached=flag.attached and bool(rest)))
    return kept, models


def printed_flags(text: str) -> list[Flag]:
    """Return the settings that KoboldCpp printed at its start or after its benchmark, as flags.

    Only those that shape the speed are taken. The rest is many dozen defaults, and may hold passwords.
    """
    printed = _printed_settings(text)
    flags = []
    for name, value in printed.items():
        if flag := _printed_flag(name, value, printed):
            flags.append(flag)
    return flags


def _printed_settings(text: str) -> dict[str, str]:
    """Return each printed value by the flag that it would be given with."""
    return {
        _FLAGS_BY_PRINTED_NAME.get(key.lower(), f"--{key.lower()}"): value
        for key, value in _PRINTED_SETTING.findall(text)
    }


def _printed_flag(name: str, value: str, all_names: Collection[str]) -> Flag | None:
    plain = value.strip("[]'\" \n")
    word = plain.lower()
    row = KOBOLDCPP_FLAGS.find(name)
    if (name, word) == ("--flashattention", "false") and "--noflashattention" not in all_names:
        return Flag("--noflashattention", [])  # it is on by default from v1.107
    if (name, word) == ("--gpulayers", "autofit"):
        return Flag("--autofit", [])
    if name == "--genamount":
        return Flag("--benchmark", [])
    is_bare_backend = value == "[]" and isinstance(row, BackendFlag)
    if word in _PRINTED_FOR_UNSET and not is_bare_backend:
        return None
    if name == "--model":
        return Flag(name, [plain])
    if not _shapes_speed(name) or (name, plain) == ("--splitmode", "layer"):
        return None
    values = re.findall(r"[^\s,'\"]+", plain) if value.startswith("[") else [plain]
    if isinstance(row, ValuedFlag) and " ".join(values) in row.unset:
        return None
    return Flag(name, [] if word == "true" else values)


def _shapes_speed(name: str) -> bool:
    row = KOBOLDCPP_FLAGS.find(name)
    return row is not None and (isinstance(row, SettingFlag | BackendFlag) or row.shapes_speed)


def _with_printed_settings(flags: list[Flag], notices: list[str]) -> list[Flag]:
    """Replace the words before the first flag by the flags that they stand for, if KoboldCpp printed them."""
    if not flags or flags[0].name:
        return flags
    text = " ".join(flags[0].values)
    if not any(map(_shapes_speed, _printed_settings(text))):
        return flags
    translated = printed_flags(text)
    shown = words_of(flag for flag in translated if not _takes_a_path(flag))
    notices.append(f"KoboldCpp's printed settings are read as `{' '.join(shown)}`.")
    return translated + flags[1:]


def _in_oldest_spelling(flag: Flag) -> Flag:
    row = KOBOLDCPP_FLAGS.find(flag.name)
    return flag._replace(name=row.name) if isinstance(row, SettingFlag) else flag


def _takes_a_path(flag: Flag) -> bool:
    return KOBOLDCPP_FLAGS.name_of(flag.name).endswith(("model", "mmproj", "lora"))


def _without_missing_files(flags: list[Flag], notices: list[str]) -> list[Flag]:
    kept = []
    for flag in flags:
        rest = []
        for word in flag.values:
            if word.lower().endswith(SETTINGS_FILES) and not file_here(word):
                notices.append(f"{file_name(word)} is not on this machine, so its settings are missing.")
            else:
                rest.append(word)
        if rest or flag.name not in ("", "--config"):
            kept.append(flag._replace(values=rest, attached=flag.attached and bool(rest)))
    return kept


def _default_context(repository: Repository, commit: str) -> str:
    try:
        return script_at(repository, commit).default("contextsize") or "2048"
    except Broken as error:
        raise BadInput(f"At {commit[:9]}, {error.reason}.") from error


def _with_benchmark_sizes(options: Options, context: str) -> Options:
    generated = _BENCHMARK_TOKENS if options.gen_tokens is None else options.gen_tokens
    args = (*options.args, "--contextsize", context)
    return replace(options, prompt_tokens=max(int(context) - generated, 1), gen_tokens=generated, args=args)
