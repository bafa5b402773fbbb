"""What one tree's llama-server accepts and does by default, read from its source."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.projects.llama_cpp.branches import branches, compared_words, takes_a_value
from perfbisect.projects.llama_cpp.build import program_name

SERVER_FOLDERS = ("tools/server", "examples/server")
_NAMES = r'\{\s*((?:"-[^"\s]+"\s*,?\s*)+)\}'
# The table that began in b3672: a flag's spellings, and then those of its opposite.
_ENTRY = re.compile(rf"(?<!has_arg\(){_NAMES}(?:\s*,\s*{_NAMES})?")
_TAKES_A_VALUE = re.compile(r'^\s*,\s*"[^"]*"\s*,\s*[^\s[]|params\W*,\s*(?:int|const std::string)\b')
_ENDS_IN_AN_ERROR = re.compile(r'== "[^"]*"\s*\)\s*\{[^{}]*\}\s*else\s*\{\s*(?:invalid_param = true|throw)\b')
_FIELD = re.compile(r'params\.\w+|"[^"\n]*"')
_MODEL_DEFAULTS = ("src/llama-model.cpp", "src/llama.cpp", "llama.cpp")


class ServerOption(NamedTuple):
    names: tuple[str, ...]
    opposite: tuple[str, ...]
    takes_a_value: bool
    variable: str = ""
    is_offered: bool = True  # and not only to other programs, or removed
    successor: str = ""  # of one that was removed
    choices: frozenset[str] = frozenset()  # all the values that it takes, in lower case; empty if not known
    is_default: bool | None = None  # whether the server does without it what it asks for; None if not known


@dataclass(frozen=True)
class ServerSource:
    program: str
    parser: str
    options: Mapping[str, ServerOption]  # by each spelling
    default_context: int  # 0: the model's own
    default_slots: int
    batches_by_default: bool
    offloads_by_default: bool
    embeddings_route: str
    hides_loading: bool
    # From b1413 to b1777, its count of generated tokens leaves out the one that the prompt gives.
    counts_decode_steps: bool

    def offers(self, spelling: str) -> bool:
        option = self.options.get(spelling)
        return option.is_offered if option else f'"{spelling}"' in self.parser


@lru_cache(maxsize=64)
def server_at(repository: Repository, tree: str) -> ServerSource:
    def text(path: str) -> str:
        return repository.read(tree, path) or ""

    folder = next((f for f in SERVER_FOLDERS if repository.exists(tree, f"{f}/CMakeLists.txt")), None)
    if not folder:
        raise Broken("llama.cpp has no server")
    main, common = text(f"{folder}/server.cpp"), text("common/common.h")
    parser = main if "server_params_parse(" in main else text("common/arg.cpp") or text("common/common.cpp")
    # The draft model's settings come first, and have a context of their own.
    context = re.search(
        r"int32_t +n_ctx += +(\d+);", re.split(r"struct (?:gpt|common)_params \{", common)[-1]
    )
    slots = re.search(r"params\.n_parallel = (\d+);", main)
    layers = re.search(r"\.n_gpu_layers +=\*/ *(-?\d+)", "".join(map(text, _MODEL_DEFAULTS)))
    return ServerSource(
        program=program_name(repository, tree, "server"),
        parser=parser,
        options=_branch_options(parser, common) | _table_options(parser, common),
        default_context=int(context[1]) if context else 0,
        default_slots=int(slots[1]) if slots else 1,
        batches_by_default=not re.search(r"cont_batching += false", common),
        offloads_by_default=bool(layers and int(layers[1])),
        embeddings_route="/embedding" if main and '"/v1/embeddings"' not in main else "/v1/embeddings",
        hides_loading="LOG_LEVEL_TRACE" in text("common/log.h"),
        counts_decode_steps=bool(re.search(r"slot\.n_decoded \+= 1;\s*slot\.n_past \+= 1;", main)),
    )


def _branch_options(parser: str, header: str) -> dict[str, ServerOption]:
    """Read a chain of `if`s, which upstream had before its table, and which forks of that time keep."""
    options: dict[str, ServerOption] = {}
    for names, body in branches(parser):
        choices, is_default = _choices(body), _is_default(body, header)
        option = ServerOption(names, (), takes_a_value(body), choices=choices, is_default=is_default)
        options = dict.fromkeys(names, option) | options  # the first branch that matches is the one that runs
    return options


def _choices(body: str) -> frozenset[str]:
    """Only a chain of comparisons of the whole value that ends in an error shows them all."""
    if not _ENDS_IN_AN_ERROR.search(body) or re.search(
        r"split|substr|\bis_\w+\(|\.find\(", _FIELD.sub("", body)
    ):
        return frozenset()
    return frozenset(word.lower() for word in compared_words(body))


def _is_default(body: str, header: str) -> bool | None:
    assigned = re.search(r"\bparams\.(\w+) += (true|false);", body)
    declared = assigned and re.search(rf"\bbool +{assigned[1]} += +(true|false);", header)
    return declared[1] == assigned[2] if assigned and declared else None


def _table_options(parser: str, header: str) -> dict[str, ServerOption]:
    options: dict[str, ServerOption] = {}
    for entry, following in pairwise([*_ENTRY.finditer(parser), None]):
        assert entry
        body = parser[entry.end() : following.start() if following else None].partition("add_opt(")[0]
        names, opposite = (tuple(re.findall(r'"(.+?)"', listed or "")) for listed in entry.groups())
        only, never = (re.search(rf"set_{which}\(\{{([^}}]*)", body) for which in ("examples", "excludes"))
        is_offered = not (only and not re.search("SERVER|COMMON", only[1])) and not (
            (never and "SERVER" in never[1]) or "arg_removed(" in body
        )
        variable = re.search(r'set_env\("(\w+)', body)
        successor = re.search(r'arg_removed\("use (--[\w-]+)', body)
        facts = bool(_TAKES_A_VALUE.search(body)), variable[1] if variable else "", is_offered
        for own, other in ((names, opposite), (opposite, names)):
            for name in (name for name in own if is_offered or name not in options):
                option = ServerOption(own, other, *facts, successor[1] if successor else "")
                options[name] = option._replace(choices=_choices(body), is_default=_is_default(body, header))
    return options
