"""What was seen and is not named: luck, withdrawn steps, slow launches and doubts."""

from collections.abc import Iterator

from perfbisect.report import changes
from perfbisect.report.names import Names
from perfbisect.report.text import Line, literal, series
from perfbisect.result import Dismissed, Doubt, Result, SlowLaunches, TargetResult

_SIDES = {"compare": ("the first side", "the second"), "check": ("the base", "the change")}


def caveats(result: Result, target: TargetResult) -> Iterator[Line]:
    names, lucky = Names(result), _largest_of_each_commit(target, "luck")
    if target.variation:
        metric, spread = max(target.variation.items(), key=lambda item: item[1])
        within: list[Line] = [[names.name(each.commit), f" {changes.percent(each.change)}"] for each in lucky]
        yield [
            f"Builds of harmless commits vary by about ±{spread:.1%} (one standard deviation) in ",
            [literal(metric), ", as code layout alone can make them."],
            [" Within that, and so not named: ", series(within, most=5), "."] if within else "",
        ]
    elif lucky:
        listed = series((names.name(each.commit) for each in lucky), most=5)
        yield ["Not named, as its change does not stand out from the other builds: ", listed, "."]
    for each in _largest_of_each_commit(target, "revert"):
        yield [
            [
                names.name(each.commit),
                " changed ",
                literal(each.metric),
                f" by {changes.percent(each.change)}",
            ],
            ", but is withdrawn: reverting it on BAD recovers nothing.",
        ]
    yield from _pooled(target, names)
    yield from (doubt.summary for doubt in target.doubts if doubt is not leading_doubt(result, target))
    is_told = leads_with_slow_launches(result, target) or "slow_launches" in {x.kind for x in target.doubts}
    if (slow := target.slow_launches) and not is_told:
        yield [slow_launches(slow, result), "" if slow.beyond_chance else " That may be chance."]


def leading_doubt(result: Result, target: TargetResult) -> Doubt | None:
    """Return the one that the target's answer states."""
    if result.kind == "check":
        is_stated = not (target.findings or target.output_differs)
        return next((x for x in target.doubts if is_stated and x.summary == target.stopped), None)
    if target.verdict not in ("not_reproduced", "compared") or leads_with_slow_launches(result, target):
        return None
    return next(iter(target.doubts), None)


def leads_with_slow_launches(result: Result, target: TargetResult) -> bool:
    slow = target.slow_launches
    return bool(
        slow and slow.beyond_chance and result.kind == "bisect" and target.verdict == "not_reproduced"
    )


def slow_launches(slow: SlowLaunches, result: Result) -> Line:
    good, bad = _SIDES.get(result.kind, ("GOOD", "BAD"))
    return [
        ["Some launches were slow (", literal(slow.metric), f" {changes.percent(slow.change)}): "],
        f"{slow.good[0]} of {slow.good[1]} at {good}, {slow.bad[0]} of {slow.bad[1]} at {bad}.",
    ]


def _pooled(target: TargetResult, names: Names) -> Iterator[Line]:
    groups: dict[str, list[str]] = {}
    for probe in (*target.probes, *(target.releases.source_probes if target.releases else ())):
        if first := probe.same_build_as:
            groups.setdefault(first, [first]).append(probe.commit)
    if groups:
        listed = series((series(map(names.name, each), " = ", 4) for each in groups.values()), "; ", 4)
        yield [
            "Commits that build the same program were pooled, so they share launches and a speed: ",
            listed,
            ".",
        ]


def _largest_of_each_commit(target: TargetResult, reason: str) -> list[Dismissed]:
    named = {finding.commits[-1] for finding in target.findings if finding.commits}
    own = (each for each in target.dismissed if each.reason == reason and each.commit not in named)
    return list({each.commit: each for each in sorted(own, key=lambda each: abs(each.change))}.values())[::-1]
