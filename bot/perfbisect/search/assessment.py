"""What the fit and the belief say about one line of commits: its confirmed steps, and its open spans.

An assessment is made anew from the stored rounds before every action, so no decision has to be remembered.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from perfbisect.search.belief import Belief, believe
from perfbisect.search.confirm import CLEAR, is_won
from perfbisect.search.decisions import Evidence, Scope
from perfbisect.search.fit import Z_LIKELY, Z_SURE, Estimate
from perfbisect.search.luck import Luck, weigh_luck, without_luck
from perfbisect.search.records import Bounds, Mask, Rewrite, Variant, Vector
from perfbisect.search.reverts import Revert, try_revert
from perfbisect.search.safeguards import WIDE_GAP

SURE = 0.98  # At this chance of a step, a span is worth builds.
DROPPED = 0.002  # Under this chance of a step that is worth finding, a span gets no more launches.
DROPPED_BESIDE_OBVIOUS = 0.03  # The same, in a metric with an obvious finding, as little could hide there.
MOST_DROPPED = 0.3  # That chance grows up to this while looking for more finds nothing.
LEAST_LAUNCHES_TO_FIND = 30
Z_NEARLY = 1  # In standard errors. On a slide, each span that is followed in vain costs builds.
NEARLY = 0.75  # Of min_effect. A sure step of this size is followed, as the truth may be over min_effect.
WORTH_OF_FINDING = 1 / 6  # A further step under this part of the largest hardly changes the answer.
SMALL_GAIN = 0.3  # A gain under this part of a finding neither undoes it nor suggests that it is a dip.
Z_RISES_TOO = 1.65  # One-sided 95% is enough for a further metric, as its commit is already confirmed.
EXPECTED_STEPS = 1.5  # In a line, over all metrics.
REWRITE_ODDS = {"restores": 5.0, "rewrites": 0.2, "touches": 0.0}  # That such a commit moves the level.


@dataclass(frozen=True)
class Suspect:
    """A span that may hold a step, or a fall, which is worth finding in one metric."""

    span: Bounds
    metric: int
    size: float  # Negative for a fall.
    error: float
    chance: float
    is_sure: bool
    is_clear: bool  # It is so far beyond the noise that it costs few launches.
    is_obvious: bool  # It is that far beyond the machine's changes of state too.
    is_exact: bool  # Its metric is a counter that repeats exactly.


@dataclass(frozen=True)
class _Group:
    """The metrics that the same builds give. Each array has a row for each of them."""

    metrics: list[int]
    spans: list[Bounds]  # Between consecutive builds that are not the same program.
    levels: Vector
    covariance: Vector
    rounding: Vector  # By build.
    leeway: Vector  # By span.
    odds: Vector
    belief: Belief

    @property
    def span_rounding(self) -> Vector:
        return self.rounding[:, 1:] + self.rounding[:, :-1]

    @property
    def harmless(self) -> Vector:
        """How large a change in each span can be without meaning anything."""
        return self.span_rounding + self.leeway

    @property
    def excess(self) -> Vector:
        """The size of each span's step, up or down, less what is harmless."""
        return np.abs(self.belief.size) - self.harmless


