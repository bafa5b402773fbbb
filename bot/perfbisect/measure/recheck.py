"""Stored launches are reused only if fresh ones agree with them.

No key can hold all that a benchmark reads, so the benchmark itself is asked.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

import numpy as np

from perfbisect.errors import Outdated
from perfbisect.journal.journal import Journal
from perfbisect.journal.records import Launch
from perfbisect.measure.progress import TargetProgress
from perfbisect.measure.rounds import Rounds, Subject
from perfbisect.stats.agreement import MOST_ROUNDS, agreement
from perfbisect.stats.estimate import Vector
from perfbisect.stats.protocol import Node

Pair = tuple[Node, Node]
Launches = Mapping[Node, Launch]  # those of one round
Subjects = Callable[[Node], Subject | None]

_ROUNDS_TO_BELIEVE = 3  # that a launch now fails, or gives other metrics
_MOST_FAILED = 4  # commits that are tried again; what mends one mostly mends all
_QUICK_FAILURE = 5  # times the slowest launch that worked. A hang is not sat through again


class EndNowFails(Exception):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.failure)
        self.launch = launch


class Recheck:
    """Of what one target had stored when the command began. Its launches are not stored."""

    def __init__(
        self, journal: Journal, progress: TargetProgress, min_effect: float, *, only_gathering: bool
    ) -> None:
        """`only_gathering`: the run is replayed after an interrupt, by the command that had rechecked it."""
        self._journal = journal
        self._progress = progress
        self._min_effect = min_effect
        self._last_round = journal.last_round(progress.target_run_id)
        self._agreed: set[tuple[str, frozenset[str]]] = set()
        self._first_launches: dict[Subject, Launch] = {}
        self.is_due = self._last_round > 0 and (self.was_cut_short or not only_gathering)

    @property
    def was_cut_short(self) -> bool:
        """Whether the stored launches have been neither confirmed nor refuted since one began."""
        return self._journal.is_marked(self._progress.target_run_id, "recheck")

    @contextmanager
    def going_on(self) -> Iterator[None]:
        progress = self._progress
        step = progress.step
        progress.step = "check the stored launches"
        self._journal.mark(progress.target_run_id, "recheck", is_open=True)
        try:
            yield
        finally:
            progress.step = step
        self._journal.mark(progress.target_run_id, "recheck", is_open=False)

    def outdated(self, cause: str) -> Outdated:
        return Outdated(self._progress.name, cause)

    def check(self, experiment: str, subjects: Subjects, rounds: Rounds, ends: Collection[Node]) -> None:
        """Launch the pairs that the experiment's verdict rests on. Raises `Outdated` or `EndNowFails`."""
        stored = self._journal.rounds(experiment, self._last_round) if self.is_due else []
        if not stored:
            return
        with self.going_on():
            for pair in self._telling_pairs(experiment, stored):
                launched = {node: subject for node in pair if (subject := subjects(node))}
                if len(launched) == len(pair):
                    self._check_pair(launched, _rounds_of(pair, stored), rounds, ends)
            for failed in _lasting_failures(stored)[-_MOST_FAILED:]:
                if subject := subjects(failed.node):
                    now = self._launch({failed.node: subject}, rounds)[failed.node]
                    if not now.failure:
                        raise self.outdated(f"{failed.commit[:9]} failed then, and runs now")

    def _telling_pairs(self, experiment: str, stored: Sequence[Sequence[Launch]]) -> list[Pair]:
        """The ends, and the two sides of each step. With no step yet, the builds that it had come to."""
        worked = ([launch.node for launch in each if not launch.failure] for each in stored)
        compared = [nodes for nodes in worked if len(nodes) > 1]
        if not compared:
            return []
        steps = [(trial["before"], trial["after"]) for trial in self._journal.trials(experiment)]
        inner = list(dict.fromkeys(steps)) or list(combinations(compared[-1], 2))
        return [*combinations(compared[0], 2), *inner]

    def _check_pair(
        self, subjects: Mapping[Node, Subject], stored: list[Launches], rounds: Rounds, ends: Collection[Node]
    ) -> None:
        first, second = subjects.values()
        name = first.runner.builder.settings_key, frozenset((first.tree, second.tree))
        if not stored or name in self._agreed:
            return
        as_then = {node: replace(it, args=tuple(stored[0][node].args)) for node, it in subjects.items()}
        nodes = list(subjects)
        metrics = list(stored[0][nodes[0]].metrics)
        then = _gaps(stored, nodes, metrics)
        in_doubt = np.ones(len(metrics), bool)
        fresh: list[Launches] = []
        while len(fresh) < MOST_ROUNDS:
            fresh.append(self._launch(as_then, rounds) if fresh else self._launch_once(as_then, rounds))
            if not self._runs_as_before(stored, fresh, ends):
                continue
            found = agreement(then, _gaps(fresh, nodes, metrics), self._min_effect)
            in_doubt &= ~found.agrees
            if (differs := in_doubt & found.differs).any():
                commits = " and ".join(dict.fromkeys(each.commit[:9] for each in (first, second)))
                raise self.outdated(f"{metrics[differs.argmax()]} now shows another gap at {commits}")
            if not in_doubt.any():
                break
        self._agreed.add(name)

    def _runs_as_before(self, stored: list[Launches], fresh: list[Launches], ends: Collection[Node]) -> bool:
        """Whether the latest round worked, with the stored metrics. Raises once too many have not."""
        is_believed = len(fresh) >= _ROUNDS_TO_BELIEVE
        # The ends go first: if they fail too, the cause is the machine, and beginning anew would only lose.
        for node, launch in sorted(fresh[-1].items(), key=lambda item: item[0] not in ends):
            now = [set(each[node].metrics) for each in fresh]
            then = [set(each[node].metrics) for each in stored]
            gained = set.intersection(*now) - set.union(*then)
            lost = set.intersection(*then) - set.union(*now)
            if is_believed and not any(now) and node in ends:
                raise EndNowFails(launch)
            if is_believed and not any(now):
                raise self.outdated(f"{launch.commit[:9]} ran then, and fails now")
            if is_believed and (gained or lost):
                raise self.outdated(f"{launch.commit[:9]} now gives other metrics")
            if launch.failure or gained or lost:
                return False
        return True

    def _launch_once(self, subjects: Mapping[Node, Subject], rounds: Rounds) -> Launches:
        """Pairs that share a build share its first launch."""
        known = self._first_launches
        if new := {node: subject for node, subject in subjects.items() if subject not in known}:
            known |= {new[node]: launch for node, launch in self._launch(new, rounds).items()}
        return {node: known[subject] for node, subject in subjects.items()}

    def _launch(self, subjects: Mapping[Node, Subject], rounds: Rounds) -> Launches:
        """These are no progress of the run, so they use up none of its launches."""
        counted = self._progress.new_launches
        try:
            return {launch.node: launch for launch in rounds.run(subjects)}
        finally:
            self._progress.new_launches = counted
            rounds.take_retried()


