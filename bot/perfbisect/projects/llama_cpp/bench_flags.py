"""The user's llama-bench flags, spelled as one commit understands them.

llama-bench reads `on` as 0 and `1-8` as 1 without complaint, and makes a second test of a flag that it is
given twice. So each value is checked, and flags that stand for one another are merged.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import product

from perfbisect.errors import Broken
from perfbisect.flags import split_flags
from perfbisect.projects.llama_cpp.bench_parser import BenchParser, Option
from perfbisect.projects.llama_cpp.server_flags import SPELLINGS

BenchFlags = dict[str, list[str]]  # each flag's values: one for each test that it makes


class _Whole(str):
    """A value that is passed with a flag of its own, since its commas do not part tests."""


_ON_OFF = {"on": "1", "true": "1", "enabled": "1", "off": "0", "false": "0", "disabled": "0", "-1": "auto"}
# As llama-cli and llama-server spell them, which is how people paste them; and the long names of those
# that can be had in commits that lack them.
_OTHER_SPELLINGS: dict[str, tuple[str, str | None]] = {
    "--no-mmap": ("-mmp", "0"),
    "--no-direct-io": ("-dio", "0"),
    "--gpu-layers": ("-ngl", None),
    "--mmap": ("-mmp", None),
    "--ubatch-size": ("-ub", None),
    "--load-mode": ("-lm", None),
    "--split-mode": ("-sm", None),
}
_REFUSED = {
    "-m": "name the model with --model",
    "-hf": "use --model hf:OWNER/REPO:QUANT",
    "-hff": "use --model hf:OWNER/REPO/FILE",
    "-hft": "set HF_TOKEN instead",
    "-h": "it measures nothing",
    "--list-devices": "it measures nothing",
}
LOADING_FLAGS = ("-mmp", "-dio", "-lm")
_LOAD_MODES = {"none": ("0", "0"), "mmap": ("1", "0"), "dio": ("0", "1")}  # as -mmp and -dio
_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})(?:([+*])(\d{1,9}))?")
_LONGEST_RANGE = 1000


def translate(parser: BenchParser, args: Sequence[str]) -> tuple[BenchFlags, list[str]]:
    """The flags to pass, and a notice for each that was changed."""
    asked, notices = asked_flags(parser, args)
    flags, more = with_stand_ins(parser, asked)
    return flags, [*notices, *more]


def with_stand_ins(parser: BenchParser, flags: BenchFlags) -> tuple[BenchFlags, list[str]]:
    """Replace the flags that the commit lacks by those that stand for them, with a notice for each."""
    notices = []
    for group, merge in ((("-b", "-ub"), _batch), (LOADING_FLAGS, _loading)):
        asked = {name: flags[name] for name in group if name in flags}
        if asked and (merged := merge(parser, asked)) != asked:
            notices.append(_notice(asked, merged))
            flags = {name: values for name, values in flags.items() if name not in group} | merged
    return flags, notices


def asked_flags(parser: BenchParser, args: Sequence[str]) -> tuple[BenchFlags, list[str]]:
    """Check and spell each flag by itself. Some may be flags that the commit only has stand-ins for."""
    flags: BenchFlags = {}
    notices: list[str] = []
    for typed, given in _pairs(args):
        name, fixed = _own_name(parser, typed)
        if name in _REFUSED:
            raise Broken(f"`{typed}` cannot be passed to llama-bench: {_REFUSED[name]}")
        if name in ("-o", "-oe"):
            notices.append(f"`{typed}` was left out: perfbisect reads llama-bench's JSON.")
            continue
        if name not in parser.names and (name, given) == ("-sm", "row"):
            notices.append("`-sm row` is not passed to commits that have no other way to split.")
            continue
        option = _option(parser, name)
        values = _values(name, option, fixed or given)
        if (name, ",".join(values)) != (parser.names.get(typed, typed), given or ""):
            notices.append(_notice({typed: [given] if given else []}, {name: values}))
        earlier = [] if option.last_wins else flags.get(name, [])
        flags[name] = list(dict.fromkeys([*earlier, *values]))
    return flags, notices


def load_mode(mapped: str, direct: str) -> str:
    """Return the value of -lm that stands for these of -mmp and -dio."""
    if direct == "1":
        return "dio"
    return "mmap" if mapped == "1" else "none"


def words(flags: BenchFlags) -> list[str]:
    found: list[str] = []
    for name, values in flags.items():
        if any(isinstance(value, _Whole) for value in values):
            found += (word for value in values for word in (name, value))
        else:
            found += [name, ",".join(values)] if values else [name]
    return found


def _own_name(parser: BenchParser, typed: str) -> tuple[str, str | None]:
    """Return the commit's first spelling of the flag, and the value that the typed one implies."""
    if typed in parser.names:
        return parser.names[typed], None
    name, fixed = _OTHER_SPELLINGS.get(typed, (typed, None))
    spellings = next((names for names in SPELLINGS if name in names), (name,))
    return next((parser.names[each] for each in spellings if each in parser.names), name), fixed


