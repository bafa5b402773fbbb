"""The ways in which work can fail, told apart by who has to act."""

from collections.abc import Set
from enum import StrEnum


class FailureKind(StrEnum):
    """What went wrong with a build or a launch. The journal stores these values."""

    FAILED = "failed"
    TIME_LIMIT = "time_limit"


class PerfbisectError(Exception):
    """A failure that ends the command with one message, which names the cause and the fix.

    Give the fix by itself where a caller shows the two apart. Both are whole sentences.
    """

    exit_code = 3

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(f"{problem} {fix}" if fix else problem)
        self.problem = problem
        self.fix = fix

    @property
    def in_brief(self) -> str:
        """Return the message in one line, without any output that it quotes."""
        return str(self).partition("\n")[0]


class BadInput(PerfbisectError):
    """The user asked for something that cannot be done."""

    exit_code = 2


class MachineFailure(PerfbisectError):
    """The disk, memory or a GPU failed. This is never recorded against a commit."""


class CannotStart(MachineFailure):
    """The system could not start a program, and `cause` is its reason."""

    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"Cannot start {program}: {error.strerror}.")
        self.program = program
        self.cause = error.strerror


class EndBroken(PerfbisectError):
    """GOOD or BAD does not build or run. `failed` has all the variants that were seen not to."""

    def __init__(
        self, fault: str, log: str | None, tail: str, commit: str, *, was_built: bool, failed: Set[str]
    ) -> None:
        self.evidence = f"The log, {log}, ends:\n{tail}" if log else ""
        super().__init__(f"{fault}.", f"Fix that, or choose another version. {self.evidence}".rstrip())
        self.log = log
        self.commit = commit
        self.was_built = was_built
        self.failed = failed

    @property
    def in_brief(self) -> str:
        if self.log:
            return f"{self.problem} The log is {self.log}."
        return self.problem


class Broken(Exception):
    """One tree does not build, or one launch of it failed. The search goes around it."""

    def __init__(self, reason: str, log: str = "", kind: FailureKind = FailureKind.FAILED) -> None:
        super().__init__(reason)
        self.kind = kind
        self.reason = reason
        self.log = log


class LongLaunch(Exception):
    """A first launch was cut off, as it took so long that a cheaper workload is worth looking for."""


class Outdated(Exception):
    """What a target has stored no longer holds, so the command begins its measurements anew."""

    def __init__(self, target: str, cause: str) -> None:
        super().__init__(f"The stored launches of {target} no longer hold: {cause}. It is measured anew.")
        self.target = target


class OutOfBudget(Exception):
    """The time or the launches allowed are spent. The message says which."""

    @property
    def advice(self) -> str:
        """Return why the work stopped and how to go on, for the user."""
        reason = str(self).rstrip(".") or "The budget is spent"
        return f"{reason[0].upper()}{reason[1:]}. Run the same command again to go on."
