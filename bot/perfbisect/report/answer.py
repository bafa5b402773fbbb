"""The one line that answers the question, for a whole run and for each target."""

from collections.abc import Iterable, Mapping, Sequence

from perfbisect.options import OPPOSITE
from perfbisect.report import changes
from perfbisect.report.caveats import leading_doubt, leads_with_slow_launches, slow_launches
from perfbisect.report.names import Names
from perfbisect.report.text import Line, literal, plural, series, strong
from perfbisect.result import Change, Finding, Result, TargetResult, Verdict

MAX_NAMED = 3
STATES: dict[Verdict, str] = {
    "culprit": "culprit found",
    "range": "a range of commits",
    "gradual": "gradual",
    "not_reproduced": "not reproduced",
    "inconclusive": "inconclusive",
    "error": "failed",
    "compared": "compared",
}

Findings = list[Finding]  # of one step, which is a commit or a range; one for each metric


def steps(findings: Iterable[Finding]) -> list[Findings]:
    by_commits: dict[tuple[str, ...], Findings] = {}
    for finding in findings:
        if finding.commits:
            by_commits.setdefault(_identity(finding), []).append(finding)
    return list(by_commits.values())


def _identity(finding: Finding) -> tuple[str, ...]:
    """A commit may make part of a step, and the packaging of its release the rest."""
    return *finding.commits, *["packaging"] * is_packaging([finding])


def is_packaging(step: Findings) -> bool:
    return bool(step[0].releases and step[0].releases.packaging)


def upstream_steps(step: Findings) -> list[Findings]:
    return steps(finding.upstream for finding in step if finding.upstream)


def names_a_commit(step: Findings) -> bool:
    return any(part[0].kind == "commit" for part in (step, *upstream_steps(step)))


def steps_across(result: Result) -> list[tuple[Findings, list[str]]]:
    """Each step as its first target found it, with the names of all the targets that did."""
    seen: dict[tuple[str, ...], tuple[Findings, list[str]]] = {}
    for target in result.targets:
        for step in steps(target.findings):
            seen.setdefault(_identity(step[0]), (step, []))[1].append(target.name)
    return list(seen.values())


def joint_answer(result: Result) -> Line:
    """For a run on several targets."""
    if found := steps_across(result):
        return _found(result, found, first_line=True)
    if not result.targets:
        return strong("No target has reported a result.")
    if compared := [target for target in result.targets if target.verdict == "compared"]:
        return _compared_targets(result, compared)
    by_state: dict[str, list[Line]] = {}
    for target in result.targets:
        by_state.setdefault(STATES[target.verdict] + _on_generated(target), []).append(literal(target.name))
    states = ([f"{state}: ", series(names, most=4)] for state, names in by_state.items())
    lead = "No commit is named" if result.kind == "bisect" else "No comparison finished"
    return [strong(lead), " (", series(states, "; "), ").", _where_ends_differ(result)]


def target_answer(result: Result, target: TargetResult, *, first_line: bool) -> Line:
    names = Names(result := result.seen_from(target))
    good, bad = names.name(result.good), names.name(result.bad)
    if found := steps(target.findings):
        return _found(result, [(step, []) for step in found], first_line=first_line)
    match target.verdict:
        case "not_reproduced":
            return _not_reproduced(result, target)
        case "gradual":
            gap = changes.phrase(sought(target.metrics, result) or target.metrics, result)
            step = f", but no step is seen to reach {result.min_effect * 100:g}%, so no commit is named."
            ends: Line = [good, " and ", bad, " differ", [" in ", gap] if gap else ""]
            return [strong("Gradual:"), " ", ends, step, _possible(target.largest_possible, "step")]
        case "error":
            cause = (target.error or "").strip().partition("\n")[0]
            return [strong("Failed:"), " ", cause or "no cause given."]
        case "compared":
            return [_compared(result, target), _doubt(result, target)]
        case _ if result.kind == "compare":
            gap = changes.so_far(target.metrics, result)
            return [strong("Inconclusive:"), " the comparison did not finish.", gap]
        case _ if target.look_back and not target.look_back.good:
            return [strong("Inconclusive:"), " no older commit has differed from ", bad, " yet."]
        case _ if target.obstacle:
            return [strong("Inconclusive:"), " ", target.stopped or "", " ", still_open(result, target)]
        case _:
            where = [" ", still_open(result, target)] if target.remaining else ""
            return [strong("Inconclusive:"), " no commit is named yet.", where]


