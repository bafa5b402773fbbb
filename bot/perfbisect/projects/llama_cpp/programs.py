"""What one tree's programs accept, do by default and can load, read from their source.

KoboldCpp and the forks load models with the same files.
"""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, Self

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.models.header import WEIGHTS_KEY, Header
from perfbisect.models.tensor_types import TYPES
from perfbisect.options import Backend
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS
from perfbisect.projects.names import OPS

BENCH_FOLDERS = ("tools/llama-bench/", "examples/llama-bench/")
SERVER_FOLDERS = ("tools/server/", "examples/server/")

# A fact is likeliest to be in these. Forks have moved code among the library's files, so all are searched.
_LIKELIEST = ("src/llama-arch.cpp", "src/llama-hparams.h", "src/llama-vocab.cpp", "src/llama.cpp")
_LIBRARY = re.compile(r"(src/[^/]+|llama)\.(cpp|h)")
_GGML = ("ggml/include/ggml.h", "ggml.h")
_GGUF_READER = ("ggml/src/gguf.cpp", "ggml/src/ggml.c", "ggml.c")
_MERGED_EXPERTS = "ffn_down_exps"


def program_name(repository: Repository, tree: str, tool: str) -> str:
    """Return what a tree calls a tool such as "server". All but llama-bench gained their prefix in 2024."""
    if tool == OPS:
        return tool
    prefixed = f"llama-{tool}"
    lists = (repository.read(tree, f"{top}/{tool}/CMakeLists.txt") or "" for top in ("tools", "examples"))
    if tool == "bench" or any(prefixed in text for text in lists):
        return prefixed
    return tool


# Hand-written parsers are chains of `if (arg == "-t" || arg == "--threads") {...}`.

# The condition may hold more than the spellings: `llama_supports_rpc() && (arg == ...)`.
_BRANCH = re.compile(r'\bif\s*\(([^{};]*?\barg == "-[^{};]*)\)\s*(?=\{)')
_LINE_COMMENT = re.compile(r"^\s*//.*", re.MULTILINE)
_COUNTING_LOOP = re.compile(r"\bfor \([^;{]*;[^;{]*;[^{)]*\)")
_BRACE = re.compile("[{}]")


