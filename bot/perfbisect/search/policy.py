"""The next action for one line of commits, as a function of what is known. It remembers nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from perfbisect.search.assessment import Assessment, Suspect
from perfbisect.search.compare import MOST_ROUNDS_TO_AGREE
from perfbisect.search.confirm import batch, find_trial, next_alpha, propose_trial
from perfbisect.search.decisions import Action, BuildAction, ConfirmAction, LaunchAction
from perfbisect.search.findings import Findings
from perfbisect.search.fit import Z_SURE
from perfbisect.search.lasting import chosen_rewrites, rule_out_fix, visit_rewrites
from perfbisect.search.luck import LEAST_BUILDS
from perfbisect.search.probes import around_broken
from perfbisect.search.records import UNTIMED, Bounds, Purpose, Shortcut, Stage, Variant

ROUNDS_OF_THE_ENDS = 4  # In fewer, a stall or two looks like a step, unless that is obvious.
FEW_METRICS = 8  # Among more, two rounds agree by chance in some metric.
WHOLE_ROUNDS = 2
# A stall misplaces about one slow probe in 35, which wastes three builds. At this many launches to a build,
# it pays to launch such a probe again at once.
LAUNCHES_IN_A_DEAR_BUILD = 12
LEAST_SUPPORT = 1.5  # Launches that agree. One alone may be a stall.
MOST_ROUNDS_FOR_SUPPORT = 5

PATIENCE = 120  # Rounds before a span is given up for its noise, so that a run ends.
PATIENCE_WITH_HINT = 240  # It is longer where there is probably something to find.
PATIENCE_ON_TRIAL = 500  # It is longest here, as the builds that led to the suspect are already spent.
# A suspect that is not this far over min_effect after PATIENCE is unlikely to be confirmed.
Z_PROMISING = 1.3
SPANS_A_ROUND = 3  # Keeps a round short, so that the machine drifts little within it.
BUILDS_BESIDE = 4  # The same, for the builds that are launched beside a step or beside GOOD.
CHANCE_TO_JOIN = 0.1  # Of the likeliest span's. A span with less waits, as it may be dropped meanwhile.
LIKELY = 0.9  # At this chance of a step in a round's spans, the round follows that step.
FALL_PRECISION = 1 / 10  # A fall is matched to a rise by size, so its size must be known to this part.
MOST_ROUNDS_FOR_A_FALL = 12

NO_LUCK = 0.995  # At this chance of a step in spite of luck, no more evidence is sought.
# So many commits on each side of a step in doubt are built. Each about halves the odds of luck.
NEIGHBOURS = 6
NEIGHBOUR_PRECISION = 1 / 8  # Of the step. With a larger error, a build does not show which side it is like.
LEAST_ROUNDS_BESIDE = 4  # One round's stall would pass for luck.
MOST_ROUNDS_BESIDE = 60

Rule = Callable[[Findings], Action | None]


def _next_action(findings: Findings) -> Action | None:
    """Return what to do next on this line, or None when nothing is worth doing."""
    return _first_action([settling_action, searching_action], findings)


def settling_action(findings: Findings) -> Action | None:
    """Return what has to be done before the findings so far are told."""
    rules = (
        _launch_the_ends,
        _launch_new_builds,
        _check_that_builds_vary,
        _rule_out_luck,
        _enter_merges,
    )
    return _first_action(rules, findings)


def searching_action(findings: Findings) -> Action | None:
    """Return what leads to a further finding, or to the withdrawal of one."""
    rules = (
        launch_steps_whole,
        _relaunch_lone_builds,
        _visit_rewrites,
        _follow_sure_steps,
        _measure_open_spans,
        _relaunch_the_rest,
        _link_unlike_neighbours,
        _rule_out_fixes,
        _try_reverts,
    )
    action = _first_action(rules, findings)
    assessment = findings.assessment
    if action and not action.stage and assessment.confirmed:
        return replace(action, stage=_stage(assessment, "search", assessment.whole, [], for_more=True))
    return action


def _first_action(rules: Sequence[Rule], findings: Findings) -> Action | None:
    for rule in rules:
        action = rule(findings)
        if action:
            return action
    return None


def _launch_the_ends(findings: Findings) -> LaunchAction | None:
    assessment = findings.assessment
    ends = assessment.commits(assessment.whole)
    if assessment.rounds(assessment.whole) >= ROUNDS_OF_THE_ENDS or len(assessment.tried) > len(ends):
        return None
    is_trusted = assessment.evidence.fit.is_exact | (len(assessment.metrics) <= FEW_METRICS)
    if (is_trusted & assessment.evidence.is_obvious(*ends)).any():
        return None
    return LaunchAction(ends, purpose="reproduce")


def _launch_new_builds(findings: Findings) -> LaunchAction | None:
    """A new build is launched alone if the step is obvious, and otherwise between the ends of its span."""
    assessment = findings.assessment
    evidence = assessment.evidence
    line = assessment.line
    new = [
        position
        for position in assessment.tried
        if line[position] not in evidence.fit.columns and evidence.records.works(line[position])
    ]
    if not new:
        return None
    around = [each for each in assessment.suspects if each.is_sure and each.span[0] < new[0] < each.span[1]]
    if not around:
        if assessment.obvious_metrics or any(each.is_obvious for each in assessment.suspects):
            return LaunchAction([line[new[0]]])
        return LaunchAction(_with_neighbours(assessment, new[0]))
    followed = max(around, key=partial(_priority, assessment))
    low, high = followed.span
    inside = [line[position] for position in new if position < high]
    shortcut = _shortcut(assessment, [followed.span])
    if followed.is_obvious:
        return LaunchAction(inside[:1], shortcut=shortcut)
    return LaunchAction([line[low], *inside, line[high]], shortcut=shortcut)


def launch_steps_whole(findings: Findings) -> LaunchAction | None:
    """A step that was confirmed on short launches gets whole ones, to check it and to give every metric."""
    assessment = findings.assessment
    evidence = assessment.evidence
    if not assessment.confirmed:
        return None
    for pair in (*map(assessment.commits, assessment.confirmed), evidence.ends):
        if not (evidence.records.count(*pair, kind="short") and evidence.works(*pair)):
            continue
        rounds = evidence.records.count(*pair, kind="whole")
        least_rounds = 1 if evidence.is_obvious(*pair).any() else WHOLE_ROUNDS
        if rounds < least_rounds or (evidence.agreements[pair].in_doubt and rounds < MOST_ROUNDS_TO_AGREE):
            return LaunchAction(pair)
    return None


def _check_that_builds_vary(findings: Findings) -> LaunchAction | None:
    """Launch each build beside GOOD, since one stall in a chain of rounds would pass for luck."""
    assessment = findings.assessment
    if not any(luck.builds_vary for luck in assessment.luck.values()):
        return None
    first, *others = (assessment.line[position] for position in assessment.measured)
    apart = [each for each in others if assessment.evidence.records.count(first, each) < LEAST_ROUNDS_BESIDE]
    return LaunchAction([first, *apart[:BUILDS_BESIDE]]) if apart else None


def _rule_out_luck(findings: Findings) -> Action | None:
    for span in findings.assessment.confirmed:
        action = luck_action(findings, span)
        if action:
            return action
    return None


def luck_action(findings: Findings, span: Bounds, enough: float = NO_LUCK) -> Action | None:
    """While a confirmed step could be luck, launch its neighbours again, and then build more of them."""
    assessment = findings.assessment
    if len(assessment.line) < LEAST_BUILDS and not assessment.scope.outer_luck:
        return None
    metric = max(assessment.confirmed[span], key=lambda each: assessment.luck[each].step_chance(span))
    luck = assessment.luck[metric]
    if luck.step_chance(span) >= enough or not assessment.evidence.works(*assessment.commits(span)):
        return None
    vague = _vague_neighbours(assessment, span, metric)
    if vague:
        rounds = {each: assessment.evidence.records.count(each) for each in vague}
        least_measured = sorted(vague, key=rounds.__getitem__)[:BUILDS_BESIDE]
        return LaunchAction([*assessment.commits(span), *least_measured], batch(min(rounds.values())))
    untried = _untried_neighbour(assessment, span)
    # Several real steps among few builds look like luck, so a run does not end on that alone.
    if untried and not (luck.is_only_luck(span) and findings.lasting):
        return BuildAction([untried])
    return None


def _vague_neighbours(assessment: Assessment, span: Bounds, metric: int) -> list[Variant]:
    evidence = assessment.evidence
    size = abs(float(assessment.change(span).change[metric]))
    needed = max(NEIGHBOUR_PRECISION * size, assessment.luck[metric].spread / 2)
    errors = np.sqrt(evidence.fit.variances()[metric])
    before = [position for position in assessment.measured if position <= span[0]][-NEIGHBOURS - 1 :]
    after = [position for position in assessment.measured if position >= span[1]][: NEIGHBOURS + 1]
    vague = []
    for position in (*before, *after):
        commit = assessment.line[position]
        if not (evidence.fit.has(commit)[metric] and evidence.works(commit)):
            continue
        rounds = evidence.records.count(commit)
        is_imprecise = (
            errors[evidence.fit.columns[commit]] > needed + evidence.records.rounding_of(commit)[metric]
        )
        if rounds < LEAST_ROUNDS_BESIDE or (is_imprecise and rounds < MOST_ROUNDS_BESIDE):
            vague.append(commit)
    return vague


def _untried_neighbour(assessment: Assessment, span: Bounds) -> Variant | None:
    """Return the nearest commit that was not tried, on the side that has fewer builds."""
    sides = [assessment.line[: span[0]][::-1][:NEIGHBOURS], assessment.line[span[1] + 1 :][:NEIGHBOURS]]
    builds_before = sum(position <= span[0] for position in assessment.measured)
    if 2 * builds_before > len(assessment.measured):
        sides.reverse()
    for commit in (*sides[0], *sides[1]):
        if not assessment.evidence.records.was_tried(commit):
            return commit
    return None


def _enter_merges(findings: Findings) -> Action | None:
    """The sides of a guilty merge are searched as lines of their own."""
    evidence = findings.assessment.evidence
    for span in findings.lasting:
        for side in findings.sides(span):
            ends = side.line[0], side.line[-1]
            if not all(map(evidence.records.was_tried, ends)):
                return BuildAction(ends)
            if not evidence.works(*ends) or evidence.records.is_same(*ends):
                continue
            if not evidence.records.count(*ends):
                # Beside the merge's parent, which puts the side on the scale of the rest.
                return LaunchAction([findings.assessment.line[span[0]], *ends], rounds=2)
            inner = findings.on_side(side)
            action = _next_action(inner) if inner else None
            if action:
                return action
    return None


def _relaunch_lone_builds(findings: Findings) -> LaunchAction | None:
    """A build that is unlike both its neighbours has probably stalled, so no build is spent on that yet."""
    assessment = findings.assessment
    if _has_exact_rise(assessment, [each.span for each in assessment.suspects]):
        return None  # A stall cannot mislead the search for that.
    for trio in assessment.lone_builds():
        if _lacks_support(assessment, trio[1]):
            spans = list(pairwise(trio))
            return LaunchAction(
                [assessment.line[place] for place in trio], shortcut=_shortcut(assessment, spans)
            )
    return None


def _visit_rewrites(findings: Findings) -> BuildAction | None:
    assessment = findings.assessment
    for span, metrics in findings.standing.items():
        build = visit_rewrites(assessment, span)
        if build:
            later = span[1], assessment.whole[1]
            return replace(build, stage=_stage(assessment, "search", later, metrics, for_more=True))
    return None


def _follow_sure_steps(findings: Findings) -> Action | None:
    """Halve the span whose step comes first. Once nothing inside it is left to try, confirm that step."""
    assessment = findings.assessment
    sure = [each for each in assessment.suspects if each.is_sure]
    for suspect in sorted(sure, key=partial(_priority, assessment), reverse=True):
        doubted = _doubted_ends(assessment, suspect)
        if doubted:
            return LaunchAction(doubted, shortcut=_shortcut(assessment, [suspect.span]))
        action: Action | None = _probe(assessment, suspect)
        if not action and suspect.size < 0:
            action = _size_fall(assessment, suspect)
        elif not action:
            action = _confirm(assessment, suspect)
        if action:
            return action
    return None


def _doubted_ends(assessment: Assessment, suspect: Suspect) -> Sequence[Variant]:
    """Return those of a span's ends to launch before a build or alpha is spent on their launches alone."""
    evidence = assessment.evidence
    records = evidence.records
    pair = assessment.commits(suspect.span)
    if evidence.fit.are_linked(*pair)[suspect.metric] or records.count(*pair):
        return []
    if not suspect.is_obvious:
        return pair
    slower = pair[1] if suspect.size * evidence.goal.sign > 0 else pair[0]
    is_narrowed = suspect.span[1] - suspect.span[0] == 1
    is_dear = evidence.history.build_cost().seconds > LAUNCHES_IN_A_DEAR_BUILD * records.launch_seconds()
    if records.count(slower) == 1 and (is_narrowed or is_dear):
        return [slower]
    return []