def _not_reproduced(result: Result, target: TargetResult) -> Line:
    names = Names(result)
    good, bad = names.name(result.good), names.name(result.bad)
    lead = strong(f"Not reproduced{_on_generated(target)}:")
    same_way = sought(target.metrics, result)
    other_way = contrary(target.metrics, result)
    # With --metric, the table has rows that were not searched.
    searched = target.largest_possible.keys()
    unsearched = [each for each in same_way if each.metric not in searched]
    where: Line = [" in ", series(map(literal, searched), most=3)] if unsearched and searched else ""
    claim: Line = [bad, f" is not measurably {result.find} than ", good, where, " here."]
    if target.look_back and not target.look_back.good:
        tried = plural(sum(not each.skipped for each in target.look_back.tried), "older commit")
        claim = [
            bad,
            f" is not measurably {result.find} than any of {tried}",
            where,
            " here, back to ",
            good,
            ".",
        ]
    if target.variation and same_way:
        claim = [good, " and ", bad, " differ by no more than builds of harmless commits do."]
    elif same_way:
        claim = [
            claim,
            f" Not confirmed, but measured {result.find}: ",
            changes.phrase(same_way, result),
            ".",
        ]
    if other_way:
        claim = [claim, f" It is {OPPOSITE[result.find]}: ", changes.phrase(other_way, result), "."]
    if target.slow_launches and leads_with_slow_launches(result, target):
        return [lead, " a usual launch of ", claim, " ", slow_launches(target.slow_launches, result)]
    settled = {each.metric for each in other_way}
    bounds = {metric: bound for metric, bound in target.largest_possible.items() if metric not in settled}
    return [lead, " ", claim, _doubt(result, target), _possible(bounds)]


def _doubt(result: Result, target: TargetResult) -> Line:
    doubt = leading_doubt(result, target)
    return [" ", doubt.summary] if doubt else ""


def _largest_move(result: Result, targets: Sequence[TargetResult]) -> tuple[Change, TargetResult] | None:
    moves = [(c, target) for target in targets for c in target.metrics if changes.moved(c, result)]
    return max(moves, key=lambda move: changes.size(move[0]), default=None)


def _where_ends_differ(result: Result) -> Line:
    move = _largest_move(result, result.targets)
    if not move:
        return ""
    change, target = move
    return [" The ends differ most on ", literal(target.name), ": ", changes.phrase([change], result), "."]


def still_open(result: Result, target: TargetResult) -> Line:
    names = Names(result)
    spans = ((names.name(span.good), " and ", names.name(span.bad)) for span in target.remaining)
    return ["Still open: between ", series(spans, "; between ", 5), "."]


def sought(measured: Sequence[Change], result: Result) -> list[Change]:
    """Those that moved in the direction that the run looks for."""
    return [c for c in measured if changes.moved(c, result) and changes.worse(c) == (result.find == "slower")]


def contrary(measured: Sequence[Change], result: Result) -> list[Change]:
    """Those that moved the other way."""
    same_way = sought(measured, result)
    return [change for change in measured if changes.moved(change, result) and change not in same_way]


def identify(step: Findings, names: Names, *, link: bool) -> Line:
    """Who did it: a commit, a range, or a merge through a commit of llama.cpp."""
    first = step[0]
    through = [] if names.upstream else upstream_steps(step)
    who: Line
    if first.releases and is_packaging(step):
        good, bad = names.name(first.releases.good), names.name(first.releases.bad)
        who = ["how release ", bad, " was built, against ", good]
    elif first.kind == "commit":
        who = ["merge " if through else "", names.culprit(first.commits[0], link_pull_request=link)]
    else:
        ends = [names.both(first.commits[0]), " to ", names.both(first.commits[-1])]
        who = [f"one of {plural(len(first.commits), 'commit')}, ", ends]
    merged = Names(names.result, upstream=True)
    inner = (("commit " * (s[0].kind == "commit"), identify(s, merged, link=link)) for s in through)
    return (who, ", through llama.cpp ", series(inner, " and ", MAX_NAMED)) if through else who


def sides(result: Result, target: TargetResult) -> tuple[Line, Line]:
    """What `before` and `after` of the target's own metrics stand for."""
    if target.before_target:
        return literal(target.before_target), literal(target.name)
    return Names(result).name(result.good), Names(result).name(result.bad)


