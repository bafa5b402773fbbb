"""Reduce the culprit's diff to a smallest set of hunks that builds and carries the change."""

from collections.abc import Sequence
from itertools import groupby

from perfbisect.bisection.bench import Bench
from perfbisect.bisection.explain.case import Case, step_of
from perfbisect.bisection.verdict import write_file
from perfbisect.errors import OutOfBudget
from perfbisect.history.hunks import Piece, split_hunks, with_pieces
from perfbisect.history.trees import diff
from perfbisect.result import Check, Explanation, Hunk
from perfbisect.stats.confirm import carries, confirm_change
from perfbisect.stats.protocol import Node
from perfbisect.stats.reduce import reduce

# The rest is kept for confirming the smallest set so far.
_SEARCH_SHARE_OF_BUDGET = 0.85


def responsible_lines(case: Case, explanation: Explanation) -> Check:
    """Also fills in the explanation's hunks and patch."""
    workshop, metric = case.station.workshop, case.lead.metric
    repository = workshop.scope.repository
    trees = repository.tree(case.parent), repository.tree(case.culprit)
    pieces = split_hunks(repository, *trees)
    bench = case.bench("lines")

    def node(subset: Sequence[Piece]) -> Node:
        return bench.node(case.parent, tree=with_pieces(repository, *trees, subset))

    files = [list(hunks) for _, hunks in groupby(_reachable(case, pieces), key=lambda piece: piece.path)]
    with workshop.share_of_budget(1 / _SEARCH_SHARE_OF_BUDGET):
        reduced = reduce(
            files, lambda subset: carries(bench, case.parent, node(subset), case.culprit, metric, case.goal)
        )
    kept = list(reduced.items)
    check = (
        _confirmed(case, bench, node(kept)) if len(kept) < len(pieces) else Check(status="yes", summary="")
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
    name = f"{case.station.account.name}/undo-{case.culprit[:9]}.patch"
    explanation.patch = write_file(case.folder, name, diff(repository, trees[1], rest))
    return check


def _reachable(case: Case, pieces: list[Piece]) -> list[Piece]:
    """Without the files that neither build read."""
    station = case.station
    builds = [
        station.using(station.workshop.patch(sha)[0], sha, lambda build: build)
        for sha in (case.parent, case.culprit)
    ]
    inputs = [found for build in builds if (found := station.builder.inputs_of(build))]
    changes = station.workshop.scope.repository.changed(case.parent, case.culprit)
    read = [
        piece
        for piece in pieces
        if any(each.touched_by({piece.path: changes[piece.path]}) for each in inputs)
    ]
    return read or pieces


def _confirmed(case: Case, bench: Bench, node: Node) -> Check:
    metric = case.lead.metric
    try:
        shifts = confirm_change(bench, case.parent, node, metric, case.goal)
    except OutOfBudget:
        return Check(
            status="unknown", summary=", as far as the search could tell; there was no time to confirm it"
        )
    if not shifts:
        return Check(status="no", summary="")
    share = shifts[metric].change / step_of(case.lead)
    change = bench.change(metric, shifts[metric])
    return Check(
        status="yes", summary=f", which alone give {change.change:+.1%}", measured=change, recovers=share
    )
