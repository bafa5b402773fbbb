"""One round: a launch of each subject in random order, with the machine to itself."""

import random
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from perfbisect.bisection.station import Station
from perfbisect.errors import Broken, MachineFailure, OutOfBudget
from perfbisect.lab import faults
from perfbisect.lab.disturbance import watching
from perfbisect.lab.home import home
from perfbisect.lab.journal import Launch, now
from perfbisect.lab.machine import check_health
from perfbisect.projects.base import Build, Incomplete

_ATTEMPTS = 3
_REPEATS_WHEN_DISTURBED = 3
# A launch hangs when it takes this many times the slowest one that worked. Ends may be 100 times apart.
_HANG_FACTOR, _FIRST_ROUND_HANG_FACTOR = 15, 200
_LEAST_HANG_SECONDS = 15
_coin = random.SystemRandom()


@dataclass(frozen=True)
class Subject:
    """What a node of the search stands for."""

    station: Station
    commit: str
    tree: str
    args: tuple[str, ...] = ()


class Rounds:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._slowest = 0.0
        self._rounds = 0
        self._working: dict[str, tuple[Subject, Build]] = {}
        self._constant: set[str] = set()  # disturbances that measuring again does not escape

    def remember(self, launches: list[Launch]) -> None:
        self._rounds += 1
        self._slowest = max([self._slowest, *(each.seconds for each in launches if not each.failure)])

    def run(self, subjects: Mapping[str, Subject]) -> list[Launch]:
        station, account = self._station, self._station.account
        limit = station.workshop.request.config.search.max_launches
        disturbed = 0
        while True:
            if account.new_launches + len(subjects) > limit:
                raise OutOfBudget(f"The {limit} launches of search.max_launches are spent")
            builds = {
                node: each.station.obtain({each.tree: each.commit})[0] for node, each in subjects.items()
            }
            station.say("measuring")
            order = _coin.sample(list(subjects), len(subjects))
            launches: list[Launch] = []
            try:
                with station.workshop.machine(measuring=True), station.spending("measuring"):
                    with watching(station.target) as seen:
                        for node in order:
                            launches.append(self._persistently(node, subjects[node], builds[node]))
                    self._check_machine(launches)
            except Incomplete as lack:
                build = builds[node]
                assert isinstance(build, Build)
                subjects[node].station.complete(build, lack)
                continue
            if not seen.reason:
                return launches
            if disturbed == _REPEATS_WHEN_DISTURBED:
                self._constant.add(seen.reason)
            kind = "kept" if seen.reason in self._constant else "repeated"
            station.workshop.journal.tally(account.owner, kind, seen.reason, 1)
            if kind == "kept":
                return launches
            disturbed += 1

    def _persistently(self, node: str, subject: Subject, build: Build | Broken) -> Launch:
        """A launch may fail by chance, and a commit must not be skipped for that."""
        for attempt in range(1, _ATTEMPTS + 1):
            launch = self._launch(node, subject, build)
            hung = "time limit" in (launch.failure or "")
            if not launch.failure or (hung and (node not in self._working or attempt > 1)):
                break
        return launch

    def _launch(self, node: str, subject: Subject, build: Build | Broken) -> Launch:
        station, started = subject.station, time.monotonic()
        launch = Launch(node, subject.commit, subject.args, now(), 0, {}, {})
        if isinstance(build, Broken):
            return replace(launch, failure=build.reason, log=build.log)
        try:
            reading = station.project.launch(build, station.shell(), self._timeout(), subject.args)
        except Broken as failure:
            faults.check_disk(failure)
            check_health(station.target)
            return replace(
                launch, seconds=time.monotonic() - started, failure=failure.reason, log=failure.log
            )
        seconds = time.monotonic() - started
        self._slowest = max(self._slowest, seconds)
        self._working[node] = subject, build
        self._station.account.new_launches += 1
        values = {name: (each.amount, each.unit, str(each.better)) for name, each in reading.values.items()}
        return replace(launch, seconds=seconds, values=values, settings=dict(reading.settings))

    def _timeout(self) -> float:
        table = self._station.workshop.request.config.workload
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


def log_tail(log: str) -> str:
    """The end of a log, for a message that may be posted: paths often hold the user's name."""
    for folder, name in ((home(), "$PERFBISECT_HOME"), (Path.home(), "~")):
        log = log.replace(f"{folder}/", f"{name}/")
    return "\n".join(line[:300] for line in log.strip().splitlines()[-20:])
