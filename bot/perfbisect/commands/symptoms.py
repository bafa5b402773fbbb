"""Searches one line of commits for a failure or a changed output, and confirms a failure on whole builds."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from perfbisect.commands.run import Run
from perfbisect.commands.symptom_result import Confirmation, SymptomReport
from perfbisect.commands.verdict import end_failed, found_event
from perfbisect.errors import EndBroken, OutOfBudget
from perfbisect.events import Notice, Task
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import TargetResult
from perfbisect.search.outcome import EndFailed, Goal, Stop
from perfbisect.search.symptom_search import clean_and_affected, confirm_pair, search_for_symptom
from perfbisect.search.symptoms import Ends

# Lean builds name nobody, so their trial only has to make it unlikely that whole ones are built in vain.
_FALSE_BLAME_ON_LEAN_BUILDS = 0.12
# These are shares of `false_blame`.
_PAIR_SHARE = 0.9  # A search on whole builds has the rest, should it be needed.
_STACKS_SHARE = 0.05


def find_symptom(
    run: Run, runner: Runner, commits: CommitRange, goal: Goal, topic: object, log_name: str
) -> TargetResult:
    """Search the line, and return its result. Raise `PerfbisectError` if an end cannot be used."""
    if goal.find == "output":
        # A placeholder always reports itself, and code that runs computes the same in a whole build.
        found = _search(run, runner.for_symptoms(), commits, goal, topic).result(log_name)
    else:
        found = _find_failure(run, runner, commits, goal, topic, log_name)
    if found.findings:
        run.listener(found_event(found.name, commits, found.findings, goes_on=False))
    return found


def _find_failure(
    run: Run, runner: Runner, commits: CommitRange, goal: Goal, topic: object, log_name: str
) -> TargetResult:
    """Search by what a launch says, and again by its stack if a signal proves to stand for two crashes."""
    whole = None
    if runner.builder.source.lean:
        whole = run.runner(commits.project, runner.workload, runner.progress, full_builds=True)

    def search(adapt: Callable[[Runner], Runner], share: float, own_topic: object) -> SymptomReport:
        own_goal = replace(goal, false_blame=goal.false_blame * share)
        if whole:
            return _search_lean_first(run, adapt(runner), adapt(whole), commits, own_goal, own_topic)
        return _search(run, adapt(runner), commits, own_goal, own_topic)

    report = search(Runner.for_symptoms, 1 - _STACKS_SHARE, topic)
    if not report.crashes_elsewhere():
        return report.result(log_name)
    runner.progress.notice("Commits crash in more than one function, so their stacks tell the crashes apart.")
    with ExitStack() as held:
        report = search(
            lambda each: held.enter_context(each.taking_stacks()), _STACKS_SHARE, [topic, "stacks"]
        )
        return report.result(log_name)


def _search_lean_first(
    run: Run, lean: Runner, whole: Runner, commits: CommitRange, goal: Goal, topic: object
) -> SymptomReport:
    """Narrow on lean builds. Their code lies elsewhere in less memory, so whole builds have the last word."""
    try:
        report = _search(run, lean, commits, replace(goal, false_blame=_FALSE_BLAME_ON_LEAN_BUILDS), topic)
    except EndBroken as broken:
        if not broken.was_built:
            raise
    else:
        outcome = report.outcome
        if outcome.step:
            share = replace(goal, false_blame=goal.false_blame * _PAIR_SHARE)
            if _stands_on_whole_builds(run, whole, report, share, topic):
                return report
        elif outcome.stop or outcome.ends is Ends.SAME_BUILD:
            return report

    lean.progress.notice(
        "Lean builds showed no step that full ones confirm, so the answer is that of full builds."
    )
    share = replace(goal, false_blame=goal.false_blame * (1 - _PAIR_SHARE))
    return _search(run, whole, commits, share, [topic, "whole builds"])


def _stands_on_whole_builds(
    run: Run, whole: Runner, report: SymptomReport, goal: Goal, topic: object
) -> bool:
    """Test a step of lean builds, and return whether its report stands. Without time for that, it is open."""
    outcome = report.outcome
    step = outcome.step
    assert step and outcome.followed
    pair = step.before, step.after
    lab = run.lab(whole, report.commits, [topic, "whole builds", *pair], pair)
    suspect = report.commits.label(step.after)
    run.listener(Notice(f"Lean builds point at {suspect}. Full builds are to confirm that."))
    earlier = outcome.followed.count_affected(report.lab.records())
    try:
        with whole.progress.meanwhile(Task.WHOLE_BUILDS):
            is_confirmed = confirm_pair(
                lab, outcome.followed, *clean_and_affected(*pair, goal), goal, earlier
            )
    except OutOfBudget as spent:
        stop = Stop.out_of_budget(spent)
        advice = f"Lean builds show the step there, and full builds have yet to confirm it. {stop.advice}"
        report.outcome = replace(
            outcome, verdict="inconclusive", step=None, remaining=pair, stop=replace(stop, advice=advice)
        )
        return True
    report.confirmation = Confirmation(lab, on_full_builds=True)
    return is_confirmed


def _search(run: Run, runner: Runner, commits: CommitRange, goal: Goal, topic: object) -> SymptomReport:
    lab = run.lab(runner, commits, topic, ends=(commits.good, commits.bad))
    folder = run.folder / runner.progress.name
    runner.progress.time_launches_anew()
    try:
        outcome = search_for_symptom(lab, lab.history, commits.line, goal, runner.workload.allowed_rounding)
    except EndFailed as failure:
        role = "GOOD" if failure.variant == commits.good else "BAD"
        raise end_failed(lab.seen, failure.variant, role, folder) from failure
    return SymptomReport(run, runner, commits, goal, lab, outcome, Confirmation(lab))
