"""Where the steps probably are, when a search has ended without confirming them."""

from collections.abc import Iterable
from typing import NamedTuple

from perfbisect.search.assessment import Assessment
from perfbisect.search.findings import Findings
from perfbisect.search.outcome import SuspectedStep
from perfbisect.search.policy import CHANCE_TO_JOIN
from perfbisect.search.records import Bounds

_LEAST_CHANCE = 0.05
_LEAST_CHANCE_BESIDE_A_FINDING = 0.5  # There is an answer already, and noise should not distract from it.


class _Candidate(NamedTuple):
    chance: float
    assessment: Assessment
    span: Bounds
    metric: int

    @property
    def size(self) -> float:
        return float(self.assessment.change(self.span).change[self.metric])


def suspected_steps(findings: Findings) -> list[SuspectedStep]:
    """Return the open spans that may well hold a step, the likeliest first, each in its likeliest metric."""
    candidates = []
    for own in findings.with_open_spans():
        assessment = own.assessment
        for span in own.withheld:
            candidates += [_Candidate(1, assessment, span, metric) for metric in own.standing[span]]
        for suspect in own.unsettled:
            if suspect.size > 0 and suspect.span not in own.lasting:
                candidates.append(_Candidate(suspect.chance, assessment, suspect.span, suspect.metric))
    least = _LEAST_CHANCE_BESIDE_A_FINDING if findings.lasting else _LEAST_CHANCE
    least = max(least, CHANCE_TO_JOIN * max((each.chance for each in candidates), default=0))
    return _as_steps(each for each in candidates if each.chance >= least)


def step_somewhere_in(findings: Findings, span: Bounds) -> list[SuspectedStep]:
    """Return a span that has to hold the step which the ends show, although no commit can be told."""
    return _as_steps(_Candidate(1, findings.assessment, span, each) for each in findings.differing_metrics)


def _as_steps(candidates: Iterable[_Candidate]) -> list[SuspectedStep]:
    found: dict[tuple[str, str], SuspectedStep] = {}
    # Chances that differ only in their far digits say nothing, so the size decides among them.
    for each in sorted(candidates, key=lambda each: (round(each.chance, 2), each.size), reverse=True):
        evidence = each.assessment.evidence
        before, after = each.assessment.commits(each.span)
        metric = evidence.fit.metrics[each.metric]
        shift = evidence.fit.shifts(before, after, evidence.records).get(metric)
        if shift and each.size > 0:
            commits = tuple(each.assessment.line[each.span[0] + 1 : each.span[1] + 1])
            found.setdefault((before, after), SuspectedStep(metric, before, commits, shift))
    return list(found.values())
