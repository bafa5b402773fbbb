"""The arguments of one launch of llama-server.

The user's flags are cleaned, joined by the least that the measurement needs, and spelled as the tree at hand
takes them. They stay in their order, which the server heeds.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perfbisect.errors import BadInput, Broken
from perfbisect.flags import split_flags
from perfbisect.git.repository import Repository
from perfbisect.machine.targets import Target
from perfbisect.projects.ggml_runtime import ALL_LAYERS, without_folder
from perfbisect.projects.llama_cpp.flag_tables import SERVER_FLAGS, SWITCH_STATES, Role
from perfbisect.projects.llama_cpp.programs import (
    ProgramSource,
    ServerOption,
    ServerSource,
    check_row_split,
    server_at,
)
from perfbisect.workloads.request_list import RequestList

_Words = tuple[str, ...]

_PLACEHOLDER = re.compile(r"\$[\w({].*|%\w+%|<[\w -]+>|\.\.\.")
_AUTOMATIC = ("auto", "-1")
_LEAST_FITTED_CONTEXT = 4096
_USUAL_BATCH = 512


@dataclass
class ServerFlags:
    """The user's flags, without those that perfbisect sets itself."""

    given: list[tuple[str, _Words]] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # as they were written
    overridden: list[str] = field(default_factory=list)  # they were repeated with another value

    def __contains__(self, name: str) -> bool:
        return any(name == given for given, _ in self.given)

    def value(self, name: str) -> str:
        """Return a flag's values as one text, which is empty if it is not given."""
        return " ".join(dict(self.given).get(name, ()))

    def count(self, name: str) -> int:
        """Return a flag's number, or 0 if it is not given or is left to the server."""
        return max(0, int(self.value(name) or 0))

    def shown(self) -> _Words:
        """Return the flags as words, without the folders of their files."""
        words: list[str] = []
        for name, values in self.given:
            words += [name, *map(without_folder, values)]
        return tuple(words)

    def context_shares(self, concurrency: int) -> int:
        """Return how many ways the context is divided."""
        slots = self.count("-np") or concurrency
        return min(slots, concurrency) if "-kvu" in self else slots


def parse_flags(args: Sequence[str], *, converses: bool = False) -> ServerFlags:
    """Clean the user's arguments. Raise `BadInput` for those that no tree could follow."""
    flags = ServerFlags()
    for written, values, _ in split_flags(args):
        if not written:
            raise BadInput(
                f"{values[0]!r} is neither a flag nor one of llama.cpp's programs. After `--`, give the "
                "server's flags, or its whole command."
            )
        name = SERVER_FLAGS.passed_name(written)
        if SERVER_FLAGS.has_role(name, Role.ONLY_PRINTS):
            raise BadInput(f"With {written} the server does not start. Leave that out.")
        is_needed = converses and SERVER_FLAGS.has_role(name, Role.SHAPES_A_CHAT)
        if SERVER_FLAGS.has_role(name, Role.DROPPED) and not is_needed:
            flags.dropped.append(written)
            continue
        if name == "--no-mmap":
            name = "-mmp"
            values = ["off"]
        checked = _checked_values(name, values)
        last_counts = SERVER_FLAGS.has_role(name, Role.MANAGED) and not SERVER_FLAGS.has_role(
            name, Role.ADDS_UP
        )
        if name in flags and last_counts:
            if flags.value(name) != " ".join(checked):
                flags.overridden.append(name)
            flags.given = [earlier for earlier in flags.given if earlier[0] != name]
        flags.given.append((name, checked))
    return flags


def _checked_values(name: str, values: Sequence[str]) -> _Words:
    for value in values:
        if _PLACEHOLDER.fullmatch(value):
            raise BadInput(
                f"{value!r} after {name} stands for something that is not known here. Write it out."
            )
    text = " ".join(values)
    if SERVER_FLAGS.has_role(name, Role.SWITCH):
        state = _state_of(text)
        if not state:
            raise BadInput(f"{name} takes one value: on or off.")
        return (state,)
    if SERVER_FLAGS.has_role(name, Role.COUNT) and not text.removeprefix("-").isdecimal():
        raise BadInput(f"{name} takes one whole number.")
    if name == "-ts":
        return tuple(value.replace("/", ",") for value in values)
    return tuple(values)


def _state_of(value: str) -> str | None:
    """Return "on", "off" or "auto" if the value can be that of a switch. A flag without a value is on."""
    return SWITCH_STATES.get(value.lower() or "on")


