"""Run a request, and take its result to files, to the terminal and to an issue.

That is the order of safety: a result is stored before anything that could fail to show it.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from perfbisect.cli.console import printable
from perfbisect.cli.out_folder import check_out_folder, copy_into, run_held_in
from perfbisect.cli.progress import showing_progress
from perfbisect.digest import digest
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.events import Event, Listener, Started
from perfbisect.journal.journal import Journal, readings
from perfbisect.options import Options
from perfbisect.quantities import format_duration, format_size, plural
from perfbisect.report.files import render_json, render_reports, write_reports
from perfbisect.report.terminal import print_result
from perfbisect.request import Request, anew_if_outdated
from perfbisect.result import Result
from perfbisect.system.home import home, run_folder
from perfbisect.system.ledger import is_ours
from perfbisect.system.processes import interruptible
from perfbisect.system.secrets import hide, hide_in_bytes

if TYPE_CHECKING:
    from perfbisect.commands.plan import ModelPlan, Plan
    from perfbisect.github.posting import LiveComment

Work = Callable[[Request, Listener], Result]


def run_and_deliver(work: Work, request: Request) -> int:
    """Do the work of a bisect, a compare or a check while showing its progress, and return the exit code."""
    check_out_folder(request.options.out)
    comment = _open_comment(request.options)
    started: Started | None = None

    try:
        with showing_progress() as show:

            def listener(event: Event) -> None:
                nonlocal started
                if isinstance(event, Started):
                    started = event
                show(event)
                if comment:
                    comment(event)

            result = anew_if_outdated(lambda attempt: work(attempt, listener), request)
        deliver(result, request.options)
    except BaseException as error:
        is_posted = False
        if isinstance(error, KeyboardInterrupt) and started:
            is_posted = _deliver_interrupted(work, request, started, comment)
        if comment and not is_posted:
            reason = hide(str(error)) if isinstance(error, PerfbisectError) else "The run was interrupted."
            comment.abort(reason)
        raise

    if comment:
        print(f"Posted {comment.finish(result)}", file=sys.stderr)
    return result.exit_code()


def _open_comment(options: Options) -> LiveComment | None:
    if options.issue is None:
        return None
    from perfbisect.github.posting import LiveComment, connect_issue

    return LiveComment(connect_issue(options.issue))


def _deliver_interrupted(work: Work, request: Request, run: Started, comment: LiveComment | None) -> bool:
    """Deliver what an interrupted run had found, and tell whether that was posted.

    It is read from the journal, since the interrupt may have come in the middle of anything.
    """
    looks_back_without_limit = request.looks_back and request.good == request.bad
    good = run.bad if looks_back_without_limit else run.good
    replay = replace(request, good=good, bad=run.bad, resumes=run.run, was_interrupted=True)
    with suppress(PerfbisectError, OutOfBudget, OSError), interruptible():
        result = work(replay, lambda _event: None)
        deliver(result, request.options)
        if comment and any(target.findings for target in result.targets):
            print(f"Posted {comment.finish(result)}", file=sys.stderr)
            return True
    return False


def deliver(result: Result, options: Options) -> None:
    """Write the reports of a stored run into its folder, copy them to --out, and print the result."""
    with closing(Journal()) as journal:
        launches = readings(journal, result.run, with_endings=result.seeks_symptom)
        stored_runs = _runs_with_results(journal)
    folder = run_folder(result.run)
    write_reports(result, launches, folder)
    if options.out and options.out.resolve() != folder:
        copy_into(options.out, files_of_run(folder), stored_runs)
    _print_outcome(result, options, options.out or folder)


def deliver_file(result: Result, file: Path, options: Options) -> None:
    """Deliver a result that was read from a file.

    Such a result is only data: no field of it chooses a path, and it changes no stored run.
    """
    with closing(Journal()) as journal:
        no_launches = readings(journal, "")
        replaceable_runs = _runs_with_results(journal)
    files = render_reports(result, no_launches)
    out = options.out
    if not out:
        folder = home() / "shown" / digest(files["result.json"].decode())
        write_reports(result, no_launches, folder)
        _print_outcome(result, options, folder)
        return
    if (out / "result.json").exists() and file.samefile(out / "result.json"):
        del files["result.json"]
        replaceable_runs.append(result.run)
        if (out / "launches.csv").exists():
            del files["launches.csv"]  # A result file has no launches to replace these with.
    elif run_held_in(out) == result.run:
        replaceable_runs = []  # The copy that is there may be the newer, and has its launches.
    copy_into(out, files.items(), replaceable_runs)
    _print_outcome(result, options, out)


def files_of_run(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the relative name and the content of each file that perfbisect wrote in a run's folder."""
    for path in folder.rglob("*"):
        if not (is_ours(path) and path.is_file()):
            continue
        content = path.read_bytes()
        if path.parent.name == "logs":
            # An earlier version's log may hold a secret that only this command's config names.
            content = hide_in_bytes(content)
        yield path.relative_to(folder).as_posix(), content


def print_json(result: Result) -> None:
    """Print a result as --json does. Errors also go to stderr, where a person sees them."""
    print(render_json(result), end="")
    for target in result.targets:
        if target.error:
            print(printable(f"perfbisect: {target.name}: {target.error}"), file=sys.stderr)


def _runs_with_results(journal: Journal) -> list[str]:
    return [run.id for run in journal.runs() if run.result]


def _print_outcome(result: Result, options: Options, folder: Path) -> None:
    if options.json:
        print_json(result)
    else:
        print_result(result, Console())
    print(f"Reports and logs: {folder}", file=sys.stderr)


def print_plan(plan: Plan, options: Options) -> None:
    """Print what a bisect would build and run."""
    if options.json:
        print(json.dumps(plan.model_dump(), indent=2))
        return
    print(printable("\n".join(plan.notices)))
    for reported in plan.reported:
        print(f"Reported: {reported.metric} {_figure(reported.before)} to {_figure(reported.after)} t/s")
    counts = f"{plural(plan.candidates, 'candidate')} of {plural(plan.commits, 'commit')}"
    print(f"{plan.project} in {plan.repo}: {counts}.")
    for target in plan.targets:
        work = f"{plural(target.builds, 'build')}, {target.launches} launches"
        if target.seconds is not None:
            work += f", {format_duration(target.seconds)}"
        print(f"{target.name} ({target.backend}): about {work}")
        print(f"  {target.workload}")
        if target.model:
            print(f"  {_model_text(target.model)}")
        if target.sweep_cells:
            print(f"  If the ends do not differ, --sweep tries up to {target.sweep_cells} other choices.")
            print("  Their time, and the disk for their models, come on top of these figures.")
    if plan.forecast.seconds is None:
        print("The time can be forecast once this machine has timed a launch of this workload and model.")
        print("The run gives one once it has timed a full launch, and can be stopped and resumed.")


def _figure(value: float | None) -> str:
    return "?" if value is None else f"{value:g}"


def _model_text(model: ModelPlan) -> str:
    if model.twin:
        weights = "a twin, with random weights"
    elif model.generated:
        weights = "generated"
    else:
        weights = "real weights"

    if not model.size:
        size = "all of it to download"
    elif not model.download:
        size = f"{format_size(model.size)}; nothing to download"
    elif model.twin:
        size = f"{format_size(model.size)}; only its header is downloaded, {format_size(model.download)}"
    else:
        size = f"{format_size(model.size)}; {format_size(model.download)} to download"
    if model.write:
        size += ", still to be written"
    architecture = printable(model.architecture or "not known yet")
    return f"Model: {model.name}, {weights}, {size}. Its architecture is {architecture}."
