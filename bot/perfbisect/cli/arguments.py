"""The command line's grammar. Imports nothing heavy."""

import argparse
import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from perfbisect.errors import BadInput
from perfbisect.quantities import parse_duration

_USAGE = """perfbisect GOOD BAD [options] [-- WORKLOAD ARGS]
       perfbisect COMMAND ..."""
_ABOUT = """Find the commit that made llama.cpp, KoboldCpp or any benchmark slower.
The same command again resumes.

commands:
  run GOOD BAD    the same, for scripts and for refs named like a command
  plan GOOD BAD   what would be built and run; builds nothing
  compare A [B]   measure two commits, or one on two targets, side by side
  doctor          check this machine, or compare it with another
  demo            the whole job on a small bundled project
  runs            list runs
  report RUN      render or post a run again
  clean           free disk
  github          the steps that the bot's workflow calls"""
_EXITS = """exit codes: 0 a commit was confirmed, 1 no single commit is to blame, 2 bad input,
3 the machine, an end or GitHub failed, 4 inconclusive, 130 interrupted"""
_MOST_TOKENS = 10_000_000


def _budget(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _devices(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *\d{1,3}([, ]+\d{1,3})*[, ]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of GPU indices, such as 0,1,2")
    return tuple(map(int, re.findall(r"\d+", text)))


def _within(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low} and {high}")
        return kind(text)

    return number


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _choice(*choices: str) -> dict[str, Any]:
    return {"choices": choices, "type": str.lower}


_SWITCH: dict[str, Any] = {"action": "store_true"}
_REPEATED: dict[str, Any] = {"action": "append", "default": []}
_TOKENS: dict[str, Any] = {"metavar": "N", "type": _within(int, 0, _MOST_TOKENS)}
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "--repo": ("default: project.repo, else the clone you are in", {"metavar": "PATH_OR_URL"}),
    "--project": ("default: detected", _choice("llama.cpp", "koboldcpp", "custom")),
    "--config": ("default: ./config.toml, else your own", {"metavar": "FILE", "type": _path}),
    "--target": ("a target of the config; repeatable", {"metavar": "NAME", **_REPEATED}),
    "--backend": ("default: detected", _choice("cpu", "cuda", "hip", "vulkan", "metal", "sycl")),
    "--devices": ("GPU indices", {"metavar": "0,1,2", "type": _devices, "default": ()}),
    "--model": ("a GGUF path, a name under [models] or hf:OWNER/REPO/FILE; default: generated", {}),
    "--workload": ("default: bench, or server for KoboldCpp", _choice("bench", "server")),
    "--prompt-tokens": ("default: sized for the target", _TOKENS),
    "--gen-tokens": ("default: sized for the target", _TOKENS),
    "--request": ("extra server request fields, from [requests.NAME]", {"metavar": "NAME"}),
    "--metric": ("chase only this one: tg128, load_time, peak_ram, peak_vram", {"metavar": "NAME"}),
    "--find": ("default: slower", {**_choice("slower", "faster"), "default": "slower"}),
    "--patch": ("apply wherever it applies; repeatable", {"metavar": "FILE", "type": _path, **_REPEATED}),
    "--cmake": ("a CMake option for llama.cpp; repeatable", {"metavar": "NAME=VALUE", **_REPEATED}),
    "--full-builds": ("compile every GPU kernel, not only those that run", _SWITCH),
    "--budget": ("stop cleanly by then", {"metavar": "2h", "type": _budget}),
    "--fresh": ("measure anew instead of resuming", _SWITCH),
    "--false-blame": ("overrides search.false_blame", {"metavar": "P", "type": _within(float, 1e-9, 0.5)}),
    "--allow-huge-gap": ("go on when the ends are over 100 times apart", _SWITCH),
    "--explain": ("also check the output, the revert, the branch tip and the lines", _SWITCH),
    "--sweep": ("compare over a grid of workload settings", _SWITCH),
    "--issue": ("post there, with GITHUB_TOKEN or GH_TOKEN", {"metavar": "OWNER/REPO#N"}),
    "--out": ("where result.json, the reports and the logs go", {"metavar": "DIR", "type": _path}),
    "--json": ("print the result, and nothing else, on stdout", _SWITCH),
    "--against": ("list what differs from that run's machine", {"metavar": "RESULT_JSON", "type": _path}),
    "--all": ("also delete clones, models, journals and reports", _SWITCH),
}
_BISECT = [name for name in _OPTIONS if name not in ("--sweep", "--against", "--all")]
_ONLY_TO_BISECT = ("--explain", "--false-blame", "--allow-huge-gap")
_COMMANDS = {
    "run": ("GOOD BAD", _BISECT),
    "plan": ("GOOD BAD", _BISECT),
    "compare": ("A [B]", [*(name for name in _BISECT if name not in _ONLY_TO_BISECT), "--sweep"]),
    "doctor": ("", ["--config", "--target", "--backend", "--devices", "--against", "--json"]),
    "demo": ("", ["--budget", "--fresh", "--explain", "--issue", "--out", "--json"]),
    "runs": ("", ["--json"]),
    "report": ("RUN", ["--issue", "--out", "--json"]),
    "clean": ("", ["--all"]),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> argparse.Namespace:
    """Every option has a value, its default if the command does not take it."""
    # Phones and word processors turn two hyphens into a long dash.
    words = [re.sub(r"^[—–](?=[a-z]|$)", "--", word) for word in argv or ["--help"]]
    own, args = (words[: (cut := words.index("--"))], words[cut + 1 :]) if "--" in words else (words, [])
    named = own[0] if own and own[0] in _COMMANDS else None
    command = named or "run"
    operands, options = _COMMANDS[command]
    parser = _Parser(
        prog=f"perfbisect {named}" if named else "perfbisect",
        usage=f"perfbisect {named} {operands} [options]" if named else _USAGE,
        description=None if named else _ABOUT,
        epilog=_EXITS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("operands", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="print perfbisect's version")
    for name, (text, settings) in _OPTIONS.items():
        if name in options:
            parser.add_argument(name, help=text, **settings)
        else:
            parser.set_defaults(**{name[2:].replace("-", "_"): settings.get("default")})
    parsed, unknown = parser.parse_known_intermixed_args(_with_cmake_values(own[bool(named) :]))
    if unknown:
        raise BadInput(_unknown(unknown[0], options))
    parsed.command, parsed.args = "version" if parsed.version else command, args
    if args and operands not in ("GOOD BAD", "A [B]"):
        parser.error(f"{command} takes no workload arguments")
    if len(parsed.operands) > len(operands.split()):
        extra = parsed.operands[len(operands.split())]
        parser.error(f"{extra!r} is one word too many; put quotes around a version that has spaces")
    return parsed


def _with_cmake_values(words: list[str]) -> list[str]:
    """argparse would take the value of `--cmake -DX=1` for an option."""
    return [
        word.removeprefix("-D") if before == "--cmake" else word
        for before, word in zip(["", *words], words, strict=False)
    ]


def _unknown(word: str, options: list[str]) -> str:
    if nearest := get_close_matches(word.partition("=")[0], options, n=1, cutoff=0.7):
        return f"There is no option {word}. Did you mean {nearest[0]}?"
    return (
        f"There is no option {word}. A version cannot start with '-', and workload arguments go after `--`."
    )