class ServerDialect:
    """Spells flags as one tree's llama-server takes them, or another program that `read` finds."""

    def __init__(
        self, repository: Repository, tree: str, read: Callable[[Repository, str], ProgramSource] = server_at
    ) -> None:
        self.source = read(repository, tree)
        self._repository = repository

    def spelling(self, name: str) -> str | None:
        """Return what the tree calls a flag, or None if it lacks it."""
        return next(filter(self.source.offers, self._aliases(name)), None)

    def spell(self, name: str, values: _Words) -> _Words | None:
        """Return the words to pass: none if the server does that without a flag, and None if it cannot."""
        if name == "-mmp":
            if values != ("off",):
                return ()
            return ("--no-mmap",) if self.source.offers("--no-mmap") else None
        flag = self.spelling(name)
        value = " ".join(values)
        if name.startswith(("-fit", "--fit")) and not flag:
            return ()  # as with any default that is new
        state = _state_of(value)
        if state and self._is_bare_switch(name, has_value=bool(value)):
            return self._spell_switch(name, state)
        if name == "-ngl" and 'value == "all"' not in self.source.parser:
            # Before b7553 a word is an error, and the server chooses only if it is not told.
            if value in _AUTOMATIC:
                return ()
            if value == "all":
                return (flag, str(ALL_LAYERS)) if flag else None
        if name == "-np" and value.startswith("-") and "-1 = auto" not in self.source.parser:
            return ()
        if not flag:
            is_only_way = name in SERVER_FLAGS and SERVER_FLAGS[name].only_way == value
            return () if is_only_way or SERVER_FLAGS.has_role(name, Role.NO_EFFECT) else None
        option = self.source.options.get(flag)
        taken = _in_own_words(option, values) if option else values
        return None if taken is None else (flag, *taken)

    def refusal(self, name: str, values: _Words) -> str:
        """Say why `spell` found no spelling."""
        program = self.source.program
        option = self._option(name)
        typed = " ".join([name, *values])
        if option and option.choices:
            return f"{program} has no `{typed}`, only {', '.join(sorted(option.choices))}"
        if option and not option.takes_a_value:
            return f"{program} cannot follow `{typed}`: its `{name}` takes no value"
        return f"{program} has no {typed if name in ('-fa', '-ngl') else name}. Leave that out"

    def _option(self, name: str) -> ServerOption | None:
        flag = self.spelling(name)
        return self.source.options.get(flag) if flag else None

    def _is_bare_switch(self, name: str, *, has_value: bool) -> bool:
        """Return whether this tree says on and off by a flag's presence, where the user may say more."""
        if option := self._option(name):
            return has_value and not option.takes_a_value
        if SERVER_FLAGS.has_role(name, Role.SWITCH):
            return True
        return not self.spelling(name) and self._opposite(name) is not None

    def _spell_switch(self, name: str, state: str) -> _Words | None:
        """Spell on, off or auto for a tree that has at most a bare flag and its opposite."""
        if state == "auto":
            return ()
        opposite = self._opposite(name)
        if state == "on":
            if flag := self.spelling(name):
                return (flag,)
            return () if opposite and not opposite.is_default else None
        if opposite:
            return opposite.names[:1]
        option = self._option(name)
        return None if option and option.is_default else ()

    def _opposite(self, name: str) -> ServerOption | None:
        """Return the flag that negates this one. When a default turns, `-fmoe` gives way to `-no-fmoe`."""
        for alias in self._aliases(name):
            hyphens = "--" if alias.startswith("--") else "-"
            stem = alias.removeprefix(hyphens)
            negated = stem.removeprefix("no-") if stem.startswith("no-") else f"no-{stem}"
            option = self.source.options.get(hyphens + negated)
            if option and option.is_offered and not option.takes_a_value:
                return option
        return None

    def _aliases(self, name: str) -> Iterator[str]:
        """Yield all that a flag may be called, with the name itself first."""
        yield name
        if name in SERVER_FLAGS:
            yield from SERVER_FLAGS[name].spellings
        yield from _names_beside(name, self.source.options.values())
        # The newest tree knows what each flag has been called, and what took the place of removed ones.
        try:
            newest = server_at(self._repository, self._repository.default_tip)
        except Broken:
            return
        yield from _names_beside(name, newest.options.values())


def _names_beside(name: str, options: Iterable[ServerOption]) -> Iterator[str]:
    for option in options:
        names = (*option.names, option.successor) if option.successor else option.names
        if name in names:
            yield from names


def _in_own_words(option: ServerOption, values: _Words) -> _Words | None:
    """Return a flag's values as the tree spells them, or None if its parser surely rejects them."""
    value = " ".join(values).lower()
    if value and not option.takes_a_value:
        return None
    if not option.choices or value in option.choices:
        return values
    state = _state_of(value)
    if state:
        for word in (state, *SWITCH_STATES):
            if word in option.choices and SWITCH_STATES[word] == state:
                return (word,)
    return None


@dataclass
class ServerCommand:
    """What one launch passes to the server."""

    layers: int  # the fewest that have to be on the GPU
    words: list[str] = field(default_factory=list)
    request: dict[str, float] = field(default_factory=dict)  # fields that stand for flags which it lacks
    changes: list[str] = field(default_factory=list)  # each is the start of a sentence


class _Addition(NamedTuple):
    values: _Words
    reason: str


