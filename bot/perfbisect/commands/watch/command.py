"""perfbisect watch: brings every series of a branch up to its tip, and gives one result for them all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from perfbisect.commands.watch.one_pass import make_pass
from perfbisect.commands.watch.start import Branch, Start, find_branch, is_on, start_after_another, start_of
from perfbisect.config import Config
from perfbisect.digest import digest
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Notice
from perfbisect.git.naming import Naming
from perfbisect.git.remotes import with_whole_history
from perfbisect.git.repository import Repository
from perfbisect.inputs.versions import resolve
from perfbisect.journal.journal import Journal, Passes, now
from perfbisect.machine.targets import check_devices, resolve_targets
from perfbisect.options import BuildOptions, Options, WorkloadOptions
from perfbisect.projects.commit_range import open_range, open_repository_for
from perfbisect.request import Request, anew_if_outdated
from perfbisect.result import OpenSpan, Result, Span, TargetResult
from perfbisect.search.nightly import FALSE_BLAME_A_PASS
from perfbisect.search.outcome import Goal
from perfbisect.series import Pass, by_series, series_name
from perfbisect.system.home import claim_folder, home, run_folder
from perfbisect.system.ledger import delete
from perfbisect.system.locks import locked
from perfbisect.system.secrets import hide, hide_within, without_credentials
from perfbisect.system.shell import Budget

_RECENT = timedelta(days=14)  # A result repeats news for this long, so that a job that posts it may fail.


@dataclass(frozen=True)
class _Series:
    """One target and workload of a watch."""

    target: str
    workload: str
    options: Options

    @property
    def name(self) -> str:
        return series_name(self.target, self.workload)


@contextmanager
def open_watch(request: Request) -> Iterator["Watch"]:
    """Open the watch of the branch `request.bad`, which may be empty, once no other pass is going on."""
    budget = Budget(request.options.budget)
    with ExitStack() as held:
        repository = open_repository_for(request)
        with suppress(BadInput):  # Commits that a shallow clone then lacks are reported as not judged.
            repository = with_whole_history(repository)
        held.enter_context(closing(repository))
        branch = find_branch(repository, request.bad or request.config.watch.branch)
        Journal().close()  # An upgrade needs the home to itself.
        held.enter_context(locked(home(), shared=True))  # This keeps `perfbisect clean` out.
        journal = held.enter_context(closing(Journal()))
        name = _watch_name(repository, branch, request.options.config, journal)
        try:
            held.enter_context(locked(claim_folder(name), lambda _: budget.check()))
        except OutOfBudget as spent:
            raise PerfbisectError(
                "Another pass of this watch is going on, and outlasted the budget."
            ) from spent
        yield Watch(request, repository, branch, Passes(journal, name), budget)


def _watch_name(repository: Repository, branch: Branch, config: Path | None, journal: Journal) -> str:
    """Name a watch by its origin and its config's place in the repository, so a new checkout keeps it."""
    origin = without_credentials(repository.clone.submodule_bases[0]).rstrip("/").removesuffix(".git")

    def name_with(path: Path | None) -> str:
        return f"watch-{digest(origin, branch.name, str(path) if path else None)[:10]}"

    if not config:
        return name_with(None)
    path = config.resolve()
    # A watch that has passes under its config's whole path keeps that name.
    if repository.clone.theirs and not Passes(journal, name_with(path)).read():
        top = repository.clone.theirs.parent
        if path.is_relative_to(top) and repository.exists(branch.tip, path.relative_to(top).as_posix()):
            return name_with(path.relative_to(top))
    return name_with(path)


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
        """Make the passes that are due. The result has all untold news, whichever pass confirmed it."""
        request = self.request
        all_series, absent = _series_to_watch(request.config, request.options)
        commits = open_range(replace(request, good=self.tip, bad=self.tip), ordered=False)
        commits.repository.close()
        naming = commits.project.naming
        base = self._commit_named("--base", request.good, naming)
        accepted = self._commit_named(
            "--accept", request.options.accept or request.config.watch.accept, naming
        )
        for notice in absent.values():
            listener(Notice(notice))

        tells_divergence = self._must_tell_divergence()
        made: list[Pass] = []
        targets = []
        for series in self.budget.shared_among(all_series):
            targets.append(self._catch_up(series, base, accepted, made, listener))
        if tells_divergence:
            targets[0].notices.append(self.branch.divergence)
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
        _add_passes(result, self.passes.read(), [each.number for each in made])
        return hide_within(result)

    def mark_told(self) -> None:
        """Note that the user has seen every finished pass, and drop the results of the quiet ones."""
        for record in self.passes.read():
            if record.judged and not record.is_told:
                record.is_told = True
                if not record.news:
                    record.result = None
                self.passes.write(record)

    def _must_tell_divergence(self) -> bool:
        """Return whether the watch turns to the remote now, or has done so and left commits unjudged."""
        if not self.branch.left_behind:
            return False
        tips = [each.judged for each in self.passes.read() if each.judged]
        if not tips or not is_on(self.repository, tips[-1], self.tip):
            return True
        return not any(is_on(self.repository, self.branch.left_behind, tip) for tip in tips)

    def _commit_named(self, option: str, version: str | None, naming: Naming) -> str:
        """Return the hash of a version on the branch, or nothing if none is named."""
        if not version:
            return ""
        commit = resolve(self.repository, version, naming).sha
        if not is_on(self.repository, commit, self.tip):
            raise BadInput(f"{option} {version} is not on {self.branch.name}.")
        return commit

    def _no_longer_served(self, absent: Mapping[str, str], accepted: str) -> list[TargetResult]:
        """Return a result for each series that has lost its GPU, which must not pass for a quiet night."""
        targets = []
        for name, stored in by_series(self.passes.read()).items():
            last = stored[-1]
            if last.target not in absent:
                continue
            if accepted and accepted != last.reached and is_on(self.repository, last.reached, accepted):
                continue
            target = TargetResult(name=name, verdict="not_reproduced")
            if last.reached != self.tip:
                why = absent[last.target]
                target.open_spans = [OpenSpan(good=last.reached, bad=self.tip, kind="no_device", summary=why)]
            targets.append(target)
        return targets

    def _catch_up(
        self, series: _Series, base: str, accepted: str, made: list[Pass], listener: Listener
    ) -> TargetResult:
        """Make passes until the series is at the tip, adding them to `made`. The result says only why not."""
        has_tried = False
        while True:
            stored = by_series(self.passes.read()).get(series.name, [])
            finished = [each for each in stored if each.judged]
            if stored and stored[-1].judged and stored[-1].tip == self.tip:
                is_all_judged = stored[-1].judged == self.tip and not stored[-1].open_spans
                if is_all_judged or has_tried:
                    return TargetResult(name=series.name, verdict="not_reproduced")
            has_tried = True
            record, remarks = self._next_pass(series, stored, "" if finished else base, accepted)
            self.passes.write(record)
            unfinished = TargetResult(name=series.name, verdict="inconclusive")
            try:
                made.append(self._finish(series, record, finished, remarks, listener, unfinished))
            except OutOfBudget as spent:
                unfinished.stopped = spent.advice
                unfinished.remaining = [Span(good=record.start, bad=self.tip)]
                return unfinished
            except PerfbisectError as error:
                record.has_failed = True
                self.passes.write(record)
                if isinstance(error, BadInput):
                    self.had_bad_input = True
                unfinished.verdict = "error"
                unfinished.error = str(error)
                return unfinished

    def _next_pass(
        self, series: _Series, stored: Sequence[Pass], base: str, accepted: str
    ) -> tuple[Pass, list[str]]:
        """Return the pass to make, with remarks on where it starts.

        One that was cut short is finished first, from its own launches. One that failed is widened.
        """
        unfinished = stored[-1] if stored and not stored[-1].judged else None
        if unfinished and not unfinished.has_failed and self._is_on_branch(unfinished):
            return unfinished, []
        config = self.request.config
        config_path = self.request.options.config
        record = Pass(
            number=unfinished.number if unfinished else 0,
            target=series.target,
            workload=series.workload,
            at=now(),
            start=self.tip,
            tip=self.tip,
            anchor=self.tip,
            config_name=config_path.name if config_path else "config.toml",
            benchmark=digest(config.project.build, config.workload.model_dump_json()),
        )
        if base:
            start = Start(base, base)
        elif stored:
            start = start_of(self.repository, stored, self.tip, accepted)
            start.follows = unfinished.follows if unfinished else ""
        else:
            start = self._first_start(record, accepted)
        record.start = start.commit
        record.anchor = start.anchor
        record.open_spans = start.open_spans
        record.follows = start.follows
        return record, start.remarks

    def _is_on_branch(self, record: Pass) -> bool:
        return all(is_on(self.repository, end, self.tip) for end in (record.start, record.tip))

    def _first_start(self, record: Pass, accepted: str) -> Start:
        """Return where a new series starts. One that joins on a later night has nothing to catch up on."""
        start = None
        if all(each.tip == self.tip or each.follows for each in self.passes.read()):
            start = start_after_another(self.repository, record, self.passes.of_other_watches(), accepted)
        return start or Start(self.tip, self.tip)

    def _finish(
        self,
        series: _Series,
        record: Pass,
        earlier: Sequence[Pass],
        remarks: list[str],
        listener: Listener,
        unfinished: TargetResult,
    ) -> Pass:
        """Make the pass, store it and return it."""
        seconds_left = self.budget.seconds_left
        self.budget.check()
        budget = seconds_left if self.request.options.budget else None
        # With `fresh`, a pass takes neither the launches nor the failed builds of one that has ended.
        options = replace(series.options, budget=budget, base=None, fresh=True)
        request = replace(self.request, good=record.start, bad=record.tip, options=options, resumes=None)
        work = partial(
            make_pass, record, earlier, goal=self._goal(options), listener=listener, unfinished=unfinished
        )
        record, more_remarks = anew_if_outdated(work, request)
        assert record.result
        assert record.commit
        assert record.measured

        remarks = [*remarks, *more_remarks]
        if not earlier:
            label = record.commit.label or record.measured[:9]
            remarks.append(f"Now watching `{self.branch.name}`, which is at {label}.")
        if record.follows and record.start != record.tip:
            remarks.append(f"It goes on from {record.start[:9]}, which {record.follows} judged last.")
        record.result.targets[0].notices = remarks
        if not earlier and not self.request.good and not record.follows:
            # The watch begins at the first commit that works, so those before it are not its concern.
            record.open_spans = [
                span for span in record.open_spans if span.kind != "broken" or span.good == record.judged
            ]
        self.passes.write(record)
        if earlier and earlier[-1].is_told and not earlier[-1].result:
            self._drop_run(earlier[-1].run)
        return record

    def _goal(self, options: Options) -> Goal:
        """Return the goal of one series, which shares `false_blame` with all others on all machines."""
        config = self.request.config
        false_blame = options.false_blame or min(config.search.false_blame, FALSE_BLAME_A_PASS)
        series_count = max(len(config.targets), 1) * len(_workloads(config, self.request.options))
        return Goal(
            "slower",
            config.search.min_effect,
            false_blame / series_count,
            options.metric,
            options.allow_huge_gap,
            try_revert=options.explain,
        )

    def _drop_run(self, run_id: str | None) -> None:
        """Delete the run of a quiet pass, which has left its point in the series. They would pile up."""
        journal = self.passes.journal
        for run in journal.runs():
            if run.id == run_id:
                journal.drop_run(run.id, run.target_run_ids.values())
                delete(run_folder(run.id))


