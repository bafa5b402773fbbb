"""perfbisect compare: two commits side by side, or one commit on two targets."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from perfbisect.commands.caveats import (
    describe_doubts,
    notices,
    single_pair_notice,
    slow_launches,
    with_setting,
)
from perfbisect.commands.explain.profile import Side, profile_widest
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds
from perfbisect.commands.sweep import AS_GIVEN, Cell, CellSweep
from perfbisect.commands.verdict import end_failed
from perfbisect.errors import BadInput, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Task
from perfbisect.lab.observations import Observations
from perfbisect.lab.runner import Runner
from perfbisect.request import Request
from perfbisect.result import Doubt, Releases, Result, TargetResult
from perfbisect.search.compare import compare as compare_pair
from perfbisect.search.compare import until_fit_to_show
from perfbisect.search.outcome import Comparison, EndFailed, Goal
from perfbisect.search.safeguards import ROUNDS_FOR_FAULTS
from perfbisect.sought import SYMPTOMS

_MOST_ROUNDS = 20
_MOST_ROUNDS_IN_A_SWEEP = 6  # A sweep shows where a gap is. That one cell can then be measured closely.


def compare(request: Request, listener: Listener) -> Result:
    """Compare two versions on each target, or one version on the first target and on each other."""
    with ExitStack() as held:
        if request.options.find in SYMPTOMS:
            raise BadInput(f"compare measures speed. For --find {request.options.find}, leave out `compare`.")
        run = Run("compare", request, listener, held)
        options = run.request.options
        compares_targets = run.commits.good == run.commits.bad
        if compares_targets and len(set(options.target)) < 2:
            raise BadInput("There is nothing to compare: give two versions, or one and two --target.")
        runners = run.start([options.sweep, options.target if compares_targets else None])
        baseline = None
        if compares_targets:
            baseline, *runners = runners

        cells = {runner: _cells_of(run, runner) for runner in runners}
        speeds: dict[Cell, KnownSpeeds] = defaultdict(KnownSpeeds)
        targets = []
        for runner in run.budget.shared_among(runners):
            targets.append(_TargetComparison(run, runner, baseline, speeds).result(cells[runner]))
        return run.save(targets)


def _cells_of(run: Run, runner: Runner) -> list[Cell]:
    if not run.request.options.sweep:
        return [AS_GIVEN]
    settings = runner.workload.sweep(run.commits.line)
    if not settings:
        raise BadInput("--sweep knows no settings of this workload. Give your own after `--` instead.")
    return [Cell(None, args) for args in settings]


class _TargetComparison(CellSweep):
    """The comparison that one target's result holds."""

    def __init__(
        self, run: Run, runner: Runner, baseline: Runner | None, speeds: Mapping[Cell, KnownSpeeds]
    ) -> None:
        """`baseline` is the other target, if there is one. All that are compared with it share `speeds`."""
        super().__init__(run, runner, run.commits)
        self._speeds = speeds
        self._found = TargetResult(name=runner.progress.name, verdict="compared")
        self._goal = Goal(
            min_effect=run.request.config.search.min_effect, allow_huge_gap=run.request.options.allow_huge_gap
        )
        if baseline:
            # With this target's progress, one result holds the work of both.
            self._before = run.runner(run.commits.project, baseline.workload, runner.progress)
            self._before_target: str | None = baseline.workload.target.name
            self._names = [baseline.workload.target.name, runner.workload.target.name]
        else:
            self._before = runner
            self._before_target = None
            self._names = [run.commits.label(end) for end in self.ends]

    def result(self, cells: Sequence[Cell]) -> TargetResult:
        found = self._found
        self.show(Task.COMPARE)
        if self.given_runner.builder.source.is_published:
            found.releases = Releases(good=self.commits.good, bad=self.commits.bad)
        try:
            self.go_through([cells])
        except OutOfBudget as spent:
            found.verdict = "inconclusive"
            found.stopped = spent.advice
        if found.metrics:
            found.error = None
            sides = (Side(self._before, self.commits.good), Side(self.given_runner, self.commits.bad))
            found.explanation = profile_widest(self.run, sides, found.metrics)
        elif found.error:
            found.verdict = "error"
        return found

    def runner_for(self, cell: Cell) -> Runner:
        """Return the target's own runner. A cell's arguments go into its variants, as each side has one."""
        return self.given_runner

    def measure(self, cell: Cell, runner: Runner) -> None:
        try:
            self._compare(cell, runner)
        except BadInput:
            raise
        except PerfbisectError as error:
            self._found.error = str(error)
            if cell.args:
                self._add_doubts(cell, [Doubt(kind="failures", summary=error.in_brief)])

    def _compare(self, cell: Cell, runner: Runner) -> None:
        lab = self.run.lab(runner, self.commits, cell.args)
        before = lab.variant(self.commits.good, args=cell.args, runner=self._before)
        after = lab.variant(self.commits.bad, args=cell.args)
        lab.require(before, after)
        if cell.args:
            rule = until_fit_to_show(_MOST_ROUNDS_IN_A_SWEEP, rounds_if_alike=0)
        else:
            rule = until_fit_to_show(_MOST_ROUNDS, rounds_if_alike=ROUNDS_FOR_FAULTS)
        try:
            comparison = compare_pair(lab, before, after, self._goal, rule)
        except OutOfBudget:
            if not cell.args:
                self._found.notices += single_pair_notice(lab.seen, (before, after), self._names)
            raise
        except EndFailed as failure:
            name = self._names[0] if failure.variant == before else self._names[1]
            role = f"Target {name}" if self._before_target else name
            raise end_failed(lab.seen, failure.variant, role, self.run.folder / self._found.name) from failure
        if not comparison.shifts:
            raise PerfbisectError("The two sides have no metric in common. Give them the same test sizes.")
        self._add(cell, lab.seen, (before, after), comparison)

    def _add(self, cell: Cell, seen: Observations, sides: tuple[str, str], comparison: Comparison) -> None:
        found = self._found
        for change in self._speeds[cell].on_scale(*sides, seen.changes(comparison.shifts)):
            change.before_target = self._before_target
            change.setting = shlex.join(cell.args) or None
            found.metrics.append(change)
        found.notices += notices(seen, sides, self._names, self._goal.min_effect, comparison.drift)
        self._add_doubts(cell, describe_doubts(seen, sides, self._names, comparison.doubts))
        self._add_doubts(
            cell, describe_doubts(seen, sides[::-1], self._names[::-1], comparison.reverse_doubts)
        )
        if comparison.spent:
            found.stopped = comparison.spent.advice
        if not found.slow_launches:
            found.slow_launches = slow_launches(seen, comparison.slow_launches)

    def _add_doubts(self, cell: Cell, doubts: list[Doubt]) -> None:
        if cell.args:
            doubts = with_setting(doubts, f"`{shlex.join(cell.args)}`")
        self._found.doubts += doubts
