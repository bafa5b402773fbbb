"""A measurer whose history and machine are made up, so that the right answer is known."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from numpy.random import Generator

from benchmarks.noise import Noise
from perfbisect.errors import OutOfBudget
from perfbisect.stats.estimate import Vector
from perfbisect.stats.protocol import Costs, Node, Purpose, Rewrite, Stage, Trial

ROUGHNESS = (
    1.5  # the noise of one repetition against that of the median of three, were all noise of that kind
)


@dataclass
class History:
    line: list[Node]
    costs: dict[Node, Vector]  # the truth for each metric; NaN where a node does not give it
    unbuildable: set[Node] = field(default_factory=set)
    crashing: set[Node] = field(default_factory=set)
    programs: dict[Node, Node] = field(default_factory=dict)  # a node that builds the same as an earlier one
    sides: dict[Node, list[list[Node]]] = field(default_factory=dict)
    rewrites: dict[Node, list[Rewrite]] = field(
        default_factory=dict
    )  # what git shows, by the commit rewritten
    # Where a commit's effect ends although its lines stay. Builds are cheap in a history that has any.
    fixed_at: dict[Node, Node] = field(default_factory=dict)
    digits: int | None = None  # significant ones printed of exp(cost)


@dataclass
class SimulatedMeasurer:
    history: History
    noise: Noise
    rng: Generator
    max_launches: int = 5000
    retries: int = 0
    launches: int = 0
    built: list[Node] = field(default_factory=list)
    needed: Sequence[str] = ()
    roughness: float = 1
    events: list[Stage | Trial] = field(default_factory=list)

    def build(self, nodes: Sequence[Node]) -> Sequence[bool]:
        self.built += [node for node in nodes if node not in self.built]
        return [node not in self.history.unbuildable for node in nodes]

    def measure(self, nodes: Sequence[Node], purpose: Purpose) -> Mapping[Node, Costs]:
        if self.launches + len(nodes) > self.max_launches:
            raise OutOfBudget(f"All {self.max_launches} launches are spent")
        self.launches += len(nodes)
        order = list(nodes)
        self.rng.shuffle(order)
        launched = {node: self._launch(node) for node in order}
        return {node: costs for node, costs in launched.items() if node not in self.history.crashing}

    def shuffled(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return [nodes[index] for index in self.rng.permutation(len(nodes))]

    def shorten(self, metrics: Sequence[str], *, roughly: bool = False) -> None:
        self.needed, self.roughness = metrics, ROUGHNESS if roughly else 1

    def rounding(self, node: Node) -> Costs:
        if not (digits := self.history.digits):
            return {}
        amounts = enumerate(map(math.exp, self.history.costs[node]))
        return {
            f"m{column}": 10 ** (math.floor(math.log10(x)) + 1 - digits) / (2 * x) for column, x in amounts
        }

    def zero_rows(self, node: Node) -> set[str]:
        return set()

    def failed_launches(self, node: Node) -> int:
        return 0

    def identical(self, first: Node, second: Node) -> bool:
        return self.history.programs.get(first, first) == self.history.programs.get(second, second)

    def pick(self, span: Sequence[Node]) -> Node:
        return span[len(span) // 2]

    def sides(self, parent: Node, merge: Node) -> Sequence[Sequence[Node]]:
        return self.history.sides.get(merge, [])

    def rewrites(self, line: Sequence[Node]) -> Sequence[Rewrite]:
        return self.history.rewrites.get(line[1], [])

    def without(self, before: Node, after: Node, onto: Node, *, partly: bool = False) -> Node | None:
        costs, place, node = self.history.costs, self.history.line.index, f"{onto} without {after}"
        fixed = after in self.history.fixed_at and place(self.history.fixed_at[after]) <= place(onto)
        costs[node] = costs[onto] - (costs[after] - costs[before]) * (not fixed)
        return node

    def builds_are_cheap(self) -> bool:
        return bool(self.history.fixed_at)

    def persist(self) -> bool:
        self.retries -= 1
        return self.retries >= 0

    def tell(self, event: Stage | Trial) -> None:
        self.events.append(event)

    def _launch(self, node: Node) -> Costs:
        costs = self._printed(self.history.costs[node] + self.roughness * next(self.noise))
        named = {f"m{column}": cost for column, cost in enumerate(costs) if cost == cost}
        return {metric: named[metric] for metric in self.needed or named if metric in named}

    def _printed(self, costs: Vector) -> list[float]:
        if digits := self.history.digits:
            return [math.log(float(f"{math.exp(cost):.{digits}g}")) for cost in costs]
        return list(costs.tolist())
