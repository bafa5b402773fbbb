"""What to do after a bisect or a comparison, and the commands that take it further."""

import re
import shlex
from collections.abc import Iterator, Sequence

from perfbisect.commands.command_words import command_options
from perfbisect.commands.other_experiments import bare_bisect, other_experiments
from perfbisect.events import SmallGap, Suggestion
from perfbisect.options import SYNTAX
from perfbisect.report.answer import StepFindings, group_into_steps, upstream_steps
from perfbisect.report.details import options_of_cell
from perfbisect.report.document import Fragment, Listing, Rank, TextLine, literal, one_line
from perfbisect.report.findings import explanations
from perfbisect.report.phrases import (
    CommitNames,
    clear_changes,
    list_percentages,
    losses_or_all,
    sought_changes,
    speeds_text,
)
from perfbisect.report.symptoms import advice_after_no_commit
from perfbisect.result import DoubtKind, Obstacle, Result, TargetResult, largest_first, magnitude

_LEAST_RECOVERY = 0.5  # A setting is advised only if it brings back this much of a step.
_SMALL_GAP = 0.1  # People seldom report less.
_MAX_OTHER_GAPS = 2
_MAX_SOURCE_COMMANDS = 5
_LONGEST_COMMAND = 2000

_ON_ANOTHER_MACHINE = (
    "If another machine showed it, `perfbisect doctor --against result.json` there lists what differs."
)
_MORE_DIGITS = "Have the benchmark print more digits, or give it more work if it prints a time."
_AROUND_OBSTACLE: dict[Obstacle, str] = {
    "digits": _MORE_DIGITS,
    "variation": "Build with `-falign-functions=64 -falign-loops=64`, which evens out code layout.",
    "masked": "Give `--patch FILE` with a revert of the withdrawn commit, to find the later one.",
    "unreleased": "Leave out `--releases`, to search those commits from source.",
}
_AGAINST_DOUBT: dict[DoubtKind, str] = {
    "huge_gap": "If both sides do the same work and print the same unit, add `--allow-huge-gap`.",
    "failures": "To find the commit from which launches fail, bisect the same two with `--find failure`.",
    "lost_rows": "Have both sides print the same rows, or judge one that they share with `--metric`.",
    "from_zero": "If that rise is meant, judge another row with `--metric`.",
    "slow_launches": (
        "To bisect slow launches, have the workload repeat its work some 20 times and report the mean."
    ),
    "digits": _MORE_DIGITS,
    "left_out": "`git add` or commit what belongs to the change, and list the rest in `.git/info/exclude`.",
    "output": "Run it again once the outputs can be compared, or leave out `--explain`.",
}

_PURPOSES = {
    "failure": "To find the commit from which it fails",
    "fix": "To find the commit that fixed it",
    "output": "If it runs but computes something else",
}

# The other options describe this machine, or name something that only its config has.
_PORTABLE_OPTIONS = {
    "--repo",
    "--backend",
    "--workload",
    "--prompt-tokens",
    "--gen-tokens",
    "--prompt-file",
    "--replay",
    "--concurrency",
    "--metric",
    "--find",
    "--sweep",
    "--allow-huge-gap",
    "--asset",
}
_REPORTERS_MODEL = "MODEL.gguf"
_REPORTERS_FOLDER = "perfbisect-report"
_MODEL_FROM_A_FILE = re.compile(r" --model (?!'?(twin:)?(hf|generated):)")


def advice_on_doubts(target: TargetResult) -> Iterator[TextLine]:
    """Yield a way to settle each of a target's doubts."""
    for doubt in target.doubts:
        yield _AGAINST_DOUBT[doubt.kind]
    if target.slow_launches and target.slow_launches.beyond_chance:
        yield _AGAINST_DOUBT["slow_launches"]


