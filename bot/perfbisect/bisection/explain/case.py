"""The findings of one commit, with what is needed to measure more about it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from perfbisect.bisection.bench import Bench
from perfbisect.bisection.station import Station
from perfbisect.errors import Broken
from perfbisect.result import Finding
from perfbisect.stats.compare import compare
from perfbisect.stats.protocol import EndFailed, Goal, Node, Shift


@dataclass(frozen=True)
class Case:
    station: Station
    findings: Sequence[Finding]
    bad: str
    goal: Goal
    folder: Path

    @property
    def lead(self) -> Finding:
        """The metric that moved most, which is the cheapest to follow."""
        return max(self.findings, key=lambda finding: abs(step_of(finding)))

    @property
    def parent(self) -> str:
        return self.lead.parent

    @property
    def culprit(self) -> str:
        return self.lead.commits[-1]

    def bench(self, topic: str) -> Bench:
        return Bench(self.station, [topic, self.parent, self.culprit])

    def compare(self, bench: Bench, before: Node, after: Node, rounds: int = 10) -> Mapping[str, Shift]:
        """Precise to a part of the step, not to `min_effect`. Raises `Broken` if a side fails."""
        enough = max(self.goal.min_effect, abs(step_of(self.lead)) / 3)
        try:
            return compare(bench, before, after, min_effect=enough, max_rounds=rounds)
        except EndFailed as failure:
            raise bench.failures.get(failure.node, Broken("gives other metrics")) from failure

    def note(self, text: str) -> None:
        for finding in self.findings:
            finding.notes.append(text)


def step_of(finding: Finding) -> float:
    """The finding's change as a cost."""
    return math.log1p(finding.change) * (-1 if finding.better == "higher" else 1)


def cases_of(station: Station, findings: Sequence[Finding], bad: str, goal: Goal, folder: Path) -> list[Case]:
    groups: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.parent, *finding.commits), []).append(finding)
    return [Case(station, group, bad, goal, folder) for group in groups.values()]
