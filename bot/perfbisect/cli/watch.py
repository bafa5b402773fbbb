"""`perfbisect watch`: make one pass, and deliver it. It is quiet without news, as cron mails output."""

import sys
from functools import partial
from pathlib import Path

from rich.console import Console

from perfbisect.cli.delivery import files_of_run, print_json
from perfbisect.cli.out_folder import check_out_folder, copy_into
from perfbisect.cli.progress import showing_progress
from perfbisect.commands.watch.command import Watch, open_watch
from perfbisect.commands.watch.start import is_on
from perfbisect.errors import BadInput
from perfbisect.github.tracker import Tracker, connect_tracker
from perfbisect.report.files import render_json
from perfbisect.report.html import render_trends
from perfbisect.report.markdown import render_markdown
from perfbisect.report.terminal import print_result
from perfbisect.report.watch_report import has_news
from perfbisect.request import Request
from perfbisect.result import Result
from perfbisect.system.home import run_folder
from perfbisect.system.ledger import write_own

_TRENDS = "trends.html"


def run_watch(request: Request, *, with_progress: bool) -> int:
    """Judge the commits that are new since the last pass, and return the exit code."""
    options = request.options
    check_out_folder(options.out)
    tracker = None if options.issues is None else connect_tracker(options.issues)
    with open_watch(request) as watch:
        if with_progress:
            with showing_progress() as show:
                result = watch.run(show)
        else:
            result = watch.run(lambda _event: None)

        folder = _write_files(watch, result, options.out)
        if options.json:
            print_json(result)
        elif has_news(result) or with_progress:
            print_result(result, Console())
            print(f"Trends: {folder / _TRENDS}", file=sys.stderr)
        sys.stdout.flush()
        watch.mark_told()
        if tracker and _post_news(watch, tracker):
            _write_files(watch, result, options.out)  # They now link to the issues.

    if watch.had_bad_input:
        return BadInput.exit_code
    # The only notice of a pass is that the server was out of reach, which must not pass for a quiet night.
    if result.notices:
        return 3
    return result.exit_code()


def _post_news(watch: Watch, tracker: Tracker) -> bool:
    """Post the unposted news of all passes, so that a failure loses nothing. Tell whether there was any."""
    urls = set()
    for record in watch.passes.read():
        if record.result is None:
            continue
        for news in record.result.news or []:
            if news.issue is not None or news.kind == "speedup":
                continue
            news.issue = tracker.post(news, watch.repository, watch.tip)
            watch.passes.write(record)
            if news.issue and news.issue not in urls:
                print(f"In the tracker: {news.issue}", file=sys.stderr)
            urls.add(news.issue)
    return bool(urls)


def _write_files(watch: Watch, result: Result, out: Path | None) -> Path:
    """Write the reports of a pass and copy them to --out. Return the folder where the user finds them."""
    is_on_branch = partial(is_on, watch.repository, tip=watch.tip)
    files = {
        "result.json": render_json(result).encode(),
        "report.md": render_markdown(result).encode(),
        _TRENDS: render_trends(result, watch.passes.read(), is_on_branch).encode(),
    }
    folder = run_folder(result.run)
    for name, content in files.items():
        write_own(folder / name, content)
    if out and out.resolve() != folder:
        new_bisects = {news.result.run for news in result.news or [] if news.is_new}
        for run in new_bisects:
            for name, content in files_of_run(run_folder(run)):
                files[f"{run}/{name}"] = content
        copy_into(out, files.items(), [result.run])
    return out or folder
