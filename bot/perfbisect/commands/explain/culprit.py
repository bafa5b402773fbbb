"""The findings of one commit, with what is needed to measure more about it."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

from perfbisect.commands.run import Run
from perfbisect.errors import Broken, OutOfBudget
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Change, Finding, TargetResult
from perfbisect.stats.compare import compare
from perfbisect.stats.protocol import EndFailed, Goal, Node, Shift


@dataclass(frozen=True)
class Culprit:
    runner: Runner
    commits: CommitRange  # where it was found, which may be upstream
    findings: list[Finding]
    goal: Goal
    metrics: Set[str]  # that the ends give. Shorter launches may have left some out

    @property
    def lead(self) -> Finding:
        """The metric that moved most, which is the cheapest to follow."""
        return max(self.findings, key=lambda finding: abs(step_of(finding)))

    @property
    def parent(self) -> str:
        return self.lead.parent

    @property
    def sha(self) -> str:
        return self.lead.commits[-1]

    def measurer(self, run: Run, topic: str, runner: Runner | None = None) -> JournaledMeasurer:
        return run.measurer(runner or self.runner, self.commits, [topic, self.parent, self.sha])

    def compare(
        self, measurer: JournaledMeasurer, before: Node, after: Node, rounds: int = 10
    ) -> Mapping[str, Shift]:
        """Precise to a part of the step, not to `min_effect`. Raises `Broken` if a side fails."""
        enough = max(self.goal.min_effect, abs(step_of(self.lead)) / 3)
        try:
            return compare(measurer, before, after, min_effect=enough, max_rounds=rounds)
        except EndFailed as failure:
            raise measurer.seen.failures.get(failure.node, Broken("gives other metrics")) from failure

    def changes(self, measurer: JournaledMeasurer, rounds: int = 10) -> list[Change]:
        return measurer.seen.changes(self.compare(measurer, self.parent, self.sha, rounds))

    def note(self, text: str) -> None:
        for finding in self.findings:
            finding.notes.append(text)


def step_of(finding: Finding) -> float:
    """The finding's change as a cost."""
    return math.log1p(finding.change) * (-1 if finding.better == "higher" else 1)


def reason_for(error: Exception) -> str:
    """Why a question has no answer, as a clause."""
    text = (str(error) or type(error).__name__).splitlines()[0].rstrip(".")
    if isinstance(error, OutOfBudget):
        return f"{text[0].lower()}{text[1:]}; the same command goes on from here"
    return f"it {text}" if isinstance(error, Broken) and text.startswith(("does ", "gives ")) else text


def culprits_of(runner: Runner, commits: CommitRange, found: TargetResult, goal: Goal) -> list[Culprit]:
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in found.findings:
        groups.setdefault((finding.parent, *finding.commits), []).append(finding)
    metrics = {change.metric for change in found.metrics}
    return [Culprit(runner, commits, group, goal, metrics) for group in groups.values()]
