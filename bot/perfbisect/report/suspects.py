"""The steps that a search suspects, but has not confirmed."""

from collections.abc import Iterator

from perfbisect.quantities import plural
from perfbisect.report.document import Block, Bullets, Paragraph, TextLine, strong
from perfbisect.report.phrases import CommitNames, describe_changes, interval_of, sought_changes
from perfbisect.result import Result, Suspect, TargetResult

_MAX_SUSPECTS = 3
_MAX_COMMITS = 5


def suspect_blocks(result: Result, target: TargetResult, where: TextLine) -> Iterator[Block]:
    """Yield each suspect with its size and its commits. `where` may name the target, and may be empty."""
    suspects = [suspect for suspect in target.suspects or () if not suspect.could_be_anything]
    names = CommitNames(result)
    for place, suspect in enumerate(suspects[:_MAX_SUSPECTS]):
        title = [
            strong(_label(suspect, place, result, target)),
            where,
            ": ",
            _size(suspect, result),
            _span(suspect, names),
        ]
        listed = [names.with_subject(sha) for sha in suspect.commits[:_MAX_COMMITS]]
        if suspect.commit_count > len(listed):
            listed.append(f"… and {suspect.commit_count - len(listed)} more.")
        yield Bullets(title, listed)
    if len(suspects) > _MAX_SUSPECTS:
        yield Paragraph(f"result.json has {plural(len(suspects) - _MAX_SUSPECTS, 'more suspect')}.")


def _label(suspect: Suspect, place: int, result: Result, target: TargetResult) -> str:
    # A gap that no finding explains has to lie somewhere, which backs the likeliest place for it.
    gaps = {gap.metric for gap in sought_changes(target.metrics, result)}
    is_backed = place == 0 and not target.findings and suspect.metric in gaps
    if not (is_backed or suspect.is_clear(0)):
        return "Weak suspect, which may well be no step at all"
    return "Less likely suspect, not confirmed" if place else "Likeliest suspect, not confirmed"


def _size(suspect: Suspect, result: Result) -> TextLine:
    size = [describe_changes([suspect], result)]
    if not suspect.is_exact:
        size.append(f", 95% interval {interval_of(suspect)}")
    if suspect.on_cheaper_workload:
        size.append(", on the cheaper workload")
    return size


def _span(suspect: Suspect, names: CommitNames) -> TextLine:
    if suspect.commit_count == 1:
        return ", at this commit:"
    count = plural(suspect.commit_count, "commit")
    return [f", in the {count} after ", names.name(suspect.good), " up to ", names.name(suspect.bad), ":"]
