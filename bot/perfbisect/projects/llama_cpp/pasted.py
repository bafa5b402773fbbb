"""A command of one of llama.cpp's programs, pasted or in a bug report, as perfbisect's options."""

import configparser
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath

from perfbisect.errors import BadInput, Broken
from perfbisect.flags import ConfiguredFlags, Flag, FlagTopic, PassingFlags, split_flags, words_of
from perfbisect.git.repository import Repository
from perfbisect.inputs.pasted_command import PastedCommand, Programs, file_name
from perfbisect.models.choice import HUB
from perfbisect.options import Options, WorkloadOptions
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS, SERVER_FLAGS, SWITCH_STATES, Role
from perfbisect.projects.llama_cpp.ops import ops_options
from perfbisect.projects.llama_cpp.programs import ServerSource, parser_at, server_at
from perfbisect.projects.names import KOBOLDCPP_PROGRAM, OPS
from perfbisect.projects.pasted import (
    before_prose,
    file_here,
    last_number,
    pass_on,
    with_environment,
    with_model,
)
from perfbisect.system.files import read_input_text
from perfbisect.workloads.workload import converses

# This is the workload that measures each program.
WORKLOADS = {
    "llama-bench": "bench",
    "llama-server": "server",
    "llama-cli": "server",
    "llama-completion": "server",
    "llama-embedding": "embeddings",
    OPS: "ops",
}
_NEAREST_OPTIONS = {
    "llama-batched-bench": "--workload server --concurrency N --prompt-tokens N --gen-tokens N",
    "llama-parallel": "--workload server --concurrency N",
    "llama-perplexity": "--gen-tokens 0 --prompt-tokens N",
    "llama-sweep-bench": "-- -d 0,4096,8192",
}
# These are llama-bench's own sizes. perfbisect's are smaller on a CPU.
_BENCH_PROMPT = 512
_BENCH_GENERATED = 128
_MOST_GENERATED = 512  # above this, -n stands for no limit
_CHARACTERS_A_TOKEN = 4
_SERVED = ("server", "chat", "embeddings")
_LONG_PROMPT = 128  # tokens

_LARGEST_PRESET_FILE = 1 << 20
_SHARED_PRESET = "*"
_TOP_PRESET = "default"  # llama.cpp files what comes before any section under this name
_ROUTER_KEYS = ("version", "load-on-startup", "stop-timeout")
_QUOTED = re.compile(r"""^(["'])(.*)\1$""")

_TOOLS = (
    "batched-bench|bench|server|cli|completion|embedding|perplexity|mtmd-cli|llava-cli|run|sweep-bench"
    "|speculative-simple|speculative|parallel|batched|imatrix"
)
# This is not anchored at a folder's end, since sh drops the backslashes of an unquoted Windows path.
_PROGRAM = re.compile(rf"llama[-_]({_TOOLS})(?:[-_][\w-]*)?(?:\.exe)?$", re.I)
_PROGRAM_BEFORE_PREFIXES = re.compile(r"(?:^\.?|[\\/])(main|server|embedding|perplexity)(?:\.exe)?$", re.I)
_IMAGE = re.compile(r"/llama\.cpp:(server|light|full)\b\S*$")
_DEFAULT_OF_IMAGE = {"server": "llama-server", "light": "llama-cli"}
# The `llama` program, the full container image and old builds have these names for the tools.
_OTHER_TOOL_NAMES = {
    "serve": "server",
    "-s": "server",
    "-b": "bench",
    "complete": "completion",
    **dict.fromkeys(("main", "light", "-r", "run", "client"), "cli"),
}


def _program_named(word: str) -> str:
    if tool := _PROGRAM.search(word):
        return f"llama-{tool[1].lower()}"
    if old := _PROGRAM_BEFORE_PREFIXES.search(word):
        name = old[1].lower()
        return f"llama-{_OTHER_TOOL_NAMES.get(name, name)}"
    if word.lower().removesuffix(".exe").endswith(OPS):
        return OPS
    return ""


def _started_by_verb(word: str, verb: str) -> str:
    takes_a_verb = _IMAGE.search(word) or PureWindowsPath(word).stem == "llama"
    verb = verb.removeprefix("--")
    tool = _OTHER_TOOL_NAMES.get(verb, verb)
    if takes_a_verb and re.fullmatch(_TOOLS, tool):
        return f"llama-{tool}"
    return ""


