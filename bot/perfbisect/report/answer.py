"""The line that answers a bisect or a comparison, for a whole run and for each of its targets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from perfbisect.projects.names import UPSTREAM
from perfbisect.quantities import plural
from perfbisect.report.document import TextLine, literal, series, strong
from perfbisect.report.phrases import (
    CommitNames,
    bounds_of_speeds,
    clear_changes,
    contrary_changes,
    describe_changes,
    literal_or_as_given,
    losses_or_all,
    metric_and_percent,
    shared_parts,
    sought_changes,
    split_error,
    unconfirmed_gaps,
)
from perfbisect.report.symptoms import answer_without_commit, in_its_words, what_it_did
from perfbisect.result import (
    Change,
    Doubt,
    Finding,
    Result,
    SlowLaunches,
    TargetResult,
    Verdict,
    largest_first,
    magnitude,
    unnamed,
)
from perfbisect.sought import OPPOSITE

VERDICT_WORDS: dict[Verdict, str] = {
    "culprit": "culprit found",
    "range": "a range of commits",
    "gradual": "gradual",
    "not_reproduced": "not reproduced",
    "inconclusive": "inconclusive",
    "error": "failed",
    "compared": "compared",
}
_NOUNS = {"faster": "speed-up", "fix": "fix"}  # Any other commit that is named is a culprit.
_MAX_NAMED_STEPS = 3
_SIDE_NAMES = {"compare": ("the first side", "the second"), "check": ("the base", "the change")}
_BETWEEN_FLAGS = r" (?=--?[a-z])"

# A step lies in one commit or one range, and has a finding for each metric that it changed.
StepFindings = list[Finding]


class SharedStep(NamedTuple):
    """A step as its first target found it, with the names of all the targets that did."""

    findings: StepFindings
    targets: list[str]


def group_into_steps(findings: Iterable[Finding]) -> list[StepFindings]:
    """Group findings by the step that they belong to."""
    steps: dict[object, StepFindings] = {}
    for finding in findings:
        if finding.commits:
            steps.setdefault(_step_key(finding), []).append(finding)
    return list(steps.values())


def upstream_steps(step: StepFindings) -> list[StepFindings]:
    """Return the steps in the upstream project that a merge brought in."""
    return group_into_steps(finding.upstream for finding in step if finding.upstream)


def steps_across(result: Result) -> list[SharedStep]:
    """Return each step of a run once, however many targets found it."""
    shared: dict[object, SharedStep] = {}
    for target in result.targets:
        for step in group_into_steps(target.findings):
            shared.setdefault(_step_key(step[0]), SharedStep(step, [])).targets.append(target.name)
    return list(shared.values())


def _step_key(finding: Finding) -> object:
    # A commit may make one step, and the packaging of its release another.
    return tuple(finding.commits), _is_packaging(finding)


def _is_packaging(finding: Finding) -> bool:
    return finding.releases is not None and finding.releases.packaging


def _names_a_commit(step: StepFindings) -> bool:
    return any(part[0].kind == "commit" for part in (step, *upstream_steps(step)))


def joint_answer(result: Result) -> TextLine:
    """Return the answer of a run on several targets."""
    steps = steps_across(result)
    if steps:
        return _steps_answer(result, steps, link_pull_requests=True)
    if not result.targets:
        return strong("No target has reported a result.")
    compared = [target for target in result.targets if target.verdict == "compared"]
    if compared:
        return _joint_comparison_answer(result, compared)

    by_state: dict[str, list[TextLine]] = {}
    for target in result.targets:
        state = VERDICT_WORDS[target.verdict] + _on_random_weights(target)
        by_state.setdefault(state, []).append(literal(target.name))
    states: list[TextLine] = [[f"{state}: ", series(names, most=4)] for state, names in by_state.items()]
    lead = "No commit is named" if result.kind == "bisect" else "No comparison finished"
    answer: list[TextLine] = [strong(lead), " (", series(states, "; "), ")."]
    largest = _largest_clear_change(result, result.targets)
    if largest:
        change, target = largest
        gap = describe_changes([change], result)
        answer += [" The ends differ most on ", literal(target.name), ": ", gap, "."]
    return answer


def target_answer(result: Result, target: TargetResult, *, link_pull_requests: bool) -> TextLine:
    """Return the answer of one target."""
    result = result.seen_from(target)
    steps = [SharedStep(step, []) for step in group_into_steps(target.findings)]
    if steps:
        return _steps_answer(result, steps, link_pull_requests=link_pull_requests)
    if result.seeks_symptom and target.verdict in ("not_reproduced", "gradual"):
        return answer_without_commit(result, target)
    if target.verdict == "not_reproduced":
        return _not_reproduced_answer(result, target)
    if target.verdict == "gradual":
        return _gradual_answer(result, target)
    if target.verdict == "error":
        cause, _ = split_error(target)
        return [strong("Failed:"), " ", cause or "no cause given."]
    if target.verdict == "compared":
        return [_comparison_answer(result, target), _doubt_sentence(result, target)]
    return [strong("Inconclusive:"), " ", _why_inconclusive(result, target)]


def identify_step(step: StepFindings, names: CommitNames, *, link_pull_requests: bool) -> TextLine:
    """Say what made a step: a commit, a range, a release's packaging, or a merge of upstream commits."""
    first = step[0]
    merged_steps = [] if names.upstream else upstream_steps(step)
    cause: TextLine
    if first.releases and first.releases.packaging:
        good = names.name(first.releases.good)
        bad = names.name(first.releases.bad)
        cause = ["how release ", bad, " was built, against ", good]
    elif first.kind == "commit":
        cause = names.culprit(first.commits[0], link_pull_request=link_pull_requests)
        if merged_steps:
            cause = ["merge ", cause]
    else:
        oldest = names.hash_and_label(first.commits[0])
        newest = names.hash_and_label(first.commits[-1])
        cause = [f"one of {plural(len(first.commits), 'commit')}, ", oldest, " to ", newest]
    if not merged_steps:
        return cause

    upstream_names = CommitNames(names.result, upstream=True)
    upstream_causes = []
    for merged in merged_steps:
        upstream_cause = identify_step(merged, upstream_names, link_pull_requests=link_pull_requests)
        if merged[0].kind == "commit":
            upstream_cause = ["commit ", upstream_cause]
        upstream_causes.append(upstream_cause)
    return [cause, f", through {UPSTREAM.title} ", series(upstream_causes, " and ", _MAX_NAMED_STEPS)]


