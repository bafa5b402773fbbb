"""The experiments of one pass of a watch."""

from collections.abc import Mapping, Sequence

from perfbisect.commands.caveats import describe_doubts
from perfbisect.commands.run import Run
from perfbisect.commands.verdict import LineSearch
from perfbisect.events import Task
from perfbisect.lab.lab import JournalLab
from perfbisect.lab.runner import Runner
from perfbisect.result import Doubt, TargetResult
from perfbisect.search.nightly import Examination, LineLab
from perfbisect.search.outcome import Goal, Outcome


class PassLabs:
    """The `Labs` of one pass, on real builds. It also puts what they showed in the terms of result.json."""

    def __init__(self, run: Run, runner: Runner) -> None:
        self.run = run
        self.runner = runner
        self._labs: dict[str, JournalLab] = {}
        self._searches: dict[tuple[str, str, Goal], LineSearch] = {}

    def for_topic(self, topic: str, ends: Sequence[str] = ()) -> JournalLab:
        self.runner.progress.begin(Task.COMPARE)
        self._labs[topic] = self.run.lab(self.runner, self.run.commits, topic, ends)
        return self._labs[topic]

    def for_line(self, line: Sequence[str], goal: Goal) -> LineLab:
        self.runner.progress.begin(Task.SEARCH)
        name = f"{goal.find}-{line[0][:9]}-{line[-1][:9]}"
        commits = self.run.commits.along(list(line))
        line_search = LineSearch(self.run, self.runner, commits, goal, [name, goal.false_blame], name)
        self._searches[line[0], line[-1], goal] = line_search

        def on_finding(so_far: Outcome) -> None:
            line_search.announce(so_far)

        return LineLab(line_search.lab, line_search.lab.history, on_finding)

    def result(self, bisected: Examination, scale: Mapping[str, float] | None = None) -> TargetResult:
        """Return the result of a line's search. `scale` has the speeds that its first commit is to read."""
        line_search = self._searches[bisected.line[0], bisected.line[-1], bisected.goal]
        return line_search.result(bisected.outcome, scale)

    def saw_fail(self, commit: str) -> bool:
        """Return whether a launch of the commit has failed in this pass, even if the next one worked."""
        return any(lab.seen.failed_launches.get(commit) for lab in self._labs.values())

    def doubts(self, examination: Examination) -> list[Doubt]:
        """Say in words what the check of a line's ends, or else its search, holds against them."""
        if examination.check_doubts:
            ends = (examination.line[0], examination.line[-1])
            names = [self.run.commits.label(end) for end in ends]
            seen = self._labs[examination.check_topic].seen
            return describe_doubts(seen, ends, names, examination.check_doubts)
        if examination.outcome.doubts:
            return self.result(examination).doubts
        return []
