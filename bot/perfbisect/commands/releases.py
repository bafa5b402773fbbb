"""--releases: chooses the releases to search, and goes on from source inside each step between two of them.

The compiled builds are a search of their own, so none is ever compared with a published one.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from perfbisect.builds.published import PublishedBuild
from perfbisect.commands.cheaper.search import search_line
from perfbisect.commands.command_words import command_line
from perfbisect.commands.explain.culprit import Culprit, cost_of, culprits_of
from perfbisect.commands.preflight import check_benchmark
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import end_failed, verdict_of
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.events import Task
from perfbisect.git.releases import MOST_SUBSTITUTES, releases_around
from perfbisect.git.remotes import fetch_advice
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Change, Finding, Releases, Span, TargetResult
from perfbisect.search.outcome import Goal
from perfbisect.sought import SYMPTOMS

_LEAST_PART_SHOWN = 0.5  # Source builds that surely differ by less than this part of a step do not show it.


class ReleaseEnds:
    """Finds two releases that run here, to stand for GOOD and BAD.

    An end without a usable release gives way to one further out, so that the range keeps its culprit.
    """

    def __init__(self, run: Run, runner: Runner) -> None:
        source = runner.builder.source
        assert isinstance(source, PublishedBuild)
        self._run = run
        self._runner = runner
        self._commits = run.commits
        self._source = source
        self._around = releases_around(run.commits.repository, source.tags, run.commits.line)
        self._releases = [*self._around.before, *self._around.inside, *self._around.after]
        self._lab = run.lab(runner, run.commits, "release ends", self._releases)

    def line(self) -> CommitRange:
        """Return the line of releases to search. Its notices name each end that had to move."""
        good, bad, notices = json.loads(self._lab.remember("ends", lambda: json.dumps(self._choose())))
        recheck = self._lab.recheck
        if notices and recheck.is_due:
            with recheck.going_on():
                if self._choose()[:2] != (good, bad):
                    raise recheck.outdated("other releases can now stand for the ends")
        return replace(self._commits.along([good, *self._between(good, bad), bad]), notices=notices)

    def _between(self, good: str, bad: str) -> list[str]:
        releases = self._releases
        start = releases.index(good) + 1 if good in releases else 0
        end = releases.index(bad) if bad in releases else len(releases)
        inside = set(self._around.inside)
        return [release for release in releases[start:end] if release in inside]

    def _choose(self) -> tuple[str, str, list[str]]:
        """Return the releases for GOOD and for BAD, and a notice for each that is not the end itself."""
        commits = self._commits
        if len(self._releases) < 2:
            raise BadInput(
                f"{commits.repository.name} has no tags of releases between these versions. "
                f"{fetch_advice(commits.repository)} Or leave out --releases."
            )
        self._runner.progress.begin(Task.FIND_RELEASES)
        try:
            self._refuse_if_neither_runs()
            inward = [release for release in reversed(self._around.inside) if release != commits.good]
            bad = self._first_usable(commits.bad, "BAD", self._around.after, inward)
            good = self._release_for_good(bad)
        finally:
            self._runner.progress.begin(Task.SEARCH)

        notices = []
        if good != commits.good and not self._run.request.looks_back:
            notices.append(self._stands_in(good, commits.good))
        if bad != commits.bad:
            notices.append(self._stands_in(bad, commits.bad))
            if self._lab.seen.failed_launches[commits.bad]:
                command = self._run.command_to_find("failure", commits)
                notices.append(f"To find the commit from which it fails, run `{command}`.")
        return good, bad, notices

    def _release_for_good(self, bad: str) -> str:
        older = self._around.inside
        if bad in older:
            older = older[: older.index(bad)]
        if self._run.request.looks_back and older:
            return older[0]  # Looking back tries it in its turn.
        return self._first_usable(self._commits.good, "GOOD", self._around.before[::-1], older)

    def _refuse_if_neither_runs(self) -> None:
        """Raise if both ends fail to launch. The machine or the model is then at fault, not the release."""
        ends = (self._commits.bad, self._commits.good)
        if self._run.request.looks_back or any(map(self._is_usable, ends)):
            return
        if all(map(self._was_downloaded, ends)):
            raise self._launch_failed(self._commits.bad, "BAD")

    def _first_usable(self, end: str, role: str, outward: Sequence[str], inward: Sequence[str]) -> str:
        candidates = [end, *_thinned(outward), *_thinned([each for each in inward if each != end])]
        for candidate in candidates:
            if self._is_usable(candidate):
                return candidate
        nearest = next((each for each in candidates if each in self._releases), end)
        if self._was_downloaded(nearest):
            raise self._launch_failed(nearest, role)
        raise BadInput(
            f"{role} ({self._commits.label(nearest)}) {self._why_not(nearest)}. Nor has any near it, at "
            f"{self._source.host.name}.",
            "Leave out --releases to build from source.",
        )

    def _is_usable(self, commit: str) -> bool:
        """Return whether the commit has a release that runs, or may fail. It is launched at most once."""
        if commit not in self._releases:
            return False
        self._lab.build([commit])
        if not self._was_downloaded(commit):
            return False
        if self._run.request.options.find in SYMPTOMS:
            return True
        records = self._lab.records()
        if not records.launches_of(commit):
            self._lab.launch([commit], "compare")
        return any(records.launches_of(commit))

    def _was_downloaded(self, commit: str) -> bool:
        return self._lab.records().programs.get(commit) is not None

    def _stands_in(self, release: str, end: str) -> str:
        label = self._commits.label
        return f"{label(release)} stands in for {label(end)}, which {self._why_not(end)}."

    def _why_not(self, commit: str) -> str:
        failure = self._lab.seen.failures.get(commit)
        return failure.reason if failure else "has no release"

    def _launch_failed(self, commit: str, role: str) -> PerfbisectError:
        return end_failed(self._lab.seen, commit, role, self._run.folder / self._runner.progress.name)


def _thinned(commits: Sequence[str]) -> list[str]:
    """Return the nearest few, then the 16th, the 32nd and so on.

    A fault may last a hundred releases, and each try is a request.
    """
    return [
        commit
        for place, commit in enumerate(commits, 1)
        if place <= MOST_SUBSTITUTES or place.bit_count() == 1
    ]


def note_ends(found: TargetResult, asked: CommitRange, used: CommitRange, notices: Sequence[str]) -> None:
    """Add to a result which releases stood for the ends, and any commits that they leave unjudged."""
    found.releases = Releases(good=used.good, bad=used.bad, commit_count=used.count)
    found.notices[:0] = notices
    outside = []
    if not found.look_back:
        outside.append(Span(good=asked.good, bad=used.good))
    outside.append(Span(good=used.bad, bad=asked.bad))
    unjudged = [span for span in outside if asked.repository.count(span.bad, after=span.good)]
    if unjudged and found.verdict == "not_reproduced":
        found.verdict = "inconclusive"
        found.remaining = unjudged
        found.obstacle = "unreleased"
        found.stopped = "The releases inside the range do not differ, and the rest of it has none."


def go_on_from_source(run: Run, found: TargetResult, steps: list[Culprit], goal: Goal) -> list[Culprit]:
    """Replace each step that source builds can narrow, and return the culprits that then stand."""
    culprits = []
    for step in steps:
        share = replace(goal, false_blame=goal.false_blame / len(steps))
        try:
            culprits += _search_from_source(run, found, step, share)
        except OutOfBudget as spent:
            found.stopped = spent.advice
            culprits.append(step)
        except BadInput as error:
            step.note(f"Nothing was built from source: {error.problem}")  # Its fix would be --releases.
            culprits.append(step)
        except PerfbisectError as error:
            step.note(f"The source builds failed: {error.in_brief}")
            culprits.append(step)
    found.findings = [finding for culprit in culprits for finding in culprit.findings]
    found.verdict = verdict_of(found.findings) or found.verdict
    return culprits


def _search_from_source(run: Run, found: TargetResult, step: Culprit, goal: Goal) -> list[Culprit]:
    commits = run.commits.between(step.parent, step.sha)
    workload = step.runner.workload
    workload = replace(workload, options=replace(workload.options, releases=False, asset=None))
    options = replace(run.request.options, releases=False, asset=None)
    request = replace(run.request, options=options, looks_back=False)
    for finding in step.findings:
        assert finding.releases
        finding.releases.command = command_line("bisect", request, commits, workload)
    check_benchmark(workload, request, commits, [commits.good, commits.bad])

    runner = run.runner(commits.project, workload, step.runner.progress)
    runner.progress.begin(Task.SEARCH)
    runner.progress.speeds = ()
    goal = step.goal_within(goal)
    if len(step.findings) == 1:
        goal = replace(goal, metric=step.lead.metric)
    topic = ["source", commits.good, commits.bad]
    compiled = search_line(run, runner, commits, goal, topic, f"source-{commits.bad[:9]}")
    assert found.releases
    found.releases.source_probes += compiled.probes
    if not found.stopped and not compiled.obstacle:
        found.stopped = compiled.stopped

    narrowed = []
    still_standing = []
    for finding in step.findings:
        inner = [each for each in compiled.findings if each.metric == finding.metric]
        is_packaging = _is_packaging(finding, compiled)
        _put_inside(finding, inner, is_packaging=is_packaging)
        narrowed += inner
        if is_packaging:
            _blame_packaging(finding, inner, compiled)
            still_standing.append(finding)
        elif not inner:
            assert finding.releases
            finding.releases.command = None  # This machine has a compiler, and has just tried.
            finding.notes.append(_why_open(compiled, commits))
            still_standing.append(finding)

    compiled.findings = narrowed
    culprits = culprits_of(runner, commits, compiled, goal)
    if still_standing:
        culprits.append(replace(step, findings=still_standing))
    return culprits


def _put_inside(finding: Finding, inner: Sequence[Finding], *, is_packaging: bool) -> None:
    """Give the findings of source builds their part of the step between two releases."""
    assert finding.releases
    share = finding.share
    if is_packaging and inner:
        share *= sum(map(cost_of, inner)) / cost_of(finding)
    for each in inner:
        each.share *= share
        each.releases = finding.releases.model_copy(
            update={"from_source": True, "packaging": False, "command": None}
        )


def _blame_packaging(finding: Finding, inner: Sequence[Finding], compiled: TargetResult) -> None:
    assert finding.releases
    finding.kind = "range"
    finding.share -= sum(each.share for each in inner)
    finding.releases.packaging = True
    finding.releases.compiled = True
    finding.releases.command = None
    finding.releases.in_source = _between_ends(compiled, finding.metric)


def _is_packaging(finding: Finding, compiled: TargetResult) -> bool:
    """Return whether source builds surely lack most of a step that the published ones show."""
    if compiled.verdict == "not_reproduced" and not compiled.metrics:
        return True  # Both ends compile to the same program, or neither has the symptom alone.
    change = _between_ends(compiled, finding.metric)
    if not change or compiled.verdict == "inconclusive":
        return False
    step = math.log1p(finding.change)
    return all(math.log1p(bound) / step < _LEAST_PART_SHOWN for bound in change.interval)


def _between_ends(compiled: TargetResult, metric: str) -> Change | None:
    return next((change for change in compiled.metrics if change.metric == metric), None)


def _why_open(compiled: TargetResult, commits: CommitRange) -> str:
    if compiled.verdict == "gradual":
        return "Source builds of these commits change gradually, with no single step."
    span = compiled.remaining[0] if compiled.remaining else commits
    ends = f"{commits.label(span.good)} and {commits.label(span.bad)}"
    return f"Source builds have not settled it, between {ends}."
