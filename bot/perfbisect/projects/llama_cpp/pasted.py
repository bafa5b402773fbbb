"""A pasted command of one of llama.cpp's programs, as perfbisect's options."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from perfbisect.errors import BadInput, Broken
from perfbisect.flags import Flag, split_flags, words_of
from perfbisect.git.repository import Repository
from perfbisect.inputs.pasted_command import PastedCommand
from perfbisect.models.choice import HUB
from perfbisect.options import Options, WorkloadOptions
from perfbisect.projects.llama_cpp.bench_parser import parser_at
from perfbisect.projects.llama_cpp.blind_spots import DRAFT_MODEL, SPECULATION
from perfbisect.projects.llama_cpp.ops_flags import ops_options
from perfbisect.projects.llama_cpp.presets import flags_of, preset_flags, read_preset_file
from perfbisect.projects.llama_cpp.server_command import SAMPLING
from perfbisect.projects.llama_cpp.server_flags import first_spelling
from perfbisect.projects.llama_cpp.server_parser import ServerSource, server_at
from perfbisect.projects.names import KOBOLDCPP_PROGRAM, OPS
from perfbisect.projects.pasted import file_here, file_name, with_model, with_surroundings

WORKLOADS = {"llama-bench": "bench", "llama-server": "server", "llama-embedding": "embeddings", OPS: "ops"}
WORKLOADS |= dict.fromkeys(("llama-cli", "llama-completion"), "server")
_INSTEAD = {
    "llama-batched-bench": "--workload server --concurrency N --prompt-tokens N --gen-tokens N",
    "llama-parallel": "--workload server --concurrency N",
    "llama-perplexity": "--gen-tokens 0 --prompt-tokens N",
    "llama-sweep-bench": "-- -d 0,4096,8192",
}
BENCH_SIZES = {"prompt_tokens": ("pp", "-p|--n-prompt", 512), "gen_tokens": ("tg", "-n|--n-gen", 128)}
_NAMES_A_FILE = re.compile(
    rf"{DRAFT_MODEL.pattern}|-(mm|mv|jf|lcs)|--(mmproj|lora.*(?<!apply)|control-vector(-scaled)?)"
    r"|--(chat-template|grammar|json-schema|system-prompt)-file"
)
# The server has these too, but there they end a request early.
_OF_A_DIALOGUE = re.compile(r"-r|--reverse-prompt|-i|--interactive.*|-cnv|--conversation|-ins|--instruct")
MOST_GENERATED = 512  # above this, -n stands for no limit
_CHARACTERS_A_TOKEN, _LONG_PROMPT = 4, 128


def pasted_options(
    command: PastedCommand, options: Options, repository: Repository, bad: str
) -> tuple[Options, list[str]]:
    """With a notice of all that is not passed on as it was."""
    options = _with_workload(options, command.program, repository, bad)
    if options.workload == "ops":
        return ops_options(command, options)
    reader = _Reader(split_flags(command.args), options, dict(command.variables))
    if served := is_served(reader.options):
        with suppress(Broken):  # the workload's own check says so
            reader.read_server(command.program, server_at(repository, bad))
    elif command.program:
        reader.read_bench()
    if reader.take("-hft|--hf-token"):
        reader.notices.append("Left out the token for Hugging Face. Set HF_TOKEN if the model needs it.")
    flags, named = take_models(reader.flags, is_bench=not served)
    options = with_model(reader.options, named, reader.notices)
    options = with_surroundings(options, replace(command, variables=reader.variables), reader.notices)
    return replace(options, args=words_of(flags)), reader.notices


def is_served(options: WorkloadOptions) -> bool:
    """What only a server can do chooses it."""
    implied = not options.workload and (options.concurrency or options.prompt_file)
    return bool(options.workload in ("server", "embeddings") or options.metric == "load_time" or implied)


def without_sizes(flags: list[Flag], options: Options) -> list[Flag]:
    """llama-bench's own, where an option of the user's gives that size."""
    given = "|".join(size[1] for name, size in BENCH_SIZES.items() if getattr(options, name) is not None)
    return [flag for flag in flags if not (given and re.fullmatch(given, flag.name))]


def take_models(flags: list[Flag], *, is_bench: bool) -> tuple[list[Flag], list[str]]:
    """The other flags, and the models. Only llama-bench takes several."""
    reader = _Reader(flags, Options())
    paths = [each for path in reader.take("-m|--model") for each in (path.split(",") if is_bench else [path])]
    files = reader.take("-hff|--hf-file")
    named = [*paths, *(_on_hub(repo, "".join(files[-1:])) for repo in reader.take("-hfr?|--hf-repo"))]
    return reader.flags, named if is_bench else named[-1:]


def _nearest(program: str, repository: Repository, bad: str) -> str:
    with suppress(Broken):
        if program == "llama-sweep-bench" and "-gp" in parser_at(repository, bad).names:
            return "-- -gp 4096,128 -gp 8192,128"  # that fork's llama-bench has no -d
    return _INSTEAD.get(program, "--workload server")


def _with_workload(options: Options, program: str, repository: Repository, bad: str) -> Options:
    if program == KOBOLDCPP_PROGRAM:
        raise BadInput("That is a command of KoboldCpp, and this is llama.cpp. Add --project koboldcpp.")
    if program and program not in WORKLOADS:
        nearest = _nearest(program, repository, bad)
        raise BadInput(
            f"perfbisect does not run {program}. The nearest is `{nearest}`, "
            "with only its flags for the model and the GPUs after `--`."
        )
    meant = WORKLOADS.get(program)
    both = {meant, options.workload}
    if meant and options.workload not in (None, meant) and both != {"server", "embeddings"}:
        raise BadInput(f"The command is of {program}, so leave out --workload {options.workload}.")
    if meant == "bench" and is_served(options):
        raise BadInput("llama-bench has no load time, prompt file or concurrency. Give a server's command.")
    return replace(options, workload=options.workload or (meant if meant != "bench" else None))


@dataclass
class _Reader:
    flags: list[Flag]
    options: Options
    variables: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def read_bench(self) -> None:
        """perfbisect's own sizes are smaller on a CPU."""
        if (kept := without_sizes(self.flags, self.options)) != self.flags:
            self.notices.append("--prompt-tokens and --gen-tokens replace the command's -p and -n.")
        self.flags = kept
        for name, (phase, spellings, size) in BENCH_SIZES.items():
            is_chosen = getattr(self.options, name) is not None or (self.options.metric or "")[:2] == phase
            if not (is_chosen or any(re.fullmatch(spellings, flag.name) for flag in kept)):
                self.options = replace(self.options, **{name: size})  # type: ignore[arg-type]
        if not any(flag.name in ("-r", "--repetitions") for flag in kept):
            self.notices.append("`-r` is added, for fewer repetitions in each of perfbisect's many launches.")

    def read_server(self, program: str, source: ServerSource) -> None:
        # As flags, they are checked and spelled for each commit like the rest.
        known = {option.variable for option in source.options.values()}
        settings = {name: self.variables.pop(name) for name in [*self.variables] if name in known}
        self._add_below(list(flags_of(settings, source)))
        self.notices += [f"Read as flags: {', '.join(settings)}."] * bool(settings)
        for path in self.take("--models-preset"):
            notice = f"{file_name(path)} is not on this machine, so the presets' settings are missing."
            if preset := file_here(path):
                flags, notice = preset_flags(read_preset_file(preset), self.options.model, source)
                self._add_below(flags)
            self.notices.append(notice)
        if program not in ("", "llama-server"):
            self._read_other_program(program, source)
        if self._drop(re.compile("--embeddings?").fullmatch) and self.options.workload != "embeddings":
            self.options = replace(self.options, workload="embeddings")
            self.notices.append("With --embedding, the server is asked for embeddings and not for text.")
        self._find_files()

    def _add_below(self, flags: list[Flag]) -> None:
        given = {first_spelling(flag.name) for flag in self.flags}
        self.flags[:0] = (flag for flag in flags if first_spelling(flag.name) not in given)

    def _read_other_program(self, program: str, source: ServerSource) -> None:
        self.notices.append(f"{program} is measured through llama-server, which reads the same settings.")
        for count in self.take("-n|--(n-)?predict"):
            if count.isdecimal() and 0 < int(count) <= MOST_GENERATED and self.options.gen_tokens is None:
                self.options = replace(self.options, gen_tokens=int(count))
            else:
                self.notices.append(
                    "Left out -n, which is only a limit. --gen-tokens sets how much is generated."
                )
        for path in self.take("-f|--file"):
            self.options = replace(self.options, prompt_file=self.options.prompt_file or file_here(path))
            missing = f"Left out the prompt {file_name(path)}, which is not on this machine."
            self.notices += [missing] * (not self.options.prompt_file)
        for text in self.take("-p|--prompt"):
            tokens = len(text) // _CHARACTERS_A_TOKEN
            if is_long := tokens > _LONG_PROMPT and self.options.prompt_tokens is None:
                self.options = replace(self.options, prompt_tokens=tokens)
            self.notices.append(
                f"Other text{' of about its length' * is_long} is sent for -p. --prompt-file sends yours."
            )

        def is_foreign(name: str) -> bool:
            is_known = source.offers(name) or name in SAMPLING or name.startswith("-hf")
            return bool(_OF_A_DIALOGUE.fullmatch(name)) or not is_known

        if foreign := self._drop(is_foreign):
            self.notices.append(f"Left out {', '.join(foreign)}: the server has no use for such a flag.")
        has_slots = any(first_spelling(flag.name) == "-np" for flag in self.flags)
        if source.default_slots > 1 and not (has_slots or self.options.concurrency):
            self.flags.append(Flag("-np", ["1"]))
            self.notices.append(f"`-np 1` is added, since {program} has one slot and the server more.")

    def _find_files(self) -> None:
        """A server does not start without them."""
        kept, lacks_draft = [], False
        for flag in self.flags:
            if not (flag.values and _NAMES_A_FILE.fullmatch(name := first_spelling(flag.name))):
                kept.append(flag)
                continue
            path, scale = re.split(r"(?=:[\d.]+$)|$", flag.values[0])[:2]
            if found := file_here(path):
                kept.append(flag._replace(values=[f"{found}{scale}", *flag.values[1:]]))
                continue
            lacks_draft |= bool(is_draft := DRAFT_MODEL.fullmatch(name))
            lost = "speculative decoding, whose flags are left out" if is_draft else f"what {flag.name} does"
            self.notices.append(f"{file_name(path)} is not on this machine, so this run cannot show {lost}.")
        self.flags = kept
        if lacks_draft:
            self._drop(SPECULATION.fullmatch)

    def take(self, spellings: str) -> list[str]:
        """The values of those flags, which go. A path with spaces may have lost its quotes."""
        taken = [" ".join(x.values) for x in self.flags if re.fullmatch(spellings, x.name.replace("_", "-"))]
        self._drop(re.compile(spellings).fullmatch)
        return [value for value in taken if value]

    def _drop(self, is_meant: Callable[[str], object]) -> list[str]:
        names = [flag.name for flag in self.flags if flag.name and is_meant(flag.name.replace("_", "-"))]
        self.flags = [flag for flag in self.flags if flag.name not in names]
        return list(dict.fromkeys(names))


def _on_hub(repo: str, file: str) -> str:
    return (f"{HUB}{repo.partition(':')[0]}/{file}" if file else f"{HUB}{repo}") if repo else ""
