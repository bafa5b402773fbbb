"""Reduce the culprit's diff to a smallest set of hunks that builds and carries the change."""

import re
from collections.abc import Callable, Sequence
from itertools import groupby

from perfbisect.builds.source import Build
from perfbisect.commands.explain.culprit import Culprit, step_of
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import write_file
from perfbisect.errors import OutOfBudget
from perfbisect.git.repository import changed_files
from perfbisect.git.source_code import definitions, ties
from perfbisect.git.trees import Piece, diff, split_hunks, with_pieces
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.profiles.moved import function_name
from perfbisect.result import Check, Explanation, Hunk
from perfbisect.stats.confirm import carries, confirm_change
from perfbisect.stats.protocol import Node
from perfbisect.stats.reduce import reduce, with_needs
from perfbisect.system.secrets import hide_in_bytes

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

    def carries_it(subset: Sequence[Piece]) -> bool | None:
        return carries(measurer, culprit.parent, node(subset), culprit.sha, metric, culprit.goal)

    reachable = _reachable(run, culprit, pieces)
    suspects, cleared = _by_suspicion(culprit, reachable)
    by_file = [list(hunks) for _, hunks in groupby(cleared, key=lambda piece: piece.path)]
    needs = ties(repository, *trees, reachable)
    with run.budget.share(_SEARCH_SHARE_OF_BUDGET):
        reduced = reduce([*suspects, *by_file], carries_it, needs, len(suspects))
    if not reduced.complete and len(reduced.items) == len(reachable):
        raise OutOfBudget("The budget ended the search")
    kept, whole = list(reduced.items), Check(status="yes", summary="")
    check = _confirmed(culprit, measurer, node(kept)) if len(kept) < len(pieces) else whole
    files = changed_files(repository, culprit.parent, culprit.sha)
    paths = sum(any(piece.path in each.paths for piece in kept) for each in files), len(files)
    size = "its only hunk" if len(pieces) == 1 else f"{len(kept)} of its {len(pieces)} hunks"
    size += f", in {paths[0]} of its {paths[1]} files" * (paths[1] > 1)
    if check.status == "no":
        return Check(status="unknown", summary=f"The search ended at {size}; fresh launches disagree.")
    check.summary = f"The change in {metric} comes from {size}{check.summary}."
    if not reduced.complete:
        explanation.unfinished = True
        check.summary += " The budget ended the search there; the same command goes on."
    explanation.hunks = [Hunk.model_validate(piece, from_attributes=True) for piece in kept]
    # What the kept hunks only need to build stays, if the others need it too: or those would not build.
    others = set(pieces) - set(kept)
    if with_needs(set(kept) - (staying := with_needs(others, needs)), needs) >= set(kept):
        others = staying
    rest = with_pieces(repository, *trees, others)
    patch = diff(repository, trees[1], rest)
    # With stars in place of a secret, it would not apply, or would write them into the user's file.
    if hide_in_bytes(patch) != patch:
        check.summary += " No patch is written, since it would hold a secret."
        return check
    folder = run.folder / culprit.runner.progress.name
    explanation.patch = write_file(folder, f"undo-{culprit.sha[:9]}.patch", patch)
    return check


def _by_suspicion(culprit: Culprit, pieces: list[Piece]) -> tuple[list[list[Piece]], list[Piece]]:
    """Groups of those that the profile points at, the most direct first, and the rest."""
    explanation, repository = culprit.lead.explanation, culprit.commits.repository
    kernels = explanation.kernels if explanation else []
    names = list(filter(str.isidentifier, (function_name(kernel.name) for kernel in kernels)))
    bodies = [body for each in definitions(repository, culprit.sha, names).values() for body in each]
    bodies += [kernel.source for kernel in kernels if kernel.source and kernel.source.commit == culprit.sha]
    named = re.compile(rf"^[-+].*\b(?:{'|'.join(names) or '(?!)'})\b", re.MULTILINE)

    def is_within(piece: Piece) -> bool:
        own = (body for body in bodies if body.path == piece.path)
        return any(x.start <= piece.start + piece.lines and piece.start < x.start + x.lines for x in own)

    tests: list[Callable[[Piece], object]] = [
        is_within,
        lambda piece: named.search(piece.diff),
        lambda piece: any(body.path == piece.path for body in bodies),
    ]
    groups: list[list[Piece]] = [[] for _ in range(len(tests) + 1)]
    for piece in pieces:
        groups[next((rank for rank, test in enumerate(tests) if test(piece)), -1)].append(piece)
    return [group for group in groups[:-1] if group], groups[-1]


def _reachable(run: Run, culprit: Culprit, pieces: list[Piece]) -> list[Piece]:
    """Without the files that neither build read."""
    builds = culprit.runner.obtain({run.patches.tree(sha): sha for sha in (culprit.parent, culprit.sha)})
    inputs = [culprit.runner.builder.inputs_of(build) for build in builds if isinstance(build, Build)]
    changes = culprit.commits.repository.changed(culprit.parent, culprit.sha)
    read = {path for path in changes for each in inputs if each and each.touched_by({path: changes[path]})}
    return [piece for piece in pieces if piece.path in read] or pieces


def _confirmed(culprit: Culprit, measurer: JournaledMeasurer, node: Node) -> Check:
    metric = culprit.lead.metric
    try:
        shifts = confirm_change(measurer, culprit.parent, node, metric, culprit.goal)
    except OutOfBudget:
        return Check(status="unknown", summary=", though there was no time to confirm it")
    if not shifts:
        return Check(status="no", summary="")
    share = shifts[metric].change / step_of(culprit.lead)
    change = measurer.seen.change(metric, shifts[metric])
    summary = f", which alone give {change.change:+.1%}"
    return Check(status="yes", summary=summary, measured=change, recovers=share)
