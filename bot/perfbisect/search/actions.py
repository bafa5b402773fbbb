"""What the search may do next."""

from collections.abc import Sequence
from dataclasses import dataclass

from perfbisect.search.confirm import run_trial
from perfbisect.search.outcome import Goal
from perfbisect.search.records import Lab, Purpose, Shortcut, Stage, Trial, Variant


@dataclass(frozen=True)
class Build:
    variants: Sequence[Variant]
    stage: Stage | None = None  # None where the progress that is shown stays as it is.


@dataclass(frozen=True)
class Launch:
    variants: Sequence[Variant]
    rounds: int = 1
    stage: Stage | None = None
    shortcut: Shortcut | None = None
    purpose: Purpose = "search"


@dataclass(frozen=True)
class Confirm:
    trial: Trial  # If it is not stored yet, it is begun.
    rounds: int
    stage: Stage
    shortcut: Shortcut | None = None


Action = Build | Launch | Confirm


def perform(action: Action, lab: Lab, goal: Goal) -> None:
    records = lab.records()
    if action.stage:
        lab.show(action.stage)
    match action:
        case Build():
            lab.build(action.variants)
        case Launch():
            programs = list(dict.fromkeys(map(records.program, action.variants)))
            for _ in range(action.rounds):
                lab.launch(programs, action.purpose, shortcut=action.shortcut)
                if not records.works(*programs):
                    break
        case Confirm():
            trial = action.trial
            if trial not in records.trials:
                trial = lab.begin_trial(trial)
            run_trial(lab, trial, goal, action.rounds, action.shortcut)
