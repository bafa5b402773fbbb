"""The notice that explains a leeway, where one keeps a change from counting."""

from collections.abc import Iterator

from perfbisect.commands.command_words import command_options
from perfbisect.report.document import TextLine, literal, series
from perfbisect.report.phrases import figure, unit_of
from perfbisect.result import Change, Result, TargetResult, with_upstream

_MAX_METRICS = 4


def leeway_notice(result: Result) -> Iterator[TextLine]:
    """Yield one notice for the whole run, with the largest such leeway of each metric, if there is any."""
    changes = [change for target in result.targets for change in _shown_changes(target)]
    excused = [change for change in changes if change.is_excused(result.min_effect)]
    if not excused:
        return
    largest = {change.metric: change for change in sorted(excused, key=lambda change: change.leeway or 0)}
    sizes: list[TextLine] = [
        [f"{figure(change.leeway or 0)}{unit_of(change)} in ", literal(metric)]
        for metric, change in largest.items()
    ]
    notice: list[TextLine] = [
        "A change counts only where it is surely beyond its leeway, which is ",
        series(sizes, most=_MAX_METRICS),
        ". An equally good build may reply in other words, and that alone can cost so much.",
    ]
    if result.runs_a_model and not _is_own_chat(result):
        notice.append(" `--workload chat` has next to none.")
    yield notice


def _is_own_chat(result: Result) -> bool:
    options = dict(command_options(result)[0])
    return options.get("--workload") == "chat" and "--replay" not in options


def _shown_changes(target: TargetResult) -> Iterator[Change]:
    yield from target.metrics
    for finding in with_upstream(target.findings):
        yield from finding.metrics
        for changes in finding.other_targets.values():
            yield from changes
    if target.sweep:
        for cell in target.sweep.cells:
            yield from cell.metrics
    if target.look_back:
        for older in target.look_back.tried:
            yield from older.metrics
    if target.cheaper:
        for tried in target.cheaper.tried:
            yield from tried.metrics
