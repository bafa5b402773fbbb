"""Take a result to the terminal, to files and to an issue, in that order of safety."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from perfbisect.cli.failures import printable
from perfbisect.cli.out_folder import check_out, fill, run_in
from perfbisect.cli.progress import showing_progress
from perfbisect.commands.fresh import anew_if_outdated
from perfbisect.digest import digest
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.events import Event, Listener, Started
from perfbisect.journal.journal import Journal
from perfbisect.journal.tables import readings
from perfbisect.options import Options
from perfbisect.report.files import render_json, render_reports, write_reports
from perfbisect.report.terminal import print_result
from perfbisect.request import Request
from perfbisect.result import Result
from perfbisect.system.home import home, run_folder
from perfbisect.system.ledger import is_ours
from perfbisect.system.processes import interruptible
from perfbisect.system.secrets import hide, hide_in_bytes


def run_and_deliver(work: Callable[[Request, Listener], Result], request: Request) -> int:
    options = request.options
    check_out(options.out)
    comment = None
    if options.issue is not None:
        from perfbisect.github.posting import LiveComment, connect_issue

        comment = LiveComment(connect_issue(options.issue))

    started: list[Started] = []
    try:
        with showing_progress() as show:

            def listener(event: Event) -> None:
                started.extend([event] if isinstance(event, Started) else [])
                show(event)
                if comment:
                    comment(event)

            result = anew_if_outdated(lambda asked: work(asked, listener), request)
        deliver(result, options)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and started:
            with suppress(PerfbisectError, OutOfBudget, OSError), interruptible():
                deliver(result := _found_so_far(work, request, started[-1]), options)
                if comment and any(target.findings for target in result.targets):
                    print(f"Posted {comment.finish(result)}", file=sys.stderr)
                    comment = None
        if comment:
            comment.abort(
                hide(str(error)) if isinstance(error, PerfbisectError) else "The run was interrupted."
            )
        raise
    if comment:
        print(f"Posted {comment.finish(result)}", file=sys.stderr)
    return result.exit_code()


def _found_so_far(work: Callable[[Request, Listener], Result], request: Request, run: Started) -> Result:
    """By replaying the journal, since the interrupt may have come in the middle of anything."""
    good = run.bad if request.looks_back and request.good == request.bad else run.good
    again = replace(request, good=good, bad=run.bad, resumes=run.run, was_interrupted=True)
    return work(again, lambda _: None)


def deliver(result: Result, options: Options) -> None:
    """Of a run of this home."""
    with closing(Journal()) as journal:
        launches, stored = readings(journal, result.run), [run.id for run in journal.runs() if run.result]
    folder = run_folder(result.run)
    write_reports(result, launches, folder)
    if options.out and options.out.resolve() != folder:
        _say(fill(options.out, files_of(folder), stored))
    _show(result, options, options.out or folder)


def deliver_file(result: Result, file: Path, options: Options) -> None:
    """A result from elsewhere is only data: no field of it chooses a path, and it changes no stored run."""
    with closing(Journal()) as journal:
        launches, stored = readings(journal, ""), [run.id for run in journal.runs() if run.result]
    files = render_reports(result, launches)
    if not (out := options.out):
        folder = home() / "shown" / digest(files["result.json"].decode())
        write_reports(result, launches, folder)
        _show(result, options, folder)
        return
    if (out / "result.json").exists() and file.samefile(out / "result.json"):
        del files["result.json"]
        stored.append(result.run)
        if (out / "launches.csv").exists():
            del files["launches.csv"]  # the file has no launches
    elif run_in(out) == result.run:
        stored = []  # that one may be the newer, and has its launches
    _say(fill(out, files.items(), stored))
    _show(result, options, out)


def files_of(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Yield what perfbisect wrote in a run's folder, by name."""
    for path in filter(is_ours, folder.rglob("*")):
        if path.is_file():
            content = path.read_bytes()
            # The log of an earlier release may hold a secret that only this command's config names.
            is_log = path.parent.name == "logs"
            yield path.relative_to(folder).as_posix(), hide_in_bytes(content) if is_log else content


def _say(notices: list[str]) -> None:
    for notice in notices:
        print(notice, file=sys.stderr)


def print_json(result: Result) -> None:
    print(render_json(result), end="")
    for target in (target for target in result.targets if target.error):
        print(printable(f"perfbisect: {target.name}: {target.error}"), file=sys.stderr)


def _show(result: Result, options: Options, folder: Path) -> None:
    if options.json:
        print_json(result)
    else:
        print_result(result, Console())
    print(f"Reports and logs: {folder}", file=sys.stderr)
