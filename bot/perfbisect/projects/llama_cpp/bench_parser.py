"""What one commit's llama-bench accepts, read from its argument parser."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.projects.llama_cpp.branches import branches, compared_words, takes_a_value

SOURCE_FOLDERS = ("tools/llama-bench/", "examples/llama-bench/")
# What perfbisect's own flags are taken for where their branch does not show how the value is read.
_SWITCHES = {"-fa", "-mmp", "-mmq", "-nkvo", "-dio", "-nopo", "-embd", "--no-host", "--cpu-strict"}
_LISTS = {"-p", "-n", "-d", "-r", "-b", "-ub", "-t", "-ngl", "-ts", "-sm", "-lm", "-ctk", "-ctv"}
_ONE_NUMBER = re.compile(r"params\.(\w+) += (?:\([\w ]+\) ?)?(?:std::stoi|atoi)\(argv")
_SPLIT_INTO_TESTS = re.compile(r"split<[\w:]+>\(argv\[[+i]+\], split_delim")


@dataclass(frozen=True)
class Option:
    # The commas of a "whole" value do not part tests, and perfbisect leaves it as it is.
    takes: Literal["nothing", "switch", "integers", "ranges", "text", "whole"]
    choices: frozenset[str] = frozenset()  # the words that it knows, if it compares its value with any
    last_wins: bool = False  # otherwise, a repeated flag adds tests
    takes_one: bool = False  # it stops reading at a comma

    @classmethod
    def of(cls, name: str, body: str, source: str) -> Self:
        if not takes_a_value(body):
            return cls("nothing", last_wins=True)
        last_wins = bool(re.search(r"params\.\w+ += ", body))
        if number := _ONE_NUMBER.search(body):
            is_switch = re.search(rf"struct cmd_params \{{[^}}]*\bbool +{number[1]}\b", source)
            return cls("switch" if is_switch else "integers", last_wins=True, takes_one=True)
        if "parse_int_range" in body:
            return cls("ranges", last_wins=last_wins)
        if "split<int>(argv" in body:
            return cls("integers", last_wins=last_wins)
        if "split<bool>" in body or name in _SWITCHES:
            auto = re.search(r'AUTO\b|is_autoy|"\S*\bauto\b\S*"', body)  # and not the C++ keyword
            return cls("switch", frozenset(["auto"] if auto else []), last_wins)
        is_list = _SPLIT_INTO_TESTS.search(body) or name in _LISTS
        return cls("text" if is_list else "whole", compared_words(body), last_wins)


@dataclass(frozen=True)
class BenchParser:
    names: dict[str, str]  # each spelling, to the first
    options: dict[str, Option]  # by the first spelling
    extra_default_test: bool

    @classmethod
    def of(cls, source: str) -> Self:
        names: dict[str, str] = {}
        options = {}
        for spellings, body in branches(source):
            names |= dict.fromkeys(spellings, spellings[0])
            options[spellings[0]] = Option.of(spellings[0], body, source)
        return cls(names, options, bool(re.search(r"n_pg\s*\*/\s*\{\s*\{", source)))


@lru_cache(maxsize=64)
def parser_at(repository: Repository, tree: str) -> BenchParser:
    for folder in SOURCE_FOLDERS:
        if source := repository.read(tree, f"{folder}llama-bench.cpp"):
            return BenchParser.of(source)
    raise Broken("there is no llama-bench; it arrived in b1003, so choose a later commit")
