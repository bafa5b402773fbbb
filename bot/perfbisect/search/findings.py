"""Which confirmed steps are named: those that stand out from luck and last, or those inside merges."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from perfbisect.search.assessment import Assessment, Suspect
from perfbisect.search.decisions import Scope
from perfbisect.search.fit import Z_SURE
from perfbisect.search.lasting import LEFTOVER_ERRORS, Jump, chosen_rewrites, undone, unmeasured_rewrites
from perfbisect.search.outcome import DismissedStep, Step, UndoneStep
from perfbisect.search.records import Bounds, Variant, Vector
from perfbisect.search.reverts import Revert

MERGE_SHARE = 0.5  # Sides that explain less of a merge's step leave the merge itself as the main cause.


class Findings:
    def __init__(self, assessment: Assessment, withheld: Sequence[Bounds] = ()) -> None:
        """`withheld` are confirmed spans that are not named, as the search stopped while checking them."""
        self.assessment = assessment
        self.withheld = withheld
        self._evidence = assessment.evidence

    @cached_property
    def standing(self) -> dict[Bounds, list[int]]:
        """The confirmed spans, each with the metrics in which it stands out from luck."""
        luck = self.assessment.luck
        found = {}
        for span, metrics in self.assessment.confirmed.items():
            own = [metric for metric in metrics if luck[metric].stands(span)]
            if own:
                found[span] = own
        return found

    @cached_property
    def reverts(self) -> dict[Bounds, Revert]:
        return {span: self.assessment.reverts[span] for span in self.standing}

    @cached_property
    def unsettled(self) -> list[Suspect]:
        """The suspects, less those that are surely a gain."""
        return [each for each in self.assessment.suspects if not (each.is_sure and each.size < 0)]

    @cached_property
    def differing_metrics(self) -> list[int]:
        """The metrics in which the ends are surely min_effect or more apart, the way that is sought."""
        assessment = self.assessment
        gap = assessment.change(assessment.whole)
        is_real = gap.low(Z_SURE) > assessment.rounding(assessment.whole)
        differs = is_real & (gap.change >= self._evidence.goal.min_effect)
        lucky = {metric for metric, luck in assessment.luck.items() if luck.explains_all()}
        return [metric for metric in assessment.metrics if differs[metric] and metric not in lucky]

    @cached_property
    def undone(self) -> dict[int, dict[Jump, Jump]]:
        """The standing rises that did not last, by metric, each with the fall that finished it."""
        return {metric: self._undone_in(metric) for metric in self.assessment.risen_metrics}

    @cached_property
    def lasting(self) -> dict[Bounds, list[int]]:
        """The spans that are named on this line, oldest first, each with its metrics."""
        found = {}
        for span, metrics in self.standing.items():
            own = [metric for metric in metrics if self._lasts(span, metric)]
            if own and span not in self.withheld and not self._awaits_its_fix(span):
                found[span] = own
        return found

    def undone_at(self, span: Bounds) -> bool:
        """Return whether a later fall has undone the span's step in all its metrics."""
        return all(self._is_undone(span, metric) for metric in self.standing[span])

    def sides(self, span: Bounds) -> list[Scope]:
        """Return the lines that a named commit has merged. A plain commit or a range has none."""
        assessment = self.assessment
        if span[1] - span[0] > 1:
            return []
        metrics = self.lasting[span]
        least_worth = MERGE_SHARE * float(assessment.change(span).change[metrics].min())
        lines = self._evidence.history.sides(*assessment.commits(span))
        return [Scope(line, metrics, least_worth, assessment.luck) for line in lines]

    def on_side(self, side: Scope) -> "Findings | None":
        """Return the findings on a side of a merge, or None if its ends cannot be compared, or not yet."""
        ends = side.line[0], side.line[-1]
        if not self._evidence.works(*ends) or self._evidence.records.is_same(*ends):
            return None
        assessment = Assessment(self._evidence, side)
        return Findings(assessment) if assessment.metrics else None

    def inside(self, span: Bounds) -> list["Findings"]:
        """Return the findings on each side of a named merge that can be searched."""
        return [findings for findings in map(self.on_side, self.sides(span)) if findings]

    def with_open_spans(self) -> list["Findings"]:
        """Return these findings and those inside their merges, as far as any have unsettled spans."""
        found = [self] if self.unsettled or self.withheld else []
        for span in self.lasting:
            for inner in self.inside(span):
                found += inner.with_open_spans()
        return found

    def steps(self) -> list[Step]:
        """Return the steps to report, oldest first. A merge gives way to the steps on its sides."""
        found: dict[tuple[str, tuple[Variant, ...]], Step] = {}
        for span in self.lasting:
            inner: dict[str, list[Step]] = defaultdict(list)
            for findings in self.inside(span):
                for step in findings.steps():
                    inner[step.metric].append(step)
            for outer in self._steps_at(span):
                for step in _in_place_of(outer, inner[outer.metric]):
                    found.setdefault((step.metric, step.commits), step)
        return list(found.values())

    def dips(self) -> list[UndoneStep]:
        line = self.assessment.line
        found = []
        for metric, pairs in sorted(self.undone.items()):
            name = self._evidence.fit.metrics[metric]
            for rise, fall in pairs.items():
                change = self._evidence.goal.sign * rise.size
                found.append(UndoneStep(name, line[rise.span[1]], line[fall.span[1]], change))
        return found

    def dismissed(self) -> list[DismissedStep]:
        found = []
        for span, metrics in self.assessment.confirmed.items():
            before, commit = self.assessment.commits(span)
            changes = self._evidence.fit.change(before, commit).change.tolist()
            for metric in metrics:
                name = self._evidence.fit.metrics[metric]
                if metric not in self.standing.get(span, ()):
                    found.append(DismissedStep(name, commit, changes[metric], "luck"))
                elif metric in self.reverts[span].withdrawn:
                    found.append(DismissedStep(name, commit, changes[metric], "revert"))
        return found

    def _steps_at(self, span: Bounds) -> list[Step]:
        assessment = self.assessment
        before, after = assessment.commits(span)
        shifts = self._evidence.fit.shifts(before, after, self._evidence.records)
        shares = assessment.change(span).change / self._gaps
        names = self._evidence.fit.metrics
        return [
            Step(
                metric=names[metric],
                before=before,
                commits=tuple(assessment.line[span[0] + 1 : span[1] + 1]),
                shifts=shifts,
                share=float(shares[metric]),
                unmeasured_rewrites=unmeasured_rewrites(assessment, span),
                revert_failed=self.reverts[span].has_failed,
            )
            for metric in self.lasting[span]
        ]

    @cached_property
    def _gaps(self) -> Vector:
        """The whole that a step is a share of: the ends' gap, or the sum of the steps if larger."""
        total = np.full(len(self._evidence.sought), 1e-12)
        for span, metrics in self.lasting.items():
            total[metrics] += self.assessment.change(span).change[metrics]
        return np.asarray(np.fmax(total, self.assessment.change(self.assessment.whole).change))

    def _lasts(self, span: Bounds, metric: int) -> bool:
        return not self._is_undone(span, metric) and metric not in self.reverts[span].withdrawn

    def _is_undone(self, span: Bounds, metric: int) -> bool:
        return any(rise.span == span for rise in self.undone[metric])

    def _awaits_its_fix(self, span: Bounds) -> bool:
        """Return whether a later commit puts the old lines back, and what that does is not yet known."""
        assessment = self.assessment
        for commit, kind in chosen_rewrites(assessment, span):
            if kind != "restores":
                continue
            position = assessment.scope.positions[commit]
            is_broken = self._evidence.records.was_tried(commit) and not self._evidence.works(commit)
            if position not in assessment.measured and not is_broken:
                return True
            if any(each.size < 0 and each.span[0] < position <= each.span[1] for each in self.unsettled):
                return True
        return False

    def _undone_in(self, metric: int) -> dict[Jump, Jump]:
        assessment = self.assessment
        luck = assessment.luck[metric]
        # A fall that is not yet pinned to a commit undoes a rise all the same.
        falls = [
            self._jump(each.span, metric)
            for each in assessment.suspects
            if each.metric == metric and each.is_sure and each.size < 0 and luck.is_likely_step(each.span)
        ]
        if not falls:
            return {}
        rises = [self._jump(span, metric) for span, metrics in self.standing.items() if metric in metrics]
        tie = partial(self._tie, metric)
        found = undone(rises, falls, self._evidence.goal.min_effect, tie)
        is_searched = not any(each.metric == metric for each in self.unsettled)
        if len(found) == len(rises) and is_searched and metric in self.differing_metrics:
            # Nothing else explains the gap, so one of them was only partly undone.
            # Of several rises that one fall has finished, it fitted the last one least.
            last_rises = {fall: rise for rise, fall in found.items() if tie(rise, fall) != "restores"}
            partly = [(rise.size - fall.size, rise) for fall, rise in last_rises.items()]
            if partly:
                del found[max(partly)[1]]
        return found

    def _jump(self, span: Bounds, metric: int) -> Jump:
        estimate = self.assessment.change(span)
        luck = math.sqrt(2) * self.assessment.luck[metric].spread
        rounding = self.assessment.rounding(span)[metric] / 2
        leeway = self._evidence.records.leeway_of(*self.assessment.commits(span))[metric] / LEFTOVER_ERRORS
        error = math.hypot(estimate.error[metric], luck, rounding, leeway)
        return Jump(span, abs(float(estimate.change[metric])), error)

    def _tie(self, metric: int, rise: Jump, fall: Jump) -> str | None:
        """Return the likeliest thing that the commits of a fall did to the lines of a rise."""
        if metric in self.reverts[rise.span].withdrawn:
            return "restores"
        for commit, kind in self.assessment.rewrites[rise.span]:
            if fall.span[0] < self.assessment.scope.positions[commit] <= fall.span[1]:
                return kind
        return None


def _in_place_of(merge: Step, inner: Sequence[Step]) -> list[Step]:
    """Return the steps on a merge's sides, and the merge itself unless they explain enough of its step."""
    whole = merge.shifts[merge.metric].change
    parts = [step.shifts[step.metric].change / whole for step in inner]
    explained = sum(parts)
    steps = []
    for step, part in zip(inner, parts, strict=True):
        share = merge.share * part / max(explained, 1)
        steps.append(replace(step, share=share, merges=(*merge.commits, *step.merges)))
    if explained < MERGE_SHARE:
        steps.append(replace(merge, share=merge.share * (1 - explained)))
    return steps
