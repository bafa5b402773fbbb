"""The user's flags of llama-bench or llama-server, as one tree's llama-perplexity takes them.

It shares the server's parser, so llama-bench's flags are first put in the server's words.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from perfbisect.errors import Broken
from perfbisect.flags import FlagTopic
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.ggml_runtime import ALL_LAYERS
from perfbisect.projects.llama_cpp.bench_flags import BenchFlags, asked_flags, with_stand_ins
from perfbisect.projects.llama_cpp.flag_tables import SERVER_FLAGS, Role
from perfbisect.projects.llama_cpp.programs import BenchParser, check_row_split, perplexity_at
from perfbisect.projects.llama_cpp.server_flags import (
    ServerDialect,
    ServerFlags,
    least_layers,
    needs_all_layers_named,
    parse_flags,
)

_MOST_CASES = 8
_BENCH_SIZES = ("-p", "-n", "-d", "-pg", "-gp", "-r")
# The check reads these, and sets its batches by them.
_READ = ("-b", "-np")
# These choose the program's input or its context, or matter only to the server's slots.
_NEVER_PASSED = ("-c", "-p", "-f", "-s", "-cb", "-nocb", "--pooling", "--no-warmup")
_OTHER_WORK = (
    FlagTopic.EMBEDDINGS,
    FlagTopic.IMAGES,
    FlagTopic.RERANKING,
    FlagTopic.SAMPLING,
    FlagTopic.SPECULATION,
)
# In one value, llama-bench has this where the server has a comma.
_BENCH_SEPARATORS = {"-ot": ";", "-dev": "/", "-ts": ";", "-fitt": "/"}


@dataclass(frozen=True)
class Case:
    """One combination of the user's flags, in the server's words."""

    flags: ServerFlags
    label: str = ""  # the values that tell it from the others, as the user would write them


@dataclass
class Passed:
    """What llama-perplexity gets of a case."""

    layers: int  # the fewest that have to be on the GPU
    words: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def bench_cases(parser: BenchParser, args: Sequence[str]) -> list[Case]:
    """Return a case for each combination of values that llama-bench would test."""
    asked, _ = asked_flags(parser, args)
    settings = {name: values for name, values in asked.items() if name not in _BENCH_SIZES}
    if "-ot" in settings:
        settings["-ot"] = ",".join(settings["-ot"]).split(",")
    varied = {name: values for name, values in settings.items() if len(values) > 1}
    count = math.prod(map(len, varied.values()))
    if count > _MOST_CASES:
        raise Broken(
            f"the values of {', '.join(varied)} make {count} combinations, and the output check runs at most "
            f"{_MOST_CASES}. Give fewer"
        )
    cases = []
    for values in product(*varied.values()):
        chosen = dict(zip(varied, values, strict=True))
        flags, _ = with_stand_ins(parser, settings | {name: [value] for name, value in chosen.items()})
        label = " ".join(f"{name} {value}" for name, value in chosen.items())
        cases.append(Case(parse_flags(_in_servers_words(parser, flags)), label))
    return cases


def _in_servers_words(parser: BenchParser, flags: BenchFlags) -> list[str]:
    words = []
    for name, values in flags.items():
        # A short spelling that the server's table lacks may mean something else there.
        spellings = [spelling for spelling, first in parser.names.items() if first == name]
        words.append(name if name in SERVER_FLAGS else max(spellings, key=len))
        words += [value.replace(_BENCH_SEPARATORS.get(name, ","), ",") for value in values]
    return words


def passed_at(repository: Repository, tree: str, target: Target, flags: ServerFlags) -> Passed:
    """Return a case's arguments for a tree. Raise `Broken` if it lacks a flag that bears on the result."""
    if flags.value("-sm") == "row":
        check_row_split(repository, tree, target.backend)
    dialect = ServerDialect(repository, tree, perplexity_at)
    added = ["-ngl", str(ALL_LAYERS)] if needs_all_layers_named(dialect.source, flags, target) else []
    passed = Passed(least_layers(flags, target, added), added)
    for name, values in flags.given:
        if name in _READ:
            continue
        if _has_no_bearing(name):
            passed.left_out.append(name)
            continue
        spelled = dialect.spell(name, values)
        if spelled is not None:
            passed.words += spelled
        elif _is_for_other_programs(dialect, name):
            passed.left_out.append(name)
        else:
            raise Broken(dialect.refusal(name, values))
    return passed


def _has_no_bearing(name: str) -> bool:
    """Return whether a flag cannot act on the logits of a plain text."""
    if SERVER_FLAGS.name_of(name) in _NEVER_PASSED or SERVER_FLAGS.is_about(name, *_OTHER_WORK):
        return True
    return any(SERVER_FLAGS.has_role(name, role) for role in (Role.NO_EFFECT, Role.FOR_DIALOGUE))


def _is_for_other_programs(dialect: ServerDialect, name: str) -> bool:
    """Return whether llama-perplexity was never meant to take a flag, rather than lacking it in this tree."""
    option = dialect.source.options.get(name)
    return not option.is_offered if option else not SERVER_FLAGS.describing(name)
