"""Tell a repository's issue tracker what `watch` has found, from the command line or a scheduled workflow.

Each culprit gets one issue, whoever posts it and however often, and its fix gets one comment.
"""

import re
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from perfbisect.commands.watch.start import find_branch, is_on
from perfbisect.config import TOKENS, Config, WatchedWorkload, read_token
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.git.history import first_landing, likeness
from perfbisect.git.repository import Repository
from perfbisect.github.actions import WorkflowRun, add_to_summary, set_output
from perfbisect.github.issues import IssueThread, marker, own_login, parse_repository
from perfbisect.github.plan import job_matrix, require_served_targets
from perfbisect.github.trust import open_history
from perfbisect.github.uploads import (
    UploadRefused,
    check_hashes,
    check_news,
    check_renders,
    describe_culprits,
    read_upload,
)
from perfbisect.github_client import ApiError, GitHubClient
from perfbisect.projects.names import UPSTREAM
from perfbisect.report.document import literal
from perfbisect.report.markdown import render_line, render_markdown
from perfbisect.report.watch_report import headline, issue_title
from perfbisect.result import News, Result
from perfbisect.series import series_name
from perfbisect.system.secrets import hide_within, shown_command

_ISSUE_MARKER = re.compile(r"<!-- perfbisect (slowdown|slide|failure) ([0-9a-f ]+) like ([0-9a-f ]*) -->")
_TRUSTED_ROLES = ("OWNER", "MEMBER", "COLLABORATOR")
_HASH_DIGITS = 12
_CLOCK_MARGIN = timedelta(days=7)  # An author's clock may be wrong by this much.
_MAX_REPORT_BYTES = 50_000
_MOST_NEWS = 50  # An upload repeats the news of one target's last two weeks.
_MOST_SPANS = 10


@dataclass(frozen=True)
class _Subject:
    """What an issue is about, as its hidden marker says."""

    kind: str
    commits: list[str]
    # These hashes of the culprit's content survive a rebase.
    likeness: list[str]


@dataclass(frozen=True)
class _Issue:
    number: int
    url: str
    subject: _Subject


class Tracker:
    """The issues of one repository."""

    def __init__(self, api: GitHubClient, repository: str) -> None:
        self._api = api
        self._repository = repository
        self._issues_path = f"/repos/{repository}/issues"

    def post(self, news: News, history: Repository, tip: str) -> str:
        """Post the news unless it is there already, and return its URL.

        The URL is empty for a fix whose culprit has no issue.
        """
        news = hide_within(news)
        try:
            if news.kind != "fix":
                # Each retry looks again, since a request that failed may have worked.
                return self._api.call(lambda: self._find_or_open(news, history, tip)).url
            issue = self._api.call(lambda: self._find(news, history, tip))
            return self._comment_on_fix(issue, news) if issue else ""
        except ApiError as error:
            raise PerfbisectError(
                f"Cannot post to {self._repository}: {error} The next pass tries again."
            ) from error

    @cached_property
    def _login(self) -> str | None:
        return own_login(self._api)

    def _find_or_open(self, news: News, history: Repository, tip: str) -> _Issue:
        if known := self._find(news, history, tip):
            return known
        subject = _subject_of(news, history)
        content = {"title": issue_title(news), "body": _issue_body(news, subject)}
        made = self._api.send("POST", self._issues_path, content)
        own = _Issue(made["number"], made["html_url"], subject)
        first = self._find(news, history, tip) or own
        if first.number < own.number:  # Another machine was a moment faster.
            closing_edit = {"state": "closed", "body": f"Duplicate of #{first.number}"}
            self._api.send("PATCH", f"{self._issues_path}/{own.number}", closing_edit)
        return first

    def _comment_on_fix(self, issue: _Issue, news: News) -> str:
        thread = IssueThread(self._api, self._repository, issue.number)
        if thread.anyone_wrote("fixed"):  # Another target has seen the fix, perhaps with another token.
            return issue.url
        return thread.write("fixed", render_line(headline(news))).url

    def _find(self, news: News, history: Repository, tip: str) -> _Issue | None:
        """Return the oldest issue about the same culprit, or None if there is none."""
        wanted = _subject_of(news, history)
        matches = []
        for issue in self._list_ours(_earliest_issue_date(history, news.commits[0])):
            if issue.subject.kind != wanted.kind:
                continue
            shares_a_commit = not set(wanted.commits).isdisjoint(issue.subject.commits)
            is_alike = not set(wanted.likeness).isdisjoint(issue.subject.likeness)
            if shares_a_commit or (is_alike and _was_rebased(issue.subject, news, history, tip)):
                matches.append(issue)
        return min(matches, key=lambda issue: issue.number, default=None)

    def _list_ours(self, since: datetime) -> list[_Issue]:
        """Return the issues with our marker, open or closed. A stranger's marker counts for nothing."""
        ours = []
        for issue in self._api.linked_items(
            self._issues_path, state="all", since=f"{since:%Y-%m-%dT%H:%M:%SZ}"
        ):
            marked = _ISSUE_MARKER.match(issue.get("body") or "")
            if marked and self._is_trusted(issue):
                subject = _Subject(marked[1], marked[2].split(), marked[3].split())
                ours.append(_Issue(issue["number"], issue["html_url"], subject))
        return ours

    def _is_trusted(self, issue: dict[str, Any]) -> bool:
        author = issue.get("user") or {}
        login = author.get("login", "")
        if login.endswith("[bot]") or login == self._login:
            return True
        return issue.get("author_association") in _TRUSTED_ROLES


