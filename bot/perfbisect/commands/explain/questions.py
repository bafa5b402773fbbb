"""Asks the questions about a culprit, in order. One that fails says why, and never harms the verdict.

The profile and the responsible lines have modules of their own.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import PurePosixPath

from perfbisect.commands.explain.culprit import Culprit, SideFailed, cost_of, reason_for
from perfbisect.commands.explain.lines import SpeedReduction, responsible_lines
from perfbisect.commands.explain.profile import Side, profile_culprit, profile_widest
from perfbisect.commands.explain.symptom import SymptomQuestions, SymptomReduction
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds
from perfbisect.errors import BadInput, Broken, PerfbisectError
from perfbisect.events import Task
from perfbisect.git.trees import reverted
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Check, Doubt, Explanation, Remedy, TargetResult, holders_of_shared
from perfbisect.search.outputs import OutputGap, gap_between
from perfbisect.workloads.workload import converses

_ROUNDS_FOR_RESOURCES = 3  # Memory hardly varies between launches.
_MOST_OF_A_STEP = 0.5
_LEAST_TOLERANCE = 0.001  # A commit that changes the speed may well change the rounding.
_COMMAND_WORD = re.compile(r"[^\s;&|<>()'\"`=,]+")
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".rs", ".go", ".zig", ".py", ".java", ".ts")


def explain_briefly(
    run: Run, culprit: Culprit, runners: Sequence[Runner] = (), targets: Sequence[TargetResult] = ()
) -> None:
    """Ask what needs little or no compiling. `runners` and `targets` are those of the whole run."""
    if culprit.lead.symptom:
        return  # It has no time to profile, and no speed to measure.
    culprit.runner.progress.begin(Task.EXPLAIN)
    with _noting_failure(culprit, "The benchmark's own source"):
        note_changed_benchmark(culprit)
    with _noting_failure(culprit, "The profile"):
        profile_culprit(run, culprit)
    with _noting_failure(culprit, "Changed defaults"):
        _try_earlier_defaults(run, culprit)
    with _noting_failure(culprit, "Other metrics"):
        _measure_other_metrics(run, culprit)
    if culprit.runner not in runners:
        return  # It was found with a workload that the other targets do not run.
    for other in runners:
        if other is not culprit.runner:
            with _noting_failure(culprit, f"Target {other.progress.name}"):
                _measure_other_target(run, culprit, other, targets)


def explain_fully(run: Run, culprit: Culprit, asked: Runner | None = None) -> None:
    """Ask what --explain adds. The lines come last, as they can use up any budget.

    `asked` has the user's own model, where the culprit was found on a cheaper workload.
    """
    sides = {"parent": culprit.parent, "culprit": culprit.sha}
    fast_side = "parent" if culprit.goal.find == "slower" else "culprit"
    outputs = partial(_compare_outputs, run, asked or culprit.runner, culprit.commits, sides, fast_side)
    symptom = SymptomQuestions(run, culprit) if culprit.lead.symptom else None
    culprit.runner.progress.begin(Task.EXPLAIN)
    with _shared_by_findings(culprit) as explanation:
        if not symptom:
            explanation.same_output = _answer("The outputs were not compared", outputs)
        if culprit.runner.builder.source.is_published:
            summary = "The revert, the branch tip and the lines were not measured: they need source builds."
            unanswered = Check(status="unknown", summary=summary)
            explanation.revert = unanswered
            explanation.tip = unanswered
            explanation.lines = unanswered
            return
        revert = partial(_revert, run, culprit, symptom)
        explanation.revert = _answer("The revert was not measured", revert)
        tip = partial(_branch_tip, run, culprit, symptom)
        explanation.tip = _answer("The branch tip cannot be compared", tip)
        _add_lines(run, culprit, explanation, symptom)


def explain_check(run: Run, runner: Runner, culprit: Culprit | None, found: TargetResult) -> None:
    """Explain a check. Its output matters even if it is not slower: it may be fast because it is wrong."""
    options = run.request.options
    if culprit:
        explain_briefly(run, culprit)
    elif not options.sweep:
        runner.progress.begin(Task.EXPLAIN)
        found.explanation = profile_widest(
            run, [Side(runner, sha) for sha in run.commits.line], found.metrics
        )
    if not options.explain:
        return

    runner.progress.begin(Task.EXPLAIN)
    sides = {"base": run.commits.good, "change": run.commits.bad}
    try:
        same_output = _compare_outputs(run, runner, run.commits, sides, "base" if culprit else None)
    except Exception as error:
        same_output = Check(status="unknown", summary=f"The outputs were not compared: {reason_for(error)}.")
        if not isinstance(error, BadInput):  # That one says that the project has no way to compare them.
            found.doubts.append(Doubt(kind="output", summary=same_output.summary))
    if culprit:
        with _shared_by_findings(culprit) as explanation:
            explanation.same_output = same_output
            _add_lines(run, culprit, explanation)
    else:
        found.same_output = same_output


@contextmanager
def _noting_failure(culprit: Culprit, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        culprit.note(f"{subject} could not be checked: {reason_for(error)}.")


def _answer(otherwise: str, ask: Callable[[], Check]) -> Check:
    try:
        return ask()
    except Exception as error:
        return Check(status="unknown", summary=f"{otherwise}: {reason_for(error)}.")


@contextmanager
def _shared_by_findings(culprit: Culprit) -> Iterator[Explanation]:
    """Give each finding what was answered, even after an interruption. Each keeps its own profile."""
    shared = Explanation()
    try:
        yield shared
    finally:
        diff_lines = sum(1 + hunk.diff.count("\n") for hunk in shared.hunks)
        holder_count = len(holders_of_shared(culprit.findings, diff_lines))
        for place, finding in enumerate(culprit.findings):
            own = finding.explanation or Explanation()
            hunks = shared.hunks if place < holder_count else []
            finding.explanation = shared.model_copy(
                update={"profile": own.profile, "kernels": own.kernels, "hunks": hunks}
            )


def _add_lines(
    run: Run, culprit: Culprit, explanation: Explanation, symptom: SymptomQuestions | None = None
) -> None:
    def narrow() -> Check:
        reduction = SymptomReduction(run, culprit, symptom) if symptom else SpeedReduction(run, culprit)
        return responsible_lines(run, culprit, reduction, explanation)

    explanation.lines = _answer("The lines were not narrowed", narrow)


# Did the culprit change the benchmark itself?


def note_changed_benchmark(culprit: Culprit) -> None:
    """Add a note if the culprit changes the benchmark, and not only what the benchmark measures."""
    workload = culprit.runner.workload
    if culprit.lead.symptom:
        return
    if converses(workload.options) and not all(finding.is_count for finding in culprit.findings):
        return  # The server is what a conversation measures, and a time by our own clock has moved.
    command = workload.config.workload.command
    named = _paths_named_in(command, workload.options.args) if command else []
    for path in culprit.commits.repository.changed(culprit.parent, culprit.sha):
        if path.endswith(".md"):
            continue
        if path.startswith(workload.source_folders) or any(_stands_for(word, path) for word in named):
            note = f"It changes the benchmark itself (`{path}`), so what is measured may have changed."
            if converses(workload.options):
                note = f"It changes the server (`{path}`), whose own count this is. No time confirms it."
            culprit.note(note)
            return


def _paths_named_in(command: str, arguments: Sequence[str]) -> list[PurePosixPath]:
    """Return the words of a custom project's command that may name a file or a folder."""
    paths = []
    for previous, word in pairwise(["", *_COMMAND_WORD.findall(command), *arguments]):
        if previous == "-m":
            paths.append(PurePosixPath(*word.split(".")))
        elif previous != "cd" and not word.startswith("-"):
            paths.append(PurePosixPath(word.replace("\\", "/")))
    return [path for path in paths if path.name]


