"""A pasted command of KoboldCpp, or the settings that it printed, as perfbisect's options."""

from dataclasses import replace

from perfbisect.errors import BadInput, Broken
from perfbisect.flags import Flag, split_flags, words_of
from perfbisect.git.repository import Repository
from perfbisect.inputs.pasted_command import PastedCommand
from perfbisect.options import Options
from perfbisect.projects.koboldcpp.defaults import ScriptVersion
from perfbisect.projects.koboldcpp.printed import is_printed, printed_flags
from perfbisect.projects.koboldcpp.user_settings import read_settings
from perfbisect.projects.names import KOBOLDCPP_PROGRAM, SETTINGS_FILES
from perfbisect.projects.pasted import file_here, file_name, with_model, with_surroundings

BENCHMARK_TOKENS = 100


def pasted_options(
    command: PastedCommand, options: Options, repository: Repository, bad: str
) -> tuple[Options, list[str]]:
    """With a notice of all that is not passed on as it was."""
    if command.program not in ("", KOBOLDCPP_PROGRAM):
        raise BadInput(
            f"That is a command of {command.program}, and this is KoboldCpp. Add --project llama.cpp."
        )
    flags, notices = split_flags(command.args), list[str]()
    if flags and not flags[0].name and is_printed(text := " ".join(flags[0].values)):
        flags[:1] = translated = list(printed_flags(text))
        shown = words_of(flag for flag in translated if not _is_path(flag))
        notices.append(f"KoboldCpp's printed settings are read as `{' '.join(shown)}`.")
    flags, models = without_models(flags)
    if command.program:
        flags = _without_missing_files(flags, notices)
    options = replace(options, args=words_of(flags))
    given = read_settings(options.args)
    options = with_surroundings(with_model(options, models or given.models, notices), command, notices)
    if "--benchmark" in given.dropped_flags and options.prompt_tokens is None:
        options = _as_its_benchmark(options, given.settings.get("contextsize") or _context(repository, bad))
        notices.append("As with --benchmark, the prompt fills the context but for the generated tokens.")
    return options, notices


def without_models(flags: list[Flag]) -> tuple[list[Flag], list[str]]:
    """The model may also stand alone, before the flags or after them."""
    kept, models = [], []
    for flag in flags:
        if flag.name in ("--model", "-m"):
            models += [" ".join(flag.values)] * bool(flag.values)
            continue
        own = int(_is_path(flag))
        alone = [word for word in flag.values[own:] if word.lower().endswith(".gguf")]
        models += alone
        rest = [word for word in flag.values if word not in alone]
        kept += [flag._replace(values=rest)] * bool(flag.name or rest)
    return kept, models


def _is_path(flag: Flag) -> bool:
    return flag.name.endswith(("model", "mmproj", "lora"))


def _without_missing_files(flags: list[Flag], notices: list[str]) -> list[Flag]:
    kept = []
    for flag in flags:
        missing = [x for x in flag.values if x.lower().endswith(SETTINGS_FILES) and not file_here(x)]
        notices += (f"{file_name(x)} is not on this machine, so its settings are missing." for x in missing)
        rest = [word for word in flag.values if word not in missing]
        kept += [flag._replace(values=rest)] * bool(rest or flag.name not in ("", "--config"))
    return kept


def _context(repository: Repository, bad: str) -> str:
    try:
        return ScriptVersion.read(repository, bad).default("contextsize") or "2048"
    except Broken as error:
        raise BadInput(f"At {bad[:9]}, {error.reason}.") from error


def _as_its_benchmark(options: Options, context: str) -> Options:
    generated = BENCHMARK_TOKENS if options.gen_tokens is None else options.gen_tokens
    args = (*options.args, "--contextsize", context)
    return replace(options, prompt_tokens=max(int(context) - generated, 1), gen_tokens=generated, args=args)
