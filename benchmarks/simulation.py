"""A lab whose history and machine are made up, so that the right answer is known."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

from numpy.random import Generator

from benchmarks.noise import Noise
from perfbisect.errors import OutOfBudget
from perfbisect.search.counts import Leeway
from perfbisect.search.records import (
    Costs,
    NoHistory,
    Purpose,
    Records,
    Rewrite,
    Round,
    Shortcut,
    Stage,
    Trial,
    Variant,
    Vector,
)

# The noise of one repetition against that of the median of three, were all noise of that kind.
ROUGHNESS = 1.5
FLUKE = math.log(33)


@dataclass
class SimulatedHistory(NoHistory):
    line: list[Variant]
    costs: dict[Variant, Vector]  # The truth for each metric. It is NaN where a commit does not give it.
    unbuildable: set[Variant] = field(default_factory=set)
    crashing: set[Variant] = field(default_factory=set)
    programs: dict[Variant, Variant] = field(default_factory=dict)  # To an earlier one that builds the same.
    merged: dict[Variant, list[list[Variant]]] = field(default_factory=dict)  # The sides of each merge.
    rewritten: dict[Variant, list[Rewrite]] = field(default_factory=dict)  # What git shows of each commit.
    # Where a commit's effect ends although its lines stay. Builds are cheap in a history that has any.
    fixed_at: dict[Variant, Variant] = field(default_factory=dict)
    digits: int | None = None  # How many significant ones are printed.
    counters: dict[int, float] = field(default_factory=dict)  # The metrics without noise, with their leeways.
    # The chance that a launch of a commit counts FLUKE less than usual, as when a cache is kept at times.
    flukes: dict[Variant, float] = field(default_factory=dict)

    def sides(self, parent: Variant, merge: Variant) -> Sequence[Sequence[Variant]]:
        return self.merged.get(merge, [])

    def rewrites(self, line: Sequence[Variant]) -> Sequence[Rewrite]:
        return self.rewritten.get(line[1], [])

    def revert(
        self, before: Variant, after: Variant, onto: Variant, *, partly: bool = False
    ) -> Variant | None:
        reverted = f"{onto} without {after}"
        self.costs[reverted] = self.costs[onto].copy()
        fix = self.fixed_at.get(after)
        if not fix or self.line.index(fix) > self.line.index(onto):
            self.costs[reverted] -= self.costs[after] - self.costs[before]
        return reverted

    def builds_are_cheap(self) -> bool:
        return bool(self.fixed_at)

    def is_same_program(self, first: Variant, second: Variant) -> bool:
        return self.programs.get(first, first) == self.programs.get(second, second)


@dataclass
class Work:
    """What a machine has done, over all its experiments."""

    launches: int = 0
    built: list[Variant] = field(default_factory=list)


class SimulatedLab:
    def __init__(
        self, history: SimulatedHistory, noise: Noise, rng: Generator, max_launches: int = 5000
    ) -> None:
        self.history = history
        self.noise = noise
        self.rng = rng
        self.max_launches = max_launches
        self.launch_seconds = 0.0
        self.stages: list[Stage] = []
        self._work = Work()
        self._records = Records()

    @property
    def launches(self) -> int:
        return self._work.launches

    @property
    def built(self) -> list[Variant]:
        return self._work.built

    def anew(self) -> Self:
        """Return a lab for another experiment on the same machine."""
        other = copy(self)
        other.stages = []
        other._records = Records()
        return other

    def records(self) -> Records:
        return self._records

    def build(self, variants: Sequence[Variant]) -> None:
        records = self._records
        for variant in variants:
            if records.was_tried(variant):
                continue
            if variant not in self.built:
                self.built.append(variant)
            if variant in self.history.unbuildable:
                records.add_failed_build(variant)
                continue
            same = [other for other in records.programs if self.history.is_same_program(other, variant)]
            records.add_build(variant, next(filter(records.works, same), None))
            records.counters = {f"m{column}" for column in self.history.counters}
            records.leeway[variant] = {
                f"m{column}": Leeway(amount, math.exp(self.history.costs[variant][column]))
                for column, amount in self.history.counters.items()
            }
            if self.history.digits:
                records.rounding[variant] = self._rounding(variant, self.history.digits)

    def launch(
        self,
        variants: Sequence[Variant],
        purpose: Purpose,
        trial: Trial | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        if self.launches + len(variants) > self.max_launches:
            raise OutOfBudget(f"All {self.max_launches} launches are spent")
        self._work.launches += len(variants)
        order = list(variants)
        self.rng.shuffle(order)
        costs = {variant: self.read(variant, shortcut) for variant in order}
        seconds = self.launch_seconds * len(order)
        is_short = bool(shortcut and shortcut.metrics)
        self._records.add_round(Round(costs, purpose, trial, is_short=is_short, seconds=seconds))

    def begin_trial(self, trial: Trial) -> Trial:
        order = self.rng.permutation(len(trial.block))
        trial = replace(trial, block=tuple(trial.block[place] for place in order))
        self._records.add_trial(trial)
        return trial

    def show(self, stage: Stage) -> None:
        self.stages.append(stage)

    def read(self, variant: Variant, shortcut: Shortcut | None = None) -> Costs:
        """Return the costs of one launch."""
        roughness = ROUGHNESS if shortcut and shortcut.roughly else 1
        costs = (self.history.costs[variant] + roughness * next(self.noise)).tolist()
        is_fluke = variant in self.history.flukes and self.rng.random() < self.history.flukes[variant]
        for column in self.history.counters:
            costs[column] = float(self.history.costs[variant][column]) - is_fluke * FLUKE
        if variant in self.history.crashing:
            return {}
        if self.history.digits:
            costs = [math.log(float(f"{math.exp(cost):.{self.history.digits}g}")) for cost in costs]
        named = {f"m{column}": cost for column, cost in enumerate(costs) if math.isfinite(cost)}
        wanted = shortcut.metrics if shortcut and shortcut.metrics else named
        return {metric: named[metric] for metric in wanted if metric in named}

    def _rounding(self, variant: Variant, digits: int) -> Costs:
        rounding = {}
        for column, cost in enumerate(self.history.costs[variant]):
            amount = math.exp(cost)
            last_digit = 10 ** (math.floor(math.log10(amount)) + 1 - digits)
            rounding[f"m{column}"] = last_digit / (2 * amount)
        return rounding