# The series of a watch


def _series_to_watch(config: Config, options: Options) -> tuple[list[_Series], dict[str, str]]:
    """Return the series that this machine serves, and for each other target of the config why it does not."""
    resolve_targets(config, options)  # This refuses bad options before any is blamed on one target.
    targets = list(dict.fromkeys(options.target))
    absent: dict[str, str] = {}
    if not targets:
        targets, absent = _targets_served(config, options)
    machine = _given_options(options, ["backend", "devices", *(field.name for field in fields(BuildOptions))])
    all_series = []
    for target in targets or [""]:
        title = f"{target or 'local'} {machine}".strip()
        for workload, own_options in _workloads(config, options).items():
            all_series.append(
                _Series(title, workload, replace(own_options, target=(target,) if target else ()))
            )
    return all_series, absent


def _targets_served(config: Config, options: Options) -> tuple[list[str], dict[str, str]]:
    served = []
    absent = {}
    for name in config.targets:
        try:
            check_devices(*resolve_targets(config, replace(options, target=(name,))))
        except BadInput as error:
            absent[name] = f"Not watched here: {error}"
        else:
            served.append(name)
    if absent and not served:
        raise BadInput("\n".join(absent.values()))
    return served, absent


def _workloads(config: Config, options: Options) -> dict[str, Options]:
    """Return each workload's options by its name.

    One that the command line describes is named by its options, so that two cron lines keep two series.
    """
    given = _given_options(options, [field.name for field in fields(WorkloadOptions)])
    if given or not config.watch.workloads:
        return {given: options}
    workloads = {}
    for name, table in config.watch.workloads.items():
        keys = dict(table)
        keys["args"] = tuple(table.args)
        keys["replay"] = Path(config.replays[table.replay]) if table.replay else None
        workloads[name] = replace(options, **keys)
    return workloads


