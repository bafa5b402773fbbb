"""What a bisect can look for."""

from collections.abc import Sequence
from typing import Literal

Find = Literal["slower", "faster", "failure", "output", "fix"]
# These are symptoms: a launch shows one or does not, and its speed is of no account.
SYMPTOMS: tuple[Find, ...] = ("failure", "output", "fix")
OPPOSITE: dict[Find, Find] = {"slower": "faster", "faster": "slower"}
SymptomKind = Literal["assertion", "signal", "out_of_memory", "hang", "error", "output"]


def with_implied_end(versions: Sequence[str], find: str | None) -> Sequence[str]:
    """Return the versions with the newest commit after a lone one whose fix is sought."""
    return [*versions, "latest"] if len(versions) == 1 and find == "fix" else versions
