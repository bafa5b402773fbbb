"""What the user asked for, whether on the command line or in a comment."""

import os
from dataclasses import dataclass, field

from perfbisect.config.tables import Config
from perfbisect.errors import BadInput
from perfbisect.options import Options
from perfbisect.result import Reported
from perfbisect.system.secrets import note_secrets


@dataclass(frozen=True)
class Request:
    good: str
    bad: str
    config: Config
    options: Options = field(default_factory=Options)
    words: tuple[str, ...] = ()  # the command as it was given, after `perfbisect`
    resumes: str | None = None  # the id of the run that this has to be
    was_interrupted: bool = False  # only gather what it had found
    outdated: tuple[str, ...] = ()  # notices of the stored launches that this command has given up
    looks_back: bool = False  # GOOD is yet to be found: `good` is the oldest to try, or else `bad`
    made_command: str = ""  # from a bug report. With the user's own options, so it is not for the result
    notices: tuple[str, ...] = ()  # of reading a bug report
    reported: tuple[Reported, ...] = ()  # its figures

    @property
    def of_the_report(self) -> list[str]:
        return [self.made_command, *self.notices] if self.made_command else []

    def __post_init__(self) -> None:
        note_secrets([self.words, self.options.args, self.options.repo, self.options.cmake, os.environ])
        note_secrets(self.config.model_dump())
        if self.options.prompt_tokens == 0 and self.options.gen_tokens == 0:
            raise BadInput("With --prompt-tokens 0 and --gen-tokens 0 there is nothing to measure.")
        if self.options.asset is not None and not (self.options.releases and self.options.asset.strip()):
            raise BadInput("--asset takes part of a published binary's name, and goes with --releases.")
        if self.options.releases and self.options.patch:
            raise BadInput("A published binary cannot be patched. Leave out --patch or --releases.")
