"""--sweep: measures the two ends under each of many models and settings, which are called cells.

`CellSweep` goes through the cells for a bisect, a check and a comparison alike. `Sweeper` is the bisect's,
which looks for a cell in which the ends differ.
"""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from perfbisect.commands.preflight import checked_model, models_for_a_conversation
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import speeds_in
from perfbisect.commands.unseen import models_for, unseen_commits
from perfbisect.errors import BadInput, MachineFailure, OutOfBudget
from perfbisect.events import Task
from perfbisect.lab.runner import Runner
from perfbisect.models.choice import canonical_source
from perfbisect.options import WorkloadOptions
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Sweep, SweepCell, TargetResult
from perfbisect.search.compare import look_for_gap
from perfbisect.search.outcome import EndFailed, Goal
from perfbisect.search.safeguards import WIDE_GAP
from perfbisect.workloads.workload import Workload, converses

# There is one of each shape in the most reported quantisation, then one for each other family of kernels.
_SHAPES = tuple(f"generated:{shape}-q4_k_m" for shape in ("dense", "moe", "hybrid"))
_QUANTS = tuple(
    f"generated:{name}" for name in ("dense-q8_0", "dense-iq4_xs", "moe-mxfp4", "dense-f16", "moe-bf16")
)

_ROUNDS_TO_LOOK = 6
_ROUNDS_TO_CONFIRM = 12
# With this part of the budget left, any gap will do. A group, once it has its kernels, is cheap to finish.
_LATE_FOR_A_GROUP = 0.5
_LATE_FOR_A_CELL = 0.25


class Cell(NamedTuple):
    model: str | None  # None stands for the run's own.
    args: tuple[str, ...] = ()
    workload: str | None = None  # So does this.

    @property
    def title(self) -> str:
        model = (self.model or "").removeprefix("generated:")
        return " ".join(filter(None, [model, self.workload, *self.args])) or "as given"

    def as_tried(self) -> SweepCell:
        return SweepCell(model=self.model, setting=shlex.join(self.args), workload=self.workload)


AS_GIVEN = Cell(None)


def cell_groups(workload: Workload, commits: CommitRange, *, with_chat: bool = False) -> list[list[Cell]]:
    """Return the cells of a bisect or a check, in the order in which they are tried.

    The cells of one group are compared with each other. A model that the user has named stays.
    """
    variations = workload.variations([commits.good, commits.bad])
    settings = [each.args for each in variations]
    chats = _chat_cells(workload, commits) if with_chat else []
    if workload.options.model:
        groups = [[AS_GIVEN], chats, [Cell(None, args) for args in settings]]
    else:
        weight_settings = [each.args for each in variations if each.concerns_weights]
        architecture = workload.model.architecture if workload.model else ""
        unseen = unseen_commits(commits, architecture)
        changed = [canonical_source(model) for model in models_for(unseen)]
        groups = [
            [AS_GIVEN],
            [Cell(model) for model in changed],
            [Cell(model) for model in (*_SHAPES, *_QUANTS) if model not in changed],
            chats,
            [Cell(_SHAPES[0], args) for args in settings],
            [Cell(model, args) for model in _SHAPES[1:] for args in settings],
            [Cell(model, args) for model in _QUANTS for args in weight_settings],
        ]
    return [group for group in groups if group]


def _chat_cells(workload: Workload, commits: CommitRange) -> list[Cell]:
    """Return the cells that hold a conversation with a model that suits one, if the options leave room."""
    options = workload.options
    models: Sequence[str | None] = [None]
    if not options.model:
        models = [canonical_source(model) for model in models_for_a_conversation(commits)] or models
    if converses(options):
        return [Cell(model) for model in models[1:]]  # The first is the run's own.
    if options.metric or options.concurrency or options.workload in ("bench", "embeddings"):
        return []
    chat = _with_options(workload, commits, replace(options, workload="chat"))
    try:
        chat.check((commits.good, commits.bad))
    except BadInput:
        return []  # There is no server, or the user's flags are not the server's.
    return [Cell(model, workload="chat") for model in models]


def _with_options(workload: Workload, commits: CommitRange, options: WorkloadOptions) -> Workload:
    """Return the workload that these options choose, which may be of another program."""
    kind = commits.project.benchmark(options)
    return kind(workload.repository, workload.target, workload.config, options, workload.model)


