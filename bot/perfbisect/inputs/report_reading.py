"""What a report stands for: the parts that are certain, the parts in doubt, and what was not used."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from perfbisect.options import Options
from perfbisect.quantities import first_few
from perfbisect.result import Reported
from perfbisect.sought import SYMPTOMS, Find

ASK_FOR_A_REPLAY = "Give --replay FILE, with the report's curl command or what `perfbisect record` wrote."
_MOST_NAMED = 8


@dataclass(frozen=True)
class OwnWords:
    """What the user gave beside --from. A part that they give is never in doubt."""

    options: Options = field(default_factory=Options)
    versions: Sequence[str] = ()
    has_flags: bool = False  # They gave `--`, even with nothing after it.
    has_command: bool = False  # What they gave after `--` names a program.
    has_find: bool = False  # They gave --find, even with its default.


@dataclass
class ReportReading:
    """The command that a report stands for. A part in doubt has a placeholder in capitals."""

    find: Find = "slower"
    versions: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)
    args: list[str] = field(default_factory=list)
    reported: list[Reported] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # Each is a doubt with its own advice.
    flag_reasons: list[str] = field(default_factory=list)  # These doubts share one piece of advice.

    @property
    def seeks_symptom(self) -> bool:
        return self.find in SYMPTOMS

    @property
    def doubts(self) -> list[str]:
        """Return why the command cannot be run as it is, and what the user has to add."""
        if not self.flag_reasons:
            return self.reasons
        advice = "Put the flags to use after `--`, or end with `--` to add none."
        return [*self.reasons, " ".join([*self.flag_reasons, advice])]

    @property
    def args_to_show(self) -> list[str]:
        """Return the workload's arguments, with a placeholder if some are in doubt."""
        return [*self.args, "FLAGS"] if self.flag_reasons else self.args

    def doubt_option(self, option: str, placeholder: str, reason: str) -> None:
        self.options[option] = placeholder
        self.reasons.append(reason)

    def doubt_flags(self, reason: str) -> None:
        self.flag_reasons.append(reason)

    def name_unused(self, what: str, names: Iterable[str]) -> None:
        """Add a notice that lists things of the report that the run does not use, if there are any."""
        if text := listed(names):
            self.notices.append(f"Not used, {what}: {text}.")


def listed(names: Iterable[str], most: int = _MOST_NAMED) -> str:
    """Return each name once, and a count in place of the rest of a long list."""
    return first_few(list(dict.fromkeys(names)), most)
