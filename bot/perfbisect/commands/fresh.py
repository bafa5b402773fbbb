"""When a run's measurements begin anew: on --fresh, after a finished check, and when they are outdated."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from perfbisect.digest import digest
from perfbisect.errors import Outdated
from perfbisect.journal.journal import Journal
from perfbisect.request import Request

T = TypeVar("T")


def anew_if_outdated(work: Callable[[Request], T], request: Request) -> T:
    """The run that raised `Outdated` has given that target a new generation, so no target raises twice."""
    while True:
        try:
            return work(request)
        except Outdated as outdated:
            request = replace(request, outdated=(*request.outdated, str(outdated)))


class Generations:
    """The same command goes on with a generation that --fresh or a check began, until its work ends."""

    def __init__(self, journal: Journal, *, fresh: bool, is_check: bool) -> None:
        self._journal = journal
        self._fresh = fresh
        self._is_check = is_check
        self._keys: dict[str, str] = {}  # by target_run_id
        self.goes_on = False  # with one that an earlier --fresh began

    def latest(self, key: str) -> str:
        """Return the target_run_id that these measurements have so far."""
        return digest(key, self._journal.generation(key, advance=False))

    def is_first(self, key: str) -> bool:
        return self._journal.generation(key, advance=False) == 0

    def begin(self, key: str) -> str:
        """Return the target_run_id that this command uses."""
        journal = self._journal
        target_run_id = self.latest(key)
        is_finished_check = (
            self._is_check
            and journal.last_round(target_run_id) > 0
            and not journal.is_marked(target_run_id, "check")
        )
        if self._fresh and journal.is_marked(target_run_id, "fresh"):
            self.goes_on = True
        elif self._fresh or is_finished_check:
            target_run_id = digest(key, journal.generation(key, advance=True))
        journal.mark(target_run_id, "fresh", is_open=self._fresh)
        journal.mark(target_run_id, "check", is_open=self._is_check)
        self._keys[target_run_id] = key
        return target_run_id

    def give_up(self, target_run_id: str) -> None:
        """Its launches stay in the journal, and no later command reuses them."""
        self._journal.generation(self._keys[target_run_id], advance=True)

    def end(self) -> None:
        for target_run_id in self._keys:
            self._journal.mark(target_run_id, "fresh", is_open=False)
            self._journal.mark(target_run_id, "check", is_open=False)
