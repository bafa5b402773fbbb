"""The command line's grammar. Imports nothing heavy."""

import argparse
import re
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NoReturn

from perfbisect.errors import BadInput
from perfbisect.options import SYNTAX, Options, Syntax, field_name, plain_choice

_USAGE = """perfbisect GOOD BAD [options] [-- WORKLOAD ARGS]
       perfbisect BAD [options] [-- WORKLOAD ARGS]
       perfbisect --from FILE_OR_ISSUE [options]
       perfbisect COMMAND ..."""
_ABOUT = """Find the commit that made llama.cpp, KoboldCpp or any benchmark slower.
With one version, it looks back for a good one. WORKLOAD ARGS may be a whole
pasted command. The same command again resumes.

commands:
  run GOOD BAD    the same, for scripts and for refs named like a command
  plan GOOD BAD   what would be built and run; builds nothing
  compare A [B]   measure two commits, or one on two targets, side by side
  check [REF]     is this branch, pull request or working tree slower?
  watch [BRANCH]  one pass over what is new, for cron or a scheduled workflow
  init            write the bot's workflows and a config into this repository
  doctor          check this machine, or compare it with another
  demo            the whole job on a small bundled project
  runs            list runs
  resume [RUN]    go on with a run; default: the latest, which is also `last`
  report RUN      render or post a run again
  model MODEL     write a model with random weights, or only its header
  clean           free disk; with --run or --model, of that one alone
  github          the steps that the bot's workflow calls"""
_DESCRIPTIONS = {
    "model": "MODEL is twin:MODEL or generated:SHAPE-QUANT; with --header, any that --model takes.",
    "check": "Measure a branch, a pull request or, by default, the working tree against its merge base.",
    "watch": "Judge the commits that are new since the last pass. It prints nothing if nothing changed.",
    "init": "Write the workflows, the action and a config for this machine. It overwrites nothing.",
}
_OWN_EXITS = {
    "check": "exit codes: 0 no slowdown, 1 slower or other output, 2 bad input, 3 a failure, 4 undecided",
    "watch": "exit codes: 0 every commit was judged, 2 bad input, 3 a failure, 4 some were not judged",
    "init": "",
}
_EXITS = """exit codes: 0 a commit was confirmed, 1 no single commit is to blame, 2 bad input,
3 the machine, an end or GitHub failed, 4 inconclusive, 130 interrupted"""
_OPERANDS = {"run": "[GOOD] BAD", "plan": "[GOOD] BAD", "compare": "A [B]", "report": "RUN"}
_OPERANDS |= {"resume": "[RUN]", "model": "MODEL", "check": "[REF]", "watch": "[BRANCH]"}
_OPERANDS |= dict.fromkeys(("doctor", "demo", "runs", "clean", "init"), "")


@dataclass(frozen=True)
class Invocation:
    command: str
    operands: tuple[str, ...]
    options: Options
    words: tuple[str, ...]
    resumes: str | None = None  # a run's id

    @property
    def looks_back(self) -> bool:
        from perfbisect.inputs.addresses import split_range

        return (
            self.command in ("run", "plan") and len(self.operands) == 1 and not split_range(self.operands[0])
        )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> Invocation:
    # Phones and word processors turn two hyphens into a long dash.
    words = [re.sub(r"^[—–](?=[a-z]|$)", "--", word) for word in argv or ["--help"]]
    own, args = (words[: (cut := words.index("--"))], words[cut + 1 :]) if "--" in words else (words, [])
    named = own[0] if own and own[0] in _OPERANDS else None
    command = named or "run"
    operands = _OPERANDS[command]
    options = [flag for flag, syntax in SYNTAX.items() if command in syntax.uses]
    parser = _Parser(
        prog=f"perfbisect {named}" if named else "perfbisect",
        usage=f"perfbisect {named} {operands} [options]" if named else _USAGE,
        description=_DESCRIPTIONS.get(command) if named else _ABOUT,
        epilog=_OWN_EXITS.get(command, _EXITS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("operands", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="print perfbisect's version")
    for flag in options:
        parser.add_argument(flag, dest=field_name(flag), default=argparse.SUPPRESS, **_settings(SYNTAX[flag]))
    parsed, unknown = parser.parse_known_intermixed_args(_with_cmake_values(own[bool(named) :]))
    if unknown:
        raise BadInput(_unknown(unknown[0], options, command))
    if args and "--workload" not in options:
        parser.error(f"{command} takes no workload arguments")
    named_to_go = [word for word in own if word.partition("=")[0] in ("--run", "--model")]
    if command == "clean" and len({word.partition("=")[0] for word in named_to_go}) < len(named_to_go):
        parser.error("clean deletes one run or model at a time")
    if len(parsed.operands) > len(operands.split()):
        if command == "check":
            parser.error("check takes one version; name the other with --base")
        if vars(parsed).get("releases"):
            parser.error(
                "there are too many versions. --releases takes no value: project.releases names a folder"
            )
        extra = parsed.operands[len(operands.split())]
        parser.error(f"{extra!r} is one word too many; put quotes around a version that has spaces")
    given: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in vars(parsed).items()}
    command = "version" if given.pop("version") else command
    return Invocation(command, given.pop("operands"), Options(args=tuple(args), **given), tuple(words))


def _settings(syntax: Syntax) -> dict[str, Any]:
    def parse(text: str) -> object:
        try:
            return syntax.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    if not syntax.value:
        return {"action": "store_true", "help": syntax.help}
    value = {"choices": syntax.choices, "type": plain_choice} if syntax.choices else {"type": parse}
    more = {"action": "append", "help": f"{syntax.help}; repeatable"} if syntax.repeated else {}
    return {"help": syntax.help, "metavar": syntax.value, **value, **more}


def _with_cmake_values(words: list[str]) -> list[str]:
    """argparse would take the value of `--cmake -DX=1` for an option."""
    return [
        word.removeprefix("-D") if before == "--cmake" else word
        for before, word in zip(["", *words], words, strict=False)
    ]


def _unknown(word: str, options: list[str], command: str) -> str:
    if nearest := get_close_matches(word.partition("=")[0], options, n=1, cutoff=0.7):
        return f"There is no option {word}. Did you mean {nearest[0]}?"
    if command == "model":
        return f"There is no option {word}. Write perfbisect model MODEL --out FILE."
    return (
        f"There is no option {word}. A version cannot start with '-', and workload arguments go after `--`."
    )