def _option(parser: BenchParser, name: str) -> Option:
    """How the flag's value is read. One that another flag will stand in for need not exist."""
    if name in parser.options:
        return parser.options[name]
    if name == "-ub" and "-b" in parser.options:
        return Option("integers")
    if name == "-lm" and "-mmp" in parser.options:
        modes = {"mmap", "none"}
        if "-dio" in parser.options:
            modes.add("dio")
        return Option("text", frozenset(modes))
    if name in ("-mmp", "-dio") and "-lm" in parser.options:
        return Option("switch")
    nearest = get_close_matches(name, parser.names, n=1, cutoff=0.8)
    fix = f" (did you mean `{nearest[0]}`?)" if nearest else ". Leave that out"
    raise Broken(f"llama-bench has no `{name}`{fix}")


def _values(name: str, option: Option, value: str | None) -> list[str]:
    if option.takes == "nothing":
        if value is not None:
            raise Broken(f"`{name}` takes no value, but {value!r} follows it")
        return []
    if option.takes_one and value and not re.fullmatch(r"-?\w+", value):
        raise Broken(f"llama-bench would misread `{name} {value}`; `{name}` takes one value")
    if option.takes == "switch":
        return [_switch(name, option, word) for word in (value or "1").split(",")]
    if value is None:
        raise Broken(f"`{name}` needs a value")
    if name == "-ts" and not re.search(r"[/;]", value):
        return [value.replace(",", "/")]
    listed = ["999" if name == "-ngl" and word in ("-1", "all") else word for word in value.split(",")]
    if option.takes in ("integers", "ranges"):
        numbers = [number for word in filter(None, listed) for number in _numbers(name, word)]
        return listed if option.takes == "ranges" and all(listed) else numbers
    if unknown := [word for word in listed if option.choices and word not in option.choices]:
        raise Broken(f"llama-bench has no `{name} {unknown[0]}`, only {', '.join(sorted(option.choices))}")
    return [_Whole(value)] if option.takes == "whole" else listed


def _switch(name: str, option: Option, word: str) -> str:
    word = _ON_OFF.get(word.lower(), word.lower())
    if word not in ("0", "1") and not (word == "auto" and word in option.choices):
        raise Broken(f"llama-bench would silently read `{name} {word}` as off; write `{name} 0` or 1")
    return word


def _numbers(name: str, word: str) -> list[str]:
    """A number, or each of a range such as `1-8`, `0-512+128` or `16-512*2`, which arrived in b5355."""
    if re.fullmatch(r"-?\d+", word):
        return [word]
    if not (match := _RANGE.fullmatch(word)):
        raise Broken(f"llama-bench would misread `{name} {word}`; write whole numbers")
    number, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
    numbers: list[str] = []
    while number <= last and len(numbers) <= _LONGEST_RANGE:
        numbers.append(str(number))
        number = number * step if match[3] == "*" else number + step
    if not 0 < len(numbers) <= _LONGEST_RANGE:
        raise Broken(f"the range in `{name} {word}` must hold from 1 to {_LONGEST_RANGE} numbers")
    return numbers


def _batch(parser: BenchParser, asked: BenchFlags) -> BenchFlags:
    """Before b2413, -b is the batch that is computed at once. Since then, that is the smaller of the two."""
    if "-ub" not in asked or "-ub" in parser.options:
        return asked
    return {"-b": list(dict.fromkeys(min(sizes, key=int) for sizes in product(*asked.values())))}


def _loading(parser: BenchParser, asked: BenchFlags) -> BenchFlags:
    """From b10105, -mmp and -dio each add to -lm's tests, and `-dio 0` also turns mmap off."""
    if "-lm" not in parser.options and "-lm" not in asked:
        return asked
    modes = list(asked.get("-lm", []))
    if "-mmp" in asked or "1" in asked.get("-dio", []):
        pairs = product(asked.get("-mmp", ["1"]), asked.get("-dio", ["0"]))
        modes += (load_mode(mapped, direct) for mapped, direct in pairs)
    modes = list(dict.fromkeys(modes))
    if "-lm" in parser.options:
        return {"-lm": modes} if modes else {}
    mapped, direct = (
        list(dict.fromkeys(each)) for each in zip(*map(_LOAD_MODES.__getitem__, modes), strict=True)
    )
    return {"-mmp": mapped} | ({"-dio": direct} if "-dio" in parser.options else {})


def _notice(asked: BenchFlags, passed: BenchFlags) -> str:
    was, now = (" ".join(words(flags)) for flags in (asked, passed))
    return f"`{was}` is passed as `{now}`." if now else f"`{was}` is not passed where it is the default."


def _pairs(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    for name, values, _ in split_flags(args):
        if stray := values[1:] if name else values:
            raise Broken(f"{stray[0]!r} follows no flag; after `--`, give flags or one whole command")
        yield name.replace("_", "-"), values[0] if values else None
