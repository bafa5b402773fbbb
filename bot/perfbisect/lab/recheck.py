"""Stored launches are reused only if fresh ones agree with them.

No key can hold all that a benchmark reads, so the benchmark itself is asked.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations

from perfbisect.errors import Outdated
from perfbisect.events import Task
from perfbisect.journal.journal import Journal, Launch, StoredRound
from perfbisect.lab.observations import cost_of, ending_of
from perfbisect.lab.progress import TargetProgress
from perfbisect.lab.rounds import Launcher, Subject
from perfbisect.search.compare import MOST_ROUNDS_TO_AGREE, agreement
from perfbisect.search.records import Round, Trial, Variant
from perfbisect.workloads.workload import Value

Pair = tuple[Variant, Variant]
RoundLaunches = Mapping[Variant, Launch]

_ROUNDS_TO_BELIEVE = 3  # After these, a launch is believed to fail now, or to give other metrics.
_MOST_FAILURES_RETRIED = 4  # What mends one commit mostly mends all.
# A failure is tried again if it took less than this many times as long as the slowest launch that worked.
_QUICK_FAILURE_FACTOR = 5
_CHANCE_OF_A_FALSE_ALARM = 0.02  # It only costs launches, since the builds are kept.


class EndNowFails(Exception):
    """An end that ran when its rounds were stored does not run now."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.failure)
        self.launch = launch


class Recheck:
    """Checks what one target had stored when the command began. Its own launches are not stored."""

    def __init__(
        self, journal: Journal, progress: TargetProgress, min_effect: float, *, was_interrupted: bool
    ) -> None:
        """Note what is stored. An interrupted command has already checked it, unless that was cut short."""
        self._journal = journal
        self._progress = progress
        self._min_effect = min_effect
        self._last_round = journal.last_round(progress.target_run_id)
        self._agreed: set[tuple[str, frozenset[str]]] = set()
        self._first_launches: dict[Subject, Launch] = {}
        self.is_due = self._last_round > 0 and (self.was_cut_short or not was_interrupted)

    @property
    def was_cut_short(self) -> bool:
        """Return whether a check has begun, and has neither confirmed nor refuted the stored launches."""
        return self._journal.is_marked(self._progress.target_run_id, "recheck")

    @contextmanager
    def going_on(self) -> Iterator[None]:
        """Mark the work inside as a check. The mark stays if it ends in an exception."""
        self._journal.mark(self._progress.target_run_id, "recheck", is_open=True)
        with self._progress.meanwhile(Task.RECHECK):
            yield
        self._journal.mark(self._progress.target_run_id, "recheck", is_open=False)

    def outdated(self, cause: str) -> Outdated:
        return Outdated(self._progress.name, cause)

    def check(
        self,
        rounds: Sequence[StoredRound],
        trials: Sequence[Trial],
        subject_of: Callable[[Variant], Subject | None],
        launcher: Launcher,
        ends: Collection[Variant],
    ) -> None:
        """Launch the pairs that an experiment's verdict rests on. Raise `Outdated` or `EndNowFails`."""
        stored = [each.launches for each in rounds if each.id <= self._last_round]
        if not (self.is_due and stored):
            return
        with self.going_on():
            for pair in _telling_pairs(stored, trials):
                first, second = map(subject_of, pair)
                if first and second:
                    subjects = {pair[0]: first, pair[1]: second}
                    self._check_pair(subjects, _rounds_of(pair, stored), launcher, ends)
            for failed in _lasting_failures(stored)[-_MOST_FAILURES_RETRIED:]:
                subject = subject_of(failed.variant)
                if subject and not self._launch({failed.variant: subject}, launcher)[failed.variant].failure:
                    raise self.outdated(f"{failed.commit[:9]} failed then, and runs now")

    def check_endings(
        self,
        rounds: Sequence[StoredRound],
        trials: Sequence[Trial],
        subject_of: Callable[[Variant], Subject | None],
        launcher: Launcher,
        ends: Collection[Variant],
    ) -> None:
        """Raise `Outdated` unless the ends and the sides of the last trial still fail or run as they did."""
        stored = [launch for each in rounds if each.id <= self._last_round for launch in each.launches]
        if not (self.is_due and stored):
            return
        for each in rounds:
            launcher.note_round(each, {})  # Their times tell when a launch hangs.
        telling = [*ends, *(side for trial in trials[-1:] for side in (trial.before, trial.after))]
        with self.going_on():
            for variant in dict.fromkeys(telling):
                subject = subject_of(variant)
                own = [launch for launch in stored if launch.variant == variant]
                if subject and own and not self._ends_as_before(subject, own, launcher):
                    raise self.outdated(f"{subject.commit[:9]} no longer fails or runs as it did")

    def _ends_as_before(self, subject: Subject, stored: Sequence[Launch], launcher: Launcher) -> bool:
        """Return whether its commonest failure, or else its commonest output, comes again in time."""
        failed = [launch for launch in stored if launch.failure]
        [(usual, count)] = Counter(map(ending_of, failed or stored)).most_common(1)
        if count == 1 < len(stored):
            return True  # Nothing has repeated so far, so nothing has to now.
        chance = count / (len(stored) + 1)
        variant = stored[0].variant
        for _ in range(math.ceil(math.log(_CHANCE_OF_A_FALSE_ALARM) / math.log1p(-chance))):
            if ending_of(self._launch({variant: subject}, launcher)[variant]) == usual:
                return True
        return False

    def _check_pair(
        self,
        subjects: Mapping[Variant, Subject],
        stored: Sequence[RoundLaunches],
        launcher: Launcher,
        ends: Collection[Variant],
    ) -> None:
        """Launch the two until each metric has shown the gap that it had."""
        (before, first), (after, second) = subjects.items()
        name = first.runner.builder.settings_key, frozenset((first.tree, second.tree))
        if not stored or name in self._agreed:
            return
        as_then = {
            variant: replace(subject, args=tuple(stored[0][variant].args))
            for variant, subject in subjects.items()
        }
        stored_costs = _as_costs(stored, subjects)
        unsettled = set(stored[0][before].metrics)
        fresh = [self._launch_once(as_then, launcher)]
        while True:
            if self._runs_as_before(stored, fresh, ends):
                found = agreement(stored_costs, _as_costs(fresh, subjects), (before, after), self._min_effect)
                differing = [metric for metric in found.differing if metric in unsettled]
                if differing:
                    commits = " and ".join(dict.fromkeys((first.commit[:9], second.commit[:9])))
                    raise self.outdated(f"{differing[0]} now shows another gap at {commits}")
                unsettled.intersection_update(found.in_doubt)
            if not unsettled or len(fresh) == MOST_ROUNDS_TO_AGREE:
                break
            fresh.append(self._launch(as_then, launcher))
        self._agreed.add(name)

    def _runs_as_before(
        self, stored: Sequence[RoundLaunches], fresh: Sequence[RoundLaunches], ends: Collection[Variant]
    ) -> bool:
        """Return whether the latest round worked, with the stored metrics. Raise once too many have not."""
        # The ends go first: if they fail too, the cause is the machine, and beginning anew would only lose.
        for variant in sorted(fresh[-1], key=lambda each: each not in ends):
            launch = fresh[-1][variant]
            now = [set(each[variant].metrics) for each in fresh]
            then = [set(each[variant].metrics) for each in stored]
            gained = set.intersection(*now) - set.union(*then)
            lost = set.intersection(*then) - set.union(*now)
            if len(fresh) >= _ROUNDS_TO_BELIEVE:
                if not any(now) and variant in ends:
                    raise EndNowFails(launch)
                if not any(now):
                    raise self.outdated(f"{launch.commit[:9]} ran then, and fails now")
                if gained or lost:
                    raise self.outdated(f"{launch.commit[:9]} now gives other metrics")
            if launch.failure or gained or lost:
                return False
        return True

    def _launch_once(self, subjects: Mapping[Variant, Subject], launcher: Launcher) -> RoundLaunches:
        """Return a first launch of each. Pairs that share a subject share that launch."""
        known = self._first_launches
        new = {variant: subject for variant, subject in subjects.items() if subject not in known}
        if new:
            for variant, launch in self._launch(new, launcher).items():
                known[new[variant]] = launch
        return {variant: known[subject] for variant, subject in subjects.items()}

    def _launch(self, subjects: Mapping[Variant, Subject], launcher: Launcher) -> RoundLaunches:
        # These are no progress of the run, so they use up none of its launches.
        counted = self._progress.new_launches
        try:
            launches, _ = launcher.run_round(subjects, is_timed=not launcher.expects_failures)
            return {launch.variant: launch for launch in launches}
        finally:
            self._progress.new_launches = counted


