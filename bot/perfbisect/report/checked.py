"""The answer of `check`, and the table that llama.cpp's pull requests use."""

import re
from collections.abc import Iterator, Sequence

from perfbisect.report import changes, kernels
from perfbisect.report.advice import against_doubts
from perfbisect.report.document import Block, Grid, Listing, Paragraph, Rank
from perfbisect.report.findings import explanations, learned
from perfbisect.report.names import Names
from perfbisect.report.text import Line, literal, plural, series, strong
from perfbisect.result import Change, Result, TargetResult, Verdict

MAX_ROWS = 150
_STATES: dict[Verdict, str] = {
    "culprit": "slower",
    "not_reproduced": "no slowdown",
    "inconclusive": "undecided",
}


def answer(result: Result, *, is_whole: bool) -> Line:
    names, targets = Names(result), result.targets
    pair: list[Line] = [names.name(result.bad), " against its merge base, ", names.name(result.good)]

    def on(target: TargetResult) -> Line:
        return [" on ", literal(target.name)] if len(targets) > 1 or not is_whole else ""

    if result.good == result.bad:
        return [strong("No change to check:"), " the files are those of ", names.name(result.good), "."]
    if slower := [target for target in targets if target.findings]:
        found = ([_slowdown(target.findings, result), on(target)] for target in slower)
        blamed = [pair[0], names.by(result.bad), pair[1:]]
        also = " Its output differs too." if any(map(_has_other_output, targets)) else ""
        return [strong("Slower:"), " ", blamed, ", ", series(found, "; ", 3), ".", also]
    for target in targets:
        if target.same_output and target.output_differs:
            return [strong("Other output"), on(target), ": ", pair, ". ", target.same_output.summary]
    for target in (target for target in targets if target.verdict == "error"):
        return [strong("Failed"), on(target), ": ", (target.error or "").strip().partition("\n")[0]]
    for target in (target for target in targets if target.verdict != "not_reproduced"):
        is_doubt = any(doubt.summary == target.stopped for doubt in target.doubts)
        gap = "" if is_doubt else changes.so_far(target.metrics, result)
        return [strong("Undecided"), on(target), ": ", pair, ".", gap, " ", target.stopped or ""]
    if not is_whole:
        return [strong("No slowdown so far:"), " ", pair, ".", _slower_rows(result)]
    if not any(target.metrics for target in targets):
        return [strong("No slowdown:"), " ", pair, ", builds the same program, so nothing was measured."]
    bounds = [(abs(bound), metric, bound) for t in targets for metric, bound in t.largest_possible.items()]
    _, metric, bound = max(bounds, default=(0, "", 0))
    possible: Line = [" The largest still possible: ", literal(metric), f" {changes.percent(bound)}."]
    judged = dict.fromkeys(name for _, name, _ in bounds)
    lead: Line = strong("No slowdown:")
    if judged and any(change.metric not in judged for target in targets for change in target.metrics):
        lead = [strong("No slowdown in"), " ", series(map(literal, judged), most=3), ":"]  # as --metric asks
    return [lead, " ", pair, ".", possible if bound else "", _slower_rows(result)]


def state(target: TargetResult) -> str:
    if target.output_differs:
        return "other output"
    return _STATES.get(target.verdict, "failed")


def _has_other_output(target: TargetResult) -> bool:
    answers = [each.same_output for each in explanations(target.findings)]
    return target.output_differs or any(answer and answer.status == "no" for answer in answers)


def _slower_rows(result: Result) -> Line:
    """Those of a pass, which --metric has kept out of the verdict."""
    rows = [change for target in result.targets for change in target.metrics]
    slower = [change for change in rows if changes.moved(change, result) and changes.worse(change)]
    return [" Not judged, but measured slower: ", changes.phrase(slower, result), "."] if slower else ""


def last_commit_alone(result: Result) -> Line:
    return ["To check that commit itself, add ", literal(f"--base {result.bad[:9]}~1"), "."]


def evidence(result: Result, target: TargetResult, *, named: bool) -> Iterator[Block]:
    lead: Line = ["On ", literal(target.name), ": "] if named else ""
    if target.metrics:
        yield _table(lead, target.metrics)
    cause, _, output = (target.error or "").strip().partition("\n")
    if (problem := cause or target.stopped) and (named or target.findings):
        yield Paragraph([lead, problem])
    if output:
        yield Listing("", output)
    if target.same_output and (
        named or not (target.output_differs or target.stopped == target.same_output.summary)
    ):
        yield Paragraph([lead, target.same_output.summary])
    if target.findings:
        yield from learned(target.findings, Names(result))
    yield from kernels.blocks([target.explanation], Names(result))


def next_steps(result: Result, target: TargetResult) -> Iterator[Line]:
    explained = explanations(target.findings)
    if target.findings and not explained:
        yield "Add `--explain` to compare the outputs and find the lines."
    if patch := next((each.patch for each in explained if each.has_lines), None):
        yield [literal(patch), ", among the reports, undoes only those lines."]
    yield from against_doubts(target)
    if target.verdict == "not_reproduced" and not target.output_differs:
        if result.project == "custom" and not target.metrics:
            yield "If the two should differ, add what the workload reads to `keep` under `[project]`."
        if result.runs_a_model and " --sweep" not in result.command:
            yield "That is one model and setting. `--sweep` covers the other shapes, types and settings."


def _slowdown(findings: Sequence[Change], result: Result) -> Line:
    cells = {(finding.model, finding.setting) for finding in findings}
    largest = changes.largest_first(findings)[0]
    where = series(map(literal, filter(None, (largest.model, largest.setting))), " ")
    if len(cells) > 1:
        return [
            f"in {plural(len(cells), 'setting')}, most of all ",
            changes.phrase([largest], result),
            " with ",
            where,
        ]
    return [changes.phrase(findings, result), [" with ", where] if " --sweep" in result.command else ""]


def _table(title: Line, measured: Sequence[Change]) -> Grid:
    if len(measured) > MAX_ROWS:
        title = [title, f"The {MAX_ROWS} largest changes of {len(measured)}:"]
        measured = changes.largest_first(measured)[:MAX_ROWS]
    has_model, has_setting = (any(getattr(each, name) for each in measured) for name in ("model", "setting"))
    has_one_unit = len({each.unit for each in measured}) == 1
    unit = changes.unit_of(measured[0]) * has_one_unit
    labels = [*["Model"] * has_model, *["Setting"] * has_setting, "Test"]

    def row(change: Change) -> list[Line]:
        named = [*[change.model] * has_model, *[change.setting] * has_setting, change.metric]
        sides = (
            changes.figure(x) + changes.unit_of(change) * (not has_one_unit)
            for x in (change.before, change.after)
        )
        low, high = sorted(_speedup(change, end) for end in change.interval)
        figures = [*sides, f"{_speedup(change, change.change):.2f}", f"{low:.2f} to {high:.2f}"]
        return [*map(_label, named), *figures]

    header = [*labels, f"{unit} before".lstrip(), f"{unit} after".lstrip(), "Speedup", "95% interval"]
    rows = list(map(row, measured))
    return Grid(title, header, "l" * len(labels) + "rrrr", rows, Rank.CONCLUSION, to_paste=True)


def _label(name: str | None) -> Line:
    """Bare where that is safe, as in llama.cpp's own tables."""
    return name or "" if re.fullmatch(r"[\w .:=-]{0,100}", name or "") else literal(name or "")


def _speedup(change: Change, relative: float) -> float:
    ratio = max(1 + relative, 1e-9)
    return ratio if change.better == "higher" else 1 / ratio
