"""The figures of the bug report, beside this run's."""

from collections.abc import Iterator

from perfbisect.report.changes import figure, percent
from perfbisect.report.document import Grid
from perfbisect.report.text import Line, literal
from perfbisect.result import Change, Reported, Result, TargetResult

_MOST_ROWS = 20


def beside(result: Result, target: TargetResult) -> Iterator[Grid]:
    if result.reported:
        rows = [_row(each, _ours(each.metric, target)) for each in result.reported[:_MOST_ROWS]]
        header = ["Test", "Reported, t/s", "Change", "Here, t/s", "Change"]
        yield Grid("The bug report's figures, and those of the two ends here:", header, "lrrrr", rows)


def _ours(metric: str, target: TargetResult) -> Change | None:
    """KoboldCpp's benchmark names only the phase."""
    same = (each for each in target.metrics if metric in (each.metric, each.metric[:2]))
    return next(same, None)


def _row(theirs: Reported, ours: Change | None) -> list[Line]:
    here = _pair(ours.before, ours.after) if ours else ["not measured", ""]
    return [literal(theirs.metric), *_pair(theirs.before, theirs.after), *here]


def _pair(before: float | None, after: float | None) -> list[str]:
    figures = " → ".join("?" if each is None else figure(each) for each in (before, after))
    return [figures, percent(after / before - 1) if before and after else ""]
