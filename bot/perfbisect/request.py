"""What the user asked for, whether on the command line or in a comment."""

from dataclasses import dataclass, field

from perfbisect.config.tables import Config
from perfbisect.options import Options


@dataclass(frozen=True)
class Request:
    good: str
    bad: str
    config: Config
    options: Options = field(default_factory=Options)
    words: tuple[str, ...] = ()  # the command as it was given, after `perfbisect`
