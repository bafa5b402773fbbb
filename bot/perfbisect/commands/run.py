"""One bisect or comparison: makes the objects that do its work, and keeps its result."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from perfbisect.builds.builder import Builder
from perfbisect.builds.source import Build
from perfbisect.builds.store import Store
from perfbisect.commands.benchmarks import Checked, checked_benchmarks
from perfbisect.commands.fresh import Generations
from perfbisect.commands.opening import open_request
from perfbisect.commands.reproduction import command_line
from perfbisect.commands.results import named_commits, with_facts
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Outdated, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Notice, Started
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import Journal
from perfbisect.journal.records import Question, StoredRun, now
from perfbisect.machine.facts import describe_machine
from perfbisect.machine.targets import check_devices
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.measure.own_files import refuse_foreign_files
from perfbisect.measure.progress import TargetProgress
from perfbisect.measure.recheck import Recheck
from perfbisect.measure.replay import Replay
from perfbisect.measure.rounds import Rounds
from perfbisect.measure.runner import Runner
from perfbisect.models.choice import ModelChoice
from perfbisect.models.storage import ModelFile, keep_in_use, resolve_model
from perfbisect.options import Direction
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.project import Project
from perfbisect.request import Request
from perfbisect.result import Kind, News, Reported, Result, TargetResult
from perfbisect.scale.rescale import on_one_scale
from perfbisect.system.home import claim_folder, home, run_folder
from perfbisect.system.locks import MachineLock, locked
from perfbisect.system.processes import reap_orphans
from perfbisect.system.secrets import hide, hide_within, shown_command
from perfbisect.system.shell import Budget
from perfbisect.workloads.workload import Workload

SEARCH = "search"  # the topic of a bisect's own search


class Run:
    def __init__(self, kind: Kind, request: Request, listener: Listener, held: ExitStack) -> None:
        """`held` is closed when the run ends."""
        self._kind, self.listener, self._held = kind, listener, held
        self._lock, self._said_waiting = MachineLock(self._waiting), False
        self.budget = (
            Budget(0, "The run was interrupted")
            if request.was_interrupted
            else Budget(request.options.budget)
        )
        self.request, self.commits = open_request(request, ordered=kind == "bisect")
        if kind in ("check", "watch"):  # their ends are hashes that the user did not type
            self.commits = replace(self.commits.along(self.commits.line), resolutions=[])
        held.enter_context(closing(self.commits.repository))
        Journal().close()  # an upgrade needs the home to itself
        held.enter_context(locked(home(), shared=True))  # against `perfbisect clean`
        self._journal = held.enter_context(closing(Journal()))
        self._generations = Generations(self._journal, fresh=request.options.fresh, is_check=kind == "check")
        self._saved: list[TargetResult] = []
        self._settings_keys: set[str] = set()
        held.push(self._end)
        self._store = held.enter_context(closing(Store(request.config.cache.max_size)))
        if request.outdated:
            self._say(request.outdated[-1])
        else:
            self._say(*request.bug_report_notices, *self.commits.resolutions, *self.commits.notices)
        self.patches = Patches(self.commits.repository, request.options.patch)
        if orphans := reap_orphans():
            self._say(f"Ended {orphans} processes that a killed run had left behind.")

    def start(self, terms: object, same_ends: object = None) -> list[Runner]:
        """Check all the input, then announce the run. `terms` holds what else sets this run apart.

        `same_ends` are the terms of another run, whose launches of the two ends serve this one too.
        """
        request, commits = self.request, self.commits
        benchmarks, self._notices = checked_benchmarks(request, commits)
        if not request.outdated:
            self._say(*self._notices)
        self._runners = {each.benchmark.target.name: self._first_runner(each) for each in benchmarks}
        keys = {name: self._key(runner, terms) for name, runner in self._runners.items()}
        ids = {name: self._generations.latest(key) for name, key in keys.items()}
        command = shown_command(["perfbisect", *request.words])
        if request.resumes not in (None, _run_id(ids)) and not request.outdated:
            raise BadInput(
                f"Run {request.resumes} cannot go on: its config, model, machine or environment has changed, "
                "this release measures its workload in another way, or a newer run has replaced it. "
                f"To begin anew, in {Path.cwd()}: {command}"
            )
        if not request.was_interrupted:
            ids = {name: self._generations.begin(key) for name, key in keys.items()}
        for name, runner in self._runners.items():
            runner.progress.target_run_id = ids[name]
        self._id = _run_id(ids)
        self.folder = run_folder(self._id)
        try:
            # The same command in another terminal waits, and then finds the work done.
            for target_run_id in sorted(ids.values()):
                self._held.enter_context(locked(claim_folder(target_run_id), self._waiting))
        except OutOfBudget as spent:
            raise PerfbisectError("The same run is going on elsewhere, and outlasted the budget.") from spent
        repo = commits.repository.name
        ends = [commits.bad] if request.looks_back else [commits.good, commits.bad]
        title = f"{self._kind} {' '.join(map(commits.label, ends))} in {repo}"
        where = str(Path.cwd()), commits.good, commits.bad
        self._journal.begin_run(StoredRun(self._id, now(), title, ids, None, command, *where))
        self._recall_bug_report()
        for name, runner in self._runners.items():
            self._journal.note_work(ids[name], runner.workload.work(commits.bad))
            if same_ends and self._generations.is_first(keys[name]):
                self._borrow_ends(runner, self._generations.latest(self._key(runner, same_ends)))
        self.listener(Started(self._id, repo, commits.good, commits.bad, commits.count, tuple(ids)))
        self._earlier = {name: times for name in ids if (times := self._journal.launch_times(ids[name]))}
        for name, times in self._earlier.items():
            self._say(f"{name} goes on from the launches made {_between(*times)}, if fresh ones agree.")
        min_effect = request.config.search.min_effect
        self._rechecks = {
            name: Recheck(self._journal, runner.progress, min_effect, only_gathering=request.was_interrupted)
            for name, runner in self._runners.items()
        }
        if self._generations.goes_on and self._kind != "watch":  # whose passes are always fresh
            self._say("An earlier --fresh began these and stopped. Once they end, --fresh begins anew.")
        return list(self._runners.values())

    def runner(self, project: Project, workload: Workload, progress: TargetProgress) -> Runner:
        source = project.build_source(workload, self.request.options)
        shell = replace(workload.target.shell, budget=self.budget)
        builder = Builder(
            source,
            self.request,
            replace(shell, on_lines=progress.hear_build),
            self._store,
            self._journal,
            progress,
        )
        if project is self.commits.project:
            self._settings_keys.add(builder.settings_key)
        return Runner(workload, builder, shell, self._lock, progress, self._journal)

    def model(self, choice: ModelChoice) -> ModelFile:
        """Fetched or written if need be, and kept until the run ends."""
        with ExitStack() as writing:
            if choice.weights != "trained" and not choice.is_here:
                writing.enter_context(MachineLock(self._say_waiting).hold(measuring=False))
            model = resolve_model(choice, self.listener)
        self._held.enter_context(keep_in_use(model.path, choice.asked_as))
        return model

    def adopt(self, runner: Runner) -> None:
        """From now on, its target's result describes this one."""
        self._runners[runner.progress.name] = runner

    def measurer(self, runner: Runner, commits: CommitRange, topic: object) -> JournaledMeasurer:
        """Measurers with the same runner and topic share their answers in the journal."""
        target_run_id = runner.progress.target_run_id
        experiment = self._experiment(target_run_id, runner, topic)
        replay = Replay(self._journal, experiment, target_run_id, runner.builder.settings_key)
        rounds = Rounds(runner.workload.target, self.request.config, self._lock, runner.progress)
        recheck = self._rechecks[runner.progress.name]
        return JournaledMeasurer(runner, commits, self.patches, rounds, replay, recheck)

    def save(self, targets: list[TargetResult], news: list[News] | None = None) -> Result:
        """Keep the result so far, so that nothing that follows can lose it.

        Every command's result passes here, so this is where one that found nothing has to be earned.
        """
        for target in targets:
            if target.verdict in ("not_reproduced", "compared") and not target.findings:
                self._check_own_files(target)
        result = self._result(self._kind, self.request, self.commits, targets)
        result.notices += [*self.request.outdated, *self._replayed(targets)]
        result.news, self._saved = news, result.targets
        # Where the stored launches could not be checked, their result says more than this one.
        if not all(self._rechecks[target.name].was_cut_short for target in targets):
            self._journal.finish_run(self._id, result.model_dump_json())
        return result

    def as_bisect(self, commits: CommitRange, find: Direction, target: TargetResult) -> Result:
        """One search of this run, as if it had been asked for alone."""
        request = replace(self.request, options=replace(self.request.options, find=find))
        return self._result("bisect", request, commits, [target])

    def _key(self, runner: Runner, terms: object) -> str:
        parts = [self._kind, terms, self.commits.good, self.commits.bad, runner.progress.name]
        parts.append(runner.launch_key(self.patches))
        if self.request.options.full_builds and not runner.builder.source.settings_tell_lean:
            parts.append("full builds")
        return digest(*parts)

    def _experiment(self, target_run_id: str, runner: Runner, topic: object) -> str:
        return digest(target_run_id, runner.launch_key(self.patches), topic)

    def _borrow_ends(self, runner: Runner, lender: str) -> None:
        """They count as stored launches of this run, so they too have to agree with fresh ones."""
        own = runner.progress.target_run_id
        if not self._journal.last_round(own):
            source = self._experiment(lender, runner, SEARCH)
            keys = own, runner.builder.settings_key
            self._journal.copy_rounds(source, "reproduce", keys, self._experiment(own, runner, SEARCH))

    def _result(
        self, kind: Kind, request: Request, commits: CommitRange, targets: list[TargetResult]
    ) -> Result:
        result = Result(
            run=self._id,
            repo=commits.repository.name,
            find=request.options.find,
            good=commits.good,
            bad=commits.bad,
            targets=[
                with_facts(t, self._runners[t.name], commits.bad, self._journal, self._settings_keys)
                for t in targets
            ],
            kind=kind,
            project=commits.project.kind,
            web_url=commits.repository.web_url,
            upstream_web_url=commits.project.upstream.project.home_url if commits.project.upstream else None,
            command=command_line(kind, request, commits, self._runners[targets[0].name].workload),
            reported=list(request.reported) or None,
            min_effect=request.config.search.min_effect,
            commit_count=commits.count,
            commits=named_commits(commits, targets),
            notices=[*request.notices, *commits.notices, *self._notices],
        )
        for target in result.targets:
            if other := target.before_target:
                target.before_machine = describe_machine(self._runners[other].workload.target)
        return hide_within(on_one_scale(result.with_farthest_good()))

    def _check_own_files(self, target: TargetResult) -> None:
        """Raise `BadInput` if a custom project's launches did not run what its two ends differ in."""
        runner = self._runners[target.name]
        if not runner.builder.source.is_arbitrary:
            return
        farthest = target.look_back.farthest if target.look_back else None
        ends = farthest.commit if farthest else self.commits.good, self.commits.bad
        question = Question(runner.progress.target_run_id, "runs its own files", 1)
        good, bad = (runner.builder.find(self.patches.tree(end)) for end in ends)
        if not (isinstance(good, Build) and isinstance(bad, Build)) or good == bad:
            return
        if self._journal.answer(question):
            return
        try:
            refuse_foreign_files(runner, good, bad, self._journal)
        except OutOfBudget as spent:
            target.verdict = "inconclusive"
            target.stopped = spent.advice
        else:
            self._journal.add_answer(question, True)

    def _recall_bug_report(self) -> None:
        """The stored command is the one that was made from it, so what else it said is kept beside that."""
        question, request = Question(self._id, "bug report", 1), self.request
        if request.made_command:
            self._journal.add_answer(question, [request.notices, [x.model_dump() for x in request.reported]])
        elif request.resumes and (kept := self._journal.answer(Question(request.resumes, "bug report", 1))):
            self._journal.add_answer(question, kept)  # this run may have replaced that one
            self.request = replace(
                request, notices=tuple(kept[0]), reported=tuple(map(Reported.model_validate, kept[1]))
            )

    def _replayed(self, targets: list[TargetResult]) -> list[str]:
        names = [t.name for t in targets if not (t.error or self._runners[t.name].progress.new_launches)]
        names = [name for name in names if not self._rechecks[name].was_cut_short]
        times = sorted(time for name in names for time in self._earlier.get(name, ()))
        if not times or self.request.was_interrupted:
            return []
        which = "This" if len(targets) == 1 else f"For {', '.join(names)}, this"
        return [f"{which} was measured earlier, {_between(times[0], times[-1])}. --fresh measures it anew."]

    def _end(self, error_type: object, error: object, _traceback: object) -> None:
        if isinstance(error, Outdated):
            self._generations.give_up(self._runners[error.target].progress.target_run_id)
        # More launches would not lift a check's doubts, so such a check has ended.
        hopeful = [t for t in self._saved if not (self._kind == "check" and t.doubts)]
        stopped = [t.name for t in hopeful if t.verdict == "inconclusive" or t.stopped]
        would_get_further = any(self._runners[name].progress.new_launches for name in stopped)
        if not (error_type or self.budget.ran_out or would_get_further):
            self._generations.end()

    def _first_runner(self, checked: Checked) -> Runner:
        project, (benchmark, model), target = self.commits.project, checked, checked.benchmark.target
        check_devices(target, strict=project.needs_model)
        if model:
            benchmark = replace(benchmark, model=self.model(model))
        progress = TargetProgress(target.name, self.commits, self._journal, self.listener)
        return self.runner(project, benchmark, progress)

    def _say(self, *notices: str) -> None:
        for text in notices:
            self.listener(Notice(hide(text)))

    def _waiting(self, seconds: float) -> None:
        self.budget.check()
        self._say_waiting(seconds)

    def _say_waiting(self, seconds: float) -> None:
        if seconds > 2 and not self._said_waiting:
            self._said_waiting = True
            self._say("Waiting for another perfbisect run on this machine.")


def _run_id(target_run_ids: dict[str, str]) -> str:
    return digest(target_run_ids)[:10]


def _between(first: str, last: str) -> str:
    """From the journal's times, which are in UTC."""
    start, end = (time[:16].replace("T", " at ") for time in (first, last))
    return f"on {end} UTC" if first[:10] == last[:10] else f"from {start} to {end} UTC"
