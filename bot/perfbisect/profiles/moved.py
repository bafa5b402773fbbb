"""Tells where the time moved between the profiled launches of two builds, and finds those places' source."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from perfbisect.git.repository import Repository
from perfbisect.git.source_code import definitions, files_named
from perfbisect.profiles.profiler import Recording, without_parameters
from perfbisect.result import Change, Kernel, Source, Time

_MOST_ROWS = 10
_LEAST_SHARE = 0.03  # A row has at least this share of the change.
_LEAST_SHARE_IF_NEW = 0.005  # One that appeared or vanished is news even if it is small.
_LEAST_SECONDS = 0.005  # Starting a program varies by about as much.
_MOST_SHIFTED = 10  # The rows may move by this many times the whole change, before it counts as chance.
_ALIKE_TIMES = 0.15
_VANISHED = 20  # A name counts as gone once its time is this many times smaller.
_STALLED = 1.1  # A launch has stalled if it takes this many times as long as the fastest of its build.
_Z_LISTED = 3  # Under this many standard errors of sampling, a row may be chance.
_Z_WANTED = 6  # The whole change needs this many, so that a row with half of it can be listed.

Sides = tuple[Sequence[Recording], Sequence[Recording]]  # the launches before and after a change


@dataclass(frozen=True)
class Moved:
    """Where the time of a change went."""

    kernels: list[Kernel]
    others: Time  # the kernels and functions that are not listed
    outside: Time  # the time outside every kernel and function
    exceeds_metric: bool  # The launch changed by more than the metric, so some of it is untimed work.


@dataclass
class _MeanLaunch:
    """The mean launch of one build."""

    total: float
    seconds: defaultdict[str, float]
    counts: defaultdict[str, float]
    samples: float  # the number in all of its launches together

    @property
    def inside(self) -> float:
        """Return the time within all kernels and functions."""
        return sum(self.seconds.values())

    def scale_rows(self, factor: float) -> None:
        for name in self.seconds:
            self.seconds[name] *= factor

    def merge_rows(self, names: Sequence[str], into: str) -> None:
        for column in (self.seconds, self.counts):
            amount = sum(column.pop(name, 0) for name in names)
            column[into] += amount

    def sampling_error(self, seconds: float) -> float:
        one_sample = self.inside / max(self.samples, 1)
        # Even a function with no sample may have had one's worth of time.
        return math.sqrt(max(seconds, one_sample) * one_sample)


def is_enough(sides: Sides, change: Change, *, sampled: bool) -> bool:
    """Return whether more profiled launches would add little."""
    sides = _without_stalls(sides)
    if sampled:
        for launches, usual in zip(sides, (change.before, change.after), strict=True):
            if _sample_count(launches) < _samples_wanted(change):
                return False
            is_slow = (launches[0].value / usual) ** _time_exponent(change) > _STALLED
            if is_slow and len(launches) == 1:
                return False
    if _is_timed(sides):
        return True
    # A whole launch has no measured time to be scaled to, so it has to show the change itself.
    before = fmean(launch.value for launch in sides[0])
    after = fmean(launch.value for launch in sides[1])
    return 0.7 < math.log(after / before) / math.log1p(change.change) < 1.4


def where_it_moved(sides: Sides, change: Change, *, sampled: bool) -> Moved | None:
    """Return where the time of a change went, or None if the launches do not show that."""
    sides = _without_stalls(sides)
    work = sides[0][0].work if _is_timed(sides) else None
    before = _mean_launch(sides[0], work)
    after = _mean_launch(sides[1], work)
    if work:
        _scale_to_verdict((before, after), sides, change, sampled=sampled)
    _match_instances(before, after)
    _match_renamed(before, after, sampled=sampled)
    if not _has_direction_of(change, before, after):
        return None
    if not work and not _differ_clearly(sides, before, after):
        return None

    whole = after.total - before.total
    rows = _changed_rows(before, after, sampled=sampled)
    others = _time(
        before.inside - sum(row.before for row in rows), after.inside - sum(row.after for row in rows), whole
    )
    outside = _time(before.total - before.inside, after.total - after.inside, whole)
    if not rows and outside.share < 0.5:
        return None
    exceeds_metric = False
    if not work:
        exceeds_metric = abs(math.log(after.total / before.total) / math.log1p(change.change)) > 1.5
    return Moved(sorted(rows, key=lambda row: -row.share), others, outside, exceeds_metric)


def why_not_shown(sides: Sides, change: Change, *, sampled: bool) -> str:
    """Return what was seen of launches for which `where_it_moved` has no answer."""
    sides = _without_stalls(sides)
    if not _is_timed(sides):
        before = _mean_launch(sides[0], None)
        after = _mean_launch(sides[1], None)
        if not (_has_direction_of(change, before, after) and _differ_clearly(sides, before, after)):
            return (
                f"Whole launches took {before.total:.3f} s before and {after.total:.3f} s after: "
                "the timed work is short, or each launch runs for a fixed time"
            )
    samples = min(map(_sample_count, sides))
    if sampled and samples < _samples_wanted(change):
        return (
            f"They are too short to sample: one build gave {samples:.0f} samples, "
            f"and this change needs about {_samples_wanted(change):.0f}"
        )
    return "No single function or kernel changed by enough to be listed"


def _changed_rows(before: _MeanLaunch, after: _MeanLaunch, *, sampled: bool) -> list[Kernel]:
    """Return the kernels or functions that changed most, of those whose change stands out."""
    whole = after.total - before.total
    rows = []
    for name in sorted({*before.seconds, *after.seconds}):
        was = before.seconds[name]
        now = after.seconds[name]
        least_change = abs(whole) * (_LEAST_SHARE if was and now else _LEAST_SHARE_IF_NEW)
        if sampled:
            error = math.hypot(before.sampling_error(was), after.sampling_error(now))
            least_change = max(least_change, _Z_LISTED * error)
        if abs(now - was) < least_change:
            continue
        row = Kernel(name=name, **dict(_time(was, now, whole)))
        if not sampled:
            row.calls_before = round(before.counts[name])
            row.calls_after = round(after.counts[name])
        rows.append(row)
    return sorted(rows, key=lambda row: -abs(row.share))[:_MOST_ROWS]


def _time(was: float, now: float, whole_change: float) -> Time:
    return Time(before=max(was, 0), after=max(now, 0), share=(now - was) / whole_change)


def _samples_wanted(change: Change) -> float:
    return 2 * (_Z_WANTED / math.log1p(change.change)) ** 2


def _sample_count(launches: Sequence[Recording]) -> float:
    return sum(sum(launch.counts.values()) for launch in launches)


def _time_exponent(change: Change) -> int:
    """Return the power that turns the metric into a time."""
    return -1 if change.better == "higher" else 1


def _is_timed(sides: Sides) -> bool:
    """Return whether every recording is of the timed work alone, and none of a whole launch."""
    return all(launch.work for launch in (*sides[0], *sides[1]))


def _without_stalls(sides: Sides) -> Sides:
    """Drop the launches that stalled. While one thread is held up the others spin, and seem to be slower."""

    def steady(launches: Sequence[Recording]) -> list[Recording]:
        times = [launch.total / (launch.work or 1) for launch in launches]
        return [launch for launch, time in zip(launches, times, strict=True) if time <= _STALLED * min(times)]

    return steady(sides[0]), steady(sides[1])


def _has_direction_of(change: Change, before: _MeanLaunch, after: _MeanLaunch) -> bool:
    return (after.total - before.total) * change.change * _time_exponent(change) > 0


def _differ_clearly(sides: Sides, before: _MeanLaunch, after: _MeanLaunch) -> bool:
    """Return whether the two builds' whole launches clearly differ in length.

    Those of a benchmark that runs for a fixed time do not: they are as long, and do other work.
    """
    totals_before = sorted(launch.total for launch in sides[0])
    totals_after = sorted(launch.total for launch in sides[1])
    shorter, longer = sorted([totals_before, totals_after])
    if shorter[-1] >= longer[0]:
        return False
    names = {*before.seconds, *after.seconds}
    shifted = sum(abs(after.seconds[name] - before.seconds[name]) for name in names)
    return abs(after.total - before.total) >= max(_LEAST_SECONDS, shifted / _MOST_SHIFTED)


def _mean_launch(launches: Sequence[Recording], work: int | None) -> _MeanLaunch:
    """Return the mean launch for this much work, since a benchmark may repeat its work until a time is up."""
    mean = _MeanLaunch(0, defaultdict(float), defaultdict(float), _sample_count(launches))
    for launch in launches:
        factor = work / launch.work if work and launch.work else 1
        weight = factor / len(launches)
        mean.total += launch.total * weight
        for name, seconds in launch.seconds.items():
            mean.seconds[name] += seconds * weight
            mean.counts[name] += launch.counts[name] * weight
    return mean


def _scale_to_verdict(means: Sequence[_MeanLaunch], sides: Sides, change: Change, *, sampled: bool) -> None:
    """Make each mean add up to the time that the report gives it, without drift or the profiler's cost."""
    exponent = _time_exponent(change)
    for mean, launches, measured in zip(means, sides, (change.before, change.after), strict=True):
        factor = measured**exponent / fmean(launch.value**exponent for launch in launches)
        mean.total *= factor
        if sampled and mean.inside:  # Samples tell only shares, whereas a GPU's own times hold.
            mean.scale_rows(min(factor, mean.total / mean.inside))
    # Timing each call can slow it. The same factor for both builds leaves unchanged what did not change.
    factor_to_fit = 1.0
    for mean in means:
        if mean.inside:
            factor_to_fit = min(factor_to_fit, mean.total / mean.inside)
    for mean in means:
        mean.scale_rows(factor_to_fit)


