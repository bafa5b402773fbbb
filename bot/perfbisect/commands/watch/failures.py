"""Names the commit from which a watched workload fails, and the one from which it runs again."""

from collections.abc import Sequence
from typing import Literal

from perfbisect.commands.cheaper.search import search_line
from perfbisect.commands.explain.culprit import culprits_of
from perfbisect.commands.watch.labs import PassLabs
from perfbisect.commands.watch.news import ends_on_branch, explain_culprit
from perfbisect.commands.watch.start import is_on
from perfbisect.errors import MachineFailure, PerfbisectError
from perfbisect.events import Task
from perfbisect.journal.journal import now
from perfbisect.result import News, Result
from perfbisect.search.outcome import Goal
from perfbisect.series import Pass


class FailureNews:
    """Finds the news of failures for one pass. `false_blame` is for all of its searches together."""

    def __init__(self, labs: PassLabs, record: Pass, false_blame: float) -> None:
        self._labs = labs
        self._run = labs.run
        self._repository = labs.run.commits.repository
        self._record = record
        self._false_blame = false_blame

    def find(self, told: Sequence[News], working: Sequence[str], newest_built: str) -> list[News]:
        """Return the fixes of told failures, and any new failure.

        `working` holds the new commits from the first that has run to the last that has.
        """
        newest = working[-1]
        standing = self._standing(told)
        passed = [each for each in standing if is_on(self._repository, self._culprit_of(each), newest)]
        self._false_blame /= len(passed) + 1
        news = []
        if not self._labs.saw_fail(newest):
            news = [fix for each in passed if (fix := self._fix_of(each, newest))]

        is_still_broken = len(passed) < len(standing)
        if is_still_broken or not self._labs.saw_fail(newest_built):
            return news
        # A failure that comes only now and then may be older than the last commit that ran.
        starts = [newest, working[0], self._record.anchor]
        if len(news) < len(standing):
            starts = [newest]  # Further back lies the one that has been told.
        failure = self._failure_in(newest_built, starts)
        return [*news, failure] if failure else news

    def _standing(self, told: Sequence[News]) -> list[News]:
        """Return the failures that have been told and not fixed, if the branch still has their commits."""
        standing = {}
        for each in told:
            if each.kind == "failure":
                standing[tuple(each.commits)] = each
            elif each.kind == "fix" and each.result.seeks_symptom:
                standing.pop(tuple(each.commits), None)
        tip = self._record.tip
        return [each for each in standing.values() if is_on(self._repository, each.commits[-1], tip)]

    def _culprit_of(self, failure: News) -> str:
        return ends_on_branch(self._repository, failure)[1]

    def _failure_in(self, failing: str, starts: Sequence[str]) -> News | None:
        """Search from the first of these commits that does not fail in the same way."""
        for start in dict.fromkeys(starts):
            if start == failing or not is_on(self._repository, start, failing):
                continue
            result = self._search("failure", start, failing)
            if not result:
                return None
            [found] = result.targets
            if found.findings:
                commits = found.findings[0].commits
                return News(
                    kind="failure", series=self._record.name, at=now(), commits=commits, result=result
                )
            if not (found.symptom and found.symptom.before.shown):
                return None
        return None

    def _fix_of(self, failure: News, newest: str) -> News | None:
        """Return news that a failure is over, or None unless enough launches show that."""
        parent, culprit = ends_on_branch(self._repository, failure)
        if culprit == newest:
            result = self._search("failure", parent, newest)
        else:
            result = self._search("fix", culprit, newest)
        if not result:
            return None
        [found] = result.targets
        is_fixed = result.find == "fix" and bool(found.findings)
        # It has gone with no commit, as when the culprit needs something that the machine lacked.
        is_gone = found.verdict == "not_reproduced" and not any(
            probe.shown or probe.failed_launches or probe.skipped for probe in found.probes
        )
        if not (is_fixed or is_gone):
            return None
        result.commits = {sha: failure.result.commits[sha] for sha in failure.commits} | result.commits
        return News(kind="fix", series=self._record.name, at=now(), commits=failure.commits, result=result)

    def _search(self, find: Literal["failure", "fix"], first: str, last: str) -> Result | None:
        """Return the result of a search, or None if an end cannot be used. The next pass then tries again."""
        run = self._run
        runner = self._labs.runner
        commits = run.commits.between(first, last)
        goal = Goal(find, false_blame=self._false_blame, try_revert=run.request.options.explain)
        name = f"{find}-{first[:9]}-{last[:9]}"
        runner.progress.begin(Task.SEARCH)
        try:
            found = search_line(run, runner, commits, goal, [name, goal.false_blame], name)
        except MachineFailure:
            raise
        except PerfbisectError:
            return None
        if found.stopped:
            run.budget.check()  # A pass that its budget cuts short goes on from its own launches.
        if find == "failure":
            for culprit in culprits_of(runner, commits, found, goal):
                explain_culprit(run, culprit)
        result = run.as_bisect(commits, find, found)
        result.command = run.command_to_find(find, commits)
        return result
