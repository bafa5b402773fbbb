"""The entry point."""

import os
import sys
from contextlib import redirect_stderr, redirect_stdout

from perfbisect.cli.arguments import parse
from perfbisect.cli.failures import fail
from perfbisect.cli.streams import flush_streams, prepare_streams, without_secrets_in
from perfbisect.system.processes import interruptible
from perfbisect.system.secrets import forget_secrets, note_secrets


def main(argv: list[str] | None = None) -> int:
    try:
        prepare_streams()
        with interruptible(), redirect_stderr(without_secrets_in(sys.stderr)):
            status = _dispatch(sys.argv[1:] if argv is None else argv)
            sys.stdout.flush()
    except BrokenPipeError:
        status = 3
    except SystemExit as ending:
        if ending.code != 1:  # --help, and argparse's other endings
            raise
        status = 3  # rich's answer to a closed pipe
    except BaseException as error:
        status = fail(error)
    return status if flush_streams() else 3


def _dispatch(argv: list[str]) -> int:
    forget_secrets()
    note_secrets([argv, os.environ])
    # Imported late, so that --help is instant.
    if argv[:1] == ["github"]:
        from perfbisect.cli import github_steps

        return github_steps.main(argv[1:])
    invocation = parse(argv)
    if invocation.command == "version":
        from importlib.metadata import version

        print(f"perfbisect {version('perfbisect')}")
        return 0
    from perfbisect.cli.commands import COMMANDS

    # JSON is made of data that has been through `hide_within`. Stars in its text could break its quoting.
    with redirect_stdout(sys.stdout if invocation.options.json else without_secrets_in(sys.stdout)):
        return COMMANDS[invocation.command](invocation)
