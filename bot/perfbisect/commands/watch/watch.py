"""A pass over every series of a branch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from perfbisect.commands.fresh import anew_if_outdated
from perfbisect.commands.watch.branch import Branch, find_branch
from perfbisect.commands.watch.one_series import make_pass
from perfbisect.commands.watch.predecessor import start_after_another
from perfbisect.commands.watch.start import Start, is_on, start_of
from perfbisect.commands.watch.summary import add_passes
from perfbisect.commands.watch.watched import Watched, series_count, watched
from perfbisect.digest import digest
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Notice
from perfbisect.git.naming import Naming
from perfbisect.git.remotes import with_whole_history
from perfbisect.git.repository import Repository
from perfbisect.inputs.versions import resolve
from perfbisect.journal.journal import Journal
from perfbisect.journal.passes import Passes
from perfbisect.journal.records import now
from perfbisect.projects.commit_range import open_range, open_repository_for
from perfbisect.request import Request
from perfbisect.result import OpenSpan, Result, Span, TargetResult
from perfbisect.series import Pass, by_series
from perfbisect.stats.protocol import Goal
from perfbisect.stats.watch import FALSE_BLAME_A_PASS
from perfbisect.system.home import claim_folder, home, run_folder
from perfbisect.system.ledger import delete
from perfbisect.system.locks import locked
from perfbisect.system.secrets import hide_within, without_credentials
from perfbisect.system.shell import Budget


@contextmanager
def open_watch(request: Request) -> Iterator["Watch"]:
    """`request.bad` is the branch, and may be empty. A pass that overlaps another waits for it."""
    budget, options = Budget(request.options.budget), request.options
    with ExitStack() as held:
        repository = open_repository_for(request)
        with suppress(BadInput):  # Commits that a shallow clone then lacks are reported as not judged.
            repository = with_whole_history(repository)
        held.enter_context(closing(repository))
        branch = find_branch(repository, request.bad or request.config.watch.branch)
        Journal().close()  # an upgrade needs the home to itself
        held.enter_context(locked(home(), shared=True))  # against `perfbisect clean`
        journal = held.enter_context(closing(Journal()))
        name = _name(repository, branch, options.config, journal)
        try:
            held.enter_context(locked(claim_folder(name), lambda _: budget.check()))
        except OutOfBudget as spent:
            raise PerfbisectError(
                "Another pass of this watch is going on, and outlasted the budget."
            ) from spent
        yield Watch(request, repository, branch, Passes(journal, name), budget)


def _name(repository: Repository, branch: Branch, config: Path | None, journal: Journal) -> str:
    """By its origin, and its config's place in the repository, so that a new checkout is the same watch."""
    origin = without_credentials(repository.clone.submodule_bases[0]).rstrip("/").removesuffix(".git")

    def with_config(path: Path | None) -> str:
        return f"watch-{digest(origin, branch.name, path and str(path))[:10]}"

    path = config and config.resolve()
    if path and repository.clone.theirs and not Passes(journal, with_config(path)).read():
        top = repository.clone.theirs.parent
        if path.is_relative_to(top) and repository.exists(branch.tip, path.relative_to(top).as_posix()):
            return with_config(path.relative_to(top))
    return with_config(path)