def _stands_for(word: PurePosixPath, changed: str) -> bool:
    """Return whether a word of the command may mean this file, which a build may have copied or compiled."""
    path = PurePosixPath(changed)
    if path.name == word.name or path.is_relative_to(word):
        return True
    return path.suffix in _SOURCE_SUFFIXES and path.stem == word.name.removesuffix(".exe")


# Did a default move, and who else is affected?


def _try_earlier_defaults(run: Run, culprit: Culprit) -> None:
    """Measure the culprit with each other value of a setting whose default moved or is new."""
    workload = culprit.runner.workload
    if not workload.model:
        return
    before, after = culprit.settings(run)
    for alternative in workload.alternatives(before, after, run.patches.tree(culprit.sha)):
        args = shlex.join(alternative.args)
        lab = culprit.lab(run, args)
        try:
            shifts = culprit.compare(lab, culprit.sha, lab.variant(culprit.sha, args=alternative.args))
        except SideFailed:
            shifts = {}
        for finding in culprit.findings:
            shift = shifts.get(finding.metric)
            recovers = -shift.change / cost_of(finding) if shift else None
            finding.remedies.append(
                Remedy(
                    setting=alternative.setting,
                    was=alternative.was,
                    now=alternative.now,
                    args=args,
                    recovers=recovers,
                )
            )


