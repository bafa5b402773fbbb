"""Whether one variant is slower than another, with all that lies between them taken as one change."""

import math
from dataclasses import replace

import numpy as np

from perfbisect.errors import OutOfBudget
from perfbisect.search import safeguards
from perfbisect.search.compare import (
    ROUNDS_FOR_AN_INTERVAL,
    StoppingRule,
    has_least_rounds,
    launch_until,
    require,
)
from perfbisect.search.fit import Z_LIKELY, Z_SURE
from perfbisect.search.outcome import EndFailed, Goal, Outcome, Stop, StopKind
from perfbisect.search.policy import PATIENCE
from perfbisect.search.records import Lab, NoHistory, Variant
from perfbisect.search.safeguards import ROUNDS_FOR_FAULTS, WIDE_GAP, Pair
from perfbisect.search.search import TOO_NOISY, search

# A false start is dear, since a confirmation goes on until min_effect itself is ruled out. It would
# launch until the slowdown is this sure anyway.
Z_TO_CONFIRM = 3.0

TOO_CLOSE = Stop(
    StopKind.TOO_CLOSE, "The slowdown is too near search.min_effect to confirm it or to rule it out."
)
_NEAR_MIN_EFFECT = (
    "The slowdown so far is near search.min_effect, which may take hundreds of launches to decide. "
    "If that much is acceptable, raise search.min_effect."
)


def check(
    lab: Lab,
    before: Variant,
    after: Variant,
    goal: Goal,
    harmless: float,
    least_rounds: int = ROUNDS_FOR_FAULTS,
) -> Outcome:
    """Return `culprit`, `not_reproduced` or `inconclusive`. Any but a pass may have `doubts`.

    A pass rules out a step of `harmless`, if it can. It takes `least_rounds`, so that rare faults show.
    """
    records = lab.records()
    lab.build([before, after])
    require(records, before, after)
    if records.is_same(before, after):
        return Outcome("not_reproduced")

    def seeks(metric: str) -> bool:
        # In a sweep, a depth or a setting follows the test's name.
        return goal.seeks(metric) or goal.seeks(metric.partition(" ")[0])

    def pair() -> Pair:
        return Pair(records, before, after, goal, seeks)

    # Stored rounds that have used up the patience mean that the user has asked again.
    most_rounds = PATIENCE * (1 + records.count(before, after) // PATIENCE)
    rule = StoppingRule(lambda so_far: _wants_more(so_far, harmless, least_rounds, most_rounds), seeks)
    try:
        launch_until(lab, before, after, goal, rule)
        outcome = _confirm(lab, pair()) if _is_suspect(pair()) or records.trials else None
        if not outcome:
            launch_until(lab, before, after, goal, rule)
            outcome = _judge(pair(), harmless)
    except OutOfBudget as spent:
        if records.count(before, after) < ROUNDS_FOR_AN_INTERVAL:
            raise
        outcome = Outcome("inconclusive", stop=Stop.out_of_budget(spent))
    if outcome.stop and outcome.stop.spent and _is_near_min_effect(pair()):
        advice = f"{outcome.stop.advice} {_NEAR_MIN_EFFECT}"
        outcome = replace(outcome, stop=replace(outcome.stop, advice=advice))
    return _with_figures(outcome, pair())


def _wants_more(pair: Pair, harmless: float, least_rounds: int, most_rounds: int) -> bool:
    """Launch until a slowdown is suspected or ruled out. This names nobody, so it spends no false_blame."""
    if pair.has_exact_gap:
        return False
    if not has_least_rounds(pair):
        return True
    if not pair.compared.any():
        raise EndFailed(pair.after)
    if _is_suspect(pair, Z_TO_CONFIRM) or pair.rounds >= most_rounds:
        return False
    if safeguards.needs_more_rounds(pair, least_rounds):
        return True
    min_effect = pair.goal.min_effect
    # More rounds add no digits. Rounding beyond min_effect is a doubt of its own.
    most = pair.estimate.high(Z_SURE) + np.minimum(pair.rounding, min_effect)
    if ((pair.estimate.change < min_effect) & (most < harmless))[pair.compared].all():
        return False
    # Slow launches widen every interval, so it would take all the patience to narrow them.
    return all(doubt.kind != "slow_launches" for doubt in safeguards.doubts(pair))


def _is_suspect(pair: Pair, z: float = Z_LIKELY) -> bool:
    found = pair.estimate
    return bool((pair.compared & (found.change >= pair.goal.min_effect) & (found.low(z) > 0)).any())


def _is_near_min_effect(pair: Pair) -> bool:
    largest = pair.estimate.change[pair.compared].max(initial=0)
    return has_least_rounds(pair) and bool(1 / 2 < largest / pair.goal.min_effect < 2)


def _confirm(lab: Lab, pair: Pair) -> Outcome | None:
    """Test a suspected slowdown on fresh launches. Return None if it was a false start."""
    metric = pair.names(pair.compared)[0] if pair.goal.metric else None
    goal = replace(pair.goal, metric=metric, allow_huge_gap=True)
    outcome = search(lab, NoHistory(), [pair.before, pair.after], goal, rounds_for_faults=0)
    if outcome.verdict == "gradual":
        return Outcome("inconclusive", stop=TOO_CLOSE)
    return None if outcome.verdict == "not_reproduced" else outcome


def _judge(pair: Pair, harmless: float) -> Outcome:
    """Say what a usual launch shows, where no slowdown is confirmed."""
    if _is_suspect(pair):
        return Outcome("inconclusive", stop=TOO_CLOSE)
    most = np.maximum(pair.estimate.high(Z_SURE) + pair.rounding, 0)
    largest_possible = pair.fit.named(np.where(pair.compared, most, math.nan))
    is_small = (pair.estimate.change < pair.goal.min_effect)[pair.compared].all()
    if not is_small or max(largest_possible.values(), default=0) > max(WIDE_GAP, harmless):
        return Outcome("inconclusive", largest_possible=largest_possible, stop=TOO_NOISY)
    return Outcome("not_reproduced", largest_possible=largest_possible)


def _with_figures(outcome: Outcome, pair: Pair) -> Outcome:
    """Add the two sides' figures, and the doubts that forbid a pass."""
    is_cut_short = outcome.stop is not None and outcome.stop.kind is StopKind.BUDGET
    doubts = [] if is_cut_short else safeguards.doubts(pair)
    verdict = "inconclusive" if doubts and not outcome.steps else outcome.verdict
    return replace(
        outcome,
        verdict=verdict,
        ends=outcome.ends or pair.shifts(),
        remaining=[(pair.before, pair.after)] if verdict == "inconclusive" else [],
        drift=pair.fit.drift,
        doubts=doubts,
        slow_launches=safeguards.slow_launches(pair),
    )