class Assessment:
    def __init__(self, evidence: Evidence, scope: Scope) -> None:
        self.evidence = evidence
        self.scope = scope
        self.line = scope.line
        self.whole = 0, len(scope.line) - 1
        is_given = evidence.sought & evidence.fit.has(*self.commits(self.whole))
        wanted = range(len(is_given)) if scope.metrics is None else scope.metrics
        self.metrics = [metric for metric in wanted if is_given[metric]]

    def commits(self, span: Bounds) -> tuple[Variant, Variant]:
        return self.line[span[0]], self.line[span[1]]

    def rounds(self, span: Bounds) -> int:
        return self.evidence.records.count(*self.commits(span))

    def change(self, span: Bounds) -> Estimate:
        return self.evidence.change(*self.commits(span))

    def rounding(self, span: Bounds) -> Vector:
        return self.evidence.records.rounding_of(*self.commits(span))

    @cached_property
    def tried(self) -> list[int]:
        """The positions of the commits whose build was tried, in order."""
        positions = self.scope.positions
        return sorted(
            positions[variant] for variant in self.evidence.records.programs if variant in positions
        )

    @cached_property
    def measured(self) -> list[int]:
        """The positions of the ends, and of the commits between them that work and have a level."""
        evidence = self.evidence
        return [
            position
            for position in self.tried
            if position in self.whole
            or (self.line[position] in evidence.fit.columns and evidence.works(self.line[position]))
        ]

    @cached_property
    def won(self) -> dict[Bounds, set[int]]:
        """The spans whose trial is won, each with the metrics that were tested."""
        records = self.evidence.records
        positions = self.scope.positions
        found: dict[Bounds, set[int]] = {}
        for trial in self.evidence.trials:
            if trial.before in positions and trial.after in positions:
                span = positions[trial.before], positions[trial.after]
                if is_won(records, trial, self.evidence.goal):
                    found.setdefault(span, set()).add(records.metrics.index(trial.metric))
        return found

    @cached_property
    def rewrites(self) -> dict[Bounds, list[Rewrite]]:
        """The later commits that git says may undo each won span, likeliest first."""
        history = self.evidence.history
        found: dict[Bounds, list[Rewrite]] = {}
        for low, high in self.won:
            found[low, high] = []
            if high == self.whole[1]:
                continue
            # A revert that recovers the step says more than commits that only change the same files.
            revert = self.reverts[low, high]
            is_in_doubt = revert.has_failed or revert.withdrawn
            for rewrite in history.rewrites([self.line[low], *self.line[high:]]):
                if rewrite.kind != "touches" or (is_in_doubt and history.builds_are_cheap()):
                    found[low, high].append(rewrite)
        return found

    @cached_property
    def reverts(self) -> dict[Bounds, Revert]:
        return {span: try_revert(self.evidence, self.line, span, min(self.won[span])) for span in self.won}

    @cached_property
    def confirmed(self) -> dict[Bounds, list[int]]:
        """The metrics that rise at each won span. Beside the one that was tested, they cost no alpha."""
        found: dict[Bounds, list[int]] = defaultdict(list)
        for span, tested in sorted(self.won.items()):
            least = self.evidence.goal.min_effect + self.rounding(span)
            is_beyond = self.change(span).low(Z_RISES_TOO) >= least
            is_refuted = self.change(span).high(Z_SURE) < self.evidence.goal.min_effect
            for group in self._groups:
                if span not in group.spans:
                    continue
                chances = group.belief.chance[:, group.spans.index(span)]
                for metric, chance in zip(group.metrics, chances, strict=True):
                    if (metric in tested and not is_refuted[metric]) or (
                        chance >= SURE and is_beyond[metric]
                    ):
                        found[span].append(metric)
        return dict(found)

    @property
    def risen_metrics(self) -> set[int]:
        return {metric for metrics in self.confirmed.values() for metric in metrics}

    @cached_property
    def has_exact_step(self) -> bool:
        """Whether a step is confirmed in a counter that repeats exactly."""
        return any(self.evidence.fit.is_exact[metric] for metric in self.risen_metrics)

    @cached_property
    def obvious_metrics(self) -> list[int]:
        """The metrics in which there are confirmed steps, and all of them are obvious."""
        faint: set[int] = set()
        for span, metrics in self.confirmed.items():
            is_obvious = self.evidence.is_obvious(*self.commits(span))
            faint.update(metric for metric in metrics if not is_obvious[metric])
        return sorted(self.risen_metrics - faint)

    @cached_property
    def suspects(self) -> list[Suspect]:
        """The spans that are still open, in each metric."""
        return [suspect for suspect in self._candidates if not self._is_only_luck(suspect)]

    @cached_property
    def luck(self) -> dict[int, Luck]:
        """Luck in the metrics that have a step or a suspect. It is weighed only once a step is confirmed."""
        if not self.confirmed:
            return {}
        wanted = self.risen_metrics | {suspect.metric for suspect in self._candidates}
        found: dict[int, Luck] = {}
        for group in self._groups:
            rows = []
            for row, metric in enumerate(group.metrics):
                if self.evidence.fit.is_exact[metric]:
                    found[metric] = without_luck(group.spans, group.belief.chance[row])
                elif metric in wanted:
                    rows.append(row)
            if not rows:
                continue
            metrics = [group.metrics[row] for row in rows]
            # Rounding is off by any amount within its bound, alike in every launch, so it acts as luck does.
            # So does a leeway, of which each side of a span has half.
            leeway = np.pad(group.leeway, ((0, 0), (1, 1)), mode="edge")
            bounds = group.rounding + np.minimum(leeway[:, 1:], leeway[:, :-1]) / 2
            rounding_variance = bounds[rows, :, None] ** 2 / 3 * np.eye(len(group.spans) + 1)
            covariance = group.covariance[rows] + rounding_variance
            outer = [self.scope.outer_luck.get(metric) for metric in metrics]
            weighed = weigh_luck(group.spans, group.levels[rows], covariance, group.odds[rows], outer)
            found.update(zip(metrics, weighed, strict=True))
        return found

    def lone_builds(self) -> list[tuple[int, int, int]]:
        """Return each position that seems to have a step on both sides, between its two neighbours.

        The steps may be in different metrics, since a change of the machine's state can fool just one.
        """
        found = []
        for group in self._groups:
            can_stall = ~self.evidence.fit.is_exact[group.metrics]
            has_step = group.belief.chance[can_stall].max(axis=0, initial=0) > 1 / 2
            for place in np.flatnonzero(has_step[:-1] & has_step[1:]):
                found.append((*group.spans[place], group.spans[place + 1][1]))
        return found

    def largest_possible(self) -> Vector:
        """Return for each metric the largest step that an unconfirmed span could still hide."""
        largest = np.full(len(self.evidence.sought), math.nan)
        for group in self._groups:
            most = group.belief.size + Z_LIKELY * group.belief.error + group.span_rounding - group.leeway
            for row, metric in enumerate(group.metrics):
                is_other = [metric not in self.confirmed.get(span, ()) for span in group.spans]
                if any(is_other):
                    largest[metric] = max(most[row, is_other].max(), 0)
        return largest

    @cached_property
    def _candidates(self) -> list[Suspect]:
        """The suspects, before luck is considered."""
        found = []
        for group in self._groups:
            belief = group.belief
            is_sure = self._is_sure(group)
            is_clear = self._is_clear(group)
            is_obvious = group.excess > self.evidence.least_obvious[group.metrics, None]
            least_chance = np.full((len(group.metrics), 1), self._least_chance)
            is_beside_obvious = np.isin(group.metrics, self.obvious_metrics) | self.has_exact_step
            least_chance[is_beside_obvious] = max(self._least_chance, DROPPED_BESIDE_OBVIOUS)
            # A clear rise is cheap to follow, so it stays open even if it is small beside a finding.
            is_cheap = is_clear & (belief.size > 0) & (group.excess >= self.scope.least_worth)
            is_open = np.where(is_cheap, belief.chance, self._chance_worth_finding(group)) >= least_chance
            for row, column in zip(*np.nonzero(is_open), strict=True):
                cell = row, column
                suspect = Suspect(
                    span=group.spans[column],
                    metric=group.metrics[row],
                    size=float(belief.size[cell]),
                    error=float(belief.error[cell]),
                    chance=float(belief.chance[cell]),
                    is_sure=bool(is_sure[cell]),
                    is_clear=bool(is_clear[cell]),
                    is_obvious=bool(is_obvious[cell]),
                    is_exact=bool(self.evidence.fit.is_exact[group.metrics[row]]),
                )
                if not self._is_settled(suspect):
                    found.append(suspect)
        return found

    def _is_sure(self, group: _Group) -> Mask:
        """Return the spans that surely hold a rise or a fall of about min_effect or more."""
        belief = group.belief
        is_step = np.maximum(belief.chance_beyond(0), belief.chance_beyond(0, sign=-1)) >= SURE
        # The belief takes other spans to be flat, so on a slide it overrates a span's own change.
        own_excess = np.abs(np.diff(group.levels)) - group.harmless
        least = np.minimum(group.excess, own_excess) - Z_NEARLY * belief.error
        return np.asarray(is_step & (least >= NEARLY * self.evidence.goal.min_effect))

    def _is_clear(self, group: _Group) -> Mask:
        """Return the spans whose step is over min_effect by far more than the noise of one pair."""
        pair_noise = math.sqrt(2) * self.evidence.noise[group.metrics, None]
        return np.asarray(group.excess - self.evidence.goal.min_effect > CLEAR * pair_noise)

    def _chance_worth_finding(self, group: _Group) -> Vector:
        """Return for each span the chance of a rise or a fall that is large enough to be worth launches."""
        least_rise, least_falls = self._worth_finding
        rise = group.belief.chance_beyond(least_rise + group.harmless)
        fall = group.belief.chance_beyond(least_falls[group.metrics, None] + group.harmless, sign=-1)
        return np.maximum(rise, fall)

    def _is_settled(self, suspect: Suspect) -> bool:
        """Return whether it is a rise at a commit that is named already, so that no test is left to run."""
        if suspect.metric in self.won.get(suspect.span, ()):
            return True
        if suspect.span not in self.confirmed:
            return False
        return suspect.metric in self.confirmed[suspect.span] or (suspect.is_sure and suspect.size > 0)

    def _is_only_luck(self, suspect: Suspect) -> bool:
        luck = self.luck.get(suspect.metric)
        if not luck or not luck.is_only_luck(suspect.span) or self._odds_of_rewrites(suspect.span):
            return False
        return suspect.is_sure or suspect.error < math.sqrt(2) * luck.spread

    @cached_property
    def _least_chance(self) -> float:
        """The chance under which a span is dropped.

        Looking for more may take as many launches as the findings did. Each as many again makes this tenfold.
        """
        if not self.confirmed:
            return DROPPED
        pairs = {self.commits(span) for span in self.confirmed}
        launches = 0
        to_find = 1 if self.has_exact_step else LEAST_LAUNCHES_TO_FIND
        for each in self.evidence.records.rounds:
            launches += len(each.costs)
            if each.trial and (each.trial.before, each.trial.after) in pairs:
                to_find = max(launches, to_find)
        looking_for_more = launches - to_find
        times_too_long = max(looking_for_more / to_find - 1, 0)
        tenfolds = min(times_too_long, math.log10(MOST_DROPPED / DROPPED))
        return float(DROPPED * 10**tenfolds)

    @cached_property
    def _worth_finding(self) -> tuple[float, Vector]:
        """The least rise that is worth launches, and the least fall in each metric.

        A fall matters only where it may undo a confirmed rise, or hide another.
        """
        worth = max(self.evidence.goal.min_effect, self.scope.least_worth)
        smallest_rise = np.full(len(self.evidence.sought), math.inf)
        gap = self.change(self.whole).change
        is_count = self.evidence.records.is_count()
        for span, metrics in self.confirmed.items():
            sizes = self.change(span).change[metrics]
            # The step may be a dip, so it counts for no more than the gap that it is to explain.
            parts = WORTH_OF_FINDING * np.minimum(sizes, gap[metrics])
            # A count may grow a thousandfold and cost little time, so it excuses no wide gap elsewhere.
            parts = np.where(is_count[metrics], np.minimum(parts, WIDE_GAP), parts)
            worth = max(worth, float(parts.max()))
            smallest_rise[metrics] = np.minimum(smallest_rise[metrics], sizes)
        return worth, np.maximum(SMALL_GAIN * smallest_rise, worth)

    @cached_property
    def _groups(self) -> list[_Group]:
        """A commit may lack a metric, or have had only short launches. That metric's spans pass over it."""
        fit = self.evidence.fit
        columns = [fit.columns[self.line[position]] for position in self.measured]
        is_given = fit.support[:, columns] > 0
        alike: dict[bytes, list[int]] = defaultdict(list)
        for metric in self.metrics:
            alike[is_given[metric].tobytes()].append(metric)
        groups = []
        for metrics in alike.values():
            positions = [self.measured[place] for place in np.flatnonzero(is_given[metrics[0]])]
            groups.append(self._weigh(metrics, positions))
        return groups

    def _weigh(self, metrics: list[int], positions: Sequence[int]) -> _Group:
        evidence = self.evidence
        fit = evidence.fit
        spans = [span for span in pairwise(positions) if not evidence.records.is_same(*self.commits(span))]
        builds = [self.line[0], *(self.line[high] for _, high in spans)]
        columns = [fit.columns[build] for build in builds]
        levels = evidence.goal.sign * fit.levels[np.ix_(metrics, columns)]
        # One program may stand at two places of the line. The small addition keeps that solvable.
        covariance = fit.covariance(columns, evidence.noise)[metrics]
        covariance += 1e-4 * np.eye(len(columns)) * evidence.noise[metrics, None, None] ** 2
        rounding = np.array([evidence.records.rounding_of(build)[metrics] for build in builds]).T
        odds = np.tile([self._odds(span) for span in spans], (len(metrics), 1))
        leeway = np.array([evidence.records.leeway_of(*pair)[metrics] for pair in pairwise(builds)]).T
        belief = believe(levels, covariance, odds)
        return _Group(metrics, spans, levels, covariance, rounding, leeway, odds, belief)

    def _odds(self, span: Bounds) -> float:
        """Return the odds, before any launch, that the span holds a step in one metric."""
        odds = EXPECTED_STEPS * (span[1] - span[0]) / self.whole[1]
        if span not in self.won:  # A commit that moved one metric may well move the others.
            odds /= len(self.metrics)
        return odds + self._odds_of_rewrites(span)

    def _odds_of_rewrites(self, span: Bounds) -> float:
        odds = 0.0
        for rewrites in self.rewrites.values():
            for commit, kind in rewrites:
                if span[0] < self.scope.positions[commit] <= span[1]:
                    odds += REWRITE_ODDS[kind]
        for revert in self.reverts.values():
            # The level must fall before the span behind a withdrawn step and rise in it, as at a revert.
            for position in revert.behind or ():
                if span[0] < position <= span[1]:
                    odds += REWRITE_ODDS["restores"]
        return odds
