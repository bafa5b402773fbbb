"""A step is reverted on the bad end. Only that shows a fix in other files, followed by a new slowdown."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfbisect.search.compare import is_past_the_middle
from perfbisect.search.confirm import batch
from perfbisect.search.decisions import Action, BuildAction, Evidence, LaunchAction
from perfbisect.search.fit import Z_SURE
from perfbisect.search.records import UNTIMED, Bounds, Variant

NOTHING = 0.25  # Of a step. A revert that recovers less recovers nothing.
SURELY_UNDER = 0.6  # Of a step. It must also be sure that the revert recovers less than this.
GAIN_AT_ONCE = 0.75  # A revert that shows this much of an obvious step at once needs no more rounds.
LEAST_ROUNDS = 5  # In fewer, two stalls look like a step.
MOST_ROUNDS = 120


@dataclass(frozen=True)
class Revert:
    """What reverting a step on the bad end has shown so far."""

    action: Action | None = None  # This would show more.
    withdrawn: Sequence[int] = ()  # The metrics in which it recovers nothing.
    has_failed: bool = False  # It conflicts, or does not build or run.
    behind: Bounds | None = None  # Where the bad end's change begins without a withdrawn step.


def try_revert(evidence: Evidence, line: Sequence[Variant], step: Bounds, metric: int) -> Revert:
    """Return what is known of a step's revert, which is tried on request or if builds are cheap."""
    last = len(line) - 1
    if step[1] == last:
        return Revert()  # There the revert is the parent.
    if not (evidence.goal.try_revert or evidence.history.builds_are_cheap()):
        return Revert()
    whole = _measure(evidence, line, step, metric, partly=False)
    if whole.withdrawn:
        action, behind = _look_behind(evidence, line, step, metric)
        return Revert(action, whole.withdrawn, behind=behind)
    if not whole.has_failed:
        return whole
    part = _measure(evidence, line, step, metric, partly=True)
    if not (part.has_failed or part.withdrawn):
        return part
    if part.has_failed and not evidence.goal.try_revert:
        return part
    # The files that conflict may hold the cause, so nothing is withdrawn. Later commits may show a fix.
    evenly = np.linspace(step[1], last, evidence.most_visits() + 2).round().astype(int)
    return Revert(evidence.first_untried(line[position] for position in evenly), has_failed=True)


def _measure(
    evidence: Evidence, line: Sequence[Variant], step: Bounds, metric: int, *, partly: bool
) -> Revert:
    records = evidence.records
    before = line[step[0]]
    culprit = line[step[1]]
    bad = line[-1]
    reverted = evidence.history.revert(before, culprit, bad, partly=partly)
    if reverted and not records.was_tried(reverted):
        return Revert(BuildAction([reverted]))
    if not reverted or not records.works(reverted):
        return Revert(has_failed=True)
    if records.is_same(reverted, bad):
        return Revert(withdrawn=range(len(records.metrics)))
    rounds = records.count(reverted, bad)
    more = Revert(_more_rounds([reverted, bad], rounds))
    # A cost in seconds is a smaller part of a bad end that has slowed further.
    since = np.abs(evidence.change(culprit, bad).change)
    expected = evidence.change(before, culprit).change * np.exp(-since)
    if evidence.fit.is_exact[metric]:
        if not records.count(reverted):
            return Revert(LaunchAction([reverted], shortcut=UNTIMED))
        if evidence.change(reverted, bad).change[metric] > NOTHING * expected[metric]:
            return Revert()
    elif evidence.goal.find == "slower" and evidence.is_obvious(before, culprit)[metric]:
        if not rounds:
            return Revert(LaunchAction([reverted, bad]))
        if _least_gain(evidence, reverted, bad, metric) > GAIN_AT_ONCE * expected[metric]:
            return Revert()
    if rounds < LEAST_ROUNDS:
        return more

    rounding = records.rounding_of(reverted, bad) + records.leeway_of(reverted, bad)
    gain = evidence.change(reverted, bad)
    is_nothing = (gain.change < NOTHING * expected) & (gain.high(Z_SURE) + rounding < SURELY_UNDER * expected)
    if is_nothing[metric]:
        return Revert(withdrawn=np.flatnonzero(is_nothing).tolist())
    is_something = gain.low(Z_SURE) + rounding > NOTHING * expected
    return Revert() if is_something[metric] or rounds >= MOST_ROUNDS else more


def _least_gain(evidence: Evidence, reverted: Variant, bad: Variant, metric: int) -> float:
    """Return what the revert's worst launch gains on the bad end's best, among them the one beside it.

    So neither a stall nor a machine that has become faster can fake a gain.
    """
    records = evidence.records
    return float(np.nanmin(records.table_of([bad])[metric]) - records.table_of([reverted])[metric].max())


def _look_behind(
    evidence: Evidence, line: Sequence[Variant], step: Bounds, metric: int
) -> tuple[Action | None, Bounds]:
    """Bisect the later commits with the step reverted. Return the next action, and the span so far."""
    records = evidence.records
    low = step[1]
    high = len(line) - 1
    fast = line[step[0]]
    slow = line[-1]
    while high - low > 1:
        middle = (low + high) // 2
        probe = evidence.history.revert(line[step[0]], line[step[1]], line[middle])
        if probe and not records.was_tried(probe):
            return BuildAction([probe]), (low, high)
        if not probe or not records.works(fast, probe, slow):
            break
        has_changed = _has_changed(evidence, [fast, probe, slow], metric)
        if has_changed is None:
            return _more_rounds([fast, probe, slow], records.count(fast, probe, slow)), (low, high)
        if has_changed:
            high = middle
            slow = probe
        else:
            low = middle
            fast = probe
    return evidence.first_untried([line[low], line[high]]), (low, high)


def _has_changed(evidence: Evidence, trio: Sequence[Variant], metric: int) -> bool | None:
    """Return whether the second of three is like the last, or None if that takes more rounds."""
    records = evidence.records
    fast, probe, slow = trio
    if records.is_same(fast, probe) or records.is_same(probe, slow):
        return records.is_same(probe, slow)
    rounds = records.count(*trio)
    if rounds < LEAST_ROUNDS:
        return None
    return is_past_the_middle(evidence.fit, trio, metric, evidence.goal, must_decide=rounds >= MOST_ROUNDS)


def _more_rounds(variants: Sequence[Variant], rounds: int) -> LaunchAction:
    return LaunchAction(variants, max(batch(rounds), LEAST_ROUNDS - rounds))
