"""Makes one pass of one series, and turns what it has confirmed into news and into a point of the trends.

A pass is a run of its own, so a kill loses none of its launches.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median
from typing import Literal

from perfbisect.commands.explain.culprit import Culprit, cost_of, culprits_of
from perfbisect.commands.explain.questions import explain_briefly, explain_fully
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds
from perfbisect.commands.upstream import follow_upstream
from perfbisect.commands.watch.coverage import Coverage, Covered, PassLabs
from perfbisect.commands.watch.start import is_on, some_ancestors
from perfbisect.events import Listener
from perfbisect.git.naming import describe
from perfbisect.git.repository import Repository
from perfbisect.journal.journal import now
from perfbisect.lab.lab import JournalLab
from perfbisect.request import Request
from perfbisect.result import Change, News, Result, TargetResult
from perfbisect.search.fixes import Slowdown, fixed_by
from perfbisect.search.nightly import Examination
from perfbisect.search.outcome import Goal, Shift
from perfbisect.series import Level, Pass, what_changed

_FIRST_LAUNCHES = 3  # They only set the scale of the trends.
_MOST_COMMITS_OF_A_SLIDE = 500  # This is enough to tell that another target's slide is the same one.


def make_pass(
    begun: Pass, earlier: Sequence[Pass], request: Request, goal: Goal, listener: Listener
) -> tuple[Pass, list[str]]:
    """Return the finished pass, with the result of its run, and what is worth telling besides its news."""
    record = begun.model_copy()
    with ExitStack() as held:
        run = Run("watch", request, listener, held)
        repository = run.commits.repository
        [runner] = run.start([goal.min_effect, goal.false_blame, record.name])
        record.setup = runner.launch_key(run.patches)
        same_setup = _with_same_setup(earlier, record.setup)
        labs = PassLabs(run, runner)
        coverage = Coverage(labs, record, goal)
        covered = coverage.cover(record.anchor if same_setup else record.start)
        record.judged = covered.reached
        record.anchor = covered.anchor
        record.ancestors = some_ancestors(repository, covered.reached)
        record.open_spans = covered.open_spans

        bisects, newest_changes = _on_scale_of_series(labs, coverage.survey_lab, covered, same_setup)
        news = _news(labs, bisects, record.name, earlier)
        found = _target_result(runner.progress.name, news)
        newest = covered.line[-1]
        reference = _reference_of_newest(covered)
        if reference == covered.line[0]:
            found.metrics = newest_changes
        record.measured = newest
        record.commit = describe(repository, newest, run.commits.project.naming)
        if newest_changes:
            record.levels = _levels(newest_changes)
        else:  # The newest commit builds the same program as its reference.
            record.levels = _stored_levels(same_setup, reference) or _first_levels(
                coverage.survey_lab, newest
            )

        record.result = run.save([found], news)
        record.run = record.result.run
        [target] = record.result.targets
        record.facts = target.machine | {"model": target.model.name if target.model else ""}

    measured_before = [each for each in earlier if each.setup]
    if measured_before and not same_setup:
        change = what_changed(measured_before[-1].facts, record.facts)
        return record, [f"A new series begins, as {change}. No commit is blamed for that."]
    return record, []


def _target_result(name: str, news: Sequence[News]) -> TargetResult:
    """Return the verdict of a pass, which its slowdowns and slides decide."""
    slower = [each.result.targets[0] for each in news if each.kind in ("slowdown", "slide")]
    found = TargetResult(name=name, verdict="not_reproduced")
    verdicts = {each.verdict for each in slower}
    if "culprit" in verdicts:
        found.verdict = "culprit"
    elif "range" in verdicts:
        found.verdict = "range"
    elif slower:
        found.verdict = "gradual"
    for each in slower:
        found.findings += each.findings
    return found


# The scale of the trends


def _with_same_setup(earlier: Sequence[Pass], setup: str) -> list[Pass]:
    """Return the passes since the set-up last changed, newest first."""
    passes = []
    for each in reversed(earlier):
        if each.setup == setup:
            passes.append(each)
        elif each.setup:
            break
    return passes


def _on_scale_of_series(
    labs: PassLabs, survey_lab: JournalLab, covered: Covered, same_setup: Sequence[Pass]
) -> tuple[list[tuple[Examination, TargetResult]], list[Change]]:
    """Return the result of each confirmed search, and the changes that lead to the newest commit.

    They go on from the speeds that earlier passes gave, so that the trends and all the news agree.
    """
    speeds = KnownSpeeds()
    for each in same_setup:
        for level in each.levels:
            speeds.add(each.measured or "", level.metric, level.value)

    bisects = []
    newest_changes: list[Change] = []
    surveyed_metrics = set(survey_lab.records().metrics)
    for last_commit, judgement in covered.judgements:
        for examination in judgement.confirmed:
            found = labs.result(examination, speeds.of(examination.line[0]))
            speeds.add_search(found)
            bisects.append((examination, found))
        shifts = {metric: shift for metric, shift in judgement.shifts.items() if metric in surveyed_metrics}
        changes = speeds.on_scale(judgement.reference, last_commit, survey_lab.seen.changes(shifts))
        newest_changes = changes if last_commit == covered.line[-1] else []
    return bisects, newest_changes


def _reference_of_newest(covered: Covered) -> str:
    """Return the commit that the newest one was last compared with, or else itself."""
    newest = covered.line[-1]
    if covered.judgements:
        last_commit, judgement = covered.judgements[-1]
        if last_commit == newest:
            return judgement.reference
    return newest


def _levels(changes: Sequence[Change]) -> list[Level]:
    """Return the level of the second side of each change."""
    levels = []
    for change in changes:
        low, high = (change.before * (1 + bound) for bound in change.interval)
        levels.append(
            Level(
                metric=change.metric,
                unit=change.unit,
                better=change.better,
                value=change.after,
                interval=(low, high),
            )
        )
    return levels


def _stored_levels(newest_first: Sequence[Pass], commit: str) -> list[Level]:
    return next((each.levels for each in newest_first if each.measured == commit), [])


def _first_levels(lab: JournalLab, commit: str) -> list[Level]:
    """Return the usual speeds of a commit that has been compared with no other."""
    records = lab.records()
    for _ in range(len(records.launches_of(commit)), _FIRST_LAUNCHES):
        lab.launch([commit], "compare")
    readings: dict[str, list[float]] = {}
    for costs in records.launches_of(commit):
        for metric, cost in costs.items():
            readings.setdefault(metric, []).append(cost)
    unchanged = {metric: Shift(median(costs), 0, 0, 0) for metric, costs in readings.items()}
    return _levels(lab.seen.changes(unchanged))


# The news


def _news(
    labs: PassLabs, bisects: Sequence[tuple[Examination, TargetResult]], series: str, earlier: Sequence[Pass]
) -> list[News]:
    """Return the slowdowns, slides, speed-ups and fixes that are new, in the order of the branch."""
    repository = labs.run.commits.repository
    told: list[News] = []
    for record in earlier:
        told += record.news
    confirmed = {}
    for examination, found in bisects:
        for each in _news_of_search(labs, examination, found, series):
            confirmed[_identity(each)] = each
    # A span that was left open may hold a step that has been told.
    for each in told:
        confirmed.pop(_identity(each), None)

    news: list[News] = []
    for each in sorted(confirmed.values(), key=lambda each: repository.count(_ends(repository, each)[1])):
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
            _explain(run, culprit)
        verdict = "culprit" if culprit.lead.kind == "commit" else "range"
        alone = found.model_copy(update={"findings": culprit.findings, "verdict": verdict})
        steps.append(news("slowdown" if goal.find == "slower" else "speedup", culprit.lead.commits, alone))
    return steps


def _explain(run: Run, culprit: Culprit) -> None:
    for each in (culprit, *follow_upstream(run, culprit, culprit.goal)):
        explain_briefly(run, each)
        if run.request.options.explain:
            explain_fully(run, each)


def _as_fixes(labs: PassLabs, speedup: News, earlier: Sequence[News]) -> list[News]:
    """Return a speed-up as news of a fix, once for each earlier slowdown that it fixes."""
    repository = labs.run.commits.repository
    _, fix = _ends(repository, speedup)
    already_fixed = [each.commits for each in earlier if each.kind == "fix"]
    standing = [
        each
        for each in earlier
        if each.kind == "slowdown"
        and each.commits not in already_fixed
        and is_on(repository, each.commits[-1], fix)
    ]
    slowdowns = [Slowdown(*_ends(repository, each), _sizes(each.result)) for each in standing]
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


def _ends(repository: Repository, news: News) -> tuple[str, str]:
    """Return the commits before and after it on the branch, where a merge stands for all that it brought."""
    findings = news.result.targets[0].findings
    if not findings:
        return news.result.good, news.result.bad
    finding = findings[0]
    if finding.merges:
        return repository.parents(finding.merges[0])[0], finding.merges[0]
    return finding.parent, finding.commits[-1]
