"""A step between two releases, as the commits that it may be in."""

from collections.abc import Sequence
from typing import Literal

from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.options import Backend
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.relevance import could_matter
from perfbisect.result import Change, Finding, ReleaseStep, TargetResult


def in_commits(
    found: TargetResult, commits: CommitRange, measurer: JournaledMeasurer, backend: Backend
) -> TargetResult:
    """`found` knows only of releases, and takes each for the child of the one before."""
    for probe in found.probes:
        probe.position = commits.repository.count(probe.commit, after=commits.good)
    steps: dict[tuple[str, str], list[Finding]] = {}
    for finding in found.findings:
        steps.setdefault((finding.parent, finding.commits[-1]), []).append(finding)
    for (good, bad), findings in steps.items():
        line = commits.between(good, bad).line
        suspects = could_matter(commits.repository, line, backend)
        for finding in findings:
            finding.releases = ReleaseStep(
                good=good,
                bad=bad,
                assets=(measurer.asset(good), measurer.asset(bad)),
                measured=Change(**{name: getattr(finding, name) for name in Change.model_fields}),
                could_matter=suspects,
                packaging=not suspects,
            )
            finding.commits, finding.first_landing = line[1:], None
            finding.kind = "commit" if len(line) == 2 and suspects else "range"
    found.verdict = verdict_of(found.findings) or found.verdict
    return found


def verdict_of(findings: Sequence[Finding]) -> Literal["culprit", "range"] | None:
    if not findings:
        return None
    return "culprit" if any(finding.kind == "commit" for finding in findings) else "range"
