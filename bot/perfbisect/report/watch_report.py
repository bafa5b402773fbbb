"""What a pass of `watch` has to tell: its news, and what kept it from judging."""

from collections.abc import Iterator

from perfbisect.report.answer import identify_step
from perfbisect.report.document import (
    Block,
    Listing,
    Paragraph,
    Rank,
    TextLine,
    capped,
    literal,
    safe_label,
    strong,
)
from perfbisect.report.phrases import (
    CommitNames,
    clear_changes,
    describe_changes,
    size_of,
    sought_changes,
    split_error,
)
from perfbisect.report.symptoms import in_its_words, what_it_did
from perfbisect.result import Change, News, OpenSpan, Result, largest_first

NEWS_TITLES = {
    "slowdown": "Slowdown",
    "slide": "Slow slide",
    "speedup": "Speed-up",
    "failure": "Failure",
    "fix": "Fixed",
}
_HOW_TO_ACCEPT = (
    "Each pass tries again. To give up what is not judged up to a commit, "
    "name that commit in `--accept` or in the config's `watch.accept`."
)


def changes_in_news(news: News) -> list[Change]:
    """Return the changes that a piece of news is about."""
    [target] = news.result.targets
    if target.findings:
        return list(target.findings)
    return sought_changes(target.metrics, news.result) or target.metrics


def headline(news: News) -> TextLine:
    """Return the first line of a piece of news."""
    return [strong(NEWS_TITLES[news.kind]), " on ", literal(news.series), ": ", what_happened(news)]


def what_happened(news: News) -> TextLine:
    """Return the part of a headline that names the commit and the change."""
    result = news.result
    if result.seeks_symptom:
        return _what_became_of_a_failure(news)
    names = CommitNames(result)
    change = describe_changes(changes_in_news(news), result)
    findings = result.targets[0].findings
    if not findings:
        ends: TextLine = [names.name(result.good), " to ", names.name(result.bad)]
        return ["from ", ends, ", ", change, ", with no one commit to blame."]
    cause = identify_step(findings, names, link_pull_requests=True)
    if news.kind == "fix":
        culprit = names.hash_and_label(news.commits[-1])
        return [cause, " brings back the speed that ", culprit, " lost: ", change, "."]
    return [cause, " changed ", change, "."]


def _what_became_of_a_failure(news: News) -> TextLine:
    result = news.result
    names = CommitNames(result)
    findings = result.targets[0].findings
    culprit = names.hash_and_label(news.commits[-1])
    if not findings:
        return [
            names.name(result.bad),
            " runs again. No commit fixed it: ",
            culprit,
            " itself no longer fails.",
        ]
    cause = identify_step(findings, names, link_pull_requests=True)
    if news.kind == "fix":
        return [cause, " ends the failure that came with ", culprit, "."]
    assert findings[0].symptom
    symptom = findings[0].symptom
    return [cause, " ", what_it_did(symptom, result), ": ", in_its_words(symptom), "."]


def issue_title(news: News) -> str:
    """Return the title of an issue. It cannot quote, so it has no subject, which could mention someone."""
    names = CommitNames(news.result)
    if news.kind == "failure":
        symptom = news.result.targets[0].findings[0].symptom
        assert symptom
        kind = symptom.kind.replace("_", " ")  # The program's own words could mention someone too.
        return f"Failure in {_commits_in_title(news)}: {kind} on {safe_label(news.series)}"
    largest = largest_first(changes_in_news(news))[0]
    change = f"{safe_label(largest.metric)} {size_of(largest)} on {safe_label(news.series)}"
    if news.kind == "slide":
        good = safe_label(names.brief(news.result.good))
        bad = safe_label(names.brief(news.result.bad))
        return f"Slow slide from {good} to {bad}: {change}"
    return f"Slowdown in {_commits_in_title(news)}: {change}"


def _commits_in_title(news: News) -> str:
    sha = news.commits[-1]
    where = sha[:9]
    label = safe_label(CommitNames(news.result).commit(sha).label or "")
    if label:
        where += f" ({label})"
    if len(news.commits) > 1:
        where = f"{len(news.commits)} commits up to {where}"
    return where


def trouble_blocks(result: Result) -> Iterator[Block]:
    """Yield a pass's notices, failures and open spans. What leaves commits unjudged ranks as an answer."""
    yield from map(Paragraph, result.notices)
    for target in result.targets:
        lead: TextLine = [literal(target.name), ": "]
        for notice in target.notices:
            yield Paragraph([lead, notice])
        cause, output = split_error(target)
        if cause:
            yield Paragraph([lead, strong("Failed:"), " ", cause], Rank.ANSWER)
        elif target.stopped:
            yield Paragraph([lead, strong("Unfinished:"), " ", target.stopped], Rank.ANSWER)
        if output:
            yield Listing("", output)
        for line in capped([_not_judged(span, CommitNames(result)) for span in target.open_spans or ()]):
            yield Paragraph([lead, line], Rank.ANSWER)
    if any(target.open_spans for target in result.targets):
        yield Paragraph(_HOW_TO_ACCEPT)


def _not_judged(span: OpenSpan, names: CommitNames) -> TextLine:
    ends: TextLine = [names.name(span.good), " to ", names.name(span.bad)]
    return [strong("Not judged"), " from ", ends, ": ", span.summary]


def untold_news(result: Result) -> list[News]:
    """Return the news that no earlier pass has told."""
    return [news for news in result.news or () if news.is_new]


def has_news(result: Result) -> bool:
    """Return whether a pass has anything to tell."""
    return any(trouble_blocks(result)) or bool(untold_news(result))


def no_news_answer(result: Result) -> TextLine:
    """Return the answer of a quiet pass. A change with no commit to blame is no news, but is not denied."""
    tip = CommitNames(result).name(result.bad)
    moved = []
    for target in result.targets:
        moved += clear_changes(target.metrics, result)
    if not moved:
        return [strong("Nothing changed"), " up to ", tip, "."]
    return [
        strong("No step"),
        " up to ",
        tip,
        ". The new commits read ",
        describe_changes(moved, result),
        ".",
    ]
