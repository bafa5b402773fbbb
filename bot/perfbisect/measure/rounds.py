"""One round: a launch of each subject in random order, with the machine to itself."""

import os
import random
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from perfbisect.builds.source import Build
from perfbisect.config import Config
from perfbisect.errors import Broken, MachineFailure, OutOfBudget
from perfbisect.journal.records import Launch, now
from perfbisect.machine import faults
from perfbisect.machine.faults import check_health, noting_disturbance
from perfbisect.machine.targets import Target
from perfbisect.measure.progress import TargetProgress
from perfbisect.measure.runner import Runner, completing
from perfbisect.system.home import home
from perfbisect.system.locks import MachineLock

_ATTEMPTS = 3
_REPEATS_WHEN_DISTURBED = 3
# A launch hangs when it takes this many times the slowest one that worked. Ends may be 100 times apart.
_HANG_FACTOR, _FIRST_ROUND_HANG_FACTOR = 15, 200
_LEAST_HANG_SECONDS = 15
_coin = random.SystemRandom()


@dataclass(frozen=True)
class Subject:
    """What a node of the search stands for."""

    runner: Runner
    commit: str
    tree: str
    args: tuple[str, ...] = ()
    modified: bool = False  # the tree is not the commit's own

    def build(self) -> Build | Broken:
        return self.runner.obtain({self.tree: self.commit})[0]


class Rounds:
    def __init__(self, target: Target, config: Config, lock: MachineLock, progress: TargetProgress) -> None:
        self._target, self._config, self._lock, self._progress = target, config, lock, progress
        self._slowest = 0.0
        self._rounds = 0
        self._working: dict[str, tuple[Subject, Build]] = {}
        self._retried: list[tuple[str, str]] = []
        self._constant: set[str] = set()  # disturbances that measuring again does not escape

    def remember(self, launches: list[Launch]) -> None:
        self._rounds += 1
        self._slowest = max([self._slowest, *(each.seconds for each in launches if not each.failure)])
        self._progress.launch_seconds += [launch.seconds for launch in launches]

    def take_retried(self) -> list[tuple[str, str]]:
        """Return the node and cause of each attempt since the last call that failed before one worked."""
        retried = self._retried
        self._retried = []
        return retried

    def run(self, subjects: Mapping[str, Subject]) -> list[Launch]:
        for repeats in count():
            launches, disturbance = completing(lambda: self._watched_round(subjects))
            if not disturbance:
                break
            if repeats == _REPEATS_WHEN_DISTURBED:
                self._constant.add(disturbance)
            self._progress.tally("kept" if disturbance in self._constant else "repeated", disturbance, 1)
            if disturbance in self._constant:
                break
        return launches

    def _watched_round(self, subjects: Mapping[str, Subject]) -> tuple[list[Launch], str | None]:
        limit = self._config.search.max_launches
        if self._progress.new_launches + len(subjects) > limit:
            raise OutOfBudget(f"The {limit} launches of search.max_launches are spent")
        builds = {node: subject.build() for node, subject in subjects.items()}
        self._progress.say("measuring")
        order = shuffled(subjects)
        with self._lock.hold(measuring=True), self._progress.spending("measuring"):
            with noting_disturbance(self._target) as seen:
                launches = [self._persistently(node, subjects[node], builds[node]) for node in order]
            self._check_machine(launches)
        return launches, seen.reason

    def _persistently(self, node: str, subject: Subject, build: Build | Broken) -> Launch:
        """A launch may fail by chance, and a commit must not be skipped for that."""
        failures = []
        for attempt in range(1, _ATTEMPTS + 1):
            launch = self._launch(node, subject, build)
            hung = "time limit" in (launch.failure or "")
            failures += [launch.failure] if launch.failure else []
            if not launch.failure or (hung and (node not in self._working or attempt > 1)):
                break
        for reason in failures if node in self._working and not subject.modified else ():
            self._progress.tally("failed", f"{subject.commit} {reason}", 1)
        if not launch.failure:
            self._retried += [(node, reason) for reason in failures]
        return launch

    def _launch(self, node: str, subject: Subject, build: Build | Broken) -> Launch:
        runner, started = subject.runner, time.perf_counter()
        launch = Launch(node, subject.commit, runner.machine, subject.args, now())
        if isinstance(build, Broken):
            return replace(launch, failure=build.reason, log=build.log)
        try:
            reading = runner.launch(build, self._timeout(), subject.args)
        except Broken as failure:
            faults.check_disk(failure)
            check_health(runner.workload.target)
            return replace(
                launch, seconds=time.perf_counter() - started, failure=failure.reason, log=failure.log
            )
        seconds = time.perf_counter() - started
        self._slowest = max(self._slowest, seconds)
        self._working[node] = subject, build
        self._progress.new_launches += 1
        values = {name: value.stored() for name, value in reading.values.items()}
        return replace(launch, seconds=seconds, metrics=values, settings=dict(reading.settings))

    def _timeout(self) -> float:
        table = self._config.workload
        if "timeout" in table.model_fields_set or not self._slowest:
            return table.timeout
        factor = _HANG_FACTOR if self._rounds else _FIRST_ROUND_HANG_FACTOR
        return min(table.timeout, max(_LEAST_HANG_SECONDS, factor * self._slowest))

    def _check_machine(self, launches: list[Launch]) -> None:
        """A commit is only held to be broken if one that worked before still works after it."""
        failed = {launch.node for launch in launches if launch.failure}
        if not failed or not (launches[-1].failure and self._working):
            return
        node = next((node for node in self._working if node not in failed), next(iter(self._working)))
        witness = self._persistently(node, *self._working[node])
        if witness.failure:
            raise MachineFailure(
                f"{witness.commit[:9]} ran before but now fails ({witness.failure}), so the machine is at "
                f"fault. Fix it and run this again.\n{log_tail(witness.log)}"
            )


def shuffled(nodes: Collection[str]) -> list[str]:
    return _coin.sample(list(nodes), len(nodes))


def log_tail(log: str) -> str:
    """The end of a log, for a message that may be posted: paths often hold the user's name."""
    for folder, name in ((home(), "$PERFBISECT_HOME"), (Path.home(), "~")):
        log = log.replace(f"{folder}{os.sep}", f"{name}{os.sep}")
    return "\n".join(line[:300] for line in log.strip().splitlines()[-20:])
