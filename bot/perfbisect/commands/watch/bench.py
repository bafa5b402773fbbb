"""The measurements of one pass, on real builds."""

from dataclasses import dataclass, field

from perfbisect.commands.run import Run
from perfbisect.commands.verdict import search_with_outcome
from perfbisect.measure.measurer import JournaledMeasurer
from perfbisect.measure.runner import Runner
from perfbisect.result import TargetResult
from perfbisect.stats.protocol import Goal, Outcome
from perfbisect.stats.watch import Line, Search


@dataclass
class RunBench:
    run: Run
    runner: Runner
    _found: dict[tuple[str, str, Goal], TargetResult] = field(default_factory=dict)

    def measurer(self, topic: str, ends: Line = ()) -> JournaledMeasurer:
        self.runner.progress.step = "compare"
        measurer = self.run.measurer(self.runner, self.run.commits, topic)
        measurer.require(*ends)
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
