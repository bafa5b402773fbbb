"""A measurer whose history and machine are made up, so that the right answer is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from numpy.random import Generator

from benchmarks.noise import Noise
from perfbisect.errors import OutOfBudget
from perfbisect.stats.estimate import Vector
from perfbisect.stats.protocol import Costs, Node, Purpose, Stage, Trial


@dataclass
class History:
    line: list[Node]
    costs: dict[Node, Vector]  # the truth for each metric; NaN where a node does not give it
    unbuildable: set[Node] = field(default_factory=set)
    crashing: set[Node] = field(default_factory=set)
    programs: dict[Node, Node] = field(default_factory=dict)  # a node that builds the same as an earlier one
    sides: dict[Node, list[list[Node]]] = field(default_factory=dict)


@dataclass
class SimulatedMeasurer:
    history: History
    noise: Noise
    rng: Generator
    max_launches: int = 5000
    retries: int = 0
    launches: int = 0
    built: list[Node] = field(default_factory=list)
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
        launched = {node: (self.history.costs[node] + next(self.noise)).tolist() for node in order}
        return {
            node: {f"m{column}": cost for column, cost in enumerate(costs) if cost == cost}
            for node, costs in launched.items()
            if node not in self.history.crashing
        }

    def identical(self, first: Node, second: Node) -> bool:
        return self.history.programs.get(first, first) == self.history.programs.get(second, second)

    def pick(self, span: Sequence[Node]) -> Node:
        return span[len(span) // 2]

    def sides(self, parent: Node, merge: Node) -> Sequence[Sequence[Node]]:
        return self.history.sides.get(merge, [])

    def persist(self) -> bool:
        self.retries -= 1
        return self.retries >= 0

    def tell(self, event: Stage | Trial) -> None:
        self.events.append(event)