def _default_of_image(word: str) -> str:
    image = _IMAGE.search(word)
    return _DEFAULT_OF_IMAGE.get(image[1], "") if image else ""


PROGRAMS = Programs(
    named=_program_named,
    started_by_verb=_started_by_verb,
    image=_IMAGE.pattern,
    default_of_image=_default_of_image,
    file_prefix="llama",
    only_prints=lambda flag: SERVER_FLAGS.has_role(flag, Role.ONLY_PRINTS),
)


def pasted_options(
    command: PastedCommand, options: Options, repository: Repository, bad: str
) -> tuple[Options, list[str]]:
    """Return the options that run a pasted command, with a notice of all that is not passed on as it was."""
    options = _with_workload(options, command.program, repository, bad)
    if options.workload == "ops":
        return ops_options(command, options)
    reader = _CommandReader(split_flags(command.args), options, dict(command.variables))
    uses_server = is_served(options)
    if uses_server:
        with suppress(Broken):  # the workload's own check says that there is no server
            reader.read_server(command.program, server_at(repository, bad))
    elif command.program:
        reader.read_bench()
    if reader.take("--hf-token"):
        reader.notices.append("Left out the token for Hugging Face. Set HF_TOKEN if the model needs it.")
    flags, models = take_models(reader.flags, is_bench=not uses_server)
    options = with_model(reader.options, models, reader.notices)
    options = with_environment(options, replace(command, variables=reader.variables), reader.notices)
    return replace(options, args=words_of(flags)), reader.notices


def is_served(options: WorkloadOptions) -> bool:
    """Return whether the options choose the server, by its name or by asking for what only it can do."""
    if options.workload in _SERVED or options.metric == "load_time":
        return True
    return not options.workload and bool(options.concurrency or options.prompt_file or options.replay)


def take_models(flags: list[Flag], *, is_bench: bool) -> tuple[list[Flag], list[str]]:
    """Return the flags that name no model, and the models. Only llama-bench takes several."""
    reader = _CommandReader(flags, Options())
    models = []
    for path in reader.take("--model"):
        models += path.split(",") if is_bench else [path]
    files = reader.take("--hf-file")
    for repo in reader.take("--hf-repo"):
        if files:
            models.append(f"{HUB}{repo.partition(':')[0]}/{files[-1]}")
        else:
            models.append(f"{HUB}{repo}")
    return reader.flags, models if is_bench else models[-1:]


def _with_workload(options: Options, program: str, repository: Repository, bad: str) -> Options:
    """Return the options with the workload that measures the program. Raise `BadInput` if they conflict."""
    if not program:
        return options
    if program == KOBOLDCPP_PROGRAM:
        raise BadInput("That is a command of KoboldCpp, and this is llama.cpp. Add --project koboldcpp.")
    if program not in WORKLOADS:
        raise BadInput(
            f"perfbisect does not run {program}. The nearest is `{_nearest(program, repository, bad)}`, "
            "with only its flags for the model and the GPUs after `--`."
        )
    meant = WORKLOADS[program]
    are_both_served = {meant, options.workload} <= set(_SERVED)
    if options.workload not in (None, meant) and not are_both_served:
        raise BadInput(f"The command is of {program}, so leave out --workload {options.workload}.")
    if meant == "bench":
        if is_served(options):
            raise BadInput(
                "llama-bench has no load time, prompt file, concurrency or replay. Give a server's command."
            )
        return options
    return replace(options, workload=options.workload or meant)


def _nearest(program: str, repository: Repository, bad: str) -> str:
    """Return the options that come nearest to a program that perfbisect does not run."""
    with suppress(Broken):
        if program == "llama-sweep-bench" and "-gp" in parser_at(repository, bad).names:
            return "-- -gp 4096,128 -gp 8192,128"  # that fork's llama-bench has no -d
    return _NEAREST_OPTIONS.get(program, "--workload server")


