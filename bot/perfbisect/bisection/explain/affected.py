"""Who else does the culprit affect: other metrics, and the run's other targets."""

from perfbisect.bisection.bench import Bench
from perfbisect.bisection.explain.case import Case
from perfbisect.bisection.station import Station

# Memory hardly varies between launches.
_ROUNDS_FOR_RESOURCES = 3


def other_metrics(case: Case) -> None:
    if not case.station.project.more_metrics():
        return
    bench = Bench(case.station.variant(all_metrics=True), ["metrics", case.parent, case.culprit])
    changes = bench.changes(case.compare(bench, case.parent, case.culprit, _ROUNDS_FOR_RESOURCES))
    for finding in case.findings:
        known = {change.metric for change in finding.metrics}
        finding.metrics += [change for change in changes if change.metric not in known]


def other_target(case: Case, other: Station) -> None:
    other.account.step = "explain"
    bench = Bench(other, ["elsewhere", case.parent, case.culprit])
    changes = bench.changes(case.compare(bench, case.parent, case.culprit))
    for finding in case.findings:
        finding.other_targets[other.account.name] = changes
