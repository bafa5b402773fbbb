"""Notice when another process or a slowdown of the GPU spoiled a round.

The GPUs are looked at only before and after the round. No launch of ours runs then, so whatever
uses them is foreign, and no pid has to be recognised: in a container, it could not be.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from perfbisect.machine import gpus
from perfbisect.machine.gpus.device import Activity, Gpu
from perfbisect.machine.targets import Target

# A launch that has just ended stays in the driver's load figure for up to a second.
SETTLE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_BUSY_PERCENT = 10  # more than drawing a desktop takes
_OCCUPIED_BYTES = 200 * 2**20  # less than a program takes just by opening the GPU
# AMD's figure includes the driver's own tables, which grow with the card: 283 MB of an MI300X's 192 GB.
_AMD_DRIVER_SHARE = 1 / 400
_HOT_SHARE = 0.01  # of the round; a briefer slowdown is lost in the noise


@dataclass
class Seen:
    reason: str | None = None


@contextmanager
def watching(target: Target) -> Iterator[Seen]:
    """Afterwards, `reason` says what disturbed the block, if anything did."""
    seen = Seen()
    before, early = settled(target.gpus)
    started = time.perf_counter()
    yield seen
    seconds = time.perf_counter() - started
    if early:
        seen.reason = early
    else:
        after, late = settled(target.gpus, before)
        seen.reason = late or _heat(target.gpus, before, after, seconds)


def settled(cards: Sequence[Gpu], before: Sequence[Activity] = ()) -> tuple[list[Activity], str | None]:
    """What the GPUs are doing, and any trouble that outlasts the traces of our own last launch."""
    deadline = time.perf_counter() + SETTLE_SECONDS
    while True:
        now = [gpus.activity(gpu) for gpu in cards]
        trouble = next(filter(None, map(_trouble, cards, before or now, now)), None)
        # Heat is believed at once. The other slowdowns also flicker when the clocks change.
        if not trouble or time.perf_counter() > deadline or any(card.slowdown == "heat" for card in now):
            return now, trouble
        time.sleep(_POLL_SECONDS)


def is_occupied(gpu: Gpu, activity: Activity) -> bool:
    """A container hides other processes, but not the memory that they hold."""
    drivers = (gpu.memory or 0) * _AMD_DRIVER_SHARE if gpu.vendor == "amd" else 0
    return bool(activity.processes) or (activity.memory_used or 0) > max(_OCCUPIED_BYTES, drivers)


def _trouble(gpu: Gpu, before: Activity, now: Activity) -> str | None:
    if now.slowdown:
        return f"the {gpu.name} was slowed by {now.slowdown}"
    # A process that only sits there, like a server with no requests, costs no time.
    busy = bool(now.processes) if now.busy_percent is None else now.busy_percent >= _BUSY_PERCENT
    arrived = now.processes - before.processes and (now.memory_used or 0) > (before.memory_used or 0)
    if arrived or (busy and is_occupied(gpu, now)):
        return f"another process was using the {gpu.name}"
    return None


def _heat(
    cards: Sequence[Gpu], before: Sequence[Activity], after: Sequence[Activity], seconds: float
) -> str | None:
    """A GPU cools as soon as the launch ends, so only the driver's counter still tells."""
    for gpu, first, last in zip(cards, before, after, strict=True):
        known = first.hot_seconds is not None
        if known and (last.hot_seconds or 0) - (first.hot_seconds or 0) > _HOT_SHARE * seconds:
            return f"the {gpu.name} was slowed by heat"
    return None
