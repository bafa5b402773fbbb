"""Simulated machines. Each yields, for one launch after another, what it adds to every metric's cost."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator

from perfbisect.search.records import Vector

Noise = Iterator[Vector]

DRIFT_MEMORY = 0.95  # from one launch to the next
STALL_CHANCE = 0.05
H200_RESIDUALS = np.loadtxt(Path(__file__).with_name("h200_residuals.csv"), delimiter=",")


def drifting(rng: Generator, sigma: Vector) -> Noise:
    """Launch noise of `sigma`, a wandering drift as large, and stalls of 10 to 50% in all metrics at once."""
    drift = rng.normal()
    while True:
        drift = DRIFT_MEMORY * drift + math.sqrt(1 - DRIFT_MEMORY**2) * rng.normal()
        stall = math.log(rng.uniform(1.1, 1.5)) if rng.random() < STALL_CHANCE else 0.0
        yield sigma * (drift + rng.normal(size=len(sigma))) + stall


def two_modes(rng: Generator, metrics: int) -> Noise:
    """A machine with 1% noise, on which 20 to 50% of launches land in a mode that is 4 to 10% slower."""
    chance = rng.uniform(0.2, 0.5)
    distance = rng.uniform(0.04, 0.1)
    for launch in drifting(rng, np.full(metrics, 0.01)):
        yield launch + distance if rng.random() < chance else launch


def h200(rng: Generator, metrics: int) -> Noise:
    """Runs of eight real launches from random places. Either column may be the first metric."""
    columns = (rng.integers(2) + np.arange(metrics)) % 2
    while True:
        rows = (rng.integers(len(H200_RESIDUALS)) + np.arange(8)) % len(H200_RESIDUALS)
        yield from H200_RESIDUALS[np.ix_(rows, columns)]
