"""Read and check what a runner has uploaded. It has run other people's code, so nothing is taken on trust."""

import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from datetime import timedelta

from perfbisect.git.naming import Naming, describe
from perfbisect.git.repository import Repository
from perfbisect.github.actions import Job, Upload, WorkflowRun
from perfbisect.github.plan import JobPlan
from perfbisect.github_client import ApiError
from perfbisect.report.files import parse_result
from perfbisect.report.markdown import render_markdown
from perfbisect.result import Commit, Finding, News, Result, TargetResult, with_upstream
from perfbisect.system.files import TooLarge, read_limited

MAX_UPLOAD = 100 * 1024 * 1024
MAX_RESULT = 32 * 1024 * 1024
# No real result of that size has so many. Each tiny, wrong value would cost a kilobyte to complain of.
MAX_OBJECTS = 100_000
MAX_VALUES = 1_000_000
_MAX_LOG = 100 * 1024 * 1024
_CLOCK_SKEW = timedelta(minutes=1)

# Each kind of news comes from a search for one of these.
_QUESTIONS_OF_NEWS = {
    "slowdown": ("slower",),
    "slide": ("slower",),
    "speedup": ("faster",),
    "failure": ("failure",),
    "fix": ("faster", "fix", "failure"),
}

_NO_VALID_RESULT = "it holds no valid result.json"
_NOT_ITS_OWN = "its own job did not write it, so another job may have replaced it"
_OTHER_QUESTION = "it answers another question than the one asked"
_INCONSISTENT = "its verdict and its findings disagree"
_UNCHECKED = "GitHub did not give this target's log, so the upload could not be matched to its job."


class UploadRefused(Exception):
    """An upload cannot be used. The text says why in words of our own, and repeats nothing of the upload."""


def receipt(result_json: bytes) -> str:
    """Return the line by which a job vouches for its result.

    Any job of a run can replace any artifact, but it can write only its own log.
    """
    return f"perfbisect wrote result.json with the SHA-256 {hashlib.sha256(result_json).hexdigest()}"


def read_upload(run: WorkflowRun, job: Job | None, upload: Upload) -> tuple[Result, list[str]]:
    """Return the result in an upload, with a notice if it could not be matched to the job that wrote it."""
    if upload.size_in_bytes > MAX_UPLOAD:
        raise UploadRefused(f"it is over {MAX_UPLOAD >> 20} MiB")
    result_json = _unpack(run.download(upload, MAX_UPLOAD))
    notices = _check_origin(run, job, upload, result_json)
    if result_json.count(b"{") > MAX_OBJECTS or result_json.count(b",") > MAX_VALUES:
        raise UploadRefused("result.json holds too many values")
    try:
        return parse_result(result_json, Result), notices
    except ValueError as error:
        raise UploadRefused(_NO_VALID_RESULT) from error


def _unpack(archive: bytes) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            entry = zipped.getinfo("result.json")
            # The other methods unpack without a bound.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise UploadRefused(_NO_VALID_RESULT)
            with zipped.open(entry) as file:
                return read_limited(file, MAX_RESULT)
    except TooLarge as error:
        raise UploadRefused(f"result.json is over {MAX_RESULT >> 20} MiB") from error
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError) as error:
        raise UploadRefused(_NO_VALID_RESULT) from error


def _check_origin(run: WorkflowRun, job: Job | None, upload: Upload, result_json: bytes) -> list[str]:
    """Refuse a result that the job did not write. Return a notice if that cannot be told."""
    if job is None:
        return [_UNCHECKED]
    if upload.created_at and job.completed_at and upload.created_at > job.completed_at + _CLOCK_SKEW:
        raise UploadRefused(_NOT_ITS_OWN)
    try:
        log = run.log(job, _MAX_LOG)
    except ApiError:
        return [_UNCHECKED]
    if receipt(result_json).encode() not in log:
        raise UploadRefused(_NOT_ITS_OWN)
    return []


def check_result(result: Result, plan: JobPlan, target: str, history: Repository) -> None:
    """Refuse a result unless it answers the plan's question for this target, and for no other."""
    question = {"format", "kind", "find", "bad"}
    if not plan.looks_back:
        question.add("good")
    if result.model_dump(include=question) != plan.result([]).model_dump(include=question):
        raise UploadRefused(_OTHER_QUESTION)
    outcome = _only_target(result, target)
    if outcome.look_back and not plan.looks_back:
        raise UploadRefused(_OTHER_QUESTION)
    _check_findings(result, plan.good, plan.bad, history)
    check_renders(result)


