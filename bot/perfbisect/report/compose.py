"""One result as one document: the wording and order that every format shares."""

from collections.abc import Iterator, Mapping

from perfbisect.report import (
    changes,
    checked,
    curves,
    details,
    kernels,
    looking_back,
    releases,
    reported,
    watched,
)
from perfbisect.report.advice import next_steps
from perfbisect.report.answer import (
    STATES,
    joint_answer,
    sides,
    steps,
    steps_across,
    still_open,
    target_answer,
)
from perfbisect.report.caveats import caveats
from perfbisect.report.document import Block, Bullets, Folded, Grid, Listing, Paragraph, Rank
from perfbisect.report.escape import safe_label
from perfbisect.report.findings import step_blocks
from perfbisect.report.machines import measured_on
from perfbisect.report.models import sweep_summary
from perfbisect.report.names import Names
from perfbisect.report.text import Line, capped, literal, plural, series, strong
from perfbisect.result import OtherArguments, Result, TargetResult

MAX_STEPS = 10
MAX_COLUMNS = 5


def compose(result: Result, pending: Mapping[str, str] = {}) -> list[Block]:
    if result.kind == "check":
        return _check(result, pending)
    if result.kind == "watch":
        return _watch(result)
    if len(result.targets) == 1 and not pending:
        target = result.targets[0]
        return [
            Paragraph(target_answer(result, target, first_line=True), Rank.ANSWER),
            *measured_on([target], named=False),
            *_evidence(result, target),
            *_closing(result),
            *details.folded(result, target),
        ]
    return [
        Paragraph(joint_answer(result), Rank.ANSWER),
        *measured_on(result.targets, named=True),
        _overview(result, pending),
        *_across_targets(result),
        *_closing(result),
        *(_folded_target(result, target) for target in result.targets),
    ]


def _check(result: Result, pending: Mapping[str, str]) -> list[Block]:
    named = len(result.targets) + len(pending) > 1
    blocks: list[Block] = [Paragraph(checked.answer(result, is_whole=not pending), Rank.ANSWER)]
    if result.good == result.bad:
        return [*blocks, *map(Paragraph, [*result.notices, checked.last_commit_alone(result)])]
    blocks += measured_on(result.targets, named=named)
    blocks += [block for target in result.targets for block in checked.evidence(result, target, named=named)]
    blocks += [Paragraph([literal(name), f": {state}."]) for name, state in pending.items()]
    return [
        *blocks,
        *_closing(result),
        *(x for target in result.targets for x in details.folded(result, target)),
    ]


def _watch(result: Result) -> list[Block]:
    blocks = list(watched.troubles(result))
    for news in (each for each in result.news or () if each.is_new):
        blocks.append(Paragraph(watched.headline(news), Rank.ANSWER))
        blocks += measured_on(news.result.targets, named=False)
        if news.kind in ("slowdown", "slide"):
            found = news.result
            blocks += [*_evidence(found, found.targets[0]), *_closing(found)]
        else:
            blocks += map(Paragraph, news.result.targets[0].notices)
    return blocks or [Paragraph(watched.no_news(result), Rank.ANSWER)]


def _across_targets(result: Result) -> Iterator[Block]:
    """Each step once, and a line for each target that has none. The rest is folded."""
    found = steps_across(result)
    for step, targets in found[:MAX_STEPS]:
        lead = ("On ", literal(targets[0]), ", ")
        yield from step_blocks(step, Names(result), lead, named_above=len(found) == 1)
    others = [(t, target_answer(result, t, first_line=False)) for t in result.targets if not t.findings]
    others += [(t, still_open(result, t)) for t in result.targets if t.findings and t.remaining]
    if others:
        lines = [(literal(target.name), ": ", line) for target, line in others]
        yield Bullets(strong("By target"), capped(lines, 20))
    yield from [
        plot for target in result.targets if target.findings for plot in curves.plots(result, target)
    ][:1]


def _overview(result: Result, pending: Mapping[str, str]) -> Grid:
    """One commit often slows one GPU and speeds up another."""
    names = Names(result)
    measured = [change for target in result.targets for change in target.metrics]
    columns = list(dict.fromkeys(change.metric for change in measured))
    if len(columns) > MAX_COLUMNS:
        columns = list(dict.fromkeys(c.metric for c in changes.largest_first(measured)))[:MAX_COLUMNS]

    def row(target: TargetResult) -> list[Line]:
        # Of a sweep's cells, the largest change of each metric is left standing.
        own = {change.metric: change for change in reversed(changes.largest_first(target.metrics))}
        cells = [changes.marked(own[name], result) if name in own else "" for name in columns]
        found = [
            ["range to " if step[0].kind == "range" else "", literal(step[0].commits[-1][:9])]
            for step in steps(target.findings)
        ]
        return [literal(target.name), series(found, most=3) or STATES[target.verdict], *cells]

    rows = [row(target) for target in result.targets]
    rows += [[literal(name), state, *[""] * len(columns)] for name, state in pending.items()]
    baseline = next((change.before_target for change in measured if change.before_target), None)
    title: Line = ["From ", names.name(result.good), " to ", names.name(result.bad), ":"]
    if len({result.seen_from(target).good for target in result.targets}) > 1:
        title = ["From each target's own GOOD to ", names.name(result.bad), ":"]
    if baseline:
        title = ["Against ", literal(baseline), ":"]
    header: list[Line] = ["Target", "Result", *map(literal, columns)]
    return Grid(title, header, "ll" + "r" * len(columns), rows, Rank.CONCLUSION)


