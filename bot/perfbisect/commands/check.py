"""perfbisect check: is a branch, a pull request or the working tree slower than its merge base?"""

import re
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from perfbisect.commands.caveats import (
    describe_doubts,
    largest_possible,
    notices,
    slow_launches,
    with_setting,
)
from perfbisect.commands.explain.culprit import Culprit, cost_of
from perfbisect.commands.explain.questions import explain_check
from perfbisect.commands.run import Run
from perfbisect.commands.speeds import KnownSpeeds
from perfbisect.commands.sweep import AS_GIVEN, Cell, CellSweep, cell_groups
from perfbisect.commands.verdict import end_failed
from perfbisect.config import Config
from perfbisect.errors import BadInput, MachineFailure, OutOfBudget, PerfbisectError
from perfbisect.events import Listener, Task
from perfbisect.git.bases import BaseFinder, LacksHistory
from perfbisect.git.clones import is_url
from perfbisect.git.naming import HASH, Naming
from perfbisect.git.remotes import fetch_pull, pull_number, with_history_of
from perfbisect.git.repository import Repository, open_repository
from perfbisect.git.working_tree import left_out_of, snapshot, uncommitted
from perfbisect.inputs.lookup import by_ref
from perfbisect.inputs.mentions import split_range
from perfbisect.inputs.versions import resolve
from perfbisect.lab.observations import Observations
from perfbisect.lab.runner import Runner
from perfbisect.projects.commit_range import open_repository_for, project_at
from perfbisect.projects.kinds import KINDS, KNOWN
from perfbisect.projects.names import DEVELOPMENT_BRANCHES
from perfbisect.request import Request
from perfbisect.result import Doubt, Finding, Result, TargetResult
from perfbisect.search.check import check as check_pair
from perfbisect.search.outcome import EndFailed, Goal, Outcome
from perfbisect.search.safeguards import CLOSELY, ROUNDS_FOR_FAULTS, WIDE_GAP
from perfbisect.system.home import home
from perfbisect.system.ledger import LEDGER, owned

_SIDE_NAMES = ("the base", "the change")


def check(request: Request, listener: Listener) -> Result:
    """Measure a change beside its base on each target, and explain what is found."""
    options = request.options
    settings = request.config.search
    with ExitStack() as held:
        run = Run("check", resolve_change(request), listener, held)
        false_blame = (options.false_blame or settings.false_blame) / max(len(set(options.target)), 1)
        goal = Goal("slower", settings.min_effect, false_blame, options.metric, options.allow_huge_gap)
        runners = run.start([goal.min_effect, goal.false_blame, options.sweep])
        checks = {runner: _TargetCheck(run, runner, goal) for runner in runners}
        targets = [each.found for each in checks.values()]
        commits = run.commits
        if commits.good == commits.bad:
            return run.save(targets)

        left_out = left_out_of(commits.repository, commits.bad)
        if left_out:
            for each in checks.values():
                each.found.doubts.append(Doubt(kind="left_out", summary=left_out))
                each.conclude()
            if commits.repository.tree(commits.good) == commits.repository.tree(commits.bad):
                return run.save(targets)

        for runner in run.budget.shared_among(runners):
            checks[runner].judge()
        run.save(targets)
        for each in checks.values():
            each.explain()
        return run.save(targets)


