"""Does a step last to the bad end? The ends cannot tell if it was fixed and another took its place.

Speeds cannot show that either, unless the right commits are built. So git is asked which later commits touch
the step's lines. `reverts` has the other kind of evidence.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from perfbisect.search.assessment import Assessment
from perfbisect.search.confirm import batch
from perfbisect.search.decisions import BuildAction, LaunchAction
from perfbisect.search.fit import Z_SURE
from perfbisect.search.records import Bounds, Rewrite, Variant

PAST_BROKEN = 3  # Commits that are tried from a revert on, and before it, for one that works.
MOST_OF_A_STEP = 2 / 3  # A commit that may have fixed a step is launched until such a fall is ruled out.
MOST_ROUNDS = 120

MATCH_ERRORS = 2  # A fall this many standard errors from a rise's size may be that rise undone.
MATCH_RATIO = 2  # So may one that is further off, unless a later rise fits it this many times better.
LEFTOVER_ERRORS = 3  # Wider than a match, so that noise leaves no remainder to be reported as a step.
TIES = ("restores", "rewrites")  # What a fall may do to a rise's lines, closest first.


def chosen_rewrites(assessment: Assessment, step: Bounds) -> list[Rewrite]:
    """Return the later commits that may undo the step and are worth a build."""
    rewrites = assessment.rewrites[step]
    return rewrites[: assessment.evidence.most_visits()] if rewrites else []


def visit_rewrites(assessment: Assessment, step: Bounds) -> BuildAction | None:
    """Return the next build of a chosen rewrite, or of its parent where that pays."""
    for commit, kind in chosen_rewrites(assessment, step):
        position = assessment.scope.positions[commit]
        tries = PAST_BROKEN if kind == "restores" else 1
        sides = [range(position, min(position + tries, len(assessment.line)))]
        # Only its parent shows a fix that came after another step.
        if kind == "restores" or (kind == "rewrites" and assessment.evidence.history.builds_are_cheap()):
            sides.append(range(position - 1, max(position - 1 - tries, step[1]), -1))
        for side in sides:
            build = _first_working(assessment, side)
            if build:
                return build
    return None


def rule_out_fix(
    assessment: Assessment, step: Bounds, metric: int, positions: Iterable[int]
) -> LaunchAction | None:
    """Return the next launches of commits that may have fixed the step, until they surely have not."""
    evidence = assessment.evidence
    if evidence.fit.is_exact[metric]:
        return None  # Their first launches have shown all there is.
    most_of_it = MOST_OF_A_STEP * assessment.change(step).change[metric]
    for position in positions:
        if position <= step[1] or position not in assessment.measured:
            continue
        previous = assessment.measured[assessment.measured.index(position) - 1]
        trio = [assessment.line[each] for each in (step[1], previous, position)]
        rounds = evidence.records.count(*trio)
        falls = [evidence.change(earlier, trio[-1]).low(Z_SURE)[metric] for earlier in trio[:2]]
        if min(falls) < -most_of_it and rounds < MOST_ROUNDS and evidence.works(*trio):
            return LaunchAction(trio, batch(rounds))
    return None


def _first_working(assessment: Assessment, positions: Iterable[int]) -> BuildAction | None:
    """Return the build that it takes to have one of these commits working, unless one does or all fail."""
    for position in positions:
        commit = assessment.line[position]
        if not assessment.evidence.records.was_tried(commit):
            return BuildAction([commit])
        if assessment.evidence.works(commit):
            return None
    return None


@dataclass(frozen=True, order=True)
class Jump:
    """A rise or a fall of one metric in a span of the line."""

    span: Bounds
    size: float  # It is positive for either.
    error: float

    def precedes(self, other: "Jump") -> bool:
        return self.span[1] <= other.span[0]


def undone(
    rises: Sequence[Jump], falls: Sequence[Jump], min_effect: float, tie: Callable[[Jump, Jump], str | None]
) -> dict[Jump, Jump]:
    """Return each rise that did not last, with the fall that finished it.

    Git says through `tie` which rise a fall belongs to. Failing that, its size does.
    """
    standing = {rise: rise.size for rise in rises}
    finished = {}
    for fall in sorted(falls):
        left = fall.size
        earlier = [rise for rise in standing if rise.precedes(fall)]
        tied = _most_closely_tied(earlier, fall, tie)
        candidates = list(tied or earlier)
        while candidates:
            # It is the nearest in size, not in time, as a lasting step may lie inside a dip.
            misfit, rise = min((abs(standing[rise] - left), rise) for rise in candidates)
            error = math.hypot(rise.error, fall.error)
            slack = max(min_effect, LEFTOVER_ERRORS * error)
            if tied:
                # A cost in seconds is a smaller part of the whole once other steps have added theirs.
                since = sum(other.size for other in earlier if rise.precedes(other))
                slack -= rise.size * math.expm1(-since)
            else:
                later = [abs(other.size - left) for other in rises if fall.precedes(other)]
                allowed = max(min_effect, MATCH_ERRORS * error, MATCH_RATIO * min(later, default=math.inf))
                if misfit > allowed:
                    break  # This is a gain that was lost again, which undoes nothing.
            remainder = standing[rise] - left
            standing[rise] = remainder
            left = -remainder
            if remainder <= slack:
                del standing[rise]
                candidates.remove(rise)
                finished[rise] = fall
            if left <= slack:
                break
    return finished


def _most_closely_tied(
    rises: Sequence[Jump], fall: Jump, tie: Callable[[Jump, Jump], str | None]
) -> list[Jump]:
    for kind in TIES:
        tied = [rise for rise in rises if tie(rise, fall) == kind]
        if tied:
            return tied
    return []


def unmeasured_rewrites(assessment: Assessment, step: Bounds) -> tuple[Variant, ...]:
    rewrites = assessment.rewrites[step]
    return tuple(
        commit for commit, kind in rewrites if kind in TIES and not assessment.evidence.works(commit)
    )
