"""The findings of one commit, with what is needed to measure more about it."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds, speeds_in
from perfbisect.errors import OutOfBudget
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Change, Finding, TargetResult, magnitude
from perfbisect.search.compare import compare, until_precise
from perfbisect.search.failures import Failure
from perfbisect.search.outcome import EndFailed, Goal, Shift
from perfbisect.search.records import Variant

_MOST_ROUNDS = 10


class SideFailed(Exception):
    """One side of a comparison does not build or run, or lacks the metric. The message is a clause."""

    def __init__(self, predicate: str) -> None:
        super().__init__(f"it {predicate}")


@dataclass(frozen=True)
class Culprit:
    runner: Runner
    commits: CommitRange  # This is where it was found, which may be upstream.
    findings: list[Finding]
    goal: Goal
    metrics: Set[str]  # The ends give these. Shorter launches may have left some out.
    speeds: KnownSpeeds  # The culprits of one search share them.

    @property
    def lead(self) -> Finding:
        """The finding of the metric that moved most, which is the cheapest to follow."""
        return max(self.findings, key=magnitude)

    @property
    def parent(self) -> str:
        return self.lead.parent

    @property
    def sha(self) -> str:
        return self.lead.commits[-1]

    def goal_within(self, goal: Goal | None = None) -> Goal:
        """Return the goal of a search that goes on from this one, and so has to follow the same failure."""
        goal = goal or self.goal
        symptom = self.lead.symptom
        if not symptom or symptom.signature is None:
            return goal
        return replace(goal, failure=Failure(symptom.kind, symptom.signature))

    def lab(self, run: Run, question: str, runner: Runner | None = None) -> JournalLab:
        """Return the lab that holds the launches of one question about this culprit."""
        return run.lab(runner or self.runner, self.commits, [question, self.parent, self.sha])

    def compare(
        self, lab: JournalLab, before: Variant, after: Variant, most_rounds: int = _MOST_ROUNDS
    ) -> Mapping[str, Shift]:
        """Compare two variants, precisely to a part of the culprit's step. Raises `SideFailed`."""
        precision = max(self.goal.min_effect, abs(cost_of(self.lead)) / 3)
        try:
            return compare(lab, before, after, Goal(min_effect=precision), until_precise(most_rounds)).shifts
        except EndFailed as error:
            failure = lab.seen.failures.get(error.variant)
            raise SideFailed(failure.reason if failure else "gives other metrics") from error

    def lead_change(self, lab: JournalLab, before: Variant, after: Variant, shift: Shift) -> Change:
        """Return a shift in the lead's metric as a change on the scale of the search."""
        [change] = self.speeds.on_scale(before, after, [lab.seen.change(self.lead.metric, shift)])
        return change

    def settings(self, run: Run) -> tuple[Mapping[str, str], Mapping[str, str]]:
        """Return the settings that the parent and the culprit say they run with, from one launch of each."""
        lab = self.lab(run, "settings")
        if not lab.records().launches_of(self.sha):
            lab.build([self.parent, self.sha])
            lab.launch([self.parent, self.sha], "compare")
        return lab.seen.settings.get(self.parent, {}), lab.seen.settings.get(self.sha, {})

    def note(self, text: str) -> None:
        for finding in self.findings:
            finding.notes.append(text)


def culprits_of(runner: Runner, commits: CommitRange, found: TargetResult, goal: Goal) -> list[Culprit]:
    """Group a search's findings by the commits that they blame."""
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in found.findings:
        groups.setdefault((finding.parent, *finding.commits), []).append(finding)
    metrics = {change.metric for change in found.metrics}
    speeds = speeds_in(found)
    return [Culprit(runner, commits, group, goal, metrics, speeds) for group in groups.values()]


def cost_of(change: Change) -> float:
    """Return a change as a cost, which is a logarithm that is higher for worse."""
    log_ratio = math.log1p(change.change)
    return -log_ratio if change.better == "higher" else log_ratio


def reason_for(error: Exception) -> str:
    """Return why a question has no answer, as a clause."""
    text = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
    if isinstance(error, OutOfBudget):
        return f"{text[0].lower()}{text[1:]}; the same command goes on from here"
    return text