def side_names(result: Result, target: TargetResult) -> tuple[TextLine, TextLine]:
    """Return what `before` and `after` of the target's own metrics stand for."""
    if target.before_target:
        return literal(target.before_target), literal(target.name)
    names = CommitNames(result)
    return names.name(result.good), names.name(result.bad)


def still_open(result: Result, target: TargetResult) -> TextLine:
    """Return a sentence that lists the spans which remain to be searched."""
    names = CommitNames(result)
    spans: list[TextLine] = [
        [names.name(span.good), " and ", names.name(span.bad)]
        for span in unnamed(target.remaining, target.findings)
    ]
    return ["Still open: between ", series(spans, "; between ", 5), "."]


def doubt_in_answer(result: Result, target: TargetResult) -> Doubt | None:
    """Return the doubt that a target's answer states, so that no notice needs to repeat it."""
    if target.verdict not in ("not_reproduced", "compared") or answer_tells_of_slow_launches(result, target):
        return None
    return target.doubts[0] if target.doubts else None


def answer_tells_of_slow_launches(result: Result, target: TargetResult) -> bool:
    """Return whether the ends of a bisect differ only in how often a launch is slow."""
    if not target.slow_launches or not target.slow_launches.beyond_chance:
        return False
    return result.kind == "bisect" and target.verdict == "not_reproduced"


def slow_launches_sentence(slow: SlowLaunches, result: Result) -> TextLine:
    """Return a sentence that says how many launches were slow on each side."""
    good, bad = _SIDE_NAMES.get(result.kind, ("GOOD", "BAD"))
    counts = f"{slow.good[0]} of {slow.good[1]} at {good}, {slow.bad[0]} of {slow.bad[1]} at {bad}"
    return ["Some launches were slow (", metric_and_percent(slow.metric, slow.change), f"): {counts}."]