def _found(result: Result, found: list[tuple[Findings, list[str]]], *, first_line: bool) -> Line:
    found = sorted(found, key=lambda entry: not names_a_commit(entry[0]))
    named = sum(names_a_commit(step) for step, _ in found)
    noun = "culprit" if result.find == "slower" else "speed-up"
    if not named:
        lead = "Packaging" if all(is_packaging(step) for step, _ in found) else "No single commit"
    elif len(found) == 1:
        lead = noun.capitalize()
    else:
        lead = plural(len(found), noun if named == len(found) else "step")
    linked: set[str] = set()
    parts: list[Line] = []
    for step, targets in found:
        # Two merges, or a merge and a range, may lead to one upstream commit.
        commits = {part[0].commits[0] for part in (step, *upstream_steps(step))}
        who = identify(step, Names(result), link=first_line and not commits & linked)
        linked |= commits
        where: Line = [" on ", literal(targets[0])] if targets else ""
        also = [", also found on ", series(map(literal, targets[1:]), most=4)] if targets[1:] else ""
        comma = "," if step[0].kind == "range" or upstream_steps(step) else ""
        parts.append([who, f"{comma} changed ", changes.phrase(step, result), where, also])
    return [strong(f"{lead}:"), " ", series(parts, "; ", MAX_NAMED), "."]


def _on_generated(target: TargetResult) -> str:
    if target.verdict != "not_reproduced" or not (model := target.model):
        return ""
    return " on a twin" if model.twin else " on the generated model" * model.generated


def _possible(largest: Mapping[str, float], what: str = "change") -> Line:
    bounds = sorted(largest.items(), key=lambda bound: -abs(bound[1]))
    listed = series(([literal(metric), f" {changes.percent(bound)}"] for metric, bound in bounds), most=3)
    return [f" The largest {what} still possible: ", listed, "."] if bounds else ""


def _compared(result: Result, target: TargetResult) -> Line:
    before, after = sides(result, target)
    across = target.before_target and result.good == result.bad
    pair: Line = [after, " against ", before, [" at ", Names(result).name(result.bad)] if across else ""]
    differing = [change for change in target.metrics if changes.moved(change, result)]
    if not target.metrics:
        return [strong("Nothing to compare:"), " no metric was measured on both sides."]
    if not differing and target.doubts:
        return [strong("Compared:"), " ", pair, ". Their usual figures show no clear difference."]
    if not differing and target.stopped:
        return [strong("No clear difference so far:"), " ", pair, "."]
    if not differing:
        return [strong("No clear difference:"), " ", pair, "."]
    cells = {change.setting for change in target.metrics}
    if len(cells) == 1:
        return [strong("Compared:"), " ", pair, ", ", changes.phrase(differing, result), "."]
    # A gap that is a loss matters more than a gain in another cell.
    gap = [change for change in differing if changes.worse(change)] or differing
    with_gap = {change.setting or "" for change in gap}
    shared = changes.shared_parts(sorted(with_gap), r" (?=--?[a-z])")
    everywhere = changes.shared_parts((cell or "" for cell in cells), r" (?=--?[a-z])")
    telling = " ".join(part for part in shared if part not in everywhere)
    largest = changes.largest_first(gap)[0]
    return [
        [strong("Compared:"), " ", pair, f" is {'worse' if changes.worse(largest) else 'better'}"],
        f" in {len(with_gap)} of {len(cells)} settings",
        [", all with ", literal(telling)] if telling and len(with_gap) > 1 else "",
        [". The gap is largest ", "with " * bool(largest.setting), changes.setting_of(largest), ": "],
        [changes.phrase([largest], result), "."],
    ]


def _compared_targets(result: Result, compared: Sequence[TargetResult]) -> Line:
    move = _largest_move(result, compared)
    doubts = [[" On ", literal(t.name), ":", _doubt(result, t)] for t in compared if t.doubts][:1]
    if not move and doubts:
        return [strong("Compared:"), " the usual figures show no clear difference.", doubts]
    if not move:
        quiet = series((literal(target.name) for target in compared), most=4)
        if any(target.stopped for target in compared):
            return [strong("No clear difference so far"), " on ", quiet, "."]
        return [strong("No clear difference"), " on ", quiet, "."]
    change, target = move
    where: Line = [literal(target.name), [" with ", literal(change.setting)] if change.setting else ""]
    largest = changes.phrase([change], result)
    return [strong("Compared:"), " the largest change is on ", where, ", ", largest, ".", doubts]