def _branches(source: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each flag's spellings, and the code that handles it."""
    source = _LINE_COMMENT.sub("", source)
    for branch in _BRANCH.finditer(source):
        if spellings := re.findall(r'arg == "(-[\w.-]+)"', branch[1]):
            yield tuple(spellings), _block(source, branch.end())


def _block(source: str, start: int) -> str:
    """Return the code from the brace at `start` to its partner."""
    depth = 0
    for brace in _BRACE.finditer(source, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return source[start : brace.end()]
    return source[start:]


def _takes_a_value(body: str) -> bool:
    """Return whether a branch moves on to the next word."""
    return bool(re.search(r"\+\+i\b|\bi\+\+|\bi \+= |argv\[|CHECK_ARG", _COUNTING_LOOP.sub("", body)))


def _compared_words(body: str) -> frozenset[str]:
    """Return the words that a branch compares its value with, or none if it also takes numbers."""
    if re.search(r"\b(sto|ato|strto)(i|f|d|u?ll?)\(", body):
        return frozenset()
    return frozenset(re.findall(r'(?<!\barg) == "([^"\s]+)"', body))


# llama-bench has a hand-written parser in every era.

_ONE_NUMBER = re.compile(r"params\.(\w+) += (?:\([\w ]+\) ?)?(?:std::stoi|atoi)\(argv")
_SPLIT_INTO_TESTS = re.compile(r"split<[\w:]+>\(argv\[[+i]+\], split_delim")
_KNOWS_AUTO = re.compile(r'AUTO\b|is_autoy|"\S*\bauto\b\S*"')  # it does not match the C++ keyword


@dataclass(frozen=True)
class BenchOption:
    """How one commit's llama-bench reads the value of a flag."""

    # The commas of a "whole" value do not part tests, and perfbisect leaves it as it is.
    takes: Literal["nothing", "switch", "integers", "ranges", "text", "whole"]
    choices: frozenset[str] = frozenset()  # the words that it knows, if it compares its value with any
    last_wins: bool = False  # otherwise, a repeated flag adds tests
    takes_one: bool = False  # it stops reading at a comma


@dataclass(frozen=True)
class BenchParser:
    """The flags of one commit's llama-bench."""

    names: dict[str, str]  # from each spelling to the first
    options: dict[str, BenchOption]  # by the first spelling
    extra_default_test: bool  # from b2843 to b2966, it runs a -pg test unless it is told not to

    @classmethod
    def of(cls, source: str) -> Self:
        """Read llama-bench.cpp."""
        names: dict[str, str] = {}
        options = {}
        for spellings, body in _branches(source):
            names |= dict.fromkeys(spellings, spellings[0])
            options[spellings[0]] = _bench_option(spellings[0], body, source)
        return cls(names, options, extra_default_test=bool(re.search(r"n_pg\s*\*/\s*\{\s*\{", source)))


@lru_cache(maxsize=64)
def parser_at(repository: Repository, tree: str) -> BenchParser:
    """Return the flags of a tree's llama-bench. Raise `Broken` if it has none."""
    for folder in BENCH_FOLDERS:
        if source := repository.read(tree, f"{folder}llama-bench.cpp"):
            return BenchParser.of(source)
    raise Broken("there is no llama-bench; it arrived in b1003, so choose a later commit")


def _bench_option(name: str, body: str, source: str) -> BenchOption:
    if not _takes_a_value(body):
        return BenchOption("nothing", last_wins=True)
    if number := _ONE_NUMBER.search(body):
        is_switch = re.search(rf"struct cmd_params \{{[^}}]*\bbool +{number[1]}\b", source)
        return BenchOption("switch" if is_switch else "integers", last_wins=True, takes_one=True)
    last_wins = bool(re.search(r"params\.\w+ += ", body))
    if "parse_int_range" in body:
        return BenchOption("ranges", last_wins=last_wins)
    if "split<int>(argv" in body:
        return BenchOption("integers", last_wins=last_wins)
    known_to_take = BENCH_FLAGS[name].takes if name in BENCH_FLAGS else None
    if "split<bool>" in body or known_to_take == "switch":
        choices = ["auto"] if _KNOWS_AUTO.search(body) else []
        return BenchOption("switch", frozenset(choices), last_wins)
    is_list = _SPLIT_INTO_TESTS.search(body) or known_to_take == "list"
    return BenchOption("text" if is_list else "whole", _compared_words(body), last_wins)


# llama-server has a hand-written parser until b3672, and in forks of that time. Since then it has a table.

_SPELLING_LIST = r'\{\s*((?:"-[^"\s]+"\s*,?\s*)+)\}'
# An entry starts with a flag's spellings, and then those of its opposite.
_TABLE_ENTRY = re.compile(rf"(?<!has_arg\(){_SPELLING_LIST}(?:\s*,\s*{_SPELLING_LIST})?")
_ENTRY_TAKES_A_VALUE = re.compile(r'^\s*,\s*"[^"]*"\s*,\s*[^\s[]|params\W*,\s*(?:int|const std::string)\b')
_ENDS_IN_AN_ERROR = re.compile(r'== "[^"]*"\s*\)\s*\{[^{}]*\}\s*else\s*\{\s*(?:invalid_param = true|throw)\b')
_FIELD_OR_STRING = re.compile(r'params\.\w+|"[^"\n]*"')
_LOOKS_INTO_ITS_VALUE = re.compile(r"split|substr|\bis_\w+\(|\.find\(")
_FILES_WITH_MODEL_DEFAULTS = ("src/llama-model.cpp", "src/llama.cpp", "llama.cpp")


@dataclass(frozen=True)
class ServerOption:
    """One flag of one tree's llama-server."""

    names: tuple[str, ...]
    takes_a_value: bool
    choices: frozenset[str]  # all the values that it takes, in lower case; empty if they are not known
    is_default: bool | None  # whether the server does without it what it asks for; None if that is not known
    opposite: tuple[str, ...] = ()
    variable: str = ""  # the environment variable that stands for it
    is_offered: bool = True  # otherwise it is only for other programs, or was removed
    successor: str = ""  # the flag that took its place, if it was removed


@dataclass(frozen=True)
class ProgramSource:
    """The flags of one tree's program that reads them as llama-server does."""

    program: str
    parser: str  # the source of its argument parser
    options: Mapping[str, ServerOption]  # by each spelling
    offloads_by_default: bool
    hides_loading: bool  # it logs how the model was loaded only at a higher verbosity

    def offers(self, spelling: str) -> bool:
        """Return whether the program takes a flag in this spelling."""
        option = self.options.get(spelling)
        return option.is_offered if option else f'"{spelling}"' in self.parser


@dataclass(frozen=True)
class ServerSource(ProgramSource):
    """The flags and defaults of one tree's llama-server."""

    default_context: int  # 0 stands for the model's own
    default_slots: int
    batches_by_default: bool
    embeddings_route: str
    # From b1413 to b1777, its count of generated tokens leaves out the one that the prompt gives.
    counts_decode_steps: bool


@lru_cache(maxsize=64)
def perplexity_at(repository: Repository, tree: str) -> ProgramSource:
    """Return the flags of a tree's llama-perplexity. Raise `Broken` if it has none."""
    if not any(repository.exists(tree, f"{top}/perplexity/CMakeLists.txt") for top in ("tools", "examples")):
        raise Broken("llama.cpp has no llama-perplexity")
    return _program_at(repository, tree, "perplexity")


def _program_at(repository: Repository, tree: str, tool: str, own_parser: str = "") -> ProgramSource:
    text = _Source(repository, tree).text
    header = text("common/common.h")
    parser = own_parser or text("common/arg.cpp") or text("common/common.cpp")
    layers = re.search(r"\.n_gpu_layers +=\*/ *(-?\d+)", text(*_FILES_WITH_MODEL_DEFAULTS))
    return ProgramSource(
        program=program_name(repository, tree, tool),
        parser=parser,
        options=_branch_options(parser, header) | _table_options(parser, header, tool),
        offloads_by_default=bool(layers and int(layers[1])),
        hides_loading="LOG_LEVEL_TRACE" in text("common/log.h"),
    )


@lru_cache(maxsize=64)
def server_at(repository: Repository, tree: str) -> ServerSource:
    """Return the flags and defaults of a tree's llama-server. Raise `Broken` if it has none."""
    text = _Source(repository, tree).text
    folders = [folder for folder in SERVER_FOLDERS if repository.exists(tree, f"{folder}CMakeLists.txt")]
    if not folders:
        raise Broken("llama.cpp has no server")
    main = text(f"{folders[0]}server.cpp")
    header = text("common/common.h")
    program = _program_at(repository, tree, "server", main if "server_params_parse(" in main else "")
    # The draft model's settings come first, and have a context of their own.
    main_settings = re.split(r"struct (?:gpt|common)_params \{", header)[-1]
    context = re.search(r"int32_t +n_ctx += +(\d+);", main_settings)
    slots = re.search(r"params\.n_parallel = (\d+);", main)
    return ServerSource(
        **vars(program),
        default_context=int(context[1]) if context else 0,
        default_slots=int(slots[1]) if slots else 1,
        batches_by_default=not re.search(r"cont_batching += false", header),
        embeddings_route="/embedding" if main and '"/v1/embeddings"' not in main else "/v1/embeddings",
        counts_decode_steps=bool(re.search(r"slot\.n_decoded \+= 1;\s*slot\.n_past \+= 1;", main)),
    )


def _branch_options(parser: str, header: str) -> dict[str, ServerOption]:
    options: dict[str, ServerOption] = {}
    for names, body in _branches(parser):
        option = ServerOption(names, _takes_a_value(body), _choices(body), _is_default(body, header))
        # The first branch that matches is the one that runs.
        options = dict.fromkeys(names, option) | options
    return options


def _table_options(parser: str, header: str, tool: str) -> dict[str, ServerOption]:
    options: dict[str, ServerOption] = {}
    entries = list(_TABLE_ENTRY.finditer(parser))
    ends = [entry.start() for entry in entries[1:]] + [len(parser)]
    for entry, end in zip(entries, ends, strict=False):
        body = parser[entry.end() : end].partition("add_opt(")[0]
        option = _table_option(entry, body, header, tool)
        for side in (option, replace(option, names=option.opposite, opposite=option.names)):
            for name in side.names:
                # Another program may have a flag of the same name.
                if side.is_offered or name not in options:
                    options[name] = side
    return options


def _table_option(entry: re.Match[str], body: str, header: str, tool: str) -> ServerOption:
    variable = re.search(r'set_env\("(\w+)', body)
    successor = re.search(r'arg_removed\("use (--[\w-]+)', body)
    return ServerOption(
        names=tuple(re.findall(r'"(.+?)"', entry[1])),
        takes_a_value=bool(_ENTRY_TAKES_A_VALUE.search(body)),
        choices=_choices(body),
        is_default=_is_default(body, header),
        opposite=tuple(re.findall(r'"(.+?)"', entry[2] or "")),
        variable=variable[1] if variable else "",
        is_offered=_is_offered_to(tool, body),
        successor=successor[1] if successor else "",
    )


def _is_offered_to(tool: str, body: str) -> bool:
    only_for = re.search(r"set_examples\(\{([^}]*)", body)
    if only_for and not re.search(f"{tool.upper()}|COMMON", only_for[1]):
        return False
    never_for = re.search(r"set_excludes\(\{([^}]*)", body)
    if never_for and tool.upper() in never_for[1]:
        return False
    return "arg_removed(" not in body


def _choices(body: str) -> frozenset[str]:
    """Return all values of a flag. Only comparisons of the whole value that end in an error show them."""
    if not _ENDS_IN_AN_ERROR.search(body) or _LOOKS_INTO_ITS_VALUE.search(_FIELD_OR_STRING.sub("", body)):
        return frozenset()
    return frozenset(word.lower() for word in _compared_words(body))


def _is_default(body: str, header: str) -> bool | None:
    """Return whether a flag sets its field to what it is anyway, or None if the source does not show it."""
    assigned = re.search(r"\bparams\.(\w+) += (true|false);", body)
    if not assigned:
        return None
    declared = re.search(rf"\bbool +{assigned[1]} += +(true|false);", header)
    return declared[1] == assigned[2] if declared else None


# Both programs still parse `-sm row` where it no longer works.


def check_row_split(repository: Repository, tree: str, backend: Backend) -> None:
    """Raise `Broken` if the model would fail to load with `-sm row`."""
    if not _can_split_by_row(repository, tree, backend):
        raise Broken(f"the {backend} backend has no `-sm row` any more, and would fail to load the model")


def row_split_is_a_choice(repository: Repository, commits: Sequence[str], target: Target) -> bool:
    """Return whether `-sm row` works on this target at all these commits, and would change something."""
    if len(target.gpus) < 2:
        return False
    for commit in commits:
        header = repository.read(commit, "include/llama.h") or ""
        has_only_other_modes = "LLAMA_SPLIT_MODE_LAYER" in header and "LLAMA_SPLIT_MODE_ROW" not in header
        if has_only_other_modes or not _can_split_by_row(repository, commit, target.backend):
            return False
    return True


def _can_split_by_row(repository: Repository, tree: str, backend: Backend) -> bool:
    if backend == "cpu":
        return True
    # From b9890 a model fails to load if its backend has no split buffers, and CUDA and HIP have none.
    if "does not support split buffers" not in (repository.read(tree, "src/llama-model.cpp") or ""):
        return True
    name = "ggml-cuda" if backend == "hip" else f"ggml-{backend}"
    sources = (repository.read(tree, f"ggml/src/{name}/{name}.{suffix}") or "" for suffix in ("cu", "cpp"))
    return any('"ggml_backend_split_buffer_type"' in source for source in sources)


@dataclass(frozen=True)
class _Source:
    """The source of llama.cpp's library at one commit."""

    repository: Repository
    commit: str

    def text(self, *paths: str) -> str:
        """Return the text of those of the files that exist."""
        return "".join(self.repository.read(self.commit, path) or "" for path in paths)

    def find(self, pattern: str) -> re.Match[str] | None:
        """Return the first match in the library."""
        for text in self._library():
            if found := re.search(pattern, text or ""):
                return found
        return None

    def lacks(self, word: str) -> bool:
        """Return whether the word is surely missing. A file that the clone does not hold may have it."""
        return all(text is not None and word not in text for text in self._library())

    def _library(self) -> Iterator[str | None]:
        yield from map(self.text, _LIKELIEST)
        for path in self.repository.files(self.commit):
            if _LIBRARY.fullmatch(path):
                yield self.repository.read(self.commit, path)


def lacked_by(repository: Repository, commit: str, header: Header) -> str | None:
    """Return something that the model needs and the commit surely does not know, or None."""
    source = _Source(repository, commit)
    for find_lack in (_lacked_format, _lacked_by_library, _lacked_type):
        if lacked := find_lack(source, header):
            return lacked
    return None


def _lacked_format(source: _Source, header: Header) -> str | None:
    ggml = source.text(*_GGML)
    lacks_gguf = "GGML_TYPE_F32" in ggml and "gguf" not in ggml
    if lacks_gguf and re.search("GGJT|'ggjt'|0x6767", source.text("llama.h")):
        return "the GGUF format"
    if header.is_current:
        return "a newer GGUF version than 1" if re.search(r"define GGUF_VERSION +1\b", ggml) else None
    if sys.byteorder == "little" and "GGUFv1 is no longer supported" in source.text(*_GGUF_READER):
        return "GGUF version 1 or big-endian files"
    return None


def _lacked_by_library(source: _Source, header: Header) -> str | None:
    if not source.find(r'LLM_ARCH_LLAMA,\s*"llama"'):
        return None  # without the table of architectures, a missing word proves nothing
    if header.architecture and source.lacks(f'"{header.architecture}"'):
        return f"the architecture {header.architecture!r}"
    if header.text("tokenizer.ggml.model") == "gpt2":  # other tokenizers ignore this key
        splitter = header.text("tokenizer.ggml.pre")
        if splitter and source.lacks(f'"{splitter}"') and source.find("throw .*unknown pre-tokenizer type"):
            return f"the pre-tokenizer {splitter!r}"
    if any(_MERGED_EXPERTS in tensor.name for tensor in header.tensors) and source.lacks(_MERGED_EXPERTS):
        return "experts that are stored in one tensor"
    if tensor := _lacked_tensor(source, header):
        return f"the tensor {tensor}"
    experts = header.count("expert_count")
    most = source.find(r"define LLAMA_MAX_EXPERTS +(\d+)") if experts else None
    return f"more than {most[1]} experts" if most and experts > int(most[1]) else None


def _lacked_tensor(source: _Source, header: Header) -> str | None:
    """Return a tensor of a generated model's layers that the table of names lacks.

    Another model may have tensors that are never loaded.
    """
    if header.text(WEIGHTS_KEY) != "generated" or source.lacks('"blk.%d.attn_norm"'):
        return None
    names = {tensor.name.split(".")[2] for tensor in header.tensors if tensor.name.startswith("blk.")}
    return next((name for name in sorted(names) if source.lacks(f'"blk.%d.{name}"')), None)


def _lacked_type(source: _Source, header: Header) -> str | None:
    ggml = re.sub("//.*", "", source.text(*_GGML))
    if "GGML_TYPE_F32" not in ggml:
        return None
    # A file names its types by number. A fork has numbers of its own, and its own names for upstream's.
    numbers = {int(number) for number in re.findall(r"\bGGML_TYPE_(?!COUNT\b)\w+ *= *(\d+)", ggml)}
    for number in sorted({tensor.type for tensor in header.tensors} - numbers):
        if number not in TYPES and numbers:
            return f"the tensor type with the number {number}"
        if number in TYPES and not re.search(rf"\bGGML_TYPE_{TYPES[number].name}\b", ggml):
            return f"the tensor type {TYPES[number].name}"
    return None
