"""Find the stored runs, for the commands `runs`, `report` and `resume`."""

import json
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel, Field
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from perfbisect.cli.console import WIDTH, printable
from perfbisect.cli.delivery import deliver, deliver_file
from perfbisect.cli.out_folder import check_out_folder
from perfbisect.errors import BadInput
from perfbisect.journal.journal import Journal, StoredRun
from perfbisect.options import Options
from perfbisect.quantities import plural
from perfbisect.report.answer import steps_across, upstream_steps
from perfbisect.report.document import MAX_NAME, one_line
from perfbisect.report.files import read_result
from perfbisect.report.phrases import CommitNames, figure, has_moved, size_of, unit_of
from perfbisect.result import Change, Finding, Model, Result, magnitude
from perfbisect.system.home import run_folder
from perfbisect.system.secrets import hide_within, note_secrets

LAST = "last"
# These stand in place of a verdict for a run that has no result, or a damaged one.
_UNFINISHED = "unfinished"
_UNREADABLE = "unreadable"
_LABEL_WIDTH = 12
_MOST_CHANGES = 3
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")


def find_run(name: str) -> StoredRun:
    """Return the stored run that the user has named, or raise `BadInput`."""
    runs = _stored_runs()
    run_id = resolve_run_id(name, runs)
    return next(run for run in runs if run.id == run_id)


def resolve_run_id(name: str, runs: Sequence[StoredRun], more_ids: Sequence[str] = ()) -> str:
    """Return the one id that a name stands for. The name is an id, the start of one, or `last`."""
    matches = _matching_ids(name, runs, more_ids)
    if len(matches) == 1:
        return matches.pop()
    if name.strip().lower() == LAST:
        raise BadInput("There are no runs yet.")
    if not matches and name.startswith("watch-") and run_folder(name).is_dir():
        raise BadInput(
            f"{name} is a watch, whose reports are in {run_folder(name)}. `perfbisect watch` goes on with it."
        )
    raise BadInput(
        f"{len(matches) or 'No'} runs match {name!r}. `perfbisect runs` lists their ids, "
        f"and `{LAST}` is the latest."
    )


def _matching_ids(name: str, runs: Sequence[StoredRun], more_ids: Sequence[str] = ()) -> set[str]:
    typed = name.strip().lower()
    ids = [run.id for run in runs]
    if not typed:
        return set()
    if typed == LAST:
        return set(ids[-1:])
    return {run_id for run_id in (*ids, *more_ids) if run_id.startswith(typed)}


def _stored_runs() -> list[StoredRun]:
    with closing(Journal()) as journal:
        return journal.runs()


def _stored_result(run: StoredRun) -> Result | None:
    """Return the result of a stored run, or None if it has none yet or a damaged one."""
    try:
        result = Result.model_validate_json(run.result or "")
    except ValueError:
        return None
    _note_secrets_in(result)
    return result


def _note_secrets_in(result: Result) -> None:
    """Note the secrets in a result's commands, which earlier versions of perfbisect did not hide."""
    note_secrets([result.command, [target.workload for target in result.targets]])


def report_again(name: str, options: Options) -> int:
    """Deliver the result of a stored run, or the one in a result.json, without measuring anything."""
    check_out_folder(options.out)
    result, file = _find_result(name)
    _note_secrets_in(result)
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


def _find_result(name: str) -> tuple[Result, Path | None]:
    """Return the result of a run or in a file. The file comes with it, unless a stored run has the same."""
    runs = _stored_runs()
    file = Path(name) / "result.json" if Path(name).is_dir() else Path(name)
    if name and not _matching_ids(name, runs) and file.is_file():
        result = read_result(file)
        if any(run.id == result.run and _stored_result(run) == result for run in runs):
            return result, None
        return result, file
    run = find_run(name)
    if stored := _stored_result(run):
        return stored, None
    state = "a damaged result" if run.result else "no result yet"
    message = f"Run {run.id} has {state}. `perfbisect resume {run.id}` goes on."
    if run.folder:
        message += f" In {run.folder}, with *** for any secret, it was: {run.command}"
    raise BadInput(message)


def words_to_resume(run: StoredRun) -> list[str]:
    """Return the words after `perfbisect` that go on with a run. Raise `BadInput` if they were not kept."""
    if not run.command:
        raise BadInput(f"The release that began run {run.id} did not keep its command. Give that again.")
    if not run.folder:
        # The first version kept no folder, and only the command of its report, which names no local path.
        result = _stored_result(run)
        if result and result.exit_code() == 0:
            return ["report", run.id]
        if not (result and _finds_its_repository(run.command, result.repo)):
            raise BadInput(
                f"The release that began run {run.id} did not keep its command whole, nor its folder. "
                f"Give it again. Without local paths, it was: {run.command}"
            )
    if "***" in run.command:
        where = f" in {run.folder}" if run.folder else ""
        raise BadInput(
            f"Run {run.id} had a secret, which was not kept. Put it in place of ***{where}: {run.command}"
        )
    if run.folder and not Path(run.folder).is_dir():
        raise BadInput(f"The folder of run {run.id}, {run.folder}, is gone. Its command was: {run.command}")
    return shlex.split(run.command)[1:]