def _without_sizes(flags: Sequence[Flag], options: Options) -> list[Flag]:
    """Leave out llama-bench's -p and -n where an option of the user's gives that size."""
    replaced = set()
    if options.prompt_tokens is not None:
        replaced.add("-p")
    if options.gen_tokens is not None:
        replaced.add("-n")
    return [flag for flag in flags if BENCH_FLAGS.name_of(flag.name) not in replaced]


def _is_flag(flag: Flag, spelling: str) -> bool:
    """Return whether a flag is the server's flag with this spelling, in any of its spellings."""
    return SERVER_FLAGS.name_of(flag.name) == SERVER_FLAGS[spelling].name


@dataclass
class _CommandReader:
    """Moves what a command says from its flags and variables into perfbisect's options."""

    flags: list[Flag]
    options: Options
    variables: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def read_bench(self) -> None:
        """Give a command of llama-bench the sizes that it has when it is run by hand."""
        kept = _without_sizes(self.flags, self.options)
        if kept != self.flags:
            self.notices.append("--prompt-tokens and --gen-tokens replace the command's -p and -n.")
        self.flags = kept
        names = {BENCH_FLAGS.name_of(flag.name) for flag in kept}
        metric = self.options.metric or ""
        if self.options.prompt_tokens is None and "-p" not in names and not metric.startswith("pp"):
            self.options = replace(self.options, prompt_tokens=_BENCH_PROMPT)
        if self.options.gen_tokens is None and "-n" not in names and not metric.startswith("tg"):
            self.options = replace(self.options, gen_tokens=_BENCH_GENERATED)
        if "-r" not in names:
            self.notices.append("`-r` is added, for fewer repetitions in each of perfbisect's many launches.")

    def read_server(self, program: str, source: ServerSource) -> None:
        """Turn a command of the server, or of a program with the same settings, into the server's flags."""
        self._read_variables(source)
        self._read_presets(source)
        if program not in ("", "llama-server"):
            self._read_other_program(program, source)
        if not converses(self.options):
            self._read_embedding()
        self._find_files()

    def _read_embedding(self) -> None:
        embeds = self._drop(lambda name: SERVER_FLAGS.is_about(name, FlagTopic.EMBEDDINGS))
        if embeds and self.options.workload != "embeddings":
            self.options = replace(self.options, workload="embeddings")
            self.notices.append("With --embedding, the server is asked for embeddings and not for text.")

    def take(self, spelling: str) -> list[str]:
        """Remove a flag in all its spellings, and return the value of each that had one."""
        taken = [flag for flag in self.flags if _is_flag(flag, spelling)]
        self.flags = [flag for flag in self.flags if flag not in taken]
        # A path with spaces may have lost its quotes.
        values = [" ".join(flag.values) for flag in taken]
        return [value for value in values if value]

    def _read_variables(self, source: ServerSource) -> None:
        """Turn the server's variables into flags, so that they are checked and spelled for each commit."""
        known = {option.variable for option in source.options.values()}
        settings = {name: value for name, value in self.variables.items() if name in known}
        if settings:
            self.variables = {name: value for name, value in self.variables.items() if name not in known}
            self._add_defaults(_flags_of_keys(settings, source))
            self.notices.append(f"Read as flags: {', '.join(settings)}.")

    def _read_presets(self, source: ServerSource) -> None:
        for path in self.take("--models-preset"):
            if file := file_here(path):
                text = read_input_text(file, "preset file", _LARGEST_PRESET_FILE)
                flags, notice = preset_flags(text, self.options.model, source)
                self._add_defaults(flags)
                self.notices.append(notice)
            else:
                self.notices.append(
                    f"{file_name(path)} is not on this machine, so the presets' settings are missing."
                )

    def _add_defaults(self, flags: list[Flag]) -> None:
        """Put flags before the command's own, without those that it gives itself."""
        given = {SERVER_FLAGS.passed_name(flag.name) for flag in self.flags}
        self.flags = [flag for flag in flags if SERVER_FLAGS.passed_name(flag.name) not in given] + self.flags

    def _read_other_program(self, program: str, source: ServerSource) -> None:
        self.notices.append(f"{program} is measured through llama-server, which reads the same settings.")
        self._read_generated_tokens()
        self._read_prompt()
        if useless := self._drop(lambda name: not _is_of_use_to_the_server(name, source)):
            self.notices.append(f"Left out {', '.join(useless)}: the server has no use for such a flag.")
        has_slots = any(_is_flag(flag, "--parallel") for flag in self.flags)
        if source.default_slots > 1 and not (has_slots or self.options.concurrency):
            self.flags.append(Flag("-np", ["1"]))
            self.notices.append(f"`-np 1` is added, since {program} has one slot and the server more.")

    def _read_generated_tokens(self) -> None:
        for count in self.take("--predict"):
            if count.isdecimal() and 0 < int(count) <= _MOST_GENERATED and self.options.gen_tokens is None:
                self.options = replace(self.options, gen_tokens=int(count))
            else:
                self.notices.append(
                    "Left out -n, which is only a limit. --gen-tokens sets how much is generated."
                )

    def _read_prompt(self) -> None:
        for path in self.take("--file"):
            self.options = replace(self.options, prompt_file=self.options.prompt_file or file_here(path))
            if not self.options.prompt_file:
                self.notices.append(f"Left out the prompt {file_name(path)}, which is not on this machine.")
        for text in self.take("--prompt"):
            tokens = len(text) // _CHARACTERS_A_TOKEN
            substitute = "Other text"
            if tokens > _LONG_PROMPT and self.options.prompt_tokens is None:
                self.options = replace(self.options, prompt_tokens=tokens)
                substitute = "Other text of about its length"
            self.notices.append(f"{substitute} is sent for -p. --prompt-file sends yours.")

    def _find_files(self) -> None:
        """Make the paths in flags absolute. Leave out a flag whose file is missing, or no server starts."""
        kept = []
        lacks_draft = False
        for flag in self.flags:
            name = SERVER_FLAGS.passed_name(flag.name)
            if not (flag.values and SERVER_FLAGS.has_role(name, Role.NAMES_FILE)):
                kept.append(flag)
                continue
            path, scale = re.split(r"(?=:[\d.]+$)|$", flag.values[0])[:2]
            if found := file_here(path):
                kept.append(flag._replace(values=[f"{found}{scale}", *flag.values[1:]]))
                continue
            lost = f"what {flag.name} does"
            if SERVER_FLAGS.has_role(name, Role.NAMES_DRAFT):
                lacks_draft = True
                lost = "speculative decoding, whose flags are left out"
            self.notices.append(f"{file_name(path)} is not on this machine, so this run cannot show {lost}.")
        self.flags = kept
        if lacks_draft:
            self._drop(lambda name: SERVER_FLAGS.is_about(name, FlagTopic.SPECULATION))

    def _drop(self, is_meant: Callable[[str], bool]) -> list[str]:
        """Remove the flags whose names pass a test, and return those names as they were written."""
        names = [flag.name for flag in self.flags if flag.name and is_meant(flag.name.replace("_", "-"))]
        self.flags = [flag for flag in self.flags if flag.name not in names]
        return list(dict.fromkeys(names))