class CellSweep(ABC):
    """Goes through groups of cells on one target. A subclass says what is measured in each."""

    def __init__(self, run: Run, runner: Runner, commits: CommitRange) -> None:
        self.run = run
        self.given_runner = runner
        self.commits = commits
        self.ends = (commits.good, commits.bad)
        self._families: dict[type[Workload], Runner] = {}

    @abstractmethod
    def measure(self, cell: Cell, runner: Runner) -> None:
        """Measure the ends in one cell, and keep what it shows."""

    def leave_out(self, cell: Cell, error: BadInput | MachineFailure) -> None:
        """Note that a cell cannot be measured."""
        raise error

    def is_done_after(self, group: Sequence[Cell]) -> bool:
        """Return whether the groups that follow this one can be left untried."""
        return False

    def go_through(self, groups: Sequence[Sequence[Cell]]) -> None:
        """Measure each cell in turn. Raises `OutOfBudget`."""
        for group in groups:
            runners = {}
            for cell in group:
                try:
                    runners[cell] = self.runner_for(cell)
                except (BadInput, MachineFailure) as error:
                    self.leave_out(cell, error)
            if len(set(runners.values())) > 1:
                self._rehearse(runners)
            for cell, runner in runners.items():
                self.measure(cell, runner)
            if self.is_done_after(group):
                return

    def runner_for(self, cell: Cell) -> Runner:
        """Return a runner that shares its builds with the other cells. Raises `BadInput` if it cannot run."""
        workload = self.workload_for(cell, self.commits)
        return self._family_of(workload).varied(workload)

    def workload_for(self, cell: Cell, commits: CommitRange, metric: str | None = None) -> Workload:
        """Return the workload of a cell, with its model. Raises `BadInput` if an end cannot run it."""
        given = self.given_runner.workload
        options = replace(
            given.options,
            model=cell.model or given.options.model,
            workload=cell.workload or given.options.workload,
            args=(*given.options.args, *cell.args),
        )
        if metric and options.metric:
            options = replace(options, metric=metric)
        workload = _with_options(given, commits, options)
        workload.check((commits.good, commits.bad))
        if not cell.model:
            return workload
        choice = checked_model(workload, self.run.request, commits)
        if not choice.is_here:
            self.run.budget.check()
        return replace(workload, model=self.run.model(choice))

    def show(self, task: Task, detail: str = "") -> None:
        """Name what is going on in the progress, whose speeds so far are those of another cell."""
        self.given_runner.progress.begin(task, detail)
        self.given_runner.progress.speeds = ()

    def _family_of(self, workload: Workload) -> Runner:
        """Return the runner whose builds all cells of this workload's program share."""
        if type(workload) not in self._families:
            runner = self.given_runner
            if type(workload) is not type(runner.workload):
                runner = self.run.runner(self.commits.project, workload, runner.progress)
            self._families[type(workload)] = runner.for_sweep()
        return self._families[type(workload)]

    def _rehearse(self, runners: dict[Cell, Runner]) -> None:
        """Give lean builds the kernels of all these cells at once, unless an earlier command has."""

        def rehearse() -> str:
            trees = {self.run.patches.tree(end): end for end in self.ends}
            variations = list(runners.values())
            self._family_of(variations[0].workload).rehearse(variations, trees)
            return "done"

        self.run.lab(self.given_runner, self.commits, ["sweep", list(runners)]).remember(
            "rehearsal", rehearse
        )


class _Gap(NamedTuple):
    least_size: float
    metric: str


