"""The user's llama-bench flags, spelled as one commit understands them.

llama-bench reads `on` as 0 and `1-8` as 1 without complaint, and makes a second test of a flag that it is
given twice. So each value is checked, and flags that stand for one another are merged.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import product

from perfbisect.errors import Broken
from perfbisect.flags import split_flags
from perfbisect.projects.ggml_runtime import ALL_LAYERS
from perfbisect.projects.llama_cpp.flag_tables import BENCH_FLAGS, SERVER_FLAGS, SWITCH_STATES
from perfbisect.projects.llama_cpp.programs import BenchOption, BenchParser

BenchFlags = dict[str, list[str]]  # each flag has one value for each test that it makes

LOADING_FLAGS = ("-mmp", "-dio", "-lm")
_BATCH_FLAGS = ("-b", "-ub")
_MMAP_AND_DIRECT_IO = {"none": ("0", "0"), "mmap": ("1", "0"), "dio": ("0", "1")}  # by the value of -lm
_RANGE = re.compile(r"(\d{1,9})-(\d{1,9})(?:([+*])(\d{1,9}))?")
_LONGEST_RANGE = 1000


class _WholeValue(str):
    """A value that is passed with a flag of its own, since its commas do not part tests."""


def translate(parser: BenchParser, args: Sequence[str]) -> tuple[BenchFlags, list[str]]:
    """Return the flags to pass to a commit, and a notice for each that was changed."""
    asked, spelling_notices = asked_flags(parser, args)
    flags, stand_in_notices = with_stand_ins(parser, asked)
    return flags, spelling_notices + stand_in_notices


def asked_flags(parser: BenchParser, args: Sequence[str]) -> tuple[BenchFlags, list[str]]:
    """Check and spell each flag by itself. Some may be flags that the commit only has stand-ins for."""
    flags: BenchFlags = {}
    notices: list[str] = []
    for typed, given in _flags_with_one_value(args):
        name, implied = _commits_spelling(parser, typed)
        known = BENCH_FLAGS.find(name)
        if known and known.refusal:
            raise Broken(f"`{typed}` cannot be passed to llama-bench: {known.refusal}")
        if known and known.is_left_out:
            notices.append(f"`{typed}` was left out: perfbisect reads llama-bench's JSON.")
            continue
        if name not in parser.names and (name, given) == ("-sm", "row"):
            notices.append("`-sm row` is not passed to commits that have no other way to split.")
            continue
        option = parser.options.get(name) or _stand_in_option(parser, name)
        if option is None:
            raise Broken(_unknown_flag_message(parser, typed))
        values = _values(name, option, implied or given)
        if name != parser.names.get(typed, typed) or ",".join(values) != (given or ""):
            notices.append(_notice({typed: [given] if given else []}, {name: values}))
        earlier = [] if option.last_wins else flags.get(name, [])
        flags[name] = _distinct([*earlier, *values])
    return flags, notices


def with_stand_ins(parser: BenchParser, flags: BenchFlags) -> tuple[BenchFlags, list[str]]:
    """Replace the flags that the commit lacks by those that stand for them, with a notice for each."""
    notices = []
    for group, merge in ((_BATCH_FLAGS, _merge_batch_flags), (LOADING_FLAGS, _merge_loading_flags)):
        asked = {name: flags[name] for name in group if name in flags}
        merged = merge(parser, asked)
        if merged != asked:
            notices.append(_notice(asked, merged))
            flags = {name: values for name, values in flags.items() if name not in group} | merged
    return flags, notices


def load_mode(mapped: str, direct: str) -> str:
    """Return the value of -lm that stands for these values of -mmp and -dio."""
    if direct == "1":
        return "dio"
    return "mmap" if mapped == "1" else "none"


def bench_words(flags: BenchFlags) -> list[str]:
    """Return the flags as llama-bench's arguments."""
    words: list[str] = []
    for name, values in flags.items():
        if not values:
            words.append(name)
        elif any(isinstance(value, _WholeValue) for value in values):
            for value in values:
                words += [name, value]
        else:
            words += [name, ",".join(values)]
    return words


