"""Would reverting the culprit help, and has the branch undone it already?"""

from perfbisect.bisection.explain.case import Case, step_of
from perfbisect.errors import Broken
from perfbisect.history.trees import reverted
from perfbisect.result import Check


def revert(case: Case) -> Check:
    scope, metric = case.station.workshop.scope, case.lead.metric
    tree = reverted(scope.repository, case.bad, case.parent, case.culprit)
    if tree is None:
        return Check(
            status="unknown", summary="The revert does not apply to BAD: later commits conflict with it."
        )
    bench = case.bench("revert")
    shift = case.compare(bench, case.bad, bench.node(case.bad, tree=tree))[metric]
    recovers = -shift.change / step_of(case.lead)
    return Check(
        status="yes" if recovers > 0.5 else "no",
        summary=f"Reverting it on BAD undoes {recovers:.0%} of the change in {metric}.",
        measured=bench.change(metric, shift),
        recovers=recovers,
    )


def branch_tip(case: Case) -> Check:
    scope, metric = case.station.workshop.scope, case.lead.metric
    repository = scope.repository
    branches = (repository.default_tip, repository.clone.head)
    tip = next((each for each in branches if each and repository.is_ancestor(scope.bad, each)), None)
    if tip and case.bad != scope.bad:
        tip = None  # an upstream project's own branch is not in this repository
    if not tip:
        return Check(
            status="unknown", summary="The branch tip cannot be compared: no branch here leads on from BAD."
        )
    name = f"The branch tip, {scope.label(tip)},"
    bench = case.bench("tip")
    try:
        shift = case.compare(bench, case.parent, tip).get(metric)
    except Broken as failure:
        return Check(status="unknown", summary=f"{name} cannot be compared: it {failure.reason}.", commit=tip)
    if not shift:
        return Check(
            status="unknown", summary=f"{name} cannot be compared: it gives no {metric}.", commit=tip
        )
    step = step_of(case.lead)
    least, most = sorted((shift.low / step, shift.high / step))
    change = bench.change(metric, shift)
    what = "slowdown" if case.goal.find == "slower" else "speed-up"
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