def check_news(news: News, target: str, history: Repository) -> None:
    """Refuse a watch's news unless its own bisect, on this target, bears it out."""
    result = news.result
    outcome = _only_target(result, target)
    if result.kind != "bisect" or result.find not in _QUESTIONS_OF_NEWS[news.kind]:
        raise UploadRefused(_OTHER_QUESTION)
    _check_findings(result, result.good, result.bad, history)
    evidence = outcome.metrics if news.kind == "slide" else outcome.findings
    # A failure may go away with no commit.
    if not evidence and not (news.kind == "fix" and result.seeks_symptom):
        raise UploadRefused(_INCONSISTENT)
    if news.kind in ("slowdown", "failure") and news.commits != outcome.findings[0].commits:
        raise UploadRefused(_INCONSISTENT)
    # The news of a fix names the older culprit, which lies before the range.
    revisions = [result.bad] if news.kind == "fix" else [result.bad, f"^{result.good}"]
    if not set(news.commits) <= set(history.git("rev-list", *revisions, "--").split()):
        raise UploadRefused(_INCONSISTENT)


def check_hashes(commits: Iterable[str]) -> None:
    """Refuse anything but full hashes, since these names go into git's arguments and into links."""
    if not all(re.fullmatch("[0-9a-f]{40}", commit) for commit in commits):
        raise UploadRefused("it names a commit by something other than its hash")


def check_renders(result: Result) -> None:
    """Refuse figures that fit the schema but make no sense, so that they cost no other target its report."""
    try:
        render_markdown(result, chart=True)
    except (ArithmeticError, LookupError, ValueError) as error:
        raise UploadRefused("its figures make no sense") from error


def describe_culprits(result: Result, history: Repository) -> dict[str, Commit]:
    """Return the blamed commits, with the subject and the pull request that our own clone has for them."""
    findings = with_upstream(result.targets[0].findings)
    parents = {finding.commits[-1]: finding.parent for finding in findings}
    described = {}
    for sha, claimed_parent in parents.items():
        label = result.commits[sha].label if sha in result.commits else None
        parent = claimed_parent if claimed_parent in history.parents(sha) else None
        described[sha] = describe(history, sha, Naming(), parent).model_copy(update={"label": label})
    return described


def _only_target(result: Result, name: str) -> TargetResult:
    if [target.name for target in result.targets] != [name]:
        raise UploadRefused(_OTHER_QUESTION)
    return result.targets[0]


def _check_findings(result: Result, good: str, bad: str, history: Repository) -> None:
    outcome = result.targets[0]
    findings = list(with_upstream(outcome.findings))
    check_hashes([*result.commits, *_mentioned_commits(outcome, findings)])
    in_range = set(history.git("rev-list", bad, f"^{good}", "--").split())
    for finding in findings:
        if not in_range.issuperset([*finding.commits, *finding.merges]):
            raise UploadRefused("it names a commit outside the range")
        if not finding.commits or (finding.kind == "commit" and len(finding.commits) > 1):
            raise UploadRefused(_INCONSISTENT)
        if bool(finding.symptom) != result.seeks_symptom:
            raise UploadRefused(_INCONSISTENT)
    if outcome.verdict in ("culprit", "range") and not findings:
        raise UploadRefused(_INCONSISTENT)


def _mentioned_commits(outcome: TargetResult, findings: list[Finding]) -> Iterator[str]:
    """Yield the commits that may lie outside the range, such as a parent or the branch's tip."""
    for probe in outcome.probes:
        yield probe.commit
    if outcome.cheaper:
        for probe in outcome.cheaper.probes:
            yield probe.commit
    for span in outcome.remaining:
        yield from (span.good, span.bad)
    for dip in outcome.dips:
        yield from (dip.first_seen, dip.gone_by)
    for step in outcome.dismissed:
        yield step.commit
    if outcome.look_back:
        for older in outcome.look_back.tried:
            yield older.commit
    for finding in findings:
        yield from filter(None, (finding.parent, finding.first_landing, *finding.unmeasured_rewrites))
        if explanation := finding.explanation:
            for check in (explanation.same_output, explanation.revert, explanation.tip, explanation.lines):
                if check and check.commit:
                    yield check.commit
