"""Whether one node is slower than another, with all that lies between them taken as one change."""

from dataclasses import replace
from itertools import compress

import numpy as np

from perfbisect.errors import OutOfBudget
from perfbisect.stats.compare import MIN_ROUNDS
from perfbisect.stats.estimate import Z_LIKELY, Z_SURE, Estimate, Mask
from perfbisect.stats.protocol import EndFailed, Goal, Measurer, Node, Outcome
from perfbisect.stats.safeguards import doubts, needs_more_rounds
from perfbisect.stats.samples import Samples, batch
from perfbisect.stats.screen import WIDE_GAP
from perfbisect.stats.search import NOISE_ADVICE, search
from perfbisect.stats.slow_launches import LEAST_ROUNDS
from perfbisect.stats.step_search import PATIENCE

TOO_CLOSE = "The slowdown is too near search.min_effect to confirm it or to rule it out."


def check(
    measurer: Measurer,
    before: Node,
    after: Node,
    goal: Goal,
    harmless: float,
    least_rounds: int = LEAST_ROUNDS,
) -> Outcome:
    """Return `culprit`, `not_reproduced` or `inconclusive`. Any but a pass may have `doubts`.

    A pass rules out a step of `harmless`, if it can. It takes `least_rounds`, so that rare faults show.
    """
    samples = Samples(measurer, goal, takes_late_metrics=True)
    samples.build([before, after])
    samples.require(before, after)
    if samples.same(before, after):
        return Outcome("not_reproduced")
    samples.open(before, after, "compare")
    try:
        _look(samples, before, after, harmless, least_rounds)
        outcome = _judge(samples, before, after, harmless, least_rounds)
    except OutOfBudget as spent:
        so_far = samples.shifts(before, after)
        return Outcome("inconclusive", so_far, remaining=[(before, after)], stopped=spent.advice)
    found = doubts(samples, before, after, _sought(samples))
    if found and not outcome.steps:
        outcome = replace(outcome, verdict="inconclusive", remaining=[(before, after)])
    return replace(outcome, doubts=found)


def _judge(samples: Samples, before: Node, after: Node, harmless: float, least_rounds: int) -> Outcome:
    """Say what a usual launch shows."""
    goal, compared = samples.goal, _compared(samples, before, after)
    found, shifts = samples.estimate(before, after), samples.shifts(before, after)
    if (found.change < goal.min_effect)[compared].all():
        most = np.maximum(found.high(Z_SURE) + samples.rounding(before, after), 0)
        outcome = Outcome(
            "not_reproduced", shifts, largest_possible=samples.named(np.where(compared, most, np.nan))
        )
    elif not _is_suspect(found, goal)[compared].any():  # a search would only measure the same noise again
        outcome = Outcome("inconclusive", shifts, remaining=[(before, after)], stopped=NOISE_ADVICE)
    else:
        outcome = _confirm(samples, before, after, least_rounds)
    if outcome.verdict == "gradual":
        return replace(outcome, verdict="inconclusive", stopped=TOO_CLOSE)
    is_vague = max(outcome.largest_possible.values(), default=0) > max(WIDE_GAP, harmless)
    if outcome.verdict == "not_reproduced" and is_vague:
        return replace(outcome, verdict="inconclusive", stopped=NOISE_ADVICE)
    return outcome


def _confirm(samples: Samples, before: Node, after: Node, least_rounds: int) -> Outcome:
    """Test a suspected slowdown on fresh launches."""
    goal, compared = samples.goal, _compared(samples, before, after)
    metric = goal.metric and samples.metrics[int(compared.argmax())]
    whole = replace(goal, metric=metric, enter_merges=False, allow_huge_gap=True, watch_ends=False)
    outcome = search(samples.measurer, [before, after], whole)
    if outcome.verdict == "not_reproduced":
        return _after_false_start(samples, before, after, least_rounds, outcome)
    shifts = samples.shifts(before, after)
    for name, shift in outcome.ends.items():
        shifts[name] = min(shift, shifts.get(name, shift), key=lambda each: each.high - each.low)
    return replace(outcome, ends=shifts | {step.metric: step.shifts[step.metric] for step in outcome.steps})


def _after_false_start(
    samples: Samples, before: Node, after: Node, least_rounds: int, outcome: Outcome
) -> Outcome:
    """The launches that raised the suspicion were picked for it, so the search's figures stand."""
    while needs_more_rounds(samples, before, after, _sought(samples), least_rounds):
        _measure(samples, before, after)
    shifts = samples.shifts(before, after) | dict(outcome.ends)
    # The search names its metrics anew, and may have missed a row that comes and goes.
    judged = [shifts[name] for name in compress(samples.metrics, _sought(samples)) if name in shifts]
    if any(shift.change >= samples.goal.min_effect and shift.low > 0 for shift in judged):
        return replace(outcome, verdict="inconclusive", ends=shifts, stopped=TOO_CLOSE)
    return replace(outcome, ends=shifts)


def _is_suspect(found: Estimate, goal: Goal) -> Mask:
    return (found.change >= goal.min_effect) & (found.low(Z_LIKELY) > 0)


def _sought(samples: Samples) -> Mask:
    """In a sweep, a depth or a setting follows the test's name."""
    asked = samples.goal.metric
    return np.array([asked in (None, name, name.partition(" ")[0]) for name in samples.metrics], bool)


def _compared(samples: Samples, before: Node, after: Node) -> Mask:
    return _sought(samples) & samples.has(before, after)


def _measure(samples: Samples, before: Node, after: Node) -> None:
    rounds = len(samples.rounds(before, after))
    samples.measure([before, after], "compare", max(MIN_ROUNDS - rounds, batch(rounds)))
    samples.require(before, after)


def _look(samples: Samples, before: Node, after: Node, harmless: float, least_rounds: int) -> None:
    """Launch until a slowdown is suspected or ruled out. It names nobody, so it spends no `false_blame`."""
    goal, patience = samples.goal, PATIENCE
    while True:
        rounds = len(samples.rounds(before, after))
        _measure(samples, before, after)
        if not (compared := _compared(samples, before, after)).any():
            raise EndFailed(after)
        found = samples.estimate(before, after)
        if _is_suspect(found, goal)[compared].any():
            return
        # More rounds add no digits. Rounding beyond min_effect is a doubt of its own.
        most = found.high(Z_SURE) + np.minimum(samples.rounding(before, after), goal.min_effect)
        is_clear = ((found.change < goal.min_effect) & (most < harmless))[compared].all()
        # Slow launches widen every interval, so it would take all the patience to narrow them.
        kinds = {doubt.kind for doubt in doubts(samples, before, after, _sought(samples))}
        is_answered = is_clear or "slow_launches" in kinds
        if is_answered and not needs_more_rounds(samples, before, after, _sought(samples), least_rounds):
            return
        if rounds >= patience:
            if not samples.measurer.persist():
                return
            patience += PATIENCE
