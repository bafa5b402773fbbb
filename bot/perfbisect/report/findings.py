"""The evidence for one step, and what was learned about it."""

from collections.abc import Iterator

from perfbisect.report import changes, kernels, releases
from perfbisect.report.answer import Findings, identify, upstream_steps
from perfbisect.report.document import Block, Bullets, Folded, Listing, Paragraph, Rank
from perfbisect.report.names import Names
from perfbisect.report.text import Line, capped, literal, plural, series, strong
from perfbisect.result import Change, Check, Explanation, Remedy

MAX_HUNKS = 10


def step_blocks(step: Findings, names: Names, lead: Line, *, named_above: bool) -> Iterator[Block]:
    first, result = step[0], names.result
    last = first.commits[-1]
    if first.kind == "commit":
        who = literal(last[:9]) if named_above else identify(step, names, link=False)
        date = names.commit(last).date[:10]
        yield Paragraph([lead, who, f" ({date})" if date else "", names.subject(last)])
    elif first.releases and not first.releases.from_source:
        yield releases.candidates(first, names, lead)
    else:
        title = [
            lead,
            "the step" if lead else "The step",
            " is in one of these. Only the last could be measured:",
        ]
        listed: list[Line] = [[names.both(sha), names.subject(sha)] for sha in first.commits]
        yield Bullets(title, [*capped(listed[:-1]), listed[-1]])

    # The confirming launches are the better estimate, where a metric has both.
    measured: dict[str, Change] = {change.metric: change for finding in step for change in finding.metrics}
    measured |= {finding.metric: finding for finding in step}
    before = [
        "Parent " if first.kind == "commit" else "Before ",
        names.name(first.parent) if first.parent else "",
    ]
    after = ["Commit " if first.kind == "commit" else "After ", names.name(last)]
    yield changes.table(releases.table_title(first), (before, after), list(measured.values()), result)

    yield from learned(step, names)
    for inner in [] if names.upstream else upstream_steps(step):
        lead = (strong("In llama.cpp"), ", ")
        yield from step_blocks(inner, Names(result, upstream=True), lead, named_above=True)


def learned(step: Findings, names: Names) -> Iterator[Block]:
    yield from kernels.blocks([finding.explanation for finding in step], names)
    if facts := list(_facts(step, names)):
        yield Bullets("", capped(facts, 20))
    for explanation in explanations(step):
        yield from _lines(explanation, step[0].commits[-1], names)


def explanations(step: Findings) -> list[Explanation]:
    """What --explain found. The metrics of one step often share it."""
    own = (f.explanation.model_copy(update={"profile": None, "kernels": []}) for f in step if f.explanation)
    return list({repr(each): each for each in own if each != Explanation()}.values())[:3]


def _facts(step: Findings, names: Names) -> Iterator[Line]:
    first, result = step[0], names.result
    if not names.upstream and result.kind != "check":
        yield _share(step)
    yield from releases.facts(step, names)
    if first.merges:
        yield ["It came in with merge ", series(map(names.both, first.merges), ", through ", 4), "."]
    if landing := first.first_landing:
        yield ["It lands again what first landed in ", names.both(landing), names.subject(landing), "."]
    if first.unmeasured_rewrites:
        later = series(map(names.both, first.unmeasured_rewrites))
        yield [
            "Later commits rewrite its lines and were not measured, so its step may not last: ",
            later,
            ".",
        ]
    if first.revert_failed:
        yield (
            "It cannot be reverted on BAD, so it is not proven that its step still counts there: between two "
            "later probes, one commit could have fixed it and another made one as large."
        )

    tried: dict[tuple[str, str], list[tuple[str, Remedy]]] = {}
    for finding in step:
        for remedy in finding.remedies:
            tried.setdefault((remedy.setting, remedy.args), []).append((finding.metric, remedy))
    yield from (_remedy(outcomes, len(step) > 1) for outcomes in tried.values())

    others = {name: measured for finding in step for name, measured in finding.other_targets.items()}
    for name, measured in others.items():
        yield ["On ", literal(name), ": ", changes.brief(measured, result) or "not measured", "."]
    yield from dict.fromkeys(note for finding in step for note in finding.notes)

    checks: dict[str, Line] = {}
    for found in explanations(step):
        for check in filter(None, (found.same_output, found.revert, found.tip, found.lines)):
            alarming = check is found.same_output and check.status == "no"
            told = _check(check, names, is_tip=check is found.tip)
            checks[check.summary] = [(strong("Warning:"), " ") if alarming else "", told]
    yield from checks.values()


def _share(step: Findings) -> Line:
    if len(step) > 3:
        shares = sorted(finding.share for finding in step)
        spread = dict.fromkeys(f"{share:.0%}" for share in (shares[0], shares[-1]))
        return f"It explains {' to '.join(spread)} of the gap in each of these metrics."
    parts = ((f"{finding.share:.0%} of the gap in ", literal(finding.metric)) for finding in step)
    return ["It explains ", series(parts), "."]


def _remedy(outcomes: list[tuple[str, Remedy]], name_metrics: bool) -> Line:
    remedy = outcomes[0][1]
    moved: Line = [" is new, at ", literal(remedy.now)]
    if remedy.was is not None:
        moved = [" moved from ", literal(remedy.was), " to ", literal(remedy.now)]
    recovered: list[Line] = [
        [strong(f"{max(tried.recovers, 0):.0%}"), [" of ", literal(metric)] if name_metrics else ""]
        for metric, tried in outcomes
        if tried.recovers is not None
    ]
    effect = [" recovers ", series(recovered, most=3)] if recovered else " did not run"
    return [literal(remedy.args), effect, ": the default of ", literal(remedy.setting), moved, "."]


def _check(check: Check, names: Names, *, is_tip: bool) -> Line:
    """The summary, and the figures behind it unless it gives its own."""
    figures: list[Line] = []
    if check.measured:
        figures.append([changes.brief([check.measured], names.result), " against the parent" * is_tip])
    if check.recovers is not None:
        figures.append(f"{check.recovers:.0%} of the step")
    if not figures or "%" in check.summary:
        return check.summary
    return [check.summary.removesuffix("."), ": ", series(figures), "."]


def _lines(explanation: Explanation, sha: str, names: Names) -> Iterator[Block]:
    hunks = explanation.hunks
    if not explanation.has_lines:
        return
    title: Line = [
        "The lines that carry the step",
        [" (", literal(explanation.patch), " undoes only these)"] if explanation.patch else "",
        ":",
    ]
    yield Bullets(title, capped([names.hunk(sha, hunk) for hunk in hunks], MAX_HUNKS), Rank.EVIDENCE)
    diffs = [Listing(literal(hunk.path), hunk.diff, "diff") for hunk in hunks[:MAX_HUNKS] if hunk.diff]
    if diffs:
        some = f"{len(diffs)} of the " * (len(diffs) < len(hunks))
        yield Folded(f"The diff of {some}{plural(len(hunks), 'hunk')}", diffs)