def search_advice(result: Result, target: TargetResult) -> Iterator[TextLine]:
    """Yield what to do next on one target of a bisect or a comparison."""
    result = result.seen_from(target)
    steps = group_into_steps(target.findings)
    for step in steps:
        yield from _to_narrow(step, CommitNames(result))
        if result.find not in ("faster", "fix"):
            yield from _to_recover(step, CommitNames(result))
    if target.stopped_at_first:
        rest = "check that the step lasts" if result.seeks_symptom else "profile the step and look for more"
        yield f"Run it again without `--first`, to {rest}: it goes on from here."
    if _could_be_explained(steps):
        output = "" if result.seeks_symptom else "check the output, "
        yield f"Add `--explain` to {output}try a revert and the branch tip, and find the lines."
    if target.next_command:
        yield _next_question(target.next_command)
    if _may_have_an_earlier_cause(result, target):
        command = literal(f"perfbisect {shlex.quote(CommitNames(result).brief(result.good))}")
        yield ["If this is not all of the change, ", command, ", with the same options, looks further back."]
    yield from _other_gaps_of_the_sweep(result, target)
    yield from advice_on_doubts(target)

    if target.obstacle:
        yield _AROUND_OBSTACLE[target.obstacle]
    elif result.seeks_symptom and target.verdict in ("not_reproduced", "gradual"):
        yield from advice_after_no_commit(result, target)
    elif target.verdict == "not_reproduced":
        yield from _after_no_change(result, target)
    elif target.verdict == "gradual":
        yield "To look for smaller steps, lower `min_effect` under `[search]` in the config."
    elif target.verdict == "error":
        start = "Or fix" if target.next_command else "Fix"
        yield f"{start} the cause, then run the same command again: the work done is kept."
    elif target.verdict == "inconclusive" or target.remaining or (steps and target.stopped):
        command = literal(f"perfbisect resume {result.run}")
        yield ["Run the same command again, or ", command, ": it goes on from here."]
        if _ends_differ_by_little(result, target):
            yield (
                f"So far BAD is little {result.find} than GOOD, if at all, and a small gap takes many "
                "launches. If you expected a larger one, this may be the wrong experiment."
            )
            yield from map(suggestion_line, other_experiments(result, target))
    elif target.verdict == "compared":
        yield from _after_comparison(result, target)


def _next_question(command: str) -> TextLine:
    purpose = next((text for find, text in _PURPOSES.items() if f"--find {find}" in command), "To go on")
    ending = "." if " --repo " in command else ", with any `--repo` that you gave."
    return suggestion_line(Suggestion(f"{purpose}, run ", command, ending))


def _may_have_an_earlier_cause(result: Result, target: TargetResult) -> bool:
    """Return whether a run with one version has stopped at the first older commit that was faster."""
    if result.seeks_symptom or target.verdict == "inconclusive":
        return False
    return bool(target.look_back and target.look_back.good)


def _ends_differ_by_little(result: Result, target: TargetResult) -> bool:
    """Return whether a bisect that has found nothing has measured its ends, and seen no large gap."""
    # With --metric, the table has rows that were not searched.
    searched = [gap for gap in target.metrics if gap.metric in target.largest_possible] or target.metrics
    if result.kind != "bisect" or target.findings or all(gap.could_be_anything for gap in searched):
        return False
    sought = [gap for gap in searched if gap.is_worse == (result.find == "slower")]
    # An exact step is quickly found, however small it is.
    return not any(gap.is_large(result.min_effect if gap.is_exact else _SMALL_GAP) for gap in sought)


def _could_be_explained(steps: Sequence[StepFindings]) -> bool:
    """Return whether a compiled commit is named, and --explain has said nothing so far."""
    parts = list(steps)
    for step in steps:
        parts += upstream_steps(step)
    if any(explanations(part) for part in parts):
        return False
    return any(part[0].kind == "commit" and _was_compiled(part) for part in parts)


def _was_compiled(step: StepFindings) -> bool:
    releases = step[0].releases
    return releases is None or releases.from_source


def _to_narrow(step: StepFindings, names: CommitNames) -> Iterator[TextLine]:
    first = step[0]
    if first.releases and not first.releases.from_source:
        if first.releases.packaging:
            yield "Compare how the two releases were built: the compiler, its options and the libraries."
    elif first.kind == "range":
        last = names.name(first.commits[-1])
        yield [
            "To narrow the range, give `--patch FILE` with a fix that lets the commits before ",
            last,
            " run.",
        ]
        if first.symptom and len(first.commits) > 1 and names.result.find == "failure":
            other = names.name(first.commits[-2])
            yield ["If ", other, " fails for the same reason in other words, give that as BAD."]


def _to_recover(step: StepFindings, names: CommitNames) -> Iterator[TextLine]:
    """Yield the ways to get back what a step lost."""
    remedies = []
    for finding in step:
        remedies += [remedy for remedy in finding.remedies if (remedy.recovers or 0) >= _LEAST_RECOVERY]
    if remedies:
        best = max(remedies, key=lambda remedy: remedy.recovers or 0)
        yield ["As a workaround, run with ", literal(best.args), "."]

    for part in (step, *upstream_steps(step)):
        culprit = names.name(part[0].commits[-1])
        for explanation in explanations(part):
            if explanation.same_output and explanation.same_output.status == "no":
                yield ["Before reverting ", culprit, ", check which output is right: it may be a fix."]
            if explanation.tip and explanation.tip.status == "no":
                fault = "fault" if part[0].symptom else "slowdown"
                yield [f"Update: the branch tip no longer has the {fault} of ", culprit, "."]
            elif explanation.patch and explanation.has_lines:
                command = literal(f"git apply {shlex.quote(explanation.patch)}")
                yield ["To undo only those lines, run ", command, " on ", culprit, "."]


