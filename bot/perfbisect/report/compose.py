"""Put a result together as one document, in the order that every format shares."""

from collections.abc import Iterator, Mapping, Sequence

from perfbisect.quantities import plural
from perfbisect.report.advice import commands_for_other_machines, search_advice
from perfbisect.report.answer import (
    VERDICT_WORDS,
    answer_tells_of_slow_launches,
    doubt_in_answer,
    group_into_steps,
    joint_answer,
    side_names,
    slow_launches_sentence,
    steps_across,
    still_open,
    target_answer,
)
from perfbisect.report.cheaper import cheaper_summary
from perfbisect.report.check_report import check_advice, check_answer, check_evidence, doubt_in_check_answer
from perfbisect.report.details import folded_details, look_back_summary, measured_on, sweep_summary
from perfbisect.report.document import (
    Block,
    Bullets,
    Folded,
    Grid,
    Listing,
    Paragraph,
    Rank,
    TextLine,
    capped,
    group_by_line,
    literal,
    safe_label,
    series,
    strong,
)
from perfbisect.report.findings import profile_blocks, step_blocks
from perfbisect.report.leeway import leeway_notice
from perfbisect.report.phrases import (
    CommitNames,
    changes_table,
    figure,
    percent,
    relative_size,
    size_and_excuse,
    split_error,
)
from perfbisect.report.plots import bar_table, plots_of
from perfbisect.report.suspects import suspect_blocks
from perfbisect.report.symptoms import caveats, ends_evidence
from perfbisect.report.watch_report import headline, no_news_answer, trouble_blocks, untold_news
from perfbisect.result import Dismissed, Reported, Result, TargetResult, largest_first, unnamed

_MAX_STEPS = 10
_MAX_METRIC_COLUMNS = 5
_MAX_REPORTED_ROWS = 20
_MAX_WORKLOADS = 4
_STOPPED_AT_FIRST = "No further step was sought, nor a later commit that makes up for this one."


def compose(result: Result, pending: Mapping[str, str] = {}) -> list[Block]:
    """Return the blocks of a report. `pending` gives the state of each target that has no result yet."""
    if result.kind == "check":
        return list(_check(result, pending))
    if result.kind == "watch":
        return list(_watch(result)) or [Paragraph(no_news_answer(result), Rank.ANSWER)]
    if len(result.targets) == 1 and not pending:
        return list(_one_target(result, result.targets[0]))
    return list(_several_targets(result, pending))


def _one_target(result: Result, target: TargetResult) -> Iterator[Block]:
    yield Paragraph(target_answer(result, target, link_pull_requests=True), Rank.ANSWER)
    yield from measured_on([target], name_targets=False)
    yield from _evidence(result, target)
    yield from _closing(result)
    yield from folded_details(result, target)


def _several_targets(result: Result, pending: Mapping[str, str]) -> Iterator[Block]:
    """Yield each step once, and a line for each target that has none. The rest is folded."""
    yield Paragraph(joint_answer(result), Rank.ANSWER)
    yield from measured_on(result.targets, name_targets=True)
    yield _overview(result, pending)

    steps = steps_across(result)
    for step, targets in steps[:_MAX_STEPS]:
        lead: TextLine = ["On ", literal(targets[0]), ", "]
        yield from step_blocks(step, CommitNames(result), lead, is_named_above=len(steps) == 1)
    yield from _other_outcomes(result)
    for target in result.targets:
        plots = plots_of(result, target) if target.findings else []
        if plots:
            yield plots[0]
            break

    yield from _closing(result)
    for target in result.targets:
        blocks = list(_evidence(result, target))
        for section in folded_details(result, target):
            blocks += section.blocks
        yield Folded(f"Details of {safe_label(target.name)}", blocks)


def _check(result: Result, pending: Mapping[str, str]) -> Iterator[Block]:
    yield Paragraph(check_answer(result, is_complete=not pending), Rank.ANSWER)
    if result.good == result.bad:
        yield from map(Paragraph, result.notices)
        yield Paragraph(["To check that commit itself, add ", literal(f"--base {result.bad[:9]}~1"), "."])
        return
    has_several_targets = len(result.targets) + len(pending) > 1
    yield from measured_on(result.targets, name_targets=has_several_targets)
    for target in result.targets:
        yield from check_evidence(result, target, name_target=has_several_targets)
    for name, state in pending.items():
        yield Paragraph([literal(name), f": {state}."])
    yield from _closing(result)
    for target in result.targets:
        yield from folded_details(result, target)


