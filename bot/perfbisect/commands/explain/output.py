"""Was the fast side right? Compare what parent and culprit compute from a fixed input."""

import math
import re
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from itertools import zip_longest

from perfbisect.commands.explain.culprit import Culprit
from perfbisect.commands.run import Run
from perfbisect.errors import Broken
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Check

_NUMBER = re.compile(r"(-?\b\d+\.\d+(?:[eE][-+]?\d+)?\b)")


def same_output(run: Run, culprit: Culprit) -> Check:
    fast = "parent" if culprit.goal.find == "slower" else "culprit"
    return compare_outputs(
        run, culprit.runner, culprit.commits, {"parent": culprit.parent, "culprit": culprit.sha}, fast
    )


def compare_outputs(
    run: Run, timed: Runner, commits: CommitRange, sides: Mapping[str, str], fast: str | None
) -> Check:
    """`sides` has two commits by what they are called, and `fast` is one of those names."""
    project, benchmark = commits.project, timed.workload
    if benchmark.model and benchmark.model.weights in ("twin", "generated"):
        return Check(status="unknown", summary="The outputs were not compared: that needs real weights.")
    check = project.output_check(benchmark)(*(getattr(benchmark, each.name) for each in fields(benchmark)))
    runner, tolerance = run.runner(project, check, timed.progress), project.tolerance
    revision = f" revision {check.revision}" * bool(check.revision)
    journal = run.measurer(
        timed, commits, [f"output {benchmark.config.workload.check}{revision}", *sides.values()]
    )
    first, second = sides

    def output_of(side: str) -> str:
        sha = sides[side]
        return journal.remembered(sha, partial(runner.output, run.patches.tree(sha), sha))

    before = output_of(first)
    try:
        after = output_of(second)
    except Broken as failure:
        summary = f"The output differs: the {first} gives one, and the {second} fails ({failure.reason})."
        return Check(status="no", summary=summary)
    if not (difference := _first_difference(before, after, tolerance)):
        same = check.agreement(before) or f"compute the same output, within {tolerance:.1%}"
        return Check(status="yes", summary=f"{first.capitalize()} and {second} {same}.")
    summary = f"The output differs: the {first} gives `{difference[0]}`, the {second} `{difference[1]}`."
    return Check(status="no", summary=summary + f" The {fast} may be fast because it is wrong." * bool(fast))


def _first_difference(before: str, after: str, tolerance: float) -> tuple[str, str] | None:
    """Decimal numbers may differ by rounding. Whole numbers, such as checksums, and words may not."""
    for one, other in zip_longest(before.splitlines(), after.splitlines(), fillvalue="(nothing)"):
        ones, others = _NUMBER.split(one), _NUMBER.split(other)
        if ones[::2] != others[::2] or not all(
            math.isclose(float(a), float(b), rel_tol=tolerance)
            for a, b in zip(ones[1::2], others[1::2], strict=True)
        ):
            return one[:200].replace("`", "'"), other[:200].replace("`", "'")
    return None