class _TargetCheck(CellSweep):
    """The check on one target. Without --sweep, it has only the cell as given."""

    def __init__(self, run: Run, runner: Runner, goal: Goal) -> None:
        super().__init__(run, runner, run.commits)
        self.found = TargetResult(name=runner.progress.name, verdict="not_reproduced")
        self._goal = goal
        self._culprits: list[Culprit] = []  # There is one for each cell that is slower.

    def judge(self) -> None:
        try:
            groups = [[AS_GIVEN]]
            if self.run.request.options.sweep:
                groups = cell_groups(self.given_runner.workload, self.commits)
            self._goal = replace(self._goal, false_blame=self._goal.false_blame / sum(map(len, groups)))
            self.go_through(groups)
        except OutOfBudget as spent:
            self.found.stopped = spent.advice
        except BadInput:
            raise
        except PerfbisectError as error:
            self.found.verdict = "error"
            self.found.error = str(error)
            return
        self.conclude()

    def explain(self) -> None:
        if self.found.verdict == "error":
            return
        widest = max(self._culprits, key=lambda culprit: cost_of(culprit.lead), default=None)
        explain_check(self.run, self.given_runner, widest, self.found)
        self.conclude()

    def conclude(self) -> None:
        found = self.found
        if found.findings:
            found.verdict = "culprit"
        elif found.stopped:
            found.verdict = "inconclusive"
        elif found.doubts:
            found.verdict = "inconclusive"
            found.stopped = found.doubts[0].summary

    def runner_for(self, cell: Cell) -> Runner:
        if self.run.request.options.sweep:
            return super().runner_for(cell)
        return self.given_runner

    def leave_out(self, cell: Cell, error: BadInput | MachineFailure) -> None:
        if isinstance(error, MachineFailure):
            self.found.stopped = f"Could not measure {cell.title}: {error}"
        elif self._base_accepts(cell):
            self.found.stopped = f"Only the base can run {cell.title}: {error}"
        else:
            self.found.notices.append(f"Left out {cell.title}: {error}")

    def measure(self, cell: Cell, runner: Runner) -> None:
        harmless = CLOSELY * self._goal.min_effect
        if cell == AS_GIVEN:
            self.show(Task.CHECK)
            lab = self.run.lab(runner, self.commits, "check", self.ends)
            least_rounds = ROUNDS_FOR_FAULTS
        else:
            self.show(Task.CHECK, cell.title)
            lab = self.run.lab(runner, self.commits, "check")
            harmless = max(harmless, WIDE_GAP)
            least_rounds = 0
        try:
            outcome = check_pair(lab, *self.ends, self._goal, harmless, least_rounds)
        except EndFailed as failure:
            self._add_failure(cell, lab.seen, failure)
        else:
            self._add_figures(cell, runner, lab.seen, outcome)
            self._add_caveats(cell, lab.seen, outcome)

    def _base_accepts(self, cell: Cell) -> bool:
        base_alone = self.commits.along([self.commits.good, self.commits.good])
        try:
            self.workload_for(cell, base_alone)
        except BadInput:
            return False
        return True

    def _add_failure(self, cell: Cell, seen: Observations, failure: EndFailed) -> None:
        """Note that a side fails in an added cell. In the cell as given, that ends the check."""
        is_base = failure.variant == self.commits.good
        if cell == AS_GIVEN:
            role = "The base" if is_base else "The change"
            raise end_failed(seen, failure.variant, role, self.run.folder / self.found.name) from failure
        reason = seen.why_unusable(failure.variant)
        if is_base:
            self.found.notices.append(f"Left out {cell.title}: the base {reason}.")
        else:
            self.found.stopped = f"With {cell.title}, the change {reason}."

    def _add_figures(self, cell: Cell, runner: Runner, seen: Observations, outcome: Outcome) -> None:
        model = runner.workload.model
        speeds = KnownSpeeds()
        changes = {}
        for change in speeds.on_scale(*self.ends, seen.changes(outcome.ends)):
            change.model = cell.model or (model.name if model else None)
            change.setting = shlex.join(cell.args) or None
            changes[change.metric] = change
        self.found.metrics += changes.values()

        findings = [
            Finding(
                **dict(changes[step.metric]),
                kind="commit",
                commits=[self.commits.bad],
                parent=self.commits.good,
                share=1,
                bisect_log="",
            )
            for step in outcome.steps
        ]
        if findings:
            self.found.findings += findings
            self._culprits.append(Culprit(runner, self.commits, findings, self._goal, changes.keys(), speeds))

    def _add_caveats(self, cell: Cell, seen: Observations, outcome: Outcome) -> None:
        found = self.found
        stopped = outcome.stopped
        doubts = describe_doubts(seen, self.ends, _SIDE_NAMES, outcome.doubts)
        if cell != AS_GIVEN:
            stopped = f"With {cell.title}: {stopped}"
            doubts = with_setting(doubts, cell.title)
        if outcome.verdict == "inconclusive" and not outcome.steps and not outcome.doubts:
            found.stopped = stopped
        found.doubts += doubts
        if not found.slow_launches:
            found.slow_launches = slow_launches(seen, outcome.slow_launches)
        for metric, bound in largest_possible(seen, outcome).items():
            found.largest_possible[metric] = max(bound, found.largest_possible.get(metric, 0), key=abs)
        if outcome.ends:
            found.notices += notices(seen, self.ends, _SIDE_NAMES, self._goal.min_effect, outcome.drift)


