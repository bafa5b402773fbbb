"""A time budget that knows how much of it went on waiting for other runs."""

import math
import time

from perfbisect.errors import OutOfBudget
from perfbisect.quantities import format_duration
from perfbisect.system.shell import Budget

_SECONDS_WORTH_TELLING = 1


class BudgetWithWaits(Budget):
    """When it runs out, its reason also says how long the run has waited."""

    _seconds_waited = 0.0
    _counted_until = -math.inf

    def note_wait(self, seconds: float) -> None:
        """Count a wait that has lasted this long so far. It may be noted any number of times."""
        now = time.monotonic()
        self._seconds_waited += min(seconds, now - self._counted_until)
        self._counted_until = now

    def check(self) -> None:
        try:
            super().check()
        except OutOfBudget as spent:
            if self._seconds_waited < _SECONDS_WORTH_TELLING:
                raise
            waited = format_duration(self._seconds_waited)
            raise OutOfBudget(
                f"{spent}, {waited} of it on waiting for another perfbisect run on this machine"
            ) from spent
