"""What to do next."""

import shlex
from collections.abc import Iterator

from perfbisect.options import OPPOSITE
from perfbisect.report import changes
from perfbisect.report.answer import Findings, contrary, sought, steps, upstream_steps
from perfbisect.report.escape import one_line
from perfbisect.report.findings import explanations
from perfbisect.report.models import options_of
from perfbisect.report.names import Names
from perfbisect.report.text import Fragment, Line, literal
from perfbisect.result import DoubtKind, Result, SweepCell, TargetResult

WORTH_USING = 0.5  # the part of a step that a setting must bring back to be advised
_MOST_GAPS = 2
_LONGEST_COMMAND = 2000
_AROUND = {
    "digits": "Have the benchmark print more digits, or give it more work if it prints a time.",
    "variation": "Build with `-falign-functions=64 -falign-loops=64`, which evens out code layout.",
    "masked": "Give `--patch FILE` with a revert of the withdrawn commit, to find the later one.",
    "unreleased": "Leave out `--releases`, to search those commits from source.",
}
_AGAINST_DOUBT: dict[DoubtKind, str] = {
    "huge_gap": "If both sides do the same work and print the same unit, add `--allow-huge-gap`.",
    "failures": "Launch the workload repeatedly by hand, to see why it fails.",
    "lost_rows": "Have both sides print the same rows, or judge one that they share with `--metric`.",
    "from_zero": "If that rise is meant, judge another row with `--metric`.",
    "slow_launches": (
        "To bisect slow launches, have the workload repeat its work some 20 times and report the mean."
    ),
    "digits": _AROUND["digits"],
    "left_out": "`git add` or commit what belongs to the change, and list the rest in `.git/info/exclude`.",
    "output": "Run it again once the outputs can be compared, or leave out `--explain`.",
}


def against_doubts(target: TargetResult) -> Iterator[Line]:
    kinds = [doubt.kind for doubt in target.doubts]
    if target.slow_launches and target.slow_launches.beyond_chance:
        kinds.append("slow_launches")
    yield from (_AGAINST_DOUBT[kind] for kind in kinds)


def next_steps(result: Result, target: TargetResult) -> Iterator[Line]:
    found, result = steps(target.findings), result.seen_from(target)
    for step in found:
        yield from _after_step(result, step)
    parts = [part for step in found for part in (step, *upstream_steps(step))]
    compiled = (part for part in parts if not part[0].releases or part[0].releases.from_source)
    if any(part[0].kind == "commit" for part in compiled) and not any(map(explanations, parts)):
        yield "Add `--explain` to check the output, try a revert and the branch tip, and find the lines."
    if target.look_back and target.look_back.good and target.verdict != "inconclusive":
        command = literal(f"perfbisect {shlex.quote(Names(result).brief(result.good))}")
        yield ["If this is not all of the change, ", command, ", with the same options, looks further back."]
    for cell in _other_gaps(result, target)[:_MOST_GAPS]:
        gap = changes.brief(sought(cell.metrics, result), result)
        yield [
            "The sweep also saw ",
            gap,
            ". To bisect that, replace `--sweep` with ",
            literal(options_of(cell)),
            ".",
        ]
    yield from against_doubts(target)
    if target.obstacle:
        yield _AROUND[target.obstacle]
    elif target.verdict == "not_reproduced":
        yield from _after_no_change(result, target)
    elif target.verdict == "gradual":
        yield "To look for smaller steps, lower `min_effect` under `[search]` in the config."
    elif target.verdict == "error":
        yield "Fix the cause, then run the same command again: the work done is kept."
    elif target.verdict == "inconclusive" or target.remaining:
        yield [
            "Run the same command again, or ",
            literal(f"perfbisect resume {result.run}"),
            ": it goes on from here.",
        ]
    elif target.verdict == "compared":
        yield from _after_comparison(result, target)


