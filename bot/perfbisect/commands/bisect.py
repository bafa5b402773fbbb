"""`perfbisect GOOD BAD`: search on each target, follow merges upstream, and explain what was found."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from perfbisect.commands.cheaper.search import on_cheaper_workload, search_line
from perfbisect.commands.explain.culprit import Culprit, culprits_of
from perfbisect.commands.explain.questions import explain_briefly, explain_fully, note_changed_benchmark
from perfbisect.commands.look_back import GoodFinder, good_finder
from perfbisect.commands.releases import ReleaseEnds, go_on_from_source, note_ends
from perfbisect.commands.run import SEARCH, Run
from perfbisect.commands.sweep import Sweeper, sweep_on_scale
from perfbisect.commands.upstream import follow_upstream
from perfbisect.errors import BadInput, EndBroken, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Task
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.request import Request
from perfbisect.result import LookBack, Result, Span, Sweep, TargetResult
from perfbisect.search.outcome import Goal
from perfbisect.sought import OPPOSITE, SYMPTOMS

# These parts of `false_blame` pay for a search upstream, and then for one from source.
_UPSTREAM_SHARE = 0.4
_SOURCE_SHARE = 0.5


def bisect(request: Request, listener: Listener) -> Result:
    with ExitStack() as held:
        run = Run("bisect", request, listener, held)
        goals = _goals(request, run.commits)
        runners = _start(run, request, goals.own)
        targets: list[TargetResult] = []
        culprits: list[Culprit] = []
        for runner in run.budget.shared_among(runners):
            culprits += _TargetBisect(run, runner, runners, goals, targets).find_culprits()
        try:
            _explain(run, culprits, runners, targets)
        finally:
            result = run.save(targets)
        return result


class _Goals(NamedTuple):
    """What the searches of one target look for. They differ in their shares of `false_blame`."""

    own: Goal
    upstream_false_blame: float
    source_false_blame: float


class _TargetBisect:
    """The bisect of one target. Its result is added to `targets`, which holds those of the targets before."""

    def __init__(
        self, run: Run, runner: Runner, runners: Sequence[Runner], goals: _Goals, targets: list[TargetResult]
    ) -> None:
        self._run = run
        self._options = run.request.options
        self._runners = runners
        self._goals = goals
        self._targets = targets
        # The stages before the search narrow these.
        self._runner = runner
        self._commits = run.commits
        self._goal = goals.own
        # Each of these is set once its stage has begun.
        self._releases: CommitRange | None = None
        self._finder: GoodFinder | None = None
        self._sweep: Sweep | None = None

    def find_culprits(self) -> list[Culprit]:
        """Search, save the result, and follow each finding into the source and upstream."""
        run = self._run
        found = self._with_earlier_stages(self._verdict())
        self._targets.append(found)
        culprits = self._culprits_of(found)
        if self._releases:
            note_ends(found, run.commits, self._commits, self._releases.notices)
            run.save(self._targets)
            source_goal = replace(self._goal, false_blame=self._goals.source_false_blame)
            culprits = go_on_from_source(run, found, culprits, source_goal)
        run.save(self._targets)
        return self._with_upstream(culprits)

    def _verdict(self) -> TargetResult:
        """Return what the search found, or else why it stopped. One target's failure spares the others."""
        name = self._runner.progress.name
        try:
            return self._search()
        except OutOfBudget as spent:
            ends = Span(good=self._commits.good, bad=self._commits.bad)
            return TargetResult(name=name, verdict="inconclusive", remaining=[ends], stopped=spent.advice)
        except BadInput:
            raise
        except PerfbisectError as error:
            next_command = self._command_for_failure(error) if isinstance(error, EndBroken) else None
            text = str(error)
            if next_command and isinstance(error, EndBroken):
                text = f"{error.problem} That can be bisected too. {error.evidence}".rstrip()
            return TargetResult(name=name, verdict="error", error=text, next_command=next_command)

    def _command_for_failure(self, broken: EndBroken) -> str | None:
        """Return the command that bisects the failure of one end, if the other is not known to fail."""
        commits = self._run.commits
        if not broken.was_built or broken.failed >= {self._commits.good, self._commits.bad}:
            return None
        if self._run.request.looks_back:
            return self._run.command_to_find("failure", commits.along([commits.bad]))
        return self._run.command_to_find("fix" if broken.commit == self._commits.good else "failure", commits)

    def _search(self) -> TargetResult:
        """Choose the line and the workload as the options ask, and then search that line."""
        run = self._run
        scale = None
        if self._options.releases:
            self._releases = ReleaseEnds(run, self._runner).line()
            self._commits = self._releases
        if self._options.sweep:
            sweeper = Sweeper(run, self._runner, self._commits, self._goal)
            self._sweep = sweeper.sweep()
            self._runner, self._goal = sweeper.search_terms(self._sweep)
        if run.request.looks_back:
            self._finder = good_finder(run, self._runner, self._commits, self._goal)
            good = self._finder.find()
            if not good:
                return self._finder.without_good()
            line = self._commits.line
            self._commits = self._commits.along(line[line.index(good) :])
            scale = self._finder.speeds_of_good()
        return search_line(
            run, self._runner, self._commits, self._goal, SEARCH, "bisect", self._on_finding, scale
        )

    def _on_finding(self, so_far: TargetResult) -> None:
        """Save and explain a finding at once, since the user may not wait for the search to end."""
        targets = [*self._targets, self._with_earlier_stages(so_far)]
        # A run that has launched nothing new has its result already, and perhaps a fuller one.
        is_new = self._runner.progress.new_launches > 0
        if is_new:
            self._run.save(targets)
        if self._options.releases:
            return  # Source builds may yet say more.
        _explain(self._run, self._with_upstream(self._culprits_of(so_far)), self._runners, targets)
        if is_new:
            self._run.save(targets)
        for runner in self._runners:
            runner.progress.begin(Task.SEARCH)

    def _with_earlier_stages(self, found: TargetResult) -> TargetResult:
        """Add what the sweep and looking back have shown, on the scale of the search."""
        if self._sweep:
            found.sweep = sweep_on_scale(self._sweep, found, self._commits)
        if self._run.request.looks_back:
            found.look_back = self._finder.summary(found) if self._finder else LookBack()
        return found

    def _culprits_of(self, found: TargetResult) -> list[Culprit]:
        return culprits_of(self._runner, self._commits, found, self._goals.own)

    def _with_upstream(self, own: Sequence[Culprit]) -> list[Culprit]:
        """Return these culprits, followed by those in the upstream commits that any of them merged."""
        culprits = list(own)
        for culprit in own:
            goal = replace(self._goals.own, false_blame=self._goals.upstream_false_blame / len(own))
            culprits += follow_upstream(self._run, culprit, goal)
        return culprits


