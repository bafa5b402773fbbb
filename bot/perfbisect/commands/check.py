"""perfbisect check: is this change slower than its merge base?"""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from perfbisect.commands.cell_runners import CellRunners
from perfbisect.commands.cells import Cell, stages
from perfbisect.commands.change import resolve_change
from perfbisect.commands.explain.culprit import Culprit, step_of
from perfbisect.commands.explain.steps import explain_change
from perfbisect.commands.run import Run
from perfbisect.commands.safeguards import (
    describe_doubts,
    largest_possible,
    notices,
    slow_launches,
    with_setting,
)
from perfbisect.commands.verdict import end_failed
from perfbisect.errors import BadInput, Broken, MachineFailure, OutOfBudget, PerfbisectError
from perfbisect.events import Listener
from perfbisect.git.working_tree import left_out_of
from perfbisect.measure.observations import Observations
from perfbisect.measure.runner import Runner
from perfbisect.request import Request
from perfbisect.result import Doubt, Finding, Result, TargetResult
from perfbisect.stats.check import check as check_pair
from perfbisect.stats.protocol import EndFailed, Goal, Outcome
from perfbisect.stats.safeguards import CLOSELY
from perfbisect.stats.screen import WIDE_GAP
from perfbisect.stats.slow_launches import LEAST_ROUNDS

_GIVEN = Cell(None)
_SIDES = "the base", "the change"


def check(request: Request, listener: Listener) -> Result:
    options, search = request.options, request.config.search
    with ExitStack() as held:
        run = Run("check", resolve_change(request), listener, held)
        allowance = (options.false_blame or search.false_blame) / max(len(set(options.target)), 1)
        goal = Goal("slower", search.min_effect, allowance, options.metric, options.allow_huge_gap)
        runners = run.start([goal.min_effect, goal.false_blame, options.sweep])
        checks = [
            _Check(run, each, goal, TargetResult(name=each.progress.name, verdict="not_reproduced"))
            for each in runners
        ]
        targets = [each.found for each in checks]
        if run.commits.good == run.commits.bad:
            return run.save(targets)
        repository = run.commits.repository
        if left_out := left_out_of(repository, run.commits.bad):
            for each in checks:
                each.found.doubts.append(Doubt(kind="left_out", summary=left_out))
                each.conclude()
            if repository.tree(run.commits.good) == repository.tree(run.commits.bad):
                return run.save(targets)
        for done, each in enumerate(checks):
            with run.budget.share(1 / (len(checks) - done)):
                each.judge()
        run.save(targets)
        for each in (each for each in checks if each.found.verdict != "error"):
            widest = max(each.culprits, key=lambda culprit: step_of(culprit.lead), default=None)
            explain_change(run, each.runner, widest, each.found)
            each.conclude()
        return run.save(targets)


@dataclass
class _Check:
    """On one target."""

    run: Run
    runner: Runner
    goal: Goal
    found: TargetResult
    culprits: list[Culprit] = field(default_factory=list)  # one for each cell that is slower

    def judge(self) -> None:
        found, commits = self.found, self.run.commits
        try:
            if self.run.request.options.sweep:
                self._sweep(stages(self.runner.workload, commits.line))
            else:
                self._judge(_GIVEN, self.runner, self.goal)
        except OutOfBudget as spent:
            found.stopped = spent.advice
        except BadInput:
            raise
        except PerfbisectError as error:
            found.verdict, found.error = "error", str(error)
            return
        self.conclude()

    def conclude(self) -> None:
        found = self.found
        if found.findings:
            found.verdict = "culprit"
        elif found.doubts or found.stopped:
            found.verdict = "inconclusive"
            found.stopped = found.stopped or found.doubts[0].summary

    def _sweep(self, grid: Sequence[Sequence[Cell]]) -> None:
        goal = replace(self.goal, false_blame=self.goal.false_blame / sum(map(len, grid)))
        family = CellRunners(self.run, self.runner, self.run.commits)
        for stage in grid:
            runners = {}
            for cell in stage:
                try:
                    runners[cell] = family.of(cell)
                except BadInput as error:
                    if self._base_accepts(cell):
                        self.found.stopped = f"Only the base can run {cell.title}: {error}"
                    else:
                        self.found.notices.append(f"Left out {cell.title}: {error}")
                except MachineFailure as error:
                    self.found.stopped = f"Could not measure {cell.title}: {error}"
            if len(runners) > 1:
                family.rehearse(runners)
            for cell, runner in runners.items():
                self._judge(cell, runner, goal)

    def _base_accepts(self, cell: Cell) -> bool:
        base_alone = self.run.commits.along([self.run.commits.good] * 2)
        try:
            CellRunners(self.run, self.runner, base_alone).of(cell)
        except BadInput:
            return False
        return True

    def _judge(self, cell: Cell, runner: Runner, goal: Goal) -> None:
        commits, is_given = self.run.commits, cell == _GIVEN
        runner.progress.step, runner.progress.speeds = "check" if is_given else f"check {cell.title}", ()
        measurer = self.run.measurer(runner, commits, "check")
        if is_given:
            measurer.require(*commits.line)
        try:
            harmless = max(CLOSELY * goal.min_effect, 0 if is_given else WIDE_GAP)
            least_rounds = LEAST_ROUNDS if is_given else 0
            outcome = check_pair(measurer, commits.good, commits.bad, goal, harmless, least_rounds)
        except EndFailed as failure:
            role = "The base" if failure.node == commits.good else "The change"
            if is_given:
                folder = self.run.folder / runner.progress.name
                raise end_failed(measurer.seen, failure.node, role, folder) from failure
            reason = measurer.seen.failures.get(failure.node, Broken("gives no metric")).reason
            if failure.node == commits.good:
                self.found.notices.append(f"Left out {cell.title}: the base {reason}.")
            else:
                self.found.stopped = f"With {cell.title}, the change {reason}."
            return
        self._add(cell, runner, goal, outcome, measurer.seen)

    def _add(self, cell: Cell, runner: Runner, goal: Goal, outcome: Outcome, seen: Observations) -> None:
        found, commits, model = self.found, self.run.commits, runner.workload.model
        where = {"model": cell.model or (model and model.name), "setting": shlex.join(cell.args) or None}
        changes = {each.metric: each.model_copy(update=where) for each in seen.changes(outcome.ends)}
        found.metrics += changes.values()
        facts = {
            "kind": "commit",
            "commits": [commits.bad],
            "parent": commits.good,
            "share": 1,
            "bisect_log": "",
        }
        findings = [Finding.model_validate(dict(changes[step.metric]) | facts) for step in outcome.steps]
        found.findings += findings
        if findings:
            self.culprits.append(Culprit(runner, commits, findings, goal, changes.keys()))
        elif outcome.verdict == "inconclusive" and not outcome.doubts:
            found.stopped = f"With {cell.title}: " * (cell != _GIVEN) + outcome.stopped
        doubts = describe_doubts(seen, commits.line, _SIDES, outcome.doubts)
        found.doubts += doubts if cell == _GIVEN else with_setting(doubts, cell.title)
        found.slow_launches = found.slow_launches or slow_launches(seen, commits.line)
        for metric, bound in largest_possible(seen, outcome).items():
            found.largest_possible[metric] = max(bound, found.largest_possible.get(metric, 0), key=abs)
        if changes:
            found.notices += notices(seen, commits.line, _SIDES, goal.min_effect)
