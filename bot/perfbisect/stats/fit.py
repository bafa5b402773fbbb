"""Every node on one scale, for people to read. No decision of the search rests on it.

A launch's cost is its node's level, plus the machine's state in that round, plus noise. The machine cancels
between two launches of one round, so the levels are the least-squares fit to the changes within rounds.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from perfbisect.stats.estimate import TRIM, Z_REPORTED, Estimate, Mask, Vector, trimmed_mean

Round = Mapping[str, Vector]  # each node's costs, in which NaN marks a gap

NEAR = 3  # rounds whose median is the machine's state then, as one may have stalled
STRETCHES = 8  # a longer run is smoothed over more rounds, or its noise would have more chances to stray
DRIFT_NOISE = 5  # times a launch's noise: a steady machine's smoothed state stays within that
USUAL_MISFIT = 4  # times a launch's variance, which hardly any sound round exceeds
PASSES = 8  # of weighing the rounds by their misfit
LEAST_NOISE, LEAST_WEIGHT = (
    1e-3,
    1e-3,
)  # so that a constant metric, and a node with one bad round, can be solved


@dataclass(frozen=True)
class Fit:
    """Costs, by node and then by metric."""

    levels: dict[str, dict[str, float]] = field(default_factory=dict)
    margins: dict[str, dict[str, float]] = field(default_factory=dict)  # 95%, against the other nodes
    drift: dict[str, float] = field(default_factory=dict)  # best state to worst, where beyond the noise


def fit(rounds: Sequence[Round], metrics: Sequence[str]) -> Fit:
    """`rounds` are in the order of time."""
    found, present = Fit(), np.isfinite([costs for each in rounds for costs in each.values()])
    alike = defaultdict(list)  # metrics that the same launches gave are fitted together
    for column in range(len(metrics) if rounds else 0):
        alike[present[:, column].tobytes()].append(column)
    for columns in alike.values():
        own = (
            {node: x[columns] for node, x in each.items() if math.isfinite(x[columns[0]])} for each in rounds
        )
        if given := list(filter(None, own)):
            _add(found, given, [metrics[column] for column in columns])
    return found


def _add(found: Fit, rounds: Sequence[Round], metrics: Sequence[str]) -> None:
    nodes = list(dict.fromkeys(node for each in rounds for node in each))
    launched = np.array([[node in each for node in nodes] for each in rounds])
    groups = np.arange(len(nodes))  # of the nodes that shared rounds connect
    for row in launched:
        groups[np.isin(groups, groups[row])] = groups[row].min()
    together = groups[:, None] == groups
    noise, freedom = _noise(rounds, len(metrics))
    levels, covariance = _solve(rounds, nodes, together, noise)

    # By each round's best launch, as a stall is no drift.
    states = np.array([np.min([x - levels[nodes.index(it)] for it, x in each.items()], 0) for each in rounds])
    of_round = groups[launched.argmax(axis=1)]
    # A group that shares no round with the rest, like the side of a merge, takes up the state before it.
    for start in sorted(np.unique(of_round, return_index=True)[1])[1:]:
        own = of_round == of_round[start]
        offset = np.median(states[own][:NEAR], axis=0) - np.median(states[:start][-NEAR:], axis=0)
        states[own] -= offset
        levels[groups == of_round[start]] += offset
    levels += np.median(states, axis=0)

    launches = together * launched.sum(axis=0)
    against_mean = np.eye(len(nodes)) - launches / launches.sum(axis=1, keepdims=True)
    spreads = np.abs(np.diag(against_mean @ covariance @ against_mean.T))
    for node, level, spread in zip(nodes, levels, spreads, strict=True):
        margins = Estimate(level, noise**2 * spread, np.ones(1), freedom).margin(Z_REPORTED)
        found.levels.setdefault(node, {}).update(_finite(metrics, level))
        found.margins.setdefault(node, {}).update(_finite(metrics, margins))
    window = min(max(NEAR, len(rounds) // STRETCHES), len(rounds))
    moved = np.ptp(np.median(sliding_window_view(states, window, axis=0), axis=-1), axis=0)
    found.drift.update(_finite(metrics, np.where(moved > DRIFT_NOISE * noise, moved, np.nan)))


def _noise(rounds: Sequence[Round], metrics: int) -> tuple[Vector, Vector]:
    """Of one launch, and its degrees of freedom. From pairs with enough rounds to trim a stall, if any."""
    changes = defaultdict(list)
    for each in rounds:
        for first, second in combinations(sorted(each), 2):
            changes[first, second].append(each[second] - each[first])
    long = [each for each in changes.values() if len(each) >= TRIM]
    squares, freedom = np.zeros((2, metrics))
    for pair in (trimmed_mean(np.array(each)) for each in long or changes.values()):
        squares, freedom = squares + pair.variance * pair.freedom, freedom + pair.freedom
    return np.sqrt(squares / np.maximum(freedom, 1) / 2), freedom


def _solve(rounds: Sequence[Round], nodes: list[str], together: Mask, noise: Vector) -> tuple[Vector, Vector]:
    """The levels, summing to 0 in each group, and their covariance for a noise of 1."""
    unit = np.eye(len(nodes))
    # Taking each round's mean off both sides removes the machine's state.
    design = np.concatenate([_centred(unit[[nodes.index(node) for node in each]]) for each in rounds])
    costs = np.concatenate([_centred(np.array([*each.values()])) for each in rounds])
    sizes = [len(each) for each in rounds]
    of_launch, weights = np.repeat(np.arange(len(rounds)), sizes), np.ones(len(costs))
    for _ in range(PASSES):
        covariance = np.linalg.inv((design.T * weights) @ design + together)
        levels = covariance @ ((design.T * weights) @ costs)
        # A round in which a launch stalled, or the machine changed, counts for less.
        misfit = np.mean(((costs - design @ levels) / np.maximum(noise, LEAST_NOISE)) ** 2, axis=1)
        of_round = (np.bincount(of_launch, misfit) / sizes)[of_launch]
        weights = np.maximum(USUAL_MISFIT / np.maximum(of_round, USUAL_MISFIT), LEAST_WEIGHT)
    return levels, covariance


def _centred(rows: Vector) -> Vector:
    return np.asarray(rows - rows.mean(axis=0))


def _finite(metrics: Sequence[str], values: Vector) -> dict[str, float]:
    return {metric: x for metric, x in zip(metrics, values.tolist(), strict=True) if math.isfinite(x)}