def _explain(
    run: Run, culprits: Sequence[Culprit], runners: Sequence[Runner], targets: Sequence[TargetResult]
) -> None:
    """Add the explanations to the findings. What was measured for an early one is not measured again."""
    options = run.request.options
    for culprit in culprits:
        if options.first and not options.explain:
            note_changed_benchmark(culprit)  # This alone takes no launch.
            continue
        with on_cheaper_workload(run, culprit) as cheaper:
            explain_briefly(run, cheaper, runners, targets)
    if options.explain:
        # Upstream goes first: its few lines say more than those of the merge that brought it in.
        for culprit in reversed(culprits):
            with on_cheaper_workload(run, culprit) as cheaper:
                explain_fully(run, cheaper, culprit.runner)


def _goals(request: Request, commits: CommitRange) -> _Goals:
    options = request.options
    search = request.config.search
    per_target = (options.false_blame or search.false_blame) / max(len(set(options.target)), 1)
    upstream = per_target * _UPSTREAM_SHARE if commits.project.upstream else 0
    # This is set aside even with no compiler, so that the run can go on once there is one.
    source = (per_target - upstream) * _SOURCE_SHARE if options.releases else 0
    own = Goal(
        find=options.find,
        min_effect=search.min_effect,
        false_blame=per_target - upstream - source,
        metric=options.metric,
        allow_huge_gap=options.allow_huge_gap,
        try_revert=options.explain,
        first=options.first,
    )
    return _Goals(own, upstream, source)


def _start(run: Run, request: Request, goal: Goal) -> list[Runner]:
    """Start the run under the terms by which a stored one is found."""
    terms = [goal.min_effect, goal.false_blame]
    if request.options.sweep:
        return run.start([goal.find, *terms, "sweep"])
    if request.looks_back:
        return run.start([goal.find, *terms, "look back"])
    if goal.find in SYMPTOMS:
        return run.start([goal.find, *terms])
    # A search for the opposite change has launched the same two ends.
    return run.start([goal.find, *terms], same_ends=[OPPOSITE[goal.find], *terms])