def _telling_pairs(stored: Sequence[Sequence[Launch]], trials: Sequence[Trial]) -> list[Pair]:
    """Return the ends and the two sides of each trial, or with no trial yet, the latest pairs."""
    compared = [list(launches) for launches in map(_working, stored) if len(launches) > 1]
    if not compared:
        return []
    inner = list(dict.fromkeys((trial.before, trial.after) for trial in trials))
    if not inner:
        inner = list(combinations(compared[-1], 2))
    return [*combinations(compared[0], 2), *inner]


def _rounds_of(pair: Pair, stored: Sequence[Sequence[Launch]]) -> list[RoundLaunches]:
    """Return the rounds in which both worked, with the arguments of the first such round."""
    worked = [_working(launches) for launches in stored]
    rounds = [each for each in worked if each.keys() >= set(pair)]
    # A confirmation may launch the two one at a time.
    first_alone = [each for each in worked if each.keys() == {pair[0]}]
    second_alone = [each for each in worked if each.keys() == {pair[1]}]
    rounds += [first | second for first, second in zip(first_alone, second_alone, strict=False)]
    return [each for each in rounds if all(each[side].args == rounds[0][side].args for side in pair)]


def _working(launches: Sequence[Launch]) -> dict[Variant, Launch]:
    return {launch.variant: launch for launch in launches if not launch.failure}


def _lasting_failures(stored: Sequence[Sequence[Launch]]) -> list[Launch]:
    """Return the last launch of each variant that was given up. A hang is not sat through again."""
    latest: dict[Variant, Launch] = {}
    for launches in stored:
        latest |= {launch.variant: launch for launch in launches}
    slowest = max((launch.seconds for launch in latest.values() if not launch.failure), default=0)
    limit = _QUICK_FAILURE_FACTOR * max(slowest, 1)
    return [launch for launch in latest.values() if launch.failure and launch.seconds < limit]


def _as_costs(rounds: Sequence[RoundLaunches], variants: Collection[Variant]) -> list[Round]:
    return [Round({variant: _costs(each[variant]) for variant in variants}, "compare") for each in rounds]


def _costs(launch: Launch) -> dict[str, float]:
    return {metric: cost_of(Value.from_stored(fields)) for metric, fields in launch.metrics.items()}
