"""One flag, as one tree's llama-server takes it."""

import re
from collections.abc import Iterator
from contextlib import suppress

from perfbisect.errors import Broken
from perfbisect.git.repository import Repository
from perfbisect.projects.llama_cpp.server_flags import SPELLINGS, STATES, SWITCHES
from perfbisect.projects.llama_cpp.server_parser import ServerOption, server_at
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
    state = STATES.get(value.lower() or "on")
    if state and _is_bare_switch(repository, tree, name, has_value=bool(value)):
        return _switched(repository, tree, name, state)
    if name == "-ngl" and value in ("all", *AUTOMATIC) and 'value == "all"' not in source.parser:
        # Before b7553 a word is an error, and the server chooses only if it is not told.
        return () if value != "all" else (flag, str(ALL_LAYERS)) if flag else None
    if name == "-np" and value.startswith("-") and "-1 = auto" not in source.parser:
        return ()
    if (name, value) in _BEFORE_THE_CHOICE and not flag:
        return ()
    if not flag and any(idle.fullmatch(name) for idle in (CHAT_FLAGS, PROMPT_CACHE_FLAGS, _OTHER_IDLE_FLAGS)):
        return ()
    taken = _values(option, values) if option else values
    return (flag, *taken) if flag and taken is not None else None


def refusal(repository: Repository, tree: str, name: str, values: tuple[str, ...]) -> str:
    """Say why `spell` found no spelling."""
    source = server_at(repository, tree)
    option = source.options.get(spelling(repository, tree, name) or "")
    typed = " ".join([name, *values])
    if option and option.choices:
        return f"{source.program} has no `{typed}`, only {', '.join(sorted(option.choices))}"
    if option and not option.takes_a_value:
        return f"{source.program} cannot follow `{typed}`: its `{name}` takes no value"
    return f"{source.program} has no {typed if name in ('-fa', '-ngl') else name}. Leave that out"


def _values(option: ServerOption, values: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return them in the tree's own words, or None if its parser surely rejects them."""
    value = " ".join(values).lower()
    if value and not option.takes_a_value:
        return None
    if not option.choices or value in option.choices:
        return values
    state = STATES.get(value or "on")
    synonyms = [word for word in (state, *STATES) if word in option.choices and STATES[word] == state]
    return (synonyms[0],) if synonyms else None


def _is_bare_switch(repository: Repository, tree: str, name: str, *, has_value: bool) -> bool:
    """Return whether this tree says on and off by a flag's presence, where the user may have said more."""
    flag = spelling(repository, tree, name)
    if option := server_at(repository, tree).options.get(flag or ""):
        return has_value and not option.takes_a_value
    return name in SWITCHES or (not flag and _opposite(repository, tree, name) is not None)


def _switched(repository: Repository, tree: str, name: str, state: str) -> tuple[str, ...] | None:
    """Spell on, off or auto for a tree that has at most a bare flag and its opposite."""
    flag, opposite = spelling(repository, tree, name), _opposite(repository, tree, name)
    if state == "auto":
        return ()
    if state == "on":
        if flag:
            return (flag,)
        return () if opposite and not opposite.is_default else None
    if opposite:
        return opposite.names[:1]
    option = server_at(repository, tree).options.get(flag or "")
    return None if option and option.is_default else ()


def _opposite(repository: Repository, tree: str, name: str) -> ServerOption | None:
    """When a default turns, `-fmoe` gives way to `-no-fmoe`."""
    options = server_at(repository, tree).options
    for alias in _aliases(repository, tree, name):
        negated = re.sub(r"^(--?)(no-)?", lambda start: start[1] if start[2] else f"{start[1]}no-", alias)
        option = options.get(negated)
        if option and option.is_offered and not option.takes_a_value:
            return option
    return None


def _aliases(repository: Repository, tree: str, name: str) -> Iterator[str]:
    """The newest tree knows what each flag has been called, and what took the place of removed ones."""
    yield from next((names for names in SPELLINGS if name in names), (name,))
    for each in (tree, repository.default_tip):
        with suppress(Broken):
            for option in server_at(repository, each).options.values():
                if name in (*option.names, option.successor):
                    yield from filter(None, (*option.names, option.successor))
