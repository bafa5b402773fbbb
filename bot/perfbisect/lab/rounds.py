"""One round: a launch of each subject in random order, with the machine to itself."""

import math
import os
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from perfbisect.builds.source import Build
from perfbisect.errors import Broken, FailureKind, LongLaunch, MachineFailure, OutOfBudget
from perfbisect.journal.journal import Conditions, Launch, StoredRound, now
from perfbisect.lab.runner import AdaptShell, Runner, completing, unchanged
from perfbisect.lab.turns import FailedInTurns, PlannedLaunch, Turns
from perfbisect.machine import faults
from perfbisect.machine.faults import noting_disturbance
from perfbisect.search.records import Costs, Variant
from perfbisect.system.home import home
from perfbisect.system.other_work import WorkMeter
from perfbisect.system.secrets import hide_within
from perfbisect.system.turn import Turn

_ATTEMPTS = 3
_REPEATS_WHEN_DISTURBED = 3
# A launch hangs when it takes this many times as long as the slowest one that worked.
_HANG_FACTOR = 15
_FIRST_ROUND_HANG_FACTOR = 200  # The ends may be 100 times apart.
_LEAST_HANG_SECONDS = 15
_FIRST_HANG_SECONDS = 600  # Where a hang may be what is sought, the usual hour is too long to wait for it.
_random = random.SystemRandom()
_ALONE = Turn()


@dataclass(frozen=True)
class Subject:
    """What a variant stands for."""

    runner: Runner
    commit: str
    tree: str
    args: tuple[str, ...] = ()
    is_modified: bool = False  # The tree is not the commit's own.
    # An end is built even if it has failed to in an earlier command, as the user may have fixed the cause.
    is_end: bool = field(default=False, compare=False)

    def with_more_args(self, args: tuple[str, ...]) -> "Subject":
        return replace(self, args=self.args + args)

    def build(self) -> Build | Broken:
        """Return its build, which is made if it is not in the store."""
        return self.runner.obtain({self.tree: self.commit}, retry_failure=self.is_end)[0]

    def is_same_program(self, other: "Subject", *, must_run: bool) -> bool:
        """Return whether the stored builds prove it. With `must_run`, they also have to be seen to run."""
        if (self.runner, self.args) != (other.runner, other.args):
            return False
        build = self._shared_build(other)
        if not build:
            return False
        if not (must_run or self.runner.may_lack_code(build, self.args)):
            return True
        try:
            self.runner.output(self.tree, self.commit, self.args)
        except Broken:
            return False
        # That launch may have had code added to a lean build, which the other then needs too.
        other.build()
        return bool(self._shared_build(other))

    def _shared_build(self, other: "Subject") -> Build | None:
        own = self.runner.builder.find(self.tree)
        others = self.runner.builder.find(other.tree)
        if isinstance(own, Build) and isinstance(others, Build) and own.identity == others.identity:
            return own
        return None