def _finds_its_repository(command: str, name: str) -> bool:
    """Tell whether the command has the repository's URL, or we are in a clone of that name."""
    if "--repo" in shlex.split(command):
        return True
    folders = (Path.cwd(), *Path.cwd().parents)
    return any(folder.name == name and (folder / ".git").exists() for folder in folders)


class NamedCommit(BaseModel):
    sha: str
    label: str | None
    subject: str


class TargetChange(Change):
    target: str
    clear: bool  # The change is beyond the noise, and beyond min_effect.


class StepSummary(BaseModel):
    kind: str
    commits: list[NamedCommit]
    targets: list[str]
    changes: list[TargetChange]  # These were measured on the first of the targets.
    upstream: list["StepSummary"]
    symptom: str | None = None  # This line tells of a failure or an output, in place of any changes.


class RemainingSpan(BaseModel):
    good: NamedCommit
    bad: NamedCommit


class RunSummary(BaseModel):
    """A stored run in brief, as `runs --json` prints it. Fields may be added, never renamed or removed."""

    run: str
    at: str
    verdict: str
    title: str
    command: str | None
    folder: str | None
    culprits: list[StepSummary] = Field(default_factory=list)
    changes: list[TargetChange] = Field(default_factory=list)  # These compare the two ends.
    models: list[Model] = Field(default_factory=list)
    remaining: list[RemainingSpan] = Field(default_factory=list)
    errors: dict[str, str] = Field(default_factory=dict)  # The keys are targets.


def list_runs(options: Options) -> int:
    """Print a summary of each stored run, oldest first."""
    summaries = [_summarize(run) for run in _stored_runs()]
    if options.json:
        print(json.dumps([summary.model_dump() for summary in summaries], indent=2))
    elif summaries:
        for summary in summaries:
            print("\n".join(_summary_lines(summary)))
    else:
        print("There are no runs yet.")
    return 0


def _summarize(run: StoredRun) -> RunSummary:
    note_secrets(run.command)
    verdict = _UNREADABLE if run.result else _UNFINISHED
    summary = RunSummary(
        run=run.id, at=run.at, verdict=verdict, title=run.title, command=run.command, folder=run.folder
    )
    if result := _stored_result(run):
        _add_result(summary, result)
    return hide_within(summary)


def _add_result(summary: RunSummary, result: Result) -> None:
    summary.verdict = ", ".join(target.verdict for target in result.targets)
    summary.culprits = [_summarize_step(step, targets, result) for step, targets in steps_across(result)]
    for news in result.news or ():
        if news.kind == "failure":
            steps = steps_across(news.result)
            summary.culprits += [_summarize_step(step, targets, news.result) for step, targets in steps]
    for target in result.targets:
        summary.changes += _target_changes(target.metrics, target.name, result)
        if target.model and target.model not in summary.models:
            summary.models.append(target.model)
        for span in target.remaining:
            open_span = RemainingSpan(
                good=_named_commit(span.good, result), bad=_named_commit(span.bad, result)
            )
            if open_span not in summary.remaining:
                summary.remaining.append(open_span)
        if target.error:
            summary.errors[target.name] = target.error.strip().partition("\n")[0]


def _summarize_step(findings: list[Finding], targets: list[str], result: Result) -> StepSummary:
    symptom = findings[0].symptom
    return StepSummary(
        kind=findings[0].kind,
        commits=[_named_commit(sha, result) for sha in findings[0].commits],
        targets=targets,
        changes=[] if symptom else _target_changes(findings, targets[0], result),
        upstream=[_summarize_step(step, targets[:1], result) for step in upstream_steps(findings)],
        symptom=symptom.summary if symptom else None,
    )


def _target_changes(changes: Sequence[Change], target: str, result: Result) -> list[TargetChange]:
    fields = set(Change.model_fields)
    return [
        TargetChange(**change.model_dump(include=fields), target=target, clear=has_moved(change, result))
        for change in changes
    ]


def _named_commit(sha: str, result: Result) -> NamedCommit:
    commit = CommitNames(result).commit(sha)
    return NamedCommit(sha=sha, label=commit.label, subject=commit.subject)


