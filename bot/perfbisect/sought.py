"""What a bisect can look for."""

from typing import Literal

Find = Literal["slower", "faster", "failure", "output", "fix"]
# These are symptoms: a launch shows one or does not, and its speed is of no account.
SYMPTOMS: tuple[Find, ...] = ("failure", "output", "fix")
OPPOSITE: dict[Find, Find] = {"slower": "faster", "faster": "slower"}
SymptomKind = Literal["assertion", "signal", "out_of_memory", "hang", "error", "output"]
