"""--sweep on a bisect: look for a model and settings under which the ends differ."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from perfbisect.commands.cell_runners import CellRunners
from perfbisect.commands.cells import Cell, stages
from perfbisect.commands.run import Run
from perfbisect.errors import BadInput, Broken, MachineFailure, OutOfBudget
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Sweep, SweepCell
from perfbisect.stats.protocol import EndFailed, Goal
from perfbisect.stats.screen import WIDE_GAP, screen

_ROUNDS, _ROUNDS_TO_CONFIRM = 6, 12
# With this much of the budget left, any gap will do. A stage, once it has its kernels, is cheap to finish.
_LATE_FOR_A_STAGE, _LATE_FOR_A_CELL = 0.5, 0.25


class _Gap(NamedTuple):
    least_size: float
    metric: str


class Sweeper:
    """The search that follows has launches and a test of its own, so `false_blame` is not spent here."""

    def __init__(self, run: Run, runner: Runner, commits: CommitRange, goal: Goal) -> None:
        self._run, self._given, self._goal = run, runner, goal
        self._commits, self._ends = commits, (commits.good, commits.bad)
        self._stages = stages(runner.workload, self._ends)
        self._family = CellRunners(run, runner, commits)
        self._runners: dict[Cell, Runner] = {}
        self._tried: dict[Cell, SweepCell] = {}
        self._gaps: dict[Cell, _Gap] = {}  # that are yet to be measured again
        self._seconds = run.budget.seconds_left

    def sweep(self) -> Sweep:
        """A choice is journalled: going on must not lead to another, and leave a search half done."""
        self._show("sweep")
        journal = self._run.measurer(self._given, self._commits, "sweep")
        try:
            found = journal.remembered(
                "choice",
                lambda: self._choose().model_dump_json(),
                keep=lambda text: bool(Sweep.model_validate_json(text).chosen),
            )
        finally:
            self._show(None)
        return Sweep.model_validate_json(found)

    def search_terms(self, swept: Sweep) -> tuple[Runner, Goal]:
        """What is to be bisected. Raises `OutOfBudget` if the sweep has not got that far."""
        if swept.stopped:
            raise OutOfBudget(swept.stopped)
        if not (chosen := swept.chosen) or not (chosen.model or chosen.setting):
            return self._given, self._goal
        runner = self._family.of(Cell(chosen.model, tuple(shlex.split(chosen.setting))), chosen.metric)
        self._run.adopt(runner)
        return runner, replace(self._goal, metric=chosen.metric)

    def _choose(self) -> Sweep:
        stopped = None
        try:
            for stage in self._stages:
                self._try(stage)
                # What the user asked about comes before a wider gap elsewhere.
                any_will_do = stage == [Cell(None)] or self._is_late(_LATE_FOR_A_STAGE)
                if self._confirm(0 if any_will_do else WIDE_GAP):
                    break
                if self._tried[Cell(None)].skipped:
                    break  # the search will say why
            else:
                self._confirm(0)
        except OutOfBudget as spent:
            stopped = str(spent)
        untried = sum(map(len, self._stages)) - len(self._tried)
        return Sweep(cells=list(self._tried.values()), untried=untried, stopped=stopped)

    def _try(self, stage: Sequence[Cell]) -> None:
        for cell in stage:
            try:
                self._runners[cell] = self._family.of(cell)
            except (BadInput, MachineFailure) as error:
                self._tried[cell] = _described(cell, skipped=str(error))
        runnable = [cell for cell in stage if cell in self._runners]
        if len(runnable) > 1:
            self._show("sweep")
            self._family.rehearse({cell: self._runners[cell] for cell in runnable})
        for cell in runnable:
            if self._is_late(_LATE_FOR_A_CELL) and self._confirm(0):
                return
            self._tried[cell], gap = self._look(cell, "look", _ROUNDS)
            if gap:
                self._gaps[cell] = gap

    def _show(self, step: str | None) -> None:
        """The speeds so far are those of another cell."""
        self._given.progress.step, self._given.progress.speeds = step, ()

    def _is_late(self, share: float) -> bool:
        return self._run.budget.seconds_left < self._seconds * share

    def _confirm(self, least: float) -> bool:
        """The clearest gap of at least this size that fresh launches show again."""
        for cell, (size, metric) in sorted(self._gaps.items(), key=lambda item: item[1], reverse=True):
            if size < least or any(each.chosen for each in self._tried.values()):
                break
            del self._gaps[cell]
            again, gap = self._look(cell, "again", _ROUNDS_TO_CONFIRM, metric)
            self._tried[cell] = again.model_copy(update={"metric": metric, "chosen": bool(gap)})
        return any(each.chosen for each in self._tried.values())

    def _look(
        self, cell: Cell, topic: str, rounds: int, metric: str | None = None
    ) -> tuple[SweepCell, _Gap | None]:
        def sought(name: str) -> bool:
            # A depth or a setting follows the test's name.
            return name == metric if metric else self._goal.metric in (None, name, name.partition(" ")[0])

        self._show(f"sweep {cell.title}")
        measurer = self._run.measurer(self._runners[cell], self._commits, ["sweep", topic])
        if cell == Cell(None):
            measurer.require(*self._ends)
        try:
            look = screen(measurer, *self._ends, self._goal, sought, rounds)
        except EndFailed as failure:
            reason = measurer.seen.failures.get(failure.node, Broken("gives no metric")).reason
            return _described(cell, skipped=f"{self._commits.label(failure.node)} {reason}"), None
        gap = max((_Gap(size, name) for name, size in look.gaps.items()), default=None)
        return _described(cell, metrics=measurer.seen.changes(look.shifts)), gap


def _described(cell: Cell, **facts: object) -> SweepCell:
    return SweepCell.model_validate({"model": cell.model, "setting": shlex.join(cell.args), **facts})
