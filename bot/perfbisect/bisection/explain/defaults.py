"""Did a default move, and does setting it back help?"""

import shlex

from perfbisect.bisection.explain.case import Case, step_of
from perfbisect.errors import Broken
from perfbisect.result import Remedy


def benchmark_changed(case: Case) -> None:
    prefixes = case.station.project.benchmark_paths
    changed = case.station.workshop.scope.repository.changed(case.parent, case.culprit) if prefixes else {}
    if own := [path for path in changed if path.startswith(prefixes) and not path.endswith(".md")]:
        case.note(f"It changes the benchmark itself (`{own[0]}`), so what is measured may have changed.")


def changed_defaults(case: Case) -> None:
    station = case.station
    if not station.project.needs_model:
        return
    bench = case.bench("settings")
    bench.measure([case.parent, case.culprit], "compare")
    before, after = bench.reading(case.parent), bench.reading(case.culprit)
    if before.settings == after.settings:
        return
    tree = station.workshop.patch(case.culprit)[0]
    alternatives = station.using(
        tree, case.culprit, lambda build: station.project.alternatives(before, after, build)
    )
    for alternative in alternatives:
        bench = case.bench(shlex.join(alternative.args))
        try:
            shifts = case.compare(bench, case.culprit, bench.node(case.culprit, args=alternative.args))
        except Broken:
            shifts = {}
        for finding in case.findings:
            shift = shifts.get(finding.metric)
            finding.remedies.append(
                Remedy(
                    setting=alternative.setting,
                    was=alternative.was,
                    now=alternative.now,
                    args=shlex.join(alternative.args),
                    recovers=-shift.change / step_of(finding) if shift else None,
                )
            )
