"""Whether one node is slower than another, with all that lies between them taken as one change."""

from dataclasses import replace

import numpy as np

from perfbisect.stats.compare import MIN_ROUNDS
from perfbisect.stats.estimate import Z_LIKELY, Z_SURE, Estimate, Mask
from perfbisect.stats.protocol import EndFailed, Goal, Measurer, Node, Outcome
from perfbisect.stats.samples import Samples, batch
from perfbisect.stats.screen import WIDE_GAP
from perfbisect.stats.search import NOISE_ADVICE, search
from perfbisect.stats.step_search import PATIENCE

# In multiples of min_effect. Where no slowdown shows, ruling out this much takes a quarter of the launches.
CLOSELY = 2
TOO_CLOSE = "The slowdown is too near search.min_effect to confirm it or to rule it out."


def check(measurer: Measurer, before: Node, after: Node, goal: Goal, harmless: float) -> Outcome:
    """`culprit`, `not_reproduced` or `inconclusive`. A pass rules out a step of `harmless`, if it can."""
    samples = Samples(measurer, goal)
    samples.build([before, after])
    samples.require(before, after)
    if samples.same(before, after):
        return Outcome("not_reproduced")
    sought = _look(samples, before, after, harmless)
    found, shifts = samples.estimate(before, after), samples.shifts(before, after)
    if (found.change < goal.min_effect)[sought].all():
        largest = np.where(sought, np.maximum(found.high(Z_SURE), 0), np.nan)
        outcome = Outcome("not_reproduced", shifts, largest_possible=samples.named(largest))
    elif not _is_suspect(found, goal)[sought].any():  # a search would only measure the same noise again
        outcome = Outcome("inconclusive", shifts, remaining=[(before, after)], stopped=NOISE_ADVICE)
    else:
        metric = goal.metric and samples.metrics[int(sought.argmax())]
        whole = replace(goal, metric=metric, enter_merges=False, allow_huge_gap=True)
        outcome = search(measurer, [before, after], whole)
        for name, shift in outcome.ends.items():
            shifts[name] = min(shift, shifts.get(name, shift), key=lambda each: each.high - each.low)
        outcome = replace(
            outcome, ends=shifts | {step.metric: step.shifts[step.metric] for step in outcome.steps}
        )
    if outcome.verdict == "gradual":
        return replace(outcome, verdict="inconclusive", stopped=TOO_CLOSE)
    is_vague = max(outcome.largest_possible.values(), default=0) > max(WIDE_GAP, harmless)
    if outcome.verdict == "not_reproduced" and is_vague:
        return replace(outcome, verdict="inconclusive", stopped=NOISE_ADVICE)
    return outcome


def _is_suspect(found: Estimate, goal: Goal) -> Mask:
    return (found.change >= goal.min_effect) & (found.low(Z_LIKELY) > 0)


def _look(samples: Samples, before: Node, after: Node, harmless: float) -> Mask:
    """Gives the metrics that count. It names nobody, so it spends none of `false_blame`."""
    samples.open(before, after, "compare")
    asked, patience = samples.goal.metric, PATIENCE
    # In a sweep, a depth or a setting follows the test's name.
    sought: Mask = np.array([asked in (None, name, name.partition(" ")[0]) for name in samples.metrics], bool)
    while True:
        rounds = len(samples.rounds(before, after))
        samples.measure([before, after], "compare", max(MIN_ROUNDS - rounds, batch(rounds)))
        samples.require(before, after)
        if not (sought := sought & samples.has(before, after)).any():
            raise EndFailed(after)
        found = samples.estimate(before, after)
        is_clear = (found.change < samples.goal.min_effect) & (found.high(Z_SURE) < harmless)
        if is_clear[sought].all() or _is_suspect(found, samples.goal)[sought].any():
            return sought
        if rounds >= patience:
            if not samples.measurer.persist():
                return sought
            patience += PATIENCE
