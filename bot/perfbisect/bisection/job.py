"""What a bisect and a comparison have in common: checked stations, a run id, and the result around them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from perfbisect.bisection.events import Notice, Started
from perfbisect.bisection.reproduction import command_line
from perfbisect.bisection.setups import checked_projects
from perfbisect.bisection.station import Account, Station
from perfbisect.bisection.workshop import Workshop, run_folder
from perfbisect.errors import OutOfBudget, PerfbisectError
from perfbisect.history.versions import describe
from perfbisect.lab.home import digest
from perfbisect.lab.journal import Journal, StoredRun
from perfbisect.lab.machine import describe_machine
from perfbisect.lab.models import resolve_model
from perfbisect.lab.targets import check_devices
from perfbisect.projects.kinds import KINDS
from perfbisect.projects.llama_cpp.project import LlamaCpp
from perfbisect.result import Finding, Model, Result, TargetResult

_DISTURBED = {
    "repeated": "{count} rounds were measured again because {reason}.",
    "kept": "{count} rounds were kept although {reason}, since that did not stop.",
}


@dataclass(frozen=True)
class Job:
    workshop: Workshop
    kind: Literal["bisect", "compare"]
    run: str
    stations: list[Station]
    notices: list[str]

    @property
    def folder(self) -> Path:
        return run_folder(self.run)

    def save(self, targets: list[TargetResult]) -> Result:
        """Keep the result so far, so that nothing that follows can lose it."""
        workshop, scope = self.workshop, self.workshop.scope
        stations = {station.account.name: station for station in self.stations}
        named = dict.fromkeys((scope.good, scope.bad), scope.project)
        for target in targets:
            named |= dict.fromkeys(_commits_of(target), scope.project)
            for upstream in filter(None, (finding.upstream for finding in target.findings)):
                named |= dict.fromkeys(_commits_of_finding(upstream), LlamaCpp)
        result = Result(
            run=self.run,
            repo=scope.repository.name,
            find=workshop.request.find,
            good=scope.good,
            bad=scope.bad,
            targets=[self._completed(target, stations[target.name]) for target in targets],
            kind=self.kind,
            project=scope.project.kind,
            web_url=scope.repository.web_url,
            upstream_web_url=KINDS["llama.cpp"].home_url if scope.project.has_upstream else None,
            command=command_line(self.kind, workshop.request, scope, self.stations[0].project),
            min_effect=workshop.request.config.search.min_effect,
            commit_count=scope.commits,
            commits={sha: describe(scope.repository, sha, project.naming) for sha, project in named.items()},
            notices=scope.notices + self.notices,
        )
        workshop.journal.finish_run(self.run, result.model_dump_json())
        return result

    def _completed(self, target: TargetResult, station: Station) -> TargetResult:
        journal, owner, model = self.workshop.journal, station.account.owner, station.project.setup.model
        disturbances = [
            text.format(count=int(count), reason=reason)
            for kind, text in _DISTURBED.items()
            for reason, count in journal.tallies(owner, kind).items()
        ]
        facts = {
            "builds": journal.builds_of(owner),
            "launches": sum(len(launches) for _, launches in journal.rounds_of(owner)),
            "notices": target.notices + disturbances,
            "backend": station.target.backend,
            "workload": station.project.describe(self.workshop.scope.bad),
            "model": model and Model(name=model.name, sha256=model.sha256, generated=model.generated),
            "machine": describe_machine(station.target, replace(station.shell(), deadline=None)),
            "seconds": {name: round(spent, 1) for name, spent in journal.tallies(owner, "seconds").items()},
        }
        return target.model_copy(update=facts)


def start_job(workshop: Workshop, kind: Literal["bisect", "compare"], terms: object) -> Job:
    """Check all the input, then announce the run. `terms` holds what else sets this run apart."""
    request, scope, journal = workshop.request, workshop.scope, workshop.journal
    projects, notices = checked_projects(request, scope)
    for text in notices:
        workshop.listener(Notice(text))
    stations = []
    for project in projects:
        target, model = project.setup.target, None
        check_devices(target, strict=project.needs_model)
        if project.needs_model:
            model = resolve_model(request.model, request.config.models, target.backend)
        stations.append(
            Station(workshop, type(project)(replace(project.setup, model=model)), Account(target.name))
        )
    for station in stations:
        key = digest(kind, terms, scope.good, scope.bad, station.account.name, station.key)
        station.account.owner = digest(key, journal.generation(key, advance=request.fresh))
    owners = {station.account.name: station.account.owner for station in stations}
    run = digest(owners)[:10]
    try:
        for owner in sorted(owners.values()):
            workshop.claim(owner)
    except OutOfBudget as spent:
        raise PerfbisectError("The same run is going on elsewhere, and outlasted the budget.") from spent
    title = f"{kind} {scope.label(scope.good)} {scope.label(scope.bad)} in {scope.repository.name}"
    journal.begin_run(run, title, owners)
    workshop.listener(
        Started(run, scope.repository.name, scope.good, scope.bad, scope.commits, tuple(owners))
    )
    return Job(workshop, kind, run, stations, notices)


def launch_rows(journal: Journal, run: StoredRun) -> list[dict[str, object]]:
    """A row for each metric of each launch."""
    return [
        {"target": target, "round": number, "order": order, "purpose": purpose, "commit": launch.commit}
        | {"args": " ".join(launch.args), "metric": metric, "value": value, "unit": unit, "at": launch.at}
        for target, owner in run.owners.items()
        for number, (purpose, launches) in enumerate(journal.rounds_of(owner), 1)
        for order, launch in enumerate(launches, 1)
        for metric, (value, unit, _) in launch.values.items()
    ]


def _commits_of(target: TargetResult) -> Iterator[str]:
    yield from (probe.commit for probe in target.probes)
    yield from (sha for span in target.remaining for sha in (span.good, span.bad))
    for finding in target.findings:
        yield from _commits_of_finding(finding)


def _commits_of_finding(finding: Finding) -> list[str]:
    tip = finding.explanation and finding.explanation.tip
    return [finding.parent, *finding.commits, *finding.merges, *([tip.commit] if tip and tip.commit else [])]