def _measure_other_metrics(run: Run, culprit: Culprit) -> None:
    """Add the metrics that the search's launches of the parent and the culprit did not give."""
    project = culprit.commits.project
    runner = culprit.runner
    measured = {change.metric for change in culprit.findings[0].metrics}
    # A lean build leaves code out, which may change its load time and memory.
    if runner.workload.model and not runner.builder.source.lean:
        runner = run.runner(project, replace(runner.workload, all_metrics=True), runner.progress)
    elif not project.needs_model or measured >= culprit.metrics:
        return
    lab = culprit.lab(run, "metrics", runner)
    shifts = culprit.compare(lab, culprit.parent, culprit.sha, _ROUNDS_FOR_RESOURCES)
    changes = culprit.speeds.on_scale(culprit.parent, culprit.sha, lab.seen.changes(shifts))
    for finding in holders_of_shared(culprit.findings, len(changes)):
        known = {change.metric for change in finding.metrics}
        finding.metrics += [change for change in changes if change.metric not in known]


def _measure_other_target(run: Run, culprit: Culprit, other: Runner, targets: Sequence[TargetResult]) -> None:
    name = other.progress.name
    other.progress.begin(Task.EXPLAIN)
    speeds = KnownSpeeds()
    for target in targets:
        if target.name == name:
            speeds.add_search(target)
    lab = culprit.lab(run, "elsewhere", other)
    shifts = culprit.compare(lab, culprit.parent, culprit.sha)
    changes = speeds.on_scale(culprit.parent, culprit.sha, lab.seen.changes(shifts))
    for finding in holders_of_shared(culprit.findings, len(changes)):
        finding.other_targets[name] = changes


# Was the fast side right?


def _compare_outputs(
    run: Run, timed: Runner, commits: CommitRange, sides: Mapping[str, str], fast_side: str | None
) -> Check:
    """Compare what two commits compute from a fixed input. `sides` has them by what they are called."""
    project = commits.project
    benchmark = timed.workload
    workload = project.check_of(benchmark)
    runner = run.runner(project, workload, timed.progress)
    question = f"output {benchmark.config.workload.check}"
    if workload.revision:
        question += f" revision {workload.revision}"
    lab = run.lab(timed, commits, [question, *sides.values()])

    def output_of(side: str) -> str:
        sha = sides[side]
        return lab.remember(sha, partial(runner.output, run.patches.tree(sha), sha))

    first, second = sides
    before = output_of(first)
    try:
        after = output_of(second)
    except Broken as failure:
        summary = f"The output differs: the {first} gives one, and the {second} fails ({failure.reason})."
        return Check(status="no", summary=summary)

    rounding = workload.allowed_rounding._replace(
        numbers=max(workload.allowed_rounding.numbers, _LEAST_TOLERANCE)
    )
    gap = gap_between([before], after, rounding)
    if not gap:
        agreement = workload.agreement(before) or f"compute the same output, within {rounding.numbers:.1%}"
        return Check(status="yes", summary=f"{first.capitalize()} and {second} {agreement}.")
    one, other = (line.replace("`", "'") for line in _first_differing_lines(gap))
    summary = f"The output differs: the {first} gives `{one}`, the {second} `{other}`."
    if fast_side:
        summary += f" The {fast_side} may be fast because it is wrong."
    return Check(status="no", summary=summary)


