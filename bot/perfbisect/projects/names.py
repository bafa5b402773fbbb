"""What each kind of project is called, and the facts about it that generic code needs without loading it.

`--help` imports this module, so it imports nothing from perfbisect and nothing heavy.
"""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["llama.cpp", "koboldcpp", "custom"]
DEFAULT_KIND: Kind = "llama.cpp"
KIND_ALIASES: dict[str, Kind] = {"llama_cpp": "llama.cpp", "llama-cpp": "llama.cpp"}


@dataclass(frozen=True)
class ProjectFacts:
    title: str  # The project's name in a sentence.
    # This is the program that is measured by default.
    benchmark_program: str | None = None
    # This is the project's server, if it is another program than the default one.
    server_program: str | None = None
    # This is cloned when the user names no repository.
    home_url: str | None = None
    # Each commit of the project has one of these files.
    markers: tuple[str, ...] = ()
    # Changes are made for these branches as well as for the default one.
    development_branches: tuple[str, ...] = ()
    # Compiling needs these programs, besides the compilers.
    build_tools: tuple[str, ...] = ()
    # Its users state speeds in milliseconds per token.
    thinks_in_milliseconds: bool = False


FACTS: dict[str, ProjectFacts] = {
    "llama.cpp": ProjectFacts(
        title="llama.cpp",
        benchmark_program="llama-bench",
        server_program="llama-server",
        home_url="https://github.com/ggml-org/llama.cpp",
        markers=("include/llama.h", "llama.h"),
        build_tools=("cmake", "ninja"),
    ),
    "koboldcpp": ProjectFacts(
        title="KoboldCpp",
        benchmark_program="koboldcpp.py",
        home_url="https://github.com/LostRuins/koboldcpp",
        markers=("koboldcpp.py",),
        development_branches=("concedo_experimental",),
        build_tools=("make",),
        thinks_in_milliseconds=True,
    ),
    "custom": ProjectFacts(title="a custom project"),
}

# These are for use before it is known which project a repository holds.
DEVELOPMENT_BRANCHES = tuple(branch for facts in FACTS.values() for branch in facts.development_branches)
BUILT_IN_TITLES = tuple(facts.title for kind, facts in FACTS.items() if kind != "custom")

# This is the only project that another one merges from.
UPSTREAM = FACTS["llama.cpp"]
# This library loads and runs the models in every built-in project.
MODEL_LIBRARY = "llama.cpp"
# The environment variables that steer it start with this, and those that stand for a flag with the second.
VARIABLE_PREFIX = "LLAMA"
FLAG_VARIABLE_PREFIX = "LLAMA_ARG_"

# These are the programs' names in a pasted command, and the endings of KoboldCpp's files of settings.
KOBOLDCPP_PROGRAM = "koboldcpp"
OPS = "test-backend-ops"
SETTINGS_FILES = (".kcpps", ".kcppt")

# The word after one of these flags of the projects' programs is a secret, even if it starts with a hyphen.
SECRET_FLAGS = ("--api-key", "--hf-token", "-hft", "--password", "--adminpassword", "--hordekey")

WORKLOAD_HELP = (
    "ops is test-backend-ops; default: by the program after --, else bench, or server for KoboldCpp"
)
CMAKE_HELP = "a CMake option for llama.cpp"


def facts_of(kind: str | None) -> ProjectFacts:
    """Return the facts of a kind of project. An unknown kind, as in a newer result file, counts as custom."""
    return FACTS.get(kind or "custom", FACTS["custom"])


def built_in_titles(conjunction: str) -> str:
    """Return the titles of the built-in projects as a phrase, joined by a word such as "and" or "nor"."""
    return f" {conjunction} ".join(BUILT_IN_TITLES)
