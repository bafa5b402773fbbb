"""Did a default move, and does setting it back help?"""

import shlex

from perfbisect.commands.explain.culprit import Culprit, step_of
from perfbisect.commands.run import Run
from perfbisect.errors import Broken
from perfbisect.result import Remedy


def changed_defaults(run: Run, culprit: Culprit) -> None:
    if not culprit.runner.workload.model:
        return
    measurer = culprit.measurer(run, "settings")
    measurer.measure([culprit.parent, culprit.sha], "compare")
    before, after = (measurer.seen.settings.get(sha, {}) for sha in (culprit.parent, culprit.sha))
    for alternative in culprit.runner.workload.alternatives(before, after, run.patches.tree(culprit.sha)):
        args = shlex.join(alternative.args)
        measurer = culprit.measurer(run, args)
        try:
            shifts = culprit.compare(measurer, culprit.sha, measurer.node(culprit.sha, args=alternative.args))
        except Broken:
            shifts = {}
        for finding in culprit.findings:
            shift = shifts.get(finding.metric)
            recovers = -shift.change / step_of(finding) if shift else None
            facts = vars(alternative) | {"args": args, "recovers": recovers}
            finding.remedies.append(Remedy.model_validate(facts))
