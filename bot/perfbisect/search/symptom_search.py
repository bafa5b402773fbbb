"""From a line of commits to the one at which a symptom begins, or with `--find fix` ends.

Nothing is kept but what the lab has stored, and only a trial on fresh launches names a commit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from perfbisect.errors import OutOfBudget
from perfbisect.search.confirm import find_trial, next_alpha
from perfbisect.search.decisions import MOST_VISITS
from perfbisect.search.outcome import EndFailed, Goal, Stop, StopKind, Verdict
from perfbisect.search.outputs import Rounding
from perfbisect.search.probes import around_broken
from perfbisect.search.records import History, Lab, NoHistory, Purpose, Stage, Trial, Variant, Vector
from perfbisect.search.sightings import NO_LAUNCHES, Count, believe_cuts, log_e_value, total, usual_chance
from perfbisect.search.symptoms import LAUNCHES_TO_SKIP, Ends, Followed, has_symptom, open_ends

_SURE = 0.9  # With this chance, a span gets a probe or a trial. A wrong one costs builds, and no blame.
_SURE_OF_NO_STEP = 0.99
_LEAST_OWN_SHARE = 0.25  # Of the gap between two outputs. A smaller step only tips a drift over the middle.
_LAUNCHES_WITHOUT_A_SIGHTING = 200
# After a step, so long a part of the line may go without a probe.
_UNSEEN_AFTER_A_REVERT = 1 / 16
_UNSEEN_WITHOUT_A_REVERT = 1 / 6
_SHORTEST_STRETCH = 2
_METRIC = "symptom"

_GONE = Stop(
    StopKind.NOISE,
    f"The last {_LAUNCHES_WITHOUT_A_SIGHTING} launches did not show it again. Give the workload more to do "
    "in a launch, or run the same command again to go on.",
)


@dataclass(frozen=True)
class SymptomStep:
    """The symptom is on one side of this step, and not on the other."""

    before: Variant
    commits: tuple[Variant, ...]  # One commit, or unusable commits and the first usable one after them.
    merges: tuple[Variant, ...] = ()  # Those that were entered on the way to it, outermost first.
    unvisited_rewrites: tuple[Variant, ...] = ()
    revert_failed: bool = False  # Its revert on the last end was wanted, and could not be judged.

    @property
    def after(self) -> Variant:
        return self.commits[-1]


@dataclass
class SymptomOutcome:
    verdict: Verdict = "inconclusive"
    ends: Ends | None = None
    followed: Followed | None = None
    step: SymptomStep | None = None
    # Each of these steps was undone by the commit that is given with it.
    undone: list[tuple[SymptomStep, Variant]] = field(default_factory=list)
    remaining: tuple[Variant, Variant] | None = None
    stop: Stop | None = None


def search_for_symptom(
    lab: Lab, history: History, line: Sequence[Variant], goal: Goal, rounding: Rounding
) -> SymptomOutcome:
    """Find the lasting step from `line[0]` to `line[-1]`. Raise `EndFailed` if an end cannot be used."""
    outcome = SymptomOutcome(remaining=(line[0], line[-1]))
    try:
        lab.show(Stage("reproduce", line[0], line[-1], len(line) - 1, symptom_chance=1))
        opening = open_ends(lab, *clean_and_affected(line[0], line[-1], goal), goal, rounding)
        outcome.ends = opening.ends
        outcome.followed = opening.followed
        if opening.followed and opening.ends is Ends.DIFFER:
            _Search(lab, history, goal, opening.followed, outcome).find_lasting_step(line)
        else:
            outcome.verdict = "not_reproduced"
    except OutOfBudget as spent:
        outcome.stop = Stop.out_of_budget(spent)
    except _Gone:
        outcome.stop = _GONE
    if outcome.verdict != "inconclusive":
        outcome.remaining = None
    return outcome


def clean_and_affected(before: Variant, after: Variant, goal: Goal) -> tuple[Variant, Variant]:
    """Return the side that should lack the symptom, and then the one that should have it."""
    return (after, before) if goal.find == "fix" else (before, after)


def confirm_pair(
    lab: Lab, followed: Followed, clean: Variant, affected: Variant, goal: Goal, earlier: Count = NO_LAUNCHES
) -> bool:
    """Return whether a trial shows that only the second of two variants has the symptom.

    `earlier` counts the launches of affected variants in another experiment.
    """
    search = _Search(lab, NoHistory(), replace(goal, find="failure"), followed, SymptomOutcome(), earlier)
    try:
        return bool(search.step_in([clean, affected]))
    except (EndFailed, _Gone):
        return False


class _Gone(Exception):
    """The symptom has not been seen for so long that more launches would hardly settle anything."""


class _Search:
    """Follows one symptom. It writes into `outcome` as it goes, so a spent budget loses nothing."""

    def __init__(
        self,
        lab: Lab,
        history: History,
        goal: Goal,
        followed: Followed,
        outcome: SymptomOutcome,
        earlier: Count = NO_LAUNCHES,
    ) -> None:
        self._lab = lab
        self._records = lab.records()
        self._history = history
        self._goal = goal
        self._followed = followed
        self._outcome = outcome
        self._earlier = earlier
        self._rounds_without_a_sighting = 0

    def find_lasting_step(self, line: Sequence[Variant]) -> None:
        outcome = self._outcome
        while True:
            step = self.step_in(line)
            if not step:
                self._end_without_step(line)
                return
            if self._own_share(step) < _LEAST_OWN_SHARE:
                outcome.verdict = "gradual"
                return
            self._name(step)
            self._name(self._inside_merge(step))
            later = line[line.index(step.after) + 1 :]
            undone_by = None if self._goal.first else self._undoing_commit(step, later, len(line))
            if not undone_by:
                return
            assert outcome.step
            outcome.undone.append((outcome.step, undone_by))
            outcome.step = None
            outcome.verdict = "inconclusive"
            line = line[line.index(undone_by) :]

    def _name(self, step: SymptomStep) -> None:
        self._outcome.step = step
        self._outcome.verdict = "culprit" if len(step.commits) == 1 else "range"

    def _end_without_step(self, line: Sequence[Variant]) -> None:
        """Note that further launches have shown the two ends of this line to be alike."""
        clean, _ = clean_and_affected(line[0], line[-1], self._goal)
        self._outcome.verdict = "not_reproduced"
        self._outcome.ends = Ends.BOTH if self._count(clean).shown else Ends.NEITHER

    # Narrowing and confirming

    def step_in(self, line: Sequence[Variant]) -> SymptomStep | None:
        """Return a confirmed step, or None if the ends are alike. Raises `EndFailed`."""
        self._lab.build([line[0], line[-1]])
        for end in clean_and_affected(line[0], line[-1], self._goal):
            if self._records.programs[end] is not None and not self._records.endings[end]:
                self._launch([end], "search")
        while True:
            step = self._won_step(line)
            if step:
                return step
            usable = self._usable(line)
            chances = self._believe(line, usable)
            cut = int(np.argmax(chances))
            is_inside = 0 < cut < len(usable)
            if is_inside and chances[cut] >= _SURE:
                self._work_on(line[usable[cut - 1] : usable[cut] + 1])
            elif not is_inside and chances[cut] >= _SURE_OF_NO_STEP:
                return None
            else:
                # The commit that is least surely on one side or the other tells most.
                doubts = np.abs(np.cumsum(chances[:-1]) - 0.5)
                self._launch([line[usable[int(np.argmin(doubts))]]], "search")

    def _usable(self, line: Sequence[Variant]) -> list[int]:
        """Return the positions of the commits that were built, and have not only failed in other ways."""
        for end in (line[0], line[-1]):
            if self._is_unusable(end) and not self._may_yet_run(end):
                raise EndFailed(end)
        inner = range(1, len(line) - 1)
        tried = [position for position in inner if self._records.was_tried(line[position])]
        return [0, *(position for position in tried if not self._is_unusable(line[position])), len(line) - 1]

    def _believe(self, line: Sequence[Variant], usable: Sequence[int]) -> Vector:
        """Return the chance that the step is before each of these commits, and then that it is after all."""
        widths = [1]
        for low, high in pairwise(usable):
            widths.append(0 if self._records.is_same(line[low], line[high]) else high - low)
        widths.append(1)
        commits = [line[position] for position in usable]
        counts = [self._count(commit) for commit in commits]
        elsewhere = self._known(leaving_out=commits)
        if self._goal.find == "fix":
            return believe_cuts(counts[::-1], widths[::-1], elsewhere)[::-1]
        return believe_cuts(counts, widths, elsewhere)

    def _work_on(self, span: Sequence[Variant]) -> None:
        """Make the next build or launch for a span that holds the step, and has no usable commit inside."""
        self._outcome.remaining = span[0], span[-1]
        probes = self._probes(span)
        doubtful = [commit for commit in span[1:-1] if self._may_yet_run(commit)]
        if probes:
            self._show("search", span)
            self._lab.build(probes)
        elif doubtful:
            self._launch(doubtful[:1], "search")
        else:
            self._show("confirm", span)
            self._launch([span[0], span[-1]], "confirm", self._trial(span[0], span[-1]))

    def _probes(self, span: Sequence[Variant]) -> Sequence[Variant]:
        skipped = [offset for offset, commit in enumerate(span[1:-1], 1) if self._records.was_tried(commit)]
        if skipped:
            offset = around_broken(skipped, len(span) - 1)
            return [span[offset]] if offset else []
        if len(span) == 2:
            return []
        return self._history.pick(span, None, self._records.launch_seconds())

    def _trial(self, before: Variant, after: Variant) -> Trial:
        trial = find_trial(self._records.trials, (before, after), [_METRIC])
        if trial:
            return trial
        alpha = next_alpha(self._records, self._goal)
        return self._lab.begin_trial(Trial(before, after, _METRIC, usual_chance(self._known()), alpha))

    def _won_step(self, line: Sequence[Variant]) -> SymptomStep | None:
        """Return the first step of this line that a trial has confirmed."""
        for trial in self._records.trials:
            if trial.before in line and trial.after in line and self._is_won(trial):
                commits = line[line.index(trial.before) + 1 : line.index(trial.after) + 1]
                return SymptomStep(trial.before, tuple(commits))
        return None

    def _is_won(self, trial: Trial) -> bool:
        sides = clean_and_affected(trial.before, trial.after, self._goal)
        pairs = [[each.endings[side] for side in sides] for each in self._records.rounds_of(trial)]
        # Another failure never speaks for the claim: it voids the clean side, and is a miss on the other.
        judged = [pair for pair in pairs if self._followed.is_in(pair[0]) is not None]
        clean = self._followed.count(first for first, _ in judged)
        shown = self._followed.count(second for _, second in judged).shown
        affected = Count(shown, absent=len(judged) - shown)
        return log_e_value(clean, affected, trial.scale) >= -math.log(trial.alpha)

    def _own_share(self, step: SymptomStep) -> float:
        clean, affected = clean_and_affected(step.before, step.after, self._goal)
        with_it = self._followed.usual_share(self._records.endings[affected], shown=True)
        return with_it - self._followed.usual_share(self._records.endings[clean], shown=False)

    # What git knows of a confirmed step

    def _inside_merge(self, step: SymptomStep) -> SymptomStep:
        """Return the step on a branch that this one merges. If no branch has it alone, the merge made it."""
        if len(step.commits) > 1:
            return step
        for side in self._history.sides(step.before, step.after):
            if self._is_like_the_last_end(side[-1]) and self._is_like_the_last_end(side[0]) is False:
                inner = self.step_in(side)
                if inner and self._own_share(inner) >= _LEAST_OWN_SHARE:
                    return self._inside_merge(replace(inner, merges=(*step.merges, step.after)))
        return step

    def _undoing_commit(self, step: SymptomStep, later: Sequence[Variant], length: int) -> Variant | None:
        """Return a later commit that is as it was before the step, so that the last end has another cause."""
        if len(later) < 2:
            return None
        self._show("search", [step.before, step.after], for_more=True)
        wants_revert = self._history.builds_are_cheap() or self._goal.try_revert
        revert_stays = self._stays_when_reverted(step, later[-1]) if wants_revert else None

        # These count even if the revert helps, as the same lines may have been taken out and put in again.
        rewrites = self._history.rewrites([step.before, step.after, *later])
        likely = [each.commit for each in rewrites if each.kind != "touches" and each.commit != later[-1]]
        visits = likely[:MOST_VISITS]
        if wants_revert and revert_stays is not False:
            # A fix need not touch the step's lines. If the revert has not helped, there very likely is one.
            longest = length * (_UNSEEN_AFTER_A_REVERT if revert_stays else _UNSEEN_WITHOUT_A_REVERT)
            visits += self._filling(later, longest)
        for commit in visits:
            if self._is_like_the_last_end(commit) is False:
                return commit
        unvisited = [commit for commit in likely if not self._records.was_tried(commit)]
        assert self._outcome.step
        self._outcome.step = replace(
            self._outcome.step,
            unvisited_rewrites=tuple(unvisited),
            revert_failed=wants_revert and revert_stays is None,
        )
        return None

    def _stays_when_reverted(self, step: SymptomStep, end: Variant) -> bool | None:
        """Return whether the last end stays as it is without the step, or None if that cannot be tried."""
        whole = self._history.revert(step.before, step.after, end)
        if whole:
            return self._is_like_the_last_end(whole)
        # The files that conflict may hold the cause, so only a change proves anything.
        part = self._history.revert(step.before, step.after, end, partly=True)
        return False if part and self._is_like_the_last_end(part) is False else None

    def _filling(self, commits: Sequence[Variant], longest: float) -> list[Variant]:
        """Return commits, the latest first, that leave no longer stretch than this without a tried one."""
        tried = [position for position, commit in enumerate(commits) if self._records.was_tried(commit)]
        chosen = []
        for low, high in pairwise([-1, *tried]):
            parts = math.ceil((high - low) / max(longest, _SHORTEST_STRETCH))
            chosen += [commits[low + (high - low) * part // parts] for part in range(1, parts)]
        return chosen[::-1]

    def _is_like_the_last_end(self, variant: Variant) -> bool | None:
        has_it = has_symptom(self._lab, self._followed, variant, self._known(), "search")
        if has_it is None:
            return None
        return has_it != (self._goal.find == "fix")

    # Launching and counting

    def _launch(self, variants: Sequence[Variant], purpose: Purpose, trial: Trial | None = None) -> None:
        if self._rounds_without_a_sighting == _LAUNCHES_WITHOUT_A_SIGHTING:
            raise _Gone
        self._lab.launch(variants, purpose, trial)
        self._rounds_without_a_sighting += 1
        if self._followed.count(self._records.rounds[-1].endings.values()).shown:
            self._rounds_without_a_sighting = 0

    def _count(self, variant: Variant) -> Count:
        return self._followed.count(self._records.endings[variant])

    def _known(self, leaving_out: Sequence[Variant] = ()) -> Count:
        """Return the launches of the variants that have shown the symptom."""
        return total([self._earlier, self._followed.count_affected(self._records, leaving_out)])

    def _is_unusable(self, variant: Variant) -> bool:
        return self._followed.is_unusable(self._records, variant)

    def _may_yet_run(self, variant: Variant) -> bool:
        """Return whether a skipped variant was built, and has failed so seldom that it may be by chance."""
        is_built = self._records.programs.get(variant) is not None
        return is_built and len(self._records.endings[variant]) < LAUNCHES_TO_SKIP

    def _show(self, purpose: Purpose, span: Sequence[Variant], *, for_more: bool = False) -> None:
        chance = usual_chance(self._known())
        self._lab.show(
            Stage(purpose, span[0], span[-1], len(span) - 1, for_more=for_more, symptom_chance=chance)
        )
