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
    """Do the work, and start it over whenever a target's stored launches turn out not to hold.

    The run that raised `Outdated` has given that target a new generation, so no target raises it twice.
    """
    while True:
        try:
            return work(request)
        except Outdated as outdated:
            request = replace(request, outdated=(*request.outdated, str(outdated)))


class Generations:
    """Gives each target run its id, which is a digest of its key and of how often it was begun anew.

    The same command goes on with a generation that --fresh or a check began, until its work ends.
    """

    def __init__(self, journal: Journal, *, fresh: bool, is_check: bool) -> None:
        self.continues_fresh_run = False
        self._journal = journal
        self._fresh = fresh
        self._is_check = is_check
        self._keys: dict[str, str] = {}  # It leads from each id that was begun to its key.

    def latest(self, key: str) -> str:
        """Return the id that these measurements have so far."""
        return digest(key, self._journal.generation(key, advance=False))

    def is_first(self, key: str) -> bool:
        return self._journal.generation(key, advance=False) == 0

    def begin(self, key: str) -> str:
        """Return the id that this command uses."""
        target_run_id = self.latest(key)
        if self._fresh and self._journal.is_marked(target_run_id, "fresh"):
            self.continues_fresh_run = True
        elif self._fresh or self._is_finished_check(target_run_id):
            target_run_id = digest(key, self._journal.generation(key, advance=True))
        self._journal.mark(target_run_id, "fresh", is_open=self._fresh)
        self._journal.mark(target_run_id, "check", is_open=self._is_check)
        self._keys[target_run_id] = key
        return target_run_id

    def give_up(self, target_run_id: str) -> None:
        """Keep any later command from reusing its launches. They stay in the journal."""
        self._journal.generation(self._keys[target_run_id], advance=True)

    def end(self) -> None:
        """Note that the work has ended, so that the next --fresh or check begins anew."""
        for target_run_id in self._keys:
            self._journal.mark(target_run_id, "fresh", is_open=False)
            self._journal.mark(target_run_id, "check", is_open=False)

    def _is_finished_check(self, target_run_id: str) -> bool:
        if not self._is_check or self._journal.is_marked(target_run_id, "check"):
            return False
        return self._journal.last_round(target_run_id) > 0