def _folded_target(result: Result, target: TargetResult) -> Folded:
    backing = (block for fold in details.folded(result, target) for block in fold.blocks)
    return Folded(f"Details of {safe_label(target.name)}", [*_evidence(result, target), *backing])


def _evidence(result: Result, target: TargetResult) -> list[Block]:
    swept = [sweep_summary(target.sweep, result)] if target.sweep else []
    looked = looking_back.summary(target.look_back, result) if target.look_back else []
    result = result.seen_from(target)
    ends = [*_ends(result, target), *reported.beside(result, target)]
    return [*_findings(result, target), *swept, *looked, *ends, *curves.plots(result, target)]


def _findings(result: Result, target: TargetResult) -> Iterator[Block]:
    found = steps(target.findings)
    cause, _, output = (target.error or "").strip().partition("\n")
    if cause and (found or target.verdict != "error"):
        yield Paragraph([strong("Failed:"), " ", cause])
    if output:
        yield Listing("", output)
    for step in found[:MAX_STEPS]:
        yield from step_blocks(step, Names(result), "", named_above=len(found) == 1)
    if found[MAX_STEPS:]:
        yield Paragraph(f"result.json has {plural(len(found) - MAX_STEPS, 'more step')}.")
    if target.remaining and (found or target.verdict != "inconclusive"):
        yield Paragraph(still_open(result, target))
    if target.stopped and not target.obstacle:
        yield Paragraph([target.stopped, " The rest may add a commit, or withdraw one." * bool(found)])
    if target.verdict == "gradual":
        yield from map(curves.bars, curves.plots(result, target)[:2])


def _ends(result: Result, target: TargetResult) -> Iterator[Block]:
    names = Names(result)
    if target.metrics:
        apart = f", {plural(result.commit_count, 'commit')} apart" if result.commit_count else ""
        title = (
            f"The two ends{' as published' * bool(target.releases)}{apart}:"
            if result.kind == "bisect"
            else ""
        )
        yield changes.table(title, sides(result, target), target.metrics, result)
    yield from kernels.blocks([target.explanation], names)
    if target.dips:
        dips: list[Line] = [
            [
                [literal(dip.metric), f" {changes.percent(dip.change)}, first seen at "],
                [names.name(dip.first_seen), " and gone by ", names.name(dip.gone_by), "."],
            ]
            for dip in target.dips
        ]
        yield Bullets("Changes on the way that did not last:", capped(dips, 5), Rank.EVIDENCE)


def _closing(result: Result) -> Iterator[Block]:
    notices = _once(
        result, [(line, t.name) for t in result.targets for line in (*caveats(result, t), *t.notices)]
    )
    if result.notices or notices:
        yield Bullets(
            strong("Notices"), capped([*dict.fromkeys(result.notices), *notices], 30), Rank.EVIDENCE
        )
    advise = checked.next_steps if result.kind == "check" else next_steps
    if advice := _once(result, [(line, t.name) for t in result.targets for line in advise(result, t)]):
        yield Bullets(strong("Next"), capped(advice))
    yield from releases.commands(result)
    if result.command:
        yield Listing(strong("Reproduce"), result.command, "sh", Rank.CONCLUSION)
    for workload in list(dict.fromkeys(t.workload for t in result.targets if t.workload))[:4]:
        users = [literal(target.name) for target in result.targets if target.workload == workload]
        where = [" on ", series(users, most=4)] if len(users) < len(result.targets) else ""
        yield Listing(["A full launch", where, " ran:"], workload, "sh")
    varied = [(_other_launches(each), t.name) for t in result.targets for each in t.other_arguments]
    if varied:
        yield Bullets("Some launches overrode these arguments:", capped(_once(result, varied), 8))


def _other_launches(other: OtherArguments) -> Line:
    confirming = f", {other.confirming} of them to confirm a step" if other.confirming else ""
    return [literal(other.args), f" in {plural(other.launches, 'launch')}{confirming}"]


def _once(result: Result, said: list[tuple[Line, str]]) -> list[Line]:
    """Each line once, with the targets that it is for unless that is all of them."""
    lines: dict[str, tuple[Line, dict[str, None]]] = {}
    for line, name in said:
        lines.setdefault(repr(line), (line, {}))[1][name] = None
    return [
        [[series(map(literal, names), most=4), ": "] if len(names) < len(result.targets) else "", line]
        for line, names in lines.values()
    ]
