"""Whether a model fits the target's memory and the disk, and what would."""

import shutil
from pathlib import Path

from perfbisect.errors import BadInput, MachineFailure
from perfbisect.models import layers
from perfbisect.models.choice import ModelChoice, Room
from perfbisect.models.header import Header
from perfbisect.quantities import format_size

_FOR_WEIGHTS = 0.85  # of memory: the context and the buffers need the rest
_SPARE_DISK = 200 * 1000**2  # for builds and the journal


def check_memory(choice: ModelChoice, room: Room) -> list[str]:
    """Notices, since the user may mean to keep some layers off the GPU. `BadInput` if that cannot help."""
    if not isinstance(choice.maker, Header) or choice.size <= (room.gpus or room.host) * _FOR_WEIGHTS:
        return []
    memory = f"{format_size(room.gpus or room.host)} of {'GPU ' * bool(room.gpus)}memory"
    problem = f"{choice.name} takes {format_size(choice.size)}, and will not fit this target's {memory}."
    advice = _what_fits(choice, (room.gpus or room.host) * _FOR_WEIGHTS)
    if choice.size > room.gpus + room.host:
        raise BadInput(f"{problem} {advice}")
    return [f"{problem} {advice}"]


def check_disk(choice: ModelChoice, folder: Path) -> None:
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if choice.size + _SPARE_DISK > free:
        raise MachineFailure(
            f"{choice.name} takes {format_size(choice.size)}, and the disk of {folder} has "
            f"{format_size(free)} free. {_what_fits(choice, free - _SPARE_DISK)} "
            "`perfbisect clean --models` may free some."
        )


def _what_fits(choice: ModelChoice, room: float) -> str:
    if not (header := choice.header) or not header.tensors:
        return "It cannot be made smaller."
    if reason := layers.obstacle(header):
        return f"--layers cannot cut it: {reason}."
    if not (count := layers.most_that_fit(header, room)):
        return "No cut of it is small enough."
    return f"{'It' if isinstance(choice.maker, Header) else 'Its twin'} would fit with --layers {count}."
