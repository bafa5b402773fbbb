"""What tells one failure of a launch from another, whatever its line numbers, addresses and sizes."""

import re
from dataclasses import dataclass, field

from perfbisect.errors import Broken, FailureKind
from perfbisect.sought import SymptomKind


@dataclass(frozen=True)
class Failure:
    """Two launches have failed in the same way if theirs are equal."""

    kind: SymptomKind
    signature: str
    summary: str = field(default="", compare=False)  # This is one line, in the program's own words.
    lines: str = field(default="", compare=False)  # These lines of the log tell of it.
    backtrace: str = field(default="", compare=False)  # It is there if the program printed one.


def read_failure(broken: Broken) -> Failure:
    """Return how a launch failed, from its reason and its log."""
    if broken.kind is FailureKind.TIME_LIMIT:
        return Failure("hang", "", broken.reason)
    lines = broken.log.splitlines()[1:][-3:]
    summary = lines[-1] if lines else broken.reason
    return Failure("error", re.sub(r"\d+", "", broken.reason + summary), summary, "\n".join(lines))
