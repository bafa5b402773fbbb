"""Where perfbisect keeps things."""

import hashlib
import json
import os
from pathlib import Path

from platformdirs import user_data_path


def home() -> Path:
    chosen = os.environ.get("PERFBISECT_HOME")
    return Path(chosen).expanduser().resolve() if chosen else user_data_path("perfbisect")


def digest(*parts: object) -> str:
    """A stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]
