"""Would reverting the culprit help, and has the branch undone it already?"""

from perfbisect.commands.explain.culprit import Culprit, step_of
from perfbisect.commands.run import Run
from perfbisect.errors import Broken
from perfbisect.history.trees import reverted
from perfbisect.result import Check


def revert(run: Run, culprit: Culprit) -> Check:
    commits, metric = run.commits, culprit.lead.metric
    tree = reverted(commits.repository, culprit.commits.bad, culprit.parent, culprit.sha)
    if tree is None:
        return Check(
            status="unknown", summary="The revert does not apply to BAD: later commits conflict with it."
        )
    measurer = culprit.measurer(run, "revert")
    shift = culprit.compare(measurer, culprit.commits.bad, measurer.node(culprit.commits.bad, tree=tree))[
        metric
    ]
    recovers = -shift.change / step_of(culprit.lead)
    return Check(
        status="yes" if recovers > 0.5 else "no",
        summary=f"Reverting it on BAD undoes {recovers:.0%} of the change in {metric}.",
        measured=measurer.seen.change(metric, shift),
        recovers=recovers,
    )


def branch_tip(run: Run, culprit: Culprit) -> Check:
    commits, metric = run.commits, culprit.lead.metric
    repository = commits.repository
    branches = (repository.default_tip, repository.clone.head)
    tip = next((each for each in branches if each and repository.is_ancestor(commits.bad, each)), None)
    if tip and culprit.commits.bad != commits.bad:
        tip = None  # an upstream project's own branch is not in this repository
    if not tip:
        return Check(
            status="unknown", summary="The branch tip cannot be compared: no branch here leads on from BAD."
        )
    name = f"The branch tip, {commits.label(tip)},"
    measurer = culprit.measurer(run, "tip")
    try:
        shift = culprit.compare(measurer, culprit.parent, tip).get(metric)
    except Broken as failure:
        return Check(status="unknown", summary=f"{name} cannot be compared: it {failure.reason}.", commit=tip)
    if not shift:
        return Check(
            status="unknown", summary=f"{name} cannot be compared: it gives no {metric}.", commit=tip
        )
    step = step_of(culprit.lead)
    least, most = sorted((shift.low / step, shift.high / step))
    change = measurer.seen.change(metric, shift)
    what = "slowdown" if culprit.goal.find == "slower" else "speed-up"
    figure = f"{metric} is {change.change:+.1%} against the culprit's parent"
    check = Check(
        status="unknown", summary=f"{name} has part of the {what}: {figure}.", commit=tip, measured=change
    )
    if least > 0.5:
        check.status, check.summary = "yes", f"{name} still has the {what}: {figure}."
    elif most < 0.5:
        check.status, check.summary = "no", f"{name} no longer has the {what}: {figure}."
    elif least <= 0:
        check.summary = f"{name} is too noisy to judge: {figure}."
    return check
