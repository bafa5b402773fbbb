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

from perfbisect.stats.estimate import Z_REPORTED, Estimate, Vector, trimmed_mean

Round = Mapping[str, Vector]  # each node's costs, in which NaN marks a gap

NEAR = 3  # rounds whose median is the machine's state then, as one may have stalled
STRETCHES = 8  # a longer run is smoothed over more rounds, or its noise would have more chances to stray
DRIFT_NOISE = 5  # times a launch's noise: a steady machine's smoothed state stays within that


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
    index = {node: at for at, node in enumerate(dict.fromkeys(node for each in rounds for node in each))}
    pairs = defaultdict(list)
    for each in rounds:
        for first, second in combinations(sorted(each), 2):
            pairs[first, second].append(each)

    # The normal equations. A pair in a round of k weighs 1/k, which is what solving for the state leaves.
    weights, pulls = np.zeros((len(index), len(index))), np.zeros((len(index), len(metrics)))
    squares, freedom, groups = np.zeros(len(metrics)), np.zeros(len(metrics)), np.arange(len(index))
    for (first, second), shared in pairs.items():
        pair = trimmed_mean(np.array([each[second] - each[first] for each in shared]))
        ends, weight = [index[first], index[second]], sum(1 / len(each) for each in shared)
        weights[np.ix_(ends, ends)] += weight * np.array([[1, -1], [-1, 1]])
        pulls[ends] += weight * np.outer([-1, 1], pair.change)
        squares, freedom = squares + pair.variance * pair.freedom, freedom + pair.freedom
        groups[groups == groups[ends[1]]] = groups[ends[0]]
    together = groups[:, None] == groups
    inverse = np.linalg.inv(weights + together)  # only differences within a group are known, so it sums to 0
    levels, noise = inverse @ pulls, squares / np.maximum(freedom, 1) / 2

    states = np.array([np.mean([x - levels[index[node]] for node, x in each.items()], 0) for each in rounds])
    of_round = groups[[index[next(iter(each))] for each in rounds]]
    # A group that shares no round with the rest, like the side of a merge, takes up the state before it.
    for start in sorted(np.unique(of_round, return_index=True)[1])[1:]:
        own = of_round == of_round[start]
        offset = np.median(states[own][:NEAR], axis=0) - np.median(states[:start][-NEAR:], axis=0)
        states[own] -= offset
        levels[groups == of_round[start]] += offset
    levels += np.median(states, axis=0)

    launches = together * np.bincount([index[node] for each in rounds for node in each])
    against_mean = np.eye(len(index)) - launches / launches.sum(axis=1, keepdims=True)
    spread = np.abs(np.diag(against_mean @ inverse @ against_mean.T))
    for node, at in index.items():
        margins = Estimate(levels[at], noise * spread[at], np.ones(1), freedom).margin(Z_REPORTED)
        found.levels.setdefault(node, {}).update(zip(metrics, levels[at].tolist(), strict=True))
        found.margins.setdefault(node, {}).update(_finite(metrics, margins))
    window = min(max(NEAR, len(rounds) // STRETCHES), len(rounds))
    moved = np.ptp(np.median(sliding_window_view(states, window, axis=0), axis=-1), axis=0)
    found.drift.update(_finite(metrics, np.where(moved > DRIFT_NOISE * np.sqrt(noise), moved, np.nan)))


def _finite(metrics: Sequence[str], values: Vector) -> dict[str, float]:
    return {metric: x for metric, x in zip(metrics, values.tolist(), strict=True) if math.isfinite(x)}
