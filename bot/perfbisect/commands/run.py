"""One run of a command that measures: it makes the objects that do the work, and keeps the result."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from perfbisect.builds.builder import Builder
from perfbisect.builds.source import Build
from perfbisect.builds.store import Store
from perfbisect.commands.command_words import command_line
from perfbisect.commands.preflight import Checked, checked_benchmarks, open_request
from perfbisect.commands.results import ResultMaker
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Outdated, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Notice, Started
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import Experiment, Journal, StoredRound, StoredRun, now
from perfbisect.lab.forecast import OTHER_WORKLOAD, work_of
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.own_files import refuse_foreign_files
from perfbisect.lab.progress import TargetProgress
from perfbisect.lab.recheck import Recheck
from perfbisect.lab.runner import Runner
from perfbisect.lab.waiting import BudgetWithWaits
from perfbisect.machine.targets import check_devices
from perfbisect.models.choice import ModelChoice
from perfbisect.models.storage import ModelFile, keep_in_use, resolve_model
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.project import Project
from perfbisect.request import Request
from perfbisect.result import Kind, News, Reported, Result, TargetResult
from perfbisect.search.records import Variant
from perfbisect.sought import Find
from perfbisect.system.home import claim_folder, home, run_folder
from perfbisect.system.locks import MachineLock, locked
from perfbisect.system.processes import reap_orphans
from perfbisect.system.secrets import hide, shown_command
from perfbisect.workloads.workload import Workload

SEARCH = "search"  # The topic of a bisect's own search.
_SECONDS_BEFORE_SAYING_WAITING = 2


class Run:
    """A command makes one, calls `start`, measures in the labs that `lab` gives, and calls `save`."""

    def __init__(self, kind: Kind, request: Request, listener: Listener, held: ExitStack) -> None:
        """Resolve the versions and open the home. The caller closes `held` when the run ends."""
        self.listener = listener
        # Each runner whose search ran on a cheaper workload leads to the runner of that one.
        self.cheaper_runners: dict[Runner, Runner] = {}
        self._kind = kind
        self._held = held
        if request.was_interrupted:
            self.budget = BudgetWithWaits(0, "The run was interrupted")
        else:
            self.budget = BudgetWithWaits(request.options.budget)
        self._lock = MachineLock(self._wait)
        self._has_said_waiting = False
        self._runners: dict[str, Runner] = {}  # The keys here and below are the targets' names.
        self._asked_workloads: dict[str, Workload] = {}
        self._rechecks: dict[str, Recheck] = {}
        self._earlier_launch_times: dict[str, tuple[str, str]] = {}
        self._saved: list[TargetResult] = []
        self._settings_keys: set[str] = set()  # Those of the project's own builds, and not of upstream's.

        self.request, self.commits = open_request(request, ordered=kind == "bisect")
        held.enter_context(closing(self.commits.repository))
        if kind in ("check", "watch"):  # Their ends are hashes that the user did not type.
            self.commits = replace(self.commits.along(self.commits.line), resolutions=[])

        Journal().close()  # An upgrade needs the home to itself.
        held.enter_context(locked(home(), shared=True))  # This keeps `perfbisect clean` out.
        self._journal = held.enter_context(closing(Journal()))
        self._generations = Generations(self._journal, fresh=request.options.fresh, is_check=kind == "check")
        held.push(self._end)
        self._store = held.enter_context(closing(Store(request.config.cache.max_size)))

        if request.outdated:
            self._say(request.outdated[-1])
        else:
            self._say(*request.bug_report_notices, *self.commits.resolutions, *self.commits.notices)
        self.patches = Patches(self.commits.repository, request.options.patch)
        orphans = reap_orphans()
        if orphans:
            self._say(f"Ended {orphans} processes that a killed run had left behind.")

    def start(self, terms: object, same_ends: object = None) -> list[Runner]:
        """Check all the input, store and announce the run, and return a runner for each target.

        `terms` holds what else sets this run apart from others. `same_ends` are the terms of another run,
        whose launches of the two ends serve this one too.
        """
        benchmarks, notices = checked_benchmarks(self.request, self.commits)
        if not self.request.outdated:
            self._say(*notices)
        for checked in benchmarks:
            self.adopt(self._first_runner(checked))

        if any(runner.builder.lacks_ccache for runner in self._runners.values()):
            self._say("ccache was not found, so each build compiles everything. With it, most take far less.")

        keys = {name: self._key(runner, terms) for name, runner in self._runners.items()}
        ids = self._target_run_ids(keys)
        self._id = _run_id(ids)
        self.folder = run_folder(self._id)
        self._claim(ids)
        self._store_run(ids)
        self._results = ResultMaker(self._id, self._runners, self._journal, self._settings_keys, notices)

        commits = self.commits
        self.listener(
            Started(self._id, commits.repository.name, commits.good, commits.bad, commits.count, tuple(ids))
        )
        for name, runner in self._runners.items():
            runner.progress.target_run_id = ids[name]
            self._asked_workloads[name] = runner.workload
            self._journal.note_work(ids[name], work_of(runner.workload, commits.bad))
            if same_ends and self._generations.is_first(keys[name]):
                self._borrow_ends(runner, self._generations.latest(self._key(runner, same_ends)))
            self._prepare_to_go_on(runner)
        # A watch's passes are always fresh, so it need not say so.
        if self._generations.continues_fresh_run and self._kind != "watch":
            self._say("An earlier --fresh began these and stopped. Once they end, --fresh begins anew.")
        return list(self._runners.values())

    def lab(
        self, runner: Runner, commits: CommitRange, topic: object, ends: Sequence[Variant] = ()
    ) -> JournalLab:
        """Return the lab of one experiment. Labs with the same runner and topic share their stored rounds."""
        experiment = self._experiment(runner.progress.target_run_id, runner, topic)
        if runner.workload is not self._asked_workloads[runner.progress.name]:
            runner.progress.tally(OTHER_WORKLOAD, experiment.id, 1)
        recheck = self._rechecks[runner.progress.name]
        return JournalLab(experiment, runner, commits, self.patches, self._journal, recheck, ends)

    def stored_rounds(self, runner: Runner, topic: object) -> list[StoredRound]:
        """Return the rounds of one experiment, without launching anything to check them."""
        return self._journal.rounds(self._experiment(runner.progress.target_run_id, runner, topic))

    def remember(self, runner: Runner, topic: object, name: str, value: object) -> None:
        """Store a choice about one experiment, which must not flip when the run is resumed."""
        self._journal.remember(*self._place_of(runner, topic, name), value)

    def recall(self, runner: Runner, topic: object, name: str) -> Any:
        """Return the choice that was remembered, or None."""
        return self._journal.recall(*self._place_of(runner, topic, name))

    def runner(
        self, project: Project, workload: Workload, progress: TargetProgress, *, full_builds: bool = False
    ) -> Runner:
        """Return a runner of this workload, whose work counts for the target that `progress` is of."""
        options = self.request.options
        source = project.build_source(
            workload, replace(options, full_builds=full_builds or options.full_builds)
        )
        shell = replace(workload.target.shell, budget=self.budget)
        build_shell = replace(shell, on_lines=progress.hear_build)
        builder = Builder(source, self.request, build_shell, self._store, self._journal, progress)
        if project is self.commits.project:
            self._settings_keys.add(builder.settings_key)
        return Runner(workload, builder, shell, self._lock, progress, self._journal)

    def adopt(self, runner: Runner) -> None:
        """Make this the runner that its target's result describes."""
        self._runners[runner.progress.name] = runner

    def model(self, choice: ModelChoice) -> ModelFile:
        """Return the model's file, fetched or written if need be. It is kept until the run ends.

        Raises `OutOfBudget` if another run has the machine for too long.
        """
        with ExitStack() as writing:
            if choice.weights != "trained" and not choice.is_here:
                writing.enter_context(self._lock.hold(measuring=False))
            model = resolve_model(choice, self.listener)
        self._held.enter_context(keep_in_use(model.path, choice.asked_as))
        return model

    def save(self, targets: list[TargetResult], news: list[News] | None = None) -> Result:
        """Store and return the result so far, so that nothing that follows can lose it.

        Every command's result passes here, so this is where one that found nothing has to be earned.
        """
        for target in targets:
            if target.verdict in ("not_reproduced", "compared") and not target.findings:
                self._check_own_files(target)
        result = self._results.make(self._kind, self.request, self.commits, targets)
        result.notices += [*self.request.outdated, *self._notices_of_reuse(targets)]
        result.news = news
        self._saved = result.targets
        # Where the stored launches could not be checked, their result says more than this one.
        if not all(self._rechecks[target.name].was_cut_short for target in targets):
            self._journal.finish_run(self._id, result.model_dump_json())
        return result

    def count_work_at_end(self, runner: Runner, target: TargetResult) -> None:
        """Have the work done written into `target` when the run ends, even if that is without a result."""
        self._held.callback(self._results.count_work, runner, target)

    def as_bisect(self, commits: CommitRange, find: Find, target: TargetResult) -> Result:
        """Return the result of one search of this run, as if it had been asked for alone."""
        request = replace(self.request, options=replace(self.request.options, find=find))
        return self._results.make("bisect", request, commits, [target])

    def command_to_find(self, find: Find, commits: CommitRange) -> str:
        """Return this run's command with another question, about these ends or else about this one commit."""
        options = replace(self.request.options, find=find, metric=None, sweep=False)
        request = replace(self.request, options=options, looks_back=False)
        return command_line("bisect", request, commits, next(iter(self._asked_workloads.values())))

    # Starting

    def _first_runner(self, checked: Checked) -> Runner:
        project = self.commits.project
        benchmark = checked.benchmark
        check_devices(benchmark.target, strict=project.needs_model)
        if checked.model:
            try:
                benchmark = replace(benchmark, model=self.model(checked.model))
            except OutOfBudget as spent:
                # A run's id depends on its model, so there is no run yet that could have a result.
                raise PerfbisectError(f"The model could not be written in time. {spent.advice}") from spent
        progress = TargetProgress(benchmark.target.name, self.commits, self._journal, self.listener)
        return self.runner(project, benchmark, progress)

    def _key(self, runner: Runner, terms: object) -> str:
        """Return what sets one target's measurements apart. Stored runs are found by it."""
        parts = [self._kind, terms, self.commits.good, self.commits.bad, runner.progress.name]
        parts.append(runner.launch_key(self.patches))
        if self.request.options.full_builds and not runner.builder.source.settings_tell_lean:
            parts.append("full builds")
        return digest(*parts)

    def _experiment(self, target_run_id: str, runner: Runner, topic: object) -> Experiment:
        experiment_id = digest(target_run_id, runner.launch_key(self.patches), topic)
        return Experiment(experiment_id, target_run_id, runner.builder.settings_key)

    def _place_of(self, runner: Runner, topic: object, name: str) -> tuple[str, str]:
        """Return a choice's owner and name. It is the target run's, as its experiment may have no round."""
        target_run_id = runner.progress.target_run_id
        return target_run_id, f"{name} {self._experiment(target_run_id, runner, topic).id}"

    def _target_run_ids(self, keys: Mapping[str, str]) -> dict[str, str]:
        """Return each target's id. Raise `BadInput` unless they are those of any run to be resumed."""
        request = self.request
        latest = {name: self._generations.latest(key) for name, key in keys.items()}
        if request.resumes not in (None, _run_id(latest)) and not request.outdated:
            raise BadInput(
                f"Run {request.resumes} cannot go on: its config, model, machine or environment has changed, "
                "this release measures its workload in another way, or a newer run has replaced it. "
                f"To begin anew, in {Path.cwd()}: {self._command()}"
            )
        if request.was_interrupted:
            return latest
        return {name: self._generations.begin(key) for name, key in keys.items()}

    def _claim(self, ids: Mapping[str, str]) -> None:
        """Make the same command in another terminal wait. It then finds the work done."""
        try:
            for target_run_id in sorted(ids.values()):
                self._held.enter_context(locked(claim_folder(target_run_id), self._wait))
        except OutOfBudget as spent:
            raise PerfbisectError("The same run is going on elsewhere, and outlasted the budget.") from spent

    def _store_run(self, ids: dict[str, str]) -> None:
        commits = self.commits
        ends = [commits.bad] if self.request.looks_back else [commits.good, commits.bad]
        stored = StoredRun(
            id=self._id,
            at=now(),
            title=f"{self._kind} {' '.join(map(commits.label, ends))} in {commits.repository.name}",
            target_run_ids=ids,
            result=None,
            command=self._command(),
            folder=str(Path.cwd()),
            good=commits.good,
            bad=commits.bad,
        )
        self._journal.begin_run(stored)
        self._keep_bug_report()

    def _command(self) -> str:
        return shown_command(["perfbisect", *self.request.words])

    def _keep_bug_report(self) -> None:
        """Store or recall what a bug report said besides the command that was made from it."""
        request = self.request
        if request.made_command:
            figures = [each.model_dump() for each in request.reported]
            self._journal.remember(self._id, "bug report", [request.notices, figures])
            return
        kept = self._journal.recall(request.resumes, "bug report") if request.resumes else None
        if kept:
            self._journal.remember(self._id, "bug report", kept)  # This run may have replaced that one.
            notices, figures = kept
            reported = tuple(Reported.model_validate(each) for each in figures)
            self.request = replace(request, notices=tuple(notices), reported=reported)

    def _borrow_ends(self, runner: Runner, lender_id: str) -> None:
        """Copy another run's rounds of the ends. Like any stored ones, they must agree with fresh ones."""
        own_id = runner.progress.target_run_id
        if self._journal.last_round(own_id):
            return
        own = self._experiment(own_id, runner, SEARCH)
        rounds = self._journal.rounds(self._experiment(lender_id, runner, SEARCH))
        for stored in rounds:
            variants = {launch.variant for launch in stored.launches}
            is_of_ends = stored.purpose == "reproduce" and variants == {self.commits.good, self.commits.bad}
            if is_of_ends and not stored.is_short:
                self._journal.add_round(own, stored)

    def _prepare_to_go_on(self, runner: Runner) -> None:
        """Tell the user of a target's stored launches, and arrange for them to be checked."""
        progress = runner.progress
        times = self._journal.launch_times(progress.target_run_id)
        if times:
            self._earlier_launch_times[progress.name] = times
            self._say(
                f"{progress.name} goes on from the launches made {_between(*times)}, if fresh ones agree."
            )
        min_effect = self.request.config.search.min_effect
        self._rechecks[progress.name] = Recheck(
            self._journal, progress, min_effect, was_interrupted=self.request.was_interrupted
        )

    # Saving and ending

    def _check_own_files(self, target: TargetResult) -> None:
        """Raise `BadInput` if a custom project's launches did not run what its two ends differ in."""
        runner = self._runners[target.name]
        target_run_id = runner.progress.target_run_id
        if not runner.builder.source.is_arbitrary or self._journal.recall(
            target_run_id, "runs its own files"
        ):
            return
        farthest = target.look_back.farthest if target.look_back else None
        ends = farthest.commit if farthest else self.commits.good, self.commits.bad
        good, bad = (runner.builder.find(self.patches.tree(end)) for end in ends)
        if not (isinstance(good, Build) and isinstance(bad, Build)) or good == bad:
            return
        try:
            refuse_foreign_files(runner, good, bad, self._journal)
        except OutOfBudget as spent:
            target.verdict = "inconclusive"
            target.stopped = spent.advice
        else:
            self._journal.remember(target_run_id, "runs its own files", True)

    def _notices_of_reuse(self, targets: Sequence[TargetResult]) -> list[str]:
        """Return a notice if any target's answer comes wholly from stored launches."""
        names = []
        times: list[str] = []
        for target in targets:
            has_new_launches = self._runners[target.name].progress.new_launches > 0
            if not (target.error or has_new_launches or self._rechecks[target.name].was_cut_short):
                names.append(target.name)
                times += self._earlier_launch_times.get(target.name, ())
        if not times or self.request.was_interrupted:
            return []
        which = "This" if len(targets) == 1 else f"For {', '.join(names)}, this"
        return [
            f"{which} was measured earlier, {_between(min(times), max(times))}. --fresh measures it anew."
        ]

    def _end(self, error_type: object, error: object, _traceback: object) -> None:
        if isinstance(error, Outdated):
            self._generations.give_up(self._runners[error.target].progress.target_run_id)
        if error_type or self.budget.ran_out or any(map(self._would_get_further, self._saved)):
            return
        self._generations.end()

    def _would_get_further(self, target: TargetResult) -> bool:
        if self._kind == "check" and target.doubts:
            return False  # More launches would not lift a check's doubts.
        has_stopped = target.verdict == "inconclusive" or bool(target.stopped)
        return has_stopped and self._runners[target.name].progress.new_launches > 0

    # Talking to the user

    def _say(self, *notices: str) -> None:
        for text in notices:
            self.listener(Notice(hide(text)))

    def _wait(self, seconds: float) -> None:
        self.budget.note_wait(seconds)
        self.budget.check()
        if seconds > _SECONDS_BEFORE_SAYING_WAITING and not self._has_said_waiting:
            self._has_said_waiting = True
            self._say("Waiting for another perfbisect run on this machine.")