@dataclass
class Watch:
    request: Request
    repository: Repository
    branch: Branch
    passes: Passes
    budget: Budget
    had_bad_input: bool = False

    @property
    def tip(self) -> str:
        return self.branch.tip

    def run(self, listener: Listener) -> Result:
        """Its news is all that has not been told, whichever pass confirmed it."""
        request = self.request
        todo, absent = watched(request.config, request.options)
        commits = open_range(replace(request, good=self.tip, bad=self.tip), ordered=False)
        commits.repository.close()
        naming = commits.project.naming
        base = self._commit_named("--base", request.good, naming)
        accepted = self._commit_named(
            "--accept", request.options.accept or request.config.watch.accept, naming
        )
        for notice in absent.values():
            listener(Notice(notice))
        made, targets = list[Pass](), []
        divergence = self._divergence()
        for done, each in enumerate(todo):
            with self.budget.share(1 / (len(todo) - done)):
                targets.append(self._catch_up(each, base, accepted, made, listener))
        targets[0].notices += divergence
        targets += self._no_longer_served(absent, accepted)
        good = made[0].start if made else self.tip
        result = Result(
            run=self.passes.watch,
            repo=self.repository.name,
            good=good,
            bad=self.tip,
            targets=targets,
            kind="watch",
            branch=self.branch.name,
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

    def _divergence(self) -> list[str]:
        """It is told when the watch turns to the remote, and for as long as that leaves commits unjudged."""
        if not self.branch.left_behind:
            return []
        tips = [each.judged for each in self.passes.read() if each.judged]
        has_turned = bool(tips) and is_on(self.repository, tips[-1], self.tip)
        if has_turned and any(is_on(self.repository, self.branch.left_behind, tip) for tip in tips):
            return []
        return [self.branch.divergence]

    def _commit_named(self, option: str, version: str | None, naming: Naming) -> str:
        """Return its hash, or nothing if none is named."""
        if not version:
            return ""
        commit = resolve(self.repository, version, naming).sha
        if not is_on(self.repository, commit, self.tip):
            raise BadInput(f"{option} {version} is not on {self.branch.name}.")
        return commit

    def _no_longer_served(self, absent: Mapping[str, str], accepted: str) -> Iterator[TargetResult]:
        """A GPU that has gone missing must not pass for a quiet night."""
        for name, stored in by_series(self.passes.read()).items():
            last = stored[-1]
            reached = last.judged or last.start
            is_given_up = accepted and accepted != reached and is_on(self.repository, reached, accepted)
            if last.target not in absent or is_given_up:
                continue
            target = TargetResult(name=name, verdict="not_reproduced")
            if reached != self.tip:
                why = absent[last.target]
                target.open_spans = [OpenSpan(good=reached, bad=self.tip, kind="no_device", summary=why)]
            yield target

    def _catch_up(
        self, series: Watched, base: str, accepted: str, made: list[Pass], listener: Listener
    ) -> TargetResult:
        """Gives only whether it could, and why not."""
        outcome = partial(TargetResult, name=series.name)
        has_tried = False
        while True:
            stored = by_series(self.passes.read()).get(series.name, [])
            earlier = [each for each in stored if each.judged]
            if stored and stored[-1].judged and stored[-1].tip == self.tip:
                is_whole = stored[-1].judged == self.tip and not stored[-1].open_spans
                if is_whole or has_tried:
                    return outcome(verdict="not_reproduced")
            has_tried = True
            record, remarks = self._next(series, stored, base if not earlier else "", accepted)
            self.passes.write(record)
            try:
                made.append(self._finish(series, record, earlier, remarks, listener))
            except OutOfBudget as spent:
                left = [Span(good=record.start, bad=self.tip)]
                return outcome(verdict="inconclusive", stopped=spent.advice, remaining=left)
            except PerfbisectError as error:
                record.has_failed = True
                self.passes.write(record)
                self.had_bad_input |= isinstance(error, BadInput)
                return outcome(verdict="error", error=str(error))

    def _next(
        self, series: Watched, stored: Sequence[Pass], base: str, accepted: str
    ) -> tuple[Pass, list[str]]:
        """A pass that was cut short is finished first, from its own launches. One that failed is widened."""
        left = stored[-1] if stored and not stored[-1].judged else None
        is_on_branch = left and all(is_on(self.repository, end, self.tip) for end in (left.start, left.tip))
        if left and is_on_branch and not left.has_failed:
            return left, []
        config, path = self.request.config, self.request.options.config
        record = Pass(
            number=left.number if left else 0,
            target=series.target,
            workload=series.workload,
            at=now(),
            start=self.tip,
            tip=self.tip,
            anchor=self.tip,
            config_name=path.name if path else "config.toml",
            benchmark=digest(config.project.build, config.workload.model_dump_json()),
        )
        if base:
            start = Start(base, base)
        elif stored:
            start = start_of(self.repository, stored, self.tip, accepted)
            start.follows = left.follows if left else ""
        else:
            start = self._first_start(record, accepted)
        record.start = start.commit
        record.anchor = start.anchor
        record.open_spans = start.open_spans
        record.follows = start.follows
        return record, start.remarks

    def _first_start(self, record: Pass, accepted: str) -> Start:
        """A series that joins a watch on a later night has no commits to catch up on."""
        start = None
        if all(each.tip == self.tip or each.follows for each in self.passes.read()):
            start = start_after_another(self.repository, record, self.passes.of_other_watches(), accepted)
        return start or Start(self.tip, self.tip)

    def _finish(
        self, series: Watched, record: Pass, earlier: Sequence[Pass], remarks: list[str], listener: Listener
    ) -> Pass:
        config, seconds = self.request.config, self.budget.seconds_left
        self.budget.check()
        budget = self.request.options.budget and seconds
        # With `fresh`, a pass takes neither the launches nor the failed builds of one that has ended.
        options = replace(series.options, budget=budget, base=None, fresh=True)
        request = replace(self.request, good=record.start, bad=record.tip, options=options, resumes=None)
        allowance = options.false_blame or min(config.search.false_blame, FALSE_BLAME_A_PASS)
        share = allowance / series_count(config, self.request.options)
        goal = Goal(
            "slower",
            config.search.min_effect,
            share,
            options.metric,
            options.allow_huge_gap,
            try_revert=options.explain,
        )
        passing = partial(make_pass, record, earlier, goal=goal, listener=listener)
        record, more = anew_if_outdated(passing, request)
        remarks = [*remarks, *more]
        assert record.result and record.commit and record.measured
        if not earlier and not self.request.good and not record.follows:
            # The watch begins at the first commit that works, so those before it are not its concern.
            record.open_spans = [
                span for span in record.open_spans if span.kind != "broken" or span.good == record.judged
            ]
        if not earlier:
            label = record.commit.label or record.measured[:9]
            remarks.append(f"Now watching `{self.branch.name}`, which is at {label}.")
        if record.follows and record.start != record.tip:
            remarks.append(f"It goes on from {record.start[:9]}, which {record.follows} judged last.")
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
            delete(run_folder(run.id))
