"""The hosted jobs of the scheduled workflow: before the runners' passes, and after them."""

import json
import re
from collections.abc import Iterator
from contextlib import closing

from perfbisect.commands.watch.branch import find_branch
from perfbisect.commands.watch.start import is_on
from perfbisect.config import Config
from perfbisect.errors import PerfbisectError
from perfbisect.git.repository import Repository
from perfbisect.github.actions import WorkflowRun, append_to
from perfbisect.github.outcomes import check_renders, read_upload
from perfbisect.github.plan import minutes_for
from perfbisect.github.planning import needed_targets
from perfbisect.github.tracker import Tracker
from perfbisect.github.trust import open_history
from perfbisect.github.uploads import Refused, check_findings, name_culprits
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.result import News, Result
from perfbisect.series import series_name
from perfbisect.system.secrets import shown_command

MOST_NEWS = 50  # of one target in two weeks
_MOST_SPANS = 10


def schedule(config: Config) -> str:
    targets, minutes = needed_targets(config), minutes_for(config.github.budget)
    jobs = [{"target": t, "runs_on": config.targets[t].runs_on, "timeout_minutes": minutes} for t in targets]
    append_to("GITHUB_OUTPUT", f"matrix={json.dumps({'include': jobs})}")
    return f"Watching on {', '.join(targets)}."


def announce(config: Config) -> str:
    """Each upload repeats its recent news, so what one night fails to post goes out on the next."""
    run = WorkflowRun.current()
    tracker, jobs, uploads = Tracker(run.api, run.repository), run.jobs(), run.uploads()
    lines, failures = [], []
    with closing(open_history(config, run.repository, None)) as history:
        tip = find_branch(history, config.watch.branch).tip
        for target in needed_targets(config):
            if not (upload := uploads.get(f"perfbisect-{target}")):
                lines.append(_warn(f"{target} uploaded nothing. Its next pass covers these commits."))
                continue
            try:
                result, _ = read_upload(run, jobs.get(f"watch {target}"), upload)
                if not_judged := _not_judged(result, tip):
                    lines.append(_warn(f"{target} has not judged {not_judged}. Its report.md says why."))
                lines += [
                    tracker.post(news, history, tip)
                    for news in [*_checked(result, target, config, history, tip)]
                ]
            except Refused as refusal:
                failures.append(f"The upload of {target} was refused: {refusal}.")
            except PerfbisectError as error:
                failures.append(f"{target}: {error}")
    if failures:
        raise PerfbisectError("\n".join([*failures, *filter(None, lines)]))
    return "\n".join(filter(None, lines)) or "There is no news."


def _not_judged(upload: Result, tip: str) -> str:
    """Name what a pass left open. Nothing but hashes is taken from the upload."""
    spans = [span for target in upload.targets for span in target.remaining]
    named = [f"{span.good[:9]}..{span.bad[:9]}" for span in spans]
    named = [text for text in dict.fromkeys(named) if re.fullmatch(r"[0-9a-f]{9}\.\.[0-9a-f]{9}", text)]
    if named:
        return ", ".join(named[:_MOST_SPANS])
    return f"all commits up to {tip[:9]}" if upload.exit_code() or upload.notices else ""


def _warn(text: str) -> str:
    """Put it on the run's page, since nobody reads the log of a job that has passed."""
    append_to("GITHUB_STEP_SUMMARY", f"{text}\n")
    return f"::warning::{text}"


def _checked(upload: Result, target: str, config: Config, history: Repository, tip: str) -> Iterator[News]:
    """With the links, subjects and command that we have ourselves."""
    workloads = {series_name(target, name): table for name, table in config.watch.workloads.items()}
    for news in [each for each in upload.news or () if each.kind != "speedup"][-MOST_NEWS:]:
        result, shas = news.result, [news.result.good, news.result.bad, *news.commits]
        if not (news.commits and all(re.fullmatch("[0-9a-f]{40}", sha) for sha in shas)):
            raise Refused("it names a commit by something other than its hash")
        if news.series not in (workloads or [target]) or not all(
            is_on(history, sha, tip) for sha in shas[:2]
        ):
            continue  # the config has changed since, or a force push has taken those commits away
        if [each.name for each in result.targets] != [target] or result.kind != "bisect":
            raise Refused("it answers another question than the one asked")
        [found] = result.targets
        check_findings(result, result.good, result.bad, history)
        own = history.git("rev-list", result.bad, *[f"^{result.good}"] * (news.kind != "fix"), "--").split()
        is_whole = found.metrics if news.kind == "slide" else found.findings
        if (
            not is_whole
            or (news.kind == "slowdown" and news.commits != found.findings[0].commits)
            or {*news.commits} - {*own}
        ):
            raise Refused("its verdict and its findings disagree")
        words = ["perfbisect", result.good[:12], result.bad[:12], "--target", target]
        facts = {
            "repo": history.name,
            "web_url": history.web_url,
            "upstream_web_url": LLAMA_CPP.home_url,
            "commits": result.commits | name_culprits(result, history),
            "command": shown_command([*words, *(workloads[news.series].words() if workloads else ())]),
        }
        check_renders(result := result.model_copy(update=facts))
        yield news.model_copy(update={"result": result})
