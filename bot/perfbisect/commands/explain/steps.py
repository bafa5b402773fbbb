"""Which questions are asked about a culprit, and in what order. None of them can harm the verdict."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from perfbisect.commands.explain.affected import other_metrics, other_target
from perfbisect.commands.explain.benchmark import benchmark_changed
from perfbisect.commands.explain.culprit import Culprit, reason_for
from perfbisect.commands.explain.defaults import changed_defaults
from perfbisect.commands.explain.lines import responsible_lines
from perfbisect.commands.explain.output import compare_outputs, same_output
from perfbisect.commands.explain.profile import Side, profile_culprit, profile_widest
from perfbisect.commands.explain.undo import branch_tip, revert
from perfbisect.commands.run import Run
from perfbisect.errors import BadInput
from perfbisect.measure.runner import Runner
from perfbisect.result import Check, Doubt, Explanation, TargetResult, carriers


def always(run: Run, culprit: Culprit, runners: Sequence[Runner]) -> None:
    """What needs little or no compiling."""
    culprit.runner.progress.step = "explain"
    questions: dict[str, Callable[[], object]] = {
        "The benchmark's own source": lambda: benchmark_changed(culprit),
        "The profile": lambda: profile_culprit(run, culprit),
        "Changed defaults": lambda: changed_defaults(run, culprit),
        "Other metrics": lambda: other_metrics(run, culprit),
    }
    for other in runners:
        if other is not culprit.runner and culprit.runner in runners:
            questions[f"Target {other.progress.name}"] = partial(other_target, run, culprit, other)
    for subject, ask in questions.items():
        try:
            ask()
        except Exception as error:
            culprit.note(f"{subject} could not be checked: {reason_for(error)}.")


def on_request(run: Run, culprit: Culprit) -> None:
    """What --explain adds. The lines come last, as they can use up any budget."""
    with _shared_by_findings(culprit) as explanation:
        _ask_about(run, culprit, explanation)


def _ask_about(run: Run, culprit: Culprit, explanation: Explanation) -> None:
    explanation.same_output = _answer("The outputs were not compared", lambda: same_output(run, culprit))
    if culprit.runner.builder.source.is_published:
        summary = "The revert, the branch tip and the lines were not measured: they need source builds."
        explanation.revert = explanation.tip = explanation.lines = Check(status="unknown", summary=summary)
        return
    explanation.revert = _answer("The revert was not measured", lambda: revert(run, culprit))
    explanation.tip = _answer("The branch tip cannot be compared", lambda: branch_tip(run, culprit))
    _add_lines(run, culprit, explanation)


def explain_change(run: Run, runner: Runner, culprit: Culprit | None, found: TargetResult) -> None:
    """Of a check. Its output matters even if it is not slower: it may be fast because it is wrong."""
    if culprit:
        always(run, culprit, [])
    else:
        runner.progress.step, sides = "explain", [Side(runner, sha) for sha in run.commits.line]
        as_given = [each for each in found.metrics if not run.request.options.sweep]
        found.explanation = profile_widest(run, sides, as_given)
    if not run.request.options.explain:
        return
    ends = {"base": run.commits.good, "change": run.commits.bad}
    outputs = partial(compare_outputs, run, runner, run.commits, ends, "base" if culprit else None)
    try:
        same = outputs()
    except Exception as error:
        same = Check(status="unknown", summary=f"The outputs were not compared: {reason_for(error)}.")
        if not isinstance(error, BadInput):  # which says that the project has no way to compare them
            found.doubts.append(Doubt(kind="output", summary=same.summary))
    if not culprit:
        found.same_output = same
        return
    with _shared_by_findings(culprit) as explanation:
        explanation.same_output = same
        _add_lines(run, culprit, explanation)


@contextmanager
def _shared_by_findings(culprit: Culprit) -> Iterator[Explanation]:
    """Each finding gets what was answered, even after an interruption, and keeps its own profile."""
    shared = Explanation()
    try:
        yield shared
    finally:
        holders = len(carriers(culprit.findings, sum(1 + hunk.diff.count("\n") for hunk in shared.hunks)))
        for place, finding in enumerate(culprit.findings):
            own = finding.explanation or Explanation()
            hunks = shared.hunks if place < holders else []
            finding.explanation = shared.model_copy(
                update={"profile": own.profile, "kernels": own.kernels, "hunks": hunks}
            )


def _add_lines(run: Run, culprit: Culprit, explanation: Explanation) -> None:
    lines = partial(responsible_lines, run, culprit, explanation)
    explanation.lines = _answer("The lines were not narrowed", lines)


def _answer(otherwise: str, ask: Callable[[], Check]) -> Check:
    try:
        return ask()
    except Exception as error:
        return Check(status="unknown", summary=f"{otherwise}: {reason_for(error)}.")