def _flags_with_one_value(args: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    for name, values, _ in split_flags(args):
        stray = values[1:] if name else values
        if stray:
            raise Broken(f"{stray[0]!r} follows no flag; after `--`, give flags or one whole command")
        yield name.replace("_", "-"), values[0] if values else None


def _commits_spelling(parser: BenchParser, typed: str) -> tuple[str, str | None]:
    """Return the commit's first spelling of a flag, and the value that the typed spelling implies, if any."""
    if typed in parser.names:
        return parser.names[typed], None
    name = BENCH_FLAGS.name_of(typed)
    implied = None
    known = BENCH_FLAGS.find(name)
    if known and known.stands_for:
        name, implied = known.stands_for
    # People paste the spellings of llama-cli and llama-server too.
    row = BENCH_FLAGS.find(name) or SERVER_FLAGS.find(name)
    if row:
        for spelling in row.spellings:
            if spelling in parser.names:
                return parser.names[spelling], implied
    return name, implied


def _stand_in_option(parser: BenchParser, name: str) -> BenchOption | None:
    """Return how to read a flag that the commit lacks, if it has another that can stand in for it."""
    if name == "-ub" and "-b" in parser.options:
        return BenchOption("integers")
    if name == "-lm" and "-mmp" in parser.options:
        modes = {"mmap", "none"}
        if "-dio" in parser.options:
            modes.add("dio")
        return BenchOption("text", frozenset(modes))
    if name in ("-mmp", "-dio") and "-lm" in parser.options:
        return BenchOption("switch")
    return None


def _unknown_flag_message(parser: BenchParser, typed: str) -> str:
    if nearest := get_close_matches(typed, parser.names, n=1, cutoff=0.8):
        return f"llama-bench has no `{typed}` (did you mean `{nearest[0]}`?)"
    return f"llama-bench has no `{typed}`. Leave that out"


def _values(name: str, option: BenchOption, value: str | None) -> list[str]:
    """Return the value of each test, in words that the commit reads as they were meant."""
    if option.takes == "nothing":
        if value is not None:
            raise Broken(f"`{name}` takes no value, but {value!r} follows it")
        return []
    if option.takes_one and value and not re.fullmatch(r"-?\w+", value):
        raise Broken(f"llama-bench would misread `{name} {value}`; `{name}` takes one value")
    if option.takes == "switch":
        return [_switch_value(name, option, word) for word in (value or "1").split(",")]
    if value is None:
        raise Broken(f"`{name}` needs a value")
    if name == "-ts" and not re.search(r"[/;]", value):
        return [value.replace(",", "/")]  # with commas, each test would run on the first GPU
    words = value.split(",")
    if name == "-ngl":
        words = [str(ALL_LAYERS) if word in ("-1", "all") else word for word in words]
    if option.takes in ("integers", "ranges"):
        numbers = []
        for word in filter(None, words):
            numbers += _numbers(name, word)
        return words if option.takes == "ranges" and all(words) else numbers
    for word in words:
        if option.choices and word not in option.choices:
            raise Broken(f"llama-bench has no `{name} {word}`, only {', '.join(sorted(option.choices))}")
    return [_WholeValue(value)] if option.takes == "whole" else words


def _switch_value(name: str, option: BenchOption, word: str) -> str:
    state = SWITCH_STATES.get(word.lower(), word.lower())
    if state == "on":
        return "1"
    if state == "off":
        return "0"
    if state == "auto" and "auto" in option.choices:
        return "auto"
    raise Broken(f"llama-bench would silently read `{name} {state}` as off; write `{name} 0` or 1")


def _numbers(name: str, word: str) -> list[str]:
    """Return a number, or each one of a range such as `1-8`, `0-512+128` or `16-512*2` (from b5355)."""
    if re.fullmatch(r"-?\d+", word):
        return [word]
    match = _RANGE.fullmatch(word)
    if not match:
        raise Broken(f"llama-bench would misread `{name} {word}`; write whole numbers")
    number = int(match[1])
    last = int(match[2])
    stride = int(match[4] or 1)
    numbers: list[str] = []
    while number <= last and len(numbers) <= _LONGEST_RANGE:
        numbers.append(str(number))
        number = number * stride if match[3] == "*" else number + stride
    if not 0 < len(numbers) <= _LONGEST_RANGE:
        raise Broken(f"the range in `{name} {word}` must hold from 1 to {_LONGEST_RANGE} numbers")
    return numbers


def _merge_batch_flags(parser: BenchParser, asked: BenchFlags) -> BenchFlags:
    """Return -b and -ub as the commit takes them."""
    if "-ub" not in asked or "-ub" in parser.options:
        return asked
    # Before b2413, -b is the batch that is computed at once. Since then, that is the smaller of the two.
    return {"-b": _distinct(min(sizes, key=int) for sizes in product(*asked.values()))}


def _merge_loading_flags(parser: BenchParser, asked: BenchFlags) -> BenchFlags:
    """Return -mmp, -dio and -lm as the commit takes them."""
    if "-lm" not in parser.options and "-lm" not in asked:
        return asked
    # From b10105, -mmp and -dio each add to -lm's tests, and `-dio 0` also turns mmap off.
    modes = list(asked.get("-lm", []))
    if "-mmp" in asked or "1" in asked.get("-dio", []):
        for mapped, direct in product(asked.get("-mmp", ["1"]), asked.get("-dio", ["0"])):
            modes.append(load_mode(mapped, direct))
    if "-lm" in parser.options:
        return {"-lm": _distinct(modes)} if modes else {}
    merged = {"-mmp": _distinct(_MMAP_AND_DIRECT_IO[mode][0] for mode in modes)}
    if "-dio" in parser.options:
        merged["-dio"] = _distinct(_MMAP_AND_DIRECT_IO[mode][1] for mode in modes)
    return merged


def _notice(asked: BenchFlags, passed: BenchFlags) -> str:
    typed = " ".join(bench_words(asked))
    if not passed:
        return f"`{typed}` is not passed where it is the default."
    return f"`{typed}` is passed as `{' '.join(bench_words(passed))}`."


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))
