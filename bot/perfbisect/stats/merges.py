"""Replace each guilty merge by the steps on its sides."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from perfbisect.errors import OutOfBudget
from perfbisect.stats.findings import steps_and_dips
from perfbisect.stats.protocol import EndFailed, Node, Step, by_commit
from perfbisect.stats.step_search import StepSearch

MERGE_SHARE = 0.5  # sides that explain less of a merge's step leave the merge itself as the main cause
Found = tuple[list[Step], str]  # with why the search was cut short, if it was


@dataclass
class Merges:
    main: StepSearch
    run: Callable[[StepSearch], str]
    _searched: dict[tuple[str, ...], Found] = field(default_factory=dict)  # by side and metrics

    def enter(self, steps: Sequence[Step]) -> Found:
        found: dict[tuple[str, tuple[Node, ...]], Step] = {}
        stopped = ""
        for outer in by_commit(steps):
            parent, nodes = outer[0].before, outer[0].nodes
            inner: dict[str, list[Step]] = defaultdict(list)
            try:
                enter = self.main.samples.goal.enter_merges and len(nodes) == 1 and not stopped
                for side in self.main.samples.measurer.sides(parent, nodes[0]) if enter else ():
                    key = (*side, *(step.metric for step in outer))
                    if key not in self._searched:
                        self._searched[key] = self._search_side(side, outer)
                    on_side, stopped = self._searched[key]
                    for step in on_side:
                        inner[step.metric].append(step)
                    if stopped:
                        break
            except OutOfBudget as spent:
                stopped = spent.advice
            for step in (deeper for merge in outer for deeper in _in_place_of(merge, inner[merge.metric])):
                found.setdefault((step.metric, step.nodes), step)
        return list(found.values()), stopped

    def _search_side(self, side: Sequence[Node], outer: Sequence[Step]) -> Found:
        main, samples, ends = self.main, self.main.samples, (side[0], side[-1])
        if not samples.build(ends) or samples.same(*ends):
            return [], ""
        samples.measure(ends, "search")
        for end in ends:
            samples.reject_if_too_fast(end)
        metrics = np.isin(samples.metrics, [step.metric for step in outer]) & samples.has(*ends)
        worth = MERGE_SHARE * min(abs(step.shifts[step.metric].change) for step in outer)
        state = StepSearch(samples, main.alphas, side, metrics, worth, main.luck.evidence())
        try:
            stopped = self.run(state)
        except EndFailed:
            return [], ""
        steps, _ = steps_and_dips(state)
        return (steps, stopped) if stopped else Merges(state, self.run).enter(steps)


def _in_place_of(merge: Step, inner: Sequence[Step]) -> list[Step]:
    """The merge stays a finding unless its sides explain enough of its step."""
    whole = merge.shifts[merge.metric].change
    parts = [(step, step.shifts[step.metric].change / whole) for step in inner]
    explained = sum(part for _, part in parts)
    steps = [
        replace(step, share=merge.share * part / max(explained, 1), merges=(*merge.nodes, *step.merges))
        for step, part in parts
    ]
    rest = [] if explained >= MERGE_SHARE else [replace(merge, share=merge.share * (1 - explained))]
    return steps + rest
