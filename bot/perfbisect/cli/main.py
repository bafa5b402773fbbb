"""The entry point: read the command line, and hand it to the function of its command.

Each command imports its code only when it runs, so that --help is instant and none pays for another's.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from perfbisect.cli.console import flush_streams, prepare_streams, report_failure, without_secrets
from perfbisect.errors import BadInput
from perfbisect.options import SYNTAX, Options, Syntax, field_name, plain_choice
from perfbisect.projects.names import BUILT_IN_TITLES
from perfbisect.sought import with_implied_end
from perfbisect.system.processes import interruptible
from perfbisect.system.secrets import forget_secrets, note_secrets, shown_command

if TYPE_CHECKING:
    from perfbisect.config import Config
    from perfbisect.request import Request

_USAGE = """perfbisect GOOD BAD [options] [-- WORKLOAD ARGS]
       perfbisect BAD [options] [-- WORKLOAD ARGS]
       perfbisect --from FILE_OR_ISSUE [options]
       perfbisect COMMAND ..."""
_ABOUT = f"""Find the commit that made {", ".join(BUILT_IN_TITLES)} or any benchmark slower,
or with --find the one that made it fail or compute something else. With one
version, it looks back for a good one. WORKLOAD ARGS may be a whole pasted
command. The same command again resumes.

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
  record URL      write down a client's requests to that server, for --replay
  clean           free disk; with --run or --model, of that one alone
  github          the steps that the bot's workflow calls"""
_EXIT_CODES = """exit codes: 0 a commit was confirmed, 1 no single commit is to blame, 2 bad input,
3 the machine, an end or GitHub failed, 4 inconclusive, 130 interrupted"""


@dataclass(frozen=True)
class Invocation:
    """A command line, parsed."""

    command: str
    operands: tuple[str, ...]
    options: Options
    words: tuple[str, ...]  # These are all the words after `perfbisect`.
    resumes: str | None = None  # This is the id of the stored run that the words come from.

    @property
    def operand(self) -> str:
        """Return the operand of a command that takes one, or "" if it was left out."""
        return self.operands[0] if self.operands else ""


