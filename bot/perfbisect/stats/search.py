"""From a line of commits to a verdict."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from perfbisect.errors import BadInput, OutOfBudget
from perfbisect.stats.confirm import AlphaBudget
from perfbisect.stats.estimate import Z_LIKELY, Mask
from perfbisect.stats.findings import dismissed, ends_differ, remaining, steps_and_dips
from perfbisect.stats.lasting import recovers_nothing, step_behind
from perfbisect.stats.merges import Merges
from perfbisect.stats.probes import Gap
from perfbisect.stats.protocol import (
    Bounds,
    EndFailed,
    Goal,
    HugeGap,
    Measurer,
    Node,
    Obstacle,
    Outcome,
    Rewrite,
    Stage,
    Step,
    UndoneStep,
    Verdict,
)
from perfbisect.stats.safeguards import doubts, huge_gap
from perfbisect.stats.samples import Samples, batch
from perfbisect.stats.slow_launches import watch_ends
from perfbisect.stats.step_search import PATIENCE, StepSearch

TOO_VAGUE = math.log(1.25)  # ends that could still be this far apart were not shown to be alike
ROUNDS_TO_BELIEVE = 12  # a gap that no step explains may be a false start, so it is measured this long
Z_BELIEVED = 3.0  # strict, as no confirmation backs such a gap
REAL_GAP = 0.5  # of min_effect: ends surely further apart than this are not alike
UNFINISHED = "The search for further steps has not finished."
NOISE_ADVICE = (
    "The noise is too large for a change of this size. Run the same command again to measure for longer, "
    "or use a quieter machine or a longer workload."
)
OBSTACLES: dict[Obstacle, str] = {
    "digits": "The benchmark prints too few digits: rounding alone could make the ends differ this much.",
    "variation": "There is a step, but builds vary too much to tell which commit made it.",
    "masked": "A commit made the step, but reverting it recovers nothing: a later one has the same effect.",
}


def search(
    measurer: Measurer,
    line: Sequence[Node],
    goal: Goal,
    on_finding: Callable[[Outcome], None] = lambda _: None,
) -> Outcome:
    """Find every lasting step from `line[0]` to `line[-1]`, where each node is the parent of the next.

    `on_finding` gets the outcome so far whenever a commit is confirmed or withdrawn, before it goes on.
    """
    good, bad = line[0], line[-1]
    samples = Samples(measurer, goal)
    try:
        measurer.tell(Stage("reproduce", good, bad, len(line) - 1))
        samples.build([good, bad])
        samples.require(good, bad)
        if samples.same(good, bad):
            return Outcome("not_reproduced")
        metrics = _open_ends(samples, good, bad)
    except OutOfBudget as spent:
        return Outcome("inconclusive", remaining=[(good, bad)], stopped=spent.advice)

    state = StepSearch(samples, AlphaBudget(samples), line, metrics)
    merges, announced = Merges(state, _run), set[tuple[Node, ...]]()

    def announce() -> None:
        steps, dips = ([], []) if goal.old_rules else steps_and_dips(state)
        if (named := {step.nodes for step in steps}) != announced:
            announced.clear()
            announced.update(named)
            on_finding(_outcome(state, metrics, merges.enter(steps)[0], dips, remaining(state), UNFINISHED))

    stopped = _run(state, announce)
    steps, dips = steps_and_dips(state)
    spans = remaining(state) if stopped or state.unsettled() else []
    steps, cut_short = merges.enter(steps)
    return _outcome(state, metrics, steps, dips, spans, stopped or cut_short)


def _outcome(
    state: StepSearch,
    metrics: Mask,
    steps: Sequence[Step],
    dips: Sequence[UndoneStep],
    spans: Sequence[tuple[Node, Node]],
    stopped: str,
) -> Outcome:
    samples, (good, bad) = state.samples, state.nodes(state.whole)
    verdict, obstacle = _verdict(state, metrics, steps, stopped), None
    if verdict in ("gradual", "not_reproduced") and (blocked := _obstacle(state, metrics)):
        verdict, obstacle, spans = "inconclusive", blocked[0], [state.nodes(blocked[1])]
        stopped = OBSTACLES[obstacle]
    if verdict == "not_reproduced":
        with suppress(OutOfBudget):
            if samples.goal.watch_ends and not samples.goal.old_rules:
                watch_ends(samples, good, bad, metrics)
        spans, largest = [], state.ceiling(state.whole, metrics)
    else:
        unsettled = (state.ceiling(span, mask) for span, mask in state.open.items())
        largest = np.fmax.reduce([state.largest, *unsettled])
    if verdict == "inconclusive":
        spans = spans or [(good, bad)]
    return Outcome(
        verdict,
        ends=samples.shifts(good, bad),
        steps=steps,
        dips=dips,
        dismissed=dismissed(state),
        variation=_variation(state),
        remaining=spans,
        largest_possible=samples.named(largest),
        curve=samples.curve(),
        fit=samples.fit,
        twins=samples.twins(),
        implausible=samples.implausible,
        stopped=stopped or (NOISE_ADVICE if spans else ""),
        obstacle=obstacle,
        doubts=doubts(samples, good, bad, samples.sought()) if verdict == "not_reproduced" else (),
    )


def _open_ends(samples: Samples, good: Node, bad: Node) -> Mask:
    """The metrics that can be searched."""
    samples.open(good, bad, "reproduce")
    wanted = samples.goal.metric
    if wanted is not None and wanted not in samples.metrics:
        raise BadInput(f"No metric is named {wanted!r}. Choose from: {', '.join(samples.metrics)}.")
    samples.measure([good, bad], "reproduce")
    metrics = samples.sought()
    for end in (good, bad):
        metrics &= samples.has(end)
        if not metrics.any():
            raise EndFailed(end)
    shifts = samples.shifts(good, bad)
    if gap := huge_gap(samples, good, bad, metrics):
        raise HugeGap(gap.metrics[0], shifts[gap.metrics[0]])
    return metrics


def _run(state: StepSearch, announce: Callable[[], None] = lambda: None) -> str:
    """Why the search was cut short, if it was."""
    try:
        state.run(announce)
        _try_reverts(state, announce)
        _recheck_ends(state)
    except OutOfBudget as spent:
        return spent.advice
    except EndFailed as failed:
        if not state.rises:
            raise
        return f"{failed.node} stopped running, so there may be more steps. Check the machine and run again."
    return ""


def _try_reverts(state: StepSearch, announce: Callable[[], None]) -> None:
    """Withdraw each step whose revert recovers nothing, and look for the one that took its place."""
    samples, goal, line = state.samples, state.samples.goal, state.line
    tried: set[Bounds] = {(at, state.whole[1]) for at in range(len(line))}  # there the revert is the parent
    while state.rises and (goal.try_revert or (not goal.old_rules and samples.measurer.builds_are_cheap())):
        named = {(step.before, step.nodes[-1]) for step in steps_and_dips(state)[0]}
        rise = min((span for span in state.rises.keys() - tried if state.nodes(span) in named), default=None)
        if not rise:
            return
        tried.add(rise)
        luck = math.sqrt(2) * state.luck.evidence().spread
        revert = partial(recovers_nothing, samples, state.nodes(rise), line[-1], state.rises[rise], luck)
        if (nothing := revert()) is None:
            in_part = None if goal.old_rules else revert(partly=True)
            if in_part is not None and not in_part.any():
                continue
            # The files that conflict may hold the cause, so this is a doubt and withdraws nothing.
            state.irreversible.add(rise)
            is_worth_builds = in_part is not None or (goal.try_revert and not goal.old_rules)
            if is_worth_builds and (visited := state.rewrites.visit_evenly(rise)):
                state.reopen_after(rise, visited)
                state.run(announce)
        elif nothing.any():
            state.withdrawn.add(rise, nothing)
            sizes = np.where(nothing, state.estimate(rise).change, 0)
            state.behind = step_behind(samples, line, rise, Gap(int(sizes.argmax()), sizes.max()))
            # The level must move before that span and in it, as it would at a revert.
            state.rewrites.known[rise] += [Rewrite(node, "restores") for node in state.nodes(state.behind)]
            state.reopen_after(rise, [at for at in state.behind if state.rewrites.launch(at, rise)])
            announce()
            state.run(announce)


def _recheck_ends(state: StepSearch) -> None:
    if state.rises and not state.falls:
        return
    samples, ends = state.samples, state.nodes(state.whole)
    while state.followed.any() and (rounds := state.rounds(state.whole)) < PATIENCE:
        trend = state.trend(state.whole)
        believed = trend.found.low(Z_BELIEVED) > REAL_GAP * state.min_effect
        if rounds >= ROUNDS_TO_BELIEVE and (believed | trend.flat)[state.followed].all():
            return
        samples.measure(ends, "reproduce", batch(rounds))
        samples.require(*ends)


def _verdict(state: StepSearch, metrics: Mask, steps: Sequence[Step], stopped: str) -> Verdict:
    if steps:
        return "culprit" if any(len(step.nodes) == 1 for step in steps) else "range"
    if stopped:
        return "inconclusive"
    if (differ := ends_differ(state)).any():
        unsearched = any((state.open[span] & differ).any() for span in state.unsettled())
        return "inconclusive" if unsearched else "gradual"
    return "inconclusive" if _ends_in_doubt(state, metrics) and state.unsettled() else "not_reproduced"


def _obstacle(state: StepSearch, metrics: Mask) -> tuple[Obstacle, Bounds] | None:
    """The ends differ, and there may be a step that no more launches could pin down."""
    differ = ends_differ(state)
    if state.behind and differ.any():
        return "masked", state.behind
    if state.rises and (span := state.luck.evidence().narrowest_step(differ)):
        return "variation", span
    ends = state.trend(state.whole)
    rounded = metrics & ends.flat & (ends.found.change >= state.min_effect)
    return ("digits", state.whole) if rounded.any() and not differ.any() else None


def _variation(state: StepSearch) -> dict[str, float]:
    if not state.rises:
        return {}
    spread = state.luck.evidence().spread
    return state.samples.named(np.where(spread > 0, spread, np.nan))


def _ends_in_doubt(state: StepSearch, metrics: Mask) -> bool:
    ends = state.trend(state.whole)
    likely_apart = metrics & ends.hinted & (ends.found.low(Z_LIKELY) > REAL_GAP * state.min_effect)
    return bool((likely_apart | (state.ceiling(state.whole, metrics) > TOO_VAGUE)).any())
