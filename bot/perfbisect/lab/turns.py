"""Launches a round in turns where that can be done and pays, and varies the heap's offset."""

import math
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from perfbisect.builds.source import Build
from perfbisect.errors import Broken
from perfbisect.journal.journal import Launch, StoredRound
from perfbisect.lab.observations import cost_of
from perfbisect.lab.progress import TargetProgress
from perfbisect.lab.runner import AdaptShell, Runner, unchanged
from perfbisect.lab.turn_choice import TurnChoice
from perfbisect.machine.toolchain import TOOLS
from perfbisect.search.records import Costs, Variant
from perfbisect.system import host, preloaded
from perfbisect.system.other_work import Bursts
from perfbisect.system.preloaded import Library, SharedClock
from perfbisect.system.shell import Shell, temporary_folder
from perfbisect.system.turn import Turn
from perfbisect.system.turns import SharedTurn, take_turns
from perfbisect.workloads.timing import Clock, Timing
from perfbisect.workloads.units import in_unit_of
from perfbisect.workloads.workload import Value, Workload, wanted_resources

_TURN_SECONDS = 0.05  # Each turn starts with cold caches. With 15 ms, that slows generation by a fifth.
_LEAST_WORK_SECONDS = 0.25  # A launch that computes for less is over in a few turns.
_SPARE_MEMORY = 0.1  # This part of the memory has to stay free.
_HEAP_OFFSETS = range(24, 4096 + 24, 16)  # malloc makes these into each multiple of its alignment in a page.

# To see whether a program's figures come from our clock, it is launched once with that running fast.
_TEST_PACE = 16
_LEAST_RESPONSE = math.log(5)

_CAUSE = "The machine was busy or unsteady"

_libraries: dict[str, Library | None] = {}  # The keys are compilers.


@dataclass(frozen=True)
class PlannedLaunch:
    runner: Runner
    build: Build
    args: tuple[str, ...]
    timeout: float
    run: Callable[[AdaptShell, Turn], Launch]  # It launches once, with a shell that it first has adapted.


class FailedInTurns(Exception):
    """A launch failed, so the round has to be launched plainly."""

    def __init__(self, variant: Variant, reason: str) -> None:
        super().__init__(reason)
        self.variant = variant
        self.reason = reason


class _Unfit(Exception):
    """Turns cannot be used for this experiment. The text is the reason."""


class Turns:
    """Those of one experiment."""

    def __init__(self, progress: TargetProgress) -> None:
        self.have_worked = False
        self._progress = progress
        self._choice = TurnChoice()
        self._bursts = Bursts()
        self._are_given_up = False
        self._most_work = 0.0  # These are the CPU seconds of a launch.
        self._follow_our_clock: set[tuple[str, tuple[str, ...]]] = set()  # Identities, with the arguments.

    def note_round(self, stored: StoredRound, costs: Mapping[Variant, Costs]) -> None:
        """Learn from a round that is new or was stored."""
        conditions = stored.conditions
        self._choice.note_round(costs, conditions, is_short=stored.is_short)
        self.have_worked |= conditions.in_turns
        if stored.launches:
            self._most_work = max(self._most_work, conditions.own_work / len(stored.launches))

    def heap_offset(self, runners: Sequence[Runner]) -> AdaptShell:
        """Return what gives each launch of one round the same random offset, where the library can be had.

        The heap's alignment alone can move a speed by several percent, which would pass for a step.
        """
        workloads = [runner.workload for runner in runners]
        if all(self._is_suited(workload) and _needs_library(workload) for workload in workloads):
            library = compiled_library(workloads[0].target.shell)
            if library:
                return partial(library.loaded_into, heap_offset=random.choice(_HEAP_OFFSETS))
        return unchanged

    def launch(self, planned: Sequence[PlannedLaunch], adapt: AdaptShell) -> list[Launch] | None:
        """Return the launches of a round in turns, or None if it is to be plain. Raises `FailedInTurns`."""
        if self._are_given_up or not (self._can_share(planned) and self._choice.turns_pay()):
            return None
        try:
            launches = self._launch(planned, adapt)
        except FailedInTurns:
            if not self.have_worked:
                self._give_up("one of them failed beside the other")
            raise
        except _Unfit as unfit:
            self._give_up(str(unfit))
            return None
        self._progress.notice(
            f"{_CAUSE}, so launches took turns. Their speeds leave out the time in between."
        )
        return launches

    def _give_up(self, reason: str) -> None:
        self._are_given_up = True
        self._progress.notice(f"{_CAUSE}, but launches could not take turns: {reason}.")

    def _is_suited(self, workload: Workload) -> bool:
        target = workload.target
        # A GPU goes on with queued work while its process is stopped. A wrapper may run the launch elsewhere.
        if sys.platform != "linux" or target.backend != "cpu" or target.table.wrapper:
            return False
        if not workload.timing or wanted_resources(workload):
            return False
        if workload.config.workload.take_turns:
            return self._most_work > 0
        return self._most_work >= _LEAST_WORK_SECONDS

    def _can_share(self, planned: Sequence[PlannedLaunch]) -> bool:
        if len(planned) < 2 or not all(self._is_suited(each.runner.workload) for each in planned):
            return False
        # Two launches of one custom build would write in the same folder.
        copied = [each.build.folder for each in planned if each.runner.builder.source.is_arbitrary]
        return len(set(copied)) == len(copied)

    def _launch(self, planned: Sequence[PlannedLaunch], adapt: AdaptShell) -> list[Launch]:
        workloads = [each.runner.workload for each in planned]
        if any(
            _needs_library(workload) and not compiled_library(workload.target.shell) for workload in workloads
        ):
            raise _Unfit("that needs a C compiler")
        check = partial(_check_memory, workloads)
        check()
        hastened = [self._test_clock(each, adapt) for each in planned]
        jobs = [partial(_launch_in_turns, each, adapt) for each in planned]
        launches = take_turns(jobs, _TURN_SECONDS, self._bursts, check)
        for each, launch, values in zip(planned, launches, hastened, strict=True):
            if values is not None:
                _check_response(each.runner.workload, launch, values)
                self._follow_our_clock.add((each.build.identity, each.args))
        return launches

    def _test_clock(self, planned: PlannedLaunch, adapt: AdaptShell) -> Mapping[str, Value] | None:
        """Return the values of an unmeasured launch with a fast clock, or None if it needs no such test.

        Each build is tested, since one whose clock counts the others' turns would look like a step.
        """
        is_known = (planned.build.identity, planned.args) in self._follow_our_clock
        if is_known or _timing(planned.runner.workload).clock is not Clock.UNKNOWN:
            return None
        with closing(SharedClock(_TEST_PACE)) as clock:
            try:
                reading = planned.runner.launch(
                    planned.build, planned.timeout, planned.args, lambda shell: clock.given_to(adapt(shell))
                )
            except Broken:
                return {}
        return reading.values


