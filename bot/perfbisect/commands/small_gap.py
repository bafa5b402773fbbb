"""Tells the user, while a bisect goes on, that its ends differ by little and what else to try."""

from collections.abc import Sequence

from perfbisect.commands.command_words import command_line
from perfbisect.commands.other_experiments import other_experiments
from perfbisect.commands.results import model_record
from perfbisect.commands.run import Run
from perfbisect.events import SmallGap
from perfbisect.git.naming import describe
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Change, LookBack, Result, TargetResult, largest_first
from perfbisect.system.secrets import hide_within

_MOST_SPEEDS = 3


def tell_small_gap(run: Run, runner: Runner, commits: CommitRange, gaps: Sequence[Change]) -> None:
    """Tell the listener, unless it has been told of this target. `gaps` are the metrics that are sought."""
    result = hide_within(_result_so_far(run, runner, commits, gaps))
    target = result.targets[0]
    telling = [gap for gap in target.metrics if gap.is_large(0)] or target.metrics
    speeds = [gap.speed() for gap in largest_first(telling)[:_MOST_SPEEDS]]
    suggestions = list(other_experiments(result, target))
    runner.progress.tell_small_gap(SmallGap(target.name, result.find, speeds, suggestions))


def _result_so_far(run: Run, runner: Runner, commits: CommitRange, gaps: Sequence[Change]) -> Result:
    """Return as much of a result as the suggestions depend on. This runner's target comes first."""
    request = run.request
    workload = runner.workload
    own = TargetResult(
        name=runner.progress.name,
        verdict="inconclusive",
        metrics=list(gaps),
        backend=workload.target.backend,
        workload=workload.describe(commits.bad),
        model=model_record(workload.model) if workload.model else None,
        look_back=LookBack() if request.looks_back else None,
    )
    other_names = sorted(set(request.options.target) - {own.name})
    ends = commits.good, commits.bad
    return Result(
        run="",
        repo=commits.repository.name,
        find=request.options.find,
        good=commits.good,
        bad=commits.bad,
        targets=[own, *(TargetResult(name=name, verdict="inconclusive") for name in other_names)],
        project=commits.project.kind,
        command=command_line("bisect", request, run.commits, workload),
        min_effect=request.config.search.min_effect,
        commits={end: describe(commits.repository, end, commits.project.naming) for end in ends},
    )
