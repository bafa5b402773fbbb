"""Reduces the culprit's diff to a smallest set of hunks that builds and carries the change."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby

from perfbisect.builds.source import Build
from perfbisect.commands.explain.culprit import Culprit, cost_of
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import write_file
from perfbisect.errors import OutOfBudget
from perfbisect.git.repository import changed_files
from perfbisect.git.source_code import definitions, ties
from perfbisect.git.trees import Piece, diff, split_hunks, with_pieces
from perfbisect.profiles.moved import function_name
from perfbisect.result import Check, Explanation, Hunk, Source
from perfbisect.search.compare import carries
from perfbisect.search.confirm import confirm_change
from perfbisect.search.reduce import reduce, with_needs
from perfbisect.system.secrets import hide_in_bytes

_SEARCH_SHARE_OF_BUDGET = 0.85  # The rest is kept for confirming the smallest set so far.


def responsible_lines(run: Run, culprit: Culprit, reduction: "Reduction", explanation: Explanation) -> Check:
    """Return which hunks carry the step, and put them and a patch that undoes them into `explanation`."""
    candidates = _read_by_builds(run, culprit, reduction.pieces)
    needs = ties(culprit.commits.repository, *reduction.trees, candidates)
    suspects, others = _by_suspicion(culprit, candidates)
    by_file = [list(pieces) for _, pieces in groupby(others, key=lambda piece: piece.path)]
    with run.budget.share(_SEARCH_SHARE_OF_BUDGET):
        reduced = reduce([*suspects, *by_file], reduction.carries_step, needs, len(suspects))
    kept = reduced.items
    cause = "The run was interrupted" if run.request.was_interrupted else "The budget ended the search"
    if not reduced.complete and len(kept) == len(candidates):
        raise OutOfBudget(cause)

    check = reduction.confirm(kept)
    if not check:
        summary = f"The search ended at {reduction.size_of(kept)}; fresh launches disagree."
        return Check(status="unknown", summary=summary)
    if not reduced.complete:
        explanation.unfinished = True
        check.summary += f" {cause} there; the same command goes on."
    explanation.hunks = [Hunk.model_validate(piece, from_attributes=True) for piece in kept]

    rest = reduction.rest_without(kept, needs)
    patch = reduction.patch_down_to(rest)
    if rest and not reduction.builds_with(rest):
        check.summary += " No patch is written, since the rest of the commit does not build without them."
    elif hide_in_bytes(patch) == patch:
        folder = run.folder / culprit.runner.progress.name
        explanation.patch = write_file(folder, f"undo-{culprit.sha[:9]}.patch", patch)
    else:
        # With stars in place of a secret, it would not apply, or would write them into the user's file.
        check.summary += " No patch is written, since it would hold a secret."
    return check


class Reduction(ABC):
    """Launches the culprit's parent with only some pieces of the culprit's diff."""

    def __init__(self, run: Run, culprit: Culprit) -> None:
        self._run = run
        self._culprit = culprit
        self._repository = culprit.commits.repository
        self.trees = (self._repository.tree(culprit.parent), self._repository.tree(culprit.sha))
        self.pieces = split_hunks(self._repository, *self.trees)

    @abstractmethod
    def carries_step(self, pieces: Sequence[Piece]) -> bool | None:
        """Return whether these pieces seem to carry most of the step, or None if they fail."""

    @abstractmethod
    def confirm(self, pieces: Sequence[Piece]) -> Check | None:
        """Test the pieces on fresh launches, and return the answer, or None if those disagree."""

    def size_of(self, pieces: Sequence[Piece]) -> str:
        """Return how much of the culprit these pieces are, as a phrase."""
        size = "its only hunk" if len(self.pieces) == 1 else f"{len(pieces)} of its {len(self.pieces)} hunks"
        files = changed_files(self._repository, self._culprit.parent, self._culprit.sha)
        if len(files) > 1:
            touched = [file for file in files if any(piece.path in file.paths for piece in pieces)]
            size += f", in {len(touched)} of its {len(files)} files"
        return size

    def rest_without(self, pieces: Sequence[Piece], needs: Mapping[Piece, Collection[Piece]]) -> set[Piece]:
        """Return the other pieces. What these only need to build stays, if the rest needs it."""
        undone = set(pieces)
        rest = set(self.pieces) - undone
        rest_with_needs = with_needs(rest, needs)
        if with_needs(undone - rest_with_needs, needs) >= undone:
            return rest_with_needs
        return rest

    def patch_down_to(self, pieces: Collection[Piece]) -> bytes:
        """Return a patch for the culprit that leaves only these pieces of it."""
        return diff(self._repository, self.trees[1], self._tree_with(pieces))

    def builds_with(self, pieces: Collection[Piece]) -> bool:
        """Return False if the parent fails to build with these pieces. Without time to try, return True."""
        tree = self._run.patches.tree(self._tree_with(pieces))
        try:
            [build] = self._culprit.runner.obtain({tree: self._culprit.parent})
        except OutOfBudget:
            return True
        return isinstance(build, Build)

    def _tree_with(self, pieces: Collection[Piece]) -> str:
        return with_pieces(self._repository, *self.trees, pieces)


class SpeedReduction(Reduction):
    def __init__(self, run: Run, culprit: Culprit) -> None:
        super().__init__(run, culprit)
        self._lab = culprit.lab(run, "lines")

    def carries_step(self, pieces: Sequence[Piece]) -> bool | None:
        culprit = self._culprit
        metric = culprit.lead.metric
        variant = self._lab.variant(culprit.parent, tree=self._tree_with(pieces))

        def measure() -> str:
            return json.dumps(carries(self._lab, culprit.parent, variant, culprit.sha, metric, culprit.goal))

        # Later rounds could tip an answer, and a resumed reduction would then build other sets.
        answer: bool | None = json.loads(self._lab.remember(f"carries {variant} {metric}", measure))
        return answer

    def confirm(self, pieces: Sequence[Piece]) -> Check | None:
        culprit = self._culprit
        metric = culprit.lead.metric
        claim = f"The change in {metric} comes from {self.size_of(pieces)}"
        if len(pieces) == len(self.pieces):
            return Check(status="yes", summary=f"{claim}.")
        lab = culprit.lab(self._run, "confirm lines")
        variant = lab.variant(culprit.parent, tree=self._tree_with(pieces))
        try:
            shifts = confirm_change(lab, culprit.parent, variant, metric, culprit.goal)
        except OutOfBudget:
            return Check(status="unknown", summary=f"{claim}, though there was no time to confirm it.")
        if not shifts:
            return None
        change = culprit.lead_change(lab, culprit.parent, variant, shifts[metric])
        return Check(
            status="yes",
            summary=f"{claim}, which alone give {change.change:+.1%}.",
            measured=change,
            recovers=shifts[metric].change / cost_of(culprit.lead),
        )


def _read_by_builds(run: Run, culprit: Culprit, pieces: list[Piece]) -> list[Piece]:
    """Return the pieces without those in files that neither build read, unless that would leave none."""
    builds = culprit.runner.obtain({run.patches.tree(sha): sha for sha in (culprit.parent, culprit.sha)})
    changes = culprit.commits.repository.changed(culprit.parent, culprit.sha)
    read = set()
    for build in builds:
        inputs = culprit.runner.builder.inputs_of(build) if isinstance(build, Build) else None
        if inputs:
            read |= {path for path, change in changes.items() if inputs.touched_by({path: change})}
    return [piece for piece in pieces if piece.path in read] or pieces


def _by_suspicion(culprit: Culprit, pieces: list[Piece]) -> tuple[list[list[Piece]], list[Piece]]:
    """Return groups of the pieces that the profile points at, the most direct first, and the other pieces."""
    names, bodies = _profiled_functions(culprit)
    changed_mention = re.compile(rf"^[-+].*\b(?:{'|'.join(names)})\b", re.MULTILINE)
    inside = []
    mentioning = []
    in_same_file = []
    others = []
    for piece in pieces:
        bodies_in_file = [body for body in bodies if body.path == piece.path]
        if any(_overlaps(piece, body) for body in bodies_in_file):
            inside.append(piece)
        elif names and changed_mention.search(piece.diff):
            mentioning.append(piece)
        elif bodies_in_file:
            in_same_file.append(piece)
        else:
            others.append(piece)
    return [group for group in (inside, mentioning, in_same_file) if group], others


def _profiled_functions(culprit: Culprit) -> tuple[list[str], list[Source]]:
    """Return the names of the functions in the culprit's profile, and where the culprit defines them."""
    explanation = culprit.lead.explanation
    kernels = explanation.kernels if explanation else []
    names = [function_name(kernel.name) for kernel in kernels]
    names = [name for name in names if name.isidentifier()]
    bodies = []
    for found in definitions(culprit.commits.repository, culprit.sha, names).values():
        bodies += found
    bodies += [kernel.source for kernel in kernels if kernel.source and kernel.source.commit == culprit.sha]
    return names, bodies


def _overlaps(piece: Piece, body: Source) -> bool:
    return body.start <= piece.start + piece.lines and piece.start < body.start + body.lines
