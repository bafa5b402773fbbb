"""`perfbisect doctor`: check this machine, or compare it with the one behind a result."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import BaseModel, Field
from rich.console import Console
from rich.table import Table
from rich.text import Text

from perfbisect.builds.downloads import open_host
from perfbisect.config import Config
from perfbisect.errors import BadInput, MachineFailure
from perfbisect.machine.doctor import Diagnosis, check_building, check_timing
from perfbisect.machine.facts import describe_machine
from perfbisect.machine.targets import Target
from perfbisect.report.document import one_line
from perfbisect.report.files import read_result
from perfbisect.result import FORMAT

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


class SavedTarget(BaseModel):
    name: str
    machine: dict[str, str] = Field(default_factory=dict)


class SavedMachines(BaseModel):
    """The part that result.json and doctor's own JSON have in common."""

    targets: list[SavedTarget]


@dataclass(frozen=True)
class Difference:
    fact: str
    here: str | None
    there: str | None


@dataclass(frozen=True)
class MachineDifferences:
    """How this machine differs from a target of another, which has this name."""

    name: str
    differences: list[Difference]


@dataclass(frozen=True)
class TargetHealth:
    """What doctor has found of one target, as --json prints it."""

    name: str
    machine: dict[str, str]
    checks: list[Diagnosis]
    against: list[MachineDifferences]

    @property
    def is_ready(self) -> bool:
        return all(check.status != "error" for check in self.checks)


def run_doctor(
    config: Config, targets: Sequence[Target], against: Path | None, *, as_json: bool, releases: bool = False
) -> int:
    """Examine each target, and return the exit code. With `releases`, no compiler is needed."""
    others = _read_machines(against) if against else []
    if releases and config.project.releases:
        open_host(config.project.releases)  # This refuses a folder that is not there.
    examinations = [_examine(config, target, others, compiles=not releases) for target in targets]
    if as_json:
        print(json.dumps({"format": FORMAT, "targets": list(map(asdict, examinations))}, indent=2))
    else:
        console = Console()
        for examination in examinations:
            _print_examination(examination, console)
            console.print(_text(_verdict(examination, releases=releases), "bold"))
    if all(examination.is_ready for examination in examinations):
        return 0
    return MachineFailure.exit_code


def _read_machines(path: Path) -> list[SavedTarget]:
    if path.is_dir():
        path /= "result.json"
    saved = read_result(path, SavedMachines)
    described = [target for target in saved.targets if target.machine]
    if not described:
        raise BadInput(
            f"{path} describes no machine. Ask for the output of `perfbisect doctor --json` there."
        )
    return described


def _examine(
    config: Config, target: Target, others: Sequence[SavedTarget], *, compiles: bool
) -> TargetHealth:
    machine = describe_machine(target)
    checks = [*check_building(config, target, compiles=compiles), *check_timing(target)]
    # A target is compared with the one of its own name, or else with all.
    namesakes = [other for other in others if other.name == target.name]
    comparisons = [_compare(machine, other) for other in namesakes or others]
    return TargetHealth(target.name, machine, checks, comparisons)


def _compare(machine: dict[str, str], other: SavedTarget) -> MachineDifferences:
    differences = []
    for fact in machine | other.machine:
        if machine.get(fact) != other.machine.get(fact):
            differences.append(Difference(fact, machine.get(fact), other.machine.get(fact)))
    return MachineDifferences(other.name, differences)


def _print_examination(examination: TargetHealth, console: Console) -> None:
    console.print(_text(f"Target {examination.name}", "bold"))
    facts = [[_text(fact, "dim"), _text(value)] for fact, value in examination.machine.items()]
    console.print(_grid(facts), "")
    console.print(_grid([_check_row(check) for check in examination.checks]), "")
    for comparison in examination.against:
        if not comparison.differences:
            console.print(_text(f"Nothing that is recorded differs from {comparison.name}."))
            continue
        rows = [[_text(title, "bold") for title in ("Differs", "here", f"there ({comparison.name})")]]
        for each in comparison.differences:
            rows.append([_text(cell or "-") for cell in (each.fact, each.here, each.there)])
        console.print(_grid(rows), "")


def _check_row(check: Diagnosis) -> list[Text]:
    finding = f"{check.found} {check.fix}" if check.fix else check.found
    return [_text(check.status, _STYLES[check.status]), _text(check.topic), _text(finding)]


def _verdict(examination: TargetHealth, *, releases: bool) -> str:
    if examination.is_ready:
        work = "run releases" if releases else "build and run"
        return f"Target {examination.name} can {work}."
    work = "run releases" if releases else "build or run"
    return f"Target {examination.name} cannot {work} until the errors are fixed."


def _grid(rows: Sequence[Sequence[Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for _ in rows[0]:
        grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def _text(text: str, style: str = "") -> Text:
    """Return text without markup or terminal codes, since another machine's record is a stranger's text."""
    return Text(one_line(text), style)
