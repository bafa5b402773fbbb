"""Take one line of history apart into confirmed rises, falls and flat spans."""

from collections.abc import Iterable, Sequence

import numpy as np

from perfbisect.stats.confirm import AlphaBudget
from perfbisect.stats.estimate import Estimate, Mask, Vector
from perfbisect.stats.placing import Lead, has_changed
from perfbisect.stats.probes import choose_probe
from perfbisect.stats.protocol import Node, Purpose, Stage
from perfbisect.stats.samples import Samples, batch
from perfbisect.stats.trend import PATIENCE, PATIENCE_ON_TRIAL, PATIENCE_WITH_HINT, Trend, read, z_to_start

Bounds = tuple[int, int]

# After a finding, a change lost in the noise is worth more launches only if it could be this many times
# min_effect, and this part of the finding.
WORTH_EFFECTS = 2.5
WORTH_OF_FINDING = 1 / 6
# A gain under this part of a finding neither undoes it nor suggests that it is a dip.
SMALL_GAIN = 0.3
# Keeps a round short, so that the machine drifts little within it.
SPANS_A_ROUND = 3
# A fall is matched to a rise by size, so its size is measured for this many rounds.
FALL_ROUNDS = 12


class StepSearch:
    """Each open span holds a mask of metrics, so those that move together share all their launches."""

    def __init__(
        self, samples: Samples, alphas: AlphaBudget, line: Sequence[Node], metrics: Mask, worth: float = 0.0
    ) -> None:
        self.samples = samples
        self.line = line
        self.whole = (0, len(line) - 1)
        self.open: dict[Bounds, Mask] = {self.whole: metrics.copy()}
        self.rises: dict[Bounds, Mask] = {}
        self.falls: dict[Bounds, Mask] = {}
        self.focus: Bounds | None = None  # being narrowed or confirmed right now
        self.followed = np.zeros_like(metrics)
        self.largest = np.full(len(metrics), np.nan)  # step that the closed spans could still hide
        self.z = z_to_start(int(metrics.sum()))
        self._alphas = alphas
        self._min_effect = samples.goal.min_effect
        self._worth = worth
        self._patience = 1
        self._suspects: set[Bounds] = set()
        self._launches_to_find = 0
        self._launches_since = 0
        self._told: Stage | None = None

    def run(self) -> None:
        while True:
            self.samples.require(*self.nodes(self.whole))
            self._widen_failed_spans()
            trends = self._close_flat_spans()
            if self._follow_clearest(trends) or self._survey(trends):
                continue
            if not self.unsettled() or not self.samples.measurer.persist():
                return
            self._patience += 1

    def nodes(self, span: Bounds) -> tuple[Node, Node]:
        return self.line[span[0]], self.line[span[1]]

    def estimate(self, span: Bounds) -> Estimate:
        return self.samples.estimate(*self.nodes(span))

    def trend(self, span: Bounds, worth: Vector | None = None) -> Trend:
        rounds = len(self.samples.rounds(*self.nodes(span)))
        worth = np.zeros(len(self.largest)) if worth is None else worth
        return read(self.estimate(span), rounds, self._min_effect, worth, self.z, whole=span == self.whole)

    def unsettled(self) -> list[Bounds]:
        """The open spans, less those that hold only a gain."""
        return sorted(span for span, mask in self.open.items() if (mask & ~self.trend(span).falling).any())

    def _close_flat_spans(self) -> dict[Bounds, Trend]:
        worth, explained = self._standards()
        small_gain = SMALL_GAIN * self._sizes().max(axis=0, initial=0)
        trends = {}
        for span, mask in list(self.open.items()):
            trend = self.trend(span, worth)
            done = trend.flat
            if self.samples.same(*self.nodes(span)):
                self._take(span, mask)
                continue
            if self.rises and trend.rounds >= 2:
                # Looking for more must not outlast finding: faint hopes go at half time, the rest at full.
                spent = self._launches_since / self._launches_to_find
                faint = np.abs(trend.found.change) < trend.found.error / 2
                minor = (trend.found.change < 0) & (-trend.found.change < small_gain)
                hopeless = (spent >= 0.5) & (faint | minor) | minor & trend.falling
                hopeless |= (spent >= 0.9) & ~trend.hinted
                done = done | explained & hopeless
            self._close(span, done)
            if span in self.open:
                trends[span] = trend
        return trends

    def _close(self, span: Bounds, mask: Mask) -> None:
        if (mask := mask & self.open.get(span, False)).any():
            self.largest = np.fmax(self.largest, np.where(mask, self.ceiling(span), np.nan))
            self._take(span, mask)

    def ceiling(self, span: Bounds) -> Vector:
        return np.maximum(self.estimate(span).high(2.0), 0)

    def _standards(self) -> tuple[Vector, Mask]:
        """How large a change is worth more launches, and the metrics whose gap is explained."""
        ends = self.estimate(self.whole)
        if not self.rises:
            return np.full(len(self.largest), self._worth), np.zeros_like(self.followed)
        sizes = self._sizes()
        worth = max(WORTH_EFFECTS * self._min_effect, WORTH_OF_FINDING * sizes.max())
        # After a fall, what was found may be a dip, and the lasting step still at large.
        fell = self._union(self.falls.values())
        found, slack = sizes.sum(axis=0), ends.margin(2.0) + self._min_effect
        balanced = (ends.change < found + slack) & (ends.change > (1 - SMALL_GAIN) * found - slack)
        explained = ~fell & (balanced | ~self.followed)
        return np.where(fell, np.minimum(worth, 0.75 * ends.change), worth), explained

    def _sizes(self) -> Vector:
        """A row for each rise."""
        rows = [np.where(mask, self.estimate(at).change, 0) for at, mask in self.rises.items()]
        return np.array(rows).reshape(-1, len(self.largest))

    def _follow_clearest(self, trends: dict[Bounds, Trend]) -> bool:
        choices = []
        risen = self._union(self.rises.values())  # only then can a fall undo a finding, or hide another
        for span, trend in trends.items():
            for moved in (trend.rising & ~self._worn_out(span), trend.falling & risen):
                if (mask := moved & self.open[span]).any():
                    clarity = (np.abs(trend.found.change) - self._min_effect) / trend.found.error
                    metric = int(np.argmax(np.where(mask, clarity, -np.inf)))
                    choices.append((clarity[metric], span, mask, Lead(metric, trend.found.change[metric])))
        if choices:
            self._follow(*max(choices, key=lambda choice: choice[0])[1:])
            self.focus = None
        return bool(choices)

    def _follow(self, span: Bounds, mask: Mask, lead: Lead) -> None:
        self.followed |= mask
        for known in [*self.rises, *self.falls]:
            inside = known != span and span[0] <= known[0] and known[1] <= span[1]
            if inside and self._gives(known)[lead.metric]:
                self._split(span, known, mask)  # a commit that moved one metric is the first suspect for more
                return
        inner, located = self._narrow(span, mask, lead)
        mask = self._split(span, inner, mask)
        if not located:
            return
        # Other metrics share the verdict only if they too have no working commit inside.
        mask = mask & ~self._union(map(self.samples.has, self.line[inner[0] + 1 : inner[1]]))
        if lead.gap < 0:
            self._size_fall(inner, mask)
        elif inner in self.rises or self._confirm(inner, mask, lead):
            self._accept(inner, mask, lead)

    def _narrow(self, span: Bounds, mask: Mask, lead: Lead) -> tuple[Bounds, bool]:
        """Bisect until no probe is left (True), or the change is no longer all in the span (False)."""
        samples, line, (low, high) = self.samples, self.line, span
        while True:
            self.focus = low, high
            if samples.same(line[low], line[high]) or not self._gives(self.focus)[lead.metric]:
                return self.focus, False
            if lead.lost(samples, line[low], line[high]):
                return self.focus, False
            if (offset := choose_probe(samples, line[low : high + 1], lead.metric)) is None:
                return self.focus, True
            self._tell("search", self.focus, mask)
            probe = low + offset
            if samples.build([line[probe]]):
                trio = line[low], line[probe], line[high]
                changed = has_changed(samples, trio, lead, PATIENCE * self._patience)
                if changed is not None:
                    low, high = (low, probe) if changed else (probe, high)

    def _confirm(self, span: Bounds, mask: Mask, lead: Lead) -> bool:
        self._suspects.add(span)
        self._tell("confirm", span, mask)
        pair = self.nodes(span)
        test = self._alphas.test(*pair, lead.metric)
        while True:
            test.run(batch(len(self.samples.rounds(*pair))))
            if test.confirmed or not self._gives(span)[lead.metric] or lead.lost(self.samples, *pair):
                return test.confirmed
            if (self.trend(span).flat | self._worn_out(span))[lead.metric]:
                return False

    def _worn_out(self, span: Bounds) -> Mask:
        """The metrics in which a suspect has been tried for long enough, or is too near min_effect to win."""
        rounds = len(self.samples.rounds(*self.nodes(span))) / self._patience
        if span not in self._suspects or span in self.rises or rounds < PATIENCE:
            return np.zeros_like(self.followed)
        return (self.estimate(span).low(1.3) < self._min_effect) | (rounds >= PATIENCE_ON_TRIAL)

    def _accept(self, span: Bounds, mask: Mask, lead: Lead) -> None:
        """The commit stands confirmed, so other metrics that clearly rise with it cost no more alpha."""
        trend = self.trend(span)
        found = mask & trend.rising & (trend.found.low(1.65) >= self._min_effect)
        if span not in self.rises:
            found[lead.metric] = True
            self._launches_to_find, self._launches_since = self.samples.launches, 0
        self.rises[span] = found | self.rises.get(span, False)
        self._take(span, found)
        self._close(span, mask & trend.rising)

    def _size_fall(self, span: Bounds, mask: Mask) -> None:
        self.samples.measure(self.nodes(span), "search", FALL_ROUNDS - self.trend(span).rounds)
        if (found := mask & self.trend(span).falling).any():
            self.falls[span] = found | self.falls.get(span, False)
            self._take(span, found)

    def _survey(self, trends: dict[Bounds, Trend]) -> bool:
        """Launch the ends of the spans that are still undecided, if patience allows."""
        due = []
        for span, trend in trends.items():
            undecided = self.open[span] & ~trend.rising & ~trend.falling
            patience = PATIENCE_WITH_HINT if (undecided & trend.hinted).any() else PATIENCE
            if undecided.any() and trend.rounds < patience * self._patience:
                due.append((trend.rounds, span))
        if not due:
            return False
        spans = [span for _, span in sorted(due)[:SPANS_A_ROUND]]
        purpose: Purpose = "search" if self.followed.any() else "reproduce"
        hull = min(low for low, _ in spans), max(high for _, high in spans)
        self._tell(purpose, hull, self.followed, for_more=bool(self.rises))
        before = self.samples.launches
        self.samples.measure([node for at in spans for node in self.nodes(at)], purpose, batch(min(due)[0]))
        self._launches_since += self.samples.launches - before
        return True

    def _split(self, span: Bounds, inner: Bounds, mask: Mask) -> Mask:
        """Cut a span around `inner`, for those metrics that can be measured there."""
        mask = mask & self._gives(inner)
        self._take(span, mask)
        for part in ((span[0], inner[0]), inner, (inner[1], span[1])):
            if part[0] < part[1] and mask.any():
                self.open[part] = mask | self.open.get(part, False)
        return mask

    def _widen_failed_spans(self) -> None:
        """A commit may run at first and fail later. Its spans then reach to the next one that works."""
        for span, mask in list(self.open.items()):
            if (failed := mask & ~self._gives(span)).any():
                self._take(span, failed)
                working = [at for at, node in enumerate(self.line) if self.samples.has(node)[failed].all()]
                wider = max(at for at in working if at <= span[0]), min(at for at in working if at >= span[1])
                self.open[wider] = failed | self.open.get(wider, False)

    def _take(self, span: Bounds, mask: Mask) -> None:
        left = self.open.pop(span) & ~mask
        if left.any():
            self.open[span] = left

    def _gives(self, span: Bounds) -> Mask:
        low, high = self.nodes(span)
        return self.samples.has(low) & self.samples.has(high)

    def _union(self, masks: Iterable[Mask]) -> Mask:
        union = np.zeros_like(self.followed)
        for mask in masks:
            union |= mask
        return union

    def _tell(self, purpose: Purpose, span: Bounds, mask: Mask, *, for_more: bool = False) -> None:
        metrics = tuple(self.samples.metrics[column] for column in np.flatnonzero(mask))
        stage = Stage(purpose, *self.nodes(span), span[1] - span[0], metrics, for_more)
        if stage != self._told:
            self._told = stage
            self.samples.measurer.tell(stage)
