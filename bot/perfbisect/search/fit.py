"""The one estimate of speed: a level for each build, from all the rounds that launched it.

    cost of a launch = level of its build + state of the machine in its round + noise

The machine's state cancels within a round, so the levels are a least-squares fit to the differences within
rounds. It is repeated with less weight on the launches that fit badly, so that stalls do not count.

Builds are *linked* if a chain of shared rounds leads from one to the other. Those that are not, such as a
probe that was launched alone, are compared as they read, with the spread of the machine's state as an error.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from perfbisect.search.outcome import Level, Shift
from perfbisect.search.records import Mask, Records, RoundKind, Variant, Vector

Z_LIKELY = 2.0  # The usual 95% bound, for choices that name no commit.
# It covers 95% in calibration. It is over 1.96, as sampling stops when data looks decisive.
Z_REPORTED = 2.25
Z_SURE = 2.5  # A stricter bound, for what settles an answer.

MOST_PASSES = 25
SETTLED = 0.02  # The fit ends once the scale of the misfit changes by less than this part.
HALF_WEIGHT = 2.7  # In standard deviations from the fit. Such Cauchy weights lose little on normal noise.
MEAN_DEVIATION = 0.72  # That of normal noise under these weights, in standard deviations.
LEAST_SLOPE = 0.3  # Keeps the noise finite where most launches fit badly.
LEAST_MISFIT = 1e-4  # A launch that is off by less is no stall, even if all others are exact.
# The machine's state is known this faintly beforehand. That places builds which share no round with the rest.
STATE_PRECISION = 1e-6
LEVEL_PRECISION = 1e-12  # Keeps a build without a reading solvable.
METRICS_AT_ONCE = 64  # Bounds the memory.
FITS_KEPT = 16
LEAST_STATE_SPREAD = 0.0125  # A few rounds in a row do not show how far the machine strays in minutes.
WEIGHT_BEFORE_TURNS = 1 / 16  # Where turns are kept, a plain round is mostly several times as noisy.
LEAST_ROUNDS_IN_TURNS = 2  # They give the noise alone, so fewer will not do.

SMOOTHED_ROUNDS = 3  # Their median is the machine's state then, as one may have stalled.
STRETCHES = 8  # A longer run is smoothed over more rounds, or its noise would have more chances to stray.
DRIFT_NOISE = 5  # Times a launch's noise. A steady machine's smoothed state stays within that.
LATEST_ROUNDS = 10  # They show how the machine wanders now.
NORMAL_MAD = 0.6745  # The median deviation of normal noise, in standard deviations.


@dataclass(frozen=True)
class Estimate:
    """A change in each metric. One without readings is NaN, so every comparison with it is false."""

    change: Vector
    error: Vector
    freedom: Vector

    def margin(self, z: float) -> Vector:
        """Return Student's margin with the tail of the normal quantile `z`, by Wallace's approximation."""
        freedom = np.maximum(self.freedom, 1)
        corrected = z * (8 * freedom + 3) / (8 * freedom + 1)
        quantile = np.sqrt(freedom * np.expm1(corrected**2 / freedom))
        return np.where(self.freedom >= 1, quantile * self.error, np.inf)

    def low(self, z: float) -> Vector:
        return self.change - self.margin(z)

    def high(self, z: float) -> Vector:
        return self.change + self.margin(z)

    def beyond(self, leeway: Vector) -> "Estimate":
        """Return the part of the change, and of each of its bounds, that exceeds the leeway either way."""
        return _BeyondLeeway(_excess(self.change, leeway), self.error, self.freedom, self, leeway)


@dataclass(frozen=True)
class _BeyondLeeway(Estimate):
    whole: Estimate
    leeway: Vector

    def low(self, z: float) -> Vector:
        return _excess(self.whole.low(z), self.leeway)

    def high(self, z: float) -> Vector:
        return _excess(self.whole.high(z), self.leeway)


def _excess(change: Vector, leeway: Vector) -> Vector:
    return np.asarray(change - np.clip(change, -leeway, leeway))


class _Solution(NamedTuple):
    """The first axis of each array is the metric."""

    levels: Vector  # By build.
    covariance: Vector  # By build and build, for a noise of 1 and a machine that keeps its state.
    linked: Mask  # By build and build.
    support: Vector  # By build: how many launches agree with its level, in effect.
    states: Vector  # By round. A launch alone shows none.
    noise: Vector  # The standard deviation of one launch.
    freedom: Vector


class Fit:
    """The levels of some variants. Its vectors have an entry for each of `metrics`."""

    def __init__(
        self,
        metrics: Sequence[str],
        columns: Mapping[Variant, int],
        table: Vector,
        before_turns: Mask | None = None,
        is_exact: Mask | None = None,
    ) -> None:
        """`table` holds costs by metric, round and column. Variants that are one program share a column.

        `before_turns` marks the plain rounds of an experiment that now takes turns. A metric that `is_exact`
        has no noise and does not follow the machine's state, so all its builds count as linked.
        """
        if before_turns is None or (~before_turns).sum() < LEAST_ROUNDS_IN_TURNS:
            before_turns = np.zeros(table.shape[1], bool)
        self.metrics = metrics
        self.columns = columns
        self._table = table
        starts = range(0, max(len(metrics), 1), METRICS_AT_ONCE)
        parts = [_solve(table[start : start + METRICS_AT_ONCE], before_turns) for start in starts]
        solution = _Solution(*map(np.concatenate, zip(*parts, strict=True)))
        self.levels = solution.levels
        self._covariance = solution.covariance
        self.is_exact = np.zeros(len(metrics), bool) if is_exact is None else is_exact
        self._linked = solution.linked | self.is_exact[:, None, None]
        self.support = solution.support
        self.noise = np.where(self.is_exact, 0, solution.noise)
        self.freedom = np.where(self.is_exact, np.maximum(solution.freedom, 1), solution.freedom)
        self._states = solution.states

    def has(self, *variants: Variant) -> Mask:
        """Return the metrics of which all of these have a reading."""
        given = np.ones(len(self.metrics), bool)
        for variant in variants:
            if variant not in self.columns:
                return np.zeros_like(given)
            given &= self.support[:, self.columns[variant]] > 0
        return given

    def are_linked(self, first: Variant, second: Variant) -> Mask:
        return self._linked[:, self.columns[first], self.columns[second]]

    @cached_property
    def state_spread(self) -> Vector:
        """The standard deviation of the machine's state over all the rounds."""
        is_known = np.isfinite(self._best_states)
        rounds = np.maximum(is_known.sum(axis=1, keepdims=True), 1)
        mean = self._best_states.sum(axis=1, where=is_known, keepdims=True) / rounds
        squares = np.square(self._best_states - mean).sum(axis=1, where=is_known)
        spread: Vector = np.sqrt(squares / np.maximum(rounds[:, 0] - 1, 1))
        return np.where(self.is_exact, 0, np.maximum(spread, LEAST_STATE_SPREAD))

    def covariance(self, columns: Sequence[int], noise: Vector) -> Vector:
        """Return the covariance of these columns' levels in each metric, if a launch has this noise."""
        cells = np.ix_(range(len(self.metrics)), columns, columns)
        of_launches = self._covariance[cells] * noise[:, None, None] ** 2
        return np.asarray(of_launches + self._linked[cells] * self.state_spread[:, None, None] ** 2)

    def change(self, before: Variant, after: Variant, sign: int = 1) -> Estimate:
        return self.contrast([before, after], [-sign, sign])

    def contrast(self, variants: Sequence[Variant], factors: Sequence[float]) -> Estimate:
        """Return the sum of these variants' levels, each times its factor. The factors add up to zero."""
        columns = [self.columns[variant] for variant in variants]
        weights = np.array(factors)
        variance = self.covariance(columns, self.noise) @ weights @ weights
        return Estimate(self.levels[:, columns] @ weights, np.sqrt(np.abs(variance)), self.freedom)

    def variances(self) -> Vector:
        """Return, by metric and column, the variance of each level against those of the best known builds."""
        shares = self.support / np.maximum(self.support.sum(axis=1, keepdims=True), LEVEL_PRECISION)
        covariance = self.covariance(range(self.levels.shape[1]), self.noise)
        with_mean = np.einsum("mij,mj->mi", covariance, shares)
        of_mean = (with_mean * shares).sum(axis=1, keepdims=True)
        own = np.einsum("mii->mi", covariance)
        return np.asarray(np.abs(own - 2 * with_mean + of_mean))

    def shifts(self, before: Variant, after: Variant, records: Records) -> dict[str, Shift]:
        """Return the figures to report, for every metric that has an interval."""
        if before not in self.columns or after not in self.columns:
            return {}
        start = self._scaled_levels[:, self.columns[before]]
        change = self._scaled_levels[:, self.columns[after]] - start
        margin = self.change(before, after).margin(Z_REPORTED) + records.rounding_of(before, after)
        leeway = records.leeway_of(before, after)
        return {
            metric: Shift(
                before=float(start[row]),
                change=float(change[row]),
                low=float(change[row] - margin[row]),
                high=float(change[row] + margin[row]),
                leeway=float(leeway[row]),
                is_exact=bool(self.is_exact[row]),
            )
            for row, metric in enumerate(self.metrics)
            if math.isfinite(change[row] + margin[row])
        }

    def levels_of(self, variants: Sequence[Variant]) -> dict[Variant, dict[str, Level]]:
        """Return the levels to report, which are on the same scale as `shifts`."""
        errors = np.sqrt(self.variances())
        found = {}
        for variant in variants:
            column = self.columns[variant]
            costs = self.named(self._scaled_levels[:, column])
            margins = Estimate(self.levels[:, column], errors[:, column], self.freedom).margin(Z_REPORTED)
            by_metric = dict(zip(self.metrics, margins.tolist(), strict=True))
            found[variant] = {metric: Level(cost, by_metric[metric]) for metric, cost in costs.items()}
        return found

    @cached_property
    def drift(self) -> dict[str, float]:
        """The distance that the machine's state has moved, in the metrics where that is beyond the noise."""
        found = {}
        for metric, own, noise in zip(self.metrics, self._best_states, self.noise, strict=True):
            own = own[np.isfinite(own)]
            window = max(SMOOTHED_ROUNDS, len(own) // STRETCHES)
            if len(own) <= window:
                continue
            moved = float(np.ptp(np.median(sliding_window_view(own, window), axis=1)))
            if moved > DRIFT_NOISE * noise:
                found[metric] = moved
        return found

    def wander(self, metric: int) -> float:
        """Return the standard deviation of the machine's state over the latest rounds."""
        states = self._states[metric]
        latest = states[np.isfinite(states)][-LATEST_ROUNDS:]
        if not len(latest):
            return math.inf
        return float(np.median(np.abs(latest - np.median(latest)))) / NORMAL_MAD

    def named(self, values: Vector) -> dict[str, float]:
        """Return the finite entries of a vector by metric."""
        pairs = zip(self.metrics, values.tolist(), strict=True)
        return {metric: value for metric, value in pairs if math.isfinite(value)}

    @cached_property
    def _best_states(self) -> Vector:
        """The machine's state in each round by its best launch, as a stall is no change of state."""
        best = np.fmin.reduce(self._table - self.levels[:, None], axis=2, initial=math.nan)
        return np.where(np.isfinite(self._states), best, math.nan)

    @cached_property
    def _scaled_levels(self) -> Vector:
        """The levels as they read at the machine's usual state.

        If the machine has drifted, that is its state in the opening rounds, which are those of the ends.
        """
        launched = np.asarray(np.isfinite(self._table).any(axis=0))
        is_opening = np.logical_and.accumulate(~launched[:, 2:].any(axis=1))
        scaled = self.levels.copy()
        for metric, states in enumerate(self._states):
            known = np.isfinite(states)
            if self.metrics[metric] in self.drift and (known & is_opening).any():
                known &= is_opening
            if known.any():
                scaled[metric] += np.median(states[known])
        return scaled.round(12)  # Equal readings then give a change of exactly zero.


def fit_all(records: Records, kind: RoundKind = "any") -> Fit:
    """Fit every stored round of this kind."""
    columns = {}
    for variant, program in records.programs.items():
        if program in records.columns:
            columns[variant] = records.columns[program]
    before_turns = ~records.in_turns(kind=kind) & records.is_taking_turns
    return Fit(list(records.metrics), columns, records.table(kind), before_turns, records.is_exact())


def fit_together(records: Records, variants: Sequence[Variant], kind: RoundKind = "any") -> Fit:
    """Fit only the rounds that launched all of these. Most actions add none, so the latest fits are kept."""
    programs = tuple(map(records.program, variants))
    rounds = records.count(*variants, kind=kind)
    version = programs, rounds, tuple(records.is_exact()), records.is_taking_turns
    return _fit_together(records, tuple(variants), kind, version)


@lru_cache(maxsize=FITS_KEPT)
def _fit_together(records: Records, variants: Sequence[Variant], kind: RoundKind, _version: Hashable) -> Fit:
    columns = {variant: column for column, variant in enumerate(variants)}
    before_turns = ~records.in_turns(variants, kind) & records.is_taking_turns
    table = records.table_of(variants, kind)
    return Fit(list(records.metrics), columns, table, before_turns, records.is_exact())


def _solve(table: Vector, before_turns: Mask) -> _Solution:
    present = np.isfinite(table)
    costs = np.where(present, table, 0)
    in_round = present.sum(axis=2, keepdims=True)
    is_shared = present & (in_round > 1)
    # Launches alone give way to any round that their build shares. Else the best counts, as one may stall.
    is_best = table == np.fmin.reduce(table, axis=1, keepdims=True, initial=math.inf)
    present = is_shared | (is_best & ~is_shared.any(axis=1, keepdims=True))
    costs *= present
    of_build = present.sum(axis=1, keepdims=True)
    round_weights = np.where(before_turns, WEIGHT_BEFORE_TURNS, 1)[:, None]
    # A residual is smaller than the noise, by what its round's state and its build's level have taken up.
    left_over = present * (1 - 1 / np.maximum(in_round, 1)) * (1 - 1 / np.maximum(of_build, 1))
    to_noise = (left_over > 0) * np.sqrt(round_weights / np.where(left_over > 0, left_over, 1))
    telling = (left_over > 0) & ~before_turns[:, None]

    weights = present.astype(float)
    levels = costs.sum(axis=1) / np.maximum(of_build[:, 0], 1)
    identity = np.eye(table.shape[2])
    scale = np.zeros(len(table))
    for _ in range(MOST_PASSES):
        precisions = weights * round_weights
        shares = precisions / (precisions.sum(axis=2, keepdims=True) + STATE_PRECISION)
        of_levels = precisions.sum(axis=1, keepdims=True) + LEVEL_PRECISION
        covariance = np.linalg.inv(identity * of_levels - precisions.transpose(0, 2, 1) @ shares)
        residuals, _ = _residuals(costs, levels, shares)
        levels = levels + np.einsum("mij,mj->mi", covariance, (precisions * residuals).sum(axis=1))
        residuals, states = _residuals(costs, levels, shares)
        deviations = np.abs(residuals) * to_noise
        earlier_scale = scale
        scale = _mean(deviations, weights * telling) / MEAN_DEVIATION + LEAST_MISFIT
        weights = present / (1 + (deviations / (HALF_WEIGHT * scale[:, None, None])) ** 2)
        if (np.abs(scale - earlier_scale) < SETTLED * scale).all():
            break

    # This is Huber's variance of a weighted estimate, in which an ignored launch counts as lost.
    slope = np.maximum(_mean(weights * (2 * weights - 1), telling), LEAST_SLOPE)
    noise = np.sqrt(_mean((weights * deviations) ** 2, telling)) / slope
    usual_weight = np.maximum(_mean(weights, present), LEAST_SLOPE)
    linked = covariance != 0
    shows_state = is_shared.any(axis=2)
    return _Solution(
        levels=np.where(of_build[:, 0] > 0, levels, math.nan),
        covariance=_in_one_state(covariance, linked, of_levels) * usual_weight[:, None, None],
        linked=linked,
        support=weights.sum(axis=1),
        states=np.where(shows_state, states / np.maximum(shares.sum(axis=2), 1e-9), math.nan),
        noise=noise,
        freedom=_freedom(is_shared & ~before_turns[:, None], linked),
    )


def _in_one_state(covariance: Vector, linked: Mask, precisions: Vector) -> Vector:
    """Return the covariance without the unknown state in which each set of linked builds was launched."""
    of_set = (linked * precisions).sum(axis=2, keepdims=True)
    from_mean = np.eye(linked.shape[1]) - linked * precisions / of_set
    return np.asarray(from_mean @ covariance @ from_mean.transpose(0, 2, 1) + linked / of_set)


def _residuals(costs: Vector, levels: Vector, shares: Vector) -> tuple[Vector, Vector]:
    """Return what the levels and the machine's states leave unexplained, and those states."""
    above_level = costs - levels[:, None]
    states = (shares * above_level).sum(axis=2)
    return above_level - states[:, :, None], states


def _mean(values: Vector, weights: Vector | Mask) -> Vector:
    """Return the weighted mean of each metric's table, or zero where nothing has weight."""
    total = (values * weights).sum(axis=(1, 2))
    return np.asarray(total / np.maximum(weights.sum(axis=(1, 2)), 1e-300))


def _freedom(present: Mask, linked: Mask) -> Vector:
    """Return how many launches each metric has beyond those that the states and the levels take up."""
    launches = present.sum(axis=(1, 2))
    rounds = present.any(axis=2).sum(axis=1)
    is_launched = np.asarray(present.any(axis=1))
    # A build counts unless it is the first of those that are linked, whose level only sets their scale.
    has_earlier_link = (np.tril(linked, -1) & is_launched[:, None]).any(axis=2)
    levels = (is_launched & has_earlier_link).sum(axis=1)
    return np.asarray(np.maximum(launches - rounds - levels, 0), float)