@dataclass(frozen=True)
class _Change:
    head: str
    branch: str = ""
    is_checked_out: bool = False
    base_tips: Sequence[str] = ()  # A pull request names the tip of the branch that it is for.
    notices: Sequence[str] = ()


def in_own_clone(request: Request) -> Request:
    """Return the request for the clone that the user is in, even if their config names the project's URL."""
    if request.options.repo or not is_url(request.config.project.repo or ""):
        return request
    with suppress(BadInput), closing(open_repository(str(Path.cwd()), home())) as here:
        if not request.bad or any(project.is_own(here, here.default_tip) for project in KNOWN):
            return replace(request, options=replace(request.options, repo=str(Path.cwd())))
    return request


def resolve_change(request: Request) -> Request:
    """Return the request with hashes for `bad`, which was REF, and `good`, which was --base or empty."""
    ends = split_range(request.bad.strip())
    if ends:
        raise BadInput(f"check takes one version. Write `perfbisect check {ends[1]} --base {ends[0]}`.")
    with closing(open_repository_for(request)) as repository:
        try:
            return _with_ends(request, repository)
        except LacksHistory as lack:
            with closing(with_history_of(repository, lack.remote)) as whole:
                return _with_ends(request, whole)


def _with_ends(request: Request, repository: Repository) -> Request:
    name = request.bad.strip()
    base_name = request.good.strip()
    naming = (project_at(request, repository, repository.default_tip) or KINDS["custom"]).naming
    change = (
        _named_change(repository, name, naming) if name else _working_tree(repository, request.options.out)
    )

    finder = BaseFinder(repository, change.head, change.branch)
    base = None
    if base_name:
        base = finder.against_version(base_name, lambda: resolve(repository, base_name, naming).sha)
    elif change.is_checked_out:
        base = finder.by_ci()
    if not base:
        base = finder.by_main_branches(_configured_branches(request.config), change.base_tips)
    if base == change.head and name and not request.resumes:
        raise BadInput(
            f"{name} has no commit that {base_name or 'the main branch'} lacks, so there is nothing to "
            f"check. For its last commit alone, add --base {change.head[:9]}~1."
        )
    return replace(request, good=base, bad=change.head, notices=(*request.notices, *change.notices))


def _configured_branches(config: Config) -> list[str]:
    """Return the branches besides the default one that changes are made for. They need not exist."""
    return [name for name in (*DEVELOPMENT_BRANCHES, config.watch.branch, *config.github.branches) if name]


def _working_tree(repository: Repository, out: Path | None) -> _Change:
    branch, _ = uncommitted(repository.clone)
    # The home may be the clone itself or a folder above it, so only what perfbisect wrote is left out.
    our_files = {home() / LEDGER, *owned(home())}
    if out:
        our_files.add(out.resolve())
    head, notices = snapshot(repository, our_files)
    return _Change(head, branch, is_checked_out=True, notices=notices)


def _named_change(repository: Repository, name: str, naming: Naming) -> _Change:
    number = None if _is_in_clone(repository, name) else pull_number(name)
    pull = fetch_pull(repository, name, number) if number else None
    if pull:
        notice = f"Pull request `#{number}` is at {pull.head[:9]}."
        return _Change(pull.head, base_tips=[pull.base], notices=[notice])
    try:
        head = resolve(repository, name, naming).sha
    except BadInput as error:
        if number and not name.isdecimal():  # A bare number may also be a build or a hash.
            raise BadInput(f"No remote of {repository.name} has a pull request #{number}.") from error
        raise

    branch, edited_count = uncommitted(repository.clone)
    if name not in ("HEAD", "@", branch):
        return _Change(head, name, is_checked_out=head == repository.clone.head)
    notices = []
    if edited_count:
        notices.append(
            f"{name} is measured as committed. `perfbisect check` alone includes the modified files."
        )
    return _Change(head, branch, is_checked_out=True, notices=notices)


def _is_in_clone(repository: Repository, name: str) -> bool:
    if by_ref(repository, name):
        return True
    return bool(re.fullmatch(HASH, name) and repository.find_commit(name))
