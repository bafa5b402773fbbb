"""The numbered folders that builds are made in.

Each build of a slot sees the same paths, which keeps ccache useful and equal builds equal. A build may bake
those paths in: as an rpath, in a script, as a data folder. So they exist only while a build is made there,
or as a link to the files of the build that is being launched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from perfbisect.system.files import remove
from perfbisect.system.ledger import own_folder
from perfbisect.system.locks import Waiting, free_slot, locked
from perfbisect.system.native import native
from perfbisect.system.receipts import EVERYTHING

SOURCE, SCRATCH = "source", "build"
_IDLE = {name: f"idle-{name}" for name in (SOURCE, SCRATCH)}


@contextmanager
def building_in(parent: Path) -> Iterator[Path]:
    """A free slot, with the checkout and the scratch folder that its last build left."""
    with free_slot(parent) as slot:
        _put_away(slot)
        for name, idle in _IDLE.items():
            if (slot / idle).exists():
                native.rename(slot / idle, slot / name)
        try:
            yield slot
        finally:
            _put_away(slot)


@contextmanager
def standing_in(files: Path, slot: Path, waiting: Waiting) -> Iterator[None]:
    """Lets the paths of the slot's checkout lead to `files`."""
    own_folder(slot, EVERYTHING)  # `clean` or a move of the home may have left none
    with locked(slot, waiting):
        _put_away(slot)
        native.link_folder(slot / SOURCE, files)
        try:
            yield
        finally:
            remove(slot / SOURCE)


def _put_away(slot: Path) -> None:
    """Also on entering, for what a killed run left."""
    for path in list(slot.iterdir()):
        if path.name in _IDLE and not native.is_link(path):
            remove(slot / _IDLE[path.name])
            native.rename(path, slot / _IDLE[path.name])
        elif path.name not in _IDLE.values():
            remove(path)
