"""Take one line of history apart into confirmed rises, falls and flat spans."""

from collections.abc import Iterable, Sequence

import numpy as np

from perfbisect.stats.confirm import Court
from perfbisect.stats.estimate import Estimate, Mask, Vector
from perfbisect.stats.placing import Lead, has_changed
from perfbisect.stats.probes import choose_probe
from perfbisect.stats.protocol import Node, Purpose, Stage
from perfbisect.stats.record import Record, batch
from perfbisect.stats.survey import PATIENCE, PATIENCE_ON_TRIAL, PATIENCE_WITH_HINT, Reading, read, z_to_start

Span = tuple[int, int]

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


class Chase:
    """Each open span holds a mask of metrics, so those that move together share all their launches."""

    def __init__(
        self, record: Record, court: Court, line: Sequence[Node], metrics: Mask, worth: float = 0.0
    ) -> None:
        self.record = record
        self.line = line
        self.whole = (0, len(line) - 1)
        self.open: dict[Span, Mask] = {self.whole: metrics.copy()}
        self.rises: dict[Span, Mask] = {}
        self.falls: dict[Span, Mask] = {}
        self.focus: Span | None = None  # being narrowed or confirmed right now
        self.followed = np.zeros_like(metrics)
        self.largest = np.full(len(metrics), np.nan)  # step that the closed spans could still hide
        self.z = z_to_start(int(metrics.sum()))
        self._court = court
        self._min_effect = record.goal.min_effect
        self._worth = worth
        self._patience = 1
        self._suspects: set[Span] = set()
        self._launches_to_find = 0
        self._launches_since = 0
        self._told: Stage | None = None

    def run(self) -> None:
        while True:
            self.record.require(*self.nodes(self.whole))
            self._widen_failed_spans()
            readings = self._close_flat_spans()
            if self._follow_clearest(readings) or self._survey(readings):
                continue
            if not self.unsettled() or not self.record.lab.persist():
                return
            self._patience += 1

    def nodes(self, span: Span) -> tuple[Node, Node]:
        return self.line[span[0]], self.line[span[1]]

    def estimate(self, span: Span) -> Estimate:
        return self.record.estimate(*self.nodes(span))

    def reading(self, span: Span, worth: Vector | None = None) -> Reading:
        rounds = len(self.record.rounds(*self.nodes(span)))
        worth = np.zeros(len(self.largest)) if worth is None else worth
        return read(self.estimate(span), rounds, self._min_effect, worth, self.z, whole=span == self.whole)

    def unsettled(self) -> list[Span]:
        """The open spans, less those that hold only a gain."""
        return sorted(span for span, mask in self.open.items() if (mask & ~self.reading(span).falling).any())

    def _close_flat_spans(self) -> dict[Span, Reading]:
        worth, explained = self._standards()
        small_gain = SMALL_GAIN * self._sizes().max(axis=0, initial=0)
        readings = {}
        for span, mask in list(self.open.items()):
            reading = self.reading(span, worth)
            done = reading.flat
            if self.record.same(*self.nodes(span)):
                self._take(span, mask)
                continue
            if self.rises and reading.rounds >= 2:
                # Looking for more must not outlast finding: faint hopes go at half time, the rest at full.
                spent = self._launches_since / self._launches_to_find
                faint = np.abs(reading.found.change) < reading.found.error / 2
                minor = (reading.found.change < 0) & (-reading.found.change < small_gain)
                hopeless = (spent >= 0.5) & (faint | minor) | minor & reading.falling
                hopeless |= (spent >= 0.9) & ~reading.hinted
                done = done | explained & hopeless
            self._close(span, done)
            if span in self.open:
                readings[span] = reading
        return readings

    def _close(self, span: Span, mask: Mask) -> None:
        if (mask := mask & self.open.get(span, False)).any():
            self.largest = np.fmax(self.largest, np.where(mask, self.ceiling(span), np.nan))
            self._take(span, mask)

    def ceiling(self, span: Span) -> Vector:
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

    def _follow_clearest(self, readings: dict[Span, Reading]) -> bool:
        choices = []
        risen = self._union(self.rises.values())  # only then can a fall undo a finding, or hide another
        for span, reading in readings.items():
            for moved in (reading.rising & ~self._worn_out(span), reading.falling & risen):
                if (mask := moved & self.open[span]).any():
                    clarity = (np.abs(reading.found.change) - self._min_effect) / reading.found.error
                    metric = int(np.argmax(np.where(mask, clarity, -np.inf)))
                    choices.append((clarity[metric], span, mask, Lead(metric, reading.found.change[metric])))
        if choices:
            self._follow(*max(choices, key=lambda choice: choice[0])[1:])
            self.focus = None
        return bool(choices)

    def _follow(self, span: Span, mask: Mask, lead: Lead) -> None:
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
        mask = mask & ~self._union(map(self.record.has, self.line[inner[0] + 1 : inner[1]]))
        if lead.gap < 0:
            self._size_fall(inner, mask)
        elif inner in self.rises or self._confirm(inner, mask, lead):
            self._accept(inner, mask, lead)

    def _narrow(self, span: Span, mask: Mask, lead: Lead) -> tuple[Span, bool]:
        """Bisect until no probe is left (True), or the change is no longer all in the span (False)."""
        record, line, (low, high) = self.record, self.line, span
        while True:
            self.focus = low, high
            if record.same(line[low], line[high]) or not self._gives(self.focus)[lead.metric]:
                return self.focus, False
            if lead.lost(record, line[low], line[high]):
                return self.focus, False
            if (offset := choose_probe(record, line[low : high + 1], lead.metric)) is None:
                return self.focus, True
            self._tell("search", self.focus, mask)
            probe = low + offset
            if record.build([line[probe]]):
                trio = line[low], line[probe], line[high]
                changed = has_changed(record, trio, lead, PATIENCE * self._patience)
                if changed is not None:
                    low, high = (low, probe) if changed else (probe, high)

    def _confirm(self, span: Span, mask: Mask, lead: Lead) -> bool:
        self._suspects.add(span)
        self._tell("confirm", span, mask)
        pair = self.nodes(span)
        wager = self._court.wager(*pair, lead.metric)
        while True:
            wager.play(batch(len(self.record.rounds(*pair))))
            if wager.won or not self._gives(span)[lead.metric] or lead.lost(self.record, *pair):
                return wager.won
            if (self.reading(span).flat | self._worn_out(span))[lead.metric]:
                return False

    def _worn_out(self, span: Span) -> Mask:
        """The metrics in which a suspect has been tried for long enough, or is too near min_effect to win."""
        rounds = len(self.record.rounds(*self.nodes(span))) / self._patience
        if span not in self._suspects or span in self.rises or rounds < PATIENCE:
            return np.zeros_like(self.followed)
        return (self.estimate(span).low(1.3) < self._min_effect) | (rounds >= PATIENCE_ON_TRIAL)

    def _accept(self, span: Span, mask: Mask, lead: Lead) -> None:
        """The commit stands confirmed, so other metrics that clearly rise with it cost no more alpha."""
        reading = self.reading(span)
        found = mask & reading.rising & (reading.found.low(1.65) >= self._min_effect)
        if span not in self.rises:
            found[lead.metric] = True
            self._launches_to_find, self._launches_since = self.record.launches, 0
        self.rises[span] = found | self.rises.get(span, False)
        self._take(span, found)
        self._close(span, mask & reading.rising)

    def _size_fall(self, span: Span, mask: Mask) -> None:
        self.record.measure(self.nodes(span), "search", FALL_ROUNDS - self.reading(span).rounds)
        if (found := mask & self.reading(span).falling).any():
            self.falls[span] = found | self.falls.get(span, False)
            self._take(span, found)

    def _survey(self, readings: dict[Span, Reading]) -> bool:
        """Launch the ends of the spans that are still undecided, if patience allows."""
        due = []
        for span, reading in readings.items():
            undecided = self.open[span] & ~reading.rising & ~reading.falling
            patience = PATIENCE_WITH_HINT if (undecided & reading.hinted).any() else PATIENCE
            if undecided.any() and reading.rounds < patience * self._patience:
                due.append((reading.rounds, span))
        if not due:
            return False
        spans = [span for _, span in sorted(due)[:SPANS_A_ROUND]]
        purpose: Purpose = "search" if self.followed.any() else "reproduce"
        hull = min(low for low, _ in spans), max(high for _, high in spans)
        self._tell(purpose, hull, self.followed, for_more=bool(self.rises))
        before = self.record.launches
        self.record.measure([node for at in spans for node in self.nodes(at)], purpose, batch(min(due)[0]))
        self._launches_since += self.record.launches - before
        return True

    def _split(self, span: Span, inner: Span, mask: Mask) -> Mask:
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
                working = [at for at, node in enumerate(self.line) if self.record.has(node)[failed].all()]
                wider = max(at for at in working if at <= span[0]), min(at for at in working if at >= span[1])
                self.open[wider] = failed | self.open.get(wider, False)

    def _take(self, span: Span, mask: Mask) -> None:
        left = self.open.pop(span) & ~mask
        if left.any():
            self.open[span] = left

    def _gives(self, span: Span) -> Mask:
        low, high = self.nodes(span)
        return self.record.has(low) & self.record.has(high)

    def _union(self, masks: Iterable[Mask]) -> Mask:
        union = np.zeros_like(self.followed)
        for mask in masks:
            union |= mask
        return union

    def _tell(self, purpose: Purpose, span: Span, mask: Mask, *, for_more: bool = False) -> None:
        metrics = tuple(self.record.metrics[column] for column in np.flatnonzero(mask))
        stage = Stage(purpose, *self.nodes(span), span[1] - span[0], metrics, for_more)
        if stage != self._told:
            self._told = stage
            self.record.lab.tell(stage)