def _watch(result: Result) -> Iterator[Block]:
    yield from trouble_blocks(result)
    for news in untold_news(result):
        target = news.result.targets[0]
        yield Paragraph(headline(news), Rank.ANSWER)
        yield from measured_on(news.result.targets, name_targets=False)
        if news.kind in ("slowdown", "slide", "failure"):
            yield from _evidence(news.result, target)
            yield from _closing(news.result)
        else:
            yield from map(Paragraph, target.notices)


def _overview(result: Result, pending: Mapping[str, str]) -> Grid:
    """Return a row for each target, since one commit often slows one GPU and speeds up another."""
    changes = [change for target in result.targets for change in target.metrics]
    metrics = list(dict.fromkeys(change.metric for change in changes))
    if len(metrics) > _MAX_METRIC_COLUMNS:
        metrics = list(dict.fromkeys(change.metric for change in largest_first(changes)))[
            :_MAX_METRIC_COLUMNS
        ]

    rows = [_overview_row(result, target, metrics) for target in result.targets]
    empty_cells = ["" for _ in metrics]
    for name, state in pending.items():
        rows.append([literal(name), state, *empty_cells])

    names = CommitNames(result)
    baselines = [target.before_target for target in result.targets if target.before_target]
    title: TextLine
    if baselines:
        title = ["Against ", literal(baselines[0]), ":"]
    elif len({result.seen_from(target).good for target in result.targets}) > 1:
        title = ["From each target's own GOOD to ", names.name(result.bad), ":"]
    else:
        title = ["From ", names.name(result.good), " to ", names.name(result.bad), ":"]
    header: list[TextLine] = ["Target", "Result", *map(literal, metrics)]
    return Grid(title, header, "ll" + "r" * len(metrics), rows, Rank.CONCLUSION)


def _overview_row(result: Result, target: TargetResult, metrics: Sequence[str]) -> list[TextLine]:
    found: list[TextLine] = []
    for step in group_into_steps(target.findings):
        commit = literal(step[0].commits[-1][:9])
        found.append(["range to ", commit] if step[0].kind == "range" else commit)
    # A sweep has a change of each metric in each cell, of which the largest is shown.
    largest: dict[str, TextLine] = {}
    for change in largest_first(target.metrics):
        largest.setdefault(change.metric, size_and_excuse(change, result))
    outcome = series(found, most=3) if found else VERDICT_WORDS[target.verdict]
    return [literal(target.name), outcome, *(largest.get(metric, "") for metric in metrics)]


def _other_outcomes(result: Result) -> Iterator[Block]:
    """Yield the answers of the targets that found no step, and the open spans of those that found one."""
    lines: list[TextLine] = []
    for target in result.targets:
        if not target.findings:
            lines.append(
                [literal(target.name), ": ", target_answer(result, target, link_pull_requests=False)]
            )
    for target in result.targets:
        if target.findings and unnamed(target.remaining, target.findings):
            lines.append([literal(target.name), ": ", still_open(result, target)])
    if lines:
        yield Bullets(strong("By target"), capped(lines, 20))
    for target in result.targets:
        yield from suspect_blocks(result, target, [" on ", literal(target.name)])
    if any(target.stopped_at_first for target in result.targets):
        yield Paragraph(_STOPPED_AT_FIRST)


def _evidence(result: Result, target: TargetResult) -> Iterator[Block]:
    """Yield what one target of a bisect or a comparison found and measured."""
    result = result.seen_from(target)
    yield from _search_outcome(result, target)
    if result.seeks_symptom:
        yield from ends_evidence(result, target)
    if target.sweep:
        yield sweep_summary(target.sweep, result)
    if target.cheaper:
        yield cheaper_summary(target.cheaper)
    if target.look_back:
        yield from look_back_summary(target.look_back, result)
    if target.metrics:
        yield changes_table(_ends_title(result, target), side_names(result, target), target.metrics, result)
    yield from profile_blocks([target.explanation], CommitNames(result))
    if target.dips:
        yield _dips(target, CommitNames(result))
    if result.reported:
        yield _beside_the_bug_report(result.reported, target)
    yield from plots_of(result, target)


