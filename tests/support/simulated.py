"""Short ways to set up a simulated history and search it."""

import itertools

import numpy as np

from benchmarks.shapes import Case
from benchmarks.simulation import SimulatedLab
from perfbisect.search.outcome import Goal
from perfbisect.search.search import search


def case_with(steps, seed=0, **options):
    """`steps` maps a commit's number to the change that it makes to the first metric."""
    case = Case(np.random.default_rng(seed), **options)
    for place, size in steps.items():
        case.move(place, size)
    return case


def lab_for(case, sigma=0.01, kind=SimulatedLab, **options):
    """Return a lab with plain normal noise: one `sigma`, or one for each metric."""
    noise = (case.rng.normal(size=case.metrics) * sigma for _ in itertools.count())
    return kind(case.history, noise, case.rng, **options)


def run(lab, **goal):
    return search(lab, lab.history, lab.history.line, Goal(**goal))


def named(outcome):
    return [step.commits[-1] for step in outcome.steps]


def trials(lab):
    return lab.records().trials