def main(argv: list[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit code."""
    try:
        prepare_streams()
        with interruptible(), redirect_stderr(without_secrets(sys.stderr)):
            status = _dispatch(sys.argv[1:] if argv is None else argv)
            sys.stdout.flush()
    except BrokenPipeError:
        status = 3
    except SystemExit as ending:
        if ending.code != 1:
            raise  # This is how --help ends.
        status = 3  # rich exits with 1 when a pipe is closed.
    except BaseException as error:
        status = report_failure(error)
    return status if flush_streams() else 3


def _dispatch(argv: list[str]) -> int:
    forget_secrets()
    note_secrets([argv, os.environ])
    if argv[:1] == ["github"]:
        from perfbisect.cli.github_steps import run_step

        return run_step(argv[1:])
    invocation = parse(argv)
    if invocation.command == "version":
        from importlib.metadata import version

        print(f"perfbisect {version('perfbisect')}")
        return 0
    # JSON is made of data whose secrets are hidden already, and stars in its text could break its quoting.
    stdout = sys.stdout if invocation.options.json else without_secrets(sys.stdout)
    with redirect_stdout(stdout):
        return _COMMANDS[invocation.command].run(invocation)


def _bisect(invocation: Invocation) -> int:
    from perfbisect.cli.delivery import run_and_deliver
    from perfbisect.commands.bisect import bisect

    with _request_for_versions(invocation) as request:
        return run_and_deliver(bisect, request)


def _plan(invocation: Invocation) -> int:
    from perfbisect.cli.delivery import print_plan
    from perfbisect.commands.plan import make_plan

    with _request_for_versions(invocation) as request:
        print_plan(make_plan(request), request.options)
    return 0


def _compare(invocation: Invocation) -> int:
    from perfbisect.cli.delivery import run_and_deliver
    from perfbisect.commands.compare import compare

    with _request_for_versions(invocation) as request:
        return run_and_deliver(compare, request)


def _check(invocation: Invocation) -> int:
    from perfbisect.cli.delivery import run_and_deliver
    from perfbisect.commands.check import check, in_own_clone

    return run_and_deliver(check, in_own_clone(_request_for_branch(invocation)))


def _watch(invocation: Invocation) -> int:
    from perfbisect.cli.watch import run_watch

    request = _request_for_branch(invocation, is_quiet=True)  # cron mails any output.
    return run_watch(request, with_progress=sys.stderr.isatty())


def _init(invocation: Invocation) -> int:
    from perfbisect.github.init import run_init

    return run_init(invocation.options)


def _doctor(invocation: Invocation) -> int:
    from perfbisect.cli.doctor import run_doctor
    from perfbisect.machine.targets import resolve_targets

    options = invocation.options
    config = _read_config(options.config)
    targets = resolve_targets(config, options)
    return run_doctor(config, targets, options.against, as_json=options.json, releases=options.releases)


def _demo(invocation: Invocation) -> int:
    from perfbisect.cli.delivery import run_and_deliver
    from perfbisect.cli.demo import demo_request
    from perfbisect.commands.bisect import bisect

    return run_and_deliver(bisect, demo_request(invocation.options, invocation.words))


def _runs(invocation: Invocation) -> int:
    from perfbisect.cli.runs import list_runs

    return list_runs(invocation.options)


def _resume(given: Invocation) -> int:
    """Run a stored run's command again, in its folder and at the commits that it had then."""
    from perfbisect.cli.runs import LAST, find_run, words_to_resume

    run = find_run(given.operand if given.operands else LAST)
    stored = parse(words_to_resume(run))
    # The options that are given now replace the run's own.
    defaults = vars(Options())
    changes = {name: value for name, value in vars(given.options).items() if value != defaults[name]}
    if given.options.out:
        changes["out"] = given.options.out.absolute()
    options = replace(stored.options, fresh=False, **changes)

    operands = stored.operands
    if run.good and run.bad and stored.command not in ("watch", "report"):
        if stored.command == "check":
            operands = (run.bad,)
            options = replace(options, base=run.good)
        elif _looks_back(stored):
            operands = (run.bad,)
        else:
            operands = (run.good, run.bad)
    if run.folder:
        os.chdir(run.folder)
    return _COMMANDS[stored.command].run(replace(stored, operands=operands, options=options, resumes=run.id))


def _report(invocation: Invocation) -> int:
    from perfbisect.cli.runs import report_again

    return report_again(invocation.operand, invocation.options)


def _model(invocation: Invocation) -> int:
    from perfbisect.cli.model import write_model_file

    return write_model_file(invocation.operand, invocation.options, _read_config(invocation.options.config))


def _record(invocation: Invocation) -> int:
    from perfbisect.cli.record import record

    return record(invocation.operand, invocation.options.out, invocation.options.port)


def _clean(invocation: Invocation) -> int:
    from perfbisect.cli.clean import clean

    return clean(invocation.options)


@dataclass(frozen=True)
class _Command:
    """What a command runs, and what its --help says. `operands` has a word for each that it can take."""

    run: Callable[[Invocation], int]
    operands: str = ""
    description: str | None = None
    exit_codes: str = _EXIT_CODES


_COMMANDS = {
    "run": _Command(_bisect, "[GOOD] BAD"),
    "plan": _Command(_plan, "[GOOD] BAD"),
    "compare": _Command(_compare, "A [B]"),
    "check": _Command(
        _check,
        "[REF]",
        "Measure a branch, a pull request or, by default, the working tree against its merge base.",
        "exit codes: 0 no slowdown, 1 slower or other output, 2 bad input, 3 a failure, 4 undecided",
    ),
    "watch": _Command(
        _watch,
        "[BRANCH]",
        "Judge the commits that are new since the last pass. It prints nothing if nothing changed.",
        "exit codes: 0 every commit was judged, 2 bad input, 3 a failure, 4 some were not judged",
    ),
    "init": _Command(
        _init,
        description="Write the workflows, the action and a config for this machine. It overwrites nothing.",
        exit_codes="",
    ),
    "doctor": _Command(_doctor),
    "demo": _Command(_demo),
    "runs": _Command(_runs),
    "resume": _Command(_resume, "[RUN]"),
    "report": _Command(_report, "RUN"),
    "model": _Command(
        _model,
        "MODEL",
        "MODEL is twin:MODEL or generated:FAMILY[-QUANT]; with --header, any that --model takes.",
    ),
    "record": _Command(
        _record,
        "URL",
        "Pass a client's requests on to the server at URL, and write them to the file of --out.",
        "exit codes: 0 ended by Ctrl-C or SIGTERM, 2 bad input, 3 the file could not be written",
    ),
    "clean": _Command(_clean),
}


@contextmanager
def _request_for_versions(invocation: Invocation) -> Iterator[Request]:
    """Give the request of a command that takes versions. With --from, a bug report fills the command in."""
    config = _read_config(invocation.options.config)
    if invocation.options.from_ is None:
        yield _make_request(invocation, config)
        return
    from perfbisect.cli.from_report import command_from_report

    words, reading = command_from_report(invocation.words, invocation.operands, invocation.options, config)
    invocation = parse(words)
    shown_words = words[1:] if invocation.command == "plan" else words
    made_command = f"From the report: {shown_command(['perfbisect', *shown_words])}"
    try:
        yield replace(
            _make_request(invocation, config),
            made_command=made_command,
            notices=tuple(reading.notices),
            reported=tuple(reading.reported),
        )
    except BadInput as error:
        # The user has not typed the command that is refused, so it is shown.
        raise BadInput("\n".join([str(error), made_command, *reading.notices])) from error


def _make_request(invocation: Invocation, config: Config) -> Request:
    from perfbisect.request import Request

    versions = _versions(invocation)
    if not versions:
        raise BadInput("Give two versions, the older first, or only the slow one. See `perfbisect --help`.")
    return Request(
        good=versions[0],
        bad=versions[-1],
        config=config,
        options=invocation.options,
        words=invocation.words,
        resumes=invocation.resumes,
        looks_back=_looks_back(invocation),
    )


def _versions(invocation: Invocation) -> tuple[str, ...]:
    """Return the versions that the operands name. A lone operand may be a range, such as GOOD..BAD."""
    from perfbisect.inputs.mentions import split_range

    if len(invocation.operands) != 1:
        return invocation.operands
    versions = split_range(invocation.operand) or invocation.operands
    return tuple(with_implied_end(versions, invocation.options.find))


def _looks_back(invocation: Invocation) -> bool:
    return invocation.command in ("run", "plan") and len(_versions(invocation)) == 1


def _request_for_branch(invocation: Invocation, *, is_quiet: bool = False) -> Request:
    """Return the request of a command that works in the user's own clone, from any of its folders."""
    from perfbisect.config import find_config_of_clone
    from perfbisect.request import Request

    options = invocation.options
    config = _read_config(options.config or find_config_of_clone(), is_quiet=is_quiet)
    if invocation.operands and not invocation.operand.strip():
        raise BadInput("The version is empty. Leave it out, or give a branch.")
    return Request(
        options.base or "", invocation.operand, config, options, invocation.words, invocation.resumes
    )


def _read_config(named: Path | None, *, is_quiet: bool = False) -> Config:
    from perfbisect.config import find_config, load_config

    path = find_config(named)
    config = load_config(path)
    if path and not is_quiet:
        print(f"Using the config {path}.", file=sys.stderr)
    return config


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> Invocation:
    """Parse the words after `perfbisect`, or raise `BadInput`. The default command is `run`."""
    # Phones and word processors turn two hyphens into a long dash.
    words = [re.sub(r"^[—–](?=[a-z]|$)", "--", word) for word in argv or ["--help"]]
    own_words = words
    workload_args = []
    if "--" in words:
        own_words = words[: words.index("--")]
        workload_args = words[words.index("--") + 1 :]

    if words[0] in _COMMANDS:
        name, *own_words = own_words
        command = _COMMANDS[name]
        usage = f"perfbisect {name} {command.operands} [options]"
        parser = _make_parser(name, f"perfbisect {name}", usage, command.description)
    else:
        name = "run"
        parser = _make_parser(name, "perfbisect", _USAGE, _ABOUT)

    parsed, unknown = parser.parse_known_intermixed_args(_without_cmake_prefixes(own_words))
    if unknown:
        raise BadInput(_unknown_option_message(unknown[0], name))
    values = vars(parsed)
    for key, value in values.items():
        if isinstance(value, list):
            values[key] = tuple(value)
    wants_version = values.pop("version")
    operands = values.pop("operands")
    options = Options(args=tuple(workload_args), **values)
    invocation = Invocation(name, operands, options, tuple(words))
    _check_form(invocation, parser)
    if wants_version:
        return replace(invocation, command="version")
    return invocation


def _flags_of(command: str) -> list[str]:
    return [flag for flag, syntax in SYNTAX.items() if command in syntax.uses]


def _make_parser(command: str, program: str, usage: str, description: str | None) -> _Parser:
    parser = _Parser(
        prog=program,
        usage=usage,
        description=description,
        epilog=_COMMANDS[command].exit_codes,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("operands", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="store_true", help="print perfbisect's version")
    for flag in _flags_of(command):
        settings = _argparse_settings(SYNTAX[flag])
        parser.add_argument(flag, dest=field_name(flag), default=argparse.SUPPRESS, **settings)
    return parser


def _argparse_settings(syntax: Syntax) -> dict[str, Any]:
    def parse_value(text: str) -> object:
        try:
            return syntax.parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    if not syntax.value:
        return {"action": "store_true", "help": syntax.help}
    settings = {"help": syntax.help, "metavar": syntax.value, "type": parse_value}
    if syntax.choices:
        settings |= {"choices": syntax.choices, "type": plain_choice}
    if syntax.repeated:
        settings |= {"action": "append", "help": f"{syntax.help}; repeatable"}
    return settings


def _without_cmake_prefixes(words: list[str]) -> list[str]:
    """Drop the -D from `--cmake -DX=1`, since argparse would take that value for an option."""
    plain: list[str] = []
    for word in words:
        follows_cmake = plain[-1:] == ["--cmake"]
        plain.append(word.removeprefix("-D") if follows_cmake else word)
    return plain


def _unknown_option_message(word: str, command: str) -> str:
    if nearest := get_close_matches(word.partition("=")[0], _flags_of(command), n=1, cutoff=0.7):
        advice = f"Did you mean {nearest[0]}?"
    elif command == "model":
        advice = "Write perfbisect model MODEL --out FILE."
    elif command == "record":
        advice = "Write perfbisect record URL --out FILE."
    else:
        advice = "A version cannot start with '-', and workload arguments go after `--`."
    return f"There is no option {word}. {advice}"


def _check_form(invocation: Invocation, parser: _Parser) -> None:
    """Refuse what argparse has let through, and what would otherwise be ignored."""
    command = invocation.command
    if invocation.options.args and "--workload" not in _flags_of(command):
        parser.error(f"{command} takes no workload arguments")
    if command == "clean":
        flags = [word.partition("=")[0] for word in invocation.words]
        if flags.count("--run") > 1 or flags.count("--model") > 1:
            parser.error("clean deletes one run or model at a time")
    most_operands = len(_COMMANDS[command].operands.split())
    if len(invocation.operands) <= most_operands:
        return
    if command == "check":
        parser.error("check takes one version; name the other with --base")
    if command == "record":
        parser.error("record takes one URL; name the file with --out")
    if invocation.options.releases:
        parser.error(
            "there are too many versions. --releases takes no value: project.releases names a folder"
        )
    extra = invocation.operands[most_operands]
    parser.error(f"{extra!r} is one word too many; put quotes around a version that has spaces")