def _match_instances(before: _MeanLaunch, after: _MeanLaunch) -> None:
    """Give one row to the instances of a template that vanished and those that appeared."""
    vanished = _by_template(before.seconds.keys() - after.seconds.keys())
    appeared = _by_template(after.seconds.keys() - before.seconds.keys())
    for template in sorted(vanished.keys() & appeared.keys()):
        old_names = vanished[template]
        new_names = appeared[template]
        name = new_names[0] if len(old_names) == len(new_names) == 1 else f"{template}<…>"
        before.merge_rows(old_names, into=name)
        after.merge_rows(new_names, into=name)


def _by_template(names: Collection[str]) -> dict[str, list[str]]:
    grouped = defaultdict(list)
    for name in sorted(names):
        grouped[without_parameters(name)].append(name)
    return grouped


def _match_renamed(before: _MeanLaunch, after: _MeanLaunch, *, sampled: bool) -> None:
    """Give one row to a name and the one that took over its time and calls, by a rename or by inlining."""
    vanished = _names_only_in(before, after)
    for new in _names_only_in(after, before)[:_MOST_ROWS]:
        for old in vanished[:_MOST_ROWS]:
            has_its_calls = sampled or math.isclose(before.counts[old], after.counts[new], rel_tol=0.01)
            if has_its_calls and math.isclose(before.seconds[old], after.seconds[new], rel_tol=_ALIKE_TIMES):
                before.merge_rows([old], into=new)
                after.merge_rows([old], into=new)
                vanished.remove(old)
                break