class Sweeper(CellSweep):
    """Looks for the cell to bisect.

    The search that follows has launches and a test of its own, so `false_blame` is not spent here.
    """

    def __init__(self, run: Run, runner: Runner, commits: CommitRange, goal: Goal) -> None:
        super().__init__(run, runner, commits)
        self._goal = goal
        self._groups = cell_groups(runner.workload, commits, with_chat=True)
        self._tried: dict[Cell, SweepCell] = {}
        self._unconfirmed: dict[Cell, tuple[_Gap, Runner]] = {}
        self._seconds_at_start = run.budget.seconds_left

    def sweep(self) -> Sweep:
        """Return what was tried. A choice is stored, since another would leave a search half done."""
        self.show(Task.SWEEP)
        try:
            text = self.run.lab(self.given_runner, self.commits, "sweep").remember(
                "choice",
                lambda: self._choose().model_dump_json(),
                keep=lambda text: bool(Sweep.model_validate_json(text).chosen),
            )
        finally:
            self.show(Task.SEARCH)
        return Sweep.model_validate_json(text)

    def search_terms(self, swept: Sweep) -> tuple[Runner, Goal]:
        """Return the runner and the goal to bisect with. Raises `OutOfBudget` if the sweep was cut short."""
        if swept.stopped:
            raise OutOfBudget(swept.stopped)
        chosen = swept.chosen
        if not chosen or _is_as_given(chosen):
            return self.given_runner, self._goal
        cell = Cell(chosen.model, tuple(shlex.split(chosen.setting)), chosen.workload)
        workload = self.workload_for(cell, self.commits, chosen.metric)
        runner = self._family_of(workload).varied(workload)
        self.run.adopt(runner)
        return runner, replace(self._goal, metric=chosen.metric)

    def measure(self, cell: Cell, runner: Runner) -> None:
        if self._is_late(_LATE_FOR_A_CELL) and self._confirm(least_size=0):
            return
        self._tried[cell], gap = self._look(cell, runner, "look", _ROUNDS_TO_LOOK)
        if gap:
            self._unconfirmed[cell] = (gap, runner)

    def leave_out(self, cell: Cell, error: BadInput | MachineFailure) -> None:
        self._tried[cell] = cell.as_tried()
        self._tried[cell].skipped = str(error)

    def is_done_after(self, group: Sequence[Cell]) -> bool:
        # What the user asked about comes before a wider gap elsewhere.
        any_will_do = AS_GIVEN in group or group is self._groups[-1] or self._is_late(_LATE_FOR_A_GROUP)
        if self._confirm(least_size=0 if any_will_do else WIDE_GAP):
            return True
        self.show(Task.SWEEP)
        return bool(self._tried[AS_GIVEN].skipped)  # The search will then say why.

    def _choose(self) -> Sweep:
        stopped = None
        try:
            self.go_through(self._groups)
        except OutOfBudget as spent:
            stopped = str(spent)
        untried = sum(map(len, self._groups)) - len(self._tried)
        return Sweep(cells=list(self._tried.values()), untried=untried, stopped=stopped)

    def _is_late(self, share: float) -> bool:
        return self.run.budget.seconds_left < self._seconds_at_start * share

    def _has_chosen(self) -> bool:
        return any(each.chosen for each in self._tried.values())

    def _confirm(self, least_size: float) -> bool:
        """Choose the clearest gap of at least this size that fresh launches show again, if there is one."""
        for cell in sorted(self._unconfirmed, key=lambda each: self._unconfirmed[each][0], reverse=True):
            gap, runner = self._unconfirmed[cell]
            if gap.least_size < least_size or self._has_chosen():
                break
            del self._unconfirmed[cell]
            again, gap_again = self._look(cell, runner, "again", _ROUNDS_TO_CONFIRM, gap.metric)
            again.metric = gap.metric
            again.chosen = gap_again is not None
            self._tried[cell] = again
        return self._has_chosen()

    def _look(
        self, cell: Cell, runner: Runner, topic: str, most_rounds: int, metric: str | None = None
    ) -> tuple[SweepCell, _Gap | None]:
        """Compare the ends in one cell, and return its figures with its clearest gap."""

        def is_sought(name: str) -> bool:
            if metric:
                return name == metric
            test_name = name.partition(" ")[0]  # A depth or a setting may follow it.
            return self._goal.seeks(name) or self._goal.seeks(test_name)

        self.show(Task.SWEEP, cell.title)
        required = self.ends if cell == AS_GIVEN else ()
        lab = self.run.lab(runner, self.commits, ["sweep", topic], required)
        tried = cell.as_tried()
        try:
            comparison = look_for_gap(lab, self.ends, self._goal, most_rounds, is_sought)
        except EndFailed as failure:
            tried.skipped = f"{self.commits.label(failure.variant)} {lab.seen.why_unusable(failure.variant)}"
            return tried, None
        tried.metrics = lab.seen.changes(comparison.shifts)
        return tried, max((_Gap(size, name) for name, size in comparison.gaps.items()), default=None)


def sweep_on_scale(swept: Sweep, found: TargetResult, commits: CommitRange) -> Sweep:
    """Return the sweep with the speeds that the search gives the ends, in the cell that was bisected."""
    scaled = swept.model_copy(deep=True)
    bisected = scaled.chosen or next(filter(_is_as_given, scaled.cells), None)
    if bisected:
        bisected.metrics = speeds_in(found).on_scale(commits.good, commits.bad, bisected.metrics)
    return scaled


def _is_as_given(cell: SweepCell) -> bool:
    return not (cell.model or cell.setting or cell.workload)
