"""What the report of `check` says: its answer, a table to paste into a pull request, and its advice."""

import re
from collections.abc import Iterator, Sequence

from perfbisect.commands.command_words import command_options
from perfbisect.quantities import plural
from perfbisect.report.advice import advice_on_doubts
from perfbisect.report.document import (
    Block,
    Grid,
    Listing,
    Paragraph,
    Rank,
    TextLine,
    literal,
    series,
    strong,
)
from perfbisect.report.findings import explanations, learned_about, profile_blocks
from perfbisect.report.phrases import (
    CommitNames,
    bounds_of_speeds,
    clear_changes,
    describe_changes,
    excuse_of,
    figure,
    interval_of,
    metric_and_percent,
    size_of,
    split_error,
    unconfirmed_gaps,
    unit_of,
)
from perfbisect.result import Change, Doubt, Result, TargetResult, Verdict, largest_first

_MAX_ROWS = 150
_STATES: dict[Verdict, str] = {
    "culprit": "slower",
    "not_reproduced": "no slowdown",
    "inconclusive": "undecided",
}


def check_state(target: TargetResult) -> str:
    """Return the outcome of a check on one target, in a word or two."""
    if target.output_differs:
        return "other output"
    return _STATES.get(target.verdict, "failed")


def check_answer(result: Result, *, is_complete: bool) -> TextLine:
    """Return the gravest outcome among the targets. `is_complete` says that all of them have reported."""
    names = CommitNames(result)
    if result.good == result.bad:
        return [strong("No change to check:"), " the files are those of ", names.name(result.good), "."]
    against_base: TextLine = [" against its merge base, ", names.name(result.good)]
    pair = [names.name(result.bad), against_base]

    def on(target: TargetResult) -> TextLine:
        if len(result.targets) == 1 and is_complete:
            return ""
        return [" on ", literal(target.name)]

    slowdowns = [[_slowdown(each.findings, result), on(each)] for each in result.targets if each.findings]
    if slowdowns:
        blamed = [names.name(result.bad), names.by_author(result.bad), against_base]
        answer: list[TextLine] = [strong("Slower:"), " ", blamed, ", ", series(slowdowns, "; ", 3), "."]
        if any(map(_has_other_output, result.targets)):
            answer.append(" Its output differs too.")
        return answer
    for target in result.targets:
        if target.same_output and target.output_differs:
            return [strong("Other output"), on(target), ": ", pair, ". ", target.same_output.summary]
    for target in result.targets:
        if target.verdict == "error":
            cause, _ = split_error(target)
            return [strong("Failed"), on(target), ": ", cause]
    for target in result.targets:
        if target.verdict != "not_reproduced":
            gaps = "" if _stopping_doubt(target) else unconfirmed_gaps(target.metrics, result)
            return [strong("Undecided"), on(target), ": ", pair, ".", gaps, " ", target.stopped or ""]
    if not is_complete:
        return [strong("No slowdown so far:"), " ", pair, ".", _slower_outside_the_verdict(result)]
    return _passing_answer(result, pair)


def doubt_in_check_answer(target: TargetResult) -> Doubt | None:
    """Return the doubt that a check's answer states, so that no notice needs to repeat it."""
    if target.findings or target.output_differs:
        return None
    return _stopping_doubt(target)


def _stopping_doubt(target: TargetResult) -> Doubt | None:
    """Return the doubt that a check has copied as its reason to stop, if it has."""
    return next((doubt for doubt in target.doubts if doubt.summary == target.stopped), None)


def _passing_answer(result: Result, pair: TextLine) -> TextLine:
    changes = _all_changes(result)
    if not changes:
        return [strong("No slowdown:"), " ", pair, ", builds the same program, so nothing was measured."]
    bounds: list[tuple[str, float]] = []
    for target in result.targets:
        bounds += bounds_of_speeds(target).items()

    judged = dict.fromkeys(metric for target in result.targets for metric in target.largest_possible)
    answer: list[TextLine]
    if judged and any(change.metric not in judged for change in changes):  # --metric has chosen among them.
        answer = [strong("No slowdown in"), " ", series(map(literal, judged), most=3), ": ", pair, "."]
    else:
        answer = [strong("No slowdown:"), " ", pair, "."]
    metric, bound = max(bounds, key=lambda each: (abs(each[1]), each), default=("", 0))
    if bound:
        answer += [" The largest still possible: ", metric_and_percent(metric, bound), "."]
    return [answer, _slower_outside_the_verdict(result)]


def _slower_outside_the_verdict(result: Result) -> TextLine:
    """Return a sentence on the slower metrics of a passed check, which --metric kept out of its verdict."""
    slower = [change for change in clear_changes(_all_changes(result), result) if change.is_worse]
    if not slower:
        return ""
    return [" Not judged, but measured slower: ", describe_changes(slower, result), "."]


def _all_changes(result: Result) -> list[Change]:
    return [change for target in result.targets for change in target.metrics]