def _names_only_in(mean: _MeanLaunch, other: _MeanLaunch) -> list[str]:
    """Return the names that take next to no time in the other launch, with the longest-running first."""
    names = [
        name for name, seconds in mean.seconds.items() if other.seconds.get(name, 0) < seconds / _VANISHED
    ]
    return sorted(names, key=lambda name: mean.seconds[name], reverse=True)


def sources(
    repository: Repository, commit: str, names: Sequence[str], inputs: Collection[str]
) -> dict[str, Source]:
    """Return where the commit defines each name of a profile. One with namesakes in several files has none.

    `inputs` are the files that the build read, if they are known, and settle which namesake is meant.
    """
    candidates = {name: _source_names(name) for name in names}
    functions: set[str] = set()
    for source_names in candidates.values():
        functions.update(filter(str.isidentifier, source_names))
    defined = definitions(repository, commit, functions)

    found = {}
    for name, source_names in candidates.items():
        for source_name in source_names:
            if source_name in defined:
                places = defined[source_name]
            else:
                places = files_named(repository, commit, source_name)
            if not places:
                continue
            if built := [place for place in places if place.path in inputs]:
                places = built
            if len({place.path for place in places}) == 1:
                found[name] = max(places, key=lambda place: place.lines)  # The others are mostly stubs.
            break
    return found


def function_name(name: str) -> str:
    """Return a profile's name without its namespace and its template parameters."""
    return without_parameters(name).rpartition("::")[2]


def _source_names(name: str) -> list[str]:
    """Return the functions and files that a profile's name may stand for, with the likeliest first."""
    is_ggml_operation = re.fullmatch(r"[A-Z\d_ ]+", without_parameters(name))
    if not is_ggml_operation:
        function = function_name(name)
        return [function] if function.isidentifier() else []
    # An operation has a shader or a function of its name, or of the start of its name.
    words = without_parameters(name).rpartition(" ")[2].lower().split("_")
    source_names = []
    for length in range(len(words), 0, -1):
        start = "_".join(words[:length])
        source_names += [f"{start}.comp", f"ggml_vk_{start}"]
    return source_names
