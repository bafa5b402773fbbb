"""The commands that work on what is stored: runs and report."""

import json
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from perfbisect.cli.delivery import deliver, deliver_file
from perfbisect.cli.out_folder import check_out
from perfbisect.cli.run_lines import run_lines
from perfbisect.cli.run_summary import stored_result, summarize
from perfbisect.errors import BadInput
from perfbisect.journal.journal import Journal
from perfbisect.journal.records import StoredRun
from perfbisect.options import Options
from perfbisect.report.files import read_result
from perfbisect.result import Result
from perfbisect.system.home import run_folder
from perfbisect.system.secrets import hide_within, note_secrets

_LAST = "last"


def list_runs(options: Options) -> int:
    summaries = [summarize(run) for run in _runs()]
    if options.json:
        print(json.dumps([each.model_dump() for each in summaries], indent=2))
    else:
        print("\n".join(line for each in summaries for line in run_lines(each)) or "There are no runs yet.")
    return 0


def report(name: str, options: Options) -> int:
    check_out(options.out)
    result, file = _find_result(name)
    # Earlier releases stored secrets.
    note_secrets([result.command, [target.workload for target in result.targets]])
    result = hide_within(result)
    thread = None
    if options.issue is not None:
        from perfbisect.github.posting import connect_issue, post_result

        thread = connect_issue(options.issue)
    if file:
        deliver_file(result, file, options)
    else:
        deliver(result, options)
    if thread:
        print(f"Posted {post_result(thread, result)}", file=sys.stderr)
    return 0


def find_run(name: str | None) -> StoredRun:
    """None is the latest."""
    runs = _runs()
    run_id = run_id_of(_LAST if name is None else name, runs)
    return next(run for run in runs if run.id == run_id)


def run_id_of(name: str, runs: Sequence[StoredRun], more_ids: Sequence[str] = ()) -> str:
    """`name` is an id, the start of one, or `last`."""
    matches = _matching(name, runs, more_ids)
    if not matches and name.strip().lower() == _LAST:
        raise BadInput("There are no runs yet.")
    if not matches and name.startswith("watch-") and run_folder(name).is_dir():
        raise BadInput(
            f"{name} is a watch, whose reports are in {run_folder(name)}. `perfbisect watch` goes on with it."
        )
    if len(matches) != 1:
        raise BadInput(
            f"{len(matches) or 'No'} runs match {name!r}. `perfbisect runs` lists their ids, "
            f"and `{_LAST}` is the latest."
        )
    return matches.pop()


def _matching(name: str, runs: Sequence[StoredRun], more_ids: Sequence[str] = ()) -> set[str]:
    typed, ids = name.strip().lower(), [run.id for run in runs]
    if typed == _LAST:
        return set(ids[-1:])
    return {each for each in (*ids, *more_ids) if typed and each.startswith(typed)}


def _runs() -> list[StoredRun]:
    with closing(Journal()) as journal:
        return journal.runs()


def _find_result(name: str) -> tuple[Result, Path | None]:
    """Of a run, or from a result.json. With the file, unless a run equals it."""
    runs = _runs()
    file = Path(name) / "result.json" if Path(name).is_dir() else Path(name)
    if name and not _matching(name, runs) and file.is_file():
        result = read_result(file)
        stored = (stored_result(run) for run in runs if run.id == result.run)
        return result, None if result in stored else file
    run = find_run(name)
    if found := stored_result(run):
        return found, None
    state = "a damaged result" if run.result else "no result yet"
    command = f" In {run.folder}, with *** for any secret, it was: {run.command}" if run.folder else ""
    raise BadInput(f"Run {run.id} has {state}. `perfbisect resume {run.id}` goes on.{command}")
