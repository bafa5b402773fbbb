"""From a line of commits to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perfbisect.errors import BadInput, OutOfBudget
from perfbisect.stats.chase import Chase
from perfbisect.stats.confirm import Court
from perfbisect.stats.estimate import Mask
from perfbisect.stats.findings import ends_differ, remaining, steps_and_dips
from perfbisect.stats.protocol import EndFailed, Goal, HugeGap, Lab, Node, Outcome, Stage, Step, Verdict
from perfbisect.stats.record import Record, batch
from perfbisect.stats.survey import PATIENCE

HUGE_GAP = math.log(100)
# Ends that could still be this far apart were not shown to be alike.
TOO_VAGUE = math.log(1.25)
# A gap that nothing explains is measured for at least this many rounds before it is believed.
ROUNDS_TO_BELIEVE = 12
NOISE_ADVICE = (
    "The noise is too large for a change of this size. Run the same command again to measure for longer, "
    "or use a quieter machine or a longer workload."
)


def search(lab: Lab, line: Sequence[Node], goal: Goal) -> Outcome:
    """Find every lasting step from `line[0]` to `line[-1]`, where each node is the parent of the next."""
    good, bad = line[0], line[-1]
    record = Record(lab, goal)
    try:
        lab.tell(Stage("reproduce", good, bad, len(line) - 1))
        record.build([good, bad])
        record.require(good, bad)
        if record.same(good, bad):
            return Outcome("not_reproduced")
        metrics = _open_ends(record, good, bad)
    except OutOfBudget as spent:
        return Outcome("inconclusive", remaining=[(good, bad)], stopped=_budget_advice(spent))

    court = Court(record)
    chase = Chase(record, court, line, metrics)
    stopped = _run(chase)
    steps, dips = steps_and_dips(chase)
    spans = remaining(chase) if stopped or chase.unsettled() else []
    if not stopped:
        steps, stopped = _enter_merges(record, court, steps)

    verdict = _verdict(chase, metrics, steps, stopped)
    if verdict == "not_reproduced":
        spans, largest = [], np.where(metrics, chase.ceiling(chase.whole), np.nan)
    else:
        unsettled = (np.where(mask, chase.ceiling(span), np.nan) for span, mask in chase.open.items())
        largest = np.fmax.reduce([chase.largest, *unsettled])
    if verdict == "inconclusive":
        spans = spans or [(good, bad)]
    return Outcome(
        verdict,
        ends=record.shifts(good, bad),
        steps=steps,
        dips=dips,
        remaining=spans,
        largest_possible=record.named(largest),
        curve=record.curve(),
        implausible=record.implausible,
        stopped=stopped or (NOISE_ADVICE if spans else ""),
    )


def _open_ends(record: Record, good: Node, bad: Node) -> Mask:
    """The metrics that can be chased."""
    record.open(good, bad, "reproduce")
    wanted = record.goal.metric
    if wanted is not None and wanted not in record.metrics:
        raise BadInput(f"No metric is named {wanted!r}. Choose from: {', '.join(record.metrics)}.")
    record.measure([good, bad], "reproduce")
    metrics = record.sought()
    for end in (good, bad):
        metrics &= record.has(end)
        if not metrics.any():
            raise EndFailed(end)
    shifts = record.shifts(good, bad)
    for metric in np.array(record.metrics)[metrics].tolist():
        if metric in shifts and abs(shifts[metric].change) > HUGE_GAP and not record.goal.allow_huge_gap:
            raise HugeGap(metric, shifts[metric])
    return metrics


def _run(chase: Chase) -> str:
    """Why the chase was cut short, if it was."""
    try:
        chase.run()
        _recheck_ends(chase)
    except OutOfBudget as spent:
        return _budget_advice(spent)
    except EndFailed as failed:
        if not chase.rises:
            raise
        return f"{failed.node} stopped running, so there may be more steps. Check the machine and run again."
    return ""


def _recheck_ends(chase: Chase) -> None:
    """A gap that no step explains may have been a false start."""
    if chase.rises and not chase.falls:
        return
    record, ends = chase.record, chase.nodes(chase.whole)
    while chase.followed.any() and (rounds := len(record.rounds(*ends))) < PATIENCE:
        reading = chase.reading(chase.whole)
        sure = reading.found.low(3.0) > record.goal.min_effect / 2
        if rounds >= ROUNDS_TO_BELIEVE and (sure | reading.flat)[chase.followed].all():
            return
        record.measure(ends, "reproduce", batch(rounds))
        record.require(*ends)


def _enter_merges(record: Record, court: Court, steps: Sequence[Step]) -> tuple[list[Step], str]:
    """Replace each guilty merge by the steps on its sides. Also says why that was cut short, if it was."""
    by_commit: dict[tuple[Node, tuple[Node, ...]], list[Step]] = {}
    for step in steps:
        by_commit.setdefault((step.before, step.nodes), []).append(step)
    found: dict[tuple[str, tuple[Node, ...]], Step] = {}
    stopped = ""
    for (parent, nodes), outer in by_commit.items():
        inner: list[Step] = []
        try:
            for side in record.lab.sides(parent, nodes[0]) if len(nodes) == 1 and not stopped else ():
                on_side, stopped = _search_side(record, court, side, outer)
                inner += on_side
                if stopped:
                    break
        except OutOfBudget as spent:
            stopped = _budget_advice(spent)
        for step in (deeper for merge in outer for deeper in _in_place_of(merge, inner)):
            found.setdefault((step.metric, step.nodes), step)
    return list(found.values()), stopped


def _search_side(
    record: Record, court: Court, side: Sequence[Node], outer: Sequence[Step]
) -> tuple[list[Step], str]:
    ends = side[0], side[-1]
    if not record.build(ends) or record.same(*ends):
        return [], ""
    record.measure(ends, "search")
    for end in ends:
        record.reject_if_too_fast(end)
    metrics = (
        np.isin(record.metrics, [step.metric for step in outer]) & record.has(ends[0]) & record.has(ends[1])
    )
    worth = min(abs(step.shifts[step.metric].change) for step in outer) / 2
    chase = Chase(record, court, side, metrics, worth)
    try:
        stopped = _run(chase)
    except EndFailed:
        return [], ""
    steps, _ = steps_and_dips(chase)
    return (steps, stopped) if stopped else _enter_merges(record, court, steps)


def _in_place_of(merge: Step, inner: Sequence[Step]) -> list[Step]:
    """The merge stays a finding unless its sides explain at least half of its step."""
    whole = merge.shifts[merge.metric].change
    parts = [(step, step.shifts[step.metric].change / whole) for step in inner if step.metric == merge.metric]
    explained = sum(part for _, part in parts)
    steps = [
        replace(step, share=merge.share * part / max(explained, 1), merges=(*merge.nodes, *step.merges))
        for step, part in parts
    ]
    return steps if explained >= 0.5 else [*steps, replace(merge, share=merge.share * (1 - explained))]


def _verdict(chase: Chase, metrics: Mask, steps: Sequence[Step], stopped: str) -> Verdict:
    if steps:
        return "culprit" if any(len(step.nodes) == 1 for step in steps) else "range"
    if stopped:
        return "inconclusive"
    if (differ := ends_differ(chase)).any():
        return (
            "inconclusive" if any((chase.open[at] & differ).any() for at in chase.unsettled()) else "gradual"
        )
    ends = chase.reading(chase.whole)
    likely = ends.hinted & (ends.found.low(2.0) > chase.record.goal.min_effect / 2)
    doubtful = likely | (chase.ceiling(chase.whole) > TOO_VAGUE)
    return "inconclusive" if chase.unsettled() and (doubtful & metrics).any() else "not_reproduced"


def _budget_advice(spent: OutOfBudget) -> str:
    reason = str(spent).rstrip(".") or "The budget is spent"
    return f"{reason[0].upper()}{reason[1:]}. Run the same command again, or with a larger budget, to go on."
