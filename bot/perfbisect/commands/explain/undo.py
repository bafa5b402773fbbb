"""Would reverting the culprit help, and has the branch undone it already?"""

from functools import partial

from perfbisect.commands.explain.culprit import Culprit, step_of
from perfbisect.commands.run import Run
from perfbisect.errors import Broken, PerfbisectError
from perfbisect.git.trees import reverted
from perfbisect.result import Check


def revert(run: Run, culprit: Culprit) -> Check:
    bad, metric = culprit.commits.bad, culprit.lead.metric
    tree = reverted(culprit.commits.repository, bad, culprit.parent, culprit.sha)
    if tree is None:
        return Check(status="unknown", summary="The revert does not apply to BAD: later commits conflict.")
    measurer = culprit.measurer(run, "revert")
    shift = culprit.compare(measurer, bad, measurer.node(bad, tree=tree))[metric]
    recovers = -shift.change / step_of(culprit.lead)
    return Check(
        status="yes" if recovers > 0.5 else "no",
        summary=f"Reverting it on BAD undoes {recovers:.0%} of the change in {metric}.",
        commit=bad,
        measured=measurer.seen.change(metric, shift),
        recovers=recovers,
    )


def branch_tip(run: Run, culprit: Culprit) -> Check:
    commits, metric = run.commits, culprit.lead.metric
    repository = commits.repository
    branches = (repository.default_tip, repository.clone.head)
    tip = next((each for each in branches if each and repository.is_ancestor(commits.bad, each)), None)
    # An upstream project's own branch is not in this repository.
    if not tip or culprit.commits.bad != commits.bad:
        raise PerfbisectError("no branch here leads on from BAD")
    name = f"The branch tip, {commits.label(tip)},"
    measurer = culprit.measurer(run, "tip")
    try:
        if not (shift := culprit.compare(measurer, culprit.parent, tip).get(metric)):
            raise Broken(f"gives no {metric}")
    except Broken as failure:
        return Check(status="unknown", summary=f"{name} cannot be compared: it {failure.reason}.", commit=tip)
    step = step_of(culprit.lead)
    least, most = sorted((shift.low / step, shift.high / step))
    what = "slowdown" if culprit.goal.find == "slower" else "speed-up"
    # The report adds the figure, once it is on the same scale as the others.
    check = partial(Check, commit=tip, measured=measurer.seen.change(metric, shift))
    if least > 0.5:
        return check(status="yes", summary=f"{name} still has the {what}.")
    if most < 0.5:
        return check(status="no", summary=f"{name} no longer has the {what}.")
    doubt = "is too noisy to judge" if least <= 0 else f"has part of the {what}"
    return check(status="unknown", summary=f"{name} {doubt}.")
