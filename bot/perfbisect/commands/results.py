"""Makes a whole result from the targets' verdicts, with the facts and the command that reproduce them."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from perfbisect.commands.command_words import command_line
from perfbisect.git.naming import describe
from perfbisect.journal.journal import Journal
from perfbisect.lab.runner import Runner
from perfbisect.machine.facts import describe_machine
from perfbisect.models.storage import ModelFile
from perfbisect.projects.commit_range import CommitRange
from perfbisect.projects.project import Project
from perfbisect.request import Request
from perfbisect.result import (
    Commit,
    Finding,
    Kind,
    Model,
    OtherArguments,
    Result,
    TargetResult,
    with_upstream,
)
from perfbisect.system.secrets import hide_within

_MOST_COMMITS_WITH_RETRIES = 12
_DISTURBED = {
    "repeated": "{count} rounds were measured again because {reason}.",
    "kept": "{count} rounds were kept although {reason}, since that did not stop.",
}


@dataclass
class ResultMaker:
    """Makes the results of one run. It is asked at each finding, so it keeps what git has said."""

    run_id: str
    runners: Mapping[str, Runner]  # The keys are the targets' names.
    journal: Journal
    settings_keys: Collection[str]  # They name the project's own builds. Upstream's run another program.
    notices: Sequence[str]  # They are about the user's arguments.
    _commits: dict[tuple[str, str, str | None], Commit] = field(default_factory=dict)
    _machines: dict[str, dict[str, str]] = field(default_factory=dict)

    def make(
        self, kind: Kind, request: Request, commits: CommitRange, targets: Sequence[TargetResult]
    ) -> Result:
        """Return the result, without secrets. Nothing that is done to `targets` later will change it."""
        upstream = commits.project.upstream
        result = Result(
            run=self.run_id,
            repo=commits.repository.name,
            find=request.options.find,
            good=commits.good,
            bad=commits.bad,
            targets=[self._with_facts(target, commits.bad) for target in targets],
            kind=kind,
            project=commits.project.kind,
            web_url=commits.repository.web_url,
            upstream_web_url=upstream.project.home_url if upstream else None,
            command=command_line(kind, request, commits, self.runners[targets[0].name].workload),
            reported=list(request.reported) or None,
            min_effect=request.config.search.min_effect,
            commit_count=commits.count,
            commits=self._named_commits(commits, targets),
            notices=[*request.notices, *commits.notices, *self.notices],
        )
        return hide_within(result.with_farthest_good())

    def count_work(self, runner: Runner, target: TargetResult) -> None:
        """Write the builds, launches and seconds of the runner's target so far into `target`."""
        target_run_id = runner.progress.target_run_id
        target.builds = self.journal.build_count(target_run_id)
        target.launches = self.journal.launch_count(target_run_id)
        spent = self.journal.tallies(target_run_id, "seconds")
        target.seconds = {activity: round(seconds, 1) for activity, seconds in spent.items()}

    def _with_facts(self, verdict: TargetResult, bad: str) -> TargetResult:
        """Return a copy that also says what was run, on what, and what that cost."""
        journal = self.journal
        runner = self.runners[verdict.name]
        workload = runner.workload
        target_run_id = runner.progress.target_run_id
        target = verdict.model_copy(deep=True)

        target.backend = workload.target.backend
        if "lean" not in verdict.model_fields_set:  # A search for a failure may have gone on to full builds.
            target.lean = runner.builder.source.lean
        target.workload = workload.describe(bad)
        target.model = model_record(workload.model) if workload.model else None
        target.machine = self._machine(target.name)
        if target.before_target:
            target.before_machine = self._machine(target.before_target)

        self.count_work(runner, target)
        target.other_arguments = [
            OtherArguments(args=shlex.join(args), launches=launches, confirming=confirming)
            for args, launches, confirming in journal.launches_by_args(target_run_id, self.settings_keys)
        ]

        target.notices += journal.tallies(target_run_id, "notice")
        for kind, text in _DISTURBED.items():
            for reason, count in journal.tallies(target_run_id, kind).items():
                target.notices.append(text.format(count=int(count), reason=reason))
        _add_retries(target, journal.tallies(target_run_id, "failed"))
        return target

    def _machine(self, target_name: str) -> dict[str, str]:
        if target_name not in self._machines:
            self._machines[target_name] = describe_machine(self.runners[target_name].workload.target)
        return dict(self._machines[target_name])

    def _named_commits(self, commits: CommitRange, targets: Sequence[TargetResult]) -> dict[str, Commit]:
        """Describe every commit that the targets name."""
        # A merge may have been measured against its second parent.
        parents = {}
        for target in targets:
            for finding in with_upstream(target.findings):
                if finding.kind == "commit":
                    parents[finding.commits[-1]] = finding.parent
        described = {}
        for sha, project in _projects_by_commit(commits, targets).items():
            key = sha, project.kind, parents.get(sha)
            if key not in self._commits:
                self._commits[key] = describe(commits.repository, sha, project.naming, parents.get(sha))
            described[sha] = self._commits[key]
        return described


