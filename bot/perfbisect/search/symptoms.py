"""Learns from two ends which symptom to follow, and tells whether any other variant has it."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import median

from perfbisect.search.failures import Failure
from perfbisect.search.outcome import EndFailed, Goal
from perfbisect.search.outputs import OutputGap, Rounding, gap_between
from perfbisect.search.records import Ending, Lab, Purpose, Records, Variant
from perfbisect.search.sightings import Count, chance_of_missing, total

LAUNCHES_FOR_A_FAILURE = 30  # So many show one that comes in a tenth of the launches, 19 times in 20.
LAUNCHES_FOR_AN_OUTPUT = 6
LAUNCHES_TO_SKIP = 3  # A variant that has only failed in other ways is given up after these.
_LAUNCHES_FOR_NOISE = 3  # They show which words of an output change from launch to launch.
_SIGHTINGS_TO_FOLLOW = 2  # One may be an accident of the machine.
_ALL_UNLIKE = 4  # So many failures that all differ have words in them that change each time.
_OTHER_FAILURES_IN_A_ROW = 8  # After these, a variant is given up although it has run.
_MOST_OF_THE_GAP = 0.5
_MISS_AT_AN_END = 0.1  # The search goes back to an end if need be, so this may be lax.
_MISS = 0.01


@dataclass(frozen=True)
class Followed:
    """The symptom that a search follows: a failure, or a gap between two outputs."""

    symptom: Failure | OutputGap
    # Where a failure has some other words each time, these are the ones that it keeps.
    steady_words: frozenset[str] | None = None

    def share_in(self, ending: Ending) -> float | None:
        """Return how much of the symptom a launch has, from 0 to 1, or None if it failed in another way."""
        if isinstance(self.symptom, OutputGap):
            return self.symptom.share_in(ending) if isinstance(ending, str) else None
        if isinstance(ending, str):
            return 0
        if self.steady_words is None:
            is_same = ending.is_like(self.symptom)
        else:
            words = ending.signature.split()
            is_as_long = len(words) == len(self.symptom.signature.split())
            is_same = ending.kind == self.symptom.kind and is_as_long and self.steady_words.issubset(words)
        return 1 if is_same else None

    def is_in(self, ending: Ending) -> bool | None:
        share = self.share_in(ending)
        return None if share is None else share > _MOST_OF_THE_GAP

    def count(self, endings: Iterable[Ending]) -> Count:
        signs = Counter(map(self.is_in, endings))
        return Count(shown=signs[True], absent=signs[False])

    def count_affected(self, records: Records, leaving_out: Container[Variant] = ()) -> Count:
        """Count the launches of the variants that have shown the symptom."""
        counts = [self.count(records.endings[each]) for each in records.programs if each not in leaving_out]
        return total(count for count in counts if count.shown)

    def usual_share(self, endings: Iterable[Ending], *, shown: bool) -> float:
        """Return the median share of the launches that show it, or of those that do not."""
        return median(self.share_in(ending) or 0 for ending in endings if self.is_in(ending) is shown)

    def is_unusable(self, records: Records, variant: Variant) -> bool:
        """Return whether a variant does not build, or has so far only failed in other ways."""
        if records.programs[variant] is None:
            return True
        latest = records.endings[variant][-_OTHER_FAILURES_IN_A_ROW:]
        return bool(latest) and not self.count(latest).launches


class Ends(Enum):
    """What two ends do, of which one should be affected and the other clean."""

    DIFFER = auto()
    SAME_BUILD = auto()
    NEITHER = auto()  # The end that should be affected has no symptom.
    BOTH = auto()
    REVERSED = auto()  # The end that should be clean fails, and the other runs.


@dataclass(frozen=True)
class Opening:
    ends: Ends
    followed: Followed | None = None


def open_ends(lab: Lab, clean: Variant, affected: Variant, goal: Goal, rounding: Rounding) -> Opening:
    """Build and launch two ends until their symptom is known. Raise `EndFailed` if one cannot be used."""
    records = lab.records()
    lab.build([clean, affected])
    for end in (affected, clean):
        if records.programs[end] is None:
            raise EndFailed(end)
    if records.is_same(clean, affected):
        return Opening(Ends.SAME_BUILD)
    # The clean end goes first, since its time tells when a launch hangs.
    if not records.endings[clean]:
        lab.launch([clean], "reproduce")
    if goal.find == "output":
        followed = _find_output_gap(lab, clean, affected, rounding)
    else:
        followed = _find_failure(lab, clean, affected, goal.failure)
    if not followed:
        return Opening(Ends.NEITHER if _runs(lab, clean) else Ends.REVERSED)

    known = followed.count(records.endings[affected])
    has_it = has_symptom(lab, followed, clean, known, "reproduce", _MISS_AT_AN_END)
    if has_it is None:
        raise EndFailed(clean)
    return Opening(Ends.BOTH if has_it else Ends.DIFFER, followed)


def has_symptom(
    lab: Lab, followed: Followed, variant: Variant, known: Count, purpose: Purpose, miss: float = _MISS
) -> bool | None:
    """Launch a variant until it shows the symptom, or would have. Return None if it cannot be used.

    `known` counts the launches of affected commits, and `miss` is the chance of a wrong False.
    """
    records = lab.records()
    lab.build([variant])
    while records.programs[variant] is not None:
        endings = records.endings[variant]
        count = followed.count(endings)
        if count.shown:
            return True
        if count.absent and chance_of_missing(known, count.absent) <= miss:
            return False
        if len(endings) >= LAUNCHES_TO_SKIP and followed.is_unusable(records, variant):
            break
        lab.launch([variant], purpose)
    return None


def failures_in(endings: Iterable[Ending]) -> list[Failure]:
    return [ending for ending in endings if isinstance(ending, Failure)]


def _find_failure(lab: Lab, clean: Variant, end: Variant, wanted: Failure | None) -> Followed | None:
    """Return the failure that this end repeats. Each time that it is asked again, it is launched longer."""
    endings = lab.records().endings[end]
    most = (len(endings) // LAUNCHES_FOR_A_FAILURE + 1) * LAUNCHES_FOR_A_FAILURE
    while True:
        failures = failures_in(endings)
        followed = _repeated(failures, wanted)
        if followed:
            return followed
        if wanted and len(failures) == len(endings) >= _ALL_UNLIKE:
            raise EndFailed(end)  # It never runs, and never fails as wanted.
        if not failures and len(endings) >= LAUNCHES_TO_SKIP and not _runs(lab, clean):
            return None
        # A first sighting earns the launches for a second.
        if len(endings) >= (most + LAUNCHES_FOR_A_FAILURE if failures else most):
            return None
        lab.launch([end], "reproduce")


def _repeated(failures: Sequence[Failure], wanted: Failure | None) -> Followed | None:
    """Return the first failure to have come often enough to lead. Later launches never change that."""
    seen: Counter[Failure] = Counter()
    for failure in failures:
        seen[failure] += 1
        rivals = 0 if wanted else max((count for other, count in seen.items() if other != failure), default=0)
        needed = _SIGHTINGS_TO_FOLLOW + min(rivals, _SIGHTINGS_TO_FOLLOW)
        if seen[failure] >= needed and (not wanted or failure.is_like(wanted)):
            return Followed(failure)
        if len(seen) == seen.total() == _ALL_UNLIKE and not wanted:
            steady = frozenset.intersection(*(frozenset(each.signature.split()) for each in seen))
            return Followed(failure, steady)
    return None


def _find_output_gap(lab: Lab, good: Variant, bad: Variant, rounding: Rounding) -> Followed | None:
    """Return the first gap that one more of BAD's outputs shows too."""
    goods = _outputs(lab, good, 1)
    for count in range(_SIGHTINGS_TO_FOLLOW, LAUNCHES_FOR_AN_OUTPUT + 1):
        bads = _outputs(lab, bad, count)
        if any(gap_between(goods, output, rounding) for output in bads):
            goods = _outputs(lab, good, _LAUNCHES_FOR_NOISE)
        for output in bads:
            gap = gap_between(goods, output, rounding)
            if gap and Followed(gap).count(bads).shown >= _SIGHTINGS_TO_FOLLOW:
                return Followed(gap)
    return None


def _outputs(lab: Lab, end: Variant, count: int) -> list[str]:
    """Return the first so many outputs of an end. Raise `EndFailed` if it gives none."""
    endings = lab.records().endings[end]
    while True:
        outputs = [ending for ending in endings if isinstance(ending, str)]
        if len(outputs) >= count:
            return outputs[:count]
        if len(endings) >= LAUNCHES_TO_SKIP + _OTHER_FAILURES_IN_A_ROW * len(outputs):
            raise EndFailed(end)
        lab.launch([end], "reproduce")


def _has_run(records: Records, variant: Variant) -> bool:
    return any(isinstance(ending, str) for ending in records.endings[variant])


def _runs(lab: Lab, variant: Variant) -> bool:
    """Return whether one of a few launches works."""
    records = lab.records()
    while not _has_run(records, variant) and len(records.endings[variant]) < LAUNCHES_TO_SKIP:
        lab.launch([variant], "reproduce")
    return _has_run(records, variant)
