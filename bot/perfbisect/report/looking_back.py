"""What a run with one version tried on its way back."""

from perfbisect.report import changes
from perfbisect.report.document import Block, Folded, Grid, Paragraph
from perfbisect.report.escape import one_line
from perfbisect.report.names import Names
from perfbisect.report.text import Line, literal, plural, series
from perfbisect.result import LookBack, OlderCommit, Result

_MOST_ROWS = 40


def how_far(look_back: LookBack, result: Result) -> Line:
    if not (end := look_back.farthest):
        return "no older commit has been measured yet"
    names, date = Names(result), Names(result).commit(end.commit).date
    return [
        names.name(end.commit),
        f", {plural(end.distance, 'commit')} back",
        f" ({one_line(date, 10)})" * bool(date),
    ]


def summary(look_back: LookBack, result: Result) -> list[Block]:
    if look_back.good:
        return [Paragraph(["Looking back from BAD found a GOOD: ", how_far(look_back, result), "."])]
    reached: Line = ["It looked as far as ", how_far(look_back, result), ". "] if look_back.farthest else ""
    limit = f"It can go no further. {one_line(look_back.limit, 400)}" if look_back.limit else ""
    return [Paragraph([reached, limit])] if reached or limit else []


def table(look_back: LookBack, result: Result) -> Folded:
    rows = [_row(older, result) for older in look_back.tried[:_MOST_ROWS]]
    return Folded("Older commits against BAD", [Grid("", ["Back", "Commit", "Change to BAD"], "rll", rows)])


def _row(older: OlderCommit, result: Result) -> list[Line]:
    measured = series(([literal(x.metric), " ", changes.marked(x, result)] for x in older.metrics), most=4)
    outcome: Line = measured if older.metrics else "the same build"
    return [
        str(older.distance),
        Names(result).both(older.commit),
        literal(one_line(older.skipped, 100)) if older.skipped else outcome,
    ]
