"""Lets several launches exist at once, of which only one runs at any time. Linux only.

Each launch is a function on a thread of its own, which starts its commands with its `SharedTurn`. The calling
thread passes the turn on, by stopping the processes of one launch and continuing those of the next.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TypeVar

import psutil

from perfbisect.system.family import Family, Guard
from perfbisect.system.other_work import Bursts
from perfbisect.system.preloaded import SharedClock, has_shared_clock
from perfbisect.system.turn import Setting, Turn

T = TypeVar("T")

_JITTER = (0.8, 1.2)  # Turns of one length could fall in step with periodic work.
_POLL_SECONDS = 0.004
# A process lacks the shared clock for a moment while it starts, so a few turns without it prove nothing.
_MOST_TURNS_WITHOUT_CLOCK = 0.25


class _Cancelled(Exception):
    """Ends a launch because the round has been given up."""


class SharedTurn(Turn):
    """That of one among several launches. Its state changes only while `changed` is held."""

    def __init__(self, changed: threading.Condition, guard: Guard, everyone: Sequence["SharedTurn"]) -> None:
        self.shared_clock = SharedClock()
        self.is_done = False
        self.is_cancelled = False
        self.most_threads = 1  # So many of its threads were seen to compute at once.
        self._changed = changed
        self._guard = guard
        self._everyone = everyone
        self._earlier_pids = psutil.pids()
        self._family: Family | None = None
        self._settings: list[Setting] = []
        self._entered = ExitStack()
        self._stages_done = 0
        self._stops = 0
        self._stops_without_clock = 0
        # These are all the seconds of earlier stops, and when the present one began. Other threads read both.
        self._stopped: tuple[float, float | None] = (0, None)
        self._has_the_turn = False

    # What the launch calls

    def clock(self) -> float:
        earlier_stops, stopped_at = self._stopped
        return (time.perf_counter() if stopped_at is None else stopped_at) - earlier_stops

    def check(self) -> None:
        if self.is_cancelled:
            raise _Cancelled

    def finish_stage(self) -> None:
        """Note that it has got a stage further. It gets no more turns until the others have too."""
        self._stages_done += 1
        with self._changed:
            self._changed.notify_all()

    def meet(self) -> None:
        self.finish_stage()
        with self._changed:
            self._changed.wait_for(lambda: self.is_cancelled or (self._has_the_turn and not self.is_ahead))
        self.check()

    @contextmanager
    def running(self, pid: int, mark: str) -> Iterator[None]:
        family = Family(pid, mark, self._earlier_pids, self._guard)
        with self._changed:
            self._family = family
        try:
            yield
        finally:
            # What the launch does next must not disturb another's turn.
            with self._changed:
                self._await_turn()
                self._family = None
                family.release()

    @contextmanager
    def keeping(self, setting: Setting) -> Iterator[None]:
        with self._changed:
            self._entered.enter_context(setting())
            self._settings.append(setting)
        try:
            yield
        finally:
            with self._changed:
                self._settings.remove(setting)
                self._entered.close()

    @property
    def had_shared_clock(self) -> bool:
        """Return whether the processes that did its work had the library's clock."""
        return self._stops_without_clock <= _MOST_TURNS_WITHOUT_CLOCK * self._stops

    def run(self, launch: Callable[["SharedTurn"], T], outcome: Future[T]) -> None:
        try:
            with self._changed:
                self._await_turn()
            self.check()
            outcome.set_result(launch(self))
        except BaseException as error:
            outcome.set_exception(error)
        with self._changed:
            self.is_done = True
            self._changed.notify_all()

    def _await_turn(self) -> None:
        self._changed.wait_for(lambda: self._has_the_turn or self.is_cancelled)

    # What passes the turn on

    @property
    def is_ahead(self) -> bool:
        return any(other._stages_done < self._stages_done and not other.is_done for other in self._everyone)

    def have_turn(self, seconds: float, bursts: Bursts) -> float:
        """Let it run for about so long, and stop it again. Return the time of which a burst deprived it."""
        self._go_on()
        deadline = time.perf_counter() + seconds
        computing: dict[int, int] = {}
        while not (self.is_done or computing or (self._family and self.is_ahead)):
            is_over = time.perf_counter() >= deadline or bursts.has_begun(self.most_threads)
            # A launch that sleeps keeps the turn, or its wait would pass unmeasured while it is stopped.
            if is_over and self._family:
                computing = self._family.computing()
            if not computing:
                self._changed.wait(_POLL_SECONDS)
        self._stop()
        if computing:
            self.most_threads = max(self.most_threads, sum(computing.values()))
            self._stops += 1
            self._stops_without_clock += not all(map(has_shared_clock, computing))
        return deadline - time.perf_counter() if computing else 0

    def _go_on(self) -> None:
        for setting in self._settings:
            self._entered.enter_context(setting())
        earlier_stops, stopped_at = self._stopped
        if stopped_at is not None:
            earlier_stops += time.perf_counter() - stopped_at
            self.shared_clock.leave_out(earlier_stops)
            self._stopped = earlier_stops, None
        if self._family:
            self._family.go_on()
        self._has_the_turn = True
        self._changed.notify_all()

    def _stop(self) -> None:
        self._has_the_turn = False
        if self._family:
            self._stopped = self._stopped[0], self._family.stop()
        self._entered.close()


def take_turns(
    launches: Sequence[Callable[[SharedTurn], T]], seconds: float, bursts: Bursts, check: Callable[[], None]
) -> list[T]:
    """Return what each launch returns. If one raises an exception, or `check` does, all are ended."""
    changed = threading.Condition()
    turns: list[SharedTurn] = []
    outcomes: list[Future[T]] = []
    with ExitStack() as stack:
        guard = stack.enter_context(closing(Guard()))
        for launch in launches:
            turn = SharedTurn(changed, guard, turns)
            stack.callback(turn.shared_clock.close)
            turns.append(turn)
            outcomes.append(Future())
            thread = threading.Thread(target=partial(turn.run, launch, outcomes[-1]), daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(_cancel, turn, changed)

        queue = deque(zip(turns, outcomes, strict=True))
        while queue:
            turn, outcome = queue.popleft()
            left = seconds * random.uniform(*_JITTER)
            while left > 0 and not turn.is_ahead:
                check()
                bursts.sit_out(max(each.most_threads for each in turns), check)
                with changed:
                    left = turn.have_turn(left, bursts)
            if turn.is_done:
                outcome.result()
            else:
                queue.append((turn, outcome))
    return [outcome.result() for outcome in outcomes]


def _cancel(turn: SharedTurn, changed: threading.Condition) -> None:
    with changed:
        turn.is_cancelled = True
        changed.notify_all()
