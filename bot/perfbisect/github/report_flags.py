"""Of a report's flags, those that a comment could pass."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from perfbisect.bug_reports.settings import Settings
from perfbisect.config import GithubTable
from perfbisect.errors import BadInput
from perfbisect.flags import Flag
from perfbisect.github.arguments import allowed_arguments, is_allowed
from perfbisect.options import Options
from perfbisect.projects.koboldcpp.known import SPELLINGS
from perfbisect.projects.koboldcpp.pasted import BENCHMARK_TOKENS
from perfbisect.projects.llama_cpp.blind_spots import SPECULATION, names_a_draft
from perfbisect.projects.llama_cpp.pasted import BENCH_SIZES, MOST_GENERATED, WORKLOADS, without_sizes
from perfbisect.projects.names import KOBOLDCPP_PROGRAM

Chosen = tuple[dict[str, str], list[Flag], list[str]]  # perfbisect's options, the other flags, and notices

_MOST_FLAGS, _MOST_VALUES = 200, 20
_WORDS_OF_A_SENTENCE = 4
_GENERATED = ("-n", "--predict", "--n-predict")


@dataclass
class PassingFlags:
    options: dict[str, str]  # perfbisect's own
    args: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)  # of those, settings with a value such as $THREADS


def passing_flags(settings: Settings, given: Options, table: GithubTable) -> PassingFlags:
    flags = list(_until_prose(settings.flags[:_MOST_FLAGS]))
    if settings.program == KOBOLDCPP_PROGRAM:
        options, flags, notices = _of_koboldcpp(flags)
        program = "koboldcpp.py"
    else:
        options, flags, notices = _of_llama_cpp(settings, flags, given)
        is_bench = (given.workload or options.get("--workload", "bench")) == "bench"
        program = "llama-bench" if is_bench else "llama-server"
    passing = PassingFlags(options, notices=notices)
    # How many tests are too many is the bot's concern alone.
    unlimited = table.model_copy(update={"max_tests": 1 << 30})
    for flag in flags:
        for words in _readings(flag):
            with suppress(BadInput):
                passing.args += allowed_arguments(words, program, unlimited)
                break
        else:
            if name := re.sub(r"[^\w-]", "", flag.name, flags=re.ASCII)[:40]:
                passing.left_out.append(name)
            if is_allowed(name, program) and flag.values != ["none"]:
                passing.unreadable.append(name)
    return passing


def _of_koboldcpp(flags: Sequence[Flag]) -> Chosen:
    flags = [flag._replace(name=SPELLINGS.get(flag.name, flag.name)) for flag in flags]
    others, context = [flag for flag in flags if flag.name != "--benchmark"], _number(flags, "--contextsize")
    if len(others) == len(flags) or context <= BENCHMARK_TOKENS:
        return {}, others, []
    return (
        {"--prompt-tokens": str(context - BENCHMARK_TOKENS), "--gen-tokens": str(BENCHMARK_TOKENS)},
        others,
        [],
    )


def _of_llama_cpp(settings: Settings, flags: list[Flag], given: Options) -> Chosen:
    workload, names = WORKLOADS.get(settings.program, "server"), [flag.name for flag in flags]
    if workload == "bench":
        sizes = {
            f"--{name.replace('_', '-')}": str(size)
            for name, (_, spellings, size) in BENCH_SIZES.items()
            if (flags or settings.models) and not any(re.fullmatch(spellings, each) for each in names)
        }
        return sizes, without_sizes(flags, given), []
    options = {"--workload": "embeddings" if {"--embedding", "--embeddings"} & set(names) else workload}
    notices = []
    if settings.program != "llama-server":
        notices.append(f"The report ran {settings.program}. llama-server is measured in its place.")
        if 0 < (count := _number(flags, *_GENERATED)) <= MOST_GENERATED:
            options["--gen-tokens"] = str(count)
            flags = [flag for flag in flags if flag.name not in _GENERATED]
    if any(map(names_a_draft, names)):
        notices.append("Without the report's draft model, this run cannot show speculative decoding.")
        flags = [flag for flag in flags if names_a_draft(flag.name) or not SPECULATION.fullmatch(flag.name)]
    return options, flags, notices


def _number(flags: Sequence[Flag], *names: str) -> int:
    """The last of those flags' values, or 0."""
    values = [flag.values[0] for flag in flags if flag.name in names and flag.values]
    return int(values[-1]) if values and re.fullmatch("[0-9]{1,6}", values[-1]) else 0


def _until_prose(flags: Sequence[Flag]) -> Iterator[Flag]:
    """A command in a sentence ends where the sentence goes on."""
    for flag in flags:
        yield flag
        is_text = flag.name in ("-p", "--prompt", "--usecublas", "--usecuda")
        if sum(word.isalpha() for word in flag.values[1:]) >= _WORDS_OF_A_SENTENCE and not is_text:
            return


def _readings(flag: Flag) -> Iterator[list[str]]:
    """With all of its values first, then without those that may be words of a sentence."""
    values = flag.values[:_MOST_VALUES]
    for name in dict.fromkeys((flag.name, flag.name.replace("_", "-").rstrip(".,`"))):
        for count in range(len(values), -1, -1):
            if count == len(values) or values[count].strip("(.,:").isalpha():
                yield [name, *values[:count]]
                yield [name, *(value.rstrip(".,;:)`") for value in values[:count])]