def _steps_answer(result: Result, steps: Sequence[SharedStep], *, link_pull_requests: bool) -> TextLine:
    steps = sorted(steps, key=lambda step: not _names_a_commit(step.findings))
    names = CommitNames(result)
    already_named: set[str] = set()
    clauses = []
    for step, targets in steps:
        # Two merges, or a merge and a range, may lead to one upstream commit, which is linked only once.
        commits = {part[0].commits[0] for part in (step, *upstream_steps(step))}
        link = link_pull_requests and commits.isdisjoint(already_named)
        already_named |= commits

        clause = [identify_step(step, names, link_pull_requests=link)]
        if step[0].kind == "range" or upstream_steps(step):
            clause.append(",")
        symptom = step[0].symptom
        if symptom:
            clause += [" ", what_it_did(symptom, result)]
        else:
            clause += [" changed ", describe_changes(step, result)]
        if targets:
            clause += [" on ", literal(targets[0])]
        if len(targets) > 1:
            clause += [", also found on ", series(map(literal, targets[1:]), most=4)]
        if symptom and symptom.kind != "output":
            clause += [": ", in_its_words(symptom)]
        clauses.append(clause)
    lead = _steps_lead(result, [step.findings for step in steps])
    return [strong(f"{lead}:"), " ", series(clauses, "; ", _MAX_NAMED_STEPS), "."]


def _steps_lead(result: Result, steps: Sequence[StepFindings]) -> str:
    """Return the first words of an answer that has steps, such as "Culprit" or "2 steps"."""
    if not any(map(_names_a_commit, steps)):
        if all(_is_packaging(step[0]) for step in steps):
            return "Packaging"
        return "No single commit"
    noun = _NOUNS.get(result.find, "culprit")
    if len(steps) == 1:
        return noun.capitalize()
    if all(map(_names_a_commit, steps)):
        return plural(len(steps), noun)
    return plural(len(steps), "step")


def _gradual_answer(result: Result, target: TargetResult) -> TextLine:
    names = CommitNames(result)
    good = names.name(result.good)
    bad = names.name(result.bad)
    answer: list[TextLine] = [strong("Gradual:"), " ", good, " and ", bad, " differ"]
    gaps = sought_changes(target.metrics, result) or target.metrics
    if gaps:
        answer += [" in ", describe_changes(gaps, result)]
    answer.append(f", but no step is seen to reach {result.min_effect * 100:g}%, so no commit is named.")
    answer.append(_still_possible(bounds_of_speeds(target), "step"))
    return answer


def _why_inconclusive(result: Result, target: TargetResult) -> TextLine:
    if result.kind == "compare":
        return ["the comparison did not finish.", unconfirmed_gaps(target.metrics, result)]
    if target.look_back and not target.look_back.good:
        return ["no older commit has differed from ", CommitNames(result).name(result.bad), " yet."]
    if target.obstacle:
        return [target.stopped or "", " ", still_open(result, target)]
    if target.remaining:
        return ["no commit is named yet. ", still_open(result, target)]
    return "no commit is named yet."


def _not_reproduced_answer(result: Result, target: TargetResult) -> TextLine:
    names = CommitNames(result)
    same_way = sought_changes(target.metrics, result)
    other_way = contrary_changes(target.metrics, result)
    claim: list[TextLine]
    if target.variation and same_way:
        claim = [names.name(result.good), " and ", names.name(result.bad)]
        claim.append(" differ by no more than builds of harmless commits do.")
    else:
        claim = [_no_difference_sentence(result, target)]
        if same_way:
            claim += [
                f" Not confirmed, but measured {result.find}: ",
                describe_changes(same_way, result),
                ".",
            ]
    if other_way:
        claim += [f" It is {OPPOSITE[result.find]}: ", describe_changes(other_way, result), "."]

    lead = strong(f"Not reproduced{_on_random_weights(target)}:")
    if target.slow_launches and answer_tells_of_slow_launches(result, target):
        return [lead, " a usual launch of ", claim, " ", slow_launches_sentence(target.slow_launches, result)]
    settled = {change.metric for change in other_way}
    bounds = {metric: bound for metric, bound in bounds_of_speeds(target).items() if metric not in settled}
    return [lead, " ", claim, _doubt_sentence(result, target), _still_possible(bounds, "change")]


def _no_difference_sentence(result: Result, target: TargetResult) -> TextLine:
    names = CommitNames(result)
    # With --metric, the table has rows that were not searched, and one of those may have moved.
    searched = target.largest_possible.keys()
    in_metrics: TextLine = ""
    if searched and any(change.metric not in searched for change in sought_changes(target.metrics, result)):
        in_metrics = [" in ", series(map(literal, searched), most=3)]

    start: TextLine = [names.name(result.bad), f" is not measurably {result.find} than "]
    good = names.name(result.good)
    if target.look_back and not target.look_back.good:
        measured = [older for older in target.look_back.tried if not older.skipped]
        older_commits = plural(len(measured), "older commit")
        return [start, f"any of {older_commits}", in_metrics, " here, back to ", good, "."]
    return [start, good, in_metrics, " here."]


