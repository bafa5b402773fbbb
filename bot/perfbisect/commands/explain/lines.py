"""Reduce the culprit's diff to a smallest set of hunks that builds and carries the change."""

from collections.abc import Sequence
from itertools import groupby

from perfbisect.builds.source import Build
from perfbisect.commands.explain.culprit import Culprit, step_of
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import write_file
from perfbisect.errors import OutOfBudget
from perfbisect.history.hunks import Piece, split_hunks, with_pieces
from perfbisect.history.trees import diff
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.result import Check, Explanation, Hunk
from perfbisect.stats.confirm import carries, confirm_change
from perfbisect.stats.protocol import Node
from perfbisect.stats.reduce import reduce

# The rest is kept for confirming the smallest set so far.
_SEARCH_SHARE_OF_BUDGET = 0.85


def responsible_lines(run: Run, culprit: Culprit, explanation: Explanation) -> Check:
    """Also fills in the explanation's hunks and patch."""
    repository, metric = culprit.commits.repository, culprit.lead.metric
    trees = repository.tree(culprit.parent), repository.tree(culprit.sha)
    pieces = split_hunks(repository, *trees)
    measurer = culprit.measurer(run, "lines")

    def node(subset: Sequence[Piece]) -> Node:
        return measurer.node(culprit.parent, tree=with_pieces(repository, *trees, subset))

    files = [
        list(hunks) for _, hunks in groupby(_reachable(run, culprit, pieces), key=lambda piece: piece.path)
    ]
    with run.budget.share(_SEARCH_SHARE_OF_BUDGET):
        reduced = reduce(
            files,
            lambda subset: carries(measurer, culprit.parent, node(subset), culprit.sha, metric, culprit.goal),
        )
    kept = list(reduced.items)
    check = (
        _confirmed(culprit, measurer, node(kept))
        if len(kept) < len(pieces)
        else Check(status="yes", summary="")
    )
    paths = len({piece.path for piece in kept}), len({piece.path for piece in pieces})
    size = "its only hunk" if len(pieces) == 1 else f"{len(kept)} of its {len(pieces)} hunks"
    size += f", in {paths[0]} of its {paths[1]} files" * (paths[1] > 1)
    if check.status == "no":
        return Check(
            status="unknown", summary=f"The search ended at {size}, but fresh launches did not confirm them."
        )
    check.summary = f"The change in {metric} comes from {size}{check.summary}."
    if not reduced.complete:
        check.summary += " The budget ended the search there; the same command goes on."
    explanation.hunks = [
        Hunk(path=piece.path, start=piece.start, lines=piece.lines, diff=piece.diff) for piece in kept
    ]
    rest = with_pieces(repository, *trees, [piece for piece in pieces if piece not in kept])
    folder = run.folder / culprit.runner.progress.name
    explanation.patch = write_file(folder, f"undo-{culprit.sha[:9]}.patch", diff(repository, trees[1], rest))
    return check


def _reachable(run: Run, culprit: Culprit, pieces: list[Piece]) -> list[Piece]:
    """Without the files that neither build read."""
    runner = culprit.runner
    builds = runner.obtain({run.patches.tree(sha): sha for sha in (culprit.parent, culprit.sha)})
    inputs = [
        found for build in builds if isinstance(build, Build) and (found := runner.builder.inputs_of(build))
    ]
    changes = culprit.commits.repository.changed(culprit.parent, culprit.sha)
    read = [
        piece
        for piece in pieces
        if any(each.touched_by({piece.path: changes[piece.path]}) for each in inputs)
    ]
    return read or pieces


def _confirmed(culprit: Culprit, measurer: JournaledMeasurer, node: Node) -> Check:
    metric = culprit.lead.metric
    try:
        shifts = confirm_change(measurer, culprit.parent, node, metric, culprit.goal)
    except OutOfBudget:
        return Check(
            status="unknown", summary=", as far as the search could tell; there was no time to confirm it"
        )
    if not shifts:
        return Check(status="no", summary="")
    share = shifts[metric].change / step_of(culprit.lead)
    change = measurer.seen.change(metric, shifts[metric])
    return Check(
        status="yes", summary=f", which alone give {change.change:+.1%}", measured=change, recovers=share
    )
