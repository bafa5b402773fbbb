"""A pass over every series of a branch."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from perfbisect.commands.fresh import anew_if_outdated
from perfbisect.commands.watch.one_series import make_pass
from perfbisect.commands.watch.start import is_on, start_of
from perfbisect.commands.watch.summary import add_passes
from perfbisect.commands.watch.watched import Watched, series_count, watched
from perfbisect.digest import digest
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Notice
from perfbisect.history.repository import Repository
from perfbisect.history.versions import resolve
from perfbisect.journal.journal import Journal
from perfbisect.journal.passes import Passes
from perfbisect.journal.records import now
from perfbisect.projects.commit_range import open_range, open_repository_for
from perfbisect.request import Request
from perfbisect.result import Result, Span, TargetResult
from perfbisect.series import Pass, by_series
from perfbisect.stats.protocol import Goal
from perfbisect.stats.watch import FALSE_BLAME_A_PASS
from perfbisect.system.budget import Budget
from perfbisect.system.files import remove
from perfbisect.system.home import claim_folder, home, run_folder
from perfbisect.system.locks import locked
from perfbisect.system.secrets import hide_within, without_credentials


@contextmanager
def open_watch(request: Request) -> Iterator["Watch"]:
    """`request.bad` is the branch, and may be empty. A pass that overlaps another waits for it."""
    budget, options = Budget(request.options.budget), request.options
    with ExitStack() as held:
        repository = held.enter_context(closing(open_repository_for(request)))
        branch, tip = find_branch(repository, request.bad or request.config.watch.branch)
        config = options.config and str(options.config.resolve())
        # By its origin where it has one, so that a new checkout goes on with the same watch.
        origin = without_credentials(repository.clone.submodule_bases[0]).rstrip("/").removesuffix(".git")
        name = f"watch-{digest(origin, branch, config)[:10]}"
        Journal().close()  # an upgrade needs the home to itself
        held.enter_context(locked(home(), shared=True))  # against `perfbisect clean`
        try:
            held.enter_context(locked(claim_folder(name), lambda _: budget.check()))
        except OutOfBudget as spent:
            raise PerfbisectError(
                "Another pass of this watch is going on, and outlasted the budget."
            ) from spent
        passes = Passes(held.enter_context(closing(Journal())), name)
        yield Watch(request, repository, branch, tip, passes, budget)


def find_branch(repository: Repository, asked: str | None) -> tuple[str, str]:
    """Its name and its tip."""
    branch = (asked or repository.default_branch or "").strip().removeprefix("refs/heads/")
    if not (
        tip := repository.branch_tip(branch)
        or repository.branch_tip(branch := branch.removeprefix("origin/"))
    ):
        known = sorted(ref[11:] for ref in repository.refs if ref.startswith("refs/heads/"))
        some = f" It has: {', '.join(known[:10])}." * bool(known)
        raise BadInput(f"{repository.name} has no branch {branch!r}. Name the branch to watch.{some}")
    return branch, tip


@dataclass
class Watch:
    request: Request
    repository: Repository
    branch: str
    tip: str
    passes: Passes
    budget: Budget
    had_bad_input: bool = False

    def run(self, listener: Listener) -> Result:
        """Its news is all that has not been told, whichever pass confirmed it."""
        request = self.request
        todo, absent = watched(request.config, request.options)
        commits = open_range(replace(request, good=self.tip, bad=self.tip), ordered=False)
        commits.repository.close()
        base = request.good and resolve(self.repository, request.good, commits.project.naming).sha
        if base and not is_on(self.repository, base, self.tip):
            raise BadInput(f"--base {request.good} is not on {self.branch}.")
        for notice in absent:
            listener(Notice(notice))
        made, targets = list[Pass](), []
        for done, each in enumerate(todo):
            with self.budget.share(1 / (len(todo) - done)):
                targets.append(self._catch_up(each, base, made, listener))
        good = made[0].start if made else self.tip
        result = Result(
            run=self.passes.watch,
            repo=self.repository.name,
            good=good,
            bad=self.tip,
            targets=targets,
            kind="watch",
            branch=self.branch,
            project=commits.project.kind,
            web_url=self.repository.web_url,
            min_effect=request.config.search.min_effect,
            commit_count=self.repository.count(self.tip, after=good),
            notices=self.repository.notices,
        )
        add_passes(result, self.passes.read(), [each.number for each in made])
        return hide_within(result)

    def mark_told(self) -> None:
        for each in self.passes.read():
            if each.judged and not each.is_told:
                each.is_told = True
                each.result = each.result if each.result and each.result.news else None
                self.passes.write(each)

    def _catch_up(self, series: Watched, base: str, made: list[Pass], listener: Listener) -> TargetResult:
        """Gives only whether it could, and why not."""
        outcome = partial(TargetResult, name=series.name)
        while True:
            stored = by_series(self.passes.read()).get(series.name, [])
            earlier = [each for each in stored if each.judged]
            if earlier and earlier[-1].tip == self.tip:
                return outcome(verdict="not_reproduced")
            record, remarks = self._next(series, stored, base if not earlier else "")
            self.passes.write(record)
            try:
                made.append(self._finish(series, record.model_copy(), earlier, remarks, listener))
            except OutOfBudget as spent:
                left = [Span(good=record.start, bad=self.tip)]
                return outcome(verdict="inconclusive", stopped=spent.advice, remaining=left)
            except PerfbisectError as error:
                record.has_failed = True
                self.passes.write(record)
                self.had_bad_input |= isinstance(error, BadInput)
                return outcome(verdict="error", error=str(error))

    def _next(self, series: Watched, stored: Sequence[Pass], base: str) -> tuple[Pass, list[str]]:
        """A pass that was cut short is finished first, from its own launches. One that failed is widened."""
        left = stored[-1] if stored and not stored[-1].judged else None
        if left and not left.has_failed and is_on(self.repository, left.tip, self.tip):
            return left, []
        start, anchor, remarks = base or self.tip, base or self.tip, list[str]()
        if stored and not base:
            start, anchor, remarks = start_of(self.repository, stored, self.tip)
        record = Pass(
            target=series.target, workload=series.workload, at=now(), start=start, tip=self.tip, anchor=anchor
        )
        record.number = left.number if left else 0
        return record, remarks

    def _finish(
        self, series: Watched, record: Pass, earlier: Sequence[Pass], remarks: list[str], listener: Listener
    ) -> Pass:
        config, seconds = self.request.config, self.budget.seconds_left
        self.budget.check()
        options = replace(series.options, budget=self.request.options.budget and seconds, base=None)
        request = replace(self.request, good=record.start, bad=record.tip, options=options, resumes=None)
        allowance = options.false_blame or min(config.search.false_blame, FALSE_BLAME_A_PASS)
        share = allowance / series_count(config, self.request.options)
        goal = Goal("slower", config.search.min_effect, share, options.metric, try_revert=options.explain)
        passing = partial(make_pass, record, earlier, goal=goal, listener=listener)
        remarks = [*remarks, *anew_if_outdated(passing, request)]
        assert record.result and record.commit and record.measured
        if not earlier:
            remarks.append(
                f"Now watching `{self.branch}`, which is at {record.commit.label or record.measured[:9]}."
            )
        record.result.targets[0].notices = remarks
        self.passes.write(record)
        if earlier and earlier[-1].is_told and not earlier[-1].result:
            self._drop_run(earlier[-1].run)
        return record

    def _drop_run(self, run_id: str | None) -> None:
        """Of a quiet pass, which has left its point in the series. They would pile up by the hundred."""
        journal = self.passes.journal
        for run in (run for run in journal.runs() if run.id == run_id):
            journal.drop_run(run.id, run.target_run_ids.values())
            remove(run_folder(run.id))