def connect_tracker(name: str) -> Tracker:
    """Return the tracker that --issues names.

    A wrong name or token is refused now, not with the first slowdown. A server that is down can wait.
    """
    api = GitHubClient(read_token(*TOKENS))
    name = parse_repository(name.strip())
    try:
        repository = api.get(f"/repos/{name}", attempts=1)
    except ApiError as error:
        if error.refused:
            raise BadInput(
                f"Cannot open issues in {name}: {error} Check the name and GITHUB_TOKEN."
            ) from error
        return Tracker(api, name)
    if not repository.get("has_issues", True):
        raise BadInput(f"{name} has its issues turned off. Turn them on, or name another repository.")
    if repository.get("archived"):
        raise BadInput(f"{name} is archived, so no issue can be opened in it. Name another repository.")
    return Tracker(api, repository.get("full_name") or name)  # It may have been renamed.


def _subject_of(news: News, history: Repository) -> _Subject:
    commits = [sha[:_HASH_DIGITS] for sha in news.commits]
    if news.kind == "slide":
        return _Subject("slide", commits, [])
    hashes = [each[:_HASH_DIGITS] for each in likeness(history, news.commits[-1])]
    return _Subject("failure" if news.result.seeks_symptom else "slowdown", commits, hashes)


def _issue_body(news: News, subject: _Subject) -> str:
    head = marker(f"{subject.kind} {' '.join(subject.commits)} like {' '.join(subject.likeness)}")
    report = render_markdown(news.result, limit=_MAX_REPORT_BYTES, chart=True)
    hint = "Its page of trends tells which other targets and workloads have it."
    origin = render_line(["`perfbisect watch` saw it first on ", literal(news.series), f". {hint}"])
    return f"{head}\n{report}\n{origin}"


def _was_rebased(earlier: _Subject, news: News, history: Repository, tip: str) -> bool:
    """Tell whether the news' culprit has replaced an earlier, like one, and has not landed a second time."""
    earlier_commit = history.find_commit(earlier.commits[-1])
    if earlier_commit and history.is_ancestor(earlier_commit, tip):
        return False
    culprit = news.commits[-1]
    return not first_landing(history, history.parents(culprit)[0], culprit)


def _earliest_issue_date(history: Repository, commit: str) -> datetime:
    """Return a time before any issue about a commit. It goes by the author's date, which a rebase keeps."""
    timestamp = 0
    if history.find_commit(commit):
        timestamp = int(history.git("log", "-1", "--format=%at", commit, "--") or 0)
    return min(datetime.fromtimestamp(timestamp, UTC), datetime.now(UTC)) - _CLOCK_MARGIN