def _run_id(target_run_ids: Mapping[str, str]) -> str:
    return digest(target_run_ids)[:10]


def _between(first: str, last: str) -> str:
    """Return a phrase for the period between two of the journal's times, which are in UTC."""
    start, end = (time[:16].replace("T", " at ") for time in (first, last))
    if first[:10] == last[:10]:
        return f"on {end} UTC"
    return f"from {start} to {end} UTC"


class Generations:
    """Gives each target run its id, which is a digest of its key and of how often it was begun anew.

    The same command goes on with a generation that --fresh or a check began, until its work ends.
    """

    def __init__(self, journal: Journal, *, fresh: bool, is_check: bool) -> None:
        self.continues_fresh_run = False
        self._journal = journal
        self._fresh = fresh
        self._is_check = is_check
        self._keys: dict[str, str] = {}  # It leads from each id that was begun to its key.

    def latest(self, key: str) -> str:
        """Return the id that these measurements have so far."""
        return digest(key, self._journal.generation(key, advance=False))

    def is_first(self, key: str) -> bool:
        return self._journal.generation(key, advance=False) == 0

    def begin(self, key: str) -> str:
        """Return the id that this command uses."""
        target_run_id = self.latest(key)
        if self._fresh and self._journal.is_marked(target_run_id, "fresh"):
            self.continues_fresh_run = True
        elif self._fresh or self._is_finished_check(target_run_id):
            target_run_id = digest(key, self._journal.generation(key, advance=True))
        self._journal.mark(target_run_id, "fresh", is_open=self._fresh)
        self._journal.mark(target_run_id, "check", is_open=self._is_check)
        self._keys[target_run_id] = key
        return target_run_id

    def give_up(self, target_run_id: str) -> None:
        """Keep any later command from reusing its launches. They stay in the journal."""
        self._journal.generation(self._keys[target_run_id], advance=True)

    def end(self) -> None:
        """Note that the work has ended, so that the next --fresh or check begins anew."""
        for target_run_id in self._keys:
            self._journal.mark(target_run_id, "fresh", is_open=False)
            self._journal.mark(target_run_id, "check", is_open=False)

    def _is_finished_check(self, target_run_id: str) -> bool:
        if not self._is_check or self._journal.is_marked(target_run_id, "check"):
            return False
        return self._journal.last_round(target_run_id) > 0