def _has_other_output(target: TargetResult) -> bool:
    answers = [explanation.same_output for explanation in explanations(target.findings)]
    return target.output_differs or any(answer and answer.status == "no" for answer in answers)


def _has_swept(result: Result) -> bool:
    options, _ = command_options(result)
    return "--sweep" in dict(options)


def _slowdown(findings: Sequence[Change], result: Result) -> TextLine:
    largest = largest_first(findings)[0]
    cell = series((literal(part) for part in (largest.model, largest.setting) if part), " ")
    cells = {(finding.model, finding.setting) for finding in findings}
    if len(cells) > 1:
        count = plural(len(cells), "setting")
        return [f"in {count}, most of all ", describe_changes([largest], result), " with ", cell]
    if _has_swept(result):
        return [describe_changes(findings, result), " with ", cell]
    return describe_changes(findings, result)


def check_evidence(result: Result, target: TargetResult, *, name_target: bool) -> Iterator[Block]:
    """Yield what one target measured, leaving out what the answer has said of an only target."""
    lead: TextLine = ["On ", literal(target.name), ": "] if name_target else ""
    if target.metrics:
        yield _speedup_table(lead, target.metrics, result)
    cause, output = split_error(target)
    problem = cause or target.stopped
    if problem and (name_target or target.findings):
        yield Paragraph([lead, problem])
    if output:
        yield Listing("", output)
    if target.same_output:
        is_in_answer = target.output_differs or target.stopped == target.same_output.summary
        if name_target or not is_in_answer:
            yield Paragraph([lead, target.same_output.summary])
    if target.findings:
        yield from learned_about(target.findings, CommitNames(result))
    yield from profile_blocks([target.explanation], CommitNames(result))


def _speedup_table(title: TextLine, changes: Sequence[Change], result: Result) -> Grid:
    """Return the table in the form that authors of pull requests paste."""
    if len(changes) > _MAX_ROWS:
        title = [title, f"The {_MAX_ROWS} largest changes of {len(changes)}:"]
        changes = largest_first(changes)[:_MAX_ROWS]

    columns: dict[str, list[TextLine]] = {}
    if any(change.model for change in changes):
        columns["Model"] = [_label(change.model) for change in changes]
    if any(change.setting for change in changes):
        columns["Setting"] = [_label(change.setting) for change in changes]
    columns["Test"] = [_label(change.metric) for change in changes]
    align = "l" * len(columns) + "rrrr"

    if len({change.unit for change in changes}) == 1:
        unit = unit_of(changes[0])
        columns[f"{unit} before".lstrip()] = [figure(change.before) for change in changes]
        columns[f"{unit} after".lstrip()] = [figure(change.after) for change in changes]
    else:
        columns["before"] = [figure(change.before) + unit_of(change) for change in changes]
        columns["after"] = [figure(change.after) + unit_of(change) for change in changes]
    columns["Speedup"] = [_speedup_text(change) for change in changes]
    columns["95% interval"] = [_speedup_interval(change) for change in changes]
    if any(change.is_excused(result.min_effect) for change in changes):
        columns["Note"] = [excuse_of(change, result) for change in changes]
        align += "l"

    rows = list(zip(*columns.values(), strict=True))
    return Grid(title, list(columns), align, rows, Rank.CONCLUSION, to_paste=True)


def _label(name: str | None) -> TextLine:
    """Return a name without backticks where that is safe, as people write such tables."""
    if not name:
        return ""
    if re.fullmatch(r"[\w .:=-]{1,100}", name):
        return name
    return literal(name)


def _speedup(change: Change, relative: float) -> float:
    ratio = max(1 + relative, 1e-9)
    return ratio if change.better == "higher" else 1 / ratio


def _speedup_text(change: Change) -> str:
    return size_of(change) if change.is_count else f"{_speedup(change, change.change):.2f}"


def _speedup_interval(change: Change) -> str:
    if change.is_count or change.could_be_anything:
        return interval_of(change)
    low, high = sorted(_speedup(change, end) for end in change.interval)
    if change.has_wide_interval:
        return f"at least {low:.2f}" if low > 1 else f"at most {high:.2f}"
    return f"{low:.2f} to {high:.2f}"


def check_advice(result: Result, target: TargetResult) -> Iterator[TextLine]:
    """Yield what to do next on one target of a check."""
    explained = explanations(target.findings)
    if target.findings and not explained:
        yield "Add `--explain` to compare the outputs and find the lines."
    patch = next((explanation.patch for explanation in explained if explanation.has_lines), None)
    if patch:
        yield [literal(patch), ", among the reports, undoes only those lines."]
    yield from advice_on_doubts(target)
    if target.verdict == "not_reproduced" and not target.output_differs:
        if result.project == "custom" and not target.metrics:
            yield "If the two should differ, add what the workload reads to `keep` under `[project]`."
        if result.runs_a_model and not _has_swept(result):
            yield "That is one model and setting. `--sweep` covers the other shapes, types and settings."
