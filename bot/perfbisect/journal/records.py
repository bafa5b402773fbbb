"""The rows that the journal holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from perfbisect.errors import FailureKind


class Experiment(NamedTuple):
    """The rounds that one target of a run launches about one topic."""

    id: str  # A digest of the topic, and of all that could change a launch.
    target_run_id: str
    settings_key: str


@dataclass(frozen=True)
class Launch:
    """One run of a workload on a build. The fields are in the order of the columns."""

    variant: str
    commit: str
    machine: str | None  # A journal of version 1 did not always say.
    args: Sequence[str]
    at: str
    seconds: float = 0
    metrics: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # See `Value.stored`.
    settings: Mapping[str, str] = field(default_factory=dict)
    failure: str | None = None
    log: str = ""
    failure_kind: FailureKind | None = None
    failed_attempts: Sequence[str] = ()  # Why each attempt failed that came before one that worked.
    row_notes: Mapping[str, Any] = field(default_factory=dict)  # See `RowNotes.stored`.


@dataclass(frozen=True)
class StoredRound:
    launches: Sequence[Launch]  # They are in the order in which they ran.
    purpose: str
    trial_id: int | None = None
    is_short: bool = False
    id: int = 0  # It rises from round to round, and is 0 until the round is stored.


class BuiltVariant(NamedTuple):
    """What came of building one variant of an experiment. It outlasts the build's own files."""

    variant: str
    failure: str | None = None
    log: str = ""
    same_as: str | None = None  # An earlier variant that is provably the same program.
    asset: str = ""  # The name that a published build has.


class BuildOutcome(NamedTuple):
    """One run of the compiler, or one download."""

    target_run_id: str
    settings_key: str
    build_key: str
    tree: str
    commit: str
    seconds: float
    failure: str | None = None
    log: str = ""


class Work(NamedTuple):
    """The size of one launch, for forecasts."""

    command: str  # This is a digest.
    tokens: Mapping[str, int]  # They are summed over all tests and repetitions, for pp and for tg.
    model_bytes: int  # It is 0 where the size is not known.


class StoredRun(NamedTuple):
    id: str
    at: str
    title: str
    target_run_ids: dict[str, str]  # The keys are the targets' names.
    result: str | None
    command: str | None  # It is as it was given, without secrets.
    folder: str | None  # The command was given there.
    good: str | None = None  # These are the commits that the command's versions named then.
    bad: str | None = None


class Question(NamedTuple):
    owner: str
    name: str
    serial: int


def now() -> str:
    """Return the time in the form in which the journal stores it."""
    return datetime.now(UTC).isoformat(timespec="seconds")