def _given_options(options: Options, names: Sequence[str]) -> str:
    """Return those of these options that differ from their defaults, as part of a series' name."""
    defaults = Options()
    given = []
    for name in names:
        value = getattr(options, name)
        if value != getattr(defaults, name):
            text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
            given.append(f"{name} {text}")
    return hide(", ".join(given))


# One result for all that the passes have not told yet


def _add_passes(result: Result, stored: Sequence[Pass], made: Collection[int]) -> None:
    """Add the stored passes to a result that has a target for each series. `made` are this command's."""
    recent = (datetime.now(UTC) - _RECENT).isoformat()
    targets = {target.name: target for target in result.targets}
    result.news = []
    for record in stored:
        if not record.result or not record.judged:
            continue
        for news in record.news:
            if not record.is_told or news.at > recent:
                result.news.append(news.model_copy(update={"is_new": not record.is_told}))
        if record.is_told:
            continue
        found = record.result.targets[0].model_copy(update={"name": record.name}, deep=True)
        if record.number not in made:
            found.builds = 0
            found.launches = 0
        for finding in found.findings:
            finding.bisect_log = f"{record.run}/{finding.bisect_log}"
        if record.name in targets:
            _carry_over(targets[record.name], found)
        targets[record.name] = found
        result.commits |= record.result.commits

    result.targets = list(targets.values())
    open_spans = {record.name: record.open_spans for record in stored}  # The last pass of each series counts.
    for target in result.targets:
        _add_open_spans(target, open_spans.get(target.name, []))


def _carry_over(so_far: TargetResult, found: TargetResult) -> None:
    """Add what is known of a series so far to the result of its next pass."""
    if so_far.error or so_far.stopped or found.verdict == "not_reproduced":
        found.verdict = so_far.verdict
    found.error = so_far.error
    found.stopped = so_far.stopped
    found.remaining = so_far.remaining
    found.findings[:0] = so_far.findings
    found.notices[:0] = so_far.notices
    found.builds += so_far.builds
    found.launches += so_far.launches


def _add_open_spans(target: TargetResult, spans: Sequence[OpenSpan]) -> None:
    """Add spans that are not judged yet. Every pass tells them, until they are."""
    target.open_spans = [*spans, *(target.open_spans or ())]
    for good, bad in dict.fromkeys((span.good, span.bad) for span in target.open_spans):
        target.remaining.append(Span(good=good, bad=bad))
    if target.open_spans and target.verdict == "not_reproduced":
        target.verdict = "inconclusive"
