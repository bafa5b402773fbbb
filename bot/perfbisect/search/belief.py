"""For each span between two measured builds, the chance that it holds a step.

Beforehand, a span holds a step with odds that grow with its length, and a step is normal with a standard
deviation of USUAL_STEP. Any other span changes nothing. The fitted changes of the spans are normal around the
true ones, so each *set* of spans with steps has a likelihood in closed form. We climb to the likeliest set,
and weigh it against every set that differs from it in one or two spans.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfbisect.search.fit import Fit
from perfbisect.search.records import Mask, Vector

USUAL_STEP = 0.15  # As a cost. The gap between the ends takes its place where that is larger.
# The noise counts as larger by this over its degrees of freedom, as it is only estimated.
FREEDOM_PENALTY = 2
FLOOR_DIVISOR = 50  # Noise counts as at least min_effect over this, so that a constant metric can be weighed.
LEAST_FLOOR = 1e-6  # The same, for a min_effect of zero.
MOST_CLIMBS = 12
CELLS_AT_ONCE = 500_000  # Bounds the memory.


@dataclass(frozen=True)
class Belief:
    """Each array has a row for each metric and a column for each span."""

    chance: Vector  # That it holds a step.
    size: Vector  # Of that step, beside those that are likeliest in the other spans.
    error: Vector
    log_likelihood: Vector  # Of each row's levels, over all the sets that were weighed.
    chance_of_none: Vector  # That a row has no step at all.

    def chance_beyond(self, least: Vector | float, sign: int = 1) -> Vector:
        """Return the chance of a step over `least`, or with a `sign` of -1, of such a fall."""
        return self.chance * normal_tail((least - sign * self.size) / self.error)


def normal_tail(z: Vector) -> Vector:
    """Return the chance that a standard normal value is over `z`, by Bowling's logistic approximation."""
    z = np.clip(z, -10, 10)
    return np.asarray(1 / (1 + np.exp(1.5976 * z + 0.070566 * z**3)))


def steady_noise(fit: Fit, min_effect: float) -> Vector:
    """Return the noise of a launch as decisions take it: never zero, and larger while it is little known."""
    noise = fit.noise * (1 + FREEDOM_PENALTY / np.maximum(fit.freedom, 1))
    return np.maximum(noise, max(min_effect / FLOOR_DIVISOR, LEAST_FLOOR))


def believe(levels: Vector, covariance: Vector, odds: Vector) -> Belief:
    """Weigh the spans between consecutive builds. Each argument has a row for each metric."""
    rows = max(CELLS_AT_ONCE // covariance[0].size, 1)
    parts = []
    for start in range(0, len(levels), rows):
        own = slice(start, start + rows)
        parts.append(_believe(levels[own], covariance[own], odds[own]))
    return Belief(*map(np.concatenate, zip(*parts, strict=True)))


def _believe(levels: Vector, covariance: Vector, odds: Vector) -> Sequence[Vector]:
    changes = np.diff(levels)
    precision = np.linalg.inv(np.diff(np.diff(covariance, axis=1), axis=2))
    usual_step = np.maximum(np.abs(changes.sum(axis=1, keepdims=True)), USUAL_STEP)
    identity = np.eye(changes.shape[1])
    with_prior = precision + identity / usual_step[:, :, None] ** 2
    pull = np.einsum("mij,mj->mi", precision, changes)
    log_odds = np.log(odds / usual_step)

    rows = np.arange(len(changes))
    has_step = np.zeros(changes.shape, bool)
    without_steps = (np.linalg.slogdet(precision)[1] - (pull * changes).sum(axis=1)) / 2
    climbed = np.zeros(len(changes))
    for climbs_left in reversed(range(MOST_CLIMBS)):
        curvature, slope = _sweep(with_prior, pull, has_step)
        gains = _gains(curvature, slope, np.where(has_step, -log_odds, log_odds))
        first, second = np.divmod(gains.reshape(len(rows), -1).argmax(axis=1), len(identity))
        best_gain = np.maximum(gains[rows, first, second], 0)
        is_better = best_gain > 1e-3
        if not is_better.any() or not climbs_left:
            break
        has_step ^= is_better[:, None] & (identity[first] + identity[second] > 0)
        climbed += np.where(is_better, best_gain, 0)

    # The gains are symmetric, so each pair of spans stands there twice.
    weights = np.exp(gains - best_gain[:, None, None])
    total = np.exp(-best_gain) + (weights * (1 + identity)).sum(axis=(1, 2)) / 2
    flipped = weights.sum(axis=2) / total[:, None]
    with_steps = climbed + best_gain + np.log(total)
    own_curvature = np.abs(np.einsum("mii->mi", curvature))
    return (
        np.where(has_step, 1 - flipped, flipped),
        np.where(has_step, slope, slope / own_curvature),
        np.sqrt(np.where(has_step, own_curvature, 1 / own_curvature)),
        without_steps + with_steps,
        np.exp(-with_steps),
    )


def _sweep(matrix: Vector, pull: Vector, has_step: Mask) -> tuple[Vector, Vector]:
    """Apply regression's sweep operator at the spans that have a step.

    There the vector then holds the step's size, and the diagonal minus its variance. At any other span they
    hold the slope and the curvature of the log likelihood in a further step.
    """
    both = has_step[:, :, None] & has_step[:, None]
    inverse = np.linalg.inv(np.where(both, matrix, np.eye(matrix.shape[1]))) * both
    regression = (matrix @ inverse) * ~has_step[:, :, None]
    neither = ~has_step[:, :, None] & ~has_step[:, None]
    swept = (matrix - regression @ matrix) * neither + regression + regression.transpose(0, 2, 1) - inverse
    return swept, pull * ~has_step + np.einsum("mij,mj->mi", inverse - regression, pull)


def _gains(curvature: Vector, slope: Vector, log_odds: Vector) -> Vector:
    """Return the gain in log posterior from flipping each two spans. The diagonal is for flipping one."""
    own = np.einsum("mii->mi", curvature)
    alone = (slope**2 / own - np.log(np.abs(own))) / 2 + log_odds
    ratio = curvature / own[:, :, None]
    is_one_span = np.eye(own.shape[1], dtype=bool)
    then_curvature = np.where(is_one_span, 1, own[:, None] - ratio * curvature)
    then_slope = slope[:, None] - ratio * slope[:, :, None]
    then = (then_slope**2 / then_curvature - np.log(np.abs(then_curvature))) / 2 + log_odds[:, None]
    return np.asarray(alone[:, :, None] + np.where(is_one_span, 0, then))