def _other_gaps_of_the_sweep(result: Result, target: TargetResult) -> Iterator[TextLine]:
    """Yield how to bisect the widest gaps that a sweep did not follow. Their cause may be another commit."""
    if not target.sweep or not target.sweep.chosen:
        return
    others = []
    for cell in target.sweep.cells:
        gaps = sought_changes(cell.metrics, result)
        options = options_of_cell(cell)
        if gaps and options and not cell.chosen:
            others.append((gaps, options))
    others.sort(key=lambda other: -max(map(magnitude, other[0])))
    for gaps, options in others[:_MAX_OTHER_GAPS]:
        seen = list_percentages(gaps, result)
        yield [
            "The sweep also saw ",
            seen,
            ". To bisect that, replace `--sweep` with ",
            literal(options),
            ".",
        ]


def _after_no_change(result: Result, target: TargetResult) -> Iterator[TextLine]:
    is_found_elsewhere = any(other.findings for other in result.targets)
    if result.project == "custom" and not target.metrics and not is_found_elsewhere:
        yield "If the ends should differ, add what the workload reads to `keep` under `[project]`."
    yield from map(suggestion_line, other_experiments(result, target))
    if not is_found_elsewhere:
        yield _ON_ANOTHER_MACHINE


def suggestion_line(suggestion: Suggestion) -> TextLine:
    """Return a suggestion with its quoted part as code."""
    if not suggestion.quoted:
        return suggestion.start
    quoted = Fragment(one_line(suggestion.quoted, _LONGEST_COMMAND), code=True)
    return [suggestion.start, quoted, suggestion.end]


def small_gap_line(gap: SmallGap) -> TextLine:
    """Return what a run says ahead of its suggestions when its ends differ by little."""
    speeds = literal(speeds_text(gap.speeds, with_change=True))
    return [
        f"So far BAD is little {gap.find} than GOOD, if at all: ",
        speeds,
        ". The search goes on, but a small gap takes many launches. ",
        "If you expected a larger one, this may be the wrong experiment.",
    ]


def _after_comparison(result: Result, target: TargetResult) -> Iterator[TextLine]:
    differing = [change for change in clear_changes(target.metrics, result) if not change.before_target]
    if not differing or result.commit_count <= 1:  # One commit leaves nothing to search.
        return
    largest = largest_first(losses_or_all(differing))[0]
    command = bare_bisect(result)
    if not largest.is_worse:
        command += " --find faster"
    if largest.setting:
        command += f" -- {largest.setting}"
    yield [literal(command), ", with the same options, finds the commit."]


def commands_for_other_machines(result: Result) -> Iterator[Listing]:
    """Yield the commands that go on where there is a compiler, or where the change was seen."""
    findings = [finding for target in result.targets for finding in target.findings]
    commands = [each.releases.command for each in findings if each.releases and each.releases.command]
    for command in list(dict.fromkeys(commands))[:_MAX_SOURCE_COMMANDS]:
        title = "To finish from source, where there is a compiler"
        if _MODEL_FROM_A_FILE.search(command):
            title += ", give the model's path in"
        yield Listing(f"{title}:", command, "sh", Rank.CONCLUSION)

    alike = [target for target in result.targets if target.verdict == "not_reproduced" and not target.symptom]
    is_missed = alike and not findings
    if is_missed and result.kind == "bisect" and result.runs_a_model and result.command:
        yield _command_for_the_reporter(result)


def _command_for_the_reporter(result: Result) -> Listing:
    """Return the same search on published binaries, for the machine that showed the change."""
    names = CommitNames(result)
    words = ["perfbisect"]
    if not any(target.look_back for target in result.targets):
        words.append(names.brief(result.good))
    words += [names.brief(result.bad), "--releases", "--project", result.project]

    options, workload_args = command_options(result)
    for flag, value in options:
        if flag in _PORTABLE_OPTIONS:
            words.append(flag)
            if SYNTAX[flag].value:
                words.append(value)

    title: list[TextLine] = [
        "On the machine that showed the change, this needs only perfbisect, Python and git."
    ]
    model = dict(options).get("--model", "").removeprefix("twin:")
    if not model.startswith("hf:"):
        model = _REPORTERS_MODEL
        title += [" Give the model's path for ", literal(model), "."]
    title += [
        " Send back ",
        literal(f"{_REPORTERS_FOLDER}/result.json"),
        ", which `perfbisect report` renders:",
    ]

    words += ["--model", model, "--out", _REPORTERS_FOLDER]
    if workload_args:
        words += ["--", *workload_args]
    return Listing(title, shlex.join(words), "sh", Rank.CONCLUSION)
