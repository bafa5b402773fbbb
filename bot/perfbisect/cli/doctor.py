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
from perfbisect.machine.doctor.building import check_building
from perfbisect.machine.doctor.diagnosis import Diagnosis
from perfbisect.machine.doctor.timing import check_timing
from perfbisect.machine.facts import describe_machine
from perfbisect.machine.targets import Target
from perfbisect.report.document import one_line
from perfbisect.result import FORMAT

MAX_BYTES = 64 * 1024 * 1024
_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


class SavedTarget(BaseModel):
    name: str
    machine: dict[str, str] = Field(default_factory=dict)


class Saved(BaseModel):
    """The part that result.json and doctor's own JSON have in common."""

    targets: list[SavedTarget]


@dataclass(frozen=True)
class Difference:
    fact: str
    here: str | None
    there: str | None


@dataclass(frozen=True)
class Comparison:
    name: str  # of the other machine's target
    differences: list[Difference]


@dataclass(frozen=True)
class Examined:
    name: str
    machine: dict[str, str]
    checks: list[Diagnosis]
    against: list[Comparison]


def run_doctor(
    config: Config, targets: Sequence[Target], against: Path | None, as_json: bool, *, releases: bool = False
) -> int:
    others = _read_machines(against) if against else []
    if releases and config.project.releases:
        open_host(config.project.releases)  # refuses a folder that is not there
    examined = [_examine(config, target, others, compiles=not releases) for target in targets]
    if as_json:
        print(json.dumps({"format": FORMAT, "targets": list(map(asdict, examined))}, indent=2))
    else:
        console = Console()
        for target in examined:
            _print(target, console, "run releases" if releases else "build and run")
    return 0 if all(map(_is_ready, examined)) else MachineFailure.exit_code


def _read_machines(path: Path) -> list[SavedTarget]:
    path = path.expanduser()
    try:
        path = path / "result.json" if path.is_dir() else path
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise BadInput(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large for a result.json.")
        saved = Saved.model_validate(json.loads(raw))
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} is not a whole result.json. Give the file that a run wrote with --out, "
            "or the output of `perfbisect doctor --json`."
        ) from error
    described = [target for target in saved.targets if target.machine]
    if not described:
        raise BadInput(
            f"{path} describes no machine. Ask for the output of `perfbisect doctor --json` there."
        )
    return described


def _examine(config: Config, target: Target, others: Sequence[SavedTarget], *, compiles: bool) -> Examined:
    machine = describe_machine(target)
    checks = [*check_building(config, target, compiles=compiles), *check_timing(target)]
    namesakes = [other for other in others if other.name == target.name]
    return Examined(target.name, machine, checks, [_compare(machine, other) for other in namesakes or others])


def _compare(machine: dict[str, str], other: SavedTarget) -> Comparison:
    facts = (Difference(fact, machine.get(fact), other.machine.get(fact)) for fact in machine | other.machine)
    return Comparison(other.name, [fact for fact in facts if fact.here != fact.there])


def _is_ready(target: Examined) -> bool:
    return all(check.status != "error" for check in target.checks)


def _print(target: Examined, console: Console, work: str) -> None:
    console.print(_text(f"Target {target.name}", "bold"))
    console.print(_grid([[_text(fact, "dim"), _text(value)] for fact, value in target.machine.items()]), "")
    rows = [
        [
            _text(check.status, _STYLES[check.status]),
            _text(check.topic),
            _text(f"{check.found} {check.fix}" if check.fix else check.found),
        ]
        for check in target.checks
    ]
    console.print(_grid(rows), "")
    for other in target.against:
        if other.differences:
            rows = [[_text(cell, "bold") for cell in ("Differs", "here", f"there ({other.name})")]]
            rows += [[_text(cell or "-") for cell in (d.fact, d.here, d.there)] for d in other.differences]
            console.print(_grid(rows), "")
        else:
            console.print(_text(f"Nothing that is recorded differs from {other.name}."))
    verdict = (
        f"can {work}"
        if _is_ready(target)
        else f"cannot {work.replace(' and ', ' or ')} until the errors are fixed"
    )
    console.print(_text(f"Target {target.name} {verdict}.", "bold"))


def _grid(rows: Sequence[Sequence[Text]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for _ in rows[0]:
        grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
    return grid


def _text(text: str, style: str = "") -> Text:
    """Another machine's record is a stranger's text: no markup, and no terminal codes."""
    return Text(one_line(text), style)