def _first_differing_lines(gap: OutputGap) -> tuple[str, str]:
    """Return a line of each output that shows their gap. If it lies beyond what is shown, any will do."""
    shown = [gap.lines_of(output).split("\n") for output in (gap.good, gap.bad)]
    pairs = list(zip_longest(shown[0], shown[1], fillvalue="(nothing)"))
    return next(((one, other) for one, other in pairs if one != other), pairs[0])


# Would a revert help, and has the branch undone it already?


def _revert(run: Run, culprit: Culprit, symptom: SymptomQuestions | None) -> Check:
    bad = culprit.commits.bad
    metric = culprit.lead.metric
    tree = reverted(culprit.commits.repository, bad, culprit.parent, culprit.sha)
    if tree is None:
        return Check(status="unknown", summary="The revert does not apply to BAD: later commits conflict.")
    if symptom:
        return symptom.revert(tree)
    lab = culprit.lab(run, "revert")
    without_culprit = lab.variant(bad, tree=tree)
    shift = culprit.compare(lab, bad, without_culprit).get(metric)
    if not shift:
        raise SideFailed(f"gives no {metric}")
    recovers = -shift.change / cost_of(culprit.lead)
    return Check(
        status="yes" if recovers > _MOST_OF_A_STEP else "no",
        summary=f"Reverting it on BAD undoes {_part_in_words(recovers)} of the change in {metric}.",
        commit=bad,
        measured=culprit.lead_change(lab, bad, without_culprit, shift),
        recovers=recovers,
    )


def _part_in_words(share: float) -> str:
    """Noise and later commits can put a measured share beyond none or all."""
    if share <= 0:
        return "none"
    return "all" if share >= 1 else f"{share:.0%}"


def _branch_tip(run: Run, culprit: Culprit, symptom: SymptomQuestions | None) -> Check:
    metric = culprit.lead.metric
    tip = _tip_after_bad(run.commits)
    # An upstream project's own branch is not in this repository.
    if not tip or culprit.commits.bad != run.commits.bad:
        raise PerfbisectError("no branch here leads on from BAD")
    subject = f"The branch tip, {run.commits.label(tip)},"
    if symptom:
        return symptom.tip(tip, subject)
    lab = culprit.lab(run, "tip")
    try:
        shift = culprit.compare(lab, culprit.parent, tip).get(metric)
        if not shift:
            raise SideFailed(f"gives no {metric}")
    except SideFailed as failure:
        return Check(status="unknown", summary=f"{subject} cannot be compared: {failure}.", commit=tip)

    step = cost_of(culprit.lead)
    least, most = sorted((shift.low / step, shift.high / step))
    what = "slowdown" if culprit.goal.find == "slower" else "speed-up"
    answer = partial(Check, commit=tip, measured=culprit.lead_change(lab, culprit.parent, tip, shift))
    if least > _MOST_OF_A_STEP:
        return answer(status="yes", summary=f"{subject} still has the {what}.")
    if most < _MOST_OF_A_STEP:
        return answer(status="no", summary=f"{subject} no longer has the {what}.")
    if least <= 0:
        return answer(status="unknown", summary=f"{subject} is too noisy to judge.")
    return answer(status="unknown", summary=f"{subject} has part of the {what}.")


def _tip_after_bad(commits: CommitRange) -> str | None:
    """Return the tip of the default branch, or else of the checked-out one, if it contains BAD."""
    repository = commits.repository
    for tip in (repository.default_tip, repository.clone.head):
        if tip and repository.is_ancestor(commits.bad, tip):
            return tip
    return None