def _is_of_use_to_the_server(name: str, source: ServerSource) -> bool:
    if SERVER_FLAGS.has_role(name, Role.FOR_DIALOGUE):
        return False
    goes_into_requests = name in SERVER_FLAGS and bool(SERVER_FLAGS[name].request_field)
    return source.offers(name) or goes_into_requests or name.startswith("-hf")


def preset_flags(text: str, model: str | None, source: ServerSource) -> tuple[list[Flag], str]:
    """Return the flags of one section of a router's preset file, and a notice that says which.

    That is the section that `model` names, or else the first.
    """
    presets = _read_sections(text)
    if not any(presets.values()):
        raise BadInput("The preset file holds no settings.")
    shared = presets.pop(_SHARED_PRESET, {})
    chosen = _choose_preset(presets, model)
    notice = f"The server runs with the preset [{chosen}], and not as a router."
    if others := ", ".join(f"[{name}]" for name in presets if name != chosen):
        notice += f" For one of {others}, name its model with --model, or put it first."
    flags = _flags_of_keys(shared, source) + _flags_of_keys(presets.get(chosen, {}), source)
    return list({flag.name: flag for flag in flags}.values()), notice


def _read_sections(text: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes=";#", strict=False, interpolation=None, default_section=""
    )
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    try:
        # To configparser, an indented line goes on with the value above it.
        parser.read_string("\n".join([f"[{_TOP_PRESET}]", *map(str.strip, text.splitlines())]))
    except configparser.ParsingError as error:
        number = error.errors[0][0] - 1
        raise BadInput(f"Line {number} of the preset file is neither [NAME] nor KEY = VALUE.") from error
    presets = {}
    for name in parser.sections():
        keys = {key: value for key, value in parser[name].items() if key.lower() not in _ROUTER_KEYS}
        if keys or name != _TOP_PRESET:
            presets[name.strip()] = keys
    return presets


