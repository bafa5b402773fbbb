"""Whether one node is slower than another, with all that lies between them taken as one change."""

from dataclasses import replace

from perfbisect.stats.compare import MIN_ROUNDS, compare
from perfbisect.stats.protocol import Goal, Measurer, Node, Outcome
from perfbisect.stats.samples import Samples
from perfbisect.stats.screen import WIDE_GAP
from perfbisect.stats.search import NOISE_ADVICE, search

_TOO_CLOSE = "The slowdown is too near search.min_effect to confirm it or to rule it out."


def check(measurer: Measurer, before: Node, after: Node, goal: Goal, *, closely: bool) -> Outcome:
    """`culprit`, `not_reproduced` or `inconclusive`. Unless `closely`, a cell that looks fine is left."""
    samples = Samples(measurer, goal)
    samples.build([before, after])
    samples.require(before, after)
    if samples.same(before, after):
        return Outcome("not_reproduced")
    shifts = dict(compare(measurer, before, after, min_effect=goal.min_effect, max_rounds=MIN_ROUNDS))
    if goal.metric and goal.metric not in shifts:  # in a sweep, a depth or a setting follows the test's name
        goal = replace(goal, metric=next((x for x in shifts if x.partition(" ")[0] == goal.metric), None))
    sought = {metric: shift for metric, shift in shifts.items() if goal.metric in (None, metric)}
    harmless = goal.min_effect if closely else WIDE_GAP
    if sought and all(each.change < goal.min_effect and each.high < harmless for each in sought.values()):
        largest = {metric: max(shift.high, 0) for metric, shift in sought.items()}
        return Outcome("not_reproduced", shifts, largest_possible=largest)

    outcome = search(measurer, [before, after], replace(goal, enter_merges=False, allow_huge_gap=True))
    for metric, shift in outcome.ends.items():
        shifts[metric] = min(shift, shifts.get(metric, shift), key=lambda each: each.high - each.low)
    shifts |= {step.metric: step.shifts[step.metric] for step in outcome.steps}
    outcome = replace(outcome, ends=shifts)
    if outcome.verdict == "gradual":
        return replace(outcome, verdict="inconclusive", stopped=_TOO_CLOSE)
    is_vague = max(outcome.largest_possible.values(), default=0) > max(WIDE_GAP, goal.min_effect)
    if outcome.verdict == "not_reproduced" and is_vague:
        return replace(outcome, verdict="inconclusive", stopped=NOISE_ADVICE)
    return outcome
