"""What --explain asks about a commit with a symptom: its revert, the branch tip and its lines."""

from collections.abc import Sequence
from functools import cached_property

from perfbisect.commands.explain.culprit import Culprit, SideFailed
from perfbisect.commands.explain.lines import Reduction
from perfbisect.commands.run import Run
from perfbisect.commands.symptom_result import why_skipped
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.git.trees import Piece
from perfbisect.result import Check
from perfbisect.search.outcome import EndFailed
from perfbisect.search.records import Variant
from perfbisect.search.symptom_search import clean_and_affected, confirm_pair
from perfbisect.search.symptoms import Ends, Followed, has_symptom, open_ends

_NOUNS = {"failure": "the failure", "output": "the change in the output", "fix": "the fix"}
# By what was sought: what reverting the culprit does if BAD then is like its parent, and if it is not.
_AFTER_A_REVERT = {
    "failure": ("ends the failure", "does not end the failure"),
    "output": ("brings back the earlier output", "does not bring back the earlier output"),
    "fix": ("brings the failure back", "does not bring the failure back"),
}


class SymptomQuestions:
    """Holds other trees against the culprit and its parent."""

    def __init__(self, run: Run, culprit: Culprit) -> None:
        self._run = run
        self._culprit = culprit
        self._goal = culprit.goal_within()
        self.noun = _NOUNS[self._goal.find]
        self.lab = culprit.lab(run, "symptom", culprit.runner.for_symptoms())

    def revert(self, tree: str) -> Check:
        bad = self._culprit.commits.bad
        stays = self._required_answer(self.lab.variant(bad, tree=tree))
        undone, not_undone = _AFTER_A_REVERT[self._goal.find]
        summary = f"Reverting it on BAD {not_undone if stays else undone}."
        return Check(status="no" if stays else "yes", summary=summary, commit=bad)

    def tip(self, tip: str, subject: str) -> Check:
        if self._required_answer(tip):
            return Check(status="yes", summary=f"{subject} still has {self.noun}.", commit=tip)
        return Check(status="no", summary=f"{subject} no longer has {self.noun}.", commit=tip)

    def is_like_the_culprit(self, variant: Variant) -> bool | None:
        """Return whether a variant is like the culprit and not like its parent, or None if it is unusable."""
        followed = self._followed
        _, affected = clean_and_affected(self._culprit.parent, self._culprit.sha, self._goal)
        known = followed.count(self.lab.records().endings[affected])
        has_it = has_symptom(self.lab, followed, variant, known, "compare")
        return None if has_it is None else has_it != (self._goal.find == "fix")

    def is_confirmed(self, variant: Variant) -> bool:
        """Return whether a trial on fresh launches tells a variant from the parent."""
        sides = clean_and_affected(self._culprit.parent, variant, self._goal)
        return confirm_pair(self.lab, self._followed, *sides, self._goal)

    @cached_property
    def _followed(self) -> Followed:
        sides = clean_and_affected(self._culprit.parent, self._culprit.sha, self._goal)
        try:
            opening = open_ends(self.lab, *sides, self._goal, self._culprit.runner.workload.allowed_rounding)
        except EndFailed as failure:
            raise SideFailed(why_skipped(self.lab, failure.variant, self._goal)) from failure
        if not opening.followed or opening.ends is not Ends.DIFFER:
            raise PerfbisectError("further launches of the commit and its parent did not differ")
        return opening.followed

    def _required_answer(self, variant: Variant) -> bool:
        answer = self.is_like_the_culprit(variant)
        if answer is None:
            raise SideFailed(why_skipped(self.lab, variant, self._goal))
        return answer


class SymptomReduction(Reduction):
    """Launches the culprit's parent with only some pieces of the culprit's diff."""

    def __init__(self, run: Run, culprit: Culprit, questions: SymptomQuestions) -> None:
        super().__init__(run, culprit)
        self._questions = questions

    def carries_step(self, pieces: Sequence[Piece]) -> bool | None:
        return self._questions.is_like_the_culprit(self._variant_with(pieces))

    def confirm(self, pieces: Sequence[Piece]) -> Check | None:
        claim = f"{self._questions.noun.capitalize()} comes from {self.size_of(pieces)}"
        try:
            if len(pieces) < len(self.pieces) and not self._questions.is_confirmed(
                self._variant_with(pieces)
            ):
                return None
        except OutOfBudget:
            return Check(status="unknown", summary=f"{claim}, though there was no time to confirm it.")
        return Check(status="yes", summary=f"{claim}.")

    def _variant_with(self, pieces: Sequence[Piece]) -> Variant:
        return self._questions.lab.variant(self._culprit.parent, tree=self._tree_with(pieces))
