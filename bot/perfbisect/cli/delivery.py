"""Take a result to the terminal, to files and to an issue, in that order of safety."""

import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from rich.console import Console

from perfbisect.bisection.events import Event, Listener
from perfbisect.bisection.job import launch_rows
from perfbisect.bisection.request import Request
from perfbisect.bisection.workshop import run_folder
from perfbisect.cli.progress import showing_progress
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.lab.home import home
from perfbisect.lab.journal import Journal
from perfbisect.report.files import render_json, write_reports
from perfbisect.report.terminal import print_result
from perfbisect.result import Result


def run_and_deliver(work: Callable[[Request, Listener], Result], request: Request, options: Namespace) -> int:
    check_out(options.out)
    comment = None
    if options.issue is not None:
        from perfbisect.github.posting import LiveComment, connect_issue

        comment = LiveComment(connect_issue(options.issue))

    try:
        with showing_progress() as show:

            def listener(event: Event) -> None:
                show(event)
                if comment:
                    comment(event)

            result = work(request, listener)
        deliver(result, options)
    except BaseException as error:
        if comment:
            comment.abort(str(error) if isinstance(error, PerfbisectError) else "The run was interrupted.")
        raise
    if comment:
        print(f"Posted {comment.finish(result)}", file=sys.stderr)
    return result.exit_code()


def check_out(out: Path | None) -> None:
    if out:
        nearest = next(each for each in (out.absolute(), *out.absolute().parents) if each.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise BadInput(f"--out {out}: {nearest} is not a folder that can be written to.")


def deliver(result: Result, options: Namespace) -> None:
    with closing(Journal(home())) as journal:
        launches = [
            row for run in journal.runs() if run.id == result.run for row in launch_rows(journal, run)
        ]
    folder = run_folder(result.run)
    write_reports(result, launches, folder)
    if options.out and options.out.resolve() != folder:
        shutil.copytree(folder, options.out, dirs_exist_ok=True)
    if options.json:
        print(render_json(result), end="")
        for target in (target for target in result.targets if target.error):
            print(f"perfbisect: {target.name}: {target.error}", file=sys.stderr)
    else:
        print_result(result, Console())
    print(f"Reports and logs: {options.out or folder}", file=sys.stderr)
