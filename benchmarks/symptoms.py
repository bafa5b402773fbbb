"""Made-up histories with a failure or a changed output, for the calibration."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from benchmarks.simulation import SimulatedHistory, SimulatedLab
from perfbisect.errors import OutOfBudget
from perfbisect.search.failures import Failure
from perfbisect.search.outcome import Goal
from perfbisect.search.records import Ending, Purpose, Rewrite, Round, Shortcut, Trial, Variant
from perfbisect.sought import Find

COMMITS = 64
FAILURE = Failure("assertion", "size > 0")
OTHER_FAILURE = Failure("signal", "Segmentation fault")


@dataclass
class SymptomCase:
    """What each commit does, by its position, and the right answer."""

    rng: Generator
    find: Find = "failure"
    chances: list[float] = field(default_factory=lambda: [0.0] * (COMMITS + 1))
    other_chances: list[float] = field(default_factory=lambda: [0.0] * (COMMITS + 1))
    figures: list[float] = field(default_factory=lambda: [10.0] * (COMMITS + 1))
    culprit: int | None = None

    def __post_init__(self) -> None:
        self.history = SimulatedHistory([f"c{position}" for position in range(COMMITS + 1)], {})

    def fails_from(self, chance: float, *, earliest: int = 1) -> int:
        self.culprit = int(self.rng.integers(earliest, COMMITS + 1))
        for position in range(self.culprit, COMMITS + 1):
            self.chances[position] = chance
        return self.culprit

    def stretch(self, longest: int = 20) -> range:
        """Return a few neighbouring commits between the ends."""
        start = int(self.rng.integers(1, COMMITS))
        return range(start, min(start + int(self.rng.integers(1, longest + 1)), COMMITS))

    def ending(self, variant: Variant) -> Ending:
        position = self.history.line.index(variant)
        if self.rng.random() < self.other_chances[position]:
            return OTHER_FAILURE
        if self.rng.random() < self.chances[position]:
            return FAILURE
        return f"perplexity {self.figures[position]:.4f}" if self.find == "output" else ""

    def is_usable(self, position: int) -> bool:
        return (
            self.other_chances[position] < 1 and self.history.line[position] not in self.history.unbuildable
        )

    def answer(self) -> tuple[Variant, ...]:
        """Return the culprit, together with any unusable commits that hide its place."""
        if self.culprit is None:
            return ()
        before = next(each for each in range(self.culprit - 1, -1, -1) if self.is_usable(each))
        after = next(each for each in range(self.culprit, COMMITS + 1) if self.is_usable(each))
        return tuple(self.history.line[before + 1 : after + 1])


class SymptomLab(SimulatedLab):
    def __init__(self, case: SymptomCase) -> None:
        super().__init__(case.history, iter(()), case.rng)
        self._case = case

    def launch(
        self,
        variants: Sequence[Variant],
        purpose: Purpose,
        trial: Trial | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        if self.launches + len(variants) > self.max_launches:
            raise OutOfBudget(f"All {self.max_launches} launches are spent")
        self._work.launches += len(variants)
        endings = {variant: self._case.ending(variant) for variant in variants}
        self._records.add_round(Round({variant: {} for variant in variants}, purpose, trial, endings=endings))


def certain_failure(case: SymptomCase) -> None:
    case.fails_from(1)


def failure_3_times_in_10(case: SymptomCase) -> None:
    case.fails_from(0.3)


def failure_9_times_in_10(case: SymptomCase) -> None:
    case.fails_from(0.9)


def another_failure_on_the_way(case: SymptomCase) -> None:
    case.fails_from(1)
    for position in case.stretch():
        case.other_chances[position] = 1


def failure_3_times_in_10_and_broken_commits(case: SymptomCase) -> None:
    case.fails_from(0.3)
    for position in case.stretch(10):
        case.other_chances[position] = 1
    case.history.unbuildable = {case.history.line[position] for position in case.stretch(10)}


def another_failure_1_time_in_10_everywhere(case: SymptomCase) -> None:
    case.fails_from(1)
    case.other_chances = [0.1] * (COMMITS + 1)


def failure_that_was_reverted_and_came_back(case: SymptomCase) -> None:
    culprit = case.fails_from(1, earliest=3)
    first, revert = sorted(int(each) for each in case.rng.choice(range(1, culprit), 2, replace=False))
    for position in range(first, revert):
        case.chances[position] = 1
    line = case.history.line
    case.history.rewritten[line[first]] = [Rewrite(line[revert], "restores")]


def failure_2_times_in_10_everywhere(case: SymptomCase) -> None:
    case.chances = [0.2] * (COMMITS + 1)


def fix_of_a_failure_3_times_in_10(case: SymptomCase) -> None:
    case.find = "fix"
    case.fails_from(0.3)
    case.chances = [0.3 - chance for chance in case.chances]


def wrong_output_among_changes_of_rounding(case: SymptomCase) -> None:
    """One commit in eight moves the figure by about 0.1%, and the culprit by 2% to a hundredfold."""
    case.find = "output"
    case.culprit = int(case.rng.integers(1, COMMITS + 1))
    steps = np.where(case.rng.random(COMMITS + 1) < 1 / 8, case.rng.normal(0, 0.001, COMMITS + 1), 0)
    steps[case.culprit] = np.exp(case.rng.uniform(np.log(0.02), np.log(4.6)))
    case.figures = (10 * np.exp(np.cumsum(steps))).tolist()


SymptomShape = Callable[[SymptomCase], None]
SHAPES: dict[str, SymptomShape] = {
    shape.__name__.replace("_", " "): shape
    for shape in (
        certain_failure,
        failure_9_times_in_10,
        failure_3_times_in_10,
        another_failure_on_the_way,
        failure_3_times_in_10_and_broken_commits,
        another_failure_1_time_in_10_everywhere,
        failure_that_was_reverted_and_came_back,
        failure_2_times_in_10_everywhere,
        fix_of_a_failure_3_times_in_10,
        wrong_output_among_changes_of_rounding,
    )
}


def prepare(name: str, seed: int) -> tuple[SymptomCase, SymptomLab, Goal]:
    case = SymptomCase(np.random.default_rng([seed, zlib.crc32(name.encode())]))
    SHAPES[name](case)
    return case, SymptomLab(case), Goal(find=case.find)
