"""perfbisect check: is this change slower than its merge base?"""

import shlex
from contextlib import ExitStack
from dataclasses import replace

from perfbisect.commands.caveats import (
    describe_doubts,
    largest_possible,
    notices,
    slow_launches,
    with_setting,
)
from perfbisect.commands.change import resolve_change
from perfbisect.commands.explain.culprit import Culprit, cost_of
from perfbisect.commands.explain.questions import explain_check
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds
from perfbisect.commands.sweep import AS_GIVEN, Cell, CellSweep, cell_groups
from perfbisect.commands.verdict import end_failed
from perfbisect.errors import BadInput, MachineFailure, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Task
from perfbisect.git.working_tree import left_out_of
from perfbisect.lab.observations import Observations
from perfbisect.lab.runner import Runner
from perfbisect.request import Request
from perfbisect.result import Doubt, Finding, Result, TargetResult
from perfbisect.search.check import check as check_pair
from perfbisect.search.outcome import EndFailed, Goal, Outcome
from perfbisect.search.safeguards import CLOSELY, ROUNDS_FOR_FAULTS, WIDE_GAP

_SIDE_NAMES = ("the base", "the change")


def check(request: Request, listener: Listener) -> Result:
    """Measure a change beside its base on each target, and explain what is found."""
    options = request.options
    settings = request.config.search
    with ExitStack() as held:
        run = Run("check", resolve_change(request), listener, held)
        false_blame = (options.false_blame or settings.false_blame) / max(len(set(options.target)), 1)
        goal = Goal("slower", settings.min_effect, false_blame, options.metric, options.allow_huge_gap)
        runners = run.start([goal.min_effect, goal.false_blame, options.sweep])
        checks = {runner: _TargetCheck(run, runner, goal) for runner in runners}
        targets = [each.found for each in checks.values()]
        commits = run.commits
        if commits.good == commits.bad:
            return run.save(targets)

        left_out = left_out_of(commits.repository, commits.bad)
        if left_out:
            for each in checks.values():
                each.found.doubts.append(Doubt(kind="left_out", summary=left_out))
                each.conclude()
            if commits.repository.tree(commits.good) == commits.repository.tree(commits.bad):
                return run.save(targets)

        for runner in run.budget.shared_among(runners):
            checks[runner].judge()
        run.save(targets)
        for each in checks.values():
            each.explain()
        return run.save(targets)


