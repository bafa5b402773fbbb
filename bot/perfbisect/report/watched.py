"""What a pass of `watch` has to tell."""

from collections.abc import Iterator

from perfbisect.report import changes
from perfbisect.report.answer import identify, sought
from perfbisect.report.document import Block, Listing, Paragraph, Rank
from perfbisect.report.escape import safe_label
from perfbisect.report.names import Names
from perfbisect.report.text import Line, capped, literal, strong
from perfbisect.result import Change, News, OpenSpan, Result

KINDS = {"slowdown": "Slowdown", "slide": "Slow slide", "speedup": "Speed-up", "fix": "Fixed"}
_TRIED_AGAIN = (
    "Each pass tries again. To give up what is not judged up to a commit, "
    "name that commit in `--accept` or in the config's `watch.accept`."
)


def measured(news: News) -> list[Change]:
    [target] = news.result.targets
    return [*target.findings] or sought(target.metrics, news.result) or target.metrics


def headline(news: News) -> Line:
    return [strong(KINDS[news.kind]), " on ", literal(news.series), ": ", what_happened(news)]


def what_happened(news: News) -> Line:
    names, findings = Names(news.result), news.result.targets[0].findings
    change = changes.phrase(measured(news), news.result)
    if not findings:
        ends = names.name(news.result.good), " to ", names.name(news.result.bad)
        return ["from ", ends, ", ", change, ", with no one commit to blame."]
    who = identify(findings, names, link=True)
    if news.kind == "fix":
        return [who, " brings back the speed that ", names.both(news.commits[-1]), " lost: ", change, "."]
    return [who, " changed ", change, "."]


def title(news: News) -> str:
    """For an issue. A title cannot quote, so it has no subject, which could mention someone."""
    names, largest = Names(news.result), changes.largest_first(measured(news))[0]
    what = f"{safe_label(largest.metric)} {changes.percent(largest.change)} on {safe_label(news.series)}"
    if news.kind == "slide":
        good, bad = (safe_label(names.brief(sha)) for sha in (news.result.good, news.result.bad))
        return f"Slow slide from {good} to {bad}: {what}"
    sha, label = news.commits[-1], safe_label(names.commit(news.commits[-1]).label or "")
    where = "in" if len(news.commits) == 1 else f"in {len(news.commits)} commits up to"
    return f"Slowdown {where} {sha[:9]}{f' ({label})' * bool(label)}: {what}"


def troubles(result: Result) -> Iterator[Block]:
    yield from map(Paragraph, result.notices)
    for target in result.targets:
        lead: Line = [literal(target.name), ": "]
        yield from (Paragraph([lead, notice]) for notice in target.notices)
        cause, _, output = (target.error or "").strip().partition("\n")
        if cause or target.stopped:
            state = strong("Failed:" if cause else "Unfinished:")
            yield Paragraph([lead, state, " ", cause or target.stopped or ""], Rank.ANSWER)
        if output:
            yield Listing("", output)
        spans = [_not_judged(result, span) for span in target.open_spans or ()]
        yield from (Paragraph([lead, line], Rank.ANSWER) for line in capped(spans))
    if any(target.open_spans for target in result.targets):
        yield Paragraph(_TRIED_AGAIN)


def _not_judged(result: Result, span: OpenSpan) -> Line:
    names = Names(result)
    ends: Line = ["from ", names.name(span.good), " to ", names.name(span.bad)]
    return [strong("Not judged"), " ", ends, ": ", span.summary]


def has_news(result: Result) -> bool:
    return any(troubles(result)) or any(each.is_new for each in result.news or ())


def no_news(result: Result) -> Line:
    """A change that no commit is to blame for is left to the anchor, but it is not denied."""
    tip = Names(result).name(result.bad)
    every = (change for target in result.targets for change in target.metrics)
    if clear := [change for change in every if change.is_clear(result.min_effect)]:
        return [
            strong("No step"),
            " up to ",
            tip,
            ". The new commits read ",
            changes.phrase(clear, result),
            ".",
        ]
    return [strong("Nothing changed"), " up to ", tip, "."]