class Launcher:
    """Launches the rounds of one experiment, and tells a broken commit from a broken machine."""

    def __init__(self, runner: Runner) -> None:
        self.first_round_cutoff = math.inf  # A launch of the first round raises `LongLaunch` after this.
        self._target = runner.workload.target
        self._config = runner.workload.config
        self._lock = runner.lock
        self._progress = runner.progress
        self.expects_failures = runner.expects_failures
        self._turns = Turns(runner.progress)
        self._slowest = 0.0
        self._has_rounds = False
        self._working: dict[Variant, tuple[Subject, Build]] = {}
        self._constant_disturbances: set[str] = set()  # Measuring again does not escape these.

    def note_round(self, stored: StoredRound, costs: Mapping[Variant, Costs]) -> None:
        """Learn how long a launch takes and how noisy it is, from a round that is new or was stored."""
        self._has_rounds = True
        self._turns.note_round(stored, costs)
        for launch in stored.launches:
            if not launch.failure:
                self._slowest = max(self._slowest, launch.seconds)

    def run_round(
        self, subjects: Mapping[Variant, Subject], *, is_timed: bool = True
    ) -> tuple[list[Launch], Conditions]:
        """Launch each subject once. The round is repeated if something else was using the machine.

        One that is launched only for a counter is never repeated, and takes no turns.
        """
        repeats = 0
        while True:
            launches, conditions, disturbance = completing(lambda: self._try_round(subjects, is_timed))
            if not (disturbance and is_timed):
                return launches, conditions
            if repeats == _REPEATS_WHEN_DISTURBED:
                self._constant_disturbances.add(disturbance)
            if disturbance in self._constant_disturbances:
                self._progress.tally("kept", disturbance, 1)
                return launches, conditions
            self._progress.tally("repeated", disturbance, 1)
            repeats += 1

    def _try_round(
        self, subjects: Mapping[Variant, Subject], is_timed: bool
    ) -> tuple[list[Launch], Conditions, str | None]:
        """Return the launches, their conditions, and what disturbed them if anything did."""
        limit = self._config.search.max_launches
        if self._progress.new_launches + len(subjects) > limit:
            raise OutOfBudget(f"The {limit} launches of search.max_launches are spent")
        builds = {variant: subject.build() for variant, subject in subjects.items()}
        self._progress.say("measuring")
        with self._lock.hold(measuring=True), self._progress.spending("measuring"):
            adapt = self._turns.heap_offset([subject.runner for subject in subjects.values()])
            with noting_disturbance(self._target) as disturbance:
                meter = WorkMeter()
                launches, in_turns = self._launch_all(subjects, builds, adapt, is_timed)
                conditions = Conditions(in_turns, *meter.read())
            if not self.expects_failures:
                self._check_machine(launches)
        return launches, conditions, disturbance.reason

    def _launch_all(
        self,
        subjects: Mapping[Variant, Subject],
        builds: Mapping[Variant, Build | Broken],
        adapt: AdaptShell,
        is_timed: bool,
    ) -> tuple[list[Launch], bool]:
        """Return the launches, and whether they took turns. After a failure in turns, they do not."""
        planned = []
        for variant in shuffled(subjects):
            subject = subjects[variant]
            build = builds[variant]
            if isinstance(build, Build):
                run = partial(self._launch, variant, subject, build)
                planned.append(PlannedLaunch(subject.runner, build, subject.args, self.timeout(), run))
        failures: dict[Variant, list[str]] = {variant: [] for variant in subjects}
        may_take_turns = is_timed and len(planned) == len(subjects)
        try:
            launches = self._turns.launch(planned, adapt) if may_take_turns else None
            if launches:
                return launches, True
        except FailedInTurns as error:
            # Until turns have been seen to work, the failure may be theirs and not the commit's.
            if self._turns.have_worked:
                failures[error.variant].append(error.reason)
        launches = [
            self._launch_with_retries(variant, subjects[variant], builds[variant], adapt, failures[variant])
            for variant in shuffled(subjects)
        ]
        return launches, False

    def _launch_with_retries(
        self,
        variant: Variant,
        subject: Subject,
        build: Build | Broken,
        adapt: AdaptShell = unchanged,
        earlier_failures: Sequence[str] = (),
    ) -> Launch:
        """Try a few times, since a launch may fail by chance, and a commit must not be skipped for that."""
        if self.expects_failures:
            return self._launch(variant, subject, build, unchanged)
        failures = list(earlier_failures)
        for attempt in range(_ATTEMPTS):
            launch = self._launch(variant, subject, build, unchanged if attempt else adapt)
            if not launch.failure:
                break
            failures.append(launch.failure)
            # A hang is dear, so it gets one more try, and only if the variant has run before.
            has_hung = launch.failure_kind is FailureKind.TIME_LIMIT
            if has_hung and (attempt > 0 or variant not in self._working):
                break
        if variant in self._working and not subject.is_modified:
            for reason in failures:
                self._progress.tally("failed", f"{subject.commit} {reason}", 1)
        if launch.failure:
            return launch
        return replace(launch, failed_attempts=failures)

    def _launch(
        self,
        variant: Variant,
        subject: Subject,
        build: Build | Broken,
        adapt: AdaptShell,
        turn: Turn = _ALONE,
    ) -> Launch:
        runner = subject.runner
        launch = Launch(variant, subject.commit, runner.machine, subject.args, now())
        if isinstance(build, Broken):
            return _failed(launch, build, seconds=0)
        timeout = self.timeout()
        cutoff = math.inf if self._has_rounds else self.first_round_cutoff
        started = turn.clock()
        try:
            reading = runner.launch(build, min(timeout, cutoff), subject.args, adapt)
        except Broken as failure:
            if failure.kind is FailureKind.TIME_LIMIT and cutoff < timeout:
                raise LongLaunch from failure
            faults.check_launch_failure(failure, runner.workload.target)
            if self.expects_failures:
                self._progress.new_launches += 1
            return _failed(launch, failure, turn.clock() - started)
        seconds = turn.clock() - started
        self._slowest = max(self._slowest, seconds)
        self._working[variant] = subject, build
        self._progress.new_launches += 1
        return replace(
            launch,
            seconds=seconds,
            metrics={name: value.stored() for name, value in reading.values.items()},
            settings=reading.settings,
            row_notes=hide_within(reading.row_notes.stored()),
            output=reading.output,
        )

    def timeout(self) -> float:
        """Return the limit that the user has set, or else one that follows from the launches so far."""
        table = self._config.workload
        if "timeout" in table.model_fields_set:
            return table.timeout
        if not self._slowest:
            return _FIRST_HANG_SECONDS if self.expects_failures else table.timeout
        factor = _HANG_FACTOR if self._has_rounds else _FIRST_ROUND_HANG_FACTOR
        return min(table.timeout, max(_LEAST_HANG_SECONDS, factor * self._slowest))

    def _check_machine(self, launches: Sequence[Launch]) -> None:
        """Raise `MachineFailure` if the round ended in a failure, and a build that worked now fails too."""
        if not (launches[-1].failure and self._working):
            return
        failed = {launch.variant for launch in launches if launch.failure}
        variant = min(self._working, key=lambda each: each in failed)
        witness = self._launch_with_retries(variant, *self._working[variant])
        if witness.failure:
            raise MachineFailure(
                f"{witness.commit[:9]} ran before but now fails ({witness.failure}), so the machine is at "
                f"fault. Fix it and run this again.\n{log_tail(witness.log)}"
            )


def _failed(launch: Launch, failure: Broken, seconds: float) -> Launch:
    return replace(
        launch, seconds=seconds, failure=failure.reason, log=failure.log, failure_kind=failure.kind
    )


def shuffled(variants: Collection[Variant]) -> list[Variant]:
    return _random.sample(list(variants), len(variants))


def log_tail(log: str) -> str:
    """Return the end of a log for a message that may be posted, without the paths that name the user."""
    return "\n".join(line[:300] for line in without_own_folders(log).strip().splitlines()[-20:])


def without_own_folders(text: str) -> str:
    for folder, name in ((home(), "$PERFBISECT_HOME"), (Path.home(), "~")):
        text = text.replace(f"{folder}{os.sep}", f"{name}{os.sep}")
    return text
