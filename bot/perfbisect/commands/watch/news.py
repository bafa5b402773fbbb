"""Turns the changes of speed that a pass has confirmed into news."""

from collections.abc import Sequence
from typing import Literal

from perfbisect.commands.explain.culprit import Culprit, cost_of, culprits_of
from perfbisect.commands.explain.questions import explain_briefly, explain_fully
from perfbisect.commands.run import Run
from perfbisect.commands.upstream import follow_upstream
from perfbisect.commands.watch.labs import PassLabs
from perfbisect.commands.watch.start import is_on
from perfbisect.git.repository import Repository
from perfbisect.journal.journal import now
from perfbisect.result import News, Result, TargetResult
from perfbisect.search.fixes import Slowdown, fixed_by
from perfbisect.search.nightly import Examination

_MOST_COMMITS_OF_A_SLIDE = 500  # This is enough to tell that another target's slide is the same one.


def news_of_speed(
    labs: PassLabs, bisects: Sequence[tuple[Examination, TargetResult]], series: str, told: Sequence[News]
) -> list[News]:
    """Return the slowdowns, slides, speed-ups and fixes that are new, in the order of the branch."""
    repository = labs.run.commits.repository
    told = [each for each in told if not each.result.seeks_symptom]
    confirmed = {}
    for examination, found in bisects:
        for each in _news_of_search(labs, examination, found, series):
            confirmed[_identity(each)] = each
    # A span that was left open may hold a step that has been told.
    for each in told:
        confirmed.pop(_identity(each), None)

    news: list[News] = []
    for each in sorted(
        confirmed.values(), key=lambda each: repository.count(ends_on_branch(repository, each)[1])
    ):
        fixes = _as_fixes(labs, each, [*told, *news]) if each.kind == "speedup" else []
        news += fixes or [each]
    return news


def _identity(news: News) -> tuple[str, ...]:
    findings = news.result.targets[0].findings
    commits = findings[0].commits if findings else news.commits
    return (news.result.find, *commits)


def _news_of_search(labs: PassLabs, examination: Examination, found: TargetResult, series: str) -> list[News]:
    """Return news for each step of a search, or for the slide that it found if it has none."""
    run = labs.run
    goal = examination.goal
    commits = run.commits.along(list(examination.line))

    def news(kind: Literal["slowdown", "slide", "speedup"], shas: list[str], target: TargetResult) -> News:
        result = run.as_bisect(commits, goal.find, target)
        return News(kind=kind, series=series, at=now(), commits=shas, result=result)

    if not found.findings:
        return [news("slide", commits.line[1:][-_MOST_COMMITS_OF_A_SLIDE:], found)]
    steps = []
    for culprit in culprits_of(labs.runner, commits, found, goal):
        if goal.find == "slower":
            explain_culprit(run, culprit)
        verdict = "culprit" if culprit.lead.kind == "commit" else "range"
        alone = found.model_copy(update={"findings": culprit.findings, "verdict": verdict})
        steps.append(news("slowdown" if goal.find == "slower" else "speedup", culprit.lead.commits, alone))
    return steps


def explain_culprit(run: Run, culprit: Culprit) -> None:
    for each in (culprit, *follow_upstream(run, culprit, culprit.goal)):
        explain_briefly(run, each)
        if run.request.options.explain:
            explain_fully(run, each)


def _as_fixes(labs: PassLabs, speedup: News, earlier: Sequence[News]) -> list[News]:
    """Return a speed-up as news of a fix, once for each earlier slowdown that it fixes."""
    repository = labs.run.commits.repository
    _, fix = ends_on_branch(repository, speedup)
    already_fixed = [each.commits for each in earlier if each.kind == "fix"]
    standing = [
        each
        for each in earlier
        if each.kind == "slowdown"
        and each.commits not in already_fixed
        and is_on(repository, each.commits[-1], fix)
    ]
    slowdowns = [Slowdown(*ends_on_branch(repository, each), _sizes(each.result)) for each in standing]
    gains = {metric: -size for metric, size in _sizes(speedup.result).items()}
    lab = labs.for_topic(f"fix {fix}")
    fixed = fixed_by(lab, lab.history, fix, gains, slowdowns, labs.run.request.config.search.min_effect)

    fixes = []
    for news, slowdown in zip(standing, slowdowns, strict=True):
        if slowdown in fixed:
            named = {sha: news.result.commits[sha] for sha in news.commits}
            result = speedup.result.model_copy(update={"commits": named | speedup.result.commits})
            fixes.append(
                speedup.model_copy(update={"kind": "fix", "commits": news.commits, "result": result})
            )
    return fixes


def _sizes(result: Result) -> dict[str, float]:
    return {finding.metric: cost_of(finding) for finding in result.targets[0].findings}


def ends_on_branch(repository: Repository, news: News) -> tuple[str, str]:
    """Return the commits before and after it on the branch, where a merge stands for all that it brought."""
    findings = news.result.targets[0].findings
    if not findings:
        return news.result.good, news.result.bad
    finding = findings[0]
    if finding.merges:
        return repository.parents(finding.merges[0])[0], finding.merges[0]
    return finding.parent, finding.commits[-1]