def _probe(assessment: Assessment, suspect: Suspect) -> Action | None:
    records = assessment.evidence.records
    low, high = suspect.span
    stage = _stage(assessment, "search", suspect.span, [suspect.metric])
    inside = [position for position in assessment.tried if low < position < high]
    # Short launches may have left this metric out, and a launch is cheaper than a build.
    at_hand = [assessment.line[position] for position in inside]
    at_hand = [
        each for each in at_hand if assessment.evidence.works(each) and not records.has_run_whole(each)
    ]
    if at_hand:
        return LaunchAction(
            [assessment.line[low], at_hand[len(at_hand) // 2], assessment.line[high]], stage=stage
        )
    if inside:
        offset = around_broken([position - low for position in inside], high - low)
        return BuildAction([assessment.line[low + offset]], stage) if offset else None
    if high - low == 1:
        return None
    span = assessment.line[low : high + 1]
    metric = records.metrics[suspect.metric]
    return BuildAction(assessment.evidence.history.pick(span, metric, records.launch_seconds()), stage)


def _size_fall(assessment: Assessment, fall: Suspect) -> LaunchAction | None:
    error = assessment.change(fall.span).error[fall.metric]
    if error < FALL_PRECISION * -fall.size or assessment.rounds(fall.span) >= MOST_ROUNDS_FOR_A_FALL:
        return None
    return LaunchAction(assessment.commits(fall.span), rounds=2)


def _confirm(assessment: Assessment, suspect: Suspect) -> ConfirmAction | None:
    """Go on with the span's trial, or begin one. Return None once it has been tested for long enough."""
    evidence = assessment.evidence
    records = evidence.records
    pair = assessment.commits(suspect.span)
    rising = [each.metric for each in assessment.suspects if each.span == suspect.span and each.size > 0]
    names = [records.metrics[metric] for metric in ([suspect.metric] if suspect.is_exact else rising)]
    trial = find_trial(evidence.trials, pair, names)
    rounds = assessment.rounds(suspect.span)
    if not trial:
        alpha = next_alpha(records, evidence.goal)
        trial = propose_trial(records, evidence.fit, evidence.goal, pair, suspect.metric, alpha)
    elif rounds >= PATIENCE * evidence.patience:
        least = evidence.goal.min_effect + assessment.rounding(suspect.span)
        is_promising = assessment.change(suspect.span).low(Z_PROMISING) >= least
        if (
            not is_promising[records.metrics.index(trial.metric)]
            or rounds >= PATIENCE_ON_TRIAL * evidence.patience
        ):
            return None
    shortcut = _shortcut(assessment, [suspect.span])
    if trial.is_exact:
        shortcut = UNTIMED
    elif shortcut and trial.metric not in shortcut.metrics:
        shortcut = None
    return ConfirmAction(
        trial, 1 + batch(rounds), _stage(assessment, "confirm", suspect.span, rising), shortcut
    )


def _measure_open_spans(findings: Findings) -> LaunchAction | None:
    """Launch the ends of the likeliest spans that are neither sure nor dropped."""
    assessment = findings.assessment
    chances: dict[Bounds, float] = defaultdict(float)
    for suspect in assessment.suspects:
        patience = PATIENCE_WITH_HINT if suspect.chance > 1 / 2 else PATIENCE
        if not suspect.is_sure and assessment.rounds(suspect.span) < patience * assessment.evidence.patience:
            chances[suspect.span] = max(chances[suspect.span], suspect.chance)
    if not chances:
        return None
    spans = likeliest_spans(chances)[:SPANS_A_ROUND]
    commits = [commit for span in spans for commit in assessment.commits(span)]
    hull = min(low for low, _ in spans), max(high for _, high in spans)
    purpose: Purpose = "reproduce" if hull == assessment.whole and len(spans) == 1 else "search"
    stage = _stage(assessment, purpose, hull, [], for_more=bool(assessment.confirmed))
    shortcut = _shortcut(assessment, spans) if purpose == "search" else None
    return LaunchAction(commits, batch(min(map(assessment.rounds, spans))), stage, shortcut, purpose)


def likeliest_spans(chances: dict[Bounds, float]) -> list[Bounds]:
    """Return the spans that are nearly as likely to hold a step as the likeliest, that one first."""
    spans = sorted(chances, key=chances.__getitem__, reverse=True)
    return [span for span in spans if chances[span] >= CHANCE_TO_JOIN * chances[spans[0]]]


def _relaunch_the_rest(findings: Findings) -> LaunchAction | None:
    """No span is taken to be flat on one launch, since a stall could hide a fix.

    Beside an obvious step, that stall would have to be of the step's very size.
    """
    assessment = findings.assessment
    if assessment.obvious_metrics:
        return None
    for position in assessment.measured[1:-1]:
        if _lacks_support(assessment, position):
            return LaunchAction(_with_neighbours(assessment, position))
    return None


def _link_unlike_neighbours(findings: Findings) -> LaunchAction | None:
    """Neighbours that read differently when launched apart share a round, or a drift would show as a step."""
    assessment = findings.assessment
    evidence = assessment.evidence
    most_by_noise = evidence.goal.min_effect + Z_SURE * math.sqrt(2) * evidence.fit.noise
    for span in pairwise(assessment.measured):
        pair = assessment.commits(span)
        is_unlike = np.abs(assessment.change(span).change) > most_by_noise + assessment.rounding(span)
        is_unexplained = is_unlike & ~evidence.fit.are_linked(*pair)
        if is_unexplained[assessment.metrics].any() and not evidence.records.count(*pair, kind="whole"):
            return LaunchAction(pair)
    return None


def _rule_out_fixes(findings: Findings) -> LaunchAction | None:
    """Launch the commits that git suspects, as the belief takes a fix and a new step for unlikely."""
    assessment = findings.assessment
    for span, metrics in findings.standing.items():
        if findings.undone_at(span):
            continue
        positions = [assessment.scope.positions[commit] for commit, _ in chosen_rewrites(assessment, span)]
        positions += findings.reverts[span].behind or ()
        sizes = assessment.change(span).change
        launch = rule_out_fix(assessment, span, max(metrics, key=lambda metric: sizes[metric]), positions)
        if launch:
            return launch
    return None


def _try_reverts(findings: Findings) -> Action | None:
    for span, revert in findings.reverts.items():
        if revert.action and (
            span in findings.lasting or (revert.withdrawn and not findings.undone_at(span))
        ):
            return revert.action
    return None


def _lacks_support(assessment: Assessment, position: int) -> bool:
    evidence = assessment.evidence
    commit = assessment.line[position]
    if evidence.records.count(commit) >= MOST_ROUNDS_FOR_SUPPORT:
        return False
    support = evidence.fit.support[assessment.metrics, evidence.fit.columns[commit]]
    return bool(support.max() < LEAST_SUPPORT)


def _with_neighbours(assessment: Assessment, position: int) -> list[Variant]:
    before = max(each for each in assessment.measured if each < position)
    after = min(each for each in assessment.measured if each > position)
    return [assessment.line[each] for each in (before, position, after)]


def _priority(assessment: Assessment, suspect: Suspect) -> tuple[bool, bool, float]:
    """Return a key by which the step to follow first is the greatest.

    That is the cheapest to follow, but one in a metric whose ends are alike is at most a dip, so it waits.
    """
    gap = assessment.change(assessment.whole).change[suspect.metric]
    differs = bool(gap >= assessment.evidence.goal.min_effect)
    return differs, suspect.is_exact, abs(suspect.size) / suspect.error


def _has_exact_rise(assessment: Assessment, spans: Sequence[Bounds]) -> bool:
    return any(
        each.is_exact and each.is_sure and each.size > 0 and each.span in spans
        for each in assessment.suspects
    )


def _shortcut(assessment: Assessment, spans: Sequence[Bounds]) -> Shortcut | None:
    """Return what launches need give to follow the step in these spans, or None if they have to be whole."""
    if _has_exact_rise(assessment, spans):
        return UNTIMED  # The launches stay whole, since one that does less would count something else.
    chances: dict[int, float] = defaultdict(float)
    is_clear = False
    for suspect in assessment.suspects:
        if suspect.span in spans and suspect.size > 0:
            chances[suspect.metric] += suspect.chance
            is_clear |= suspect.is_clear
    if max(chances.values(), default=0) < LIKELY or _short_launches_failed(assessment):
        return None
    names = assessment.evidence.fit.metrics
    return Shortcut(tuple(names[metric] for metric, chance in chances.items() if chance > 1 / 2), is_clear)


def _short_launches_failed(assessment: Assessment) -> bool:
    """Return whether short launches have lost a step since the last finding, as some show only in whole."""
    if assessment.evidence.short_launches_mislead:
        return True
    named = {assessment.commits(span) for span in assessment.won}
    whole_ones_followed = False
    for each in reversed(assessment.evidence.records.rounds):
        if each.trial and (each.trial.before, each.trial.after) in named:
            return False
        if each.is_short and whole_ones_followed:
            return True
        whole_ones_followed |= not each.is_short
    return False


def _stage(
    assessment: Assessment, purpose: Purpose, span: Bounds, metrics: Sequence[int], *, for_more: bool = False
) -> Stage:
    evidence = assessment.evidence
    excess = assessment.change(assessment.whole).change - evidence.goal.min_effect
    noises = [
        math.sqrt(2) * float(evidence.noise[x] / excess[x]) for x in assessment.metrics if excess[x] > 0
    ]
    names = tuple(evidence.fit.metrics[metric] for metric in metrics)
    return Stage(
        purpose, *assessment.commits(span), span[1] - span[0], names, for_more, min(noises, default=None)
    )
