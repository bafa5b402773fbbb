"""perfbisect watch: a pass, its files and its issues. Quiet without news, since cron mails any output."""

import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from rich.console import Console

from perfbisect.cli.delivery import files_of, print_json
from perfbisect.cli.out_folder import check_out, fill
from perfbisect.cli.progress import showing_progress
from perfbisect.commands.watch.start import is_on
from perfbisect.commands.watch.watch import Watch, open_watch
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

TRENDS = "trends.html"


def run_watch(request: Request, *, with_progress: bool) -> int:
    options = request.options
    check_out(options.out)
    tracker = None if options.issues is None else connect_tracker(options.issues)
    with open_watch(request) as watch:
        with showing_progress() if with_progress else nullcontext(lambda _: None) as listener:
            result = watch.run(listener)
        page = _write(watch, result, options.out)
        if options.json:
            print_json(result)
        elif has_news(result) or with_progress:
            print_result(result, Console())
            print(f"Trends: {page}", file=sys.stderr)
        sys.stdout.flush()
        watch.mark_told()
        if tracker and _post(watch, tracker):
            _write(watch, result, options.out)
    if watch.had_bad_input:
        return BadInput.exit_code
    # Its only notice is that the server was out of reach, which would otherwise pass for a quiet night.
    return 3 if result.notices else result.exit_code()


def _post(watch: Watch, tracker: Tracker) -> bool:
    """All that has not been posted yet, so that a failure loses nothing. Says whether there was any."""
    addresses = set[str]()
    for record in watch.passes.read():
        for news in (record.result and record.result.news) or ():
            if news.issue is None and news.kind != "speedup":
                news.issue = tracker.post(news, watch.repository, watch.tip)
                watch.passes.write(record)
                if news.issue and news.issue not in addresses:
                    print(f"In the tracker: {news.issue}", file=sys.stderr)
                addresses.add(news.issue)
    return bool(addresses)


def _write(watch: Watch, result: Result, out: Path | None) -> Path:
    """Gives the page of trends."""
    is_on_branch = partial(is_on, watch.repository, tip=watch.tip)
    files = {
        "result.json": render_json(result).encode(),
        "report.md": render_markdown(result).encode(),
        TRENDS: render_trends(result, watch.passes.read(), is_on_branch).encode(),
    }
    folder = run_folder(result.run)
    for name, content in files.items():
        write_own(folder / name, content)
    if out and out.resolve() != folder:
        for run in {each.result.run for each in result.news or () if each.is_new}:
            files |= {f"{run}/{name}": content for name, content in files_of(run_folder(run))}
        for notice in fill(out, files.items(), [result.run]):
            print(notice, file=sys.stderr)
    return (out or folder) / TRENDS