def server_command(
    repository: Repository, tree: str, target: Target, flags: ServerFlags, requests: RequestList
) -> ServerCommand:
    """Return the command for a tree. Raise `Broken` for a flag that it cannot follow."""
    if flags.value("-sm") == "row":
        check_row_split(repository, tree, target.backend)
    dialect = ServerDialect(repository, tree)
    added = _needed_flags(server_at(repository, tree), dialect, target, flags, requests)
    command = ServerCommand(least_layers(flags, target, added))
    added_flags = [(name, addition.values) for name, addition in added.items()]
    for name, values in added_flags + flags.given:
        typed = _shown((name, *values))
        spelled = dialect.spell(name, values)
        if spelled is None:
            request = _as_request_field(name, values)
            if not request:
                raise Broken(dialect.refusal(name, values))
            command.request |= request
            command.changes.append(f"`{typed}` is sent with each request, as the server has no such flag")
            continue
        command.words += spelled
        is_switch = SERVER_FLAGS.has_role(name, Role.SWITCH)
        if (name, values) in added_flags:
            command.changes.append(f"`{typed}` is added, {added[name].reason}")
        elif not spelled:
            goes_without_saying = name == "-mmp" or (is_switch and values == ("off",))
            if not goes_without_saying:
                command.changes.append(
                    f"`{typed}` is not passed to a server that has no such choice, or does so by default"
                )
        elif not is_switch and spelled != (name, *values):
            command.changes.append(f"`{typed}` is passed as `{_shown(spelled)}`")
    return command


def _shown(words: _Words) -> str:
    return " ".join(map(without_folder, words))


def _as_request_field(name: str, values: _Words) -> dict[str, float]:
    """Return the field of a request that stands for a flag, or nothing if there is none."""
    row = SERVER_FLAGS.find(name)
    if not row or not row.request_field:
        return {}
    try:
        amount = float("".join(values))
    except ValueError:
        return {}
    return {row.request_field: int(amount) if amount.is_integer() else amount}


def _asked(flags: ServerFlags, target: Target, name: str) -> str:
    """Return the value that the user gave a flag, directly or through its variable."""
    return flags.value(name) or target.shell.variable(SERVER_FLAGS[name].variable) or ""


def needs_all_layers_named(source: ProgramSource, flags: ServerFlags, target: Target) -> bool:
    """Return whether the model would stay on the CPU unless -ngl is added."""
    is_left_open = _asked(flags, target, "-ngl") in ("", *_AUTOMATIC)
    return target.backend != "cpu" and not source.offloads_by_default and is_left_open


def least_layers(flags: ServerFlags, target: Target, added: Collection[str]) -> int:
    """Return the fewest layers that have to be on the GPU, given the names of the flags that were added."""
    if flags.value("-dev") == "none":
        return 0
    asked = _asked(flags, target, "-ngl")
    if "-ngl" in added or asked == "all":
        return ALL_LAYERS
    # Where the server chooses, any layer will do.
    return int(asked) if asked.isdecimal() else 1


def _needed_flags(
    source: ServerSource, dialect: ServerDialect, target: Target, flags: ServerFlags, requests: RequestList
) -> dict[str, _Addition]:
    """Return the flags to add where the tree's default will not do. Any other default may be the cause."""
    on_gpu = target.backend != "cpu"
    added = {}
    if needs_all_layers_named(source, flags, target):
        added["-ngl"] = _Addition((str(ALL_LAYERS),), "or the model would stay on the CPU")
    if requests.concurrency > source.default_slots and _asked(flags, target, "-np") in ("", "-1"):
        added["-np"] = _Addition((str(requests.concurrency),), "for a slot for each request")
    if requests.concurrency > 1 and not (source.batches_by_default or "-cb" in flags or "-nocb" in flags):
        added["-cb"] = _Addition((), "so that requests are served together")
    if not _asked(flags, target, "-c"):
        shares = flags.context_shares(requests.concurrency)
        needed = requests.context * shares
        fits_to_memory = on_gpu and dialect.spelling("-fitc") and flags.value("-fit") != "off"
        if 0 < source.default_context < needed:
            roomy = str(requests.roomy_context * shares)
            added["-c"] = _Addition((roomy,), f"as the default context cannot hold {requests}")
        elif fits_to_memory and needed > _LEAST_FITTED_CONTEXT and "-fitc" not in flags:
            added["-fitc"] = _Addition((str(needed),), f"so that fitting leaves room for {requests}")
    has_tools = any(request.body.get("tools") for request in requests.examples)
    if has_tools and "--jinja" not in flags and "--no-jinja" not in flags and dialect.spelling("--jinja"):
        added["--jinja"] = _Addition((), "since tools need it")
    if requests.embeds and requests.context > _USUAL_BATCH:
        for name in ("-b", "-ub"):
            if name not in flags and dialect.spelling(name):
                added[name] = _Addition(
                    (str(requests.roomy_context),), "since a text is embedded in one batch"
                )
    return added
