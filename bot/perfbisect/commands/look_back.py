"""`perfbisect BAD`: step back until an older commit is measurably faster."""

from perfbisect.commands.reach import strides
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import end_failed
from perfbisect.errors import Broken, PerfbisectError
from perfbisect.git.releases import MOST_SUBSTITUTES
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import LookBack, OlderCommit, TargetResult
from perfbisect.stats.protocol import EndFailed, Goal
from perfbisect.stats.screen import Look, screen

_ROUNDS, _ROUNDS_TO_CONFIRM = 10, 12
_MOST_FAILURES = 2  # in a row. One may be a commit that was broken for a day
_RETREATS = 3


class Lookout:
    """The search that follows has launches and a test of its own, so `false_blame` is not spent here."""

    def __init__(self, run: Run, runner: Runner, commits: CommitRange, goal: Goal) -> None:
        self._run, self._runner, self._goal, self._commits = run, runner, goal, commits
        self._measurer = run.measurer(runner, commits, "look back")
        self._measurer.require(commits.bad)
        self.seen = LookBack()

    def look(self) -> str | None:
        """A GOOD, if there is one. Fills `seen`, also if the budget runs out."""
        try:
            self._step_back()
        finally:
            self._runner.progress.step, self._runner.progress.speeds = None, ()
            for older in self.seen.tried if self._runner.builder.source.is_published else ():
                older.distance = self._commits.repository.count(self._commits.bad, after=older.commit)
        return self.seen.good

    def without_good(self) -> TargetResult:
        """The verdict when it has found none."""
        name, farthest = self._runner.progress.name, self.seen.farthest
        if not farthest:
            raise PerfbisectError(f"No older commit that was tried can be measured. {self.seen.limit}")
        return TargetResult(name=name, verdict="not_reproduced", metrics=farthest.metrics)

    def _step_back(self) -> None:
        works, failed = 0, list[OlderCommit]()
        for distance in strides(len(self._commits.line) - 1):
            if self.seen.tried and distance <= self.seen.tried[-1].distance:
                continue
            older = self._try(self._nearest_published(distance))
            works, failed = (works, [*failed, older]) if older.skipped else (older.distance, [])
            if self.seen.good or len(failed) == _MOST_FAILURES:
                break
        if failed:
            self._retreat(works, failed[0])
        elif not self.seen.good:
            self.seen.limit = self._commits.limit

    def _nearest_published(self, distance: int) -> int:
        """A tag need not have a file for this machine."""
        line, is_published = self._commits.line, self._runner.builder.source.is_published
        near = range(distance, min(distance + MOST_SUBSTITUTES, len(line))) if is_published else ()
        return next((each for each in near if all(self._measurer.build([line[-1 - each]]))), distance)

    def _retreat(self, works: int, failed: OlderCommit) -> None:
        """The fast commits may lie just on this side of those that fail."""
        for _ in range(_RETREATS):
            if self.seen.good or failed.distance - works < 2:
                break
            older = self._try((works + failed.distance) // 2)
            works, failed = (works, older) if older.skipped else (older.distance, failed)
        if not self.seen.good:
            self.seen.limit = f"{self._commits.label(failed.commit)} {failed.skipped}."

    def _try(self, distance: int) -> OlderCommit:
        commit, bad, measurer = self._commits.line[-1 - distance], self._commits.bad, self._measurer
        older = OlderCommit(commit=commit, distance=distance)
        self._runner.progress.step = f"look back {distance}"
        try:
            if not (all(measurer.build([bad, commit])) and measurer.identical(commit, bad)):
                look = self._compare(commit, _ROUNDS)
                # So many looks would show a gap by chance, so it has to be there on fresh launches too.
                if look.gaps:
                    look = self._compare(
                        commit, _ROUNDS_TO_CONFIRM, max(look.gaps, key=look.gaps.__getitem__)
                    )
                older.metrics = measurer.seen.changes(look.shifts)
                self.seen.good = commit if look.gaps else None
        except EndFailed as failure:
            if bad in measurer.seen.failures:
                folder = self._run.folder / self._runner.progress.name
                raise end_failed(measurer.seen, bad, "BAD", folder) from failure
            older.skipped = measurer.seen.failures.get(commit, Broken("gives no metric")).reason
        self.seen.tried.append(older)
        return older

    def _compare(self, commit: str, rounds: int, metric: str | None = None) -> Look:
        wanted = metric or self._goal.metric
        return screen(
            self._measurer, commit, self._commits.bad, self._goal, lambda x: wanted in (None, x), rounds
        )