def _search_outcome(result: Result, target: TargetResult) -> Iterator[Block]:
    """Yield a target's steps, and how its search ended unless its answer has said that."""
    steps = group_into_steps(target.findings)
    cause, output = split_error(target)
    if cause and (steps or target.verdict != "error"):
        yield Paragraph([strong("Failed:"), " ", cause])
    if output:
        yield Listing("", output)
    for step in steps[:_MAX_STEPS]:
        yield from step_blocks(step, CommitNames(result), "", is_named_above=len(steps) == 1)
    if len(steps) > _MAX_STEPS:
        yield Paragraph(f"result.json has {plural(len(steps) - _MAX_STEPS, 'more step')}.")
    if unnamed(target.remaining, target.findings) and (steps or target.verdict != "inconclusive"):
        yield Paragraph(still_open(result, target))
    yield from suspect_blocks(result, target, "")
    if target.stopped and not target.obstacle:
        line = [target.stopped]
        if steps:
            line.append(" The rest may add a commit, or withdraw one.")
        yield Paragraph(line)
    if target.stopped_at_first:
        yield Paragraph(_STOPPED_AT_FIRST)
    if target.verdict == "gradual":
        yield from map(bar_table, plots_of(result, target)[:2])


def _ends_title(result: Result, target: TargetResult) -> str:
    if result.kind != "bisect":
        return ""
    title = "The two ends"
    if target.releases:
        title += " as published"
    if result.commit_count:
        title += f", {plural(result.commit_count, 'commit')} apart"
    return f"{title}:"


def _dips(target: TargetResult, names: CommitNames) -> Bullets:
    lines: list[TextLine] = []
    for dip in target.dips:
        change: TextLine = [literal(dip.metric), f" {relative_size(dip.metric, dip.change, target)}"]
        first_seen = names.name(dip.first_seen)
        lines.append([change, ", first seen at ", first_seen, " and gone by ", names.name(dip.gone_by), "."])
    return Bullets("Changes on the way that did not last:", capped(lines, 5), Rank.EVIDENCE)


def _beside_the_bug_report(reported: Sequence[Reported], target: TargetResult) -> Grid:
    rows: list[list[TextLine]] = []
    for theirs in reported[:_MAX_REPORTED_ROWS]:
        # Some benchmarks name only the phase, such as "tg" for our "tg128".
        ours = [change for change in target.metrics if theirs.metric in (change.metric, change.metric[:2])]
        here = _figures_and_change(ours[0].before, ours[0].after) if ours else ["not measured", ""]
        rows.append([literal(theirs.metric), *_figures_and_change(theirs.before, theirs.after), *here])
    header = ["Test", "Reported, t/s", "Change", "Here, t/s", "Change"]
    return Grid("The bug report's figures, and those of the two ends here:", header, "lrrrr", rows)


def _figures_and_change(before: float | None, after: float | None) -> list[str]:
    figures = ["?" if value is None else figure(value) for value in (before, after)]
    change = percent(after / before - 1) if before and after else ""
    return [" → ".join(figures), change]


def _closing(result: Result) -> Iterator[Block]:
    """Yield what holds for the whole run: its notices, its advice, and the commands to repeat it."""
    advise = check_advice if result.kind == "check" else search_advice
    notices: list[tuple[TextLine, str]] = []
    advice: list[tuple[TextLine, str]] = []
    for target in result.targets:
        notices += [(line, target.name) for line in (*_caveats(result, target), *target.notices)]
        advice += [(line, target.name) for line in advise(result, target)]

    all_notices = [
        *dict.fromkeys(result.notices),
        *leeway_notice(result),
        *_once_with_targets(notices, result),
    ]
    if all_notices:
        yield Bullets(strong("Notices"), capped(all_notices, 30), Rank.EVIDENCE)
    if advice:
        yield Bullets(strong("Next"), capped(_once_with_targets(advice, result)))
    yield from commands_for_other_machines(result)
    if result.command:
        yield Listing(strong("Reproduce"), result.command, "sh", Rank.CONCLUSION)
    yield from _launch_commands(result)


