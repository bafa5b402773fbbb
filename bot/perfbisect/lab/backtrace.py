"""Launch a failing build again, unmeasured, to learn where it crashes or is stuck."""

import time
from functools import partial

from perfbisect.builds.source import Build
from perfbisect.errors import Broken, PerfbisectError
from perfbisect.lab.runner import Runner, completing
from perfbisect.profiles.stacks import StackRecorder
from perfbisect.search.failures import Failure, read_failure
from perfbisect.system.secrets import hide
from perfbisect.system.shell import Shell, temporary_folder

_ATTEMPTS = 8  # A failure that comes 3 times in 10 is missed once in 17.
_NOTING_SECONDS = 3  # A launch that hangs gets this much longer, in which to note its stacks.


def backtrace_of(runner: Runner, build: Build, failure: Failure, timeout: float) -> str | None:
    """Return the stack of a launch that fails in this way, or None if none can be had.

    It raises nothing but `OutOfBudget`. Call it without the machine's lock.
    """
    try:
        with temporary_folder() as folder:
            recorder = StackRecorder(runner.workload.target.shell, folder)
            recorder.prepare()
            runner.progress.say("finding where it fails")
            is_hang = failure.kind == "hang"
            for _ in range(1 if is_hang else _ATTEMPTS):
                seen = completing(partial(_launch, runner, build, recorder, timeout, is_hang=is_hang))
                if seen == failure:
                    stack = recorder.hang() if is_hang else seen.backtrace or recorder.crash()
                    return hide(stack) or None
    except (PerfbisectError, OSError):
        return None
    return None


def _launch(
    runner: Runner, build: Build, recorder: StackRecorder, timeout: float, *, is_hang: bool
) -> Failure | None:
    """Launch once with the recorder, and return how that failed."""

    def adapt(shell: Shell) -> Shell:
        stuck_at = time.monotonic() + timeout if is_hang else None
        # A panic in Rust is no signal, so the program has to print its stack itself.
        return recorder.loaded_into(shell, stuck_at).with_variables(RUST_BACKTRACE="1")

    # Completing a lean build replaces it.
    stored = runner.builder.find(build.tree)
    if not isinstance(stored, Build):
        return None
    try:
        with runner.lock.hold(measuring=True):
            runner.launch(stored, timeout + _NOTING_SECONDS if is_hang else timeout, adapt=adapt)
    except Broken as broken:
        return read_failure(broken)
    return None
