"""Short ways to set up a simulated history and search it."""

import itertools

import numpy as np

from benchmarks.shapes import Case
from benchmarks.simulation import SimulatedMeasurer
from perfbisect.stats.protocol import Goal, Trial
from perfbisect.stats.search import search


def case_with(steps, seed=0, **options):
    """`steps` maps a commit's number to the change that it makes to the first metric."""
    case = Case(np.random.default_rng(seed), **options)
    for place, size in steps.items():
        case.move(place, size)
    return case


def measurer_for(case, sigma=0.01, kind=SimulatedMeasurer, **options):
    """A machine with plain normal noise: one `sigma`, or one for each metric."""
    noise = (case.rng.normal(size=case.metrics) * sigma for _ in itertools.count())
    return kind(case.history, noise, case.rng, **options)


def run(measurer, **goal):
    return search(measurer, measurer.history.line, Goal(**goal))


def named(outcome):
    return [step.nodes[-1] for step in outcome.steps]


def trials(measurer):
    return [event for event in measurer.events if isinstance(event, Trial)]