def model_record(model: ModelFile) -> Model:
    """Return what a result says of a model."""
    return Model(
        name=model.name,
        sha256=model.sha256,
        generated=model.weights in ("generated", "default"),
        twin=model.weights == "twin",
        size=model.size,
        architecture=model.architecture or None,
    )


def _add_retries(target: TargetResult, tallies: Mapping[str, float]) -> None:
    """Tell of the launches that failed at commits which otherwise run. Each key is a commit and a reason."""
    by_commit: Counter[str] = Counter()
    by_reason: Counter[str] = Counter()
    for name, count in tallies.items():
        commit, _, reason = name.partition(" ")
        by_commit[commit] += int(count)
        by_reason[reason] += int(count)
    if not by_commit:
        return
    for probe in target.probes:
        probe.failed_launches = by_commit[probe.commit]
    most_often = by_commit.most_common(_MOST_COMMITS_WITH_RETRIES)
    counts = ", ".join(f"{count} at {commit[:9]}" for commit, count in most_often)
    if len(by_commit) > len(most_often):
        counts += ", and some at others"
    [(reason, _)] = by_reason.most_common(1)
    target.notices.append(
        f"Launches failed and were retried, at commits that otherwise run: {counts}. Most often, {reason}."
    )


def _projects_by_commit(commits: CommitRange, targets: Sequence[TargetResult]) -> dict[str, Project]:
    """Return each commit that the result names, with the project whose labels it has."""
    project = commits.project
    projects = dict.fromkeys((commits.good, commits.bad), project)
    for target in targets:
        projects |= dict.fromkeys(_commits_of_target(target), project)
        for finding in target.findings:
            if finding.upstream and project.upstream:
                projects |= dict.fromkeys(_commits_of_finding(finding.upstream), project.upstream.project)
    return projects


def _commits_of_target(target: TargetResult) -> Iterator[str]:
    yield from (probe.commit for probe in target.probes)
    if target.cheaper:
        yield from (probe.commit for probe in target.cheaper.probes)
    if target.releases:
        yield from (target.releases.good, target.releases.bad)
        yield from (probe.commit for probe in target.releases.source_probes)
    if target.look_back:
        yield from (older.commit for older in target.look_back.tried)
    for span in target.remaining:
        yield from (span.good, span.bad)
    for suspect in target.suspects or ():
        yield from (suspect.good, suspect.bad, *suspect.commits)
    for finding in target.findings:
        yield from _commits_of_finding(finding)


def _commits_of_finding(finding: Finding) -> Iterator[str]:
    if finding.releases:
        yield from (finding.releases.good, finding.releases.bad)
    yield from (finding.parent, *finding.commits, *finding.merges, *finding.unmeasured_rewrites)
    if finding.explanation and finding.explanation.tip and finding.explanation.tip.commit:
        yield finding.explanation.tip.commit
    if finding.first_landing:
        yield finding.first_landing
