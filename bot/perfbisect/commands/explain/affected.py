"""Who else does the culprit affect: other metrics, and the run's other targets."""

from dataclasses import replace

from perfbisect.commands.explain.culprit import Culprit
from perfbisect.commands.run import Run
from perfbisect.measure.runner import Runner
from perfbisect.result import carriers

# Memory hardly varies between launches.
_ROUNDS_FOR_RESOURCES = 3


def other_metrics(run: Run, culprit: Culprit) -> None:
    project, runner = culprit.commits.project, culprit.runner
    # Leaving code out may change load time and memory.
    if runner.workload.model and not runner.builder.source.lean:
        runner = run.runner(project, replace(runner.workload, all_metrics=True), runner.progress)
    elif (
        not project.needs_model
        or {change.metric for change in culprit.findings[0].metrics} >= culprit.metrics
    ):
        return
    changes = culprit.changes(culprit.measurer(run, "metrics", runner), _ROUNDS_FOR_RESOURCES)
    for finding in carriers(culprit.findings, len(changes)):
        known = {change.metric for change in finding.metrics}
        finding.metrics += [change for change in changes if change.metric not in known]


def other_target(run: Run, culprit: Culprit, other: Runner) -> None:
    other.progress.step = "explain"
    changes = culprit.changes(culprit.measurer(run, "elsewhere", other))
    for finding in carriers(culprit.findings, len(changes)):
        finding.other_targets[other.progress.name] = changes
