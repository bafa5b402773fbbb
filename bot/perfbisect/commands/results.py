"""From the targets' verdicts to a whole result."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator

from perfbisect.git.naming import describe
from perfbisect.journal.journal import Journal
from perfbisect.machine.facts import describe_machine
from perfbisect.measure.runner import Runner
from perfbisect.models.storage import ModelFile
from perfbisect.projects.commit_range import CommitRange
from perfbisect.result import Commit, Finding, Model, OtherArguments, TargetResult, with_upstream

_MOST_COMMITS = 12
_DISTURBED = {
    "repeated": "{count} rounds were measured again because {reason}.",
    "kept": "{count} rounds were kept although {reason}, since that did not stop.",
}


def with_facts(
    target: TargetResult, runner: Runner, bad: str, journal: Journal, settings_keys: Collection[str]
) -> TargetResult:
    """`settings_keys` name the project's own builds. Upstream's are run with another program."""
    benchmark, model, target_run_id = runner.workload, runner.workload.model, runner.progress.target_run_id
    disturbances = [
        text.format(count=int(count), reason=reason)
        for kind, text in _DISTURBED.items()
        for reason, count in journal.tallies(target_run_id, kind).items()
    ]
    failed, reasons = Counter[str](), Counter[str]()
    for name, count in journal.tallies(target_run_id, "failed").items():
        commit, _, reason = name.partition(" ")
        failed[commit] += int(count)
        reasons[reason] += int(count)
    facts = {
        "probes": [
            each.model_copy(update={"failed_launches": failed[each.commit]}) for each in target.probes
        ],
        "builds": journal.build_count(target_run_id),
        "launches": journal.launch_count(target_run_id),
        "notices": [
            *target.notices,
            *journal.tallies(target_run_id, "notice"),
            *disturbances,
            *_retried(failed, reasons),
        ],
        "backend": benchmark.target.backend,
        "lean": runner.builder.source.lean,
        "workload": benchmark.describe(bad),
        "other_arguments": [
            OtherArguments(args=shlex.join(args), launches=launches, confirming=confirming)
            for args, launches, confirming in journal.launches_by_args(target_run_id, settings_keys)
        ],
        "model": model and _model(model),
        "machine": describe_machine(benchmark.target),
        "seconds": {name: round(x, 1) for name, x in journal.tallies(target_run_id, "seconds").items()},
    }
    return target.model_copy(update=facts)


def _model(model: ModelFile) -> Model:
    return Model(
        name=model.name,
        sha256=model.sha256,
        generated=model.weights in ("generated", "default"),
        twin=model.weights == "twin",
        size=model.size,
    )


def _retried(failed: Counter[str], reasons: Counter[str]) -> list[str]:
    counts = ", ".join(f"{count} at {commit[:9]}" for commit, count in failed.most_common(_MOST_COMMITS))
    counts += ", and some at others" * (len(failed) > _MOST_COMMITS)
    return [
        f"Launches failed and were retried, at commits that otherwise run: {counts}. Most often, {reason}."
        for reason, _ in reasons.most_common(1)
    ]


def named_commits(commits: CommitRange, targets: list[TargetResult]) -> dict[str, Commit]:
    project = commits.project
    named = dict.fromkeys((commits.good, commits.bad), project)
    for target in targets:
        named |= dict.fromkeys(_commits_of(target), project)
        for finding in target.findings:
            if finding.upstream and project.upstream:
                named |= dict.fromkeys(_commits_of_finding(finding.upstream), project.upstream.project)
    # A merge may have been measured against its second parent.
    findings = with_upstream(finding for target in targets for finding in target.findings)
    parents = {each.commits[-1]: each.parent for each in findings if each.kind == "commit"}
    return {sha: describe(commits.repository, sha, it.naming, parents.get(sha)) for sha, it in named.items()}


def _commits_of(target: TargetResult) -> Iterator[str]:
    yield from (probe.commit for probe in target.probes)
    if releases := target.releases:
        yield from (releases.good, releases.bad, *(probe.commit for probe in releases.source_probes))
    yield from (older.commit for older in (target.look_back.tried if target.look_back else ()))
    yield from (sha for span in target.remaining for sha in (span.good, span.bad))
    for finding in target.findings:
        yield from _commits_of_finding(finding)


def _commits_of_finding(finding: Finding) -> list[str]:
    tip = finding.explanation and finding.explanation.tip
    others = filter(None, (tip.commit if tip else None, finding.first_landing))
    released = (finding.releases.good, finding.releases.bad) if finding.releases else ()
    return [
        *released,
        finding.parent,
        *finding.commits,
        *finding.merges,
        *finding.unmeasured_rewrites,
        *others,
    ]
