"""Where the time moved between the profiled launches of two builds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from perfbisect.profiles.names import stem
from perfbisect.profiles.profiler import Recording
from perfbisect.result import Change, Kernel, Time

_MOST_ROWS = 10
_LEAST_SHARE = 0.03  # for a row
_LEAST_SHARE_NEW = 0.005  # for one that appeared or vanished, which is news even if it is small
_LEAST_SECONDS = 0.005  # starting a program varies by about as much
_MOST_SHIFTED = 10  # times the whole change
_ALIKE = 0.15
_STALLED = 1.1  # times as long as the fastest launch of its build
_Z_LISTED = 3  # standard errors of sampling, under which a row may be chance
_Z_WANTED = 6  # for the whole change, so that a row with half of it can be listed

Sides = tuple[Sequence[Recording], Sequence[Recording]]


@dataclass(frozen=True)
class Moved:
    kernels: list[Kernel]
    others: Time
    outside: Time
    exceeds_metric: bool  # the launch changed by more than the metric, so some of it is untimed work


@dataclass
class _Side:
    """The mean launch of one build."""

    total: float
    seconds: dict[str, float]  # 0 for a name that it lacks
    counts: dict[str, float]
    samples: float

    def scale(self, factor: float) -> None:
        for name in self.seconds:
            self.seconds[name] *= factor

    @property
    def inside(self) -> float:
        return sum(self.seconds.values())

    def sampling_error(self, seconds: float) -> float:
        # Even a function with no sample may have had one's worth of time.
        return math.sqrt(max(seconds, one := self.inside / max(self.samples, 1)) * one)


def is_enough(sides: Sides, change: Change, *, sampled: bool) -> bool:
    """Whether more launches would add little."""
    size, sides = math.log1p(change.change), _without_stalls(sides)
    for side, usual in zip(sides, (change.before, change.after), strict=True) if sampled else ():
        is_slow = (side[0].value / usual) ** _power(change) > _STALLED
        if _samples(side) < _samples_wanted(change) or (is_slow and len(side) == 1):
            return False
    # A whole launch has no measured time to be scaled to, so it has to show the change itself.
    before, after = (fmean(each.value for each in side) for side in sides)
    return _is_timed(sides) or 0.7 < math.log(after / before) / size < 1.4


def where_it_moved(sides: Sides, change: Change, *, sampled: bool) -> Moved | None:
    """None if the launches do not show the change."""
    sides = _without_stalls(sides)
    work = sides[0][0].work if _is_timed(sides) else None
    before, after = (_mean(side, work) for side in sides)
    if work:
        _scale_to_verdict((before, after), sides, change, sampled=sampled)
    _match_instances(before, after)
    _match_renamed(before, after, sampled=sampled)
    whole = after.total - before.total
    if whole * change.change * _power(change) <= 0 or not (work or _is_clear(sides, before, after)):
        return None

    def time(was: float, now: float) -> Time:
        return Time(before=max(was, 0), after=max(now, 0), share=(now - was) / whole)

    def stands_out(was: float, now: float) -> bool:
        error = math.hypot(before.sampling_error(was), after.sampling_error(now)) * sampled
        least = _LEAST_SHARE if was and now else _LEAST_SHARE_NEW
        return abs(now - was) >= max(_Z_LISTED * error, least * abs(whole))

    rows = [
        Kernel(name=name, **dict(time(before.seconds[name], after.seconds[name])))
        for name in sorted({*before.seconds, *after.seconds})
        if stands_out(before.seconds[name], after.seconds[name])
    ]
    rows = sorted(rows, key=lambda row: -abs(row.share))[:_MOST_ROWS]
    for row in () if sampled else rows:
        row.calls_before, row.calls_after = round(before.counts[row.name]), round(after.counts[row.name])
    others = time(before.inside - sum(x.before for x in rows), after.inside - sum(x.after for x in rows))
    outside = time(before.total - before.inside, after.total - after.inside)
    if not rows and outside.share < 0.5:
        return None
    unexplained = not work and abs(math.log(after.total / before.total) / math.log1p(change.change)) > 1.5
    return Moved(sorted(rows, key=lambda row: -row.share), others, outside, unexplained)


def why_not_shown(sides: Sides, change: Change, *, sampled: bool) -> str:
    """Return what was seen of launches for which `where_it_moved` has no answer."""
    sides = _without_stalls(sides)
    if not _is_timed(sides):
        before, after = (_mean(side, None) for side in sides)
        if (after.total - before.total) * change.change * _power(change) <= 0 or not _is_clear(
            sides, before, after
        ):
            return (
                f"Whole launches took {before.total:.3f} s before and {after.total:.3f} s after: "
                "the timed work is short, or each launch runs for a fixed time"
            )
    samples = min(map(_samples, sides))
    if sampled and samples < _samples_wanted(change):
        return (
            f"They are too short to sample: one build gave {samples:.0f} samples, "
            f"and this change needs about {_samples_wanted(change):.0f}"
        )
    return "No single function or kernel changed by enough to be listed"


def _samples_wanted(change: Change) -> float:
    return 2 * (_Z_WANTED / math.log1p(change.change)) ** 2


def _without_stalls(sides: Sides) -> Sides:
    """While one thread is held up the others spin, which would read as a function that got slower."""

    def steady(side: Sequence[Recording]) -> list[Recording]:
        times = [each.total / (each.work or 1) for each in side]
        return [each for each, time in zip(side, times, strict=True) if time <= _STALLED * min(times)]

    return steady(sides[0]), steady(sides[1])


def _power(change: Change) -> int:
    """That turns the metric into a time."""
    return -1 if change.better == "higher" else 1


def _samples(side: Sequence[Recording]) -> float:
    return sum(sum(each.counts.values()) for each in side)


def _is_clear(sides: Sides, before: _Side, after: _Side) -> bool:
    """Of whole launches. Those of a benchmark that runs for a fixed time are as long, and do other work."""
    shorter, longer = sorted(sorted(each.total for each in side) for side in sides)
    shifted = sum(
        abs(after.seconds[name] - before.seconds[name]) for name in {*before.seconds, *after.seconds}
    )
    least = max(_LEAST_SECONDS, shifted / _MOST_SHIFTED)
    return shorter[-1] < longer[0] and abs(after.total - before.total) >= least


def _is_timed(sides: Sides) -> bool:
    return all(each.work for side in sides for each in side)


def _mean(launches: Sequence[Recording], work: int | None) -> _Side:
    """For the same work on both sides: a benchmark may repeat its work until a time is up."""
    side = _Side(0, defaultdict(float), defaultdict(float), _samples(launches))
    for each in launches:
        weight = (work / each.work if work and each.work else 1) / len(launches)
        side.total += each.total * weight
        for name, seconds in each.seconds.items():
            side.seconds[name] += seconds * weight
            side.counts[name] += each.counts[name] * weight
    return side


def _scale_to_verdict(means: Sequence[_Side], sides: Sides, change: Change, *, sampled: bool) -> None:
    """Each side's rows add up to the time that the report gives it, without drift or the profiler's cost."""
    power = _power(change)
    for mean, side, measured in zip(means, sides, (change.before, change.after), strict=True):
        factor = measured**power / fmean(each.value**power for each in side)
        mean.total *= factor
        if sampled:  # samples tell shares, whereas a GPU's own times hold
            mean.scale(min(factor, mean.total / (mean.inside or 1)))
    # Timing each call can slow it. The same factor for both keeps what did not change unchanged.
    room = min(1, *(mean.total / (mean.inside or mean.total) for mean in means))
    for mean in means:
        mean.scale(room)


def _match_instances(before: _Side, after: _Side) -> None:
    """Instances of one template that vanished and appeared are the same, with other parameters."""
    unmatched: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in sorted(before.seconds.keys() ^ after.seconds.keys()):
        unmatched[stem(name)][name in after.seconds].append(name)
    for shared, (gone, new) in unmatched.items():
        if gone and new:
            name = new[0] if len(gone) == len(new) == 1 else f"{shared}<…>"
            for side, names in ((before, gone), (after, new)):
                for sums in (side.seconds, side.counts):
                    sums[name] = sum([sums.pop(each) for each in names])


def _match_renamed(before: _Side, after: _Side, *, sampled: bool) -> None:
    """What takes over another's time, and its calls, was renamed or is inlined otherwise."""
    gone, new = (
        sorted(
            (name for name in own if other.get(name, 0) < own[name] / 20), key=own.__getitem__, reverse=True
        )
        for own, other in ((before.seconds, after.seconds), (after.seconds, before.seconds))
    )
    for name in new[:_MOST_ROWS]:
        for old in gone[:_MOST_ROWS]:
            has_its_calls = sampled or math.isclose(before.counts[old], after.counts[name], rel_tol=0.01)
            if has_its_calls and math.isclose(before.seconds[old], after.seconds[name], rel_tol=_ALIKE):
                for sums in (before.seconds, before.counts, after.seconds, after.counts):
                    sums[name] += sums.pop(old, 0)
                gone.remove(old)
                break
