"""What a decision of the search may rest on, and the actions that it may choose."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from perfbisect.search.belief import steady_noise
from perfbisect.search.compare import Agreement, agreement_of_whole_launches, too_fast
from perfbisect.search.confirm import CLEAR
from perfbisect.search.fit import Estimate, Fit, fit_all
from perfbisect.search.luck import Luck
from perfbisect.search.outcome import Goal
from perfbisect.search.records import History, Mask, Purpose, Records, Shortcut, Stage, Trial, Variant, Vector

MOST_VISITS = 3  # Later commits that are built to see whether one step lasts.
MOST_CHEAP_VISITS = 8
RARELY = 1 / 4  # Of the launches. A metric that shows in fewer would never be measured well enough.


@dataclass(frozen=True)
class BuildAction:
    variants: Sequence[Variant]
    stage: Stage | None = None  # None where the progress that is shown stays as it is.


@dataclass(frozen=True)
class LaunchAction:
    variants: Sequence[Variant]
    rounds: int = 1
    stage: Stage | None = None
    shortcut: Shortcut | None = None
    purpose: Purpose = "search"


@dataclass(frozen=True)
class ConfirmAction:
    trial: Trial  # If it is not stored yet, it is begun.
    rounds: int
    stage: Stage
    shortcut: Shortcut | None = None


Action = BuildAction | LaunchAction | ConfirmAction


@dataclass(frozen=True)
class Evidence:
    """The stored rounds, their fit, and what git knows."""

    records: Records
    history: History
    goal: Goal
    ends: tuple[Variant, Variant]
    patience: int  # It grows by one each time that the user asks again after the search gave up on noise.

    @cached_property
    def fit(self) -> Fit:
        return fit_all(self.records, "whole" if self.short_launches_mislead else "any")

    @cached_property
    def agreements(self) -> dict[tuple[Variant, Variant], Agreement]:
        """The agreement of whole launches with short ones at the ends, and at each trial's pair."""
        pairs = dict.fromkeys([self.ends, *((trial.before, trial.after) for trial in self.records.trials)])
        return {pair: agreement_of_whole_launches(self.records, pair, self.goal.min_effect) for pair in pairs}

    @property
    def short_launches_mislead(self) -> bool:
        """This is true once they have shown another step than whole ones do. Then none of them counts."""
        return any(agreement.differing for agreement in self.agreements.values())

    @cached_property
    def trials(self) -> list[Trial]:
        """The trials that count."""
        trials = self.records.valid_trials()
        if not self.short_launches_mislead:
            return trials
        rounds_of = self.records.rounds_of
        return [trial for trial in trials if not any(each.is_short for each in rounds_of(trial))]

    @cached_property
    def sought(self) -> Mask:
        """The metrics that are asked for, and that both ends give more than rarely."""
        is_asked = np.array([self.goal.seeks(metric) for metric in self.fit.metrics], bool)
        is_read = np.isfinite(self.records.table_of(self.ends, "whole"))
        is_usual = (is_read.sum(axis=1) > RARELY * is_read.shape[1]).all(axis=1)
        return np.asarray(is_asked & is_usual)

    @cached_property
    def noise(self) -> Vector:
        return steady_noise(self.fit, self.goal.min_effect)

    @cached_property
    def least_obvious(self) -> Vector:
        """The size from which a step shows in launches that are made alone, whatever the machine's state."""
        if self.records.is_taking_turns:
            return np.where(self.fit.is_exact, self.goal.min_effect, math.inf)
        of_a_difference = math.sqrt(2) * np.hypot(self.noise, self.fit.state_spread)
        return np.asarray(self.goal.min_effect + CLEAR * of_a_difference)

    def is_obvious(self, before: Variant, after: Variant) -> Mask:
        """Return the metrics in which the change that is sought is that large between these."""
        size = self.change(before, after).change - self.records.rounding_of(before, after)
        return self.sought & (size > self.least_obvious)

    @cached_property
    def too_fast(self) -> list[Variant]:
        is_too_fast = too_fast(self.fit, self.ends, self.sought, self.records.is_count())
        return [variant for variant, column in self.fit.columns.items() if is_too_fast[column]]

    def works(self, *variants: Variant) -> bool:
        return self.records.works(*variants) and not any(each in self.too_fast for each in variants)

    def change(self, before: Variant, after: Variant) -> Estimate:
        """Return the change beyond the leeway, signed so that the one sought is a rise."""
        return self.fit.change(before, after, self.goal.sign).beyond(self.records.leeway_of(before, after))

    def first_untried(self, variants: Iterable[Variant]) -> BuildAction | None:
        """Return the build of the first of these that has not been tried, if there is one."""
        for variant in variants:
            if not self.records.was_tried(variant):
                return BuildAction([variant])
        return None

    def most_visits(self) -> int:
        return MOST_CHEAP_VISITS if self.history.builds_are_cheap() else MOST_VISITS


@dataclass(frozen=True)
class Scope:
    """A line of commits, each the parent of the next, and what it is searched for."""

    line: Sequence[Variant]
    metrics: Sequence[int] | None = None  # None stands for all that are sought.
    least_worth: float = 0  # On the side of a merge, a smaller step would not explain the merge.
    outer_luck: Mapping[int, Luck] = field(default_factory=dict)

    @cached_property
    def positions(self) -> dict[Variant, int]:
        return {commit: position for position, commit in enumerate(self.line)}
