"""How the work on one target of a run is going, and how much of it is left."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean, median

from perfbisect.events import Listener, Notice, Progress, SmallGap, Speed, Task
from perfbisect.journal.journal import Journal
from perfbisect.lab.forecast import launches_left, may_have_no_step, next_build_seconds, probes_needed
from perfbisect.projects.commit_range import CommitRange
from perfbisect.search.records import Stage

_BUILD_COUNTER = re.compile(r"^\[ *(\d{1,6}/\d{1,6}|\d{1,3}%)\]", re.MULTILINE)  # Ninja's or CMake's.
_COMPILER_CALL = re.compile(r"^.* -c .*$", re.MULTILINE)
_SECONDS_BETWEEN_COUNTS = 0.5
_RECENT_BUILDS = 9
_RECENT_LAUNCHES = 6


class TargetProgress:
    """Tells the listener what is being done, and keeps the sums that the result reports."""

    def __init__(self, name: str, commits: CommitRange, journal: Journal, listener: Listener) -> None:
        self.name = name
        self.target_run_id = ""  # The journal files this work under it, once the run has started.
        self.new_launches = 0  # Those that were stored before this command do not count.
        self.speeds: Sequence[Speed] = ()
        self._launch_seconds: list[float] = []
        self._counted_rounds: set[tuple[str, int]] = set()
        self._commits = commits
        self._journal = journal
        self._listener = listener
        self._task = Task.SEARCH
        self._task_detail = ""
        self._stage: Stage | None = None
        self._count_candidates: Callable[[], int] = lambda: 0
        self._launches_before_stage = 0
        self._launches_before_search = 0  # Those may be of another workload, so they forecast nothing.
        self._is_on_cheaper_workload = False
        self._has_told_small_gap = False
        self._build_count: int | None = None
        self._next_build_seconds = 0.0
        self._doing = ""
        self._is_building = False
        self._is_downloading = False
        self._files_compiled = 0
        self._counted_at = 0.0

    def begin(self, task: Task, detail: str = "") -> None:
        """Say what the work from now on is for."""
        self._task = task
        self._task_detail = detail

    @contextmanager
    def meanwhile(self, task: Task) -> Iterator[None]:
        """Do another task, and then return to the present one."""
        present = self._task, self._task_detail
        self.begin(task)
        try:
            yield
        finally:
            self.begin(*present)

    @contextmanager
    def on_cheaper_workload(self) -> Iterator[None]:
        """Say that the search inside is not on the user's workload, so that its launches forecast nothing."""
        earlier = self._is_on_cheaper_workload
        self._is_on_cheaper_workload = True
        try:
            yield
        finally:
            self._is_on_cheaper_workload = earlier

    def count_round(self, experiment: str, number: int, launch_seconds: Sequence[float]) -> None:
        """Count a round's launches once, however often its experiment is opened."""
        if (experiment, number) not in self._counted_rounds:
            self._counted_rounds.add((experiment, number))
            self._launch_seconds += launch_seconds

    def time_launches_anew(self) -> None:
        """Note that a search begins, whose time is forecast only from its own launches."""
        if self._task is Task.SEARCH:
            self._launches_before_search = len(self._launch_seconds)

    def enter(self, stage: Stage, count_candidates: Callable[[], int]) -> None:
        """Note the search's stage. `count_candidates` counts the different builds in its span."""
        last = self._stage
        if not last or (last.purpose, last.for_more) != (stage.purpose, stage.for_more):
            self._launches_before_stage = len(self._launch_seconds)
        self._stage = stage
        self._count_candidates = count_candidates

    def say(self, doing: str, *, is_building: bool = False, is_downloading: bool = False) -> None:
        """Tell the listener what is being done right now."""
        self._doing = doing
        self._is_building = is_building or is_downloading
        self._is_downloading = is_downloading
        self._files_compiled = 0
        self._counted_at = 0
        self._tell("")

    def hear_build(self, lines: str) -> None:
        """Read how far a build has come from its latest output."""
        self._files_compiled += len(_COMPILER_CALL.findall(lines))
        counters = _BUILD_COUNTER.findall(lines)
        if counters:
            self._tell(counters[-1])
        elif lines and self._files_compiled:
            self._tell(f"file {self._files_compiled}")

    def count(self, how_far: str) -> None:
        """Tell the listener how far a download has come, unless it has just been told."""
        if time.perf_counter() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._counted_at = time.perf_counter()
            self._tell(how_far)

    def notice(self, text: str) -> None:
        """Tell the listener once, and keep the text for the result."""
        if text not in self._journal.tallies(self.target_run_id, "notice"):
            self.tally("notice", text, 1)
            self._listener(Notice(text))

    def tell_small_gap(self, gap: SmallGap) -> None:
        """Tell the listener once, although a target may have several searches."""
        if not self._has_told_small_gap:
            self._has_told_small_gap = True
            self._listener(gap)

    def name_of(self, tree: str, commit: str) -> str:
        """Return what the user is to call a tree that is built at this commit."""
        label = self._commits.label(commit)
        if tree == self._commits.repository.tree(commit):
            return label
        return f"{label} (modified)"

    def usual_build_seconds(self, settings_key: str) -> float:
        """Return how long such a build has taken here lately, or infinity if there has been none."""
        recent = self._journal.finished_builds(settings_key)[-_RECENT_BUILDS:]
        return median(build.seconds for build in recent) if recent else math.inf

    def note_builds(self, settings_key: str, *, are_lean: bool) -> None:
        """Take in the builds that have just been made."""
        builds = self._journal.finished_builds(settings_key)
        seconds = [build.seconds for build in builds if build.target_run_id == self.target_run_id]
        self._next_build_seconds = next_build_seconds(seconds, are_lean=are_lean)
        self._build_count = None

    def tally(self, kind: str, name: str, amount: float) -> None:
        self._journal.tally(self.target_run_id, kind, name, amount)

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        """Add the time of the work inside to that of an activity. Take any lock first: a wait is no work."""
        if self._task in (Task.UPSTREAM, Task.EXPLAIN):
            activity = f"{self._task}: {activity}"
        started = time.perf_counter()
        try:
            yield
        finally:
            self.tally("seconds", activity, time.perf_counter() - started)

    def _tell(self, compiler_count: str) -> None:
        commits = self._commits
        stage = self._stage or Stage("reproduce", commits.good, commits.bad, len(commits.line) - 1)
        is_narrowing = self._task is Task.UPSTREAM or (self._task is Task.SEARCH and not stage.for_more)
        if self._build_count is None:
            self._build_count = self._journal.build_count(self.target_run_id)
        progress = Progress(
            target=self.name,
            task=self._task_name(stage),
            doing=self._doing,
            low=commits.label(stage.low),
            high=commits.label(stage.high),
            commits_left=stage.commits_left,
            builds=self._build_count,
            launches=len(self._launch_seconds),
            seconds_left=self._seconds_left(),
            compiler=compiler_count,
            speeds=self.speeds,
            is_narrowing=is_narrowing,
            is_downloading=self._is_downloading,
        )
        self._listener(progress)

    def _task_name(self, stage: Stage) -> str:
        if self._task is not Task.SEARCH:
            return f"{self._task} {self._task_detail}".rstrip()
        name: str = stage.purpose
        if stage.for_more:
            name = "check that it lasts" if stage.symptom_chance else "look for more"
        return f"{name} (cheaper)" if self._is_on_cheaper_workload else name

    def _seconds_left(self) -> float | None:
        stage = self._stage
        timed = self._launch_seconds[self._launches_before_search :]
        if self._task is not Task.SEARCH or self._is_on_cheaper_workload or not stage or not timed:
            return None
        launched = len(self._launch_seconds) - self._launches_before_stage
        if may_have_no_step(stage, launched):
            return None
        candidates = 1 if stage.for_more or stage.purpose == "confirm" else self._count_candidates()
        launches = launches_left(stage, candidates, launched)
        builds = probes_needed(candidates)
        if self._is_building:
            builds = max(builds, 1)
        seconds_per_launch = fmean(timed[-_RECENT_LAUNCHES:])
        return builds * self._next_build_seconds + launches * seconds_per_launch