def _rounds_of(pair: Pair, stored: Sequence[Sequence[Launch]]) -> list[Launches]:
    """Those in which both worked, with the arguments of the first such round."""
    worked = [{launch.node: launch for launch in each if not launch.failure} for each in stored]
    together = [each for each in worked if each.keys() >= set(pair)]
    # A confirmation may launch the two one at a time.
    alone = ([each for each in worked if each.keys() == {node}] for node in pair)
    rounds = together + [first | second for first, second in zip(*alone, strict=False)]
    return [each for each in rounds if all(each[node].args == rounds[0][node].args for node in pair)]


def _lasting_failures(stored: Sequence[Sequence[Launch]]) -> list[Launch]:
    """The last launch of each node that was given up, unless it hung."""
    latest = {launch.node: launch for each in stored for launch in each}
    slowest = max((launch.seconds for launch in latest.values() if not launch.failure), default=0)
    limit = _QUICK_FAILURE * max(slowest, 1)
    return [launch for launch in latest.values() if launch.failure and launch.seconds < limit]


def _gaps(rounds: Sequence[Launches], pair: Sequence[Node], metrics: Sequence[str]) -> Vector:
    def level(launch: Launch, metric: str) -> float:
        return math.log(launch.metrics[metric][0]) if metric in launch.metrics else math.nan

    first, second = pair
    return np.array([[level(each[second], x) - level(each[first], x) for x in metrics] for each in rounds])
