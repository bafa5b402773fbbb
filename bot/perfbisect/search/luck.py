"""Builds of harmless commits differ through code layout alone. A step has to stand out from that.

Each build is taken to be off its level by normal luck of an unknown spread. The belief is worked out again
for each of several spreads, and averaged by how well each explains the levels. No number of launches removes
luck, so this is a gate after the confirmation: inside the search's own belief it would hide every small step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from perfbisect.search.belief import believe
from perfbisect.search.records import Bounds, Vector

SPREADS = np.array([0, 0.25, 0.5, 1, 1.5, 2.2, 3.2, 4.5]) / 100  # Layout is worth a few percent at most.
PRIOR = np.array([7, 1, 1, 1, 1, 1, 1, 1]) / 14  # As likely as not, builds do not vary.
LEAST_SPREAD = 0.005
SHOWN = 0.95  # At this chance of LEAST_SPREAD or more, builds are held to vary.
LEAST_BUILDS = 6  # Fewer are as easily a few real steps.
STANDS = 0.9  # The chance of a step that it takes to name it where builds vary.
UNLIKELY = 0.15  # Under this chance of a step, a span is not searched where builds vary.


@dataclass(frozen=True)
class Luck:
    """What the builds of one line say about luck in one metric."""

    spread_chances: Vector  # For each of SPREADS.
    step_chances: Mapping[Bounds, float]
    chance_of_any_step: float
    has_enough_builds: bool

    @property
    def builds_vary(self) -> bool:
        return self.has_enough_builds and self.spread_chances[SPREADS >= LEAST_SPREAD].sum() > SHOWN

    @property
    def spread(self) -> float:
        """The standard deviation of luck, or zero unless builds are shown to vary."""
        return float(SPREADS @ self.spread_chances) if self.builds_vary else 0.0

    def step_chance(self, span: Bounds) -> float:
        """Return the chance of a step anywhere in it. Steps in nearby spans mostly exclude each other."""
        inside = [x for (low, high), x in self.step_chances.items() if span[0] < high and low < span[1]]
        return min(sum(inside), 1)

    def stands(self, span: Bounds) -> bool:
        return self._is_enough(self.step_chance(span))

    def explains_all(self) -> bool:
        """Return whether the whole line may be luck, so that a gap between its ends means nothing."""
        return not self._is_enough(self.chance_of_any_step)

    def is_likely_step(self, span: Bounds) -> bool:
        return not self.builds_vary or self.step_chance(span) >= 0.5

    def is_only_luck(self, span: Bounds) -> bool:
        return self.builds_vary and self.step_chance(span) < UNLIKELY

    def narrowest_step(self) -> Bounds | None:
        """Return the shortest span that holds a step as surely as a named commit would, if builds vary."""
        spans = [(low, high) for low, _ in self.step_chances for _, high in self.step_chances if low < high]
        spans.sort(key=lambda span: span[1] - span[0])
        return next((span for span in spans if self.builds_vary and self.stands(span)), None)

    def _is_enough(self, chance: float) -> bool:
        return not self.has_enough_builds or chance >= (STANDS if self.builds_vary else 0.5)


def without_luck(spans: Sequence[Bounds], chances: Vector) -> Luck:
    """Return the luck of an exact counter, which the layout of the code cannot move."""
    step_chances = dict(zip(spans, chances.tolist(), strict=True))
    return Luck((SPREADS == 0).astype(float), step_chances, chance_of_any_step=1, has_enough_builds=False)


def weigh_luck(
    spans: Sequence[Bounds],
    levels: Vector,
    covariance: Vector,
    odds: Vector,
    outer: Sequence[Luck | None],
) -> list[Luck]:
    """Return the luck of each metric. `outer` is that of the line which this one was merged into."""
    metrics, builds = levels.shape
    luck_covariance = SPREADS[:, None, None] ** 2 * np.eye(builds)
    belief = believe(
        np.repeat(levels, len(SPREADS), axis=0),
        (covariance[:, None] + luck_covariance).reshape(-1, builds, builds),
        np.repeat(odds, len(SPREADS), axis=0),
    )
    likelihoods = belief.log_likelihood.reshape(metrics, len(SPREADS))
    chances = belief.chance.reshape(metrics, len(SPREADS), len(spans))
    chances_of_any = 1 - belief.chance_of_none.reshape(metrics, len(SPREADS))
    found = []
    for likelihood, chance, of_any, known in zip(likelihoods, chances, chances_of_any, outer, strict=True):
        posterior = likelihood + np.log((known.spread_chances if known else PRIOR) + 1e-300)
        weights = np.exp(posterior - np.logaddexp.reduce(posterior))
        step_chances = dict(zip(spans, (weights @ chance).tolist(), strict=True))
        has_enough_builds = builds >= LEAST_BUILDS or bool(known and known.builds_vary)
        found.append(Luck(weights, step_chances, float(weights @ of_any), has_enough_builds))
    return found
