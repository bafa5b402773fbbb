"""The one comparison: two variants are launched side by side until a stopping rule is met.

It names no commit, so it spends nothing of false_blame.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from perfbisect.errors import OutOfBudget
from perfbisect.search import safeguards
from perfbisect.search.confirm import batch
from perfbisect.search.counts import beyond_counts
from perfbisect.search.fit import Z_LIKELY, Z_REPORTED, Z_SURE, Estimate, Fit, fit_together
from perfbisect.search.outcome import Comparison, EndFailed, Goal
from perfbisect.search.records import Lab, Mask, Records, Round, Variant, Vector
from perfbisect.search.safeguards import WIDE_GAP, Pair

LEAST_ROUNDS = 6  # Fewer cannot outweigh a stall, and may look precise by luck.
LEAST_LONG_ROUNDS = 4
PATIENT_SECONDS = 30  # Half the margin takes four times as long. After so much launching, less will do.
ROUNDS_FOR_AN_INTERVAL = 2
ROUNDS_TO_SHOW_A_GAP = 3  # Two may agree by luck.
EFFECT_MARGIN = 0.5  # Of min_effect. It is narrow enough to tell no change from one that matters.
RELATIVE_MARGIN = 0.15  # A large change need only be known to this part of itself.
ROUGH_RELATIVE_MARGIN = 0.25

TOO_FAST = math.log(3)  # A build this much faster than both ends probably skips its work.
LOG_ODDS = 5.0  # At about 150 to 1, a build is taken to be like one of two others.
RESOLUTION = 1 / 7  # Of the gap. A build that is undecided at this error lies between the two.
MOST_ROUNDS_TO_CARRY = 15  # They are few, as a reduction asks many times and is confirmed afterwards.

MOST_ROUNDS_TO_AGREE = 10  # A difference that is still in doubt after these is taken for noise.
LEAST_ROUNDS_TO_DIFFER = 4
# A gap has not moved unless it has by this part of min_effect, and by this part of its own size.
MOVED_OF_MIN_EFFECT = 0.5
MOVED_OF_THE_GAP = 0.1
MOVED_BY_SHORTENING = 0.25  # A step that is a quarter smaller or larger is still that step.
USUAL_ERRORS = 1.5  # Noise alone often moves an estimate by this many standard errors.
FALSE_ALARM = 0.003  # At one look, over all metrics. It costs launches, and a missed change a wrong answer.


@dataclass(frozen=True)
class StoppingRule:
    wants_more: Callable[[Pair], bool]
    seeks: Callable[[str], bool] | None = None  # Chooses the metrics, in place of the goal.
    has_safeguards: bool = False


def has_least_rounds(pair: Pair) -> bool:
    return pair.rounds >= (LEAST_ROUNDS if pair.seconds < PATIENT_SECONDS else LEAST_LONG_ROUNDS)


def _is_known_to(pair: Pair, of_min_effect: float, of_the_change: float) -> bool:
    """Return whether every change is known to the wider of two margins."""
    margin = pair.estimate.margin(Z_REPORTED)  # It leaves out rounding, as more rounds add no digits.
    enough = np.maximum(of_min_effect * pair.goal.min_effect, of_the_change * np.abs(pair.estimate.change))
    return has_least_rounds(pair) and not (np.isfinite(margin) & (margin > enough + pair.leeway / 2)).any()


def until_precise(most_rounds: int) -> StoppingRule:
    """Stop once every change is known to half of min_effect."""

    def wants_more(pair: Pair) -> bool:
        return pair.rounds < most_rounds and not _is_known_to(pair, EFFECT_MARGIN, RELATIVE_MARGIN)

    return StoppingRule(wants_more)


def until_fit_to_show(most_rounds: int, rounds_if_alike: int) -> StoppingRule:
    """Stop once it is precise, or has taken long and rules out as much as a check does.

    Doubts are followed up too, and sides that seem alike get `rounds_if_alike`, so that rare faults show.
    """
    precise = until_precise(most_rounds)

    def wants_more(pair: Pair) -> bool:
        has_taken_long = pair.seconds >= PATIENT_SECONDS
        will_do = has_taken_long and _is_known_to(pair, safeguards.CLOSELY, ROUGH_RELATIVE_MARGIN)
        if precise.wants_more(pair) and not will_do:
            return True
        if not pair.compared.any():
            return False
        size = np.abs(pair.estimate.change)
        differ = (size >= pair.goal.min_effect) & (size > pair.estimate.margin(Z_REPORTED) + pair.rounding)
        least_rounds = 0 if differ.any() else rounds_if_alike
        return any(safeguards.needs_more_rounds(way, least_rounds) for way in (pair, pair.reversed()))

    return StoppingRule(wants_more, has_safeguards=True)


def _until_gap_shows(most_rounds: int, sought: Callable[[str], bool] | None) -> StoppingRule:
    """Stop once the two are worth a search, or surely have no wide gap."""

    def wants_more(pair: Pair) -> bool:
        found = pair.estimate
        is_large = pair.sought & (found.change > pair.goal.min_effect)
        is_shown = is_large & (found.low(Z_LIKELY) > found.change / 2)
        if pair.rounds >= most_rounds or pair.has_exact_gap:
            return False
        if pair.rounds >= ROUNDS_TO_SHOW_A_GAP and is_shown.any():
            return False
        could_be_wide = found.high(Z_LIKELY) > WIDE_GAP
        # A wide gap the other way is followed too, so that the report can say that it is there.
        could_be_opposite = (found.change < -WIDE_GAP) & (found.high(Z_SURE) > 0)
        return bool((is_large | (pair.sought & (could_be_wide | could_be_opposite))).any())

    return StoppingRule(wants_more, sought)


def compare(lab: Lab, before: Variant, after: Variant, goal: Goal, rule: StoppingRule) -> Comparison:
    """Raises `EndFailed`, and `OutOfBudget` if that comes before there is an interval."""
    records = lab.records()
    lab.build([before, after])
    require(records, before, after)
    if records.is_same(before, after):
        lab.launch(list(dict.fromkeys([before, after])), "compare")  # From now on their launches stay apart.
    spent = None
    try:
        launch_until(lab, before, after, goal, rule)
    except OutOfBudget as error:
        if records.count(before, after) < ROUNDS_FOR_AN_INTERVAL:
            raise
        spent = error
    return describe(Pair(records, before, after, goal, rule.seeks or goal.seeks), rule, spent)


def look_for_gap(
    lab: Lab,
    ends: tuple[Variant, Variant],
    goal: Goal,
    most_rounds: int,
    sought: Callable[[str], bool] | None = None,
) -> Comparison:
    """Compare until it is clear whether they are worth a search. Raises `EndFailed` and `OutOfBudget`."""
    comparison = compare(lab, *ends, goal, _until_gap_shows(most_rounds, sought))
    if comparison.spent:
        raise comparison.spent
    return comparison


def launch_until(lab: Lab, before: Variant, after: Variant, goal: Goal, rule: StoppingRule) -> None:
    records = lab.records()
    while True:
        require(records, before, after)
        pair = Pair(records, before, after, goal, rule.seeks or goal.seeks)
        if pair.rounds >= ROUNDS_FOR_AN_INTERVAL and not rule.wants_more(pair):
            return
        for _ in range(batch(max(pair.rounds - safeguards.ROUNDS_FOR_FAULTS, 0))):
            if records.works(before, after):
                lab.launch(list(dict.fromkeys([before, after])), "compare")


def describe(pair: Pair, rule: StoppingRule, spent: OutOfBudget | None = None) -> Comparison:
    least = pair.estimate.low(Z_LIKELY)
    has_gap = pair.sought & (pair.estimate.change > pair.goal.min_effect) & (least > 0)
    forward = []
    backward = []
    if rule.has_safeguards:
        forward = safeguards.doubts(pair)
        # A gap and rounding are the same from either side.
        said = {doubt.kind for doubt in forward} & {"huge_gap", "digits"}
        backward = [doubt for doubt in safeguards.doubts(pair.reversed()) if doubt.kind not in said]
    return Comparison(
        shifts=pair.shifts(),
        gaps=pair.fit.named(np.where(has_gap, least, math.nan)),
        drift=pair.fit.drift,
        doubts=forward,
        reverse_doubts=backward,
        slow_launches=safeguards.slow_launches(pair),
        spent=spent,
    )


def require(records: Records, *ends: Variant) -> None:
    """Raise `EndFailed` for the first of these that does not work."""
    for end in ends:
        if not records.works(end):
            raise EndFailed(end)


def too_fast(fit: Fit, ends: Sequence[Variant], metrics: Mask, is_count: Mask) -> Mask:
    """Return the columns of the fit that are far faster than both ends, in more than one launch."""
    faster_end = fit.levels[:, [fit.columns[end] for end in ends]].min(axis=1, keepdims=True)
    is_too_fast = (beyond_counts(fit.levels - faster_end, is_count) < -TOO_FAST) & (fit.support > 1)
    return np.asarray(is_too_fast[metrics].any(axis=0))


def is_past_the_middle(
    fit: Fit, trio: Sequence[Variant], metric: int, goal: Goal, *, must_decide: bool
) -> bool | None:
    """Return whether the second of three shows most of the change from first to last, or None if unsure."""
    gap = max(float(fit.change(trio[0], trio[-1], goal.sign).change[metric]), goal.min_effect)
    lean = fit.contrast(trio, [-goal.sign / 2, goal.sign, -goal.sign / 2])
    offset = float(lean.change[metric])
    error = float(lean.margin(1)[metric])
    if must_decide or abs(offset) * gap >= LOG_ODDS * error**2 or error <= RESOLUTION * gap:
        return offset > 0
    return None


def carries(
    lab: Lab, without: Variant, candidate: Variant, with_all: Variant, metric: str, goal: Goal
) -> bool | None:
    """Return whether `candidate` shows most of the change between the others, or None if it fails."""
    records = lab.records()
    trio = without, candidate, with_all
    lab.build(trio)
    if not records.works(*trio):
        return None
    if records.is_same(without, candidate) or records.is_same(candidate, with_all):
        return not records.is_same(without, candidate)
    while records.works(*trio):
        rounds = records.count(*trio)
        if rounds >= ROUNDS_FOR_AN_INTERVAL:
            fit = fit_together(records, trio)
            wanted = np.array([name == metric for name in fit.metrics], bool)
            if not (wanted & fit.has(*trio)).any():
                return None
            if too_fast(fit, (without, with_all), wanted, records.is_count())[fit.columns[candidate]]:
                return None
            must_decide = rounds >= MOST_ROUNDS_TO_CARRY
            answer = is_past_the_middle(fit, trio, int(wanted.argmax()), goal, must_decide=must_decide)
            if answer is not None:
                return answer
        lab.launch(trio, "search")
    return None


class Agreement(NamedTuple):
    """With neither kind of metric, the launches agree."""

    differing: list[str]
    in_doubt: list[str]  # More fresh rounds would help.


def agreement(
    stored: Sequence[Round], fresh: Sequence[Round], pair: Sequence[Variant], min_effect: float
) -> Agreement:
    """Return where fresh launches of two builds do not show the gap that their stored launches showed.

    Only gaps are compared, so a machine that has become faster or slower as a whole agrees with itself.
    """
    launches = [costs for each in stored for costs in each.costs.values()]
    metrics = sorted({metric for costs in launches for metric in costs})
    then = _fit_rounds(stored, pair, metrics)
    now = _fit_rounds(fresh, pair, metrics)
    return _agreement(then, now, pair, min_effect, MOVED_OF_THE_GAP)


def agreement_of_whole_launches(records: Records, pair: Sequence[Variant], min_effect: float) -> Agreement:
    """Return where whole launches of two builds do not show the gap that their short launches showed."""
    if not (records.count(*pair, kind="short") and records.count(*pair, kind="whole")):
        return Agreement([], [])
    short = fit_together(records, pair, "short")
    whole = fit_together(records, pair, "whole")
    return _agreement(short, whole, pair, min_effect, MOVED_BY_SHORTENING)


def _agreement(
    then: Fit, now: Fit, pair: Sequence[Variant], min_effect: float, part_of_gap: float
) -> Agreement:
    metrics = then.metrics
    before, after = pair
    gap = then.change(before, after).change
    moved = np.abs(now.change(before, after).change - gap)
    spread = np.sqrt(2 / np.maximum(then.freedom + 1, 1) + 2 / np.maximum(now.freedom + 1, 1))

    slack = np.maximum(MOVED_OF_MIN_EFFECT * min_effect, part_of_gap * np.abs(gap))
    known_noise = np.where(then.freedom + 1 >= ROUNDS_TO_SHOW_A_GAP, then.noise, 0)
    has_moved = moved > np.maximum(slack, USUAL_ERRORS * known_noise * spread)
    # The machine may be noisier now than it was, or calmer, so the larger noise counts.
    noise = np.maximum(then.noise, now.noise)
    difference = Estimate(moved, noise * spread, then.freedom + now.freedom)
    is_beyond_chance = difference.low(NormalDist().inv_cdf(1 - FALSE_ALARM / max(len(metrics), 1))) > 0
    differs = has_moved & is_beyond_chance & (now.freedom + 1 >= LEAST_ROUNDS_TO_DIFFER)
    return Agreement(
        differing=list(compress(metrics, differs)),
        in_doubt=list(compress(metrics, has_moved & ~differs)),
    )


def _fit_rounds(rounds: Sequence[Round], pair: Sequence[Variant], metrics: Sequence[str]) -> Fit:
    table: Vector = np.full((len(metrics), len(rounds), len(pair)), math.nan)
    for row, each in enumerate(rounds):
        for column, variant in enumerate(pair):
            costs = each.costs.get(variant, {})
            table[:, row, column] = [costs.get(metric, math.nan) for metric in metrics]
    return Fit(metrics, {variant: column for column, variant in enumerate(pair)}, table)
