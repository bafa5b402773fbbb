"""The facts that an experiment has gathered, and the two interfaces through which it gathers more.

Every number is a *cost*: the natural log of a metric, signed so that higher is worse. A *variant* is the name
of something that can be launched. Mostly it is a commit's hash, but it may stand for another tree, such as a
revert, for other arguments or for another target.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from perfbisect.search.counts import Leeway, leeway_as_cost
from perfbisect.search.failures import Failure

Variant = str
Ending = Failure | str  # A launch has failed so, or has given this output, which for a benchmark is empty.
Bounds = tuple[int, int]  # A span of a line of commits, by the positions of its ends.
Costs = Mapping[str, float]
Vector = NDArray[np.float64]
Mask = NDArray[np.bool_]
Purpose = Literal["reproduce", "search", "confirm", "compare"]
RoundKind = Literal["any", "short", "whole"]

FAILURES_TO_GIVE_UP = 3  # In a row, for a variant that has run. One may be an accident.
LATEST_TIMED = 4  # Rounds. Earlier ones may have been longer, before launches were shortened.
BUILDS_THAT_REPEAT = 2  # A counter is exact once so many have repeated it, and none has failed to.
SPARE_ROWS = 32  # The table is copied whenever it has to grow.


@dataclass(frozen=True)
class Trial:
    """The terms of one confirmation. They are stored before its first launch, and never change."""

    before: Variant
    after: Variant
    metric: str
    scale: float
    alpha: float
    block: tuple[Variant, ...] = ()  # The random order of its first launches, if each is a round by itself.
    is_abandoned: bool = False  # A migration could not tell its rounds. Its alpha stays spent.
    is_exact: bool = False  # Its metric is an exact counter, which only has to go on repeating.


@dataclass(frozen=True)
class Round:
    """One launch of each of a few variants, in random order."""

    costs: Mapping[Variant, Costs]  # A launch that failed has no costs.
    purpose: Purpose
    trial: Trial | None = None
    is_short: bool = False  # The launches had arguments that leave out some of the work.
    in_turns: bool = False  # The launches shared the machine in turns, so they met the same conditions.
    seconds: float = 0  # How long its launches took together.
    endings: Mapping[Variant, Ending] = field(default_factory=dict)


@dataclass(frozen=True)
class Shortcut:
    """Lets launches leave out what is not needed."""

    metrics: tuple[str, ...]  # The launches need give only these.
    roughly: bool  # The step is so clear that fewer repetitions will do.
    is_timed: bool = True  # If only a counter is needed, it does not matter what else the machine does.


UNTIMED = Shortcut((), roughly=False, is_timed=False)


@dataclass(frozen=True)
class Stage:
    """What the search is doing, and the span that it suspects."""

    purpose: Purpose
    low: Variant
    high: Variant
    commits_left: int
    metrics: tuple[str, ...] = ()
    for_more: bool = False  # A step is confirmed, and the rest of the line is being checked.
    noise: float | None = None  # That of a pair, divided by what the ends' gap has over min_effect.
    symptom_chance: float = 0  # If a symptom is sought, the chance that an affected commit's launch shows it.


class Rewrite(NamedTuple):
    """A later commit that puts back the lines from before a step, changes its lines, or only its files."""

    commit: Variant
    kind: Literal["restores", "rewrites", "touches"]


class BuildCost(NamedTuple):
    seconds: float = 0  # Of a usual build, or zero if that is not known.
    side_by_side: int = 1  # So many builds of nearby commits take about as long as one.


class Records:
    """The builds, trials and rounds of one experiment. A lab adds to them, and the search only reads."""

    def __init__(self) -> None:
        # Each variant that was built leads to the first one that is the same program, and a failure to None.
        self.programs: dict[Variant, Variant | None] = {}
        self.trials: list[Trial] = []
        self.rounds: list[Round] = []
        self.metrics: list[str] = []
        # How each launch of this very variant ended, oldest first.
        self.endings: dict[Variant, list[Ending]] = defaultdict(list)
        # How far each cost of a variant may be off through its last printed digit.
        self.rounding: dict[Variant, Costs] = {}
        # The metrics that the program counts, and each variant's leeway in the metrics that have any.
        self.counters: Set[str] = set()
        self.leeway: dict[Variant, Mapping[str, Leeway]] = {}
        # How often each variant has failed, also where another attempt then worked.
        self.failed_launches: Counter[Variant] = Counter()
        # The rows where lower is better that have only ever read zero, and so have no cost.
        self.zero_rows: dict[Variant, Set[str]] = {}
        # The table has a layer for each metric, a row for each round and a column for each program.
        self._table: Vector = np.full((0, 0, 0), math.nan)
        self._layers: dict[str, int] = {}
        self._row_count = 0
        self.columns: dict[Variant, int] = {}
        self._rows: dict[Variant, set[int]] = defaultdict(set)
        self._short_rows: set[int] = set()
        self._rows_in_turns: set[int] = set()
        self.is_taking_turns = False  # The latest round of several launches did.
        self._rows_of_blocks: dict[Trial, list[int]] = defaultdict(list)
        self._rounds_of_trials: dict[Trial, list[Round]] = defaultdict(list)
        self._failures_in_a_row: Counter[Variant] = Counter()
        self._have_run: set[Variant] = set()
        self._have_run_whole: set[Variant] = set()

    def add_build(self, variant: Variant, same_as: Variant | None = None) -> None:
        """Note that it was built. `same_as` is an earlier variant that is provably the same program."""
        self.programs[variant] = self.program(same_as) if same_as else variant

    def add_failed_build(self, variant: Variant) -> None:
        self.programs[variant] = None

    def add_trial(self, trial: Trial) -> None:
        self.trials.append(trial)

    def add_round(self, new: Round) -> None:
        self.rounds.append(new)
        if new.trial:
            self._rounds_of_trials[new.trial].append(new)
        for variant, ending in new.endings.items():
            self.endings[variant].append(ending)
        self._keep_apart(list(new.costs))
        row = self._row_for(new)
        if new.is_short:
            self._short_rows.add(row)
        if new.in_turns:
            self._rows_in_turns.add(row)
        if len(new.costs) > 1:
            self.is_taking_turns = new.in_turns
        for variant, costs in new.costs.items():
            program = self.program(variant)
            self._rows[program].add(row)
            self._fill(row, program, costs)
            if not costs:
                self._failures_in_a_row[program] += 1
                continue
            self._failures_in_a_row[program] = 0
            self._have_run.add(program)
            if not new.is_short:
                self._have_run_whole.add(program)

    def program(self, variant: Variant) -> Variant:
        """Return the variant with whose launches those of this one are pooled."""
        return self.programs.get(variant) or variant

    def was_tried(self, variant: Variant) -> bool:
        return variant in self.programs

    def works(self, *variants: Variant) -> bool:
        """Return whether all of them were built, and none has been given up for its failed launches."""
        for variant in variants:
            program = self.programs.get(variant)
            allowed = FAILURES_TO_GIVE_UP if program in self._have_run else 1
            if program is None or self._failures_in_a_row[program] >= allowed:
                return False
        return True

    def has_run_whole(self, variant: Variant) -> bool:
        """Return whether a launch has shown which metrics it gives."""
        return self.program(variant) in self._have_run_whole

    def is_same(self, first: Variant, second: Variant) -> bool:
        return self.program(first) == self.program(second)

    def count(self, *variants: Variant, kind: RoundKind = "any") -> int:
        """Return how many rounds launched all of these, whether or not the launches worked."""
        return len(self._shared_rows(variants, kind))

    def rounds_of(self, trial: Trial) -> Sequence[Round]:
        return self._rounds_of_trials[trial]

    def launches_of(self, variant: Variant) -> list[Costs]:
        """Return the costs of each launch of this very variant, oldest first. A failed one has none."""
        return [each.costs[variant] for each in self.rounds if variant in each.costs]

    def launch_seconds(self) -> float:
        """Return how long a launch has lately taken."""
        latest = self.rounds[-LATEST_TIMED:]
        return sum(each.seconds for each in latest) / max(sum(len(each.costs) for each in latest), 1)

    def table(self, kind: RoundKind = "any") -> Vector:
        """Return the costs by metric, round and program. NaN marks a gap."""
        return self._table[: len(self.metrics), sorted(self._shared_rows((), kind)), : len(self.columns)]

    def table_of(self, variants: Sequence[Variant], kind: RoundKind = "any") -> Vector:
        """Return the table with a column for each of these, and only the rounds that launched them all."""
        rows = sorted(self._shared_rows(variants, kind))
        columns = [self.columns[self.program(variant)] for variant in variants]
        return self._table[np.ix_(range(len(self.metrics)), rows, columns)]

    def in_turns(self, variants: Sequence[Variant] = (), kind: RoundKind = "any") -> Mask:
        """Return which rows of `table`, or of `table_of` these, took turns."""
        rows = sorted(self._shared_rows(variants, kind))
        return np.array([row in self._rows_in_turns for row in rows], bool)

    def rounding_of(self, *variants: Variant) -> Vector:
        """Return for each metric the most that last printed digits may add to a change between these."""
        total = np.zeros(len(self.metrics))
        for variant in variants:
            own = self.rounding.get(self.program(variant)) or self.rounding.get(variant)
            if own:
                total += [own.get(metric, 0) for metric in self.metrics]
        return total

    def leeway_of(self, before: Variant, after: Variant) -> Vector:
        """Return for each metric the change between these two that means nothing."""
        first, second = (
            self.leeway.get(self.program(each)) or self.leeway.get(each, {}) for each in (before, after)
        )
        found = np.zeros(len(self.metrics))
        for metric in first.keys() & second.keys() & self._layers.keys():
            found[self._layers[metric]] = leeway_as_cost(first[metric], second[metric])
        return found

    def is_count(self) -> Mask:
        """Return the metrics that the program counts."""
        return np.array([metric in self.counters for metric in self.metrics], bool)

    def is_exact(self) -> Mask:
        """Return the counters that have so far read the same in every launch of a build."""
        found = self.is_count()
        for layer in np.flatnonzero(found):
            costs = self._table[layer]
            varies = np.fmax.reduce(costs) > np.fmin.reduce(costs)
            is_repeated = np.isfinite(costs).sum(axis=0) > 1
            found[layer] = is_repeated.sum() >= BUILDS_THAT_REPEAT and not varies.any()
        return found

    def valid_trials(self) -> list[Trial]:
        """Return the trials, less those that relied on a counter which has since failed to repeat."""
        exact = set(compress(self.metrics, self.is_exact()))
        return [trial for trial in self.trials if trial.metric in exact or not trial.is_exact]

    def _shared_rows(self, variants: Sequence[Variant], kind: RoundKind) -> set[int]:
        if variants:
            rows = set.intersection(*(self._rows[self.program(each)] for each in variants))
        else:
            rows = set(range(self._row_count))
        if kind == "short":
            return rows & self._short_rows
        if kind == "whole":
            return rows - self._short_rows
        return rows

    def _keep_apart(self, launched: Sequence[Variant]) -> None:
        """Stop pooling variants that one round launches side by side, as somebody wants them compared."""
        sharers = Counter(self.program(variant) for variant in launched)
        for variant in launched:
            if sharers[self.program(variant)] > 1 or not self.was_tried(variant):
                self.programs[variant] = variant

    def _row_for(self, new: Round) -> int:
        """Return a new row, except that the nth launches of the two sides of a block share one."""
        if new.trial and len(new.costs) == 1:
            [variant] = new.costs
            rows = self._rows_of_blocks[new.trial]
            for row in rows:
                if row not in self._rows[self.program(variant)]:
                    return row
            rows.append(self._row_count)
        self._row_count += 1
        return self._row_count - 1

    def _fill(self, row: int, program: Variant, costs: Costs) -> None:
        for metric in sorted(costs.keys() - self._layers.keys()):
            self._layers[metric] = len(self.metrics)
            self.metrics.append(metric)
        column = self.columns.setdefault(program, len(self.columns))
        layers, rows, columns = self._table.shape
        if len(self.metrics) > layers or row >= rows or column >= columns:
            shape = len(self.metrics), self._row_count + SPARE_ROWS, len(self.columns)
            larger = np.full(np.maximum(shape, self._table.shape), math.nan)
            larger[:layers, :rows, :columns] = self._table
            self._table = larger
        self._table[[self._layers[metric] for metric in costs], row, column] = list(costs.values())


class Lab(Protocol):
    """Builds and launches variants, and keeps what came of it. Any method may raise `OutOfBudget`."""

    def records(self) -> Records:
        """Return all that is stored. It is always the same object, to which the other methods add.

        Raises `EndFailed` if an end that ran when its rounds were stored does not run now.
        """

    def build(self, variants: Sequence[Variant]) -> None:
        """Build those that were not yet tried, side by side where that pays."""

    def launch(
        self,
        variants: Sequence[Variant],
        purpose: Purpose,
        trial: Trial | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        """Add one round of fresh launches, in random order."""

    def begin_trial(self, trial: Trial) -> Trial:
        """Store its terms, with its block shuffled so that every order is as likely, and return them."""

    def show(self, stage: Stage) -> None:
        """Let the user know what the next builds and launches are for."""


class History(Protocol):
    """What git knows of the commits. The search asks the same again and again, so answers are cached."""

    def pick(self, span: Sequence[Variant], metric: str | None, launch_seconds: float) -> Sequence[Variant]:
        """Return the inner commits, to be built together, that tell most about a step for their time.

        A symptom has no `metric`.
        """

    def sides(self, parent: Variant, merge: Variant) -> Sequence[Sequence[Variant]]:
        """Return the lines that `merge` joined to `parent`, each from its fork point."""

    def rewrites(self, line: Sequence[Variant]) -> Sequence[Rewrite]:
        """Return the later commits that may undo the step from `line[0]` to `line[1]`, likeliest first."""

    def revert(
        self, before: Variant, after: Variant, onto: Variant, *, partly: bool = False
    ) -> Variant | None:
        """Return `onto` with that step reverted, or None on a conflict. `partly` skips such files."""

    def builds_are_cheap(self) -> bool:
        """Return whether a build takes under half a minute. The answer never changes within a run."""

    def build_cost(self) -> BuildCost:
        """Return what the next builds are likely to take."""


class NoHistory:
    """The history of two variants with nothing between them and nothing after."""

    def pick(self, span: Sequence[Variant], metric: str | None, launch_seconds: float) -> Sequence[Variant]:
        return [span[len(span) // 2]]

    def sides(self, parent: Variant, merge: Variant) -> Sequence[Sequence[Variant]]:
        return []

    def rewrites(self, line: Sequence[Variant]) -> Sequence[Rewrite]:
        return []

    def revert(
        self, before: Variant, after: Variant, onto: Variant, *, partly: bool = False
    ) -> Variant | None:
        return None

    def builds_are_cheap(self) -> bool:
        return False

    def build_cost(self) -> BuildCost:
        return BuildCost()