def _summary_lines(run: RunSummary) -> Iterator[str]:
    yield from _heading_lines(run)
    for label, text in _rows(run):
        yield from _labelled(label, _wrapped(text, WIDTH - _LABEL_WIDTH))
    if run.command:
        yield from _labelled("command", _command_lines(run.command))
    if run.folder:
        yield from _labelled("folder", _wrapped(run.folder, WIDTH - _LABEL_WIDTH))


def _heading_lines(run: RunSummary) -> Iterator[str]:
    """Yield the first line, whose columns programs read, and below it what does not fit of the title."""
    columns = f"{run.run}  {run.at}  {run.verdict:14}  "
    title = one_line(run.title)
    fitting = ""
    for start in (title, title.partition(" in ")[0], title.partition(" ")[0]):
        if cell_len(columns + start) <= WIDTH:
            fitting = start
            break
    yield (columns + fitting).rstrip()
    if rest := title.removeprefix(fitting).strip():
        for line in _wrapped(rest, WIDTH - 2):
            yield f"  {line}"


def _rows(run: RunSummary) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each row about a run's result."""
    has_several_targets = "," in run.verdict
    for step in run.culprits:
        yield ("culprit" if step.kind == "commit" else "range"), _step_text(step)
        for upstream_step in step.upstream:
            yield "upstream", _step_text(upstream_step)
        if step.symptom:
            yield "symptom", one_line(step.symptom, MAX_NAME)
        yield from _change_rows(step.changes, with_target=has_several_targets)
        if len(step.targets) > 1:
            yield "also on", ", ".join(step.targets[1:])
    if not run.culprits:
        yield from _change_rows(run.changes, with_target=has_several_targets)
    for span in run.remaining:
        yield "open", f"between {_commit_text(span.good)} and {_commit_text(span.bad)}"
    for target, error in run.errors.items():
        prefix = f"{target}: " if has_several_targets else ""
        yield "error", prefix + one_line(error, MAX_NAME)
    for model in run.models:
        yield "model", _model_text(model)
    if run.verdict in (_UNFINISHED, _UNREADABLE):
        state = "none yet" if run.verdict == _UNFINISHED else "damaged"
        command = f"`perfbisect resume {run.run}`" if run.command else "the same command"
        yield "result", f"{state}; {command} goes on"


def _step_text(step: StepSummary) -> str:
    first = step.commits[0]
    if step.kind == "commit":
        return f"{_commit_text(first)} {one_line(first.subject, MAX_NAME)}"
    count = plural(len(step.commits), "commit")
    return f"one of {count}, {_commit_text(first)} to {_commit_text(step.commits[-1])}"


def _commit_text(commit: NamedCommit) -> str:
    if commit.label:
        return f"{commit.label} {commit.sha[:9]}"
    return commit.sha[:9]


def _model_text(model: Model) -> str:
    if model.twin:
        return f"{model.name} (twin)"
    if model.generated:
        return f"{model.name} (generated)"
    return model.name


def _change_rows(changes: list[TargetChange], *, with_target: bool) -> Iterator[tuple[str, str]]:
    """Yield the largest changes. Unclear ones are shown only if none is clear."""
    clear = [change for change in changes if change.clear]
    ordered = sorted(clear or changes, key=magnitude, reverse=True)
    label = "change"
    for change in ordered[:_MOST_CHANGES]:
        yield label, _change_text(change, with_target=with_target)
        label = ""
    if len(ordered) > _MOST_CHANGES:
        yield "", f"and {len(ordered) - _MOST_CHANGES} more"


def _change_text(change: TargetChange, *, with_target: bool) -> str:
    text = f"{change.metric} {figure(change.before)} → {figure(change.after)}{unit_of(change)}"
    if change.clear:
        text += f" ({size_of(change)})"
    else:
        text += f" ({size_of(change)}, no clear change)"
    if change.before_target:
        text += f" on {change.target} against {change.before_target}"
    elif with_target:
        text += f" on {change.target}"
    if change.setting:
        text += f" with {change.setting}"
    return text


def _labelled(label: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield f"  {label}".ljust(_LABEL_WIDTH) + line
        label = ""


def _wrapped(text: str, width: int) -> list[str]:
    """Wrap text with rich, which knows that some characters take two columns."""
    return [line.plain.rstrip() for line in Text(one_line(text)).wrap(Console(), width, overflow="fold")]


def _command_lines(command: str) -> list[str]:
    """Break a command only between words, so that a shell takes it as it is printed."""
    lines: list[str] = []
    for word in _SHELL_WORD.findall(printable(command.replace("\n", " "))):
        if lines and cell_len(f"{lines[-1]} {word} \\") <= WIDTH - _LABEL_WIDTH:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return [f"{line} \\" for line in lines[:-1]] + lines[-1:]
