"""The user's llama-bench flags, spelled as one commit understands them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

from perfbisect.errors import Broken
from perfbisect.flags import split_flags
from perfbisect.history.repository import Repository

BenchFlags = dict[str, str | None]

SOURCE_FOLDERS = ("tools/llama-bench/", "examples/llama-bench/")
_ON_OFF = {"on": "1", "true": "1", "enabled": "1", "off": "0", "false": "0", "disabled": "0"}
# llama-bench reads any word given to these as 0, without complaint.
_SWITCHES = {"-fa", "-mmp", "-mmq", "-nkvo", "-dio", "-nopo", "-embd", "-lv", "--no-host", "--cpu-strict"}
# As llama-cli and llama-server spell them, which is how people paste them.
_OTHER_TOOLS: dict[str, tuple[str, str | None]] = {"--no-mmap": ("-mmp", "0"), "--gpu-layers": ("-ngl", None)}
_REFUSED = {
    "-m": "name the model with --model",
    "-hf": "use --model hf:OWNER/REPO/FILE",
    "-hff": "use --model hf:OWNER/REPO/FILE",
    "-hft": "set HF_TOKEN instead",
    "-h": "it measures nothing",
    "--list-devices": "it measures nothing",
}


@dataclass(frozen=True)
class Dialect:
    """What one commit's llama-bench accepts, read from its source."""

    names: dict[str, str]  # each spelling, to the first
    bare: frozenset[str]  # flags without a value
    auto_flash_attention: bool
    extra_default_test: bool

    @classmethod
    def of(cls, source: str) -> "Dialect":
        names: dict[str, str] = {}
        bare, auto = set(), False
        branches = re.split(r'if \(((?:arg == "-[\w-]+"(?:\s*\|\|\s*)?)+)\)', source)
        for condition, body in zip(branches[1::2], branches[2::2], strict=True):
            spellings = re.findall(r'"(-[\w-]+)"', condition)
            names |= dict.fromkeys(spellings, spellings[0])
            if not re.search(r"\+\+i|i\+\+", body.split("} else")[0]):
                bare.add(spellings[0])
            auto |= spellings[0] == "-fa" and "auto" in body.lower()
        return cls(names, frozenset(bare), auto, bool(re.search(r"n_pg\s*\*/\s*\{\s*\{", source)))

    def translate(self, args: Sequence[str]) -> tuple[BenchFlags, list[str]]:
        """The flags to pass, and a notice for each that was changed."""
        flags: BenchFlags = {}
        notices: list[str] = []
        for typed, given in _pairs(args):
            name, fixed = _OTHER_TOOLS.get(typed, (typed, None))
            name = self.names.get(name, name)
            if name in _REFUSED:
                raise Broken(f"`{typed}` cannot be passed to llama-bench: {_REFUSED[name]}")
            if name in ("-o", "-oe"):
                notices.append(f"`{typed}` was left out: perfbisect reads llama-bench's JSON.")
                continue
            if name not in self.names and name in ("-sm", "--split-mode") and given == "row":
                notices.append("`-sm row` is not passed to commits that have no other way to split.")
                continue
            spelled, value = self._spell(name, fixed or given)
            if (spelled, value) != (self.names.get(typed), given):
                notices.append(f"`{_shown(typed, given)}` is passed as `{_shown(spelled, value)}`.")
            # To llama-bench a repeated flag adds tests. -pg has its own comma, so it repeats as it is.
            earlier = flags.get(spelled)
            separator = " " if spelled == "-pg" else ","
            flags[spelled] = f"{earlier}{separator}{value}" if earlier and spelled == name else value
        return flags, notices

    def _spell(self, name: str, value: str | None) -> tuple[str, str | None]:
        if name not in self.names:
            return self._substitute(name, value)
        if name in self.bare:
            if value is not None:
                raise Broken(f"`{name}` takes no value, but {value!r} follows it")
            return name, None
        if name in _SWITCHES:
            return name, ",".join(self._switch(name, word) for word in (value or "1").split(","))
        if value is None:
            raise Broken(f"`{name}` needs a value")
        if name == "-ngl" and value in ("-1", "all"):
            return name, "999"
        if name == "-ts" and not re.search(r"[/;]", value):
            return name, value.replace(",", "/")
        return name, value

    def _switch(self, name: str, word: str) -> str:
        word = _ON_OFF.get(word.lower(), word.lower())
        if name == "-fa" and word in ("auto", "-1") and self.auto_flash_attention:
            return "auto"
        if word not in ("0", "1"):
            raise Broken(f"llama-bench would silently read `{name} {word}` as off; write `{name} 0` or 1")
        return word

    def _substitute(self, name: str, value: str | None) -> tuple[str, str | None]:
        if name in ("-ub", "--ubatch-size"):
            return "-b", value
        if name in ("-lm", "--load-mode") and "-mmp" in self.names and value in ("mmap", "none"):
            return "-mmp", "1" if value == "mmap" else "0"
        if name in ("-mmp", "--mmap") and "-lm" in self.names and value in ("0", "1"):
            return "-lm", "mmap" if value == "1" else "none"
        nearest = get_close_matches(name, self.names, n=1, cutoff=0.8)
        raise Broken(f"llama-bench has no `{name}`" + "".join(f" (did you mean `{x}`?)" for x in nearest))


@lru_cache(maxsize=64)
def dialect_at(repository: Repository, tree: str) -> Dialect:
    for folder in SOURCE_FOLDERS:
        if source := repository.read(tree, f"{folder}llama-bench.cpp"):
            return Dialect.of(source)
    raise Broken("there is no llama-bench; it arrived in b1003, so choose a later commit")


def words(flags: BenchFlags) -> list[str]:
    return [
        word
        for name, value in flags.items()
        for each in (value.split() if value and name == "-pg" else [value])
        for word in ([name] if each is None else [name, each])
    ]


def _shown(name: str, value: str | None) -> str:
    return " ".join(words({name: value}))


def _pairs(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    for name, values, _ in split_flags(args):
        if stray := values[1:] if name else values:
            raise Broken(f"{stray[0]!r} follows no flag; pass only llama-bench's flags after `--`")
        yield name.replace("_", "-"), values[0] if values else None
