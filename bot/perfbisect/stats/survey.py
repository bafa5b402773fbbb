"""Single launches along a line of commits, to learn which of them can be compared. It judges no speed."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from perfbisect.errors import BadInput
from perfbisect.stats.protocol import Costs, Goal, Measurer, Node
from perfbisect.stats.safeguards import HUGE_GAP

Line = Sequence[Node]
_LAUNCHES_TO_MISS = 3  # a row that one launch lacks may be there in the next


class Survey:
    def __init__(self, measurer: Measurer, goal: Goal) -> None:
        self._measurer = measurer
        self._goal = goal
        self._launches: dict[Node, list[Costs]] = {}
        self.refusals: dict[Node, BadInput] = {}  # of nodes that ran without the metric that was asked for

    def working_part(self, line: Line) -> Line:
        """Return the line without the broken commits at either end. It is empty if none was seen to run."""
        broken_at_end = _first(line[::-1], self._works)
        if broken_at_end is None:
            return []
        line = line[: len(line) - broken_at_end]
        return line[_first(line, self._works) :]

    def pieces(self, line: Line) -> list[Line]:
        """Cut a line with working ends before and after each commit that changes what can be compared.

        Each piece begins where the last ended. A row is then judged over all the commits that have it.
        """
        pieces = []
        while len(line) > 1 and self._differ(line[0], line[-1]):
            first_other = bisect_left(line, True, 1, key=lambda node: self._differ(line[0], node))
            end = first_other + (_first(line[first_other:], self._works) or 0)
            pieces += [line[:first_other], line[first_other - 1 : end + 1]]
            line = line[end:]
        return [piece for piece in [*pieces, line] if len(piece) > 1]

    def lost_rows(self, before: Node, after: Node) -> list[str]:
        """Return the metrics that `before` gives and `after` never does."""
        if self.costs(before).keys() <= self.costs(after).keys():
            return []
        given = self.costs(after, _LAUNCHES_TO_MISS)
        return [metric for metric in self.costs(before) if metric not in given]

    def costs(self, node: Node, launches: int = 1) -> Costs:
        """Return a reading of each metric that is watched. A broken node has none."""
        if node not in self._launches:
            is_built = all(self._measurer.build([node]))
            self._launches[node] = [self._launch(node) if is_built else {}]
        known = self._launches[node]
        while known[0] and len(known) < launches:
            known.append(self._launch(node))
        return {metric: cost for each in known for metric, cost in each.items()}

    def _launch(self, node: Node) -> Costs:
        try:
            costs = self._measurer.measure([node], "compare").get(node, {})
        except BadInput as refusal:
            self.refusals[node] = refusal
            return {}
        return {metric: cost for metric, cost in costs.items() if self._goal.metric in (None, metric)}

    def _works(self, node: Node) -> bool:
        return bool(self.costs(node))

    def _differ(self, before: Node, after: Node) -> bool:
        if self.lost_rows(before, after) or self.lost_rows(after, before):
            return True
        if self._goal.allow_huge_gap:
            return False
        first = self.costs(before)
        second = self.costs(after)
        return any(abs(second[row] - first[row]) > HUGE_GAP for row in first.keys() & second.keys())


def _first(line: Line, holds: Callable[[Node], bool]) -> int | None:
    """Return the position where `holds` begins to be true. It looks nearby first, since a look is a build."""
    before, at = -1, 0
    while not holds(line[at]):
        if at == len(line) - 1:
            return None
        before, at = at, min(max(2 * at, 1), len(line) - 1)
    return bisect_left(line, True, before + 1, at, key=holds)
