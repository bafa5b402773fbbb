"""One bisect: search on each target, follow merges upstream, and explain."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from perfbisect.commands.explain.culprit import Culprit, culprits_of
from perfbisect.commands.explain.steps import always, on_request
from perfbisect.commands.from_source import go_on_from_source
from perfbisect.commands.look_back import Lookout
from perfbisect.commands.release_ends import ReleaseEnds, note_ends
from perfbisect.commands.run import SEARCH, Run
from perfbisect.commands.sweep import Sweeper
from perfbisect.commands.upstream import follow_upstream
from perfbisect.commands.verdict import search_line
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.events import Listener
from perfbisect.measure.runner import Runner
from perfbisect.options import OPPOSITE
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.result import LookBack, Result, Span, Sweep, TargetResult
from perfbisect.stats.protocol import Goal

# How `false_blame` is divided, when there is an upstream search to pay for too, or one from source.
_UPSTREAM_SHARE, _SOURCE_SHARE = 0.4, 0.5


def bisect(request: Request, listener: Listener) -> Result:
    options, search = request.options, request.config.search
    with ExitStack() as held:
        run = Run("bisect", request, listener, held)
        allowance = (options.false_blame or search.false_blame) / max(len(set(options.target)), 1)
        upstream_allowance = allowance * _UPSTREAM_SHARE * bool(run.commits.project.upstream)
        # With or without a compiler, so that the run can go on once there is one.
        source_allowance = (allowance - upstream_allowance) * _SOURCE_SHARE * options.releases
        false_blame = allowance - upstream_allowance - source_allowance
        goal = Goal(
            options.find,
            search.min_effect,
            false_blame,
            options.metric,
            options.allow_huge_gap,
            options.explain,
        )
        ways = ["sweep"] * options.sweep + ["look back"] * request.looks_back
        terms = [goal.min_effect, goal.false_blame, *ways]
        runners = run.start([goal.find, *terms], same_ends=None if ways else [OPPOSITE[goal.find], *terms])
        bisection = _Bisection(run, run.request, runners, goal, upstream_allowance, source_allowance)
        for done, runner in enumerate(runners):
            with run.budget.share(1 / (len(runners) - done)):
                bisection.search(runner)
        return bisection.finish()


@dataclass
class _Bisection:
    """Each finding is explained as soon as it is made, and again at the end, by then from the journal."""

    run: Run
    request: Request
    runners: Sequence[Runner]
    goal: Goal
    upstream_allowance: float
    source_allowance: float
    targets: list[TargetResult] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)

    def search(self, runner: Runner) -> None:
        run, goal, commits, swept = self.run, self.goal, self.run.commits, None
        lookout, looked, released = None, LookBack() if self.request.looks_back else None, None
        try:
            if self.request.options.releases:
                commits = released = ReleaseEnds(run, runner).line()
            if self.request.looks_back:
                lookout = Lookout(run, runner, commits, goal)
                looked = lookout.seen
            if self.request.options.sweep:
                sweeper = Sweeper(run, runner, commits, goal)
                swept = sweeper.sweep()
                runner, goal = sweeper.search_terms(swept)
            if lookout and (good := lookout.look()):
                commits = commits.along(commits.line[commits.line.index(good) :])
            if lookout and not lookout.seen.good:
                found = lookout.without_good()
            else:
                early = partial(self._early, runner, commits, swept, looked)
                found = search_line(run, runner, commits, goal, SEARCH, "bisect", early)
        except OutOfBudget as spent:
            ends = [Span(good=commits.good, bad=commits.bad)]
            found = TargetResult(
                name=runner.progress.name, verdict="inconclusive", remaining=ends, stopped=spent.advice
            )
        except BadInput:
            raise
        except PerfbisectError as error:
            found = TargetResult(name=runner.progress.name, verdict="error", error=str(error))
        found.sweep, found.look_back = swept, looked
        self.targets.append(found)
        own = culprits_of(runner, commits, found, self.goal)
        if released:
            note_ends(found, run.commits, commits, released.notices)
        run.save(self.targets)
        if released:
            own = go_on_from_source(run, found, own, replace(goal, false_blame=self.source_allowance))
            run.save(self.targets)
        self.culprits += self._with_upstream(own)

    def finish(self) -> Result:
        try:
            self._explain(self.culprits)
        finally:
            result = self.run.save(self.targets)
        return result

    def _early(
        self,
        runner: Runner,
        commits: CommitRange,
        swept: Sweep | None,
        looked: LookBack | None,
        so_far: TargetResult,
    ) -> None:
        so_far.sweep, so_far.look_back = swept, looked
        # A run that is only replayed has its result already, and perhaps a fuller one.
        if is_new := runner.progress.new_launches:
            self.run.save([*self.targets, so_far])
        if self.request.options.releases:
            return  # source builds may yet say more
        self._explain(self._with_upstream(culprits_of(runner, commits, so_far, self.goal)))
        if is_new:
            self.run.save([*self.targets, so_far])
        for each in self.runners:
            each.progress.step = None

    def _with_upstream(self, own: Sequence[Culprit]) -> list[Culprit]:
        goal = replace(self.goal, false_blame=self.upstream_allowance / max(len(own), 1))
        return [*own, *(each for it in own for each in follow_upstream(self.run, self.request, it, goal))]

    def _explain(self, culprits: Sequence[Culprit]) -> None:
        for culprit in culprits:
            always(self.run, culprit, self.runners)
        # Upstream first: its few lines say more than those of the merge that brought it in.
        for culprit in reversed(culprits) if self.request.options.explain else ():
            on_request(self.run, culprit)
