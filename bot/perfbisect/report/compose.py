"""One result as one document: the wording and order that every format shares."""

from collections.abc import Iterator, Mapping

from perfbisect.report import changes, details
from perfbisect.report.advice import next_steps
from perfbisect.report.answer import STATES, headline, sides, steps, target_answer
from perfbisect.report.document import (
    Block,
    Bullets,
    Grid,
    Heading,
    Line,
    Listing,
    Paragraph,
    Rank,
    capped,
    literal,
    plural,
    series,
    strong,
)
from perfbisect.report.findings import step_blocks
from perfbisect.report.names import Names
from perfbisect.result import Result, TargetResult

MAX_STEPS = 10
MAX_COLUMNS = 5


def compose(result: Result, pending: Mapping[str, str] = {}) -> list[Block]:
    several = len(result.targets) > 1 or bool(pending)
    blocks: list[Block] = [Paragraph(headline(result, pending), Rank.ANSWER)]
    # One commit on two targets is one comparison: the baseline has no figures of its own.
    baselines = {change.before_target for target in result.targets for change in target.metrics}
    shown = [t for t in result.targets if t.metrics or t.verdict != "compared" or t.name not in baselines]
    apart = len(shown) > 1 or bool(pending)
    if apart:
        blocks.append(_overview(result, pending))
    for target in shown:
        if apart:
            blocks.append(Heading(literal(target.name)))
            blocks.append(Paragraph(target_answer(result, target, first_line=False)))
        blocks += _evidence(result, target)
    if apart and result.targets:
        blocks.append(Heading("All targets"))

    notices = dict.fromkeys([*result.notices, *(notice for t in shown if not apart for notice in t.notices)])
    if apart:
        for target in shown:
            notices |= dict.fromkeys(f"On `{target.name}`: {notice}" for notice in target.notices)
    if notices:
        blocks.append(Bullets(strong("Notices"), capped(list(notices), 20), Rank.EVIDENCE))
    if advice := _advice(result, shown, apart):
        blocks.append(Bullets(strong("Next"), capped(advice)))
    if result.command:
        blocks.append(Listing(strong("Reproduce"), result.command, "sh", Rank.CONCLUSION))
    for workload in list(dict.fromkeys(target.workload for target in result.targets if target.workload))[:4]:
        users = [literal(target.name) for target in result.targets if target.workload == workload]
        where = [" on ", series(users, most=4)] if len(users) < len(result.targets) else ""
        blocks.append(Listing(["Each launch", where, " ran:"], workload, "sh"))
    for target in result.targets:
        blocks += details.folded(result, target, several)
    return blocks


def _overview(result: Result, pending: Mapping[str, str]) -> Grid:
    """One commit often slows one GPU and speeds up another."""
    names = Names(result)
    measured = [change for target in result.targets for change in target.metrics]
    columns = list(dict.fromkeys(change.metric for change in measured))
    if len(columns) > MAX_COLUMNS:
        columns = list(dict.fromkeys(change.metric for change in changes.largest_first(measured)))[
            :MAX_COLUMNS
        ]

    def row(target: TargetResult) -> list[Line]:
        # Of a sweep's cells, the largest change of each metric is left standing.
        own = {change.metric: change for change in reversed(changes.largest_first(target.metrics))}
        cells: list[Line] = [
            (strong if changes.moved(own[name], result) else str)(changes.percent(own[name].change))
            if name in own
            else ""
            for name in columns
        ]
        found = [
            ["range to " if step[0].kind == "range" else "", literal(step[0].commits[-1][:9])]
            for step in steps(target.findings)
        ]
        return [literal(target.name), series(found, most=3) or STATES[target.verdict], *cells]

    rows = [row(target) for target in result.targets]
    rows += [[literal(name), state, *[""] * len(columns)] for name, state in pending.items()]
    header = ["Target", "Result", *map(literal, columns)]
    if columns and result.good != result.bad:
        header[1] = ["Result, ", names.name(result.good), " to ", names.name(result.bad)]
    return Grid("", header, "ll" + "r" * len(columns), rows, Rank.CONCLUSION)


def _evidence(result: Result, target: TargetResult) -> Iterator[Block]:
    names = Names(result)
    found = steps(target.findings)
    cause, _, output = (target.error or "").strip().partition("\n")
    if cause and (found or target.verdict != "error"):
        yield Paragraph([strong("Failed:"), " ", cause])
    if output:
        yield Listing("", output)
    for step in found[:MAX_STEPS]:
        yield from step_blocks(step, names, named_above=len(found) == 1)
    if found[MAX_STEPS:]:
        yield Paragraph(f"result.json has {plural(len(found) - MAX_STEPS, 'more step')}.")
    if target.remaining and (found or target.verdict != "inconclusive"):
        spans = ([names.name(span.good), " and ", names.name(span.bad)] for span in target.remaining)
        yield Paragraph([strong("Still open:"), " between ", series(spans, "; between ", 5), "."])
    if target.stopped:
        yield Paragraph(target.stopped)

    plots = details.plots(result, target)
    if target.verdict == "gradual" and plots:
        yield details.curve(plots[0])
    if target.metrics:
        apart = f", {plural(result.commit_count, 'commit')} apart" if result.commit_count else ""
        title = f"The two ends{apart}:" if result.kind == "bisect" else ""
        yield changes.table(title, sides(result, target), target.metrics, result)
    if target.dips:
        dips = [
            [
                [literal(dip.metric), f" {changes.percent(dip.change)}, first seen at "],
                [names.name(dip.first_seen), " and gone by ", names.name(dip.gone_by), "."],
            ]
            for dip in target.dips
        ]
        yield Bullets("Changes on the way that did not last:", capped(dips, 5), Rank.EVIDENCE)
    if target.model and target.model.generated and target.verdict != "error":
        yield Paragraph("Measured on the generated model, which has random weights.")
    yield from plots


def _advice(result: Result, targets: list[TargetResult], apart: bool) -> list[Line]:
    """Each piece once, with the targets that it is for."""
    pieces: dict[str, tuple[Line, dict[str, None]]] = {}
    for target in targets:
        for line in next_steps(result, target):
            pieces.setdefault(repr(line), (line, {}))[1][target.name] = None
    return [
        [[series(map(literal, names), most=4), ": "] if apart and len(names) < len(targets) else "", line]
        for line, names in pieces.values()
    ]
