"""Measured changes as figures, phrases and tables."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from perfbisect.events import Speed
from perfbisect.report.document import Grid
from perfbisect.report.escape import one_line
from perfbisect.report.text import Line, literal, plural, series, strong
from perfbisect.result import Change, Result

MAX_ROWS = 12  # with more metrics than this, those that moved together share a row
MAX_CELLS = 60
MAX_GROUPS = 4  # in each direction


def percent(change: float) -> str:
    return f"{change:+z.1%}" if abs(change) < 1e4 else f"{change:.1e}x"


def figure(value: float) -> str:
    """Four significant digits, and no exponent at any size that people write out."""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def speeds_text(speeds: Iterable[Speed], *, with_change: bool = False) -> str:
    return ", ".join(
        f"{one_line(each.metric, 40)} {figure(each.before)} → {figure(each.after)}{unit_of(each)}"
        + f" ({percent(each.after / each.before - 1)})" * with_change
        for each in speeds
    )


def unit_of(change: Change | Speed) -> str:
    return f" {one_line(change.unit, 30)}" if change.unit else ""


def moved(change: Change, result: Result) -> bool:
    return change.is_clear(result.min_effect)


def worse(change: Change) -> bool:
    return (change.change < 0) == (change.better == "higher")


def size(change: Change) -> float:
    """The same for a halving and a doubling."""
    return abs(math.log(max(1 + change.change, 1e-9)))


def largest_first(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=size, reverse=True)


def marked(change: Change, result: Result) -> Line:
    return strong(percent(change.change)) if moved(change, result) else percent(change.change)


def phrase(changes: Sequence[Change], result: Result) -> Line:
    """`pp128` 313 → 158 t/s (-49.5%), for a few metrics, or for the largest of many."""
    if len(changes) > 3:
        largest = largest_first(changes)[0]
        return [_counted(changes), ", most of all ", phrase([largest], result)]
    return series(
        [literal(c.metric), f" {_from_to(c, result)} (", strong(percent(c.change)), ")"] for c in changes
    )


def so_far(measured: Sequence[Change], result: Result) -> Line:
    """A sentence on the gaps of a run that reached no answer. A few rounds may leave a large one unclear."""
    gaps = [change for change in measured if abs(change.change) >= result.min_effect]
    shown = [change for change in gaps if worse(change)] or gaps
    return [" So far, unconfirmed: ", phrase(shown, result), "."] if shown else ""


def brief(changes: Sequence[Change], result: Result) -> Line:
    """Each metric's change alone, saying which are not clear of the noise."""
    ordered = largest_first(changes) if len(changes) > 4 else changes
    items = (
        (literal(c.metric), f" {percent(c.change)}", "" if moved(c, result) else f" ({_outcome(c, result)})")
        for c in ordered
    )
    return series(items, most=4)


def table(title: Line, sides: tuple[Line, Line], changes: Sequence[Change], result: Result) -> Grid:
    swept = any(change.setting is not None for change in changes)
    groups = [[change] for change in changes]
    if not swept and len(changes) > MAX_ROWS:
        groups = together(changes, result)
    elif len(changes) > MAX_CELLS:  # a sweep is read cell by cell, so it is cut rather than grouped
        groups = [[change] for change in largest_first(changes)[:MAX_CELLS]]
        title = [title, f" The {MAX_CELLS} largest changes of {len(changes)}:"]
    rows = [[setting_of(group[0])] * swept + _row(group, result) for group in groups]
    header: list[Line] = ["Setting"] * swept
    header += ["Test", *sides, "Change", "95% interval", "Result"]
    return Grid(title, header, "l" * swept + "lrrrrl", rows)


def setting_of(change: Change) -> Line:
    return literal(change.setting) if change.setting else "as given"


def together(changes: Sequence[Change], result: Result) -> list[list[Change]]:
    """Groups of metrics that moved alike, each led by its largest change."""
    groups: list[list[Change]] = []
    for direction in (True, False):
        side = largest_first(c for c in changes if moved(c, result) and worse(c) == direction)
        gaps = sorted(((size(a) - size(b), i) for i, (a, b) in enumerate(pairwise(side), 1)), reverse=True)
        cuts = sorted(index for gap, index in gaps[: MAX_GROUPS - 1] if gap > 2 * result.min_effect)
        groups += [side[start:end] for start, end in pairwise([0, *cuts, len(side)])]
    groups.append(largest_first(change for change in changes if not moved(change, result)))
    return [group for group in groups if group]


def shared_parts(names: Iterable[str], separator: str) -> list[str]:
    """The parts that all these names have, in the first one's order."""
    first, *others = (re.split(separator, name[:500]) for name in names)
    common = set(first).intersection(*others)
    return [part for part in first if part and part in common]


def _outcome(change: Change, result: Result) -> str:
    if moved(change, result):
        return "worse" if worse(change) else "better"
    low, high = change.interval
    return "no clear change" if low <= 0 <= high else f"under {100 * result.min_effect:g}%"


def _row(group: Sequence[Change], result: Result) -> list[Line]:
    first = group[0]
    outcomes = {_outcome(change, result) for change in group}
    outcome = " or ".join(sorted(outcomes))
    if len(group) == 1:
        sides = [_amount(value, first, result) for value in (first.before, first.after)]
        low, high = map(percent, first.interval)
        return [literal(first.metric), *sides, marked(first, result), f"{low} to {high}", outcome]
    ordered = sorted(group, key=lambda change: change.change)
    ends = {percent(change.change): marked(change, result) for change in (ordered[0], ordered[-1])}
    example: Line = [", such as ", literal(first.metric)] if moved(first, result) else ""
    return [[_counted(group), example], "", "", series(ends.values(), " to "), "", outcome]


def _counted(group: Sequence[Change]) -> Line:
    """How many, and the row labels that they share: those say what kind of case is affected."""
    labels = [part for part in shared_parts((change.metric for change in group), "[:,]") if "=" in part]
    return [plural(len(group), "metric"), [" with ", literal(",".join(labels))] if labels else ""]


def _per_token(change: Change, result: Result) -> bool:
    """KoboldCpp's users think in milliseconds per token."""
    return result.project == "koboldcpp" and change.unit == "t/s" and change.before > 0 and change.after > 0


def _amount(value: float, change: Change, result: Result) -> str:
    text = figure(value) + unit_of(change)
    return f"{text} ({figure(1000 / value)} ms/T)" if _per_token(change, result) else text


def _from_to(change: Change, result: Result) -> str:
    text = f"{figure(change.before)} → {figure(change.after)}{unit_of(change)}"
    if _per_token(change, result):
        return f"{text}, or {figure(1000 / change.before)} → {figure(1000 / change.after)} ms/T"
    return text
