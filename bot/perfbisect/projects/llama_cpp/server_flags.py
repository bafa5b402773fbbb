"""The user's flags for llama-server, cleaned. They stay in their order, which the server heeds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfbisect.errors import BadInput
from perfbisect.flags import split_flags
from perfbisect.inputs.pasted_command import ONLY_PRINT

# The flags that perfbisect itself reads or sets. It knows each by its first spelling.
SPELLINGS = [
    ("-t", "--threads"),
    ("-tb", "--threads-batch"),
    ("-c", "--ctx-size"),
    ("-b", "--batch-size"),
    ("-ub", "--ubatch-size"),
    ("-np", "--parallel"),
    ("-cb", "--cont-batching"),
    ("-nocb", "--no-cont-batching"),
    ("-kvu", "--kv-unified"),
    ("-ngl", "--n-gpu-layers", "--gpu-layers"),
    ("-fit", "--fit"),
    ("-fitc", "--fit-ctx"),
    ("-dev", "--device"),
    ("-sm", "--split-mode"),
    ("-ts", "--tensor-split"),
    ("-mg", "--main-gpu"),
    ("-fa", "--flash-attn"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-nkvo", "--no-kv-offload"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ot", "--override-tensor"),
    ("-lv", "--verbosity", "--log-verbosity"),
    ("-mmp", "--mmap"),
    ("--embedding", "--embeddings"),
]
_FIRST_SPELLING = {spelling: names[0] for names in SPELLINGS for spelling in names}
_ADD_UP = ("-ot", "-ncmoe")
# They would move, lock, silence, limit or open up the server, or load another model.
_DROPPED = re.compile(
    r"--(host|port|reuse-port|path|api-.*|ssl-.*|model|model-url|models-.*|no-models-.*|docker-repo|hf-.*"
    r"|log-.*|tools|agent|.*mcp.*|media-path|slot-save-path|(n-)?predict|chat-template-kwargs)"
    r"|-(m|mu|dr|hf[rft]?|lv|n)"
)
# The same, as llama-server reads them from the environment.
DROPPED_VARIABLES = re.compile(
    r"LLAMA_(API_KEY|ARG_(API_.*|SSL_.*|MODEL(_URL|S_.*)?|DOCKER_REPO|HF_(REPO|FILE)|N_PREDICT)|(ARG_)?LOG_.*)"
)
STATES = {
    **dict.fromkeys(("1", "on", "true", "enabled"), "on"),
    **dict.fromkeys(("0", "off", "false", "disabled"), "off"),
    **dict.fromkeys(("-1", "auto"), "auto"),
}
SWITCHES = ("-fa", "-nkvo", "-mmp", "-fit")  # llama-bench gives these a value, and the server did not always
_COUNTS = ("-c", "-np", "-b", "-ub", "-fitc")
_PLACEHOLDER = re.compile(r"\$[\w({].*|%\w+%|<[\w -]+>|\.\.\.")


@dataclass
class ServerFlags:
    given: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # as they were written
    overridden: list[str] = field(default_factory=list)

    def __contains__(self, name: str) -> bool:
        return any(name == each for each, _ in self.given)

    def value(self, name: str) -> str:
        """Empty if it is not given."""
        return " ".join(dict(self.given).get(name, ()))

    def count(self, name: str) -> int:
        """0 if it is not given, or is left to the server."""
        return max(0, int(self.value(name) or 0))


def first_spelling(written: str) -> str:
    name = written.replace("_", "-")
    return _FIRST_SPELLING.get(name, name)


def parse_flags(args: Sequence[str]) -> ServerFlags:
    flags = ServerFlags()
    for written, values, _ in split_flags(args):
        if not written:
            raise BadInput(
                f"{values[0]!r} is neither a flag nor one of llama.cpp's programs. After `--`, give the "
                "server's flags, or its whole command."
            )
        name, values = ("-mmp", ["off"]) if first_spelling(written) == "--no-mmap" else (written, values)
        if written in ONLY_PRINT:
            raise BadInput(f"With {written} the server does not start. Leave that out.")
        if _DROPPED.fullmatch(name := first_spelling(name)):
            flags.dropped.append(written)
            continue
        checked = _checked(name, values)
        if name in flags and name in _FIRST_SPELLING and name not in _ADD_UP:
            flags.overridden += [name] * (flags.value(name) != " ".join(checked))
            flags.given = [each for each in flags.given if each[0] != name]
        flags.given.append((name, checked))
    return flags


def _checked(name: str, values: Sequence[str]) -> tuple[str, ...]:
    if unknown := next(filter(_PLACEHOLDER.fullmatch, values), None):
        raise BadInput(f"{unknown!r} after {name} stands for something that is not known here. Write it out.")
    if name in SWITCHES:
        state = STATES.get(" ".join(values).lower() or "on")
        if not state:
            raise BadInput(f"{name} takes one value: on or off.")
        return (state,)
    if name in _COUNTS and not " ".join(values).removeprefix("-").isdecimal():
        raise BadInput(f"{name} takes one whole number.")
    return tuple(value.replace("/", ",") if name == "-ts" else value for value in values)
