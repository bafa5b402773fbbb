"""One result for all that the passes have not told yet."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

from perfbisect.result import OpenSpan, Result, Span, TargetResult
from perfbisect.series import Pass, by_series

RECENT = timedelta(days=14)  # for which a result repeats news, so that a job that posts it may fail


def add_passes(result: Result, stored: Sequence[Pass], made: Collection[int]) -> None:
    """`result` has a target for each series, which says why if it is unfinished. `made`: this command's."""
    since, targets = (datetime.now(UTC) - RECENT).isoformat(), {each.name: each for each in result.targets}
    result.news = []
    for each, own in ((each, each.result) for each in stored if each.result and each.judged):
        recent = (news for news in own.news or () if not each.is_told or news.at > since)
        result.news += [news.model_copy(update={"is_new": not each.is_told}) for news in recent]
        if not each.is_told:
            found = own.targets[0].model_copy(update={"name": each.name}, deep=True)
            if each.number not in made:
                found.builds = found.launches = 0
            for finding in found.findings:
                finding.bisect_log = f"{each.run}/{finding.bisect_log}"
            result.commits |= own.commits
            targets[each.name] = _joined(targets.get(each.name), found)
    result.targets = list(targets.values())
    series = by_series(stored)
    for target in result.targets:
        _add_open_spans(target, series[target.name][-1].open_spans if target.name in series else [])


def _add_open_spans(target: TargetResult, spans: Sequence[OpenSpan]) -> None:
    """They are told by every pass, until they are judged."""
    target.open_spans = [*spans, *(target.open_spans or ())]
    for good, bad in dict.fromkeys((span.good, span.bad) for span in target.open_spans):
        target.remaining.append(Span(good=good, bad=bad))
    if target.open_spans and target.verdict == "not_reproduced":
        target.verdict = "inconclusive"


def _joined(known: TargetResult | None, found: TargetResult) -> TargetResult:
    if known:
        if known.error or known.stopped or found.verdict == "not_reproduced":
            found.verdict = known.verdict
        found.error, found.stopped, found.remaining = known.error, known.stopped, known.remaining
        found.findings[:0], found.notices[:0] = known.findings, known.notices
        found.builds, found.launches = found.builds + known.builds, found.launches + known.launches
    return found