class _TargetCheck(CellSweep):
    """The check on one target. Without --sweep, it has only the cell as given."""

    def __init__(self, run: Run, runner: Runner, goal: Goal) -> None:
        super().__init__(run, runner, run.commits)
        self.found = TargetResult(name=runner.progress.name, verdict="not_reproduced")
        self._goal = goal
        self._culprits: list[Culprit] = []  # There is one for each cell that is slower.

    def judge(self) -> None:
        try:
            groups = [[AS_GIVEN]]
            if self.run.request.options.sweep:
                groups = cell_groups(self.given_runner.workload, self.ends)
            self._goal = replace(self._goal, false_blame=self._goal.false_blame / sum(map(len, groups)))
            self.go_through(groups)
        except OutOfBudget as spent:
            self.found.stopped = spent.advice
        except BadInput:
            raise
        except PerfbisectError as error:
            self.found.verdict = "error"
            self.found.error = str(error)
            return
        self.conclude()

    def explain(self) -> None:
        if self.found.verdict == "error":
            return
        widest = max(self._culprits, key=lambda culprit: cost_of(culprit.lead), default=None)
        explain_check(self.run, self.given_runner, widest, self.found)
        self.conclude()

    def conclude(self) -> None:
        found = self.found
        if found.findings:
            found.verdict = "culprit"
        elif found.stopped:
            found.verdict = "inconclusive"
        elif found.doubts:
            found.verdict = "inconclusive"
            found.stopped = found.doubts[0].summary

    def runner_for(self, cell: Cell) -> Runner:
        if self.run.request.options.sweep:
            return super().runner_for(cell)
        return self.given_runner

    def leave_out(self, cell: Cell, error: BadInput | MachineFailure) -> None:
        if isinstance(error, MachineFailure):
            self.found.stopped = f"Could not measure {cell.title}: {error}"
        elif self._base_accepts(cell):
            self.found.stopped = f"Only the base can run {cell.title}: {error}"
        else:
            self.found.notices.append(f"Left out {cell.title}: {error}")

    def measure(self, cell: Cell, runner: Runner) -> None:
        harmless = CLOSELY * self._goal.min_effect
        if cell == AS_GIVEN:
            self.show(Task.CHECK)
            lab = self.run.lab(runner, self.commits, "check", self.ends)
            least_rounds = ROUNDS_FOR_FAULTS
        else:
            self.show(Task.CHECK, cell.title)
            lab = self.run.lab(runner, self.commits, "check")
            harmless = max(harmless, WIDE_GAP)
            least_rounds = 0
        try:
            outcome = check_pair(lab, *self.ends, self._goal, harmless, least_rounds)
        except EndFailed as failure:
            self._add_failure(cell, lab.seen, failure)
        else:
            self._add_figures(cell, runner, lab.seen, outcome)
            self._add_caveats(cell, lab.seen, outcome)

    def _base_accepts(self, cell: Cell) -> bool:
        base_alone = self.commits.along([self.commits.good, self.commits.good])
        try:
            self.workload_for(cell, base_alone)
        except BadInput:
            return False
        return True

    def _add_failure(self, cell: Cell, seen: Observations, failure: EndFailed) -> None:
        """Note that a side fails in an added cell. In the cell as given, that ends the check."""
        is_base = failure.variant == self.commits.good
        if cell == AS_GIVEN:
            role = "The base" if is_base else "The change"
            raise end_failed(seen, failure.variant, role, self.run.folder / self.found.name) from failure
        reason = seen.why_unusable(failure.variant)
        if is_base:
            self.found.notices.append(f"Left out {cell.title}: the base {reason}.")
        else:
            self.found.stopped = f"With {cell.title}, the change {reason}."

    def _add_figures(self, cell: Cell, runner: Runner, seen: Observations, outcome: Outcome) -> None:
        model = runner.workload.model
        speeds = KnownSpeeds()
        changes = {}
        for change in speeds.on_scale(*self.ends, seen.changes(outcome.ends)):
            change.model = cell.model or (model.name if model else None)
            change.setting = shlex.join(cell.args) or None
            changes[change.metric] = change
        self.found.metrics += changes.values()

        findings = [
            Finding(
                **dict(changes[step.metric]),
                kind="commit",
                commits=[self.commits.bad],
                parent=self.commits.good,
                share=1,
                bisect_log="",
            )
            for step in outcome.steps
        ]
        if findings:
            self.found.findings += findings
            self._culprits.append(Culprit(runner, self.commits, findings, self._goal, changes.keys(), speeds))

    def _add_caveats(self, cell: Cell, seen: Observations, outcome: Outcome) -> None:
        found = self.found
        stopped = outcome.stopped
        doubts = describe_doubts(seen, self.ends, _SIDE_NAMES, outcome.doubts)
        if cell != AS_GIVEN:
            stopped = f"With {cell.title}: {stopped}"
            doubts = with_setting(doubts, cell.title)
        if outcome.verdict == "inconclusive" and not outcome.steps and not outcome.doubts:
            found.stopped = stopped
        found.doubts += doubts
        if not found.slow_launches:
            found.slow_launches = slow_launches(seen, outcome.slow_launches)
        for metric, bound in largest_possible(seen, outcome).items():
            found.largest_possible[metric] = max(bound, found.largest_possible.get(metric, 0), key=abs)
        if outcome.ends:
            found.notices += notices(seen, self.ends, _SIDE_NAMES, self._goal.min_effect, outcome.drift)
