"""Which stored models `clean --model NAME` means."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from perfbisect.config import find_config, load_config
from perfbisect.errors import BadInput
from perfbisect.models.choice import HUB, TWIN, Room, choose_model, location_of, plainly
from perfbisect.models.stored import StoredModel, twin_of

_TWIN_FILE = re.compile(r"twin-.*-(\d+)layers-\w+\.gguf")


def models_named(name: str, stored: list[StoredModel]) -> list[StoredModel]:
    """By the file's name, by a --model that led to it, or by another spelling of that."""
    location, is_twin = location_of(name, _configured_names())
    spellings = {plainly(name).lower(), plainly(TWIN * is_twin + location).lower()}
    exact = set[str]()
    if is_twin and not location.startswith(HUB):
        with suppress(RuntimeError):  # from a ~user who does not exist
            exact = {twin_of(location), *_twin_files(location, stored)}
    return [
        model for model in stored if any(each in exact or each.lower() in spellings for each in model.names)
    ]


def _configured_names() -> Mapping[str, str]:
    """A fault in the config must not stand in the way of freeing the disk."""
    with suppress(BadInput, OSError):
        return load_config(find_config(None)).models
    return {}


def _twin_files(source: str, stored: list[StoredModel]) -> list[str]:
    """What a run would call its twin, whole and at each number of layers that a stored twin has."""
    counts = {int(found[1]) for model in stored if (found := _TWIN_FILE.fullmatch(model.names[0]))}
    paths: list[Path] = []
    for count in (None, *counts):
        with suppress(BadInput):
            paths += choose_model(TWIN + source, {}, count, Room(is_gpu=False, host=0)).parts
    return [path.name for path in paths]