def _launch_commands(result: Result) -> Iterator[Block]:
    workloads = dict.fromkeys(target.workload for target in result.targets if target.workload)
    for workload in list(workloads)[:_MAX_WORKLOADS]:
        title: list[TextLine] = ["A full launch"]
        targets = [literal(target.name) for target in result.targets if target.workload == workload]
        if len(targets) < len(result.targets):
            title += [" on ", series(targets, most=4)]
        yield Listing([title, " ran:"], workload, "sh")

    overrides: list[tuple[TextLine, str]] = []
    for target in result.targets:
        for other in target.other_arguments:
            count = f" in {plural(other.launches, 'launch')}"
            if other.confirming:
                count += f", {other.confirming} of them to confirm a step"
            overrides.append(([literal(other.args), count], target.name))
    if overrides:
        yield Bullets(
            "Some launches overrode these arguments:", capped(_once_with_targets(overrides, result), 8)
        )


def _once_with_targets(named_lines: Sequence[tuple[TextLine, str]], result: Result) -> list[TextLine]:
    """Return each line once, led by the targets that it is for unless that is all of them."""
    lines = []
    for line, targets in group_by_line(named_lines):
        if len(targets) < len(result.targets):
            line = [series(map(literal, targets), most=4), ": ", line]
        lines.append(line)
    return lines


def _caveats(result: Result, target: TargetResult) -> Iterator[TextLine]:
    """Yield what a target saw and does not blame: luck, withdrawn steps, doubts and slow launches."""
    names = CommitNames(result)
    yield from caveats(target)
    yield from _layout_luck(target, names)
    for withdrawn in _dismissed_commits(target, "revert"):
        size = relative_size(withdrawn.metric, withdrawn.change, target)
        yield [
            [names.name(withdrawn.commit), " changed ", literal(withdrawn.metric)],
            f" by {size}, but is withdrawn: reverting it on BAD recovers nothing.",
        ]
    yield from _pooled_commits(target, names)

    stated = doubt_in_check_answer(target) if result.kind == "check" else doubt_in_answer(result, target)
    yield from (doubt.summary for doubt in target.doubts if doubt is not stated)

    slow = target.slow_launches
    is_a_doubt = any(doubt.kind == "slow_launches" for doubt in target.doubts)
    if slow and not is_a_doubt and not answer_tells_of_slow_launches(result, target):
        line = [slow_launches_sentence(slow, result)]
        if not slow.beyond_chance:
            line.append(" That may be chance.")
        yield line


def _layout_luck(target: TargetResult, names: CommitNames) -> Iterator[TextLine]:
    lucky = _dismissed_commits(target, "luck")
    if target.variation:
        metric, spread = max(target.variation.items(), key=lambda item: item[1])
        line: list[TextLine] = [
            f"Builds of harmless commits vary by about ±{spread:.1%} (one standard deviation) in ",
            literal(metric),
            ", as code layout alone can make them.",
        ]
        if lucky:
            changes: list[TextLine] = [
                [names.name(each.commit), f" {percent(each.change)}"] for each in lucky
            ]
            line += [" Within that, and so not named: ", series(changes, most=5), "."]
        yield line
    elif lucky:
        commits = series((names.name(each.commit) for each in lucky), most=5)
        yield ["Not named, as its change does not stand out from the other builds: ", commits, "."]


def _dismissed_commits(target: TargetResult, reason: str) -> list[Dismissed]:
    """Return the largest dismissed change of each commit that no finding blames, the largest first."""
    blamed = {finding.commits[-1] for finding in target.findings if finding.commits}
    largest: dict[str, Dismissed] = {}
    for dismissed in sorted(target.dismissed, key=lambda each: -abs(each.change)):
        if dismissed.reason == reason and dismissed.commit not in blamed:
            largest.setdefault(dismissed.commit, dismissed)
    return list(largest.values())


def _pooled_commits(target: TargetResult, names: CommitNames) -> Iterator[TextLine]:
    probes = list(target.probes)
    if target.releases:
        probes += target.releases.source_probes
    pools: dict[str, list[str]] = {}
    for probe in probes:
        if probe.same_build_as:
            pools.setdefault(probe.same_build_as, [probe.same_build_as]).append(probe.commit)
    if pools:
        equations = [series(map(names.name, commits), " = ", 4) for commits in pools.values()]
        yield [
            "Commits that build the same program were pooled, so they share their launches: ",
            series(equations, "; ", 4),
            ".",
        ]
