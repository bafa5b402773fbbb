"""Where perfbisect keeps things."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from platformdirs import user_data_path

from perfbisect.lab.locks import locked


def home() -> Path:
    chosen = os.environ.get("PERFBISECT_HOME")
    return Path(chosen).expanduser().resolve() if chosen else user_data_path("perfbisect")


def in_use(waiting: Callable[[], None], *, alone: bool = False) -> AbstractContextManager[None]:
    """Runs share the home. Cleaning it needs it `alone`."""
    return locked(home(), waiting, shared=not alone)


def digest(*parts: object) -> str:
    """A stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]
