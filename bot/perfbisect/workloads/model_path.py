"""The model's path in a form that every llama.cpp program can open."""

import os
import re
from contextlib import suppress
from pathlib import Path

from perfbisect.digest import digest
from perfbisect.system import native
from perfbisect.system.home import home
from perfbisect.system.ledger import own_folder_like

# llama-bench takes a comma for the start of another model, and until late 2024 it stopped at a space.
_CUTS = re.compile(r"[\s,]")
_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_LINKS = ("model.gguf", "model-*-of-*.gguf")


def model_argument(path: Path, cwd: Path) -> str:
    whole = (text for text in native.spellings(path, cwd) if not _CUTS.search(text))
    return next(whole, None) or _linked(path, cwd) or str(path)


def _linked(path: Path, cwd: Path) -> str | None:
    """None where the user may not make links."""
    folder = own_folder_like(home() / "work" / "links" / digest(str(path)), _LINKS)

    def link(part: Path) -> Path:
        return folder / f"model{number[0] if (number := _PART.search(part.name)) else '.gguf'}"

    for part in path.parent.iterdir():
        if _PART.sub("", part.name) == _PART.sub("", path.name):
            with suppress(OSError):
                link(part).symlink_to(part)
    return os.path.relpath(link(path), cwd) if link(path).exists() else None
