"""From a line of commits to a verdict.

    stored rounds -> fit -> assessment -> next action: build, launch, confirm or stop -> more rounds

The loop keeps nothing but what the lab has stored, so a run is resumed by calling it again.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from perfbisect.errors import BadInput, OutOfBudget
from perfbisect.search import safeguards
from perfbisect.search.assessment import Assessment
from perfbisect.search.compare import ROUNDS_FOR_AN_INTERVAL, ROUNDS_TO_SHOW_A_GAP, require
from perfbisect.search.confirm import batch, run_trial
from perfbisect.search.decisions import Action, BuildAction, ConfirmAction, Evidence, LaunchAction, Scope
from perfbisect.search.findings import Findings
from perfbisect.search.fit import Z_LIKELY, Z_REPORTED
from perfbisect.search.outcome import (
    EndFailed,
    Goal,
    HugeGap,
    Obstacle,
    Outcome,
    Shift,
    Stop,
    StopKind,
    Verdict,
)
from perfbisect.search.policy import (
    PATIENCE,
    launch_steps_whole,
    likeliest_spans,
    luck_action,
    searching_action,
    settling_action,
)
from perfbisect.search.records import Bounds, History, Lab, Stage, Variant, Vector
from perfbisect.search.safeguards import ROUNDS_FOR_FAULTS, WIDE_GAP, Pair
from perfbisect.search.suspects import step_somewhere_in, suspected_steps

TOO_VAGUE = math.log(1.25)  # Ends that could still be this far apart were not shown to be alike.
ROUNDS_TO_BELIEVE = 12  # A gap that no step explains may be a false start, so it is measured this long.
Z_BELIEVED = 3.0  # It is strict, as no confirmation backs such a gap.
NO_LUCK_IN_HASTE = 0.98  # The chance of a step in spite of luck that will do when the search has to stop.
REAL_GAP = 0.5  # Of min_effect. Ends that are surely further apart than this are not alike.
Z_PROBABLY_SMALL = 1.65  # One-sided 95% will do, as it is only said, and changes nothing that is done.

UNFINISHED = Stop(StopKind.UNFINISHED, "The search for further steps has not finished.")
AT_THE_FIRST = Stop(
    StopKind.FIRST, "No further step was sought. To look for more, run the command again without --first."
)
TOO_NOISY = Stop(
    StopKind.NOISE,
    "The noise is too large for a change of this size. Run the same command again to measure for longer, "
    "or use a quieter machine or a longer workload.",
)
OBSTACLES: dict[Obstacle, str] = {
    "digits": "The benchmark prints too few digits: rounding alone could make the ends differ this much.",
    "variation": "There is a step, but builds vary too much to tell which commit made it.",
    "masked": "A commit made the step, but reverting it recovers nothing: a later one has the same effect.",
}


def search(
    lab: Lab,
    history: History,
    line: Sequence[Variant],
    goal: Goal,
    on_finding: Callable[[Outcome], None] = lambda _: None,
    rounds_for_faults: int = ROUNDS_FOR_FAULTS,
    on_small_gap: Callable[[Mapping[str, Shift]], None] = lambda _: None,
) -> Outcome:
    """Find every lasting step from `line[0]` to `line[-1]`, where each commit is the parent of the next.

    `on_finding` gets the outcome so far whenever a commit is named or withdrawn. Ends that seem alike get
    `rounds_for_faults`, so that slow or failing launches would show. `on_small_gap` is called at most once,
    with the ends' change in each metric sought, as soon as they seem to differ by little.
    """
    ends = line[0], line[-1]
    try:
        lab.show(Stage("reproduce", *ends, len(line) - 1))
        records = lab.records()
        stored_rounds = len(records.rounds)
        if not _open_ends(lab, ends, goal):
            return Outcome("not_reproduced")
    except OutOfBudget as spent:
        return Outcome("inconclusive", remaining=[ends], stop=Stop.out_of_budget(spent))

    scope = Scope(line)
    patience = 1
    told: list[Bounds] = []
    has_told_small_gap = False

    def assess() -> Findings:
        return Findings(Assessment(Evidence(records, history, goal, ends, patience), scope))

    try:
        while True:
            require(records, *ends)
            findings = assess()
            action = settling_action(findings)
            if not action and list(findings.lasting) != told:
                told = list(findings.lasting)
                on_finding(_outcome(findings, UNFINISHED))
            if not action and goal.first and findings.lasting and not launch_steps_whole(findings):
                return _outcome(findings, AT_THE_FIRST)
            if not action:
                action = searching_action(findings)
            if not action:
                action = _recheck_ends(findings, rounds_for_faults)
            if action and not has_told_small_gap and _differ_by_little(findings.assessment):
                has_told_small_gap = True
                shifts = findings.assessment.evidence.fit.shifts(*ends, records)
                on_small_gap({metric: shift for metric, shift in shifts.items() if goal.seeks(metric)})
            if action:
                _perform(action, lab, goal)
            elif findings.with_open_spans() and len(records.rounds) == stored_rounds:
                patience += 1  # The stored rounds had given up here, and the user has asked again.
            else:
                return _outcome(findings, None)
    except OutOfBudget as spent:
        return _outcome(_cut_short(assess()), Stop.out_of_budget(spent))
    except EndFailed as failure:
        findings = assess()
        if not findings.assessment.confirmed:
            raise
        advice = (
            f"{failure.variant} stopped running, so there may be more steps. Check the machine and run again."
        )
        return _outcome(_cut_short(findings), Stop(StopKind.END_FAILED, advice, variant=failure.variant))


def _perform(action: Action, lab: Lab, goal: Goal) -> None:
    records = lab.records()
    if action.stage:
        lab.show(action.stage)
    match action:
        case BuildAction():
            lab.build(action.variants)
        case LaunchAction():
            programs = list(dict.fromkeys(map(records.program, action.variants)))
            for _ in range(action.rounds):
                lab.launch(programs, action.purpose, shortcut=action.shortcut)
                if not records.works(*programs):
                    break
        case ConfirmAction():
            trial = action.trial
            if trial not in records.trials:
                trial = lab.begin_trial(trial)
            run_trial(lab, trial, goal, action.rounds, action.shortcut)


def _open_ends(lab: Lab, ends: tuple[Variant, Variant], goal: Goal) -> bool:
    """Build and launch the ends, and refuse those that cannot be compared. Return False for one program."""
    records = lab.records()
    lab.build(ends)
    require(records, *ends)
    if records.is_same(*ends):
        return False
    while records.count(*ends) < ROUNDS_FOR_AN_INTERVAL:
        lab.launch(ends, "reproduce")
        require(records, *ends)
        if goal.metric is not None and goal.metric not in records.metrics:
            raise BadInput(f"No metric is named {goal.metric!r}. Choose from: {', '.join(records.metrics)}.")
    pair = Pair(records, *ends, goal, goal.seeks)
    if not pair.compared.any():
        raise EndFailed(ends[1] if (pair.sought & pair.fit.has(ends[0])).any() else ends[0])
    gap = safeguards.huge_gap(pair)
    if gap:
        raise HugeGap(gap.metrics[0], pair.shifts()[gap.metrics[0]])
    return True


def _differ_by_little(assessment: Assessment) -> bool:
    """Return whether every gap reads under what people report, and a large one is unlikely.

    An obvious step is quickly found however small it is, so there is no time to save.
    """
    if assessment.won or assessment.rounds(assessment.whole) < ROUNDS_TO_SHOW_A_GAP:
        return False
    if assessment.evidence.is_obvious(*assessment.commits(assessment.whole)).any():
        return False
    gap = assessment.change(assessment.whole)
    is_small = (gap.change < WIDE_GAP) & (gap.high(Z_PROBABLY_SMALL) < TOO_VAGUE)
    return bool(is_small[assessment.metrics].all())


def _recheck_ends(findings: Findings, rounds_for_faults: int) -> Action | None:
    """Return more launches of the ends where the verdict rests on them, as no confirmation backs it."""
    assessment = findings.assessment
    if findings.lasting and not findings.dips():
        return None
    goal = assessment.evidence.goal
    ends = assessment.commits(assessment.whole)
    rounds = assessment.rounds(assessment.whole)
    if findings.differing_metrics:
        is_believed = assessment.change(assessment.whole).low(Z_BELIEVED) > REAL_GAP * goal.min_effect
        if rounds >= PATIENCE or (
            rounds >= ROUNDS_TO_BELIEVE and is_believed[findings.differing_metrics].all()
        ):
            return None
        return LaunchAction(ends, max(batch(rounds), ROUNDS_TO_BELIEVE - rounds), purpose="reproduce")
    if findings.lasting or findings.unsettled:
        return None
    pair = Pair(assessment.evidence.records, *ends, goal, goal.seeks)
    if goal.find == "faster":
        pair = pair.reversed()
    if not safeguards.needs_more_rounds(pair, rounds_for_faults):
        return None
    missing = safeguards.affordable_rounds(pair, rounds_for_faults) - rounds
    return LaunchAction(ends, max(batch(rounds), missing), purpose="reproduce")


def _cut_short(findings: Findings) -> Findings:
    """Return the findings without the steps that were still being told from luck."""
    withheld = [span for span in findings.lasting if luck_action(findings, span, NO_LUCK_IN_HASTE)]
    return Findings(findings.assessment, withheld)


def _outcome(findings: Findings, stop: Stop | None) -> Outcome:
    assessment = findings.assessment
    evidence = assessment.evidence
    ends = Pair(evidence.records, *evidence.ends, evidence.goal, evidence.goal.seeks)
    steps = findings.steps()
    if steps:
        verdict: Verdict = "culprit" if any(len(step.commits) == 1 for step in steps) else "range"
    else:
        verdict = "inconclusive" if stop else _verdict_without_steps(findings)
    spans = [span for each in findings.with_open_spans() for span in _remaining(each)]
    if stop and not spans:
        spans = [evidence.ends]
    suspects = suspected_steps(findings)

    obstacle = None
    blocked = _obstacle(findings) if verdict in ("gradual", "not_reproduced") else None
    if blocked:
        verdict = "inconclusive"
        obstacle, span = blocked
        spans = [assessment.commits(span)]
        suspects = step_somewhere_in(findings, span) if obstacle == "variation" else []
        stop = Stop(StopKind.OBSTACLE, OBSTACLES[obstacle])
    is_alike = verdict == "not_reproduced"
    if is_alike:
        spans = []
    elif spans and not stop:
        stop = TOO_NOISY

    spreads = {evidence.fit.metrics[metric]: luck.spread for metric, luck in assessment.luck.items()}
    return Outcome(
        verdict,
        ends=evidence.fit.shifts(*evidence.ends, evidence.records),
        steps=steps,
        dips=findings.dips(),
        dismissed=findings.dismissed(),
        variation={metric: spread for metric, spread in spreads.items() if spread},
        remaining=spans,
        suspects=suspects if spans else (),
        largest_possible=evidence.fit.named(
            _ceiling(assessment) if is_alike else assessment.largest_possible()
        ),
        levels=evidence.fit.levels_of(
            [variant for variant in evidence.fit.columns if evidence.works(variant)]
        ),
        drift=evidence.fit.drift,
        too_fast=evidence.too_fast,
        stop=stop,
        obstacle=obstacle,
        doubts=safeguards.doubts(ends) if is_alike else (),
        slow_launches=safeguards.slow_launches(ends),
    )


def _verdict_without_steps(findings: Findings) -> Verdict:
    assessment = findings.assessment
    if findings.differing_metrics:
        is_unsearched = any(each.metric in findings.differing_metrics for each in findings.unsettled)
        return "inconclusive" if is_unsearched else "gradual"
    least = assessment.change(assessment.whole).low(Z_REPORTED)
    is_in_doubt = (least > REAL_GAP * assessment.evidence.goal.min_effect) | (
        _ceiling(assessment) > TOO_VAGUE
    )
    return (
        "inconclusive" if findings.unsettled and is_in_doubt[assessment.metrics].any() else "not_reproduced"
    )


def _obstacle(findings: Findings) -> tuple[Obstacle, Bounds] | None:
    """Return why no more launches could pin down a step that there may be, and where it would be."""
    assessment = findings.assessment
    if not findings.differing_metrics:
        gap = assessment.change(assessment.whole).change
        min_effect = assessment.evidence.goal.min_effect
        is_rounded = (gap >= min_effect) & (gap < min_effect + assessment.rounding(assessment.whole))
        is_rounded &= assessment.rounding(assessment.whole) > REAL_GAP * min_effect
        return ("digits", assessment.whole) if is_rounded[assessment.metrics].any() else None
    for revert in reversed(findings.reverts.values()):
        if revert.behind:
            return "masked", revert.behind
    for metric in findings.differing_metrics:
        span = assessment.luck[metric].narrowest_step() if metric in assessment.luck else None
        if span:
            return "variation", span
    return None


def _ceiling(assessment: Assessment) -> Vector:
    """Return the largest gap that the ends could have, for the metrics that are sought."""
    most = assessment.change(assessment.whole).high(Z_LIKELY) + assessment.rounding(assessment.whole)
    return np.where(assessment.evidence.sought, np.maximum(most, 0), math.nan)


def _remaining(findings: Findings) -> list[tuple[Variant, Variant]]:
    """Return the likeliest spans that are unsettled. Neighbours are joined unless both surely hold a step."""
    chances: dict[Bounds, float] = dict.fromkeys(findings.withheld, 1)
    for suspect in findings.unsettled:
        chances[suspect.span] = max(suspect.chance, chances.get(suspect.span, 0))
    sure = {suspect.span for suspect in findings.unsettled if suspect.is_sure}
    spans: list[Bounds] = []
    for span in sorted(likeliest_spans(chances)):
        if spans and spans[-1][1] >= span[0] and not {spans[-1], span} <= sure:
            spans[-1] = spans[-1][0], max(spans[-1][1], span[1])
        else:
            spans.append(span)
    return [findings.assessment.commits(span) for span in spans]
