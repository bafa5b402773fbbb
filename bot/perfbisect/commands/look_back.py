"""`perfbisect BAD`: goes back through history until an older commit is faster, or lacks BAD's symptom."""

from collections.abc import Mapping

from perfbisect.commands.preflight import look_back_distances
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds, speeds_in
from perfbisect.commands.symptom_result import sightings, what_the_ends_do, why_skipped
from perfbisect.commands.verdict import end_failed
from perfbisect.errors import PerfbisectError
from perfbisect.events import Task
from perfbisect.git.releases import MOST_SUBSTITUTES
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import LookBack, OlderCommit, Sightings, TargetResult
from perfbisect.search.compare import look_for_gap
from perfbisect.search.outcome import Comparison, EndFailed, Goal
from perfbisect.search.symptoms import Ends, open_ends
from perfbisect.sought import SYMPTOMS

_ROUNDS_TO_LOOK = 10
_ROUNDS_TO_CONFIRM = 12
_MOST_FAILURES_IN_A_ROW = 2  # One may be a commit that was broken for a day.
_MOST_RETREATS = 3


class GoodFinder:
    """Finds a GOOD for a bisect that was given only BAD.

    The search that follows has launches and a test of its own, so `false_blame` is not spent here.
    """

    def __init__(self, run: Run, runner: Runner, commits: CommitRange, goal: Goal) -> None:
        self._run = run
        self._runner = runner
        self._commits = commits
        self._goal = goal
        self._is_published = runner.builder.source.is_published
        self._first_looks = run.lab(runner, commits, "look back", [commits.bad])
        # So many looks would show a gap by chance, so it has to be there on fresh launches too.
        self._second_looks = run.lab(runner, commits, ["look back", "again"], [commits.bad])
        self._speeds = KnownSpeeds()
        self._so_far = LookBack()  # Its distances are positions in the line, which may be one of releases.

    def find(self) -> str | None:
        """Return an older commit that differs from BAD, or None if there is none within reach."""
        try:
            self._go_back()
        finally:
            self._runner.progress.begin(Task.SEARCH)
            self._runner.progress.speeds = ()
        return self._so_far.good

    def speeds_of_good(self) -> Mapping[str, float]:
        """Return the speeds that were measured of the GOOD that was found."""
        return self._speeds.of(self._so_far.good) if self._so_far.good else {}

    def without_good(self) -> TargetResult:
        """Return the verdict for when no GOOD was found."""
        farthest = self._so_far.farthest
        if not farthest:
            raise PerfbisectError(f"No older commit that was tried can be measured. {self._so_far.limit}")
        return TargetResult(
            name=self._runner.progress.name, verdict="not_reproduced", metrics=farthest.metrics
        )

    def summary(self, found: TargetResult) -> LookBack:
        """Return what was tried, with the speeds that the search's result gives the same commits."""
        summary = self._so_far.model_copy(deep=True)
        speeds = speeds_in(found)
        bad = self._commits.bad
        for older in summary.tried:
            older.metrics = speeds.on_scale(older.commit, bad, older.metrics)
            if self._is_published:
                older.distance = self._commits.repository.count(bad, after=older.commit)
        return summary

    @property
    def _is_over(self) -> bool:
        return bool(self._so_far.good)

    def _go_back(self) -> None:
        tried = self._so_far.tried
        working_distance = 0
        failed: list[OlderCommit] = []
        for distance in look_back_distances(len(self._commits.line) - 1):
            if tried and distance <= tried[-1].distance:
                continue
            older = self._try(self._nearest_available(distance))
            if older.skipped:
                failed.append(older)
            else:
                working_distance = older.distance
                failed.clear()
            if self._is_over or len(failed) == _MOST_FAILURES_IN_A_ROW:
                break
        if failed:
            self._retreat(working_distance, failed[0])
        elif not self._is_over:
            self._so_far.limit = self._commits.limit

    def _nearest_available(self, distance: int) -> int:
        """Return this distance, or a little more if its release has no file for this machine."""
        if self._is_published:
            line = self._commits.line
            for candidate in range(distance, min(distance + MOST_SUBSTITUTES, len(line))):
                if self._builds(line[-1 - candidate]):
                    return candidate
        return distance

    def _builds(self, commit: str) -> bool:
        self._first_looks.build([commit])
        try:
            return self._first_looks.records().programs[commit] is not None
        except EndFailed as failure:
            raise self._bad_failed(self._first_looks) from failure

    def _retreat(self, working_distance: int, failed: OlderCommit) -> None:
        """Try the commits just on this side of those that fail, since the fast ones may lie there."""
        for _ in range(_MOST_RETREATS):
            if self._so_far.good or failed.distance - working_distance < 2:
                break
            older = self._try((working_distance + failed.distance) // 2)
            if older.skipped:
                failed = older
            else:
                working_distance = older.distance
        if not self._so_far.good:
            self._so_far.limit = f"{self._commits.label(failed.commit)} {failed.skipped}."

    def _try(self, distance: int) -> OlderCommit:
        older = OlderCommit(commit=self._commits.line[-1 - distance], distance=distance)
        self._runner.progress.begin(Task.LOOK_BACK, str(distance))
        self._examine(older)
        self._so_far.tried.append(older)
        return older

    def _examine(self, older: OlderCommit) -> None:
        """Compare an older commit with BAD, and make it the GOOD if they differ."""
        commit = older.commit
        bad = self._commits.bad
        lab = self._first_looks
        try:
            lab.build([bad, commit])
            if not lab.records().is_same(commit, bad):
                look = self._look(lab, commit, _ROUNDS_TO_LOOK, self._goal.metric)
                if look.gaps:
                    lab = self._second_looks
                    clearest = max(look.gaps, key=look.gaps.__getitem__)
                    look = self._look(lab, commit, _ROUNDS_TO_CONFIRM, clearest)
                older.metrics = self._speeds.on_scale(commit, bad, lab.seen.changes(look.shifts))
                if look.gaps:
                    self._so_far.good = commit
        except EndFailed as failure:
            if bad in lab.seen.failures:
                raise self._bad_failed(lab) from failure
            older.skipped = lab.seen.why_unusable(commit)

    def _look(self, lab: JournalLab, commit: str, most_rounds: int, metric: str | None) -> Comparison:
        ends = commit, self._commits.bad
        return look_for_gap(lab, ends, self._goal, most_rounds, lambda name: metric in (None, name))

    def _bad_failed(self, lab: JournalLab) -> PerfbisectError:
        return end_failed(lab.seen, self._commits.bad, "BAD", self._run.folder / self._runner.progress.name)


class _SymptomGoodFinder(GoodFinder):
    """Finds an older commit that lacks BAD's failure, or that gives another output."""

    _instead = ""  # It is set if BAD itself does not fail, so that no older commit could help.

    @property
    def _is_over(self) -> bool:
        return bool(self._so_far.good or self._instead)

    def without_good(self) -> TargetResult:
        name = self._runner.progress.name
        if self._instead:
            return TargetResult(name=name, verdict="not_reproduced", instead=self._instead)
        found = super().without_good()
        bad = self._commits.label(self._commits.bad)
        alike = "gives the output of" if self._goal.find == "output" else "fails in the same way as"
        found.instead = f"Each older commit that could be judged {alike} {bad}."
        return found

    def _examine(self, older: OlderCommit) -> None:
        lab = self._first_looks
        bad = self._commits.bad
        try:
            opening = open_ends(lab, older.commit, bad, self._goal, self._runner.workload.allowed_rounding)
        except EndFailed as failure:
            if failure.variant == bad:
                raise self._bad_failed(lab) from failure
            older.skipped = why_skipped(lab, older.commit, self._goal)
            return
        endings = lab.records().endings[older.commit]
        if opening.followed:
            older.sightings = sightings(opening.followed.count(endings))
        if opening.ends is Ends.DIFFER:
            self._so_far.good = older.commit
        elif self._goal.find == "output":
            older.sightings = Sightings(shown=len(endings), launches=len(endings))
        elif opening.ends in (Ends.NEITHER, Ends.REVERSED):
            self._instead = what_the_ends_do(lab, self._commits, self._goal, opening.ends, older.commit, bad)


def good_finder(run: Run, runner: Runner, commits: CommitRange, goal: Goal) -> GoodFinder:
    if goal.find in SYMPTOMS:
        return _SymptomGoodFinder(run, runner.for_symptoms(), commits, goal)
    return GoodFinder(run, runner, commits, goal)