def _on_random_weights(target: TargetResult) -> str:
    """Return the words that limit "not reproduced" to a model with random weights, if one was used."""
    if target.verdict != "not_reproduced" or not target.model:
        return ""
    if target.model.twin:
        return " on a twin"
    if target.model.generated:
        return " on the generated model"
    return ""


def _still_possible(bounds: Mapping[str, float], noun: str) -> TextLine:
    if not bounds:
        return ""
    metrics = sorted(bounds, key=lambda metric: -abs(bounds[metric]))
    listed = series((metric_and_percent(metric, bounds[metric]) for metric in metrics), most=3)
    return [f" The largest {noun} still possible: ", listed, "."]


def _doubt_sentence(result: Result, target: TargetResult) -> TextLine:
    doubt = doubt_in_answer(result, target)
    return [" ", doubt.summary] if doubt else ""


def _comparison_answer(result: Result, target: TargetResult) -> TextLine:
    if not target.metrics:
        return [strong("Nothing to compare:"), " no metric was measured on both sides."]
    before, after = side_names(result, target)
    pair = [after, " against ", before]
    if target.before_target and result.good == result.bad:
        pair += [" at ", CommitNames(result).name(result.bad)]

    differing = clear_changes(target.metrics, result)
    if not differing:
        if target.doubts:
            return [strong("Compared:"), " ", pair, ". Their usual figures show no clear difference."]
        if target.stopped:
            return [strong("No clear difference so far:"), " ", pair, "."]
        return [strong("No clear difference:"), " ", pair, "."]
    settings = {change.setting for change in target.metrics}
    if len(settings) == 1:
        return [strong("Compared:"), " ", pair, ", ", describe_changes(differing, result), "."]
    return [strong("Compared:"), " ", pair, _where_a_sweep_differs(result, differing, settings)]


def _where_a_sweep_differs(
    result: Result, differing: Sequence[Change], settings: set[str | None]
) -> TextLine:
    gaps = losses_or_all(differing)
    largest = largest_first(gaps)[0]
    with_gap = sorted({change.setting or "" for change in gaps})
    direction = "worse" if largest.is_worse else "better"
    line: list[TextLine] = [f" is {direction} in {len(with_gap)} of {len(settings)} settings"]

    in_every_cell = shared_parts((setting or "" for setting in settings), _BETWEEN_FLAGS)
    common_flags = [flag for flag in shared_parts(with_gap, _BETWEEN_FLAGS) if flag not in in_every_cell]
    if common_flags and len(with_gap) > 1:
        line += [", all with ", literal(" ".join(common_flags))]

    line.append(". The gap is largest ")
    if largest.setting:
        line.append("with ")
    return [line, literal_or_as_given(largest.setting), ": ", describe_changes([largest], result), "."]


def _joint_comparison_answer(result: Result, compared: Sequence[TargetResult]) -> TextLine:
    doubted = [target for target in compared if target.doubts]
    doubt: TextLine = ""
    if doubted:
        doubt = [" On ", literal(doubted[0].name), ":", _doubt_sentence(result, doubted[0])]

    largest = _largest_clear_change(result, compared)
    if largest:
        change, target = largest
        where: list[TextLine] = [literal(target.name)]
        if change.setting:
            where += [" with ", literal(change.setting)]
        gap = describe_changes([change], result)
        return [strong("Compared:"), " the largest change is on ", where, ", ", gap, ".", doubt]
    if doubted:
        return [strong("Compared:"), " the usual figures show no clear difference.", doubt]
    lead = "No clear difference"
    if any(target.stopped for target in compared):
        lead += " so far"
    return [strong(lead), " on ", series((literal(target.name) for target in compared), most=4), "."]


def _largest_clear_change(
    result: Result, targets: Sequence[TargetResult]
) -> tuple[Change, TargetResult] | None:
    candidates = []
    for target in targets:
        candidates += [(change, target) for change in clear_changes(target.metrics, result)]
    return max(candidates, key=lambda candidate: magnitude(candidate[0]), default=None)