def _launch_in_turns(planned: PlannedLaunch, adapt: AdaptShell, turn: SharedTurn) -> Launch:
    workload = planned.runner.workload
    end_of_test = _timing(workload).end_of_test

    def count_tests(_stream: str, output: bytes) -> None:
        for _ in range(output.count(end_of_test) if end_of_test else 0):
            turn.finish_stage()

    def share(shell: Shell) -> Shell:
        return replace(turn.shared_clock.given_to(adapt(shell)), turn=turn, on_chunk=count_tests)

    launch = planned.run(share, turn)
    if launch.failure:
        raise FailedInTurns(launch.variant, launch.failure)
    if _needs_library(workload) and not turn.had_shared_clock:
        raise _Unfit("the benchmark is static, or does not get LD_PRELOAD")
    return launch


def _check_response(workload: Workload, launch: Launch, hastened: Mapping[str, Value]) -> None:
    """Raise `_Unfit` unless each figure is far worse with the fast clock, or goes by no clock at all."""
    timed_by_us = {metric.name for metric in workload.config.workload.metrics if metric.wall_time}
    for name, fields in launch.metrics.items():
        if name not in timed_by_us and not _responds(Value.from_stored(fields), hastened.get(name)):
            raise _Unfit("the benchmark does not go by the C library's clock")


def _responds(usual: Value, hastened: Value | None) -> bool:
    if not hastened:
        return False
    try:
        response = cost_of(in_unit_of(usual, hastened)) - cost_of(usual)
    except ValueError:
        return False
    return response == 0 or response > _LEAST_RESPONSE


def _check_memory(workloads: Sequence[Workload]) -> None:
    """Raise `_Unfit` if memory runs short. The system counts a mapped model as available."""
    models = {workload.model.path: workload.model.size for workload in workloads if workload.model}
    if host.available_memory() < sum(models.values()) + _SPARE_MEMORY * host.memory():
        raise _Unfit("they do not fit in memory together")


def _timing(workload: Workload) -> Timing:
    assert workload.timing
    return workload.timing


def _needs_library(workload: Workload) -> bool:
    return _timing(workload).clock is not Clock.OURS


def compiled_library(shell: Shell) -> Library | None:
    """Return the library, which is compiled once. Without a compiler there is none."""
    compiler = TOOLS["cc"].command(shell)
    if compiler not in _libraries:
        _libraries[compiler] = None
        with temporary_folder() as folder:
            output = folder / "preloaded.so"
            flags = ["-O2", "-shared", "-fPIC", "-fno-delete-null-pointer-checks", "-pthread"]
            TOOLS["cc"].ask(shell, *flags, str(preloaded.SOURCE), "-o", str(output), "-ldl")
            if output.exists():
                _libraries[compiler] = Library(output.read_bytes())
    return _libraries[compiler]
