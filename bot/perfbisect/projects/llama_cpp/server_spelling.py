"""One flag, as one tree's llama-server takes it."""

import re
from collections.abc import Iterator
from contextlib import suppress

from perfbisect.errors import Broken
from perfbisect.history.repository import Repository
from perfbisect.projects.llama_cpp.server_flags import SPELLINGS, SWITCHES
from perfbisect.projects.llama_cpp.server_parser import server_at
from perfbisect.workloads.server_log import ALL_LAYERS

AUTOMATIC = ("auto", "-1")
_BEFORE_THE_CHOICE = (("-sm", "row"), ("--pooling", "mean"))  # a server that lacks the flag has one way
# They act on chat, on reused prompts or on other routes, so a server that lacks one does the same work.
CHAT_FLAGS = re.compile(r"--(no-)?(jinja|chat-template.*|reasoning.*|prefill-assistant)|-rea")
PROMPT_CACHE_FLAGS = re.compile(
    r"--(no-)?(cache-(ram|reuse|prompt|idle-slots)|.*checkpoint.*|slot-prompt-similarity|context-shift|keep)"
    r"|-(cram|ctxcp|cpent|cms|sps)"
)
_OTHER_IDLE_FLAGS = re.compile(
    r"--(no-)?(alias|tags|(web)?ui.*|metrics|slots|props|timeout|threads-http|offline|sleep-idle-seconds"
    r"|perf|warmup|mmproj-.*|image-m..-tokens)|--no-mmproj|-(a|to)"
)


def spelling(repository: Repository, tree: str, name: str) -> str | None:
    return next(filter(server_at(repository, tree).offers, _aliases(repository, tree, name)), None)


def spell(repository: Repository, tree: str, name: str, values: tuple[str, ...]) -> tuple[str, ...] | None:
    """Empty if the server does that without a flag. None if it cannot do it."""
    source = server_at(repository, tree)
    if name == "-mmp":
        return () if values != ("off",) else ("--no-mmap",) if source.offers("--no-mmap") else None
    flag, value = spelling(repository, tree, name), " ".join(values)
    option = source.options.get(flag or "")
    if name.startswith(("-fit", "--fit")) and not flag:
        return ()  # as with any default that is new
    if name in SWITCHES and not (option and option.takes_a_value):
        return () if value != "on" else (flag,) if flag else None
    if name == "-ngl" and value in ("all", *AUTOMATIC) and 'value == "all"' not in source.parser:
        # Before b7553 a word is an error, and the server chooses only if it is not told.
        return () if value != "all" else (flag, str(ALL_LAYERS)) if flag else None
    if name == "-np" and value.startswith("-") and "-1 = auto" not in source.parser:
        return ()
    if (name, value) in _BEFORE_THE_CHOICE and not flag:
        return ()
    if not flag and any(idle.fullmatch(name) for idle in (CHAT_FLAGS, PROMPT_CACHE_FLAGS, _OTHER_IDLE_FLAGS)):
        return ()
    return (flag, *values) if flag else None


def _aliases(repository: Repository, tree: str, name: str) -> Iterator[str]:
    """The newest tree knows what each flag has been called, and what took the place of removed ones."""
    yield from next((names for names in SPELLINGS if name in names), (name,))
    for each in (tree, repository.default_tip):
        with suppress(Broken):
            for option in server_at(repository, each).options.values():
                if name in (*option.names, option.successor):
                    yield from filter(None, (*option.names, option.successor))
