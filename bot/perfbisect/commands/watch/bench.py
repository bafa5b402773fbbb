"""The measurements of one pass, on real builds."""

from dataclasses import dataclass, field

from perfbisect.commands.run import Run
from perfbisect.commands.safeguards import describe_doubts
from perfbisect.commands.verdict import search_with_outcome
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.measure.observations import Observations
from perfbisect.measure.runner import Runner
from perfbisect.result import Doubt, TargetResult
from perfbisect.stats.protocol import Goal, Outcome
from perfbisect.stats.survey import Line
from perfbisect.stats.watch import Search


@dataclass
class RunBench:
    run: Run
    runner: Runner
    _found: dict[tuple[str, str, Goal], TargetResult] = field(default_factory=dict)
    _seen: dict[str, Observations] = field(default_factory=dict)  # by topic

    def measurer(self, topic: str, ends: Line = ()) -> JournaledMeasurer:
        self.runner.progress.step = "compare"
        measurer = self.run.measurer(self.runner, self.run.commits, topic)
        measurer.require(*ends)
        self._seen[topic] = measurer.seen
        return measurer

    def search(self, line: Line, goal: Goal) -> Outcome:
        self.runner.progress.step = None
        commits, key = self.run.commits.along(list(line)), (line[0], line[-1], goal)
        name = f"{goal.find}-{line[0][:9]}-{line[-1][:9]}"
        outcome, self._found[key] = search_with_outcome(
            self.run, self.runner, commits, goal, [name, goal.false_blame], name
        )
        return outcome

    def found(self, search: Search) -> TargetResult:
        return self._found[search.line[0], search.line[-1], search.goal]

    def doubts(self, search: Search) -> list[Doubt]:
        """Say in words what the check of a line's ends, or else its bisect, holds against them."""
        ends = search.line[0], search.line[-1]
        if search.doubts:
            names = [self.run.commits.label(end) for end in ends]
            return describe_doubts(self._seen[search.topic], ends, names, search.doubts)
        return self.found(search).doubts if search.outcome.doubts else []
