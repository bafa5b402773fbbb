"""What a runner uploaded. It has run other people's code, so nothing in it is taken on trust."""

import hashlib
import io
import re
import zipfile
import zlib
from collections.abc import Iterator

from perfbisect.git.naming import Naming, describe
from perfbisect.git.repository import Repository
from perfbisect.github.plan import JobPlan
from perfbisect.result import Commit, Finding, Result, TargetResult, with_upstream

MAX_UPLOAD = 100 * 1024 * 1024
MAX_RESULT = 32 * 1024 * 1024
# More than a real result of that size has. Each tiny, wrong value would cost a kilobyte to complain of.
MAX_OBJECTS, MAX_VALUES = 100_000, 1_000_000


class Refused(Exception):
    """Says why, in words of our own: nothing of the upload is repeated."""


def receipt(result_json: bytes) -> str:
    """A line for the job's log. Any job of a run can replace any artifact, but can write only its own log."""
    return f"perfbisect wrote result.json with the SHA-256 {hashlib.sha256(result_json).hexdigest()}"


def unpack_result(archive: bytes) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
            entry = zipped.getinfo("result.json")
            # The other methods unpack without a bound.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile
            with zipped.open(entry) as file:
                text = file.read(MAX_RESULT + 1)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError) as error:
        raise Refused("it holds no valid result.json") from error
    if len(text) > MAX_RESULT:
        raise Refused(f"result.json is over {MAX_RESULT >> 20} MiB")
    return text


def parse_result(text: bytes) -> Result:
    if text.count(b"{") > MAX_OBJECTS or text.count(b",") > MAX_VALUES:
        raise Refused("result.json holds too many values")
    try:
        return Result.model_validate_json(text)
    except ValueError as error:
        raise Refused("it holds no valid result.json") from error


def check_result(result: Result, plan: JobPlan, target: str, history: Repository) -> None:
    question = {"format", "kind", "find", "bad", *["good"] * (not plan.looks_back)}
    names = [each.name for each in result.targets]
    if names != [target] or result.model_dump(include=question) != plan.result([]).model_dump(
        include=question
    ):
        raise Refused("it answers another question than the one asked")
    if result.targets[0].look_back and not plan.looks_back:
        raise Refused("it answers another question than the one asked")
    check_findings(result, plan.good, plan.bad, history)


def check_findings(result: Result, good: str, bad: str, history: Repository) -> None:
    (outcome,) = result.targets
    findings = list(with_upstream(outcome.findings))
    if not all(
        re.fullmatch("[0-9a-f]{40}", sha) for sha in (*result.commits, *_mentioned(outcome, findings))
    ):
        raise Refused("it names a commit by something other than its hash")
    blamed = {sha for finding in findings for sha in (*finding.commits, *finding.merges)}
    if not blamed <= set(history.git("rev-list", bad, f"^{good}", "--").split()):
        raise Refused("it names a commit outside the range")
    whole = all(len(f.commits) == 1 if f.kind == "commit" else f.commits for f in findings)
    if not whole or (outcome.verdict in ("culprit", "range") and not findings):
        raise Refused("its verdict and its findings disagree")


def name_culprits(result: Result, history: Repository) -> dict[str, Commit]:
    """The blamed commits with the subject and pull request that our own clone has for them."""
    findings = with_upstream(result.targets[0].findings)
    named = {}
    for sha, parent in {finding.commits[-1]: finding.parent for finding in findings}.items():
        label = result.commits[sha].label if sha in result.commits else None
        own = parent if parent in history.parents(sha) else None
        named[sha] = describe(history, sha, Naming(), own).model_copy(update={"label": label})
    return named


def _mentioned(outcome: TargetResult, findings: list[Finding]) -> Iterator[str]:
    """Commits that may lie outside the range, such as a parent or the branch's tip."""
    yield from (probe.commit for probe in outcome.probes)
    yield from (sha for span in outcome.remaining for sha in (span.good, span.bad))
    yield from (sha for dip in outcome.dips for sha in (dip.first_seen, dip.gone_by))
    yield from (step.commit for step in outcome.dismissed)
    yield from (older.commit for older in (outcome.look_back.tried if outcome.look_back else ()))
    for finding in findings:
        yield from filter(None, (finding.parent, finding.first_landing, *finding.unmeasured_rewrites))
        if why := finding.explanation:
            checks = (why.same_output, why.revert, why.tip, why.lines)
            yield from (check.commit for check in checks if check and check.commit)