def schedule_passes(config: Config) -> str:
    """Give the scheduled workflow a job for each target. Return a line for the job's log."""
    targets = require_served_targets(config)
    set_output("matrix", job_matrix(targets, config, config.github.budget))
    return f"The branch is watched on {', '.join(targets)}."


def announce_news(config: Config) -> str:
    """Post the news in the runners' uploads, and return the lines for the job's log.

    Each upload repeats its recent news, so what one night fails to post goes out on the next.
    """
    run = WorkflowRun.current()
    tracker = Tracker(run.api, run.repository)
    jobs = run.jobs()
    uploads = run.uploads()
    log = []
    failures = []
    with closing(open_history(config, run.repository, None)) as history:
        tip = find_branch(history, config.watch.branch).tip
        for target in require_served_targets(config):
            upload = uploads.get(f"perfbisect-{target}")
            if upload is None:
                log.append(_warn(f"{target} uploaded nothing. Its next pass covers these commits."))
                continue
            try:
                result, _ = read_upload(run, jobs.get(f"watch {target}"), upload)
                if left_open := _commits_left_open(result, tip):
                    log.append(_warn(f"{target} has not judged {left_open}. Its report.md says why."))
                for news in _checked_news(result, target, config, history, tip):
                    if url := tracker.post(news, history, tip):
                        log.append(url)
            except UploadRefused as refusal:
                failures.append(f"The upload of {target} was refused: {refusal}.")
            except PerfbisectError as error:
                failures.append(f"{target}: {error}")
    if failures:
        raise PerfbisectError("\n".join(failures + log))
    return "\n".join(log) or "There is no news."


def _warn(text: str) -> str:
    """Put a warning on the run's page, since nobody reads the log of a job that has passed.

    Return the line that makes it an annotation too.
    """
    add_to_summary(f"{text}\n")
    return f"::warning::{text}"


def _commits_left_open(uploaded: Result, tip: str) -> str | None:
    """Name the commits that a pass did not judge. Nothing but hashes is taken from the upload."""
    spans = []
    for target in uploaded.targets:
        for span in target.remaining:
            name = f"{span.good[:9]}..{span.bad[:9]}"
            if re.fullmatch(r"[0-9a-f]{9}\.\.[0-9a-f]{9}", name):
                spans.append(name)
    if spans:
        return ", ".join(list(dict.fromkeys(spans))[:_MOST_SPANS])
    if uploaded.exit_code() or uploaded.notices:
        return f"all commits up to {tip[:9]}"
    return None


def _checked_news(uploaded: Result, target: str, config: Config, history: Repository, tip: str) -> list[News]:
    """Return the news in an upload that may be posted, with our own links, subjects and command."""
    workloads = {series_name(target, name): table for name, table in config.watch.workloads.items()}
    if not workloads:
        workloads = {target: WatchedWorkload()}
    candidates = [news for news in uploaded.news or [] if news.kind != "speedup"]
    checked = []
    for news in candidates[-_MOST_NEWS:]:
        result = news.result
        if not news.commits:
            raise UploadRefused("its news names no commit")
        check_hashes([result.good, result.bad, *news.commits])
        if news.series not in workloads:
            continue  # The config has changed since.
        if not (is_on(history, result.good, tip) and is_on(history, result.bad, tip)):
            continue  # A force push has taken those commits away.
        check_news(news, target, history)
        words = ["perfbisect", result.good[:12], result.bad[:12], "--target", target]
        workload = workloads[news.series]
        if result.seeks_symptom:
            words += ["--find", result.find]
            workload = workload.model_copy(update={"metric": None})
        result.targets[0].next_command = None
        own_facts = {
            "repo": history.name,
            "web_url": history.web_url,
            "upstream_web_url": UPSTREAM.home_url,
            "commits": result.commits | describe_culprits(result, history),
            "command": shown_command([*words, *workload.words()]),
        }
        result = result.model_copy(update=own_facts)
        check_renders(result)
        checked.append(news.model_copy(update={"result": result}))
    return checked
