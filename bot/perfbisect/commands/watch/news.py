"""From what a pass has confirmed to its news: slowdowns, slides, speed-ups and fixes."""

from collections.abc import Iterator, Sequence

from perfbisect.commands.explain.culprit import Culprit, culprits_of, step_of
from perfbisect.commands.explain.steps import always, on_request
from perfbisect.commands.upstream import follow_upstream
from perfbisect.commands.watch.bench import RunBench
from perfbisect.commands.watch.start import is_on
from perfbisect.git.repository import Repository
from perfbisect.journal.records import now
from perfbisect.result import Finding, News, Result, TargetResult
from perfbisect.stats.fixes import Slowdown, fixed_by
from perfbisect.stats.watch import Search

_MOST_COMMITS = 500  # of a slide: enough to tell that another target's is the same one


def news_of(bench: RunBench, searches: Sequence[Search], series: str, earlier: Sequence[News]) -> list[News]:
    """In the order of the branch."""
    repository = bench.run.commits.repository
    known = {_identity(each) for each in earlier}
    found = {_identity(each): each for search in searches for each in _of_search(bench, search, series)}
    # A span that was left open may hold a step that has been told.
    unknown = [each for identity, each in found.items() if identity not in known]
    told: list[News] = []
    for each in sorted(unknown, key=lambda news: repository.count(_ends(repository, news)[1])):
        told += (each.kind == "speedup" and _fixes(bench, each, [*earlier, *told])) or [each]
    return told


def _identity(news: News) -> tuple[str, ...]:
    findings = news.result.targets[0].findings
    return news.result.find, *(findings[0].commits if findings else news.commits)


def _of_search(bench: RunBench, search: Search, series: str) -> Iterator[News]:
    run, found, goal = bench.run, bench.found(search), search.goal
    commits = run.commits.along(list(search.line))

    def news(kind: str, shas: Sequence[str], target: TargetResult) -> News:
        result = run.as_bisect(commits, goal.find, target)
        return News.model_validate(
            {"kind": kind, "series": series, "at": now(), "commits": shas, "result": result}
        )

    if not found.findings:
        yield news("slide", commits.line[1:][-_MOST_COMMITS:], found)
    for culprit in culprits_of(bench.runner, commits, found, goal):
        if goal.find == "slower":
            _explain(bench, culprit)
        verdict = "culprit" if culprit.lead.kind == "commit" else "range"
        alone = found.model_copy(update={"findings": culprit.findings, "verdict": verdict})
        yield news("slowdown" if goal.find == "slower" else "speedup", culprit.lead.commits, alone)


def _explain(bench: RunBench, culprit: Culprit) -> None:
    run = bench.run
    for each in (culprit, *follow_upstream(run, run.request, culprit, culprit.goal)):
        always(run, each, [bench.runner])
        if run.request.options.explain:
            on_request(run, each)


def _fixes(bench: RunBench, speedup: News, earlier: Sequence[News]) -> list[News]:
    repository, min_effect = bench.run.commits.repository, bench.run.request.config.search.min_effect
    _, fix = _ends(repository, speedup)
    closed = {tuple(each.commits) for each in earlier if each.kind == "fix"}
    open_ones = [
        (Slowdown(*_ends(repository, each), _sizes(each.result)), each)
        for each in earlier
        if each.kind == "slowdown"
        and tuple(each.commits) not in closed
        and is_on(repository, each.commits[-1], fix)
    ]
    gains = {metric: -size for metric, size in _sizes(speedup.result).items()}
    fixed = fixed_by(bench.measurer(f"fix {fix}"), fix, gains, [each for each, _ in open_ones], min_effect)
    return [
        speedup.model_copy(
            update={"kind": "fix", "commits": news.commits, "result": _naming(speedup.result, news)}
        )
        for slowdown, news in open_ones
        if slowdown in fixed
    ]


def _naming(result: Result, slowdown: News) -> Result:
    named = {sha: slowdown.result.commits[sha] for sha in slowdown.commits}
    return result.model_copy(update={"commits": named | result.commits})


def _sizes(result: Result) -> dict[str, float]:
    return {finding.metric: step_of(finding) for finding in result.targets[0].findings}


def _ends(repository: Repository, news: News) -> tuple[str, str]:
    """On the branch itself, where a merge stands for the commits that it brought."""
    findings: list[Finding] = news.result.targets[0].findings
    if not findings:
        return news.result.good, news.result.bad
    if merges := findings[0].merges:
        return repository.parents(merges[0])[0], merges[0]
    return findings[0].parent, findings[0].commits[-1]
