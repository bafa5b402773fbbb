"""What has become of each target, merged into one result."""

from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property

from perfbisect.config import Config
from perfbisect.errors import PerfbisectError
from perfbisect.git.repository import Repository
from perfbisect.github.actions import Job, Upload, WorkflowRun
from perfbisect.github.api import ApiError
from perfbisect.github.plan import JobPlan
from perfbisect.github.trust import open_history
from perfbisect.github.uploads import (
    MAX_UPLOAD,
    Refused,
    check_result,
    name_culprits,
    parse_result,
    receipt,
    unpack_result,
)
from perfbisect.projects.llama_cpp.project import LLAMA_CPP
from perfbisect.report.markdown import render_markdown
from perfbisect.result import Result, TargetResult
from perfbisect.system.secrets import hide_within

RUNNING = "running"
WAITING = "waiting for a runner"
NO_RUNNER = "It never got a runner. Check that one with its `runs_on` labels is online."
NO_RESULT = "Its job failed and left no result. See the log."
NOT_ITS_OWN = "its own job did not write it, so another job may have replaced it"
UNCHECKED = "GitHub did not give this target's log, so the upload could not be matched to its job."
MAX_LOG = 100 * 1024 * 1024
CLOCK_SKEW = timedelta(minutes=1)


@dataclass
class Outcomes:
    plan: JobPlan
    config: Config
    run: WorkflowRun
    results: dict[str, Result] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    pending: dict[str, str] = field(default_factory=dict)

    def refresh(self, *, final: bool) -> None:
        # Jobs first: whatever had ended by then has its upload in the later list.
        jobs, uploads = self.run.jobs(), self.run.uploads()
        self.pending = {}
        for name in self.plan.targets:
            if name in self.results or name in self.failures:
                continue
            job, upload = jobs.get(f"bisect {name}"), uploads.get(f"perfbisect-{name}")
            if not final and (not job or job.status != "completed"):
                self.pending[name] = RUNNING if job and job.status == "in_progress" else WAITING
            else:
                self._settle(name, job, upload)

    def merged(self) -> Result:
        """All that is not one target's own comes from the plan, the config and our own clone."""
        plan, results = self.plan, self.results.values()
        targets = [
            self.results[name].targets[0] if name in self.results else failed(name, self.failures[name])
            for name in plan.targets
            if name not in self.pending
        ]
        merged = plan.result(targets)
        merged.min_effect = self.config.search.min_effect
        merged.notices = [*plan.notices, *(notice for result in results for notice in result.notices)]
        merged.commits = {sha: commit for result in results for sha, commit in result.commits.items()}
        for result in results:
            merged.commits |= name_culprits(result, self._history)
        merged.web_url = self._history.web_url if results else None
        merged.upstream_web_url = LLAMA_CPP.home_url
        return hide_within(merged.with_farthest_good())

    def close(self) -> None:
        if "_history" in vars(self):
            self._history.close()

    @cached_property
    def _history(self) -> Repository:
        return open_history(self.config, self.plan.repository, self.plan.pull_head)

    def _settle(self, name: str, job: Job | None, upload: Upload | None) -> None:
        cut_short = _cut_short(job, self.plan)
        ran = job and (job.runner_name or job.conclusion == "success")
        if not upload or (job and not ran):
            self.failures[name] = (cut_short or NO_RESULT) if ran else NO_RUNNER
            return
        try:
            self.results[name] = self._read(name, job, upload)
            self.results[name].targets[0].notices[:0] = [cut_short] if cut_short else []
        except Refused as refusal:
            self.failures[name] = cut_short or f"Its upload was refused: {refusal}."
        except PerfbisectError as error:
            self.failures[name] = f"Its upload could not be read; re-run the report job. {error}"

    def _read(self, name: str, job: Job | None, upload: Upload) -> Result:
        result, doubts = read_upload(self.run, job, upload)
        check_result(result, self.plan, name, self._history)
        check_renders(result)
        result.targets[0].notices[:0] = doubts
        return result


def read_upload(run: WorkflowRun, job: Job | None, upload: Upload) -> tuple[Result, list[str]]:
    """With notices. Raises `Refused` if its own job did not write it."""
    if upload.size_in_bytes > MAX_UPLOAD:
        raise Refused(f"it is over {MAX_UPLOAD >> 20} MiB")
    text = unpack_result(run.download(upload, MAX_UPLOAD))
    doubts = _check_origin(run, text, job, upload) if job else [UNCHECKED]
    return parse_result(text), doubts


def _check_origin(run: WorkflowRun, text: bytes, job: Job, upload: Upload) -> list[str]:
    if upload.created_at and job.completed_at and upload.created_at > job.completed_at + CLOCK_SKEW:
        raise Refused(NOT_ITS_OWN)
    try:
        log = run.log(job, MAX_LOG)
    except ApiError:
        return [UNCHECKED]
    if receipt(text).encode() not in log:
        raise Refused(NOT_ITS_OWN)
    return []


def failed(name: str, why: str) -> TargetResult:
    return TargetResult(name=name, verdict="error", error=why)


def check_renders(result: Result) -> None:
    """Figures that fit the schema can still make no sense, and must not cost the others their report."""
    try:
        render_markdown(result, chart=True)
    except (ArithmeticError, LookupError, ValueError) as error:
        raise Refused("its figures make no sense") from error


def _cut_short(job: Job | None, plan: JobPlan) -> str | None:
    if not job or job.conclusion not in ("cancelled", "timed_out"):
        return None
    # A job that passes timeout-minutes may be listed as cancelled.
    late = job.conclusion == "timed_out" or job.minutes >= plan.timeout_minutes
    return f"It {'timed out' if late else 'was cancelled'}. The same comment again goes on from there."