def _choose_preset(presets: Mapping[str, Mapping[str, str]], model: str | None) -> str:
    if wanted := file_name(model or "").lower().removesuffix(".gguf"):
        for name, keys in presets.items():
            if any(wanted in text.lower() for text in (name, keys.get("model", ""), keys.get("m", ""))):
                return name
    return next(iter(presets), _SHARED_PRESET)


def _flags_of_keys(keys: Mapping[str, str], source: ServerSource) -> list[Flag]:
    """Return the flags that keys stand for. A key is a flag without its hyphens, or the flag's variable."""
    by_variable: dict[str, str] = {}
    for name, declared in source.options.items():
        by_variable.setdefault(declared.variable, name)
    flags = []
    for key, written in keys.items():
        value = _QUOTED.sub(r"\2", written)
        spellings = (f"--{key.lower()}", f"-{key}", f"-{key.lower()}", by_variable.get(key.upper(), ""))
        option = next((source.options[name] for name in spellings if name in source.options), None)
        if option is None:
            flags.append(Flag(f"--{key}", [value]))
        elif option.takes_a_value:
            flags.append(Flag(option.names[0], [value]))
        elif SWITCH_STATES.get(value.lower()) != "off":
            flags.append(Flag(option.names[-1], []))
        elif option.opposite:
            flags.append(Flag(option.opposite[-1], []))
    return flags


def passing_llama_cpp_flags(
    program: str, flags: Sequence[Flag], given: Options, configured: ConfiguredFlags, *, has_models: bool
) -> PassingFlags:
    """Return what a run takes from one command in a bug report. `given` holds the user's own options."""
    flags = before_prose(flags, SERVER_FLAGS)
    passing = PassingFlags()
    workload = WORKLOADS.get(program, "server")
    if workload == "bench":
        names = {BENCH_FLAGS.name_of(flag.name) for flag in flags}
        has_command = bool(flags) or has_models
        if has_command and "-p" not in names:
            passing.options["--prompt-tokens"] = str(_BENCH_PROMPT)
        if has_command and "-n" not in names:
            passing.options["--gen-tokens"] = str(_BENCH_GENERATED)
        flags = _without_sizes(flags, given)
    else:
        embeds = any(_is_flag(flag, "--embedding") for flag in flags)
        passing.options["--workload"] = "embeddings" if embeds else workload
        flags = _reported_server_flags(program, flags, passing)
    is_bench = (given.workload or workload) == "bench" and not given.replay
    passing.table = BENCH_FLAGS if is_bench else SERVER_FLAGS
    pass_on(passing, flags, configured)
    return passing


def _reported_server_flags(program: str, flags: list[Flag], passing: PassingFlags) -> list[Flag]:
    """Return the flags that are left for the server, and add options and notices for the others."""
    if program != "llama-server":
        passing.notices.append(f"The report ran {program}. llama-server is measured in its place.")
        limits = [flag for flag in flags if _is_flag(flag, "--predict")]
        count = last_number(limits)
        if 0 < count <= _MOST_GENERATED:
            passing.options["--gen-tokens"] = str(count)
            flags = [flag for flag in flags if flag not in limits]
    # These stay, so that they are named among the flags that are left out.
    drafts = [flag for flag in flags if SERVER_FLAGS.has_role(flag.name, Role.NAMES_DRAFT)]
    if drafts:
        passing.notices.append("Without the report's draft model, this run cannot show speculative decoding.")
        flags = [
            flag
            for flag in flags
            if flag in drafts or not SERVER_FLAGS.is_about(flag.name, FlagTopic.SPECULATION)
        ]
    return flags
