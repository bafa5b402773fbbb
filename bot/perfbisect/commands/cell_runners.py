"""A runner for each cell of a sweep. They share their builds."""

from dataclasses import replace

from perfbisect.commands.cells import Cell
from perfbisect.commands.model import checked_model
from perfbisect.commands.run import Run
from perfbisect.measure.runner import Runner
from perfbisect.projects.commit_range import CommitRange


class CellRunners:
    def __init__(self, run: Run, given: Runner, commits: CommitRange) -> None:
        self._run, self._given, self._commits = run, given, commits
        self._ends, self._family = (commits.good, commits.bad), given.for_sweep()

    def of(self, cell: Cell, metric: str | None = None) -> Runner:
        """Raises `BadInput` if an end cannot run it."""
        given = self._given.workload
        options = replace(
            given.options,
            model=cell.model or given.options.model,
            args=(*given.options.args, *cell.args),
            metric=metric if metric and given.options.metric else given.options.metric,
        )
        workload = replace(given, options=options)
        workload.check(self._ends)
        if cell.model:
            choice = checked_model(workload, self._run.request, self._commits)
            if not choice.is_here:
                self._run.budget.check()
            workload = replace(workload, model=self._run.model(choice))
        return self._family.varied(workload)

    def rehearse(self, runners: dict[Cell, Runner]) -> None:
        def rehearse() -> str:
            trees = {self._run.patches.tree(end): end for end in self._ends}
            self._family.rehearse(list(runners.values()), trees)
            return "done"

        self._run.measurer(self._given, self._commits, ["sweep", list(runners)]).remembered(
            "rehearsal", rehearse
        )
