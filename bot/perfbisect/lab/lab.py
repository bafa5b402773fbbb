"""The search's `Lab` on real builds and launches. What comes of them goes into the journal."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, cast

from perfbisect.builds.source import Build
from perfbisect.digest import digest
from perfbisect.errors import BadInput, Broken
from perfbisect.git.trees import Patches
from perfbisect.journal.journal import BuiltVariant, Experiment, Journal, Launch, StoredRound
from perfbisect.lab.backtrace import backtrace_of
from perfbisect.lab.guess import Guesser
from perfbisect.lab.history import GitHistory
from perfbisect.lab.observations import Observations, ending_of
from perfbisect.lab.recheck import EndNowFails, Recheck
from perfbisect.lab.rounds import Launcher, Subject, shuffled
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.search.failures import Failure
from perfbisect.search.outcome import EndFailed
from perfbisect.search.records import Costs, Purpose, Records, Round, Shortcut, Stage, Trial, Variant
from perfbisect.workloads.row_notes import RowNotes

_CHEAP_BUILD_SECONDS = 30
_MOST_METRICS_LISTED = 20


class JournalLab:
    """One experiment. A variant is a commit's hash, or a name from `variant`, which starts with one.

    The `ends` have to work, so their failures are not stored: the user may fix the cause. A verdict rests on
    an experiment that has ends, so its stored launches are used only if fresh ones agree with them.
    """

    def __init__(
        self,
        experiment: Experiment,
        runner: Runner,
        commits: CommitRange,
        patches: Patches,
        journal: Journal,
        recheck: Recheck,
        ends: Sequence[Variant] = (),
    ) -> None:
        self.seen = Observations()
        guesser = Guesser(runner, commits, patches, self.remember, self.seen.counters)
        self.history = GitHistory(commits, runner, patches, self.variant, self._builds_are_cheap, guesser)
        self.recheck = recheck
        self._ends = tuple(ends)
        self._experiment = experiment
        self._runner = runner
        self._commits = commits
        self._patches = patches
        self._journal = journal
        self._launcher = Launcher(runner)
        self._records = Records()
        self._records.counters = self.seen.counters
        self._is_loaded = False
        self._named: dict[Variant, Subject] = {}
        self._assets: dict[Variant, str] = {}
        self._trial_ids: dict[Trial, int] = {}

    # What the search asks for. See `search.records.Lab`.

    def records(self) -> Records:
        if not self._is_loaded:
            self._load()
            self._is_loaded = True
        return self._records

    def build(self, variants: Sequence[Variant]) -> None:
        records = self.records()
        untried = [variant for variant in dict.fromkeys(variants) if not records.was_tried(variant)]
        for variant, build in zip(untried, self._obtain(untried), strict=True):
            if isinstance(build, Broken):
                built = BuiltVariant(variant, failure=build.reason, log=build.log)
            else:
                built = BuiltVariant(variant, same_as=self._earlier_equal(variant), asset=build.asset)
            if not (built.failure and variant in self._ends):
                self._journal.add_variant(self._experiment, built)
            self._note_variant(built)

    def launch(
        self,
        variants: Sequence[Variant],
        purpose: Purpose,
        trial: Trial | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        self.records()
        shorter = self._shorter_args(shortcut)
        subjects = {variant: self._subject(variant).with_more_args(shorter) for variant in variants}
        is_timed = self._runner.workload.options.metric not in self.seen.counters
        if self._runner.expects_failures or (shortcut and not shortcut.is_timed):
            is_timed = False
        launches, conditions = self._launcher.run_round(subjects, is_timed=is_timed)
        self._require_metric(launches)

        trial_id = self._trial_ids[trial] if trial else None
        new = StoredRound(launches, purpose, trial_id, bool(shorter), conditions=conditions)
        has_failed_end = any(launch.failure and launch.variant in self._ends for launch in launches)
        # A gap in a block would shift the rest of its random order.
        is_in_block = trial is not None and len(launches) == 1
        if is_in_block or self._runner.expects_failures or not has_failed_end:
            self._journal.add_round(self._experiment, new)
        self._note_round(new, trial)
        self._note_totals(variants)

    def begin_trial(self, trial: Trial) -> Trial:
        self.records()
        trial = replace(trial, block=tuple(shuffled(trial.block)))
        self._note_trial(trial, self._journal.add_trial(self._experiment, asdict(trial)))
        return trial

    def show(self, stage: Stage) -> None:
        self._runner.progress.enter(stage, partial(self.history.count_builds, stage))

    # What the commands ask for.

    def variant(
        self, commit: str, *, tree: str | None = None, args: Sequence[str] = (), runner: Runner | None = None
    ) -> Variant:
        """Return the name of another tree at a commit, of other arguments, or of another target."""
        runner = runner or self._runner
        subject = Subject(runner, commit, self._patches.tree(tree or commit), tuple(args), bool(tree))
        terms = runner.launch_key(self._patches), runner.workload.target.name, subject.tree, subject.args
        name = f"{commit}-{digest(*terms)}"
        self._named[name] = subject
        return name

    def require(self, *ends: Variant) -> None:
        """Give the ends, where `variant` had to name them first. Call it before `records`."""
        self._ends = ends

    def cut_off_first_round(self, seconds: float) -> None:
        """Make a launch of the first round raise `LongLaunch` once it has taken this long."""
        self._launcher.first_round_cutoff = seconds

    def remember(
        self, name: str, ask: Callable[[], str], keep: Callable[[str], bool] = lambda _: True
    ) -> str:
        """Return the text stored under this name. If there is none, ask, and store it if `keep` says so."""
        text: str | None = self._journal.recall(self._experiment.id, name)
        if text is None:
            text = ask()
            if keep(text):
                self._journal.remember(self._experiment.id, name, text)
        return text

    def backtrace(self, variant: Variant, failure: Failure) -> str:
        """Return where a variant fails so, or nothing. A launch is made for it unless its log says."""

        def launch_for_it() -> str:
            build = self._subject(variant).build()
            if isinstance(build, Broken):
                return ""
            return backtrace_of(self._runner, build, failure, self._launcher.timeout()) or ""

        return failure.backtrace or self.remember(f"backtrace {variant}", launch_for_it)

    def asset(self, variant: Variant) -> str:
        """Return the name under which a variant's build was published."""
        if not self._assets.get(variant):
            build = self._subject(variant).build()
            self._assets[variant] = build.asset if isinstance(build, Build) else ""
        return self._assets[variant]

    # Going on from what is stored.

    def _load(self) -> None:
        variants = self._journal.variants(self._experiment)
        trials = {key: _trial_from(terms) for key, terms in self._journal.trials(self._experiment).items()}
        rounds = self._journal.rounds(self._experiment)

        if self._runner.builder.source.is_published:
            self._fetch_again([built.variant for built in variants if built.failure])
        if self._ends:
            self._recheck_launches(rounds, list(trials.values()))

        for built in variants:
            self._note_variant(built)
        for trial_id, trial in trials.items():
            self._note_trial(trial, trial_id)
        for stored in rounds:
            self._note_round(stored, trials[stored.trial_id] if stored.trial_id else None)
        self._note_totals(list(self.seen.launches))

    def _recheck_launches(self, rounds: Sequence[StoredRound], trials: Sequence[Trial]) -> None:
        if self._runner.expects_failures:
            self.recheck.check_endings(rounds, trials, self._known_subject, self._launcher, self._ends)
            return
        try:
            self.recheck.check(rounds, trials, self._known_subject, self._launcher, self._ends)
        except EndNowFails as error:
            self.seen.add(error.launch)
            raise EndFailed(error.launch.variant) from error

    def _fetch_again(self, failed: Sequence[Variant]) -> None:
        """Raise `Outdated` if a release that was missing or damaged is whole by now. Asking costs little."""
        if not (failed and self.recheck.is_due):
            return
        with self.recheck.going_on():
            for variant in failed:
                subject = self._known_subject(variant)
                if subject and isinstance(subject.build(), Build):
                    raise self.recheck.outdated(
                        f"{self._commits.label(subject.commit)} now has a usable release"
                    )

    # Adding to the records, from the journal or from work just done.

    def _note_variant(self, built: BuiltVariant) -> None:
        self.seen.launches.setdefault(built.variant, 0)
        if built.failure:
            reason = f"{self._runner.builder.source.failure}: {built.failure}"
            self.seen.failures[built.variant] = Broken(reason, built.log)
            self._records.add_failed_build(built.variant)
        else:
            self._assets[built.variant] = built.asset
            self._records.add_build(built.variant, built.same_as)

    def _note_trial(self, trial: Trial, trial_id: int) -> None:
        self._trial_ids[trial] = trial_id
        self._records.add_trial(trial)

    def _note_round(self, stored: StoredRound, trial: Trial | None) -> None:
        costs = {}
        endings = {}
        for launch in self._under_known_names(stored):
            if not self._records.was_tried(launch.variant):
                self._note_variant(BuiltVariant(launch.variant))
            costs[launch.variant] = self.seen.add(launch)
            endings[launch.variant] = ending_of(launch)
            if launch.failure:
                self.seen.logs.setdefault((launch.variant, endings[launch.variant]), launch.log)
        self._launcher.note_round(stored, {variant: self._timed(own) for variant, own in costs.items()})
        purpose = cast(Purpose, stored.purpose)
        seconds = [launch.seconds for launch in stored.launches]
        self._runner.progress.count_round(self._experiment.id, len(self._records.rounds), seconds)
        self._records.add_round(
            Round(costs, purpose, trial, stored.is_short, stored.conditions.in_turns, sum(seconds), endings)
        )

    def _timed(self, costs: Costs) -> Costs:
        """Return the costs that tell how noisy the machine is."""
        return {metric: cost for metric, cost in costs.items() if metric not in self.seen.counters}

    def _note_totals(self, variants: Sequence[Variant]) -> None:
        """Update what depends on all the launches of these variants so far."""
        for variant in variants:
            self._records.rounding[variant] = self.seen.rounding(variant)
            self._records.failed_launches[variant] = len(self.seen.failed_launches[variant])
            self._records.zero_rows[variant] = self.seen.rows_always_zero(variant)
        # One variant's leeway also holds against those that were launched before it, and gave none.
        self._records.leeway = {variant: self.seen.leeway(variant) for variant in self.seen.costs}
        has_speeds = len(self._ends) > 1 and not self._runner.expects_failures
        if has_speeds and set(variants).issuperset(self._ends):
            self._runner.progress.speeds = self.seen.speeds(self._ends[0], self._ends[-1])

    def _under_known_names(self, stored: StoredRound) -> list[Launch]:
        """Return the round's launches, with each metric under the name that it first had in this run."""
        # The random order must not decide the names. The last end goes first, so that they are BAD's.
        places = {variant: place for place, variant in enumerate([*self._records.programs, *self._ends])}
        renamed = {}
        for launch in sorted(stored.launches, key=lambda each: -places.get(each.variant, -1)):
            notes = RowNotes.from_stored(launch.row_notes)
            names = self._runner.workload.known_names(launch.metrics, notes)
            if names and launch.variant in self._ends[:1] and not stored.is_short:
                old, new = (name.replace("`", "'") for name in min(names.items()))
                self._runner.progress.notice(
                    f"Some metrics changed their names: `{old}` is taken to be `{new}`."
                )
            notes.zeros = {names.get(name, name) for name in notes.zeros}
            metrics = {names.get(name, name): value for name, value in launch.metrics.items()}
            renamed[launch.variant] = replace(launch, metrics=metrics, row_notes=notes.stored())
        return [renamed[launch.variant] for launch in stored.launches]

    # Building and launching.

    def _subject(self, variant: Variant) -> Subject:
        subject = self._named.get(variant) or Subject(self._runner, variant, self._patches.tree(variant))
        return replace(subject, is_end=variant in self._ends)

    def _known_subject(self, variant: Variant) -> Subject | None:
        """Return None for a stored variant that this process has not named, such as an old revert."""
        if variant.isalnum() or variant in self._named:
            return self._subject(variant)
        return None

    def _obtain(self, variants: Sequence[Variant]) -> list[Build | Broken]:
        subjects = [self._subject(variant) for variant in variants]
        has_end = any(subject.is_end for subject in subjects)
        for runner in dict.fromkeys(subject.runner for subject in subjects):
            commits = {subject.tree: subject.commit for subject in subjects if subject.runner is runner}
            runner.obtain(commits, retry_failure=has_end)
        return [subject.build() for subject in subjects]

    def _earlier_equal(self, variant: Variant) -> Variant | None:
        """Return the first working variant that is provably the same program as this new one."""
        for other in dict.fromkeys(self._records.programs.values()):
            if other is None or not self._records.works(other):
                continue
            earlier = self._known_subject(other)
            # The ends may be equal because the files that differ were not kept, and then neither runs.
            must_run = {other, variant} == set(self._ends)
            if earlier and earlier.is_same_program(self._subject(variant), must_run=must_run):
                return other
        return None

    def _shorter_args(self, shortcut: Shortcut | None) -> tuple[str, ...]:
        """Return the arguments with which the workload gives only what is needed, going by the last end."""
        if not (shortcut and shortcut.metrics and self._ends and self._ends[-1] in self.seen.costs):
            return ()
        bad = self._ends[-1]
        usual = {metric: self.seen.usual(bad, metric) for metric in self.seen.costs[bad]}
        commit = self._subject(bad).commit
        seconds = self.seen.seconds[bad]
        return self._runner.workload.shorter(
            commit, usual, seconds, shortcut.metrics, roughly=shortcut.roughly
        )

    def _require_metric(self, launches: Sequence[Launch]) -> None:
        """Raise `BadInput` if the ends ran, but one of them lacks the metric that the user asked for."""
        metric = self._runner.workload.options.metric
        of_ends = [launch for launch in launches if launch.variant in self._ends]
        if not metric or any(launch.failure for launch in of_ends):
            return
        for launch in of_ends:
            if metric not in launch.metrics:
                names = ", ".join(list(launch.metrics)[:_MOST_METRICS_LISTED])
                raise BadInput(f"{launch.commit[:9]} gives no metric {metric!r}. It gives: {names}.")

    def _builds_are_cheap(self) -> bool:
        """Decide it once for the experiment, as the answer chooses which builds are made."""
        self._journal.remember(
            self._experiment.id,
            "builds are cheap",
            self._runner.progress.usual_build_seconds(self._experiment.settings_key) < _CHEAP_BUILD_SECONDS,
        )
        return bool(self._journal.recall(self._experiment.id, "builds are cheap"))


def _trial_from(terms: dict[str, Any]) -> Trial:
    trial = Trial(**terms)
    return replace(trial, block=tuple(trial.block))  # JSON has made it a list.
