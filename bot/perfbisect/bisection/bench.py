"""The search's laboratory. It journals every answer, so the same questions resume a run."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal, TypeVar

from perfbisect.bisection.rounds import Rounds, Subject
from perfbisect.bisection.station import Station
from perfbisect.errors import BadInput, Broken
from perfbisect.history.line import changes_along, sides
from perfbisect.lab.home import digest
from perfbisect.lab.journal import Launch
from perfbisect.projects.base import Build
from perfbisect.result import Change
from perfbisect.stats.protocol import Costs, Node, Purpose, Shift, Stage, Trial
from perfbisect.workloads.reading import Reading

T = TypeVar("T")


class Bench:
    """A node is a commit's SHA, or a name that `node` gave."""

    def __init__(self, station: Station, topic: object, line: Sequence[str] = ()) -> None:
        self.station = station
        self._journal = station.workshop.journal
        self._repository = station.workshop.scope.repository
        self._experiment = digest(station.account.owner, station.key, topic)
        self._line = line
        self.require([*line[:1], *line[-1:]])
        self._rounds = Rounds(station)
        self._asked: Counter[str] = Counter()
        self._has_launched = False
        self._changes: dict[str, dict[str, str]] = {}
        self._units: dict[str, tuple[str, Literal["higher", "lower"]]] = {}
        self._settings: dict[Node, dict[str, str]] = {}
        self.subjects: dict[Node, Subject] = {}  # in the order first met
        self.failures: dict[Node, Broken] = {}
        self.launches: Counter[Node] = Counter()

    def require(self, ends: Sequence[Node]) -> None:
        """These have to work, so their failures are not journalled: the user may fix the cause."""
        self._ends = set(ends)

    def node(
        self,
        commit: str,
        *,
        tree: str | None = None,
        args: Sequence[str] = (),
        station: Station | None = None,
    ) -> Node:
        """Name another tree at a commit, other arguments, or another station."""
        station = station or self.station
        subject = Subject(station, commit, station.workshop.patch(tree or commit)[0], tuple(args))
        name = f"{commit}-{digest(station.key, station.target.name, subject.tree, subject.args)}"
        self.subjects[name] = subject
        return name

    def build(self, nodes: Sequence[Node]) -> Sequence[bool]:
        def build_now() -> list[tuple[str, str] | None]:
            if set(nodes) == self._ends and len(self._line) > 3 and self.station.builder.has_idle_cores:
                # The middle is needed next, and fits in the cores that the ends leave idle.
                self._obtain([*nodes, self._line[len(self._line) // 2]])
            return [
                (each.reason, each.log) if isinstance(each, Broken) else None for each in self._obtain(nodes)
            ]

        failures = self._replay(
            ["build", *nodes],
            build_now,
            lasting=lambda found: (
                not any(x for node, x in zip(nodes, found, strict=True) if node in self._ends)
            ),
        )
        for node, failure in zip(nodes, failures, strict=True):
            self._subject(node)
            if failure:
                self.failures[node] = Broken(f"does not build: {failure[0]}", failure[1])
        return [not failure for failure in failures]

    def measure(self, nodes: Sequence[Node], purpose: Purpose) -> Mapping[Node, Costs]:
        account = self.station.account
        place = self._place([purpose, *sorted(nodes)])
        launches = self._journal.round(*place)
        if launches is None:
            launches = self._rounds.run({node: self._subject(node) for node in nodes})
            self._has_launched = True
            if not any(launch.failure for launch in launches if launch.node in self._ends):
                self._check_metric(launches)
                self._journal.add_round(account.owner, self.station.builder.recipe, place, purpose, launches)
        self._rounds.remember(launches)
        account.launches += len(launches)
        account.launch_seconds += [launch.seconds for launch in launches]
        return {launch.node: costs for launch in launches if (costs := self._costs(launch))}

    def identical(self, first: Node, second: Node) -> bool:
        def compare_now() -> bool:
            one, other = self._subject(first), self._subject(second)
            if (one.station, one.args) != (other.station, other.args):
                return False
            builds = [each.identity for each in self._obtain([first, second]) if isinstance(each, Build)]
            return len(builds) == 2 and builds[0] == builds[1]

        return self._replay(["identical", first, second], compare_now)

    def pick(self, span: Sequence[Node]) -> Node:
        return self._replay(["pick", span[0], span[-1], len(span)], lambda: self._pick_now(span))

    def sides(self, parent: Node, merge: Node) -> Sequence[Sequence[Node]]:
        project = self.station.project
        return sides(self._repository, parent, merge, lambda commit: project.is_own(self._repository, commit))

    def persist(self) -> bool:
        # Reaching this point by replay alone means that the user saw the run give up here, and asked again.
        return not self._has_launched

    def tell(self, event: Stage | Trial) -> None:
        if isinstance(event, Trial):
            self._journal.add_trial(self._experiment, asdict(event))
        else:
            self.station.account.stage = event

    def reading(self, node: Node) -> Reading:
        return Reading({}, self._settings.get(node, {}))

    def value(self, metric: str, cost: float) -> float:
        return math.exp(-cost if self._units[metric][1] == "higher" else cost)

    def change(self, metric: str, shift: Shift) -> Change:
        # An interval of two launches can be wider than a float.
        low, high = sorted(
            self.value(metric, max(-50, min(50, cost))) - 1 for cost in (shift.low, shift.high)
        )
        unit, better = self._units[metric]
        return Change(
            metric=metric,
            unit=unit,
            better=better,
            before=self.value(metric, shift.before),
            after=self.value(metric, shift.before + shift.change),
            change=self.value(metric, shift.change) - 1,
            interval=(low, high),
        )

    def changes(self, shifts: Mapping[str, Shift]) -> list[Change]:
        return [self.change(metric, shift) for metric, shift in shifts.items()]

    def _subject(self, node: Node) -> Subject:
        if node not in self.subjects:
            self.subjects[node] = Subject(self.station, node, self.station.workshop.patch(node)[0])
        return self.subjects[node]

    def _obtain(self, nodes: Sequence[Node]) -> list[Build | Broken]:
        patch = self.station.workshop.patch
        subjects = [self.subjects.get(node) or Subject(self.station, node, patch(node)[0]) for node in nodes]
        outcomes: dict[tuple[Station, str], Build | Broken] = {}
        for station in dict.fromkeys(subject.station for subject in subjects):
            commits = {subject.tree: subject.commit for subject in subjects if subject.station is station}
            built = station.obtain(commits, retry_failure=not self._ends.isdisjoint(nodes))
            outcomes |= {(station, tree): outcome for tree, outcome in zip(commits, built, strict=True)}
        return [outcomes[subject.station, subject.tree] for subject in subjects]

    def _pick_now(self, span: Sequence[Node]) -> Node:
        """Halve the commits that change an input of the ends' builds. This is a guess; `identical` proves."""
        builder, patch = self.station.builder, self.station.workshop.patch
        ends = (builder.find(patch(end)[0]) for end in (span[0], span[-1]))
        inputs = [found for end in ends if isinstance(end, Build) and (found := builder.inputs_of(end))]
        starts = list(range(1, len(span)))
        if inputs:
            if not self._changes.keys() >= set(span[1:]):
                self._changes |= changes_along(self._repository, span)
            touching = [i for i in starts if any(each.touched_by(self._changes[span[i]]) for each in inputs)]
            starts = touching or starts
        if len(starts) == 1:
            return span[starts[0] - 1 if starts[0] > 1 else 1]
        # The last commit of each run of equal builds; a build at hand is worth a less even cut.
        cuts = [span[start - 1] for start in starts[1:]]
        middle = (len(cuts) - 1) / 2
        central = sorted(range(len(cuts)), key=lambda i: abs(i - middle))[: min(5, (len(cuts) + 1) // 2)]
        at_hand = (cuts[i] for i in central if inputs and isinstance(builder.find(patch(cuts[i])[0]), Build))
        return next(at_hand, cuts[central[0]])

    def _costs(self, launch: Launch) -> Costs:
        if launch.failure:
            self.failures[launch.node] = Broken(f"does not run: {launch.failure}", launch.log)
            return {}
        self.launches[launch.node] += 1
        self._settings[launch.node] = launch.settings
        costs = {}
        for metric, (amount, unit, better) in launch.values.items():
            self._units[metric] = unit, "higher" if better == "higher" else "lower"
            costs[metric] = -math.log(amount) if better == "higher" else math.log(amount)
        return costs

    def _check_metric(self, launches: Sequence[Launch]) -> None:
        metric = self.station.project.setup.metric
        for launch in launches:
            if metric and launch.node in self._ends and metric not in launch.values:
                names = ", ".join(list(launch.values)[:20])
                raise BadInput(f"{launch.commit[:9]} gives no metric {metric!r}. It gives: {names}.")

    def _place(self, question: Sequence[object]) -> tuple[str, str, int]:
        text = " ".join(map(str, question))
        self._asked[text] += 1
        return self._experiment, text, self._asked[text]

    def _replay(
        self, question: Sequence[object], ask: Callable[[], T], lasting: Callable[[T], bool] = lambda _: True
    ) -> T:
        place = self._place(question)
        recorded: Any = self._journal.answer(*place)
        answer: T = ask() if recorded is None else recorded
        if recorded is None and lasting(answer):
            self._journal.add_answer(*place, answer)
        return answer
