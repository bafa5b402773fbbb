"""A stored run in brief: what `runs --json` prints. Fields may be added, never renamed or removed."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from perfbisect.journal.records import StoredRun
from perfbisect.report.answer import steps_across, upstream_steps
from perfbisect.report.phrases import CommitNames, has_moved
from perfbisect.result import Change, Finding, Model, Result
from perfbisect.system.secrets import hide_within, note_secrets

UNFINISHED, UNREADABLE = "unfinished", "unreadable"


class NamedCommit(BaseModel):
    sha: str
    label: str | None
    subject: str


class TargetChange(Change):
    target: str
    clear: bool  # of the noise, and of min_effect


class Step(BaseModel):
    kind: str
    commits: list[NamedCommit]
    targets: list[str]
    changes: list[TargetChange]
    upstream: list["Step"]


class OpenSpan(BaseModel):
    good: NamedCommit
    bad: NamedCommit


class RunSummary(BaseModel):
    run: str
    at: str
    verdict: str
    title: str
    command: str | None
    folder: str | None
    culprits: list[Step] = Field(default_factory=list)
    changes: list[TargetChange] = Field(default_factory=list)  # GOOD against BAD
    models: list[Model] = Field(default_factory=list)
    remaining: list[OpenSpan] = Field(default_factory=list)
    errors: dict[str, str] = Field(default_factory=dict)  # by target


def stored_result(run: StoredRun) -> Result | None:
    """None if it has none, or a damaged one. Notes its secrets, which earlier releases stored."""
    try:
        result = Result.model_validate_json(run.result or "")
    except ValueError:
        return None
    note_secrets([result.command, [target.workload for target in result.targets]])
    return result


def summarize(run: StoredRun) -> RunSummary:
    note_secrets(run.command)
    verdict = UNREADABLE if run.result else UNFINISHED
    summary = RunSummary(
        run=run.id, at=run.at, verdict=verdict, title=run.title, command=run.command, folder=run.folder
    )
    if result := stored_result(run):
        _add_result(summary, result)
    return hide_within(summary)


def _add_result(summary: RunSummary, result: Result) -> None:
    summary.verdict = ", ".join(target.verdict for target in result.targets)
    summary.culprits = [_step(step, targets, result) for step, targets in steps_across(result)]
    for target in result.targets:
        summary.changes += _changes(target.metrics, target.name, result)
        if target.model and target.model not in summary.models:
            summary.models.append(target.model)
        for span in target.remaining:
            named = OpenSpan(good=_named(span.good, result), bad=_named(span.bad, result))
            summary.remaining += [named] * (named not in summary.remaining)
        if target.error:
            summary.errors[target.name] = target.error.strip().partition("\n")[0]


def _step(findings: list[Finding], targets: list[str], result: Result) -> Step:
    """Its changes are those on the first of `targets`."""
    return Step(
        kind=findings[0].kind,
        commits=[_named(sha, result) for sha in findings[0].commits],
        targets=targets,
        changes=_changes(findings, targets[0], result),
        upstream=[_step(step, targets[:1], result) for step in upstream_steps(findings)],
    )


def _changes(changes: Sequence[Change], target: str, result: Result) -> list[TargetChange]:
    return [
        TargetChange(
            **each.model_dump(include={*Change.model_fields}), target=target, clear=has_moved(each, result)
        )
        for each in changes
    ]


def _named(sha: str, result: Result) -> NamedCommit:
    commit = CommitNames(result).commit(sha)
    return NamedCommit(sha=sha, label=commit.label, subject=commit.subject)