def _other_gaps(result: Result, target: TargetResult) -> list[SweepCell]:
    """The widest first. Their cause may be another commit."""
    cells = target.sweep.cells if target.sweep and target.sweep.chosen else []
    others = [cell for cell in cells if not cell.chosen and options_of(cell) and sought(cell.metrics, result)]
    return sorted(others, key=lambda cell: -max(map(changes.size, sought(cell.metrics, result))))


def _after_step(result: Result, step: Findings) -> Iterator[Line]:
    name = Names(result).name(step[0].commits[-1])
    if (released := step[0].releases) and not released.from_source:
        if released.packaging:
            yield "Compare how the two releases were built: the compiler, its options and the libraries."
    elif step[0].kind == "range":
        yield [
            "To narrow the range, give `--patch FILE` with a fix that lets the commits before ",
            name,
            " run.",
        ]
    if result.find == "faster":
        return
    remedies = [remedy for finding in step for remedy in finding.remedies]
    best = max(remedies, key=lambda remedy: remedy.recovers or 0, default=None)
    if best and (best.recovers or 0) >= WORTH_USING:
        yield ["As a workaround, run with ", literal(best.args), "."]
    for part in (step, *upstream_steps(step)):
        name = Names(result).name(part[0].commits[-1])
        for explanation in explanations(part):
            if explanation.same_output and explanation.same_output.status == "no":
                yield ["Before reverting ", name, ", check which output is right: it may be a fix."]
            if explanation.tip and explanation.tip.status == "no":
                yield ["Update: the branch tip no longer has the slowdown of ", name, "."]
            elif explanation.patch and explanation.has_lines:
                command = literal(f"git apply {shlex.quote(explanation.patch)}")
                yield ["To undo only those lines, run ", command, " on ", name, "."]


def _after_no_change(result: Result, target: TargetResult) -> Iterator[Line]:
    if contrary(target.metrics, result):
        command = Fragment(one_line(_other_search(result), _LONGEST_COMMAND), code=True)
        yield ["The ends differ the other way. ", command, " looks for that commit."]
    if any(other.findings for other in result.targets):
        return  # the report's change was reproduced, on another target
    if result.project == "custom" and not target.metrics:
        yield "If the ends should differ, add what the workload reads to `keep` under `[project]`."
    if target.model and target.model.generated:
        yield (
            "Give the model that showed the change with `--model`, and its flags after `--`. "
            "`--model twin:MODEL` needs only its header."
        )
    if target.model and target.model.twin:
        yield "Try the real model, with all its layers: a twin hides a change that depends on the weights."
    if result.runs_a_model and not target.sweep:
        command = literal(
            f"perfbisect {_ends(result)} --sweep" + " --find faster" * (result.find == "faster")
        )
        tries = "looks for the gap under other settings, and without `--model` under other models too"
        yield [command, f", with the same options, {tries}."]
    if result.project == "llama.cpp" and "llama-bench" in target.workload:
        yield "If it showed in the server, add `--workload server`."
    yield "If another machine showed it, `perfbisect doctor --against result.json` there lists what differs."


def _other_search(result: Result) -> str:
    """Return the run's own command, turned to the opposite direction."""
    own, separator, workload = (result.command or f"perfbisect {_ends(result)}").partition(" -- ")
    return f"{own.replace(' --find faster', '')} --find {OPPOSITE[result.find]}{separator}{workload}"


def _after_comparison(result: Result, target: TargetResult) -> Iterator[Line]:
    differing = [c for c in target.metrics if changes.moved(c, result) and not c.before_target]
    if differing and result.commit_count > 1:  # one commit leaves nothing to search
        largest = changes.largest_first([c for c in differing if changes.worse(c)] or differing)[0]
        command = f"perfbisect {_ends(result)}" + " --find faster" * (not changes.worse(largest))
        command += f" -- {largest.setting}" if largest.setting else ""
        yield [literal(command), ", with the same options, finds the commit."]


def _ends(result: Result) -> str:
    return shlex.join(map(Names(result).brief, (result.good, result.bad)))
