"""What the user asked for, whether on the command line or in a comment."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from perfbisect.config import Config
from perfbisect.errors import BadInput, Outdated
from perfbisect.options import Options
from perfbisect.result import Reported
from perfbisect.system.secrets import note_secrets

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """Two versions to measure, with the config and the options. Options that conflict raise `BadInput`.

    A name under [replays] becomes the path of its file here.
    """

    good: str
    bad: str
    config: Config
    options: Options = field(default_factory=Options)
    # This is the command as it was given, after `perfbisect`.
    words: tuple[str, ...] = ()
    # The request must turn out to be the stored run with this id.
    resumes: str | None = None
    # Nothing more is to be measured. The run only gathers what it had found.
    was_interrupted: bool = False
    # These notices tell of the stored launches that this command has given up.
    outdated: tuple[str, ...] = ()
    # A good version is yet to be found. Then `good` is the oldest to try, or equals `bad` for no limit.
    looks_back: bool = False

    # The rest comes from a bug report. This command has the user's own options, so no result may hold it.
    made_command: str = ""
    notices: tuple[str, ...] = ()
    reported: tuple[Reported, ...] = ()

    def __post_init__(self) -> None:
        note_secrets([self.words, self.options.args, self.options.repo, self.options.cmake, os.environ])
        note_secrets(self.config.model_dump())
        if self.options.replay and (file := self.config.replays.get(str(self.options.replay))):
            object.__setattr__(self, "options", replace(self.options, replay=Path(file)))
        if self.options.prompt_tokens == 0 and self.options.gen_tokens == 0:
            raise BadInput("With --prompt-tokens 0 and --gen-tokens 0 there is nothing to measure.")
        if self.options.asset is not None and not (self.options.releases and self.options.asset.strip()):
            raise BadInput("--asset takes part of a published binary's name, and goes with --releases.")
        if self.options.releases and self.options.patch:
            raise BadInput("A published binary cannot be patched. Leave out --patch or --releases.")

    @property
    def bug_report_notices(self) -> list[str]:
        """Return what the user is told of how the bug report was read, if the request came from one."""
        if not self.made_command:
            return []
        return [self.made_command, *self.notices]


def anew_if_outdated(work: Callable[[Request], T], request: Request) -> T:
    """Do the work, and start it over whenever a target's stored launches turn out not to hold.

    The run that raised `Outdated` has given that target a new generation, so no target raises it twice.
    All attempts share one budget.
    """
    budget = request.options.budget
    started = time.monotonic()
    while True:
        try:
            return work(request)
        except Outdated as outdated:
            left = None if budget is None else budget - (time.monotonic() - started)
            options = replace(request.options, budget=left)
            request = replace(request, options=options, outdated=(*request.outdated, str(outdated)))
