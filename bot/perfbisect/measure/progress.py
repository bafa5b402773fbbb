"""How the work on one target of a run is going."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

from perfbisect.events import Listener, Notice, Progress, Speed
from perfbisect.journal.journal import Journal
from perfbisect.journal.tables import finished_builds
from perfbisect.measure import forecast
from perfbisect.projects.commit_range import CommitRange
from perfbisect.stats.protocol import Stage

_COUNTER = re.compile(r"^\[ *(\d{1,6}/\d{1,6}|\d{1,3}%)\]", re.MULTILINE)  # Ninja's, and CMake's for make
_COMPILER_CALL = re.compile(r"^.* -c .*$", re.MULTILINE)
_SECONDS_BETWEEN_COUNTS = 0.5


@dataclass
class TargetProgress:
    name: str
    _commits: CommitRange
    _journal: Journal
    _listener: Listener
    target_run_id: str = ""  # what the journal files this work under
    step: str | None = None  # overrides the search's own name for what it does
    new_launches: int = 0  # without those that were replayed
    launch_seconds: list[float] = field(default_factory=list)
    speeds: Sequence[Speed] = ()
    _stage: Stage | None = None
    _candidates: Callable[[], int] = lambda: 0
    _stage_began: int = 0
    _build_seconds: list[float] = field(default_factory=list)
    _doing: str = ""
    _compiled: int = 0
    _counted_at: float = 0

    def enter(self, stage: Stage, candidates: Callable[[], int]) -> None:
        """`candidates` counts the different builds in the stage's span."""
        if not self._stage or (self._stage.purpose, self._stage.for_more) != (stage.purpose, stage.for_more):
            self._stage_began = len(self.launch_seconds)
        self._stage, self._candidates = stage, candidates

    def say(self, doing: str) -> None:
        self._doing, self._compiled, self._counted_at = doing, 0, 0
        self._tell("")

    def hear_build(self, lines: str) -> None:
        self._compiled += len(_COMPILER_CALL.findall(lines))
        if counters := _COUNTER.findall(lines):
            self._tell(counters[-1])
        elif lines and self._compiled:
            self._tell(f"file {self._compiled}")

    def count(self, how_far: str) -> None:
        if time.perf_counter() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._counted_at = time.perf_counter()
            self._tell(how_far)

    def notice(self, text: str) -> None:
        """For now, and for the result."""
        if text not in self._journal.tallies(self.target_run_id, "notice"):
            self.tally("notice", text, 1)
            self._listener(Notice(text))

    def name_of(self, tree: str, commit: str) -> str:
        return self._commits.label(commit) + " (modified)" * (tree != self._commits.repository.tree(commit))

    def usual_build_seconds(self, settings_key: str) -> float:
        """On this machine, lately. Infinite if it has no record of one."""
        seconds = finished_builds(self._journal, settings_key)["seconds"].tail(9)
        return math.inf if seconds.empty else float(seconds.median())

    def note_builds(self, settings_key: str) -> None:
        builds = finished_builds(self._journal, settings_key)
        self._build_seconds = list(builds["seconds"][builds["target_run_id"] == self.target_run_id])

    def tally(self, kind: str, name: str, amount: float) -> None:
        self._journal.tally(self.target_run_id, kind, name, amount)

    @contextmanager
    def spending(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            name = f"{self.step}: {activity}" if self.step in ("upstream", "explain") else activity
            self.tally("seconds", name, time.perf_counter() - started)

    def _tell(self, compiler: str) -> None:
        commits = self._commits
        stage = self._stage or Stage("reproduce", commits.good, commits.bad, len(commits.line) - 1)
        step = self.step or ("look for more" if stage.for_more else stage.purpose)
        span = commits.label(stage.low), commits.label(stage.high), stage.commits_left
        work = self._journal.build_count(self.target_run_id), len(self.launch_seconds)
        self._listener(
            Progress(self.name, step, self._doing, *span, *work, self._seconds_left(), compiler, self.speeds)
        )

    def _seconds_left(self) -> float | None:
        if not (self._stage and self.launch_seconds) or self.step:
            return None
        candidates = 1 if self._stage.for_more or self._stage.purpose == "confirm" else self._candidates()
        launches = forecast.launches_left(
            self._stage, candidates, len(self.launch_seconds) - self._stage_began
        )
        builds = max(forecast.probes(candidates), self._doing.startswith(("building", "downloading")))
        building = builds * forecast.next_build_seconds(self._build_seconds)
        return building + launches * fmean(self.launch_seconds[-6:])
