"""Two nodes side by side, until the change is known well enough."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfbisect.errors import OutOfBudget
from perfbisect.stats.protocol import Doubt, Goal, Measurer, Node, Shift
from perfbisect.stats.safeguards import doubts, needs_more_rounds
from perfbisect.stats.samples import Samples

MIN_ROUNDS = 6  # fewer cannot trim a stall, and may look precise by luck
EFFECT_MARGIN = 0.5  # of min_effect: narrow enough to tell no change from one that matters
RELATIVE_MARGIN = 0.15  # a large change need only be known to this part of itself


@dataclass(frozen=True)
class Comparison:
    shifts: Mapping[str, Shift]
    doubts: Sequence[Doubt]  # about the second node
    reverse_doubts: Sequence[Doubt]  # about the first, with the two nodes' counts the other way round
    spent: OutOfBudget | None  # if the budget ended it early


def compare(
    measurer: Measurer, before: Node, after: Node, *, min_effect: float, max_rounds: int = 30
) -> Mapping[str, Shift]:
    """The shift of every metric that both nodes give."""
    shifts, _ = _measure(Samples(measurer, Goal(min_effect=min_effect)), before, after, max_rounds)
    return shifts


def compare_with_safeguards(
    measurer: Measurer, before: Node, after: Node, goal: Goal, max_rounds: int, least_rounds: int
) -> Comparison:
    """Nodes that seem alike get `least_rounds`, so that rare faults show at either."""
    samples = Samples(measurer, goal, takes_late_metrics=True)
    shifts, spent = _measure(samples, before, after, max_rounds)
    if any(
        abs(each.change) >= goal.min_effect and not each.low <= 0 <= each.high for each in shifts.values()
    ):
        least_rounds = 0
    ways = (before, after), (after, before)
    try:
        while shifts and any(
            needs_more_rounds(samples, *way, samples.sought(), least_rounds) for way in ways
        ):
            samples.measure([before, after], "compare")
            samples.require(before, after)
    except OutOfBudget as error:
        spent = error
    forward, backward = (doubts(samples, *way, samples.sought()) for way in ways)
    # A gap and rounding are the same from either side.
    said = {doubt.kind for doubt in forward} & {"huge_gap", "digits"}
    backward = [doubt for doubt in backward if doubt.kind not in said]
    return Comparison(samples.shifts(before, after), forward, backward, spent)


def _measure(
    samples: Samples, before: Node, after: Node, max_rounds: int
) -> tuple[Mapping[str, Shift], OutOfBudget | None]:
    min_effect = samples.goal.min_effect
    samples.open(before, after, "compare")
    shifts: dict[str, Shift] = {}
    for rounds in range(2, max(max_rounds, 2) + 1):
        try:
            samples.measure([before, after], "compare")
        except OutOfBudget as spent:
            if shifts:
                return shifts, spent
            raise
        samples.require(before, after)
        shifts = samples.shifts(before, after)
        noisy = samples.shifts(before, after, with_rounding=False)  # more rounds add no digits
        if rounds >= MIN_ROUNDS and all(_precise(shift, min_effect) for shift in noisy.values()):
            break
    return shifts, None


def _precise(shift: Shift, min_effect: float) -> bool:
    return shift.high - shift.change <= max(EFFECT_MARGIN * min_effect, RELATIVE_MARGIN * abs(shift.change))
