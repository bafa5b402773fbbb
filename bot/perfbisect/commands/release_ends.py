"""--releases: the line of releases to search, between two that run here."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from perfbisect.builds.published import PublishedBuild
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import end_failed
from perfbisect.errors import BadInput, PerfbisectError
from perfbisect.git.releases import MOST_SUBSTITUTES, releases_around
from perfbisect.git.remotes import fetch_advice
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Releases, Span, TargetResult


class ReleaseEnds:
    """An end without a usable release gives way to one further out, so that the range keeps its culprit."""

    def __init__(self, run: Run, runner: Runner) -> None:
        source = runner.builder.source
        assert isinstance(source, PublishedBuild)
        self._run, self._runner, self._commits, self._source = run, runner, run.commits, source
        self._around = releases_around(run.commits.repository, source.tags, run.commits.line)
        self._all = [*self._around.before, *self._around.inside, *self._around.after]
        self._measurer = run.measurer(runner, run.commits, "release ends")
        self._measurer.require(*self._all)
        self._works: dict[str, bool] = {}

    def line(self) -> CommitRange:
        """Its notices name each end that had to move."""
        good, bad, notices = json.loads(self._measurer.remembered("ends", self._choose))
        if notices and (recheck := self._measurer.recheck).is_due:
            with recheck.going_on():
                if json.loads(self._choose())[:2] != [good, bad]:
                    raise recheck.outdated("other releases can now stand for the ends")
        line = [good, *(each for each in self._around.inside if self._is_between(good, each, bad)), bad]
        return replace(self._commits.along(line), notices=notices)

    def _is_between(self, good: str, commit: str, bad: str) -> bool:
        def position(each: str, otherwise: int) -> int:
            return self._all.index(each) if each in self._all else otherwise

        return position(good, -1) < self._all.index(commit) < position(bad, len(self._all))

    def _choose(self) -> str:
        around, commits, looks_back = self._around, self._commits, self._run.request.looks_back
        if len(self._all) < 2:
            raise BadInput(
                f"{commits.repository.name} has no tags of releases between these versions. "
                f"{fetch_advice(commits.repository)} Or leave out --releases."
            )
        self._runner.progress.step = "find releases"
        try:
            self._refuse_if_neither_runs()
            inward = [each for each in reversed(around.inside) if each != commits.good]
            bad = self._first_usable(commits.bad, "BAD", around.after, inward)
            older = around.inside[: around.inside.index(bad)] if bad in around.inside else around.inside
            if looks_back and older:
                good = older[0]  # it is tried in its turn
            else:
                good = self._first_usable(commits.good, "GOOD", around.before[::-1], older)
        finally:
            self._runner.progress.step = None
        moved = [(commits.bad, bad)] if looks_back else [(commits.good, good), (commits.bad, bad)]
        notices = [
            f"{commits.label(used)} stands in for {commits.label(end)}, which {self._why_not(end)}."
            for end, used in moved
            if end != used
        ]
        return json.dumps([good, bad, notices])

    def _refuse_if_neither_runs(self) -> None:
        """Then the cause is the machine or the model, and more downloads would not help."""
        ends = self._commits.bad, self._commits.good
        if self._run.request.looks_back or any(map(self._is_usable, ends)):
            return
        if all(self._why_not(end).startswith("does not run") for end in ends):
            raise self._failed(ends[0], "BAD")

    def _first_usable(self, end: str, role: str, outward: Sequence[str], inward: Sequence[str]) -> str:
        tried = [end, *_thinned(outward), *_thinned([each for each in inward if each != end])]
        if found := next(filter(self._is_usable, tried), None):
            return found
        nearest = next((each for each in tried if each in self._works), end)
        if self._why_not(nearest).startswith("does not run"):
            raise self._failed(nearest, role)
        raise BadInput(
            f"{role} ({self._commits.label(nearest)}) {self._why_not(nearest)}. Nor has any near it, at "
            f"{self._source.host.name}. Leave out --releases to build from source."
        )

    def _is_usable(self, commit: str) -> bool:
        if commit in self._all and commit not in self._works:
            measurer = self._measurer
            self._works[commit] = all(measurer.build([commit])) and bool(
                measurer.measure([commit], "compare")
            )
        return self._works.get(commit, False)

    def _why_not(self, commit: str) -> str:
        failure = self._measurer.seen.failures.get(commit)
        return failure.reason if failure else "has no release"

    def _failed(self, commit: str, role: str) -> PerfbisectError:
        return end_failed(self._measurer.seen, commit, role, self._run.folder / self._runner.progress.name)


def note_ends(found: TargetResult, asked: CommitRange, used: CommitRange, notices: Sequence[str]) -> None:
    """No change between two releases inside the range says nothing of the commits around them."""
    found.releases = Releases(good=used.good, bad=used.bad, commit_count=used.count)
    found.notices[:0] = notices
    spans = [Span(good=used.bad, bad=asked.bad)]
    spans[:0] = [Span(good=asked.good, bad=used.good)] * (not found.look_back)
    left = [span for span in spans if asked.repository.count(span.bad, after=span.good)]
    if left and found.verdict == "not_reproduced":
        found.verdict, found.remaining, found.obstacle = "inconclusive", left, "unreleased"
        found.stopped = "The releases inside the range do not differ, and the rest of it has none."


def _thinned(commits: Sequence[str]) -> Iterator[str]:
    """Then the 16th, the 32nd and so on: a fault may last a hundred releases, and each try is a request."""
    return (each for at, each in enumerate(commits, 1) if at <= MOST_SUBSTITUTES or at.bit_count() == 1)
